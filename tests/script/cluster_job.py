"""A task of a job that knows nothing of tfhooks, and that only patience can end.

    python cluster_job.py servers|lockstep FOLDER

Its evaluations improve up to the step in FOLDER/peak, which may be written while it runs.
Worker 1 of the parameter servers has a slow input.
"""

import json
import os
import sys
import time
import types
from pathlib import Path

import tensorflow.compat.v1 as tf
from tensorflow.python.training import session_manager

from tests.support.jobs import final_exporter

LAYOUT, FOLDER = sys.argv[1], Path(sys.argv[2])
TASK = "{type}:{index}".format(**json.loads(os.environ["TF_CONFIG"])["task"])
TRAINERS = 3 if LAYOUT == "servers" else 2


def loss_at(step):
    peak = FOLDER / "peak"
    return 1 / (step + 1) + (peak.exists() and step > int(peak.read_text())) * float(step)


def batch():
    time.sleep(0.1 if (LAYOUT, TASK) == ("servers", "worker:1") else 0.01)
    return 1.0


def train_input_fn():
    ones = tf.data.Dataset.range(1).repeat()
    return ones.map(lambda _: tf.reshape(tf.py_func(batch, [], tf.float64), [1]))


def model_fn(features, mode):
    weight = tf.get_variable("w", [], tf.float64, tf.zeros_initializer())
    step = tf.train.get_global_step()
    if mode == tf.estimator.ModeKeys.EVAL:
        loss = tf.reshape(tf.py_func(loss_at, [step], tf.float64), [])
        return tf.estimator.EstimatorSpec(mode, loss=tf.cast(loss, tf.float32))
    loss = tf.reduce_mean(tf.square(features - weight))
    train_op = tf.train.GradientDescentOptimizer(0.001).minimize(loss, step)
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


class Notes(tf.train.SessionRunHook):
    """Leaves a file for each session of this task. No task trains on until all have begun."""

    def after_create_session(self, session, coord):
        print("session at step", session.run(tf.train.get_global_step()), file=sys.stderr)
        (FOLDER / f"session-{TASK}-{time.time_ns()}").touch()
        while len({path.name.split("-")[1] for path in FOLDER.glob("session-*")}) < TRAINERS:
            time.sleep(0.05)


# A worker that finds no variables would sleep for 30 s before it looks again.
session_manager.time = types.SimpleNamespace(time=time.time, sleep=lambda _: time.sleep(0.3))
tf.disable_eager_execution()
strategy = None
if LAYOUT == "lockstep":
    strategy = tf.distribute.experimental.MultiWorkerMirroredStrategy()
config = tf.estimator.RunConfig(
    str(FOLDER / "model"),
    train_distribute=strategy,
    save_checkpoints_steps=50,
    keep_checkpoint_max=0,
    experimental_max_worker_delay_secs=0,
)
estimator = tf.estimator.Estimator(model_fn, config=config)
tf.estimator.train_and_evaluate(
    estimator,
    tf.estimator.TrainSpec(train_input_fn, hooks=[Notes()]),
    tf.estimator.EvalSpec(
        lambda: tf.data.Dataset.from_tensors([1.0]),
        exporters=[final_exporter()],
        start_delay_secs=0,
        throttle_secs=0.2,
    ),
)
print("the script goes on with", estimator.latest_checkpoint())
