"""Adds to a `model_fn`'s spec the hooks and the host_call that report on it."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Mapping, NamedTuple, TypeVar

import tensorflow.compat.v1 as tf

from tfhooks.compat.estimator import is_tpu_spec, loss_reduction, with_tpu_spec_fields
from tfhooks.compat.graphs import keeping_later_seeds
from tfhooks.core.log import stderr_is_a_terminal
from tfhooks.diagnosis.checkpoints import WeightSourcesHook
from tfhooks.diagnosis.hook import RulesHook
from tfhooks.diagnosis.kinds import rules_for
from tfhooks.diagnosis.rule import Model
from tfhooks.files import RECORDS_FILE
from tfhooks.graph.gradients import Updates, skips_overflows
from tfhooks.graph.tensors import is_scalar
from tfhooks.hooks.evaluation import with_whole_loss
from tfhooks.hooks.logging import LoggingHook
from tfhooks.hooks.nan_guard import NanGuardHook
from tfhooks.hooks.prediction_time import PredictionTimeHook
from tfhooks.hooks.progress_bar import ProgressBarHook
from tfhooks.hooks.rule_rows import RuleRowsHook
from tfhooks.hooks.save_on_sigterm import SaveOnSigterm
from tfhooks.host_call.builder import HostCallBuilder, add_count
from tfhooks.host_call.merge import merge_host_calls, users_calls
from tfhooks.instrumentation.batches import Batch, evaluated_batch, find_batch
from tfhooks.instrumentation.gradient_norm import gradient_norm
from tfhooks.instrumentation.hooks import (
    CountingProgressBarHook,
    CountingThroughputHook,
    EvaluationRecordHook,
    RunBudgetHook,
)
from tfhooks.instrumentation.optimizers import learning_rates
from tfhooks.instrumentation.options import Options
from tfhooks.instrumentation.stock_hooks import take_over_logging
from tfhooks.instrumentation.summaries import take_over_summaries
from tfhooks.instrumentation.takeover import Takeover
from tfhooks.instrumentation.values import (
    RequestError,
    host_call_scalars,
    keras_ratios,
    requested_scalar,
    token_counts,
)
from tfhooks.job.job import Job
from tfhooks.job.training import training_in
from tfhooks.writers.base import distinct

Found = TypeVar("Found")


class Call(NamedTuple):
    """What a `model_fn` was given, and what it made. `config` is None outside an Estimator."""

    spec: Any
    inputs: Mapping[str, Any]
    config: Any
    updates: Updates


@keeping_later_seeds()
def for_evaluation(job: Job, call: Call, options: Options) -> Any:
    options = _with_own_records(call, options)
    record = EvaluationRecordHook(options, evaluated_batch(job, call.inputs, call.spec.loss))
    hooks = (*call.spec.evaluation_hooks, record, _rules(job, call, options))
    return with_whole_loss(call.spec._replace(evaluation_hooks=hooks))


def for_prediction(job: Job, call: Call, options: Options, began_at: float) -> Any:
    """The rules watch a prediction only if it may have no weights to restore."""
    hooks: list[Any] = [PredictionTimeHook(began_at)] * options.process.has_trained
    if not tf.train.latest_checkpoint(call.config.model_dir):
        hooks.append(_rules(job, call, options))
    if not hooks:
        return call.spec
    return call.spec._replace(prediction_hooks=(*call.spec.prediction_hooks, *hooks))


@keeping_later_seeds()
def for_training(job: Job, call: Call, options: Options) -> Any:
    options = _with_own_records(call, options)
    scalars = {
        name: requested(job, options, requested_scalar, name, wanted, job)
        for name, wanted in options.scalars.items()
    }
    tokens = options.tokens and requested(job, options, token_counts, options.tokens, call.inputs)
    options.process.has_trained = True
    takeover, metrics = Takeover(job, call.spec, options), HostCallBuilder()
    rules = _rules(job, call, options, metrics=metrics, reported=takeover.reported)
    try:
        found = {name: value for name, value in scalars.items() if value is not None}
        return _with_rows(takeover, metrics, call, found, tokens, rules)
    except Exception as error:  # A model_fn that works without tfhooks must also work with it.
        job.once.warn(
            "Only the Estimator's own loss and the rate are reported, from each run of the "
            f"session. The rest failed with {type(error).__name__}: {error}"
        )
        hooks = [
            LoggingHook(writers=options.writers, **options.cadence),
            CountingThroughputHook(None, Batch(job.global_batch), options),
            RunBudgetHook(None, options),
            rules,
            *[SaveOnSigterm()] * options.save_on_sigterm,
        ]
        return call.spec._replace(training_hooks=(*call.spec.training_hooks, *hooks))


def _rules(job: Job, call: Call, options: Options, **more: Any) -> RulesHook:
    rules = rules_for(options.rules, options.ignore, options.process.once)
    return RulesHook(rules, Model(call.spec, call.inputs, call.updates, job, **more))


def _with_own_records(call: Call, options: Options) -> Options:
    """Adds the file in `model_dir` that `tfhooks report` reads."""
    if call.config is None:
        return options
    records = training_in(call.config.model_dir).own_writer(RECORDS_FILE)
    return dataclasses.replace(options, writers=distinct([*options.writers, records]))


def requested(
    job: Job, options: Options, find: Callable[..., Found], *arguments: Any
) -> Found | None:
    """A wrong name is an error before the first step, but must not end a job's second phase."""
    try:
        return find(*arguments)
    except RequestError as error:
        if not options.process.has_trained:
            raise
        job.once.warn(str(error))
        return None


def _with_rows(
    takeover: Takeover,
    metrics: HostCallBuilder,
    call: Call,
    scalars: dict[str, Any],
    tokens: Any,
    rules: RulesHook,
) -> Any:
    job, spec, options = takeover.job, call.spec, takeover.options
    if takeover.on_tpu and job.tpu is None:
        raise NotImplementedError("On a TPU, only TPUEstimator has a host_call.")
    chief_hooks = take_over_logging(getattr(spec, "training_chief_hooks", ()), takeover)
    hooks = take_over_logging(spec.training_hooks, takeover)

    loss = spec.loss if is_scalar(spec.loss) else tf.reduce_mean(spec.loss)
    loss_name = takeover.claim(
        "mean_loss" if "loss" in takeover.reported else "loss", loss, "logged"
    )
    metrics.scalar(loss_name, loss, reduce="mean" if takeover.on_tpu else loss_reduction())
    claimed = {takeover.claim(name, value, "scalars"): value for name, value in scalars.items()}
    metrics.scalars({name: value for name, value in claimed.items() if name != loss_name})

    on_console = set(takeover.reported)
    if takeover.on_tpu:  # TPUEstimator has one process, and refuses hooks for a chief.
        hooks += chief_hooks
    if call.config is not None:
        hooks = take_over_summaries(hooks, call.config, takeover)
    rates = _if_possible(takeover, "Learning rates", learning_rates, call.updates, takeover)
    _add_defaults(metrics, takeover, call, tokens, rates, on_console)
    model = Model(spec, call.inputs, call.updates, job)
    rule_rows = RuleRowsHook(metrics, rules, model, list(rates.values()))
    batch = Batch() if options.batch_size else find_batch(job, list(call.inputs.values()))
    if batch.tensor is not None:
        add_count(metrics, "examples", batch.tensor)
    takeover.build(metrics)

    has_bar = any(isinstance(hook, ProgressBarHook) for hook in hooks)
    hooks += [
        LoggingHook(metrics, writers=options.writers, **options.cadence),
        CountingThroughputHook(metrics, batch, options, set(takeover.reported)),
        RunBudgetHook(metrics, options),
        *takeover.hooks,
        WeightSourcesHook(),
        rules,
        *[rule_rows] * rule_rows.is_needed,
    ]
    if options.nan_guard:
        hooks.append(NanGuardHook(metrics))
    if options.progress_bar and stderr_is_a_terminal() and not has_bar:
        hooks.append(CountingProgressBarHook(metrics, options))
    if options.save_on_sigterm:
        hooks.append(SaveOnSigterm())

    if takeover.on_tpu:
        host_call = merge_host_calls(getattr(spec, "host_call", None), *takeover.host_calls)
        return with_tpu_spec_fields(spec, training_hooks=hooks, host_call=host_call)
    if is_tpu_spec(spec):
        return spec._replace(training_hooks=tuple(hooks))
    return spec._replace(training_hooks=tuple(hooks), training_chief_hooks=tuple(chief_hooks))


def _add_defaults(
    metrics: HostCallBuilder,
    takeover: Takeover,
    call: Call,
    tokens: Any,
    rates: Mapping[str, Any],
    on_console: set[str],
) -> None:
    """The values that have no name from the user. They come last, so that they displace none."""

    def add(name: str, value: Any, prefix: str, **how: str) -> None:
        name = takeover.claim(name, value, prefix)
        if name not in on_console:
            on_console.add(name)
            metrics.scalar(name, value, **how)

    for tag, (value, reduce) in _if_possible(
        takeover, "The host_call's scalars", _written, call
    ).items():
        add(tag, value, "summaries", reduce=reduce, window="last")
    for name, terms in _if_possible(
        takeover, "Keras's metrics", keras_ratios, call.spec, takeover
    ).items():
        metrics.ratio(takeover.claim(name, terms, "keras"), *terms)
    for name, rate in rates.items():
        add(name, rate, "tfhooks", reduce="first", window="last")
    if takeover.options.grad_norm:
        norm = gradient_norm(call.updates, takeover, call.spec.loss)
        if norm is not None and skips_overflows(call.updates, takeover.step_ops):
            takeover.job.once.explain("grad_norm leaves out the steps that loss scaling skips.")
            counts = tf.is_finite(norm)
            name = takeover.claim("grad_norm", norm, "tfhooks")
            metrics.ratio(name, tf.where(counts, norm, 0.0), counts)
        elif norm is not None:
            add("grad_norm", norm, "tfhooks", reduce="first")
    if tokens:
        nonzero, entries = tokens
        add_count(metrics, "tokens", nonzero)
        metrics.ratio(takeover.claim("padding", tokens, "tfhooks"), entries - nonzero, entries)


def _written(call: Call) -> dict[str, tuple[Any, str]]:
    parts = users_calls(getattr(call.spec, "host_call", None))
    return {tag: found for part in parts for tag, found in host_call_scalars(*part).items()}


def _if_possible(takeover: Takeover, what: str, find: Callable[..., Any], *arguments: Any) -> Any:
    """Looks for a default value. If the search fails, only that value is left out."""
    try:
        return find(*arguments)
    except Exception as error:
        takeover.job.once.explain(f"{what} are left out: {type(error).__name__}: {error}")
        return {}
