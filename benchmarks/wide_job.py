"""Trains a model of many small variables for ten steps, and prints the seconds of `train()`.

Usage: wide_job.py VARIABLES MODEL_DIR
"""

import sys
import time
from typing import Any

import tensorflow.compat.v1 as tf


def model_fn(features: tf.Tensor, mode: str) -> Any:
    towers = [
        tf.matmul(features, tf.get_variable(f"tower_{number}/kernel", [4, 4]))
        + tf.get_variable(f"tower_{number}/bias", [4])
        for number in range(int(sys.argv[1]) // 2)
    ]
    loss = tf.reduce_mean(tf.square(tf.add_n(towers) / len(towers) - 1))
    train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def main() -> None:
    estimator = tf.estimator.Estimator(model_fn, sys.argv[2])
    began_at = time.perf_counter()
    estimator.train(lambda: tf.data.Dataset.from_tensors(tf.ones([8, 4])).repeat(), steps=10)
    print(time.perf_counter() - began_at)


if __name__ == "__main__":
    main()
