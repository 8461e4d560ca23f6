"""The job: what a session is for, which TensorFlow tells neither a `model_fn` nor a hook."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import traceback
import weakref
from typing import Any, Callable, ContextManager, Iterable, NamedTuple, Sequence, TypeVar

import tensorflow.compat.v1 as tf
from tensorflow.python.distribute import collective_all_reduce_strategy as collective
from tensorflow.python.tpu import preempted_hook
from tensorflow.python.training import monitored_session, sync_replicas_optimizer

from tfhooks.compat.estimator import is_tpu_estimator
from tfhooks.compat.session import quick_reader
from tfhooks.core.budget import STARTUP, TimeBudget, timed_method
from tfhooks.core.cluster import Rank, this_rank
from tfhooks.core.log import Once
from tfhooks.core.patching import patched

TRAIN, EVAL, PREDICT = "train", "eval", "infer"  # Estimator's `ModeKeys`.
Shared = TypeVar("Shared")

_SYNC_HOOK = sync_replicas_optimizer._SyncReplicasOptimizerHook
_JOB = ("tfhooks_job",)  # A graph's collection is not exported if its key is not a string.
_SESSIONS = "tensorflow.python.training.monitored_session"
_ESTIMATORS = "tensorflow_estimator.python.estimator.estimator"
_EXECUTORS = "tensorflow_estimator.python.estimator.training"
_METHODS = [
    ("create", _SESSIONS, "_MonitoredSession.__init__"),
    ("in_session", _SESSIONS, "_HookedSession.run"),
    ("in_session", _SESSIONS, "_MonitoredSession._close_internal"),
    ("model_fn", _ESTIMATORS, "Estimator._call_model_fn"),
    (TRAIN, _ESTIMATORS, "Estimator._train_with_estimator_spec"),
    (EVAL, _ESTIMATORS, "Estimator._evaluate_run"),
    (PREDICT, _ESTIMATORS, "Estimator.predict"),
    ("executor", _EXECUTORS, "_TrainingExecutor.run"),
    ("evaluator", _EXECUTORS, "_TrainingExecutor._execute_evaluator_once"),
]


class Tpu(NamedTuple):
    cores: int
    has_broadcast_input: bool
    is_remote: bool
    host_call_every_n_steps: int


class Job:
    """One object for a `model_fn`'s call and the session that follows. Get it with `current_job`.

    Attributes:
        estimator: None in a hand-written loop.
        mode: `TRAIN`, `EVAL` or `PREDICT`.
        tpu: None unless each run is a loop on a TPU.
        global_batch: The examples of one pass of the train op, as a TPUEstimator was told.
        rank: This process's place in a cluster.
        peers: How many processes take each step together, this one included.
        model_dir: Where checkpoints go, if anywhere.
        spec: The `EstimatorSpec` of a training, once its session is being set up.
        hooks: All hooks of that session.
        budget: Where its time has gone. A job that trains in rounds is given the one before.
        once: For what is said once in a job. It is handed on in the same way.
    """

    def __init__(self, estimator: Any = None, mode: str = TRAIN) -> None:
        self.estimator: Any = None
        self.mode = mode
        self.tpu: Tpu | None = None
        self.global_batch: int | None = None
        self.rank: Rank = this_rank()
        self.peers = self.rank.size * workers_in_lockstep()
        self.model_dir: str | None = None
        self.total_steps: int | None = None  # Where a job ends of which this is one round.
        self.spec: Any = None
        self.hooks: Sequence[Any] = ()
        self.budget, self.once = TimeBudget(), Once()
        self.results: dict[str, tf.Tensor] = {}  # Of an evaluation, so far.
        self.evaluation_name = ""
        self.times_hooks = False  # Whether the budget has each hook's time. Set it in `begin`.
        self._shared: dict[Any, Any] = {}
        self.is_nested = False  # Whether another session waits for this one.
        self.evaluation_hooks: Sequence[Any] = ()  # Under `tf.estimator.train_and_evaluate`.
        self._evaluator_listener = self._loop_length = None
        self._waiting: list[ContextManager[Any]] | None = None
        self._entered = contextlib.ExitStack()
        self._belong_to(estimator)

    @property
    def savers(self) -> list[Any]:
        return [hook for hook in self.hooks if isinstance(hook, tf.train.CheckpointSaverHook)]

    @property
    def last_step(self) -> int | None:
        """Where `steps` or `max_steps` ends training. Ask once the session has been created."""
        steps = [h._last_step for h in self.hooks if isinstance(h, tf.train.StopAtStepHook)]
        steps += [getattr(hook, "_final_step", None) for hook in self.hooks if self.tpu]
        return min((int(step) for step in steps if step is not None), default=None)

    @property
    def runs_a_step(self) -> int | None:
        """With parameter servers, how many workers' runs make one global step. Otherwise None."""
        if not self.estimator or self.estimator.config.num_worker_replicas <= 1 or self.peers > 1:
            return None
        optimizers = [hook._sync_optimizer for hook in self.hooks if isinstance(hook, _SYNC_HOOK)]
        return optimizers[0]._replicas_to_aggregate if optimizers else 1

    @property
    def final_results(self) -> dict[str, Any] | None:
        """What `evaluate` will return, once its session has come to its end."""
        hooks = [hook for hook in self.hooks if isinstance(hook, tf.train.FinalOpsHook)]
        return hooks[-1].final_ops_values if hooks else None

    def save_checkpoint(self, session: tf.Session, step: int) -> None:
        """Saves this step if it is not saved yet, with no listener's `after_save`."""
        for saver in self.savers:
            if saver._timer.last_triggered_step() != step:
                with patched(*((each, "after_save", lambda *_: None) for each in saver._listeners)):
                    saver._save(session, step)

    def shared(self, make: Callable[[Job], Shared]) -> Shared:
        """The one `make(job)` that all hooks of this job use."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return self._shared[make]

    def run_length_reader(self, session: tf.Session) -> Callable[[], int]:
        """A function that says, in `before_run`, how many steps the run will take.

        On a TPU it is right for a last, short loop and for `iterations_per_loop="60s"` too.
        """
        if self._loop_length is None:
            return lambda: 1
        read = quick_reader(session, self._loop_length)
        return lambda: max(int(read()[0]), 1)

    def during(self, context: ContextManager[Any]) -> None:
        """Enters `context` once all hooks have begun, and leaves it however the job ends.

        That includes the time in which a lost worker's session is being replaced.
        """
        if self._waiting is None:
            self._entered.enter_context(context)
        else:
            self._waiting.append(context)

    def disable_preemption_poller(self) -> None:
        """TPUEstimator's poller answers a preemption with `os._exit(1)`, and flushes nothing."""
        for hook in self.hooks:
            if isinstance(hook, preempted_hook.CloudTPUPreemptedHook):
                hook.after_create_session = hook.end = lambda *args, **kwargs: None

    def disable_ctrl_c_reset(self) -> None:
        """TPUEstimator gives SIGINT its default action before each loop, which flushes nothing."""
        for hook in self.hooks:
            if self.tpu and hasattr(hook, "_signal_fn"):
                hook.before_run = lambda run_context: None

    def add_to_feeds(self, infeed: Callable[..., Any], outfeed: Callable[..., Any]) -> bool:
        """TPUEstimator's two threads also fetch what these make of their ops.

        The outfeed's makes a run a step. Returns whether the infeed's does, or only one a loop.
        """
        [hook] = [each for each in self.hooks if hasattr(each, "_run_infeed_loop_on_coordinator")]
        hook._enqueue_ops = [hook._enqueue_ops, infeed(tf.nest.flatten(hook._enqueue_ops))]
        hook._dequeue_ops = [hook._dequeue_ops, outfeed(tf.nest.flatten(hook._dequeue_ops))]
        return hook._run_infeed_loop_on_coordinator

    def end_evaluator_when(self, topic: str, make: Callable[[], Callable[[], bool]]) -> None:
        """In an "evaluator" task, makes `train_and_evaluate` return once `make()`'s result holds.

        That is asked after each evaluation, and after each look for a checkpoint. Every
        evaluation may bring new hooks, so only the first call for a topic counts.
        """
        listener: Any = self._evaluator_listener
        if listener is not None and topic not in vars(listener).setdefault("_topics", set()):
            listener._topics.add(topic)
            goes_on, condition = listener.after_eval, make()
            listener.after_eval = lambda result: goes_on(result) and not condition()

    def _belong_to(self, estimator: Any) -> None:
        if estimator is None or self.estimator is not None:
            return
        self.estimator, self.model_dir = estimator, estimator.model_dir
        if is_tpu_estimator(estimator):
            with estimator._ctx.with_mode(self.mode) as context:
                self._read_tpu_context(context)

    def _read_tpu_context(self, context: Any) -> None:
        self.global_batch = context.global_batch_size
        if not context._is_running_on_cpu(is_export_mode=False):
            every = context.config.tpu_config.experimental_host_call_every_n_steps
            is_remote = context._get_master_address() not in (None, "", "local")
            self.tpu = Tpu(
                context.num_replicas,
                context.is_input_broadcast_with_iterators(),
                is_remote,
                every if self.mode == TRAIN else 1,
            )

    def _join_session(self, session: Any, calls: list[tuple[str, dict[str, Any]]]) -> None:
        """`calls` are those around the `MonitoredSession`'s constructor, which begins the hooks."""
        outer = dict(reversed(calls))
        self.hooks, self.is_nested = list(session._hooks), "in_session" in outer
        if self.estimator is not None:
            self.spec = calls[0][1]["estimator_spec"] if self.mode == TRAIN else None
        if self.estimator is not None and self.mode == EVAL:
            self.results = calls[0][1]["eval_dict"]
            self.evaluation_name = calls[0][1]["output_dir"][len(self.estimator.eval_dir()) + 1 :]
        if "executor" in outer:
            self.evaluation_hooks = outer["executor"]["self"]._eval_spec.hooks
        self._evaluator_listener = outer.get("evaluator", {}).get("continuous_eval_listener")
        self.model_dir = self.savers[0]._checkpoint_dir if self.savers else self.model_dir
        for variable in tf.get_collection("tpu_estimator_iterations_per_loop"):
            self._loop_length = tf.convert_to_tensor(variable)
        self._follow(session)

    def _follow(self, session: Any) -> None:
        """Arranges for `during`. TensorFlow calls no hook when a session fails to start."""
        end = weakref.finalize(session, self._entered.close)  # Some sessions are never closed.
        end.atexit = False
        self._waiting = []

        def create(create_session: Callable[[], Any]) -> Any:
            try:
                waiting, self._waiting = self._waiting or [], None
                for context in waiting:
                    self.during(context)
                return create_session()
            except monitored_session._PREEMPTION_ERRORS:
                raise  # It will be tried again.
            except BaseException:
                end()
                raise

        def make_creator(**kwargs: Any) -> Any:
            if self.times_hooks:
                hooks = [_TimedHook(hook, self.budget) for hook in kwargs["hooks"]]
                kwargs["hooks"] = reference()._hooks = hooks
            creator = kind._CoordinatedSessionCreator(**kwargs)
            creator.create_session = functools.partial(create, creator.create_session)
            return creator

        def close(*args: Any) -> None:
            # Like opening a session, closing one can take seconds.
            self.budget.set_default(STARTUP)
            try:
                kind._close_internal(reference(), *args)
            finally:
                end()

        kind = type(session)
        reference: Any = weakref.ref(session)
        session._CoordinatedSessionCreator, session._close_internal = make_creator, close


class _TimedHook:
    """Stands in for a hook that has begun. Its part in creating a session counts as start-up."""

    def __init__(self, hook: Any, budget: TimeBudget) -> None:
        self.after_create_session = hook.after_create_session
        for name in ("before_run", "after_run", "end"):
            setattr(self, name, timed_method(budget, hook, name, tf.train.SessionRunHook))


def current_job(estimator: Any = None, mode: str | None = None) -> Job:
    """The job that is calling a `model_fn` or a hook's `begin`.

    Whoever knows the Estimator or the mode passes it in. A strategy calls `model_fn` on
    threads of its own, where the call stack does not show it.
    """
    calls = tensorflow_calls()
    session = calls.pop(0)[1]["self"] if calls and calls[0][0] == "create" else None
    if hasattr(session, "_tfhooks_job"):
        return session._tfhooks_job  # type: ignore[union-attr]
    name, variables = calls[0] if calls else ("", {})
    is_known = mode is not None
    mode = mode or (EVAL if tf.get_collection(tf.GraphKeys.EVAL_STEP) else TRAIN)
    if session is not None and name in (TRAIN, EVAL, PREDICT):
        estimator, mode = variables["self"], name
    elif session is None and name == "model_fn":
        estimator, mode = variables["self"], variables["mode"]

    # An Estimator builds a new graph for each session, so the graph can carry its job.
    jobs = tf.get_collection_ref(_JOB) if estimator or session is None else []
    job = jobs[0] if jobs else Job(mode=str(mode))
    job._belong_to(estimator)
    if (estimator or is_known) and not jobs:
        jobs.append(job)
    if session is not None:
        job._join_session(session, calls)
        session._tfhooks_job = job
    return job


def tensorflow_calls(
    methods: Iterable[tuple[str, str, str]] = _METHODS,
) -> list[tuple[str, dict[str, Any]]]:
    """The calls of `methods` that this thread is in, innermost first, with their locals.

    This is the only place where tfhooks looks for its job on the call stack. It goes by code
    objects, so no class or function of the user's can be mistaken for TensorFlow's.
    """
    loaded = [
        (name, operator.attrgetter(path)(sys.modules[module]))
        for name, module, path in methods
        if module in sys.modules
    ]
    names = {id(inspect.unwrap(method).__code__): name for name, method in loaded}
    return [
        (names[id(frame.f_code)], frame.f_locals)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if id(frame.f_code) in names
    ]


def workers_in_lockstep() -> int:
    """How many processes take each step together under `MultiWorkerMirroredStrategy`."""
    extended = tf.distribute.get_strategy().extended
    is_collective = isinstance(extended, collective.CollectiveAllReduceExtended)
    return extended._num_workers if is_collective else 1


def running_eval_spec() -> Any:
    """The `EvalSpec` of the `tf.estimator.train_and_evaluate` that is calling, or None."""
    executor = dict(tensorflow_calls()).get("executor")
    return executor and executor["self"]._eval_spec
