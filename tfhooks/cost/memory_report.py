"""The result of an estimate of memory, and how it prints."""

from __future__ import annotations

import collections
from typing import Any, Callable, NamedTuple, Sequence

from tfhooks.core.hardware import GIB, Device
from tfhooks.core.tables import as_table, few_rows, in_table_order, wrapped
from tfhooks.cost.layers import Scopes, layer_namer

KINDS = ("weights", "optimizer", "activations")
WEIGHTS, STATE, ACTIVATIONS = KINDS
ERROR = 0.25  # The estimate's error, as a share of the total. docs/memory.md has the measurements.
_MOST_TENSORS = 5


class Held(NamedTuple):
    """A tensor that is in memory at the step's peak. `place()` finds the line that made it."""

    name: str
    kind: str
    layer: Scopes
    shape: tuple[int, ...]
    dtype: str
    size: int
    unpadded_size: int
    place: Callable[[], Any]


class MemoryReport:
    """Whether a step fits a device. `print(report)` shows where the memory goes.

    Attributes:
        device: Its name, as given.
        batch_size: The global batch size, or None if the graph shows none.
        memory: Bytes per core: "weights", "optimizer", "activations", "total" and "capacity".
        verdict: "fits", "no", or "tight" if the capacity is within 25% of the total. A total that
            is only a lower bound gives "no" or "unknown".
        max_batch_size: The largest global batch that divides among the cores and "fits". 0 if
            there is none, and None if the graph shows no batch or some sizes are unknown.
        tight_batch_size: The same for the largest whose total is within the capacity, with no
            margin for the estimate's error.
        min_step_secs: A lower bound for a step's time: its FLOPs at the device's peak.
        padding: The bytes of the total that a TPU's padding wastes.
        unknown: The ops whose results have no known size. With any, the total is a lower bound.
    """

    def __init__(
        self,
        device: Device,
        batch_size: int | None,
        max_batch_size: int | None,
        tight_batch_size: int | None,
        min_step_secs: float,
        held: list[Held],
        unknown: list[str],
        notes: list[str],
    ) -> None:
        self.device, self.batch_size, self.max_batch_size = device.name, batch_size, max_batch_size
        self.tight_batch_size = tight_batch_size
        self.min_step_secs, self.unknown = min_step_secs, unknown
        self._held, self._notes = held, notes
        self.padding = sum(each.size - each.unpadded_size for each in held)
        self.memory = {kind: sum(each.size for each in held if each.kind == kind) for kind in KINDS}
        total = sum(self.memory.values())
        self.memory.update(total=total, capacity=device.capacity)
        variables = total - self.memory[ACTIVATIONS]  # Unlike the total, they are exact.
        if max(variables, total * (1 - ERROR)) > device.capacity:
            self.verdict = "no"
        elif unknown:
            self.verdict = "unknown"
        else:
            self.verdict = "fits" if total * (1 + ERROR) <= device.capacity else "tight"

    def __str__(self) -> str:
        return f"{details(self)}\n\n{summary([self])}"

    def __repr__(self) -> str:
        return (
            f"<MemoryReport {self.device}: {self.verdict}, {in_gib(self.memory['total'])} a core>"
        )


def details(report: MemoryReport, depth: int | None = None) -> str:
    """The table by layer, and the largest tensors. With a `depth`, each layer has its own row."""
    name_of = layer_namer([(each.layer, each.size) for each in report._held], depth)
    layers: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for each in report._held:
        layers[name_of(each.layer)][each.kind] += each.size
    sizes = {name: [layers[name][kind] for kind in KINDS] for name in in_table_order(layers)}
    rows = [
        [name, *map(_mib, each)] for name, each in (sizes if depth else few_rows(sizes)).items()
    ]
    rows.append(["(total)", *(_mib(report.memory[kind]) for kind in KINDS)])

    # Layers repeat, so tensors of one shape are one row.
    kinds: dict[Any, list[Held]] = collections.defaultdict(list)
    for each in report._held:
        kinds[each.kind, each.shape, each.dtype].append(each)
    largest = sorted(kinds.values(), key=lambda group: -len(group) * group[0].size)[:_MOST_TENSORS]
    tensors = [
        [
            f"{len(group)} x {first.dtype}{list(first.shape)}",
            _mib(len(group) * first.size),
            _mib(len(group) * (first.size - first.unpadded_size)),
            f"{first.name}\n{place}" if place else first.name,
        ]
        for group in largest
        for first, place in [(group[0], group[0].place())]
    ]
    headers = ["largest tensors", "MiB", "padding", "such as"]
    tables = [
        as_table([f"MiB a core on {report.device}", *KINDS], rows, shorten=None if depth else 0),
        as_table(headers, tensors, left=(0, 3), shorten=None if depth else 3),
    ]
    if report.padding:
        share = report.padding / report.memory["total"]
        tables.append(f"Padding wastes {_mib(report.padding)} MiB, {share:.0%} of the total.")
    return "\n\n".join(filter(None, tables))


def summary(
    reports: list[MemoryReport], steps: int | None = None, notes: Sequence[str] = ()
) -> str:
    """A row for each device, and notes on how far the figures can be trusted."""
    headers = [
        "\ndevice",
        "\nbatch",
        "GiB\na core",
        "\nof",
        "\nverdict",
        "largest\nbatch",
        "\ntight",
    ]
    headers += ["least\nstep", *["least\njob"] * bool(steps)]
    rows = [
        [
            each.device,
            _count(each.batch_size),
            f"{'>' * bool(each.unknown)}{each.memory['total'] / GIB:,.2f}",
            f"{each.memory['capacity'] / GIB:,.2f}",
            each.verdict,
            _count(each.max_batch_size),
            _count(each.tight_batch_size),
            _duration(each.min_step_secs),
            *([_duration(each.min_step_secs * steps)] if steps else []),
        ]
        for each in reports
    ]
    table = as_table(headers, rows, left=(0, 4))
    lines = [
        f"Memory is an estimate, usually within {ERROR:.0%}. Times are lower bounds, which assume "
        "the device's peak FLOP/s."
    ]
    lines += notes
    lines += dict.fromkeys(f"{each.device}: {note}" for each in reports for note in each._notes)
    unknown = sorted({name for each in reports for name in each.unknown})
    if unknown:
        more = f" and {len(unknown) - _MOST_TENSORS} more" * (len(unknown) > _MOST_TENSORS)
        lines.append(
            f"The total is a lower bound: the sizes of {', '.join(unknown[:_MOST_TENSORS])}{more} "
            "are unknown. Give a batch size, or static shapes."
        )
    return f"{table}\n\n{wrapped(lines)}"


def as_json(report: MemoryReport, steps: int | None, notes: Sequence[str]) -> dict[str, Any]:
    names = ["device", "batch_size", "max_batch_size", "memory", "verdict", "min_step_secs"]
    fields = {
        name: getattr(report, name) for name in [*names, "tight_batch_size", "padding", "unknown"]
    }
    return {
        **fields,
        "min_job_secs": steps and steps * report.min_step_secs,
        "notes": [*notes, *report._notes],
    }


def in_gib(size: int) -> str:
    return f"{size / GIB:,.2f} GiB"


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f}"


def _count(number: int | None) -> str:
    return "unknown" if number is None else f"{number:,}"


def _duration(secs: float) -> str:
    units = [("days", 86400), ("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)]
    unit, size = next((each for each in units if secs >= each[1]), units[-1])
    return f"{secs / size:.3g} {unit}"
