"""Too many runs to put side by side: a row for each."""

from __future__ import annotations

import collections
import itertools
import os
from typing import Sequence

from tfhooks.core.direction import direction_of
from tfhooks.core.records import EVAL_PREFIX
from tfhooks.core.tables import as_table, shortened, wrapped
from tfhooks.core.verdict import bottleneck
from tfhooks.report.cells import number, printable, too_wide_by
from tfhooks.report.runs import Run

_LONGEST_NAME, _LONGEST_CELL = 28, 20


def describe_many(runs: Sequence[Run]) -> str:
    """It has as many columns as the terminal has room for, the most telling first."""
    paths = [run.name.rstrip("/").split("/")[:-1] for run in runs]
    shared = itertools.takewhile(lambda pieces: len(set(pieces)) == 1, zip(*paths))
    folder = "/".join(pieces[0] for pieces in shared)
    names = [shortened(printable(r.name[len(folder) :].lstrip("/")), _LONGEST_NAME) for r in runs]
    shown = [["run", *names]]
    for header, cells in _columns(runs).items():
        column = [shortened(printable(cell), _LONGEST_CELL) for cell in [header, *cells]]
        if any(cells) and not too_wide_by(_table([*shown, column])):
            shown.append(column)
    kinds = collections.Counter(kind for run in runs for kind in {f.kind for f in run.findings})
    counts = ", ".join(f"{kind} in {count}" for kind, count in kinds.most_common())
    notes = [f"The runs are in {folder}."] * bool(folder) + [f"Findings: {counts}."] * bool(kinds)
    notes += ["These are the last values. For more, give fewer runs, or --json."]
    return f"{_table(shown)}\n\n{wrapped(map(printable, notes))}"


def _columns(runs: Sequence[Run]) -> dict[str, list[str]]:
    values, settings = [run.values() for run in runs], [run.settings for run in runs]
    keys = list(dict.fromkeys(key for each in values for key in each))
    scores = [key for key in keys if key.startswith(EVAL_PREFIX) and direction_of(key)]

    def lasts(*wanted: str) -> dict[str, list[str]]:
        return {key: [number(each.get(key, {}).get("last")) for each in values] for key in wanted}

    def is_telling(key: str) -> bool:
        """A setting such as the model's folder only repeats the run's name."""
        given = [each.get(key, "") for each in settings]
        names = [os.path.basename(run.name.rstrip("/")) for run in runs]
        repeats = [os.path.basename(each.rstrip("/")) for each in given] == names
        return len(set(given)) > 1 and not repeats

    differing = filter(is_telling, dict.fromkeys(key for each in settings for key in each))
    return {
        "status": [run.status or "" for run in runs],
        "step": [f"{run.step:,}" for run in runs],
        **lasts("mean_loss" if "mean_loss" in keys else "loss", *scores[:2]),
        "findings": [str(len(run.findings) or "") for run in runs],
        **{key: [each.get(key, "") for each in settings] for key in differing},
        **lasts("steps_per_sec", *scores[2:]),
        "bottleneck": [bottleneck(run.spent.secs) or "" for run in runs],
    }


def _table(columns: list[list[str]]) -> str:
    headers, *rows = map(list, zip(*columns))
    return as_table(headers, rows)
