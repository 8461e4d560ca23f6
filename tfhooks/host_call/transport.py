"""How rows reach hooks. There is a subclass for CPUs and GPUs, and one for TPUs."""

from __future__ import annotations

import abc
from typing import Any, Callable, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.core.records import Row
from tfhooks.host_call.merge import HostCall
from tfhooks.host_call.packing import Layout, Packed
from tfhooks.host_call.summaries import Summaries
from tfhooks.job.job import Job


class Receiver(NamedTuple):
    """A hook's two callbacks."""

    on_row: Callable[[Row], None]  # For each step, in order, from one thread at a time.
    on_run_end: Callable[[], None]  # On the training thread, before any hook's `after_run`.


class Transport(abc.ABC):
    """Fetches one builder's rows once, for any number of receivers."""

    def __init__(
        self, layout: Layout, train_op: Any, summaries: Summaries | None, packed: Packed
    ) -> None:
        self.metrics = layout.metrics
        self.counts, self.integers = layout.counts, layout.integers
        self.train_op = train_op
        self.summaries = summaries
        self._layout = layout
        self._packed = packed
        self._receivers: list[Receiver] = []
        self._session: Any = None

    @abc.abstractmethod
    def host_call(self) -> HostCall | None: ...

    @abc.abstractmethod
    def begin(self, job: Job) -> None:
        """Each hook calls this from its own `begin`, while the graph can still grow."""

    @abc.abstractmethod
    def carry(self, extra: tf.Tensor, receive: Callable[[int, np.ndarray], None]) -> None:
        """Sends a vector with each row. `receive` gets the step and the vector before any hook."""

    def attach(self, receiver: Receiver, session: tf.Session, read_step: Callable[[], int]) -> bool:
        """Returns whether the receiver is the first, whose hook must run `request`'s fetches."""
        is_first = session is not self._session
        if is_first:
            self._session, self._read_step, self._receivers = session, read_step, []
            if self.summaries is not None:
                self.summaries.start(read_step())
            self._open()
        self._receivers.append(receiver)
        return is_first

    @abc.abstractmethod
    def request(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        """The fetches for the coming run."""

    @abc.abstractmethod
    def catch_up(self, *, however_late: bool = False) -> None:
        """Returns once the rows of all finished runs have come, or have stopped coming."""

    def flush_summaries(self) -> None:
        """Flushes the event file of a builder with a `logdir`."""
        if self.summaries is not None:
            self.summaries.flush()

    def detach(self, receiver: Receiver) -> None:
        """The first call delivers the last rows, to every receiver."""
        if self._session is not None and receiver in self._receivers:
            try:
                self._close()
            finally:
                self._session, self._receivers = None, []
                del self._read_step
                if self.summaries is not None:
                    self.summaries.close()

    @abc.abstractmethod
    def _open(self) -> None: ...

    @abc.abstractmethod
    def _close(self) -> None: ...
