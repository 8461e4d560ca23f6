"""One traced step by layer: parameters and FLOPs from the graph, times from its `StepStats`."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter, defaultdict
from typing import Any, Collection, Iterator, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.core.records import as_cell
from tfhooks.core.tables import as_table, in_table_order
from tfhooks.cost import layers
from tfhooks.cost.count import count_step
from tfhooks.cost.inputs import is_input
from tfhooks.cost.layers import BACKWARD, FORWARD, Places
from tfhooks.cost.ops import Op, Shape, as_shape, refined
from tfhooks.cost.report import describe_uncounted
from tfhooks.cost.rules import is_product
from tfhooks.graph.ancestors import reach
from tfhooks.graph.gradients import is_gradient

_FED = re.compile(r"_(?:arg|recv)_(.+?)_0(?:_\d+)?$")
_GPU = re.compile(r"gpu:\d+", re.IGNORECASE)
_WAITS = re.compile(r"= _(Host)?Recv\(|^RecvTensor")
_INPUT = "(input)"


class OpTime(NamedTuple):
    name: str
    micros: int
    is_fused_product: bool


def op_times(step_stats: Any) -> list[OpTime]:
    """Each run of each op, once, though a trace shows some on several lanes."""
    lanes = {lane.device: lane for lane in step_stats.dev_stats}
    kernels = [device for device in lanes if device.endswith("/stream:all")]
    # A GPU's own lane has only the time that launching its kernels took.
    launchers = {_gpu_of(device) for device in kernels}
    devices = [
        device
        for device in lanes
        if re.fullmatch(r"/job:.*/device:\w+:\d+", device) and _gpu_of(device) not in launchers
    ]
    return [
        OpTime(
            node.node_name.split(":")[0],
            node.all_end_rel_micros,
            re.search(r"Fused\w*(MatMul|Conv)", node.timeline_label + node.node_name) is not None,
        )
        for device in devices + kernels
        for node in lanes[device].node_stats
        if not _WAITS.search(node.timeline_label) and not _WAITS.search(node.node_name)
    ]


def elapsed_micros(step_stats: Any) -> int:
    """From the start of the first op to the end of the last."""
    lanes = [lane for lane in step_stats.dev_stats if not lane.device.startswith("/host:")]
    nodes = [node for lane in lanes for node in lane.node_stats]
    start = min((node.all_start_micros for node in nodes), default=0)
    return max((n.all_start_micros + n.all_end_rel_micros for n in nodes), default=0) - start


def output_shapes(step_stats: Any) -> dict[str, dict[int, Shape]]:
    """The shapes that ops' outputs really had, by name and position. Feeds count as outputs."""
    return {
        _FED.sub(r"\1", node.node_name): {
            output.slot: as_shape(output.tensor_description.shape) for output in node.output
        }
        for lane in step_stats.dev_stats
        for node in lane.node_stats
        if node.output
    }


def _gpu_of(device: str) -> str | None:
    match = _GPU.search(device)
    return match.group().lower() if match else None


class Layer(NamedTuple):
    """A row of the table, with the CSV's columns as fields. Only the total has `elapsed_ms`."""

    layer: str
    parameters: int
    flops: int
    forward_ms: float | None = None
    backward_ms: float | None = None
    op_ms: float | None = None
    flops_per_sec: int | None = None
    elapsed_ms: float | None = None


class LayerTable:
    """One traced step by layer. On a TPU it has no times, since the trace lacks the TPU's ops."""

    def __init__(
        self,
        graph: tf.Graph,
        graph_def: tf.GraphDef,
        fetches: Collection[str],
        step_stats: Any,
        *,
        depth: int,
        on_tpu: bool,
    ) -> None:
        shapes = {layers.as_inlined(name): s for name, s in output_shapes(step_stats).items()}

        def as_traced(op: Op) -> None:
            if is_input(op):
                for position, value in enumerate(op.outputs):
                    value.shape = refined(value.shape, shapes.get(op.name, {}).get(position))

        report, step, places = count_step(graph, graph_def, as_traced, fetches)
        flops, parameters = report.by_scope(depth), report.parameters_by_scope(depth)
        times: dict[str, Counter[str]] = defaultdict(Counter)
        for layer, phase, micros in (
            () if on_tpu else _attribute(op_times(step_stats), step, places)
        ):
            times[layers.layer_name(layer, depth)][phase] += micros

        names = in_table_order({**flops, **parameters, **times})
        rows = [Layer(name, parameters.get(name, 0), flops.get(name, 0)) for name in names]
        rows.append(Layer("(total)", report.parameters, report.total))
        if not on_tpu:
            columns = [*(times[name] for name in names), sum(times.values(), Counter())]
            rows = [_timed(row, micros) for row, micros in zip(rows, columns)]
            rows[-1] = rows[-1]._replace(elapsed_ms=elapsed_micros(step_stats) / 1e3)
        self._rows = rows
        self._uncounted = report.uncounted

    def as_csv(self) -> str:
        text = io.StringIO()
        rows = [row._replace(layer=as_cell(row.layer)) for row in self._rows]
        csv.writer(text, lineterminator="\n").writerows([Layer._fields, *rows])
        return text.getvalue()

    def as_text(self) -> str:
        cells = [
            [
                row.layer,
                f"{row.parameters:,}",
                f"{row.flops:,}",
                *("" if ms is None else f"{ms:,.3f}" for ms in row[3:6]),
                f"{row.flops_per_sec / 1e9:,.2f}" if row.flops_per_sec else "",
            ]
            for row in self._rows
        ]
        headers = ["layer", "parameters", "FLOPs", "forward ms", "backward ms", "op ms", "GFLOP/s"]
        table = as_table(headers, cells)
        return "\n".join([table, "", *self._notes(), *describe_uncounted(self._uncounted), ""])

    def _notes(self) -> list[str]:
        total = self._rows[-1]
        if total.elapsed_ms is None:
            return ["FLOPs are for one step. A timeline cannot time a TPU's ops: use XProfHook."]
        return [
            f"Elapsed: {total.elapsed_ms:,.3f} ms, from the first op to the last.",
            f"Summed op time: {total.op_ms:,.3f} ms. Ops can overlap, and can leave gaps.",
        ]


def _timed(row: Layer, micros: Counter[str]) -> Layer:
    total = sum(micros.values())
    return row._replace(
        forward_ms=micros[FORWARD] / 1e3,
        backward_ms=micros[BACKWARD] / 1e3,
        op_ms=total / 1e3,
        flops_per_sec=row.flops * 10**6 // total if total and row.flops else None,
    )


def _attribute(
    times: list[OpTime], step: dict[Op, str], places: Places
) -> Iterator[tuple[layers.Scopes, str, int]]:
    """The layer, phase and time of each op that ran."""
    by_name = {op.name: op for op in step}
    ran = {layers.as_inlined(time.name) for time in times}
    for time in times:
        op = by_name.get(layers.as_inlined(time.name))
        if op is None:
            phase = BACKWARD if is_gradient(time.name) else FORWARD
            yield places.of_name(time.name), phase, time.micros
        else:
            op = _product_fused_into(op, ran) if time.is_fused_product else op
            yield (_INPUT,) if is_input(op) else places.of_op(op), step[op], time.micros


def _product_fused_into(op: Op, ran: set[str]) -> Op:
    """The matrix product or convolution that was fused into `op`.

    A fused op has its last member's name, which may be an activation outside the layer.
    """

    def absorbed(member: Op) -> list[Op]:
        return [] if is_product(member) else [s for s in member.sources() if s.name not in ran]

    return min(filter(is_product, reach([op], absorbed)), key=lambda p: p.name, default=op)
