"""What hooks need from a session beyond its public interface."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import weakref
from typing import Any, Callable, ContextManager, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.client import session as session_lib
from tensorflow.python.distribute import collective_all_reduce_strategy as collective
from tensorflow.python.training import monitored_session

from tfhooks.core.patching import Listeners, patched

# After one of these, a `MonitoredSession` opens a new session and goes on.
ERRORS_OF_A_LOSS = monitored_session._PREEMPTION_ERRORS

_readers: weakref.WeakValueDictionary[tuple[int, str], Any] = weakref.WeakValueDictionary()


class IdleHook(tf.train.SessionRunHook):
    def __init__(self) -> None:
        """The inherited one logs a deprecation warning."""


def follow(monitored: Any, events: Any, on_closing: Callable[[], None]) -> None:
    """Tells `events` how a `MonitoredSession` fares. Call it while that session's hooks begin.

    TensorFlow itself calls no hook when a session fails to start, or ends with an error.
    """
    kind = type(monitored)
    reference: Any = weakref.ref(monitored)
    end = weakref.finalize(monitored, events.on_ended)  # Some sessions are never closed.
    end.atexit = False

    def make_creator(**kwargs: Any) -> Any:
        kwargs["hooks"] = reference()._hooks = events.hooks_to_run(kwargs["hooks"])
        creator = kind._CoordinatedSessionCreator(**kwargs)
        creator.create_session = functools.partial(create, creator, creator.create_session)
        return creator

    def create(creator: Any, create_session: Callable[[], Any]) -> Any:
        try:
            events.on_creating()
            session = create_session()
            events.on_created(creator.tf_sess, creator.coord)
            return session
        except ERRORS_OF_A_LOSS:
            raise  # TensorFlow tries again.
        except BaseException:
            end()
            raise

    def close(*args: Any) -> None:
        on_closing()
        try:
            kind._close_internal(reference(), *args)
        finally:
            end()

    monitored._CoordinatedSessionCreator, monitored._close_internal = make_creator, close


def workers_in_lockstep() -> int:
    """How many processes take each step together under `MultiWorkerMirroredStrategy`."""
    extended = tf.distribute.get_strategy().extended
    is_collective = isinstance(extended, collective.CollectiveAllReduceExtended)
    return extended._num_workers if is_collective else 1


def when_session_closes(coord: tf.train.Coordinator, callback: Callable[[], None]) -> None:
    """Calls back on the training thread as the session closes, while it can still run ops.

    `end` is skipped after an error, after Ctrl-C and when a lost worker's session is replaced,
    but the coordinator is always joined. An error from `callback` reaches the job's caller.
    """
    join = coord.join

    def call_back_and_join(*args: Any, **kwargs: Any) -> None:
        try:
            callback()
        finally:
            join(*args, **kwargs)

    coord.join = call_back_and_join


def quick_reader(session: tf.Session, tensor: tf.Tensor) -> Callable[[], Sequence[Any]]:
    """A function that returns `[value of tensor]`, at half the cost of one more fetch.

    Making one copies the whole graph, so all who ask for the same tensor share a reader.
    """
    key = id(session), tensor.name  # A reader holds its session, whose id is thus not reused.
    reader = _readers.get(key)
    if reader is None:
        options = config_pb2.CallableOptions(fetch=[tensor.name])
        if not session.sess_str:
            options.run_options.inter_op_thread_pool = -1  # Stay on the calling thread.
        reader = _readers[key] = session._make_callable_from_options(options)
    return reader


class Tap:
    """A fetch that calls `receive([value, ...])` as soon as the run has computed `fetches`.

    That is before any hook's `after_run`: before a checkpoint is saved, and before Estimator's
    `NanTensorHook` can raise. An error from `receive` is raised by the run. Make it in `begin`.
    """

    def __init__(self, fetches: Sequence[Any], receive: Callable[[list[Any]], None]) -> None:
        _teach_sessions_to_fetch_taps()
        # A session calls back only for a fetch that expands to at least one op.
        self.fetches = list(fetches) or [tf.no_op("tfhooks_tap")]
        self.expansion = self.fetches, receive


@functools.lru_cache(maxsize=None)
def _teach_sessions_to_fetch_taps() -> None:
    session_lib.register_session_run_conversion_functions(Tap, operator.attrgetter("expansion"))


def config_of(session: tf.Session) -> tf.ConfigProto:
    """A copy of the configuration that the session was opened with."""
    config = tf.ConfigProto()
    config.CopyFrom(session._config)
    return config


def watching_fetches(session: tf.Session, see: Callable[..., None]) -> ContextManager[None]:
    """A context in which `see` gets the ops and the tensors of each run, on that run's thread."""
    run = session._do_run

    def watched(handle: Any, ops: list[Any], tensors: list[Any], *rest: Any) -> Any:
        see(ops, tensors)
        return run(handle, ops, tensors, *rest)

    return patched((session, "_do_run", watched))


def fetching_one_more(
    session: tf.Session,
    choose: Callable[[list[Any]], tf.Tensor | None],
    receive: Callable[[Any], None],
) -> ContextManager[None]:
    """A context in which each run also fetches the tensor that `choose(its fetches)` may return.

    `receive` gets the value before any `Tap` is called back.
    """
    run = session._do_run

    def extended(handle: Any, ops: list[Any], tensors: list[Any], *rest: Any) -> Any:
        extra = choose(ops + tensors) if handle is None else None  # A partial run's are fixed.
        if extra is None:
            return run(handle, ops, tensors, *rest)
        *values, last = run(handle, ops, [*tensors, extra], *rest)
        receive(last)
        return values

    return patched((session, "_do_run", extended))


Observer = Callable[[str, Any], ContextManager[Any]]
_HOOKS = "tensorflow.python.training.basic_session_run_hooks"
_ESTIMATORS = "tensorflow_estimator.python.estimator.estimator"
_ACTIVITIES = [
    ("checkpoint", _HOOKS, "CheckpointSaverHook", "_save"),
    ("checkpoint", _HOOKS, "CheckpointSaverHook", "end"),
    ("save", "tensorflow.python.training.saver", "Saver", "save"),
    ("evaluation", _ESTIMATORS, "Estimator", "_actual_eval"),
    ("export", _ESTIMATORS, "Estimator", "_export_all_saved_models"),
]


def observing(observer: Observer) -> ContextManager[None]:
    """A context in which what may interrupt training runs inside `observer(activity, argument)`.

    The activities are a "save" by any `Saver`, a "checkpoint" of a hook with its listeners, an
    "evaluation" and an "export". They are reported from any thread and of any job. The argument
    of the first two is their session.
    """
    return _observers.including(observer)


def _make_observable() -> ContextManager[None]:
    methods = [
        (activity, getattr(sys.modules[module], owner), name)
        for activity, module, owner, name in _ACTIVITIES
        if module in sys.modules
    ]
    return patched(*((kind, n, _observable(what, getattr(kind, n))) for what, kind, n in methods))


_observers = Listeners(_make_observable)


def _observable(activity: str, real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def method(owner: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for observer in _observers.all:
                stack.enter_context(observer(activity, args[0] if args else kwargs.get("sess")))
            return real(owner, *args, **kwargs)

    return method
