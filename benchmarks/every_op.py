"""A rule for `--rule` that checks every op at every step, as a TPU does under `--nan-guard`."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

import tfhooks
from tfhooks.diagnosis.not_finite.probes import Probes
from tfhooks.diagnosis.not_finite.step import Step


class EveryOp(tfhooks.Rule):
    kind = "every_op"

    def look(self, model: Any) -> None:
        step = Step(model.spec.train_op, model.spec.loss, [model.inputs], [model.updates])
        self._vector = Probes(step, None).vector

    def before_run(self, run_context: Any) -> tf.train.SessionRunArgs:
        return tf.train.SessionRunArgs(self._vector)
