"""Gets the values that a `model_fn` already logs out of its step."""

from __future__ import annotations

import contextlib
import re
import time
from typing import Any, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import in_tpu_loop, is_in_reach, is_outermost
from tfhooks.compat.session import Tap
from tfhooks.core.records import check_name
from tfhooks.graph.ancestors import needed_by, source_of
from tfhooks.graph.tensors import is_variable
from tfhooks.graph.updates import is_update
from tfhooks.hooks.logging import LoggingHook
from tfhooks.hooks.reporting import ReportingHook
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.host_call.merge import HostCall
from tfhooks.instrumentation.options import Options
from tfhooks.job.job import Job
from tfhooks.writers.base import Writer, Writers

_NEEDS_A_HOST = re.compile(r"(Eager)?PyFunc.*|Print.*|AsString|String.*|HistogramFixedWidth")
_INPUT_OR_OUTPUT = re.compile(
    r"(Eager)?PyFunc.*|Print.*|IteratorGetNext.*|QueueDequeue.*|Placeholder"
)
_MAY_COST_MUCH = re.compile(r"MatMul|Conv|Einsum|Svd|Eig|TopK|While|Enter|If$|Call|Random|Assert")
_CHEAP_VALUES = 2**16


class Takeover:
    """Collects the hooks and host_calls that are added to one training spec."""

    def __init__(self, job: Job, spec: Any, options: Options) -> None:
        self.job, self.options = job, options
        self.on_tpu = in_tpu_loop()
        self.hooks: list[tf.train.SessionRunHook] = []
        self.host_calls: list[HostCall | None] = []
        self.reported: dict[str, Any] = {}
        self._train_op, self._loss = spec.train_op, spec.loss
        self._step_ops: set[tf.Operation] | None = None

    @property
    def step_ops(self) -> set[tf.Operation]:
        """The ops that a step would run without tfhooks."""
        if self._step_ops is None:
            self._step_ops = needed_by([*tf.nest.flatten(self._train_op), self._loss])
        return self._step_ops

    def is_computed_anyway(self, tensor: tf.Tensor) -> bool:
        return is_in_reach(tensor) and tensor.op in self.step_ops

    def claim(self, name: str, value: Any, prefix: str) -> str:
        """The name under which to report a value: its own, or with a prefix if that is taken."""
        with contextlib.suppress(ValueError):
            check_name(name)
            self.reported.setdefault(name, value)
        return name if self.reports(name, value) else self.claim(f"{prefix}/{name}", value, prefix)

    def reports(self, name: str, value: Any) -> bool:
        return name in self.reported and source_of(self.reported[name]) is source_of(value)

    def report(
        self,
        values: Mapping[str, Any],
        cadence: dict[str, Any],
        writers: list[Writer],
        *,
        at_end: bool = False,
        sample_all: bool = False,
    ) -> None:
        """Reports scalars as they are at the steps of a cadence, and at the last step."""
        if not values or not writers:
            return
        sampled = {
            name: value for name, value in values.items() if sample_all or self._must_sample(value)
        }
        if sampled:
            self.hooks.append(Sampler(sampled, cadence, writers, at_end=at_end))
        values = {name: value for name, value in values.items() if name not in sampled}
        if not values:
            return
        builder = HostCallBuilder()
        builder.scalars(values, window="last")
        self.build(builder)
        self.hooks.append(LoggingHook(builder, writers=writers, **cadence))

    def build(self, builder: HostCallBuilder) -> None:
        self.host_calls.append(builder.build(self._train_op))

    def obstacle(self, value: Any) -> str | None:
        """Why computing this value at every step is impossible or would change the job, or None."""
        if is_variable(value):
            return None
        if not is_in_reach(value):
            return "is computed inside a conditional, a loop or a function"
        is_on_a_core = self.on_tpu and not is_outermost(value)
        is_refused = _NEEDS_A_HOST.fullmatch if is_on_a_core else has_an_effect
        kinds = sorted(op.type for op in needed_by([value], self.step_ops) if is_refused(op.type))
        return f"needs the op {kinds[0]}" if kinds else None

    def _must_sample(self, value: Any) -> bool:
        """Whether to fetch a value only when a record is due, since it is costly or has an effect.

        A cheap value is read at every step, because the input may end at any step.
        """
        if self.on_tpu or is_variable(value):
            return False
        return self.obstacle(value) is not None or _is_costly(needed_by([value], self.step_ops))

    def leave_out(self, what: str, why: str) -> None:
        self.options.process.once.warn(f"{what} {why}, so it is left out on a TPU.")


class Sampler(ReportingHook):
    """Fetches scalars at the steps of a cadence, and at the last step if that is known.

    A builder would compute them at every step, and a script may log rarely what costs much.
    """

    def __init__(
        self, values: Mapping[str, Any], cadence: dict[str, Any], writers: Writers, *, at_end: bool
    ) -> None:
        super().__init__(None, cadence.get("every_n_steps"), cadence.get("every_n_secs"), writers)
        self._values, self._at_end = dict(values), at_end

    def begin(self) -> None:
        super().begin()
        self._sample = tf.train.SessionRunArgs(Tap(list(self._values.values()), self._on_sample))

    def _start(self, session: tf.Session) -> None:
        self._last_step = self._job.last_step
        self._recorded_step: int | None = None
        self._due = False
        super()._start(session)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        self._coming_step = step = self._step() + 1
        self._due |= self._cadence.due(step, time.time()) or step == self._last_step
        return self._sample if self._due else None

    def _on_sample(self, fetched: list[Any]) -> None:
        # While gradients accumulate, a run does not end a step.
        if self._step() >= self._coming_step:
            self._due = False
            self._record(fetched)

    def end(self, session: tf.Session) -> None:
        if self._in_session and self._at_end and self._recorded_step != self._step():
            # The values may need a batch, and the input may have ended.
            with contextlib.suppress(tf.errors.OutOfRangeError):
                self._record(session.run(list(self._values.values())))
        super().end(session)

    def _record(self, fetched: list[Any]) -> None:
        self._recorded_step = self._step()
        values = {name: float(value.item()) for name, value in zip(self._values, fetched)}
        self._writers.send(self._recorded_step, values, time.time())


def has_an_effect(op_type: str) -> bool:
    return is_update(op_type) or _INPUT_OR_OUTPUT.fullmatch(op_type) is not None


def _is_costly(ops: set[tf.Operation]) -> bool:
    """Whether these ops would slow a step.

    An unknown size counts as 1, because it grows with the batch, as the step's own work does.
    """
    shapes = (tensor.shape for op in ops for tensor in op.inputs if tensor.shape.ndims)
    size = sum(np.prod([n or 1 for n in shape.as_list()], dtype=float) for shape in shapes)
    return size > _CHEAP_VALUES or any(_MAY_COST_MUCH.search(op.type) for op in ops)
