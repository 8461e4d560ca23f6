"""Infeed, outfeed and the exchanges between cores, all played by queues."""

from __future__ import annotations

import uuid
from typing import Callable, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.graph.nodes import Body, after

ENQUEUES = ("InfeedEnqueueTuple", "OutfeedEnqueueTuple")
DEQUEUES = ("InfeedDequeueTuple", "OutfeedDequeueTuple")

COLLECTIVES = ("AllToAll", "CollectivePermute", "CrossReplicaSum")

# The queues are bounded, as a TPU's are, so that a slow host_call holds the cores back.
_CAPACITY = 16


class Queues:
    """Writes one session's queue ops. Each opens its queue by name, so functions need no inputs."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._session_id = uuid.uuid4().hex  # A remote worker keeps queues between sessions.

    def feed(self, body: Body, node: tf.NodeDef, core: int) -> None:
        """Writes the CPU form of either end of a core's infeed or outfeed."""
        queue = f"{'infeed' if node.op.startswith('Infeed') else 'outfeed'}/{core}"
        write = self._enqueue if node.op in ENQUEUES else self._dequeue
        write(body.on(self._device), node.name, queue, node.attr["dtypes"].list.type, node.input)

    def exchange(
        self, body: Body, node: tf.NodeDef, core: int, groups: list[list[int]], site: str
    ) -> None:
        """Writes a core's part in a collective op. `site` is a name that only that op has."""
        name, dtype = node.name, node.attr["T"]
        controls = [reference for reference in node.input if reference.startswith("^")]
        own = body.add(f"{name}/own", "Identity", [node.input[0], *controls], T=dtype)
        sent = []

        def send(value: str, to: int) -> None:
            queue = f"{site}/{core}/{to}"
            sent.append(self._enqueue(body, f"{name}/send_{to}", queue, [dtype.type], [value]))

        def receive(source: int) -> str:
            queue = f"{site}/{source}/{core}"
            return self._dequeue(body, f"{name}/receive_{source}", queue, [dtype.type], [own])

        write = {"AllToAll": _all_to_all, "CollectivePermute": _permute, "CrossReplicaSum": _sum}
        result = write[node.op](body, node, _Core(core, own, send, receive), groups)
        body.add(name, "Identity", [result, *after(sent)], T=dtype)

    def _enqueue(
        self, body: Body, name: str, queue: str, dtypes: Sequence[int], inputs: Sequence[str]
    ) -> str:
        handle = self._open(body, name, queue, dtypes, inputs)
        return body.add(name, "QueueEnqueueV2", [handle, *inputs], Tcomponents=list(dtypes))

    def _dequeue(
        self, body: Body, name: str, queue: str, dtypes: Sequence[int], waits_for: Sequence[str]
    ) -> str:
        handle = self._open(body, name, queue, dtypes, waits_for)
        return body.add(
            name, "QueueDequeueV2", [handle], "components", component_types=list(dtypes)
        )

    def _open(
        self, body: Body, user: str, queue: str, dtypes: Sequence[int], inputs: Sequence[str]
    ) -> str:
        # Waiting for its user's inputs puts the handle in the same iteration of a v1 loop.
        return body.add(
            f"{user}/simulated_queue",
            "FIFOQueueV2",
            after(inputs),
            "handle",
            component_types=list(dtypes),
            capacity=_CAPACITY,
            shared_name=f"simulated_tpu/{self._session_id}/{queue}",
        )


class _Core(NamedTuple):
    """One core's side of a collective op."""

    number: int
    value: str
    send: Callable[[str, int], None]
    receive: Callable[[int], str]

    def group_in(self, groups: list[list[int]]) -> list[int]:
        return next(group for group in groups if self.number in group)


def _sum(body: Body, node: tf.NodeDef, core: _Core, groups: list[list[int]]) -> str:
    """The group's first core adds, and the others wait for it."""
    first, *others = core.group_in(groups)
    if core.number != first:
        core.send(core.value, first)
        return core.receive(first)
    terms = [core.value, *map(core.receive, others)]
    total = body.add(f"{node.name}/total", "AddN", terms, "sum", T=node.attr["T"], N=len(terms))
    for other in others:
        core.send(total, other)
    return total


def _all_to_all(body: Body, node: tf.NodeDef, core: _Core, groups: list[list[int]]) -> str:
    group, dtype = core.group_in(groups), node.attr["T"]

    def axis(kind: str) -> str:
        value = node.attr[f"{kind}_dimension"].i
        return body.constant(f"{node.name}/{kind}_axis", value, tf.int32, *after([core.value]))

    split = f"{node.name}/split"
    body.add(split, "Split", [axis("split"), core.value], T=dtype, num_split=len(group))
    for position, other in enumerate(group):
        core.send(body.output(split, "output", position), other)
    parts = [core.receive(other) for other in group]
    if len(parts) == 1:
        return parts[0]
    inputs = [*parts, axis("concat")]
    return body.add(f"{node.name}/join", "ConcatV2", inputs, T=dtype, N=len(group), Tidx=tf.int32)


def _permute(body: Body, node: tf.NodeDef, core: _Core, pairs: list[list[int]]) -> str:
    """A core that is no pair's target gets zeros."""
    for source, target in pairs:
        if source == core.number:
            core.send(core.value, target)
    for source, target in pairs:
        if target == core.number:
            return core.receive(source)
    return body.add(f"{node.name}/zeros", "ZerosLike", [core.value], "y", T=node.attr["T"])
