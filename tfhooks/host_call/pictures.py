"""Histograms and images: made small on the device, and joined across cores on the host."""

from __future__ import annotations

import abc
from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import in_tpu_loop
from tfhooks.graph.tensors import is_variable
from tfhooks.host_call.tensors import read

MAX_HISTOGRAM_VALUES = 2**30
MAX_IMAGE_VALUES = 2**22

_BUCKETS = 65
_SMALL_TENSOR, _SLICES = 2**16, 32
_LARGEST = float(np.finfo(np.float32).max)


class Picture(abc.ABC):
    """A value that crosses the outfeed as `size` floats from each core."""

    size: int

    def __init__(self, name: str, value: Any) -> None:
        self.name, self._value = name, value

    @abc.abstractmethod
    def pack(self) -> tf.Tensor: ...

    def summary(self, tag: str, cores: tf.Tensor) -> tf.Tensor:
        """A serialised `Summary` of what all cores packed."""
        # Every core holds the same variable, which must count once.
        return self._summary(tag, cores[:1] if is_variable(self._value) else cores)

    @abc.abstractmethod
    def _summary(self, tag: str, cores: tf.Tensor) -> tf.Tensor: ...


class Histogram(Picture):
    """Up to 65 even buckets, the same however the values are split among the cores.

    A bucket's width is a power of two and its edges are multiples of that. So each narrow bucket
    of one core lies within one of the wider buckets that the values of all cores need.
    """

    size = 2 + _BUCKETS

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(name, value)
        if (value.shape.num_elements() or 0) > MAX_HISTOGRAM_VALUES:
            raise ValueError(
                f'"{name}" has shape {value.shape}, past the limit of {MAX_HISTOGRAM_VALUES:,} '
                "values in a histogram. Give a slice of it."
            )

    def pack(self) -> tf.Tensor:
        tensor = read(self._value, self._value.dtype.base_dtype)

        def widen(bounds: tf.Tensor, values: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
            low = tf.reduce_min(tf.where_v2(counts, values, _LARGEST))
            high = tf.reduce_max(tf.where_v2(counts, values, -_LARGEST))
            return tf.stack([tf.minimum(bounds[0], low), tf.maximum(bounds[1], high)])

        def count(totals: tf.Tensor, values: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
            buckets = _bucket_of(tf.where_v2(counts, values, low), low, _bucket_width(low, high))
            # XLA cannot compile tf.histogram_fixed_width.
            return totals + tf.unsorted_segment_sum(tf.cast(counts, tf.int32), buckets, _BUCKETS)

        low, high = tf.unstack(_fold_slices(widen, tf.constant([_LARGEST, -_LARGEST]), tensor))
        totals = _fold_slices(count, tf.zeros([_BUCKETS], tf.int32), tensor)
        return tf.concat([[low, high], tf.cast(totals, tf.float32)], axis=0)

    def _summary(self, tag: str, cores: tf.Tensor) -> tf.Tensor:
        lows, highs, counts = cores[:, :1], cores[:, 1:2], tf.cast(cores[:, 2:], tf.float64)
        low, high = tf.reduce_min(lows), tf.reduce_max(highs)
        width = _bucket_width(low, high)
        buckets = _bucket_of(_left_edges(lows, _bucket_width(lows, highs)), low, width)
        totals = tf.unsorted_segment_sum(counts, buckets, _BUCKETS)
        lefts = _left_edges(low, width)
        edges = tf.stack([tf.maximum(lefts, low), tf.minimum(lefts + width, high)], axis=1)
        table = tf.concat([tf.cast(edges, tf.float64), totals[:, None]], axis=1)
        in_use = tf.where_v2(low <= high, _bucket_of(high, low, width) + 1, 0)
        metadata = tf.SummaryMetadata(plugin_data={"plugin_name": "histograms"}).SerializeToString()
        return tf.raw_ops.TensorSummaryV2(
            tag=tag, tensor=table[:in_use], serialized_summary_metadata=metadata
        )


def _as_float32(tensor: tf.Tensor) -> tf.Tensor:
    """Automatic mixed precision spreads float16 to neighbouring ops, but not through a float64."""
    return tf.cast(tensor if in_tpu_loop() else tf.cast(tensor, tf.float64), tf.float32)


def _fold_slices(add: Callable[..., tf.Tensor], start: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """Calls `add(the result so far, float32 values, which of them count)` for all finite values.

    A large tensor goes in slices, one at a time, so that their copies take little memory.
    """

    def add_slice(so_far: tf.Tensor, part: tf.Tensor, is_new: Any = True) -> tf.Tensor:
        values = _as_float32(part)
        counts = tf.logical_and(tf.is_finite(values), is_new)
        return add(so_far, tf.reshape(values, [-1]), tf.reshape(counts, [-1]))

    sizes = [size or 1 for size in tensor.shape.as_list()] if tensor.shape.ndims else []
    if np.prod(sizes, dtype=float) <= _SMALL_TENSOR:
        return add_slice(start, tensor)
    axis = int(np.argmax(sizes))
    length = -(-sizes[axis] // _SLICES)
    trips, others = -(-sizes[axis] // length), len(sizes) - 1 - axis

    def body(trip: tf.Tensor, so_far: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        first = tf.minimum(trip * length, sizes[axis] - length)  # The last overlaps the one before.
        begin, size = [0] * len(sizes), [each or -1 for each in tensor.shape.as_list()]
        begin[axis], size[axis] = first, length
        is_new = tf.reshape(first + tf.range(length) >= trip * length, [length] + [1] * others)
        return trip + 1, add_slice(so_far, tf.slice(tensor, begin, size), is_new)

    options = {"parallel_iterations": 1, "maximum_iterations": trips, "back_prop": False}
    return tf.while_loop(lambda trip, _: trip < trips, body, (0, start), **options)[1]


def _bucket_width(low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    """The power of two that covers the range in 32 to 64 steps, as far as float32 resolves it."""
    finest = tf.maximum(tf.maximum(high, -low) * 2.0**-20, 2.0**-100)
    width = tf.maximum(high / 32 - low / 32, finest)
    exponent_bits = tf.bitwise.bitwise_and(tf.bitcast(width, tf.int32), 0x7F800000)
    return tf.bitcast(exponent_bits, tf.float32)


def _bucket_of(values: tf.Tensor, low: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    buckets = tf.cast(tf.floor(values / width) - tf.floor(low / width), tf.int32)
    return tf.clip_by_value(buckets, 0, _BUCKETS - 1)


def _left_edges(low: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    return (tf.floor(low / width) + np.arange(_BUCKETS, dtype=np.float32)) * width


class Image(Picture):
    """Sends each core's first images, preceded by their number, since a batch may be short."""

    def __init__(self, name: str, value: Any, max_outputs: int) -> None:
        super().__init__(name, value)
        shape = value.shape.as_list() if value.shape.ndims == 4 else [None] * 4
        if None in shape[1:] or shape[3] not in (1, 3, 4):
            raise ValueError(
                f'"{name}" has shape {value.shape}. Images need [batch, height, width, channels], '
                "with a fixed height and width, and 1, 3 or 4 channels. Reshape it to that."
            )
        self._max_outputs = max_outputs
        self._shape = [min(max_outputs, shape[0] or max_outputs), *shape[1:]]
        self.size = 1 + int(np.prod(self._shape))
        if self.size - 1 > MAX_IMAGE_VALUES:
            raise ValueError(
                f'"{name}" would send {self._shape} values from each core at each step, past the '
                f"limit of {MAX_IMAGE_VALUES:,}. Lower max_outputs, or shrink the images first."
            )

    def pack(self) -> tf.Tensor:
        images = _as_float32(read(self._value, tf.float32)[: self._shape[0]])
        pixels = tf.reshape(images, [-1])
        padded = tf.pad(pixels, [[0, self.size - 1 - tf.size(pixels)]])
        count = tf.cast(tf.shape(images)[:1], tf.float32)
        return tf.reshape(tf.concat([count, padded], axis=0), [self.size])

    def _summary(self, tag: str, cores: tf.Tensor) -> tf.Tensor:
        is_image = tf.sequence_mask(tf.cast(cores[:, 0], tf.int32), self._shape[0])
        images = tf.boolean_mask(tf.reshape(cores[:, 1:], [-1, *self._shape]), is_image)
        if self._value.dtype.base_dtype == tf.uint8:  # Floats are scaled to fill the range.
            images = tf.cast(images, tf.uint8)
        return tf.raw_ops.ImageSummary(tag=tag, tensor=images, max_images=self._max_outputs)
