"""The values that a loss is computed from, followed through functions, loops and conditionals."""

from __future__ import annotations

import operator
from typing import Any, Callable, Iterable, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import function_graph
from tfhooks.graph.ancestors import reach, source_of
from tfhooks.graph.variables import VARIABLES

COPIES = ("Cast", "CheckNumerics", "EnsureShape", "ExpandDims", "Identity", "Reshape", "Squeeze")
SELECTS = ("Select", "SelectV2")
CONDITIONALS = ("If", "StatelessIf")
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_LOOPS = ("StatelessWhile", "While")
_READ_ONLY_A_SHAPE = ("OnesLike", "Rank", "Shape", "ShapeN", "Size", "ZerosLike")
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "Add": operator.add,
    "AddV2": operator.add,
    "Mul": operator.mul,
    "RealDiv": lambda above, below: above / below if below else float("nan"),
    "Sub": operator.sub,
}
_MOST_NESTED_ARITHMETIC = 6

# The op that called a function, the function's graph, and the call in which that op stands.
_Call = Any


class Value:
    """A tensor. One in a function is another value for each call of that function.

    Attributes:
        inputs: The values that it is computed from. An op that reads only a shape has none.
        users: The values of the flow that are computed from it.
        name: Its name among the features and labels, if it is one of them.
    """

    __slots__ = ("call", "inputs", "name", "op", "tensor", "type", "users")

    def __init__(self, tensor: tf.Tensor, call: _Call, name: str | None) -> None:
        self.tensor, self.call, self.name = tensor, call, name
        self.op, self.type = tensor.op, tensor.op.type
        self.inputs: list[Value] = []
        self.users: list[Value] = []

    @property
    def shape(self) -> list[int | None] | None:
        shape = self.tensor.shape
        return None if shape.ndims is None else shape.as_list()

    @property
    def origin(self) -> Value:
        """The value that this one is a copy, a cast or a reshaping of, or else itself."""
        value = self
        while value.inputs and value.type in (*COPIES, "Enter"):
            if value.type == "Cast" and value.tensor.dtype.is_bool:  # That is a test for 0.
                break
            value = value.inputs[0]
        return value

    def uses(self) -> list[Value]:
        """The values that are computed from this one or from a copy of it, and are no copies."""
        copies = reach([self], lambda value: [u for u in value.users if _is_a_copy(u, value)])
        return [user for each in copies for user in each.users if user not in copies]

    def number(self, depth: int = _MOST_NESTED_ARITHMETIC) -> float | None:
        """Its value, if it is one number that is computed from constants alone."""
        value = self.origin
        if value.type == "Const" and value.tensor.shape.num_elements() == 1:
            is_real = value.tensor.dtype.is_floating or value.tensor.dtype.is_integer
            return float(tf.get_static_value(value.tensor).item()) if is_real else None
        if depth and value.type in _ARITHMETIC and value.inputs:
            terms = [each.number(depth - 1) for each in value.inputs]
            return None if None in terms else _ARITHMETIC[value.type](*terms)
        return None


def _is_a_copy(user: Value, value: Value) -> bool:
    return user.type in COPIES and user.inputs[0] is value


class Flow:
    """All that `results` are computed from, back to the `inputs`, variables and constants.

    Attributes:
        results: The value of each result.
        inputs: The values of the features and labels that the results need.
        from_data: The values that depend on a feature or a label.
        from_variables: The values that depend on a variable.
    """

    def __init__(self, results: Iterable[tf.Tensor], inputs: Mapping[str, Any]) -> None:
        self._names = {
            id(part): name
            for name, each in inputs.items()
            for part in tf.nest.flatten(each, expand_composites=True)
        }
        self._values: dict[tuple[int, _Call], Value] = {}
        self._arguments: dict[tf.Graph, dict[int, int]] = {}
        self._captures: dict[tf.Graph, dict[int, Any]] = {}
        self._pending: list[Value] = []
        self._by_type: dict[str, list[Value]] = {}
        self.results = [self._value(result, None) for result in results]
        while self._pending:
            value = self._pending.pop()
            self._by_type.setdefault(value.type, []).append(value)
            value.inputs = self._inputs_of(value)
            for each in value.inputs:
                each.users.append(value)
        self.inputs = [value for value in self._values.values() if value.name is not None]
        self.from_data = downstream(self.inputs)
        self.from_variables = downstream(self.of_type(*VARIABLES))

    def of_type(self, *types: str) -> list[Value]:
        """The results of such ops, without the features and labels."""
        return [v for kind in types for v in self._by_type.get(kind, ()) if v.name is None]

    def _inputs_of(self, value: Value) -> list[Value]:
        op, call, index = value.op, value.call, value.tensor.value_index
        if value.name is not None or value.type in _READ_ONLY_A_SHAPE:
            return []
        if value.type == "Placeholder" and call:  # A loop hands this from one pass to the next.
            caller, body, outer = call
            position = self._arguments[body].get(id(value.tensor))
            if position is None:
                return []
            return [
                self._value(caller.inputs[position], outer),
                self._value(body.outputs[position], call),
            ]
        if value.type in _LOOPS or value.type in CONDITIONALS:
            names = ["body"] if value.type in _LOOPS else ["then_branch", "else_branch"]
            bodies = [_body(op, name, index) for name in names]
            if all(bodies):
                first = op.inputs[index if value.type in _LOOPS else 0]
                results = [self._value(body.outputs[index], (op, body, call)) for body in bodies]
                return [self._value(first, call), *results]
        tensors = list(op.inputs)
        if uses_batch_statistics(op):  # It is handed the moving statistics only to update them.
            tensors = tensors[:3]
        return [self._value(tensor, call) for tensor in tensors]

    def _value(self, tensor: tf.Tensor, call: _Call) -> Value:
        while id(tensor) not in self._names:
            across = self._across_a_boundary(tensor, call)
            if across is None:
                break
            tensor, call = across
        key = id(tensor), call
        if key not in self._values:
            self._values[key] = Value(tensor, call, self._names.get(id(tensor)))
            self._pending.append(self._values[key])
        return self._values[key]

    def _across_a_boundary(self, tensor: tf.Tensor, call: _Call) -> tuple[Any, _Call] | None:
        """The same value inside the function that returns it, or outside the one that gets it."""
        op, kind = tensor.op, tensor.op.type
        if kind in _CALLS:
            body = _body(op, "f", tensor.value_index)
            return body and (body.outputs[tensor.value_index], (op, body, call))
        if kind != "Placeholder" or not op.graph.building_function:
            return None
        if call is None:  # The flow began inside a function, such as the body of a TPU's loop.
            if op.graph not in self._captures:
                inner = map(id, op.graph.internal_captures)
                self._captures[op.graph] = dict(zip(inner, op.graph.external_captures))
            captured = self._captures[op.graph].get(id(tensor))
            return (captured, None) if hasattr(captured, "op") else None
        caller, body, outer = call
        if body not in self._arguments:
            self._arguments[body] = {id(each): n for n, each in enumerate(body.inputs)}
        position = self._arguments[body].get(id(tensor))
        if position is None:
            return None
        if caller.type in _LOOPS and source_of(body.outputs[position]) is not tensor:
            return None
        return caller.inputs[position + (caller.type in CONDITIONALS)], outer


def _body(op: tf.Operation, attribute: str, output: int) -> Any:
    """The graph of a function that `op` calls, if TensorFlow has kept it and it has that output."""
    name, graph, body = op.get_attr(attribute).name, op.graph, None
    while graph is not None and body is None:
        body = function_graph(graph, name)
        graph = getattr(graph, "outer_graph", None) if graph.building_function else None
    return body if output < len(getattr(body, "outputs", ())) else None


def uses_batch_statistics(op: tf.Operation) -> bool:
    """Whether this is a fused batch norm in its training mode."""
    kinds = ("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
    return op.type in kinds and op.get_attr("is_training")


def upstream(start: Iterable[Value], passes: Callable[[Value], bool] = bool) -> set[Value]:
    """`start` and what it is computed from. The search goes on only from values that pass."""
    return reach(start, lambda value: value.inputs if passes(value) else ())


def downstream(start: Iterable[Value], passes: Callable[[Value], bool] = bool) -> set[Value]:
    """`start` and what is computed from it. The search goes on only from values that pass."""
    return reach(start, lambda value: value.users if passes(value) else ())
