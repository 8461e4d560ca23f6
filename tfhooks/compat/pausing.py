"""Lets `Estimator.train` return in the middle of a training, which can then be taken up again."""

from __future__ import annotations

import contextlib
import logging
from typing import Callable, Iterator

import tensorflow.compat.v1 as tf
from tensorflow.python.training import monitored_session

from tfhooks.compat.calls import find_caller
from tfhooks.compat.tpu import is_feed_hook, is_preemption_poller

_LINES_OF_AN_ENDING = ("Loss for final step", "Training with estimator made no steps")


class PausableSession:
    """An Estimator's `MonitoredSession`, whose loop also ends whenever `should_pause()` holds.

    The session then stays open and no hook ends. Make it in a hook's `begin`.
    """

    def __init__(self, should_pause: Callable[[], bool]) -> None:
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


def iterator_state(handle: tf.Tensor, *, is_exact: bool) -> tf.Tensor:
    """An iterator's position and buffers as a string.

    Running it fails for an input with state that cannot be saved, such as a random op's. Unless
    `is_exact`, TensorFlow 2 leaves that state out instead.
    """
    policy = {} if tf.__version__.startswith("1.") else {"external_state_policy": 1 + is_exact}
    return tf.io.serialize_tensor(tf.raw_ops.SerializeIterator(resource_handle=handle, **policy))
