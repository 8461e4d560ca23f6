"""Runs the rules of one graph, and keeps their faults from the job."""

from __future__ import annotations

import contextlib
from typing import Any, Iterable

import tensorflow.compat.v1 as tf

from tfhooks.compat.session import Tap
from tfhooks.diagnosis.rule import Model, Rule
from tfhooks.job.job import current_job
from tfhooks.report.findings import Finding


class RulesHook(tf.train.SessionRunHook):
    """Make it as the `model_fn` returns, and put it after the hooks that report."""

    def __init__(self, kinds: Iterable[type[Rule]], model: Model) -> None:
        self._training = model.job.training
        # Until a session has been created, it is not known which model a finding is about.
        self._waiting: list[Finding] | None = []
        self._rules: list[Rule] = []
        self._before_runs: list[Rule] = []
        self._after_runs: list[Rule] = []
        self._fetchable: set[int] = set()
        for kind in kinds:
            try:
                if model.job.mode in kind.modes:
                    self._rules.append(kind())
                    self._rules[-1]._receive = self._receive
            except Exception as error:
                self._warn(kind.kind, error)
        self._call_all("look", model)
        self._choose_for_runs()

    @property
    def active(self) -> list[Rule]:
        """The rules that have not been switched off."""
        return self._rules

    def begin(self) -> None:
        ending = contextlib.ExitStack()
        ending.callback(self._stop_waiting)  # The session may fail to start.
        job = current_job()  # On a strategy's threads, a model_fn is not told whose it is.
        self._training = job.training
        job.events.during(ending)
        self._call_all("begin")

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._stop_waiting()
        self._call_all("after_create_session", session, coord)

    def before_run(self, run_context: tf.train.SessionRunContext) -> tf.train.SessionRunArgs | None:
        fetches = {}
        for rule in self._before_runs:
            try:
                request = rule.before_run(run_context)
                if request is not None and request.fetches is not None:
                    self._require_fetchable(request.fetches, run_context.session.graph)
                    fetches[id(rule)] = request.fetches
            except Exception as error:
                self._switch_off(rule, error)
        return tf.train.SessionRunArgs(fetches) if fetches else None

    def after_run(
        self, run_context: tf.train.SessionRunContext, run_values: tf.train.SessionRunValues
    ) -> None:
        for rule in self._after_runs:
            results = run_values.results or {}
            self.call(
                rule, "after_run", run_context, run_values._replace(results=results.get(id(rule)))
            )

    def end(self, session: tf.Session) -> None:
        self._call_all("end", session)

    def _require_fetchable(self, fetches: Any, graph: tf.Graph) -> None:
        """A fetch that the session refuses would fail the job's own run."""
        for fetch in tf.nest.flatten(fetches):
            if id(fetch) not in self._fetchable and not isinstance(fetch, Tap):
                element = graph.as_graph_element(fetch)
                if not graph.is_fetchable(element):
                    raise ValueError(f'"{element.name}" is inside a loop or a conditional.')
                if element is fetch:  # The graph keeps it alive, so its id is not reused.
                    self._fetchable.add(id(fetch))

    def _receive(self, finding: Finding) -> None:
        if self._waiting is None:
            self._training.add_finding(finding)
        else:
            self._waiting.append(finding)

    def _stop_waiting(self) -> None:
        waiting, self._waiting = self._waiting or [], None
        for finding in waiting:
            self._receive(finding)

    def _call_all(self, method: str, *arguments: Any) -> None:
        for rule in self._rules:
            self.call(rule, method, *arguments)

    def call(self, rule: Rule, method: str, *arguments: Any) -> Any:
        """The result of a rule's method. If that raises, the rule is switched off."""
        try:
            return getattr(rule, method)(*arguments)
        except Exception as error:
            self._switch_off(rule, error)

    def _switch_off(self, rule: Rule, error: Exception) -> None:
        self._rules = [each for each in self._rules if each is not rule]
        self._choose_for_runs()
        self._warn(rule.kind, error)

    def _choose_for_runs(self) -> None:
        self._before_runs = [r for r in self._rules if type(r).before_run is not Rule.before_run]
        self._after_runs = [r for r in self._rules if type(r).after_run is not Rule.after_run]

    def _warn(self, kind: str, error: Exception) -> None:
        self._training.once.warn(
            f'The rule for "{kind}" is switched off, and the job goes on. It raised '
            f"{type(error).__name__}: {error}",
            topic=f"rule/{kind}",
        )
