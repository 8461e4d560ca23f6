"""A profile of chosen steps, for TensorBoard's Profile tab."""

from __future__ import annotations

import contextlib

import tensorflow.compat.v1 as tf

from tfhooks.compat.profiler import require_profiler
from tfhooks.compat.session import Tap
from tfhooks.core.log import logger
from tfhooks.files import Path, as_path, passes
from tfhooks.hooks.base import Hook
from tfhooks.job.clock import Clock
from tfhooks.job.events import Event
from tfhooks.profiling.capture import (
    Capture,
    LocalCapture,
    StepProfiler,
    sharing_the_profiler,
    step_range,
)
from tfhooks.profiling.remote import RemoteCapture, parse_addresses


class XProfHook(Hook):
    """Records a profile in which XProf finds the step time, whatever loops the model has.

    Each step has one marker, numbered by the global step. On a TPU the steps are rounded out to
    whole loops. The profiler is released however training ends, and if another one is running,
    the hook warns and training goes on. Needs TensorFlow 2.

    A loop has one marker, numbered by its last step. XProf leaves the first and the last step out
    of its averages. In a cluster only the chief records. Meanwhile another hook's `FULL_TRACE`
    becomes a `SOFTWARE_TRACE`. If training ends early, the finished steps are saved.

    Args:
        logdir: The folder to give TensorBoard.
        start_step: The first step to record. Step 1 includes compilation, so start later. In an
            evaluation or a prediction, batches are counted instead.
        num_steps: How many steps to record.
        service_addr: The profiler service of a remote worker, such as a Cloud TPU's
            `"grpc://10.0.0.2:8466"`, or several with commas between them. The workers are then
            profiled in place of this process, and must be able to write to `logdir`.

    Example:
        estimator.train(input_fn, hooks=[XProfHook("logs", start_step=20, num_steps=10)])
    """

    def __init__(
        self, logdir: Path, *, start_step: int, num_steps: int, service_addr: str | None = None
    ) -> None:
        require_profiler("XProfHook")
        self._logdir = as_path("logdir", logdir)
        self._steps = step_range(start_step, num_steps)
        self._remote = service_addr is not None
        self._capture: Capture = (
            LocalCapture(self._logdir)
            if service_addr is None
            else RemoteCapture(self._logdir, parse_addresses(service_addr))
        )
        self._profiler: StepProfiler | None = None
        self._ever_tried = False

    def begin(self) -> None:
        super().begin()
        self._job.shared(Clock)
        self._job.events.subscribe(Event.BEFORE_STEP, self._begin_run)
        self._run_args = tf.train.SessionRunArgs(Tap([], self._end_run))
        if self._job.rank.is_chief:
            passes(self._logdir)

    def _start(self, session: tf.Session) -> None:
        if not self._job.rank.is_chief:
            return
        if session.sess_str and not self._remote:
            logger.warning(
                "XProfHook sees only this process, and the session runs at %s. To profile a "
                "remote worker or a TPU, pass service_addr.",
                session.sess_str.decode(),
            )
        self._profiler = StepProfiler(self._capture, self._steps, self._position())
        self._this_run = contextlib.ExitStack()

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        if self._profiler is None or self._profiler.finished:
            return None
        self._this_run.close()
        self._steps_ahead = self._run_length()
        self._profiler.before_run(self._steps_ahead)
        if self._capture.recording:
            self._this_run.enter_context(sharing_the_profiler(run_context.session))
        return self._run_args

    def _begin_run(self, *_: object) -> None:
        """The marker lasts from here to the run's end, so no checkpoint or hook is in a step."""
        if self._profiler is not None:
            self._profiler.begin_step()

    def _end_run(self, _: object) -> None:
        self._batches += self._steps_ahead
        if self._profiler is not None:
            self._profiler.end_step(self._position())

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        if self._profiler is not None:
            self._this_run.close()
            self._profiler.after_run()

    def _finish(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        self._this_run.close()
        profiler.close()
        self._ever_tried |= profiler.tried
        if not self._ever_tried:
            profiler.explain_miss()
