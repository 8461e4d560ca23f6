"""Packs a core's scalars into a few tensors, and combines the cores' tensors into a row."""

from __future__ import annotations

from typing import Any, Callable, Dict, Mapping, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import in_tpu_loop, replica_id
from tfhooks.core.window import Metric
from tfhooks.graph.tensors import is_variable
from tfhooks.host_call.tensors import read

# Vectors of "integers", "floats", "doubles" and "pictures". The first begins with the step. The
# host gets each core's in turn.
Packed = Dict[str, tf.Tensor]

_DTYPES = {"integers": tf.int64, "floats": tf.float32, "doubles": tf.float64}
_TERMS = 3  # As many float32s hold the digits of a float64 or an int64.


def _keeping_nan(reduce: Callable[..., tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    """Whether max and min pass a NaN on depends on the kernel. A sum always does."""

    def reduce_cores(cores: tf.Tensor) -> tf.Tensor:
        has_nan = tf.reduce_any(tf.is_nan(cores), axis=0)
        return tf.where(has_nan, tf.reduce_sum(cores, axis=0), reduce(cores, axis=0))

    return reduce_cores


REDUCTIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "mean": lambda cores: tf.reduce_mean(cores, axis=0),
    "sum": lambda cores: tf.reduce_sum(cores, axis=0),
    "max": _keeping_nan(tf.reduce_max),
    "min": _keeping_nan(tf.reduce_min),
    "first": lambda cores: cores[0],
}


class Column(NamedTuple):
    value: Any
    reduce: str

    @property
    def vector(self) -> str:
        """The one that carries this value without losing digits."""
        dtype = self.value.dtype.base_dtype
        # Off a TPU, one vector takes the fewest ops. Automatic mixed precision would round a
        # float32 one to float16 if one of its values is float16, but it leaves float64 alone.
        if dtype in (tf.float64, tf.uint64) or not in_tpu_loop():
            return "doubles"
        return "floats" if dtype.is_floating else "integers"


class Scalar(NamedTuple):
    column: Column
    window: str
    denominator: Column | None = None


class Layout:
    """Where each metric stands in a row: the step is column 0, then come the vectors in turn.

    Attributes:
        metrics: What the builder reports.
        counts: The column of each count that was sent for one hook's own use.
    """

    def __init__(
        self, scalars: Mapping[str, Scalar], counts: Mapping[str, Column] | None = None
    ) -> None:
        columns = [c for s in scalars.values() for c in (s.column, s.denominator) if c is not None]
        columns += (counts or {}).values()
        self._vectors = {key: [c for c in columns if c.vector == key] for key in _DTYPES}
        self._first = "integers" if in_tpu_loop() else "doubles"
        self._columns = [column for vector in self._vectors.values() for column in vector]
        index = {id(column): i for i, column in enumerate(self._columns, start=1)}
        self.width = 1 + len(columns)
        self.metrics = [
            Metric(name, index[id(scalar.column)], scalar.window, index.get(id(scalar.denominator)))
            for name, scalar in scalars.items()
        ]
        self.counts = {name: index[id(column)] for name, column in (counts or {}).items()}
        self.integers = [n for n, s in scalars.items() if s.column.value.dtype.is_integer]

    def pack(self, step: tf.Tensor) -> Packed:
        """On the device. A TPU's integers travel apart, as a float32 is exact only to 2**24."""
        scalars = {k: _read_after(step, self._vectors[k], dtype) for k, dtype in _DTYPES.items()}
        scalars[self._first].insert(0, tf.cast(step, _DTYPES[self._first]))
        packed = {key: tf.stack(values) for key, values in scalars.items() if values}
        if "doubles" in packed and in_tpu_loop():
            packed["doubles"] = _as_floats(packed["doubles"])
        return packed

    def combine(self, packed: Packed) -> tf.Tensor:
        """On the host: the row, as float64."""
        vectors = [_as_doubles(packed[key], _DTYPES[key]) for key in _DTYPES if key in packed]
        count = vectors[0].shape.num_elements() // (1 + len(self._vectors[self._first]))
        if count == 1:
            return vectors[0] if len(vectors) == 1 else tf.concat(vectors, axis=0)
        cores = tf.concat([tf.reshape(vector, [count, -1]) for vector in vectors], axis=1)
        wanted = ["first", *(column.reduce for column in self._columns)]
        used = sorted(set(wanted))
        candidates = tf.concat([REDUCTIONS[reduce](cores) for reduce in used], axis=0)
        chosen = [used.index(reduce) * self.width + i for i, reduce in enumerate(wanted)]
        return tf.reshape(tf.gather(candidates, chosen), [self.width])


def _as_floats(vector: tf.Tensor) -> tf.Tensor:
    """Each value as float32 terms that add up to it, since a float64 cannot cross the outfeed.

    That loses no range. A TPU holds a float64 as the sum of two float32s, as `SplitF64ToF32` in
    XLA's util.cc describes, and so has no larger or smaller numbers than float32 has.
    """
    rest, terms = vector, []
    for _ in range(_TERMS):
        terms.append(tf.cast(rest, tf.float32))
        rest -= tf.cast(terms[-1], vector.dtype)
        rest = tf.where(tf.is_finite(terms[-1]), rest, tf.zeros_like(rest))
    return tf.reshape(tf.stack(terms, axis=1), [-1])


def _as_doubles(vector: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """A vector that does not arrive in its own `dtype` was sent as terms."""
    doubles = tf.cast(vector, tf.float64)
    if vector.dtype == dtype:
        return doubles
    high, middle, low = tf.unstack(tf.reshape(doubles, [-1, _TERMS]), axis=1)
    return high + (middle + low)


def across_cores(packed: Packed, cores: int) -> Packed:
    """On a TPU, gives each core the values of all, for a host that is handed only one core's."""
    # Floats are what models exchange this way, so integers are sent as floats too.
    floats = {**packed, "integers": _as_floats(packed["integers"])}
    joined = tf.raw_ops.AllToAll(
        input=tf.tile(tf.concat(list(floats.values()), axis=0)[None], [cores, 1]),
        group_assignment=[list(range(cores))],
        concat_dimension=0,
        split_dimension=0,
        split_count=cores,
    )
    sizes = [vector.shape.num_elements() for vector in floats.values()]
    parts = tf.split(tf.reshape(joined, [cores, sum(sizes)]), sizes, axis=1)
    return {key: tf.reshape(part, [-1]) for key, part in zip(floats, parts)}


def across_replicas(packed: Packed) -> Packed:
    """Under `tf.distribute`, gives each replica the values of all, as a TPU's host gets them."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return packed
    own = tf.concat([tf.cast(vector, tf.float64) for vector in packed.values()], axis=0)
    sizes = [vector.shape.num_elements() for vector in packed.values()]
    shape = [context.num_replicas_in_sync, sum(sizes)]
    among_zeros = tf.scatter_nd([[replica_id()]], [own], shape)
    # `context.all_reduce` adds a gradient, and fails to find the variables behind its input.
    replicas = tf.reshape(context.merge_call(sum_across_replicas, (among_zeros,)), shape)
    return {
        key: tf.cast(tf.reshape(part, [-1]), packed[key].dtype)
        for key, part in zip(packed, tf.split(replicas, sizes, axis=1))
    }


def sum_across_replicas(strategy: tf.distribute.Strategy, values: Any) -> tf.Tensor:
    """For `merge_call`. The result waits for every replica's copy of the sum.

    A hook fetches replica 0's alone. That would prune the other halves of a collective such as
    NCCL's, and the run would never return.
    """
    total = strategy.extended.reduce_to(tf.distribute.ReduceOp.SUM, values, destinations=values)
    copies = strategy.experimental_local_results(total)
    with tf.control_dependencies(copies), tf.device(copies[0].device):
        return tf.identity(copies[0])


def _read_after(step: tf.Tensor, columns: list[Column], dtype: tf.DType) -> list[tf.Tensor]:
    """Only variables wait for the update. Tensors are packed while it runs."""
    scalars = []
    for column in columns:
        with tf.control_dependencies([step] if is_variable(column.value) else []):
            scalar = read(column.value, dtype)
        scalars.append(scalar if scalar.shape.ndims == 0 else tf.reshape(scalar, []))
    return scalars
