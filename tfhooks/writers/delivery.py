"""Hands records to writers, each on a thread of its own, so that none can hold training up."""

from __future__ import annotations

import atexit
import collections
import threading
import time
import weakref
from typing import Any, Callable, Iterable, Mapping

from tfhooks.core.locks import Lock, in_forked_children
from tfhooks.core.log import logger
from tfhooks.files import FLUSH_SECS
from tfhooks.writers.base import Timed, Writer, Writers, as_writer, distinct
from tfhooks.writers.console import ConsoleWriter

MAX_WAITING_RECORDS = 10_000
HUNG_AFTER_SECS = 10.0
LONGEST_WAIT_SECS = 60.0
_BATCH_SECS = 0.1  # Waking a thread for each record would cost more than writing the record.

_CONSOLE = ConsoleWriter()


class WriterGroup:
    """A hook's writers in one session. Until `close`, `send` neither blocks nor raises."""

    def __init__(self, writers: Iterable[Writer]) -> None:
        self.last_step = 0
        self._threads = [_thread_for(writer) for writer in writers]
        for thread in self._threads:
            thread.add_sender(self)

    def send(self, step: int, values: Mapping[str, float], at: float) -> None:
        if values:
            self.last_step = step
            for thread in self._threads:
                thread.put((step, values, at))

    def flush(self, deadline: float) -> None:
        """Waits until the records so far are flushed, but not for a writer that hangs."""
        for thread, request in [(each, each.request_flush(close=False)) for each in self._threads]:
            thread.wait_for(request, deadline)

    def close(self) -> None:
        """Waits until the records are written, and closes the writers that no other hook has."""
        threads, self._threads = self._threads, []
        for thread in threads:
            thread.senders.discard(self)
        requests = [(thread, thread.request_flush(close=not thread.senders)) for thread in threads]
        deadline = time.monotonic() + LONGEST_WAIT_SECS
        for thread, request in requests:
            # The job's other hooks close next, and must not each wait for a slow writer again.
            is_behind = thread.overdue is not None and not thread.overdue.done.is_set()
            thread.wait_for(request, 0.0 if is_behind else deadline)
            thread.overdue = request


def as_writers(writers: Writers) -> list[Writer]:
    """The `writers` argument of a hook as a list, with each writer in it once."""
    if writers is None:
        return [_CONSOLE]
    single = callable(writers) or isinstance(writers, str) or not isinstance(writers, Iterable)
    listed: list[Any] = [writers] if single else list(writers)  # type: ignore[arg-type]
    return distinct(map(as_writer, listed))


def flush_all(timeout_secs: float = HUNG_AFTER_SECS) -> None:
    """Gets every hook's records written and flushed, from any thread, for a job about to exit."""
    deadline = time.monotonic() + timeout_secs
    with _threads_lock:
        threads = list(_threads.values())
    for thread, request in [(each, each.request_flush(close=False)) for each in threads]:
        thread.wait_for(request, deadline)


class _FlushRequest:
    """A request to flush, and perhaps to close, once the records before it are written."""

    def __init__(self, close: bool) -> None:
        self.close = close
        self.done = threading.Event()


class _WriterThread:
    """One writer's waiting records, and the only thread that calls it."""

    def __init__(self, writer: Writer) -> None:
        self.senders: weakref.WeakSet[WriterGroup] = weakref.WeakSet()
        self.overdue: _FlushRequest | None = None  # The last request to close.
        self._writer = writer
        self._waiting: collections.deque[Any] = collections.deque()
        self._wake = threading.Event()
        self._lock = Lock()
        self._thread: threading.Thread | None = None
        self._busy_since: float | None = None
        self._unflushed = 0
        self._flushed_at = 0.0
        self._lost = 0
        self._warned = False

    def reset_in_child(self) -> None:
        """A forked process has no threads, and the records that were waiting are its parent's."""
        self._waiting.clear()
        self._wake = threading.Event()
        self._thread = self._busy_since = self.overdue = None

    def add_sender(self, sender: WriterGroup) -> None:
        with self._lock:  # The thread ends, under this lock, when it finds no sender.
            self.senders.add(sender)

    def put(self, record: Timed) -> None:
        if len(self._waiting) >= MAX_WAITING_RECORDS:
            self._lost += 1
            self._warn(f"is {MAX_WAITING_RECORDS:,} records behind, so new ones are dropped")
        elif self._thread is None:
            self._queue(record)
        else:
            self._waiting.append(record)  # The thread stays for as long as there is a sender.

    def request_flush(self, *, close: bool) -> _FlushRequest:
        request = _FlushRequest(close)
        self._queue(request)
        self._wake.set()
        return request

    def wait_for(self, request: _FlushRequest, deadline: float) -> None:
        """Waits while the writer makes progress, and reports what it did not get."""
        while not (self._hangs() or request.done.wait(_BATCH_SECS)):
            if time.monotonic() > deadline:
                break
        if not request.close:
            return
        thread = self._thread
        if not request.done.is_set():
            waiting = sum(not isinstance(item, _FlushRequest) for item in self._waiting.copy())
            logger.warning(
                "The writer %r hangs or is too slow. The job goes on without it and its %d waiting "
                "records.",
                *(self._writer, waiting),
            )
        elif thread is not None:
            thread.join(0 if self.senders else HUNG_AFTER_SECS)
        if self._lost:
            logger.warning("The writer %r lost %d records.", self._writer, self._lost)
        self._lost, self._warned = 0, False

    def _queue(self, item: object) -> None:
        with self._lock:
            self._waiting.append(item)
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.Thread(target=self._run, name="tfhooks-writer")
                self._thread.daemon = True
                self._thread.start()

    def _run(self) -> None:
        while True:
            while self._waiting:
                if isinstance(self._waiting[0], _FlushRequest):
                    self._serve(self._waiting.popleft())
                else:
                    self._write_some()
                    self._flush_when_due()
            self._flush_when_due()
            with self._lock:
                if not self._waiting and not self.senders:
                    self._thread = None
                    return
            self._wake.wait(_BATCH_SECS)
            self._wake.clear()

    def _write_some(self) -> None:
        waiting = self._waiting
        records, most = [waiting.popleft()], self._writer.most_records_at_once
        while waiting and len(records) < most and isinstance(waiting[0], tuple):
            records.append(waiting.popleft())
        if self._call(self._writer.write_all, records):
            self._unflushed += len(records)
        else:
            self._lost += len(records)

    def _serve(self, request: _FlushRequest) -> None:
        if self._unflushed or request.close:
            self._flush()
        if request.close:
            if not self._call(self._writer.close):
                self._lost += self._unflushed
            self._unflushed = 0
        request.done.set()

    def _flush_when_due(self) -> None:
        if self._unflushed and time.monotonic() - self._flushed_at >= FLUSH_SECS:
            self._flush()

    def _flush(self) -> None:
        if self._call(self._writer.flush):
            self._unflushed = 0
        self._flushed_at = time.monotonic()

    def _call(self, function: Callable[..., Any], *args: Any) -> bool:
        self._busy_since = time.monotonic()
        try:
            function(*args)
        except BaseException as error:  # Even sys.exit() must not end this thread in silence.
            self._warn(f"failed with {type(error).__name__}: {error}")
            return False
        finally:
            self._busy_since = None
        return True

    def _hangs(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > HUNG_AFTER_SECS

    def _warn(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            logger.warning(
                "The writer %r %s. Training and the other writers go on.", self._writer, what
            )


# The key is the writer's id, which is not reused while the thread holds the writer.
_threads: weakref.WeakValueDictionary[int, _WriterThread] = weakref.WeakValueDictionary()
_threads_lock = Lock()


@in_forked_children
def _reset_in_child() -> None:
    for thread in _threads.values():
        thread.reset_in_child()


atexit.register(flush_all)  # For a session that is never closed.


def _thread_for(writer: Writer) -> _WriterThread:
    with _threads_lock:
        thread = _threads.get(id(writer))
        if thread is None:
            thread = _threads[id(writer)] = _WriterThread(writer)
        return thread
