"""Labels and token ids that the model has no place for, and labels that come in order."""

from __future__ import annotations

import math
from typing import Any, Iterator, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import is_in_reach
from tfhooks.diagnosis.facts import flow_of, step_ops
from tfhooks.diagnosis.losses import CROSS_ENTROPIES
from tfhooks.diagnosis.rows import RowRule
from tfhooks.diagnosis.rule import Model
from tfhooks.graph.flow import COPIES, SELECTS, Flow, Value, downstream, upstream
from tfhooks.host_call.packing import Column

_SLICES = ("Slice", "StridedSlice")
_SHIFTS = ("Add", "AddV2", "FloorDiv", "FloorMod", "Sub")
_FROM_LABEL_TO_LOSS = (*COPIES, *CROSS_ENTROPIES, "Add", "AddV2", "Mul", "Neg", "OneHot", "Sum")
_VOID = 255  # Data for segmentation marks the pixels to ignore with this.
_LEAST_LOG_CHANCE = math.log(1e-9)


class Lookup(NamedTuple):
    """An op that has `size` classes or rows, the ids that it is given, and their input."""

    user: Value
    size: int
    ids: Value
    source: Value


def lookups(model: Model) -> list[Lookup]:
    """For each input, or slice of one, that is used as it is: the largest lookup that gets it."""
    found: dict[Value, Lookup] = {}
    for user, size, given in _indexing(flow_of(model)):
        ids = source = given.origin
        while source.type in _SLICES and source.inputs:
            source = source.inputs[0].origin
        is_larger = ids not in found or size > found[ids].size
        if source.name is not None and size and is_larger and can_watch(ids, model):
            found[ids] = Lookup(user, int(size), ids, source)
    return list(found.values())


def _indexing(flow: Flow) -> Iterator[tuple[Value, Any, Value]]:
    for value in flow.of_type("OneHot"):
        yield value, value.inputs[1].number() or 0, value.inputs[0]
    for value in flow.of_type("SparseSoftmaxCrossEntropyWithLogits"):
        yield value, (value.inputs[0].shape or [0])[-1] or 0, value.inputs[1]
    for value in flow.of_type("GatherV2", "ResourceGather"):
        table = value.inputs[0].origin
        if table in flow.from_data or value.op.get_attr("batch_dims"):
            continue
        if table.type == "VarHandleOp":
            yield (
                value,
                tf.TensorShape(table.op.get_attr("shape")).as_list()[0] or 0,
                value.inputs[1],
            )
        elif value.type == "GatherV2" and value.inputs[2].number() == 0:
            yield value, (value.inputs[0].shape or [0])[0] or 0, value.inputs[1]


def can_watch(value: Value, model: Model) -> bool:
    """Whether these are numbers that each step computes, and that a new op could read."""
    dtype = value.tensor.dtype
    is_computed = value.call is None and value.op in step_ops(model)
    return is_computed and (dtype.is_integer or dtype.is_floating) and is_in_reach(value.tensor)


def reducible(tensor: tf.Tensor) -> tf.Tensor:
    """Not every device can reduce the narrow and unsigned types."""
    is_common = tensor.dtype in (tf.int32, tf.int64, tf.float32)
    return tensor if is_common else tf.cast(tensor, tf.float32)


class LabelOutOfRange(RowRule):
    """Passes over negative labels, 255 in `one_hot`, and ids that are tested, shifted or masked."""

    kind = "label_out_of_range"

    def columns(self, model: Model, rates: Sequence[Any]) -> list[Column]:
        flow = flow_of(model)
        self._lookups = [each for each in lookups(model) if not _is_handled(each, flow)]
        self._limits: list[float] = [each.size for each in self._lookups]
        return [Column(tf.reduce_max(reducible(each.ids.tensor)), "max") for each in self._lookups]

    def on_row(self, step: int, values: list[float]) -> None:
        for index, highest in enumerate(values):
            if highest >= self._limits[index]:
                lookup = self._lookups[index]
                if highest != _VOID or lookup.user.type != "OneHot" or lookup.size == _VOID:
                    self._limits[index] = math.inf
                    self._report(lookup, highest, step)

    def _report(self, lookup: Lookup, highest: float, step: int) -> None:
        is_one_hot = lookup.user.type == "OneHot"
        result = "It becomes a row of zeros" if is_one_hot else "A CPU would refuse it"
        self.report(
            f'"{lookup.source.name}" has the value {highest:.0f} in step {step}, but this op takes '
            f"only 0 to {lookup.size - 1}. {result}, and the model cannot learn it.",
            fix="Count from 0, or raise the number of classes or the size of the vocabulary.",
            at=lookup.user.op,
            step=step,
            names=[str(lookup.source.name)],
        )


def _is_handled(lookup: Lookup, flow: Flow) -> bool:
    """Whether the model seems to expect ids past the end: it tests, shifts or masks them."""
    for user in {*lookup.source.uses(), *lookup.ids.uses()}:
        if user.type in _SHIFTS:  # Each part of a split vocabulary sees the others' ids.
            return True
        if user.type.startswith(("Equal", "NotEqual", "Greater", "Less")):
            numbers = [n for n in (each.number() for each in user.inputs) if n is not None]
            if not numbers or numbers[0] >= lookup.size - user.type.startswith(("Greater", "Less")):
                return True
    if lookup.user.type not in ("OneHot", *CROSS_ENTROPIES):
        return False
    errors = downstream([lookup.user], lambda value: value.type in _FROM_LABEL_TO_LOSS)
    return any(
        each in flow.from_data and each not in flow.from_variables and each not in errors
        for value in errors
        if value.type in ("Mul", "GatherV2", *SELECTS) and value is not lookup.user
        for each in value.inputs
    )


class _Run(NamedTuple):
    """Batches in a row that have one label alone."""

    label: float
    batches: int
    examples: float


_NO_RUN = _Run(math.nan, 0, 0)


class OrderedLabels(RowRule):
    kind = "ordered_labels"

    def columns(self, model: Model, rates: Sequence[Any]) -> list[Column]:
        self._rows, self._is_reported = 0, False
        self._run = self._longest = _NO_RUN
        for value, is_one_hot in _class_labels(flow_of(model)):
            shape = value.shape or [0, 0, 0]
            is_one_each = shape[1:] in ([], [1])
            if can_watch(value, model) and (is_one_each or (is_one_hot and len(shape) == 2)):
                self._name, labels = str(value.name), reducible(value.tensor)
                labels = labels if is_one_each else tf.argmax(labels, 1, output_type=tf.int32)
                ends = Column(tf.reduce_min(labels), "min"), Column(tf.reduce_max(labels), "max")
                # With BROADCAST input all cores count the same examples.
                is_shared = model.job.tpu and model.job.tpu.has_broadcast_input
                return [*ends, Column(tf.size(labels), "first" if is_shared else "sum")]
        return []

    def on_row(self, step: int, values: list[float]) -> None:
        self._rows += 1
        lowest, highest, examples = values
        is_one_label = lowest == highest and lowest >= 0
        if self._run.batches and not (is_one_label and lowest == self._run.label):
            if self._run.batches > 1 and self._run.examples > self._longest.examples:
                self._longest = self._run
            self._run = _NO_RUN
        if not is_one_label or self._is_reported:
            return
        self._run = run = _Run(lowest, self._run.batches + 1, self._run.examples + examples)
        if run.label != self._longest.label and _are_no_chance(self._longest, run, self._rows):
            self._is_reported = True
            self.report(
                f'"{self._name}" was {self._longest.label:g} in {self._longest.batches:,} whole '
                f"batches in a row, and then {run.label:g} in {run.batches:,}. A model that sees "
                "one class at a time learns to predict the latest.",
                fix="Shuffle the examples before you write them, or use a buffer for them all.",
                step=step,
                names=[self._name],
            )


def _are_no_chance(first: _Run, second: _Run, rows: int) -> bool:
    """Whether shuffled examples would hardly have two such runs, however rare either class is.

    Batches of one class each, in turns, are a way of sampling, so a run needs two.
    """
    if min(first.batches, second.batches) < 2:
        return False
    total = first.examples + second.examples
    log_chance = sum(run.examples * math.log(run.examples / total) for run in (first, second))
    return log_chance + 2 * math.log(rows) < _LEAST_LOG_CHANCE


def _class_labels(flow: Flow) -> Iterator[tuple[Value, bool]]:
    """The inputs that a loss takes as its classes, and whether each may be one-hot."""

    def is_passed(value: Value) -> bool:
        is_smoothed = value.type in ("Add", "AddV2", "Mul") and any(
            each not in flow.from_data and each not in flow.from_variables for each in value.inputs
        )
        return is_smoothed or value.type in (*COPIES, "OneHot", "StopGradient")

    targets = [value.inputs[1] for value in flow.of_type(*CROSS_ENTROPIES)]
    for log in flow.of_type("Log", "LogSoftmax"):
        products = [user for user in log.uses() if user.type == "Mul"]
        targets += [each for user in products for each in user.inputs if each.origin is not log]
    found = upstream(targets, is_passed)
    for value in flow.inputs:
        if value in found:
            yield value, value.tensor.dtype.is_floating
    for value in flow.inputs:
        if value.name == "labels":
            yield value, False
