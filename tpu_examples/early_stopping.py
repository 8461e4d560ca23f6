"""Trains the digits network until its accuracy stops improving, and keeps the best checkpoint."""

from __future__ import annotations

from typing import Any

import common
import digits
import tensorflow.compat.v1 as tf

import tfhooks

ROUND_STEPS = 4 * digits.TRAIN_EXAMPLES // digits.BATCH_SIZE


def model_fn(features: tf.Tensor, labels: tf.Tensor, mode: str, params: dict[str, Any]) -> Any:
    if mode == tf.estimator.ModeKeys.TRAIN:
        return digits.model_fn(features, labels, mode, params)
    logits = digits.network(features)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    return tf.estimator.tpu.TPUEstimatorSpec(
        mode, loss=loss, eval_metrics=(accuracy, [labels, logits])
    )


def accuracy(labels: tf.Tensor, logits: tf.Tensor) -> dict[str, Any]:
    return {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, axis=1))}


def main() -> None:
    flags = common.parse_flags(__doc__, train_steps=10_000)
    with common.device(flags):
        result = tfhooks.train_and_evaluate(
            common.make_estimator(flags, model_fn, digits.BATCH_SIZE),
            digits.input_fn,
            digits.input_fn,
            max_steps=flags.train_steps,
            eval_every_n_steps=ROUND_STEPS,
            eval_steps=digits.EVAL_STEPS,
            metric="accuracy",
            patience=2,
            min_delta=0.01,
        )
    print(f"The best checkpoint is {result.best_checkpoint}")


if __name__ == "__main__":
    main()
