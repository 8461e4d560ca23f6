"""One kind of callback for Keras 2, tf-keras and Keras 3."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Iterator

import tensorflow as tf

from tfhooks.compat.calls import tensorflow_calls
from tfhooks.core.patching import patched, wrapped_method

_CALLBACK_MODULES = (
    "keras.callbacks",
    "keras.src.callbacks",
    "tensorflow.python.keras.callbacks",
    "tf_keras.src.callbacks",
)


class TrainingCallback(tf.keras.callbacks.Callback):
    """A callback of training batches, which every Keras accepts, whichever `tf.keras` is."""

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _implements_test_batch_hooks(self) -> bool:
        return False

    def _implements_predict_batch_hooks(self) -> bool:
        return False


def steps_per_execution(model: Any) -> int:
    """How many steps Keras runs in each call of its train function."""
    # Older versions of Keras 2 keep it only in a private variable, and graph mode has none.
    steps = getattr(model, "steps_per_execution", None)
    steps = getattr(model, "_steps_per_execution", None) if steps is None else steps
    return 1 if steps is None else value_of(steps)


@contextlib.contextmanager
def when_fit_raises(model: Any, callback: Callable[[], None]) -> Iterator[None]:
    """A context that calls back if a step, a validation or a callback of `fit` raises.

    Keras skips `on_train_end` then, and tells callbacks nothing. Enter it in `on_train_begin`.
    """

    def guard(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except (StopIteration, tf.errors.OutOfRangeError):
            raise  # This is only the end of an epoch's data.
        except BaseException:
            callback()
            raise

    callers = [("fit", module, "CallbackList.on_train_begin") for module in _CALLBACK_MODULES]
    callbacks = next((found["self"] for _, found in tensorflow_calls(methods=callers)), None)
    methods = [(model, "evaluate"), *[(model, "train_function")] * tf.executing_eagerly()]
    methods += [(callbacks, name) for name in dir(callbacks) if name.startswith("on_")]
    kind = type(model.train_function)
    guarded_call = functools.partial(guard, kind.__call__)
    with contextlib.ExitStack() as stack:
        for instance, name in methods:
            stack.enter_context(wrapped_method(instance, name, guard))
        # In graph mode, `fit` already holds its `train_function`, so the class is patched instead.
        if not tf.executing_eagerly():
            stack.enter_context(patched((kind, "__call__", functools.partialmethod(guarded_call))))
        yield


def value_of(variable: Any) -> int:
    """In graph mode, only the session that Keras keeps has a variable's value."""
    if tf.executing_eagerly():
        return int(tf.convert_to_tensor(variable))
    return int(tf.keras.backend.get_value(variable))
