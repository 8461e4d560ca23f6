"""Traces the input's stages for a short while, on a thread of its own."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Callable

from tfhooks.compat.tracing import BorrowedProfiler, Recording
from tfhooks.core.stages import Stages

# A pipeline may make a million events a second or one, so each trace says how long the next may be.
_LENGTHS = (0.02, 0.2, 1.0, 5.0, 25.0)
_ENOUGH_SECS, _ENOUGH_BATCHES = 1.0, 4
_MOST_BYTES = 2e6
_POLL_SECS = 0.02


class InputTrace:
    """It starts as it is made, which must be between two runs. Call `close` in any case."""

    def __init__(self, is_paused: Callable[[], bool]) -> None:
        self._is_paused = is_paused
        self._profiler, self._closed = BorrowedProfiler(), threading.Event()
        self._stages: Stages | None = None
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="tfhooks-input-trace", daemon=True)
        with contextlib.ExitStack() as patches:
            patches.enter_context(self._profiler.giving_way())
            self._thread.start()
            self._patches = patches.pop_all()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def interrupt(self) -> None:
        """Ends the current trace early. An evaluation's stages would be taken for the job's."""
        self._profiler.stop()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._patches.close()

    def result(self) -> Stages | None:
        """The best trace so far, if any shows enough."""
        self.close()
        if self._error is not None:
            raise self._error
        return self._stages

    def _run(self) -> None:
        try:
            self._trace()
        except Exception as error:
            self._error = error
        finally:
            self._profiler.stop()

    def _trace(self) -> None:
        longest = _LENGTHS[-1]
        for length in _LENGTHS:
            recording = self._record(min(length, longest))
            if recording is None:
                return
            size = len(recording.content)
            is_full, longest = size > _MOST_BYTES / 2, recording.secs * _MOST_BYTES / max(size, 1)
            if size > 4 * _MOST_BYTES:
                continue
            stages = Stages(recording.spans(), recording.secs, recording.cpu_secs / recording.secs)
            batches = len(stages.batches)
            is_better = self._stages is None or stages.secs > self._stages.secs
            if (batches > 1 or (is_full and stages.calls)) and is_better:
                self._stages = stages
                if is_full or (batches >= _ENOUGH_BATCHES and stages.secs >= _ENOUGH_SECS):
                    return

    def _record(self, secs: float) -> Recording | None:
        while not self._closed.wait(_POLL_SECS) and not self._profiler.is_wanted:
            if not self._is_paused() and self._profiler.start():
                end = time.monotonic() + secs
                while self._profiler.is_recording and not self._is_paused():
                    left = end - time.monotonic()
                    if left <= 0 or self._closed.wait(min(left, _POLL_SECS)):
                        break
                return self._profiler.take()
        return None
