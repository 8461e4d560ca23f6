"""The stage of the input that a job waits for."""

from __future__ import annotations

import os
import re
import time
import weakref
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import INPUT_SHARES_THREADS
from tfhooks.compat.profiler import HAS_PROFILER, profiler_is_active
from tfhooks.core.budget import AFTER_READING, INPUT, STARTUP
from tfhooks.core.stages import INNER, Path, Stages, parallel_stage_around
from tfhooks.core.verdict import LEAST_SECS, WORTH_A_CHANGE
from tfhooks.diagnosis.input_trace import InputTrace
from tfhooks.diagnosis.rule import Rule
from tfhooks.graph.pipeline import (
    all_stages,
    is_made_by,
    kind_of,
    last_stages,
    op_types_in,
    stages_at,
)
from tfhooks.graph.places import place_of
from tfhooks.job.events import Event
from tfhooks.job.job import current_job

_LOOK_SECS = 0.1
_LEAST_WAIT = 0.001  # Even a batch that is ready takes some of this to hand over.
_LEAST_SHARE = 0.3  # Of the wait, for a stage to be named.
_MOST_TRACES = 5
_READERS = ("TFRecord", "TextLine", "FixedLengthRecord", "CSV", "Sql", "LMDB")
_LESS_WORK = (
    "Do less in it: prepare the examples beforehand, or cache() its results if they fit in memory "
    "and are the same in each epoch."
)

# By training, how many more traces it may take. A later round's rule must not start again.
_traces_left: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class _Waits(NamedTuple):
    """A session's seconds so far, start-up aside."""

    total: float
    for_input: float
    for_first_batch: float
    for_later_batches: float


class SlowInput(Rule):
    """It only reads the time budget, until that shows that the job waits for its input.

    It passes over a wait of under a millisecond a step, a wait of which no stage has 30%, queues,
    and a job in which a profile or a trace is being recorded all the time.
    """

    kind = "slow_input"

    def begin(self) -> None:
        self._job, self._graph = current_job(), tf.get_default_graph()
        self._trace: InputTrace | None = None
        self._stages: Stages | None = None
        self._ends: list[tf.Operation] | None = None
        self._has_shuffle: bool | None = None
        _traces_left.setdefault(self._job.training, _MOST_TRACES)
        self._job.events.subscribe(Event.PAUSED, self._on_pause)
        self._job.events.subscribe(Event.CLOSING, self._on_closing)

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._master, self._before = session.sess_str.decode(), self._job.budget.read()
        self._runs, self._first_wait, self._next_look, self._is_done = 0, 0.0, 0.0, False

    def before_run(self, run_context: tf.train.SessionRunContext) -> None:
        self._runs += 1
        if self._runs == 2 and not self._job.tpu:
            self._first_wait = self._waits().for_later_batches
        if self._runs > 1 and time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECS
            self._look(is_last=False)

    def end(self, session: tf.Session) -> None:
        self._look(is_last=True)

    def _on_pause(self, part: str) -> None:
        if self._trace is not None:
            self._trace.interrupt()

    def _on_closing(self) -> None:
        if self._trace is not None:
            self._trace.close()

    def _look(self, *, is_last: bool) -> None:
        if self._trace is not None and (is_last or self._trace.is_done):
            trace, self._trace = self._trace, None
            self._stages = trace.result() or self._stages
        so_far = self._job.budget.read().get(INPUT, 0.0)
        # A trace takes a while, so it starts before the wait is long enough to be reported.
        if self._is_done or self._trace is not None or so_far < LEAST_SECS / 2:
            return
        waits = self._waits()
        first, later = waits.for_first_batch, waits.for_later_batches
        is_slow = later >= max(first, WORTH_A_CHANGE * waits.total, _LEAST_WAIT * self._runs)
        if is_slow and self._job.tpu and self._master.startswith("grpc://"):
            self._report_remote(waits)
        elif self._stages is None:
            if not is_last and (is_slow or self._may_have_filled(waits)):
                self._start_trace()
        elif is_slow and so_far >= LEAST_SECS:
            self._report_slowest(self._stages, waits)
            self._stages = None
        elif is_last and so_far >= LEAST_SECS and first >= max(later, WORTH_A_CHANGE * waits.total):
            self._report_filling(self._stages, waits)

    def _waits(self) -> _Waits:
        reading = self._job.budget.read()
        secs = {name: each - self._before.get(name, 0.0) for name, each in reading.items()}
        reads, first = secs.get(INPUT, 0.0), self._first_wait
        total = sum(secs.values()) - secs.get(STARTUP, 0.0)
        return _Waits(total, reads + secs.get(AFTER_READING, 0.0), first, reads - first)

    def _may_have_filled(self, waits: _Waits) -> bool:
        """Whether the first batch's wait may be a shuffle's, and will still matter at the end."""
        first, steps = waits.for_first_batch, self._job.last_step or 0
        to_come = max(steps - self._job.training.run.step - self._runs, 0)
        whole = waits.total + (waits.total - first) / max(self._runs - 2, 1) * to_come
        if self._runs < 3 or first < max(LEAST_SECS / 4, WORTH_A_CHANGE * whole):
            return False
        if self._has_shuffle is None:
            self._has_shuffle = any("Shuffle" in op.type for op in all_stages(self._graph))
        return self._has_shuffle

    def _start_trace(self) -> None:
        if self._ends is None:
            self._ends = last_stages(self._graph)
        if self._ends and _traces_left[self._job.training] and not profiler_is_active():
            _traces_left[self._job.training] -= 1
            self._trace = InputTrace(lambda: self._job.events.is_paused)

    def _report_slowest(self, stages: Stages, waits: _Waits) -> None:
        batches, expected = stages.batches, stages.secs * waits.for_later_batches / waits.total
        if len(batches) < 2 or sum(each.secs for each in batches) >= expected / 4:
            shares = self._holder_of_threads(stages, 0.7 * _cores()) or stages.shares()
        else:  # Either the step waits for a thread, or only now and then and not in this trace.
            shares = self._holder_of_threads(stages, 0.5) if INPUT_SHARES_THREADS else {}
        if not shares:
            return
        path = max(shares, key=shares.__getitem__)
        share = shares[path] * waits.for_later_batches / waits.for_input
        ops = self._ops_at(stages, path)
        if not ops or shares[path] < _LEAST_SHARE or kind_of(ops[0].type) == "Prefetch":
            return
        name, remark, fix = _describe(ops[0], path, stages)
        others = sorted({str(place_of(op)) for op in ops} - {str(place_of(ops[0]))})
        if others:
            remark = f" or the one at {' or '.join(others)}, which the trace does not tell apart"
        self._name(ops[0], name, f"{share:.0%} of that is this {name}{remark}.", fix, share, waits)

    def _holder_of_threads(self, stages: Stages, least: float) -> dict[Path, float]:
        """The one parallel stage whose function keeps so many threads busy, with its share.

        All functions run on one pool of threads. While a stage fills that, the others only wait
        for a thread, however slow they look.
        """
        threads, holders = {}, []
        for path, calls in stages.calls.items():
            if re.search("(?<!Flat)Map|Filter", path[-1].name):
                busy = max(
                    (_threads_of(op, stages) for op in self._ops_at(stages, path)), default=0
                )
                if not re.search("Parallel|MapAndBatch", path[-1].name):
                    busy = min(busy, sum(call.secs for call in calls) / stages.secs)
                threads[path] = busy
                is_parallel = stages.last_call(path).threads > 1 or parallel_stage_around(path)
                holders += [path] if is_parallel and busy >= least else []
        return (
            {holders[0]: threads[holders[0]] / sum(threads.values())} if len(holders) == 1 else {}
        )

    def _report_filling(self, stages: Stages, waits: _Waits) -> None:
        """The first batch came before the trace, so the rate at which it was read is inferred."""
        first, found = waits.for_first_batch, []
        for path in stages.calls:
            for op in self._ops_at(stages, path) if "Shuffle" in path[-1].name else ():
                size = int(tf.get_static_value(op.inputs[1]) or 0)
                each = stages.secs_per_element(path)
                # A shuffle that reads nothing has had all of its input since the first batch.
                found.append((first if each is None else size * each, size, op))
        secs, size, op = max(found, key=lambda each: each[0], default=(0.0, 0, None))
        if op is not None and secs >= first / 3:
            share = min(secs, first) / waits.for_input
            fact = (
                f"The first batch took {first:,.1f} s, and before it this shuffle fills its buffer "
                f"of {size:,}. At the rate of its later reads, that is {share:.0%} of the wait."
            )
            fix = "Give it a smaller buffer, or put it before the stages that do the work."
            self._name(op, "shuffle", fact, fix, share, waits)

    def _report_remote(self, waits: _Waits) -> None:
        host = re.sub(r"^grpc://|:\d+$", "", self._master)
        command = (
            f"tfhooks run --profile LOGDIR --profile-service grpc://{host}:8466 SCRIPT"
            if HAS_PROFILER
            else f"capture_tpu_profile --service_addr={host}:8466 --logdir=LOGDIR"
        )
        if waits.for_input >= LEAST_SECS:
            self._is_done = True
            self.report(
                f"{_share_of(waits)} The input runs on the TPU's host, in another process.",
                fix=f"For its slowest stage, see the input analysis of a profile: {command}",
            )

    def _name(
        self, op: tf.Operation, name: str, fact: str, fix: str, share: float, waits: _Waits
    ) -> None:
        self._is_done, _traces_left[self._job.training] = True, 0
        remedy = f"{share:.0%} of the wait is the {name} at {place_of(op)}. {fix}"
        self._job.budget.remedies[INPUT] = remedy
        self.report(f"{_share_of(waits)} {fact}", fix=fix, at=op, share=round(share, 3))

    def _ops_at(self, stages: Stages, path: Path) -> list[tf.Operation]:
        """The calls that the runtime's stage may stand for. The likeliest is first."""
        ops = stages_at(self._ends or (), stages.through(path), len(path) - 1)
        if not ops and any(link.branch == INNER for link in path):
            return self._ops_at(stages, path[:-1])  # The graph of this pipeline was not kept.
        # Of a map and its batch, or a shuffle and its repeat, the first does the work.
        ops = [op for op in ops if kind_of(op.type) not in ("Batch", "Repeat")] or ops
        busy = {op: _threads_of(op, stages) for op in ops}
        likely = [op for op in ops if busy[op] >= max(busy.values()) / 2 and place_of(op)]
        return sorted(likely, key=lambda op: -busy[op])


def _threads_of(stage: tf.Operation, stages: Stages) -> float:
    """How many threads the types of op in its function kept busy."""
    return sum(stages.op_threads.get(each, 0.0) for each in op_types_in(stage))


def _share_of(waits: _Waits) -> str:
    return f"Waiting for input took {waits.for_input / waits.total:.0%} of the time after start-up."


def _describe(op: tf.Operation, path: Path, stages: Stages) -> tuple[str, str, str]:
    """What the user calls a stage, a clause on how it runs, and what would make it faster."""
    kind = kind_of(op.type)
    parallel_around = parallel_stage_around(path)
    opens = kind in ("FlatMap", "Interleave")
    if is_made_by(op, function="from_generator"):
        fix = "Have it yield only names or indices, and do its work in a map() with "
        return "generator", "", f"{fix}num_parallel_calls."
    if kind in _READERS or (opens and is_made_by(op, file="readers.py")):
        if parallel_around or "Parallel" in path[-1].name:
            return "reader", "", "Read more files at once, or keep them on faster storage."
        fix = "Read several files at once, with num_parallel_reads or with an interleave() that "
        return "reader", ", which reads one file at a time", f"{fix}has num_parallel_calls."
    if kind == "Filter":
        fix = "Work out its test in a map() with num_parallel_calls, and filter on the result."
        return "filter", "", _LESS_WORK if _has_no_core_left(stages) else fix
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()
    if opens:  # Its own time is its function's, which even a parallel one calls on one thread.
        fix = "Do the work of its function in a map() with num_parallel_calls before it."
        return name, "", _LESS_WORK if _has_no_core_left(stages) else fix
    if kind not in ("Map", "MapAndBatch", "ParseExample"):
        return name, "", ""
    last = stages.last_call(path)
    threads, is_tuned = last.threads * stages.last_call(parallel_around).threads, last.is_tuned
    remark = f", which runs on {'one thread' if threads == 1 else f'{threads} threads'}"
    return name, "" if parallel_around else remark, _fix_for_map(op, threads, is_tuned, stages)


def _fix_for_map(op: tf.Operation, threads: int, is_tuned: bool, stages: Stages) -> str:
    types = op_types_in(op)
    calls_python = any("PyFunc" in each for each in types)
    only_waits = sum(each.secs for each in stages.batches) > 0.7 * stages.secs
    if calls_python and only_waits and 0.8 < stages.busy_cores < 1.3:
        return (
            "It computes in Python, where threads mostly take turns. Write it with TensorFlow's "
            "ops, or prepare the examples beforehand."
        )
    may_be_idle = calls_python or "ReadFile" in types
    if _has_no_core_left(stages) or (threads >= _cores() and not may_be_idle):
        return f"There is no core for another thread. {_LESS_WORK}"
    if is_tuned and not may_be_idle:
        return f"TensorFlow already chooses the number of threads. {_LESS_WORK}"
    if threads >= _cores():  # The input's own pool has a thread for each core.
        fix = (
            f"Set its num_parallel_calls above {threads}, and the private_threadpool_size of the "
            "input's tf.data.Options to match."
        )
    elif op.type == "MapDataset" and not is_tuned:
        fix = "Give it num_parallel_calls."
    else:
        fix = f"Set its num_parallel_calls above {threads}."
    # On a busy machine, Python that computes cannot be told from Python that waits.
    return fix + calls_python * " If its Python code holds the GIL, use TensorFlow's ops instead."


def _has_no_core_left(stages: Stages) -> bool:
    return stages.busy_cores >= 0.8 * _cores()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
