"""Rewrites a TPU graph as one that the CPU runs, with the replicated computation once a core.

The host's nodes and core 0's keep their names, so fetches, errors and traces need no translation.
"""

from __future__ import annotations

import itertools
import re
from typing import Mapping

import tensorflow.compat.v1 as tf

from tfhooks.compat import graphs
from tfhooks.graph.nodes import Body, after, callees, producer
from tfhooks.simulator import variables
from tfhooks.simulator.queues import COLLECTIVES, DEQUEUES, ENQUEUES, Queues

_DO_NOTHING = ("ShutdownDistributedTPU", "TPUReplicateMetadata")
_RETURN_NOTHING = ("ConfigureDistributedTPU", "TPUCompilationResult")
# In a function, an input spells out its producer's output, which the CPU's op names differently.
_OUTPUT_NAMES = {
    **dict.fromkeys(DEQUEUES, (":outputs:", ":components:")),
    "XlaEinsum": (":product:", ":output:"),
}
_FINISHED = "simulated_tpu/finished"
# `kTpuAllTypes` in tensorflow/core/tpu/tpu_defs.h. TensorFlow checks the infeed's types itself.
_TPU_DTYPES = re.compile(
    r"bool|u?int(4|8|16|32|64)|float(16|32|64)|bfloat16|float8_e(4m3fn|5m2)|complex64"
    r"|qint8|quint8|qint32"
)
_NOT_SIMULATED = re.compile(r"(Infeed|Outfeed|Prelinearize|Xla[A-Z]).*|.*TPU.*")


def is_tpu_graph(graph: tf.Graph) -> bool:
    return any(op.type in _DO_NOTHING + _RETURN_NOTHING for op in graph.get_operations())


class Lowering:
    """Makes the CPU form of `source`. On `remote` workers, the hosts' nodes stay where they are.

    All cores compute on the first host, where their queues are.
    """

    def __init__(self, source: tf.GraphDef, cores_per_host: int, *, remote: bool) -> None:
        self._remote = remote
        self._result = tf.GraphDef(versions=source.versions)
        self._functions = {each.signature.name: each for each in source.library.function}
        self._function_ids = itertools.count()
        self._replicas = _replicas_in(source, cores_per_host)
        self._cores = range(len(self._replicas))

        self._nodes = {node.name: node for node in source.node}
        self._replicated = {
            name: node
            for name, node in self._nodes.items()
            if graphs.tpu_computation(node) and node.op != "TPUReplicatedInput"
        }
        used = {producer(each) for node in self._replicated.values() for each in node.input}
        self._variables = {
            name: node
            for name, node in self._nodes.items()
            if node.op == "VarHandleOp" and name in used and name not in self._replicated
        }
        self._infeeds = _infeeds_by_next_iteration(self._replicated)
        feeds = [node for node in source.node if node.op == "OutfeedDequeueTuple"]
        self._tpu_device = self._cpu_of(feeds[0].device if feeds else "")
        self._tpu_host = Body(self._result.node, device=self._tpu_device)
        self._queues = Queues(self._tpu_device)

    def graph_def(self) -> tf.GraphDef:
        for variable in self._variables.values():
            variables.load(self._tpu_host, variable, self._cores)
        for core, node in itertools.product(self._cores, self._replicated.values()):
            self._add_to_core(node, core)
        results: set[str] = set()
        for name, node in self._nodes.items():
            if name not in self._replicated and node.op != "TPUReplicatedInput":
                results.update(self._add_to_host(node))
        self._finish(results)
        return self._result

    def _cpu_of(self, device: str) -> str:
        if not self._remote or not device:
            return ""
        return (
            tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0).to_string()
        )

    def _seen_by(self, core: int, reference: str) -> str:
        """What an input of the replicated computation refers to on one core."""
        name = producer(reference)
        caret = "^" if reference.startswith("^") else ""
        if name in self._replicated:
            return f"{caret}core_{core}/{reference.lstrip('^')}" if core else reference
        if name in self._variables:
            return caret + variables.copy_on(core, name)
        if self._nodes[name].op == "TPUReplicatedInput":
            values = [each for each in self._nodes[name].input if not each.startswith("^")]
            own = values[core % len(values)]
            return caret + producer(own) if caret else own
        return reference

    def _add_to_core(self, original: tf.NodeDef, core: int) -> None:
        inputs = [*original.input, *after(self._infeeds.get(original.name, []))]
        # A v1 loop allows no control edge from outside, such as the one from the host.
        if original.op == "ControlTrigger":
            inputs = [each for each in inputs if producer(each) in self._replicated]
        node = _edited(
            original,
            self._seen_by(core, original.name),
            [self._seen_by(core, each) for each in inputs],
        )
        groups = _groups(original, self._nodes, self._cores)
        self._add(self._tpu_host, node, core, original.name, groups)

    def _add_to_host(self, node: tf.NodeDef) -> list[str]:
        """Adds a node of the host, and returns the cores' results that it uses and so waits for."""
        is_on_a_core = (
            "TPU" in node.device.rpartition("/")[2]
        )  # Such as Mesh TensorFlow's variables.
        body = (
            self._tpu_host
            if is_on_a_core
            else Body(self._result.node, device=self._cpu_of(node.device))
        )
        results = [each for each in node.input if producer(each) in self._replicated]
        if node.op == "TPUReplicatedOutput":
            values = [self._seen_by(core, node.input[0]) for core in self._cores]
            types = [node.attr["T"].type] * len(values)
            body.add(node.name, "IdentityN", [*values, f"^{_FINISHED}"], T=types)
        elif results:
            self._add(body, _edited(node, node.name, [*node.input, f"^{_FINISHED}"]))
        else:
            self._add(body, node)
        return results

    def _finish(self, results: set[str]) -> None:
        body = self._tpu_host
        ends = [self._seen_by(core, result) for core in self._cores for result in results]
        done = body.add("simulated_tpu/cores_done", "NoOp", after(ends))
        written = variables.written(self._variables, self._replicated.values())
        unloads = [
            node
            for name, variable in self._variables.items()
            for node in variables.unload(body, variable, self._cores, done, store=name in written)
        ]
        body.add(_FINISHED, "NoOp", after([done, *unloads]))

    def _add(
        self,
        body: Body,
        node: tf.NodeDef,
        core: int | None = None,
        site: str = "",
        groups: list[list[int]] | None = None,
    ) -> None:
        """Writes the CPU form of a node of the host, or of `core`'s copy of the node at `site`."""
        if node.op == "OutfeedDequeueTuple":
            _require_sendable(node)
        if node.op in _DO_NOTHING:
            body.add(node.name, "NoOp", after(node.input))
        elif node.op in _RETURN_NOTHING:
            body.constant(node.name, "", tf.string)
        elif node.op in ENQUEUES + DEQUEUES:
            self._queues.feed(
                body, node, self._replicas[_place_fed_by(node)] if core is None else core
            )
        elif node.op == "XlaEinsum":  # What TensorFlow 1.15 makes of tf.einsum on a TPU.
            attrs = {"T": node.attr["T"], "equation": node.attr["equation"]}
            body.add(node.name, "Einsum", node.input, N=2, **attrs)
        elif groups is not None and core is not None:
            self._queues.exchange(body, node, core, groups, site)
        else:
            _require_simulated(node)
            self._adapt(body.copy(node), core, site)

    def _adapt(self, node: tf.NodeDef, core: int | None, site: str) -> None:
        graphs.remove_marks(node)
        if core and "frame_name" in node.attr:
            node.attr["frame_name"].s += b"/core_%d" % core
        if core and "seed2" in node.attr and (node.attr["seed"].i or node.attr["seed2"].i):
            # With one seed, all cores would drop out the same units.
            node.attr["seed2"].i += core << 32
        if core is not None and "parallel_iterations" in node.attr:
            node.attr["parallel_iterations"].i = 1  # The queues must see iterations in order.
        if node.op in self._functions:
            node.op = self._add_function(node.op, core, site)
        for callee in callees(node):
            if callee.name in self._functions:
                callee.name = self._add_function(callee.name, core, site)

    def _add_function(self, name: str, core: int | None, site: str) -> str:
        """Writes a copy of a function for one caller, and returns the copy's name."""
        source = self._functions[name]
        neighbours = {node.name: node for node in source.node_def}

        def respelled(reference: str) -> str:
            node = neighbours.get(producer(reference))
            spellings = _OUTPUT_NAMES.get(node.op) if node else None
            return reference.replace(*spellings) if spellings else reference

        function = self._result.library.function.add()
        function.CopyFrom(source)
        function.ClearField("node_def")
        function.signature.name = f"{name}_simulated_{next(self._function_ids)}"
        body = Body(function.node_def, is_function=True)
        for original in source.node_def:
            node = _edited(original, original.name, [respelled(each) for each in original.input])
            groups = _groups(original, neighbours, self._cores)
            self._add(body, node, core, f"{site}/{name}/{node.name}", groups)
        for output, reference in source.ret.items():
            function.ret[output] = respelled(reference)
        return function.signature.name


def _replicas_in(graph: tf.GraphDef, cores_per_host: int) -> dict[tuple[int, int], int]:
    computations = [node for node in graph.node if node.op == "TPUReplicateMetadata"]
    if len(computations) > 1:
        raise NotImplementedError(
            f"simulate_tpu runs one TPU computation in a graph, and this has {len(computations)}. "
            "Build each tf.tpu.rewrite, shard or replicate in a graph of its own."
        )
    return graphs.replicas_by_place(computations[0], cores_per_host) if computations else {}


def _infeeds_by_next_iteration(nodes: Mapping[str, tf.NodeDef]) -> dict[str, list[str]]:
    """For each `NextIteration` of a v1 loop, the infeed dequeues that it must wait for.

    The loop would otherwise skip a dequeue whose batch the model ignores, and the host would block
    on a full infeed. A dequeue's only input is a loop variable, which leads to that op.
    """
    infeeds: dict[str, list[str]] = {}
    for dequeue in [name for name, node in nodes.items() if node.op == "InfeedDequeueTuple"]:
        names = [dequeue]
        for op in ("Identity", "Switch", "Merge", "NextIteration"):
            inputs = [producer(each) for name in names for each in nodes[name].input]
            names = [name for name in inputs if name in nodes and nodes[name].op == op]
        for name in names:
            infeeds.setdefault(name, []).append(dequeue)
    return infeeds


def _edited(original: tf.NodeDef, name: str, inputs: list[str]) -> tf.NodeDef:
    node = tf.NodeDef()
    node.CopyFrom(original)
    node.name, node.input[:] = name, inputs
    return node


def _place_fed_by(node: tf.NodeDef) -> tuple[int, int]:
    """The task and the ordinal of the core that a feed op serves. -1 means the op's device."""
    ordinal = node.attr["device_ordinal"].i if "device_ordinal" in node.attr else -1
    device = tf.DeviceSpec.from_string(node.device)
    return device.task or 0, ordinal if ordinal >= 0 else device.device_index


def _groups(
    node: tf.NodeDef, neighbours: Mapping[str, tf.NodeDef], cores: range
) -> list[list[int]] | None:
    """A collective op's groups of cores, or its pairs of a source and a target. Else None."""
    if node.op not in COLLECTIVES:
        return None
    assignment = neighbours.get(producer(node.input[1]))
    if assignment is None or assignment.op != "Const":
        raise NotImplementedError(
            f'simulate_tpu needs the cores of "{node.name}" as a Python list.'
        )
    groups = tf.make_ndarray(assignment.attr["value"].tensor)
    if node.op != "CollectivePermute" and (groups.ndim != 2 or sorted(groups.flat) != list(cores)):
        raise ValueError(
            f'The group_assignment of "{node.name}" is {groups.tolist()}. It must be a list of '
            f"groups that names each of the TPU's {len(cores)} cores once."
        )
    return groups.tolist()


def _require_simulated(node: tf.NodeDef) -> None:
    """Refuses a node that the simulator has no CPU form for."""
    if graphs.is_outside_compiled(node):
        raise NotImplementedError(
            f'simulate_tpu cannot simulate outside compilation, which "{node.name}" uses. '
            "Send the values to a host_call instead."
        )
    if _NOT_SIMULATED.fullmatch(node.op):
        raise NotImplementedError(
            f'simulate_tpu cannot simulate the op {node.op} ("{node.name}"). Of the ops that '
            "only a TPU runs, it has CrossReplicaSum, AllToAll, CollectivePermute, and "
            "TPUEstimator's infeed and outfeed."
        )


def _require_sendable(dequeue: tf.NodeDef) -> None:
    """Refuses an `OutfeedDequeueTuple` whose tensors could not leave a TPU."""
    dtypes = map(tf.as_dtype, dequeue.attr["dtypes"].list.type)
    shapes = map(tf.TensorShape, dequeue.attr["shapes"].list.shape)
    for dtype, shape in zip(dtypes, shapes):
        tensor = f"A {dtype.name} tensor of shape {shape} in host_call, eval_metrics or predictions"
        if not _TPU_DTYPES.fullmatch(dtype.name):
            raise TypeError(
                f"{tensor} cannot cross the outfeed: a TPU has no {dtype.name} type. "
                "Send float32, int32 or int64, and convert it on the host."
            )
        if not shape.is_fully_defined():
            raise ValueError(
                f"{tensor} cannot cross the outfeed, which needs every dimension when the graph "
                "is built. Pad it to a fixed size, or state its size with tf.reshape."
            )
