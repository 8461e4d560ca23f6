"""Looks at the graphs of a script's Estimator, in place of training and evaluating."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import re
import socket
import tempfile
import threading
import time
import traceback
from typing import Any, Callable, ContextManager, Generic, Iterator, NoReturn, TypeVar

from tfhooks.check.call import Call
from tfhooks.compat.calls import EVAL, PREDICT, TRAIN, running_eval_spec
from tfhooks.compat.estimator import DEFAULT_CORES, model_dir_moved, uses_tpu
from tfhooks.compat.simulation import usual_tpu
from tfhooks.core.patching import patched
from tfhooks.graph.places import place_in
from tfhooks.script import interceptor, runner
from tfhooks.script.errors import CommandError
from tfhooks.script.guard import PROGRAM_STARTERS
from tfhooks.script.tpu import simulated_tpu

Result = TypeVar("Result")

MODE_NAMES = {TRAIN: "training", EVAL: "evaluation", PREDICT: "prediction"}


class Examination(Generic[Result]):
    """Calls `examine` for the first `train`, with a scratch `model_dir` and a simulated TPU.

    With `all_modes`, a script whose source evaluates or predicts goes on to those calls. Without
    `needs_training`, the first call of any mode will do. The script runs inside `context`.

    Attributes:
        conclude: Prints the results, and returns the exit code.
        results: What `examine` returned, by mode.
        cut_short: Why the script did not get to its end after `train`, if it was meant to.
        error: Why there is no result to print.
    """

    def __init__(
        self,
        examine: Callable[[Call], Result],
        conclude: Callable[[Examination[Result]], int],
        *,
        all_modes: bool = False,
        needs_training: bool = True,
        context: ContextManager[Any] | None = None,
    ) -> None:
        self.conclude, self._context = conclude, context or contextlib.nullcontext()
        self.results: dict[str, Result] = {}
        self.cut_short: str | None = None
        self.error: CommandError | None = None
        self._examine, self._all_modes = examine, all_modes
        self._needs_training = needs_training
        self._between_calls = contextlib.ExitStack()

    @contextlib.contextmanager
    def intercepting(self, end_script: Callable[..., NoReturn]) -> Iterator[None]:
        """`end_script` may be given what the script was about to do."""
        self._end = end_script
        with self._context, simulated_tpu(DEFAULT_CORES), interceptor.intercepting(self):
            try:
                yield
            finally:
                self._between_calls.close()

    def train(self, call: interceptor.Call) -> Any:
        estimator, given = call.estimator, call.arguments
        steps = given["steps"] or given["max_steps"]
        self._look_at(TRAIN, estimator, given["input_fn"], given["hooks"], steps)
        spec = running_eval_spec()
        if self._all_modes and spec:
            self._look_at(EVAL, estimator, spec.input_fn, spec.hooks)
        if spec or not (self._all_modes and _script_mentions(r"(evaluate|\.predict)\(")):
            self._end()
        self._go_on()
        return estimator

    def evaluate(self, call: interceptor.Call) -> dict[str, Any]:
        self._look_after_training(EVAL, "evaluate", call)
        return {}

    def predict(self, call: interceptor.Call) -> list[Any]:
        self._look_after_training(PREDICT, "predict", call)
        return []

    def export_saved_model(self, call: interceptor.Call) -> NoReturn:
        self._require_training("export_saved_model")
        self._end("export its model")

    def _look_after_training(self, mode: str, method: str, call: interceptor.Call) -> None:
        if self._needs_training:
            self._require_training(method)
        self._look_at(mode, call.estimator, call.arguments["input_fn"], call.arguments["hooks"])
        if not self._all_modes:
            self._end()
        self._go_on()

    def _require_training(self, method: str) -> None:
        if not self.results:
            self.error = self.error or CommandError(
                f"The script called {method}() before train(), and was ended there. Give it "
                "arguments with which it trains first."
            )
            self._end()

    def _look_at(
        self, mode: str, estimator: Any, input_fn: Any, hooks: Any, steps: int | None = None
    ) -> None:
        self._between_calls.close()
        if mode in self.results:
            self._end()
        cores = (uses_tpu(estimator) and estimator.config.tpu_config.num_shards) or DEFAULT_CORES
        try:
            with tempfile.TemporaryDirectory(prefix="tfhooks-") as scratch:
                with model_dir_moved(estimator, scratch), usual_tpu(cores):
                    call = Call(estimator, input_fn, list(hooks or ()), cores, mode, steps)
                    self.results[mode] = self._examine(call)
                return
        except CommandError as error:
            self.error = error
        except Exception as error:
            traceback.print_exc()
            self.error = CommandError(
                f"Building the script's {MODE_NAMES[mode]} graph raised {type(error).__name__}. "
                "The traceback is above."
            )
        self._end()

    def _go_on(self) -> None:
        """The script believes that it has trained, so it may now shut its TPU down or send mail."""
        thread = threading.get_ident()

        def ending(owner: Any, name: str, deed: str) -> tuple[Any, str, Any]:
            real = getattr(owner, name)

            def function(*args: Any, **kwargs: Any) -> Any:
                is_brief = deed == "wait" and args[0] < 1
                if threading.get_ident() == thread and not is_brief:
                    self._end(deed)
                return real(*args, **kwargs)

            return owner, name, function

        patches = [ending(*each, "start a program") for each in PROGRAM_STARTERS]
        patches += [ending(socket.socket, n, "use the network") for n in ("connect", "sendall")]
        self._between_calls.enter_context(patched(*patches, ending(time, "sleep", "wait")))


def _script_mentions(pattern: str) -> bool:
    """Whether one of the script's own files on the call stack has this in its source."""
    stack = reversed(traceback.extract_stack())
    frames = itertools.takewhile(lambda frame: frame.filename != runner.__file__, stack)
    files = {frame.filename for frame in frames if place_in([frame])}
    return any(re.search(pattern, "".join(linecache.getlines(file))) for file in files)
