"""On a TPU: a number for each tensor of each step, from which the host traces a NaN back.

A TPU cannot hand its step over to be run again, so here every op is checked at every step.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, NamedTuple, Sequence, Tuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import run_after
from tfhooks.diagnosis.not_finite.replay import CannotReplayError, Replay
from tfhooks.diagnosis.not_finite.step import (
    ELEMENTWISE,
    MOVES,
    Cause,
    Step,
    as_scalar,
    example_in,
)
from tfhooks.graph.ancestors import ByTensor, handle_behind, needed_by, reach
from tfhooks.graph.batch import find_batch_size
from tfhooks.graph.nodes import functions_of
from tfhooks.graph.places import place_of
from tfhooks.graph.tensors import is_real
from tfhooks.graph.variables import VARIABLES, holds, value_of

_SMALL = 2.0**-40  # No sum of finite values overflows once they have been multiplied by this.
_MOST_SENT_FOR_LOOPS = 2**16
_ACROSS_CORES = ("AllToAll", "CollectivePermute", "CrossReplicaSum")

_Probe = Tuple[int, int]  # A core, and a tensor's position among those that are summed.


class _Region(NamedTuple):
    """What lies between a tensor and the nearest ones that have a probe."""

    sources: list[tf.Tensor]
    control_flow: list[tf.Operation]

    @property
    def unknowns(self) -> list[tf.Tensor]:
        return [each for each in self.sources if each.op.type != "Const"]


class Probes:
    """Make it inside the TPU's loop.

    Attributes:
        vector: What each core sends. The host's methods take it as `cores`, with a row for each.
    """

    def __init__(self, step: Step, learning_rate: tf.Tensor | None) -> None:
        self._step, self._small = step, tf.constant(_SMALL)
        self._parts: list[tf.Tensor] = []
        self._size = 0
        self._targets = [*([] if step.loss is None else [step.loss]), *step.checked]
        self._regions: ByTensor[_Region] = ByTensor()
        found = step.upstream(self._targets, self._find_sources)
        floats = self._floats = [each for each in found if each.dtype.is_floating]
        with tf.control_dependencies([step.train_op]):
            weights = [tf.cast(value_of(op), tf.float32) for op in step.updates]
        given = [
            0.0 if step.loss is None else step.loss,
            np.nan if learning_rate is None else learning_rate,
        ]
        self._given = self._send(tf.stack([as_scalar(each, tf.float32) for each in given]))
        self._sums = self._send_scalars([self._sum(each) for each in floats])
        self._column = ByTensor((tensor, i) for i, tensor in enumerate(floats))
        self._written = self._send_scalars([self._sum(each) for each in weights])
        self._largest = self._send_scalars([tf.reduce_max(tf.abs(each)) for each in weights])
        self._details = ByTensor(
            (t, self._send(self._detail(t))) for t in floats if self._has_detail(t)
        )
        self._copies = self._send_inputs_of_loops(floats)
        self.vector = tf.concat(self._parts, axis=0)
        self.forget()
        # XLA runs these in this order anyway. A simulated core could read a weight too late.
        for update in step.held_back:
            if step.loss is not None and step.ops[update] > step.ops[step.loss.op]:
                run_after(update, step.loss.op)

    def forget(self) -> None:
        self._harmless: np.ndarray = np.zeros([2, len(self._floats)], bool)  # Infinite, and NaN.

    def loss_and_rate(self, cores: np.ndarray) -> tuple[float, float]:
        losses, rates = cores[:, self._given].T.tolist()
        return sum(losses) / len(losses), rates[0]

    def spoilt_weights(self, cores: np.ndarray) -> dict[tf.Operation, float]:
        sums = zip(self._step.updates, cores[:, self._written].T.tolist())
        return {op: sum(each) for op, each in sums if not np.isfinite(sum(each))}

    def largest_weights(self, cores: np.ndarray) -> dict[tf.Operation, float]:
        return dict(zip(self._step.updates, cores[0, self._largest].tolist()))

    def note_healthy(self, cores: np.ndarray) -> None:
        """What is not finite in a step that did no harm, as a mask is, is a poor suspect."""
        sums = cores[:, self._sums]
        self._harmless |= [np.isinf(sums).any(axis=0), np.isnan(sums).any(axis=0)]

    def find_cause(self, cores: np.ndarray, targets: list[tf.Tensor]) -> Cause | None:
        """None if the targets are finite."""
        origins = self._origins(cores[:, self._sums], targets)
        if not origins:
            return None
        causes = [self._cause(self._floats[column], core, cores) for core, column in origins]
        places = {place_of(each.op) if each.op else each.name for each in causes}
        if len(places) > 1:
            listed = ", ".join(sorted(map(str, places)))
            return Cause(note=f"It has more than one possible source: {listed}.")
        return causes[0]._replace(core=causes[0].core if len(cores) > 1 else None)

    def _origins(self, sums: np.ndarray, targets: list[tf.Tensor]) -> list[_Probe]:
        """Follows values that are not finite back to the tensors whose sources are all finite."""
        is_nan, every_core = np.isnan(sums), range(len(sums))

        def bad(tensors: list[tf.Tensor], cores: Sequence[int]) -> list[_Probe]:
            columns = [self._column[each] for each in tensors if each in self._column]
            return [(c, each) for each in columns for c in cores if not np.isfinite(sums[c, each])]

        def bad_sources(probe: _Probe) -> list[_Probe]:
            tensor = self._floats[probe[1]]
            cores = every_core if tensor.op.type in _ACROSS_CORES else [probe[0]]
            return bad(self._regions[tensor].sources, cores)

        def is_harmless(probe: _Probe) -> bool:
            was_so = self._harmless[int(is_nan[probe]), probe[1]]
            return was_so or self._floats[probe[1]].op.type == "Const"

        def suspects(probe: _Probe) -> list[_Probe]:
            sources = bad_sources(probe)
            sources = [each for each in sources if is_nan[each]] or sources
            return [each for each in sources if not is_harmless(each)] or sources

        trail = reach(bad(targets, every_core), suspects)
        origins = [each for each in trail if not bad_sources(each)]
        turned = [p for p in trail if is_nan[p] and not any(is_nan[s] for s in bad_sources(p))]
        chosen = [each for each in origins if not is_harmless(each)] or turned or origins
        return sorted(chosen, key=lambda probe: probe[::-1])

    def _cause(self, tensor: tf.Tensor, core: int, cores: np.ndarray) -> Cause:
        op, step, sent, is_only_core = tensor.op, self._step, cores[core], len(cores) == 1
        cause = Cause(op, value=sent[self._sums].item(self._column[tensor]), core=core, owner=op)
        if tensor in self._details:
            row, value, *operands = sent[self._details[tensor]].tolist()
            if not np.isfinite(value) and np.isfinite(operands).all():
                example = self._example(tensor, int(row))
                cause = cause._replace(value=value, operands=operands, example=example)
        if tensor in step.inputs:
            return cause._replace(op=None, name=step.inputs[tensor])
        if op.type in ("ReadVariableOp", "ResourceGather"):
            return Cause(name=handle_behind(op.inputs[0]).name, value=cause.value)
        if op.type in _ACROSS_CORES and is_only_core:
            return Cause(note="It came from a core whose values do not reach the host.")
        region = self._regions[tensor]
        if not region.control_flow:
            return cause
        if all(each in self._copies for each in region.unknowns):
            known = ByTensor((each, self._received(each, sent)) for each in region.unknowns)
            with contextlib.suppress(CannotReplayError, tf.errors.OpError, ValueError):
                inside = Replay(step, [tensor], known).find_cause(tf.ConfigProto())
                if inside is not None and (inside.op or inside.name):
                    return inside._replace(core=core)
        loop, *others = region.control_flow
        if any(place_of(each) != place_of(loop) for each in others):
            return Cause(core=core, note="It began inside a loop or a conditional.")
        return Cause(loop, value=cause.value, core=core, owner=loop, is_inside=True)

    def _example(self, tensor: tf.Tensor, row: int) -> int | None:
        inputs = self._step.inputs
        shapes = [each.shape.as_list() for each in inputs if each.shape.ndims]
        batch = find_batch_size(None, shapes) if shapes else None
        if batch is None or needed_by([tensor]).isdisjoint(each.op for each in inputs):
            return None
        shape = tensor.shape.as_list()
        return example_in(shape[:1] if tensor in inputs else shape, [row], batch.size)

    def _find_sources(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        step = self._step

        def is_a_source(each: tf.Tensor) -> bool:
            op = each.op
            if each.dtype == tf.resource:
                return step.is_plain(op) and handle_behind(each).type in VARIABLES
            if each in step.inputs:
                return True
            is_a_flow = (
                op.type.startswith("TensorArray") and "flow" in op.op_def.output_arg[-1].name
            )
            is_passed_on = op.type in MOVES and bool(inputs_of(op))
            can_be_sent = each.dtype.is_floating or (
                is_real(each.dtype) and each.shape.is_fully_defined()
            )
            return step.is_plain(op) and can_be_sent and not is_passed_on and not is_a_flow

        def inputs_of(op: tf.Operation) -> list[tf.Tensor]:
            pivots = [each for tie in step.ties(op) for each in tie.outputs]
            return [each for each in [*op.inputs, *pivots] if each.op in step.ops]

        first = [] if tensor in step.inputs else inputs_of(tensor.op)
        ordered = step.upstream(first, lambda each: [] if is_a_source(each) else inputs_of(each.op))
        between = [tensor.op, *(each.op for each in ordered if not is_a_source(each))]
        ends = [op for op in between if op.type in ("Exit", "Merge") or functions_of(op)]
        self._regions[tensor] = _Region(list(filter(is_a_source, ordered)), ends)
        return self._regions[tensor].sources

    def _sum(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(tensor, tf.float32) * self._small)

    def _has_detail(self, tensor: tf.Tensor) -> bool:
        step, op = self._step, tensor.op
        is_forward = op in step.forward and op.type in ELEMENTWISE
        return (is_forward or tensor in step.inputs) and bool(tensor.shape.num_elements())

    def _detail(self, tensor: tf.Tensor) -> tf.Tensor:
        """The row and the value of the first element that the op spoilt, and what went in."""
        inputs = [] if tensor in self._step.inputs else tensor.op.inputs
        result, *operands = (
            tf.reshape(tf.broadcast_to(tf.cast(each, tf.float32), tensor.shape), [-1])
            for each in [tensor, *inputs]
        )
        is_spoilt = ~tf.is_finite(result)
        for each in operands:
            is_spoilt &= tf.is_finite(each)
        index = tf.argmax(tf.cast(is_spoilt, tf.float32), output_type=tf.int32)
        row = index // (tensor.shape[1:].num_elements() if tensor.shape.ndims else 1)
        return tf.stack(
            [tf.cast(row, tf.float32), *(tf.gather(each, index) for each in [result, *operands])]
        )

    def _send_inputs_of_loops(self, floats: list[tf.Tensor]) -> ByTensor[slice]:
        """No probe reaches into a loop or a conditional, so the host runs a small one again."""
        copies: ByTensor[slice] = ByTensor()
        room = _MOST_SENT_FOR_LOOPS
        for region in (self._regions[each] for each in floats):
            new = [each for each in region.unknowns if each not in copies and region.control_flow]
            sizes = [_shape_of(each).num_elements() for each in new]
            if None not in sizes and sum(sizes) <= room:
                room -= sum(sizes)
                for each, value in zip(new, _values_of(new)):
                    copies[each] = self._send(tf.reshape(tf.cast(value, tf.float32), [-1]))
        return copies

    def _received(self, tensor: tf.Tensor, sent: np.ndarray) -> np.ndarray:
        dtype = holds(handle_behind(tensor)) if tensor.dtype == tf.resource else tensor.dtype
        value = sent[self._copies[tensor]].reshape(_shape_of(tensor).as_list())
        return value.astype(dtype.as_numpy_dtype)

    def _send_scalars(self, scalars: list[Any]) -> slice:
        return self._send(tf.stack(scalars) if scalars else tf.zeros([0]))

    def _send(self, vector: tf.Tensor) -> slice:
        start, self._size = self._size, self._size + vector.shape.num_elements()
        self._parts.append(vector)
        return slice(start, self._size)


def _shape_of(tensor: tf.Tensor) -> tf.TensorShape:
    is_a_handle = tensor.dtype == tf.resource
    return tf.TensorShape(handle_behind(tensor).get_attr("shape")) if is_a_handle else tensor.shape


def _values_of(tensors: list[tf.Tensor]) -> Iterator[tf.Tensor]:
    for each in tensors:
        yield value_of(handle_behind(each)) if each.dtype == tf.resource else each
