"""Counts the FLOPs of the runs that a job really makes."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.core.budget import STARTUP
from tfhooks.core.log import logger
from tfhooks.cost.count import count_flops
from tfhooks.cost.report import conditional_update
from tfhooks.cost.rules import is_product_type
from tfhooks.job.clock import Clock
from tfhooks.job.job import Job


class _Cost(NamedTuple):
    flops: float
    conditional: float = 0.0  # The part that only a run which ends a step pays.
    # The batch size that the count assumed, if the graph has none.
    batch: float | None = None


class FlopMeter:
    """Counts each kind of run once. A row's FLOPs are NaN where they cannot be known."""

    def __init__(self, job: Job, clock: Clock, batch_size: int | None) -> None:
        self._job, self._clock, self._batch_size = job, clock, batch_size
        self._graph = tf.get_default_graph()
        self._costs: dict[frozenset[Any], _Cost] = {}
        self._runs: list[frozenset[Any]] = []
        # A TPU's rows come on a thread that must not be held up, so its FLOPs are counted now.
        if job.tpu:
            self._on_tpu = self._count([job.spec.train_op, job.spec.loss], None)

    def note(self, fetches: list[Any]) -> None:
        loss = self._job.spec and self._job.spec.loss
        if not self._job.tpu:
            needed = (each for each in fetches if each is loss or self._clock.trains(each))
            self._runs.append(frozenset(getattr(each, "op", each) for each in needed))

    def take(self, examples: float, *, passes: int, steps: int) -> float:
        """The FLOPs of a row that covers `passes` runs of the train op and `steps` steps."""
        runs, self._runs = self._runs, []
        total = 0.0
        for cost in [self._on_tpu] if self._job.tpu else [self._cost(r, examples) for r in runs]:
            flops = passes * cost.flops - max(passes - steps, 0) * cost.conditional
            if cost.batch is None:
                total += flops
            elif examples > 0:
                total += flops * examples / cost.batch
            elif steps:  # It was counted for `batch_size`, which is all runs' examples together.
                total += flops
        return total

    def _cost(self, run: frozenset[Any], examples: float) -> _Cost:
        if run not in self._costs:
            with self._job.budget.timing(STARTUP):
                self._costs[run] = self._count(
                    list(run), examples if examples > 0 else self._batch_size
                )
        return self._costs[run]

    def _count(self, fetches: list[Any], batch: float | None) -> _Cost:
        job = self._job
        try:
            report = count_flops(self._graph, fetches=fetches)
            if not any("shape" in op.reason for op in report.uncounted):
                batch = None
            elif batch:
                own = math.ceil(batch / job.peers)
                report = count_flops(self._graph, batch_size=own, fetches=fetches)
        except ValueError as error:
            # A graph of over 2 GB cannot be counted, but it can be trained.
            job.once.warn(f"The step's FLOPs cannot be counted, so give flops_per_step: {error}")
            return _Cost(math.nan)
        for op in report.uncounted:
            if is_product_type(op.type):
                needed = "flops_per_step" if batch or "shape" not in op.reason else "batch_size"
                job.once.warn(
                    f"FLOPs are left out, because {op.name} cannot be counted ({op.reason}). Give "
                    f"ThroughputHook {needed}."
                )
                return _Cost(math.nan)
        if report.uncounted:
            logger.info(
                "flops_per_sec leaves out %d ops that could not be counted, such as %s: %s",
                *(len(report.uncounted), report.uncounted[0].name, report.uncounted[0].reason),
            )
        peers = f" in each of {job.peers} processes" * (job.peers > 1)
        job.once.explain(
            f"FLOPs are counted in the graph: {report.total:,} for a run that trains{peers}. "
            "A step has those of all its runs."
        )
        return _Cost(report.total * job.peers, conditional_update(report) * job.peers, batch)
