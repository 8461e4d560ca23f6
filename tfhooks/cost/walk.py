"""Flattens a `GraphDef`: functions are inlined, and both kinds of control flow become regions."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import op_signature, recorded_shapes, tpu_computation
from tfhooks.cost.containers import follow_containers
from tfhooks.cost.inference import Inference
from tfhooks.cost.loops import Carried, Loop
from tfhooks.cost.ops import (
    Branch,
    Op,
    Region,
    Shape,
    Value,
    as_shape,
    common,
    either,
    is_known,
    refined,
)
from tfhooks.cost.order import Entry, in_running_order
from tfhooks.graph.gradients import is_gradient
from tfhooks.graph.nodes import Reference, dtypes_of, parse

_FORWARDS = {"Enter", "Identity", "IdentityN", "LoopCond", "NextIteration", "StopGradient"}
_SWITCHES = {"Switch", "_SwitchN"}


def flatten(graph: tf.GraphDef, shape_inputs: Callable[[Op], None]) -> list[Op]:
    """Every op of `graph`. `shape_inputs` may fill the gaps in the shapes of an op's outputs."""
    walk = _Walk(graph, shape_inputs)
    nodes = in_running_order(graph.node)
    while True:
        # A loop variable is taken to keep its first shape or length. If one does not, walk again.
        assumed, walk.ops = (dict(walk.changing_shapes), set(walk.changing_lengths)), []
        _Body(walk, "", Region(), None, {}).add_all(nodes)
        if (walk.changing_shapes, walk.changing_lengths) == assumed:
            return walk.ops


class _Walk:
    """What the graph and the functions that it calls share."""

    def __init__(self, graph: tf.GraphDef, shape_inputs: Callable[[Op], None]) -> None:
        self.ops: list[Op] = []
        self.shape_inputs = shape_inputs
        self.inference = Inference()
        self.functions = {f.signature.name: f for f in graph.library.function}
        self.changing_shapes: dict[str, Shape] = {}
        self.changing_lengths: set[str] = set()
        self._branches: dict[tuple[Region, Value, int], Branch] = {}
        self._calling: set[str] = set()

    def branch(self, parent: Region, choice: Value, index: int) -> Branch:
        return self._branches.setdefault((parent, choice, index), Branch(parent, choice))

    def carry(self, loop: Loop, op: Op, start: Value, declared: Shape) -> Value:
        """Makes `op` the source of a loop variable."""
        shape = refined(declared, self.changing_shapes.get(op.name, start.shape))
        current = Value(op, start.dtype, shape, None, start.contents)
        if start.contents and op.name in self.changing_lengths:
            start.contents.length = None
        length = start.contents.length if start.contents else None
        loop.variables[op.name] = Carried(start, current, declared, length)
        return current

    def close(self, loop: Loop) -> None:
        """Completes a loop whose condition and next values are known."""
        for name, variable in loop.variables.items():
            current = variable.current
            if current.contents and current.contents.length != variable.length:
                self.changing_lengths.add(name)
            if variable.next and loop.condition:
                current.source.inputs += [variable.next, loop.condition]
                shape = refined(variable.declared, common(current.shape, variable.next.shape))
                if shape != current.shape:
                    self.changing_shapes[name] = shape
        loop.count_trips()

    def inline(self, op: Op) -> bool:
        """Adds the ops of the functions that `op` calls, if it is a call, loop or conditional."""
        first = len(self.ops)
        kind = op.type.replace("Stateless", "").replace("Stateful", "")
        if kind == "While":
            op.outputs = self._while(op)
        elif kind in ("If", "Case"):
            op.outputs = self._conditional(op)
        elif kind in ("PartitionedCall", "TPUPartitionedCall") or op.type in self.functions:
            name = op.type if op.type in self.functions else op.attr("f").func.name
            if name in self._calling:  # Recursion, which is then listed as an op with no rule.
                return False
            op.outputs = self._call(name, op, "", op.region, op.inputs)
            forward_call = self._forward_call(op, name)
            for inner in self.ops[first:] if forward_call else ():
                inner.forward_call = forward_call
        else:
            return False
        # The op itself costs nothing now, because the ops of its functions are counted.
        op.type, op.inputs, op.after = "Call", [], op.after + self.ops[first:]
        return True

    def _forward_call(self, op: Op, name: str) -> Op | None:
        """The call whose gradient `op` computes, if `op` has no gradient scope to show it.

        A tape calls a function's gradient outside any scope, with the forward call's results.
        """
        attrs = self.functions[name].attr
        if "forward_function_name" not in attrs or is_gradient(op.node.name):
            return None
        forward = attrs["forward_function_name"].s.decode()
        calls = (earlier for earlier in op.after if "f" in earlier.node.attr)
        return next((call for call in calls if call.attr("f").func.name == forward), None)

    def _call(self, name: str, op: Op, part: str, region: Region, args: list[Value]) -> list[Value]:
        function = self.functions[name]
        names = [arg.name for arg in function.signature.input_arg]
        body = _Body(self, f"{op.name}/{part}", region, op.tpu, dict(zip(names, args)))
        self._calling.add(name)
        body.add_all(in_running_order(function.node_def, set(names)))
        self._calling.discard(name)
        return [body.value(parse(function.ret[arg.name])) for arg in function.signature.output_arg]

    def _conditional(self, op: Op) -> list[Value]:
        choice, *args = op.inputs
        functions = {f"branch{i}": f for i, f in enumerate(op.attr("branches").list.func)} or {
            part: op.attr(f"{part}_branch").func for part in ("else", "then")
        }
        results = [
            self._call(f.name, op, f"{part}/_0/", self.branch(op.region, choice, i), args)
            for i, (part, f) in enumerate(functions.items())
        ]
        return [
            either(self._merge(op, i, [*options, choice]), options)
            for i, options in enumerate(zip(*results))
        ]

    def _while(self, op: Op) -> list[Value]:
        loop, body = Loop(op.region), op.attr("body").func.name
        declared = dict(enumerate(map(as_shape, op.attr("output_shapes").list.shape)))
        changed = _changed_arguments(self.functions[body])
        values = list(op.inputs)
        for i in changed:
            values[i] = self.carry(
                loop, self._merge(op, i, [values[i]]), values[i], declared.get(i)
            )
        (loop.condition,) = self._call(op.attr("cond").func.name, op, "cond/_0/", loop, values)
        results = self._call(body, op, "body/_0/", loop, values)
        for i, variable in zip(changed, loop.variables.values()):
            variable.next = results[i]
        self.close(loop)
        for i, variable in zip(changed, loop.variables.values()):
            values[i] = loop.result(variable)
        return values

    def _merge(self, op: Op, index: int, inputs: list[Value]) -> Op:
        """Adds an op for one result of a loop or branch, so that an unused result costs nothing."""
        merge = Op(f"{op.name}:{index}", tf.NodeDef(op="Merge"), inputs, [], op.region, op.tpu)
        self.ops.append(merge)
        return merge


class _Body:
    """The graph itself, or one call of a function."""

    def __init__(
        self, walk: _Walk, prefix: str, region: Region, tpu: bytes | None, args: dict[str, Value]
    ) -> None:
        self._walk = walk
        self._prefix = prefix
        self._region = region
        self._tpu = tpu
        self._args = args
        self._ops: dict[str, Op] = {}
        self._loops: dict[bytes, Loop] = {}
        self._back_edges: dict[Region, list[tuple[str, Reference]]] = {}

    def add_all(self, nodes: dict[str, Entry]) -> None:
        for name, entry in nodes.items():
            known = [ref for ref in entry.inputs if ref.node in self._ops or ref.node in self._args]
            op = Op(
                self._prefix + name,
                entry.node,
                [self.value(ref) for ref in known if ref.position is not None],
                [self._ops[ref.node] for ref in known if ref.node in self._ops],
                max(map(self._region_after, known), key=attrgetter("depth"), default=self._region),
                self._tpu or tpu_computation(entry.node),
            )
            op.type = entry.type
            if not self._route(op, entry) and not self._walk.inline(op):
                op.outputs = self._walk.inference.outputs(op)
                follow_containers(op)
                self._walk.shape_inputs(op)
            elif not all(is_known(value.shape) for value in op.outputs):
                for value, shape in zip(op.outputs, recorded_shapes(op.node)):
                    value.shape = refined(value.shape, as_shape(shape))
            self._ops[name] = op
            self._walk.ops.append(op)

    def value(self, ref: Reference) -> Value:
        if not ref.output and ref.node in self._args:
            return self._args[ref.node]
        op = self._ops[ref.node]
        position = (ref.position or 0) + (self._offset(op, ref.output) if ref.output else 0)
        return op.outputs[position] if position < len(op.outputs) else Value(op, 0, None)

    def _offset(self, op: Op, output: str) -> int:
        """Where the output of this name starts among all of an op's tensors."""
        function = self._walk.functions.get(op.node.op)
        signature = function.signature if function else op_signature(op.node.op)
        offset = 0
        for arg in signature.output_arg if signature else ():
            if arg.name == output:
                break
            offset += len(dtypes_of(op.attr, arg))
        return offset

    def _region_after(self, ref: Reference) -> Region:
        op = self._ops.get(ref.node)
        if op is None:
            return self._region
        if op.type not in _SWITCHES or ref.position is None:
            return op.region
        if any(earlier.type == "LoopCond" for earlier in op.after):
            return op.region
        return self._walk.branch(op.region, op.inputs[1], ref.position)

    def _route(self, op: Op, entry: Entry) -> bool:
        """Handles the ops that only pass values on, which make up TensorFlow 1's control flow."""
        if op.type in _FORWARDS:
            op.outputs = list(op.inputs)
            if op.type == "Enter":
                op.region = self._loops.setdefault(op.attr("frame_name").s, Loop(op.region))
            elif op.type == "LoopCond" and isinstance(op.region, Loop):
                op.region.condition = op.inputs[0]
        elif op.type in _SWITCHES:
            op.outputs = [op.inputs[0]] * (op.attr("num_outs").i or 2)
        elif op.type == "Merge":
            op.outputs = [self._merge(op, entry)]
        elif op.type == "Exit" and isinstance(op.region, Loop):
            op.outputs = [self._exit(op, op.region)]
        else:
            return False
        return True

    def _merge(self, op: Op, entry: Entry) -> Value:
        region = op.region
        if isinstance(region, Loop):
            self._back_edges.setdefault(region, []).append((op.name, entry.inputs[1]))
            declared = next(map(as_shape, recorded_shapes(op.node)), None)
            return self._walk.carry(region, op, op.inputs[0], declared)
        value = either(op, op.inputs)
        if isinstance(region, Branch):
            op.region = region.parent
            op.inputs.append(region.choice)
        return value

    def _exit(self, op: Op, loop: Loop) -> Value:
        if loop in self._back_edges:
            for name, ref in self._back_edges.pop(loop):
                variable = loop.variables[name]
                variable.next = self.value(ref)
                variable.current.source.after.append(self._ops[ref.node])
            self._walk.close(loop)
        variable = loop.variables[op.inputs[0].source.name]
        op.region = loop.parent
        return loop.result(variable)


def _changed_arguments(body: Any) -> list[int]:
    """The loop variables that a body does not just hand back. The rest are captured tensors."""
    copies = {node.name: node.input[0] for node in body.node_def if node.op == "Identity"}
    changed = []
    for i, (arg, result) in enumerate(zip(body.signature.input_arg, body.signature.output_arg)):
        name = parse(body.ret[result.name]).node
        while name in copies:
            name = parse(copies[name]).node
        if name != arg.name:
            changed.append(i)
    return changed
