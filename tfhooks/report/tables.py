"""One run, or several side by side, as text."""

from __future__ import annotations

import shlex
from typing import Any, Sequence

import numpy as np

from tfhooks.core.budget import HOOKS
from tfhooks.core.tables import few_rows
from tfhooks.core.verdict import verdict
from tfhooks.report.cells import number, printable, table, too_wide_by
from tfhooks.report.cluster import describe_tasks
from tfhooks.report.overview import describe_many
from tfhooks.report.runs import ETAS, Run
from tfhooks.report.stragglers import KIND as STRAGGLER

_MOST_SIDE_BY_SIDE, _MOST_STRAGGLERS = 4, 2
_AXES = {"step": "step {:,.0f}", "secs": "{:,.1f} s", "flops": "{:.3g} FLOPs"}


def describe_runs(runs: Sequence[Run]) -> str:
    """It ends with each run's verdict and findings."""
    sections = _of_one(runs[0]) if len(runs) == 1 else _side_by_side(runs)
    if len(runs) > _MOST_SIDE_BY_SIDE and any(map(too_wide_by, sections)):
        return describe_many(runs)
    for run in runs:
        lines = [printable(run.info["error"])] if run.info["error"] and len(runs) > 1 else []
        lines += verdict(run.spent)
        lines += _findings(run)
        heading = [f"{printable(run.name)}:"] if lines and len(runs) > 1 else []
        sections.append("\n".join([*heading, *lines]).lstrip("\n"))
    return "\n\n".join(filter(None, sections))


def _findings(run: Run) -> list[str]:
    """The tasks of a large cluster may have a thousand stragglers among them."""
    stragglers = [each for each in run.findings if each.kind == STRAGGLER]
    left_out = stragglers[_MOST_STRAGGLERS:]
    texts = [str(each) for each in run.findings if each not in left_out]
    texts += [f"--json has {len(left_out):,} more of the kind {STRAGGLER}."] * bool(left_out)
    return [printable(line) for text in texts for line in ["", *text.split("\n")]]


def _of_one(run: Run) -> list[str]:
    where = ", ".join(f"{name} {value}" for name, value in run.info["where"].items())
    command = " ".join(map(shlex.quote, run.info["command"]))
    heading = [f"{run.name}: {_ending(run)}", run.info["error"], command, where]
    values = [
        [name, number(each["last"]), number(each["best"]), each["best_step"] or ""]
        for name, each in _current_values(run).items()
    ]
    costs = {name: (c["parameters"], c["flops"]) for name, c in run.info["layers"].items()}
    layers = [[name, *map("{:,}".format, cost)] for name, cost in few_rows(costs).items()]
    return [
        "\n".join(map(printable, filter(None, heading))),
        table(["value", "last", "best", "at step"], values),
        table(["layer", "parameters", "FLOPs a run"], layers),
        table(["time", "seconds"], _budget_rows([run])),
        describe_tasks(run.tasks),
    ]


def _ending(run: Run) -> str:
    return f"{run.status} at " * bool(run.status) + f"step {run.step:,}"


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
        table(["started with", *names], differences),
        table(["loss at", *names], _loss_rows(runs)),
        table(["last value", *names], [*endings, *lasts]),
        table(["cost that differs", *names], costs),
        table(["seconds", *names], _budget_rows(runs)),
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
    for position, value in enumerate(numbers):
        cell = number(value) if form is None or value is None else form.format(value)
        if position and first and value is not None and np.isfinite([first, value]).all():
            cell += f" ({(value - first) / abs(first):+.0%})".replace("-0%", "+0%")
        cells.append(cell)
    return cells


def _keys(dicts: Sequence[Any]) -> list[str]:
    return list(dict.fromkeys(key for each in dicts for key in each))
