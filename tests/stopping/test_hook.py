import json
import signal
import sys
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.stopping.curves import AtStep, append, batches, encoded, kill, on_curve
from tests.support.jobs import counting_op
from tests.support.python import run_python
from tests.support.regression import PATHS, Job
from tests.support.versions import IS_TF1

SAMPLE = Path(__file__).parents[1] / "formats" / "early_stopping_1.json"


def window_job(path, model_dir, hooks=None, loop=5, **options):
    """Watches a training metric that follows the curve."""
    options = {"patience": 3, "every_n_steps": 10, "state_dir": model_dir, **options}
    hooks = [] if hooks is None else hooks

    def watch(model):
        model.metrics.scalar("loss", on_curve(after=model.train_op))
        model.metrics.scalar("other", model.loss)
        hooks.append(tfhooks.EarlyStoppingHook("loss", metrics=model.metrics, **options))
        return hooks[-1:]

    return Job(path, model_dir, watch, loop=loop, save_checkpoints_steps=20)


def evaluated_job(path, model_dir):
    """Its evaluation loss follows the curve."""

    def watch(model):
        if not model.training:
            model.loss = on_curve()
        return []

    return Job(path, model_dir, watch, loop=5, save_checkpoints_steps=10)


def run_stock_loop(job, hooks=()):
    with job._device():
        tf.estimator.train_and_evaluate(
            job.estimator,
            tf.estimator.TrainSpec(batches, max_steps=100, hooks=hooks),
            tf.estimator.EvalSpec(batches, steps=1, throttle_secs=0, hooks=hooks),
        )


def steps_in_bare_session(make_hook, limit=30):
    """Trains on a constant loss. Returns the number of steps, and the hook."""
    with tf.Graph().as_default():
        train_op, metrics = counting_op(), tfhooks.HostCallBuilder()
        metrics.scalar("loss", 1.0)
        metrics.ratio("never", 0.0, 0.0)
        metrics.build(train_op)
        hook, steps = make_hook(metrics), 0
        with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
            while steps < limit and not session.should_stop():
                steps = session.run(train_op)
    return steps, hook


def on_windows(state_dir=None, metric="loss", **options):
    options = {"patience": 3, "every_n_steps": 2, "state_dir": state_dir, **options}
    return lambda metrics: tfhooks.EarlyStoppingHook(metric, metrics=metrics, **options)


def on_events(folder, metric="loss", **options):
    options = {"patience": 2, "every_n_steps": 2, **options}
    return lambda _: tfhooks.EarlyStoppingHook(metric, eval_dir=folder, **options)


@pytest.mark.parametrize("path", PATHS)
def test_windows_stop_the_job_at_the_expected_step_for_good(path, tmp_path, log):
    hooks = []
    job = window_job(path, tmp_path, hooks).train(100)
    assert (job.step, hooks[-1].best_step, hooks[-1].best_value) == (70, 40, 3.0)
    assert log == [f"Stopping early at step 70: {hooks[-1].stop_reason}"]
    state = json.loads((tmp_path / "early_stopping.json").read_text())
    assert state == json.loads(SAMPLE.read_text())

    assert job.train(100).step == 70
    assert (hooks[-1].best_step, hooks[-1].stop_reason) == (40, state["stop_reason"])


def test_a_long_tpu_loop_is_judged_by_window_and_stops_at_its_end(tmp_path):
    hooks = []
    job = window_job(4, tmp_path, hooks, loop=45).train(200)
    assert (job.step, hooks[-1].best_step) == (90, 40)


@pytest.mark.parametrize("path", ["plain", 4])
def test_patience_survives_a_kill(path, tmp_path):
    run_python("-m", __name__, json.dumps(path), tmp_path, expect=-signal.SIGKILL)
    job = window_job(path, tmp_path)
    assert job.step == 40  # So the window of step 50 comes twice.
    assert job.train(100).step == 70


def test_evaluations_stop_the_stock_loop_at_the_expected_step(tmp_path):
    hook = tfhooks.EarlyStoppingHook("loss", patience=3, every_n_steps=10)
    job = evaluated_job("plain", tmp_path)
    run_stock_loop(job, [hook])  # The same hook is in both specs, as a cluster needs.
    assert (job.step, hook.best_step, hook.best_value) == (70, 40, 3.0)
    run_stock_loop(job, [tfhooks.EarlyStoppingHook("loss", patience=3)])
    assert job.step == 70


def test_evaluations_stop_a_tpu_job_from_training_hooks(tmp_path):
    folder = tmp_path / "scores"
    points = iter([(10, 2.0), (20, 1.0), (30, 1.0), (40, 1.5), (50, 0.0)])
    evaluator = AtStep(10, lambda _: append(folder, encoded([next(points)])))

    def watch(model):
        return [evaluator, on_events(folder, every_n_steps=10)(None)]

    assert Job(4, tmp_path, watch, loop=10).train(100).step == 40


def test_checkpoints_are_the_same_with_the_hook_and_without(tmp_path):
    plain = Job("plain", tmp_path, lambda model: []).train(5)
    names = plain.estimator.get_variable_names()
    assert window_job("plain", tmp_path).train(5).estimator.get_variable_names() == names
    assert plain.train(5).step == 15


def test_one_hook_keeps_its_patience_across_train_calls(tmp_path):
    hook = tfhooks.EarlyStoppingHook("loss", patience=3, metrics={"loss": "c:0"}, every_n_steps=10)

    def watch(model):
        tf.identity(on_curve(after=model.train_op), name="c")
        return []

    job = Job("plain", tmp_path, watch)
    assert [job.train(30, hooks=[hook]).step for _ in range(4)] == [30, 60, 70, 70]


def test_observations_before_min_steps_are_ignored():
    steps, hook = steps_in_bare_session(on_windows(min_steps=10))
    assert (steps, hook.best_step) == (16, 10)


def test_a_window_with_no_value_is_no_observation():
    assert steps_in_bare_session(on_windows(metric="never", mode="min"))[0] == 30


def test_a_cadence_in_seconds_polls_too(tmp_path):
    hook = on_events(tmp_path, every_n_steps=None, every_n_secs=1e-6)(None)
    evaluator = AtStep(5, lambda _: append(tmp_path, encoded([(1, 1.0), (2, 1.0), (3, 1.0)])))
    assert Job("plain", tmp_path / "model", lambda _: [evaluator, hook]).train(30).step == 5


def test_a_job_that_nothing_evaluates_is_told_so(tmp_path, log):
    assert steps_in_bare_session(on_events(tmp_path / "eval"))[0] == 30
    assert [f'No evaluation of "loss" has arrived in "{tmp_path}/eval"' in x for x in log] == [True]


def test_a_stop_by_the_evaluations_of_another_run_is_pointed_out(tmp_path, log):
    append(tmp_path, encoded([(100, 1.0), (200, 1.0), (300, 1.0)]))
    assert steps_in_bare_session(on_events(tmp_path))[0] == 0
    assert "has seen step 300, and this job is only at step 0" in log[-1]


def test_a_misspelt_training_metric_is_an_error_before_step_1():
    with pytest.raises(ValueError, match=r'no "los" in .*: "loss", "never"'):
        steps_in_bare_session(on_windows(metric="los", mode="min"))


def test_a_misspelt_evaluation_metric_is_an_error_after_a_checkpoint(tmp_path):
    job = evaluated_job("plain", tmp_path)
    with pytest.raises(ValueError, match=r'no "los" in .*: "loss"\.'):
        run_stock_loop(
            job, [tfhooks.EarlyStoppingHook("los", mode="min", patience=3, every_n_steps=13)]
        )
    assert job.step == 13


def test_the_hook_needs_one_thing_to_watch(tmp_path):
    with pytest.raises(ValueError, match="Both eval_dir and metrics"):
        steps_in_bare_session(on_windows(eval_dir=tmp_path))
    with pytest.raises(ValueError, match="nothing to watch"):
        steps_in_bare_session(on_events(None))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("source", ["windows", "events"])
def test_a_state_file_of_format_1_keeps_a_job_stopped(tmp_path, encoding, source):
    (tmp_path / "early_stopping.json").write_text(SAMPLE.read_text(), encoding)
    events = on_events(tmp_path / "gone", patience=3, state_dir=tmp_path)
    steps, hook = steps_in_bare_session(on_windows(tmp_path) if source == "windows" else events)
    assert (steps, hook.best_step, hook.best_value) == (0, 40, 3.0)
    assert "up to step 70" in hook.stop_reason


def test_more_patience_lets_a_stopped_job_go_on(tmp_path):
    assert steps_in_bare_session(on_windows(tmp_path))[0] == 8
    assert steps_in_bare_session(on_windows(tmp_path, patience=5))[0] == 12


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"\xff\x00\xfe",
        b"[1]",
        SAMPLE.read_bytes()[:-30],
        SAMPLE.read_bytes().replace(b'"misses": 3', b'"misses": "3"'),
        SAMPLE.read_bytes().replace(b"3.0", b"NaN"),
        SAMPLE.read_bytes().replace(b"best_step", b"bxst_step"),
    ],
    ids=["empty", "binary", "list", "torn", "text", "nan", "key"],
)
def test_a_damaged_state_file_is_named_and_set_aside(tmp_path, log, content):
    path = tmp_path / "early_stopping.json"
    path.write_bytes(content)
    assert steps_in_bare_session(on_windows(tmp_path))[0] == 8
    assert f'"{path}" is damaged' in log[0]
    assert (tmp_path / "early_stopping.json.damaged").read_bytes() == content


@pytest.mark.parametrize(
    ("change", "message"),
    [({"metric": "accuracy"}, "a state_dir of its own"), ({"format": 2}, "Upgrade tfhooks")],
)
def test_a_state_file_that_is_not_this_hooks_is_left_alone(tmp_path, change, message):
    path, content = tmp_path / "early_stopping.json", {**json.loads(SAMPLE.read_text()), **change}
    path.write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        steps_in_bare_session(on_windows(tmp_path))
    assert json.loads(path.read_text()) == content


def test_a_state_file_that_cannot_be_written_gives_one_warning(tmp_path, log, monkeypatch):
    def full_disk(*_):
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")

    monkeypatch.setattr("tfhooks.files.write_atomically", full_disk)
    assert steps_in_bare_session(on_windows(tmp_path))[0] == 8
    assert sum("Cannot write" in line for line in log) == 1


@pytest.mark.skipif(IS_TF1, reason="TensorFlow 1 has no ram://")
def test_an_object_store_holds_the_stop(tmp_path):
    watch = on_windows(f"ram://{tmp_path.name}")
    assert [steps_in_bare_session(watch)[0] for _ in range(2)] == [8, 0]


if __name__ == "__main__":
    tfhooks.compat.enable_estimator()
    window_job(json.loads(sys.argv[1]), sys.argv[2]).train(100, hooks=[AtStep(55, kill)])
