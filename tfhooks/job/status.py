"""Whether this process is at work on a model, and how that work has ended."""

from __future__ import annotations

from tfhooks.core.outcome import Outcome, outcome_of
from tfhooks.core.secrets import safe_message
from tfhooks.report.status import FAILED, FINISHED, RUNNING, STOPPED


class Status:
    """A stop or an error is noted as it happens, and shows once the work is over.

    Attributes:
        was_signalled: Whether there has been a SIGTERM or a Ctrl-C since the work began.
    """

    def __init__(self) -> None:
        self.is_running = self.was_signalled = False
        self._ending, self._error = FINISHED, ""

    def begin(self) -> None:
        """A new start makes up for an earlier stop or error."""
        self.is_running, self.was_signalled, self._ending = True, False, FINISHED

    @property
    def is_well(self) -> bool:
        return self._ending == FINISHED

    def note_stop(self) -> None:
        self._ending = STOPPED

    def note(self, error: BaseException | None) -> None:
        """An exit code does not hide the signal or the error that led to it."""
        outcome = outcome_of(error)
        has_cause = self._ending == FAILED or (self._ending == STOPPED and self.was_signalled)
        if has_cause and not isinstance(error, Exception):
            return
        if outcome is Outcome.KILLED:
            self._ending, self.was_signalled = STOPPED, True
        elif outcome is Outcome.FAILED and error is not None:
            self._ending, self._error = FAILED, _described(error)

    def as_json(self) -> dict[str, str | None]:
        status = RUNNING if self.is_running else self._ending
        return {"status": status, "error": self._error if status == FAILED else None}


def _described(error: BaseException) -> str:
    """The error's type, and the line of its message that gives the cause."""
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return f"The process exited with code {error.code}."
    try:
        # TensorFlow puts the op's traceback first, and names the node after the cause.
        text, names_a_node, _ = str(error).partition("\n\t [[")
    except Exception:
        return type(error).__name__
    lines = text.strip().splitlines() or [""]
    message = safe_message(lines[-1 if names_a_node else 0])
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
