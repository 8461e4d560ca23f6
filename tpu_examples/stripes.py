"""Tells ten patterns of stripes apart. It knows nothing of tfhooks: start it with `tfhooks run`.

Like many real scripts, it shrinks a large photo for each example, while the model waits.
"""

import argparse
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

CLASSES, PHOTO_SIZE, SIZE = 10, 768, 128

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model_dir", default="model")
parser.add_argument("--use_tpu", action="store_true")
parser.add_argument("--batch_size", type=int, default=8)
parser.add_argument("--train_steps", type=int, default=200)
parser.add_argument("--channels", type=int, default=32)
FLAGS = parser.parse_args()


def input_fn(params: Any) -> tf.data.Dataset:
    def example(index: tf.Tensor) -> Any:
        label = tf.cast(index % CLASSES, tf.int32)
        row = tf.sin(tf.range(float(PHOTO_SIZE)) * tf.cast(label + 1, tf.float32) / 25)
        photo = tf.tile(row[None, None, :, None], [1, PHOTO_SIZE, 1, 3])
        return tf.image.resize_area(photo, [SIZE, SIZE])[0], label

    examples = tf.data.Dataset.range(10**9).map(example)
    return examples.batch(params["batch_size"], drop_remainder=True)


def weights(name: str, shape: Any) -> tf.Variable:
    values = np.random.RandomState(0).randn(*shape) / np.sqrt(np.prod(shape[:-1]))
    return tf.get_variable(name, initializer=values.astype("float32"), use_resource=True)


def model_fn(features: tf.Tensor, labels: tf.Tensor, mode: str, params: Any) -> Any:
    with tf.variable_scope("patches"):
        kernel = weights("kernel", [8, 8, 3, FLAGS.channels])
        hidden = tf.square(tf.nn.conv2d(features, kernel, [1, 8, 8, 1], "VALID"))
    with tf.variable_scope("logits"):
        logits = tf.reduce_mean(hidden, [1, 2]) @ weights("kernel", [FLAGS.channels, CLASSES])
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode != tf.estimator.ModeKeys.TRAIN:  # A TPU's loop may run any update that is built in it.
        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss)
    optimizer = tf.train.GradientDescentOptimizer(0.01)
    if FLAGS.use_tpu:
        optimizer = tf.tpu.CrossShardOptimizer(optimizer)
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


estimator = tf.estimator.tpu.TPUEstimator(
    model_fn,
    config=tf.estimator.tpu.RunConfig(tf.estimator.tpu.TPUConfig(50), model_dir=FLAGS.model_dir),
    use_tpu=FLAGS.use_tpu,
    train_batch_size=FLAGS.batch_size,
    eval_batch_size=FLAGS.batch_size,
)
estimator.train(input_fn, max_steps=FLAGS.train_steps)
estimator.evaluate(input_fn, steps=5)
