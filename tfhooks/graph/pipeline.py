"""A job's input in its graph: the ops that read it, its stages, and what the runtime calls them."""

from __future__ import annotations

import functools
import os
import re
from typing import Any, Iterable, Iterator, Tuple

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import function_def, function_graph, is_outermost, op_signature
from tfhooks.core.stages import INNER, Path
from tfhooks.graph.ancestors import reach
from tfhooks.graph.nodes import callees, graphs_around

_READS_INPUT = re.compile(r"IteratorGetNext.*|MultiDeviceIteratorGetNext.*|QueueDequeue.*")
_VARIANTS = re.compile(
    r"^(Experimental|Legacy|Forever|Finite|Memory|File|From)|Parallel|Dataset|Impl"
)
# TensorFlow adds and removes these by itself.
_PLUMBING = re.compile(
    r"Root|Model|Optimize|Options|Finalize|Prefetch|MaxIntraOpParallelism|PrivateThreadPool"
    r"|Rebatch|AutoShard|Shard"
)
# What a pairing of the runtime's stages with the graph's costs for each thing that it assumes.
_LIKELY, _FUSED, _UNLIKELY = 1, 3, 100

Groups = Tuple[Tuple[tf.Operation, ...], ...]


def reads_among(ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """Those that wait for a batch: from an iterator, from a queue or from Python."""

    def reads(op: tf.Operation) -> bool:
        if any("AccumulatorApplyGradient" in each.type for each in op.control_inputs):
            return False  # With this dequeue, SyncReplicasOptimizer waits for the other workers.
        is_from_python = "PyFunc" in op.type and bool(op.outputs) and not list(op.inputs)
        return is_from_python or _READS_INPUT.fullmatch(op.type) is not None

    return [op for op in ops if reads(op) and is_outermost(op)]


def input_fn_results(graph: tf.Graph, step_ops: set[tf.Operation]) -> list[tf.Operation]:
    """The last of the ops that an Estimator's `input_fn` adds to each step."""
    made = []
    for op in graph.get_operations():  # They are in the order in which they were made.
        if op in step_ops:
            callers = {frame[2] for frame in op.traceback or ()}
            if "_call_model_fn" in callers:
                break
            if "_call_input_fn" in callers and op.type != "Const" and is_outermost(op):
                made.append(op)
    used = {each.op for op in made for each in op.inputs}
    # What leads into a loop or a branch is no result, and may never be computed.
    return [op for op in made if op not in used and all(map(_stays_outermost, op.outputs))]


def _stays_outermost(tensor: tf.Tensor) -> bool:
    readers = tensor.consumers()
    return not readers or any(map(is_outermost, readers))


def kind_of(name: str) -> str:
    """What an op's type and the runtime's name for it have in common.

    >>> kind_of("ParallelMapDatasetV2"), kind_of("ParallelMapV2"), kind_of("ForeverRepeat")
    ('Map', 'Map', 'Repeat')
    """
    return _VARIANTS.sub("", re.sub(r"V\d$", "", name))


def last_stages(graph: tf.Graph) -> list[tf.Operation]:
    """The end of each pipeline that has an iterator."""
    ops, ends = graph.get_operations(), []
    for op in ops:
        if op.type in ("MakeIterator", "MultiDeviceIteratorInit"):
            ends += _inputs_of(op)
        elif op.type == "OneShotIterator":
            # Its function has copies of the stages, which TensorFlow 1 puts in a further scope.
            copies = [f"/{node.name}" for node in _nodes_of(op) if "Dataset" in node.op]
            stages = filter(_is_stage, ops)
            copied = [s for s in stages if any(copy.endswith(f"/{s.name}") for copy in copies)]
            ends += copied[-1:]
    return ends


def all_stages(graph: tf.Graph) -> set[tf.Operation]:
    return reach(last_stages(graph), lambda op: [*_inputs_of(op), *_inner_ends(op)])


def works_ahead(end: tf.Operation) -> bool:
    """Whether a pipeline makes its next batch while the step runs, on a thread of its own."""
    kinds = [kind_of(op.type) for op in (end, *_inputs_of(end))]
    if kinds[0] in ("Prefetch", "MapAndBatch") or "Parallel" in end.type:
        return True
    if kinds == ["Batch", "Map"]:  # TensorFlow fuses them into a MapAndBatch.
        return True
    passes_on = _PLUMBING.fullmatch(kinds[0]) or kinds[0] in ("Repeat", "Take")
    return bool(passes_on) and any(map(works_ahead, _inputs_of(end)))


def has_parallel_stage(graph: tf.Graph) -> bool:
    """Whether a stage of the input calls its function on several threads at once."""
    return any(re.search("Parallel|MapAndBatch", op.type) for op in all_stages(graph))


def op_types_in(stage: tf.Operation) -> set[str]:
    """Those in the function of a stage such as a `map`."""
    return {node.op for node in _nodes_of(stage)}


def is_pure(stage: tf.Operation) -> bool:
    """Whether a stage's function has no state, such as that of a random op or of Python."""
    signatures = (op_signature(each, stage.graph) for each in op_types_in(stage))
    return not any(each.is_stateful for each in signatures if each is not None)


def is_made_by(op: tf.Operation, *, function: str = "", file: str = "") -> bool:
    """Whether a function or a file of this name was on the stack as the op was made."""
    frames = op.traceback or ()
    return any(frame[2] == function or os.path.basename(frame[0]) == file for frame in frames)


def stages_at(ends: Iterable[tf.Operation], path: Path, position: int) -> list[tf.Operation]:
    """The stages of the graph that the runtime runs as `path[position]`.

    TensorFlow fuses, renames, adds and drops stages, so the two are paired as a diff pairs lines.
    There are several if they were fused, or if several pipelines look alike.
    """
    pairings = [_pair(end, path) for end in ends]
    least = min((cost for cost, _ in pairings), default=0)
    found: list[tf.Operation] = []
    for groups in (groups for cost, groups in pairings if cost == least):
        found += groups[position]
        # A map that is fused with a filter runs both functions, and another map then follows.
        before = [kind_of(link.name) for link in path[: position + 1]][-3:]
        if before == ["Map", "Filter", "Map"] and not groups[position - 2]:
            found += groups[position - 1]
    return found


def _pair(end: tf.Operation, path: Path) -> tuple[int, Groups]:
    @functools.lru_cache(maxsize=None)
    def best(op: tf.Operation | None, at: int) -> tuple[int, Groups]:
        return min(choices(op, at), key=lambda each: each[0]) if at < len(path) else (0, ())

    def choices(op: tf.Operation | None, at: int) -> Iterator[tuple[int, Groups]]:
        name, kind = kind_of(path[at].name), kind_of(op.type) if op else ""
        if op is not None:
            first, _, second = name.partition("And")  # As in MapAndBatch.
            is_idle = kind == "Map" and op_types_in(op) <= {"Identity"}
            if kind in (name, first):
                branch = path[at + 1].branch if at + 1 < len(path) else 0
                inputs = _inner_ends(op) if branch == INNER else _inputs_of(op)[branch:]
                cost, rest = best(inputs[0] if inputs else None, at + 1)
                yield cost + 2 * _LIKELY * is_idle, ((op,), *rest)
            for earlier in _inputs_of(op):
                cost, (group, *others) = best(earlier, at)
                if group and (kind == second or kind == first in ("Map", "Filter")):
                    yield cost + _FUSED * (kind != second), ((*group, op), *others)
                is_likely = is_idle or _PLUMBING.fullmatch(kind)
                yield cost + (_LIKELY if is_likely else _UNLIKELY), (group, *others)
        cost, rest = best(op, at + 1)
        yield cost + (_LIKELY if _PLUMBING.fullmatch(name) else _UNLIKELY), ((), *rest)

    return best(end, 0)


def _is_stage(op: tf.Operation) -> bool:
    return "Dataset" in op.type and [each.dtype for each in op.outputs] == [tf.variant]


def _stages_behind(tensors: Iterable[tf.Tensor]) -> list[tf.Operation]:
    def copied_from(op: tf.Operation) -> tf.Operation:
        return copied_from(op.inputs[0].op) if op.type == "Identity" else op

    return list(filter(_is_stage, (copied_from(tensor.op) for tensor in tensors)))


def _inputs_of(op: tf.Operation) -> list[tf.Operation]:
    return _stages_behind(op.inputs)


def _inner_ends(op: tf.Operation) -> list[tf.Operation]:
    """The end of the pipeline that a stage's function returns, if TensorFlow has kept its graph."""
    names = [callee.name for callee in callees(op.node_def)]
    graphs = (function_graph(graph, name) for name in names for graph in graphs_around(op))
    return _stages_behind(next((graph.outputs for graph in graphs if graph is not None), ()))


def _nodes_of(op: tf.Operation) -> list[Any]:
    """Those of the functions that an op calls, and of all that these call."""

    def nodes(name: str) -> list[Any]:
        found = (function_def(graph, name) for graph in graphs_around(op))
        return next((list(each.node_def) for each in found if each is not None), [])

    def called_by(some: Iterable[Any]) -> list[str]:
        return [callee.name for node in some for callee in callees(node)]

    names = reach(called_by([op.node_def]), lambda name: called_by(nodes(name)))
    return [node for name in names for node in nodes(name)]
