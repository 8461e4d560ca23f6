"""Runs a script in this process, as Python would have run it in its own."""

from __future__ import annotations

import atexit
import builtins
import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
from typing import Any, Callable, Iterator

from tfhooks.core.patching import patched
from tfhooks.script.errors import CommandError


class Script:
    """A file or a module, with its arguments. It is an error if there is no such thing.

    Attributes:
        owns_process: Whether the process ends with the script. It does not when a test calls us.
    """

    def __init__(
        self, name: str, arguments: list[str], *, is_module: bool, owns_process: bool
    ) -> None:
        self.name, self.owns_process = name, owns_process
        self.arguments, self._is_module = arguments, is_module
        self._start_folder = os.getcwd()
        self._folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
        if is_module:
            with self.importing_beside():
                self._require_module(name.partition(".")[0])  # This much imports nothing.
        elif name.startswith("python") and not os.path.isfile(name):
            raise CommandError(f'Leave out "{name}": tfhooks takes its place before the script.')
        elif not os.path.isfile(name):
            raise CommandError(f'There is no script "{name}". Give a file, or -m and a module.')

    @contextlib.contextmanager
    def as_main(self) -> Iterator[contextlib.ExitStack]:
        """Gives the script `__main__`, `sys.argv` and `sys.path`. Call `run` in this context.

        It keeps them until its threads and exit handlers have ended. Contexts that are added to
        the yielded stack last as long.
        """
        with contextlib.ExitStack() as stack:
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = types.ModuleType("__main__")
            vars(sys.modules["__main__"]).update(__builtins__=builtins, __annotations__={})
            argv = ["-m" if self._is_module else self.name, *self.arguments]
            path = [self._folder, *sys.path[1:]]
            stack.enter_context(patched((sys, "argv", argv), (sys, "path", path)))
            if self.owns_process:
                stack = stack.pop_all()
                atexit.register(stack.close)  # The handler that is registered first runs last.
            yield stack

    def run(self) -> None:
        try:
            if self._is_module:
                self._require_module(self.name)
                runpy._run_module_as_main(self.name)  # type: ignore[attr-defined]
            else:
                _run_file(os.path.abspath(self.name))
        except BaseException as error:
            if self.owns_process and not isinstance(error, (SystemExit, CommandError)):
                sys.excepthook = functools.partial(_show_as_python_would, sys.excepthook)
            raise

    def importing_beside(self) -> contextlib.AbstractContextManager[None]:
        """A context for importing what is beside the script, or where the command was given."""
        return patched((sys, "path", [self._folder, *sys.path, self._start_folder]))

    def _require_module(self, name: str) -> None:
        try:
            found = bool(name) and importlib.util.find_spec(name) is not None
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # A package of the script's needs something that is missing.
            found = False
        if not found:
            raise CommandError(
                f'There is no module "{self.name}". Name it as for python -m, with no ".py".'
            )


def _run_file(path: str) -> None:
    """`runpy.run_path` would give the script another `__package__`, and restore `__main__`."""
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    variables = vars(sys.modules["__main__"])
    variables.update(__file__=path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), variables)


def _show_as_python_would(
    excepthook: Callable[..., Any], kind: type, error: BaseException, entry: Any
) -> None:
    """Leaves out the frames that started the script, and those that only passed a call on."""
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    files = [each.tb_frame.f_code.co_filename for each in entries]
    start = files.index(__file__) if __file__ in files else 0
    for each, file in reversed(list(zip(entries, files))[start:]):
        is_origin = entry is None and file != __file__
        if is_origin or os.path.dirname(file) != os.path.dirname(__file__):
            each.tb_next, entry = entry, each
    excepthook(kind, error.with_traceback(entry), entry)
