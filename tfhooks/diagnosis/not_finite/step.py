"""The parts of a training step that matter for finding a NaN."""

from __future__ import annotations

import collections
import re
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import is_in_current_context, is_in_v1_loop
from tfhooks.graph.ancestors import (
    ByTensor,
    handle_behind,
    handle_of,
    reach,
    reach_tensors,
    source_of,
)
from tfhooks.graph.gradients import Updates, skips_overflows
from tfhooks.graph.nodes import functions_of
from tfhooks.graph.updates import applies_gradient, is_update
from tfhooks.graph.variables import VARIABLES, definitions, holds

ELEMENTWISE = frozenset(
    """Acos Acosh Add AddV2 Asin Atanh Cast Cosh Div Exp Expm1 FloorDiv FloorMod Inv Lgamma Log
    Log1p Mul Pow RealDiv Reciprocal Rsqrt RsqrtGrad Sinh Sqrt SqrtGrad Square SquaredDifference Sub
    Xdivy Xlogy""".split()  # noqa: SIM905
)
# Their results hold only what went in.
MOVES = frozenset(
    """Enter Exit ExpandDims Identity IdentityN Merge NextIteration RefEnter RefIdentity RefSwitch
    Reshape Squeeze StopGradient Switch Transpose""".split()  # noqa: SIM905
)
_REPLICA = re.compile(r"(?:^|/)replica_(\d+)/")  # The first replica's ops have no such scope.


class Cause(NamedTuple):
    """What first had a value that is not finite. With neither `op` nor `name`, it is not known.

    Attributes:
        op: The op that made it.
        name: Or the input or variable that held it.
        operands: What the op made it from, or the largest values that went in.
        example: Its row in the batch.
        owner: The loop, conditional or call of the step that `op` is inside.
        is_inside: Whether it is somewhere inside `op`, which is a loop or a conditional.
        note: A sentence on what is not known.
    """

    op: tf.Operation | None = None
    name: str | None = None
    value: float = float("nan")
    operands: Sequence[float] = ()
    example: int | None = None
    core: int | None = None
    owner: tf.Operation | None = None
    is_inside: bool = False
    note: str = ""


class Step:
    """Make it where the train op was made: on a TPU, inside the loop.

    Attributes:
        ops: The ops that it runs, with their positions in the order in which they were made.
        inputs: The names of the features and labels, by tensor.
        updates: The ops that change each weight, by the op that defines the weight.
        checked: Tensors that are known before any weight changes, and go into the updates.
        held_back: The updates that can wait for `checked` and the loss.
        vouched_for: The weights whose updates get nothing but what has been checked.
    """

    def __init__(
        self,
        train_op: Any,
        loss: tf.Tensor | None,
        inputs: Iterable[Mapping[str, Any]],
        noted: Sequence[Updates],
    ) -> None:
        self.train_op = tf.group(train_op, name="step")
        self.loss = loss
        while self.loss is not None and self.loss.op.type == "Identity":
            self.loss = self.loss.op.inputs[0]  # Scripts make such a copy wait for the train op.
        self.inputs, self._replicas = ByTensor[str](), ByTensor[int]()
        for replica, named in enumerate(inputs):
            for name, value in named.items():
                for part in _parts(value):
                    self.inputs[part], self._replicas[part] = name, replica
        self._needs: dict[tf.Operation, list[tf.Operation]] = {}
        found = reach([self.train_op, *self._loss_ops], self._needed_by)
        ordered = (op for op in self.train_op.graph.get_operations() if op in found)
        self.ops = {op: position for position, op in enumerate(ordered)}
        self._hidden = self._find_hidden()
        self.updates = self._find_updates()
        self.forward = reach(self._loss_ops, self._needed_by)
        changes = {op for ops in self.updates.values() for op in ops}
        self.held_back = [op for op in self.ops if op in changes and self._can_wait(op)]
        self.checked, self.vouched_for = self._find_checked(noted)

    @property
    def _loss_ops(self) -> list[tf.Operation]:
        return [] if self.loss is None else [self.loss.op]

    def is_plain(self, op: tf.Operation) -> bool:
        """Whether it runs exactly once in each step, outside the model's loops and conditionals."""
        return op in self.ops and op not in self._hidden

    def replica_of(self, tensor: tf.Tensor, owner: tf.Operation) -> int | None:
        """Which of a strategy's replicas in this process computes a tensor, if it has several."""
        if tensor in self.inputs:
            return self._replicas[tensor] if any(self._replicas.values()) else None
        scope = _REPLICA.search(owner.name)
        return (
            int(scope[1])
            if scope
            else 0
            if any(_REPLICA.search(op.name) for op in self.ops)
            else None
        )

    def upstream(
        self, start: Iterable[tf.Tensor], sources: Callable[[tf.Tensor], Iterable[tf.Tensor]]
    ) -> list[tf.Tensor]:
        """The tensors that `sources` leads to, in the order in which they were made."""
        found = reach_tensors(start, sources)
        return sorted(found, key=lambda each: (self.ops.get(each.op, 0), each.value_index))

    def ties(self, op: tf.Operation) -> list[tf.Operation]:
        """The control inputs that tie an op to its branch or its loop. Others only add effects."""
        controls = [] if self.is_plain(op) else op.control_inputs
        return [each for each in controls if each in self.ops and not self.is_plain(each)]

    def learning_rate(self, reported: Any) -> tf.Tensor | None:
        """The rate that is reported or, failing that, the one rate of all the update ops."""
        rates = {
            source_of(tensor).name: tensor
            for ops in self.updates.values()
            for op in ops
            if applies_gradient(op.type) and self.is_plain(op)
            for tensor in [_argument(op, "lr", "alpha")]
            if tensor is not None
        }
        if isinstance(reported, tf.Tensor):
            rate = source_of(reported)
            if self.is_plain(rate.op) or rate.op.type == "Const":
                return rate
        return next(iter(rates.values())) if len(rates) == 1 else None

    def is_assigned(self, weight: tf.Operation) -> bool:
        """Whether the weight's new value is itself among the checked tensors."""
        kinds = {op.type for op in self.updates[weight]}
        return weight in self.vouched_for and kinds <= {"Assign", "AssignVariableOp"}

    def changed_rows(self, weight: tf.Operation) -> tf.Tensor | None:
        """The indices of a weight's one sparse update."""
        op, *others = self.updates[weight]
        is_by_row = not others and self.is_plain(op) and "Nd" not in op.type
        return _argument(op, "indices") if is_by_row else None

    def _needed_by(self, op: tf.Operation) -> list[tf.Operation]:
        if op not in self._needs:
            enters_the_tpu_loop = op.type == "Enter" and is_in_current_context(op)
            needs = [*(each.op for each in op.inputs), *op.control_inputs]
            self._needs[op] = [] if enters_the_tpu_loop else needs
        return self._needs[op]

    def _find_hidden(self) -> set[tf.Operation]:
        """Gradients put some ops that only one branch runs outside the conditional's context."""
        hidden: set[tf.Operation] = set()
        in_a_branch: set[tf.Operation] = set()
        for op in self.ops:
            if op.type in ("Switch", "RefSwitch"):
                is_in_a_branch = op.inputs[1].op.type != "LoopCond"
            else:
                rejoins = op.type in ("Merge", "RefMerge", "Exit")
                is_in_a_branch = not rejoins and not in_a_branch.isdisjoint(self._needs[op])
            if is_in_a_branch:
                in_a_branch.add(op)
            if is_in_a_branch or not is_in_current_context(op):
                hidden.add(op)
        return hidden

    def _find_updates(self) -> dict[tf.Operation, list[tf.Operation]]:
        weights = {op for each in tf.trainable_variables() for op in definitions(each)}
        updates = collections.defaultdict(list)
        for op in self.ops:
            if is_update(op.type):
                changed = [handle_of(op)]
                weights.update(changed if applies_gradient(op.type) else ())
            else:
                handles = [each for each in op.inputs if each.dtype == tf.resource]
                inner = ops_inside(op) if handles and op not in self._hidden else []
                has_updates = any(is_update(each.type) for each in inner)
                changed = [handle_behind(each) for each in handles if has_updates]
            for variable in changed:
                updates[variable].append(op)
        return {
            variable: ops
            for variable, ops in updates.items()
            if variable in weights and variable.type in VARIABLES and holds(variable).is_floating
        }

    def _can_wait(self, op: tf.Operation) -> bool:
        return op not in self.forward and not is_in_v1_loop(op)

    def _find_checked(self, noted: Sequence[Updates]) -> tuple[list[tf.Tensor], set[tf.Operation]]:
        users = collections.defaultdict(list)
        for op in self.ops:
            for needed in self._needs[op]:
                users[needed].append(op)
        too_late = reach(self.held_back, users.__getitem__)

        def is_usable(tensor: tf.Tensor) -> bool:
            return self.is_plain(tensor.op) and tensor.op not in too_late

        gradients = collections.defaultdict(list)
        for _, variables, results in (call for each in noted for call in each.gradients):
            for variable, gradient in zip(variables, results):
                for op in definitions(variable) if gradient is not None else ():
                    gradients[op].append(getattr(gradient, "values", gradient))
        direct = {
            weight: [tensor for op in ops for tensor in _given_to(op)]
            for weight, ops in self.updates.items()
            if all(self.is_plain(op) and is_update(op.type) for op in ops)
        }
        # Where the update is inside a conditional or comes in another run, the gradient stands in.
        skips = any(skips_overflows(each, self.ops) for each in noted)
        given = {**{op: [] if skips else found for op, found in gradients.items()}, **direct}
        checked = ByTensor((t, None) for found in given.values() for t in found if is_usable(t))
        vouched_for = {weight for weight, found in given.items() if all(map(is_usable, found))}
        return list(checked), vouched_for


def as_scalar(value: Any, dtype: tf.DType) -> tf.Tensor:
    """A loss or a rate, which may have been given with a shape."""
    tensor = tf.cast(value, dtype)
    return tensor if tensor.shape.ndims == 0 else tf.reduce_mean(tensor)


def ops_inside(op: tf.Operation) -> list[tf.Operation]:
    """Those of the functions that a loop, conditional or call runs, at any depth."""
    inner = [each for graph in functions_of(op).values() for each in graph.get_operations()]
    return [*inner, *(deeper for each in inner for deeper in ops_inside(each))]


def example_in(shape: Sequence[int], index: Sequence[Any], batch: int | None) -> int | None:
    """The row of an element, if the first axis, and no other, has the length of the batch."""
    return int(index[0]) if list(shape[:1]) == [batch] and batch not in shape[1:] else None


def _parts(value: Any) -> list[tf.Tensor]:
    flat = tf.nest.flatten(value, expand_composites=True)
    return [each for each in flat if isinstance(each, tf.Tensor)]


def _argument(op: tf.Operation, *names: str) -> tf.Tensor | None:
    arguments = zip(op.op_def.input_arg, op.inputs)
    return next((tensor for argument, tensor in arguments if argument.name in names), None)


def _given_to(update: tf.Operation) -> list[tf.Tensor]:
    """The numbers that an update gets and that the step computes, such as a gradient and a rate."""
    floats = [each for each in list(update.inputs)[1:] if each.dtype.is_floating]
    sources = [source_of(each) if each.shape.ndims == 0 else each for each in floats]
    stored = ("Const", "ReadVariableOp", *VARIABLES)
    return [each for each in sources if each.dtype.is_floating and each.op.type not in stored]
