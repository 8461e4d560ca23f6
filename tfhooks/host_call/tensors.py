"""Checks and converts the values, or names of values, that users give a builder or a hook."""

from __future__ import annotations

import re
from typing import Any

import tensorflow.compat.v1 as tf

from tfhooks.graph.places import place_of
from tfhooks.graph.tensors import is_numbered, is_real, is_variable, named, near_matches
from tfhooks.job.job import Job


def as_real(name: str, value: Any) -> Any:
    """A tensor of real numbers or bools. A variable stays one, to be read after the update."""
    try:
        hint = {int: tf.int64, float: tf.float64}.get(type(value))
        tensor = value if is_variable(value) else tf.convert_to_tensor(value, dtype=hint)
    except (TypeError, ValueError):
        raise TypeError(f'"{name}" is {value!r}. Give a tensor, a variable or a number.') from None
    dtype = tensor.dtype.base_dtype
    if not is_real(dtype):
        raise TypeError(
            f'"{name}" has dtype {dtype.name}, but only real numbers and bools can be reported. '
            "Give a number that is computed from it."
        )
    return tensor


def as_scalar(name: str, value: Any) -> Any:
    tensor = as_real(name, value)
    if tensor.shape.ndims is not None and any(size != 1 for size in tensor.shape.as_list()):
        raise ValueError(
            f'"{name}" has shape {tensor.shape.as_list()}, but must be a scalar. Reduce it first, '
            "as with tf.reduce_mean, or add it as a histogram."
        )
    if tensor.shape.ndims is None and not is_variable(tensor):
        # The shape is known only at run time. TensorFlow's error will then quote this op's name.
        label = re.sub("[^A-Za-z0-9]", "_", name)
        return tf.reshape(tensor, [], name=f"tfhooks/{label}_must_be_a_scalar")
    return tensor


def read(value: Any, dtype: tf.DType) -> tf.Tensor:
    """A tensor, or a variable's value under the current control dependencies, as `dtype`."""
    if not is_variable(value):
        return tf.cast(value, dtype)
    if value.dtype == value.dtype.base_dtype:
        return tf.cast(value.read_value(), dtype)
    # The read of a reference variable is a mere Identity. A copy to another device does not wait
    # for its dependencies, and nor does a narrowing cast, which the optimiser moves in front of it.
    with tf.device(value.device):
        narrows = dtype.size < value.dtype.base_dtype.size
        return tf.cast(value.op.outputs[0] if narrows else value.read_value(), dtype)


def fetchable(name: str, given: Any, *, on_tpu: bool) -> Any:
    """A value, or the one of that name, if a session on the default graph can fetch it."""
    value = named(given) if isinstance(given, str) else given
    if value is None and given is not None:
        advice = "If it is inside the TPU loop, add it to a HostCallBuilder."
        raise ValueError(
            f'"{name}" asks for "{given}", which is not in the graph. '
            + (advice if on_tpu else near_matches(given))
        )
    graph = tf.get_default_graph()
    if is_variable(value) or not hasattr(value, "graph"):
        return value
    if value.graph is graph and graph.is_fetchable(value.op):
        return value
    if on_tpu:
        raise ValueError(
            f'"{name}" is computed inside the TPU loop and cannot be fetched. Add it to a '
            "HostCallBuilder and pass host_call=metrics.build(train_op)."
        )
    raise ValueError(
        f'"{name}" cannot be fetched: {value.name} is inside a loop, a conditional or a function, '
        "or belongs to another graph. Give a result of this call of model_fn."
    )


def say_where_from(label: str, given: str, value: Any, job: Job) -> None:
    """Shows the line that made a tensor which was picked by its name."""
    place = place_of(value)
    origin = f'"{label}" is {given}' + (f", from {place}: {place.source}" if place else "")
    if job.tpu and not is_variable(value) and is_numbered(value):
        job.once.warn(
            f"{origin}. On a TPU, TensorFlow may number such names differently. If that is not the "
            "line you mean, name the tensor with tf.identity."
        )
    else:
        job.once.explain(origin)
