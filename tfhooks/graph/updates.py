"""Which ops update variables, and which fetches therefore train."""

from __future__ import annotations

import functools
import re
from typing import Any, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.graph.ancestors import handle_of, needed_by, reach
from tfhooks.graph.gradients import is_gradient
from tfhooks.graph.tensors import is_variable

# An accumulator is where SyncReplicasOptimizer's workers apply their gradients.
_APPLIES = re.compile(r"(Resource)?(Sparse)?(Accumulator)?Apply\w+")
_ASSIGNS = re.compile(
    r"Assign\w*"
    r"|(Resource)?(Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)|StridedSliceAssign|CountUpTo)"
)
_REMEMBERED = 64


@functools.lru_cache(maxsize=None)
def is_update(op_type: str) -> bool:
    """Whether an op of this type changes the variable, or accumulator, that is its first input.

    >>> is_update("ScatterNdAdd"), is_update("ScatterNd")
    (True, False)
    """
    return applies_gradient(op_type) or _ASSIGNS.fullmatch(op_type) is not None


def applies_gradient(op_type: str) -> bool:
    """Whether this is one of the updates that TensorFlow has for its optimizers."""
    return _APPLIES.fullmatch(op_type) is not None


def trains(fetch: Any) -> bool:
    """Whether running this computes gradients, applies them or moves the global step."""
    return any(
        is_gradient(op.name) or applies_gradient(op.type) or _moves_the_step(op)
        for op in needed_by([fetch])
    )


def leaves_out_the_step(part: Any, whole: Any) -> bool:
    """Whether running `whole` updates the global step with an op that `part` does not run."""
    if part is whole:
        return False
    return any(map(_moves_the_step, needed_by([tf.group(whole)], needed_by([tf.group(part)]))))


def _moves_the_step(op: tf.Operation) -> bool:
    return is_update(op.type) and handle_of(op) is tf.train.get_global_step(op.graph).op


class TrainingRuns:
    """Tells whether a run's fetches would do everything that `train_op` does."""

    def __init__(self, train_op: Any) -> None:
        self._graph = tf.get_default_graph()
        self._updates = _ungrouped(self._ops(tf.nest.flatten(train_op)))
        self._seen: dict[tuple[int, ...], tuple[bool, list[Any]]] = {}

    def includes(self, fetches: Any) -> bool:
        # Flattening is slow, and most loops pass a flat list.
        key = tuple(map(id, fetches)) if type(fetches) is list else (id(fetches),)
        if key not in self._seen:
            flat = tf.nest.flatten(fetches)
            key = tuple(map(id, flat))
        if key not in self._seen:
            if len(self._seen) == _REMEMBERED:
                self._seen.clear()
            trains = self._updates <= needed_by(self._ops(flat))
            # Holding the fetches keeps Python from reusing their ids.
            self._seen[key] = trains, flat
        return self._seen[key][0]

    def _ops(self, fetches: list[Any]) -> list[tf.Operation]:
        named = [self._graph.as_graph_element(f) if isinstance(f, str) else f for f in fetches]
        ops = [getattr(element, "op", element) for element in named]
        return [op for op in ops if isinstance(op, tf.Operation)]


def _ungrouped(ops: list[tf.Operation]) -> set[tf.Operation]:
    """Replaces each `tf.group` with its members, so that two groups of the same ops are equal."""
    members = [_ungrouped(op.control_inputs) if op.type == "NoOp" else set() for op in ops]
    return {member for op, inner in zip(ops, members) for member in inner or [op]}


def own_to_each_core(values: Mapping[str, Any]) -> list[str]:
    """In a TPU loop, the values that read a running total of one core's input, as `tf.metrics` do.

    Each core adds to its own copy of such a variable, and only core 0's outlasts a loop.
    """

    def sources(op: tf.Operation) -> list[tf.Operation]:
        return [] if op.type == "CrossReplicaSum" else [tensor.op for tensor in op.inputs]

    weights = {variable.op for variable in tf.trainable_variables()}
    totals = {
        handle_of(op)
        for op in tf.get_default_graph().get_operations()
        if op.type == "AssignAddVariableOp"
        and handle_of(op) not in weights
        and any(each.type.startswith("InfeedDequeue") for each in reach([op.inputs[1].op], sources))
    }

    def reads_a_total(value: Any) -> bool:
        tensor = value.read_value() if is_variable(value) else value
        reads = (op for op in reach([tensor.op], sources) if op.type == "ReadVariableOp")
        return any(handle_of(op) in totals for op in reads)

    return [name for name, value in values.items() if totals and reads_a_total(value)]
