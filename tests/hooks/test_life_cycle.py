"""What every hook must do, whatever it is for."""

import contextlib
import gc
import os
import threading
import weakref

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.client.session import BaseSession

import tfhooks
from tests.support.cloud_tpu import cloud_tpu_api, has_a_client
from tests.support.jobs import counting_estimator, counting_op, counting_session, ones, wait_until
from tests.support.regression import Job, numpy_steps
from tests.support.versions import IS_TF1
from tfhooks.hooks.base import Hook

pytestmark = pytest.mark.any_control_flow


def files(folder):
    return [
        tfhooks.JsonlWriter(folder / "log.jsonl"),
        tfhooks.CsvWriter(folder / "log.csv"),
        tfhooks.TensorBoardWriter(folder / "events"),
    ]


def tpu_health_hook(metrics, folder):
    from google.auth.credentials import AnonymousCredentials

    where = {"zone": "my-zone", "project": "my-project", "credentials": AnonymousCredentials()}
    return tfhooks.TpuHealthHook("my-tpu", every_n_secs=0.01, **where)


HOOKS = {
    "EarlyStoppingHook": lambda metrics, folder: tfhooks.EarlyStoppingHook(
        "loss", patience=10_000, metrics=metrics, state_dir=folder, every_n_steps=2
    ),
    "LoggingHook": lambda metrics, folder: tfhooks.LoggingHook(
        metrics, every_n_steps=2, writers=files(folder)
    ),
    "NanGuardHook": lambda metrics, folder: tfhooks.NanGuardHook(metrics),
    "ProgressBarHook": lambda metrics, folder: tfhooks.ProgressBarHook(10, metrics),
    "StallHook": lambda metrics, folder: tfhooks.StallHook(600),
    "ThroughputHook": lambda metrics, folder: tfhooks.ThroughputHook(
        8, metrics=metrics, every_n_steps=2, writers=files(folder)
    ),
    "TimeBudgetHook": lambda metrics, folder: tfhooks.TimeBudgetHook(
        metrics=metrics, every_n_steps=2, writers=files(folder)
    ),
    "TimelineHook": lambda metrics, folder: tfhooks.TimelineHook(folder, at_steps=[2]),
    "TpuHealthHook": tpu_health_hook,
    "XProfHook": lambda metrics, folder: tfhooks.XProfHook(folder, start_step=2, num_steps=3),
}


def can_run(name):
    if name == "XProfHook":
        return not IS_TF1
    return name != "TpuHealthHook" or has_a_client()


@pytest.fixture(scope="module", autouse=True)
def _api():
    with cloud_tpu_api() if can_run("TpuHealthHook") else contextlib.nullcontext():
        yield


@pytest.fixture(params=HOOKS)
def make(request, tmp_path):
    if not can_run(request.param):
        pytest.skip(f"{request.param} needs TensorFlow 2 or the tpu extra")
    return lambda metrics: HOOKS[request.param](metrics, tmp_path / "output")


@pytest.fixture
def _no_thread_is_left():
    before = set(threading.enumerate())
    yield
    wait_until(lambda: not [t for t in set(threading.enumerate()) - before if "tfhooks" in t.name])


def watched_by(*makers):
    def watch(model):
        model.metrics.scalar("loss", model.loss)
        return [make(model.metrics) for make in makers]

    return watch


def test_every_hook_is_in_this_suite():
    assert sorted(HOOKS) == sorted(name for name in tfhooks.__all__ if name.endswith("Hook"))


@pytest.mark.usefixtures("_no_thread_is_left")
@pytest.mark.parametrize("path", ["plain", "cpu", 2])
def test_it_changes_neither_the_weights_nor_the_checkpoints(tmp_path, path, make):
    """The job also starts and ends without the hook, so checkpoints restore both ways."""
    Job(path, tmp_path, watched_by()).train(1)
    job = Job(path, tmp_path, watched_by(make)).train(5)
    assert sorted(job.estimator.get_variable_names()) == ["global_step", "w"]
    assert job.evaluate(steps=2)["global_step"] == 6
    weights = job.estimator.get_variable_value("w")
    np.testing.assert_allclose(weights, numpy_steps(6)[6].weights, rtol=1e-4)


@pytest.fixture(scope="module")
def master():
    with tf.Graph().as_default():
        return tf.train.Server.create_local_server().target


@pytest.mark.parametrize("with_estimator", [True, False])
def test_with_a_master_it_adds_no_call_to_a_step(
    tmp_path, make, master, with_estimator, monkeypatch
):
    calls, by_step = [], []

    class Counts(tf.train.SessionRunHook):
        def before_run(self, run_context):
            by_step.append(len(calls))

    def counted(real):
        return lambda *args, **kwargs: calls.append(None) or real(*args, **kwargs)

    for kind, name in [(BaseSession, "_do_run"), (BaseSession._Callable, "__call__")]:
        monkeypatch.setattr(kind, name, counted(getattr(kind, name)))
    hooks = [make({"loss": 1.0}), Counts()]
    if with_estimator:
        estimator = counting_estimator(tmp_path)
        estimator._config._master = master
        estimator.train(ones, hooks, steps=20)
    else:
        with counting_session(hooks, master=master) as run:
            run(20)
    assert by_step[17] - by_step[7] == 10


def test_with_a_master_the_step_is_exact_whichever_run_moves_it(master):
    steps = []

    class Reads(Hook):
        def after_run(self, run_context, run_values):
            steps.append(self._step())

    with tf.Graph().as_default():
        train_op, step = counting_op(), tf.train.get_global_step()
        rewind = step.assign(1)
        with tf.train.MonitoredTrainingSession(master, hooks=[Reads()]) as session:
            for fetch in [*[train_op] * 4, step, rewind, [train_op], {"op": train_op.op}]:
                session.run(fetch)
    assert steps == [1, 2, 3, 4, 4, 1, 2, 3]


@pytest.mark.usefixtures("_no_thread_is_left")
def test_one_made_outside_any_graph_serves_several_sessions(tmp_path, make):
    hook = make({"loss": 1.0})
    job = Job("plain", tmp_path, watched_by()).train(3, hooks=[hook]).train(3, hooks=[hook])
    assert job.step == 6
    with counting_session([hook]) as run:
        assert run(3) == [1, 2, 3]


@pytest.mark.usefixtures("_no_thread_is_left")
@pytest.mark.parametrize("path", ["plain", 2])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_the_jobs_own_error_reaches_the_user(tmp_path, make, path, error):
    class Raises(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            if run_context.session.run(tf.train.get_global_step()) == 3:
                raise error

    with pytest.raises(error):
        Job(path, tmp_path, watched_by(make)).train(9, hooks=[Raises()])


@pytest.mark.usefixtures("_no_thread_is_left")
def test_it_goes_on_in_a_session_that_replaces_a_lost_one(make):
    class LosesTheWorker(tf.train.SessionRunHook):
        runs = 0

        def before_run(self, run_context):
            self.runs += 1
            if self.runs == 4:
                raise tf.errors.UnavailableError(None, None, "The worker is gone.")

    with counting_session([make({"loss": 1.0}), LosesTheWorker()]) as run:
        assert run(6) == [1, 2, 3, 1, 2, 3]


def test_it_refuses_to_watch_training_and_an_evaluation_within(tmp_path, make):
    hook, estimator = make({"loss": 1.0}), counting_estimator(tmp_path)
    if isinstance(hook, tfhooks.EarlyStoppingHook):
        pytest.skip("It belongs in both specs, to end the evaluator.")
    specs = tf.estimator.TrainSpec(ones, 3, [hook]), tf.estimator.EvalSpec(ones, 1, hooks=[hook])
    with pytest.raises(ValueError, match="Make a hook for each"):
        tf.estimator.train_and_evaluate(estimator, *specs)
    assert estimator.latest_checkpoint() is None

    class Evaluates(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            estimator.evaluate(ones, steps=1, hooks=[hook])

    with pytest.raises(ValueError, match="Make a hook for each"):
        estimator.train(ones, steps=3, hooks=[hook, Evaluates()])


def test_without_a_global_step_it_says_how_to_make_one(make):
    with tf.Graph().as_default(), pytest.raises(ValueError, match="get_or_create_global_step"):
        tf.train.MonitoredSession(hooks=[make({"loss": 1.0})])


@pytest.mark.usefixtures("_no_thread_is_left")
def test_it_leaves_no_thread_when_a_later_hook_fails_to_start(make):
    class Fails(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            raise ZeroDivisionError

    with tf.Graph().as_default(), pytest.raises(ZeroDivisionError):  # noqa: PT012
        counting_op()
        tf.train.MonitoredSession(hooks=[make({"loss": 1.0}), Fails()])
    gc.collect()


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts files in /proc")
@pytest.mark.parametrize(("path", "calls"), [("plain", 100), (2, 10)])
def test_many_train_calls_leak_no_threads_files_or_graphs(tmp_path, path, calls):
    graphs = weakref.WeakSet()
    names = [name for name in HOOKS if can_run(name) and name != "TpuHealthHook"]

    def watch(model):
        graphs.add(tf.train.get_global_step().graph)
        model.metrics.scalar("loss", model.loss)
        return [HOOKS[name](model.metrics, tmp_path / name) for name in names]

    def in_use():
        gc.collect()
        return threading.active_count(), len(os.listdir("/proc/self/fd")), len(graphs)

    job = Job(path, tmp_path, watch, builder={"logdir": tmp_path / "summaries"})
    job.train(3).train(3)
    before = in_use()
    for _ in range(calls - 2):
        job.train(1)
    wait_until(lambda: all(now <= then for now, then in zip(in_use(), before)), secs=10)
    assert tfhooks.read_records(tmp_path / "LoggingHook" / "log.csv")[-1].step == job.step
