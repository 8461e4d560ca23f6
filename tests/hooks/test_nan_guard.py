import pickle
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.support.regression import PATHS, Job, Recorder, log_loss, numpy_steps


def spoilt_at(step, model, value=np.nan):
    """0, but `value` on the one core that has the last example of this step."""
    here = tf.reduce_any(tf.equal(model.labels, numpy_steps(step)[step].labels[-1]))
    return tf.where(here, value, 0.0)


@pytest.mark.parametrize("path", PATHS)
def test_it_names_the_first_bad_step_and_the_checkpoint_before_it(tmp_path, path):
    def watch(model):
        model.metrics.scalar("fine", model.loss)
        model.metrics.ratio("norm", 1.0, spoilt_at(7, model, np.inf))
        model.metrics.scalar("later", spoilt_at(8, model))
        return [tfhooks.NanGuardHook(model.metrics)]

    job = Job(path, tmp_path, watch, loop=5, save_checkpoints_steps=1, keep_checkpoint_max=1)
    with pytest.raises(tfhooks.NonFiniteError) as caught:
        job.train(20)
    error = pickle.loads(pickle.dumps(caught.value))
    checkpoint = f"{tmp_path}/model.ckpt-{5 if isinstance(path, int) else 6}"
    assert (error.name, error.step, error.checkpoint) == ("norm", 7, checkpoint)
    assert job.estimator.latest_checkpoint() == checkpoint
    assert str(error) == (
        f'"norm" is inf at step 7. The newest checkpoint from before it is {checkpoint}.'
    )


@pytest.mark.parametrize("path", PATHS)
def test_a_nan_loss_gives_our_error_and_every_record_up_to_it(tmp_path, path):
    records = Recorder()

    def watch(model):
        model.loss *= 1 + spoilt_at(7, model)
        with tf.control_dependencies([model.train_op]):
            poison = model.loss * 0
            poison = tf.tpu.cross_replica_sum(poison) if isinstance(path, int) else poison
            model.train_op = model.weights.assign_add(tf.fill([5], poison))
        return [tfhooks.NanGuardHook(model.metrics), *log_loss([records], every_n_steps=1)(model)]

    with pytest.raises(tfhooks.NonFiniteError, match=r'"loss" is nan at step 7.*model.ckpt-0'):
        Job(path, tmp_path, watch, loop=50).train(50)
    assert records.steps == list(range(1, 51 if isinstance(path, int) else 8))
    assert np.isnan(records.column("loss")).argmax() == 6


def test_it_waits_for_rows_that_lag_and_repeat_their_step(tmp_path):
    """Three runs make a step, and a slow host_call keeps the rows behind the loop."""

    def watch(model):
        runs = tf.get_variable("runs", initializer=0, trainable=False, use_resource=True)
        run = runs.assign_add(1)
        model.train_op = tf.train.get_global_step().assign(tf.cast((run + 2) // 3, tf.int64))
        model.metrics.scalar("x", tf.where(tf.equal(run, 6), np.nan, 0.0))
        slow = (lambda _: [tf.py_func(lambda: time.sleep(0.05), [], [])], [model.labels])
        model.host_call = lambda built: tfhooks.merge_host_calls(built, slow)
        return [tfhooks.NanGuardHook(model.metrics)]

    job = Job(2, tmp_path, watch, loop=6, save_checkpoints_steps=1)
    with pytest.raises(tfhooks.NonFiniteError, match="at step 2"):
        job.train(20)
    assert job.step == 0


def test_a_dict_in_a_hand_written_loop():
    with tf.Graph().as_default():
        train_op = tf.assign_add(tf.train.get_or_create_global_step(), 1)
        hook = tfhooks.NanGuardHook({"x": 1 / tf.cast(train_op - 3, tf.float32)})
        with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
            assert [session.run(train_op), session.run(train_op)] == [1, 2]
            with pytest.raises(tfhooks.NonFiniteError, match=r"step 3\. There is no checkpoint"):
                session.run(train_op)


def test_large_values_are_no_alarm(tmp_path):
    def watch(model):
        model.metrics.scalars({"a": 3e38, "b": 3e38})
        return [tfhooks.NanGuardHook(model.metrics)]

    assert Job(2, tmp_path, watch).train(4).step == 4


@pytest.mark.parametrize("use_resource", [False, True])
def test_it_names_the_spoilt_one_of_several_variables_of_one_shape(tmp_path, use_resource):
    values = {"high": np.inf, "low": -np.inf, "huge": 3e38, "spoilt": 1.0, "plain": 1.0}
    with tf.Graph().as_default():
        variables = {
            name: tf.Variable([value, 0.0], name=name, use_resource=use_resource)
            for name, value in values.items()
        }
        step = tf.assign_add(tf.train.get_or_create_global_step(), 1)
        train_op = variables["spoilt"].assign_add([0.0, 1.0] / tf.cast(step - 4, tf.float32))
        hooks = [tfhooks.NanGuardHook({"counter": step})]
        session = tf.train.MonitoredTrainingSession(
            checkpoint_dir=str(tmp_path), save_checkpoint_steps=1, hooks=hooks
        )
        for _ in range(3):
            session.run(train_op)
        with pytest.raises(tfhooks.NonFiniteError) as raised, session:
            session.run(train_op)
    assert (raised.value.name, raised.value.step) == ("spoilt", 4)


def test_none_is_refused():
    with pytest.raises(TypeError, match="HostCallBuilder itself"):
        tfhooks.NanGuardHook(None)
