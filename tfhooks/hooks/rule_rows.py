"""Carries the numbers that rules watch from a step's row to each rule."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.core.records import Row
from tfhooks.diagnosis.hook import RulesHook
from tfhooks.diagnosis.rows import RowRule
from tfhooks.diagnosis.rule import Model
from tfhooks.hooks.rows import RowHook
from tfhooks.host_call.builder import HostCallBuilder, add_count


class RuleRowsHook(RowHook):
    """Make it before `metrics` is built, since it adds the rules' columns."""

    _budget_name = "RulesHook"

    def __init__(
        self, metrics: HostCallBuilder, rules: RulesHook, model: Model, rates: Sequence[Any]
    ) -> None:
        super().__init__(metrics)
        self._rules = rules
        self._names: dict[RowRule, list[str]] = {}
        # Replicas exchange their rows, so a rule that failed on only one would end the job.
        has_replicas = tf.distribute.get_strategy().num_replicas_in_sync > 1
        for rule in rules.active:
            if isinstance(rule, RowRule) and not (has_replicas and rule.needs_columns):
                with tf.name_scope("tfhooks"):
                    columns = rules.call(rule, "columns", model, rates) or []
                if columns or not rule.needs_columns:
                    self._names[rule] = [f"{rule.kind}/{n}" for n in range(len(columns))]
                    for name, column in zip(self._names[rule], columns):
                        add_count(metrics, name, *column)

    @property
    def is_needed(self) -> bool:
        return bool(self._names)

    def _start(self, session: tf.Session) -> None:
        counts = self._transport.counts
        self._columns = {rule: [counts[n] for n in names] for rule, names in self._names.items()}
        super()._start(session)

    def _on_row(self, row: Row) -> None:
        values, active = row.values.tolist(), self._rules.active
        for rule, columns in self._columns.items():
            if rule in active:
                self._rules.call(rule, "on_row", row.step, [values[each] for each in columns])

    def _on_last_row(self) -> None:
        for rule in self._columns:
            if rule in self._rules.active:
                self._rules.call(rule, "on_last_row")
