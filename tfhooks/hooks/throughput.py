"""Reports how fast a job trains."""

from __future__ import annotations

import time
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfhooks.core.arguments import one_of, positive_number, whole_number
from tfhooks.core.hardware import peak_flops_of
from tfhooks.core.log import logger
from tfhooks.core.rates import UNTIMED, Epochs, Stopwatch, Work, Workload
from tfhooks.core.records import NO_VALUES, Row, eval_name
from tfhooks.hooks.flop_meter import FlopMeter
from tfhooks.hooks.reporting import ReportingHook
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.job.clock import Clock
from tfhooks.job.events import Event
from tfhooks.writers.base import Writers


class ThroughputHook(ReportingHook):
    """Writes `steps_per_sec` and `step_time_ms`, and what follows from each argument given.

    ```
    tfhooks.ThroughputHook(BATCH_SIZE, metrics=metrics, total_steps=100_000)
    ```

    - `batch_size`, the examples in one global step over all cores: `examples_per_sec`.
    - `total_steps`, the global step at which training ends: `eta_secs`.
    - `steps_per_epoch`: `epoch`, and at each epoch's end `epoch_secs`, `epoch_examples_per_sec`
      and `epoch_overhead_secs`.
    - `flops_per_step`, a number or "auto" to count them: `flops_per_sec` and `total_flops`.
    - `peak_flops`, a number or a name such as "v3-8" or "8xA100": `mfu`, a fraction.

    Rates are by the wall clock, less compilation and pauses for a checkpoint or an evaluation,
    which a record shows as `overhead_secs`. `wall_steps_per_sec` and `eta_secs` include those.
    Given a builder as `metrics`, the hook times each step inside a TPU loop; without, it times
    whole loops, from the second on, and scales an epoch's time from the loops around it.

    A window with no timed step has no record. An epoch goes on across `train` calls of one hook,
    and one that the hook did not see begin has no `epoch_secs`. In an evaluation or a prediction,
    a step is a batch.
    """

    def __init__(
        self,
        batch_size: int | None = None,
        *,
        metrics: HostCallBuilder | None = None,
        total_steps: int | None = None,
        steps_per_epoch: float | None = None,
        flops_per_step: float | str | None = None,
        peak_flops: float | str | None = None,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        writers: Writers = None,
    ) -> None:
        super().__init__(metrics, every_n_steps, every_n_secs, writers)
        if peak_flops is not None and flops_per_step is None:
            raise ValueError(
                'peak_flops needs flops_per_step. Give a number, or "auto" to have them counted.'
            )
        self._counts_flops = isinstance(flops_per_step, str)
        if self._counts_flops:
            one_of("flops_per_step, unless it is a number,", flops_per_step, ["auto"])
            flops_per_step = None
        self._counts_work = self._counts_flops
        self._workload = Workload(
            batch_size=_optional(whole_number, "batch_size", batch_size),
            steps_per_epoch=_optional(positive_number, "steps_per_epoch", steps_per_epoch),
            flops_per_step=_optional(positive_number, "flops_per_step", flops_per_step),
            peak_flops=None if peak_flops is None else peak_flops_of(peak_flops),
        )
        self._total_steps = _optional(whole_number, "total_steps", total_steps)
        self._training: tuple[Stopwatch, Epochs | None] | None = None

    def begin(self) -> None:
        super().begin()
        job = self._job
        self._clock, self._runs_per_step = job.shared(Clock), job.runs_per_step
        job.events.subscribe(Event.BEFORE_STEP, self._before_training_run)
        self._meter = None
        if self._counts_flops and not self._evaluating:
            self._meter = FlopMeter(job, self._clock, self._workload.batch_size, self._transport)
        self._has_values = bool(self._metrics or (self._meter and self._meter.needs_rows))
        if not self._has_values:
            job.events.subscribe(Event.AFTER_RUN, self._after_run)

    def _start(self, session: tf.Session) -> None:
        self._stopwatch, self._epochs = self._clocks_from(self._step())
        self._stopwatch.pause(self._stopwatch.step, UNTIMED)  # The first run compiles.
        self._at_start = self._at_record = self._stopwatch.read()
        self._newest: Row | None = None
        self._passes = 1
        super()._start(session)
        # With no values to read, the AFTER_RUN event marks a run's end at less cost than a fetch.
        if not self._has_values:
            self._fetches_rows = False

    def _after_run(self) -> None:
        now = time.time()
        self._on_row(Row(self._step(), now, NO_VALUES))

    def _clocks_from(self, step: int) -> tuple[Stopwatch, Epochs | None]:
        """An epoch goes on across `train` calls. An evaluation counts its batches as steps."""
        if self._evaluating:
            return Stopwatch(0, time.time()), None
        if self._training is None or self._training[0].step != step:
            per_epoch, batch_size = self._workload.steps_per_epoch, self._workload.batch_size
            epochs = Epochs(per_epoch, batch_size, step) if per_epoch else None
            self._training = Stopwatch(step, time.time()), epochs
        return self._training

    def _before_training_run(
        self, fetches: list[Any], compiles: bool, paused_secs: float, other_secs: float
    ) -> None:
        stopwatch, on_tpu = self._stopwatch, self._job.tpu
        # A TPU's rows can lag, so the stopwatch may not have reached the last loop's end yet.
        step = self._step() if on_tpu and not self._evaluating else stopwatch.step
        if paused_secs:
            # Asynchronous workers go on during a save, and their steps took that time.
            stood_still = self._evaluating or self._global_step.now() == step
            stopwatch.pause(step, paused_secs if stood_still else UNTIMED)
            stopwatch.expect_again(step, paused_secs * stood_still)
        # A TPU is idle between two loops, so that time is overhead.
        if on_tpu:
            stopwatch.pause(step, other_secs)
            stopwatch.expect_again(step, other_secs, regular=False)
            self._passes = 1 if self._metrics else self._run_length()
        elif self._runs_per_step is None:
            stopwatch.gap_secs += other_secs
        if compiles and (self._metrics or not on_tpu):
            stopwatch.pause(step, UNTIMED)
        if self._meter is not None and self._meter.note(fetches):
            stopwatch.pause(step, UNTIMED)

    def _on_row(self, row: Row) -> None:
        stopwatch, is_first = self._stopwatch, self._newest is None
        self._newest = row
        if self._evaluating:
            stopwatch.tick(stopwatch.step + 1, row.time)
            return
        if is_first and self._at_start.steps:
            # The pause before this round will recur, so the ETA counts it.
            stopwatch.expect_again(stopwatch.step, row.time - stopwatch.now)
        work = self._work_in(row, row.step - stopwatch.step) if self._counts_work else None
        stopwatch.tick(row.step, row.time, work)
        values = self._take_rates(row.step) if self._cadence.due(row.step, row.time) else {}
        if self._epochs is not None and row.step >= self._epochs.next_end:
            values.update(self._epochs.finish(row.step, stopwatch.read()))
        if values:
            self._writers.send(row.step, values, row.time)

    def _read_in(self, row: Row) -> tuple[float, float]:
        """The examples and the tokens of one pass of the train op, for a subclass that counts.

        The examples are below 0 if they could not be told.
        """
        return 0.0, 0.0

    def _work_in(self, row: Row, steps: int) -> Work:
        examples, tokens = self._read_in(row)
        flops = self._meter.take(examples, passes=self._passes, steps=steps) if self._meter else 0.0
        work = Work(max(examples, 0) * self._passes, tokens * self._passes, flops, examples < 0)
        if self._runs_per_step is None:
            return work
        # The other workers' runs are taken to be like this one's.
        times = steps * self._runs_per_step
        return Work(work.examples * times, work.tokens * times, work.flops * times, work.unknown)

    def _on_last_row(self) -> None:
        row = self._newest
        if row is None:
            return
        values = self._take_rates(row.step)
        if self._evaluating:
            rates = ("steps_per_sec", "step_time_ms", "examples_per_sec")
            values = {eval_name(name): values[name] for name in rates if name in values}
        self._writers.send(row.step if self._evaluating else self._stopwatch.step, values, row.time)
        timed_nothing = not self._stopwatch.read().since(self._at_start).timed_steps
        if timed_nothing and self._job.tpu and self._metrics is None:
            logger.warning(
                "ThroughputHook has no rate: the only TPU loop included compilation. Give it "
                "metrics=, a HostCallBuilder, to time the steps inside a loop."
            )

    def _take_rates(self, step: int) -> dict[str, float]:
        reading = self._stopwatch.read()
        values = self._workload.rates(step, reading.since(self._at_record))
        if values:
            self._at_record = reading
            if self._total_steps:
                secs = max(self._total_steps - step, 0) / values["steps_per_sec"]
                values["eta_secs"] = secs + self._stopwatch.overhead_until(self._total_steps)
        return values


def _optional(check: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    return None if value is None else check(name, value)
