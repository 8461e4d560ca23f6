"""How much of a core's memory a step takes, from its graph."""

from __future__ import annotations

import functools
import math
import re
from fractions import Fraction
from typing import Any, Callable, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import operation_named
from tfhooks.core.arguments import whole_number
from tfhooks.core.hardware import Device, device_named
from tfhooks.cost.buffers import (
    Buffer,
    find_buffers,
    growing_with_the_batch,
    pairing_examples,
    reads_a_batch,
)
from tfhooks.cost.count import as_graph, count_step
from tfhooks.cost.inputs import with_batch_size
from tfhooks.cost.layers import FORWARD
from tfhooks.cost.memory_report import ACTIVATIONS, ERROR, STATE, WEIGHTS, Held, MemoryReport
from tfhooks.cost.ops import Op, Value, as_shape, is_known, product
from tfhooks.graph.batch import find_batch_size, replicas_in
from tfhooks.graph.places import place_of
from tfhooks.graph.variables import VARIABLES

_SUBLANES, _LANES = 8, 128  # A TPU pads two axes of each tensor to multiples of these.
_OF_IMAGES = re.compile(r"Conv[23]D(BackpropInput.*)?|Depthwise.*(Native|Input)|(Avg|Max)Pool.*")
_OTHER_REPLICA = re.compile(r"(^|/)replica_[1-9]\d*(/|$)")
_LARGEST_BATCH = 2**40


def estimate_memory(graph: Any, *, device: str, batch_size: int | None = None) -> MemoryReport:
    """Estimates whether a step fits a device, without running it or allocating its weights.

    The batch is shared among the device's cores, each of which holds all weights, unless the graph
    itself splits them. A TPU is taken to run XLA, and a GPU not to. The ids of a sparse gradient
    are taken to be all distinct.

    The graph's own batch size comes from its inputs' shapes, or else from its pipeline's `batch()`.
    If nothing settles it, the inputs count as they were built, and the report says so.

    Args:
        graph: A `Graph`, a `GraphDef` or a concrete function.
        device: A name such as "v3-8" or "8xA100", or "gpu:cores=2,gb=24,tflops=165".
        batch_size: The global batch size. By default, that of the graph's inputs.

    Returns:
        A report with `verdict`, `memory`, `max_batch_size` and `min_step_secs`. It prints as a
        table by layer.

    Example:
        print(tfhooks.estimate_memory(graph, device="v3-8", batch_size=1024))
    """
    known = device_named(device)
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
    return StepMemory(graph, batch_size).on(known, batch_size)


class _Axes(NamedTuple):
    one: int
    other: int | None = None


class _Variable(NamedTuple):
    op: Op
    shape: tuple[int, ...]
    dtype: int
    kind: str


class StepMemory:
    """One walk of a graph, from which any device and batch size are worked out.

    `told` is the batch size that a TPUEstimator was given. `batch_size` is taken for the one that
    the graph was built for, but only where neither the graph nor `told` shows that. `fill`
    completes the inputs' shapes, where more is known of them than a batch size.
    """

    def __init__(
        self,
        graph: Any,
        batch_size: int | None,
        told: int | None = None,
        fill: Callable[[Op], None] | None = None,
    ) -> None:
        self._graph, graph_def, fetches = as_graph(graph, None, "estimate_memory")
        self._replicas = replicas_in(graph_def)
        meant = find_batch_size(graph_def, told=told)
        batch_size = meant.size if meant else batch_size
        fill = functools.partial(_fill_in, fill or with_batch_size(graph_def, batch_size))
        self._flops, step, self._places = count_step(self._graph, graph_def, fill, fetches)
        self._step = {op: phase for op, phase in step.items() if not _OTHER_REPLICA.search(op.name)}

        forward = [op for op in self._step if self._step[op] == FORWARD]
        inputs = list(filter(reads_a_batch, forward))
        shapes = [value.shape for op in inputs for value in op.outputs if value.shape]
        found = find_batch_size(graph_def, shapes, told=told)
        batch_size = found.size if found else batch_size
        # The examples that each replica reads.
        self._share = batch_size and -(-batch_size // self._replicas)
        first_axes = {shape[0] for shape in shapes}
        self._is_batch_unclear = not found and len(first_axes) > 1 and self._share not in first_axes
        if not inputs and self._share:  # The batch is a constant in the graph.
            constants = [op for op in forward if op.type in ("Const", "Fill")]
            inputs = [op for op in constants if (op.outputs[0].shape or ())[:1] == (self._share,)]
        random = [op for op in forward if "Random" in op.type]  # Such as dropout's masks.
        self._growing = growing_with_the_batch(self._step, inputs + random)
        self._pairs = pairing_examples(self._step, self._growing)
        self._variables, self._is_split = self._find_variables()
        self._buffers: dict[bool, list[Buffer]] = {}

    def on(self, device: Device, batch_size: int | None = None) -> MemoryReport:
        built_for = self._share and self._share * self._replicas
        batch_size = batch_size or built_for
        share = batch_size and -(-batch_size // device.cores)
        if device.is_tpu not in self._buffers:
            self._buffers[device.is_tpu] = find_buffers(self._step, with_xla=device.is_tpu)
        buffers = self._buffers[device.is_tpu]
        counted = [
            each for each in buffers if is_known(each.value.shape) and each.copies is not None
        ]
        unknown = {each.value.source.name for each in buffers} - {
            each.value.source.name for each in counted
        }
        held = [self._held_variable(each, device) for each in self._variables]
        variables = sum(each.size for each in held)
        largest = [
            self._largest_batch(counted, device, capacity - variables)
            for capacity in (device.capacity / (1 + ERROR), device.capacity)
        ]
        if unknown and largest[1]:  # A lower bound shows only that no batch fits.
            largest = [None, None]
        peak = self._peak(counted, share, device)[1]
        held += [self._held_buffer(each, share, device) for each in peak]

        flops, scale = self._flops, batch_size / built_for if batch_size and built_for else 1
        work = (flops.forward + flops.backward) * scale
        work += flops.optimizer * device.cores / self._replicas
        notes = [
            f"The weights are still split as the graph splits them, over {self._replicas} cores."
        ] * (self._is_split and device.cores != self._replicas)
        if batch_size and batch_size % device.cores and not self._is_split:
            notes.append(
                f"The batch does not divide among {device.cores} cores, and is rounded up."
            )
        if self._is_batch_unclear:
            notes.append("The inputs do not show one batch size, so they count as they were built.")
        return MemoryReport(
            device,
            batch_size,
            largest[0],
            largest[1],
            work / device.peak_flops,
            held,
            sorted(unknown),
            notes,
        )

    def _find_variables(self) -> tuple[list[_Variable], bool]:
        """The step's variables, and whether they are split among the cores.

        Those that the forward pass reads are weights, and the rest are the optimizer's state.
        """
        captured = {
            inner.op.name: (
                tuple(variable.shape.as_list()),
                tf.as_dtype(variable.dtype).as_datatype_enum,
            )
            for variable in getattr(self._graph, "variables", ())
            for outer, inner in self._graph.captures
            if outer is variable.handle
        }
        found: dict[Op, _Variable] = {}
        is_split = False
        for op in sorted(self._step, key=lambda op: self._step[op] != FORWARD):
            for source in op.sources():
                if source.type == "TPUReplicatedInput" and source.sources()[0].type in VARIABLES:
                    source, is_split = source.sources()[0], True
                if source.type in VARIABLES and not _OTHER_REPLICA.search(source.name):
                    form: Any = (as_shape(source.attr("shape").shape), source.attr("dtype").type)
                else:
                    form = captured.get(source.name)
                if form and is_known(form[0]):
                    kind = WEIGHTS if self._step[op] == FORWARD else STATE
                    found.setdefault(source, _Variable(source, form[0], form[1], kind))
        return list(found.values()), is_split

    def _peak(
        self, buffers: list[Buffer], share: int | None, device: Device
    ) -> tuple[float, list[Buffer]]:
        """The most bytes that are in use at once, and the buffers that make them up."""
        changes = np.zeros(len(self._step) + 1)
        sizes = [self._bytes(each, share, device.is_tpu) for each in buffers]
        np.add.at(changes, np.array([each.first for each in buffers], int), sizes)
        np.subtract.at(changes, np.array([each.last + 1 for each in buffers], int), sizes)
        in_use = changes.cumsum()
        moment = int(in_use.argmax())
        return in_use[moment], [each for each in buffers if each.first <= moment <= each.last]

    def _largest_batch(self, buffers: list[Buffer], device: Device, room: float) -> int | None:
        if not self._share or not any(each.value.source in self._growing for each in buffers):
            return None
        fits, too_many = 0, 1
        while too_many < _LARGEST_BATCH and self._peak(buffers, too_many, device)[0] <= room:
            fits, too_many = too_many, 2 * too_many
        while too_many - fits > 1:
            middle = (fits + too_many) // 2
            if self._peak(buffers, middle, device)[0] <= room:
                fits = middle
            else:
                too_many = middle
        return fits * device.cores

    def _shape(self, value: Value, share: int | None) -> tuple[int, ...]:
        shape: Any = value.shape
        if not shape or not share or not self._share or value.source not in self._growing:
            return shape
        if value.source in self._pairs and len(shape) == 2:
            return tuple(_rescaled((size,), self._share, share, False)[0] for size in shape)
        return _rescaled(shape, self._share, share, self._is_split)

    def _bytes(self, buffer: Buffer, share: int | None, padded: bool) -> int:
        value = buffer.value
        axes = _padded_axes(value.source) if padded else None
        return _size(self._shape(value, share), value.dtype, axes) * (buffer.copies or 0)

    def _held_buffer(self, buffer: Buffer, share: int | None, device: Device) -> Held:
        op = buffer.value.source
        sizes = self._bytes(buffer, share, device.is_tpu), self._bytes(buffer, share, False)
        shape = (buffer.copies,) * (buffer.copies != 1) + self._shape(buffer.value, share)
        layer = ("(input)",) if reads_a_batch(op) else self._places.of_op(op)
        return self._held(op, ACTIVATIONS, layer, shape, buffer.value.dtype, sizes)

    def _held_variable(self, variable: _Variable, device: Device) -> Held:
        op, shape, dtype, kind = variable
        sizes = _size(shape, dtype, _Axes(-1) if device.is_tpu else None), _size(shape, dtype, None)
        # An optimizer names its slots after their weights, as "dense/kernel/Adam".
        name = op.name if kind == WEIGHTS else op.name.rpartition("/")[0]
        return self._held(op, kind, self._places.of_variable(name), shape, dtype, sizes)

    def _held(self, op: Op, kind: str, layer: Any, shape: Any, dtype: int, sizes: Any) -> Held:
        def place() -> Any:
            made = operation_named(self._graph, op.node.name, op.node.op)
            return made and place_of(made)

        dtype_name = tf.as_dtype(dtype).base_dtype.name
        return Held(op.name, kind, layer, shape, dtype_name, sizes[0], sizes[1], place)


def _fill_in(fill_batch: Callable[[Op], None], op: Op) -> None:
    """Optimizers sum a sparse gradient's rows by their distinct ids, which at most are all."""
    fill_batch(op)
    if op.type == "Unique":
        op.outputs[0].shape = op.inputs[0].shape


@functools.lru_cache(maxsize=4096)
def _rescaled(shape: tuple[int, ...], old: int, new: int, is_split: bool) -> tuple[int, ...]:
    """The shape for a batch of `new` in place of `old` examples.

    The batch is on the first axis whose size is a multiple of `old`, as `[batch * length]` is.
    """
    axes = [axis for axis, size in enumerate(shape) if size % old == 0]
    if not axes and not is_split:  # It is a sum over the batch.
        return shape
    axis = axes[0] if axes and not is_split else 0
    return (*shape[:axis], math.ceil(shape[axis] * Fraction(new, old)), *shape[axis + 1 :])


def _padded_axes(op: Op) -> _Axes:
    """The axes that a TPU pads: an image's channels and batch, or else the last and any other."""
    if not _OF_IMAGES.fullmatch(op.type):
        return _Axes(-1)
    return _Axes(1 if op.attr("data_format").s.startswith(b"NC") else -1, 0)


@functools.lru_cache(maxsize=4096)
def _size(shape: tuple[int, ...], dtype: int, padded: _Axes | None) -> int:
    """A tensor's bytes, assuming that the compiler picks the layout with the least padding."""
    size = product(shape) * tf.as_dtype(dtype).size
    if not padded or len(shape) < 2 or not size:
        return size
    one, others = shape[padded.one], shape[:-1] if padded.other is None else [shape[padded.other]]
    return min(size // (one * n) * min(_tiled(one, n), _tiled(n, one)) for n in others)


def _tiled(rows: int, columns: int) -> int:
    rows = rows if rows == 1 else -(-rows // _SUBLANES) * _SUBLANES
    return rows * (-(-columns // _LANES) * _LANES)
