"""Which ops compute gradients, and which gradients and optimizers a `model_fn` makes."""

from __future__ import annotations

import functools
import inspect
import re
import threading
from typing import Any, Callable, ContextManager

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import GRADIENTS_FUNCTION
from tfhooks.core.patching import Listeners, patched

# The gradient of the op "dense/MatMul" is computed by ops named "gradients/dense/MatMul_grad/...".
GRADIENTS_SCOPE = re.compile(r"(?:^|/)(?:gradients(?:_\d+)?|gradient_tape)(?=/)")
GRADIENT_SUFFIX = re.compile(r"_grad(?:_\d+)?/")


def is_gradient(name: str) -> bool:
    return "gradient" in name and GRADIENTS_SCOPE.search(name) is not None


def differentiated_op(name: str) -> str | None:
    """The op whose gradient this one helps to compute.

    >>> differentiated_op("gradients/dense/MatMul_grad/MatMul_1")
    'dense/MatMul'
    """
    forward, *rest = GRADIENT_SUFFIX.split(GRADIENTS_SCOPE.split(name)[-1])
    return forward.lstrip("/") if rest else None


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
