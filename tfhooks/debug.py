"""Prints from inside a graph or a `tf.function`.

A graph runs only the ops that its results need. So each helper returns a tensor for you to go on
with, and prints when that is computed. Values and gradients pass through unchanged.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Iterator

import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tfhooks.compat.graphs import in_tpu_loop
from tfhooks.core.arguments import whole_number

__all__ = ["print_checksum", "print_message", "print_shape", "print_static_shape", "print_tensor"]


def print_tensor(
    tensor: Any, label: str, *, prefix: str = "", summarize: int | None = None, trigger: Any = None
) -> Any:
    """Prints a tensor's value to stderr each time it is computed.

    Args:
        tensor: A tensor or variable. A sparse gradient is printed dense.
        label: What to call it.
        prefix: Text for the start of the line, such as a tag to search a log for.
        summarize: Print only this many entries at each end of each axis. By default, all.
        trigger: A tensor or op that is in use, for printing a `tensor` that is not. It may be a
            list or a dict of those. A variable whose trigger is an op is read after that op.

    Returns:
        `trigger` if given, otherwise `tensor`. The print runs only if you use the result.

    Example:
        logits = print_tensor(logits, "logits", summarize=3)
        loss = print_tensor(tf.argmax(logits, 1), "guesses", trigger=loss)
    """
    _refuse_on_tpu("print_tensor", label)
    entries = -1 if summarize is None else whole_number("summarize", summarize)
    heading = _heading(prefix, label)
    values = _values(tensor, label, trigger)
    if values.dtype.is_complex:  # tf.print shows a question mark for each of these.
        values = tf.as_string(values, shortest=True)
    elif values.dtype == tf.bfloat16:
        values = tf.cast(values, tf.float32)
    printed = tf.print(heading, values, summarize=entries)
    return _after(printed, tensor, trigger)


def print_shape(tensor: Any, label: str, *, prefix: str = "", trigger: Any = None) -> Any:
    """Prints the shape that a tensor has at run time. Arguments are as for `print_tensor`.

    Example:
        tokens = print_shape(tokens, "tokens")  # tokens: shape [32 117]
    """
    _refuse_on_tpu("print_shape", label)
    heading = _heading(prefix, label)
    with _as_a_tensor(tensor, label):
        shape = tf.shape(tensor)
    printed = tf.print(heading, "shape", shape, summarize=-1)
    return _after(printed, tensor, trigger)


def print_static_shape(tensor: Any, label: str, *, prefix: str = "", trigger: Any = None) -> Any:
    """Prints, once and now, what is known of a tensor's shape while the graph is built.

    It adds no op, so it also works inside a TPU loop. Arguments are as for `print_tensor`.

    Example:
        tokens = print_static_shape(tokens, "tokens")  # tokens: static shape [32, None]
    """
    heading = _heading(prefix, label)
    shape = getattr(tensor, "shape", None)
    if isinstance(tensor, tf.IndexedSlices) or not isinstance(shape, tf.TensorShape):
        shape = _values(tensor, label).shape
    sizes = "unknown" if shape.rank is None else shape.as_list()
    print(heading, "static shape", sizes, file=sys.stderr)
    return tensor if trigger is None else trigger


def print_message(tensor: Any, label: str, *, prefix: str = "", trigger: Any = None) -> Any:
    """Prints `label` alone, once `tensor` has been computed. Arguments are as for `print_tensor`.

    Example:
        encoded = print_message(encoded, "the encoder has finished")
    """
    _refuse_on_tpu("print_message", label)
    parts = tf.nest.flatten(tensor, expand_composites=True)
    with tf.control_dependencies([part for part in parts if _is_computed(part)]):
        printed = tf.print(_heading(prefix, label, end=""))
    return _after(printed, tensor, trigger)


def print_checksum(tensor: Any, label: str, *, prefix: str = "", trigger: Any = None) -> Any:
    """Prints the sum of each element times its position, from 1, to compare runs by one number.

    Unlike a plain sum, it changes when elements change places. Integers and booleans are summed
    in int64, which wraps around beyond 2**63. Floats of any width are summed in float64, and
    printed to 15 digits. Arguments are as for `print_tensor`.

    Example:
        kernel = print_checksum(kernel, "kernel")  # kernel: checksum 1520.25
    """
    _refuse_on_tpu("print_checksum", label)
    heading = _heading(prefix, label)
    values = tf.reshape(_values(tensor, label, trigger), [-1])
    dtype = values.dtype
    if not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        raise TypeError(f'print_checksum needs real numbers, and "{label}" is {dtype.name}.')
    wide = tf.float64 if dtype.is_floating else tf.int64
    positions = tf.cast(tf.range(tf.size(values, out_type=tf.int64)) + 1, wide)
    total = tf.reduce_sum(tf.cast(values, wide) * positions)
    digits = {"precision": 15, "shortest": True} if dtype.is_floating else {}  # tf.print rounds.
    line = tf.strings.join([heading, "checksum", tf.as_string(total, **digits)], " ")
    return _after(tf.print(line), tensor, trigger)


def _heading(prefix: str, label: str, end: str = ":") -> str:
    if not isinstance(label, str):
        raise TypeError(f"The tensor comes first, then its label, a str. The label was {label!r}.")
    return f"{prefix} {label}{end}" if prefix else f"{label}{end}"


def _values(tensor: Any, label: str, trigger: Any = None) -> tf.Tensor:
    if isinstance(tensor, tf2.Variable):  # The base of both kinds.
        # Read beside a train op, a variable is sometimes updated already and sometimes not.
        updates = [op for op in tf.nest.flatten(trigger) if isinstance(op, tf.Operation)]
        with tf.control_dependencies(updates):
            return tensor.read_value()
    with _as_a_tensor(tensor, label):
        return tf.convert_to_tensor(tensor)


@contextlib.contextmanager
def _as_a_tensor(tensor: Any, label: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = "None" if tensor is None else f"a {type(tensor).__name__}"
        raise TypeError(
            f'"{label}" is {kind}, which cannot be converted to a tensor. Print one tensor at a '
            "time. For a sparse or ragged tensor, print its .values."
        ) from error


def _after(printed: tf.Operation | None, tensor: Any, trigger: Any) -> Any:
    result = tensor if trigger is None else trigger
    if printed is None:  # Eager execution has printed already.
        return result
    with tf.control_dependencies([printed]):
        return tf.nest.map_structure(_copy, result, expand_composites=True)


def _copy(part: Any) -> Any:
    if isinstance(part, tf.Operation):
        return tf.group(part)
    return None if part is None else tf.identity(part)


def _is_computed(part: Any) -> bool:
    return isinstance(part, tf.Operation) or tf.is_tensor(part)


def _refuse_on_tpu(helper: str, label: str) -> None:
    if in_tpu_loop():
        raise ValueError(
            f'{helper} cannot print "{label}" inside the TPU loop, where printing does not '
            "compile. Add the value to a HostCallBuilder and pass "
            "host_call=metrics.build(train_op), or debug with use_tpu=False."
        )
