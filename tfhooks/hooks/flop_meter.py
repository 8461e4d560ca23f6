"""Counts the FLOPs of the runs that a job really makes."""

from __future__ import annotations

import collections
import math
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.core.budget import STARTUP
from tfhooks.core.log import logger
from tfhooks.cost.count import as_graph, count_flops, count_step
from tfhooks.cost.inputs import Shapes, entries, with_shapes
from tfhooks.cost.live_shapes import LiveShapes, length_ratio
from tfhooks.cost.report import conditional_update
from tfhooks.cost.rules import is_product_type
from tfhooks.host_call.fetch import FetchTransport
from tfhooks.host_call.transport import Transport
from tfhooks.job.clock import Clock
from tfhooks.job.job import Job

_MOST_SAMPLES = 10
_SIMILAR_LENGTH = 1.25  # A batch within this factor of a counted one is not counted itself.


class _Cost(NamedTuple):
    flops: float
    conditional: float = 0.0  # The part that only a run which ends a step pays.
    # The batch size that the count assumed, if the graph has none.
    batch: float | None = None
    optimizer: float = 0.0  # The part that is the same for any batch.


class _Sample(NamedTuple):
    """The cost of a real batch, whose varying inputs had these shapes."""

    shapes: list[tuple[int, ...]]
    cost: _Cost


class FlopMeter:
    """Counts each kind of run once, or for a few real batches if an Estimator's input varies.

    A row's FLOPs are NaN where they cannot be known.

    Attributes:
        needs_rows: Whether it has added to the transport's rows, which must then be fetched.
    """

    def __init__(
        self, job: Job, clock: Clock, batch_size: int | None, transport: Transport
    ) -> None:
        self._job, self._clock, self._batch_size = job, clock, batch_size
        self._graph = tf.get_default_graph()
        self._costs: dict[frozenset[Any], _Cost] = {}
        self._runs: list[frozenset[Any]] = []
        self._samples: dict[frozenset[Any], list[_Sample]] = collections.defaultdict(list)
        self._has_just_counted = False
        self._live: LiveShapes | None = None
        if job.spec is not None and isinstance(transport, FetchTransport) and not job.tpu:
            live = LiveShapes(job.spec.loss)
            if live.sizes is not None:
                transport.carry(live.sizes, live.receive)
                self._live = live
        self.needs_rows = self._live is not None
        # A TPU's rows come on a thread that must not be held up, so its FLOPs are counted now.
        if job.tpu:
            self._on_tpu = self._count([job.spec.train_op, job.spec.loss], None)

    def note(self, fetches: list[Any]) -> bool:
        """Notes a run that is about to start. Returns whether a count has held it up."""
        loss = self._job.spec and self._job.spec.loss
        if not self._job.tpu:
            needed = (each for each in fetches if each is loss or self._clock.trains(each))
            self._runs.append(frozenset(getattr(each, "op", each) for each in needed))
        was_held_up, self._has_just_counted = self._has_just_counted, False
        return was_held_up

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
        if self._live is not None:
            return self._cost_of_newest_batch(run, self._live)
        if run not in self._costs:
            with self._job.budget.timing(STARTUP):
                self._costs[run] = self._count(
                    list(run), examples if examples > 0 else self._batch_size
                )
        return self._costs[run]

    def _cost_of_newest_batch(self, run: frozenset[Any], live: LiveShapes) -> _Cost:
        """A count can take seconds, so most batches are scaled from one of about their length."""
        shapes, samples = live.of_inputs(), self._samples[run]
        nearest = min(samples, key=lambda each: length_ratio(shapes, each.shapes), default=None)
        if not entries(shapes):  # Nothing could be scaled from an empty batch.
            return _Cost(math.nan)
        if nearest is None or (
            length_ratio(shapes, nearest.shapes) > _SIMILAR_LENGTH
            and len(samples) < _MOST_SAMPLES
            and not math.isnan(nearest.cost.flops)
        ):
            with self._job.budget.timing(STARTUP):
                nearest = _Sample(shapes, self._count(list(run), None, live.by_op()))
            samples.append(nearest)
            self._has_just_counted = True
        cost, scale = nearest.cost, entries(shapes) / entries(nearest.shapes)
        return cost._replace(flops=cost.optimizer + (cost.flops - cost.optimizer) * scale)

    def _count(self, fetches: list[Any], batch: float | None, real: Shapes | None = None) -> _Cost:
        job = self._job
        try:
            graph, graph_def, names = as_graph(self._graph, fetches, "count_flops")
            report = count_step(graph, graph_def, with_shapes(real or {}), names)[0]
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
                needed = (
                    "flops_per_step" if batch or real or "shape" not in op.reason else "batch_size"
                )
                job.once.warn(
                    f"FLOPs are left out, because {op.name} cannot be counted ({op.reason}). Give "
                    f"ThroughputHook {needed}."
                )
                return _Cost(math.nan)
        if report.uncounted and not any(self._samples.values()):
            logger.info(
                "flops_per_sec leaves out %d ops that could not be counted, such as %s: %s",
                *(len(report.uncounted), report.uncounted[0].name, report.uncounted[0].reason),
            )
        peers = f" in each of {job.peers} processes" * (job.peers > 1)
        job.once.explain(
            f"FLOPs are counted in the graph for up to {_MOST_SAMPLES} real batches, since the "
            "input's sizes vary. Each step's are scaled from the one nearest in length."
            if real
            else f"FLOPs are counted in the graph: {report.total:,} for a run that trains{peers}. "
            "A step has those of all its runs."
        )
        conditional, optimizer = conditional_update(report), report.optimizer
        return _Cost(
            report.total * job.peers, conditional * job.peers, batch, optimizer * job.peers
        )
