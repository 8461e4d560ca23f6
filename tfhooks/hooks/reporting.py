"""The base of the hooks that write records, and what keeps those whole across a restart."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import signal
import time
from typing import Any, Iterator, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.job import Job
from tfhooks.compat.session import before_saves
from tfhooks.core.budget import WRITERS
from tfhooks.core.cadence import Cadence
from tfhooks.core.log import logger
from tfhooks.core.records import Values
from tfhooks.core.window import Fold, Window
from tfhooks.files import OUR_FOLDER, is_count, load_json, store_json
from tfhooks.hooks.rows import RowHook
from tfhooks.hooks.signals import ending_by
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.writers.delivery import Writer, WriterGroup, Writers, distinct, silent
from tfhooks.writers.file import rewind
from tfhooks.writers.text import number_or_name

_SAVE_WAITS_SECS = 30.0
_WINDOWS_KEPT = 20  # A job resumes from an older checkpoint if the newest is damaged or deleted.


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
        self._writers = WriterGroup(writers)

    def begin(self) -> None:
        self._writers.check()
        super().begin()
        job = self._job
        self._writers.join_runs(job.model_dir)
        # A bare session with none of these may well be evaluating an old checkpoint.
        trains = job.spec is not None or job.savers or self._transport.train_op is not None
        self._journal = job.shared(Journal) if trains and not self._evaluating else None
        if job.rank.size > 1:
            job.once.explain(
                f"This is rank {job.rank.number} of {job.rank.size}, by {job.rank.source}. The "
                "loss and other values are this rank's own, and rank 0 alone writes files."
            )

    def _start(self, session: tf.Session) -> None:
        """A subclass gets ready for rows first, and calls this last."""
        self._cadence.start(self._step())
        if self._journal is not None:
            self._journal.add(self, session)
        self._writers.open(*self._extra_writers())
        super()._start(session)

    def _extra_writers(self) -> list[Writer]:
        return []

    def _before_save(self) -> None:
        """A checkpoint is about to be written, and all its rows have come."""

    def _finish(self) -> None:
        try:
            super()._finish()
        finally:
            with self._job.budget.timing(WRITERS):
                self._writers.close()


class Journal:
    """Keeps a training job's records in step with its checkpoints.

    `MODEL_DIR/tfhooks/resume.json` has what the next start must know: the windows that were open at
    each checkpoint, and the last record's step if the job lived to tell it.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._graph = job, tf.get_default_graph()
        self._hooks: list[ReportingHook] = []
        self._session: tf.Session | None = None
        self._path: str | None = None
        self._stored: dict[str, Any] = {"ended_at": None, "windows": {}}
        self._is_changed = self._ended_in_time = False
        self._rewound: set[str] = set()
        self._had_checkpoint = bool(job.model_dir and tf.train.latest_checkpoint(job.model_dir))
        job.disable_ctrl_c_reset()
        job.during(self._running())

    def add(self, hook: ReportingHook, session: tf.Session) -> None:
        step, job = hook._step(), self._job
        if self._session is None and job.tpu:
            job.during(ending_by(signal.SIGINT))
        if session is not self._session:
            self._replaces_one, self._session = self._session is not None, session
            self._hooks, self._rewound = [], set()
        self._hooks.append(hook)
        writers = silent(hook._writers.writers)
        if writers and self._path is None and job.model_dir and job.rank.is_chief:
            self._open(os.path.join(job.model_dir, OUR_FOLDER, "resume.json"), step)
        if self._replaces_one or ((step or self._had_checkpoint) and not self._ended_in_time):
            for writer in distinct(writers):
                if repr(writer) not in self._rewound:
                    self._rewound.add(repr(writer))
                    rewind(writer, step)

    def windows_of(self, hook: ReportingHook) -> dict[str, Any]:
        """What the hook has stored, by the step of the checkpoint. Call `changed` after an edit."""
        kin = [each for each in self._hooks if type(each) is type(hook)]
        identity = json.dumps([kin.index(hook), *hook._transport.metrics]).encode()
        return self._stored["windows"].setdefault(hashlib.sha256(identity).hexdigest()[:16], {})

    def changed(self) -> None:
        self._is_changed = True

    def _open(self, path: str, step: int) -> None:
        self._path = path
        fields = {"ended_at": lambda v: v is None or is_count(v), "windows": _are_windows}
        try:
            stored = load_json(path, fields) if self._had_checkpoint else None
        except (OSError, ValueError, tf.errors.OpError) as error:
            logger.warning("%s The window that was open at the checkpoint is lost.", error)
            stored = None
        if stored is not None:
            self._ended_in_time = stored["ended_at"] is not None and stored["ended_at"] <= step
            for key, windows in stored["windows"].items():
                self._stored["windows"][key] = {s: w for s, w in windows.items() if int(s) <= step}
        self._store()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with before_saves(self._graph, self._before_save):
            yield
        self._stored["ended_at"] = max((hook._writers.last_step for hook in self._hooks), default=0)
        self._store()

    def _before_save(self) -> None:
        hooks = [hook for hook in self._hooks if hook._in_session]
        for hook in hooks:
            hook._transport.catch_up()
            hook._before_save()
        for transport in {hook._transport for hook in hooks}:
            transport.flush_summaries()
        self.commit(hooks)

    def commit(self, hooks: list[ReportingHook]) -> None:
        """Flushes these hooks' records, and only then stores what has `changed`."""
        deadline = time.monotonic() + _SAVE_WAITS_SECS
        for hook in hooks:
            hook._writers.flush(deadline)
        if self._is_changed:
            self._store()

    def _store(self) -> None:
        if self._path is None:
            return
        self._is_changed = False
        newest = {
            key: dict(list(windows.items())[-_WINDOWS_KEPT:])
            for key, windows in self._stored["windows"].items()
            if windows
        }
        try:
            tf.io.gfile.makedirs(os.path.dirname(self._path))
            store_json(self._path, {**self._stored, "windows": newest})
        except (OSError, tf.errors.OpError) as error:
            self._job.once.warn(f'Cannot write "{self._path}": {error}', topic=self._path)


def stored_window(window: Window, at: float) -> dict[str, Any] | None:
    """An open window as JSON, or None if it is empty."""
    values, runs = window.values(), window.unfinished
    if not values and runs is None:
        return None
    return {
        "time": at,
        "values": {name: number_or_name(value) for name, value in values.items()},
        "runs": runs.rows if runs else 0,
        "lines": [list(map(number_or_name, line)) for line in runs.lines] if runs else [],
    }


def restore_window(stored: Mapping[str, Any], window: Window) -> Values:
    """Gives `window` the runs of its unfinished step. Returns the values of its finished ones."""
    if stored["runs"]:
        window.unfinished = Fold(stored["runs"], np.array(stored["lines"], np.float64))
    return Values({name: float(v) for name, v in stored["values"].items()}, float(stored["time"]))


def _are_windows(content: Any) -> bool:
    try:
        for windows in content.values():
            for step, stored in windows.items():
                int(step), restore_window(stored, Window([]))
    except (AttributeError, KeyError, TypeError, ValueError):
        return False
    return True
