"""The calls that load weights from another model's checkpoint."""

from __future__ import annotations

import functools
import inspect
import os
import traceback
from typing import Any, Callable, ContextManager, NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.python.training import checkpoint_utils

from tfhooks.core.patching import Listeners, patched

_LOADS = ("tfhooks_loads",)  # A graph's collection is not exported if its key is not a string.


class Load(NamedTuple):
    """A checkpoint or its folder, and the files and lines of the call that named it."""

    path: Any
    frames: list[tuple[str, int]]

    @property
    def checkpoint(self) -> str:
        return os.fsdecode(checkpoint_utils._get_checkpoint_filename(self.path))


def noting_loads() -> ContextManager[None]:
    """A context in which a graph keeps its calls of `init_from_checkpoint`.

    A call that matches no variable leaves no other trace.
    """
    return _listeners.including(object())


def with_loads_noted(spec: Any) -> Any:
    """On a TPU, weights are loaded by a `scaffold_fn`, which is called after the `model_fn`."""
    make_scaffold = getattr(spec, "scaffold_fn", None)
    if make_scaffold is None:
        return spec

    def scaffold_fn() -> Any:
        with noting_loads():
            return make_scaffold()

    return spec._replace(scaffold_fn=scaffold_fn)


def loads_of(estimator: Any) -> list[Load]:
    """Those that the default graph has kept, and the Estimator's warm start."""
    settings: Any = getattr(estimator, "_warm_start_settings", None)
    # TensorFlow 2 skips a warm start once the model has a checkpoint of its own.
    is_due = settings is not None and not tf.train.latest_checkpoint(estimator.model_dir)
    warm_start = [Load(settings.ckpt_to_initialize_from, _frames())] if is_due else []
    return [*tf.get_collection(_LOADS), *warm_start]


def _frames() -> list[tuple[str, int]]:
    stack = traceback.walk_stack(inspect.currentframe())
    return [(frame.f_code.co_filename, line) for frame, line in stack][::-1]


def _noted(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def function(ckpt_dir_or_file: Any, *args: Any, **kwargs: Any) -> Any:
        tf.add_to_collection(_LOADS, Load(ckpt_dir_or_file, _frames()))
        return real(ckpt_dir_or_file, *args, **kwargs)

    return function


def _watch_loads() -> ContextManager[None]:
    name = "_init_from_checkpoint"  # Every name of the public function ends up here.
    return patched((checkpoint_utils, name, _noted(getattr(checkpoint_utils, name))))


_listeners = Listeners(_watch_loads)
