"""`tfhooks plan`: whether a script's training step fits some devices, and its least time there."""

from __future__ import annotations

import argparse
import json

from tfhooks.check.call import Call
from tfhooks.check.memory import memory_of
from tfhooks.compat.calls import TRAIN
from tfhooks.compat.estimator import build_training_graph
from tfhooks.core.hardware import device_named
from tfhooks.cost.memory import StepMemory
from tfhooks.cost.memory_report import as_json, details, summary
from tfhooks.script.examination import Examination

_USUAL_DEVICES = ["v2-8", "v3-8", "v4-8", "A100"]


def examination(arguments: argparse.Namespace) -> Examination[tuple[StepMemory, int | None]]:
    devices = [device_named(name, "--device") for name in arguments.device or _USUAL_DEVICES]

    def walk(call: Call) -> tuple[StepMemory, int | None]:
        graph = build_training_graph(call.estimator, call.input_fn)
        return memory_of(call, graph, arguments.batch_size), call.steps

    def conclude(done: Examination[tuple[StepMemory, int | None]]) -> int:
        memory, steps = done.results[TRAIN]
        reports = [memory.on(device, arguments.batch_size) for device in devices]
        if arguments.json:
            print(json.dumps([as_json(report, steps) for report in reports], indent=2))
        else:
            print(f"{details(reports[0], arguments.depth)}\n\n{summary(reports, steps)}")
        return 0

    return Examination(walk, conclude)
