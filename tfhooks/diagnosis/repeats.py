"""Input that starts again from its first batch, and never gets to its end."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.diagnosis.facts import flow_of, step_ops
from tfhooks.diagnosis.labels import can_watch, lookups, reducible
from tfhooks.diagnosis.rows import RowRule
from tfhooks.diagnosis.rule import Model
from tfhooks.files import OUR_FOLDER, is_count, is_finite, load_json, store_json
from tfhooks.graph.datasets import has_more_than
from tfhooks.graph.flow import Value
from tfhooks.host_call.packing import Column
from tfhooks.job.job import current_job

FIRST_BATCHES_FILE = os.path.join(OUR_FOLDER, "first_batches.json")
# The first step of the last call of `train`, the steps of the longest call that began with the same
# batches, and the sums of those batches.
_FIELDS = {"step": is_count, "longest": is_count, "sums": lambda sums: all(map(is_finite, sums))}
_BATCHES = 8
_LEAST_DISTINCT = 4  # Fewer sums than this could agree by chance.
_MOST_SUMMED = 2**14
_SLACK = 1.1  # An epoch of whole batches may leave a few examples out.


class RepeatedInput(RowRule):
    """Compares the sums of the first batches with those of the chief's last call of `train`.

    It passes over an input of unknown size. The size is known for arrays, ranges, and plain
    TFRecord and text files, with no stage such as `filter` or `take`.
    """

    kind = "repeated_input"

    def columns(self, model: Model, rates: Sequence[Any]) -> list[Column]:
        self._sums: list[float] = []
        self._is_done = False
        inputs = [each for each in flow_of(model).inputs if each.shape and can_watch(each, model)]
        if not inputs or not model.job.training.model_dir or not _trains_by_itself(model):
            return []
        # Token ids tell batches apart better than a mask of the same shape does.
        choices = {each.source: each.size for each in lookups(model)}
        value = max(inputs, key=lambda each: (_size(each), choices.get(each, 0), each.name))
        part = value.tensor if _size(value) <= _MOST_SUMMED else value.tensor[:1]
        return [Column(tf.reduce_sum(reducible(part)), "sum")]

    def begin(self) -> None:
        self._job, self._graph = current_job(), tf.get_default_graph()

    def on_row(self, step: int, values: list[float]) -> None:
        if self._is_done:
            return
        if not self._sums:
            self._first_step = step
        self._sums += values
        self._step = step
        if len(self._sums) == _BATCHES:
            self.on_last_row()

    def on_last_row(self) -> None:
        if self._is_done or not self._sums:
            return
        self._is_done = True
        if len(set(self._sums)) < _LEAST_DISTINCT or not all(map(is_finite, self._sums)):
            return
        path = os.path.join(str(self._job.training.model_dir), FIRST_BATCHES_FILE)
        longest = self._longest_with_the_same_start(path)
        if self._job.rank.is_chief:
            stored = {"step": self._first_step, "sums": self._sums}
            with contextlib.suppress(OSError, tf.errors.OpError):
                store_json(path, {**stored, "longest": longest or 0})
        if longest is not None and self._job.last_step is not None:
            self._report_if_unread(max(longest, self._job.last_step - self._first_step + 1))

    def _longest_with_the_same_start(self, path: str) -> int | None:
        """The most steps of an earlier call that began with these batches, if the last one did."""
        earlier = None
        with contextlib.suppress(OSError, ValueError, tf.errors.OpError):
            earlier = load_json(path, _FIELDS)
        if earlier is None:
            return None
        shared = [ours for ours, its in zip(self._sums, earlier["sums"]) if ours == its]
        is_same = len(shared) == min(len(self._sums), len(earlier["sums"]))
        steps, longest = self._first_step - earlier["step"], earlier["longest"]
        # A chief that has gone back to an earlier step is right to read those batches again.
        is_later = steps > 0 or not self._job.rank.is_chief
        is_certain = is_same and len(set(shared)) >= _LEAST_DISTINCT
        return max(steps, longest) if is_certain and is_later else None

    def _report_if_unread(self, steps: int) -> None:
        # While gradients accumulate, a step takes several passes.
        advanced = self._step - self._first_step
        if self._job.rank.is_chief and advanced < len(self._sums) - 1:
            return
        if not has_more_than(self._graph, (steps + 1) * _SLACK):
            return
        if self._job.rank.is_chief:
            who = "This call of train() began with the same batches as the one before"
            fix = "Shuffle with no fixed seed, over all examples, or train in one call."
        else:
            who = "This worker began with the same batches as the chief"
            fix = "Give each worker its own part of the input, as with dataset.shard."
        self.report(
            f"{who}. Neither takes more than {steps:,} steps, so later examples go unread.",
            fix=fix,
            step=self._step,
        )


def _size(value: Value) -> int:
    """An unknown size is taken for a small batch."""
    return int(np.prod([size or 8 for size in value.shape or ()]))


def _trains_by_itself(model: Model) -> bool:
    """False if a hook runs some of the updates, as for a GAN, and so reads batches of its own."""
    ops = step_ops(model)
    return all(
        any(each is not None and each.op in ops for each in gradients)
        for _, _, gradients in model.updates.gradients
    )
