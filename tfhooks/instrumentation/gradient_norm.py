"""The gradients' norm of a `model_fn` that reports none."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.estimator import loss_reduction
from tfhooks.graph.ancestors import reach, source_of
from tfhooks.graph.gradients import Updates
from tfhooks.graph.tensors import is_variable
from tfhooks.host_call.packing import sum_across_replicas
from tfhooks.instrumentation.takeover import Takeover

_BEFORE_UNSCALING = ("Cast", "CrossReplicaSum", "Identity", "Reshape")


def gradient_norm(updates: Updates, takeover: Takeover, loss: tf.Tensor) -> tf.Tensor | None:
    """The norm of the gradient of the whole batch's loss, from the gradients that the step has."""
    job = takeover.job
    copies = job.tpu.cores if job.tpu else tf.distribute.get_strategy().num_replicas_in_sync
    by_weight = _gradients_of_weights(updates, takeover)
    ambiguous = [name for name, found in by_weight.items() if len(found) > 1]
    if ambiguous or not by_weight:
        why = (
            f'"{ambiguous[0]}" has the gradients of several losses'
            if ambiguous
            else "the train op uses no gradients from tf.gradients or a GradientTape, outside of "
            "loops and conditionals"
        )
        job.once.warn(f"grad_norm is left out: {why}. Report your own norm with --scalar.")
        return None
    job.once.explain(f"grad_norm is over the gradients of {len(by_weight)} variables, in each run.")
    totals = [
        _unscaled(gradient, _scale(targets, gradient, loss, copies))
        for found in by_weight.values()
        for targets, gradient in found.values()
    ]
    if copies == 1:
        return tf.global_norm(totals)
    if job.tpu:
        return tf.global_norm([tf.tpu.cross_replica_sum(each) for each in totals]) / copies
    context = tf.distribute.get_replica_context()
    norm = tf.global_norm([context.merge_call(sum_across_replicas, (each,)) for each in totals])
    return norm / copies if loss_reduction() == "mean" else norm


def _gradients_of_weights(updates: Updates, takeover: Takeover) -> dict[str, dict[Any, Any]]:
    """For each weight and each distinct loss: that loss and the gradient.

    A gradient that goes into another loss, as a penalty or a perturbation, is no update's.
    """
    weights = {variable.name for variable in tf.trainable_variables()}
    used = [
        (targets, variable.name, gradient)
        for targets, variables, gradients in updates.gradients
        for variable, gradient in zip(variables, gradients)
        if is_variable(variable) or getattr(variable, "name", None) in weights
        if gradient is not None and takeover.is_computed_anyway(_values(gradient))
    ]
    losses = {each.op for targets, _, _ in used for each in targets if isinstance(each, tf.Tensor)}
    in_a_loss = reach(losses, lambda op: [each.op for each in op.inputs])
    found: dict[str, dict[Any, Any]] = {}
    for targets, name, gradient in used:
        if _values(gradient).op not in in_a_loss:
            key = tuple(id(source_of(each)) for each in targets)
            found.setdefault(name, {})[key] = targets, gradient
    return found


def _values(gradient: Any) -> tf.Tensor:
    return getattr(gradient, "values", gradient)


def _unscaled(gradient: Any, scale: Any) -> tf.Tensor:
    dense = tf.cast(tf.convert_to_tensor(gradient), tf.float32)
    return dense / scale if isinstance(scale, tf.Tensor) else dense


def _scale(targets: list[Any], gradient: Any, loss: tf.Tensor, copies: int) -> Any:
    """By what the loss was multiplied first: for the number of cores, or for mixed precision."""
    if len(targets) != 1 or not isinstance(targets[0], tf.Tensor):
        return 1.0
    factor = _factor_between(targets[0], source_of(loss))
    if factor is not None:
        return factor
    op = source_of(targets[0]).op  # Another loss than the spec's, such as one with weight decay.
    for inner, by in itertools.permutations(op.inputs) if op.type == "Mul" else []:
        if _equals(by, 1 / copies) or _is_divided_by(_values(gradient), by):
            return tf.cast(by, tf.float32) * _scale([inner], gradient, loss, copies)
    return 1.0


def _is_divided_by(gradient: tf.Tensor, factor: tf.Tensor) -> bool:
    def users(op: tf.Operation) -> list[tf.Operation]:
        return op.outputs[0].consumers() if op.type in _BEFORE_UNSCALING else []

    value: Any = tf.get_static_value(factor) if factor.shape.ndims == 0 else None

    def is_the_factor(tensor: tf.Tensor) -> bool:
        return _read(tensor) is _read(factor) or _equals(tensor, value)

    def is_its_inverse(tensor: tf.Tensor) -> bool:
        op = source_of(tensor).op
        if op.type == "Reciprocal" or (op.type == "RealDiv" and _equals(op.inputs[0], 1)):
            return is_the_factor(op.inputs[-1])
        return bool(value) and _equals(tensor, 1 / value)

    return any(
        is_the_factor(op.inputs[1]) if op.type == "RealDiv" else any(map(is_its_inverse, op.inputs))
        for op in reach(gradient.consumers(), users)
        if op.type in ("Mul", "RealDiv")
    )


def _read(tensor: tf.Tensor) -> tf.Tensor:
    """The same for all reads of one variable."""
    op = source_of(tensor).op
    return source_of(op.inputs[0] if op.type == "ReadVariableOp" else tensor)


def _equals(tensor: tf.Tensor, value: Any) -> bool:
    constant = tf.get_static_value(tensor) if tensor.shape.ndims == 0 else None
    return constant is not None and value is not None and np.allclose(constant, value, atol=0)


def _factor_between(tensor: tf.Tensor, loss: tf.Tensor, depth: int = 4) -> Any:
    if source_of(tensor) is loss:
        return 1.0
    op = source_of(tensor).op
    orders = {"Mul": [(0, 1), (1, 0)], "RealDiv": [(0, 1)]}.get(op.type, []) if depth else []
    for scaled, by in orders:
        inner = _factor_between(op.inputs[scaled], loss, depth - 1)
        if inner is not None:
            factor = tf.cast(op.inputs[by], tf.float32)
            return inner * factor if op.type == "Mul" else inner / factor
    return None
