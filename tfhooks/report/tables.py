"""One run, or several side by side, as text."""

from __future__ import annotations

import operator
import shlex
import statistics
from typing import Any, Container, Sequence

import numpy as np
from tabulate import tabulate

from tfhooks.core.budget import HOOKS, PARTS
from tfhooks.core.verdict import verdict
from tfhooks.report.runs import ETAS, Run
from tfhooks.writers.console import short_number

_MOST_TASKS, _MOST_NAMES = 12, 3
_AXES = {"step": "step {:,.0f}", "secs": "{:,.1f} s", "flops": "{:.3g} FLOPs"}


def describe_runs(runs: Sequence[Run]) -> str:
    """It ends with each run's verdict and findings."""
    sections = _of_one(runs[0]) if len(runs) == 1 else _side_by_side(runs)
    for run in runs:
        lines = [_text(run.info["error"])] if run.info["error"] and len(runs) > 1 else []
        lines += verdict(run.spent)
        for finding in run.findings:
            lines += ["", *map(_text, str(finding).split("\n"))]
        heading = [f"{_text(run.name)}:"] if lines and len(runs) > 1 else []
        sections.append("\n".join([*heading, *lines]).lstrip("\n"))
    return "\n\n".join(filter(None, sections))


def _of_one(run: Run) -> list[str]:
    where = ", ".join(f"{name} {value}" for name, value in run.info["where"].items())
    command = " ".join(map(shlex.quote, run.info["command"]))
    heading = [f"{run.name}: {_ending(run)}", run.info["error"], command, where]
    values = [
        [name, _number(each["last"]), _number(each["best"]), each["best_step"] or ""]
        for name, each in _current_values(run).items()
    ]
    layers = [
        [name, f"{cost['parameters']:,}", f"{cost['flops']:,}"]
        for name, cost in run.info["layers"].items()
    ]
    return [
        "\n".join(map(_text, filter(None, heading))),
        _table(["value", "last", "best", "at step"], values),
        _table(["layer", "parameters", "FLOPs a run"], layers),
        _table(["time", "seconds"], _budget_rows([run])),
        _tasks(run.tasks),
    ]


def _ending(run: Run) -> str:
    return f"{run.status} at " * bool(run.status) + f"step {run.step:,}"


def _tasks(tasks: list[dict[str, Any]]) -> str:
    """A large cluster has a row for each role and status, with its tasks' medians."""
    groups: dict[Any, list[dict[str, Any]]] = {}
    for task in tasks:
        role = task["task"].rpartition(":")[0] if len(tasks) > _MOST_TASKS else task["task"]
        groups.setdefault((role, task["status"]), []).append(task)
    rows = [_task_row(group) for group in groups.values()]
    headers = ["task", "status", "steps", "steps/s", "its time"]
    errors: dict[str, list[dict[str, Any]]] = {}
    for task in filter(operator.itemgetter("error"), tasks):
        errors.setdefault(task["error"], []).append(task)
    lines = [_text(f"{_names(group)}: {error}") for error, group in errors.items()]
    note = ["A row of several tasks has their medians. --json has each task."]
    table = _table(headers, rows, left=(0, 1, 4))
    return "\n".join([table, *note * (len(rows) < len(tasks)), *lines[:_MOST_NAMES]])


def _task_row(group: list[dict[str, Any]]) -> list[str]:
    rates = [task["steps_per_sec"] for task in group if task["steps_per_sec"]]
    steps = statistics.median_low(task["steps"] for task in group)
    secs = {p: statistics.median(task["time"].get(p, 0) for task in group) for p in PARTS}
    total, largest = sum(secs.values()), sorted(secs, key=secs.__getitem__, reverse=True)[:3]
    shares = [f"{part} {secs[part] / total:.0%}" for part in largest if secs[part] > total / 200]
    rate = f"{statistics.median(rates):,.4g}" if rates else ""
    return [_names(group), group[0]["status"], f"{steps:,}" * bool(steps), rate, ", ".join(shares)]


def _names(tasks: list[dict[str, Any]]) -> str:
    names = [task["task"] for task in tasks]
    if len(names) > _MOST_NAMES:
        return f"{names[0]} and {len(names) - 1:,} more"
    return ", ".join(names)


def _side_by_side(runs: Sequence[Run]) -> list[str]:
    names = [run.name for run in runs]
    settings, values = [run.settings for run in runs], list(map(_current_values, runs))
    differences = [
        [key, *(each.get(key, "") for each in settings)]
        for key in _keys(settings)
        if len({each.get(key) for each in settings}) > 1
    ]
    lasts = [
        [key, *_compared([v.get(key, {}).get("last") for v in values])] for key in _keys(values)
    ]
    endings = [["status", *(run.status or "" for run in runs)]] * any(run.status for run in runs)
    endings += [["step", *(f"{run.step:,}" for run in runs)]]
    layers = [run.info["layers"] for run in runs]
    costs = [
        [f"{layer}: {label}", *_compared(amounts, "{:,}")]
        for layer in _keys(layers)
        for key, label in [("parameters", "parameters"), ("flops", "FLOPs")]
        for amounts in [[each.get(layer, {key: 0})[key] if each else None for each in layers]]
        if len(set(amounts) - {None}) > 1
    ]
    return [
        _table(["started with", *names], differences),
        _table(["loss at", *names], _loss_rows(runs)),
        _table(["last value", *names], [*endings, *lasts]),
        _table(["cost that differs", *names], costs),
        _table(["seconds", *names], _budget_rows(runs)),
    ]


def _current_values(run: Run) -> dict[str, dict[str, Any]]:
    """Without an ETA from an earlier step, which would show a finished job as having time left."""
    return {
        name: each
        for name, each in run.values().items()
        if name not in ETAS or each["last_step"] == run.step
    }


def _loss_rows(runs: Sequence[Run]) -> list[list[str]]:
    """At the furthest point that all runs have reached, between the two records around it."""
    curves = [(run, run.loss) for run in runs if run.loss]
    rows = []
    for kind, label in _AXES.items() if len(curves) == len(runs) else ():
        axes = [
            axis for run, loss in curves for axis in [run.axis(kind, loss[0])] if axis is not None
        ]
        if len(axes) == len(runs):
            point = min(axis[-1] for axis in axes)
            losses = [
                float(np.interp(point, axis, loss[1])) if axis[0] <= point else None
                for axis, (_, loss) in zip(axes, curves)
            ]
            rows.append([label.format(point), *_compared(losses)])
    return rows


def _budget_rows(runs: Sequence[Run]) -> list[list[str]]:
    rows = []
    for part in _keys([run.info["time"] for run in runs]):
        rows.append([part, *_compared([run.info["time"].get(part) for run in runs], "{:,.2f}")])
        for name in _keys([run.info["hooks"] for run in runs]) if part == HOOKS else ():
            secs = [run.info["hooks"].get(name) for run in runs]
            if max(each or 0 for each in secs) >= 0.01:
                rows.append([f"{HOOKS}: {name}", *_compared(secs, "{:,.2f}")])
    return rows


def _compared(numbers: list[Any], form: str | None = None) -> list[str]:
    """Each number and, after the first, its change from the first."""
    first, cells = numbers[0], []
    for position, number in enumerate(numbers):
        cell = _number(number) if form is None or number is None else form.format(number)
        if position and first and number is not None and np.isfinite([first, number]).all():
            cell += f" ({(number - first) / abs(first):+.0%})".replace("-0%", "+0%")
        cells.append(cell)
    return cells


def _keys(dicts: Sequence[Any]) -> list[str]:
    return list(dict.fromkeys(key for each in dicts for key in each))


def _number(value: float | None) -> str:
    return "" if value is None else short_number(value)


def _text(cell: Any) -> str:
    """A control character in a user's name would act on the terminal."""
    return str(cell) if str(cell).isprintable() else repr(cell)


def _table(headers: list[str], rows: list[Any], left: Container[int] = (0,)) -> str:
    cells = [list(map(_text, row)) for row in rows]
    alignment = ["left" if column in left else "right" for column in range(len(headers))]
    return (
        tabulate(cells, list(map(_text, headers)), colalign=alignment, disable_numparse=True)
        if rows
        else ""
    )
