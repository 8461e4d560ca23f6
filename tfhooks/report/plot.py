"""Runs' curves and time budgets, as a picture."""

from __future__ import annotations

import os
from typing import Any, Sequence

import numpy as np

from tfhooks.core.budget import PARTS
from tfhooks.report.runs import Run

FORMATS = (".png", ".svg", ".pdf")

_MOST_POINTS = 2000
_COLOURS = ["#bbbbbb", "#ee7733", "#0077bb", "#cc3311", "#009988", "#ee3377", "#666666"]
_COLOURS += ["#33bbee", "#000000"]


def plot_runs(runs: Sequence[Run], path: str) -> None:
    """Raises ImportError without Matplotlib."""
    from matplotlib.figure import Figure

    if os.path.splitext(path)[1].lower() not in FORMATS:
        raise ValueError(f'"{path}" must end in one of {", ".join(FORMATS)}.')
    figure = Figure(figsize=(10, 5 + 0.3 * len(runs)), constrained_layout=True)
    grid = figure.add_gridspec(2, 2, height_ratios=[3, 0.6 + 0.3 * len(runs)])
    for column, (kind, label) in enumerate([("step", "step"), ("secs", "seconds")]):
        _draw_losses(figure.add_subplot(grid[0, column]), runs, kind, label)
    _draw_budgets(figure.add_subplot(grid[1, :]), runs)
    figure.savefig(path, dpi=110)


def _draw_losses(axes: Any, runs: Sequence[Run], kind: str, label: str) -> None:
    for number, run in enumerate(runs):
        curves = [(run.loss, "", "-"), (run.series.get("eval/loss"), ", evaluation", "o:")]
        for curve, suffix, style in curves:
            if curve:
                x, y = _thinned(run.axis(kind, curve[0])), _thinned(curve[1])
                style += "." * (len(x) == 1 and not suffix)
                axes.plot(x, y, style, color=f"C{number}", label=_text(run.name) + suffix)
    axes.set(xlabel=label, ylabel="loss")
    axes.grid(alpha=0.3)
    if axes.lines and kind == "step":
        axes.legend()


def _draw_budgets(axes: Any, runs: Sequence[Run]) -> None:
    left = np.zeros(len(runs))
    for part, colour in zip(PARTS, _COLOURS):
        secs = [run.info["time"].get(part, 0.0) for run in runs]
        if any(secs):
            axes.barh(range(len(runs)), secs, left=left, color=colour, label=part)
        left += secs
    axes.set(xlabel="seconds", yticks=range(len(runs)))
    axes.set_yticklabels([_text(run.name) for run in runs])
    axes.invert_yaxis()
    axes.legend(ncol=len(PARTS), loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)


def _thinned(numbers: Any) -> np.ndarray:
    """Means of neighbours, where there are more points than a picture can show."""
    starts = np.arange(0, len(numbers), -(-len(numbers) // _MOST_POINTS))
    return np.add.reduceat(numbers, starts) / np.diff([*starts, len(numbers)])


def _text(name: str) -> str:
    """Matplotlib takes "$" for the start of a formula, and hides a label that starts with "_"."""
    return " " * name.startswith("_") + name.replace("$", r"\$")
