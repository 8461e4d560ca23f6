"""The one way in which tfhooks ends a process, also while its training thread is blocked."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from typing import Callable, NoReturn

from tfhooks.core.locks import Lock
from tfhooks.core.log import repeat_warnings
from tfhooks.core.outcome import Terminated, outcome_of
from tfhooks.job.endings import script_has_ended
from tfhooks.job.events import tell_all_to_end
from tfhooks.job.training import repeat_findings
from tfhooks.writers.delivery import HUNG_AFTER_SECS, flush_all
from tfhooks.writers.trackers import end_runs

_ending = Lock()


def shut_down(code: int, *also: Callable[[], object]) -> NoReturn:
    """Has every hook write its last records, and then exits. No `finally` block runs.

    As in `subprocess`, a negative `code` means death by the signal of that number.
    """
    try:
        _ending.acquire()  # A second thread must not exit while the first is still writing.
        within_the_time_limit(repeat_warnings, repeat_findings, flush_all, tell_all_to_end, *also)
        cause = Terminated() if code < 0 else SystemExit(code)
        within_the_time_limit(lambda: end_runs(outcome_of(cause)), lambda: script_has_ended(cause))
        if code < 0:
            ctypes.pythonapi.PyOS_setsig(int(-code), None)  # `signal.signal` needs the main thread.
            os.kill(os.getpid(), -code)
            threading.Event().wait(HUNG_AFTER_SECS)
    finally:
        os._exit(code if code >= 0 else 128 - code)  # `sys.exit` would end this thread only.


def within_the_time_limit(*functions: Callable[[], object]) -> None:
    """Calls each on a thread of its own, since a blocked thread may hold a lock that it takes."""
    deadline = time.monotonic() + HUNG_AFTER_SECS
    threads = [threading.Thread(target=each, name="tfhooks-end", daemon=True) for each in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
