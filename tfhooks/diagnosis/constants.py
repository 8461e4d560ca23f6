"""Data that is stored in the graph, which TensorFlow copies at each start and each save."""

from __future__ import annotations

import collections
import re
import time
from typing import Iterator

import tensorflow.compat.v1 as tf
from google.protobuf import text_format

from tfhooks.compat.graphs import function_graphs
from tfhooks.compat.hooks import writes_the_graph
from tfhooks.diagnosis.facts import listed
from tfhooks.diagnosis.rule import Rule
from tfhooks.graph.ancestors import reach
from tfhooks.graph.places import Place, place_of
from tfhooks.job.job import current_job

_LEAST_BYTES = 10e6  # For all constants of one line together.
_LEAST_ENTRIES = 10_000  # For one constant to be measured at all.
_SAMPLE_BYTES = 100_000
_PASSES_DATA_ON = re.compile(r"Cast|Identity|Reshape|Transpose")


class LargeConstant(Rule):
    """Reports each line whose constants take 10 MB or more.

    It goes by the bytes that the graph stores, so `tf.zeros`, a tensor that repeats one value, and
    data that is fed, loaded or read from files are no findings, whatever their shapes.
    """

    kind = "large_constant"

    def begin(self) -> None:
        """By now the graph also has the input, and what a TPU keeps outside its loop."""
        by_line: dict[Place | None, dict[tf.Operation, int]] = collections.defaultdict(dict)
        for op in _candidates(tf.get_default_graph()):
            size = op.node_def.ByteSize()
            if size >= _LEAST_ENTRIES:
                by_line[place_of(op)][op] = size
        for place, sizes in by_line.items():
            if sum(sizes.values()) >= _LEAST_BYTES:
                self._report(place, sizes)

    def _report(self, place: Place | None, sizes: dict[tf.Operation, int]) -> None:
        largest, size = max(sizes, key=sizes.__getitem__), sum(sizes.values())
        users = [user for op in sizes for user in _users(op)]
        variables = [op.inputs[0].op.name for op in users if op.type.startswith("Assign")]
        tensor = largest.outputs[0]
        what = f"A constant, {tensor.dtype.name}{tensor.shape.as_list()}, puts"
        if len(sizes) > 1:
            what = f"{len(sizes):,} constants put"
        purpose = f", to initialize {listed(variables)}" if variables else ""
        if variables:
            fix = (
                "Initialize with tf.zeros_initializer(), and call variable.load(array, session) "
                "in the init_fn of the spec's Scaffold."
            )
        elif any("Dataset" in op.type and "Map" not in op.type for op in users):
            fix = "Read the data from files, or with Dataset.from_generator."
        else:
            fix = (
                "Keep the data in a local variable that a hook fills with variable.load(array, "
                "session) in after_create_session."
            )
        self.report(
            f"{what} {size / 1e6:,.0f} MB of data in the graph{purpose}. {_cost(largest, size)}",
            fix=fix,
            at=place,
            names=variables,
            bytes=size,
        )


def _candidates(graph: tf.Graph) -> Iterator[tf.Operation]:
    """The constants that may be large. To ask an op for its bytes would copy them."""
    for each in [graph, *function_graphs(graph)]:
        for op in each.get_operations():
            if op.type == "Const":
                tensor = op.outputs[0]
                if tensor.dtype == tf.string or tensor.shape.num_elements() >= _LEAST_ENTRIES:
                    yield op


def _users(constant: tf.Operation) -> set[tf.Operation]:
    def consumers(op: tf.Operation) -> list[tf.Operation]:
        passes_on = op is constant or _PASSES_DATA_ON.fullmatch(op.type)
        return op.outputs[0].consumers() if passes_on else []

    return reach([constant], consumers)


def _cost(constant: tf.Operation, size: int) -> str:
    """What `size` bytes like this constant's cost. Most of it is for writing them as text."""
    if not any(map(writes_the_graph, current_job().savers)):
        return "Each start copies it into the session, and a graph cannot grow beyond 2 GB."
    stored = constant.node_def.SerializeToString()
    sample = stored[len(stored) // 2 :][:_SAMPLE_BYTES]
    began_at = time.thread_time()
    text = text_format.MessageToString(tf.AttrValue(s=sample))
    secs, scale = time.thread_time() - began_at, size / len(sample)
    return (
        f"Each save writes it again, to the checkpoint's .meta file. Each start also writes it to "
        f"graph.pbtxt as text, which takes about {len(text) * scale / 1e6:,.0f} MB and "
        f"{secs * scale:,.1f} s or more (inferred from a sample)."
    )
