"""Finds the op that takes a step, in a session that no Estimator has made."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import is_outermost
from tfhooks.compat.hooks import local_step_of
from tfhooks.graph.ancestors import handle_of, needed_by
from tfhooks.graph.updates import is_update


def find_train_op(hooks: Sequence[Any]) -> tf.Operation | None:
    """The op without which no run can take a step, or None if the graph has no one such op."""
    local_step = local_step_of(hooks)
    if local_step is not None:  # The global step is then moved by a thread of the chief.
        updates = [op for op in _updates_of(local_step) if _waits_for_a_token(op)]
    else:
        step = tf.train.get_global_step()
        updates = [op for op in _updates_of(step) if _counts_on(op, step)]
    if len(updates) == 1 and is_outermost(updates[0]):
        return updates[0]
    return None


def _updates_of(variable: tf.Variable) -> list[tf.Operation]:
    ops = tf.get_default_graph().get_operations()
    return [op for op in ops if is_update(op.type) and handle_of(op) is variable.op]


def _counts_on(update: tf.Operation, step: tf.Variable) -> bool:
    """An initializer and a saver also set the step, but not from its own value."""
    return "Add" in update.type or step.op in needed_by(update.inputs[1:])


def _waits_for_a_token(update: tf.Operation) -> bool:
    return update.inputs[1].op.type.startswith("QueueDequeue")
