"""The small JSON files that tell a restarted job how a metric stood."""

from __future__ import annotations

import math
import os
import time
from typing import Any, Callable, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.core.log import Once
from tfhooks.files import (
    FLUSH_SECS,
    is_count,
    is_finite,
    is_local,
    is_text,
    load_json,
    load_own_json,
    passes,
    store_json,
)
from tfhooks.stopping.patience import Goal, Patience, Progress

IsAbandoned = Callable[[int, float], bool]  # See `ResumeFile.is_abandoned`.


def store(path: str, goal: Goal, fields: Mapping[str, Any]) -> None:
    store_json(path, {"metric": goal.metric, "mode": goal.mode, **fields})


def require_goal(path: str, content: Mapping[str, Any], goal: Goal, advice: str) -> None:
    if (content["metric"], content["mode"]) != (goal.metric, goal.mode):
        raise ValueError(
            f'"{path}" is about the {content["mode"]} of "{content["metric"]}", not the '
            f'{goal.mode} of "{goal.metric}". {advice}'
        )


def written_at(path: str) -> float:
    """A file system that keeps no times, such as ram://, makes the file count as new."""
    if is_local(path):
        return os.path.getmtime(path)
    return tf.io.gfile.stat(path).mtime_nsec / 1e9 or math.inf


GOAL_FIELDS = {"metric": is_text, "mode": is_text}
_FIELDS = {
    "best_step": lambda step: step is None or is_count(step),
    "best_value": lambda value: value is None or is_finite(value),
    "last_step": lambda step: step is None or is_count(step),
    "misses": is_count,
}


class StateFile:
    """`early_stopping.json` in `folder`."""

    def __init__(self, folder: str, patience: Patience, is_abandoned: IsAbandoned) -> None:
        self.path = os.path.join(folder, "early_stopping.json")
        self._folder, self._patience, self._is_abandoned = folder, patience, is_abandoned
        self._saved: Progress | None = None
        self._tried_at = -math.inf
        self._min_interval_secs = 0.0 if is_local(folder) else FLUSH_SECS
        self._once = Once()

    def read(self, load: Callable[..., Any] = load_json) -> Progress:
        """The stored progress, without what a roll-back or a new model has abandoned."""
        content = load(self.path, {**GOAL_FIELDS, **_FIELDS})
        if content is None:
            return Progress()
        progress, at = Progress(**{name: content[name] for name in _FIELDS}), written_at(self.path)
        if self._is_abandoned(progress.best_step or 0, at):
            return Progress()
        advice = "Give each EarlyStoppingHook a state_dir of its own, or delete the file."
        require_goal(self.path, content, self._patience.goal, advice)
        if self._is_abandoned(progress.last_step or 0, at):
            return progress._replace(last_step=progress.best_step, misses=0)
        return progress

    def claim(self) -> None:
        """Restores the patience, and writes at once, so that a second hook finds the file taken."""
        if passes(self._folder):
            self._patience.progress = self.read(load_own_json)
            self.save(urgent=True)

    def save(self, *, urgent: bool = False) -> None:
        """Writes what has changed. Unless it is urgent, an object store gets time in between."""
        progress = self._patience.progress
        if progress == self._saved:
            return
        if not urgent and time.monotonic() - self._tried_at < self._min_interval_secs:
            return
        fields = {**progress._asdict(), "stop_reason": self._patience.reason()}
        try:
            store(self.path, self._patience.goal, fields)
            self._saved = progress
        except (OSError, tf.errors.OpError) as error:
            self._min_interval_secs = FLUSH_SECS
            self._once.warn(
                f'Cannot write "{self.path}", and will try again: {error}', topic="write"
            )
        self._tried_at = time.monotonic()
