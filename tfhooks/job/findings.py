"""The findings about one model, across sessions, rounds and restarts."""

from __future__ import annotations

from typing import Hashable, Iterable, Iterator

from tfhooks.core.locks import Lock
from tfhooks.core.log import unrepeated
from tfhooks.report.findings import Finding


class Findings:
    """Holds each finding once, for as long as it is true of the model.

    One with a step lasts until training goes back to before that step. One with none is about the
    code, which may be mended between two processes, so each process must find it anew.
    """

    def __init__(self) -> None:
        self._kept: dict[Hashable, Finding] = {}
        self._logged: set[Hashable] = set()
        self._to_repeat: set[Hashable] = set()
        self._lock = Lock()

    def __iter__(self) -> Iterator[Finding]:
        with self._lock:
            return iter(list(self._kept.values()))

    def add(self, finding: Finding) -> bool:
        """Logs and keeps it, unless this process already has. Returns whether it was new."""
        with self._lock:
            if finding.subject in self._logged:
                return False
            self._kept[finding.subject] = finding
            self._logged.add(finding.subject)
            self._to_repeat.add(finding.subject)
        unrepeated.warning("%s", finding)
        return True

    def take_over(self, stored: Iterable[Finding], *, of_the_code: bool = False) -> None:
        """Adds those of an earlier process, without logging them.

        `of_the_code` is for a process that has not trained, and so could not find those anew.
        """
        with self._lock:
            earlier = {f.subject: f for f in stored if of_the_code or f.step is not None}
            self._kept = {**earlier, **self._kept}

    def drop_after(self, step: int) -> None:
        with self._lock:
            self._kept = {key: f for key, f in self._kept.items() if (f.step or 0) <= step}
            self._logged &= set(self._kept)

    def take_unrepeated(self) -> list[Finding]:
        """Those of this process that the end of the output has not shown yet."""
        with self._lock:
            subjects, self._to_repeat = self._to_repeat, set()
            return [each for subject, each in self._kept.items() if subject in subjects]
