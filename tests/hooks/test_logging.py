import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.support.regression import (
    BATCH,
    PATHS,
    Job,
    Recorder,
    X,
    Y,
    log_loss,
    numpy_steps,
    start_at,
    windows,
)
from tests.support.workers import remote_worker


def watch_several(records):
    def watch(model):
        model.metrics.scalar("loss", model.loss)
        model.metrics.scalar("steps", 1, window="sum")
        model.metrics.scalar("worst", tf.reduce_max(model.errors), reduce="max", window="max")
        model.metrics.accuracy("sign", model.labels > 0, model.guesses > 0)
        return [tfhooks.LoggingHook(model.metrics, every_n_steps=10, writers=[records])]

    return watch


def assert_matches_numpy(records, record_steps):
    assert records.steps == record_steps
    for (_, values), window in zip(records, windows(record_steps[-1], record_steps)):
        expected = {
            "loss": np.mean([step.loss for step in window]),
            "steps": len(window),
            "worst": np.max([step.errors for step in window]),
            "sign": np.mean([(step.labels > 0) == (step.guesses > 0) for step in window]),
        }
        assert values == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("path", "loop"),
    [("plain", 1), *[(path, loop) for path in ("cpu", 1, 4, 8) for loop in (1, 3, 100)]],
)
def test_records_equal_numpys_windows_across_a_resume(tmp_path, path, loop):
    records = Recorder()
    Job(path, tmp_path, watch_several(records), loop=loop).train(23).train(104)
    assert_matches_numpy(records, [10, 20, 23, *range(30, 121, 10), 127])


def test_records_equal_numpys_windows_with_the_worker_in_another_process(tmp_path):
    records = Recorder()
    with remote_worker() as master:
        for loop, steps in [(3, 23), (100, 104), (1, 3)]:
            Job(8, tmp_path, watch_several(records), loop=loop, master=master).train(steps)
    assert_matches_numpy(records, [10, 20, 23, *range(30, 121, 10), 127, 130])


@pytest.mark.parametrize("mode", ["PER_HOST_V2", "BROADCAST"])
def test_other_input_modes_report_the_same(tmp_path, mode):
    records = Recorder()
    pipeline = {"per_host_input_for_training": getattr(tf.estimator.tpu.InputPipelineConfig, mode)}
    Job(4, tmp_path, watch_several(records), tpu_config=pipeline).train(10)
    assert_matches_numpy(records, [10])


def test_the_stock_hook_fails_on_a_tpu_where_ours_works(tmp_path):
    def stock(model):
        return [tf.train.LoggingTensorHook({"loss": model.loss}, every_n_iter=1)]

    with pytest.raises(ValueError, match=r"not fetchable|should have graph attribute"):
        Job(8, tmp_path, stock).train(3)

    records = Recorder()
    Job(8, tmp_path, log_loss([records], every_n_steps=1)).train(3)
    expected = [step.loss for step in numpy_steps(3).values()]
    assert records.column("loss") == pytest.approx(expected, rel=1e-4)


def test_records_appear_while_a_long_loop_is_still_running(tmp_path):
    """The loop cannot end until a record is out, because a second host_call holds it up."""
    first_record, released = threading.Event(), []

    def hold_up(step):
        if step[0] == 20:
            released.append(first_record.wait(30))

    def watch(model):
        with tf.control_dependencies([model.train_op]):
            step = tf.reshape(tf.train.get_global_step().read_value(), [1])
        holding = (lambda step: [tf.py_func(hold_up, [step], [])], [step])
        model.host_call = lambda built: tfhooks.merge_host_calls(built, holding)
        return log_loss([lambda step, values: first_record.set()], every_n_steps=10)(model)

    Job(2, tmp_path, watch, loop=1000).train(200)
    assert released == [True]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("start", [2**24, 2**31, 2**40])
def test_large_steps_and_counts_stay_exact(tmp_path, path, start):
    records = Recorder()

    def watch(model):
        model.metrics.scalar("copy", tf.train.get_global_step(), window="last")
        return [tfhooks.LoggingHook(model.metrics, every_n_steps=1, writers=[records])]

    start_at(tmp_path, start)
    Job(path, tmp_path, watch).train(3)
    assert records.steps == records.column("copy") == [start + 1, start + 2, start + 3]


@pytest.mark.parametrize("path", PATHS)
def test_an_evaluation_gives_one_record_at_its_checkpoints_step(tmp_path, path):
    records = Recorder()
    job = Job(path, tmp_path, log_loss([records], every_n_steps=1)).train(4)
    records.clear()
    job.evaluate()
    loss = np.mean((X @ numpy_steps(4)[4].weights - Y) ** 2)
    assert records == [(4, {"eval/loss": pytest.approx(loss, rel=1e-4)})]


@pytest.mark.parametrize("path", PATHS)
def test_two_hooks_read_one_builder_at_their_own_cadences(tmp_path, path):
    often, seldom = Recorder(), Recorder()

    def watch(model):
        hooks = log_loss([often], every_n_steps=2)(model)
        return [*hooks, tfhooks.LoggingHook(model.metrics, every_n_steps=6, writers=[seldom])]

    Job(path, tmp_path, watch).train(6)
    assert (often.steps, seldom.steps) == ([2, 4, 6], [6])
    assert seldom.column("loss") == pytest.approx([np.mean(often.column("loss"))])


@pytest.mark.parametrize("path", ["plain", "cpu"])
def test_with_no_metrics_it_reports_the_estimators_loss(tmp_path, path):
    records = Recorder()
    hook = tfhooks.LoggingHook(every_n_steps=5, writers=[records])
    job = Job(path, tmp_path, lambda model: []).train(10, hooks=[hook])
    result = job.evaluate(hooks=[hook])
    means = [np.mean([step.loss for step in window]) for window in windows(10, [5, 10])]
    assert records.steps == [5, 10, 10]
    assert records.column("loss") == pytest.approx(means, rel=1e-4)
    assert records.column("eval/loss") == pytest.approx([result["loss"]])


def test_on_a_tpu_the_estimators_loss_is_the_first_cores_last_step(tmp_path):
    records = Recorder()
    hook = tfhooks.LoggingHook(every_n_steps=4, writers=[records])
    Job(4, tmp_path, lambda model: [], loop=5).train(10, hooks=[hook]).evaluate(hooks=[hook])
    expected = [np.mean(numpy_steps(10)[step].errors[: BATCH // 4] ** 2) for step in (5, 10)]
    assert records.steps == [5, 10]
    assert records.column("loss") == pytest.approx(expected, rel=1e-4)


def test_a_dict_takes_tensors_names_and_variables(tmp_path):
    records = Recorder()

    def watch(model):
        tensors = {"a": model.loss, "b": "mse", "c": "mse:0", "d": tf.train.get_global_step()}
        return [tfhooks.LoggingHook(tensors, every_n_steps=1, writers=[records])]

    Job("plain", tmp_path, watch).train(50)
    assert records == [
        (n, pytest.approx({"a": step.loss, "b": step.loss, "c": step.loss, "d": n}, rel=1e-4))
        for n, step in numpy_steps(50).items()
    ]


def test_a_tensor_from_inside_the_tpu_loop_is_named_with_the_fix(tmp_path):
    job = Job(2, tmp_path, lambda model: [tfhooks.LoggingHook({"my_loss": model.loss})])
    with pytest.raises(ValueError, match=r'"my_loss" is computed inside the TPU loop.*host_call='):
        job.train(3)
    assert job.estimator.latest_checkpoint() is None


def test_a_misspelt_tensor_name_lists_near_matches(tmp_path):
    job = Job("plain", tmp_path, lambda model: [tfhooks.LoggingHook({"loss": "mse_:0"})])
    with pytest.raises(ValueError, match=r'"mse_:0".*Near matches: mse'):
        job.train(1)


def test_the_result_of_build_is_not_a_builder():
    with pytest.raises(TypeError, match="the builder itself"):
        tfhooks.LoggingHook((print, []))


def run_bare(increments, **options):
    """A hand-written loop whose step grows by these increments. The value is the run's number."""
    records = Recorder()
    with tf.Graph().as_default():
        increment, value = tf.placeholder(tf.int64, []), tf.placeholder(tf.float32, [])
        train_op = tf.assign_add(tf.train.get_or_create_global_step(), increment)
        metrics = tfhooks.HostCallBuilder()
        metrics.scalar("run", value)
        metrics.build(train_op)
        hook = tfhooks.LoggingHook(metrics, writers=[records], **options)
        with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
            for run, step in enumerate(increments, start=1):
                session.run(train_op, {increment: step, value: run})
                assert session.run(tf.train.get_global_step()) == sum(increments[:run])
    return [(step, values["run"]) for step, values in records]


def test_a_step_that_jumps_keeps_the_rhythm():
    assert run_bare([7, 7, 7, 7, 25, 1], every_n_steps=10) == [
        (14, 1.5),
        (21, 3),
        (53, 4.5),
        (54, 6),
    ]


def test_a_step_that_repeats_gives_one_record():
    assert run_bare([0, 0, 1] * 4 + [0], every_n_steps=2) == [(2, 3.5), (4, 9.5)]


def test_a_dict_in_a_hand_written_loop_has_exact_steps():
    records = Recorder()
    with tf.Graph().as_default():
        train_op = tf.assign_add(tf.train.get_or_create_global_step(), 1)
        hook = tfhooks.LoggingHook({"after": train_op + 0}, every_n_steps=1, writers=[records])
        with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
            for _ in range(500):
                session.run(train_op)
    assert records.steps == records.column("after") == list(range(1, 501))


def test_the_default_is_a_console_line_every_100_steps(tmp_path, log):
    Job("cpu", tmp_path, log_loss(None)).train(120)
    means = [np.mean([step.loss for step in window]) for window in windows(120, [100, 120])]
    assert log == [f"step 100 | loss {means[0]:.4g}", f"step 120 | loss {means[1]:.4g}"]
