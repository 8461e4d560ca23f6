"""How long a task's steps have lately taken, to compare with its peers' at the same moments."""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple

from tfhooks.core.budget import COMPUTE, HOOKS, INPUT, OTHER, STARTUP, by_part

STEP_PARTS = (INPUT, COMPUTE, HOOKS, OTHER)  # The parts of the budget that every step has.

# TensorFlow gives these to the chief alone. The first calls the session after every step.
_CHIEFS = {f"{HOOKS}/{name}Hook" for name in ("CheckpointSaver", "SummarySaver", "StepCounter")}
_SPANS = 16
_SHORTEST_SECS, _LONGEST_SECS = 0.25, 30.0


class Span(NamedTuple):
    """Some runs in a row, between two Unix times. The other fields are the seconds of a mean run.

    None counts an evaluation, or the saves and summaries that are a chief's duty. `whole` includes
    the wait for other tasks, and the four parts do not.
    """

    began_at: float
    ended_at: float
    runs: float
    whole: float
    input: float
    compute: float
    hooks: float
    other: float


class Pace:
    """Keeps the last spans. They grow longer as the task goes on, up to eight minutes in all."""

    def __init__(self, read_budget: Callable[[], Mapping[str, float]]) -> None:
        self.spans: tuple[Span, ...] = ()  # Any thread may read it.
        self._read_budget, self._age = read_budget, 0.0
        self.start()

    def start(self) -> None:
        """Begins a session."""
        self._began_at: float | None = None

    def note_run(self, now: float, own_secs: float | None = None) -> None:
        """`own_secs` is for a run that waits for other tasks: how long it took until that wait."""
        if self._began_at is None:
            self._begin_span(now)
            return
        self._runs += 1
        self._own_secs += own_secs or 0.0
        if now - self._began_at < min(max(self._age / _SPANS, _SHORTEST_SECS), _LONGEST_SECS):
            return
        began_at, before = self._began_at, self._reading
        runs, own_total = self._runs, self._own_secs
        self._begin_span(now)
        secs = {part: max(self._reading[part] - before[part], 0.0) / runs for part in before}
        whole = sum(secs[part] for part in STEP_PARTS)
        if own_secs is not None:
            secs[COMPUTE] = max(own_total / runs - secs[INPUT], 0.0)
        if secs[STARTUP] < whole / 10:  # Otherwise one of the runs compiled.
            span = Span(began_at, now, runs, whole, *(secs[part] for part in STEP_PARTS))
            self.spans, self._age = (*self.spans[1 - _SPANS :], span), self._age + now - began_at

    def _begin_span(self, now: float) -> None:
        secs = {name: each for name, each in self._read_budget().items() if name not in _CHIEFS}
        self._began_at, self._reading = now, by_part(secs)
        self._runs, self._own_secs = 0, 0.0
