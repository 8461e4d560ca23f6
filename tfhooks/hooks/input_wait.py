"""Measures, inside a run, how long a step waited for its batch."""

from __future__ import annotations

import collections
import math
import time
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import INPUT_SHARES_THREADS, ops_are_deterministic
from tfhooks.compat.session import Tap
from tfhooks.compat.tpu import add_to_feeds
from tfhooks.core.budget import AFTER_READING, COMPUTE, HOST_CALL, INPUT, STARTUP, infeed_wait
from tfhooks.graph.ancestors import needed_by
from tfhooks.graph.pipeline import has_parallel_stage, input_fn_results, reads_among
from tfhooks.host_call.fetch import FetchTransport
from tfhooks.job.events import Event
from tfhooks.job.job import Job

_USUAL_START_SECS = 0.002  # A session with a free thread starts a run in less.
_NO_WAIT = 0.1  # A dequeue that is this much quicker than its host_call found its values waiting.


def can_time_ops(job: Job) -> bool:
    """With op determinism the time comes from Python, which another process's ops cannot call."""
    is_local = job.estimator is not None and job.estimator.config.master in ("", "local")
    return is_local or not ops_are_deterministic()


def time_input_wait(job: Job, train_op: Any, transport: FetchTransport) -> list[tf.Operation]:
    """On a CPU or GPU: from the start of a run's ops until the model has all of its batch.

    Returns the ops that read the batch.
    """
    budget, step_ops = job.budget, needed_by(tf.nest.flatten(train_op))
    reads, graph = reads_among(step_ops), tf.get_default_graph()
    results = input_fn_results(graph, step_ops) if job.estimator else []
    work = [op for op in results if op not in reads]
    held_up = _HeldUp(job) if INPUT_SHARES_THREADS and has_parallel_stage(graph) else None

    def on_wait(step: int, times: Any) -> None:
        began_at, read_at, *done_at = times.tolist()
        secs = max(read_at - began_at, 0.0) + (held_up.until(began_at) if held_up else 0.0)
        budget.move(secs, budget.part, INPUT)
        if done_at:
            budget.move(max(done_at[0] - max(read_at, began_at), 0.0), budget.part, AFTER_READING)

    if reads or work:
        with tf.name_scope("tfhooks"), tf.device("/device:CPU:0"):
            stages = [[], reads, *[work] * bool(work)]
            transport.carry(tf.stack([_time_after(ops) for ops in stages]), on_wait)
    return reads


class _HeldUp:
    """How long a run's first op waited for a thread, while the input's functions had them all."""

    def __init__(self, job: Job) -> None:
        self._is_local, self._asked_at = False, math.inf
        job.events.subscribe(Event.CREATED, self._on_created)
        job.events.subscribe(Event.BEFORE_STEP, self._before_step)

    def until(self, began_at: float) -> float:
        secs = began_at - self._asked_at
        return secs if secs > _USUAL_START_SECS else 0.0

    def _on_created(self, session: tf.Session) -> None:
        self._is_local = not session.sess_str  # Another machine has another clock.

    def _before_step(self, fetches: Any, compiles: bool, *_: float) -> None:
        self._asked_at = time.time() if self._is_local and not compiles else math.inf


class InfeedWait:
    """On a TPU, by its host's clock: when a loop's batches went in, and when its steps came out."""

    def __init__(self, job: Job) -> None:
        self._job, self._budget = job, job.budget
        ops = tf.get_default_graph().get_operations()
        self._dequeues = [op for op in ops if op.type == "OutfeedDequeueTuple"]
        self.is_measured = bool(self._dequeues) and can_time_ops(job)
        self._tap = Tap([], self._on_loop_end)
        if self.is_measured:
            self._feeds_by_step = add_to_feeds(
                job.hooks,
                lambda ops: self._timed([[], ops], self._on_infeed),
                lambda ops: self._timed(
                    [[], self._dequeues, self._dequeues + ops], self._on_outfeed
                ),
            )
            job.once.explain(
                "On a TPU, time/input is the infeed's time less the steps that ran meanwhile, at "
                "the speed of each loop's last steps, which had their batches."
            )

    def start(self, session: tf.Session) -> None:
        self._read_loop_length = self._job.run_length_reader(session)
        # For each loop that is not settled yet: its steps, and whether it compiled.
        self._loops: collections.deque[tuple[int, bool]] = collections.deque()
        self._fed: list[Any] = []  # When each of the infeed's runs began and ended.
        self._finished: list[float] = []
        self._held = self._moved_hold = self._began_at = self._first_step_at = 0.0

    def begin_loop(self) -> Tap:
        self._steps = self._read_loop_length()
        self._began_at, self._first_step_at = time.perf_counter(), 0.0
        return self._tap

    def settle(self) -> None:
        """Takes the waits out of the compute time of the loops whose steps have all come out."""
        while self._loops:
            steps, compiled = self._loops[0]
            runs = steps if self._feeds_by_step else 1
            if len(self._finished) < steps or len(self._fed) < runs:
                break
            finished, began_at, fed_at = (
                self._finished[:steps],
                self._fed[0][0],
                self._fed[runs - 1][1],
            )
            del self._loops[0], self._finished[:steps], self._fed[:runs]
            began_at = finished.pop(0) if compiled else began_at
            self._budget.move(infeed_wait(began_at, fed_at, finished), COMPUTE, INPUT)
        held, self._moved_hold = self._held - self._moved_hold, self._held
        self._budget.move(held, COMPUTE, HOST_CALL)

    def finish(self) -> None:
        self.settle()
        # This would keep the closed session alive.
        del self._read_loop_length

    def _timed(self, stages: list[list[Any]], receive: Callable[[list[Any]], None]) -> Tap:
        host = tf.DeviceSpec.from_string(self._dequeues[0].device)
        with tf.name_scope("tfhooks"), tf.device(host.replace(device_type="CPU", device_index=0)):
            return Tap([tf.stack([_time_after(ops) for ops in stages])], receive)

    def _on_infeed(self, fetched: list[Any]) -> None:
        self._fed.append(fetched[0])

    def _on_outfeed(self, fetched: list[Any]) -> None:
        began, dequeued, ended = fetched[0].tolist()
        self._finished.append(dequeued)
        self._first_step_at = self._first_step_at or time.perf_counter() - (ended - dequeued)
        if dequeued - began < _NO_WAIT * (ended - dequeued):
            self._held += ended - dequeued

    def _on_loop_end(self, _: object) -> None:
        compiled = self._budget.part == STARTUP
        if self.is_measured:
            self._loops.append((self._steps, compiled))
        # A loop that compiles counts as start-up only until its first step is done.
        if compiled and self._first_step_at:
            secs = time.perf_counter() - max(self._first_step_at, self._began_at)
            self._budget.move(secs, STARTUP, COMPUTE)
        self.settle()


def _time_after(ops: list[Any]) -> tf.Tensor:
    ops = tf.nest.flatten([op.fetches if isinstance(op, Tap) else op for op in ops])
    with tf.control_dependencies(ops):
        if ops_are_deterministic():  # TensorFlow's own clock then raises.
            return tf.reshape(tf.py_func(time.time, [], tf.float64), [])
        return tf.timestamp()
