"""A curve belongs to one model, whatever happens to its folder."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.cli.scripts import logged, write_script
from tests.instrumentation.test_instrument import mean_losses
from tests.support.events import load_scalars
from tests.support.jobs import counting_estimator, ones
from tfhooks.cli import main
from tfhooks.job.training import Training, training_in
from tfhooks.writers.base import Model
from tfhooks.writers.jsonl import JsonlWriter

RESUMES = "lambda: input_fn({}).skip(int(sys.argv[2]))"


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(last_step, flags="", *, done=0, folder="model"):
    script = write_script(f"""
        config = tf.estimator.RunConfig("{folder}", save_checkpoints_steps=2)
        estimator = tf.estimator.Estimator(model_fn, config=config)
        estimator.train({RESUMES}, max_steps=int(sys.argv[1]))
        estimator.evaluate(input_fn, steps=1)""")
    assert main(["run", "--every=2", *flags.split(), script, str(last_step), str(done)]) == 0
    tf.summary.FileWriterCache.clear()


def delete_checkpoints():
    for path in [*Path("model").glob("model.ckpt*"), Path("model/checkpoint")]:
        path.unlink()


def best_step(folder="model/export/best"):
    return tf.train.load_variable(folder, "global_step")


def test_a_new_model_in_an_old_folder_has_only_its_own_records_and_the_old_are_kept(capsys):
    train(6, "--best loss --csv log.csv --tensorboard events")
    delete_checkpoints()
    train(2, "--best loss --csv log.csv --tensorboard events")

    for path in ("model", "log.csv"):
        assert logged(path, "loss") == mean_losses(2, [2])
    for path in ("model/tfhooks_earlier", "log.earlier.csv"):
        assert logged(path, "loss") == mean_losses(6, [2, 4, 6])
    assert [step for step, _ in load_scalars(Path("events"))["loss"]] == [2]
    assert (best_step(), best_step("model/export/best_earlier")) == (2, 6)
    capsys.readouterr()
    assert main(["report", "--json", "model", "model/tfhooks_earlier"]) == 0
    assert [run["steps"] for run in json.loads(capsys.readouterr().out)] == [2, 6]


def test_checkpoints_that_another_model_has_left_do_not_continue_the_curve():
    train(4)
    delete_checkpoints()
    other = write_script("""
        config = tf.estimator.RunConfig("model", keep_checkpoint_max=1)
        tf.estimator.Estimator(model_fn, config=config).train(lambda: input_fn({}).skip(5), steps=4)
        """)
    exec(Path(other).read_text(), {})
    train(6)
    assert list(logged("model", "loss")) == [6]


@pytest.mark.parametrize("deletes", [True, False])
def test_a_users_roll_back_is_followed_by_records_history_and_best(deletes):
    train(2, "--best loss")
    train(6, "--best loss", done=2)
    state = Path("model/checkpoint")
    state.write_text(re.sub("ckpt-6", "ckpt-2", state.read_text(), count=1))
    for path in Path("model").glob("model.ckpt-6.*") if deletes else ():
        path.unlink()
    train(3, "--best loss", done=2)

    assert logged("model", "loss") == mean_losses(3, [2, 3])
    assert list(logged("model/evaluations.jsonl", "eval/loss")) == [2, 3]
    assert (best_step(), best_step("model/export/best_earlier")) == (3, 6)


def test_two_models_that_are_given_one_file_each_keep_a_curve_across_restarts(log):
    for last_step, done in [(2, 0), (4, 2)]:
        for folder in ("retrieval", "ranking"):
            train(last_step, "--csv log.csv", done=done, folder=folder)
    for path in ("log.csv", "log.ranking.csv"):
        assert logged(path, "loss") == mean_losses(4, [2, 4])
        assert Path(path).read_text().count(",loss,") == 2
    assert sum("log.ranking.csv" in line for line in log) == 1


def test_a_folder_that_has_moved_keeps_its_file():
    train(2, "--csv log.csv")
    shutil.move("model", "moved")
    train(4, "--csv log.csv", done=2, folder="moved")
    assert logged("log.csv", "loss") == mean_losses(4, [2, 4])


def test_a_folder_that_the_script_deleted_stays_deleted():
    script = write_script("import shutil; plain().train(input_fn, steps=2); shutil.rmtree('model')")
    assert main(["run", "--best", "loss", script]) == 0
    assert not Path("model").exists()


@pytest.mark.parametrize("damage", [lambda old: bytes(len(old)), lambda old: b"?" + old])
def test_no_damaged_file_of_ours_keeps_a_job_from_resuming(damage):
    train(2, "--best loss")
    names = ["records.jsonl", "run.json", "resume.json", "../evaluations.jsonl"]
    paths = [Path("model/tfhooks", name) for name in [*names, "../export/best/best.json"]]
    damaged = {path: damage(path.read_bytes()) for path in paths}
    for path in [*paths, *Path("model/tfhooks").glob("events.*")]:
        path.write_bytes(damage(path.read_bytes()))
    train(4, "--best loss", done=2)

    assert (max(logged("model", "loss")), best_step()) == (4, 4)
    assert {path: Path(f"{path}.damaged").read_bytes() for path in paths} == damaged


@pytest.mark.parametrize("name", ["log.csv", "log.jsonl"])
def test_the_records_before_a_power_cuts_zero_bytes_are_kept(name):
    flags = f"--{name[4:]} {name}"
    train(2, flags)
    with open(name, "ab") as file:
        file.write(bytes(300))
    train(4, flags, done=2)
    assert logged(name, "loss") == mean_losses(4, [2, 4])


@pytest.mark.parametrize("watches", ["evaluations", "training"])
def test_a_hook_that_stopped_one_model_lets_the_next_in_that_folder_train(watches):
    def model_fn(features, mode):
        step = tf.train.get_global_step()
        loss = tf.identity(1.0, "flat")
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=tf.assign_add(step, 1))

    metrics = {"loss": "flat:0"} if watches == "training" else None
    hook = tfhooks.EarlyStoppingHook(
        "loss", patience=1, metrics=metrics, state_dir="model", every_n_steps=2
    )
    for _ in range(2):
        estimator = tf.estimator.Estimator(model_fn, "model")
        for _ in range(3):
            estimator.train(lambda: tf.ones([1]), [hook], steps=2)
            estimator.evaluate(lambda: tf.ones([1]), steps=1)
        assert estimator.get_variable_value("global_step") == 4
        delete_checkpoints()


def test_the_evaluations_of_a_model_that_tfhooks_never_saw_do_not_stop_the_next():
    estimator = counting_estimator("model")
    for _ in range(2):
        estimator.train(ones, steps=1).evaluate(ones, steps=1)
    Path("model/graph.pbtxt").touch()  # The suite keeps TensorFlow from writing it.
    delete_checkpoints()
    estimator.train(ones, [tfhooks.EarlyStoppingHook("loss", patience=1, every_n_steps=1)], steps=3)
    assert estimator.get_variable_value("global_step") == 3


def test_a_scripts_own_file_of_evaluations_is_left_alone():
    Path("model").mkdir()
    Path("model/evaluations.jsonl").write_text('{"epoch": 1, "loss": 0.5}\n')
    train(2, "--best loss")
    train(4, "--best loss", done=2)
    assert Path("model/evaluations.jsonl").read_text() == '{"epoch": 1, "loss": 0.5}\n'
    assert list(logged("model/tfhooks/evaluations.jsonl", "eval/loss")) == [2, 4]


def test_a_model_that_began_unwatched_does_not_continue_a_deleted_ones_file():
    train(2, "--csv log.csv")
    shutil.rmtree("model")
    exec(Path(write_script("plain().train(input_fn, steps=2)")).read_text(), {})
    train(4, "--csv log.csv", done=2)
    assert list(logged("log.csv", "loss")) == [4]


def test_a_file_inside_one_models_folder_is_not_shared_with_another():
    for folder, last_step in [("a", 4), ("b", 2)]:
        train(last_step, "--csv a/log.csv", folder=folder)
    assert [list(logged(path, "loss")) for path in ("a/log.csv", "a/log.b.csv")] == [[2, 4], [2]]


def test_a_tilde_in_model_dir_means_what_it_does_to_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    train(2, folder="~/model")
    assert list(logged(tmp_path / "~" / "model", "loss")) == [2]
    assert not (tmp_path / "home").exists()


def stored(sample, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(Path(__file__).parents[1] / "formats" / sample, path)


def test_format_1_of_the_whole_batchs_losses_is_read_once_for_all_steps(monkeypatch):
    stored("evaluation_losses_1.jsonl", "model/tfhooks/evaluation_losses.jsonl")
    reads, parse = [], JsonlWriter._lines
    counted = staticmethod(lambda path, lines: reads.append(path) or parse(path, lines))
    monkeypatch.setattr(JsonlWriter, "_lines", counted)
    loss = training_in("model").evaluation_loss
    assert [loss("model/eval", 2), loss("model/eval_test", 2), loss("model/eval", 4)] == [4, 5, 2]
    assert len(reads) == 1

    Training(os.path.abspath("model")).note_evaluation_loss("model/eval", 6, 1.0)
    assert loss("model/eval", 6) == 1


def test_format_1_of_resume_json_names_the_model_its_checkpoints_and_its_roll_backs():
    stored("resume_1_with_model.json", "model/tfhooks/resume.json")
    resume = training_in("model").resume
    assert [resume.is_abandoned(step, 1700000000) for step in (2, 3)] == [False, True]
    assert (resume.model, list(resume.checkpoints)) == ("5f0c2a9e7b3d4c1f8a6e0d9b2c4f7a13", [0, 2])


def test_format_1_of_a_files_owner_tells_that_its_records_are_a_deleted_models():
    stored("records_1.csv", "log.csv"), stored("owner_1.json", ".log.csv.tfhooks")
    earlier = Path("log.csv").read_bytes()
    tfhooks.CsvWriter("log.csv").for_model(Model(os.path.abspath("model"), "another"))
    assert Path("log.earlier.csv").read_bytes() == earlier


def test_an_instrumented_training_looks_at_its_folder_once(monkeypatch):
    starts, start = [], Training.start
    monkeypatch.setattr(Training, "start", lambda training: starts.append(start(training)))
    train(2, "--csv log.csv")
    assert len(starts) == 1
