"""The moving averages of a batch's statistics, as batch norm keeps them, however it is written."""

from __future__ import annotations

from typing import NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.graph.ancestors import handle_of, reach
from tfhooks.graph.flow import COPIES, uses_batch_statistics

_ASSIGNMENTS = ("Assign", "AssignVariableOp")
_CHANGES = ("AssignAdd", "AssignAddVariableOp", "AssignSub", "AssignSubVariableOp")
# Newer versions of `tf.nn.moments` end a variance with a subtraction and a maximum with 0.
AFTER_A_MEAN = (*COPIES, "Add", "AddV2", "Maximum", "Sub")
_AVERAGING = (*AFTER_A_MEAN, "Enter", "Merge", "Mul", "RefEnter", "Switch")


class MovingStatistic(NamedTuple):
    """The op that defines a variable, one that would update it, and those that measure a batch."""

    variable: tf.Operation
    update: tf.Operation
    sources: list[tf.Operation]


def moving_statistics() -> list[MovingStatistic]:
    """Those for which the default graph has an update, whether or not anything runs it."""
    weights = {variable.op.name for variable in tf.trainable_variables()}
    # A slot is an optimizer's average, and a local variable a metric's.
    others = {v.op.name for v in tf.global_variables() if v.shape.ndims} - weights
    found = []
    for op in tf.get_default_graph().get_operations() if others else ():
        if op.type in _ASSIGNMENTS or op.type in _CHANGES:
            variable = handle_of(op)
            sources = _averaged_by(op, variable) if variable.name in others else []
            if sources:
                found.append(MovingStatistic(variable, op, sources))
    return found


def _averaged_by(update: tf.Operation, variable: tf.Operation) -> list[tf.Operation]:
    """The statistics of a batch that this op blends with the variable's own value."""

    def terms(op: tf.Operation) -> list[tf.Operation]:
        is_passed = op.type in _AVERAGING and "gradient" not in op.name
        return [each.op for each in op.inputs] if is_passed else []

    ops = reach([update.inputs[1].op], terms)
    reads = [handle_of(op) if op.type == "ReadVariableOp" else op for op in ops]
    means = [op for op in ops if op.type == "Mean"] if variable in reads else []
    return [*means, *filter(uses_batch_statistics, ops)]


def layer_of(variable: str) -> str:
    """The scope in which a variable was made, or its name if it has none."""
    return variable.rpartition("/")[0] or variable
