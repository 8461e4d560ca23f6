"""Finds that a job would run out of memory."""

from __future__ import annotations

from typing import Iterator

import tensorflow.compat.v1 as tf

from tfhooks.check.call import Call
from tfhooks.compat.estimator import train_batch_size
from tfhooks.core.hardware import Device, device_named
from tfhooks.cost.memory import StepMemory
from tfhooks.cost.memory_report import in_gib
from tfhooks.report.findings import Finding


def memory_of(call: Call, graph: tf.Graph) -> StepMemory:
    return StepMemory(graph, None, told=train_batch_size(call.estimator))


def too_large(call: Call, graph: tf.Graph, device: Device | None) -> Iterator[Finding]:
    """Finds a step that does not fit `device`: by default, the largest TPU of the job's cores."""
    report = memory_of(call, graph).on(device or device_named(f"v4-{2 * call.cores}"))
    if report.verdict != "no":
        return
    which = "" if device else f", the largest TPU of {call.cores} cores that runs TPUEstimator"
    if report.max_batch_size:
        fix = f"The largest batch that would fit is about {report.max_batch_size:,}."
    elif report.tight_batch_size == 0:
        fix = "Not even one example per core fits. Make the model smaller, or split it."
    else:
        fix = "Make the batch or the model smaller."
    yield Finding(
        None,
        f"A batch of {report.batch_size:,} needs about {in_gib(report.memory['total'])} per core, "
        f"and does not fit the {in_gib(report.memory['capacity'])} of a {report.device}{which}.",
        f"{fix} `tfhooks plan` shows where the memory goes, and what other devices would hold.",
    )
