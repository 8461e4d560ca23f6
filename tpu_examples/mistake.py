"""A classifier with a mistake that raises no error. `tfhooks run` names it, and its line."""

from __future__ import annotations

from typing import Any

import common
import numpy as np
import tensorflow.compat.v1 as tf


def input_fn(params: dict[str, Any]) -> tf.data.Dataset:
    x = np.random.RandomState(0).randn(6400, 8).astype("float32")
    examples = tf.data.Dataset.from_tensor_slices((x, x.argmax(axis=1).astype("int32")))
    return examples.repeat().batch(params["batch_size"], drop_remainder=True)


def model_fn(features: tf.Tensor, labels: tf.Tensor, mode: str, params: dict[str, Any]) -> Any:
    outputs = tf.nn.softmax(features @ common.weight("w", [8, 8], inputs=8))
    loss = tf.losses.sparse_softmax_cross_entropy(labels, outputs)
    train_op = common.minimize(loss, 0.1, params)
    return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


if __name__ == "__main__":
    flags = common.parse_flags(__doc__, train_steps=100)
    with common.device(flags):
        common.make_estimator(flags, model_fn, 64).train(input_fn, max_steps=flags.train_steps)
