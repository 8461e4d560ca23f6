"""Saves a checkpoint when the job is told to end."""

from __future__ import annotations

import contextlib
import signal
from typing import Iterator

import tensorflow.compat.v1 as tf

from tfhooks.compat.hooks import save_now
from tfhooks.core.log import logger
from tfhooks.core.outcome import Terminated
from tfhooks.hooks.base import Hook
from tfhooks.job.shutdown import shut_down
from tfhooks.job.signals import handling


class SaveOnSigterm(Hook):
    """On SIGTERM, lets the step or the loop end, saves a checkpoint, and ends by that signal."""

    def begin(self) -> None:
        super().begin()
        self._received = self._is_handling = False
        if self._job.rank.is_chief and not self._job.savers:
            self._job.once.warn(
                "No checkpoint can be saved on SIGTERM, because this job saves none. Set "
                "save_checkpoints_steps or save_checkpoints_secs in the RunConfig."
            )

    def _start(self, session: tf.Session) -> None:
        if self._job.savers and not self._is_handling:  # Until now there was nothing to save.
            self._is_handling = True
            self._job.events.during(self._handling())

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        if self._received:
            for saver in self._job.savers:
                save_now(saver, run_context.session, self._step())
            logger.warning("The job has saved step %d, and ends by SIGTERM.", self._step())
            raise Terminated

    @contextlib.contextmanager
    def _handling(self) -> Iterator[None]:
        with handling(signal.SIGTERM, lambda *_: setattr(self, "_received", True)):
            yield
        if self._received:
            shut_down(-signal.SIGTERM)
