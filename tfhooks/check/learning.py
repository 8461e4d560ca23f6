"""The findings about learning that a graph shows before it runs."""

from __future__ import annotations

from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfhooks.check.call import Call
from tfhooks.compat.estimator import with_arguments_of
from tfhooks.compat.loading import noting_loads, with_loads_noted
from tfhooks.diagnosis.hook import RulesHook
from tfhooks.diagnosis.kinds import FROM_A_GRAPH
from tfhooks.diagnosis.rule import Model
from tfhooks.graph.gradients import Updates
from tfhooks.instrumentation.values import by_name
from tfhooks.job.job import job_of
from tfhooks.report.findings import Finding


class Review:
    """Wraps the script's `model_fn`, and shows its graph to the rules."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._rules: _Collector | None = None

    def wrap(self, model_fn: Callable[..., Any]) -> Callable[..., Any]:
        def reviewed(**given: Any) -> Any:
            inputs, updates = by_name(given.get("features"), given.get("labels")), Updates()
            with updates.noting(), noting_loads():
                spec = model_fn(**given)
            if getattr(spec, "loss", None) is not None:
                job = job_of(self._call.estimator, self._call.mode)
                self._rules = _Collector(Model(spec, inputs, updates, job))
            return with_loads_noted(spec)

        return with_arguments_of(model_fn, reviewed)

    def findings(self, graph: tf.Graph) -> list[Finding]:
        """Call it once the graph is complete."""
        if self._rules is None:
            return []
        with graph.as_default():
            for rule in self._rules.active:
                self._rules.call(rule, "begin")
        return self._rules.found


class _Collector(RulesHook):
    """Keeps the findings, where a job would log and store them."""

    def __init__(self, model: Model) -> None:
        self.found: list[Finding] = []
        super().__init__(FROM_A_GRAPH, model)

    def _receive(self, finding: Finding) -> None:
        if all(each.subject != finding.subject for each in self.found):
            self.found.append(finding)
