"""How a cluster's evaluator and its chief, who share no session, agree on a stop."""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any, Callable, Iterator

import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import fingerprint
from tfhooks.compat.hooks import end_evaluator_when
from tfhooks.core.log import logger
from tfhooks.files import OUR_FOLDER, is_text, load_json, store_json
from tfhooks.job.job import Job
from tfhooks.job.training import Training

_FIELDS = {"terms": is_text, "about": is_text, "reason": is_text}
_FILE_ERRORS = (OSError, ValueError, tf.errors.OpError)


class StopNotes:
    """Two files in `MODEL_DIR/tfhooks`, each written by one task.

    The evaluator writes `stop_request.json` once patience has run out. It holds until the model is
    replaced or rolled back. The chief writes `stopped.json` once it has saved its last checkpoint.
    It holds for as long as that checkpoint is the latest. Both hold only for a rule of the same
    `terms`, so a job that is given more patience trains on.
    """

    def __init__(self, training: Training, terms: str) -> None:
        self._training, self.terms = training, terms
        folder = os.path.join(training.model_dir or "", OUR_FOLDER)
        self._request = os.path.join(folder, "stop_request.json")
        self._stopped = os.path.join(folder, "stopped.json")

    def request_stop(self, reason: str | None) -> None:
        """The evaluator calls this after each evaluation, with None while patience lasts."""
        if self.why_requested():
            return
        if reason:
            self._write(self._request, self._life(), reason)
        else:
            self._remove(self._request)

    def why_requested(self) -> str | None:
        note = self._read(self._request)
        return note["reason"] if note and note["about"] == self._life() else None

    def why_stopped(self) -> str | None:
        note = self._read(self._stopped)
        return note["reason"] if note and note["about"] == self._latest_weights() else None

    def tell_of(self, job: Job, why_stopped: Callable[[], str | None]) -> None:
        """If this is a cluster's chief, it notes a stop once its session has closed."""
        if job.rank.is_chief and job.estimator and job.estimator.config.cluster_spec:
            job.events.during(self._noting(why_stopped))

    def end_the_evaluator(self, on_end: Callable[[], None] = lambda: None) -> None:
        """Call it within an evaluation. In the evaluator task, the chief's stop then ends it."""

        def end() -> None:
            logger.info("The evaluator ends, as training has stopped early: %s", self.why_stopped())
            self._training.note_stop()
            on_end()

        end_evaluator_when(self.terms, self.why_stopped, end)

    @contextlib.contextmanager
    def _noting(self, why_stopped: Callable[[], str | None]) -> Iterator[None]:
        if self._read(self._stopped):  # This session may well train on.
            self._remove(self._stopped)
        yield
        reason = why_stopped()
        if reason:
            self._write(self._stopped, self._latest_weights(), reason)

    def _life(self) -> str:
        return json.dumps(self._training.resume.life)

    def _latest_weights(self) -> str:
        """Not the checkpoint's name: a chief that restarts may save it again under another."""
        latest = tf.train.latest_checkpoint(self._training.model_dir)
        return (latest and fingerprint(latest)) or ""

    def _read(self, path: str) -> dict[str, Any] | None:
        try:
            note = load_json(path, _FIELDS)
        except _FILE_ERRORS as error:
            message = f'Early stopping cannot read "{path}", and will try again: {error}'
            self._training.once.warn(message, topic=path)
            return None
        return note if note and note["terms"] == self.terms else None

    def _write(self, path: str, about: str, reason: str) -> None:
        try:
            store_json(path, {"terms": self.terms, "about": about, "reason": reason})
        except _FILE_ERRORS as error:
            logger.warning(
                'Other tasks cannot learn of the stop, as "%s" cannot be written: %s', path, error
            )

    def _remove(self, path: str) -> None:
        with contextlib.suppress(tf.errors.OpError):
            tf.io.gfile.remove(path)
