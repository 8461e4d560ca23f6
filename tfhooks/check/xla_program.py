"""Rewrites a TPU computation as a program for XLA's CPU compiler."""

from __future__ import annotations

import re
from typing import Callable, Collection, Iterator

import tensorflow.compat.v1 as tf

from tfhooks.check.computation import Computation, Scope
from tfhooks.compat import graphs, xla
from tfhooks.graph.nodes import Body, after, producer

# Names repeat between functions, so each carries its scope's number, for errors to be traced.
_NODE_IN_ERROR = re.compile(r"(?:\{\{node [^}]*|for ')scope_(\d+)/([^}']+)")
_STOP = "stop_before_machine_code"
# These become identities and not stubs, because a stub needs a shape that only XLA may know.
SHAPE_KEEPING_COLLECTIVES = {"CollectivePermute", "CrossReplicaSum"}


class Program:
    """A graph that compiles the computation, with a stub in place of each node in `stubbed`.

    A stub's outputs have the node's types and shapes, and values that the compiler cannot know.
    The loop takes no step, since `iterations_per_loop` is 0 like every other integer. Without
    `machine_code`, a last op that cannot compile stops XLA once it has translated all the others.
    """

    def __init__(
        self, computation: Computation, stubbed: Collection[tuple[Scope, str]], machine_code: bool
    ) -> None:
        self._machine_code = machine_code
        self._computation = computation
        self._stubbed = stubbed
        self._graph_def = tf.GraphDef(versions=computation.versions)
        self._setup: list[str] = []
        self._results: list[str] = []

        self._add_outermost(computation.scopes[0])
        for number, scope in enumerate(computation.scopes[1:], start=1):
            function = self._graph_def.library.function.add()
            function.CopyFrom(scope.function)
            function.ClearField("node_def")
            names = self._add_nodes(Body(function.node_def, is_function=True), scope, number)
            for returned in (function.ret, function.control_ret):
                returned.update({key: names(value) for key, value in returned.items()})

    def nodes_named_in(self, message: str) -> Iterator[tuple[Scope, tf.NodeDef]]:
        for number, name in _NODE_IN_ERROR.findall(message):
            scope = self._computation.scopes[int(number)]
            if name in scope.nodes:
                yield scope, scope.nodes[name]

    def compile(self) -> str | None:
        """XLA's error message, or None if it compiles."""
        try:
            xla.run(self._graph_def, self._setup, self._results)
        except tf.errors.OpError as error:
            return None if _STOP in error.message else error.message
        except ValueError as error:  # A stub's shape does not suit the op that takes it.
            return str(error)
        return None

    def _add_outermost(self, scope: Scope) -> None:
        body = Body(self._graph_def.node)
        names = self._add_nodes(body, scope, 0)
        results = [(names(each.input[0]), each.attr["T"]) for each in self._computation.results]
        if not self._machine_code:
            # XLA refuses an op whose shape it cannot know when it compiles.
            shape = _unknown(body, f"{_STOP}/shape", tf.int32, [1], *after(v for v, _ in results))
            stop = after([_random(body, _STOP, shape)])
            results = [
                (body.add(f"{_STOP}/result_{index}", "Identity", [value, *stop], T=dtype), dtype)
                for index, (value, dtype) in enumerate(results)
            ]
        for node in self._graph_def.node:
            xla.mark_for_compilation(node)
        inputs = {each for node in scope.nodes.values() for each in node.input}
        for name in sorted({producer(each) for each in inputs} - set(scope.nodes)):
            self._add_input(body, self._computation.graph.get_operation_by_name(name))
        for index, (value, dtype) in enumerate(results):
            output = body.add(f"result_{index}/output", "XlaClusterOutput", [value], T=dtype)
            self._results.append(body.add(f"result_{index}", "Identity", [output], T=dtype))

    def _add_input(self, body: Body, op: tf.Operation) -> None:
        """Writes what the host hands to the computation, without what the host computes it from."""
        # A replicated input has one source for each core. The first stands for all.
        source = op.inputs[0].op if op.type == "TPUReplicatedInput" else op
        if source.type == "VarHandleOp":
            shape = tf.TensorShape(source.get_attr("shape"))
            self._setup.append(_variable(body, op.name, source.get_attr("dtype"), shape))
        elif not op.outputs:
            body.add(op.name, "NoOp")
        elif op.outputs[0].dtype == tf.resource:  # A table or a writer, which only stubs will use.
            self._setup.append(_variable(body, op.name, tf.float32, tf.TensorShape([])))
        else:
            values = [
                _unfilled(body, f"{op.name}/value_{tensor.value_index}", tensor.dtype, tensor.shape)
                for tensor in op.outputs
            ]
            types = [tensor.dtype.as_datatype_enum for tensor in op.outputs]
            body.add(op.name, "IdentityN", values, T=types)

    def _add_nodes(self, body: Body, scope: Scope, number: int) -> Callable[[str], str]:
        """Writes a scope's nodes. Returns a function from an old reference to the new one."""
        prefix = f"scope_{number}/"
        stubs = {name for owner, name in self._stubbed if owner is scope}
        replaced = {}
        for name in stubs:
            for index, output in enumerate(scope.outputs(scope.nodes[name])):
                stub, sizes = f"{prefix}{name}/stub_{index}", _dimensions(output.shape)
                value = _unknown(body, stub, output.dtype, sizes, f"^{prefix}{name}")
                replaced[output.reference] = value

        def renamed(reference: str) -> str:
            name = producer(reference)
            if reference in replaced or name not in scope.nodes:
                return replaced.get(reference, reference)
            return reference.replace(name, prefix + name, 1)

        for name, original in scope.nodes.items():
            inputs = original.input
            if name in stubs:
                waits = [
                    _past_switch(body, scope, f"{prefix}{name}/input_{index}", each, renamed(each))
                    for index, each in enumerate(inputs)
                ]
                body.add(prefix + name, "NoOp", after(waits))
                continue
            if original.op in SHAPE_KEEPING_COLLECTIVES:
                value, *others = map(renamed, inputs)
                controls = [each for each in others if each.startswith("^")]
                body.add(prefix + name, "Identity", [value, *controls], T=original.attr["T"])
                continue
            # A v1 loop allows no control edge from outside, such as the one from the host.
            if original.op == "ControlTrigger":
                inputs = [each for each in inputs if producer(each) in scope.nodes]
            node = body.copy(original)
            node.name, node.input[:] = prefix + name, [renamed(each) for each in inputs]
            graphs.remove_marks(node)
        return renamed


def _past_switch(body: Body, scope: Scope, name: str, old: str, new: str) -> str:
    """Waiting for a v1 `Switch` would mean both its branches; this waits for the one in use."""
    source = scope.nodes.get(producer(old))
    if source and source.op == "Switch" and not old.startswith("^"):
        return body.add(name, "Identity", [new], T=source.attr["T"])
    return new


def _unknown(body: Body, name: str, dtype: tf.DType, sizes: list[int], *waits_for: str) -> str:
    """A value that the compiler cannot work out beforehand."""
    if dtype in (tf.resource, tf.string, tf.variant):  # Only other stubs can use these.
        return body.constant(name, "", tf.string, *waits_for)
    shape = body.constant(f"{name}/shape", sizes, tf.int32, *waits_for)
    value = _random(body, f"{name}/random", shape)
    return body.add(name, "Cast", [value], "y", SrcT=tf.float32, DstT=dtype)


def _random(body: Body, name: str, shape: str) -> str:
    return body.add(name, "RandomUniform", [shape], T=tf.int32, dtype=tf.float32)


def _variable(body: Body, name: str, dtype: tf.DType, shape: tf.TensorShape) -> str:
    """Writes a variable, and returns the node that gives it a value."""
    attrs = {"shape": tf.AttrValue(shape=shape.as_proto()), "dtype": dtype}
    body.add(name, "VarHandleOp", shared_name=name, **attrs)
    value = _unfilled(body, f"{name}/value", dtype, shape)
    return body.add(f"{name}/set", "AssignVariableOp", [name, value], dtype=dtype)


def _unfilled(body: Body, name: str, dtype: tf.DType, shape: tf.TensorShape) -> str:
    """A value that is zero, or for float32 uninitialised, so that weights take no real memory."""
    if dtype != tf.float32:
        sizes = tf.TensorShape(_dimensions(shape)).as_proto()
        zeros = {"dtype": dtype.as_datatype_enum, "tensor_shape": sizes}
        return body.add(name, "Const", dtype=dtype, value=tf.AttrValue(tensor=zeros))
    dimensions = body.constant(f"{name}/shape", _dimensions(shape), tf.int32)
    return body.add(name, "Empty", [dimensions], dtype=dtype)


def _dimensions(shape: tf.TensorShape) -> list[int]:
    """The shape, with a guess for whatever is unknown."""
    return [1 if size is None else size for size in shape.as_list()] if shape else []
