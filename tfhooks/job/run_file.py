"""This task's file: what ran, what it cost and how it ended, over all rounds and restarts.

The chief's is `MODEL_DIR/tfhooks/run.json`. Each other task has one in `MODEL_DIR/tfhooks/tasks`.
"""

from __future__ import annotations

import os
import platform
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, Hashable, Mapping

import tensorflow.compat.v1 as tf

import tfhooks
from tfhooks.compat.estimator import is_simulating, params_of
from tfhooks.compat.modern import tensorflow_version
from tfhooks.core.budget import TimeBudget, by_hook, by_part
from tfhooks.core.cluster import count_tasks, is_chief, this_task
from tfhooks.core.locks import Lock
from tfhooks.core.log import Once, logger
from tfhooks.core.pace import Pace
from tfhooks.core.secrets import safe_command, safe_params
from tfhooks.core.verdict import Spent
from tfhooks.cost.count import count_flops
from tfhooks.cost.report import layers_of
from tfhooks.cost.rules import is_product_type
from tfhooks.files import exists, load_json, load_own_json, store_json
from tfhooks.job.findings import Findings
from tfhooks.job.resume_file import ResumeFile
from tfhooks.job.status import Status
from tfhooks.report.status import FAILED, HEARTBEAT_SECS, this_process
from tfhooks.report.tasks import (
    CHIEFS_FIELDS,
    LATER_FIELDS,
    RUN_FIELDS,
    RUN_FILE,
    TASK_FIELDS,
    findings_in,
    spent_in,
    task_file,
)
from tfhooks.writers.base import Writer

if TYPE_CHECKING:
    from tfhooks.job.job import Job

_LAYER_DEPTH = 2
_LEAST_GAP_SECS = 2.0
_WRITES_PER_SEC = 20  # By all tasks together. A new bucket takes about 1,000.
_FILE_ERRORS = (OSError, ValueError, tf.errors.OpError)


class RunFile(Writer):
    """It is a writer so that it is stored whenever records are flushed, off the training thread.

    Attributes:
        rounds: The instrumented calls of `train` in this process.
        spent: This process's share of the time, as of `take_reading`.
        recorded: The budget's reading at its last record.
        stopwatch: What `ThroughputHook` carries from one round to the next.
        examples: Those of one pass of the train op in this process, if they were counted.
        total_steps: Where the user has said that the last round ends, or else 0.
    """

    def __init__(self, model_dir: str | None, budget: TimeBudget, resume: ResumeFile) -> None:
        self._model_dir, self._budget, self._resume = model_dir or "", budget, resume
        self.findings, self.status = Findings(), Status()
        self.pace = Pace(budget.read)
        self.rounds = self.step = self.total_steps = self.passes = self._own_steps_before = 0
        self.is_training = self._has_news = self._has_had_a_session = False
        self._before = self.spent = Spent({})
        self.recorded: dict[str, float] = {}
        self.stopwatch: Any = None
        self.examples: float | None = None
        self._facts: dict[str, Any] = {}
        self._graph: tf.Graph | None = None
        self._flops: int | None = None
        self._path: str | None = None  # It is set only if this process writes the file.
        self._stored_at: float | None = None
        self._ended = threading.Event()
        self._lock, self._once = Lock(), Once()

    @property
    def destination(self) -> Hashable:
        return id(self)

    @property
    def is_open(self) -> bool:
        return bool(self._facts)

    @property
    def _is_this_process(self) -> bool:
        """A forked child has a copy, which it must not store unless it goes on to train."""
        return self.is_open and self._facts["process"]["pid"] == os.getpid()

    def begin_round(self, job: Job) -> None:
        self.rounds += 1
        self._open()
        if self.rounds == 1 and job.rank.is_chief:
            self._peers, self._graph = job.peers, tf.get_default_graph()
            params = params_of(job.estimator)
            self._facts.update(
                command=safe_command(sys.argv),
                params=safe_params(params if isinstance(params, Mapping) else {}),
                where=_where(job),
                started_at=time.time(),
                flops_per_step=None,
                layers={},
            )
        self.begin()

    def begin(self) -> None:
        """The task is running from now until `end`, and says so again and again."""
        self._open()
        was_running = self.status.is_running and self._is_this_process
        self.status.begin()
        if self._path and not was_running:
            self._facts["process"] = this_process()
            self._store(even_if_gone=True)
            self._ended = ended = threading.Event()
            threading.Thread(
                target=self._beat, args=[ended], name="tfhooks-beat", daemon=True
            ).start()

    def note_session(self) -> None:
        """A session has been created, so the chief has by now said which model this is."""
        with self._lock:
            if self._path:
                self._follow_the_model()
            self._has_had_a_session = True

    def end(self) -> None:
        """Stores how the work ended. Without a session, only a failure is worth a new file."""
        self.status.is_running = False
        self._ended.set()
        has_failed = self.status.as_json()["status"] == FAILED
        if self._open() or self.rounds or has_failed or self._stored_at is not None:
            self._store()

    def take_reading(self) -> None:
        """Call it on the training thread."""
        budget = self._budget
        steps = budget.steps_until(self.step)
        self.spent = Spent(budget.read(), dict(budget.counts), steps, dict(budget.remedies))

    def __call__(self, step: int, values: Mapping[str, float]) -> None:
        """A record only means that there is something new to flush."""

    def flush(self) -> None:
        """While a task other than the chief runs, its news waits for its turn."""
        self._has_news = True
        if self._path and (self._is_chief or not self.status.is_running):
            self._store()

    def __repr__(self) -> str:
        return self._path or RUN_FILE

    def _open(self) -> bool:
        """Goes on from this task's earlier file, the first time. Returns whether it found one."""
        if self.is_open or not self._model_dir:
            return False
        task, self._is_chief = this_task(), is_chief()
        self._facts = {"task": task, "model": None, "process": this_process()}
        path = os.path.join(self._model_dir, RUN_FILE if self._is_chief else task_file(task or ""))
        try:
            earlier = load_own_json(
                path, RUN_FIELDS if self._is_chief else TASK_FIELDS, LATER_FIELDS
            )
        except _FILE_ERRORS as error:
            logger.warning("%s It is left as it is.", error)
            return False
        self._path = path
        if self._is_chief:
            self._facts.update(command=safe_command(sys.argv), params={}, where={}, layers={})
            self._facts.update(flops_per_step=None, started_at=time.time())
        if earlier is not None:
            kept = ["model", *(["started_at", *CHIEFS_FIELDS] if self._is_chief else ())]
            self._facts.update({name: earlier.get(name) for name in kept})
            self._before, self.step = spent_in(earlier), earlier["step"]
            self._own_steps_before = earlier.get("own_steps", earlier["steps"])
            self.findings.take_over(
                findings_in(earlier), of_the_code=self._is_chief and not self.rounds
            )
        return earlier is not None

    def _beat(self, ended: threading.Event) -> None:
        """Writes the news, or a sign of life.

        A young task writes more often, since a chief that begins a new model moves its file away.
        """
        gap = min(max(count_tasks() / _WRITES_PER_SEC, _LEAST_GAP_SECS), HEARTBEAT_SECS)
        began_at = time.monotonic()
        while not ended.wait(gap):
            stored_at, now = self._stored_at or began_at, time.monotonic()
            quiet = HEARTBEAT_SECS if self._is_chief else min(stored_at - began_at, HEARTBEAT_SECS)
            if self._has_news or now + gap - stored_at > quiet:
                self._store()

    def _store(self, *, even_if_gone: bool = False) -> None:
        if not self._path or not self._is_this_process:
            return
        with self._lock:
            self._has_news = False
            try:
                if self._has_a_place(self._path, even_if_gone or self.is_training):
                    if self._graph is not None and self.passes:
                        self._count_layers(self._graph)
                    if not (self._has_had_a_session and self._facts["model"]):
                        self._follow_the_model()
                    store_json(self._path, self._content())
                    self._stored_at = time.monotonic()
            except _FILE_ERRORS as error:
                message = f'"{self._path}" cannot be written, and training goes on: {error}'
                self._once.warn(message, topic="write")

    def _has_a_place(self, path: str, even_if_gone: bool) -> bool:
        """Between sessions, a script may delete the folder or put another in its place.

        Only the chief makes the folder, because its script may insist on doing that itself.
        """
        if self._is_chief and even_if_gone:
            return True
        if not self._is_chief or self._stored_at is None:
            return exists(self._model_dir)
        stored = load_json(path, {})
        return stored is not None and stored.get("started_at") == self._facts["started_at"]

    def _follow_the_model(self) -> None:
        """A task may start before the chief has replaced the model that its file was about."""
        model = self._resume.stored_model()
        if model and self._facts["model"] not in (None, model) and not self._is_chief:
            self._before, self._own_steps_before = Spent({}).plus(self.spent, -1), -self._own_steps
            self.findings.drop_after(0)
        self._facts["model"] = model or self._facts["model"]

    @property
    def _own_steps(self) -> int:
        """Asynchronous workers share the global steps out among them."""
        return min(self.passes, self.spent.steps)

    def _content(self) -> dict[str, Any]:
        total = self._before.plus(self.spent)
        if self._flops and self.spent.steps:
            runs_per_step = max(round(self.passes / self.spent.steps), 1)
            self._facts["flops_per_step"] = self._flops * runs_per_step
        return {
            **self._facts,
            **self.status.as_json(),
            "updated_at": time.time(),
            "step": self.step,
            "steps": max(total.steps, 0),
            "own_steps": max(self._own_steps_before + self._own_steps, 0),
            "time": {part: max(each, 0.0) for part, each in by_part(total.secs).items()},
            "hooks": {name: each for name, each in by_hook(total.secs).items() if each > 0},
            "counts": {name: count for name, count in total.counts.items() if count > 0},
            "pace": [[round(each, 6) for each in span] for span in self.pace.spans],
            "remedies": {part: each for part, each in total.remedies.items() if each},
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
