"""Records a profile around a block of code, or for a range of steps."""

from __future__ import annotations

import abc
import contextlib
import datetime
import os
import tempfile
import time
from typing import Any, Callable, ContextManager, Iterator, SupportsInt

import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tfhooks.compat.graphs import inside_function
from tfhooks.compat.profiler import profiler_is_active, require_profiler
from tfhooks.core.arguments import whole_number
from tfhooks.core.cluster import is_chief
from tfhooks.core.log import logger
from tfhooks.core.patching import wrapped_method
from tfhooks.files import Path, as_path, passes, write_atomically
from tfhooks.profiling.repair import Marker, find_profiles, read_repaired


class CaptureError(Exception):
    """The profiler was busy, out of reach, or recorded nothing."""


class Capture(abc.ABC):
    """Records into a new run below `logdir`. A failure is a warning, never the end of the job."""

    def __init__(self, logdir: str) -> None:
        self._logdir = logdir
        self.recording = False

    def start(self) -> None:
        now = datetime.datetime.now().strftime("%Y_%m_%d_%H_%M_%S_%f")
        self._folder = os.path.join(self._logdir, "plugins", "profile", now)
        try:
            self._start()
        except (CaptureError, tf.errors.OpError, OSError) as error:
            logger.warning('No profile is recorded for "%s": %s', self._logdir, error)
        else:
            self.recording = True

    def stop(self) -> None:
        """Releases the profiler and saves the profile, if one is being recorded."""
        if not self.recording:
            return
        self.recording = False
        try:
            self._stop()
        except (CaptureError, tf.errors.OpError, OSError, ValueError) as error:
            logger.warning('The profile for "%s" was not saved: %s', self._logdir, error)
        else:
            logger.info("Saved a profile to %s", self._folder)

    @abc.abstractmethod
    def _start(self) -> None: ...

    @abc.abstractmethod
    def _stop(self) -> None: ...


class LocalCapture(Capture):
    """Profiles this process."""

    def _start(self) -> None:
        # Asking first matters: a start that fails on a capture by the profiler server leaves
        # TensorFlow believing, for good, that it has a profiler running.
        if profiler_is_active():
            raise CaptureError("another profiler is running, and TensorFlow allows only one.")
        # TensorBoard caches what it first reads, so it must never see the unrepaired profile.
        self._scratch = tempfile.TemporaryDirectory(prefix="tfhooks-profile-")
        tf2.profiler.experimental.start(self._scratch.name)

    def _stop(self) -> None:
        with self._scratch as scratch:
            tf2.profiler.experimental.stop()
            tf.io.gfile.makedirs(self._folder)
            for path in find_profiles(scratch):
                content, _ = read_repaired(path)
                write_atomically(os.path.join(self._folder, os.path.basename(path)), content)


class Profile:
    """What `profile` yields."""

    @contextlib.contextmanager
    def step(self, number: SupportsInt) -> Iterator[None]:
        """Marks the body as one step. `number` may be a tensor or a variable."""
        _refuse_inside_function("step()")
        step = int(number)
        marker = Marker()
        try:
            yield
        except BaseException:
            marker.end(None)  # Half a step would spoil the average.
            raise
        marker.end(step)


@contextlib.contextmanager
def profile(logdir: Path) -> Iterator[Profile]:
    """Records its body for TensorBoard's Profile tab, with a step time that XProf can find.

    The profile is saved and the profiler released also if the body raises. If another profiler is
    running, there is a warning and the body runs all the same. Needs TensorFlow 2.

    Args:
        logdir: The folder to give TensorBoard.

    Example:
        with tfhooks.profile("logs") as p:
            for n in range(1, 11):
                with p.step(n):
                    train_step(next(batches))
    """
    require_profiler("tfhooks.profile")
    _refuse_inside_function("tfhooks.profile")
    logdir = as_path("logdir", logdir)
    capture = LocalCapture(logdir)
    if is_chief() and passes(logdir):
        capture.start()
    try:
        yield Profile()
    finally:
        capture.stop()


def _refuse_inside_function(what: str) -> None:
    if inside_function():
        raise RuntimeError(
            f"{what} was called inside a tf.function, where it would time the tracing and not "
            "the steps. Put it around the call of the function."
        )


def step_range(start_step: int, num_steps: int) -> range:
    first = whole_number("start_step", start_step)
    return range(first, first + whole_number("num_steps", num_steps))


class StepProfiler:
    """Profiles one session or one call of `fit`, which begins after step `done`.

    It records `steps`, rounded out to whole runs.
    """

    def __init__(self, capture: Capture, steps: range, done: int) -> None:
        self._capture = capture
        self._steps = steps
        self._began_at = self._done = done
        self._last_run_length = 1
        self._marker: Marker | None = None
        self.tried = False

    @property
    def finished(self) -> bool:
        """Whether there is nothing more to record."""
        return self._done >= self._steps[-1] or (self.tried and not self._capture.recording)

    def before_run(self, run_length: int) -> None:
        """`run_length` is the number of steps to come, as far as the loop knows."""
        self._end_marker(None)  # A run that ran out of data has left its marker open.
        # Other workers move the global step too, so a single run may advance it as far as the last.
        run_length = run_length if run_length > 1 else self._last_run_length
        if not self.tried and self._steps[0] - run_length <= self._done < self._steps[-1]:
            self.tried = True
            self._capture.start()

    def begin_step(self) -> None:
        if self._capture.recording and self._marker is None:
            self._marker = Marker()

    def end_step(self, done: int) -> None:
        """A run has ended at step `done`. One that did not train is not a step."""
        trained = done > self._done
        self._end_marker(done if trained else None)
        if trained:
            self._last_run_length = done - self._done
        self._done = done

    def after_run(self) -> None:
        if self.finished:
            self._capture.stop()

    def close(self) -> None:
        """Releases the profiler, and keeps whatever steps it has."""
        self._end_marker(None)
        self._capture.stop()

    def explain_miss(self) -> None:
        logger.warning(
            "No profile of steps %d to %d was recorded: the job went from step %d to step %d.",
            *(self._steps[0], self._steps[-1], self._began_at, self._done),
        )

    def _end_marker(self, step: int | None) -> None:
        if self._marker is not None:
            self._marker.end(step)
            self._marker = None


def sharing_the_profiler(
    session: tf.Session, timed: Callable[[float], None] = lambda secs: None
) -> ContextManager[None]:
    """A context in which a traced run survives an active profiler, and other runs are `timed`.

    A `FULL_TRACE` needs the profiler, and raises if that is taken. A `SOFTWARE_TRACE` times every
    op too. Hooks' options are merged after every `before_run`, so only the session itself sees
    what a run asks for, and only there is a run's time apart from that of the hooks around it.
    """

    def watch(run: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("options")
        # A remote worker skips its device trace by itself, and ignores a SOFTWARE_TRACE.
        if options and options.trace_level and not session.sess_str and profiler_is_active():
            kwargs["options"] = tf.RunOptions.FromString(options.SerializeToString())
            kwargs["options"].trace_level = options.SOFTWARE_TRACE
        start = time.perf_counter()
        results = run(*args, **kwargs)
        if options and not options.trace_level and kwargs.get("run_metadata") is not None:
            timed(time.perf_counter() - start)  # Only the job's runs have metadata, not a hook's.
        return results

    return wrapped_method(session, "run", watch)
