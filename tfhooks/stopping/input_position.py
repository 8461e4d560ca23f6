"""Carries the training input's position from one session of a TPU job to the next."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.compat.pausing import iterator_state
from tfhooks.core.log import Once
from tfhooks.graph.nodes import all_nodes

_ITERATORS = ("Iterator", "IteratorV2", "OneShotIterator")
_INEXACT = "On a TPU, training's session closes for each evaluation, and "


class _Iterator(NamedTuple):
    exact_state: tf.Tensor
    state: tf.Tensor
    given_state: tf.Tensor
    restore: tf.Operation
    skip: tf.Operation


class InputPosition:
    """Make it in a hook's `begin`. It keeps the position in memory, and in no checkpoint."""

    def __init__(self, once: Once) -> None:
        graph, self._once = tf.get_default_graph(), once
        makers = [op for op in graph.get_operations() if op.type in _ITERATORS]
        reads = sum(node.op == "IteratorGetNext" for node in all_nodes(graph.as_graph_def()))
        self._reads_per_pass = max(reads // max(len(makers), 1), 1)
        self._iterators = [_ops_for(maker) for maker in makers]
        self._saved: list[Any] | None = None

    def save(self, session: tf.Session) -> None:
        self._saved = None
        if not self._iterators:
            self._once.warn(f"{_INEXACT}an input that is no tf.data.Dataset then starts again.")
            return
        with contextlib.suppress(tf.errors.OpError):
            self._saved = session.run([each.exact_state for each in self._iterators])
            return
        try:
            self._saved = session.run([each.state for each in self._iterators])
            self._once.warn(
                f"{_INEXACT}the input goes on from where it was, but its random ops start again."
            )
        except tf.errors.OpError as error:
            self._once.warn(
                f"{_INEXACT}the position of this input cannot be saved. So each round reads and "
                "skips the earlier batches, which takes time and is exact only if their order is "
                f"the same each time. The cause: {error.message.strip().splitlines()[0]}",
                topic="input position",
            )

    def restore(self, session: tf.Session, passes: int) -> None:
        """`passes` says how often the train op has run in all sessions so far."""
        for index, each in enumerate(self._iterators):
            if self._saved is not None:
                session.run(each.restore, {each.given_state: self._saved[index]})
            else:
                for _ in range(passes * self._reads_per_pass):
                    session.run(each.skip)


def _ops_for(maker: tf.Operation) -> _Iterator:
    structure = {name: maker.get_attr(name) for name in ("output_types", "output_shapes")}
    with tf.name_scope("tfhooks"), tf.device(maker.device):
        handle, given = maker.outputs[0], tf.placeholder(tf.string, [])
        parsed = tf.io.parse_tensor(given, tf.variant)
        return _Iterator(
            iterator_state(handle, is_exact=True),
            iterator_state(handle, is_exact=False),
            given,
            tf.raw_ops.DeserializeIterator(resource_handle=handle, serialized=parsed),
            tf.raw_ops.IteratorGetNext(iterator=handle, **structure)[0].op,
        )
