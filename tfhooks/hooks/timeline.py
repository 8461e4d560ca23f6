"""Traces of single steps, each with a table by layer."""

from __future__ import annotations

import contextlib
import time
from typing import Iterable

import tensorflow.compat.v1 as tf

from tfhooks.compat.profiler import profiler_is_active
from tfhooks.core.arguments import whole_number
from tfhooks.core.cadence import TraceSchedule
from tfhooks.core.log import Once, logger
from tfhooks.cost.count import op_names
from tfhooks.files import Path, as_path, passes
from tfhooks.hooks.base import Hook
from tfhooks.profiling.capture import sharing_the_profiler
from tfhooks.profiling.layer_table import LayerTable
from tfhooks.profiling.timeline_folder import TimelineFolder

# A bare session may make runs that do not train. A trace waits this many for one that does.
_MOST_RUNS_PASSED_OVER = 5


class TimelineHook(Hook):
    """Writes `timeline-<step>.json` in Chrome's trace format, for Perfetto, and a table by layer.

    The table, in `layers-<step>.txt` and `.csv`, has each layer's parameters, FLOPs, time and
    FLOP/s. TensorBoard's Graphs tab gets the graph and its ops' times. In an evaluation and in
    `predict`, batches are counted in place of steps. With no argument that chooses steps, every
    100th is traced. A timeline cannot see inside a TPU: use `XProfHook` there.

    No timeline is overwritten: a second one of step 20 is `timeline-20-2.json`. In a folder that
    has other event files, the hook's go in the subfolder `timelines`. In a cluster only the chief
    traces.

    Args:
        output_dir: The folder for the files.
        at_steps: The steps to trace. The first step is 1.
        every_n_steps: Trace the steps that are multiples of this.
        every_n_secs: Trace a step this often.
        slower_than: Trace the step after one that took this many times the median of the last 50.
            Saves, traced steps and a session's first five trigger nothing.
        cooldown_steps: After a slow step, pass over others for this many steps.
        keep: Keep only this many of the newest timelines. By default, all.
        show_memory: Add the tensors' sizes and lifetimes to the trace.
        depth: How many scopes of an op's name make a layer.

    Example:
        estimator.train(input_fn, hooks=[TimelineHook("timelines", at_steps=[20], slower_than=3)])
    """

    def __init__(
        self,
        output_dir: Path,
        *,
        at_steps: int | Iterable[int] | None = None,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
        slower_than: float | None = None,
        cooldown_steps: int = 50,
        keep: int | None = None,
        show_memory: bool = False,
        depth: int = 2,
    ) -> None:
        self._output_dir = as_path("output_dir", output_dir)
        self._folder = TimelineFolder(
            self._output_dir, keep=None if keep is None else whole_number("keep", keep)
        )
        self._schedule = TraceSchedule(
            at_steps=at_steps,
            every_n_steps=every_n_steps,
            every_n_secs=every_n_secs,
            slower_than=slower_than,
            cooldown_steps=cooldown_steps,
        )
        self._show_memory = show_memory
        self._depth = whole_number("depth", depth)
        self._has_trained = self._has_traced = False
        self._once = Once()

    def begin(self) -> None:
        super().begin()
        self._is_chief = self._job.rank.is_chief
        if self._is_chief:
            passes(self._output_dir)
        if self._is_chief and self._job.tpu:
            self._once.warn(
                "TimelineHook cannot see inside a TPU: a timeline shows the host's ops, and a "
                "whole loop as one of them. Use XProfHook with service_addr for the TPU's ops."
            )

    def _start(self, session: tf.Session) -> None:
        self._watching = contextlib.ExitStack()
        self._length = self._passed_over = 0
        if not self._is_chief:
            return
        if self._schedule.needs_times:
            self._watching.enter_context(sharing_the_profiler(session, self._timed))
        step = self._position()
        self._schedule.start(step)
        if not self._has_trained and self._schedule.missed(step):
            self._once.warn(
                f"TimelineHook cannot trace at_steps={self._schedule.missed(step)}: this job "
                f"resumes after step {step}."
            )
        self._has_trained |= not self._evaluating

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        self._tracing = False
        if not self._is_chief:
            return None
        self._length, self._before = self._run_length(), self._position()
        if not self._schedule.due(self._before + self._length, time.monotonic()):
            return None
        if profiler_is_active():
            self._once.warn("TimelineHook waits with its trace until the active profiler stops.")
            return None
        self._tracing = True
        # Unless slow steps are to be caught, runs that are not traced need no timing.
        if not self._schedule.needs_times:
            self._watching.enter_context(sharing_the_profiler(run_context.session, self._timed))
        options = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
        return tf.train.SessionRunArgs(None, options=options)

    def _timed(self, secs: float) -> None:
        self._schedule.timed(secs, self._length)

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        self._batches += self._length
        if not self._tracing:
            return
        if not self._schedule.needs_times:
            self._watching.close()
        step = self._position()
        if step == self._before and self._passed_over < _MOST_RUNS_PASSED_OVER:
            self._passed_over += 1
            return
        try:
            self._write(step, run_context, run_values.run_metadata)
        except Exception as error:  # Watching must not end the job.
            logger.warning("TimelineHook could not write all files of step %d: %s", step, error)
        self._passed_over = 0
        self._has_traced = True
        self._schedule.traced()

    def _finish(self) -> None:
        self._watching.close()
        awaited = self._schedule.awaited()
        if self._is_chief and awaited and not self._has_traced:
            self._once.warn(
                f"TimelineHook has traced nothing so far: this session ended before step {awaited}."
            )

    def _write(
        self, step: int, run_context: tf.train.SessionRunContext, metadata: tf.RunMetadata
    ) -> None:
        graph = run_context.session.graph
        graph_def = graph.as_graph_def(add_shapes=True)
        label = self._folder.new_label(step)
        self._folder.write_trace(label, metadata, graph_def, show_memory=self._show_memory)
        logger.info("%s", f"{self._schedule.reason} Wrote {self._folder.timeline(label)}".strip())
        fetches = op_names(run_context.original_args.fetches)
        table = LayerTable(
            graph,
            graph_def,
            fetches,
            metadata.step_stats,
            depth=self._depth,
            on_tpu=bool(self._job.tpu),
        )
        self._folder.write_table(label, table)
