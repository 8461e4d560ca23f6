"""Shows how far a job has come."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import Any, Callable

import tensorflow.compat.v1 as tf
from tqdm import tqdm

from tfhooks.core.arguments import whole_number
from tfhooks.core.cadence import Cadence
from tfhooks.core.locks import delaying_forks
from tfhooks.core.log import logger, stderr_is_a_terminal, wait_for_stderr
from tfhooks.core.records import Row
from tfhooks.core.window import Window
from tfhooks.hooks.rows import RowHook
from tfhooks.hooks.watchdog import Watchdog, log_long_loop
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.writers.console import describe

_REDRAW_SECS = 0.25
_LINE_SECS = 60.0
_LINES_AT_LEAST = 10


class ProgressBarHook(RowHook):
    """A tqdm bar with an ETA in terminals and notebooks, and plain lines when stderr is piped.

    ```
    tfhooks.ProgressBarHook(100_000, metrics)
    ```

    `total_steps` is the global step at which training ends, or the batches of an evaluation.
    Given a builder as `metrics`, the bar shows its values and moves inside a TPU loop too. The
    plain lines come at each tenth of the job, and every minute.
    """

    def __init__(self, total_steps: int, metrics: HostCallBuilder | None = None) -> None:
        super().__init__(metrics)
        self._total = whole_number("total_steps", total_steps)

    def begin(self) -> None:
        super().begin()
        self._loop, self._loop_began_at = 0, 0.0
        # With no builder, the bar stands still during a TPU loop, so a thread says that it runs.
        if self._job.tpu and self._metrics is None:
            self._job.events.during(Watchdog("progress", self._mention_long_loop, _LINE_SECS))

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        if self._job.tpu:
            self._loop, self._loop_began_at = self._run_length(), time.monotonic()
        return super().before_run(run_context)

    def _on_run_end(self) -> None:
        self._loop = 0

    def _mention_long_loop(self) -> None:
        secs = time.monotonic() - self._loop_began_at
        if self._loop and secs >= _LINE_SECS:
            log_long_loop(self._loop, self._done, secs)

    def _start(self, session: tf.Session) -> None:
        self._window = Window(self._transport.metrics)
        self._done = self._shown = self._position()
        self._display: _Bar | _Lines | None = None
        super()._start(session)

    def _on_row(self, row: Row) -> None:
        self._window.add(row.values)
        self._done, self._now = self._done + 1 if self._evaluating else row.step, row.time
        # The display is made after the first step, so that its rate leaves out compilation.
        if self._display is None:
            is_live = stderr_is_a_terminal() or _in_notebook()
            self._display = (_Bar if is_live else _Lines)(self._total, self._done, row.time)
        if self._display.is_due(self._done, row.time):
            self._show(self._display)

    def _on_last_row(self) -> None:
        if self._display is not None:
            if self._done != self._shown:
                self._show(self._display)
            self._display.close()

    def _show(self, display: _Bar | _Lines) -> None:
        self._shown = self._done
        display.show(self._done, self._now, describe(self._window.take()))


class _Bar:
    def __init__(self, total: int, position: int, now: float) -> None:
        kind: Any = tqdm
        if _in_notebook():
            from tqdm.auto import tqdm as kind
        # tqdm's monitor thread would outlive the job.
        unmonitored = type("Bar", (kind,), {"monitor_interval": 0})
        self._bar = unmonitored(
            total=total,
            initial=position,
            unit="step",
            dynamic_ncols=True,
            mininterval=0,
            miniters=0,
            delay=1e-9,  # So that `_draw` does all the drawing.
        )
        self._cadence = Cadence(every_n_secs=_REDRAW_SECS)

    def is_due(self, position: int, now: float) -> bool:
        return self._cadence.due(position, now)

    def show(self, position: int, now: float, values: list[str]) -> None:
        self._bar.set_postfix_str(", ".join(values), refresh=False)
        self._draw(self._bar.update, position - self._bar.n)

    def close(self) -> None:
        self._draw(self._bar.close)
        # Otherwise tqdm would draw once more when the bar is garbage-collected.
        self._bar.disable = True

    def _draw(self, method: Callable[..., Any], *args: Any) -> None:
        # Drawing would block while the user has paused the terminal with Ctrl-S.
        if wait_for_stderr(0):
            with delaying_forks, contextlib.suppress(AttributeError, OSError, ValueError):
                method(*args)


class _Lines:
    """A line at each tenth of the job, and at least one a minute."""

    def __init__(self, total: int, position: int, now: float) -> None:
        self._total, self._position, self._shown_at = total, position, now

    def is_due(self, position: int, now: float) -> bool:
        new_tenth = self._tenth(position) > self._tenth(self._position)
        return new_tenth or now - self._shown_at >= _LINE_SECS

    def show(self, position: int, now: float, values: list[str]) -> None:
        fields = [f"progress {position}/{self._total} ({100 * position // self._total}%)"]
        if self._position < position < self._total:
            secs_per_step = max(now - self._shown_at, 0) / (position - self._position)
            fields.append("eta " + tqdm.format_interval((self._total - position) * secs_per_step))
        self._position, self._shown_at = position, now
        logger.info("%s", " | ".join(fields + values))

    def close(self) -> None:
        pass

    def _tenth(self, position: int) -> int:
        return _LINES_AT_LEAST * position // self._total


def _in_notebook() -> bool:
    return "ipykernel" in sys.modules
