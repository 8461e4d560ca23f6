"""Reading and writing the nodes of a `GraphDef` and of its functions."""

from __future__ import annotations

import os
import re
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import function_graph

_CALLS = re.compile(r"(Stateless)?(While|If|Case)|(Stateful)?PartitionedCall")


class Reference(NamedTuple):
    """An input: "a" or "a:1" in a graph, "a:output:1" in a function, "^a" in either."""

    node: str
    output: str
    position: int | None  # None for a control input.


def parse(reference: str) -> Reference:
    if reference.startswith("^"):
        return Reference(reference[1:], "", None)
    node, *rest = reference.split(":")
    return Reference(node, rest[0] if len(rest) == 2 else "", int(rest[-1]) if rest else 0)


def producer(reference: str) -> str:
    """The node behind an input such as "a", "a:1", "a:output:0" or "^a"."""
    return reference.lstrip("^").partition(":")[0]


def after(references: Iterable[str]) -> list[str]:
    """The control inputs that make a node wait for the nodes behind these references."""
    return sorted({f"^{producer(reference)}" for reference in references})


def callees(node: tf.NodeDef) -> Iterator[tf.NameAttrList]:
    """The functions that a loop, conditional or call names in its attributes."""
    for value in node.attr.values():
        yield from [value.func] if value.HasField("func") else value.list.func


def functions_of(op: tf.Operation) -> dict[str, tf.Graph]:
    """The graphs of an op's `callees` by name, as far as TensorFlow has kept them."""
    if not _CALLS.fullmatch(op.type):
        return {}
    names = [callee.name for callee in callees(op.node_def)]
    found = ((name, function_graph(graph, name)) for graph in graphs_around(op) for name in names)
    return {name: graph for name, graph in found if graph is not None}


def graphs_around(op: tf.Operation) -> list[tf.Graph]:
    """The op's own graph, and those that it is nested in. The outermost comes last."""
    graphs = [op.graph]
    while graphs[-1].building_function and graphs[-1].outer_graph not in (None, *graphs):
        graphs.append(graphs[-1].outer_graph)
    return graphs


def all_nodes(graph: tf.GraphDef) -> Iterator[tf.NodeDef]:
    """Those of the graph and of its functions."""
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def strings_in(nodes: Iterable[tf.NodeDef]) -> set[str]:
    """The constant strings that could be a path."""
    tensors = (node.attr["value"].tensor for node in nodes if node.op == "Const")
    arrays = (tf.make_ndarray(tensor) for tensor in tensors if tensor.dtype == tf.string)
    return {os.fsdecode(text) for array in arrays for text in array.flat if _may_be_a_path(text)}


def _may_be_a_path(text: bytes) -> bool:
    return 0 < len(text) < 1024 and b"\0" not in text


class Body:
    """The nodes of a graph or of a function, as they are being written."""

    def __init__(self, nodes: Any, *, is_function: bool = False, device: str = "") -> None:
        self._nodes = nodes
        self._is_function = is_function
        self._device = device

    def on(self, device: str) -> Body:
        return Body(self._nodes, is_function=self._is_function, device=device)

    def output(self, name: str, output: str, index: int) -> str:
        """A reference to one of a node's outputs."""
        return f"{name}:{output}:{index}" if self._is_function else f"{name}:{index}"

    def copy(self, original: tf.NodeDef) -> tf.NodeDef:
        node = self._nodes.add()
        node.CopyFrom(original)
        node.device = self._device
        return node

    def constant(self, name: str, value: object, dtype: tf.DType, *inputs: str) -> str:
        tensor = tf.AttrValue(tensor=tf.make_tensor_proto(value, dtype))
        return self.add(name, "Const", inputs, dtype=dtype, value=tensor)

    def add(
        self, name: str, op: str, inputs: Sequence[str] = (), output: str = "output", **attrs: Any
    ) -> str:
        """Adds a node, and returns a reference to it. In a function, that names its `output`."""
        attrs = {key: _as_attr(value) for key, value in attrs.items()}
        self._nodes.add(name=name, op=op, input=inputs, attr=attrs, device=self._device)
        return f"{name}:{output}:0" if self._is_function else name


def dtypes_of(attr: Callable[[str], tf.AttrValue], argument: Any) -> list[int]:
    """The dtypes of the tensors that make up one output in a signature, given a node's `attr`."""
    if argument.type_list_attr:
        return list(attr(argument.type_list_attr).list.type)
    dtype = attr(argument.type_attr).type if argument.type_attr else argument.type
    return [dtype] * (attr(argument.number_attr).i if argument.number_attr else 1)


def _as_attr(value: Any) -> tf.AttrValue:
    """An attribute from a dtype, a list of dtypes' numbers, an integer or a string."""
    if isinstance(value, tf.AttrValue):
        return value
    if isinstance(value, tf.DType):
        return tf.AttrValue(type=value.as_datatype_enum)
    if isinstance(value, list):
        return tf.AttrValue(list={"type": value})
    return tf.AttrValue(s=value.encode()) if isinstance(value, str) else tf.AttrValue(i=value)
