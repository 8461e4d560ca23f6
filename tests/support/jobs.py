"""The smallest jobs that a hook can watch."""

import contextlib
import os
import time

import pytest
import tensorflow.compat.v1 as tf

needs_input_checkpoints = pytest.mark.skipif(
    not hasattr(tf.data.experimental, "CheckpointInputPipelineHook"), reason="gone with Estimator"
)


def counting_estimator(model_dir, during_step=None, **config):
    """An Estimator whose step only counts. `during_step(step)` is called inside the run."""

    def model_fn(features, labels, mode):
        if mode == tf.estimator.ModeKeys.PREDICT:
            return tf.estimator.EstimatorSpec(mode, predictions={"x": features})
        return tf.estimator.EstimatorSpec(
            mode, loss=tf.reduce_sum(features), train_op=counting_op(during_step)
        )

    return tf.estimator.Estimator(model_fn, str(model_dir), tf.estimator.RunConfig(**config))


def ones():
    return tf.data.Dataset.from_tensors([1.0]).repeat()


def counting_op(during_step=None):
    step = tf.train.get_or_create_global_step()
    work = [tf.py_func(lambda n: during_step(int(n)), [step + 1], [])] if during_step else []
    with tf.control_dependencies(work):
        return tf.assign_add(step, 1)


@contextlib.contextmanager
def counting_session(hooks, during_step=None, master=""):
    """Yields a function that runs so many steps of a bare MonitoredTrainingSession."""
    with tf.Graph().as_default():
        train_op = counting_op(during_step)
        with tf.train.MonitoredTrainingSession(master, hooks=hooks) as session:
            yield lambda steps: [session.run(train_op) for _ in range(steps)]


def wait_until(condition, secs=30):
    deadline = time.monotonic() + secs
    while not condition():
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.01)


def final_exporter():
    """An exporter that only prints the checkpoint of each final export."""

    class Final(tf.estimator.Exporter):
        name = "final"

        def export(self, estimator, export_path, checkpoint_path, eval_result, is_the_final_export):
            if is_the_final_export:
                print("final export of", os.path.basename(checkpoint_path))

    return Final()
