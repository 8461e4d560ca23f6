"""Runs a script in this process, as Python would have run it in its own."""

from __future__ import annotations

import ast
import builtins
import contextlib
import importlib.machinery
import importlib.util
import itertools
import linecache
import os
import re
import runpy
import sys
import traceback
import types
from typing import Iterator

import tfhooks
from tfhooks.cli.errors import CommandError
from tfhooks.core.patching import patched
from tfhooks.graph.places import place_in


class Script:
    """A file or a module, with its arguments. It is an error if there is no such thing."""

    def __init__(self, name: str, arguments: list[str], *, is_module: bool) -> None:
        self.name, self._arguments, self._is_module = name, arguments, is_module
        if is_module:
            with self._as_main():
                self._require_module(name.partition(".")[0])  # This much imports nothing.
        elif name.startswith("python") and not os.path.isfile(name):
            raise CommandError(f'Leave out "{name}": tfhooks takes its place before the script.')
        elif not os.path.isfile(name):
            raise CommandError(f'There is no script "{name}". Give a file, or -m and a module.')

    def run(self) -> None:
        with self._as_main():
            if self._is_module:
                self._require_module(self.name)
                runpy.run_module(self.name, run_name="__main__", alter_sys=True)
            else:
                _run_file(os.path.abspath(self.name))

    def import_beside(self, name: str) -> types.ModuleType:
        """A module that the script could import, or one in the current folder."""
        with self._as_main():
            sys.path.append(os.getcwd())
            return importlib.import_module(name)

    def would_swallow_an_exit(self) -> bool:
        """Whether the running script is inside a `try` that catches everything, for good."""
        return any(
            node.lineno <= (frame.lineno or 0) < handler.lineno
            and (handler.type is None or "BaseException" in ast.dump(handler.type))
            and not any(isinstance(statement, ast.Raise) for statement in handler.body)
            for frame in _frames_of_script()
            for node in ast.walk(ast.parse("".join(linecache.getlines(frame.filename))))
            if isinstance(node, ast.Try)
            for handler in node.handlers
        )

    def mentions(self, pattern: str) -> bool:
        """Whether one of the running script's own files on the stack has this in its source."""
        files = {frame.filename for frame in _frames_of_script() if place_in([frame])}
        return any(re.search(pattern, "".join(linecache.getlines(file))) for file in files)

    @contextlib.contextmanager
    def _as_main(self) -> Iterator[None]:
        argv, path = sys.argv, sys.path[:]
        folder = os.getcwd() if self._is_module else os.path.dirname(os.path.realpath(self.name))
        sys.argv, sys.path[0] = [self.name, *self._arguments], folder
        try:
            yield
        finally:
            sys.argv, sys.path[:] = argv, path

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


def _frames_of_script() -> Iterator[traceback.FrameSummary]:
    """From the innermost outwards, up to `Script.run`."""
    frames = itertools.dropwhile(_is_ours, reversed(traceback.extract_stack()))
    return itertools.takewhile(lambda frame: not _is_ours(frame), frames)


def _is_ours(frame: traceback.FrameSummary) -> bool:
    return frame.filename == __file__


def _run_file(path: str) -> None:
    """Not with `runpy.run_path`, whose `__package__` and `__file__` differ from Python's own."""
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    module = types.ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    ours, sys.modules["__main__"] = sys.modules["__main__"], module
    try:
        exec(loader.source_to_code(loader.get_data(path), path), vars(module))
    finally:
        sys.modules["__main__"] = ours


@contextlib.contextmanager
def simulated_tpu(cores: int, hosts: int | None = None) -> Iterator[None]:
    """The simulated TPU, for a whole script. One that asks for its own gets this one."""
    testing = tfhooks.testing
    already_there = testing, "simulate_tpu", lambda *_, **__: contextlib.nullcontext()
    if cores % (hosts or 1):
        raise CommandError(f"{cores} cores cannot be shared evenly by {hosts} hosts.")
    with testing.simulate_tpu(cores, hosts=hosts or 1), patched(already_there):
        yield
