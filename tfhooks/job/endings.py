"""Keeps each model's status true, from its first session to the end of the process.

Under `tfhooks run` a model is running until the script ends or goes on to another model. Elsewhere
nobody says when that is, so the end of each training session counts as the model's, unless
`total_steps` says that more will follow.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import multiprocessing
import sys
from typing import TYPE_CHECKING, Any, Iterator

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import TRAIN
from tfhooks.compat.estimator import params_of
from tfhooks.core.budget import OTHER
from tfhooks.core.cluster import is_evaluator
from tfhooks.core.locks import in_forked_children
from tfhooks.core.outcome import Outcome, outcome_of
from tfhooks.core.secrets import note_secrets_in
from tfhooks.job.events import Event
from tfhooks.job.training import Training, all_trainings

if TYPE_CHECKING:
    from tfhooks.job.job import Job

END_OF_INPUT = (tf.errors.OutOfRangeError, StopIteration)


class _Process:
    current: Training | None = None  # The model that an error of the script is charged to.
    awaits_the_script = False


def _forget() -> None:
    _Process.current, _Process.awaits_the_script = None, False


in_forked_children(_forget)


def await_the_script() -> None:
    """Promises a call of `script_has_ended`."""
    _Process.awaits_the_script = True


def turn_to(training: Training, estimator: Any) -> None:
    """The process goes on with this model, so it is done with those that have no open session."""
    _Process.current = training
    note_secrets_in(params_of(estimator))
    for other in all_trainings():
        if other is not training and other.run.status.is_running and not other.run.is_training:
            other.run.end()


def follow_session(job: Job) -> None:
    training = job.training
    if job.mode == TRAIN or is_evaluator():
        turn_to(training, job.estimator)
        if job.mode == TRAIN:
            training.run.begin_round(job)
        else:
            training.run.begin()
        job.events.subscribe(Event.CREATED, lambda _: training.run.note_session())
    if not training.run.is_training:
        job.events.during(_stored_afterwards(job))


@contextlib.contextmanager
def _stored_afterwards(job: Job) -> Iterator[None]:
    run, trains = job.training.run, job.mode == TRAIN
    run.is_training = trains
    handled = sys.exc_info()[1]  # The script may train in an `except` block.
    yield
    job.training.budget.set_default(OTHER)
    run.take_reading()
    error = sys.exc_info()[1]
    if trains and run.status.was_signalled and run.step < (job.last_step or math.inf):
        run.status.note_stop()
    if trains and error is not handled and not isinstance(error, END_OF_INPUT):
        run.status.note(error)
    has_steps_left = run.status.is_well and run.step < run.total_steps
    goes_on = _Process.awaits_the_script or (has_steps_left and _exit_tells_the_ending())
    if trains and not goes_on:
        run.end()
    else:
        run.flush()
    run.is_training = False


def note_signal() -> None:
    """The script's own handler gets a SIGTERM. If training then ends early, it was stopped."""
    for training in all_trainings():
        training.run.status.was_signalled = True


def script_has_ended(error: BaseException | None) -> None:
    """`error` is what ended it. A thread of the script's may still be training."""
    outcome, current = outcome_of(error), _Process.current
    for training in all_trainings():
        run, is_current = training.run, training is current
        if run.status.is_running:
            is_affected = outcome is not Outcome.FINISHED or not run.is_training
        else:  # A signal cannot stop what is over, as when a pool ends its idle workers.
            is_affected = is_current and (outcome is Outcome.FAILED or not run.rounds)
        if is_affected:
            run.status.note(error)
            run.end()
    _forget()


@atexit.register
def _at_exit() -> None:
    """Python keeps an error that nothing caught."""
    script_has_ended(getattr(sys, "last_value", None) if _exit_tells_the_ending() else None)


def _exit_tells_the_ending() -> bool:
    """A prompt or a notebook goes on after an error, and a pool's worker skips `atexit`."""
    is_interactive = hasattr(sys, "ps1") or "IPython" in sys.modules
    return not is_interactive and multiprocessing.current_process().name == "MainProcess"
