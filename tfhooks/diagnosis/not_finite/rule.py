"""The rule that every instrumented training has."""

from __future__ import annotations

from tfhooks.diagnosis.not_finite.account import KIND
from tfhooks.diagnosis.not_finite.watch import watch_of_graph
from tfhooks.diagnosis.rule import Model, Rule
from tfhooks.host_call.builder import is_built, transport_of
from tfhooks.job.job import current_job
from tfhooks.report.findings import Finding


class NotFinite(Rule):
    """On a TPU it finds nothing unless the model has a `NanGuardHook`, which adds the probes."""

    kind = KIND

    def look(self, model: Model) -> None:
        self._model, self._watch = model, watch_of_graph()
        self._watch.models.append(model)

    def begin(self) -> None:
        metrics, self._job = self._model.metrics, current_job()
        self._watch.listeners[:] = [self._on_finding]
        if metrics is not None and is_built(metrics):
            self._watch.begin(self._job, transport_of(metrics), metrics)

    def _on_finding(self, finding: Finding) -> None:
        """A job that resumes from a spoilt checkpoint is told again how that came about."""
        earlier = [each for each in self._job.training.run.findings if each.kind == KIND]
        was_restored = finding.phase is None and finding.names
        self._receive(earlier[-1] if was_restored and earlier else finding)
