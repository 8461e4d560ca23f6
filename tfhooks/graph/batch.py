"""How many examples one pass of a graph reads. Rates, FLOPs and memory all ask here."""

from __future__ import annotations

import re
from typing import NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.graph.nodes import producer

# The position of the batch size among the inputs of the ops that make batches.
_BATCHERS = {
    "BatchDataset": 1,
    "BatchDatasetV2": 1,
    "ExperimentalMapAndBatchDataset": -3,
    "MapAndBatchDataset": -3,
    "PaddedBatchDataset": 1,
    "PaddedBatchDatasetV2": 1,
    "ParallelBatchDataset": 1,
    "QueueDequeueManyV2": 1,
    "QueueDequeueUpToV2": 1,
}


class BatchSize(NamedTuple):
    """The examples of all cores or replicas together, and what that number was inferred from."""

    size: int
    source: str


def find_batch_size(
    graph: tf.GraphDef | None,
    shapes: Sequence[Sequence[int | None]] = (),
    *,
    told: int | None = None,
    copies: int | None = None,
) -> BatchSize | None:
    """The global batch size, or None where the evidence does not settle it.

    The inputs' shapes count most, because a script may ignore the size that it was told, or change
    its batches after it has made them. The size that it meant to use decides where the shapes are
    unknown or disagree, or have that size on another axis, as sequences with time first do.

    Args:
        graph: Where to look for an input pipeline's `batch()`.
        shapes: The shapes of the inputs that one core or replica gets, without the scalars.
        told: The global batch size that a TPUEstimator was given.
        copies: How many different batches one pass reads. By default, as many as `graph` shows.
    """
    copies = copies or (batches_per_pass(graph) if graph else 1)
    meant = told // copies if told else graph and _pipeline_batch_size(graph)
    firsts = {shape[0] for shape in shapes}
    first = next(iter(firsts)) if len(firsts) == 1 else None
    is_on_another_axis = meant and meant != first and all(_may_hold(s, meant) for s in shapes)
    if first and not is_on_another_axis:
        return BatchSize(first * copies, "the first axis of the input")
    if told:
        return BatchSize(told, "train_batch_size")
    if meant and (not shapes or any(meant in shape for shape in shapes)):
        return BatchSize(meant * copies, "the input pipeline's batch()")
    # Images may come with their batch last, and a recurrent state with its layers first.
    shared = [n for n in firsts if n and all(n in (s if len(s) > 2 else s[:1]) for s in shapes)]
    if len(shared) == 1 and not first:
        return BatchSize(shared[0] * copies, "the one size that all inputs share")
    return None


def _may_hold(shape: Sequence[int | None], size: int) -> bool:
    return size in shape or None in shape[1:2]


def replicas_in(graph: tf.GraphDef) -> int:
    """How many copies of the model run: one for each TPU core, or each replica of a strategy."""
    for node in graph.node:
        if node.op == "TPUReplicateMetadata":
            return node.attr["num_replicas"].i
    scopes = (re.match(r"replica_(\d+)/", node.name) for node in graph.node)
    return 1 + len({scope.group(1) for scope in scopes if scope} - {"0"})


def batches_per_pass(graph: tf.GraphDef) -> int:
    """One for each replica, unless a TPU's host sends the same batch to all its cores."""
    for nodes in _bodies(graph):
        fed = [tuple(node.input) for node in nodes if node.op == "InfeedEnqueueTuple"]
        if len(fed) > 1 and len(set(fed)) == 1:
            return 1
    return replicas_in(graph)


def _pipeline_batch_size(graph: tf.GraphDef) -> int | None:
    """The size of the batches that the input pipeline makes, if it has just one."""
    sizes = set()
    for nodes in _bodies(graph):
        constants = {node.name: node for node in nodes if node.op == "Const"}
        for node in nodes:
            if node.op in _BATCHERS:
                inputs = [name for name in node.input if not name.startswith("^")]
                size = constants.get(producer(inputs[_BATCHERS[node.op]]))
                sizes.add(int(tf.make_ndarray(size.attr["value"].tensor)) if size else None)
    return sizes.pop() if len(sizes) == 1 else None


def _bodies(graph: tf.GraphDef) -> list[Sequence[tf.NodeDef]]:
    return [graph.node, *(function.node_def for function in graph.library.function)]
