"""Predicts ratings from embeddings of users and items. It knows nothing of tfhooks.

There are few ratings for so many weights, so the model soon learns their noise.
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

USERS, ITEMS, TRAINING, HELD_OUT, BATCH_SIZE = 300, 200, 8000, 2000, 64


def ratings() -> tuple[dict[str, np.ndarray], np.ndarray]:
    random = np.random.RandomState(0)
    users = random.randint(USERS, size=TRAINING + HELD_OUT)
    items = random.randint(ITEMS, size=TRAINING + HELD_OUT)
    tastes, traits = random.normal(size=(USERS, 3)), random.normal(size=(ITEMS, 3))
    scores = np.sum(tastes[users] * traits[items], axis=1) + random.normal(0, 0.5, len(users))
    return {"user": users, "item": items}, scores.astype(np.float32)


def train_input_fn(delay: float) -> tf.data.Dataset:
    def delayed(features: Any, scores: tf.Tensor) -> Any:
        with tf.control_dependencies([tf.py_func(lambda: time.sleep(delay), [], [])]):
            return features, tf.identity(scores)

    examples = tf.data.Dataset.from_tensor_slices(ratings()).take(TRAINING).cache()
    batches = examples.shuffle(TRAINING).repeat().batch(BATCH_SIZE)
    return batches.map(delayed)


def eval_input_fn() -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(ratings()).skip(TRAINING).batch(HELD_OUT)


def model_fn(features: dict[str, tf.Tensor], labels: tf.Tensor, mode: str) -> Any:
    def embedded(name: str, count: int) -> tf.Tensor:
        table = tf.get_variable(
            name, [count, 16], initializer=tf.random_normal_initializer(0, 0.05)
        )
        return tf.gather(table, features[name])

    scores = tf.reduce_sum(embedded("user", USERS) * embedded("item", ITEMS), axis=1)
    loss = tf.losses.mean_squared_error(labels, scores)
    train_op = tf.train.GradientDescentOptimizer(0.3).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_dir", required=True)
    parser.add_argument("--train_steps", type=int, default=100_000)
    parser.add_argument("--delay", type=float, default=0.005, help="seconds to read a batch")
    flags = parser.parse_args()
    tf.logging.set_verbosity(tf.logging.ERROR)
    config = tf.estimator.RunConfig(
        flags.model_dir,
        save_checkpoints_steps=1000,
        keep_checkpoint_max=20,
        experimental_max_worker_delay_secs=0,
    )
    tf.estimator.train_and_evaluate(
        tf.estimator.Estimator(model_fn, config=config),
        tf.estimator.TrainSpec(lambda: train_input_fn(flags.delay), max_steps=flags.train_steps),
        tf.estimator.EvalSpec(eval_input_fn, steps=None, start_delay_secs=0, throttle_secs=1),
    )


if __name__ == "__main__":
    main()
