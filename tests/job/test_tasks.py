"""Each task keeps a file of its own, and `tfhooks report` joins them."""

import json
import os
import shutil
import signal
import socket
import time
from pathlib import Path

import pytest

from tests.cli.scripts import reported, start, write_script
from tests.support.jobs import wait_until
from tfhooks.cli import main
from tfhooks.job import run_file
from tfhooks.writers.jsonl import JsonlWriter

pytestmark = pytest.mark.any_control_flow

FORMATS = Path(__file__).parents[1] / "formats"
NO_GRADIENT = 'loss += tf.round(tf.get_variable("cut_off", []))'


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_rank(monkeypatch):
    """Runs one of three ranks, alone. As is usual under Horovod, only rank 0 saves."""

    def run(number, steps, *, hooks="", model="", folder="model", flags=()):
        monkeypatch.setenv("HOROVOD_SIZE", "3")
        monkeypatch.setenv("HOROVOD_RANK", str(number))
        saves = "" if number == 0 else "save_checkpoints_secs=None"
        lines = f"""
            config = tf.estimator.RunConfig("{folder}", {saves})
            tf.estimator.Estimator(model_fn, config=config).train(input_fn, [{hooks}], {steps})"""
        assert main(["run", "--every=1", *flags, write_script(lines, model)]) == 0

    return run


def rows(folder="model"):
    return [(each["task"], each["status"], each["steps"]) for each in reported(folder)["tasks"]]


def test_a_restarted_task_goes_on_in_its_own_row(run_rank):
    run_rank(0, 2)
    with pytest.raises(ZeroDivisionError):
        run_rank(2, 9, hooks="After(3, lambda: 1 / 0)")
    assert rows() == [("worker:0", "finished", 2), ("worker:2", "failed", 3)]
    assert reported("model")["tasks"][1]["error"] == "ZeroDivisionError: division by zero"
    run_rank(2, 4)
    assert rows() == [("worker:0", "finished", 2), ("worker:2", "finished", 7)]


def test_a_finding_of_any_task_is_in_the_report_once(run_rank):
    run_rank(0, 1, model='tf.get_variable("cut_off", [])')
    for number in (1, 2):
        run_rank(number, 1, model=NO_GRADIENT)
    [finding] = [each for each in reported("model")["findings"] if each["kind"] == "no_gradient"]
    assert finding["message"].startswith("On worker:1 and 1 more: ")


def test_the_tasks_of_an_earlier_model_are_not_mixed_in(run_rank):
    for number in (0, 1):
        run_rank(number, 2)
    left_over = Path("model/tfhooks/tasks/worker-1.json").read_text()
    for path in [*Path("model").glob("model.ckpt*"), Path("model/checkpoint")]:
        path.unlink()
    run_rank(0, 3)
    assert rows("model/tfhooks_earlier") == [(f"worker:{n}", "finished", 2) for n in (0, 1)]

    os.mkdir("model/tfhooks/tasks")  # A task of the earlier job has written once more.
    Path("model/tfhooks/tasks/worker-1.json").write_text(left_over)
    assert rows() == [("worker:0", "finished", 3)]
    run_rank(1, 4)
    assert rows() == [("worker:0", "finished", 3), ("worker:1", "finished", 4)]


def test_a_task_of_a_large_cluster_does_not_write_with_each_record(run_rank, monkeypatch):
    written, store_json = [], run_file.store_json
    monkeypatch.setattr(run_file, "count_tasks", lambda: 1000)
    monkeypatch.setattr(run_file, "store_json", lambda *a: (written.append(a[0]), store_json(*a)))
    os.mkdir("model")
    run_rank(1, 30, hooks="After(9, lambda: time.sleep(2.5))")
    # As it begins, as the script ends, and as the process does.
    assert written == [os.path.abspath("model/tfhooks/tasks/worker-1.json")] * 3


def test_the_folder_may_be_on_an_object_store(run_rank, tmp_path):
    tf = pytest.importorskip("tensorflow", minversion="2")
    folder = f"ram://{tmp_path.name}/model"
    tf.io.gfile.makedirs(folder)
    for number in (1, 2):
        run_rank(number, 2, folder=folder)
    assert rows(folder) == [("worker:1", "finished", 2), ("worker:2", "finished", 2)]


def test_the_stored_format_opens_and_a_damaged_file_hides_no_other(capsys, log):
    os.makedirs("model/tfhooks/tasks")
    shutil.copy(FORMATS / "run_1_with_status.json", "model/tfhooks/run.json")
    shutil.copy(FORMATS / "task_1.json", "model/tfhooks/tasks/worker-1.json")
    Path("model/tfhooks/tasks/worker-0.json").write_text("{")
    assert main(["report", "--json", "model"]) == 0
    [run] = json.loads(capsys.readouterr().out)
    assert [(each["task"], each["status"], each["steps_per_sec"]) for each in run["tasks"]] == [
        ("chief:0", "failed", pytest.approx(1200 / 37)),
        ("worker:1", "lost", pytest.approx(800 / 40)),
    ]
    assert "worker-0.json" in log[0]


@pytest.mark.parametrize(("flags", "lines"), [([], 1), (["--ignore=straggler"], 0)])
def test_the_chief_logs_a_straggler_and_the_report_has_it_once(flags, lines, run_rank, log):
    quick = [time.time(), time.time() + 600, 6e5, 0.001, 0, 0.001, 0, 0]
    peer = {**json.loads((FORMATS / "task_1.json").read_text()), "model": None, "pace": [quick]}
    os.makedirs("model/tfhooks/tasks")
    Path("model/tfhooks/tasks/worker-1.json").write_text(json.dumps(peer))
    sleeps = "*[After(step + 1, lambda: time.sleep(0.13)) for step in range(16)]"
    run_rank(0, 16, hooks=sleeps, flags=flags)
    assert sum(line.startswith("worker:0 takes") for line in log) == lines
    assert [each["part"] for each in reported("model")["findings"]] == ["hooks"] * lines


@pytest.mark.parametrize(
    ("status", "last_step", "code"),
    [("lost", 2, 0), ("lost", 4, 1), ("stopped", 4, 1), ("finished", 4, 0)],
)
def test_an_old_result_of_an_unfinished_evaluator_meets_no_requirement(status, last_step, code):
    evaluator = {**json.loads((FORMATS / "task_1.json").read_text()), "task": "evaluator:0"}
    evaluator["status"] = status
    os.makedirs("model/tfhooks/tasks")
    shutil.copy(FORMATS / "run_1.json", "model/tfhooks/run.json")
    Path("model/tfhooks/tasks/evaluator-0.json").write_text(json.dumps(evaluator))
    writer = JsonlWriter("model/tfhooks/records.jsonl")
    writer(2, {"eval/loss": 1}), writer(last_step, {"loss": 1}), writer.close()
    assert main(["report", "--require=eval/loss<2", "model"]) == code


@pytest.mark.parametrize("role", ["ps", "evaluator"])
def test_a_task_that_only_waits_has_a_row_until_its_scheduler_ends_it(role):
    script = write_script("""
        specs = tf.estimator.TrainSpec(input_fn), tf.estimator.EvalSpec(input_fn)
        tf.estimator.train_and_evaluate(plain(), *specs)""")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = {"chief": ["localhost:0"], "ps": [f"localhost:{probe.getsockname()[1]}"]}
    config = json.dumps({"cluster": cluster, "task": {"type": role, "index": 0}})
    os.mkdir("model")
    with start("run", script, env={"TF_CONFIG": config}) as task:
        wait_until(lambda: list(Path().glob("model/tfhooks/tasks/*.json")) or task.poll(), 120)
        assert rows() == [(f"{role}:0", "running", 0)]
        task.terminate()
        assert task.finish().returncode == -signal.SIGTERM
    assert rows() == [(f"{role}:0", "stopped", 0)]
