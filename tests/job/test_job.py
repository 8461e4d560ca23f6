import contextlib
import gc

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.support.jobs import counting_estimator, counting_op, ones
from tests.support.regression import BATCH, Job, Recorder
from tfhooks.job.job import current_job


class SeesJob(tf.train.SessionRunHook):
    def begin(self):
        self.job = current_job()


@pytest.mark.parametrize("path", ["plain", "cpu", 2])
def test_the_model_fn_and_all_hooks_of_a_session_get_one_job(tmp_path, path):
    inner, outer, in_model_fn = SeesJob(), SeesJob(), []

    def watch(model):
        in_model_fn.append(current_job())
        return [inner]

    run = Job(path, tmp_path, watch).train(4, hooks=[outer])
    job = inner.job
    assert job is outer.job
    assert (job.training, job.tpu) == (in_model_fn[0].training, in_model_fn[0].tpu)
    with pytest.raises(AttributeError):
        job.mode = "eval"
    assert (job.estimator, job.mode, job.training.model_dir) == (
        run.estimator,
        "train",
        str(tmp_path),
    )
    assert (job.tpu is not None, job.last_step) == (path == 2, 4)
    assert job.global_batch == (None if path == "plain" else BATCH)
    assert {inner, outer} < set(job.hooks)
    run.evaluate(1)
    assert (inner.job.mode, inner.job.spec) == ("eval", None)


def test_a_session_inside_an_estimators_hook_is_a_job_of_its_own(tmp_path):
    inner = SeesJob()

    class OpensASession(tf.train.SessionRunHook):
        def end(self, session):
            with tf.Graph().as_default():
                tf.train.MonitoredSession(hooks=[inner]).close()

    counting_estimator(tmp_path).train(ones, steps=1, hooks=[OpensASession()])
    assert (inner.job.estimator, inner.job.spec, inner.job.is_nested) == (None, None, True)


def test_a_users_own_names_are_not_taken_for_tensorflows():
    class Estimator:
        def predict(self):
            estimator_spec = train_op = counting_op()
            metrics = tfhooks.HostCallBuilder()
            metrics.scalar("one", 1)
            metrics.build(estimator_spec)
            hook = tfhooks.LoggingHook(metrics, writers=[records])
            with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
                for _ in range(10):
                    session.run(train_op)
                    step = session.run(tf.train.get_global_step())
            return step

    records = Recorder()
    with tf.Graph().as_default():
        assert Estimator().predict() == 10
    assert records == [(10, {"one": 1})]


@pytest.mark.parametrize("ending", ["close", "error", "failed start", "dropped"])
def test_a_context_lasts_as_long_as_the_job(ending):
    events = []

    @contextlib.contextmanager
    def context():
        events.append("enter")
        yield
        events.append("exit")

    class Watch(tf.train.SessionRunHook):
        def begin(self):
            current_job().events.during(context())

        def after_create_session(self, session, coord):
            events.append("session")
            if ending == "failed start":
                raise ZeroDivisionError

    with tf.Graph().as_default(), contextlib.suppress(ZeroDivisionError):
        if ending == "dropped":
            tf.train.MonitoredSession(hooks=[Watch()])
            gc.collect()
        else:
            with tf.train.MonitoredSession(hooks=[Watch()]):
                if ending == "error":
                    raise ZeroDivisionError
    assert events == ["enter", "session", "exit"]
