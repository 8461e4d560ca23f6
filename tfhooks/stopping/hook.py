"""Stops training once a metric no longer improves."""

from __future__ import annotations

import functools
import math
import os
import time
from typing import Any, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import EVAL, running_eval_spec
from tfhooks.compat.hooks import export_finally
from tfhooks.core.arguments import whole_number
from tfhooks.core.cadence import Cadence
from tfhooks.core.log import Once, logger
from tfhooks.core.records import Row
from tfhooks.core.window import Window
from tfhooks.files import Path, as_path, is_inside
from tfhooks.hooks.evaluation import has_one_cores_loss, measure_whole_loss
from tfhooks.hooks.rows import RowHook
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.job.job import Job, current_job, keep_track
from tfhooks.stopping.agreement import TOLD_BY_THE_CHIEF, agreement_for_graph
from tfhooks.stopping.evaluations import Evaluations
from tfhooks.stopping.notes import StopNotes
from tfhooks.stopping.patience import Goal, Patience, Progress
from tfhooks.stopping.state import StateFile


class EarlyStoppingHook(RowHook):
    """Stops once `patience` observations in a row fail to beat the best by more than `min_delta`.

    ```
    tfhooks.EarlyStoppingHook("accuracy", patience=5, eval_dir="model/eval")
    tfhooks.EarlyStoppingHook("loss", patience=5, metrics=metrics, state_dir="model")
    ```

    An observation is an evaluation in `eval_dir`, the Estimator's own unless given, where the
    hook looks on its cadence. Given `metrics`, a `HostCallBuilder` or a dict of tensors, it is a
    window of training steps. Those before step `min_steps` are ignored. `mode` is "min" or "max",
    unless the metric's name tells.

    An evaluation with a name is in `model_dir/eval_<name>`. The hook sees only results, so it
    ignores an evaluation of step 0, and one whose numbers are all 0, as when its input is empty.
    It also ignores a session's last window, if that is incomplete.

    With `state_dir`, `early_stopping.json` there carries patience across restarts. A job that has
    stopped trains no further step. In a cluster, give the hook to every worker, and to the
    `EvalSpec`: the evaluator then ends too, after the last checkpoint and the final exporters.
    """

    _may_watch_both = True

    def __init__(
        self,
        metric: str,
        *,
        patience: int,
        mode: str | None = None,
        min_delta: float = 0.0,
        eval_dir: Path | None = None,
        metrics: HostCallBuilder | Mapping[str, Any] | None = None,
        state_dir: Path | None = None,
        min_steps: int = 0,
        every_n_steps: int | None = None,
        every_n_secs: float | None = None,
    ) -> None:
        if eval_dir is not None and metrics is not None:
            raise ValueError(
                "Both eval_dir and metrics were given. Keep eval_dir to watch evaluations, or "
                "metrics to watch training."
            )
        super().__init__(metrics)
        goal = Goal(metric, mode, min_delta)
        self._patience = Patience(goal, whole_number("patience", patience), min_steps)
        self._topic = f"{self._patience.terms}, {metrics is None}"
        self._reads_rows = metrics is not None
        self._eval_dir = None if eval_dir is None else as_path("eval_dir", eval_dir)
        self._state_dir = None if state_dir is None else as_path("state_dir", state_dir)
        self._state: StateFile | None = None
        self._cadence = Cadence(every_n_steps=every_n_steps, every_n_secs=every_n_secs)
        self._every_n_steps = every_n_steps
        self._evaluations: Evaluations | None = None
        self._graph: tf.Graph | None = None
        self._life: object = None
        self._stopped = self._resumed_patience = False
        self._windows, self._once = 0, Once()

    @property
    def stop_reason(self) -> str | None:
        """A sentence that says why the job stops, or None."""
        return self._patience.reason() or (TOLD_BY_THE_CHIEF if self._stopped else None)

    @property
    def best_step(self) -> int | None:
        return self._patience.progress.best_step

    @property
    def best_value(self) -> float | None:
        return self._patience.progress.best_value

    def begin(self) -> None:
        job = current_job()
        if job.estimator and not self._reads_rows and self._patience.goal.metric == "loss":
            measure_whole_loss(job.estimator)
        if job.mode == EVAL:
            StopNotes(job.training, self._patience.terms).end_the_evaluator()
            return
        if job.rank.source == "Horovod" and job.rank.size > 1:
            raise ValueError(
                "EarlyStoppingHook cannot stop Horovod's ranks together, and those that went on "
                "would fail. Leave it out, and keep the best checkpoint with `tfhooks run --best`."
            )
        super().begin()
        job.shared(keep_track)
        self._patience.goal.explain(job.once)
        self._agreement = agreement_for_graph(self._topic, self._every_n_steps)
        names = [metric.name for metric in self._transport.metrics]
        if self._reads_rows and self._patience.goal.metric not in names:
            raise self._patience.goal.not_among(names, "the hook's metrics")
        # Patience is read afresh the first time, for a new model, and after a roll-back.
        if self._life != job.training.resume.life:
            self._life, self._patience.progress = job.training.resume.life, Progress()
            if not self._reads_rows and self._agreement.decides:
                self._evaluations = self._open_evaluations(job)
            self._state = self._open_state(job) if job.rank.is_chief else None
            if self._state is not None:
                self._state.claim()
                self._resumed_patience = self._patience.progress.last_step is not None
        self._stopped = False
        StopNotes(job.training, self._patience.terms).tell_of(
            job, lambda: self.stop_reason if self._stopped else None
        )
        # An evaluation in the middle of training calls this hook too, with a graph of its own.
        self._graph = tf.get_default_graph()

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        if session.graph is not self._graph:
            return
        super().after_create_session(session, coord)
        self._error: ValueError | None = None
        self._stopped = False
        self._poll()
        if self._agreement.start(session, self._step, self._wants_to_stop()):
            self._announce("This job has stopped early, and stays")
            if coord is not None:
                coord.request_stop()

    def _start(self, session: tf.Session) -> None:
        self._cadence.start(self._step())
        if self._reads_rows:
            name = self._patience.goal.metric
            self._window = Window([each for each in self._transport.metrics if each.name == name])
            super()._start(session)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        if run_context.session.graph is not self._graph:
            return None
        rows, flag = (
            super().before_run(run_context) if self._reads_rows else None,
            self._agreement.fetch,
        )
        return (
            rows
            if flag is None
            else tf.train.SessionRunArgs([flag, rows.fetches] if rows else flag)
        )

    def _on_row(self, row: Row) -> None:
        if self._agreement.decides:
            self._window.add(row.values)
            if self._cadence.due(row.step, row.time):
                # A ratio whose denominator was 0 has no value in this window.
                for value in self._window.take().values():
                    self._windows += row.step >= self._patience.min_steps
                    self._patience.observe(row.step, value)

    def _on_run_end(self) -> None:
        self._transport.catch_up(however_late=True)
        # The state is saved before this step's checkpoint, so that a kill loses no window.
        self._save()

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        if run_context.session.graph is not self._graph:
            return
        if self._evaluations is not None and self._cadence.due(self._step(), time.monotonic()):
            self._poll()
        if self._agreement.stops(self._wants_to_stop()):
            if self._step() >= (self._job.last_step or math.inf):
                return  # Training has come to its end anyway.
            if self._error is None and getattr(running_eval_spec(), "exporters", False):
                export_finally(self._job.savers)
            self._announce("Stopping early")
            run_context.request_stop()

    def end(self, session: tf.Session) -> None:
        if session.graph is not self._graph:
            return
        self._poll()  # The last checkpoint may have been evaluated since.
        if self._agreement.was_stopped():
            self._announce("Stopping early")
        super().end(session)
        if self._error is not None:
            raise self._error
        if self._stopped or not self._agreement.decides:
            return
        if self._evaluations is None:
            count = math.inf if self._resumed_patience else self._windows
            kind, advice = "windows", "give it a smaller every_n_steps and a state_dir"
        else:
            self._evaluations.warn_if_none()
            count = self._evaluations.count or math.inf
            kind, advice = "evaluations", "save checkpoints and evaluate more often"
        message = self._patience.out_of_reach(count, kind, advice)
        if message:
            self._once.warn(message, topic="reach")

    def _finish(self) -> None:
        if self._reads_rows:
            super()._finish()
        if self._state is not None:
            self._state.save(urgent=True)

    def _poll(self) -> None:
        if self._evaluations is not None:
            try:
                self._evaluations.poll()
            except ValueError as error:
                # `end` raises it, once the last checkpoint is saved and all workers have been told
                # to stop.
                self._error = error
            self._save()

    def _save(self) -> None:
        if self._state is not None:
            self._state.save(urgent=self._patience.ran_out)

    def _wants_to_stop(self) -> bool:
        return self._patience.ran_out or self._error is not None

    def _announce(self, what: str) -> None:
        if self._stopped or self._error is not None:
            return
        self._stopped, step = True, self._step()
        logger.info("%s at step %d: %s", what, step, self.stop_reason)
        self._job.training.note_stop()
        last_step = self._patience.progress.last_step
        if last_step is not None and last_step > step:
            logger.warning(
                "Early stopping has seen step %d, and this job is only at step %d. If it is a new "
                "run, give it a new eval_dir and state_dir.",
                *(last_step, step),
            )

    def _open_evaluations(self, job: Job) -> Evaluations:
        folder = self._eval_dir or (job.estimator and job.estimator.eval_dir())
        if folder is None:
            raise ValueError(
                "EarlyStoppingHook has nothing to watch outside an Estimator. Give it eval_dir, "
                "a folder of event files, or metrics."
            )
        whole_loss = None
        if (
            self._patience.goal.metric == "loss"
            and has_one_cores_loss(job.estimator)
            and is_inside(folder, job.estimator.model_dir)
            and os.path.basename(folder).startswith("eval")
        ):
            whole_loss = functools.partial(job.training.evaluation_loss, folder)
        return Evaluations(folder, self._patience, job.training.resume.is_abandoned, whole_loss)

    def _open_state(self, job: Job) -> StateFile | None:
        if self._state_dir is None:
            return None
        return StateFile(self._state_dir, self._patience, job.training.resume.is_abandoned)
