"""Times a session's runs, and tells which of them train."""

from __future__ import annotations

import contextlib
import threading
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import TRAIN
from tfhooks.compat.session import ERRORS_OF_A_LOSS, watching_fetches
from tfhooks.core.budget import COMPUTE, OTHER, PAUSES, STARTUP
from tfhooks.core.patching import patched
from tfhooks.graph.updates import trains
from tfhooks.job.events import Event
from tfhooks.job.job import Job


class Clock:
    """A hook that wants `BEFORE_STEP` or `AFTER_RUN` calls `job.shared(Clock)` in its `begin`.

    `BEFORE_STEP` comes before each run that trains, be it the job's own or one that a hook makes.
    In an evaluation, each batch's run counts as one. Its arguments are the run's fetches; whether
    they are new, so that TensorFlow will optimise the graph again; and the seconds since the last
    such run, first those of pauses and then all others.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._budget, self._events = job, job.budget, job.events
        self._budget.errors_of_a_loss = ERRORS_OF_A_LOSS
        self._thread = threading.get_ident()
        self._steps = 0  # The runs that have trained.
        self._trains: dict[int, bool] = {}
        self._patches, ending = contextlib.ExitStack(), contextlib.ExitStack()
        self._paused_at: float | None = None
        # The seconds of pauses since the last run that trained.
        self._paused_secs = 0.0
        ending.callback(self._budget.set_default, OTHER)
        ending.callback(self._patches.close)
        job.events.during(ending)
        job.events.subscribe(Event.CREATED, self._watch)
        job.events.subscribe(Event.PAUSED, self._on_pause)
        job.events.subscribe(Event.RESUMED, self._on_resume)

    def trains(self, fetch: Any) -> bool:
        if id(fetch) not in self._trains:
            self._trains[id(fetch)] = trains(fetch)
        return self._trains[id(fetch)]

    def _watch(self, session: tf.Session) -> None:
        # Whether each set of fetches that has been seen trains.
        self._is_step: dict[tuple[int, ...], bool] = {}
        self._ended_at: float | None = None  # When the last run that trained ended.
        self._patches.close()
        self._patches.enter_context(patched((session, "run", self._timed(session.run))))
        self._patches.enter_context(watching_fetches(session, self._classify_run))

    def _on_pause(self, part: str) -> None:
        self._paused_at = self._paused_at or self._budget.now()

    def _on_resume(self) -> None:
        self._paused_secs += self._budget.now() - (self._paused_at or 0.0)
        self._paused_at = None

    def _timed(self, run: Callable[..., Any]) -> Callable[..., Any]:
        budget = self._budget

        def timed_run(fetches: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread or budget.part in PAUSES:
                return run(fetches, *args, **kwargs)
            is_the_jobs = self._is_the_jobs = type(fetches) is dict and "caller" in fetches
            self._began_at, steps = budget.enter(budget.part), self._steps
            try:
                results = run(fetches, *args, **kwargs)
            except ERRORS_OF_A_LOSS:
                budget.note_a_loss()
                raise
            finally:
                now = budget.leave()
                if self._steps != steps:
                    self._ended_at = now
            if is_the_jobs:
                self._events.emit(Event.AFTER_RUN)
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
        if self._ended_at is None or self._budget.is_recovering:
            self._budget.set_default(OTHER)
        if self._ended_at is None:
            self._ended_at, self._paused_secs = self._began_at, 0.0
        paused, self._paused_secs = self._paused_secs, 0.0
        others = self._began_at - self._ended_at - paused
        self._events.emit(Event.BEFORE_STEP, ops + tensors, compiles, paused, others)
