"""The `tfhooks` command. Until the arguments parse, nothing loads TensorFlow."""

from __future__ import annotations

import importlib
import sys
from typing import Sequence

from tfhooks.cli.parser import parse
from tfhooks.script.errors import EXIT_COULD_NOT_RUN, CommandError

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code. A script's own exit or error passes through."""
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv, owns_process=argv is None)
        if arguments.command not in ("report", "run"):
            _load_tensorflow(with_estimator=arguments.command != "repair-profile")
        command = importlib.import_module(f"tfhooks.cli.{arguments.command.replace('-', '_')}")
        return command.main(arguments)
    except CommandError as error:
        error.show()
        return EXIT_COULD_NOT_RUN


def _load_tensorflow(*, with_estimator: bool) -> None:
    try:
        importlib.import_module("tensorflow")
        if with_estimator:
            from tfhooks.compat import enable_estimator

            enable_estimator()
    except ImportError as error:
        raise CommandError(f"TensorFlow could not be loaded. {error}") from None
