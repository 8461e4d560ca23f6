"""Finds the step and the loss of a graph that no Estimator has described."""

from __future__ import annotations

import functools
from typing import Any, Container, ContextManager, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import GRADIENTS_FUNCTION, is_outermost
from tfhooks.compat.hooks import local_step_of
from tfhooks.core.patching import patched
from tfhooks.graph.ancestors import handle_of, needed_by, source_of
from tfhooks.graph.tensors import is_scalar
from tfhooks.graph.updates import is_update

_CALLS_A_FUNCTION = ("If", "StatefulPartitionedCall", "While")
_DIFFERENTIATED = ("tfhooks_differentiated",)  # A collection with such a key is never exported.


def global_step_variable() -> Any:
    """TensorFlow gives only a tensor for a global step that it finds by its name."""
    step = tf.train.get_global_step()
    if isinstance(step, tf.Tensor):
        return next((each for each in tf.global_variables() if each.op is step.op), step)
    return step


def find_train_ops(hooks: Sequence[Any]) -> list[tf.Operation]:
    """The ops, outside any conditional or loop, of which a run needs one to take a step."""
    ops, local_step = tf.get_default_graph().get_operations(), local_step_of(hooks)
    if local_step is not None:  # The global step is then moved by a thread of the chief.
        return [op for op in ops if _updates(op, local_step) and _waits_for_a_token(op)]
    step = tf.train.get_global_step()
    updates = [op for op in ops if _updates(op, step) and _counts_on(op, step)]
    if not updates:
        calls = [op for op in ops if op.type in _CALLS_A_FUNCTION]
        return [_end_of(op) for op in calls if any(each.op is step.op for each in op.inputs)]
    inner = {op for op in updates if not is_outermost(op)}
    found = [op for op in updates if op not in inner]
    for op in ops if inner else ():  # Each op comes after those that it needs.
        if not inner.isdisjoint([*op.control_inputs, *(each.op for each in op.inputs)]):
            found.append(op) if is_outermost(op) else inner.add(op)
    return found


def _end_of(call: tf.Operation) -> tf.Operation:
    """A conditional's updates are sure to be done only once its results are there."""
    readers = call.outputs[0].consumers() if call.outputs else []
    return next((op for op in readers if op.type == "Identity"), call)


def _updates(op: tf.Operation, variable: Any) -> bool:
    return is_update(op.type) and handle_of(op) is variable.op


def _counts_on(update: tf.Operation, step: Any) -> bool:
    """An initializer and a saver also set the step, but not from its own value."""
    return "Add" in update.type or step.op in needed_by(update.inputs[1:])


def _waits_for_a_token(update: tf.Operation) -> bool:
    return update.inputs[1].op.type.startswith("QueueDequeue")


def noting_what_is_differentiated() -> ContextManager[None]:
    """A context in which each graph remembers its calls of `tf.gradients`, for `find_loss`."""
    real = getattr(*GRADIENTS_FUNCTION)

    @functools.wraps(real)
    def gradients(ys: Any, *args: Any, **kwargs: Any) -> Any:
        results = real(ys, *args, **kwargs)
        for target in tf.nest.flatten(ys):
            # The gradient of a loop or a function makes calls of its own, in another graph.
            if isinstance(target, tf.Tensor) and not target.graph.building_function:
                target.graph.get_collection_ref(_DIFFERENTIATED).append((target, results))
        return results

    return patched((*GRADIENTS_FUNCTION, gradients))


def find_loss(step_ops: Container[tf.Operation]) -> tf.Tensor | None:
    """The one scalar that the graph differentiates, if its gradients go into the step.

    A product is in doubt, since it may be a loss that was scaled to keep float16 in range.
    """
    calls = tf.get_collection(_DIFFERENTIATED)
    if len({source_of(target).name for target, _ in calls}) != 1:
        return None
    loss = calls[0][0]
    gradients = [each for _, results in calls for each in results if each is not None]
    is_applied = any(each.op in step_ops for each in gradients)
    return loss if is_applied and is_scalar(loss) and source_of(loss).op.type != "Mul" else None
