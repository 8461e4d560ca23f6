"""What the result of `evaluate` does not tell: the whole batch's loss, and whether it read any."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import EVAL
from tfhooks.compat.estimator import model_fn_holder, with_arguments_of, with_tpu_spec_fields
from tfhooks.compat.graphs import in_tpu_loop
from tfhooks.compat.tpu import tpu_and_batch
from tfhooks.core.records import Row, scalars_in
from tfhooks.hooks.rows import RowHook
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.host_call.merge import merge_host_calls
from tfhooks.job.training import training_in


class BatchCounter(tf.train.SessionRunHook):
    """An evaluation whose input is empty raises no error, and gives a loss of 0."""

    has_read = False

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        self.has_read = True


def counted(
    estimator: Any, evaluate: Callable[[BatchCounter], Any], name: str | None = None
) -> tuple[Any, dict[str, float] | None]:
    """The result of `evaluate(a hook to add)`, and its `true_scalars` if it read an example."""
    counter = BatchCounter()
    result = evaluate(counter)
    return result, true_scalars(estimator, result, name) if counter.has_read else None


def looks_empty(numbers: Mapping[str, float]) -> bool:
    """For an evaluation that had no `BatchCounter`. A metric of no examples is 0 in TensorFlow."""
    return "loss" in numbers and not any(numbers.values())


def has_one_cores_loss(estimator: Any) -> bool:
    """Whether the `loss` that its `evaluate` returns is that of core 0 alone."""
    tpu, _ = tpu_and_batch(estimator, EVAL)
    return tpu is not None and tpu.cores > 1


def true_scalars(estimator: Any, result: Mapping[str, Any], name: str | None) -> dict[str, float]:
    """An evaluation's scalars, with the whole batch's loss, or with none if that is unknown."""
    numbers = scalars_in(result)
    if has_one_cores_loss(estimator):
        folder, step = estimator.eval_dir(name), int(result["global_step"])
        loss = training_in(estimator.model_dir).evaluation_loss(folder, step)
        numbers.pop("loss", None) if loss is None else numbers.update(loss=loss)
    return numbers


def measure_whole_loss(estimator: Any) -> None:
    """From now on, this Estimator's evaluations on several cores note the whole batch's loss."""
    owner, name = model_fn_holder(estimator)
    model_fn = getattr(owner, name)
    if has_one_cores_loss(estimator) and not hasattr(model_fn, "measures_whole_loss"):
        wrapper: Any = with_arguments_of(
            model_fn, lambda **given: with_whole_loss(model_fn(**given))
        )
        wrapper.measures_whole_loss = True
        setattr(owner, name, wrapper)


def with_whole_loss(spec: Any) -> Any:
    """Adds a host_call and a hook to the spec of an evaluation on a TPU."""
    hooks = list(getattr(spec, "evaluation_hooks", ()))
    if spec.mode != EVAL or not in_tpu_loop() or any(isinstance(h, _WholeLoss) for h in hooks):
        return spec
    metrics = HostCallBuilder()
    metrics.scalar("loss", tf.reduce_mean(spec.loss))
    host_call = merge_host_calls(getattr(spec, "host_call", None), metrics.build())
    hooks.append(_WholeLoss(metrics))
    return with_tpu_spec_fields(spec, host_call=host_call, evaluation_hooks=hooks)


class _WholeLoss(RowHook):
    def _start(self, session: tf.Session) -> None:
        self._total = 0.0
        super()._start(session)

    def _on_row(self, row: Row) -> None:
        self._total += float(row.values[self._transport.metrics[0].column])
        self._batches += 1

    def end(self, session: tf.Session) -> None:
        step, job = self._step(), self._job
        super().end(session)  # The last rows come now.
        if self._batches:
            folder = job.estimator.eval_dir(job.evaluation_name)
            job.training.note_evaluation_loss(folder, step, self._total / self._batches)
