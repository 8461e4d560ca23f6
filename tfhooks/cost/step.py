"""Finds one step among a graph's ops, and splits it into forward, backward and optimizer."""

from __future__ import annotations

from typing import Collection

from tfhooks.cost.layers import BACKWARD, FORWARD, OPTIMIZER
from tfhooks.cost.ops import Op, is_known, reads_only_a_shape, reverse
from tfhooks.graph.ancestors import reach
from tfhooks.graph.gradients import differentiated_op, is_gradient
from tfhooks.graph.updates import applies_gradient, is_update


def find_step(ops: list[Op], fetches: Collection[str] | None) -> dict[Op, str]:
    """The phase of each op that runs in a step. `fetches` are op names."""
    gradients = {op for op in ops if is_gradient(op.name)}
    from_gradients = reach(gradients, reverse(ops, Op.sources)) if gradients else set()
    updates = {
        op
        for op in ops
        if applies_gradient(op.type) or (op in from_gradients and is_update(op.type))
    }
    if fetches is not None:
        results = _fetched([op for op in ops if op.name in fetches])
        waited_for = reach(results, _after)
    elif updates:
        train_ops = [op for op in reach(updates, reverse(ops, _after)) if op.type == "NoOp"]
        waited_for = reach([*updates, *train_ops], _after)
        results = _differentiated(ops, gradients & waited_for)
    else:
        results, waited_for = _all_but_initializers(ops), set()
    # An op that is only waited for is dropped before the graph runs, unless it has an effect. The
    # gradient with respect to the first layer's input is one.
    step = reach([*results, *(op for op in waited_for if is_update(op.type))], _needed_by)
    if any(op.tpu for op in step):
        step = {op for op in step if op.tpu}

    for_gradients = reach(gradients & step, Op.sources)
    for_results = reach([op for op in results if not is_update(op.type)], Op.sources)
    trains = not updates.isdisjoint(step)

    def phase(op: Op) -> str:
        if op in from_gradients:
            return BACKWARD if op in for_gradients or not trains else OPTIMIZER
        return FORWARD if op in for_gradients or op in for_results or not trains else OPTIMIZER

    if not gradients:  # TensorFlow 1's GradientTape gives its ops no scope.
        return {op: OPTIMIZER if op in updates else FORWARD for op in ops if op in step}
    return {op: phase(op) for op in ops if op in step}


def _needed_by(op: Op) -> list[Op]:
    """The ops that must run before `op`. An input that gives only a known shape need not.

    Keras's recurrent layers call their cell once more, for the shape of its result alone.
    """
    return (
        [] if reads_only_a_shape(op) and all(is_known(v.shape) for v in op.inputs) else op.sources()
    )


def _after(op: Op) -> list[Op]:
    return op.after


def _fetched(ops: list[Op]) -> set[Op]:
    """`ops`, the members of those that are groups, and the makers of their outputs."""
    members = reach(ops, lambda op: op.after if op.type == "NoOp" else ())
    return members | {value.source for op in members for value in op.outputs}


def _differentiated(ops: list[Op], gradients: set[Op]) -> set[Op]:
    """The ops that compute the loss. A step reports it, though no gradient needs its value."""
    names = set()
    for op in gradients:
        own_name = op.node.name
        names.add(f"{op.name[: -len(own_name)]}{differentiated_op(own_name)}")
    return {op for op in ops if op.name in names}


def _all_but_initializers(ops: list[Op]) -> set[Op]:
    initializers = [
        op
        for op in ops
        if "/Initializer/" in op.name
        or (is_update(op.type) and op.name == f"{op.inputs[0].source.name}/Assign")
    ]
    return set(ops) - reach(initializers, lambda op: op.sources() + op.after)
