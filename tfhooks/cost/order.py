"""Puts a graph's or a function's nodes in an order in which they could run."""

from __future__ import annotations

from collections import defaultdict
from typing import Collection, Iterable, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.graph.nodes import Reference, parse


class Entry(NamedTuple):
    node: tf.NodeDef
    type: str
    inputs: list[Reference]


def in_running_order(
    nodes: Iterable[tf.NodeDef], arguments: Collection[str] = ()
) -> dict[str, Entry]:
    """The nodes by name, each after its inputs. A loop's results come after its whole body."""
    entries = {
        node.name: Entry(node, _without_ref(node.op), [parse(name) for name in node.input])
        for node in nodes
    }
    for name, entry in entries.items():
        for ref in entry.inputs:
            if ref.node not in entries and ref.node not in arguments:
                raise ValueError(f'The graph is incomplete: "{name}" needs "{ref.node}".')
    waits_for = {
        name: [ref.node for ref in entry.inputs if ref.node in entries]
        for name, entry in entries.items()
    }
    _cut_cycles(entries, waits_for)
    ordered: dict[str, Entry] = {}
    seen = set()
    pending = [(name, False) for name in reversed(list(entries))]
    while pending:  # Depth first, without recursion: a graph may be a chain of 100,000 ops.
        name, ready = pending.pop()
        if ready:
            ordered[name] = entries[name]
        elif name not in seen:
            seen.add(name)
            pending.append((name, True))
            pending += [(earlier, False) for earlier in waits_for[name] if earlier not in seen]
    return ordered


def _cut_cycles(entries: dict[str, Entry], waits_for: dict[str, list[str]]) -> None:
    """In TensorFlow 1's loops, Merge -> Switch -> the body -> NextIteration -> Merge."""
    body_ends: dict[str, list[str]] = defaultdict(list)  # By the name of the loop's condition.
    for entry in entries.values():
        if entry.type == "Switch":
            merge, condition = (ref.node for ref in entry.inputs[:2])
            if condition in entries and entries[condition].type == "LoopCond":
                body_ends[condition] += waits_for[merge][1:2]
    for name, entry in entries.items():
        if entry.type == "Merge":
            waits_for[name] = [n for n in waits_for[name] if entries[n].type != "NextIteration"]
        elif entry.type == "Exit":
            waits_for[name] += body_ends[entries[entry.inputs[0].node].inputs[1].node]


def _without_ref(op_type: str) -> str:
    """RefSwitch, RefEnter and the like do for reference variables what Switch and Enter do."""
    return op_type[3:] if op_type.startswith("Ref") else op_type
