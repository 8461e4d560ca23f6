"""Hooks and host_calls that report the same numbers on CPU, GPU and Cloud TPU."""

# Names load on first use, so that `tfhooks --help` does not wait for TensorFlow.
import importlib
from typing import TYPE_CHECKING, Any, List

if TYPE_CHECKING:
    from tfhooks import compat, debug, keras, testing
    from tfhooks.core.records import Record
    from tfhooks.cost import count_estimator_flops, count_flops
    from tfhooks.cost.memory import estimate_memory
    from tfhooks.cost.rules import register_flop_rule
    from tfhooks.diagnosis.rule import Rule
    from tfhooks.hooks.logging import LoggingHook
    from tfhooks.hooks.nan_guard import NanGuardHook, NonFiniteError
    from tfhooks.hooks.progress_bar import ProgressBarHook
    from tfhooks.hooks.stall import StallHook
    from tfhooks.hooks.throughput import ThroughputHook
    from tfhooks.hooks.time_budget import TimeBudgetHook
    from tfhooks.hooks.timeline import TimelineHook
    from tfhooks.hooks.tpu_health import TpuHealthHook
    from tfhooks.hooks.xprof import XProfHook
    from tfhooks.host_call.builder import HostCallBuilder
    from tfhooks.host_call.merge import merge_host_calls
    from tfhooks.instrumentation import instrument
    from tfhooks.profiling.capture import profile
    from tfhooks.profiling.graph_trace import trace_graph
    from tfhooks.stopping.best import BestCheckpointExporter
    from tfhooks.stopping.hook import EarlyStoppingHook
    from tfhooks.stopping.loop import TrainingResult, train_and_evaluate
    from tfhooks.writers.console import ConsoleWriter
    from tfhooks.writers.csv import CsvWriter
    from tfhooks.writers.jsonl import JsonlWriter
    from tfhooks.writers.reading import read_records
    from tfhooks.writers.tensorboard import TensorBoardWriter
    from tfhooks.writers.trackers import MlflowWriter, WandbWriter

__version__ = "0.1.0"

_SUBMODULES = ("compat", "debug", "keras", "testing")
_HOMES = {
    "BestCheckpointExporter": "stopping.best",
    "ConsoleWriter": "writers.console",
    "CsvWriter": "writers.csv",
    "EarlyStoppingHook": "stopping.hook",
    "HostCallBuilder": "host_call.builder",
    "JsonlWriter": "writers.jsonl",
    "LoggingHook": "hooks.logging",
    "MlflowWriter": "writers.trackers",
    "NanGuardHook": "hooks.nan_guard",
    "NonFiniteError": "hooks.nan_guard",
    "ProgressBarHook": "hooks.progress_bar",
    "Record": "core.records",
    "Rule": "diagnosis.rule",
    "StallHook": "hooks.stall",
    "TensorBoardWriter": "writers.tensorboard",
    "ThroughputHook": "hooks.throughput",
    "TimeBudgetHook": "hooks.time_budget",
    "TimelineHook": "hooks.timeline",
    "TpuHealthHook": "hooks.tpu_health",
    "TrainingResult": "stopping.loop",
    "WandbWriter": "writers.trackers",
    "XProfHook": "hooks.xprof",
    "count_estimator_flops": "cost",
    "count_flops": "cost",
    "estimate_memory": "cost.memory",
    "instrument": "instrumentation",
    "merge_host_calls": "host_call.merge",
    "profile": "profiling.capture",
    "read_records": "writers.reading",
    "register_flop_rule": "cost.rules",
    "trace_graph": "profiling.graph_trace",
    "train_and_evaluate": "stopping.loop",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"tfhooks.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"tfhooks.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'tfhooks' has no attribute {name!r}")


def __dir__() -> List[str]:
    return sorted([*_HOMES, *_SUBMODULES])
