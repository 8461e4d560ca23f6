"""Where a batch enters a graph, and how its size is filled in there."""

from __future__ import annotations

import re
from typing import Callable, Iterable, Mapping, Sequence, Tuple

import tensorflow.compat.v1 as tf

from tfhooks.cost.ops import Op, product, refined
from tfhooks.graph.batch import replicas_in
from tfhooks.graph.nodes import parse, producer

Shapes = Mapping[str, Sequence[Tuple[int, ...]]]  # Those of each op's results, by its name.

READERS = re.compile(r"IteratorGetNext(Sync)?$|QueueDequeue(Many|UpTo)")


def is_input(op: Op) -> bool:
    if op.type == "OptionalGetValue":  # The gradient of a conditional uses these too.
        return op.inputs[0].source.type == "IteratorGetNextAsOptional"
    return op.type.startswith("Placeholder") or READERS.match(op.type) is not None


def with_shapes(shapes: Shapes) -> Callable[[Op], None]:
    """A function that gives ops the shapes that they had for a real batch."""
    # Under a strategy, each replica reads the one dataset with an op of another name.
    only = next(iter(shapes.values())) if len(shapes) == 1 else ()

    def fill(op: Op) -> None:
        is_reader = is_input(op) and not op.type.startswith("Placeholder")
        for value, shape in zip(op.outputs, shapes.get(op.name, only if is_reader else ())):
            value.shape = refined(value.shape, shape)

    return fill


def entries(shapes: Iterable[Sequence[int]]) -> int:
    return sum(map(product, shapes))


def with_batch_size(
    graph: tf.GraphDef, size: int | None, length: int | None = None
) -> Callable[[Op], None]:
    """A function that gives an input's unknown first axis its share of this global batch size.

    Any other unknown axis gets the `length`.
    """
    # The first axis of a sparse tensor's parts counts its entries.
    sparse = {
        parse(name)
        for node in graph.node
        if node.op == "SparseTensorDenseMatMul"
        for name in node.input[:2]
    }

    # On a TPU, an input that does not go straight to a core is one that the host splits among them.
    on_tpu = [node for node in graph.node if node.op == "TPUReplicatedInput"]
    of_one_core = {producer(name) for node in on_tpu for name in node.input}
    replicas = replicas_in(graph)

    def fill(op: Op) -> None:
        if size is not None and is_input(op):
            share = size if on_tpu and op.name not in of_one_core else -(-size // replicas)
            for i, value in enumerate(op.outputs):
                if value.shape and (op.name, "", i) not in sparse:
                    value.shape = refined(value.shape, (share, *[length] * (len(value.shape) - 1)))

    return fill
