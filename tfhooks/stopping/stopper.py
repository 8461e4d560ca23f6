"""Ends a training whose evaluations are scored outside its hooks, for `--patience`."""

from __future__ import annotations

import math
import time
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfhooks.compat.hooks import export_finally
from tfhooks.core.cadence import DEFAULT_STEPS
from tfhooks.files import is_local
from tfhooks.hooks.base import Hook
from tfhooks.job.job import keep_track
from tfhooks.job.training import Training
from tfhooks.stopping.agreement import TOLD_BY_THE_CHIEF, Agreement, agreement_for_graph
from tfhooks.stopping.evaluations import FIRST_SILENCE_SECS
from tfhooks.stopping.notes import StopNotes

NEEDS_AN_EVALUATOR = (
    'In a cluster it needs a task of the type "evaluator", started by `tfhooks run` with the same '
    "flags."
)
_LOCAL_POLL_SECS = 0.2
_BUCKET_POLL_SECS = 10.0


class Stopper(Hook):
    """Stops once `why_stop` gives a reason, and calls `on_stop` with the step and that reason.

    With `notes`, every worker of a cluster has this hook, and only the chief asks `why_stop`.
    """

    def __init__(
        self,
        why_stop: Callable[[], str | None],
        on_stop: Callable[[int, str], None],
        notes: StopNotes | None,
    ) -> None:
        self._why_stop, self._on_stop, self._notes = why_stop, on_stop, notes
        self._reason: str | None = None

    def begin(self) -> None:
        super().begin()
        job = self._job
        job.shared(keep_track)
        self._agreement = Agreement()
        if self._notes is not None:
            # Workers in lockstep vote at least as often as there can be a new evaluation.
            every = min(job.estimator.config.save_checkpoints_steps or DEFAULT_STEPS, DEFAULT_STEPS)
            self._agreement = agreement_for_graph(self._notes.terms, every)
            self._notes.tell_of(job, lambda: self._reason)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        super().after_create_session(session, coord)
        reason = self._own_reason()
        if self._agreement.start(session, self._step, bool(reason)) and self._stops_for(reason):
            coord.request_stop()

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        flag = self._agreement.fetch
        return None if flag is None else tf.train.SessionRunArgs(flag)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        reason = self._own_reason()
        if self._agreement.stops(bool(reason)) and self._stops_for(reason):
            run_context.request_stop()

    def end(self, session: tf.Session) -> None:
        if self._reason is None and self._agreement.was_stopped():
            self._stops_for(None)
        super().end(session)

    def _own_reason(self) -> str | None:
        return self._why_stop() if self._agreement.decides else None

    def _stops_for(self, reason: str | None) -> bool:
        if self._step() >= (self._job.last_step or math.inf):
            return False  # Training has come to its end anyway.
        self._reason = reason or TOLD_BY_THE_CHIEF
        self._on_stop(self._step(), self._reason)
        export_finally(self._job.savers)
        return True


def requests_in(notes: StopNotes, training: Training) -> Callable[[], str | None]:
    """A function that gives the evaluator's reason to stop, and is cheap enough for each step."""
    folder = training.model_dir or ""
    poll_secs = _LOCAL_POLL_SECS if is_local(folder) else _BUCKET_POLL_SECS
    reason, look_at, warn_at = None, -math.inf, time.monotonic() + FIRST_SILENCE_SECS

    def why_stop() -> str | None:
        nonlocal reason, look_at, warn_at
        now = time.monotonic()
        if reason is None and now >= look_at:
            reason, look_at = notes.why_requested(), now + poll_secs
        if now >= warn_at:
            warn_at = math.inf
            if not training.has_evaluations:
                training.once.warn(f"--patience has had no evaluation so far. {NEEDS_AN_EVALUATOR}")
        return reason

    return why_stop
