"""`MODEL_DIR/tfhooks/run.json`: what ran and what it cost, over all rounds and restarts."""

from __future__ import annotations

import os
import platform
import sys
import time
from typing import TYPE_CHECKING, Any, Hashable, Mapping

import tensorflow.compat.v1 as tf

import tfhooks
from tfhooks.compat.estimator import is_simulating
from tfhooks.compat.modern import tensorflow_version
from tfhooks.core.budget import TimeBudget, by_hook, by_part
from tfhooks.core.locks import Lock
from tfhooks.core.log import Once, logger
from tfhooks.core.secrets import safe_command, safe_params
from tfhooks.core.verdict import Spent
from tfhooks.cost.count import count_flops
from tfhooks.cost.report import layers_of
from tfhooks.cost.rules import is_product_type
from tfhooks.files import exists, load_json, load_own_json, store_json
from tfhooks.job.findings import Findings
from tfhooks.report.runs import (
    LATER_FIELDS,
    RUN_FIELDS,
    RUN_FILE,
    findings_in,
    spent_in,
)
from tfhooks.writers.base import Writer

if TYPE_CHECKING:
    from tfhooks.job.job import Job

_LAYER_DEPTH = 2


class RunFile(Writer):
    """It is a writer so that it is stored whenever records are flushed, off the training thread.

    Attributes:
        rounds: The instrumented calls of `train` in this process.
        spent: This process's share of the time, as of `take_reading`.
        recorded: The budget's reading at its last record.
        stopwatch: What `ThroughputHook` carries from one round to the next.
        examples: Those of one pass of the train op in this process, if they were counted.
    """

    def __init__(self, model_dir: str | None, budget: TimeBudget) -> None:
        self._model_dir, self._budget = model_dir, budget
        self.findings = Findings()
        self.rounds = self.step = self.passes = 0
        self.is_training = self._is_stored = False
        self._before = self.spent = Spent({})
        self.recorded: dict[str, float] = {}
        self.stopwatch: Any = None
        self.examples: float | None = None
        self._facts: dict[str, Any] = {"flops_per_step": None, "layers": {}}
        self._graph: tf.Graph | None = None
        self._flops: int | None = None
        self._path: str | None = None  # It is set only if this process writes the file.
        self._lock, self._once = Lock(), Once()

    @property
    def destination(self) -> Hashable:
        return id(self)

    def begin_round(self, job: Job) -> None:
        self.rounds += 1
        if self.rounds > 1 or self._model_dir is None or not job.rank.is_chief:
            return
        self._peers, self._graph = job.peers, tf.get_default_graph()
        params = job.estimator.params if job.estimator else {}
        self._facts.update(
            command=safe_command(sys.argv),
            params=safe_params(params if isinstance(params, Mapping) else {}),
            where=_where(job),
            started_at=time.time(),
        )
        path = os.path.join(self._model_dir, RUN_FILE)
        try:
            earlier = load_own_json(path, RUN_FIELDS, LATER_FIELDS)
        except (OSError, ValueError, tf.errors.OpError) as error:
            logger.warning("%s It is left as it is.", error)
        else:
            self._path, self._before = path, spent_in(earlier) if earlier else self._before
            self.findings.take_over(findings_in(earlier or {}))

    def take_reading(self) -> None:
        """Call it on the training thread."""
        budget = self._budget
        self.spent = Spent(budget.read(), dict(budget.counts), budget.steps_until(self.step))

    def __call__(self, step: int, values: Mapping[str, float]) -> None:
        """A record only means that there is something new to flush."""

    def flush(self) -> None:
        with self._lock:
            try:
                if self._path and (self.is_training or self._is_still_there(self._path)):
                    if self._graph is not None and self.passes:
                        self._count_layers(self._graph)
                    store_json(self._path, self._content())
                    self._is_stored = True
            except (OSError, ValueError, tf.errors.OpError) as error:
                message = f'"{self._path}" cannot be written, and training goes on: {error}'
                self._once.warn(message, topic="write")

    def __repr__(self) -> str:
        return f"{RUN_FILE} in {self._model_dir}"

    def _is_still_there(self, path: str) -> bool:
        """Between sessions, a script may delete the folder or put another in its place."""
        if not self._is_stored:  # Every write so far has failed.
            return exists(os.path.dirname(path))
        stored = load_json(path, {})
        return stored is not None and stored.get("started_at") == self._facts["started_at"]

    def _content(self) -> dict[str, Any]:
        total = self._before.plus(self.spent)
        if self._flops and self.spent.steps:
            runs_per_step = max(round(self.passes / self.spent.steps), 1)
            self._facts["flops_per_step"] = self._flops * runs_per_step
        return {
            **self._facts,
            "updated_at": time.time(),
            "step": self.step,
            "steps": total.steps,
            "time": {part: max(each, 0.0) for part, each in by_part(total.secs).items()},
            "hooks": {name: each for name, each in by_hook(total.secs).items() if each > 0},
            "counts": {name: count for name, count in total.counts.items() if count},
            "findings": [finding.as_json() for finding in self.findings],
        }

    def _count_layers(self, graph: tf.Graph) -> None:
        self._graph = None
        try:
            report = count_flops(graph, batch_size=round(self.examples or 0) or None)
        except Exception as error:
            # A graph of over 2 GB cannot be counted, but it can be trained.
            logger.debug("run.json has no cost by layer: %s", error)
            return
        if any(is_product_type(op.type) for op in report.uncounted):
            return
        self._flops = report.total * self._peers
        self._facts["layers"] = {
            name: {key: cost[key] for key in ("parameters", "flops")}
            for name, cost in layers_of(report, _LAYER_DEPTH).items()
        }


def _where(job: Job) -> dict[str, Any]:
    if job.tpu:
        device = f"TPU of {job.tpu.cores} cores" + " (simulated)" * is_simulating()
    else:
        device = "GPU" if tf.config.experimental.list_physical_devices("GPU") else "CPU"
    versions = {"tensorflow": tensorflow_version(), "tfhooks": tfhooks.__version__}
    return {"host": platform.node(), "device": device, "processes": job.peers, **versions}
