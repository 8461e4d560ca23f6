"""Runs a script so that its Estimator's graphs can be looked at, and nothing trains."""

from __future__ import annotations

import ast
import contextlib
import itertools
import linecache
import os
import re
import sys
import tempfile
import traceback
from typing import Any, Callable, Generic, NoReturn, TypeVar

from tfhooks.check.findings import Call
from tfhooks.compat.dry_run import without_effects
from tfhooks.compat.estimator import (
    DEFAULT_CORES,
    model_dir_moved,
    uses_tpu,
)
from tfhooks.compat.job import EVAL, PREDICT, TRAIN, running_eval_spec
from tfhooks.compat.simulation import usual_tpu
from tfhooks.graph.places import place_in
from tfhooks.script import interceptor, runner
from tfhooks.script.errors import EXIT_COULD_NOT_RUN, CommandError
from tfhooks.script.runner import Script
from tfhooks.script.tpu import simulated_tpu

Result = TypeVar("Result")

_MODES = {"evaluate": EVAL, "predict": PREDICT}


class _ScriptEnded(BaseException):
    """Unwinds the script, past its `except Exception` and through its `finally` blocks."""


class Examination(Generic[Result]):
    """Calls `examine` for the first `train`, with a scratch `model_dir` and a simulated TPU.

    With `all_modes`, a script whose source evaluates or predicts goes on to those calls, and what
    it writes meanwhile is thrown away. `conclude` prints the result once the script has ended, and
    returns the exit code. The script's own output goes to stderr.

    Attributes:
        results: What `examine` returned, by mode.
        cut_short: Why the script did not get to its end after `train`, if it was meant to.
    """

    def __init__(
        self,
        script: Script,
        examine: Callable[[Call], Result],
        conclude: Callable[[Examination[Result]], int],
        *,
        all_modes: bool = False,
    ) -> None:
        self.results: dict[str, Result] = {}
        self.cut_short: str | None = None
        self._script, self._examine, self._conclude = script, examine, conclude
        self._all_modes, self._is_over = all_modes, False
        self._error: CommandError | None = None
        self._dry_run, self._redirected = contextlib.ExitStack(), contextlib.ExitStack()

    def run(self) -> int:
        ending = "ended"
        with self._script.as_main(), simulated_tpu(DEFAULT_CORES), interceptor.intercepting(self):
            try:
                with self._redirected, self._dry_run, contextlib.suppress(_ScriptEnded):
                    self._redirected.enter_context(contextlib.redirect_stdout(sys.stderr))
                    self._script.run()
            except SystemExit as stop:
                ending = f"exited with {stop.code!r}" if stop.code else ending
            except Exception as error:
                if not self.results:
                    traceback.print_exc()
                ending = f"raised {type(error).__name__}"
        if self.results and not self._is_over and ending != "ended":
            self.cut_short = f"with nothing trained, the script {ending}"
        if not self.results and self._error is None:
            raise CommandError(f"The script {ending} before it trained an Estimator.")
        return self._result()

    def _result(self) -> int:
        if self._error is not None:
            raise self._error
        sys.stderr.flush()
        return self._conclude(self)

    def train(self, call: interceptor.Call) -> Any:
        estimator, given = call.estimator, call.arguments
        if self._is_over or self.results:  # A `finally` block may train or evaluate again.
            self._end()
        self._look_at(
            TRAIN,
            estimator,
            given["input_fn"],
            given["hooks"],
            given["steps"] or given["max_steps"],
        )
        spec = running_eval_spec()
        if self._all_modes and spec:
            self._look_at(EVAL, estimator, spec.input_fn, spec.hooks)
        if spec or not (self._all_modes and _mentions(r"\.(evaluate|predict)\(")):
            self._end()
        self._go_on()
        return estimator

    def evaluate(self, call: interceptor.Call) -> Any:
        return self._other_call("evaluate", call)

    def predict(self, call: interceptor.Call) -> Any:
        return self._other_call("predict", call)

    def export_saved_model(self, call: interceptor.Call) -> Any:
        return self._other_call("export_saved_model", call)

    def _other_call(self, method: str, call: interceptor.Call) -> Any:
        if not self.results and not self._is_over:
            self._error = CommandError(
                f"The script called {method}() before train(), and was ended there, so that no "
                "results are overwritten. Give it arguments with which it trains first."
            )
        if self._error or self._is_over or _MODES.get(method) in self.results:
            self._end()
        if method not in _MODES:
            self._give_up("export its model")
        self._dry_run.close()
        self._look_at(
            _MODES[method], call.estimator, call.arguments["input_fn"], call.arguments["hooks"]
        )
        self._go_on()
        return {} if method == "evaluate" else iter(())  # No number is made up.

    def _look_at(
        self, mode: str, estimator: Any, input_fn: Any, hooks: Any, steps: int | None = None
    ) -> None:
        cores = (uses_tpu(estimator) and estimator.config.tpu_config.num_shards) or DEFAULT_CORES
        try:
            with tempfile.TemporaryDirectory(prefix="tfhooks-") as scratch:
                with model_dir_moved(estimator, scratch), usual_tpu(cores):
                    call = Call(estimator, input_fn, list(hooks or ()), cores, mode, steps)
                    self.results[mode] = self._examine(call)
                return
        except CommandError as error:
            self._error = error
        except Exception as error:
            traceback.print_exc()
            what = {TRAIN: "training", EVAL: "evaluation", PREDICT: "prediction"}[mode]
            self._error = CommandError(
                f"Building the script's {what} graph raised {type(error).__name__}."
            )
        self._end()

    def _go_on(self) -> None:
        self._dry_run.enter_context(without_effects(self._give_up))

    def _give_up(self, what: str) -> NoReturn:
        self.cut_short = f"the script was about to {what}"
        self._end()

    def _end(self) -> NoReturn:
        """Raises, unless the script would swallow that.

        It would then try again for ever, or write the results of a training that never was. So in
        that case the process ends here.
        """
        self._is_over = True
        self._dry_run.close()
        if not _would_swallow_an_exit():
            raise _ScriptEnded
        self._redirected.close()
        try:
            code = self._result()
        except CommandError as error:
            error.show()
            code = EXIT_COULD_NOT_RUN
        sys.stdout.flush()
        os._exit(code)


def _would_swallow_an_exit() -> bool:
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


def _mentions(pattern: str) -> bool:
    """Whether one of the running script's own files on the stack has this in its source."""
    files = {frame.filename for frame in _frames_of_script() if place_in([frame])}
    return any(re.search(pattern, "".join(linecache.getlines(file))) for file in files)


def _frames_of_script() -> list[traceback.FrameSummary]:
    frames = reversed(traceback.extract_stack())
    return list(itertools.takewhile(lambda frame: frame.filename != runner.__file__, frames))
