"""Finds the tensors of the device loop that hooks would fetch.

No hook is run, since a hook may open the user's files for writing.
"""

from __future__ import annotations

import contextlib
import inspect
import re
import traceback
from typing import Any, ContextManager, Iterator, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import is_outermost
from tfhooks.compat.hooks import logging_settings
from tfhooks.core.patching import patched
from tfhooks.graph.places import Place, place_in, place_of
from tfhooks.graph.tensors import is_scalar, named, plain_name
from tfhooks.host_call.builder import HostCallBuilder, transport_of
from tfhooks.job.job import job_of
from tfhooks.report.findings import Finding

RUN_FIXES_IT = "Or start the script with `tfhooks run`, which does that for you."

_TENSOR_NAME = re.compile(r"[\w./-]+:\d+")
_MOST_NESTING = 3


class HookInspection:
    def __init__(self) -> None:
        self._places: dict[int, tuple[Any, Place | None]] = {}
        self._builders: dict[int, HostCallBuilder] = {}

    def noting_where_hooks_are_made(self) -> ContextManager[Any]:
        real_init = tf.train.LoggingTensorHook.__init__

        def init(hook: Any, *args: Any, **kwargs: Any) -> None:
            self._places[id(hook)] = hook, place_in(traceback.extract_stack())
            real_init(hook, *args, **kwargs)

        return patched((tf.train.LoggingTensorHook, "__init__", init))

    def in_loop(self, hooks: list[Any]) -> Iterator[Finding]:
        """Finds what these hooks cannot fetch. Call it in the device loop, after `model_fn`."""
        for hook in hooks:
            held = list(_held_by(hook))
            self._builders.update({id(v): v for v in held if isinstance(v, HostCallBuilder)})
            is_stock = isinstance(hook, tf.train.LoggingTensorHook)
            names = [value for value in held if _is_a_tensor_name(value)]
            if is_stock:
                names += [v for v in logging_settings(hook).tensors.values() if isinstance(v, str)]
            tensors = {id(v): v for v in [*held, *map(named, names)] if _is_in_loop(v)}
            for tensor in tensors.values():
                yield self._unfetchable(hook, tensor, is_stock and is_scalar(tensor))

    def unconnected(self) -> Iterator[Finding]:
        """Finds the builders that hooks read but no host_call feeds, once the graph is built."""
        for builder in self._builders.values():
            try:
                transport_of(builder).begin(job_of())
            except (RuntimeError, ValueError) as error:
                problem, _, fix = str(error).partition(". ")
                yield Finding(None, f"{problem}.", fix)

    def _unfetchable(self, hook: Any, tensor: Any, is_carried: bool) -> Finding:
        made_at = place_of(tensor)
        _, place = self._places.get(id(hook), (hook, None))
        origin = f" (from {made_at})" if place and made_at and made_at != place else ""
        fix = "Add it to a tfhooks.HostCallBuilder, and pass host_call=metrics.build(train_op)."
        return Finding(
            place or made_at,
            f'{type(hook).__name__} cannot fetch "{plain_name(tensor.name)}"{origin}, which is '
            "computed inside the TPU loop.",
            f"{fix} {RUN_FIXES_IT}" if is_carried else fix,
        )


def _held_by(hook: Any) -> Iterator[Any]:
    """What a hook's attributes hold, and what its `before_run` closes over or spells out."""
    values = list(getattr(hook, "__dict__", {}).values())
    before_run = getattr(hook.before_run, "__func__", None)
    if inspect.isfunction(before_run):
        values += before_run.__code__.co_consts
        for cell in before_run.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell has no value yet.
                values.append(cell.cell_contents)
    return _leaves(values, _MOST_NESTING)


def _leaves(values: Any, depth: int) -> Iterator[Any]:
    for value in values.values() if isinstance(values, Mapping) else values:
        if not isinstance(value, (Mapping, list, tuple, set)):
            yield value
        elif depth:
            yield from _leaves(value, depth - 1)


def _is_a_tensor_name(value: Any) -> bool:
    return isinstance(value, str) and _TENSOR_NAME.fullmatch(value) is not None


def _is_in_loop(value: Any) -> bool:
    is_symbolic = isinstance(value, (tf.Tensor, tf.Operation)) and hasattr(value, "graph")
    return is_symbolic and not is_outermost(value)
