"""Finds the ops of a TPUEstimator's device loop that XLA cannot compile, without a TPU.

A TPU's compiler shares with the CPU's the stage that turns TensorFlow's ops into XLA's, where
nearly all refusals come from. Where their kernels differ, the lists below say so.
"""

from __future__ import annotations

import re
from typing import Any, Iterator, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.check.computation import Computation, Scope
from tfhooks.check.xla_program import SHAPE_KEEPING_COLLECTIVES, Program
from tfhooks.compat import graphs, xla

# A TPU has these ops. The CPU's compiler lacks them, or makes code that crashes without replicas.
_TPU_ONLY = re.compile(
    r"AllToAll|(InfeedDequeue|OutfeedEnqueue)(Tuple)?|.*TPU.*"
    r"|Xla(AllReduce|ReduceScatter|ReplicaId)"
    r"|KthOrderStatistic|MakeUnique|ResizeNearestNeighborGrad|TopK(With)?Unique"
)
# These ops compile for a CPU in these types, but not for a TPU.
_NOT_ON_A_TPU = [
    (r".*", tf.complex128),
    (r"(Batch)?MatMul(V\d)?|(Xla)?Einsum", tf.int64),
    (r"RandomStandardNormal", tf.float64),
]
# These become loops and conditionals before they are compiled.
_V1_CONTROL_FLOW = {"Enter", "Exit", "LoopCond", "Merge", "NextIteration", "Switch"}
_SMALL_MODEL_NODES = 1000
# One stub with a wrong shape can upset every op after it, and each costs a compilation.
_MOST_SIDE_EFFECTS = 10


class Problem(NamedTuple):
    """An op that XLA refuses. `op.traceback` leads to the line that made it.

    `op` is None where TensorFlow has not kept it. If XLA names no op, only `reason` is set.
    """

    name: str | None
    op_type: str | None
    reason: str
    op: tf.Operation | None


def find_problems(computation: Computation, *, machine_code: bool | None = None) -> list[Problem]:
    """Every op that keeps the TPU computation from compiling.

    XLA stops at its first error. So ops that it has no kernel for are looked up beforehand, and
    each op that it then refuses is replaced with a stub for another try. No step is run.

    With `machine_code`, XLA goes on from translating the ops to generating code for the CPU. That
    takes minutes for a large model, so by default it is done only for a small one.
    """
    nodes = [(scope, node) for scope in computation.scopes for node in scope.nodes.values()]
    if machine_code is None:
        machine_code = len(nodes) <= _SMALL_MODEL_NODES
    problems: list[Problem] = []
    elsewhere: set[tuple[Scope, str]] = set()
    refused: set[tuple[Scope, str]] = set()
    needs_no_kernel = computation.function_names | _V1_CONTROL_FLOW | SHAPE_KEEPING_COLLECTIVES
    for scope, node in nodes:
        if _TPU_ONLY.fullmatch(node.op) or graphs.is_outside_compiled(node):
            elsewhere.add((scope, node.name))
        elif node.op not in needs_no_kernel:
            reason = _missing_kernel(node)
            if reason:
                problems.append(Problem(node.name, node.op, reason, scope.operation(node)))
                refused.add((scope, node.name))
    if not xla.can_compile():
        return problems
    return [*problems, *_refusals(computation, elsewhere, refused, machine_code)]


def _refusals(
    computation: Computation,
    elsewhere: set[tuple[Scope, str]],
    refused: set[tuple[Scope, str]],
    machine_code: bool,
) -> Iterator[Problem]:
    """Compiles until XLA refuses no more ops, and replaces each refused op with a stub.

    An error that may come from the guessed shape of an earlier stub is not reported.
    """
    side_effects = 0
    while side_effects < _MOST_SIDE_EFFECTS:
        stubbed = elsewhere | refused
        program = Program(computation, stubbed, machine_code)
        message = program.compile()
        if message is None:
            return
        guesses = {stub for stub in refused if _is_a_guess(*stub)}
        scope, node = next(program.nodes_named_in(message), (None, None))
        if scope is None or node is None or (scope, node.name) in stubbed:
            if not guesses:
                yield Problem(None, None, _reason_in(message), None)
            return
        if _follows(guesses, scope, node):
            side_effects += 1
        else:
            yield Problem(node.name, node.op, _reason_in(message), scope.operation(node))
        refused.add((scope, node.name))


def _follows(stubs: set[tuple[Scope, str]], scope: Scope, node: tf.NodeDef) -> bool:
    if any((scope, name) in stubs for name in scope.ancestors(node.input)):
        return True
    return scope.caller is not None and _follows(stubs, *scope.caller)


def _missing_kernel(node: tf.NodeDef) -> str | None:
    types = {value.type for value in node.attr.values()}
    for op_types, dtype in _NOT_ON_A_TPU:
        if dtype.as_datatype_enum in types and re.fullmatch(op_types, node.op):
            return f"A TPU cannot compute {node.op} in {dtype.name}."
    kernels = xla.kernels_for(node.op)
    if not kernels:
        return f"XLA has no kernel for {node.op}."
    refused = min((_types_refused(kernel, node) for kernel in kernels), key=len)
    return f"XLA has no kernel for {node.op} on {', '.join(refused)}." if refused else None


def _types_refused(kernel: Any, node: tf.NodeDef) -> list[str]:
    refused = set()
    for constraint in kernel.constraint:
        if constraint.name in node.attr:
            value = node.attr[constraint.name]
            used = {value.type} if value.type else set(value.list.type)
            refused |= used - set(constraint.allowed_values.list.type)
    return sorted(tf.as_dtype(dtype).name for dtype in refused)


def _is_a_guess(scope: Scope, name: str) -> bool:
    """Whether a node's stub has a made-up shape, which may cause errors that are not the user's."""
    outputs = scope.outputs(scope.nodes[name])
    return any(each.dtype == tf.variant or not each.shape.is_fully_defined() for each in outputs)


def _reason_in(message: str) -> str:
    """XLA's first paragraph, without its list of nodes and their internal names."""
    reason = re.split(r"\n\s*\n|\n\s*\[\[", message)[0]
    return " ".join(re.sub(r"\{\{function_node [^}]*\}\}|scope_\d+/", "", reason).split())
