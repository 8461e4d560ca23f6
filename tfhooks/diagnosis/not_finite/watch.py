"""Follows a session's steps, and explains the first that spoils the loss or a weight."""

from __future__ import annotations

import contextlib
import math
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.session import config_of
from tfhooks.diagnosis.not_finite.account import Failure, account
from tfhooks.diagnosis.not_finite.gate import Gate
from tfhooks.diagnosis.not_finite.probes import Probes
from tfhooks.diagnosis.not_finite.replay import CannotReplayError, Replay, largest, widened
from tfhooks.diagnosis.not_finite.step import Cause, Step, as_scalar, ops_inside
from tfhooks.diagnosis.rule import Model
from tfhooks.graph.ancestors import handle_of
from tfhooks.graph.updates import is_update
from tfhooks.host_call.builder import HostCallBuilder, scalar_named, transport_of
from tfhooks.host_call.fetch import FetchTransport
from tfhooks.host_call.transport import Transport
from tfhooks.job.events import Event
from tfhooks.job.job import Job, current_job
from tfhooks.report.findings import Finding

_WATCH = ("tfhooks_watch",)  # A graph's collection is not exported if its key is not a string.
_OVERFLOWS_IF_SQUARED = 1e15  # And summed over a large tensor.


def watch_of_graph() -> Watch:
    """The one that the rule and any number of `NanGuardHook`s share."""
    known = tf.get_collection_ref(_WATCH)
    if not known:
        known.append(Watch())
    return known[0]


class Watch:
    """No fault of its own reaches the job.

    Attributes:
        models: What an instrumented `model_fn` made, once for each replica.
        listeners: Each is called with the finding.
        finding: This session's, once it is known.
    """

    def __init__(self) -> None:
        self.models: list[Model] = []
        self.listeners: list[Callable[[Finding], None]] = []
        self.finding: Finding | None = None
        self._steps: _Steps | None = None
        self._job: Job | None = None
        self._is_built = False

    def probe(self, metrics: HostCallBuilder) -> None:
        """Call it inside a TPU's loop, once `metrics` has been built."""
        if not self._is_built:
            self._is_built = True
            with self._faults_kept_in(current_job()), tf.name_scope("tfhooks"):
                transport = transport_of(metrics)
                if transport.train_op is not None:
                    loss = self.models[0].spec.loss if self.models else None
                    self._follow(_OnCores, transport, metrics, transport.train_op, loss)

    def begin(self, job: Job, transport: Transport, metrics: HostCallBuilder | None) -> None:
        """Call it from the `begin` of a training's hook."""
        if job is self._job:
            return
        self._job = job
        train_op = transport.train_op if job.spec is None else job.spec.train_op
        if not self._is_built and isinstance(transport, FetchTransport) and train_op is not None:
            self._is_built = True
            with self._faults_kept_in(job), tf.name_scope("tfhooks"):
                self._follow(_OnHost, transport, metrics, train_op, job.spec and job.spec.loss)
        job.events.subscribe(Event.CREATED, self._start)
        job.events.subscribe(Event.CLOSING, self._finish)

    def conclude(self) -> Finding | None:
        """Explains a failure that has been seen. Call it on the training thread."""
        steps, job = self._steps, self._job
        if steps is not None and job is not None and steps.explain is not None:
            with self._faults_kept_in(job):
                explain, steps.explain = steps.explain, None
                self.finding = account(explain(), steps.step, job.training.model_dir)
                for listener in self.listeners:
                    listener(self.finding)
        return self.finding

    def _follow(
        self, kind: type[_Steps], transport: Transport, metrics: Any, train_op: Any, loss: Any
    ) -> None:
        def named(name: str) -> Any:
            given = self.models[0].reported.get(name) if self.models else None
            return scalar_named(metrics, name) if given is None and metrics else given

        loss = named("loss") if loss is None else loss
        loss = loss if isinstance(loss, tf.Tensor) and loss.dtype.is_floating else None
        inputs, noted = [m.inputs for m in self.models], [m.updates for m in self.models]
        step = Step(train_op, loss, inputs, noted)
        steps = kind(step, step.learning_rate(named("learning_rate")))
        transport.carry(steps.vector, self._receive)
        self._steps = steps

    def _start(self, session: tf.Session) -> None:
        self.finding = None
        if self._steps is not None:
            self._steps.start(session)
            self._steps.shares_weights = bool(self._job and self._job.runs_per_step)

    def _finish(self) -> None:
        if self._steps is not None:
            self._steps.session = None

    def _receive(self, number: int, values: np.ndarray) -> None:
        """On a TPU, another thread calls this."""
        steps = self._steps
        if steps is None or steps.has_failed or self._job is None:
            return
        try:
            steps.note(number, values)
        except Exception as error:
            self._switch_off(self._job, error)
        if steps.has_failed and not self._job.tpu:
            self.conclude()

    @contextlib.contextmanager
    def _faults_kept_in(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._switch_off(job, error)

    def _switch_off(self, job: Job, error: Exception) -> None:
        self._steps = None
        job.once.warn(
            "The search for the line that makes a NaN is switched off, and the job goes on. It "
            f"raised {type(error).__name__}: {error}"
        )


class _Steps:
    """What the two kinds of device have in common.

    Attributes:
        vector: What each run must deliver to `note`.
        explain: Set once a step has failed. It may take as long as several steps.
    """

    vector: tf.Tensor
    shares_weights = False  # With other workers, which update them at any time.

    def __init__(self, step: Step, learning_rate: tf.Tensor | None) -> None:
        self.step = step
        self.explain: Callable[[], Failure] | None = None
        self.has_failed = True  # Until there is a session.

    def start(self, session: tf.Session) -> None:
        self.session: Any = session
        self.explain, self.has_failed = None, False
        self._first: tuple[int, float] | None = None
        self._last: tuple[int, float] | None = None
        self._meant_to_be: set[tf.Operation] = set()
        self._doubt: Callable[[], Failure] | None = None

    def note(self, number: int, values: np.ndarray) -> None:
        raise NotImplementedError

    def _judge(
        self,
        number: int,
        loss: float,
        rate: float,
        spoilt: dict[tf.Operation, float],
        find: Callable[[], tuple[int, Cause | None, dict[tf.Operation, float]]],
    ) -> None:
        """`spoilt` has the weights that are not finite. `find` gives the step, cause and sizes."""
        if math.isfinite(loss):
            self._last = number, loss
        first, last = self._first, self._last
        spoilt = {op: v for op, v in spoilt.items() if op not in self._meant_to_be or math.isnan(v)}
        weight = next(iter(spoilt), None) if math.isfinite(loss) else None

        def explain() -> Failure:
            began, cause, sizes = find()
            value = loss if weight is None else spoilt[weight]
            cause = cause or self._blame_the_update(weight, value)
            return Failure(began, cause, weight, value, rate, first, last, sizes)

        doubt, self._doubt, self._first = self._doubt, None, first or last
        if first is None and weight is not None and all(map(math.isinf, spoilt.values())):
            # It may have been infinite from the start, as a mask is. The next loss will tell.
            self._meant_to_be, self._doubt = set(spoilt), explain
        elif weight is not None or not math.isfinite(loss):
            self.explain, self.has_failed = (weight is None and doubt) or explain, True

    def _blame_the_update(self, weight: tf.Operation | None, value: float) -> Cause:
        if weight is None or weight not in self.step.vouched_for:
            return Cause(note="Its gradients could not be checked." if weight else "")
        update, *others = self.step.updates[weight]
        if self.shares_weights:
            return Cause(note="This worker's gradients were finite, and others update it too.")
        if others:
            return Cause(note="Its gradients were finite, and several ops update it.")
        inside = (op for op in ops_inside(update) if is_update(op.type))
        op = next((each for each in inside if handle_of(each) is weight), update)
        return Cause(op, value=value, owner=update)


class _OnHost(_Steps):
    """On a CPU or GPU. The session is called only after a run that was not finite."""

    def __init__(self, step: Step, learning_rate: tf.Tensor | None) -> None:
        super().__init__(step, learning_rate)
        gate = self._gate = Gate(step)
        given = [step.loss, learning_rate, gate.before, gate.after]
        absent = [0.0, np.nan, 0.0, 0.0]
        self.vector = tf.stack(
            [as_scalar(a if e is None else e, tf.float64) for e, a in zip(given, absent)]
        )

    def start(self, session: tf.Session) -> None:
        super().start(session)
        self._earlier: tuple[int, Any] | None = None  # A run whose NaN has reached no weight yet.

    def note(self, number: int, values: np.ndarray) -> None:
        loss, rate, before, after = values.tolist()
        if self._meant_to_be and not self._doubt and not math.isnan(before + after):
            before, after = loss, 0.0
        if math.isfinite(before + after) and self._earlier is None and self._doubt is None:
            self._last = number, loss
            self._first = self._first or self._last
            return
        gate, session = self._gate, self.session
        now: tuple[int, Any] = (number, None)
        if not math.isfinite(before) and gate.obstacle is None:
            now = number, gate.kept(session, self._last[0] if self._last else number - 1)
        began, kept = (math.isfinite(loss) and self._earlier) or now
        weights = gate.weights(session) if math.isfinite(loss) else {}
        sizes = {op: largest(value) for op, value in weights.items()}
        spoilt = {op: size for op, size in sizes.items() if not math.isfinite(size)}
        is_pending = kept is not None and not spoilt and gate.carries_a_spoilt_value(session)
        self._earlier = (began, kept) if is_pending else None

        def find() -> tuple[int, Cause | None, dict[tf.Operation, float]]:
            if kept is None:
                return began, None if math.isfinite(before) else _unplaced(gate.obstacle), {}
            known = {op: kept[op.outputs[0]] for op in self.step.updates if op.outputs[0] in kept}
            cause = self._replay(kept, math.isfinite(loss), config_of(session))
            return began, cause, {op: largest(value) for op, value in known.items()}

        self._judge(number, loss, rate, spoilt, find)

    def _replay(self, kept: Any, has_finite_loss: bool, config: tf.ConfigProto) -> Cause | None:
        targets = self.step.checked if has_finite_loss else [self.step.loss]
        try:
            replay = Replay(self.step, targets, kept)
            cause = replay.find_cause(config)
        except CannotReplayError as error:
            return _unplaced(str(error))
        except (tf.errors.OpError, ValueError) as error:
            said = str(getattr(error, "message", error)).strip().partition("\n")[0].rstrip(".")
            return _unplaced(f"that raised {type(error).__name__}: {said}")
        if cause is not None:
            return cause
        if has_finite_loss and any(abs(largest(r)) > _OVERFLOWS_IF_SQUARED for r in replay.results):
            return None  # The gradients are finite. Only their squares were not.
        inputs = [widened(kept[t]) for t in self.step.inputs if t in kept and t.dtype.is_floating]
        are_finite = bool(inputs) and all(np.isfinite(each).all() for each in inputs)
        return Cause(
            note="Its input was finite. "
            * are_finite
            + "The step was finite when it ran again on the same batch and weights, which leaves "
            "another worker, a random op inside a loop or a conditional, TensorFlow's rewriting of "
            "the graph, and the hardware."
        )


class _OnCores(_Steps):
    """On a TPU."""

    def __init__(self, step: Step, learning_rate: tf.Tensor | None) -> None:
        super().__init__(step, learning_rate)
        self._probes = Probes(step, learning_rate)
        self.vector = self._probes.vector

    def start(self, session: tf.Session) -> None:
        super().start(session)
        self._probes.forget()
        self._healthy: np.ndarray | None = None

    def note(self, number: int, values: np.ndarray) -> None:
        probes, step, healthy = self._probes, self.step, self._healthy
        loss, rate = probes.loss_and_rate(values)

        def find() -> tuple[int, Cause | None, dict[tf.Operation, float]]:
            cause = probes.find_cause(values, step.checked if math.isfinite(loss) else [step.loss])
            return number, cause, {} if healthy is None else probes.largest_weights(healthy)

        self._judge(number, loss, rate, probes.spoilt_weights(values), find)
        if not self.has_failed and self._doubt is None:
            self._healthy = values
            probes.note_healthy(values)


def _unplaced(obstacle: str | None) -> Cause:
    return Cause(note=f"The step could not be run again, because {obstacle}.")
