"""TensorFlow's profiler, of which a process has only one, and its timelines."""

from __future__ import annotations

import importlib
from typing import Any

import tensorflow.compat.v1 as tf
from tensorflow.python.client import timeline

HAS_PROFILER = not tf.__version__.startswith("1.")

if HAS_PROFILER:
    from tensorflow.python.profiler import profiler_v2, trace

borrowers: set[object] = set()  # Whoever has the profiler only until someone else wants it.


def require_profiler(feature: str) -> None:
    if not HAS_PROFILER:
        raise RuntimeError(
            f"{feature} needs the profiler of TensorFlow 2, and this is TensorFlow "
            f"{tf.__version__}. Record steps with tfhooks.TimelineHook, or upgrade TensorFlow."
        )


def profiler_is_active() -> bool:
    """Whether a profile is being recorded in this process, which makes `FULL_TRACE` raise."""
    if not HAS_PROFILER:
        return False
    # Only `enabled` sees a capture by the profiler server. In newer versions it is a function.
    enabled = trace.enabled() if callable(trace.enabled) else trace.enabled
    return (bool(enabled) and not borrowers) or profiler_v2._profiler is not None


def parse_xspace(content: bytes) -> Any:
    """The `XSpace` proto that an `.xplane.pb` file holds."""
    return _xplane_protos().XSpace.FromString(content)


def _xplane_protos() -> Any:
    try:
        return importlib.import_module("tensorflow.tsl.profiler.protobuf.xplane_pb2")
    except ImportError:  # Before TensorFlow 2.12.
        return importlib.import_module("tensorflow.core.profiler.protobuf.xplane_pb2")


def chrome_trace(step_stats: Any, *, show_memory: bool) -> str:
    """The JSON of a timeline, as TensorFlow writes it."""
    return timeline.Timeline(step_stats).generate_chrome_trace_format(show_memory=show_memory)
