"""Keeps a job's time budget: times its runs, checkpoints and evaluations as they happen."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable, Iterator, List

import tensorflow.compat.v1 as tf

from tfhooks.compat.job import TRAIN, Job
from tfhooks.compat.session import observing, watching_fetches
from tfhooks.core.budget import CHECKPOINT, COMPUTE, EVALUATION, OTHER, PAUSES, STARTUP
from tfhooks.core.patching import patched
from tfhooks.graph.updates import trains

_PARTS = {
    "checkpoint": CHECKPOINT,
    "save": CHECKPOINT,
    "export": CHECKPOINT,
    "evaluation": EVALUATION,
}


# It gets a run's fetches; whether they are new, so that TensorFlow will optimise the graph again;
# and the seconds since the last run that trained, in checkpoints and evaluations and in all else.
BeforeRun = Callable[[List[Any], bool, float, float], None]


class Clock:
    """Get it with `job.shared(Clock)` in `begin`, and call `watch` in `_start`.

    Attributes:
        before: Called before each run that trains, be it the job's own or one that a hook makes.
            In an evaluation, each batch's run counts as one.
        after: Called after each of the job's own runs, before any hook's `after_run`.
    """

    def __init__(self, job: Job) -> None:
        self.before: list[BeforeRun] = []
        self.after: list[Callable[[], None]] = []
        self._job, self._budget = job, job.budget
        self._thread = threading.get_ident()
        self._session: tf.Session | None = None
        self._steps = 0  # The runs that have trained.
        self._trains: dict[int, bool] = {}
        job.during(self._running())

    def watch(self, session: tf.Session) -> None:
        if session is not self._session:
            self._session, self.before, self.after = session, [], []
            self._is_step: dict[tuple[int, ...], bool] = {}  # For each set of fetches so far.
            self._ended_at: float | None = None  # The last run that trained.
            self._paused_secs = 0.0  # Since then.
            self._patches.close()
            self._patches.enter_context(patched((session, "run", self._timed(session.run))))
            self._patches.enter_context(watching_fetches(session, self._classify_run))

    def trains(self, fetch: Any) -> bool:
        if id(fetch) not in self._trains:
            self._trains[id(fetch)] = trains(fetch)
        return self._trains[id(fetch)]

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with contextlib.ExitStack() as self._patches, observing(self._time_activity):
            yield
        self._session = None
        self._budget.set_default(OTHER)

    @contextlib.contextmanager
    def _time_activity(self, activity: str, _: Any) -> Iterator[None]:
        part, budget = _PARTS[activity], self._budget
        if threading.get_ident() != self._thread or budget.part in (part, EVALUATION):
            yield
            return
        is_outermost = budget.part not in PAUSES
        budget.counts[part] += 1
        began_at = budget.enter(part)
        try:
            yield
        finally:
            secs = budget.leave() - began_at
            if is_outermost and self._session is not None:
                self._paused_secs += secs

    def _timed(self, run: Callable[..., Any]) -> Callable[..., Any]:
        budget = self._budget

        def timed_run(fetches: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread or budget.part in PAUSES:
                return run(fetches, *args, **kwargs)
            is_the_jobs = self._is_the_jobs = type(fetches) is dict and "caller" in fetches
            self._began_at, steps = budget.enter(budget.part), self._steps
            try:
                results = run(fetches, *args, **kwargs)
            finally:
                now = budget.leave()
                if self._steps != steps:
                    self._ended_at = now
            if is_the_jobs:
                for listener in self.after:
                    listener()
            return results

        return timed_run

    def _classify_run(self, ops: list[Any], tensors: list[Any]) -> None:
        if threading.get_ident() != self._thread or self._budget.part in PAUSES:
            return
        key = tuple(map(id, ops + tensors))
        compiles = key not in self._is_step
        if compiles:
            is_known = self._job.estimator is not None or self._job.mode != TRAIN
            trains = (self._is_the_jobs and is_known) or any(map(self.trains, ops + tensors))
            self._is_step[key] = trains
        if not self._is_step[key]:
            return
        self._steps += 1
        self._budget.part = STARTUP if compiles else COMPUTE
        if self._ended_at is None:
            self._budget.set_default(OTHER)
            self._ended_at, self._paused_secs = self._began_at, 0.0
        paused, self._paused_secs = self._paused_secs, 0.0
        for listener in self.before:
            listener(ops + tensors, compiles, paused, self._began_at - self._ended_at - paused)
