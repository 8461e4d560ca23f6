"""Where a batch enters a graph, and how its size is filled in there."""

from __future__ import annotations

import re
from typing import Callable

import tensorflow.compat.v1 as tf

from tfhooks.cost.ops import Op
from tfhooks.graph.batch import replicas_in
from tfhooks.graph.nodes import parse, producer

_INPUTS = re.compile(
    r"Placeholder|IteratorGetNext(Sync)?$|OptionalGetValue|QueueDequeue(Many|UpTo)"
)


def is_input(op: Op) -> bool:
    if op.type == "OptionalGetValue":  # The gradient of a conditional uses these too.
        return op.inputs[0].source.type == "IteratorGetNextAsOptional"
    return _INPUTS.match(op.type) is not None


def with_batch_size(graph: tf.GraphDef, size: int | None) -> Callable[[Op], None]:
    """A function that gives an input's unknown first axis its share of this global batch size."""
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
                if value.shape and value.shape[0] is None and (op.name, "", i) not in sparse:
                    value.shape = (share, *value.shape[1:])

    return fill
