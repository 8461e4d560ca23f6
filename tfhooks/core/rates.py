"""Turns the times at which steps end into the values of a throughput record."""

from __future__ import annotations

import collections
import dataclasses
import math
import operator
import statistics
from typing import NamedTuple

UNTIMED = math.inf  # A pause of this length leaves the next step out of the rates.

_RECENT_GAPS = 101
_LEAST_OVERHEAD_SECS = 0.001
_ROUNDING = 1e-9


class Work(NamedTuple):
    """What runs have read and computed, as far as it is counted."""

    examples: float = 0.0
    tokens: float = 0.0
    flops: float = 0.0
    unknown: float = 0  # How many of the runs could not be counted.

    def plus(self, more: Work) -> Work:
        return Work(*map(operator.add, self, more))


class Span(NamedTuple):
    """A stretch of training, and the part of it that was timed with no pause and no compiling."""

    steps: int = 0
    secs: float = 0.0
    timed_steps: int = 0
    timed_secs: float = 0.0
    examples: float = 0.0  # These four are the `Work` of the timed steps.
    tokens: float = 0.0
    flops: float = 0.0
    unknown: float = 0

    def since(self, earlier: Span) -> Span:
        return Span(*map(operator.sub, self, earlier))

    @property
    def secs_per_step(self) -> float | None:
        return self.timed_secs / self.timed_steps if self.timed_secs > 0 else None

    @property
    def overhead_secs(self) -> float:
        """The wall time outside the steps, taking untimed steps to be like the others."""
        untimed_secs = (self.steps - self.timed_steps) * (self.secs_per_step or 0.0)
        return max(self.secs - self.timed_secs - untimed_secs, 0.0)


class Stopwatch:
    """Adds up the time between steps. Its totals never fall, even if the global step goes back.

    Between two runs, hooks and the loop do some work at every step and some only now and then.
    The median of that time counts as part of a step, and the rest as overhead.

    Attributes:
        gap_secs: The time between runs since the last step, less known pauses. Callers add to it.
    """

    def __init__(self, step: int, now: float) -> None:
        self.step, self.now = step, now
        self._first_step = step
        self._pauses: collections.deque[tuple[int, float]] = collections.deque()
        self._steps = self._timed_steps = 0
        self._secs = self._timed_secs = 0.0
        self._work = self._timed_work = _NO_WORK
        self._gaps: collections.deque[float] = collections.deque(maxlen=_RECENT_GAPS)
        self._new_gaps = 0  # How many of the newest gaps `_split_gaps` has not seen yet.
        self.gap_secs = self._extra_secs = 0.0
        self._recurring_secs, self._recurrences, self._recurred_at = 0.0, 0, step

    def pause(self, after_step: int, secs: float) -> None:
        """Notes a pause before the step that follows `after_step`. Any thread may call this."""
        self._pauses.append((after_step, secs))

    def expect_again(self, after_step: int, secs: float, *, regular: bool = True) -> None:
        """Notes overhead that the ETA allows for. A `regular` one comes every so many steps."""
        if regular:
            self._recurring_secs += secs
            self._recurrences += after_step != self._recurred_at
            self._recurred_at = after_step
        else:
            self._extra_secs += secs

    def tick(self, step: int, now: float, work: Work | None = None) -> None:
        if work is not None:
            self._work = work if self._work is _NO_WORK else self._work.plus(work)
        steps, secs = step - self.step, now - self.now
        if not steps:  # Gradients are accumulating: the step is not over.
            return
        done, gap, self.gap_secs = self._work, self.gap_secs, 0.0
        self.step, self.now, self._work = step, now, _NO_WORK
        if steps < 0:
            self._pauses.clear()
            return
        paused = 0.0
        while self._pauses and self._pauses[0][0] < step:
            paused += self._pauses.popleft()[1]
        self._steps += steps
        self._secs += max(secs, 0)  # The clock may have been set back.
        if secs > paused + gap:
            self._timed_steps += steps
            self._timed_secs += secs - paused - gap
            if done is not _NO_WORK:
                self._timed_work = self._timed_work.plus(done)
            self._gaps.append(gap)
            self._new_gaps += 1
            if self._new_gaps == _RECENT_GAPS:
                self._split_gaps()

    def read(self) -> Span:
        if self._new_gaps:
            self._split_gaps()
        return Span(self._steps, self._secs, self._timed_steps, self._timed_secs, *self._timed_work)

    def _split_gaps(self) -> None:
        """Splits the new gaps into step time and overhead, by a recent median: speeds drift."""
        usual = self._new_gaps * statistics.median_low(self._gaps)
        secs = sum(list(self._gaps)[-self._new_gaps :])
        self._timed_secs += min(usual, secs)
        self._extra_secs += max(secs - usual, 0.0)
        self._new_gaps = 0

    def overhead_until(self, last_step: int) -> float:
        """The overhead that is still to come, if it goes on as it has."""
        done = self.step - self._first_step
        if self.step >= last_step or done <= 0:
            return 0.0
        # Future regular pauses are projected from the last one, unless the next is overdue.
        since = self._recurred_at - self._first_step
        if not since or done - since > since / max(self._recurrences, 1):
            since = done
        ahead = last_step - self._first_step - since
        return (
            self._recurring_secs * ahead / since + self._extra_secs * (last_step - self.step) / done
        )


_NO_WORK = Work()


@dataclasses.dataclass
class Workload:
    """What the user has said about the job. Each field that is set adds keys to a record."""

    batch_size: int | None = None
    steps_per_epoch: float | None = None
    flops_per_step: float | None = None
    peak_flops: float | None = None

    def rates(self, step: int, window: Span) -> dict[str, float]:
        """The values for a window that ends at `step`; none if no step of it was timed."""
        secs_per_step = window.secs_per_step
        if secs_per_step is None:
            return {}
        values = {"steps_per_sec": 1 / secs_per_step, "step_time_ms": 1000 * secs_per_step}
        examples = self.batch_size or (not window.unknown and window.examples / window.timed_steps)
        if examples:
            values["examples_per_sec"] = examples / secs_per_step
        if window.tokens:
            values["tokens_per_sec"] = window.tokens / window.timed_secs
        if self.steps_per_epoch:
            values["epoch"] = step / self.steps_per_epoch
        flops = self.flops_per_step or window.flops / window.timed_steps
        if flops > 0:
            values["flops_per_sec"] = flops / secs_per_step
            values["total_flops"] = flops * step
            if self.peak_flops:
                values["mfu"] = values["flops_per_sec"] / self.peak_flops
        if window.overhead_secs >= _LEAST_OVERHEAD_SECS:
            values["overhead_secs"] = window.overhead_secs
        values["wall_steps_per_sec"] = window.steps / window.secs
        return values


class Epochs:
    """Times each epoch of a job that starts at `step`."""

    def __init__(self, steps_per_epoch: float, batch_size: int | None, step: int) -> None:
        self._steps_per_epoch = steps_per_epoch
        self._batch_size = batch_size
        self._began = Span()
        self._saw_it_begin = self._end_after(step - 1) == step
        self.next_end = self._end_after(step)

    def finish(self, step: int, reading: Span) -> dict[str, float]:
        """The values of the epoch that ended, once `step` has reached `next_end`."""
        span = reading.since(self._began)
        values = {"epoch": step / self._steps_per_epoch}
        if self._saw_it_begin:
            # A TPU loop can end past the epoch's last step, or hold several epochs.
            share = self._steps_per_epoch / span.steps
            values["epoch_secs"] = span.secs * share
            if span.secs_per_step:
                values["epoch_overhead_secs"] = span.overhead_secs * share
        if span.secs_per_step and (self._batch_size or (span.examples and not span.unknown)):
            examples = self._batch_size or span.examples / span.timed_steps
            values["epoch_examples_per_sec"] = examples / span.secs_per_step
        self._began, self._saw_it_begin, self.next_end = reading, True, self._end_after(step)
        return values

    def _end_after(self, step: int) -> int:
        """The first step after `step` that completes an epoch, whose length may be fractional."""
        done = math.floor(step / self._steps_per_epoch + _ROUNDING)
        return max(math.ceil((done + 1) * self._steps_per_epoch - _ROUNDING), step + 1)
