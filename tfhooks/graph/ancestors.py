"""Where a tensor comes from: the ops that it needs, the tensor that it copies, its variable."""

from __future__ import annotations

from typing import Any, Callable, Container, Iterable, Iterator, MutableMapping, TypeVar

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import outside

Node = TypeVar("Node")
Value = TypeVar("Value")

_COPIES = ("Cast", "Identity", "Reshape", "Squeeze")
_PASS_A_VARIABLE_ON = ("Enter", "Identity", "RefEnter", "RefSwitch", "Switch")


def reach(start: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """`start`, and every node that `neighbours` leads to from there."""
    found = set(start)
    pending = list(found)
    while pending:
        for node in neighbours(pending.pop()):
            if node not in found:
                found.add(node)
                pending.append(node)
    return found


class ByTensor(MutableMapping[tf.Tensor, Value]):
    """A dict for tensors. TensorFlow 2 refuses to hash those of a function, or of a TPU's loop."""

    def __init__(self, items: Iterable[tuple[tf.Tensor, Value]] = ()) -> None:
        self._values = {(tensor.op, tensor.value_index): value for tensor, value in items}

    def __getitem__(self, tensor: tf.Tensor) -> Value:
        return self._values[tensor.op, tensor.value_index]

    def __setitem__(self, tensor: tf.Tensor, value: Value) -> None:
        self._values[tensor.op, tensor.value_index] = value

    def __delitem__(self, tensor: tf.Tensor) -> None:
        del self._values[tensor.op, tensor.value_index]

    def __iter__(self) -> Iterator[tf.Tensor]:
        return (op.outputs[index] for op, index in self._values)

    def __len__(self) -> int:
        return len(self._values)


def reach_tensors(
    start: Iterable[tf.Tensor], neighbours: Callable[[tf.Tensor], Iterable[tf.Tensor]]
) -> list[tf.Tensor]:
    """As `reach`, for tensors, which need not be hashable."""

    def keys(tensors: Iterable[tf.Tensor]) -> list[tuple[tf.Operation, int]]:
        return [(each.op, each.value_index) for each in tensors]

    found = reach(keys(start), lambda key: keys(neighbours(key[0].outputs[key[1]])))
    return [op.outputs[index] for op, index in found]


def needed_by(fetches: Iterable[Any], known: Container[tf.Operation] = ()) -> set[tf.Operation]:
    """The ops that fetching these would run. The search does not go past a `known` op."""

    def unknown(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
        return [op for op in ops if op not in known]

    start = unknown(getattr(fetch, "op", fetch) for fetch in fetches)
    return reach(start, lambda op: unknown([*op.control_inputs, *(each.op for each in op.inputs)]))


def needed_despite(fed: Iterable[tf.Tensor], fetches: Iterable[Any]) -> set[tf.Operation]:
    """The ops that fetching these would run, in a run that is given the tensors in `fed`."""
    names = {tensor.name for tensor in fed}

    def sources(op: tf.Operation) -> list[tf.Operation]:
        ops = [*op.control_inputs, *(each.op for each in op.inputs if each.name not in names)]
        # Nothing waits for a placeholder that is fed, but any other op is still run for its turn.
        return [op for op in ops if op.type != "Placeholder" or op.outputs[0].name not in names]

    return reach((getattr(fetch, "op", fetch) for fetch in fetches), sources)


def source_of(value: Any) -> Any:
    """The tensor that `value` is a copy, a cast or a reshaping of, or else `value` itself.

    Scripts name a tensor for a hook with `tf.identity`, and reshape it for a host_call.
    """
    while isinstance(value, tf.Tensor) and value.op.type in _COPIES:
        value = value.op.inputs[0]
    return value


def handle_of(op: tf.Operation) -> tf.Operation:
    """The op that defines the variable which `op` reads or updates, even from inside a loop."""
    return handle_behind(op.inputs[0])


def handle_behind(tensor: tf.Tensor) -> tf.Operation:
    """The same for a variable's handle or reference."""
    while True:
        tensor = outside(tensor)
        if tensor.op.type not in _PASS_A_VARIABLE_ON:
            return tensor.op
        tensor = tensor.op.inputs[0]
