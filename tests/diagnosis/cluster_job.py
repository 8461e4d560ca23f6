"""One task of a cluster whose gradient is not finite at one step. Usage: STRATEGY MODEL_DIR"""

import contextlib
import sys

import tensorflow.compat.v1 as tf

import tfhooks

tfhooks.compat.enable_estimator()

from tests.diagnosis.planted import input_fn, model_with, watched  # noqa: E402


def plant(m):
    m.loss = tf.reduce_mean(tf.sqrt(m.p * tf.exp(m.h)))
    m.train_op = tf.train.GradientDescentOptimizer(0.1).minimize(m.loss, m.step)


strategy = None
if sys.argv[1] == "multi_worker":
    strategy = tf.distribute.experimental.MultiWorkerMirroredStrategy()
config = tf.estimator.RunConfig(sys.argv[2], train_distribute=strategy)
estimator = tf.estimator.Estimator(watched(model_with(plant)), config=config)
with contextlib.suppress(tf.train.NanLossDuringTrainingError):
    tf.estimator.train_and_evaluate(
        estimator, tf.estimator.TrainSpec(input_fn, max_steps=5), tf.estimator.EvalSpec(input_fn)
    )
