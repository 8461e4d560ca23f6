"""What `check`, `plan` and `flops` share: they run a script until its graphs have been seen.

Each has a module with a function `examination(arguments)`, which is imported when the script
imports TensorFlow.
"""

from __future__ import annotations

import argparse
import contextlib
import glob
import importlib
import os
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from tfhooks.core.hardware import device_named
from tfhooks.script.errors import EXIT_COULD_NOT_RUN, CommandError, refusing
from tfhooks.script.guard import Guard
from tfhooks.script.imports import when_tensorflow_is_imported

if TYPE_CHECKING:
    from tfhooks.script.examination import Examination

_SANDBOX_ADVICE = (
    "Give it a folder in which it need not do that. If it may change your files, add --no-sandbox "
    "before the script's name."
)


def main(arguments: argparse.Namespace) -> int:
    devices = getattr(arguments, "device", None) or []
    with refusing(ValueError):
        for name in [devices] if isinstance(devices, str) else devices:
            device_named(name, "--device")
    return _DryRun(arguments).run()


class _ScriptEnded(BaseException):
    """Unwinds a script that shares its process with our caller."""


class _DryRun:
    """The script's output goes to stderr, so that stdout holds only the command's result."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, self._script = arguments, arguments.script
        self._stack = contextlib.ExitStack()
        self._guard: Guard | None = None
        self._examination: Examination[Any] | None = None
        self._ending: str | None = None  # How the script ended, unless it did so as expected.
        self._advice = "Give it arguments with which it trains."
        self._pid, self._older_processes = os.getpid(), _descendants(os.getpid())

    def run(self) -> int:
        with self._script.as_main(), self._stack, contextlib.suppress(_ScriptEnded):
            self._prepare()
            try:
                self._script.run()
            except SystemExit as stop:
                self._ending = f"exited with {stop.code!r}" if stop.code else None
            except Exception as error:
                self._note(error)
            self._end()
        return self._conclude()

    def _prepare(self) -> None:
        if self._script.owns_process:
            if not self._arguments.no_sandbox:
                self._guard = Guard(self._script.arguments, self._stack, self._refuse)
            self._stack.callback(os.dup2, os.dup(1), 1)
            self._stack.callback(sys.stdout.flush)
            os.dup2(2, 1)
        self._stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        self._stack.enter_context(when_tensorflow_is_imported(self._intercept))

    def _intercept(self) -> None:
        command = importlib.import_module(f"tfhooks.cli.{self._arguments.command}")
        self._examination = examination = command.examination(self._arguments)
        self._stack.enter_context(examination.intercepting(self._end))
        if self._guard:
            self._guard.divert_tensorflows_writes()

    def _note(self, error: Exception) -> None:
        if not (self._examination and self._examination.results):
            sys.excepthook(type(error), error, error.__traceback__)
        first_line = str(error).strip().partition("\n")[0]
        self._ending = f"raised {type(error).__name__} ({first_line})"
        is_about_a_file = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
        self._advice = _SANDBOX_ADVICE if self._guard and is_about_a_file else "See above."

    def _refuse(self, deed: str) -> NoReturn:
        self._advice = _SANDBOX_ADVICE
        self._end(deed)

    def _end(self, deed: str | None = None) -> NoReturn:
        """Ends the process at once, so that the script cannot catch an exception and go on."""
        if deed:
            self._ending = f"was about to {deed}"
        if not self._script.owns_process:
            raise _ScriptEnded
        if os.getpid() != self._pid:
            raise PermissionError(f"tfhooks ended a child process that {self._ending or 'trained'}")
        self._stack.close()
        try:
            code = self._conclude()
        except CommandError as error:
            error.show()
            code = EXIT_COULD_NOT_RUN
        for pid in _descendants(self._pid) - self._older_processes:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)
        sys.stderr.flush()
        sys.stdout.flush()
        os._exit(code)

    def _conclude(self) -> int:
        examination = self._examination
        if examination and examination.error:
            raise examination.error
        if not (examination and examination.results):
            raise CommandError(
                f"The script {self._ending or 'ended'} before it trained an Estimator. "
                f"{self._advice}"
            )
        examination.cut_short = self._ending and f"the script {self._ending}"
        return examination.conclude(examination)


def _descendants(pid: int) -> set[int]:
    """The processes that this one has started, and theirs. Only Linux lists them."""
    children: set[int] = set()
    for listing in glob.glob(f"/proc/{pid}/task/*/children"):
        with contextlib.suppress(OSError):
            children.update(map(int, Path(listing).read_text().split()))
    return children.union(*map(_descendants, children))
