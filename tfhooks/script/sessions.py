"""What `tfhooks run` adds to a `MonitoredTrainingSession` that the script makes itself."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Callable, Iterator, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import TRAIN, own_training_session
from tfhooks.compat.graphs import keeping_later_seeds
from tfhooks.core.cluster import Place, placed
from tfhooks.core.log import logger
from tfhooks.core.patching import patched
from tfhooks.graph.train_op import noting_what_is_differentiated
from tfhooks.job.events import Events
from tfhooks.job.job import Job, current_job, job_of, watch_for_sigterm
from tfhooks.job.training import Training
from tfhooks.report.status import RUNNING
from tfhooks.report.tasks import read_chief


class Sessions:
    """Adds `hooks_for(job, the script's hooks)` to each such session.

    Attributes:
        trainings: Those that were watched. One with no `checkpoint_dir` is known nowhere else.
        why_unwatched: What to say if the script's sessions were all left alone.
    """

    def __init__(self, hooks_for: Callable[[Job, Sequence[Any]], list[Any]]) -> None:
        self._hooks_for = hooks_for
        self._servers: dict[str, tf.train.ServerDef] = {}
        self._stack = contextlib.ExitStack()
        self.start_afresh()

    def start_afresh(self) -> None:
        self._events: weakref.WeakSet[Events] = weakref.WeakSet()
        self.trainings: list[Training] = []
        self.why_unwatched: str | None = None

    @property
    def has_seen_one(self) -> bool:
        return bool(self.trainings or self.why_unwatched)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        make_session, make_server = tf.train.MonitoredSession.__init__, tf.train.Server.__init__

        @functools.wraps(make_session)
        def session(made: Any, *args: Any, **kwargs: Any) -> None:
            given = own_training_session()
            if given is not None and "hooks" in kwargs:
                kwargs["hooks"] = self._with_ours(kwargs["hooks"], given)
            make_session(made, *args, **kwargs)

        @functools.wraps(make_server)
        def server(made: Any, *args: Any, **kwargs: Any) -> None:
            make_server(made, *args, **kwargs)
            self._servers[tf.compat.as_str(made.target)] = made.server_def

        with self._stack, noting_what_is_differentiated(), patched(
            (tf.train.MonitoredSession, "__init__", session), (tf.train.Server, "__init__", server)
        ):
            yield

    def leave_open_ones(self) -> None:
        """A script need not close its session. Its last records and its status are stored now."""
        for events in list(self._events):
            events.on_ended()

    def _with_ours(self, own: Sequence[Any], given: dict[str, Any]) -> Sequence[Any]:
        if tf.executing_eagerly() or tf.get_default_graph().finalized:
            self.why_unwatched = "Its graph was final, so no op could be added to it."
            return own
        try:
            if tf.train.get_global_step() is None:
                self.why_unwatched = "It needs a global step: give one to minimize()."
                return own
            self._take_a_place(tf.compat.as_str(given["master"] or ""), bool(given["is_chief"]))
            job = job_of(None, TRAIN, given["checkpoint_dir"], hooks=tuple(own))
            if _is_beside_a_training(job):
                job = job_of(None, TRAIN)
            with keeping_later_seeds():  # The script's hooks may yet make random ops.
                ours = self._hooks_for(job, own)
        except Exception as error:  # A script that works without tfhooks must also work with it.
            self.why_unwatched = f"To watch it failed with {type(error).__name__}: {error}"
            logger.warning("The job goes on unwatched. %s", self.why_unwatched)
            return own
        if not ours:
            self.why_unwatched = (
                "No op outside a loop moves the global step: give that to minimize()."
            )
            return own
        return [_First(job.training.model_dir, self._note), *own, *ours]

    def _take_a_place(self, master: str, is_chief: bool) -> None:
        """Such scripts often take their place in a cluster from flags, and have no TF_CONFIG."""
        server = self._servers.get(master)
        if server is None and len(self._servers) == 1:
            [server] = self._servers.values()
        jobs = {job.name: len(job.tasks) for job in server.cluster.job} if server else {}
        if server is not None and sum(jobs.values()) > 1:
            place = Place(jobs, f"{server.job_name}:{server.task_index}", is_chief)
        elif not is_chief:
            place = Place({"worker": 2}, f"worker:{master.rpartition('/')[2]}", False)
        else:
            return
        self._stack.enter_context(placed(place))

    def _note(self, job: Job) -> None:
        self._events.add(job.events)
        if job.training not in self.trainings:
            self.trainings.append(job.training)


def _is_beside_a_training(job: Job) -> bool:
    """A program that evaluates a running job may build its graph too, train op and all."""
    folder = job.training.model_dir
    if not folder or job.savers or not job.rank.is_chief or job.training.run.rounds:
        return False
    if (read_chief(folder) or {}).get("status") != RUNNING:
        return False
    logger.warning(
        'Another process is training in "%s", so this one, which saves nothing there by itself, '
        "keeps no records there.",
        folder,
    )
    return True


class _First(tf.train.SessionRunHook):
    """Tells the job its folder before any hook asks. A worker's hooks do not show it."""

    def __init__(self, model_dir: str | None, note: Callable[[Job], None]) -> None:
        self._model_dir, self._note = model_dir, note

    def begin(self) -> None:
        job = current_job(None, TRAIN, self._model_dir)
        job.shared(watch_for_sigterm)
        self._note(job)
