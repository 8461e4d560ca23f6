"""`MODEL_DIR/tfhooks/resume.json`: what the next start of a training must know."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.core.cluster import is_chief
from tfhooks.core.log import Once
from tfhooks.core.records import Values
from tfhooks.core.window import Fold, Window
from tfhooks.files import OUR_FOLDER, is_finite, is_text, load_json, load_own_json, store_json
from tfhooks.writers.text import number_or_name

_CHECKPOINTS_KEPT = 20  # A job resumes from an older checkpoint if the newest is damaged.


class ResumeFile:
    """Changes stay in memory until `store`.

    Attributes:
        model: An id that is drawn when a model begins. None if tfhooks did not see that.
        checkpoints: The fingerprints of the model's newest checkpoints, by step.
        is_wanted: Whether it is stored at all. A job that only logs to the console leaves no file.
    """

    def __init__(self, model_dir: str | None, once: Once) -> None:
        self._path = model_dir and os.path.join(model_dir, OUR_FOLDER, "resume.json")
        self._once, self._is_loaded, self.is_wanted = once, False, False
        self._take({})

    def _take(self, stored: Mapping[str, Any]) -> None:
        self.model: str | None = stored.get("model")
        self.checkpoints = _by_step(stored.get("checkpoints", {}))
        self._abandoned: list[list[float]] = stored.get("abandoned", [])
        self._windows = {key: _by_step(each) for key, each in stored.get("windows", {}).items()}
        self._is_changed = False

    def load(self, *, again: bool = True) -> None:
        """If there is no file, it keeps what it knows."""
        if not self._path or (self._is_loaded and not again):
            return
        self._is_loaded = True
        try:
            stored = load_own_json(self._path, _FIELDS, optional=set(_FIELDS) - {"windows"})
        except (OSError, ValueError, tf.errors.OpError) as error:
            self._once.warn(f"{error} The window that was open at the checkpoint is lost.")
            return
        if stored is not None and not (self._is_changed and stored.get("model") == self.model):
            self._take(stored)

    def stored_model(self) -> str | None:
        """The id that the chief has drawn. Another task only reads the file, whatever its state."""
        if is_chief() or not self._path:
            return self.model
        with contextlib.suppress(OSError, ValueError, tf.errors.OpError):
            return (load_json(self._path, {"model": is_text}) or {}).get("model")
        return None

    def store(self) -> None:
        if not (self._path and self.is_wanted and self._is_changed and is_chief()):
            return
        content = {
            "model": self.model,
            "checkpoints": _newest(self.checkpoints),
            "abandoned": self._abandoned,
            "windows": {key: _newest(each) for key, each in self._windows.items() if each},
        }
        try:
            store_json(self._path, content)
            self._is_changed = False
        except (OSError, tf.errors.OpError) as error:
            self._once.warn(f'Cannot write "{self._path}": {error}', topic=self._path)

    def begin_model(self, model: str, replaces_one_at: float | None) -> None:
        self._take({"model": model, "abandoned": [[-1, replaces_one_at]] * bool(replaces_one_at)})
        self._is_changed = True

    def abandon_after(self, step: int) -> None:
        self.checkpoints = {
            saved: each for saved, each in self.checkpoints.items() if saved <= step
        }
        self._abandoned = [
            *(each for each in self._abandoned if each[0] < step),
            [step, time.time()],
        ]
        self._is_changed = True

    @property
    def life(self) -> object:
        """It changes when a new model begins, and at each roll-back."""
        return self.model, self._abandoned[-1:]

    def is_abandoned(self, step: int, written_at: float) -> bool:
        """Whether what was written of this step at this time is from before a roll-back past it."""
        self.load(again=False)
        return any(step > kept and written_at < at for kept, at in self._abandoned)

    def note_checkpoint(self, step: int, fingerprint: str | None) -> None:
        before = self.checkpoints.get(step)
        if fingerprint not in (None, before):
            self.checkpoints[step], self._is_changed = fingerprint, True
            if before is not None:  # The stored one would make this look like another model.
                self.store()

    def open_window(self, hook: str, step: int, window: Window) -> Values | None:
        """Gives `window` the runs of a step that was unfinished at this checkpoint.

        Returns the values of the steps before it that were in no record yet.
        """
        stored = self._windows.get(hook, {}).get(step)
        return None if stored is None else _restore(stored, window)

    def note_window(self, hook: str, step: int, window: Window, at: float) -> None:
        """Notes what a hook has not written yet, as the checkpoint of this step is saved."""
        values, runs = window.values(), window.unfinished
        if values or runs is not None:
            self._windows.setdefault(hook, {})[step] = {
                "time": at,
                "values": {name: number_or_name(value) for name, value in values.items()},
                "runs": runs.rows if runs else 0,
                "lines": [list(map(number_or_name, line)) for line in runs.lines] if runs else [],
            }
            self._is_changed = True

    def window_was_written(self, hook: str, step: int) -> bool:
        """The next start from `step` must not write it again. Returns whether one was noted."""
        stored = self._windows.get(hook, {}).pop(step, None)
        if stored is not None and stored["runs"]:
            self._windows[hook][step] = {**stored, "values": {}}
        self._is_changed |= stored is not None
        return stored is not None

    def drop_windows_after(self, step: int) -> None:
        for hook, windows in self._windows.items():
            self._windows[hook] = {saved: each for saved, each in windows.items() if saved <= step}
            self._is_changed |= len(self._windows[hook]) < len(windows)


def _by_step(stored: Mapping[str, Any]) -> dict[int, Any]:
    return {int(step): each for step, each in stored.items()}


def _newest(by_step: Mapping[int, Any]) -> dict[int, Any]:
    return {step: by_step[step] for step in sorted(by_step)[-_CHECKPOINTS_KEPT:]}


def _restore(stored: Mapping[str, Any], window: Window) -> Values:
    if stored["runs"]:
        window.unfinished = Fold(stored["runs"], np.array(stored["lines"], np.float64))
    return Values({name: float(v) for name, v in stored["values"].items()}, float(stored["time"]))


_FIELDS = {
    "model": lambda model: model is None or is_text(model),
    "checkpoints": lambda stored: all(map(is_text, _by_step(stored).values())),
    "abandoned": lambda pairs: all(is_finite(step) and is_finite(at) for step, at in pairs),
    "windows": lambda hooks: all(
        _restore(window, Window([])) is not None
        for windows in hooks.values()
        for window in _by_step(windows).values()
    ),
}
