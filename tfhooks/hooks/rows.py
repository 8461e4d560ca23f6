"""The base of the hooks that read rows."""

from __future__ import annotations

from typing import Any, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.core.budget import timed_method
from tfhooks.core.records import Row, check_name
from tfhooks.graph.updates import leaves_out_the_step
from tfhooks.hooks.base import Hook
from tfhooks.host_call.builder import NO_TRAIN_OP, HostCallBuilder, transport_of
from tfhooks.host_call.fetch import FetchTransport
from tfhooks.host_call.packing import Layout
from tfhooks.host_call.tensors import fetchable, say_where_from
from tfhooks.host_call.transport import Receiver, Transport
from tfhooks.job.job import Job


class RowHook(Hook):
    """A hook that gets `_on_row` for each pass of the train op, and then `_on_last_row`.

    With no metrics it gets a row with no values for each run, which on a TPU is a whole loop.
    """

    def __init__(self, metrics: HostCallBuilder | Mapping[str, Any] | None) -> None:
        if isinstance(metrics, (list, tuple)) and not any(map(callable, metrics)):
            # Like LoggingTensorHook, it also takes a list of tensors or names.
            metrics = {getattr(each, "name", each): each for each in metrics}
        if not isinstance(metrics, (HostCallBuilder, Mapping, type(None))):
            raise TypeError(
                f"{type(self).__name__} takes a HostCallBuilder as metrics, not {metrics!r}. Give "
                "it the builder itself, and host_call= the result of its build()."
            )
        self._metrics = metrics if isinstance(metrics, HostCallBuilder) else None
        self._tensors = dict(metrics) if isinstance(metrics, Mapping) else None
        for name in self._tensors or ():
            check_name(name)

    def begin(self) -> None:
        super().begin()
        self._transport = self._find_transport()
        self._transport.begin(self._job)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        return self._transport.request(run_context) if self._fetches_rows else None

    def _find_transport(self) -> Transport:
        if self._tensors is not None:
            return self._transport_for(self._tensors)
        if self._metrics is None:
            return FetchTransport(Layout({}), train_op=None, summaries=None, packed={})
        transport = transport_of(self._metrics)
        if self._job.spec is not None:
            _check_train_op(transport.train_op, self._job)
        self._evaluating |= transport.train_op is None
        return transport

    def _transport_for(self, tensors: Mapping[str, Any]) -> Transport:
        """The rows of tensors that the hook was given with no builder."""
        builder, spec = HostCallBuilder(), self._job.spec
        for name, tensor in tensors.items():
            value = fetchable(name, tensor, on_tpu=bool(self._job.tpu))
            builder.scalar(name, value)
            if isinstance(tensor, str):
                say_where_from(name, tensor, value, self._job)
        builder.build(None if spec is None else spec.train_op)
        return transport_of(builder)

    def _start(self, session: tf.Session) -> None:
        """A subclass calls this last in its own `_start`, because rows come from then on."""
        self._receiver = Receiver(self._on_row, self._on_run_end)
        if self._job.events.times_hooks and not self._job.tpu:
            budget, names = self._job.budget, ("_on_row", "_on_run_end")
            self._receiver = Receiver(*(timed_method(budget, self, n, RowHook) for n in names))
        self._fetches_rows = self._transport.attach(self._receiver, session, self._step)

    def _on_row(self, row: Row) -> None:
        """On a TPU, another thread calls this while the loop runs. It must not raise or block."""

    def _on_run_end(self) -> None:
        """The training thread calls this before any hook's `after_run`. It may raise."""

    def _on_last_row(self) -> None:
        """No more rows will come from this session."""

    def _finish(self) -> None:
        try:
            self._transport.detach(self._receiver)
        finally:
            self._on_last_row()


def _check_train_op(built_with: Any, job: Job) -> None:
    if built_with is None:
        raise ValueError(NO_TRAIN_OP)
    # On a TPU the spec's op is the whole loop, which hides the step's update.
    if not job.tpu and leaves_out_the_step(built_with, job.spec.train_op):
        raise ValueError(
            "build() got an op that leaves out the global step's update, so rows could be a step "
            "behind. Call metrics.build(train_op) with the spec's own train_op."
        )
