"""What happens in a session. Whoever cares subscribes, and nothing else patches one."""

from __future__ import annotations

import collections
import contextlib
import enum
import threading
import weakref
from typing import Any, Callable, ContextManager, Iterator

import tensorflow.compat.v1 as tf

from tfhooks.compat.session import follow, observing, when_session_closes
from tfhooks.core.budget import CHECKPOINT, EVALUATION, STARTUP, TimeBudget, timed_method


class Event(enum.Enum):
    CREATED = "A session, which is the argument, is ready, and every hook has been told."
    BEFORE_STEP = "A run that trains is about to start. The job's `Clock` emits this and the next."
    AFTER_RUN = "The job's own run has returned, and no hook's `after_run` has been called yet."
    BEFORE_SAVE = "A checkpoint of this graph is about to be written. An error prevents that."
    AFTER_SAVE = "It has been written."
    PAUSED = "The steps wait for a save or an evaluation. Its part of the budget is the argument."
    RESUMED = "That pause is over."
    ROUND_ENDED = "The steps wait for an evaluation, for which a TPU's session would close."
    CLOSING = "A session is about to close, and can still run ops. Another may replace it."
    TOLD_TO_END = "The process is about to exit. This comes on another thread."


_open: weakref.WeakSet[Events] = weakref.WeakSet()


class Events:
    """The events of one `MonitoredSession`, and of the sessions that it opens in turn."""

    times_hooks = False  # A hook sets this in `begin` to have the budget charge each hook.

    def __init__(self, budget: TimeBudget) -> None:
        self._budget, self._graph = budget, tf.get_default_graph()
        self._thread = threading.get_ident()
        self._callbacks: dict[Event, list[Callable[..., Any]]] = collections.defaultdict(list)
        self._waiting: list[ContextManager[Any]] | None = None
        self._entered = contextlib.ExitStack()
        self._pauses: list[str] = []

    def subscribe(self, event: Event, callback: Callable[..., Any]) -> None:
        """Call it in a hook's `begin`. Callbacks are called in the order of their subscribing."""
        self._callbacks[event].append(callback)

    def during(self, context: ContextManager[Any]) -> None:
        """Enters `context` once all hooks have begun, and leaves it however the job ends.

        It stays entered while one session replaces another, as after a worker was lost.
        """
        if self._waiting is None:
            self._entered.enter_context(context)
        else:
            self._waiting.append(context)

    @property
    def is_paused(self) -> bool:
        return bool(self._pauses)

    @contextlib.contextmanager
    def pausing(self, part: str) -> Iterator[None]:
        """A context in which the steps wait. All that an evaluation saves or exports is its own."""
        if part in self._pauses or EVALUATION in self._pauses:
            yield
            return
        self._pauses.append(part)
        self._budget.counts[EVALUATION] += part == EVALUATION
        self.emit(Event.PAUSED, part)
        try:
            with self._budget.timing(part):
                yield
        finally:
            self._pauses.pop()
            self.emit(*((Event.PAUSED, self._pauses[-1]) if self._pauses else (Event.RESUMED,)))

    def follow(self, monitored: Any) -> None:
        """Call it once, while the hooks of this `MonitoredSession` begin."""
        self.during(observing(self._observe))
        self._waiting = []
        _open.add(self)
        # Like opening a session, closing one can take seconds.
        follow(monitored, self, on_closing=lambda: self._budget.set_default(STARTUP))

    # `compat.session.follow` calls the next four.

    def hooks_to_run(self, hooks: list[Any]) -> list[Any]:
        return [_TimedHook(hook, self._budget) for hook in hooks] if self.times_hooks else hooks

    def on_creating(self) -> None:
        waiting, self._waiting = self._waiting or [], None
        for context in waiting:
            self.during(context)

    def on_created(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        closing = contextlib.ExitStack()  # It calls the last first, and an error skips none.
        for callback in self._callbacks[Event.CLOSING]:
            closing.callback(callback)
        when_session_closes(coord, closing.close)
        self.emit(Event.CREATED, session)

    def on_ended(self) -> None:
        _open.discard(self)
        self._entered.close()

    def emit(self, event: Event, *arguments: Any) -> None:
        for callback in self._callbacks[event]:
            callback(*arguments)

    @contextlib.contextmanager
    def _observe(self, activity: str, session: Any) -> Iterator[None]:
        is_own_save = activity == "save" and getattr(session, "graph", None) is self._graph
        with contextlib.ExitStack() as stack:
            if threading.get_ident() == self._thread:
                self._budget.counts[CHECKPOINT] += is_own_save
                part = EVALUATION if activity == "evaluation" else CHECKPOINT
                stack.enter_context(self.pausing(part))
            if is_own_save:
                self.emit(Event.BEFORE_SAVE)
            yield
            if is_own_save:
                self.emit(Event.AFTER_SAVE)


class _TimedHook:
    """Stands in for a hook that has begun. Its part in creating a session counts as start-up."""

    def __init__(self, hook: Any, budget: TimeBudget) -> None:
        self.after_create_session = hook.after_create_session
        for name in ("before_run", "after_run", "end"):
            setattr(self, name, timed_method(budget, hook, name, tf.train.SessionRunHook))


def tell_all_to_end() -> None:
    for events in list(_open):
        for callback in events._callbacks[Event.TOLD_TO_END]:
            with contextlib.suppress(Exception):
                callback()
