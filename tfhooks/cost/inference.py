"""Works out an op's outputs from its inputs, so that a batch size reaches the whole graph.

TensorFlow's own shape functions and kernels do the work, an op at a time, in a scratch graph.
"""

from __future__ import annotations

import contextlib
from typing import Any, List, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import fold, op_signature, recorded_shapes
from tfhooks.cost.ops import Op, Shape, Value, as_shape, is_known, refined
from tfhooks.graph.nodes import dtypes_of

# Constants matter where they are shapes, axes or loop bounds, and those are short.
_LONGEST_CONSTANT = 64
_INTEGERS = {dtype.as_datatype_enum for dtype in (tf.int32, tf.int64, tf.bool)}
_FLOATS = {dtype.as_datatype_enum for dtype in (tf.float32, tf.float64)}
_MEASURES = {"Shape": tuple, "ShapeN": tuple, "Size": np.prod, "Rank": len}

_Outputs = List[Tuple[int, Shape, Any]]  # The dtype, shape and constant of each.


class Inference:
    """Remembers its answers, because models repeat their layers."""

    def __init__(self) -> None:
        self._answers: dict[Any, _Outputs] = {}
        self._scratch = tf.Graph()
        self._stand_ins: dict[Any, tf.Tensor] = {}

    def outputs(self, op: Op) -> list[Value]:
        if op.type == "Const":
            return [_constant(op)]
        attrs = op.node.attr
        question = (
            op.type,
            *[
                (name, attrs[name].SerializeToString())
                for name in sorted(attrs)
                if name != "_class"
            ],
            *map(_describe, op.inputs),
        )
        if question not in self._answers:
            self._answers[question] = self._infer(op)
        return [Value(op, *output) for output in self._answers[question]]

    def _infer(self, op: Op) -> _Outputs:
        shapes = [as_shape(shape) for shape in recorded_shapes(op.node)]
        signature = op_signature(op.type)
        if signature is None:
            return [(0, shape, None) for shape in shapes]
        dtypes = [dtype for arg in signature.output_arg for dtype in dtypes_of(op.attr, arg)]
        shapes += [None] * (len(dtypes) - len(shapes))
        constants = [None] * len(dtypes)
        foldable = (
            not signature.is_stateful
            and bool(op.inputs)
            and all(value.constant is not None for value in op.inputs)
        )
        if op.type in _MEASURES:
            constants = [_measure(op.type, v.shape, t) for v, t in zip(op.inputs, dtypes)]
        if foldable or not all(map(is_known, shapes)):
            # An op that TensorFlow will not rebuild keeps the shapes that were recorded for it.
            with contextlib.suppress(ValueError, TypeError, tf.errors.OpError):
                for i, tensor in enumerate(self._rebuild(op, dtypes).outputs):
                    if tensor.shape.ndims is not None:
                        shapes[i] = refined(shapes[i], tuple(tensor.shape.as_list()))
                    if foldable and _worth_keeping(dtypes[i], shapes[i]):
                        constants[i] = fold(tensor)
        return [
            (dtype, shape, None) if value is None else (dtype, np.shape(value), np.asarray(value))
            for dtype, shape, value in zip(dtypes, shapes, constants)
        ]

    def _rebuild(self, op: Op, dtypes: list[int]) -> tf.Operation:
        attrs = {name: op.node.attr[name] for name in op.node.attr if not name.startswith("_")}
        with self._scratch.as_default():
            inputs = [self._stand_in(value) for value in op.inputs]
            types = [tf.as_dtype(dtype) for dtype in dtypes]
            return self._scratch.create_op(op.type, inputs, types, name="op", attrs=attrs)

    def _stand_in(self, value: Value) -> tf.Tensor:
        key = _describe(value)
        if key not in self._stand_ins:
            if value.constant is None:
                self._stand_ins[key] = tf.placeholder(value.dtype, value.shape)
            else:
                self._stand_ins[key] = tf.constant(value.constant, value.dtype)
        return self._stand_ins[key]


def _describe(value: Value) -> tuple[int, Shape, bytes | None]:
    return value.dtype, value.shape, None if value.constant is None else value.constant.tobytes()


def _constant(op: Op) -> Value:
    tensor = op.attr("value").tensor
    shape = as_shape(tensor.tensor_shape)
    constant = tf.make_ndarray(tensor) if _worth_keeping(tensor.dtype, shape) else None
    return Value(op, tensor.dtype, shape, constant)


def _measure(op_type: str, shape: Any, dtype: int) -> Any:
    if shape is None or (op_type != "Rank" and not is_known(shape)):
        return None
    return np.array(_MEASURES[op_type](shape)).astype(tf.as_dtype(dtype).as_numpy_dtype)  # type: ignore[operator]


def _worth_keeping(dtype: int, shape: Any) -> bool:
    if dtype in _INTEGERS:
        return not is_known(shape) or np.prod(shape, dtype=float) <= _LONGEST_CONSTANT
    return dtype in _FLOATS and shape == ()
