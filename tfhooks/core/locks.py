"""A lock that a forked process does not inherit."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Callable


class Lock:
    """A re-entrant lock for the threads of one process.

    A fork copies a plain lock as it is, but not the thread that would release it.
    """

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def acquire(self, timeout_secs: float = -1) -> None:
        self._by_process.setdefault(os.getpid(), threading.RLock()).acquire(timeout=timeout_secs)

    def release(self) -> None:
        """Does nothing if the wait timed out, or if the lock was acquired before the fork."""
        with contextlib.suppress(KeyError, RuntimeError):
            self._by_process[os.getpid()].release()

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


# Hold this while you hold a lock of another library, such as tqdm's. A fork waits a second for it.
delaying_forks = Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: delaying_forks.acquire(1.0), after_in_parent=delaying_forks.release
    )


def in_forked_children(function: Callable[[], object]) -> None:
    """Has `function` called in each process that is forked from now on."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
