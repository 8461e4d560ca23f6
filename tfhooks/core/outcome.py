"""How a session or a job has ended."""

from __future__ import annotations

import enum


class Terminated(BaseException):
    """Unwinds the stack after a signal, so that the session closes and its hooks finish."""


class Outcome(enum.Enum):
    FINISHED = enum.auto()
    FAILED = enum.auto()
    KILLED = enum.auto()


def outcome_of(error: BaseException | None) -> Outcome:
    if error is None or isinstance(error, GeneratorExit):
        return Outcome.FINISHED
    if isinstance(error, SystemExit):
        return Outcome.FAILED if error.code else Outcome.FINISHED
    return Outcome.KILLED if isinstance(error, (KeyboardInterrupt, Terminated)) else Outcome.FAILED
