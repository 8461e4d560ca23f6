"""Which tensors of a step take memory, and from which op to which.

Without XLA, each op's result is a buffer that lives until its last use. XLA computes cheap ops
again inside the ops that use them, so there only the results of heavy ops are kept.
"""

from __future__ import annotations

import collections
import re
from typing import Any, Hashable, Iterable, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.cost.containers import gets_an_item, item_put_by
from tfhooks.cost.inputs import is_input
from tfhooks.cost.layers import BACKWARD, FORWARD, OPTIMIZER
from tfhooks.cost.loops import Loop
from tfhooks.cost.ops import Op, Value, reads_only_a_shape, regions_around, reverse
from tfhooks.cost.rules import is_product
from tfhooks.graph.ancestors import reach
from tfhooks.graph.updates import is_update
from tfhooks.graph.variables import VARIABLES

_VIEWS = {
    *("Bitcast", "CheckNumerics", "EnsureShape", "ExpandDims", "PreventGradient", "Reshape"),
    *("Snapshot", "Squeeze", "XlaSharding"),
}
_HEAVY = re.compile(
    r"(Arg)?(Max|Min)|Mean|Prod|Sum|Cum(sum|prod)|(Avg|Max)Pool.*|BiasAddGrad|.*Segment.*|TopK.*"
    r"|.*Gather.*|.*Scatter.*|Resize.*|AllToAll|Collective.*|CrossReplicaSum|Tensor(Array|List).*"
)
_MAKES_A_SHAPE = ("BroadcastTo", "Const", "Fill", "Tile")
_HANDLES = {dtype.as_datatype_enum for dtype in (tf.resource, tf.string, tf.variant)}


class Buffer(NamedTuple):
    """A tensor's lifetime. `copies` is None if a loop of unknown length keeps one per trip."""

    value: Value
    first: int
    last: int
    copies: int | None


def reads_a_batch(op: Op) -> bool:
    is_fed = is_input(op) or op.type.startswith("InfeedDequeue")
    return is_fed and any(value.shape != () and _is_numbers(value) for value in op.outputs)


def find_buffers(step: dict[Op, str], *, with_xla: bool) -> list[Buffer]:
    """`first` and `last` are positions in one order in which the step's ops can run."""
    return _Lifetimes(step, with_xla).buffers()


def growing_with_the_batch(step: dict[Op, str], roots: Iterable[Op]) -> set[Op]:
    """The ops whose results have an entry for each example. A weight's gradient has none."""

    def data_of(op: Op) -> list[Op]:
        return [] if reads_only_a_shape(op) else op.sources()

    from_input = reach(roots, reverse(step, data_of))
    forward = {op for op in from_input if step.get(op) == FORWARD}
    # An activation's gradient is later combined with another activation, and a weight's is not.
    meetings = [op for op in step if step[op] == BACKWARD and not forward.isdisjoint(data_of(op))]
    gradients = reach([source for op in meetings for source in data_of(op)], data_of)
    return forward | (gradients & from_input)


def pairing_examples(step: Iterable[Op], growing: set[Op]) -> set[Op]:
    """The ops whose results have an entry for each pair of examples, as a contrastive loss has."""
    pairs: set[Op] = set()
    for op in step:
        shapes = [value.shape for value in op.inputs if value.source in pairs and value.shape]
        if op.type == "MatMul":
            sums_the_batch = op.attr("transpose_a").b or op.sources()[0].type == "Transpose"
            is_pairs = growing.issuperset(op.sources()) and not sums_the_batch and not shapes
        else:
            is_pairs = any(value.shape in shapes for value in op.outputs)
        if is_pairs:
            pairs.add(op)
    return pairs


def powers_of_the_batch(step: dict[Op, str], share: int) -> dict[Op, int]:
    """1 for each op whose work grows with the batch, and 2 if it grows with the batch's square.

    `share` is the batch of one core. What is made in that size, as a first state is, grows too.
    """
    inputs = list(filter(reads_a_batch, step))

    def is_made_for_the_batch(op: Op) -> bool:
        if op.type not in _MAKES_A_SHAPE:
            return False
        shape, dtype = op.outputs[0].shape or (), tf.as_dtype(op.outputs[0].dtype)
        # Integers are mostly shapes and axes, unless the batch itself is a constant.
        return shape[:1] == (share,) and (dtype.is_floating or (len(shape) > 1 and not inputs))

    roots = inputs + [op for op in step if "Random" in op.type or is_made_for_the_batch(op)]
    growing = growing_with_the_batch(step, roots)

    def may_pair(product: Op) -> bool:
        """A weight's gradient is a product of two growing tensors too, but it sums the batch."""
        sizes = product.outputs[0].shape or [None]
        return step[product] == FORWARD and share > 1 and all(n and n % share == 0 for n in sizes)

    pairs = pairing_examples((op for op in step if op.type != "MatMul" or may_pair(op)), growing)
    return {
        op: 1 if pairs.isdisjoint(touched) else 2
        for op, phase in step.items()
        for touched in [[op, *op.sources()]]
        if phase != OPTIMIZER and not growing.isdisjoint(touched)
    }


class _Lifetimes:
    def __init__(self, step: dict[Op, str], with_xla: bool) -> None:
        self._step, self._with_xla = step, with_xla
        self._position = _schedule(step)
        self._loop_ends: dict[Loop, int] = {}
        # The ops that read each array, list or stack.
        self._readers = collections.defaultdict(list)
        for op, position in self._position.items():
            self._loop_ends.update(dict.fromkeys(_loops_around(op), position))
            if op.inputs and op.inputs[0].contents and item_put_by(op) is None:
                self._readers[op.inputs[0].contents].append(op)
        self._values: dict[Hashable, Value] = {}
        self._last: dict[Hashable, int] = {}
        self._copies: dict[Hashable, int | None] = {}

    def buffers(self) -> list[Buffer]:
        # Going backwards, the last use of an op's result is known before its inputs are reached.
        for op in reversed(list(self._position)):
            if not reads_only_a_shape(op):
                self._note_uses(op)
        return [
            Buffer(value, self._position[value.source], self._last[key], self._copies.get(key, 1))
            for key, value in self._values.items()
            if key in self._copies or self._has_memory(value.source)
        ]

    def _note_uses(self, op: Op) -> None:
        until = self._position[op]
        # The op has no buffer, so its inputs stay in memory for as long as its result is in use.
        if not self._has_memory(op):
            keys = [op] if op.type == "Merge" else op.outputs
            until = max([until, *(self._last.get(key, 0) for key in keys)])
        for value in op.inputs:
            loops = set(_loops_around(op)) - set(_loops_around(value.source))
            self._use(value, max([until, *map(self._loop_ends.__getitem__, loops)]))
        item = item_put_by(op)
        if item is not None:
            readers = self._readers[op.inputs[0].contents] if op.inputs[0].contents else []
            self._keep_from_each_trip(
                item, op, max(readers, key=self._position.__getitem__, default=op)
            )
        # The push is not part of the step, so the popped item is kept from here.
        elif op.type == "StackPopV2" and len(op.inputs) > 1:
            self._keep_from_each_trip(op.inputs[1], op.inputs[1].source, op)

    def _use(self, value: Value, until: int) -> Hashable:
        key = value.source if value.source.type == "Merge" else value
        if value.source in self._step and _is_numbers(value):
            self._values.setdefault(key, value)
            self._last[key] = max(self._last.get(key, 0), until, self._position[value.source])
        return key

    def _keep_from_each_trip(self, item: Value, put: Op, reader: Op) -> None:
        """A loop keeps values for its result or its gradient. XLA cannot compute those again."""
        loops = set(_loops_around(put)) - set(_loops_around(reader))
        ends = [
            self._loop_ends[loop] for loop in set(_loops_around(reader)) - set(_loops_around(put))
        ]
        while item.source.type in _VIEWS:
            item = item.source.inputs[0]
        key = self._use(item, max([self._position[reader], *ends]))
        loops &= set(_loops_around(item.source))
        # XLA copies even a weight that the loop has read, where TensorFlow keeps a reference.
        if loops and key in self._values and (self._with_xla or not gets_an_item(item.source)):
            copies: Any = 1
            for loop in loops:
                copies = None if None in (copies, loop.trips) else copies * loop.trips
            self._copies[key] = copies

    def _has_memory(self, op: Op) -> bool:
        if reads_a_batch(op):
            return True
        if op.type == "Merge":  # A loop's variable, or the result of either of two branches.
            return any(op.name in loop.variables for loop in self._loop_ends)
        is_a_view = op.type in _VIEWS or op.type in VARIABLES or gets_an_item(op)
        if is_a_view or is_update(op.type):
            return False
        if not self._with_xla:
            return True
        adds_gradients = op.type == "AddN" and self._step[op] == BACKWARD
        return is_product(op) or adds_gradients or _HEAVY.fullmatch(op.type) is not None


def _schedule(step: dict[Op, str]) -> dict[Op, int]:
    """The graph's order, except that an update runs as soon as it can, and frees its gradient."""
    ranks: dict[Op, int] = {}
    for index, op in enumerate(step):
        earlier = [ranks[each] for each in (*op.after, *op.sources()) if each in ranks]
        ranks[op] = max(earlier, default=0) if step[op] == OPTIMIZER else index
    return {op: position for position, op in enumerate(sorted(step, key=ranks.__getitem__))}


def _loops_around(op: Op) -> list[Loop]:
    """The loops that repeat an op. A TPU's loop over steps is not one, as it counts one trip."""
    return [
        each for each in regions_around(op.region) if isinstance(each, Loop) and each.trips != 1
    ]


def _is_numbers(value: Value) -> bool:
    return value.dtype != 0 and value.dtype not in _HANDLES
