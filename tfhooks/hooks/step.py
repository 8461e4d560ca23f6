"""The global step between runs, without a round trip at each step."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import TRAIN
from tfhooks.compat.session import fetching_one_more, quick_reader
from tfhooks.graph.train_op import find_train_ops, global_step_variable
from tfhooks.graph.updates import TrainingRuns, trains
from tfhooks.host_call.tensors import read
from tfhooks.job.job import Job


class GlobalStep:
    """Reads the step for all hooks of a job. Get it with `job.shared`.

    In a session of this process, a call costs less than a fetch. With a master, each call crosses
    the network. So once a hook has asked between two steps, each run that trains fetches the step.
    """

    def __init__(self, job: Job) -> None:
        variable = global_step_variable()
        self._tensor, self._stands_still = tf.convert_to_tensor(variable), job.mode != TRAIN
        self._thread, self._trains = threading.get_ident(), functools.lru_cache(None)(trains)
        self._session: tf.Session | None = None
        self._attached = contextlib.ExitStack()
        job.events.during(self._attached)
        self._training_runs: TrainingRuns | None = None
        train_op = job.spec.train_op if job.spec else None
        if job.estimator is None and job.mode == TRAIN:
            found = find_train_ops(job.hooks)
            train_op = found[0] if len(found) == 1 else None
        if train_op is not None and not job.tpu:  # A TPU's run is a whole loop.
            self._training_runs = TrainingRuns(train_op)
            with tf.name_scope("tfhooks"), tf.control_dependencies([tf.group(train_op)]):
                self._after_update = read(variable, tf.int64)

    def attach(self, session: tf.Session) -> None:
        """Each hook calls this as a session is created."""
        if session is self._session:
            return
        self._attached.close()
        self._attached.callback(self._let_go)
        self._session, self._ask = session, quick_reader(session, self._tensor)
        self._known: int | None = None
        self._has_trained = self._is_wanted = False
        if session.sess_str and self._training_runs is not None:
            self._attached.enter_context(fetching_one_more(session, self._fetch_for, self._receive))

    def after_last_run(self) -> int:
        if self._known is not None:
            return self._known
        step, self._is_wanted = self.now(), self._has_trained
        if self._stands_still and self._session is not None and self._session.sess_str:
            self._known = step
        return step

    def now(self) -> int:
        """Other workers may have moved the step since this one's last run."""
        return int(self._ask()[0])

    def _fetch_for(self, fetches: list[Any]) -> tf.Tensor | None:
        if self._training_runs is None or threading.get_ident() != self._thread:
            return None
        if self._training_runs.includes(fetches):
            self._known, self._has_trained = None, True
            return self._after_update if self._is_wanted else None
        if any(self._trains(getattr(each, "op", each)) for each in fetches):
            self._known = None
        return None

    def _receive(self, step: Any) -> None:
        self._known = int(step)

    def _let_go(self) -> None:
        """A closed session keeps its variables in memory for as long as anything holds it."""
        self._session = None
        del self._ask
