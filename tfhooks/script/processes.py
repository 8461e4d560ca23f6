"""Gives a `Watcher` to a script's process, and to each that it starts with `multiprocessing`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
from typing import TYPE_CHECKING, Any, Callable

from tfhooks.core.log import logger, repeat_warnings
from tfhooks.core.outcome import Outcome, outcome_of
from tfhooks.core.patching import patched, wrapped_method
from tfhooks.script.errors import NEVER_TRAINED, TrainingFailed
from tfhooks.script.imports import when_imported, when_tensorflow_is_imported
from tfhooks.writers.trackers import end_runs

if TYPE_CHECKING:
    from tfhooks.script.endings import Endings
    from tfhooks.script.watcher import Watcher


class WatchedProcess:
    """This process, which is watched from its import of TensorFlow until `stack` is closed.

    Each process prints its own summary, unless a `Pool` terminates it first.
    """

    def __init__(
        self, arguments: argparse.Namespace, stack: contextlib.ExitStack, is_first: bool = True
    ) -> None:
        self._arguments, self._stack, self._is_first = arguments, stack, is_first
        self._endings: Endings | None = None
        self._watcher: Watcher | None = None
        self._has_succeeded = self._has_relatives = False
        stack.enter_context(when_tensorflow_is_imported(self._watch))
        stack.enter_context(when_imported("multiprocessing.process", self._follow_children))
        stack.enter_context(when_imported("multiprocessing.spawn", self._follow_spawning))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._note_relative, after_in_child=self._forget_parent)

    def run(self, main: Callable[[], object]) -> None:
        """Calls the script, or the function that a child process was started for."""
        try:
            main()
        except SystemExit as stop:
            self._end("ended", has_succeeded=not stop.code)
            raise
        except Exception:
            self._end("raised an error", has_succeeded=False)
            raise
        except TrainingFailed as failure:
            raise failure.args[0] from None
        except BaseException:
            self._end(None, has_succeeded=False)
            raise
        self._end("ended", has_succeeded=True)

    def conclude(self) -> None:
        """Logs the closing summary. Call it once the process's threads have ended."""
        if self._has_succeeded:
            self._sum_up()
        if self._watcher:
            self._watcher.repeat_findings()

    def _sum_up(self) -> None:
        repeat_warnings()
        # Where there are several processes, any of the others may have trained.
        why = self._watcher.why_untrained if self._watcher else NEVER_TRAINED
        if why and not (self._has_relatives and why == NEVER_TRAINED):
            logger.warning("%s", why)
        if self._watcher:
            self._watcher.conclude()

    def _watch(self) -> None:
        from tfhooks.script.endings import Endings  # Both import TensorFlow.
        from tfhooks.script.watcher import Watcher

        self._watcher = Watcher(self._arguments)
        self._stack.enter_context(self._watcher.watching())
        self._endings = Endings(ends_with_script=self._is_first)
        self._stack.enter_context(self._endings.watching())

    def _end(self, how: str | None, *, has_succeeded: bool) -> None:
        cause = None if has_succeeded else sys.exc_info()[1]
        try:
            if self._watcher:
                self._watcher.script_has(how)
        except BaseException as error:
            cause = error
            raise
        finally:
            outcome = outcome_of(cause)
            if self._endings:
                self._endings.script_has_ended(cause)
            end_runs(outcome)
            if outcome is not Outcome.FINISHED:
                repeat_warnings()  # The traceback comes next, and stays last.
        self._has_succeeded = has_succeeded

    def _note_relative(self) -> None:
        self._has_relatives = True

    def _forget_parent(self) -> None:
        self._has_succeeded = self._is_first = False
        if self._watcher:
            self._watcher.start_afresh()

    def _follow_children(self) -> None:
        """With every start method, a child's life is one call of `_bootstrap`."""
        base = sys.modules["multiprocessing.process"].BaseProcess
        real = base._bootstrap

        def bootstrap(process: Any, *args: Any, **kwargs: Any) -> int:
            self._note_relative()
            process.run = functools.partial(self.run, process.run)
            exit_code = real(process, *args, **kwargs)
            self.conclude()
            return exit_code

        self._stack.enter_context(patched((base, "_bootstrap", bootstrap)))

    def _follow_spawning(self) -> None:
        """A child that is not a fork unpickles this data before it imports the script."""

        def prepare(real: Callable[[str], dict[str, Any]], name: str) -> dict[str, Any]:
            self._note_relative()
            return {**real(name), "tfhooks": self}

        spawn = sys.modules["multiprocessing.spawn"]
        self._stack.enter_context(wrapped_method(spawn, "get_preparation_data", prepare))

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickling this object watches the process that does so, for the rest of its life."""
        return WatchedProcess, (self._arguments, contextlib.ExitStack(), False)
