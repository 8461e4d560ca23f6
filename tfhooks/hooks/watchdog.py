"""A thread that watches a job from outside, and can end it while the main thread is blocked."""

from __future__ import annotations

import threading
from typing import Any, Callable

from tfhooks.core.log import logger
from tfhooks.job.shutdown import shut_down
from tfhooks.writers.delivery import flush_all

# Users' restart loops test for these exit codes. Python, shells and signals use neither.
EXIT_STALLED = 90
EXIT_PREEMPTED = 91

_JOIN_SECS = 2.0  # A check may be waiting for the network.


class Response:
    """What the user wants done about an event: `"log"`, `"exit"`, or a call of their function."""

    def __init__(self, name: str, choice: str | Callable[[Any], object], exit_code: int) -> None:
        if not callable(choice) and choice not in ("log", "exit"):
            raise ValueError(f'{name} must be "log", "exit" or a function, not {choice!r}.')
        self._name = name
        self._choice = choice
        self._exit_code = exit_code

    def __call__(self, message: str, argument: object) -> None:
        if self._choice == "exit":
            # The job may hang on the very pipe that the log goes to, so this is not waited for.
            code = self._exit_code
            shut_down(code, lambda: logger.error("%s\nExiting with code %d.", message, code))
        logger.warning("%s", message)
        # Whoever reads the message may kill the job, so the records are flushed now.
        flush_all()
        if callable(self._choice):
            try:
                self._choice(argument)
            except (Exception, SystemExit):
                logger.exception("The %s function raised. The job goes on.", self._name)


class Watchdog:
    """A context that calls `check` every so often, on a thread of its own. For `Events.during`."""

    def __init__(self, name: str, check: Callable[[], None], every_n_secs: float) -> None:
        self._check, self._every_n_secs = check, every_n_secs
        self._thread = threading.Thread(target=self._watch, name=f"tfhooks-{name}", daemon=True)
        self.stopped = threading.Event()

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self.stopped.set()
        # Garbage collection can end a job on this very thread, which cannot join itself.
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECS)

    def _watch(self) -> None:
        while not self.stopped.is_set():
            self._check()
            self.stopped.wait(self._every_n_secs)


def log_long_loop(steps: int, last_step: int | None, secs: float) -> None:
    logger.info(
        "A TPU loop of %d steps is running. The last progress was %.0f s ago, at step %s.",
        *(steps, secs, last_step),
    )
