"""Runs a part of a step again, in a session of its own, and finds what made it not finite.

A healthy model may hold infinities, such as a mask's, so being first is no proof. A suspect is
blamed only if the result is still not finite when every other suspect is given finite values.
"""

from __future__ import annotations

import re
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import op_signature, remove_marks, without_optimizers
from tfhooks.diagnosis.not_finite.step import ELEMENTWISE, MOVES, Cause, Step, example_in
from tfhooks.graph.ancestors import ByTensor, handle_behind, needed_by, reach
from tfhooks.graph.nodes import Body, after, dtypes_of, functions_of, graphs_around, producer
from tfhooks.graph.updates import is_update

RANDOM = re.compile(r"^(Random|Multinomial|(Parameterized)?TruncatedNormal)")
# In the replay, these pass their first input on. So a sum across workers is this worker's share.
_PASSES_ON = re.compile(r"CheckNumerics.*|CollectiveReduce(V2)?|NcclAllReduce|Print")
_SILENCED = ("Assert", "PrintV2")
_KEEPS_TO_ITSELF = re.compile(
    r"TensorArray.*|Stack.*V2|ReadVariableOp|ResourceGather.*|Var.*|CudnnRNN.*|Empty|FakeParam"
    r"|While|If|Case|StatefulPartitionedCall"
)
_MOST_TRIALS = 12
_STAND_IN = 0.5

# A value that is not finite was made from finite ones, is a NaN that was made from an infinity, or
# was written into the graph. The first are suspected first.
_MADE, _TURNED, _WRITTEN = _LEVELS = range(3)


class CannotReplayError(Exception):
    """Its message says why, in words that can follow "because"."""


def can_run_again(op: tf.Operation, *, is_plain: bool) -> bool:
    """Whether an op has no effect outside the replay and, if it is plain, the same result."""
    if op.type.startswith("Placeholder"):
        return not is_plain
    if not op.op_def.is_stateful and "PyFunc" not in op.type:
        return True
    is_safe = _KEEPS_TO_ITSELF.fullmatch(op.type) or _PASSES_ON.fullmatch(op.type)
    is_random = RANDOM.search(op.type) and not is_plain
    return bool(is_safe or is_random or is_update(op.type) or op.type in _SILENCED)


def inputs_of_known(tensor: tf.Tensor, step: Step) -> list[tf.Tensor]:
    """A `py_func` is not called again, but it is no cause if its input was not finite."""
    is_computed = "PyFunc" in tensor.op.type and tensor not in step.inputs
    return [each for each in tensor.op.inputs if is_computed and each.dtype.is_floating]


class _Site(NamedTuple):
    """A tensor that is looked at, and the op of the step that it is computed in."""

    tensor: tf.Tensor
    owner: tf.Operation


class Replay:
    """Computes `targets` from the `known` values. A variable is known by its handle or reference.

    Attributes:
        results: The targets' values, as of `find_cause`.
    """

    def __init__(
        self, step: Step, targets: Sequence[tf.Tensor], known: Mapping[tf.Tensor, Any]
    ) -> None:
        self._step, self._known = (
            step,
            ByTensor((t, np.asarray(value)) for t, value in known.items()),
        )
        self._sites: list[_Site] = []
        self._draws_anew = False
        self._feeds: dict[str, tf.Tensor] = {}
        self._variables: dict[str, int | None] = {}  # For the feed of each, its site.
        self._assignments: list[str] = []
        self._references: ByTensor[str] = ByTensor()
        self._seen: dict[tuple[int, int], Cause] = {}
        self._batch = _batch_size([v for t, v in self._known.items() if t in step.inputs])
        with tf.Graph().as_default() as self._scratch, tf.name_scope("tfhooks_replay"):
            self._token = tf.numpy_function(self._look, [], [tf.float32])[0].op.get_attr("token")
            ops, sources = self._needed(targets)
            for tensor in sources:
                self._add_source(tensor)
        self._graph_def = self._scratch.as_graph_def()
        self._copy(ops, sources)
        self._targets = [self._reference(each) for each in targets]

    def find_cause(self, config: tf.ConfigProto) -> Cause | None:
        """None if the targets are finite this time."""
        with tf.Graph().as_default():
            tf.import_graph_def(self._graph_def, name="")
            with tf.Session(config=without_optimizers(config)) as self._session:
                fails, seen = self._run(lambda *_: False)
                self.results = self._results
                if not fails:
                    return None
                cause = self._blame(seen)
        if self._draws_anew:
            note = "The random ops inside its loops and conditionals drew new numbers this time."
            cause = cause._replace(note=f"{cause.note} {note}".strip())
        return cause

    def _blame(self, seen: dict[tuple[int, int], Cause]) -> Cause:
        for level in _LEVELS:
            fails, seen_next = self._run(lambda kind, _: kind <= level)  # noqa: B023
            if not fails:
                break
            seen = seen_next
        else:
            return Cause(note="When it ran again, no op that could be checked was the cause.")
        suspects = self._in_order([site for kind, site in seen if kind == level])
        for suspect in suspects[:_MOST_TRIALS]:
            if len(suspects) == 1 or self._is_enough(level, suspect):
                return seen[level, suspect]
        return Cause(note="When it ran again, no single op was enough to cause it.")

    def _is_enough(self, level: int, suspect: int) -> bool:
        return self._run(lambda k, site: k < level or (k == level and site != suspect))[0]

    def _in_order(self, sites: list[int]) -> list[int]:
        """Inputs and weights, then ops as they were made or, in a loop, as they ran, then state."""
        step = self._step

        def rank(site: int) -> int:
            tensor, owner = self._sites[site]
            if site in self._variables.values():
                return -1 if handle_behind(tensor) in step.updates else len(step.ops)
            return step.ops[owner] if step.is_plain(tensor.op) else first_hidden

        found = (self._sites[site] for site in sites)
        hidden = [owner for tensor, owner in found if not step.is_plain(tensor.op)]
        first_hidden = min((step.ops.get(op, 0) for op in hidden), default=0)
        return sorted(sites, key=rank)

    def _run(self, heals: Callable[[int, int], bool]) -> tuple[bool, dict[tuple[int, int], Cause]]:
        """Whether a target is not finite, and what was first seen at each level and site."""
        self._heals, self._seen = heals, {}
        feed = {name: self._known[tensor] for name, tensor in self._feeds.items()}
        stored = {}
        for name, site in self._variables.items():
            value = feed.pop(name)
            stored[name] = value if site is None else self._look(site, value)
        self._session.run(self._assignments, stored)
        self._results = self._session.run(self._targets, feed)
        return not all(np.isfinite(widened(each)).all() for each in self._results), self._seen

    def _look(self, site: int, result: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        """Every float of the replay passes through here, and may be given finite values."""
        value, op = widened(result), self._sites[site].tensor.op
        bad = ~np.isfinite(value)
        if not bad.any():
            return result
        operands = [widened(each) for each in inputs]
        if op.type in ELEMENTWISE:
            operands = [np.broadcast_to(each, value.shape) for each in operands]
        made, turned = bad, np.isnan(value)
        for each in operands:
            finite, is_a_number = np.isfinite(each), ~np.isnan(each)
            made = made & (finite if op.type in ELEMENTWISE else finite.all())
            turned = turned & (is_a_number if op.type in ELEMENTWISE else is_a_number.all())
        is_written = op.type == "Const" and self._sites[site].tensor not in self._known
        for level, where in [(_WRITTEN if is_written else _MADE, made), (_TURNED, turned & ~made)]:
            if where.any():
                key = level, int(site)
                if key not in self._seen:
                    self._seen[key] = self._cause(self._sites[site], value, where, operands)
                if self._heals(*key):
                    result = np.where(where, _STAND_IN, widened(result)).astype(result.dtype)
        return result

    def _cause(self, site: _Site, value: np.ndarray, where: np.ndarray, inputs: list[Any]) -> Cause:
        tensor, op, step = site.tensor, site.tensor.op, self._step
        index = np.unravel_index(np.argmax(where), value.shape) if value.ndim else ()
        cause = Cause(value=float(value[index]), core=step.replica_of(tensor, site.owner))
        if tensor in step.inputs:
            is_by_row = value.ndim and len(value) == self._batch
            example = int(index[0]) if is_by_row else None
            return cause._replace(name=step.inputs[tensor], example=example, owner=op)
        if _is_a_variable(tensor) or (tensor in self._known and op.type == "ReadVariableOp"):
            variable = handle_behind(op.inputs[0] if op.type == "ReadVariableOp" else tensor)
            return cause._replace(name=variable.name)
        if step.is_plain(op) and not needed_by([op]).isdisjoint(t.op for t in step.inputs):
            cause = cause._replace(example=example_in(value.shape, index, self._batch))
        operands = [each[index] if op.type in ELEMENTWISE else largest(each) for each in inputs]
        return cause._replace(op=op, operands=list(map(float, operands)), owner=site.owner)

    def _needed(self, targets: Sequence[tf.Tensor]) -> tuple[list[tf.Operation], list[tf.Tensor]]:
        """The ops to copy, and the known tensors that they read."""
        step, read = self._step, ByTensor[None]()

        def makers(tensors: Iterable[tf.Tensor]) -> Iterator[tf.Operation]:
            for tensor in tensors:
                if tensor in self._known:
                    read[tensor] = None
                    yield from makers(inputs_of_known(tensor, step))
                else:
                    yield tensor.op

        found = reach(makers(targets), lambda op: [*makers(op.inputs), *step.ties(op)])
        return [op for op in step.ops if op in found], [t for t in self._known if t in read]

    def _add_source(self, tensor: tf.Tensor) -> None:
        value, is_resource = self._known[tensor], tensor.dtype == tf.resource
        dtype = handle_behind(tensor).get_attr("dtype") if is_resource else tensor.dtype.base_dtype
        given = source = tf.placeholder(dtype, value.shape)
        self._feeds[given.name] = tensor
        if _is_a_variable(tensor):
            same = {"dtype": dtype, "shape": value.shape, "shared_name": given.op.name}
            if is_resource:
                source = tf.raw_ops.VarHandleOp(**same)
                assignment = tf.raw_ops.AssignVariableOp(resource=source, value=given)
            else:
                source = tf.raw_ops.VariableV2(**same)
                assignment = tf.raw_ops.Assign(ref=source, value=given).op
            self._assignments.append(assignment.name)
            self._variables[given.name] = len(self._sites) if dtype.is_floating else None
            self._sites.append(_Site(tensor, tensor.op))
        self._references[tensor] = source.name

    def _copy(self, ops: list[tf.Operation], sources: list[tf.Tensor]) -> None:
        body = Body(self._graph_def.node)
        fed = [t for t in sources if t.dtype.is_floating and not _is_a_variable(t)]
        computed = [t for op in ops for t in _worth_a_look(op) if t not in self._known]
        looks = [(t, self._reference(t), self._add_site(t, t.op)) for t in [*fed, *computed]]
        for tensor, _, site in looks:
            self._references[tensor] = f"tfhooks_look_{site}:0"
        for tensor, result, site in looks:
            inputs = (
                inputs_of_known(tensor, self._step) if tensor in self._known else tensor.op.inputs
            )
            self._add_look(body, site, result, [(t, self._reference(t)) for t in inputs])
        library = graphs_around(self._step.train_op)[-1].as_graph_def().library
        self._functions = {each.signature.name: each for each in library.function}
        for op in ops:
            node = body.copy(op.node_def)
            node.input[:] = [*map(self._reference, op.inputs)]
            node.input.extend(f"^{each.name}" for each in self._step.ties(op))
            self._adapt(node, op, op)

    def _copy_function(self, name: str, graph: tf.Graph, owner: tf.Operation) -> None:
        if name not in self._functions:
            return
        function = self._graph_def.library.function.add()
        function.CopyFrom(self._functions.pop(name))
        remove_marks(function)
        ops = {op.name: op for op in graph.get_operations()}
        body, looks, nodes = Body(function.node_def, is_function=True), {}, []
        for node in function.node_def:
            # A node is renamed if an argument of the function has its name.
            names = [node.name, re.sub(r"_\d+$", "", node.name)]
            op = next((ops[n] for n in names if n in ops and ops[n].type == node.op), None)
            if op is None:
                raise CannotReplayError(f'the function "{name}" is not as it was traced')
            nodes.append((node, op))
            references = list(_outputs_in_a_function(node, op))
            for tensor in _worth_a_look(op):
                looks[references[tensor.value_index]] = self._add_site(tensor, owner), node

        def looked_at(reference: str) -> str:
            site = looks.get(reference)
            return reference if site is None else f"tfhooks_look_{site[0]}:output:0"

        for node, _ in nodes:
            node.input[:] = list(map(looked_at, node.input))
        function.ret.update({key: looked_at(each) for key, each in function.ret.items()})
        for reference, (site, node) in looks.items():
            inputs = zip(self._sites[site].tensor.op.inputs, node.input)
            self._add_look(body, site, reference, list(inputs))
        for node, op in nodes:
            self._adapt(node, op, owner)

    def _adapt(self, node: tf.NodeDef, op: tf.Operation, owner: tf.Operation) -> None:
        """Makes a node fit to run here, and copies the functions that it calls."""
        is_outermost = op is owner
        if not can_run_again(op, is_plain=False):
            raise CannotReplayError(f"it has a {op.type} op inside a loop or a conditional")
        self._draws_anew |= bool(RANDOM.search(op.type)) and not self._step.is_plain(op)
        remove_marks(node)
        node.device = ""
        controls = [each for each in node.input if each.startswith("^")]
        if op.type in _SILENCED:
            node.op, node.input[:] = "NoOp", after(node.input)
            node.attr.clear()
        elif is_outermost and _PASSES_ON.fullmatch(op.type):
            node.op, node.input[:] = "Identity", [node.input[0], *controls]
            for key in set(node.attr) - {"T"}:
                del node.attr[key]
        for name, graph in functions_of(op).items():
            self._copy_function(name, graph, owner)

    def _add_site(self, tensor: tf.Tensor, owner: tf.Operation) -> int:
        self._sites.append(_Site(tensor, owner))
        return len(self._sites) - 1

    def _add_look(self, body: Body, site: int, result: str, inputs: list[Any]) -> None:
        floats = [(self._sites[site].tensor, result)]
        floats += [pair for pair in inputs if pair[0].dtype.is_floating]
        dtypes = [tensor.dtype.base_dtype.as_datatype_enum for tensor, _ in floats]
        # The dependency puts the constant into the same loop and branch.
        number = body.constant(f"tfhooks_site_{site}", site, tf.int32, f"^{producer(result)}")
        body.add(
            f"tfhooks_look_{site}",
            "PyFunc",
            [number, *(reference for _, reference in floats)],
            token=tf.AttrValue(s=self._token),
            Tin=[tf.int32.as_datatype_enum, *dtypes],
            Tout=dtypes[:1],
        )

    def _reference(self, tensor: tf.Tensor) -> str:
        return self._references.get(tensor, tensor.name)


def widened(value: Any) -> np.ndarray:
    """NumPy cannot test every version's bfloat16."""
    value = np.asarray(value)
    return value if value.dtype in (np.float32, np.float64) else value.astype(np.float32)


def largest(value: Any) -> float:
    """The value that is furthest from 0."""
    flat = widened(value).ravel()
    return float(flat[np.abs(flat).argmax()]) if flat.size else 0.0


def _is_a_variable(tensor: tf.Tensor) -> bool:
    return tensor.dtype == tf.resource or tensor.op.type in ("Variable", "VariableV2")


def _batch_size(inputs: list[np.ndarray]) -> int | None:
    sizes = {len(each) for each in inputs if each.ndim}
    return sizes.pop() if len(sizes) == 1 else None


def _worth_a_look(op: tf.Operation) -> list[tf.Tensor]:
    """The floats that an op computes, as opposed to those that it fetches or passes on."""
    dtypes = [each.dtype for each in [*op.inputs, *op.outputs]]
    fetches = tf.resource in dtypes or tf.variant in dtypes or bool(functions_of(op))
    if fetches or op.type in MOVES or op.type == "FakeParam" or is_update(op.type):
        return []
    outputs = op.outputs[:1] if op.type.startswith("FusedBatchNormV") else op.outputs
    return [each for each in outputs if each.dtype.is_floating]


def _outputs_in_a_function(node: tf.NodeDef, op: tf.Operation) -> Iterator[str]:
    for argument in op_signature(op.type, op.graph).output_arg:
        for position in range(len(dtypes_of(node.attr.__getitem__, argument))):
            yield f"{node.name}:{argument.name}:{position}"
