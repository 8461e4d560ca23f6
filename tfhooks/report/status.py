"""Whether a task is running, and how it ended."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import time
from typing import Any, Mapping

from tfhooks.files import read_bytes

STATUSES = ("running", "finished", "stopped", "failed", "lost")
RUNNING, FINISHED, STOPPED, FAILED, LOST = STATUSES

HEARTBEAT_SECS = 60.0  # A task that runs writes its file at least this often.
LOST_AFTER_SECS = 5 * HEARTBEAT_SECS
_SAME_START_SECS = 2.0


def this_process() -> dict[str, Any]:
    """What `status_of` needs to find this process again."""
    began = None
    with contextlib.suppress(Exception):
        began = _began(os.getpid())
    return {"machine": _machine(), "pid": os.getpid(), "began": began}


def status_of(stored: Mapping[str, Any]) -> str | None:
    """The status of the task that wrote this file. None if its release kept none."""
    if stored.get("status") != RUNNING:
        return stored.get("status")
    process = stored["process"]
    if process["machine"] == _machine() and process["began"] is not None:
        with contextlib.suppress(Exception):  # The system may not let us see the process.
            began = _began(process["pid"])
            is_alive = began is not None and abs(began - process["began"]) < _SAME_START_SECS
            return RUNNING if is_alive else LOST
    return LOST if time.time() - stored["updated_at"] > LOST_AFTER_SECS else RUNNING


@functools.lru_cache(maxsize=None)
def _machine() -> str:
    """Containers may share a host's name and still not see each other's processes."""
    names = [platform.node()]
    with contextlib.suppress(OSError):
        names.append(read_bytes("/proc/sys/kernel/random/boot_id").decode().strip())
        names.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(names)


def _began(pid: int) -> float | None:
    """Seconds from the boot to the process's start, since pids are reused. None if it is gone."""
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return process.create_time() - psutil.boot_time()
    return None
