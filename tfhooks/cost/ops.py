"""A graph as the count sees it: one flat list of ops, each inside its loops and branches."""

from __future__ import annotations

import functools
import operator
from collections import defaultdict
from typing import Any, Callable, Iterable, Iterator, Optional, Sequence, Tuple

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import op_signature

Shape = Optional[Tuple[Optional[int], ...]]  # None for an unknown rank, or an unknown size.


class Value:
    """What is known of a tensor without running the graph."""

    __slots__ = ("constant", "contents", "dtype", "shape", "source")

    def __init__(
        self,
        source: Op,
        dtype: int,
        shape: Shape,
        constant: Any = None,
        contents: Contents | None = None,
    ) -> None:
        self.source = source
        self.dtype = dtype
        self.shape = shape
        self.constant = constant
        self.contents = contents


class Contents:
    """What a handle leads to: a variable's value, or the items of an array, list or stack."""

    def __init__(self, item: Value | None = None, length: int | None = None) -> None:
        self.item = item
        self.length = length


class Region:
    """The whole graph, a loop's body or a conditional's branch."""

    def __init__(self, parent: Region | None = None) -> None:
        self.parent = parent or self
        self.depth: int = parent.depth + 1 if parent else 0


class Branch(Region):
    """A conditional's branch. Only one of those with the same parent and `choice` runs."""

    def __init__(self, parent: Region, choice: Value) -> None:
        super().__init__(parent)
        self.choice = choice


class Op:
    """One op. `inputs` are the values it needs, and `after` the ops that it waits for.

    For an op in a function's gradient, `forward_call` is the call of that function. It is set only
    where the op's name does not show which call that was.
    """

    __slots__ = (
        "after",
        "forward_call",
        "inputs",
        "name",
        "node",
        "outputs",
        "region",
        "tpu",
        "type",
    )

    def __init__(
        self,
        name: str,
        node: tf.NodeDef,
        inputs: list[Value],
        after: list[Op],
        region: Region,
        tpu: bytes | None,
    ) -> None:
        self.name = name
        self.type: str = node.op
        self.node = node
        self.inputs = inputs
        self.after = after
        self.region = region
        self.tpu = tpu
        self.outputs: list[Value] = []
        self.forward_call: Op | None = None

    def attr(self, name: str) -> tf.AttrValue:
        """An attribute. Saved models leave out those that have their default value."""
        if name in self.node.attr:
            return self.node.attr[name]
        defaults = {attr.name: attr.default_value for attr in op_signature(self.node.op).attr}
        return defaults.get(name, tf.AttrValue())

    def sources(self) -> list[Op]:
        return [value.source for value in self.inputs]


def reverse(ops: Iterable[Op], edges: Callable[[Op], Iterable[Op]]) -> Callable[[Op], list[Op]]:
    """A function from an op to the ops whose `edges` lead to it."""
    followers = defaultdict(list)
    for op in ops:
        for earlier in edges(op):
            followers[earlier].append(op)
    return followers.__getitem__


def reads_only_a_shape(op: Op) -> bool:
    return op.type in ("OnesLike", "Rank", "Shape", "ShapeN", "Size", "ZerosLike")


def regions_around(region: Region) -> Iterator[Region]:
    """`region` and the loops and branches that it is in, from the inside out."""
    while region.depth:
        yield region
        region = region.parent


def as_shape(proto: Any) -> Shape:
    if proto.unknown_rank:
        return None
    return tuple([dim.size if dim.size >= 0 else None for dim in proto.dim])


def is_known(shape: Shape) -> bool:
    return shape is not None and None not in shape


def refined(shape: Shape, other: Shape) -> Shape:
    """`shape`, with its gaps filled from another description of the same tensor."""
    if shape is None:
        return other
    if other is None or len(other) != len(shape):
        return shape
    return tuple(b if a is None else a for a, b in zip(shape, other))


def common(shape: Shape, other: Shape) -> Shape:
    """What is known of a tensor that may have either shape."""
    if shape is None or other is None or len(other) != len(shape):
        return None
    return tuple(a if a == b else None for a, b in zip(shape, other))


def either(source: Op, options: Sequence[Value]) -> Value:
    """What is known of a value that is one of `options`."""
    # Branches pad their outputs with stand-ins, and tf.distribute pads an epoch with empty batches.
    real = [v for v in options if v.source.type != "FakeParam" and 0 not in (v.shape or ())]
    first, *others = real or options
    value = Value(source, first.dtype, first.shape, first.constant, first.contents)
    for other in others:
        value.shape = common(value.shape, other.shape)
        if repr(other.constant) != repr(value.constant):
            value.constant = None
        if value.contents is None or value.contents.item is None:
            value.contents = other.contents or value.contents
    return value


def product(sizes: Iterable[int]) -> int:
    """Unlike NumPy's, it cannot overflow."""
    return functools.reduce(operator.mul, sizes, 1)
