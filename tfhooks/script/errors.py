"""How a command says that it cannot go on."""

from __future__ import annotations

import contextlib
import sys
from typing import Iterator

EXIT_COULD_NOT_RUN = 2
NEVER_TRAINED = "The script never trained an Estimator, so there was nothing to report."


class CommandError(BaseException):
    """One line for the user. A script's `except Exception` lets it through."""

    def show(self) -> None:
        print(f"tfhooks: {self}", file=sys.stderr)


class TrainingFailed(BaseException):
    """Carries a training's error past code that would hide it, such as `os.path.exists`."""


@contextlib.contextmanager
def refusing(*kinds: type[BaseException], prefix: str = "") -> Iterator[None]:
    """Shows these errors, whose messages are written for users, without a traceback."""
    try:
        yield
    except kinds as error:
        raise CommandError(f"{prefix}{error}") from None
