"""Watching changes, stalls and ends no job, whatever surrounds it."""

import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.cli.scripts import logged, write_script
from tests.instrumentation.stock_model import batches, make_estimator, series, stock_model
from tests.instrumentation.test_instrument import mean_losses
from tests.instrumentation.test_values import norms
from tests.support.events import load_scalars
from tests.support.jobs import counting_estimator, counting_session, needs_input_checkpoints, ones
from tests.support.python import run_python
from tests.support.regression import Job, Recorder, Y, log_loss
from tests.support.versions import IS_TF1
from tfhooks.cli import main


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.any_control_flow
@pytest.mark.skipif(IS_TF1, reason="needs TensorFlow 2's strategy")
def test_replicas_with_a_collective_all_reduce_train_and_report():
    """Its sum waits for every replica, as NCCL's does between GPUs."""
    script = write_script("""
        tf.disable_eager_execution()
        kind = tf.compat.v2.distribute.MultiWorkerMirroredStrategy
        config = tf.estimator.RunConfig(
            "model",
            train_distribute=kind._from_local_devices(("/CPU:0", "/CPU:1")),
            session_config=tf.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True))
        halves = lambda: input_fn({"batch_size": BATCH // 2})
        tf.estimator.Estimator(model_fn, config=config).train(halves, steps=4)""")
    run_python("-m", "tfhooks", "run", "--every", "1", "--grad-norm", script)
    assert logged("model", "loss") == mean_losses(4, [1, 2, 3, 4])
    assert logged("model", "grad_norm") == pytest.approx(norms(4), rel=1e-4)


class Tee:
    def write(self, text):
        pass


def closed():
    file = io.StringIO()
    file.close()
    return file


@pytest.mark.parametrize("stderr", [Tee, closed, lambda: None])
def test_any_stderr_gives_the_same_numbers(stderr, monkeypatch):
    script = write_script("plain().train(input_fn, steps=8)")
    monkeypatch.setattr(sys, "stderr", stderr())
    assert main(["run", "--every", "4", "--jsonl", "log.jsonl", script]) == 0
    assert logged("log.jsonl", "loss") == mean_losses(8, [4, 8])


@pytest.mark.any_control_flow
def test_a_pipe_that_nobody_reads_does_not_hold_training_up():
    program = """if True:
        import os, tensorflow.compat.v1 as tf, tfhooks
        from tests.support.jobs import counting_session
        from tfhooks.writers import delivery
        delivery.HUNG_AFTER_SECS = 0.1
        os.dup2(os.pipe()[1], 2)
        writers = [tfhooks.ConsoleWriter(), tfhooks.JsonlWriter("log.jsonl")]
        hook = tfhooks.LoggingHook({"x" * 500: 1.0}, every_n_steps=1, writers=writers)
        with counting_session([hook]) as run:
            run(500)
        os._exit(0)"""
    run_python("-c", program)
    assert len(tfhooks.read_records("log.jsonl")) == 500


def test_a_log_that_breaks_in_one_round_does_not_end_the_next(tmp_path, log):
    job = Job("plain", "model", log_loss([tfhooks.JsonlWriter("logs/log.jsonl")])).train(2)
    os.rename("logs", "moved")
    (tmp_path / "logs").touch()
    assert job.train(2).step == 4
    assert any("Training goes on" in line for line in log)
    assert list(tmp_path.rglob("*.tmp")) == []


def test_a_users_own_class_named_estimator_changes_nothing():
    class Estimator:
        def train(self):
            with tf.Graph().as_default():
                step = tf.train.get_or_create_global_step()
                train_op, metrics = step.assign_add(1), tfhooks.HostCallBuilder()
                metrics.scalar("one", 1.0)
                metrics.build(train_op)
                hooks = [tfhooks.LoggingHook(metrics, writers=[])]
                with tf.train.MonitoredSession(hooks=hooks) as session:
                    session.run(train_op)
                    return [session.run(step) for _ in range(3)]

    assert Estimator().train() == [1, 1, 1]


def test_a_tensor_may_be_given_by_name_and_its_line_is_said(sources):
    records = Recorder()
    hook = tfhooks.LoggingHook({"error": "mse"}, writers=records)
    Job("plain", "model", lambda model: []).train(3, hooks=[hook])
    assert series(records, "error") == mean_losses(3, [3])
    assert [line for line in sources if "regression.py:" in line and 'name="mse"' in line]


def test_an_input_that_ends_ends_a_job_with_a_stock_hook_quietly():
    def extras(model):
        hook = tf.train.LoggingTensorHook({"bias": model.bias}, every_n_iter=2)
        return {"training_hooks": [hook]}

    records = Recorder()
    estimator = make_estimator(
        "plain", "m", tfhooks.instrument(stock_model(extras), writers=records)
    )
    estimator.train(lambda: batches({}).take(5))
    assert series(records, "loss") == mean_losses(5, [5])
    assert list(series(records, "bias")) == [2, 4, 5]


@needs_input_checkpoints
def test_a_checkpointed_input_goes_on_across_rounds():
    records = Recorder()
    estimator = make_estimator("plain", "m", tfhooks.instrument(stock_model(), writers=records))
    hooks = [tf.data.experimental.CheckpointInputPipelineHook(estimator)]
    rounds = {"max_steps": 6, "eval_every_n_steps": 3, "eval_steps": 1, "hooks": hooks}
    tfhooks.train_and_evaluate(estimator, batches, batches, **rounds)
    assert series(records, "loss") == mean_losses(6, [3, 6])


def test_an_evaluations_error_that_the_user_caught_leaves_early_stopping_on():
    estimator = counting_estimator("model")
    hook = tfhooks.EarlyStoppingHook("loss", patience=1, every_n_steps=1)

    def broken():
        return ones().map(lambda x: tf.check_numerics(x / 0, "a bad example"))

    estimator.train(ones, [hook], steps=1)
    with pytest.raises(tf.errors.InvalidArgumentError):
        estimator.evaluate(broken, steps=1, hooks=[hook])
    for _ in range(3):
        estimator.evaluate(ones, steps=1)
        estimator.train(ones, [hook], steps=1)
    assert estimator.get_variable_value("global_step") == 2


@pytest.mark.any_control_flow
def test_every_class_can_be_made_before_enable_estimator():
    program = """if True:
        import tfhooks
        names = [getattr(tfhooks, name) for name in tfhooks.__all__]
        hook = tfhooks.EarlyStoppingHook("loss", patience=1)
        exporter = tfhooks.BestCheckpointExporter("loss")
        tfhooks.compat.enable_estimator()
        import tensorflow.compat.v1 as tf
        tf.estimator.EvalSpec(print, hooks=[hook], exporters=[exporter])"""
    run_python("-c", program)


def test_a_streaming_metric_is_left_out_where_it_would_be_one_cores(log):
    records = Recorder()

    def watch(model):
        model.metrics.scalar("loss", model.loss)
        with tf.variable_scope("", use_resource=True):
            model.metrics.scalar("so_far", tf.metrics.mean(model.errors)[1])
        return [tfhooks.LoggingHook(model.metrics, writers=records)]

    Job(2, "model", watch).train(3)
    assert list(records[0][1]) == ["loss"]
    assert ['"so_far" is left out on a TPU' in line for line in log] == [True]


@pytest.mark.parametrize("path", ["plain", 2])
def test_wide_numbers_keep_their_digits_and_trip_no_guard(path):
    records, values = (
        Recorder(),
        {"big": 1e38, "fine": 1 + 2**-45, "small": -1e-20, "n": 2**52 + 1},
    )

    def watch(model):
        model.metrics.scalars({name: tf.constant(np.array(v)) for name, v in values.items()})
        hook = tfhooks.LoggingHook(model.metrics, writers=records)
        return [hook, tfhooks.NanGuardHook(model.metrics)]

    Job(path, "model", watch).train(1)
    assert records == [(1, values)]


def test_two_jobs_may_write_one_file():
    def hook(name):
        writer = tfhooks.CsvWriter(name)
        return tfhooks.LoggingHook({name: 1.0}, every_n_steps=1, writers=[writer])

    os.symlink("log.csv", "same.csv")  # As in another process, this writer opens it by itself.
    with counting_session([hook("log.csv")]) as one, counting_session([hook("same.csv")]) as other:
        for _ in range(100):
            one(1), other(1)
    records = tfhooks.read_records("log.csv")
    assert records == [(step, {"log.csv": 1, "same.csv": 1}) for step in range(1, 101)]


def test_each_file_takes_up_its_work_again_after_a_full_disk():
    script = write_script("""
        import resource, tfhooks
        from tfhooks.writers.delivery import flush_all
        def allow(size):
            flush_all()
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        hooks = [After(2, lambda: allow(20)), After(5, lambda: allow(resource.RLIM_INFINITY))]
        hooks.append(tfhooks.TimelineHook("timelines", every_n_steps=4))
        plain().train(input_fn, hooks, steps=8)""")
    run_python("-m", "tfhooks", "run", "--every", "1", "--csv", "log.csv", script)
    for path in ("log.csv", "model"):
        assert {1, 6, 7, 8} <= set(logged(path, "loss"))
    assert load_scalars("model/tfhooks")["loss"][-1][0] == 8
    assert json.loads(Path("model/tfhooks/run.json").read_text())["steps"] == 8
    assert [name for name in os.listdir("timelines") if "-8" not in name] == []


def test_a_log_folder_with_no_room_at_the_start_ends_no_job(monkeypatch, log):
    makedirs, is_full = tf.io.gfile.makedirs, True

    def make_unless_full(path):
        if is_full and "logs" in str(path):
            raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")
        makedirs(path)

    monkeypatch.setattr(tf.io.gfile, "makedirs", make_unless_full)
    job = Job("plain", "model", log_loss([tfhooks.TensorBoardWriter("logs")])).train(2)
    is_full = False
    job.train(2)
    assert [step for step, _ in load_scalars("logs")["loss"]] == [4]
    assert "There is no room in" in log[0]


@pytest.mark.any_control_flow
def test_summaries_that_only_the_first_replica_makes_are_reported():
    summaries = """
        tf.summary.scalar("largest", tf.reduce_max(labels))
        tf.summary.scalar("own_loss", loss)"""
    lines = """
        tf.disable_eager_execution()
        config = tf.estimator.RunConfig(
            "model",
            train_distribute=tf.distribute.MirroredStrategy(["/CPU:0", "/CPU:1"]),
            session_config=tf.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True))
        halves = lambda: input_fn({"batch_size": BATCH // 2})
        tf.estimator.Estimator(model_fn, config=config).train(halves, steps=2)"""
    run_python("-m", "tfhooks", "run", "--every", "1", write_script(lines, summaries))
    first_halves = {step: Y[step - 1, : Y.shape[1] // 2].max() for step in (1, 2)}
    assert logged("model", "largest") == pytest.approx(first_halves)
