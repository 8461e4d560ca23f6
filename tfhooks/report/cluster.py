"""A cluster's tasks as text, in a few lines however many they are."""

from __future__ import annotations

import statistics
from typing import Any, Callable, Dict, Hashable, Iterable, List

from tfhooks.core.budget import PARTS
from tfhooks.report.cells import printable, table

Tasks = List[Dict[str, Any]]

_MOST_ROWS, _MOST_NAMES, _MOST_ERRORS, _MOST_PARTS = 12, 3, 3, 3


def describe_tasks(tasks: Tasks) -> str:
    """A large cluster has a row for each role and status."""
    is_large = len(tasks) > _MOST_ROWS
    groups = _grouped(tasks, lambda t: (t["task"].rpartition(":")[0], t["status"]))
    rows = list(map(_row, groups if is_large else ([task] for task in tasks)))
    lines = [table(["task", "status", "steps", "steps/s", "time"], rows, left=(0, 1, 4))]
    lines += ["A row of several tasks gives their medians, and --json gives each."] * is_large
    failures = _grouped((task for task in tasks if task["error"]), lambda task: task["error"])
    lines += [printable(f"{_names(g)}: {g[0]['error']}") for g in failures[:_MOST_ERRORS]]
    return "\n".join(lines)


def _grouped(tasks: Iterable[dict[str, Any]], key: Callable[[Any], Hashable]) -> list[Tasks]:
    groups: dict[Hashable, Tasks] = {}
    for task in tasks:
        groups.setdefault(key(task), []).append(task)
    return list(groups.values())


def _row(group: Tasks) -> list[str]:
    rates = [task["steps_per_sec"] for task in group if task["steps_per_sec"]]
    steps = statistics.median_low(task["steps"] for task in group)
    secs = {p: statistics.median(task["time"].get(p, 0) for task in group) for p in PARTS}
    total, largest = sum(secs.values()), sorted(secs, key=secs.__getitem__, reverse=True)
    shares = [f"{p} {secs[p] / total:.0%}" for p in largest[:_MOST_PARTS] if secs[p] > total / 200]
    rate = f"{statistics.median(rates):,.4g}" if rates else ""
    return [_names(group), group[0]["status"], f"{steps:,}" * bool(steps), rate, ", ".join(shares)]


def _names(tasks: Tasks) -> str:
    names = [task["task"] for task in tasks]
    if len(names) > _MOST_NAMES:
        return f"{names[0]} and {len(names) - 1:,} more"
    return ", ".join(names)
