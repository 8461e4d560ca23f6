"""Evaluations that have nothing to score."""

from __future__ import annotations

from typing import Any

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import EVAL
from tfhooks.diagnosis.rule import Rule
from tfhooks.job.job import current_job


class EmptyEvaluation(Rule):
    kind, modes = "empty_evaluation", (EVAL,)

    def begin(self) -> None:
        self._name, self._has_read = current_job().evaluation_name, False

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        self._has_read = True

    def end(self, session: tf.Session) -> None:
        if not self._has_read:
            which = f'The evaluation "{self._name}"' if self._name else "An evaluation"
            self.report(
                f"{which} read no example, so the numbers that it returns mean nothing. They are "
                "left out of the records.",
                fix="Check its files and filters, and that its examples fill a whole batch.",
                names=[self._name] if self._name else [],
            )
