"""Finds the updates that would give each core weights of its own.

The cores start alike and differ only by their input and their number. So a value is a core's own if
one of these reaches it other than through a sum across cores. No weight may be updated with such a
value, unless each core is meant to have its own, as in Mesh TensorFlow.
"""

from __future__ import annotations

import collections
import re
from typing import Iterator, Tuple

import tensorflow.compat.v1 as tf

from tfhooks.check.computation import Computation, Scope
from tfhooks.graph.ancestors import reach
from tfhooks.graph.nodes import callees
from tfhooks.graph.updates import applies_gradient, is_update

_SAME_ON_EACH_CORE = re.compile(r"CrossReplicaSum|ShapeN?|Size|Rank|(Zeros|Ones)Like")
_CALLS = re.compile(r"(Stateless)?(If|Case|While)|(Stateful)?PartitionedCall")

# A tensor is named by the chain of calls that leads to its function, and its reference there.
_Value = Tuple[str, str]


def unshared_updates(
    computation: Computation, is_broadcast: bool
) -> Iterator[tuple[str, tf.Operation | None]]:
    """The variable's name and the op, for each update of a weight by one core's own value.

    The op is None where TensorFlow has not kept it.
    """
    flow = _Flow(computation)
    weights = computation.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    trainable = {each.op.name for each in weights}
    ops = computation.graph.get_operations()
    own_inputs = [("", op.name) for op in ops if op.type == "TPUReplicatedInput"]
    updates = []
    for scope, node, handle, values in flow.writes:
        variable = flow.origin_of(handle)
        if variable in own_inputs:
            continue
        if variable[1] in trainable or applies_gradient(node.op):
            updates.append((scope, node, variable[1], values))
        else:  # A variable that is not a weight, such as an accumulator, passes its value on.
            flow.connect(values, [variable])
    own = reach(own_inputs + ([] if is_broadcast else flow.infeed), flow.users.__getitem__)
    for scope, node, name, values in updates:
        if own.intersection(values):
            yield name, scope.operation(node)


class _Flow:
    """Which value is computed from which, with each call of a function followed on its own."""

    def __init__(self, computation: Computation) -> None:
        self.writes: list[tuple[Scope, tf.NodeDef, _Value, list[_Value]]] = []
        self.infeed: list[_Value] = []
        self.users: dict[_Value, list[_Value]] = collections.defaultdict(list)
        self._origins: dict[_Value, _Value] = {}
        outermost, *functions = computation.scopes
        self._functions = {scope.function.signature.name: scope for scope in functions}
        self._add_scope(outermost, site="")

    def connect(self, sources: list[_Value], results: list[_Value]) -> None:
        for source in sources:
            self.users[source] += results

    def origin_of(self, value: _Value) -> _Value:
        """The value before it was handed into loops, branches and functions."""
        while value in self._origins:
            value = self._origins[value]
        return value

    def _hand_on(self, sources: list[_Value], copies: list[_Value]) -> None:
        for source, copy in zip(sources, copies):
            self._origins[copy] = source
            self.connect([source], [copy])

    def _add_scope(self, scope: Scope, site: str) -> None:
        for node in scope.nodes.values():
            inputs = [(site, each) for each in node.input if not each.startswith("^")]
            outputs = [(site, output.reference) for output in scope.outputs(node)]
            if node.op.startswith("InfeedDequeue"):
                self.infeed += outputs
            elif node.op in ("Enter", "Identity", "IdentityN"):
                self._hand_on(inputs, outputs)
            elif node.op == "Switch":
                self._hand_on([inputs[0], inputs[0]], outputs)
            elif is_update(node.op):
                self.writes.append((scope, node, inputs[0], inputs[1:]))
            elif node.op in self._functions or _CALLS.fullmatch(node.op):
                self._add_call(node, f"{site}/{node.name}", inputs, outputs)
            elif not _SAME_ON_EACH_CORE.fullmatch(node.op):
                self.connect(inputs, outputs)

    def _add_call(
        self, node: tf.NodeDef, site: str, inputs: list[_Value], outputs: list[_Value]
    ) -> None:
        is_loop = node.op.endswith("While")
        called = [node.attr["body"].func] if is_loop else callees(node)
        for name in {node.op, *(each.name for each in called)}.intersection(self._functions):
            scope, inside = self._functions[name], f"{site}/{name}"
            signature, returned = scope.function.signature, scope.function.ret
            arguments = [(inside, each.name) for each in signature.input_arg]
            results = [(inside, returned[each.name]) for each in signature.output_arg]
            # A conditional's first input chooses the branch.
            self._hand_on(inputs[len(inputs) - len(arguments) :], arguments)
            self._add_scope(scope, inside)
            for result, target in zip(results, arguments if is_loop else outputs):
                self.connect([result], [target])
            if is_loop:
                self._hand_on(arguments, outputs)
