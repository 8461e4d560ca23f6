"""Takes over the tensors of stock `LoggingTensorHook`s."""

from __future__ import annotations

import math
from typing import Any, Iterable, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import is_in_reach, is_outermost
from tfhooks.compat.hooks import LoggingSettings, logging_only, logging_settings
from tfhooks.graph.tensors import is_scalar, is_variable, named, near_matches, plain_name
from tfhooks.host_call.tensors import say_where_from
from tfhooks.instrumentation.takeover import Takeover
from tfhooks.writers.base import WriterFunction, as_writer, without_console

_NEVER = 2**62


def take_over_logging(hooks: Iterable[Any], takeover: Takeover) -> list[Any]:
    """Returns the hooks that remain, each stock one with the tensors that it must keep."""
    remaining = [
        _take_over(hook, takeover) if isinstance(hook, tf.train.LoggingTensorHook) else hook
        for hook in hooks
    ]
    return [hook for hook in remaining if hook is not None]


def _take_over(hook: tf.train.LoggingTensorHook, takeover: Takeover) -> Any:
    settings = logging_settings(hook)
    values = {
        tag: named(value) if isinstance(value, str) else value
        for tag, value in settings.tensors.items()
    }
    fetchable = {tag for tag in values if not takeover.on_tpu or _is_on_the_host(values[tag])}
    is_custom = settings.formatter is not None or type(hook) is not tf.train.LoggingTensorHook
    if is_custom and len(fetchable) == len(values):
        return hook

    taken, kept = {}, {}
    for tag, value in values.items():
        if tag not in fetchable:
            why = _obstacle(settings.tensors[tag], value, takeover)
            if why:
                takeover.leave_out(f'"{_label(tag)}" of a {type(hook).__name__}', why)
            else:
                taken[tag] = value
        elif is_scalar(value) and (
            is_variable(value) or (not takeover.on_tpu and is_in_reach(value))
        ):
            taken[tag] = value
        else:
            kept[tag] = settings.tensors[tag]
    for tag in taken:
        if isinstance(settings.tensors[tag], str):
            say_where_from(_label(tag), settings.tensors[tag], taken[tag], takeover.job)
    _report(settings, taken, takeover)
    return logging_only(hook, kept) if kept else None


def _report(settings: LoggingSettings, taken: dict[Any, Any], takeover: Takeover) -> None:
    formats = settings.formatter is not None and len(taken) == len(settings.tensors)
    step = tf.train.get_global_step()
    names = {
        tag: takeover.claim(_label(tag), value, "logged")
        for tag, value in taken.items()
        if formats or len(taken) == 1 or not (value is step and _label(tag) == "step")
    }
    writers = takeover.options.writers
    if formats:
        writers = [
            *without_console(writers),
            as_writer(_formatting(settings.formatter, taken, names)),
        ]
    elif settings.formatter is not None:
        takeover.leave_out("The formatter of a LoggingTensorHook", "would miss some of its tensors")
    values = {name: taken[tag] for tag, name in names.items()}
    takeover.report(values, _cadence(settings), writers, at_end=settings.at_end)


def _formatting(formatter: Any, tensors: dict[Any, Any], names: dict[Any, str]) -> WriterFunction:
    """A writer that hands a formatter what a session would have, and logs its line."""
    kinds = {tag: (t.shape.as_list(), t.dtype.as_numpy_dtype) for tag, t in tensors.items()}

    def log_formatted(step: int, values: Mapping[str, float]) -> None:
        arrays = {
            tag: np.full(shape, values[names[tag]]).astype(dtype)[()]
            for tag, (shape, dtype) in kinds.items()
        }
        tf.logging.info(formatter(arrays))

    return log_formatted


def _obstacle(given: Any, value: Any, takeover: Takeover) -> str | None:
    if value is None:
        return f'names "{given}", which is not in the graph ({near_matches(given).rstrip(".")})'
    return takeover.obstacle(value) if is_scalar(value) else "is not a single number"


def _is_on_the_host(value: Any) -> bool:
    parts = tf.nest.flatten(value)
    return all(
        is_variable(part) or (isinstance(part, (tf.Tensor, tf.Operation)) and is_outermost(part))
        for part in parts
    )


def _cadence(settings: LoggingSettings) -> dict[str, Any]:
    if settings.every_n_secs is None:
        return {"every_n_steps": math.ceil(min(settings.every_n_iter or _NEVER, _NEVER))}
    if settings.every_n_secs > 0:
        return {"every_n_secs": settings.every_n_secs}
    return {"every_n_steps": 1}


def _label(tag: Any) -> str:
    """A hook that was given a list of tensors has those for its tags."""
    return plain_name(tag.name) if hasattr(tag, "name") else str(tag)
