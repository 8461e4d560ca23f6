"""`instrument`: the `model_fn` around the user's."""

from __future__ import annotations

import functools
import threading
import time
from typing import Any, Mapping, Sequence

from tfhooks.compat.calls import EVAL, PREDICT, TRAIN
from tfhooks.compat.estimator import ModelFn, argument_names, is_training_spec, with_arguments_of
from tfhooks.compat.loading import noting_loads, with_loads_noted
from tfhooks.diagnosis.rule import Rule
from tfhooks.graph.gradients import Updates
from tfhooks.instrumentation.options import Options
from tfhooks.instrumentation.report import Call, for_evaluation, for_prediction, for_training
from tfhooks.instrumentation.values import by_name
from tfhooks.job.job import current_job
from tfhooks.job.training import training_in
from tfhooks.writers.base import Writers
from tfhooks.writers.delivery import as_writers

# While a wrapper calls its model_fn, `.options` collects those of the wrappers further in.
_inner = threading.local()
_EXTRA = ("mode", "config")  # Estimator passes these to a model_fn only if it asks for them.


def instrument(
    model_fn: ModelFn,
    *,
    every_n_steps: int | None = None,
    every_n_secs: float | None = None,
    writers: Writers = None,
    scalars: Mapping[str, str] | None = None,
    batch_size: int | None = None,
    nan_guard: bool = False,
    progress_bar: bool = False,
    grad_norm: bool = False,
    tokens: str | None = None,
    device: str | float | None = None,
    steps_per_epoch: float | None = None,
    total_steps: int | None = None,
    save_on_sigterm: bool = False,
    ignore: str | Sequence[str] = (),
    rules: Sequence[type[Rule]] = (),
) -> ModelFn:
    """A `model_fn` that reports its loss, learning rate, throughput, time budget and evaluations.

    The scalars of its stock `LoggingTensorHook`s, summaries and host_call go to the writers as
    well, on a TPU too. What cannot leave a TPU is left out, with a warning. All records and a
    `run.json` are also kept in `model_dir`, for `tfhooks report`. Predictions are untouched, and
    a `model_fn` that is instrumented twice reports once, to the writers of both, at the outer
    cadence.

    A `LoggingTensorHook`'s scalars keep its cadence, and on a TPU are the cores' mean. Its other
    tensors are printed as before, as is all that a subclass or a formatter prints, wherever they
    can be fetched. Summaries follow `save_summary_steps`, or `every_n_steps` if that is given and
    smaller.

    Args:
        model_fn: For an `Estimator` or a `TPUEstimator`.
        every_n_steps: The cadence of loss and throughput. By default, 100 steps.
        every_n_secs: The cadence in seconds instead.
        writers: Where records go. By default, the console.
        scalars: More to report: `{name: the name of a tensor or variable, or "FILE.py:LINE"}`.
        batch_size: The examples of one global step, where the inputs' first axis does not show it.
        nan_guard: Raise `NonFiniteError` once a reported value or a variable is not finite.
        progress_bar: Show a bar, if stderr is a terminal.
        grad_norm: Report the L2 norm of the loss's gradients, before any clipping. With gradient
            accumulation, it is the mean of the runs' norms.
        tokens: A feature whose non-zero entries are tokens, for `tokens_per_sec` and `padding`.
        device: A name such as "v3-8", or its peak FLOP/s, for `flops_per_sec` and `mfu`.
        steps_per_epoch: For `epoch` and each epoch's time.
        total_steps: Where a job that trains in rounds ends, for `eta_secs`, the bar and its status.
        save_on_sigterm: On SIGTERM, end the step or loop and save before ending by that signal.
        ignore: The kinds of finding not to look for.
        rules: Subclasses of `Rule`, for kinds of finding of your own.

    Example:
        model_fn = tfhooks.instrument(model_fn, every_n_steps=50, scalars={"lr": "learning_rate"})
    """
    if not callable(model_fn):
        raise TypeError(f"instrument takes a model_fn, not {model_fn!r}.")
    options = Options(
        as_writers(writers),
        every_n_steps=every_n_steps,
        every_n_secs=every_n_secs,
        scalars=scalars or {},
        batch_size=batch_size,
        nan_guard=nan_guard,
        progress_bar=progress_bar,
        grad_norm=grad_norm,
        tokens=tokens,
        device=device,
        steps_per_epoch=steps_per_epoch,
        total_steps=total_steps,
        save_on_sigterm=save_on_sigterm,
        ignore=[ignore] if isinstance(ignore, str) else list(ignore),
        rules=list(rules),
    )
    return wrap(model_fn, options)


def wrap(
    model_fn: ModelFn, options: Options, estimator: Any = None, stock_hooks: Sequence[Any] = ()
) -> ModelFn:
    """`stock_hooks` are treated as if the `model_fn` had returned them."""
    names = argument_names(model_fn)

    def instrumented(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args)), **kwargs}
        kwargs = {
            name: each for name, each in kwargs.items() if name in names or name not in _EXTRA
        }
        if hasattr(_inner, "options"):
            _inner.options.append(options)
            return model_fn(*args, **kwargs)
        mode, config = given.get("mode"), given.get("config")
        if config is not None and mode in (TRAIN, EVAL):
            options.process.note_model_fn(training_in(config.model_dir), mode)
        # The inputs are noted before the call, since a model_fn may take them out of their dict.
        inputs, updates = by_name(given.get("features"), given.get("labels")), Updates()
        _inner.options, began_at = [], time.perf_counter()
        try:
            with updates.noting(), noting_loads():
                spec = model_fn(*args, **kwargs)
        finally:
            merged = functools.reduce(Options.around, vars(_inner).pop("options"), options)
        if is_training_spec(spec):
            spec = spec._replace(training_hooks=(*stock_hooks, *spec.training_hooks))
            call = Call(with_loads_noted(spec), inputs, config, updates)
            return for_training(current_job(estimator, TRAIN), call, merged)
        if config is not None and mode == EVAL and hasattr(spec, "evaluation_hooks"):
            call = Call(spec, inputs, config, updates)
            return for_evaluation(current_job(estimator, EVAL), call, merged)
        if config is not None and mode == PREDICT and hasattr(spec, "prediction_hooks"):
            call = Call(spec, inputs, config, updates)
            return for_prediction(current_job(estimator, PREDICT), call, merged, began_at)
        return spec

    return with_arguments_of(model_fn, instrumented, *_EXTRA)
