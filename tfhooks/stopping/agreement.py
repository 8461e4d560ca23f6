"""How the chief's decision to stop reaches the other workers, with nothing in checkpoints."""

from __future__ import annotations

import contextlib
import hashlib
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfhooks.compat.session import Tap, workers_in_lockstep
from tfhooks.core.cadence import Cadence
from tfhooks.core.cluster import is_chief

TOLD_BY_THE_CHIEF = "The chief stopped the job."


class Agreement:
    """A job in one process, which has no one to tell."""

    decides = True  # Whether this process judges the metric, or is told.
    fetch: Tap | None = None  # What each run must fetch, for this process to be told.

    def start(self, session: tf.Session, read_step: Callable[[], int], wants_to_stop: bool) -> bool:
        """Whether to stop before the session's first step."""
        return wants_to_stop

    def stops(self, wants_to_stop: bool) -> bool:
        """Whether to stop after this run. In a cluster every worker asks, each time."""
        return wants_to_stop

    def was_stopped(self) -> bool:
        """Whether the chief has stopped a job that ended before this process was told."""
        return False


def agreement_for_graph(topic: str, every_n_steps: int | None) -> Agreement:
    """Call it in `begin`. Hooks that may disagree have different topics."""
    if workers_in_lockstep() > 1:
        return _Vote(every_n_steps)
    device = tf.train.get_global_step().device
    if tf.DeviceSpec.from_string(device).job:
        return _SharedFlag(topic, device)
    return Agreement()


class _SharedFlag(Agreement):
    """Workers that share a parameter server look there for a resource that the chief creates.

    It is in no collection, so nothing saves or initialises it. It outlasts the chief's process,
    and so also stops a worker that starts late.
    """

    def __init__(self, topic: str, device: str) -> None:
        self.decides = is_chief()
        name = f"tfhooks_stop_{hashlib.sha256(topic.encode()).hexdigest()[:16]}"
        with tf.name_scope("tfhooks"), tf.device(device):
            flag = tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=[], shared_name=name)
            self._raise = tf.raw_ops.AssignVariableOp(resource=flag, value=True)
            self._lower = tf.raw_ops.DestroyResourceOp(resource=flag, ignore_lookup_error=True)
            self._look = tf.raw_ops.VarIsInitializedOp(resource=flag)
        self.fetch = None if self.decides else Tap([self._look], self._see)

    def start(self, session: tf.Session, read_step: Callable[[], int], wants_to_stop: bool) -> bool:
        self._session, self._is_raised = session, not self.decides and session.run(self._look)
        if self.decides and not wants_to_stop:
            session.run(self._lower)
        return self.stops(wants_to_stop)

    def stops(self, wants_to_stop: bool) -> bool:
        if not self.decides:
            return bool(self._is_raised)
        if wants_to_stop:
            self._session.run(self._raise)
        return wants_to_stop

    def was_stopped(self) -> bool:
        """A `SyncReplicasOptimizer`'s workers end as the chief closes its queue of tokens."""
        with contextlib.suppress(tf.errors.OpError):
            return not self.decides and bool(self._is_raised or self._session.run(self._look))
        return False

    def _see(self, fetched: list[Any]) -> None:
        self._is_raised = fetched[0]


class _Vote(Agreement):
    """Workers in lockstep must stop after the same step, or the rest wait for ever in the next."""

    def __init__(self, every_n_steps: int | None) -> None:
        self.decides = is_chief()
        # The cadence cannot be in seconds, because all workers must vote after the same step.
        self._cadence = Cadence(every_n_steps=every_n_steps)
        strategy = tf.distribute.get_strategy()
        with tf.name_scope("tfhooks"):
            self._ballot = tf.placeholder(tf.float32, [])
            ballots = strategy.extended.call_for_each_replica(lambda: tf.identity(self._ballot))
            total = strategy.extended.reduce_to(tf.distribute.ReduceOp.SUM, ballots, ballots)
            self._totals = strategy.experimental_local_results(total)

    def start(self, session: tf.Session, read_step: Callable[[], int], wants_to_stop: bool) -> bool:
        self._session, self._read_step = session, read_step
        self._cadence.start(read_step())
        return self._vote(wants_to_stop)

    def stops(self, wants_to_stop: bool) -> bool:
        return self._cadence.due(self._read_step(), now=0.0) and self._vote(wants_to_stop)

    def _vote(self, wants_to_stop: bool) -> bool:
        return any(self._session.run(self._totals, {self._ballot: wants_to_stop}))
