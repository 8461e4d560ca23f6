"""The hooks that report on a `MonitoredTrainingSession` which no Estimator has made."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from typing import Any, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat.session import Tap
from tfhooks.core.log import stderr_is_a_terminal
from tfhooks.core.patching import wrapped_method
from tfhooks.files import RECORDS_FILE
from tfhooks.graph.ancestors import needed_by, needed_despite
from tfhooks.graph.gradients import Updates
from tfhooks.graph.places import place_of
from tfhooks.graph.tensors import is_variable
from tfhooks.graph.train_op import find_loss, find_train_ops
from tfhooks.hooks.logging import LoggingHook
from tfhooks.hooks.nan_guard import NanGuardHook
from tfhooks.hooks.save_on_sigterm import SaveOnSigterm
from tfhooks.host_call.builder import HostCallBuilder, add_count
from tfhooks.instrumentation.batches import Batch, find_batch
from tfhooks.instrumentation.hooks import (
    CountingProgressBarHook,
    CountingThroughputHook,
    RunBudgetHook,
)
from tfhooks.instrumentation.optimizers import learning_rates
from tfhooks.instrumentation.options import Options
from tfhooks.instrumentation.report import requested
from tfhooks.instrumentation.takeover import Takeover, has_an_effect
from tfhooks.instrumentation.values import RequestError, requested_scalar
from tfhooks.job.job import Job
from tfhooks.writers.base import distinct

_REMEMBERED_FEEDS = 64


class _Step(NamedTuple):
    """What `Takeover` needs of an `EstimatorSpec`."""

    train_op: tf.Operation
    loss: tf.Operation


def for_session(job: Job, own_hooks: Sequence[Any], options: Options) -> list[Any]:
    """The hooks to add after the script's own. None are for a graph that cannot take a step."""
    train_ops = find_train_ops(own_hooks)
    if not train_ops:
        return []
    if job.training.model_dir:
        records = job.training.own_writer(RECORDS_FILE)
        options = dataclasses.replace(options, writers=distinct([*options.writers, records]))
    steps = [Takeover(job, _Step(op, op), options) for op in train_ops]
    scalars = _requested_scalars(job, options, steps)

    # With several train ops, as a GAN has, no one of them comes at every step.
    the_step, batch = steps[0] if len(steps) == 1 else None, Batch()
    builders = {step: HostCallBuilder() for step in steps if scalars[step] or step is the_step}
    if the_step is not None:
        scalars[the_step].update(_loss_of(the_step))
        batch = _batch_of(the_step)
        if batch.tensor is not None:
            add_count(builders[the_step], "examples", batch.tensor)
    if not any("loss" in each for each in scalars.values()):
        job.once.explain(
            "No loss is reported, since the graph does not show for sure which tensor that is. "
            "Name it with --scalar loss=TENSOR, or loss=FILE.py:LINE."
        )
    hooks: list[Any] = []
    for step, builder in builders.items():
        builder.scalars(scalars[step])
        if step is the_step:
            builder.scalars(_rates_of(step), window="last")
        step.build(builder)
        hooks.append(_Logging(builder, options))
    metrics = builders[the_step] if the_step else None
    hooks += [CountingThroughputHook(metrics, batch, options), RunBudgetHook(metrics, options)]
    if options.nan_guard:
        hooks += [NanGuardHook(each) for each in builders.values()] or [NanGuardHook({})]
    if options.progress_bar and stderr_is_a_terminal():
        hooks.append(CountingProgressBarHook(metrics, options))
    return [*hooks, *[SaveOnSigterm()] * options.save_on_sigterm]


def _requested_scalars(
    job: Job, options: Options, steps: list[Takeover]
) -> dict[Takeover, dict[str, Any]]:
    scalars: dict[Takeover, dict[str, Any]] = {step: {} for step in steps}
    for name, wanted in options.scalars.items():
        step, value = requested(job, options, _with_its_step, name, wanted, steps) or (None, None)
        if step is not None:
            scalars[step][step.claim(name, value, "scalars")] = value
    options.process.has_trained = True
    return scalars


def _with_its_step(name: str, wanted: str, steps: list[Takeover]) -> tuple[Takeover, Any]:
    """A scalar, and the train op beside which it costs the fewest ops and changes nothing."""
    value = requested_scalar(name, wanted, steps[0].job)
    nearest = sorted(steps, key=lambda step: len(needed_by([value], step.step_ops)))
    for step in nearest:
        if _obstacle(step, value) is None:
            return step, value
    raise RequestError(
        f'"{name}" cannot be reported: "{wanted}" {_obstacle(nearest[0], value)}, which the step '
        "does not run. Name a tensor that is computed from the step's own input."
    )


def _obstacle(step: Takeover, value: Any) -> str | None:
    """Unlike an Estimator, a script may run a random op that is outside the step."""
    ops = () if is_variable(value) else needed_by([value], step.step_ops)
    kind = min((op.type for op in ops if _draws(op)), default=None)
    return step.obstacle(value) or (kind and f"needs the op {kind}")


def _loss_of(step: Takeover) -> dict[str, Any]:
    loss = None if "loss" in step.reported else find_loss(step.step_ops)
    if loss is None or _obstacle(step, loss):
        return {}
    where = f", made at {place_of(loss.op)}" if place_of(loss.op) else ""
    step.job.once.explain(f'loss is the one tensor that is differentiated: "{loss.name}"{where}.')
    return {"loss": loss}


def _rates_of(step: Takeover) -> dict[str, Any]:
    rates = learning_rates(Updates(), step)
    return {name: rate for name, rate in rates.items() if name not in step.reported}


def _batch_of(step: Takeover) -> Batch:
    reads = [op for op in step.step_ops if op.type == "IteratorGetNext"]
    if step.options.batch_size:
        return Batch()
    if len(reads) == 1:
        return find_batch(step.job, list(reads[0].outputs))
    step.job.once.explain("For examples_per_sec, give --batch-size.")
    return Batch()


class _Logging(LoggingHook):
    """It comes first, and so fetches the rows for all, except in a run that they could harm."""

    _budget_name = "LoggingHook"

    def __init__(self, metrics: HostCallBuilder, options: Options) -> None:
        super().__init__(metrics, writers=options.writers, **options.cadence)
        self._thread: int | None = None
        self._rows: Tap | None = None
        self._patches = contextlib.ExitStack()
        self._hidden_input = functools.lru_cache(_REMEMBERED_FEEDS)(self._find_hidden_input)

    def begin(self) -> None:
        super().begin()
        self._job.events.during(self._patches)

    def _start(self, session: tf.Session) -> None:
        self._patches.close()
        self._patches.enter_context(wrapped_method(session, "run", self._run))
        super()._start(session)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        request = super().before_run(run_context)
        if request is None:
            return None
        self._thread = self._thread or threading.get_ident()
        if self._thread != threading.get_ident():
            self._job.once.warn(
                "Several threads train in this session. The steps and their rate are all threads', "
                "and the other numbers are those of one."
            )
            return None
        self._rows = request.fetches
        return request

    def _run(self, run: Any, fetches: Any, feed_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
        """`before_run` is shown only the script's feeds, and not those of its hooks."""
        if feed_dict and type(fetches) is dict and any(v is self._rows for v in fetches.values()):
            hidden = self._hidden_input(tuple(feed_dict))
            if hidden is not None:
                self._job.once.warn(
                    f'A run is not reported if its feeds take the place of "{hidden}", because a '
                    "report would run that op although the script does not.",
                    topic="feed",
                )
                fetches = {key: each for key, each in fetches.items() if each is not self._rows}
        return run(fetches, feed_dict, *args, **kwargs)

    def _find_hidden_input(self, feeds: tuple[Any, ...]) -> str | None:
        """An op of the step that these feeds cut off, and that a row would run all the same."""
        assert self._rows is not None
        train_op = self._transport.train_op
        keys = tf.nest.flatten(feeds, expand_composites=True)
        fed = [train_op.graph.as_graph_element(key) for key in keys]
        cut_off = needed_by([train_op]) - needed_despite(fed, [train_op])
        revived = cut_off & needed_despite(fed, self._rows.fetches)
        return min(
            (op.name for op in revived if has_an_effect(op.type) or _draws(op)), default=None
        )


def _draws(op: tf.Operation) -> bool:
    """Whether this random op has a seed, so that one more run would change its later numbers."""
    attributes = op.node_def.attr
    return any(name in attributes and attributes[name].i for name in ("seed", "seed2"))
