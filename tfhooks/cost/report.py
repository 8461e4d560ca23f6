"""The result of a count, and how it prints."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any, Iterable, NamedTuple

from tfhooks.core.arguments import whole_number
from tfhooks.core.tables import as_table, few_rows, in_table_order, shortened, wrapped
from tfhooks.cost.layers import BACKWARD, FORWARD, OPTIMIZER, Scopes, layer_name, layer_namer

_PHASES = (FORWARD, BACKWARD, OPTIMIZER)
_COLUMNS = ("parameters", FORWARD, BACKWARD, "flops")
_MOST_REASONS_SHOWN = 10
_LONGEST_NAME = 60


class OpCost(NamedTuple):
    layer: Scopes
    phase: str
    flops: int
    is_product: bool
    is_lookup: bool
    is_conditional: bool


class Uncounted(NamedTuple):
    """An op that is missing from the total: its name, its type, and why."""

    name: str
    type: str
    reason: str


class FlopReport:
    """The cost of one step. `print(report)` shows it as a table.

    Attributes:
        total: All FLOPs that could be counted.
        matmul: Those of matrix products and convolutions.
        multiply_adds: The same in the unit that many papers use, half as many.
        one_hot: The part of `matmul` that only looks rows up, by a product with a one-hot matrix.
        forward, backward, optimizer: The total, split by phase. Clipping is the optimizer's.
        parameters: The number of trainable weights. In a `GraphDef`, those that the forward pass
            reads.
        uncounted: The ops that `total` leaves out, each with a `name`, `type` and `reason`.
        batch_size: For an Estimator, the examples that were counted, if that is known.
        notes: For an Estimator, sentences on what was counted and where its sizes came from.
    """

    def __init__(
        self, costs: list[OpCost], uncounted: list[Uncounted], weights: list[tuple[Scopes, int]]
    ) -> None:
        self._costs = costs
        self._weights = weights
        self.total = sum(cost.flops for cost in costs)
        self.matmul = sum(cost.flops for cost in costs if cost.is_product)
        self.forward, self.backward, self.optimizer = (
            sum(cost.flops for cost in costs if cost.phase == phase) for phase in _PHASES
        )
        self.multiply_adds = self.matmul // 2
        self.one_hot = sum(cost.flops for cost in costs if cost.is_lookup)
        self.parameters = sum(size for _, size in weights)
        self.uncounted = uncounted
        self.batch_size: int | None = None
        self.notes: list[str] = []

    def by_scope(self, depth: int = 1) -> dict[str, int]:
        """FLOPs by the first `depth` scopes of an op's name. They add up to `total`.

        A layer's gradients count towards the layer. Updates are under `"(optimizer)"`.
        """
        return _by_layer(((cost.layer, cost.flops) for cost in self._costs), depth)

    def parameters_by_scope(self, depth: int = 1) -> dict[str, int]:
        """Trainable weights by layer, under the same names as in `by_scope`."""
        return _by_layer(self._weights, depth)

    def table(self, depth: int = 2) -> str:
        """A row for each layer down to `depth`. `print` chooses rows that fit a terminal."""
        return _table(self, depth)

    def __str__(self) -> str:
        return _table(self, None)

    def __repr__(self) -> str:
        return (
            f"<FlopReport total={self.total:,} matmul={self.matmul:,} "
            f"parameters={self.parameters:,} uncounted={len(self.uncounted)}>"
        )


def mean_of(reports: list[FlopReport]) -> FlopReport:
    """The mean of several counts of one graph."""
    sums: Counter[OpCost] = Counter()
    for report in reports:
        for cost in report._costs:
            sums[cost._replace(flops=0)] += cost.flops
    costs = [kind._replace(flops=round(flops / len(reports))) for kind, flops in sums.items()]
    uncounted = {op.name: op for report in reports for op in report.uncounted}
    return FlopReport(costs, list(uncounted.values()), reports[0]._weights)


def layers_of(report: FlopReport, depth: int | None = None) -> dict[str, dict[str, int]]:
    """Each layer's "parameters", "forward", "backward" and "flops"."""
    name_of = layer_namer([(c.layer, c.flops) for c in report._costs], depth)
    layers: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(_COLUMNS, 0))
    for cost in report._costs:
        layers[name_of(cost.layer)]["flops"] += cost.flops
        if cost.phase != OPTIMIZER:
            layers[name_of(cost.layer)][cost.phase] += cost.flops
    for layer, size in report._weights:
        layers[name_of(layer)]["parameters"] += size
    return {name: layers[name] for name in in_table_order(layers)}


def as_json(report: FlopReport, depth: int | None) -> dict[str, Any]:
    names = ["total", "matmul", "multiply_adds", "one_hot", *_PHASES, "parameters"]
    names += ["batch_size", "notes"]
    return {
        **{name: getattr(report, name) for name in names},
        "layers": layers_of(report, depth),
        "uncounted": [op._asdict() for op in report.uncounted],
    }


def _table(report: FlopReport, depth: int | None) -> str:
    rows = {name: list(each.values()) for name, each in layers_of(report, depth).items()}
    totals = [report.parameters, report.forward, report.backward, report.total]
    cells = [
        [layer, *(f"{n:,}" for n in numbers), f"{numbers[-1] / (report.total or 1):.1%}"]
        for layer, numbers in {**(rows if depth else few_rows(rows)), "(total)": totals}.items()
    ]
    headers = ["layer", "parameters", "forward", "backward", "FLOPs", "share"]
    text = as_table(headers, cells, shorten=None if depth else 0)
    lines = [
        *report.notes,
        f"Matrix products and convolutions: {report.matmul:,} FLOPs, or "
        f"{report.multiply_adds:,} multiply-adds.",
    ]
    if report.one_hot:
        lines.append(
            f"One-hot lookups are {report.one_hot / report.total:.1%} of all FLOPs. A gather would "
            "need none of those, so they make mfu look higher than it is."
        )
    return f"{text}\n\n{wrapped([*lines, *describe_uncounted(report.uncounted)])}"


def conditional_update(report: FlopReport) -> int:
    """The FLOPs of updates inside a conditional, which gradient accumulation skips in most runs."""
    return sum(c.flops for c in report._costs if c.is_conditional and c.phase == OPTIMIZER)


def describe_uncounted(uncounted: list[Uncounted]) -> list[str]:
    """Lines that say what a total leaves out, commonest first."""
    if not uncounted:
        return []
    kinds = Counter((op.type, op.reason) for op in uncounted)
    examples = {
        (op.type, op.reason): shortened(op.name, _LONGEST_NAME) for op in reversed(uncounted)
    }
    lines = ["Not counted:"] + [
        f'  {count} x {op_type}, such as "{examples[op_type, reason]}": {reason}'
        for (op_type, reason), count in kinds.most_common(_MOST_REASONS_SHOWN)
    ]
    if len(kinds) > _MOST_REASONS_SHOWN:
        lines.append(f"  and {len(kinds) - _MOST_REASONS_SHOWN} more kinds")
    return lines


def _by_layer(amounts: Iterable[tuple[Scopes, int]], depth: int) -> dict[str, int]:
    depth = whole_number("depth", depth)
    sums: dict[str, int] = defaultdict(int)
    for layer, amount in amounts:
        sums[layer_name(layer, depth)] += amount
    return {layer: sums[layer] for layer in in_table_order(sums)}
