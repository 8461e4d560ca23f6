"""The base of the hooks that write records, and what keeps those in step with checkpoints."""

from __future__ import annotations

import hashlib
import json
import signal
import sys
import time
from typing import Any, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.compat.tpu import disable_ctrl_c_reset
from tfhooks.core.budget import WRITERS
from tfhooks.core.cadence import Cadence
from tfhooks.core.outcome import outcome_of
from tfhooks.hooks.rows import RowHook
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.job.endings import END_OF_INPUT
from tfhooks.job.events import Event
from tfhooks.job.job import Job, keep_track, start_training, watch_for_sigterm
from tfhooks.job.signals import ending_by
from tfhooks.writers.base import Writer, Writers, without_console
from tfhooks.writers.delivery import WriterGroup, as_writers

_SAVE_WAITS_SECS = 30.0


class ReportingHook(RowHook):
    """A hook with a `_cadence`, whose `_writers` are open from `_start` to after `_on_last_row`.

    In training, its records are on disk before each checkpoint, and those after a checkpoint are
    taken back when the job resumes from it.
    """

    def __init__(
        self,
        metrics: HostCallBuilder | Mapping[str, Any] | None,
        every_n_steps: int | None,
        every_n_secs: float | None,
        writers: Writers,
    ) -> None:
        super().__init__(metrics)
        self._cadence = Cadence(every_n_steps=every_n_steps, every_n_secs=every_n_secs)
        self._given_writers = as_writers(writers)

    def begin(self) -> None:
        super().begin()
        job = self._job
        # A hand-written session with no saver and no train op may be evaluating an old checkpoint,
        # and must not take back the records after that.
        trains = job.spec is not None or job.savers or self._transport.train_op is not None
        self._journal = job.shared(Journal) if trains and not self._evaluating else None
        self._own_writers = job.training.writers_for([*self._given_writers, *self._extra_writers()])
        if self._journal is not None:
            self._key = self._journal.add(self)
        if any(writer.needs_ending for writer in self._own_writers):
            job.shared(watch_for_sigterm)
        if job.rank.size > 1:
            job.once.explain(
                f"This is rank {job.rank.number} of {job.rank.size}, by {job.rank.source}. The "
                "loss and other values are this rank's own, and rank 0 alone writes files."
            )

    def _start(self, session: tf.Session) -> None:
        """A subclass calls this last in its own `_start`, because rows come from then on."""
        self._cadence.start(self._step())
        if self._journal is not None:
            self._job.training.go_on_from(self._step())
        self._job.training.bring_in_step(self._own_writers)
        self._handled_error = sys.exc_info()[1]  # The script may train in an `except` block.
        self._writers = WriterGroup(self._own_writers)
        super()._start(session)

    def _extra_writers(self) -> list[Writer]:
        return []

    def _before_save(self) -> None:
        """A checkpoint is about to be written, and all its rows have come."""

    def _finish(self) -> None:
        error = sys.exc_info()[1]
        is_usual = error is self._handled_error or isinstance(error, END_OF_INPUT)
        for writer in self._own_writers:
            writer.note_outcome(outcome_of(None if is_usual else error))
        try:
            super()._finish()
        finally:
            self._job.training.reached(self._writers.last_step)
            with self._job.budget.timing(WRITERS):
                self._writers.close()


class Journal:
    """Flushes all hooks' records before each checkpoint, and stores their open windows."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._hooks: list[ReportingHook] = []
        job.shared(start_training)
        job.events.subscribe(Event.BEFORE_SAVE, self._before_save)
        if job.tpu:
            disable_ctrl_c_reset(job.hooks)
            job.events.during(ending_by(signal.SIGINT))

    def add(self, hook: ReportingHook) -> str:
        """Returns the name under which this hook's windows are stored, the same after a restart."""
        position = sum(type(each) is type(hook) for each in self._hooks)
        self._hooks.append(hook)
        if without_console(hook._own_writers):
            self._job.shared(keep_track)
        identity = json.dumps([position, *hook._transport.metrics]).encode()
        return hashlib.sha256(identity).hexdigest()[:16]

    def commit(self, hooks: list[ReportingHook]) -> None:
        """Flushes these hooks' records, and only then stores which windows are still open."""
        deadline = time.monotonic() + _SAVE_WAITS_SECS
        for hook in hooks:
            hook._writers.flush(deadline)
        self._job.training.resume.store()

    def _before_save(self) -> None:
        hooks = [hook for hook in self._hooks if hook._in_session]
        for hook in hooks:
            hook._transport.catch_up()
            hook._before_save()
        for transport in {hook._transport for hook in hooks}:
            transport.flush_summaries()
        self.commit(hooks)
