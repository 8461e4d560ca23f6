"""Each core's own copy of the variables, which lasts for one device loop.

Core 0's copy is written back. So a missing `CrossShardOptimizer` shows, the global step counts a
step once, and the host sees no change until the loop ends.
"""

from __future__ import annotations

import collections
import uuid
from typing import Iterable, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat import graphs
from tfhooks.graph.nodes import Body, after, producer

_READERS = {
    "ReadVariableOp",
    "ResourceGather",
    "ResourceGatherNd",
    "VarIsInitializedOp",
    "VariableShape",
}
_FORWARDERS = {"Enter", "Identity", "Switch"}


def copy_on(core: int, name: str) -> str:
    """The name of a core's handle to its copy of a variable."""
    return f"{name}/core_{core}"


def load(body: Body, variable: tf.NodeDef, cores: range) -> None:
    """Writes each core's handle, which is ready once its copy is filled."""
    dtype = variable.attr["dtype"]
    value = body.add(f"{variable.name}/to_cores", "ReadVariableOp", [variable.name], dtype=dtype)
    for core in cores:
        name = copy_on(core, variable.name)
        handle = body.add(
            f"{name}/handle",
            "VarHandleOp",
            dtype=dtype,
            shape=variable.attr["shape"],
            shared_name=f"simulated_tpu/{uuid.uuid4().hex}",
        )
        filled = body.add(f"{name}/fill", "AssignVariableOp", [handle, value], dtype=dtype)
        body.add(name, "Identity", [handle, *after([filled])], T=tf.resource)


def unload(body: Body, variable: tf.NodeDef, cores: range, done: str, *, store: bool) -> list[str]:
    """Writes the nodes that free the copies once the cores are `done`, and returns them."""
    name, dtype = variable.name, variable.attr["dtype"]
    if store:
        inputs = [copy_on(0, name), *after([done])]
        value = body.add(f"{name}/from_cores", "ReadVariableOp", inputs, dtype=dtype)
        done = body.add(f"{name}/store", "AssignVariableOp", [name, value], dtype=dtype)
    handles = [copy_on(core, name) for core in cores]
    return [
        body.add(f"{handle}/free", "DestroyResourceOp", [handle, *after([done])])
        for handle in handles
    ]


def written(names: Iterable[str], nodes: Iterable[tf.NodeDef]) -> set[str]:
    """The variables among `names` that these nodes may change, and so must be written back."""
    uses = collections.defaultdict(list)
    for node in nodes:
        for position, reference in enumerate(node.input):
            if not reference.startswith("^"):
                uses[producer(reference)].append((node, position))

    def may_write(users: Sequence[tuple[tf.NodeDef, int]]) -> bool:
        return any(
            may_write(uses[node.name])
            if node.op in _FORWARDERS
            else node.op not in _READERS and position not in graphs.read_only_inputs(node)
            for node, position in users
        )

    return {name for name in names if may_write(uses[name])}
