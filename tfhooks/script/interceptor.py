"""The one place where Estimator's methods are replaced.

The methods of the base class are replaced, so every subclass ends up here: `TPUEstimator`, the
canned Estimators, and a project's own copy of `TPUEstimator`'s source.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from typing import Any, Callable, ContextManager, Iterator, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.core.patching import Listeners, patched

# Each of Estimator's methods, and the name of the handlers' method that receives its calls.
_METHODS = {
    "train": "train",
    "evaluate": "evaluate",
    "predict": "predict",
    "export_saved_model": "export_saved_model",
    "export_savedmodel": "export_saved_model",
    "experimental_export_all_saved_models": "export_saved_model",
    "latest_checkpoint": "latest_checkpoint",
    "get_variable_value": "get_variable_value",
}


@dataclasses.dataclass(frozen=True)
class Call:
    """A call of one of an Estimator's methods. `arguments` has them by name, defaults included."""

    estimator: Any
    arguments: dict[str, Any]
    _handlers: Sequence[Callable[[Call], Any]]
    _real: Callable[..., Any]

    def proceed(self, **changed_arguments: Any) -> Any:
        """Calls the next handler, or at last the real method. It may be called several times."""
        arguments = {**self.arguments, **changed_arguments}
        if not self._handlers:
            return self._real(self.estimator, **arguments)
        return self._handlers[0](Call(self.estimator, arguments, self._handlers[1:], self._real))


def intercepting(*handlers: object) -> ContextManager[None]:
    """A context in which calls of Estimator's methods go through `handlers`, first to last.

    A handler has a method for each of Estimator's that it wants, under the same name. That method
    gets a `Call`, and the script gets what it returns. Like the real `predict`, a handler's runs
    when the first prediction is read. The handlers of an inner context come first.

    Example:
        class Shorten:
            def train(self, call):
                return call.proceed(steps=1, max_steps=None)

        with intercepting(Shorten()):
            estimator.train(input_fn, max_steps=1000)
    """
    return _contexts.including(handlers)


def _replace_methods() -> ContextManager[None]:
    base = tf.estimator.Estimator
    return patched(*((base, name, _intercepted(getattr(base, name), name)) for name in _METHODS))


_contexts = Listeners(_replace_methods)


def _intercepted(real: Callable[..., Any], name: str) -> Callable[..., Any]:
    signature, handled_as = inspect.signature(real), _METHODS[name]

    @functools.wraps(real)
    def method(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            bound = None
        if bound is None:
            return real(*args, **kwargs)  # This raises Python's own error about the arguments.
        bound.apply_defaults()
        arguments = dict(bound.arguments)
        handlers = [
            getattr(handler, handled_as)
            for context in reversed(_contexts.all)
            for handler in context
            if hasattr(handler, handled_as)
        ]
        call = Call(arguments.pop("self"), arguments, handlers, real)
        return _when_read(call) if name == "predict" else call.proceed()

    return method


def _when_read(call: Call) -> Iterator[Any]:
    yield from call.proceed()
