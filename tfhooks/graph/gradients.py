"""Which ops compute gradients, and which gradients and optimizers a `model_fn` makes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import threading
from typing import Any, Callable, Container, ContextManager

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import GRADIENTS_FUNCTION, differentiated_graph, gradient_function_name
from tfhooks.core.patching import Listeners, patched
from tfhooks.graph.ancestors import reach
from tfhooks.graph.places import place_of

# The gradient of the op "dense/MatMul" is computed by ops named "gradients/dense/MatMul_grad/...".
GRADIENTS_SCOPE = re.compile(r"(?:^|/)(?:gradients(?:_\d+)?|gradient_tape)(?=/)")
GRADIENT_SUFFIX = re.compile(r"_grad(?:_\d+)?/")
_BEFORE_THE_TEST = (
    *("AddN", "Cast", "ConcatV2", "CrossReplicaSum", "Identity"),
    *("Mul", "RealDiv", "Reshape", "UnsortedSegmentSum"),
)


def is_gradient(name: str) -> bool:
    return "gradient" in name and GRADIENTS_SCOPE.search(name) is not None


def differentiated_op(name: str) -> str | None:
    """The op whose gradient this one helps to compute.

    >>> differentiated_op("gradients/dense/MatMul_grad/MatMul_1")
    'dense/MatMul'
    """
    forward, *rest = GRADIENT_SUFFIX.split(GRADIENTS_SCOPE.split(name)[-1])
    return forward.lstrip("/") if rest else None


def is_backward(op: tf.Operation) -> bool:
    """As `is_gradient`, but slower. It also knows a tape's ops, which 1.15 gives no scope."""
    return is_gradient(op.name) or bool(_tape_frames(op))


def forward_op(op: tf.Operation) -> tf.Operation | None:
    """The op whose gradient this one helps to compute, or None if that is not certain."""
    name = differentiated_op(op.name)
    if name is None:
        return _taped_op(op)
    captured = [getattr(t, "graph", None) for t in getattr(op.graph, "external_captures", ())]
    for graph in filter(None, [differentiated_graph(op.graph), op.graph, *captured]):
        with contextlib.suppress(KeyError):
            return graph.get_operation_by_name(name)
    return None


def _tape_frames(op: tf.Operation) -> list[str]:
    """The names of the functions from a tape's call of a gradient function inwards."""
    names = [frame[2] for frame in op.traceback or ()]
    return names[names.index("_gradient_function") :] if "_gradient_function" in names else []


def _taped_op(op: tf.Operation) -> tf.Operation | None:
    """A tape's ops are not named after the forward op, but they read its inputs or its result."""
    frames = _tape_frames(op)[:2]
    layer = [op]
    while frames and layer:
        read = [tensor for each in layer for tensor in each.inputs]
        forward = [tensor for tensor in read if not is_backward(tensor.op)]
        near = {each for tensor in forward for each in [tensor.op, *tensor.consumers()]}
        found = [e for e in near if gradient_function_name(e) == frames[-1] and not is_backward(e)]
        if found:
            return found[0] if len(set(map(place_of, found))) == 1 else None
        layer = [tensor.op for tensor in read if _tape_frames(tensor.op)[:2] == frames]
    return None


class Updates:
    """Collects the optimizers and gradients that this thread makes inside `with noting():`.

    Attributes:
        optimizers: The v1 optimizers that applied gradients, or that override `apply_gradients`.
        gradients: The targets, variables and results of each call that computed gradients.
    """

    def __init__(self) -> None:
        self.optimizers: list[Any] = []
        self.gradients: list[tuple[list[Any], list[Any], list[Any]]] = []
        self.thread, self.depth = threading.get_ident(), 0

    def noting(self) -> ContextManager[None]:
        return _update_watchers.including(self)


def skips_overflows(updates: Updates, step_ops: Container[tf.Operation]) -> bool:
    """Whether the step tests its gradients for infinities, as dynamic loss scaling does.

    The walk stops at a sum, since `clip_by_global_norm` tests the norm and skips nothing.
    """

    def users(op: tf.Operation) -> list[tf.Operation]:
        return op.outputs[0].consumers() if op.type in _BEFORE_THE_TEST else []

    gradients = [
        getattr(each, "values", each)
        for *_, found in updates.gradients
        for each in found
        if each is not None
    ]
    after = reach([op for gradient in gradients for op in gradient.consumers()], users)
    return any(op.type in ("IsFinite", "IsInf") and op in step_ops for op in after)


def _watchers() -> list[Updates]:
    return [each for each in _update_watchers.all if each.thread == threading.get_ident()]


def _noting_optimizer(real: Callable[..., Any], is_used: Callable[[Any], bool]) -> Any:
    @functools.wraps(real)
    def method(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        for watcher in _watchers():
            if is_used(optimizer) and optimizer not in watcher.optimizers:
                watcher.optimizers.append(optimizer)
        return real(optimizer, *args, **kwargs)

    return method


def _noting_gradients(real: Callable[..., Any], first: int) -> Callable[..., Any]:
    """`first` is the position of the argument that says what to differentiate."""

    @functools.wraps(real)
    def function(*args: Any, **kwargs: Any) -> Any:
        own = _watchers()
        for watcher in own:
            watcher.depth += 1  # The gradient of a loop or a function makes nested calls.
        try:
            results = real(*args, **kwargs)
        finally:
            for watcher in own:
                watcher.depth -= 1
        given = list(inspect.signature(real).bind(*args, **kwargs).arguments.values())
        for watcher in (each for each in own if not each.depth):
            of, by, gradients = map(tf.nest.flatten, [*given[first : first + 2], results])
            watcher.gradients.append((of, by, gradients))
        return results

    return function


def _watch_updates() -> ContextManager[None]:
    def overrides_apply(optimizer: Any) -> bool:
        return type(optimizer).apply_gradients is not base.apply_gradients

    base = tf.train.Optimizer
    return patched(
        (base, "__init__", _noting_optimizer(base.__init__, overrides_apply)),
        (base, "apply_gradients", _noting_optimizer(base.apply_gradients, lambda _: True)),
        (*GRADIENTS_FUNCTION, _noting_gradients(getattr(*GRADIENTS_FUNCTION), 0)),
        (tf.GradientTape, "gradient", _noting_gradients(tf.GradientTape.gradient, 1)),
    )


_update_watchers = Listeners(_watch_updates)
