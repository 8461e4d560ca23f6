"""The facts of one session."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, Callable, Mapping, Sequence, TypeVar

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import EVAL, TRAIN, find_caller
from tfhooks.compat.hooks import folder_of, last_step_of, replicas_to_aggregate
from tfhooks.compat.session import quick_reader, workers_in_lockstep
from tfhooks.compat.tpu import Tpu, loop_length_variable, tpu_and_batch
from tfhooks.core.budget import TimeBudget
from tfhooks.core.cluster import Rank, count_workers, this_rank
from tfhooks.core.log import Once
from tfhooks.job.endings import follow_session
from tfhooks.job.events import Event, Events
from tfhooks.job.signals import records_written_on_sigterm
from tfhooks.job.training import Training, training_in

Shared = TypeVar("Shared")

_KNOWN = ("tfhooks_job",)  # A graph's collection is not exported if its key is not a string.


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """What a session is for. Get it with `current_job`.

    Attributes:
        estimator: None in a hand-written loop.
        mode: `TRAIN`, `EVAL` or `PREDICT`.
        tpu: None unless each run is a loop on a TPU.
        global_batch: The examples of one pass of the train op, as a TPUEstimator was told.
        rank: This process's place in a cluster.
        peers: How many processes take each step together, this one included.
        training: The owner of all that outlasts this session.
        budget: Where its time goes: the training's budget, or an evaluation's own.
        events: What happens in it.

    A hook's job also has these, which a `model_fn` cannot know yet:
        hooks: All hooks of the session.
        spec: The `EstimatorSpec` of a training.
        results: The tensors of an evaluation's results.
        checkpoint: The one that an evaluation or a prediction restores, if any.
        has_init_fn: Whether its `Scaffold` has one, which may set any variable.
        evaluation_name: The `name` that `evaluate` was given.
        is_nested: Whether another session waits for this one.
    """

    estimator: Any
    mode: str
    tpu: Tpu | None
    global_batch: int | None
    rank: Rank
    peers: int
    training: Training
    budget: TimeBudget
    events: Events
    hooks: Sequence[Any] = ()
    spec: Any = None
    results: Mapping[str, tf.Tensor] = dataclasses.field(default_factory=dict)
    checkpoint: str | None = None
    has_init_fn: bool = False
    evaluation_name: str = ""
    is_nested: bool = False
    _loop_length: tf.Tensor | None = None
    _shared: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @property
    def once(self) -> Once:
        """For what is said once about a model."""
        return self.training.once

    @property
    def savers(self) -> list[Any]:
        return _savers_in(self.hooks)

    @property
    def last_step(self) -> int | None:
        """Where `steps` or `max_steps` ends training. Ask once the session has been created."""
        return last_step_of(self.hooks)

    @property
    def runs_per_step(self) -> int | None:
        """With parameter servers, how many workers' runs make one global step. Otherwise None."""
        workers = self.estimator.config.num_worker_replicas if self.estimator else count_workers()
        if workers <= 1 or self.peers > 1:
            return None
        return replicas_to_aggregate(self.hooks)

    @property
    def final_results(self) -> dict[str, Any] | None:
        """What `evaluate` will return, once its session has come to its end."""
        hooks = [hook for hook in self.hooks if isinstance(hook, tf.train.FinalOpsHook)]
        return hooks[-1].final_ops_values if hooks else None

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


def job_of(
    estimator: Any = None, mode: str = TRAIN, model_dir: str | None = None, **facts: Any
) -> Job:
    """A job that no session follows, for questions about an Estimator."""
    savers = _savers_in(facts.get("hooks", ()))
    model_dir = (
        estimator.model_dir if estimator else model_dir or next(map(folder_of, savers), None)
    )
    training = training_in(model_dir)
    budget, rank = training.budget if mode == TRAIN else TimeBudget(), this_rank()
    tpu, batch = tpu_and_batch(estimator, mode)
    peers = rank.size * workers_in_lockstep()
    return Job(estimator, mode, tpu, batch, rank, peers, training, budget, Events(budget), **facts)


def current_job(
    estimator: Any = None, mode: str | None = None, model_dir: str | None = None
) -> Job:
    """The job that is calling a `model_fn` or a hook's `begin`. A session's hooks share one.

    Whoever knows the Estimator, the mode or the folder says so. A strategy calls `model_fn` on
    threads of its own, where the call stack does not show it.
    """
    caller = find_caller()
    session, estimator, mode = caller.session, caller.estimator or estimator, caller.mode or mode
    guess = EVAL if tf.get_collection(tf.GraphKeys.EVAL_STEP) else TRAIN
    if session is None:  # An Estimator builds a new graph for each job, so the graph can carry it.
        known = tf.get_collection_ref(_KNOWN)
        if mode is not None and not (known and known[0].estimator):
            known[:] = [job_of(estimator, mode)]
        return known[0] if known else job_of(None, guess)
    if not hasattr(session, "_tfhooks_job"):
        variable = loop_length_variable()
        length = None if variable is None else tf.convert_to_tensor(variable)
        session._tfhooks_job = job_of(
            estimator, mode or guess, model_dir, _loop_length=length, **caller.facts
        )
        session._tfhooks_job.events.follow(session)
    return session._tfhooks_job


def start_training(job: Job) -> None:
    """Has the training decide what this job is about to be. Use `job.shared`."""
    job.training.start()


def keep_status(job: Job) -> None:
    """Keeps this task's status, time and findings in `model_dir`. Use `job.shared`."""
    if job.mode == TRAIN:
        job.shared(start_training)
        job.shared(watch_for_sigterm)
    follow_session(job)


def keep_track(job: Job) -> None:
    """Has the training note this job's checkpoints for its next start. Use `job.shared`."""
    resume, ending = job.training.resume, contextlib.ExitStack()
    job.shared(start_training)
    resume.is_wanted = True
    resume.store()
    job.events.subscribe(Event.AFTER_SAVE, job.training.note_checkpoint)
    ending.callback(resume.store)
    job.events.during(ending)


def watch_for_sigterm(job: Job) -> None:
    """Has this job write its records on SIGTERM. Use `job.shared`."""
    job.events.during(records_written_on_sigterm())


def _savers_in(hooks: Sequence[Any]) -> list[Any]:
    return [hook for hook in hooks if isinstance(hook, tf.train.CheckpointSaverHook)]
