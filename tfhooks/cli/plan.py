"""`tfhooks plan`: whether a script's training step fits some devices, and its least time there."""

from __future__ import annotations

import argparse
import json
from typing import NamedTuple

from tfhooks.check.call import Call
from tfhooks.compat.calls import TRAIN
from tfhooks.core.hardware import device_named
from tfhooks.cost.batches import Batch, Input, SizeError, Sizes, describe
from tfhooks.cost.inputs import entries
from tfhooks.cost.memory import StepMemory
from tfhooks.cost.memory_report import MemoryReport, as_json, details, summary
from tfhooks.script.errors import refusing
from tfhooks.script.examination import Examination

_USUAL_DEVICES = ["v2-8", "v3-8", "v4-8", "A100"]
_BATCHES_TO_READ = 100


class _Plan(NamedTuple):
    reports: list[MemoryReport]
    steps: int | None
    notes: list[str]


def examination(arguments: argparse.Namespace) -> Examination[_Plan]:
    devices = [device_named(name, "--device") for name in arguments.device or _USUAL_DEVICES]
    size = arguments.batch_size
    sizes = Sizes(size, arguments.length, _BATCHES_TO_READ)

    def plan(call: Call) -> _Plan:
        source = Input(call.estimator, call.input_fn, TRAIN)
        graph = source.training_graph()
        with refusing(SizeError):
            batches, notes = source.batches(graph.as_graph_def(), sizes)
        walks = [(b, StepMemory(graph, b.size, source.told, b.fill)) for b in _largest(batches)]
        batch, memory = max(walks, key=lambda each: each[1].on(devices[0], size).memory["total"])
        if batch.shapes:
            notes.append(
                f"This is for the largest of the first {len(batches)} real batches, with the "
                f"shapes {describe(batch)}. A later one may be longer: give --length for that."
            )
        # The largest batch gives no lower bound for the time of the others.
        steps = None if batch.shapes else call.steps
        return _Plan([memory.on(device, size) for device in devices], steps, notes)

    def conclude(done: Examination[_Plan]) -> int:
        reports, steps, notes = done.results[TRAIN]
        if arguments.json:
            print(json.dumps([as_json(report, steps, notes) for report in reports], indent=2))
        else:
            print(f"{details(reports[0], arguments.depth)}\n\n{summary(reports, steps, notes)}")
        return 0

    return Examination(plan, conclude)


def _largest(batches: list[Batch]) -> list[Batch]:
    """The one with the most entries, and the longest, in which attention may take more."""
    ordered = sorted(batches, key=lambda batch: -entries(batch.shapes))
    fullest = ordered[0]
    longest = max(ordered, key=lambda batch: entries(batch.shapes) / (batch.size or 1))
    return [fullest] if longest.shapes == fullest.shapes else [fullest, longest]
