"""The part of a TPU graph that XLA compiles: its replicated nodes and the functions they call."""

from __future__ import annotations

from itertools import filterfalse
from typing import Any, Iterable, Iterator, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.compat import graphs
from tfhooks.graph.ancestors import reach
from tfhooks.graph.nodes import callees, dtypes_of, producer


class Output(NamedTuple):
    reference: str
    dtype: tf.DType
    shape: tf.TensorShape


class Scope:
    """The live nodes of the outermost graph, or of a `function` that `caller` first calls."""

    def __init__(
        self,
        graph: tf.Graph,
        nodes: Iterable[tf.NodeDef],
        roots: Iterable[str],
        function: Any = None,
        caller: tuple[Scope, tf.NodeDef] | None = None,
    ) -> None:
        self._graph = graph
        self.function = function
        self.caller = caller
        self.nodes = {node.name: node for node in nodes}
        live = self.ancestors(roots)
        self.nodes = {name: node for name, node in self.nodes.items() if name in live}

    def ancestors(self, references: Iterable[str]) -> set[str]:
        """The nodes that these need, themselves included."""

        def producers(inputs: Iterable[str]) -> list[str]:
            return [name for name in map(producer, inputs) if name in self.nodes]

        return reach(producers(references), lambda name: producers(self.nodes[name].input))

    def operation(self, node: tf.NodeDef) -> tf.Operation | None:
        graph = self._graph
        if self.function:
            graph = graphs.function_graph(graph, self.function.signature.name)
        try:
            return graph.get_operation_by_name(node.name) if graph else None
        except KeyError:
            return None

    def outputs(self, node: tf.NodeDef) -> Iterator[Output]:
        shapes = map(tf.TensorShape, graphs.recorded_shapes(node))
        position = 0
        for argument in graphs.op_signature(node.op, self._graph).output_arg:
            for index, dtype in enumerate(dtypes_of(lambda name: node.attr[name], argument)):
                if self.function:
                    reference = f"{node.name}:{argument.name}:{index}"
                else:
                    reference = f"{node.name}:{position}" if position else node.name
                yield Output(reference, tf.as_dtype(dtype), next(shapes, tf.TensorShape(None)))
                position += 1


class Computation:
    """The ops that a TPU runs for its results. One that nothing uses, as a summary, is left out."""

    def __init__(self, graph: tf.Graph) -> None:
        self.graph = graph
        source = graph.as_graph_def(add_shapes=True)
        self.versions = source.versions
        replicated = {node.name: node for node in source.node if graphs.tpu_computation(node)}
        if not replicated:
            raise ValueError("This graph has nothing that runs on a TPU. Build it with use_tpu.")
        self.results = [node for node in source.node if node.op == "TPUReplicatedOutput"]
        roots = [result.input[0] for result in self.results]
        self.scopes = [Scope(graph, replicated.values(), roots)]

        functions = {function.signature.name: function for function in source.library.function}
        self.function_names = set(functions)
        for scope in self.scopes:  # The list grows during this loop, as calls are found.
            for node in filterfalse(graphs.is_outside_compiled, scope.nodes.values()):
                for name in [node.op, *(callee.name for callee in callees(node))]:
                    if name in functions:
                        self.scopes.append(self._scope_of(functions.pop(name), (scope, node)))

    def _scope_of(self, function: Any, caller: tuple[Scope, tf.NodeDef]) -> Scope:
        # In a function, an op with a side effect counts even if nothing waits for it.
        stateful = [
            node.name
            for node in function.node_def
            if graphs.op_signature(node.op, self.graph).is_stateful
        ]
        roots = [*function.ret.values(), *function.control_ret.values(), *stateful]
        return Scope(self.graph, function.node_def, roots, function, caller)
