"""`--require`: whether a run is good enough, alone or against another."""

from __future__ import annotations

import difflib
import math
import operator
import re
from typing import NamedTuple, Sequence

import numpy as np

from tfhooks.core.records import EVAL_PREFIX
from tfhooks.report.runs import Run
from tfhooks.report.status import FAILED, FINISHED, LOST, RUNNING

_TESTS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(
    r"\s*(.*[^\s<>=])\s*(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)\s*"
)
_MISHAPS = {FAILED: "failed", LOST: "was lost", RUNNING: "is still running"}
_MOST_KEYS_SHOWN = 8
_WHOLE_IN_FLOAT32 = 2**23  # From here on, a float32 has no fraction.


class Requirement(NamedTuple):
    key: str
    sign: str
    amount: float
    is_share: bool

    @classmethod
    def parse(cls, text: str) -> Requirement:
        """
        >>> Requirement.parse("eval/auc >= 95%")
        Requirement(key='eval/auc', sign='>=', amount=95.0, is_share=True)
        """
        match = _FORM.fullmatch(text)
        if match is None or re.search("[<>]", match[1]):
            raise ValueError(
                f'{text!r} is not a key, one of < <= > >=, and a number, as in "eval/loss<=0.3" '
                'or "eval/auc>=99%". The shell needs the quotes.'
            )
        if match[4] and match[3][0] in "+-":
            raise ValueError(
                f"{text!r} has a sign, but a percentage is a share of the first RUN's value, and "
                f"not a change. Did you mean {100 + float(match[3]):g}%?"
            )
        return cls(match[1], match[2], float(match[3]), bool(match[4]))

    def judge(self, runs: Sequence[Run]) -> tuple[bool, str]:
        """Whether the last run meets it, and a line that says why.

        Raises ValueError if it cannot be applied to these runs.
        """
        run, text = runs[-1], f"{self.key}{self.sign}{self.amount:.12g}{'%' * self.is_share}"
        if self.is_share and len(runs) == 1:
            raise ValueError(
                f'"{text}" is a share of the first RUN\'s value, and there is only one RUN. Give '
                f"another before it, or a plain number such as {self.amount / 100:g}."
            )
        if run.status in _MISHAPS:
            return False, f"Not met: {text}. The run {_MISHAPS[run.status]}."
        step, value = self._newest(run)
        objection = _divergence(run) or self._staleness(run, step)
        if objection:
            return False, f"Not met: {text}. {objection}"
        seen = f"It is {value:.8g} at step {step:,}" + f" of {run.step:,}" * (step < run.step)
        limit = self.amount
        if self.is_share:
            first, mishap = self._newest(runs[0])[1], _MISHAPS.get(runs[0].status or "")
            limit = first + abs(first) * (self.amount - 100) / 100  # Also for a negative value.
            which = f", which {mishap}" if mishap else ""
            seen += f". The limit is {limit:.8g}, from {first:.8g} in the first run{which}"
        is_met = math.isfinite(value) and math.isfinite(limit) and _TESTS[self.sign](value, limit)
        return is_met, f"{'Met' if is_met else 'Not met'}: {text}. {seen}."

    def _newest(self, run: Run) -> tuple[int, float]:
        if self.key == "step":
            return run.step, run.step
        if self.key not in run.series:
            keys = ["step", *run.series] if run.series else []
            near = difflib.get_close_matches(self.key, keys, _MOST_KEYS_SHOWN, cutoff=0)
            others = f"The nearest are {', '.join(map(repr, near))}." if near else "It has none."
            raise ValueError(f"The run {run.name!r} has no value {self.key!r}. {others}")
        steps, numbers = run.series[self.key]
        return int(steps[-1]), _as_written(float(numbers[-1]))

    def _staleness(self, run: Run, step: int) -> str | None:
        """Why an evaluation of this step does not speak for the model that the run has left."""
        if not self.key.startswith(EVAL_PREFIX) or step >= run.step:
            return None
        for task in run.tasks:
            if task["task"].startswith("evaluator:") and task["status"] != FINISHED:
                mishap = _MISHAPS.get(task["status"], "was stopped")
                return f"The evaluator {mishap} after step {step:,} of {run.step:,}."
        if run.series.time_of(self.key) < run.info.get("started_at", -math.inf):
            return f"It is from step {step:,}, before the start that trained on to {run.step:,}."
        return None


def _divergence(run: Run) -> str | None:
    """Nothing has to raise an error for a loss that is not finite, so the status may not tell."""
    if run.loss is None or math.isfinite(run.loss.numbers[-1]):
        return None
    return f"The run's last loss is {run.loss.numbers[-1]}."


def _as_written(value: float) -> float:
    """The decimal that a float32 stands for, so that 9 right answers of 10 are not below 0.9.

    >>> _as_written(float(np.float32(0.9))), _as_written(0.123456789)
    (0.9, 0.123456789)
    """
    is_single = abs(value) < _WHOLE_IN_FLOAT32 and float(np.float32(value)) == value
    return float(str(np.float32(value))) if is_single else value
