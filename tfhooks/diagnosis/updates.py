"""Training that goes on while its updates change nothing."""

from __future__ import annotations

import os
from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import is_in_reach
from tfhooks.diagnosis.facts import step_ops, weights_to_train
from tfhooks.diagnosis.rows import RowRule
from tfhooks.diagnosis.rule import Model
from tfhooks.files import RECORDS_FILE
from tfhooks.graph.ancestors import handle_behind, reach, source_of
from tfhooks.graph.flow import CONDITIONALS, COPIES
from tfhooks.host_call.packing import Column
from tfhooks.writers.reading import read_records
from tfhooks.writers.text import parts_of

# A schedule may touch 0 before it restarts.
_STEPS_AT_ZERO = 25
# A loss scale that starts at 2**32, and is halved at every second overflow, settles within 64.
_SKIPS = 100
_RESULT_IF_FINITE = {"IsFinite": True, "IsInf": False, "IsNan": False}
_LOGIC = (*COPIES, "All", "Any", "LogicalAnd", "LogicalOr", "Pack")


class WeightsUnchanged(RowRule):
    kind = "weights_unchanged"

    def columns(self, model: Model, rates: Sequence[Any]) -> list[Column]:
        self._training, self._skips = model.job.training, 0
        self._zero_since: int | None = None
        self._has_been_above_zero = self._has_asked = False
        optimizers = [each for each in model.updates.optimizers if not _wraps_another(each)]
        if len(rates) < len(optimizers):  # The rate that is unknown may be above 0.
            rates = []
        constants = [tf.get_static_value(r) if isinstance(r, tf.Tensor) else None for r in rates]
        self._is_always_zero = all(each is not None and each == 0 for each in constants)
        self._rates = 0 if any(constants) else len(rates)
        columns = [Column(rate, "first") for rate in rates[: self._rates]]
        test = _test_for_overflow(model)
        if test is not None:
            columns.append(Column(tf.not_equal(*test), "min"))
        return columns

    def on_row(self, step: int, values: list[float]) -> None:
        if self._rates and any(values[: self._rates]):
            self._has_been_above_zero, self._has_asked, self._zero_since = True, False, None
        elif self._rates:
            self._on_zero_rate(step)
        if len(values) > self._rates:
            self._skips = self._skips + 1 if values[-1] else 0
            if self._skips == _SKIPS:
                self.report(
                    f"The last {_SKIPS} updates were all skipped, because their gradients were not "
                    "finite. The weights no longer change.",
                    fix="A lower loss scale has not helped. Look for an op with no finite gradient "
                    "at its input, such as sqrt or log at 0.",
                    step=step,
                )

    def _on_zero_rate(self, step: int) -> None:
        if self._zero_since is None:
            self._zero_since = step
        if step - self._zero_since + 1 < _STEPS_AT_ZERO or self._has_asked:
            return
        self._has_asked = True
        # A warm-up may stay at 0 for a whole epoch.
        if self._is_always_zero or self._has_been_above_zero or self._was_above_zero_earlier():
            self.report(
                f"The learning rate has been 0 since step {self._zero_since:,}, so the steps from "
                "there on teach the model nothing.",
                fix="Let the schedule last as long as the training, or end the training with it.",
                step=step,
            )

    def _was_above_zero_earlier(self) -> bool:
        path = os.path.join(self._training.model_dir or "", RECORDS_FILE)
        records = read_records(path) if self._training.model_dir and parts_of(path) else []
        return any(record.values.get("learning_rate") for record in records)


def _wraps_another(optimizer: Any) -> bool:
    return any(isinstance(each, tf.train.Optimizer) for each in vars(optimizer).values())


def _test_for_overflow(model: Model) -> tuple[tf.Tensor, bool] | None:
    """The condition on which the step updates its weights, and its value if all is finite."""
    ops = step_ops(model)
    if not any(op.type in _RESULT_IF_FINITE for op in ops):
        return None
    trained = {name for name, has_gradient in weights_to_train(model).items() if has_gradient}
    guarding: dict[tf.Operation, set[str]] = {}
    for op in ops:
        if op.type in (*CONDITIONALS, "RefSwitch", "Switch"):
            condition, *given = list(op.inputs)[:: 1 if op.type in CONDITIONALS else -1]
            names = guarding.setdefault(source_of(condition).op, set())
            names.update(trained & {handle_behind(each).name for each in given})
    for condition, names in guarding.items():
        result = _result_if_finite(condition) if trained and names >= trained else None
        if result is not None and is_in_reach(condition.outputs[0]):
            return condition.outputs[0], result
    return None


def _result_if_finite(condition: tf.Operation) -> bool | None:
    """None unless the condition tests for nothing but values that are not finite."""

    def terms(node: tuple[tf.Operation, bool]) -> list[tuple[tf.Operation, bool]]:
        op, is_negated = node
        inputs = op.inputs if op.type in (*_LOGIC, "LogicalNot") else ()
        is_negated ^= op.type == "LogicalNot"
        return [(each.op, is_negated) for each in inputs if each.dtype == tf.bool]

    leaves = [node for node in reach([(condition, False)], terms) if not terms(node)]
    results = {
        _RESULT_IF_FINITE[op.type] != is_negated if op.type in _RESULT_IF_FINITE else None
        for op, is_negated in leaves
    }
    return results.pop() if len(results) == 1 else None
