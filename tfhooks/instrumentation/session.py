"""The hooks that report on a `MonitoredTrainingSession` which no Estimator has made."""

from __future__ import annotations

import dataclasses
import threading
from typing import Any, Mapping, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.core.log import stderr_is_a_terminal
from tfhooks.files import RECORDS_FILE
from tfhooks.graph.ancestors import needed_by
from tfhooks.graph.gradients import Updates
from tfhooks.graph.places import place_of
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
        scalars[the_step].update(_defaults(the_step))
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
    """A scalar, and the first train op beside which it needs no feed and takes no batch."""
    value = requested_scalar(name, wanted, steps[0].job)
    for step in steps:
        if step.obstacle(value) is None:
            return step, value
    raise RequestError(
        f'"{name}" cannot be reported: "{wanted}" {steps[0].obstacle(value)}, which the step does '
        "not run. Name a tensor that is computed from the step's own input."
    )


def _defaults(step: Takeover) -> dict[str, Any]:
    found: dict[str, Any] = {}
    loss = None if "loss" in step.reported else find_loss(step.step_ops)
    if loss is not None and step.obstacle(loss) is None:
        found["loss"] = loss
        where = f", made at {place_of(loss.op)}" if place_of(loss.op) else ""
        step.job.once.explain(
            f'loss is the one tensor that is differentiated: "{loss.name}"{where}.'
        )
    found.update(learning_rates(Updates(), step))
    return {name: value for name, value in found.items() if name not in step.reported}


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
        self._hides_an_input: dict[str, bool] = {}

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
        fed = self._fed_in_the_middle(run_context.original_args.feed_dict or {})
        if fed is not None:
            self._job.once.warn(
                f'The runs that feed "{fed}" are not reported. That tensor is computed from an '
                "input, which a report might read or ask for although the script does not.",
                topic="feed",
            )
            return None
        return request

    def _fed_in_the_middle(self, feeds: Mapping[Any, Any]) -> str | None:
        graph = self._transport.train_op.graph
        for fed in tf.nest.flatten(list(feeds), expand_composites=True):
            name = getattr(fed, "name", fed)
            if name not in self._hides_an_input:
                op = graph.as_graph_element(fed).op
                self._hides_an_input[name] = op.type != "Placeholder" and any(
                    has_an_effect(each.type) for each in needed_by([op])
                )
            if self._hides_an_input[name]:
                return name
        return None
