"""The learning rates of a `model_fn` that reports none."""

from __future__ import annotations

import numbers
import re
from typing import Any, Iterator, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import is_in_reach
from tfhooks.graph.ancestors import handle_of, reach, source_of
from tfhooks.graph.gradients import Updates, is_gradient
from tfhooks.graph.places import is_from_keras
from tfhooks.graph.tensors import is_scalar
from tfhooks.graph.updates import applies_gradient, is_update
from tfhooks.instrumentation.takeover import Takeover

# TensorFlow's optimizers keep the tensor that they applied under one of the first two.
_RATE_ATTRIBUTES = (
    "_lr_t",
    "_learning_rate_tensor",
    "_lr",
    "_learning_rate",
    "learning_rate",
    "lr",
)
_MIRROR = re.compile(r"/replica_\d+$")  # A strategy updates each copy with a rate of its own.
_MOST_RATES = 4  # More rates than this are taken to be per-layer rates, and left out.


def learning_rates(updates: Updates, takeover: Takeover) -> dict[str, Any]:
    """The rate of each optimizer, under `learning_rate`, `learning_rate_1` and so on."""
    rates = [
        (rate, f"the learning rate of {type(optimizer).__name__}")
        for optimizer in updates.optimizers
        for rate in [_rate_of(optimizer, takeover)]
        if rate is not None
    ]
    distinct = {_identity(rate) for rate, _ in rates}
    others = _rates_in_graph(takeover, only_keras=bool(rates))
    rates += [(rate, whose) for rate, whose in others if _identity(rate) not in distinct]
    found = {}
    for number, (rate, whose) in enumerate(rates):
        name = f"learning_rate_{number}" if number else "learning_rate"
        found[name] = rate
        takeover.job.once.explain(f"{name} is {whose}.")
    return found


def _rate_of(optimizer: Any, takeover: Takeover) -> Any:
    for name in _RATE_ATTRIBUTES:
        rate = vars(optimizer).get(name)
        if isinstance(rate, Mapping) and rate:
            takeover.job.once.explain(
                "Each layer has its own learning rate. The highest is reported."
            )
            rate = tf.reduce_max(list(rate.values()))
        if isinstance(rate, numbers.Real):
            return tf.constant(rate, tf.float32)
        if is_scalar(rate) and takeover.obstacle(rate) is None:
            return rate
    return None


def _rates_in_graph(takeover: Takeover, *, only_keras: bool) -> list[tuple[tf.Tensor, str]]:
    """Finds the rates of Keras's optimizers, and of updates that use no optimizer at all."""
    ops = sorted(takeover.step_ops, key=lambda op: op.name)
    ops = [op for op in ops if is_update(op.type) and not _MIRROR.search(handle_of(op).name)]
    rates = [
        tensor
        for op in ops
        if applies_gradient(op.type) and (not only_keras or is_from_keras(op))
        for argument, tensor in zip(op.op_def.input_arg, op.inputs)
        if argument.name in ("lr", "alpha")
    ]
    whose = "the learning rate that the update ops are given"
    if not rates and not only_keras:
        weights = {variable.op.name for variable in tf.trainable_variables()}
        changes = [_subtracted(op) for op in ops if handle_of(op).name in weights]
        factors = [list(_scalar_factors(change)) for change in changes if change is not None]
        rates = [each[0] for each in factors if len(each) == 1]
        whose = "the scalar by which the weights' change is multiplied"
    distinct: dict[Any, tf.Tensor] = {}
    for rate in filter(is_in_reach, rates):
        distinct.setdefault(_identity(rate), rate)
    return [(rate, whose) for rate in distinct.values()] if len(distinct) <= _MOST_RATES else []


def _identity(rate: Any) -> str | float:
    constant = tf.get_static_value(rate) if isinstance(rate, tf.Tensor) else None
    return source_of(rate).name if constant is None else float(constant)


def _subtracted(op: tf.Operation) -> tf.Tensor | None:
    """What this op takes off its variable, if it does."""
    if op.type in ("AssignSub", "AssignSubVariableOp"):
        return op.inputs[1]
    if op.type in ("Assign", "AssignVariableOp") and source_of(op.inputs[1]).op.type == "Sub":
        return source_of(op.inputs[1]).op.inputs[1]
    return None


def _scalar_factors(tensor: tf.Tensor) -> Iterator[tf.Tensor]:
    """The factors of a product that come from scalars alone, as a learning rate schedule does.

    That leaves out a factor such as LAMB's trust ratio, which is computed from the weights.
    """

    def sources(op: tf.Operation) -> list[tf.Operation]:
        return [each.op for each in op.inputs] if is_small(op) else []

    def is_small(op: tf.Operation) -> bool:
        return all(each.shape.ndims == 0 for each in op.outputs) and not is_gradient(op.name)

    op = source_of(tensor).op
    if all(map(is_small, reach([op], sources))):
        yield tensor
    elif op.type in ("Mul", "RealDiv"):
        for factor in list(op.inputs)[: 2 if op.type == "Mul" else 1]:
            yield from _scalar_factors(factor)
