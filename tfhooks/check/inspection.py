"""Finds faults in the input and the spec, and works around them so that the build can go on."""

from __future__ import annotations

import traceback
from typing import Any, Callable, Mapping

import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tfhooks.check.call import Call
from tfhooks.check.hooks import RUN_FIXES_IT, HookInspection
from tfhooks.compat.calls import EVAL, PREDICT, TRAIN
from tfhooks.compat.estimator import is_tpu_spec, with_arguments_of
from tfhooks.compat.graphs import is_outermost
from tfhooks.graph.places import place_in, place_of
from tfhooks.graph.tensors import plain_name
from tfhooks.job.job import job_of
from tfhooks.report.findings import Finding

SUMMARY_FIX = "Add the value to a tfhooks.HostCallBuilder, and pass that as the host_call."
_HOOKS_FIELDS = {TRAIN: "training_hooks", EVAL: "evaluation_hooks", PREDICT: "prediction_hooks"}


class Inspection:
    """Wraps the script's `input_fn` and `model_fn`. Their problems collect in `findings`."""

    def __init__(self, call: Call, hooks: HookInspection) -> None:
        self.findings: list[Finding] = []
        self._call = call
        self._hooks = hooks

    def input_fn(self) -> Callable[..., Any]:
        def inspected(**kwargs: Any) -> Any:
            data = self._call.input_fn(**kwargs)
            params = kwargs["params"]
            size = params["batch_size"] if isinstance(params, Mapping) else params.batch_size
            # TPUEstimator pads a prediction's last batch itself.
            is_dataset = isinstance(data, tf2.data.Dataset) and self._call.mode != PREDICT
            return self._with_static_batches(data, size) if is_dataset else data

        return with_arguments_of(self._call.input_fn, inspected)

    def wrap(self, model_fn: Callable[..., Any]) -> Callable[..., Any]:
        def inspected(**kwargs: Any) -> Any:
            spec = model_fn(**kwargs)
            if not hasattr(spec, "training_hooks"):  # TPUEstimator says what is wrong with it.
                return spec
            own = getattr(spec, _HOOKS_FIELDS[self._call.mode]) or ()
            self.findings += self._hooks.in_loop([*self._call.hooks, *own])
            if self._call.mode == TRAIN:
                self._look_at_summaries()
                # TensorFlow may refuse a graph with no sum across cores, so add an unused one.
                tf.tpu.cross_replica_sum(tf.zeros([]))
            if is_tpu_spec(spec) and spec.host_call:
                return spec._replace(host_call=self._checked_host_call(*spec.host_call))
            return spec

        return with_arguments_of(model_fn, inspected)

    def _with_static_batches(self, dataset: Any, size: int) -> Any:
        def lacks_size(part: Any) -> bool:
            is_dense = isinstance(part, (tf.Tensor, tf.TensorSpec))
            return is_dense and bool(part.shape.ndims) and part.shape.as_list()[0] is None

        def sized(part: Any) -> Any:
            shape = [size, *part.shape.as_list()[1:]] if lacks_size(part) else None
            return tf.ensure_shape(part, shape) if shape else part

        if not any(map(lacks_size, tf.nest.flatten(dataset.element_spec))):
            return dataset
        self._add(
            tf.data.experimental.to_variant(dataset),
            "The batches of this dataset have a dynamic shape: their size is not fixed.",
            'Use dataset.batch(params["batch_size"], drop_remainder=True).',
        )
        return dataset.map(
            lambda *parts: tf.nest.map_structure(sized, parts if len(parts) > 1 else parts[0])
        )

    def _look_at_summaries(self) -> None:
        for summary in tf.get_collection(tf.GraphKeys.SUMMARIES):
            if not is_outermost(summary):
                is_carried = summary.op.type in ("ScalarSummary", "HistogramSummary")
                self._add(
                    summary,
                    f'The v1 summary "{plain_name(summary.op.name)}" cannot run on a TPU.',
                    f"{SUMMARY_FIX} {RUN_FIXES_IT}" if is_carried else SUMMARY_FIX,
                )

    def _checked_host_call(self, function: Callable[..., Any], arguments: Any) -> Any:
        named = arguments if isinstance(arguments, Mapping) else dict(enumerate(arguments))
        tpu = job_of(self._call.estimator, self._call.mode).tpu
        is_joined = not (tpu and tpu.host_gets_one_core)
        faults = {key: _fault(value, is_joined) for key, value in named.items()}
        for key, fault in faults.items():
            if fault:
                self._add(named[key], f"The host_call's argument {key!r} {fault[0]}", fault[1])
        if any(faults.values()):
            tensors = [value for value in named.values() if isinstance(value, tf.Tensor)]
            # Keep the ops that compute the arguments, so that XLA still checks them.
            with tf.control_dependencies(tensors):
                return lambda _: [], [tf.identity(tf.zeros([1]))]

        def inspected(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                self.findings.append(_host_function_fault(error))
                return []

        return inspected, arguments

    def _add(self, tensor: Any, problem: str, fix: str) -> None:
        has_a_place = isinstance(getattr(tensor, "op", tensor), tf.Operation)
        finding = Finding(place_of(tensor) if has_a_place else None, problem, fix)
        if finding not in self.findings:  # An input_fn may be called for each core.
            self.findings.append(finding)


def has_broadcast_input(call: Call) -> bool:
    tpu = job_of(call.estimator, call.mode).tpu
    return tpu is not None and tpu.has_broadcast_input


def _fault(value: Any, is_joined: bool) -> tuple[str, str] | None:
    """What keeps a value from crossing the outfeed, and the fix."""
    if not hasattr(value, "dtype") or not isinstance(value.shape, tf.TensorShape):
        return (
            "is not a tensor.",
            "Remove it from the arguments, and let the host function take it from its closure.",
        )
    if value.dtype == tf.string:
        return (
            "is a string. A TPU cannot compute with strings.",
            "Send numbers, and turn them into text on the host.",
        )
    if value.shape.ndims == 0 and is_joined:
        return (
            "is a scalar (rank 0), but the cores' values are joined along axis 0.",
            "Send tf.reshape(value, [1]), and reduce it on the host; or use a HostCallBuilder.",
        )
    if not value.shape.is_fully_defined():
        return f"has the dynamic shape {value.shape}.", "Pad or reshape it to a fixed size."
    return None


def _host_function_fault(error: Exception) -> Finding:
    place = place_in(traceback.extract_tb(error.__traceback__))
    if "instead of tf.summary" in str(error):
        return Finding(
            place,
            "A v1 summary cannot run in a host_call.",
            "Use tfhooks.HostCallBuilder(logdir), or the summaries of tf.compat.v2.summary.",
        )
    return Finding(
        place,
        f"The host_call's function raised {type(error).__name__}: {error}",
        "On a TPU, each argument holds the values of all cores, joined along axis 0. Check that "
        "the function expects that shape.",
    )
