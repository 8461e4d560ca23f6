"""On SIGTERM, or Ctrl-C on a TPU, a job writes its records and then ends by that signal."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import socket
import threading
from typing import Any, Callable, Iterator

from tfhooks.core.outcome import Terminated
from tfhooks.job.endings import note_signal
from tfhooks.job.shutdown import shut_down, within_the_time_limit
from tfhooks.writers.delivery import HUNG_AFTER_SECS, flush_all

UNWIND_SECS = 2.0

_undo_in_child: list[Callable[[], None]] = []


@contextlib.contextmanager
def records_written_on_sigterm() -> Iterator[None]:
    """A context for a session. A script's own handler still decides what the signal means."""
    own_handler = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        if own_handler in (signal.SIG_DFL, _shut_down_by):
            stack.enter_context(ending_by(signal.SIGTERM))
        elif callable(own_handler):
            handler = functools.partial(_flush_and_call, own_handler)
            stack.enter_context(handling(signal.SIGTERM, handler))
        yield


@contextlib.contextmanager
def runs_ended_on_sigterm() -> Iterator[None]:
    """A context for a whole script, because its status and a tracker's run outlast a session."""
    with contextlib.ExitStack() as stack:
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            stack.enter_context(handling(signal.SIGTERM, _shut_down_by))
            stack.enter_context(_deadline(signal.SIGTERM, _shut_down_by))
        yield


def _shut_down_by(number: int, _: object) -> None:
    shut_down(-number)


@contextlib.contextmanager
def ending_by(number: int) -> Iterator[None]:
    """A context in which this signal ends the process, but only once the records are written."""
    received = threading.Event()

    def unwind(*_: Any) -> None:
        if not received.is_set():
            received.set()
            raise Terminated

    try:
        with handling(number, unwind), _deadline(number, unwind):
            yield
    finally:
        if received.is_set():
            shut_down(-number)


def _flush_and_call(handler: Callable[..., Any], *arguments: Any) -> None:
    note_signal()
    within_the_time_limit(flush_all)
    handler(*arguments)


@contextlib.contextmanager
def handling(number: int, handler: Callable[..., None]) -> Iterator[None]:
    """Does nothing off the main thread, where Python allows no handlers."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(number, handler)

    def undo() -> None:
        if signal.getsignal(number) is handler:
            signal.signal(number, before)

    with _undone_at_exit_and_in_children(undo):
        yield


@contextlib.contextmanager
def _deadline(number: int, handler: object) -> Iterator[None]:
    """Shuts the process down if the stack has not unwound soon after the signal.

    Python calls a handler only once the session's run has returned, and a run may be a long TPU
    loop or may hang. But it writes the signal's number to a socket at once, where a thread waits.
    """
    if signal.getsignal(number) is not handler:
        yield
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    before = signal.set_wakeup_fd(sender.fileno())
    over = threading.Event()

    def watch() -> None:
        with receiver:
            for byte in iter(functools.partial(receiver.recv, 1), b""):
                if before != -1:  # An event loop, or the watcher of another signal, listens too.
                    os.write(before, byte)
                is_ours = byte[0] == number and signal.getsignal(number) is handler
                if is_ours and not over.wait(UNWIND_SECS):
                    shut_down(-number)

    def undo() -> None:
        signal.set_wakeup_fd(before)
        sender.close()

    watcher = threading.Thread(target=watch, name="tfhooks-signals", daemon=True)
    watcher.start()
    try:
        with _undone_at_exit_and_in_children(undo):
            yield
    finally:
        over.set()
        watcher.join(HUNG_AFTER_SECS)


@contextlib.contextmanager
def _undone_at_exit_and_in_children(undo: Callable[[], None]) -> Iterator[None]:
    _watch_forks()
    _undo_in_child.append(undo)
    try:
        yield
    finally:
        if undo in _undo_in_child:
            _undo_in_child.remove(undo)
            undo()


@functools.lru_cache(maxsize=None)
def _watch_forks() -> None:
    """Removes our handlers in a forked child, since a pool ends its workers with SIGTERM."""
    forking = threading.local()

    def hold() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def undo_and_release() -> None:
        while _undo_in_child:
            _undo_in_child.pop()()
        release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=hold, after_in_parent=release, after_in_child=undo_and_release)
