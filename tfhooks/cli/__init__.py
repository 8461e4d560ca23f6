"""The `tfhooks` command. Until the arguments parse, nothing loads TensorFlow."""

from __future__ import annotations

import importlib
import sys
from typing import Sequence

from tfhooks.cli.parser import parse
from tfhooks.compat import enable_estimator
from tfhooks.script.errors import EXIT_COULD_NOT_RUN, CommandError, refusing

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit code. A script's own exit or error passes through.

    `argv` is for tests, whose process goes on afterwards. A script is then watched only up to its
    last line, and gets no sandbox, since a process cannot leave one.
    """
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv, owns_process=argv is None)
        name = arguments.command.replace("-", "_")
        with refusing(ImportError, prefix="TensorFlow could not be loaded. "):
            if name == "verify":
                enable_estimator()
            elif name == "repair_profile":
                importlib.import_module("tensorflow")
        module = "examine" if name in ("check", "plan", "flops") else name
        return importlib.import_module(f"tfhooks.cli.{module}").main(arguments)
    except CommandError as error:
        error.show()
        return EXIT_COULD_NOT_RUN
