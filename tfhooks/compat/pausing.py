"""Lets `Estimator.train` return in the middle of a training, which can then be taken up again."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from typing import Any, Callable, Iterator, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.training import monitored_session

from tfhooks.compat.calls import find_caller
from tfhooks.compat.hooks import save_now
from tfhooks.compat.tpu import is_feed_hook, is_preemption_poller
from tfhooks.core.patching import patched

_LINES_OF_AN_ENDING = ("Loss for final step", "Training with estimator made no steps")


class PausableSession:
    """An Estimator's `MonitoredSession`, whose loop also ends whenever `should_pause()` holds.

    The session then stays open and no hook ends. Make it in a hook's `begin`.
    """

    def __init__(self, should_pause: Callable[[], bool], extra: ExtraCheckpoint) -> None:
        self._extra = extra
        caller = find_caller()
        self.is_paused = False
        self._monitored, self._spec = caller.session, caller.facts["spec"]
        self._hooks, self._graph = caller.facts["hooks"], tf.get_default_graph()
        self._strategy = tf.distribute.has_strategy() and tf.distribute.get_strategy()
        self._should_pause, self._is_released = should_pause, False
        self._should_stop, self._close = caller.session.should_stop, caller.session._close_internal
        caller.session.should_stop, caller.session._close_internal = (
            self._leaves,
            self._unless_paused,
        )

    def release_tpu(self) -> None:
        """Shuts the TPU down and closes the session. Only TPUEstimator's own hooks end."""
        self._is_released = True
        with self._as_in_train():
            try:
                for hook in self._hooks:
                    if is_feed_hook(hook) or is_preemption_poller(hook):
                        hook.end(self._monitored._tf_sess())
            finally:
                self._monitored._sess.close()

    def resume(self, on_reopening: Callable[[], None]) -> None:
        """Goes on with Estimator's loop, until the next pause or the end."""
        monitored, fetches = self._monitored, [self._spec.train_op, self._spec.loss]
        self.is_paused, loss = False, None
        with self._as_in_train():
            reopens, self._is_released = self._is_released, False
            if reopens:  # As after a lost worker, the new session restores the latest checkpoint.
                creator = monitored._coordinated_creator
                with self._extra.reopening():
                    monitored._sess = monitored_session._RecoverableSession(creator)
            with monitored:
                if reopens:
                    on_reopening()
                while not monitored.should_stop():
                    _, loss = monitored.run(fetches)
        if not self.is_paused and loss is not None:
            tf.logging.info("Loss for final step: %s.", loss)

    def stop(self) -> None:
        """Ends the paused training as if a hook had asked for that."""
        self._should_stop = lambda: True
        self.resume(lambda: None)

    def abort(self) -> None:
        """Closes the paused training as an error would."""
        self.is_paused = False
        with self._as_in_train():
            self._close(Exception)

    def is_not_about_an_ending(self, entry: logging.LogRecord) -> bool:
        """A filter for TensorFlow's log, since Estimator takes the first pause for the end."""
        return not (self.is_paused and str(entry.msg).startswith(_LINES_OF_AN_ENDING))

    def _leaves(self) -> bool:
        if self._should_stop():
            return True
        self.is_paused = self._should_pause()
        return self.is_paused

    def _unless_paused(self, exception_type: type | None = None) -> None:
        if exception_type is not None or not self.is_paused:
            self.is_paused = False
            self._close(exception_type)

    @contextlib.contextmanager
    def _as_in_train(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._graph.as_default())
            if self._strategy:
                stack.enter_context(self._strategy.scope())
            for hook in filter(is_feed_hook, self._hooks):
                # An error in the infeed shows here only as a cancelled session.
                stack.callback(hook._rendezvous.raise_errors)
                stack.enter_context(hook._rendezvous.catch_errors("training_loop"))
            yield


class ExtraCheckpoint:
    """A checkpoint for a pause, which pushes none of the job's own out of `keep_checkpoint_max`.

    It is deleted once there is a later one, unless the job keeps all or has saved that step too.
    """

    def __init__(self, hook: tf.train.CheckpointSaverHook, hooks: Sequence[Any]) -> None:
        self._hook, self._path = hook, ""
        # A CheckpointInputPipelineHook saves the input's position with a hook of its own.
        self._inner = [
            h._checkpoint_saver_hook for h in hooks if hasattr(h, "_checkpoint_saver_hook")
        ]

    def save(self, session: tf.Session, step: int) -> None:
        saver = self._hook._get_saver()
        own = saver._last_checkpoints[:]

        def record(path: str) -> None:
            saver._last_checkpoints = [
                *(each for each in own if each[0] != path),
                (path, time.time()),
            ]

        for hook in self._inner:
            save_now(hook, session, step)
        with patched(
            *[(saver, "_RecordLastCheckpoint", record)] * bool(saver.saver_def.max_to_keep)
        ):
            save_now(self._hook, session, step)
        self.tidy()
        if saver._last_checkpoints != own:
            self._path, saver._last_checkpoints = saver.last_checkpoints[-1], own

    def tidy(self) -> None:
        """Call it after each save."""
        latest = tf.train.latest_checkpoint(os.path.dirname(self._path)) if self._path else None
        if latest and os.path.basename(latest) != os.path.basename(self._path):
            if self._path not in self._hook._get_saver().last_checkpoints:
                tf.train.remove_checkpoint(self._path)
            self._path = ""

    @contextlib.contextmanager
    def reopening(self) -> Iterator[None]:
        """A new session would save its first step, and count all listed checkpoints as its own."""
        saver, timer = self._hook._get_saver(), self._hook._timer
        with patched(
            (self._hook, "_save", lambda *_: False),
            (timer, "update_last_triggered_step", lambda *_: (None, None)),
            (saver, "recover_last_checkpoints", lambda *_: None),
        ):
            yield


def iterator_state(handle: tf.Tensor, *, is_exact: bool) -> tf.Tensor:
    """An iterator's position and buffers as a string.

    Running it fails for an input with state that cannot be saved, such as a random op's. Unless
    `is_exact`, TensorFlow 2 leaves that state out instead.
    """
    policy = {} if tf.__version__.startswith("1.") else {"external_state_policy": 1 + is_exact}
    return tf.io.serialize_tensor(tf.raw_ops.SerializeIterator(resource_handle=handle, **policy))
