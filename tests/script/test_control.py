"""--best, --patience and --eval-every, on scripts that know nothing of them."""

import json
import shutil
import signal
import textwrap
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from tests.cli.scripts import finish, logged, start, write_script
from tests.instrumentation.test_instrument import mean_losses
from tests.support.clusters import config_of
from tests.support.jobs import needs_input_checkpoints
from tfhooks.cli import main
from tfhooks.script import control

# An evaluation's "miss" is the distance of its step from 4.
MODEL = """
    if mode == "eval":
        miss = lambda *_: {"miss": tf.metrics.mean(tf.abs(tf.train.get_global_step() - 4))}
        if "use_tpu" not in params:
            return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=miss())
        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, eval_metrics=(miss, [errors]))"""
ONCE = """
    estimator.train(input_fn, max_steps=30)
    print(estimator.evaluate(input_fn, steps=1)["global_step"])"""
SAVES_OFTEN = """tf.estimator.Estimator(
    model_fn, config=tf.estimator.RunConfig('model', save_checkpoints_steps=2))"""


def run(flags, lines, estimator="plain()"):
    script = write_script(f"estimator = {estimator}\n{textwrap.dedent(lines)}", MODEL)
    return main(["run", *flags.split(), script])


def best_step():
    assert tf.train.latest_checkpoint("model/export/best")
    return json.loads(Path("model/export/best/best.json").read_text())["step"]


@pytest.mark.parametrize("estimator", ["plain()", "on_tpu()"])
def test_a_script_that_evaluates_once_stops_two_evaluations_after_its_best(estimator, capsys):
    flags = "--simulate-tpu 2 --eval-every 2 --best miss:min --patience 2"
    for _ in range(2):  # Started again, it stays stopped.
        assert run(flags, ONCE, estimator) == 0
        assert capsys.readouterr().out == "4\n"
        assert logged("model", "eval/miss") == {2: 2, 4: 0, 6: 2, 8: 4}
        assert best_step() == 4
    assert logged("model", "loss") == mean_losses(8, [2, 4, 6, 8])  # No batch was read twice.


def test_a_job_that_died_between_a_round_and_its_evaluation_ends_the_same_way():
    dies = """
        def evaluation():
            if estimator.latest_checkpoint().endswith("-4"):
                raise KeyboardInterrupt
            return input_fn({})
        estimator.train(input_fn, max_steps=30)
        estimator.evaluate(evaluation, steps=1)"""
    flags = "--eval-every 2 --best miss:min --patience 2"
    with pytest.raises(KeyboardInterrupt):
        run(flags, dies)
    run(flags, ONCE)
    assert list(logged("model", "eval/miss")) == [2, 4, 6, 8]
    assert best_step() == 4


def test_tensorflows_train_and_evaluate_is_not_told_of_a_flag_that_it_ignores(log):
    specs = "tf.estimator.TrainSpec(input_fn, 2), tf.estimator.EvalSpec(input_fn, 1)"
    run("--best miss:min --patience 3", f"tf.estimator.train_and_evaluate(estimator, {specs})")
    [warning] = {line.rpartition(", or ")[2] for line in log if "could not have fired" in line}
    assert warning == "evaluate more often."


def test_a_scripts_own_rounds_train_no_more_after_the_stop_and_every_evaluation_is_real(log):
    rounds = """
        for last in range(2, 9, 2):
            estimator.train(input_fn, max_steps=last)
            estimator.evaluate(input_fn, steps=1)
        test_set = lambda: input_fn({}).map(lambda x, y: (x, y + 1000))
        assert estimator.evaluate(test_set, steps=1)["loss"] > 1e5"""
    assert run("--best eval/miss:max --patience 1", rounds) == 0
    assert (best_step(), tf.train.load_variable("model", "global_step")) == (2, 4)
    assert logged("model", "eval/loss")[2] < 1e5 < logged("model", "eval/best/loss")[2]
    assert sum("Stopping early at step 4" in line for line in log) == 1


def test_no_stop_is_claimed_for_evaluations_after_the_training(log):
    afterwards = """
        estimator.train(input_fn, max_steps=10)
        for step in (2, 4, 6, 10):
            estimator.evaluate(input_fn, 1, checkpoint_path="model/model.ckpt-%d" % step)"""
    assert run("--best miss:max --patience 1", afterwards, SAVES_OFTEN) == 0
    assert best_step() == 10
    assert not [line for line in log if "Stopping" in line]


def test_a_script_that_waits_for_a_step_after_the_stop_is_ended_with_an_error(monkeypatch):
    monkeypatch.setattr(control, "_LONGEST_SKIPPING_SECS", 0)
    monkeypatch.setattr(control, "_MOST_SKIPPED_CALLS", 2)
    waits = """
        while estimator.train(input_fn, steps=2).evaluate(input_fn, 1)["global_step"] < 99:
            pass"""
    with pytest.raises(SystemExit, match="92"):
        run("--best miss:min --patience 1", waits)


def test_tensorflows_train_and_evaluate_stops_too_and_makes_its_final_export():
    specs = """
        class Final(tf.estimator.Exporter):
            name = "final"
            def export(self, eval_result, is_the_final_export, **_):
                if is_the_final_export:
                    print(eval_result["global_step"], file=open("exported", "a"), flush=True)
        tf.estimator.train_and_evaluate(
            estimator,
            tf.estimator.TrainSpec(input_fn, 30),
            tf.estimator.EvalSpec(input_fn, 1, exporters=[Final()], throttle_secs=0))"""
    run("--best miss:min --patience 1", specs, SAVES_OFTEN)
    assert list(logged("model", "eval/miss")) == [2, 4, 6]
    assert (best_step(), Path("exported").read_text()) == (4, "4\n")


@pytest.mark.parametrize(
    ("then", "reason"),
    [
        ("", "ended"),
        ("assert estimator.latest_checkpoint().endswith('-5')", "used its checkpoint"),
        ("assert 'model.ckpt-5.index' in tf.gfile.ListDirectory('model')", "looked into"),
        ("assert 'model.ckpt-5.index' in listdir('model')", "looked into"),
        ("assert pathlib.Path('model/model.ckpt-5.index').exists()", "looked into"),
        ("assert 'ckpt-5' in open('model/checkpoint').read()", "looked into"),
        ("assert tf.gfile.Glob('*/model.ckpt-5.*')", "looked into"),
        ("tf.train.NewCheckpointReader('model/model.ckpt-5')", "looked into"),
        ("assert not os.system('test -e model/model.ckpt-5.index')", "started a process"),
        ("subprocess.check_call(['test', '-e', 'model/model.ckpt-5.index'])", "started a process"),
        ("os.rename('model', 'm'); os.rename('m', 'model')", "changed its model_dir"),
        ("open('lines.txt', 'w').close()", "changed"),
        ("open('model/TRAINED', 'w').close()", "wrote into"),
        ("os.symlink('model', 'link'); assert 'model.ckpt-5.index' in listdir('link')", "looked"),
    ],
)
def test_a_script_that_could_see_the_pause_gets_its_whole_training_first(then, reason, log):
    Path("lines.txt").write_text("a line\n" * 9)
    lines = f"""
        import pathlib, subprocess
        from os import listdir
        text = lambda: tf.data.TextLineDataset("lines.txt")
        batches = lambda: tf.data.Dataset.zip((input_fn({{}}), text()))
        estimator.train(lambda: batches().map(lambda batch, line: batch), max_steps=5)
        {then}"""
    assert run("--eval-every 2", lines) == 0
    assert tf.train.latest_checkpoint("model").endswith("-5")
    assert sum(f"cannot evaluate this script, because it {reason}" in line for line in log) == 1


def test_a_script_may_write_its_evaluations_data_into_model_dir():
    lines = """
        estimator.train(input_fn, max_steps=4)
        tf.io.TFRecordWriter("model/eval.tf_record").close()
        assert os.path.isdir("model") and tf.gfile.Exists("model/eval.tf_record")
        estimator.evaluate(input_fn, steps=1)"""
    assert run("--eval-every 2", lines) == 0
    assert list(logged("model", "eval/miss")) == [2, 4]


def test_an_evaluation_that_fails_costs_no_training():
    with pytest.raises(ZeroDivisionError):
        run("--eval-every 2", "estimator.train(input_fn, max_steps=5).evaluate(lambda: 1 / 0)")
    assert tf.train.latest_checkpoint("model").endswith("-5")


def test_an_unknown_metric_lists_those_that_exist(capsys):
    assert run("--eval-every 2 --best mis:min", ONCE) == 2
    assert capsys.readouterr().err.splitlines()[-1].endswith('The names there: "loss", "miss".')
    assert tf.train.latest_checkpoint("model").endswith("-2")


@pytest.mark.any_control_flow
@pytest.mark.parametrize(("estimator", "runs"), [("plain()", 6), ("on_tpu()", 2)])
def test_save_on_sigterm_saves_the_step_and_ends_by_that_signal(estimator, runs):
    hook = f"After({runs}, lambda: os.kill(os.getpid(), {int(signal.SIGTERM)}))"
    script = write_script(f"{estimator}.train(input_fn, [{hook}], steps=99)")
    status, _, err = finish(start("run", "--simulate-tpu", "2", "--save-on-sigterm", script))

    assert status == -signal.SIGTERM, err
    assert tf.train.latest_checkpoint("model").endswith("-6")
    assert logged("model", "loss") == mean_losses(6, [6])


@pytest.mark.parametrize("estimator", ["plain()", "on_tpu()"])
def test_a_paused_training_reads_the_data_that_it_was_given(estimator):
    rebinds = """
        factor = 1
        def chosen(params):
            return input_fn(params).map(lambda x, y: (x, y * factor))
        estimator.train(chosen, max_steps=4)
        factor = 100
        estimator.evaluate(chosen, steps=1)"""
    run("--simulate-tpu 2 --eval-every 2", rebinds, estimator)
    assert logged("model", "loss") == mean_losses(4, [2, 4])
    assert all(loss > 1000 for loss in logged("model", "eval/loss").values())


@pytest.mark.parametrize(
    "arguments",
    [
        "lambda: tf.data.make_one_shot_iterator(input_fn({})).get_next()",
        pytest.param(
            "input_fn, [tf.data.experimental.CheckpointInputPipelineHook(estimator)]",
            marks=needs_input_checkpoints,
        ),
    ],
)
def test_rounds_go_on_in_the_input_however_it_is_read(arguments):
    lines = f"estimator.train({arguments}, max_steps=6); estimator.evaluate(input_fn, steps=1)"
    run("--eval-every 2", lines)
    assert logged("model", "loss") == mean_losses(6, [2, 4, 6])


def test_of_two_evaluations_of_a_step_the_second_can_be_chosen(log):
    both = """
        estimator.train(input_fn, steps=2)
        estimator.evaluate(input_fn, steps=1, name="train")
        print(estimator.evaluate(input_fn, steps=2, name="dev")["loss"], file=open("dev", "w"))"""
    run("--best loss", both)
    assert [line for line in log if line.endswith("--best dev/loss.")]
    shutil.rmtree("model")
    tf.summary.FileWriterCache.clear()
    run("--best dev/loss", both)
    best = json.loads(Path("model/export/best/best.json").read_text())
    assert best["value"] == pytest.approx(float(Path("dev").read_text()))


def test_after_the_last_round_all_that_names_no_checkpoint_comes_from_the_best(log):
    predicts = """
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, predictions=tf.train.get_global_step()[None])"""
    lines = """
        estimator = plain().train(input_fn, max_steps=8)
        assert estimator.evaluate(input_fn, steps=1)["global_step"] == 4
        assert next(estimator.predict(input_fn)) == estimator.get_variable_value("global_step") == 4
        assert estimator.latest_checkpoint() == "model/export/best/model.ckpt-4"
        assert next(estimator.predict(input_fn, checkpoint_path="model/model.ckpt-8")) == 8"""
    model = textwrap.dedent(predicts)
    script = write_script(lines, model + textwrap.dedent(MODEL))
    text = Path(script).read_text().replace("- labels\n", "- (0.0 if labels is None else labels)\n")
    Path(script).write_text(text)
    assert main(["run", "--eval-every", "2", "--best", "miss:min", script]) == 0
    assert sum("gets the best checkpoint, of step 4" in line for line in log) == 1


def test_a_metric_whose_name_tells_no_direction_is_refused_before_the_script_starts(capsys):
    assert run("--best miss", "open('started', 'w')") == 2
    assert "miss:min or miss:max" in capsys.readouterr().err
    assert not Path("started").exists()


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("estimator.train(input_fn, steps=2)", "the script evaluated nothing"),
        ("estimator.evaluate(input_fn, steps=1)", "the evaluation found no checkpoint"),
        (
            "estimator.train(input_fn, steps=2).evaluate(lambda: input_fn({}).take(0))",
            "the evaluation read no example",
        ),
    ],
)
def test_best_says_why_it_kept_nothing(lines, cause, log):
    assert run("--best loss", lines) == 0
    assert f"--best has kept nothing, because {cause}." in log
    assert not Path("model/export/best").exists()


def test_a_folder_that_is_already_at_max_steps_is_named_as_the_cause(log):
    for _ in range(2):
        run("", "estimator.train(input_fn, max_steps=2)")
    assert "already has a checkpoint of step 2, and max_steps is 2" in log[-1]


def test_the_report_follows_the_direction_that_the_run_was_given(capsys):
    run(
        "--eval-every 2 --best loss:max", "estimator.train(input_fn, steps=4).evaluate(input_fn, 1)"
    )
    capsys.readouterr()
    main(["report", "--json", "model"])
    losses = logged("model", "eval/loss")
    found = json.loads(capsys.readouterr().out)[0]["values"]["eval/loss"]["best_step"]
    assert found == best_step() == max(losses, key=losses.get) != min(losses, key=losses.get)


def test_an_error_in_the_rest_of_a_training_is_not_hidden_by_the_look_that_set_it_off():
    lines = """
        estimator.train(input_fn, [After(3, lambda: open("missing"))], max_steps=5)
        os.path.exists("model/checkpoint")"""
    with pytest.raises(FileNotFoundError, match="missing"):
        run("--eval-every 2", lines)


def test_a_hook_that_is_given_to_both_calls_works_as_under_python():
    lines = """
        hooks = [tf.train.LoggingTensorHook(["mse"], 1, formatter=str), tf.train.StepCounterHook()]
        estimator.train(input_fn, hooks, max_steps=5).evaluate(input_fn, 1, hooks)"""
    assert run("--eval-every 2", lines) == 0
    assert list(logged("model", "eval/miss")) == [5]


def test_the_pauses_push_none_of_the_scripts_checkpoints_out():
    config = "tf.estimator.RunConfig('model', save_checkpoints_steps=6, keep_checkpoint_max=3)"
    lines = "estimator.train(input_fn, max_steps=13).evaluate(input_fn, 1)"
    run("--eval-every 2", lines, f"tf.estimator.Estimator(model_fn, config={config})")
    kept = [f"model.ckpt-{step}" for step in (12, 13, 6)]
    assert sorted(path.stem for path in Path("model").glob("*.index")) == kept


def test_a_folder_in_which_tensorflow_finds_no_checkpoint_is_refused(capsys):
    assert run("--eval-every 2", ONCE, "tf.estimator.Estimator(model_fn, 'sizes=[64, 32]')") == 2
    assert "does not find the checkpoint" in capsys.readouterr().err


def test_neither_another_models_checkpoint_nor_a_test_sets_result_becomes_the_best():
    lines = """
        other = tf.estimator.Estimator(model_fn, "other").train(input_fn, steps=4)
        estimator.train(input_fn, steps=2).evaluate(input_fn, 1, name="dev")
        estimator.evaluate(input_fn, 1, checkpoint_path=other.latest_checkpoint(), name="dev")
        estimator.train(input_fn, steps=2).evaluate(input_fn, 1, name="test")
        estimator.train(input_fn, steps=1).evaluate(input_fn, 1, name="dev")"""
    run("--best miss:min", lines)
    assert (logged("model/evaluations.jsonl", "eval/miss"), best_step()) == ({2: 2, 5: 1}, 5)


def test_each_trial_in_a_cleared_folder_gets_its_best():
    lines = """
        import shutil
        for _ in range(2):
            shutil.rmtree("model", ignore_errors=True)
            tf.summary.FileWriterCache.clear()
            assert plain().train(input_fn, steps=6).evaluate(input_fn, 1)["global_step"] == 4"""
    assert run("--eval-every 2 --best miss:min", lines) == 0


def test_tensorflows_train_and_evaluate_still_returns_its_metrics_after_the_stop():
    lines = """
        for last in range(2, 11, 2):
            specs = tf.estimator.TrainSpec(input_fn, last), tf.estimator.EvalSpec(input_fn, 1)
            metrics, _ = tf.estimator.train_and_evaluate(estimator, *specs)
        assert metrics["global_step"] == 4"""
    assert run("--best miss:min --patience 1", lines) == 0
    assert tf.train.latest_checkpoint("model").endswith("-6")


def test_a_script_with_our_own_loop_is_scored_once():
    lines = """
        import tfhooks
        options = dict(max_steps=4, eval_every_n_steps=2, eval_steps=1)
        result = tfhooks.train_and_evaluate(estimator, input_fn, input_fn, **options)
        assert [record.step for record in result.history] == [2, 4]"""
    assert run("--best loss --eval-every 3", lines) == 0


@pytest.mark.parametrize(
    ("flags", "needs"),
    [
        ("--eval-every 2", "--eval-every needs a job in one process"),
        ("--best loss --patience 2", "--patience needs tf.estimator.train_and_evaluate"),
    ],
)
def test_what_a_cluster_cannot_agree_on_is_refused_before_step_1(flags, needs, monkeypatch, capsys):
    monkeypatch.setenv("TF_CONFIG", "{}")
    joins_late = f"(os.environ.update(TF_CONFIG={config_of('chief', worker=1)!r}), plain())[1]"
    assert run(flags, ONCE, joins_late) == 2
    assert needs in capsys.readouterr().err
    assert not tf.train.latest_checkpoint("model")


def test_a_checkpoint_whose_step_is_past_its_name_keeps_its_evaluation_and_stays_the_best():
    """Asynchronous workers move the step while the chief saves."""
    lines = """
        class Worker(tf.train.CheckpointSaverListener):
            def begin(self):
                self.step = tf.assign_add(tf.train.get_global_step(), 2)

            def before_save(self, session, step):
                if step == 2:
                    session.run(self.step)

        estimator.train(input_fn, max_steps=int(sys.argv[1]), saving_listeners=[Worker()])
        estimator.evaluate(input_fn, steps=1)"""
    script = write_script(f"estimator = plain()\n{textwrap.dedent(lines)}", MODEL)
    for last_step in ("2", "7"):
        assert main(["run", "--best", "miss:min", script, last_step]) == 0
    assert Path("model/model.ckpt-2.index").exists()
    assert logged("model/evaluations.jsonl", "eval/miss") == {4: 0, 7: 3}
    assert best_step() == 4


def test_an_evaluator_without_patience_withdraws_an_earlier_jobs_request_to_stop(monkeypatch):
    """Or a later job with that patience would stop at once, however much the model has improved."""
    for step in (4, 6):
        monkeypatch.delenv("TF_CONFIG", raising=False)
        assert run("", f"estimator.train(input_fn, max_steps={step})") == 0
        monkeypatch.setenv("TF_CONFIG", config_of("evaluator"))
        assert run("--best miss:min --patience 1", "estimator.evaluate(input_fn, 1)") == 0
    request = Path("model/tfhooks/stop_request.json")
    assert request.exists()
    assert run("--best miss:min", "estimator.evaluate(input_fn, 1)") == 0
    assert not request.exists()
