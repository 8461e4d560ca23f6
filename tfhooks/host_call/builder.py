"""The builder that a `model_fn` hands its tensors to."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import checkpoint_step
from tfhooks.compat.calls import TRAIN
from tfhooks.compat.estimator import is_tpu_estimator
from tfhooks.compat.graphs import in_tpu_loop
from tfhooks.core.arguments import one_of, whole_number
from tfhooks.core.records import check_name
from tfhooks.core.window import WINDOWS
from tfhooks.files import Path, as_path, passes
from tfhooks.graph.train_op import global_step_variable
from tfhooks.graph.updates import own_to_each_core
from tfhooks.host_call import classification
from tfhooks.host_call.fetch import FetchTransport
from tfhooks.host_call.merge import HostCall
from tfhooks.host_call.outfeed import OutfeedTransport
from tfhooks.host_call.packing import (
    REDUCTIONS,
    Column,
    Layout,
    Scalar,
    across_cores,
    across_replicas,
)
from tfhooks.host_call.pictures import Histogram, Image, Picture
from tfhooks.host_call.summaries import Summaries
from tfhooks.host_call.tensors import as_real, as_scalar, read
from tfhooks.host_call.transport import Transport
from tfhooks.job.job import Job, current_job

MAX_METRICS = 10_000
NO_TRAIN_OP = (
    "build() got no train_op, so rows would not wait for their step's update. In training, call "
    "metrics.build(train_op)."
)


class HostCallBuilder:
    """Collects tensors in a `model_fn`, for hooks to report on a CPU, a GPU or a TPU.

    ```
    metrics = tfhooks.HostCallBuilder()
    metrics.scalar("loss", loss)
    metrics.accuracy("accuracy", labels, predictions)
    return tf.estimator.tpu.TPUEstimatorSpec(
        mode, loss=loss, train_op=train_op,
        host_call=metrics.build(train_op),
        training_hooks=[tfhooks.LoggingHook(metrics)])
    ```

    With `logdir`, the host_call itself writes TensorBoard summaries of the steps that are
    multiples of `every_n_steps`, and no hook is needed. A plain `EstimatorSpec` has no host_call:
    there a `LoggingHook` runs them. An evaluation has the pictures of its first batch. On an object
    store, an event is uploaded within two seconds, and before Python exits.
    """

    def __init__(self, logdir: Path | None = None, *, every_n_steps: int = 100) -> None:
        self._logdir = None if logdir is None else as_path("logdir", logdir)
        self._every_n_steps = whole_number("every_n_steps", every_n_steps)
        self._scalars: dict[str, Scalar] = {}
        self._counts: dict[str, Column] = {}
        self._pictures: dict[str, Picture] = {}
        self._transport: Transport | None = None
        self._once_built: list[Callable[[], None]] = []

    def scalar(self, name: str, tensor: Any, *, reduce: str = "mean", window: str = "mean") -> None:
        """Reports one real or bool value for each step.

        `reduce` combines cores: "mean", "sum", "max", "min" or "first". `window` combines the
        steps of a record: "mean", "sum", "max", "min" or "last". A variable is read after the
        step's update.

        A float64 keeps its digits, though on a TPU it has only float32's range. An integer is
        exact up to 2**53.
        """
        self._check_new(name)
        column = Column(as_scalar(name, tensor), one_of("reduce", reduce, REDUCTIONS))
        self._scalars[name] = Scalar(column, one_of("window", window, WINDOWS))

    def scalars(
        self, mapping: Mapping[str, Any], *, reduce: str = "mean", window: str = "mean"
    ) -> None:
        """Calls `scalar` for each name and tensor."""
        if not isinstance(mapping, Mapping):
            raise TypeError(f'scalars takes a dict such as {{"loss": loss}}, not {mapping!r}.')
        for name, tensor in mapping.items():
            self.scalar(name, tensor, reduce=reduce, window=window)

    def ratio(self, name: str, numerator: Any, denominator: Any) -> None:
        """Reports a sum over a sum, across cores and steps. A window with 0 below omits it."""
        self._check_new(name)
        above, below = (Column(as_scalar(name, term), "sum") for term in (numerator, denominator))
        self._scalars[name] = Scalar(above, "sum", denominator=below)

    def accuracy(self, name: str, labels: Any, predictions: Any, weights: Any = None) -> None:
        """Reports how often `predictions` equal `labels`, as `tf.metrics.accuracy` does."""
        self.ratio(name, *classification.accuracy(name, labels, predictions, weights))

    def precision(self, name: str, labels: Any, predictions: Any, weights: Any = None) -> None:
        """Reports the share of positive predictions that are right. Both are cast to bool."""
        self.ratio(name, *classification.precision(name, labels, predictions, weights))

    def recall(self, name: str, labels: Any, predictions: Any, weights: Any = None) -> None:
        """Reports the share of positive labels that are found. Both are cast to bool."""
        self.ratio(name, *classification.recall(name, labels, predictions, weights))

    def histogram(self, name: str, tensor: Any) -> None:
        """Writes to `logdir` how the tensor's finite values are spread, over all cores.

        It has up to 65 even buckets. A variable counts once, and not once for each core.
        """
        self._check_new(name, needs_logdir=True)
        self._pictures[name] = Histogram(name, as_real(name, tensor))

    def image(self, name: str, tensor: Any, max_outputs: int = 3) -> None:
        """Writes to `logdir` the first images of a `[batch, height, width, channels]` tensor."""
        self._check_new(name, needs_logdir=True)
        max_outputs = whole_number("max_outputs", max_outputs)
        self._pictures[name] = Image(name, as_real(name, tensor), max_outputs)

    def build(self, train_op: Any = None) -> HostCall | None:
        """Returns the value for `host_call=`, which is None where nothing needs one.

        Call it once, last, also for a plain `EstimatorSpec`. It orders each row after the update
        that `train_op` makes. An evaluation has no `train_op`. One that leaves out the global
        step's update is refused on a CPU or GPU, and cannot be noticed on a TPU.

        The host function returns fetches that are not ops, so a wrapper must return them as they
        are. `merge_host_calls` does.
        """
        job = self._check_job(train_op)
        if job.tpu and job.tpu.cores > 1 and in_tpu_loop():
            self._leave_out_running_totals(job)
        layout = Layout(self._scalars, self._counts)
        summaries = None
        if self._logdir is not None:
            every_n_steps = None if train_op is None else self._every_n_steps
            pictures = list(self._pictures.values())
            summaries = Summaries(self._logdir, layout.metrics, pictures, every_n_steps)
            # A hook reads the step from its session. There may be none.
            summaries.start(checkpoint_step(job.estimator) if job.estimator else 0)
        with tf.name_scope("tfhooks"):
            with tf.control_dependencies([] if train_op is None else [tf.group(train_op)]):
                step = read(global_step_variable(), tf.int64)
            packed = layout.pack(step)
            if summaries is not None:
                packed.update(summaries.pack(step))
            if in_tpu_loop():
                if job.tpu and job.tpu.host_gets_one_core and not job.tpu.has_broadcast_input:
                    packed = across_cores(packed, job.tpu.cores)
                self._transport = OutfeedTransport(layout, train_op, summaries, packed)
            else:
                packed = across_replicas(packed)
                self._transport = FetchTransport(layout, train_op, summaries, packed)
        for callback in self._once_built:
            callback()
        return self._transport.host_call()

    def _leave_out_running_totals(self, job: Job) -> None:
        for name in own_to_each_core({n: each.column.value for n, each in self._scalars.items()}):
            del self._scalars[name]
            job.once.warn(
                f'"{name}" is left out on a TPU: it is a streaming value, as those of tf.metrics '
                "are, and would cover core 0 alone. Report each step's own with a "
                "HostCallBuilder's accuracy, ratio or scalar."
            )

    def _check_new(self, name: str, *, needs_logdir: bool = False) -> None:
        check_name(name)
        if self._transport is not None:
            raise RuntimeError(
                f'"{name}" was added after build(). Add every value first and call build() last, '
                "on a new HostCallBuilder in each call of model_fn."
            )
        if name in self._scalars or name in self._pictures:
            raise ValueError(f'"{name}" was added twice. Give each value a name of its own.')
        if len(self._scalars) + len(self._pictures) == MAX_METRICS:
            raise ValueError(
                f'"{name}" is past the limit of {MAX_METRICS:,} metrics in a builder. '
                "Report many values of one kind as a histogram."
            )
        if needs_logdir and self._logdir is None:
            raise ValueError(
                f'"{name}" can only be shown in TensorBoard. Use HostCallBuilder(logdir=...).'
            )

    def _check_job(self, train_op: Any) -> Job:
        if self._transport is not None:
            raise RuntimeError(
                "build() was called twice. Call it once, on a new HostCallBuilder in each call of "
                "model_fn, and give that builder to any number of hooks."
            )
        if tf.executing_eagerly() or tf.train.get_global_step() is None:
            raise RuntimeError(
                "build() needs a graph with a global step. Call it in a model_fn, or in a "
                "tf.Graph after tf.compat.v1.train.get_or_create_global_step()."
            )
        job = current_job()
        if job.mode == TRAIN and is_tpu_estimator(job.estimator) and train_op is None:
            raise ValueError(NO_TRAIN_OP)
        tpu = job.tpu if in_tpu_loop() else None
        if tpu and tpu.host_call_every_n_steps > 1:
            raise ValueError(
                f"experimental_host_call_every_n_steps={tpu.host_call_every_n_steps} would leave "
                "steps out of every window. Remove it from TPUConfig, and give the hook "
                "every_n_steps instead."
            )
        if self._logdir is not None and job.rank.is_chief:
            passes(self._logdir)
        return job


def transport_of(builder: HostCallBuilder) -> Transport:
    """For hooks, once the graph is complete."""
    if builder._transport is None:
        raise RuntimeError(
            "A hook reads a HostCallBuilder that was never built. End model_fn with "
            "host_call=metrics.build(train_op); for a plain EstimatorSpec, call it all the same."
        )
    return builder._transport


def add_count(builder: HostCallBuilder, name: str, tensor: Any, reduce: str = "sum") -> None:
    """Sends a number that is combined over the cores, and is in no record. See `Layout.counts`."""
    builder._counts[name] = Column(tensor, reduce)


def is_built(builder: HostCallBuilder) -> bool:
    return builder._transport is not None


def when_built(builder: HostCallBuilder, callback: Callable[[], None]) -> None:
    """Calls back now, or else at the end of `build`."""
    callback() if is_built(builder) else builder._once_built.append(callback)


def scalar_named(builder: HostCallBuilder, name: str) -> Any:
    scalar = builder._scalars.get(name)
    return None if scalar is None or scalar.denominator else scalar.column.value
