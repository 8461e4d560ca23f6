"""Callbacks for `model.fit`, with Keras 2, tf-keras or Keras 3."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from tfhooks.compat.keras import TrainingCallback, steps_per_execution, value_of, when_fit_raises
from tfhooks.compat.profiler import require_profiler
from tfhooks.core.cluster import is_chief
from tfhooks.files import Path, as_path, passes
from tfhooks.profiling.capture import LocalCapture, StepProfiler, step_range

__all__ = ["XProfCallback"]


class XProfCallback(TrainingCallback):
    """Records a profile in which XProf finds the step time, whatever loops the model has.

    Each step has one marker. Steps count on from the optimizer's `iterations`, across epochs, and
    with `steps_per_execution` they are rounded out to whole executions. The profiler is released
    however `fit` ends, and if another one is running, the callback warns and training goes on.
    Needs TensorFlow 2.

    Under `steps_per_execution` with data of unknown length, give Keras 3 `steps_per_epoch`, or the
    steps' numbers run ahead.

    Args:
        logdir: The folder to give TensorBoard.
        start_step: The first step to record. Step 1 includes tracing, so start later.
        num_steps: How many steps to record.

    Example:
        model.fit(data, callbacks=[XProfCallback("logs", start_step=20, num_steps=10)])
    """

    def __init__(self, logdir: Path, *, start_step: int, num_steps: int) -> None:
        require_profiler("XProfCallback")
        super().__init__()
        self._logdir = as_path("logdir", logdir)
        self._steps = step_range(start_step, num_steps)
        self._profiler: StepProfiler | None = None
        self._this_fit = contextlib.ExitStack()
        self._ever_tried = False

    def on_train_begin(self, logs: Any = None) -> None:
        self._release()
        if not is_chief():
            return
        passes(self._logdir)
        self._this_fit.enter_context(when_fit_raises(self.model, self._release))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # The step is read here because a later callback's on_train_begin may restore a checkpoint.
        if self._profiler is None and is_chief():
            iterations = getattr(self.model.optimizer, "iterations", 0)
            self._done = value_of(iterations)
            self._profiler = StepProfiler(LocalCapture(self._logdir), self._steps, self._done)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._first_batch = int(batch)
        if self._profiler is not None and not self._profiler.finished:
            self._profiler.before_run(steps_per_execution(self.model))
            self._profiler.begin_step()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._profiler is not None:
            # Keras 3 counts an epoch's last execution as a whole one, however short it was.
            end = min(int(batch) + 1, self.params.get("steps") or math.inf)
            self._done += int(end) - self._first_batch
            self._profiler.end_step(self._done)
            self._profiler.after_run()

    def on_train_end(self, logs: Any = None) -> None:
        profiler = self._profiler
        self._release()
        if profiler is not None and not self._ever_tried:
            profiler.explain_miss()

    def _release(self) -> None:
        self._this_fit.close()
        profiler, self._profiler = self._profiler, None
        if profiler is not None:
            profiler.close()
            self._ever_tried |= profiler.tried
