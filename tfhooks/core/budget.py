"""Where a job's wall time goes."""

from __future__ import annotations

import bisect
import collections
import contextlib
import time
from typing import Any, Callable, Iterator, Mapping, Sequence

USUAL_PARTS = ("startup", "input", "compute", "checkpoint", "evaluation", "hooks", "other")
STARTUP, INPUT, COMPUTE, CHECKPOINT, EVALUATION, HOOKS, OTHER = USUAL_PARTS
PREDICTION, RECOVERY = "prediction", "recovery"  # These are reported only by a job that has them.
PARTS = (*USUAL_PARTS, PREDICTION, RECOVERY)

# Hooks are timed one by one, as "hooks/NAME". These two parts belong to no single hook.
HOST_CALL, WRITERS = "hooks/host_call", "hooks/writers"
AFTER_READING = "input/after reading"  # What an input_fn does to a batch once it has it.
PAUSES = (CHECKPOINT, EVALUATION)
ANOTHER_JOB = "another job"  # Time spent on another model, which `read` leaves out.


class TimeBudget:
    """Charges each moment of the training thread to one part: the innermost that it has entered."""

    def __init__(self) -> None:
        # How many saves and evaluations there have been.
        self.counts: collections.Counter[str] = collections.Counter()
        # By part, a sentence on what would shorten it in this very job.
        self.remedies: dict[str, str] = {}
        # The errors that mean that another task is lost, and whether one has just been raised.
        self.errors_of_a_loss: tuple[type[Exception], ...] = ()
        self.is_recovering = False
        self._secs: dict[str, float] = collections.defaultdict(float)
        self.part = STARTUP  # Any thread may read it. Setting it renames the part just entered.
        self._around: list[str] = []
        self._first_step: int | None = None
        self._since = time.perf_counter()

    def clear(self) -> None:
        """Forgets the time so far, which was an earlier model's."""
        self.read()
        self.counts.clear()
        self.remedies.clear()
        self._secs.clear()
        self._first_step = None

    @staticmethod
    def now() -> float:
        return time.perf_counter()

    def starts_at(self, step: int) -> None:
        """Notes the step at which a session starts. Steps are counted from the first such call."""
        if self._first_step is None:
            self._first_step = step

    def steps_until(self, step: int) -> int:
        return max(step - (step if self._first_step is None else self._first_step), 0)

    def enter(self, part: str) -> float:
        """Charges the time to `part` until `leave`. Both return the current time."""
        now = time.perf_counter()
        self._secs[self.part] += now - self._since
        self._around.append(self.part)
        self.part, self._since = part, now
        return now

    def leave(self) -> float:
        now = time.perf_counter()
        self._secs[self.part] += now - self._since
        self.part, self._since = self._around.pop(), now
        return now

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        self.enter(part)
        try:
            yield
        except self.errors_of_a_loss:
            self.note_a_loss()
            raise
        finally:
            self.leave()

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, between an `enter` and a `leave`.

        They are written out, because every step makes some twenty of these calls.
        """
        secs, around, clock = self._secs, self._around, time.perf_counter

        def call(*args: Any, **kwargs: Any) -> Any:
            now = clock()
            secs[self.part] += now - self._since
            around.append(self.part)
            self.part, self._since = part, now
            try:
                return function(*args, **kwargs)
            except self.errors_of_a_loss:
                self.note_a_loss()
                raise
            finally:
                now = clock()
                secs[self.part] += now - self._since
                self.part, self._since = around.pop(), now

        return call

    def note_a_loss(self) -> None:
        """The part just entered was a wait for a lost task, as is all until the next step."""
        self.part = RECOVERY
        self.set_default(RECOVERY)

    def set_default(self, part: str) -> None:
        """From now on, time outside any part goes to this one."""
        self.read()
        self.is_recovering = part == RECOVERY
        if self._around:
            self._around[0] = part
        else:
            self.part = part

    def add(self, secs: float, part: str) -> None:
        """Charges time that passed before the budget was made."""
        self._secs[part] += secs

    def move(self, secs: float, source: str, target: str) -> None:
        """Reassigns time that was measured inside a run, such as the wait for input."""
        secs = min(secs, self.read().get(source, 0.0)) if secs > self._secs[source] else secs
        self._secs[source] -= secs
        self._secs[target] += secs

    def read(self) -> dict[str, float]:
        """The seconds so far, with each hook's apart."""
        self.enter(self.part)
        self._around.pop()
        return {part: secs for part, secs in self._secs.items() if part != ANOTHER_JOB}


def by_part(secs: Mapping[str, float]) -> dict[str, float]:
    """Seconds under each of the usual parts, and under each other one that has any.

    >>> by_part({"compute": 5.0, "hooks/A": 1.0, "hooks/B": 2.0})["hooks"]
    3.0
    """
    totals = dict.fromkeys(PARTS, 0.0)
    for name, amount in secs.items():
        totals[name.partition("/")[0]] += amount
    return {part: each for part, each in totals.items() if each or part in USUAL_PARTS}


def by_hook(secs: Mapping[str, float]) -> dict[str, float]:
    """Seconds by the hook's class, the slowest first."""
    prefix = f"{HOOKS}/"
    hooks = {name[len(prefix) :]: each for name, each in secs.items() if name.startswith(prefix)}
    return dict(sorted(hooks.items(), key=lambda item: -item[1]))


def infeed_wait(began_at: float, fed_at: float, finished_at: Sequence[float]) -> float:
    """How long a TPU's cores waited in a loop whose last batch went in at `fed_at`.

    The steps that ended after that had their batches, and so show how long a step computes.

    >>> infeed_wait(0, 9, [4, 7, 10]), infeed_wait(0, 1.5, [1, 2, 3, 4])
    (7.0, 0.0)
    """
    if not finished_at:
        return 0.0
    done = bisect.bisect_right(finished_at, fed_at)
    if done >= len(finished_at) - 1:  # The cores had run out of batches.
        step_secs = max(finished_at[-1] - fed_at, 0.0)
        busy = len(finished_at) - 1
    else:
        step_secs = (finished_at[-1] - finished_at[done]) / (len(finished_at) - 1 - done)
        busy = done + 1
    return float(max(fed_at - began_at - busy * step_secs, 0.0))


def timed_method(budget: TimeBudget, hook: object, name: str, idle: type) -> Callable[..., Any]:
    """A hook's method, charged to its class unless it is the empty one that `idle` defines."""
    method = getattr(hook, name)
    if getattr(method, "__func__", None) is getattr(idle, name):
        return method
    return budget.timed(f"{HOOKS}/{getattr(hook, '_budget_name', type(hook).__name__)}", method)
