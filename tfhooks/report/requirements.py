"""`--require`: whether a run is good enough, alone or against another."""

from __future__ import annotations

import difflib
import math
import operator
import re
from typing import NamedTuple, Sequence

from tfhooks.core.records import EVAL_PREFIX
from tfhooks.report.runs import Run
from tfhooks.report.status import FAILED, LOST

_TESTS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}
_FORM = re.compile(
    r"\s*(.*[^\s<>=])\s*(<=|>=|<|>)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(%?)\s*"
)
_MISHAPS = {FAILED: "failed", LOST: "was lost"}
_MOST_KEYS_SHOWN = 8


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
        for task in run.tasks if self.key.startswith(EVAL_PREFIX) and step < run.step else ():
            if task["task"].startswith("evaluator:") and task["status"] in _MISHAPS:
                mishap = _MISHAPS[task["status"]]
                return False, f"Not met: {text}. The evaluator {mishap} after step {step:,}."
        seen, limit = f"It is {value:.6g} at step {step:,}", self.amount
        if self.is_share:
            first = self._newest(runs[0])[1]
            seen, limit = f"{seen}, and {first:.6g} in the first run", first * (self.amount / 100)
        is_met = math.isfinite(value) and _TESTS[self.sign](value, limit)
        return is_met, f"{'Met' if is_met else 'Not met'}: {text}. {seen}."

    def _newest(self, run: Run) -> tuple[int, float]:
        if self.key == "step":
            return run.step, run.step
        if self.key not in run.series:
            near = difflib.get_close_matches(self.key, run.series, _MOST_KEYS_SHOWN, cutoff=0)
            others = f"The nearest are {', '.join(map(repr, near))}." if near else "It has none."
            raise ValueError(f"The run {run.name!r} has no value {self.key!r}. {others}")
        steps, numbers = run.series[self.key]
        return int(steps[-1]), float(numbers[-1])
