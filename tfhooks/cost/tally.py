"""Adds up a step's FLOPs over a loop's trips, a conditional's costlier branch and all cores."""

from __future__ import annotations

import re
from collections import defaultdict

from tfhooks.cost.layers import Places
from tfhooks.cost.loops import Loop
from tfhooks.cost.ops import Branch, Op, Region, regions_around
from tfhooks.cost.report import OpCost, Uncounted
from tfhooks.cost.rules import UncountableError, flops_of, is_product

# A loop around one of these ops is a TPU's loop over steps, of which one trip is counted.
_ONCE_A_STEP = {"InfeedDequeue", "InfeedDequeueTuple", "TPUReplicateMetadata"}
# What tfhooks adds to watch a job is no work of the model's.
_OURS = re.compile(r"(^|/)tfhooks(_\d+)?/")


def tally(
    ops: list[Op], step: dict[Op, str], places: Places, factors: dict[Op, float]
) -> tuple[list[OpCost], list[Uncounted]]:
    """The FLOPs of the ops in `factors` are multiplied by those."""
    cores = {op.tpu: op.attr("num_replicas").i for op in ops if op.type == "TPUReplicateMetadata"}
    for op in ops:
        if op.type in _ONCE_A_STEP:
            loops = [region for region in regions_around(op.region) if isinstance(region, Loop)]
            if loops:
                loops[-1].trips = 1

    flops, uncounted = {}, []
    for op in step:
        if _OURS.search(op.name):
            continue
        try:
            flops[op] = _repeated(op) * cores.get(op.tpu, 1)
            if op in factors:
                flops[op] = round(flops[op] * factors[op])
        except UncountableError as reason:
            uncounted.append(Uncounted(op.name, op.type, str(reason)))
    cheaper = _cheaper_branches(flops)
    costs = [
        OpCost(
            places.of_op(op), step[op], count, is_product(op), _is_a_lookup(op), _is_in_a_branch(op)
        )
        for op, count in flops.items()
        if count and cheaper.isdisjoint(regions_around(op.region))
    ]
    return costs, uncounted


def _is_a_lookup(op: Op) -> bool:
    """A product with a one-hot matrix, by which a TPU looks rows up, or that product's gradient."""

    def is_one_hot(source: Op) -> bool:
        if source.type in ("Cast", "Reshape", "Squeeze", "Transpose"):
            return is_one_hot(source.inputs[0].source)
        return source.type == "OneHot"

    return is_product(op) and any(map(is_one_hot, op.sources()))


def _is_in_a_branch(op: Op) -> bool:
    return any(isinstance(region, Branch) for region in regions_around(op.region))


def _repeated(op: Op) -> int:
    flops = flops_of(op)
    for region in regions_around(op.region):
        if flops and isinstance(region, Loop):
            if region.trips is None:
                raise UncountableError("in a loop whose trip count is unknown")
            flops *= region.trips
    return flops


def _cheaper_branches(flops: dict[Op, int]) -> set[Region]:
    totals: dict[Region, int] = defaultdict(int)
    for op, count in flops.items():
        totals[op.region] += count
    regions = {outer: None for region in totals for outer in regions_around(region)}
    costliest: dict[object, Region] = {}
    cheaper = set()
    for region in sorted(regions, key=lambda region: -region.depth):
        totals[region.parent] += totals[region]
        if isinstance(region, Branch):
            rival = costliest.setdefault((region.parent, region.choice), region)
            if rival is not region:
                loser, winner = sorted([region, rival], key=totals.__getitem__)
                costliest[region.parent, region.choice] = winner
                totals[region.parent] -= totals[loser]
                cheaper.add(loser)
    return cheaper
