"""The shapes that a running job's batches have, where its graph leaves them open."""

from __future__ import annotations

import itertools

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import is_outermost
from tfhooks.cost.inputs import READERS, Shapes
from tfhooks.graph.ancestors import reach


class LiveShapes:
    """Fetch `sizes` together with the loss, and give its value to `receive`.

    It measures only what the loss is computed from, so the job reads no batch for its sake.
    `sizes` is None if there is nothing to measure.
    """

    def __init__(self, loss: tf.Tensor) -> None:
        needed = [op for op in reach([loss.op], _always_needed_by) if is_outermost(op)]
        readers = [op for op in needed if READERS.match(op.type) and _is_open(op)]
        inputs = [each for op in readers for each in op.outputs]
        self._varies = list(map(_varies, inputs))
        # A model that removes its padding does so with a `Where`, whose size depends on the data.
        picked = [op.outputs[0] for op in needed if op.type == "Where" and _is_open(op)]
        self._tensors = [*inputs, *picked]
        self.sizes = _sizes_of(self._tensors) if readers else None

    def receive(self, step: int, sizes: np.ndarray) -> None:
        numbers = iter(sizes.astype(int).tolist())
        self._newest = [tuple(itertools.islice(numbers, t.shape.ndims)) for t in self._tensors]

    def by_op(self) -> Shapes:
        shapes: dict[str, list[tuple[int, ...]]] = {}
        for tensor, shape in zip(self._tensors, self._newest):
            shapes.setdefault(tensor.op.name, []).append(shape)
        return shapes

    def of_inputs(self) -> list[tuple[int, ...]]:
        """The newest shapes of the inputs that vary and are used."""
        return [shape for shape, varies in zip(self._newest, self._varies) if varies]


def length_ratio(shapes: list[tuple[int, ...]], others: list[tuple[int, ...]]) -> float:
    """The largest factor by which two batches differ in an axis after the first.

    >>> length_ratio([(8, 10), (8, 30)], [(2, 20), (2, 20)])
    2.0
    """
    pairs = (pair for one, other in zip(shapes, others) for pair in zip(one[1:], other[1:]))
    return max((max(*pair, 1) / max(min(pair), 1) for pair in pairs), default=1.0)


def _always_needed_by(op: tf.Operation) -> list[tf.Operation]:
    """A hook may feed a placeholder, and then its default is not computed."""
    return [] if op.type == "PlaceholderWithDefault" else [each.op for each in op.inputs]


def _is_open(op: tf.Operation) -> bool:
    has_ranks = all(each.shape.ndims is not None for each in op.outputs)
    return has_ranks and any(map(_varies, op.outputs))


def _varies(tensor: tf.Tensor) -> bool:
    return not tensor.shape.is_fully_defined() and bool(tensor.consumers())


def _sizes_of(tensors: list[tf.Tensor]) -> tf.Tensor:
    shapes = []
    with tf.name_scope("tfhooks/shapes"):
        for tensor in tensors:
            with tf.device(tensor.device):
                shapes.append(tf.shape(tensor))
        return tf.cast(tf.concat(shapes, axis=0), tf.float64)
