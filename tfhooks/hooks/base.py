"""The life cycle that every hook shares."""

from __future__ import annotations

import contextlib

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import EVAL, TRAIN, running_eval_spec
from tfhooks.core.locks import Lock
from tfhooks.hooks.step import GlobalStep
from tfhooks.job.events import Event
from tfhooks.job.job import Job, current_job


class Hook(tf.train.SessionRunHook):
    """A hook whose `_start` and `_finish` come in pairs, one for each session, however it ends.

    A subclass that overrides `begin` calls this one first. From then on it has its `_job`, and
    `_evaluating` is true if runs leave the global step as it is, as in `evaluate` and `predict`.
    """

    _job: Job
    _in_session = False
    # Whether one instance may be given to a training and to the evaluations in the middle of it.
    _may_watch_both = False

    def begin(self) -> None:
        job = current_job()
        will_evaluate = job.mode != EVAL and self in getattr(running_eval_spec(), "hooks", ())
        interrupts = self._in_session and (job.is_nested or self._job.events.is_paused)
        if (will_evaluate and not self._may_watch_both) or interrupts:
            raise ValueError(
                f"One {type(self).__name__} cannot watch both training and an evaluation in the "
                "middle of it. Make a hook for each; they can share their writers."
            )
        if tf.train.get_global_step() is None:
            raise ValueError(
                f"{type(self).__name__} needs a global step. Call "
                "tf.compat.v1.train.get_or_create_global_step() before the session is created."
            )
        self._global_step = job.shared(GlobalStep)
        self._job, self._evaluating = job, job.mode != TRAIN
        self._leaving = Lock()
        ending = contextlib.ExitStack()
        ending.callback(self._leave_session)  # A later hook may fail to start.
        job.events.during(ending)
        job.events.subscribe(Event.CLOSING, self._leave_session)
        job.events.subscribe(Event.TOLD_TO_END, self._leave_session)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._leave_session()  # The session before may have failed while it was being created.
        self._global_step.attach(session)
        self._run_length = self._job.run_length_reader(session)
        self._batches = 0
        self._start(session)
        self._in_session = True

    def end(self, session: tf.Session) -> None:
        self._leave_session()

    def _start(self, session: tf.Session) -> None:
        """A session is ready, with its variables restored."""

    def _finish(self) -> None:
        """The session is about to close: training ended, raised, or lost its worker."""

    def _step(self) -> int:
        """The global step. Call it between runs: beside the train op, a read races the update."""
        return self._global_step.after_last_run()

    def _position(self) -> int:
        """The step or, in an evaluation, the `_batches` that the hook has counted."""
        return self._batches if self._evaluating else self._step()

    def _leave_session(self) -> None:
        with self._leaving:
            if not self._in_session:
                return
            self._in_session = False
            try:
                self._finish()
            finally:
                del self._run_length  # It would keep the closed session alive.
