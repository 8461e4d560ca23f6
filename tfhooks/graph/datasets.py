"""What the stages of a `tf.data` pipeline show: how much input there is, and what it keeps."""

from __future__ import annotations

import os
import re
import time
from typing import Any, Iterator

import tensorflow.compat.v1 as tf

from tfhooks.graph.nodes import all_nodes, callees

_KEEPS_THE_COUNT = re.compile(
    r"(Experimental)?(AssertCardinality|Cache|Map|MaxIntraOpParallelism|Model|Optimize|Options"
    r"|ParallelMap|Prefetch|PrivateThreadPool|Repeat|Shuffle|ShuffleAndRepeat)Dataset(V\d)?|Identity"
)
_BATCHES = re.compile(r"(Experimental)?(MapAnd|Padded|Parallel)?BatchDataset(V\d)?")
_OPENS_FILES = re.compile(r"(Experimental|Legacy)?(FlatMap|(Parallel)?Interleave)Dataset(V\d)?")
_READERS = re.compile(r"(TFRecord|TextLine)Dataset(V\d)?")
_SHORT_PREFETCH = 64
_COUNTING_SECS = 2.0


def fills_memory(graph: tf.Graph) -> bool:
    """Whether the input has a cache, a queue or a long buffer, which fills while the job trains."""
    for op in graph.get_operations():
        if op.type == "PrefetchDataset":
            size = tf.get_static_value(op.inputs[1])
            if size is None or size > _SHORT_PREFETCH:
                return True
    kinds = {node.op for node in all_nodes(graph.as_graph_def())}
    return any(re.match(r"CacheDataset|\w*QueueV2|Mutable\w*HashTable", kind) for kind in kinds)


def has_more_than(graph: tf.Graph, passes: float) -> bool:
    """Whether the input is known to have more examples than so many passes of the step read.

    That is known only for one pipeline of arrays, TFRecords or lines, with no stage that could
    drop, add or join examples other than one `batch`.
    """
    iterators = [op for op in graph.get_operations() if op.type == "MakeIterator"]
    if len(iterators) != 1:
        return False
    definition = graph.as_graph_def()
    op, sizes = _before_plain_stages(iterators[0].inputs[0].op), []
    while _BATCHES.fullmatch(op.type):
        sizes.append(tf.get_static_value(op.inputs[-3 if "MapAnd" in op.type else 1]))
        op = _before_plain_stages(op.inputs[0].op)
    if len(sizes) != 1 or sizes[0] is None:
        return False
    reads = sum(node.op.startswith("IteratorGetNext") for node in all_nodes(definition))
    examples = passes * int(sizes[0]) * max(reads, 1)
    if op.type == "TensorSliceDataset":
        return (op.inputs[0].shape.as_list()[0] or 0) > examples
    if op.type == "RangeDataset":
        bounds = [tf.get_static_value(each) for each in op.inputs]
        return all(each is not None for each in bounds) and len(range(*bounds)) > examples
    deadline = time.monotonic() + _COUNTING_SECS
    try:
        for count, _ in enumerate(_records(op, definition), start=1):
            if count > examples or time.monotonic() > deadline:
                return count > examples
    except tf.errors.OpError:  # The files are compressed, or only another machine has them.
        pass
    return False


def _before_plain_stages(op: tf.Operation) -> tf.Operation:
    while _KEEPS_THE_COUNT.fullmatch(op.type):
        op = op.inputs[0].op
    return op


def _records(op: tf.Operation, definition: tf.GraphDef) -> Iterator[Any]:
    """Those of a stage that does nothing but read a list of files."""
    if not _OPENS_FILES.fullmatch(op.type):
        return
    called = {each.name for each in callees(op.node_def)}
    functions = [each for each in definition.library.function if each.signature.name in called]
    stages = [node.op for each in functions for node in each.node_def if "Dataset" in node.op]
    names = _before_plain_stages(op.inputs[0].op)
    if len(stages) != 1 or not _READERS.fullmatch(stages[0]) or names.type != "TensorSliceDataset":
        return
    tensor = names.inputs[0]
    paths = tf.get_static_value(tensor.op.inputs[0] if tensor.op.type == "Reshape" else tensor)
    if paths is None or tensor.dtype != tf.string:
        return
    for path in map(os.fsdecode, getattr(paths, "flat", [paths])):
        if stages[0].startswith("TFRecord"):
            yield from tf.io.tf_record_iterator(path)
        elif not path.endswith((".gz", ".zlib", ".z")):
            with tf.io.gfile.GFile(path, "rb") as file:
                yield from file
