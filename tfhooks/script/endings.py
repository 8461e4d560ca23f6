"""Ties the status of a script's models to how the script fares."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from tfhooks.compat.estimator import before_train_and_evaluate
from tfhooks.core.cluster import is_chief
from tfhooks.job.endings import END_OF_INPUT, await_the_script, script_has_ended, turn_to
from tfhooks.job.signals import runs_ended_on_sigterm
from tfhooks.job.training import Training, training_in
from tfhooks.script.errors import TrainingFailed
from tfhooks.script.interceptor import Call, intercepting


class Endings:
    """A handler for `intercepting`. It sees the errors that come before any session, too.

    A child process may be a pool's worker, which outlives its models and is then terminated. So
    only in the first process do models end with the script.
    """

    def __init__(self, *, ends_with_script: bool) -> None:
        self._stack, self._hears_sigterm = contextlib.ExitStack(), False
        if ends_with_script:
            await_the_script()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._stack, intercepting(self), before_train_and_evaluate(self._join_the_cluster):
            yield

    def script_has_ended(self, error: BaseException | None) -> None:
        script_has_ended(error.args[0] if isinstance(error, TrainingFailed) else error)

    def train(self, call: Call) -> Any:
        training = self._turn_to(call.estimator)
        try:
            return call.proceed()
        except END_OF_INPUT:  # On a TPU, Estimator passes this on to the script.
            raise
        except Exception as error:  # The script may catch it, and go on with another model.
            training.run.status.note(error)
            if not training.run.status.is_running:
                training.run.end()
            raise

    def _join_the_cluster(self, estimator: Any) -> None:
        """A parameter server never calls the Estimator, and other tasks wait before they do."""
        if not is_chief():
            self._turn_to(estimator).run.begin()

    def _turn_to(self, estimator: Any) -> Training:
        if not self._hears_sigterm:
            self._hears_sigterm = True
            self._stack.enter_context(runs_ended_on_sigterm())
        training = training_in(estimator.model_dir)
        turn_to(training, estimator)
        return training
