"""What a time budget means, and the one change that would help most."""

from __future__ import annotations

import itertools
import math
from typing import Any, Mapping, NamedTuple

from tfhooks.core.budget import (
    CHECKPOINT,
    COMPUTE,
    EVALUATION,
    HOOKS,
    HOST_CALL,
    INPUT,
    STARTUP,
    by_hook,
    by_part,
)

# A part gets advice if it takes at least this share of the time after start-up.
_WORTH_A_CHANGE = 0.2
_LEAST_SECS = 1.0  # A part that is smaller gets none.
_GOAL = 0.05
_FIXED_SAVES = 2  # Estimator saves as a job starts and as it ends, however rarely in between.


class Spent(NamedTuple):
    """A budget's `secs` and `counts`, over so many `steps`."""

    secs: Mapping[str, float]
    counts: Mapping[str, int] = {}
    steps: int = 0

    def plus(self, other: Spent, times: int = 1) -> Spent:
        def summed(own: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
            return {name: own.get(name, 0) + times * more.get(name, 0) for name in {**own, **more}}

        steps = self.steps + times * other.steps
        return Spent(summed(self.secs, other.secs), summed(self.counts, other.counts), steps)


def bottleneck(secs: Mapping[str, float]) -> str | None:
    """The largest part, start-up aside."""
    parts = {part: each for part, each in by_part(secs).items() if part != STARTUP and each > 0}
    return max(parts, key=parts.__getitem__, default=None)


def verdict(spent: Spent) -> list[str]:
    """The budget, its largest part and, unless the job is healthy, advice.

    >>> secs = {"startup": 3.0, "compute": 35.0, "checkpoint": 60.0}
    >>> for line in verdict(Spent(secs, {"checkpoint": 20}, steps=2000)):
    ...     print(line[:70])
    Time: 98.0 s. checkpoint 61%, compute 36%, startup 3%.
    Checkpoints took 61% of the time: 20 saves of 3.0 s. At save_checkpoin
    """
    parts, largest = by_part(spent.secs), bottleneck(spent.secs)
    total = sum(parts.values())
    if largest is None:
        return []
    ranked = sorted(parts, key=parts.__getitem__, reverse=True)
    shares = [f"{part} {parts[part] / total:.0%}" for part in ranked if parts[part] >= total / 200]
    lines = [f"Time: {total:,.1f} s. {', '.join(shares)}."]
    worst = next(part for part in ranked if part not in (STARTUP, COMPUTE))
    is_costly = parts[worst] >= max(_WORTH_A_CHANGE * (total - parts[STARTUP]), _LEAST_SECS)
    if not is_costly or largest != worst:
        lines.append(f"The largest part after start-up is {largest}.")
    return [*lines, advice(worst, spent)] if is_costly else lines


def advice(part: str, spent: Spent) -> str:
    """What this part costs, what to change, and what that would have saved."""
    parts = by_part(spent.secs)
    secs, total, count = parts[part], sum(parts.values()), spent.counts.get(part, 0)
    if part == HOOKS and by_hook(spent.secs):
        name, secs = next(iter(by_hook(spent.secs).items()))
    else:
        name = "Hooks"
    took = f"{secs / total:.0%} of the time"
    gain = f"the job would take {total - secs:,.1f} s in place of {total:,.1f} s"
    if part == INPUT:
        return (
            f"Waiting for input took {took}. With an input that keeps up, {gain}: give map() and "
            "interleave() num_parallel_calls, and end with prefetch()."
        )
    if part == CHECKPOINT:
        return f"Checkpoints took {took}{_advice_on_saves(secs, total, count, spent.steps)}"
    if part == EVALUATION:
        each = f": {count} of {secs / count:,.1f} s" if count else ""
        return (
            f"Evaluations took {took}{each}. A fifth as often, or on a fifth of the examples, it "
            f"would be {secs / 5 / (total - 0.8 * secs):.0%}."
        )
    if f"{HOOKS}/{name}" == HOST_CALL:
        return (
            f"The host_call held the outfeed back for up to {took}. Without it, {gain} at best: "
            "have it do less, or write less often."
        )
    if part == HOOKS:
        return f"{name} took {took}. Without that, {gain}: have it act less often."
    return f"Code between the steps took {took}. Without that, {gain}: look at it with cProfile."


def _advice_on_saves(secs: float, total: float, saves: int, steps: int) -> str:
    if not saves:
        return ". Save less often."
    each = secs / saves
    cost = f": {saves} save{'s' * (saves > 1)} of {each:,.1f} s."
    if saves <= _FIXED_SAVES:
        return f"{cost} Look at their listeners, and at the speed of model_dir."
    for every in (unit * 10**power for power in itertools.count() for unit in (1, 2, 5)):
        left = each * (math.ceil(steps / every) + 1)
        share = left / (total - secs + left)
        if share <= _GOAL or every >= steps:
            break
    return f"{cost} At save_checkpoints_steps={every} it would be {share:.0%}."
