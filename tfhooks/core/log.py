"""The `tfhooks` logger. Each line shows once, and no kind of stderr can block or end a job."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import select
import stat
import sys
import time
from typing import Any

from tfhooks.core.locks import in_forked_children

_MOST_UNREAD_BYTES = 32 * 1024  # Half a pipe on Linux. The rest is for the job's own lines.
_POLL_SECS = 0.02
_MOST_REPEATED = 20
_MARK = "tfhooks: "

_warnings: dict[str, None] = {}  # Those to repeat, in order.
in_forked_children(_warnings.clear)


class _Logger(logging.LoggerAdapter):
    """Drops a line rather than wait long for stderr, and lets no handler's error through."""

    _wait_secs = 1.0

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if level == logging.WARNING and self is logger and len(_warnings) <= _MOST_REPEATED:
            with contextlib.suppress(Exception):
                _warnings[str(msg) % args if args else str(msg)] = None
        has_room = wait_for_stderr(_Logger._wait_secs)
        _Logger._wait_secs = 1.0 if has_room else 0.0
        if has_room:
            with contextlib.suppress(Exception):
                super().log(level, msg, *args, **kwargs)


class _DefaultHandler(logging.Handler):
    """Prints to stderr, unless the program has a handler of its own that gets the line.

    If that handler does not show the logger's name, as absl's does not, it gets a marked line.
    """

    def emit(self, record: logging.LogRecord) -> None:
        if len(_base.handlers) > 1:
            return
        if not (_base.propagate and logging.root.handlers):
            prefix = _MARK if record.levelno >= logging.WARNING else ""
            sys.stderr.write(f"{prefix}{self.format(record)}\n")
            sys.stderr.flush()
            return
        formats = (getattr(handler.formatter, "_fmt", "") for handler in logging.root.handlers)
        if not all(re.search(r"[({]name\b", each or "") for each in formats):
            record.msg = f"{_MARK}{record.msg}"


_base = logging.getLogger("tfhooks")
_base.addHandler(_DefaultHandler())
if _base.level == logging.NOTSET:
    _base.setLevel(logging.INFO)

logger = _Logger(_base, {})
unrepeated = _Logger(_base, {})  # For the warnings that `repeat_warnings` leaves out.
_sources = _Logger(_base.getChild("sources"), {})
_repeated = _Logger(_base.getChild("repeated"), {})


class Once:
    """Logs each message the first time that it is given."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def warn(self, message: str, *, topic: str | None = None, repeat: bool = True) -> None:
        """Messages that differ count as one if they have the same `topic`."""
        if self._is_new(topic or message):
            (logger if repeat else unrepeated).warning("%s", message)

    def tell(self, message: str) -> None:
        if self._is_new(message):
            logger.info("%s", message)

    def explain(self, message: str) -> None:
        """Says what a figure comes from, on the logger `tfhooks.sources`."""
        if self._is_new(message):
            _sources.info("%s", message)

    def _is_new(self, topic: str) -> bool:
        is_new = topic not in self._seen
        self._seen.add(topic)
        return is_new


def repeat_warnings() -> None:
    """Logs the warnings so far again, on the logger `tfhooks.repeated`."""
    messages = list(_warnings)
    _warnings.clear()
    if len(messages) > _MOST_REPEATED:
        messages[-1] = "There are more warnings above."
    for message in messages:
        _repeated.warning("(repeated) %s", message)


def wait_for_stderr(secs: float) -> bool:
    """Whether a line can be written without blocking, now or within `secs`."""
    deadline = time.monotonic() + secs
    while _stderr_is_backed_up():
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL_SECS)
    return True


def stderr_is_a_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, OSError, ValueError):  # A tee, a closed file, or None.
        return False


def _stderr_is_backed_up() -> bool:
    try:
        descriptor = sys.stderr.fileno()
    except (AttributeError, OSError, ValueError):
        descriptor = 2  # Where a tee's text ends up.
    try:
        if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
            import fcntl
            import termios

            unread = fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4))
            if int.from_bytes(unread, sys.byteorder) > _MOST_UNREAD_BYTES:
                return True
        return not select.select([], [descriptor], [], 0)[1]
    except (ImportError, OSError, TypeError, ValueError):  # It is closed, or this is Windows.
        return False
