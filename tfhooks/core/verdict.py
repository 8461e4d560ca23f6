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
    PREDICTION,
    RECOVERY,
    STARTUP,
    by_hook,
    by_part,
)

# A part gets advice if it takes at least this share of the time after start-up.
WORTH_A_CHANGE = 0.2
LEAST_SECS = 1.0  # A part that is smaller gets none.
_GOAL = 0.05
_FIXED_SAVES = 2  # Estimator saves as a job starts and as it ends, however rarely in between.


class Spent(NamedTuple):
    """A budget's `secs`, `counts` and `remedies`, over so many `steps`."""

    secs: Mapping[str, float]
    counts: Mapping[str, int] = {}
    steps: int = 0
    remedies: Mapping[str, str] = {}

    def plus(self, other: Spent, times: int = 1) -> Spent:
        def summed(own: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
            return {name: own.get(name, 0) + times * more.get(name, 0) for name in {**own, **more}}

        secs, counts = summed(self.secs, other.secs), summed(self.counts, other.counts)
        remedies = {**self.remedies, **other.remedies}
        return Spent(secs, counts, self.steps + times * other.steps, remedies)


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
    is_costly = parts[worst] >= max(WORTH_A_CHANGE * (total - parts[STARTUP]), LEAST_SECS)
    if not is_costly or largest != worst:
        lines.append(f"The largest part after start-up is {largest}.")
    return [*lines, _advice(worst, spent, "the time", "the job")] if is_costly else lines


def warning(part: str, spent: Spent) -> str:
    """The advice for a job that is still running, whose start-up says nothing about its future."""
    secs = {name: each for name, each in spent.secs.items() if name != STARTUP}
    return _advice(part, spent._replace(secs=secs), "the time after start-up", "these steps")


def _advice(part: str, spent: Spent, whole: str, work: str) -> str:
    """What this part costs, what a change would have saved, and what to change."""
    parts, hooks = by_part(spent.secs), by_hook(spent.secs)
    secs, total, count = parts[part], sum(parts.values()), spent.counts.get(part, 0)
    remedy, hook = spent.remedies.get(part, ""), None
    if part == HOOKS and hooks and not remedy:
        hook, secs = next(iter(hooks.items()))
        remedy = spent.remedies.get(f"{HOOKS}/{hook}", "")
    share = f"{secs / total:.0%} of {whole}"
    gain = f"{work} would take {total - secs:,.1f} s in place of {total:,.1f} s"
    if part == INPUT:
        fact = f"Waiting for input took {share}. With an input that keeps up, {gain}."
    elif part == CHECKPOINT:
        each = f": {count} save{'s' * (count > 1)} of {_each(secs, count)}" if count else ""
        fact = f"Checkpoints took {share}{each}."
        remedy = remedy or _advice_on_saves(secs, total, count, spent.steps)
    elif part == EVALUATION and count > 1:
        fewer = math.ceil(count / 5)
        left = secs * fewer / count
        fact = (
            f"Evaluations took {share}: {count} of {_each(secs, count)}. With only {fewer}, it "
            f"would be {left / (total - secs + left):.0%}."
        )
    elif part == EVALUATION:
        fact = f"The evaluation took {share}."
        remedy = "Fewer steps would shorten the part of that which goes into its batches."
    elif part == PREDICTION:
        fact = f"Predictions took {share}."
        remedy = (count > 1) * (
            f"Each of the {count} calls of predict() builds a graph and restores the model, so "
            "give fewer calls more examples."
        )
    elif part == RECOVERY:
        fact = f"Waiting for a lost task and for a new session took {share}."
        remedy = "The logs of the parameter servers and workers show which one went away."
    elif f"{HOOKS}/{hook}" == HOST_CALL:
        fact = f"The host_call held the outfeed back for up to {share}."
        remedy = f"Without it, {gain} at best. Have it do less, or write less often."
    elif part == HOOKS:
        fact = f"{hook or 'Hooks'} took {share}. Without that, {gain}."
    else:
        fact = f"Code between the steps took {share}. Without that, {gain}."
        remedy = remedy or "Look at it with cProfile."
    return f"{fact} {remedy}".strip()


def _each(secs: float, count: int) -> str:
    each = secs / count
    return f"{each:,.1f} s" if each >= 0.1 else f"{1000 * each:.0f} ms"


def _advice_on_saves(secs: float, total: float, saves: int, steps: int) -> str:
    if saves <= _FIXED_SAVES:
        return "Look at their listeners, and at the speed of model_dir."
    for every in (unit * 10**power for power in itertools.count() for unit in (1, 2, 5)):
        left = secs / saves * (math.ceil(steps / every) + 1)
        share = left / (total - secs + left)
        if share <= _GOAL or every >= steps:
            break
    return f"At save_checkpoints_steps={every} it would be {share:.0%}."
