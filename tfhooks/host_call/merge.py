"""Merges several host_calls into one."""

from __future__ import annotations

import itertools
from typing import Any, Callable, Mapping, Tuple

import tensorflow.compat.v1 as tf

HostCall = Tuple[Callable[..., Any], Any]


def merge_host_calls(*host_calls: HostCall | None) -> HostCall | None:
    """One value for `host_call=` that runs all of these. Any that is None is skipped.

    Each is a function with its tensors, as a list, a tuple or a dict.

    ```
    host_call = tfhooks.merge_host_calls(metrics.build(train_op), (write_summaries, [loss]))
    ```
    """
    calls = [_checked(call) for call in host_calls if call is not None]
    calls = [call for call in calls if call[1]]  # TPUEstimator drops or hangs on an empty one.
    if len(calls) <= 1:
        return calls[0] if calls else None

    def run_all(*tensors: tf.Tensor) -> list[Any]:
        remaining, results = iter(tensors), []
        for function, arguments in calls:
            own = list(itertools.islice(remaining, len(arguments)))
            by_name = isinstance(arguments, Mapping)
            results.append(function(**dict(zip(arguments, own))) if by_name else function(*own))
        return [result for result in tf.nest.flatten(results) if result is not None]

    run_all.calls = calls  # type: ignore[attr-defined]
    return run_all, [
        tensor
        for _, arguments in calls
        for tensor in (arguments.values() if isinstance(arguments, Mapping) else arguments)
    ]


def _checked(call: Any) -> HostCall:
    is_pair = isinstance(call, (tuple, list)) and len(call) == 2
    if not (is_pair and callable(call[0]) and isinstance(call[1], (list, tuple, Mapping))):
        raise TypeError(
            f"{call!r} is not a host_call. Give (function, tensors), with the tensors in a list, "
            "a tuple or a dict, or the result of HostCallBuilder.build."
        )
    return call[0], call[1]


def users_calls(host_call: HostCall | None) -> list[HostCall]:
    """The parts of a host_call that the user wrote, leaving out those of a `HostCallBuilder`."""
    if not host_call:
        return []
    if hasattr(host_call[0], "calls"):
        return [part for call in host_call[0].calls for part in users_calls(call)]
    return [] if getattr(host_call[0], "__module__", "").startswith("tfhooks.") else [host_call]
