"""A run: its records, and `run.json`, which says what ran, where, and what it cost."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from typing import Any, Hashable

import numpy as np

from tfhooks.core.budget import PARTS
from tfhooks.core.direction import direction_of
from tfhooks.core.records import eval_name
from tfhooks.core.secrets import safe_command, safe_params
from tfhooks.core.verdict import bottleneck, verdict
from tfhooks.files import (
    as_path,
    is_folder,
    is_text,
    load_json,
    names_in,
)
from tfhooks.report.curves import Curve, Curves
from tfhooks.report.findings import Finding
from tfhooks.report.status import RUNNING
from tfhooks.report.stragglers import stragglers_among
from tfhooks.report.tasks import (
    CHIEFS_FIELDS,
    RUN_FILE,
    findings_in,
    read_chief,
    read_others,
    row_of,
    spent_in,
)
from tfhooks.writers.reading import records_in
from tfhooks.writers.text import number_or_name

ETAS = ("eta_secs", "round_eta_secs")

_SHOWN = ("status", "error", *CHIEFS_FIELDS, "steps", "time", "hooks", "counts")
_SIGNS = {"min": 1, "max": -1, None: 0}


def _recorded_directions(model_dir: str) -> dict[str, str]:
    """The `mode` that early stopping and each best checkpoint have gone by, by a record's name."""
    exports = os.path.join(model_dir, "export")
    # "best" is the current one, so it comes last and replaces "best_earlier".
    paths = [os.path.join(exports, name, "best.json") for name in sorted(names_in(exports))[::-1]]
    directions = {}
    for path in [os.path.join(model_dir, "early_stopping.json"), *paths]:
        with contextlib.suppress(OSError, ValueError):
            goal = load_json(path, {"metric": is_text, "mode": lambda mode: mode in _SIGNS})
            if goal is not None:
                directions[goal["metric"]] = directions[eval_name(goal["metric"])] = goal["mode"]
    return directions


def _each_once(tasks: list[dict[str, Any]]) -> list[Finding]:
    """Takes the chief's file first. A finding that only other tasks made says which they are."""
    made: dict[Hashable, list[tuple[Finding, dict[str, Any]]]] = {}
    for task in tasks:
        for finding in findings_in(task):
            made.setdefault(finding.subject, []).append((finding, task))
    stragglers = stragglers_among(tasks)
    for finding in stragglers:  # The chief compared the tasks at an earlier time.
        made.pop(finding.subject, None)
    findings = []
    for (finding, task), *more in made.values():
        who = f"On {task.get('task')}" + f" and {len(more):,} more" * bool(more)
        named = dataclasses.replace(finding, problem=f"{who}: {finding.problem}")
        findings.append(finding if task is tasks[0] else named)
    return [*findings, *stragglers]


class Run:
    """A `model_dir`, or a file of records. The error for a missing or damaged one names it."""

    def __init__(self, path: str) -> None:
        self.name, path = path, as_path("RUN", path)
        file = os.path.join(path, RUN_FILE)
        info = read_chief(path) if is_folder(path) else None
        others = read_others(path, (info or {}).get("model")) if is_folder(path) else []
        if is_folder(path) and info is None and not others:
            raise FileNotFoundError(
                f'There is no "{file}". Give the model_dir of a job under '
                "`tfhooks run`, or a JSONL or CSV file of records."
            )
        self._directions = _recorded_directions(path) if is_folder(path) else {}
        try:
            self.series = Curves(records_in(path))
        except FileNotFoundError:
            if not is_folder(path):
                raise
            self.series = Curves([])
        parts = [part for part in PARTS if f"time/{part}" in self.series]
        timed = {part: float(self.series[f"time/{part}"].numbers.sum()) for part in parts}
        nothing: dict[str, Any] = {name: {} for name in _SHOWN}
        nothing.update(
            command=[], steps=0, time=timed, flops_per_step=None, status=None, error=None
        )
        self.info = {**nothing, **(info or {})}
        # An earlier version may have stored secrets.
        self.info["command"] = safe_command(self.info["command"])
        self.info["params"] = safe_params(self.info["params"])
        self.status: str | None = self.info["status"]
        self.tasks = [row_of(each) for each in [self.info, *others] if each.get("task")]
        self.findings = _each_once([self.info, *others])
        self.spent = spent_in(self.info)
        self.step = self.series.last_step

    @property
    def has_ended(self) -> bool:
        return self.status not in (None, RUNNING)

    @property
    def loss(self) -> Curve | None:
        return self.series.get("mean_loss") or self.series.get("loss")

    @property
    def settings(self) -> dict[str, str]:
        """How it was started: each flag and word of its command, its params, and where it ran."""
        settings, flag = {}, None
        for position, word in enumerate(self.info["command"]):
            if re.match(r"--?[A-Za-z]", word):
                flag, has_value, value = word.partition("=")
                settings[flag], flag = value if has_value else "given", None if has_value else flag
            else:
                settings[flag or (f"argument {position}" if position else "script")] = word
                flag = None
        settings.update({f"params[{name}]": str(v) for name, v in self.info["params"].items()})
        return {**settings, **{name: str(value) for name, value in self.info["where"].items()}}

    def values(self) -> dict[str, dict[str, Any]]:
        """Each value's last and, where the run or the name tells which way is better, its best."""
        summary = {}
        for name, (steps, numbers) in self.series.items():
            if not name.startswith("time/") and not (name in ETAS and self.has_ended):
                sign = _SIGNS[self._directions.get(name) or direction_of(name)]
                is_finite = np.isfinite(numbers)
                has_best = sign and is_finite.any()
                best = np.where(is_finite, sign * numbers, np.inf).argmin() if has_best else None
                summary[name] = {
                    "last": float(numbers[-1]),
                    "last_step": int(steps[-1]),
                    "best": None if best is None else float(numbers[best]),
                    "best_step": None if best is None else int(steps[best]),
                }
        return summary

    def axis(self, kind: str, steps: np.ndarray) -> np.ndarray | None:
        """The "step", "secs" or "flops" that the job had behind it at these steps, if known."""
        if kind == "step":
            return steps
        if kind == "flops":
            counted = self.series.get("total_flops")
            each = (
                counted[1][-1] / max(counted[0][-1], 1) if counted else self.info["flops_per_step"]
            )
            return steps * each if each else None
        parts = [self.series[name] for name in self.series if name.startswith("time/")]
        if not parts:  # Then the time between two starts of the job counts too.
            times = self.series.times
            return np.interp(steps, *times) - times.numbers[0]
        secs = np.zeros(len(steps))
        for at, amounts in parts:
            secs += np.interp(steps, np.append(0, at), np.append(0, amounts).cumsum())
        return secs

    def as_json(self) -> dict[str, Any]:
        def strict(value: Any) -> Any:
            return number_or_name(value) if isinstance(value, float) else value

        values = {n: {k: strict(v) for k, v in each.items()} for n, each in self.values().items()}
        fields = {name: self.info[name] for name in _SHOWN}
        fields.update(tasks=self.tasks, findings=[each.as_json() for each in self.findings])
        summary = {"bottleneck": bottleneck(self.spent.secs), "verdict": verdict(self.spent)}
        return {"run": self.name, "step": self.step, **fields, **summary, "values": values}
