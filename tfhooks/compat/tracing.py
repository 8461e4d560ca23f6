"""Traces this process with TensorFlow's profiler, and hands that over to anyone who asks for it.

A process has one profiler. While it is taken, a traced run and the start of a profile both raise.
"""

from __future__ import annotations

import contextlib
import glob
import os
import tempfile
import time
from typing import Any, Callable, ContextManager, Iterator, NamedTuple

import tensorflow.compat.v1 as tf
from tensorflow.python.client import session as session_lib

from tfhooks.compat import profiler
from tfhooks.core.locks import Lock
from tfhooks.core.patching import patched
from tfhooks.core.stages import Span

if profiler.HAS_PROFILER:
    from tensorflow.python.profiler.internal import _pywrap_profiler as native
else:
    from tensorflow.core.protobuf import trace_events_pb2
    from tensorflow.python import pywrap_tensorflow as native

_HOST_ONLY = {"host_tracer_level": 2, "python_tracer_level": 0, "device_tracer_level": 0}
_PICOSECOND = 1e-12


class Recording(NamedTuple):
    """A trace that has not been parsed, with the wall time and the CPU time that it covers."""

    content: bytes
    secs: float
    cpu_secs: float

    def spans(self) -> Iterator[Span]:
        return (_xplane_spans if profiler.HAS_PROFILER else _trace_spans)(self.content)


class BorrowedProfiler:
    """Use it inside `giving_way()`. Any thread may call its methods.

    Attributes:
        is_wanted: Whether someone has started a profile. It then starts no more.
    """

    def __init__(self) -> None:
        self.is_wanted = False
        self._lock, self._process = Lock(), os.getpid()
        self._traced_runs = 0  # Those of the job that are under way.
        self._stop: Callable[[], bytes] | None = None
        self._recording: Recording | None = None

    def start(self) -> bool:
        """Returns whether the profiler was free."""
        with self._lock:
            if self.is_wanted or self._traced_runs or profiler.profiler_is_active():
                return False
            profiler.borrowers.add(self)
            try:
                self._stop = _start_tf2() if profiler.HAS_PROFILER else _start_tf1()
            finally:
                if self._stop is None:
                    profiler.borrowers.discard(self)
            self._began_at = time.perf_counter(), time.process_time()
            return self._stop is not None

    @property
    def is_recording(self) -> bool:
        return self._stop is not None

    def stop(self) -> None:
        """Frees the profiler. It never raises, because the job's own thread may be calling."""
        with self._lock:
            stop, self._stop = self._stop, None
            if stop is not None and os.getpid() == self._process:
                wall, cpu = self._began_at
                secs = time.perf_counter() - wall, time.process_time() - cpu
                with contextlib.suppress(Exception):
                    self._recording = Recording(stop(), *secs)
            profiler.borrowers.discard(self)

    def take(self) -> Recording | None:
        """Stops, and returns what has been recorded since `start`."""
        with self._lock:
            self.stop()
            recording, self._recording = self._recording, None
            return recording

    def giving_way(self) -> ContextManager[None]:
        """Enter it between the job's runs, since a run that is under way is not seen."""
        session, name = session_lib.BaseSession, "ProfilerSession"
        name = name if profiler.HAS_PROFILER else "TFE_NewProfiler"
        make, run = getattr(native, name), session._call_tf_sessionrun
        call = session._Callable.__call__

        def make_profiler(*args: Any, **kwargs: Any) -> Any:
            self.is_wanted = True
            self.stop()
            return make(*args, **kwargs)

        def run_session(owner: Any, options: Any, *args: Any) -> Any:
            with self._making_way() if _asks_for_a_trace(options) else contextlib.nullcontext():
                return run(owner, options, *args)

        def run_callable(*args: Any, **kwargs: Any) -> Any:
            # A callable's options cannot be read, but a trace is returned in `run_metadata`.
            may_trace = kwargs.get("run_metadata") is not None
            with self._making_way() if may_trace else contextlib.nullcontext():
                return call(*args, **kwargs)

        return patched(
            (native, name, make_profiler),
            (session, "_call_tf_sessionrun", run_session),
            (session._Callable, "__call__", run_callable),
        )

    @contextlib.contextmanager
    def _making_way(self) -> Iterator[None]:
        with self._lock:
            self._traced_runs += 1
            self.stop()
        try:
            yield
        finally:
            with self._lock:
                self._traced_runs -= 1


def _asks_for_a_trace(options: Any) -> bool:
    if options is None:
        return False
    return bool(tf.RunOptions.FromString(session_lib.tf_session.TF_GetBuffer(options)).trace_level)


# These are looked up now, so that they are the real ones while `giving_way` has replaced them.
_new_profiler = native.ProfilerSession if profiler.HAS_PROFILER else native.TFE_NewProfiler


def _start_tf2() -> Callable[[], bytes] | None:
    session, scratch = _new_profiler(), tempfile.TemporaryDirectory(prefix="tfhooks-trace-")

    def stop() -> bytes:
        with scratch as folder:
            session.export_to_tb()
            [path] = glob.glob(os.path.join(glob.escape(folder), "*", "*", "*", "*.xplane.pb"))
            with open(path, "rb") as file:
                return file.read()

    try:
        session.start(scratch.name, _HOST_ONLY)
    except tf.errors.OpError:
        scratch.cleanup()
        return None
    return stop


def _start_tf1() -> Callable[[], bytes] | None:
    session = _new_profiler()

    def stop() -> bytes:
        buffer = native.TF_NewBuffer()
        try:
            native.TFE_ProfilerSerializeToString(session, buffer)
            return native.TF_GetBuffer(buffer)
        finally:
            native.TFE_DeleteProfiler(session)
            native.TF_DeleteBuffer(buffer)

    if native.TFE_ProfilerIsOk(session):
        return stop
    native.TFE_DeleteProfiler(session)
    return None


def _xplane_spans(content: bytes) -> Iterator[Span]:
    for plane in profiler.parse_xspace(content).planes:
        if plane.name != "/host:CPU":
            continue
        names = {key: each.name for key, each in plane.event_metadata.items() if ":" in each.name}
        words = {key: each.name for key, each in plane.stat_metadata.items()}
        settings: dict[int, tuple[int, bool]] = {}
        for line in plane.lines:
            for event in reversed(line.events):  # TensorFlow tunes a stage as it runs.
                key = event.metadata_id
                if key in names:
                    if not settings.get(key, (0, False))[0]:
                        stats = {words[s.metadata_id]: _text(s, words) for s in event.stats}
                        settings[key] = _settings(stats)
                    start = (line.timestamp_ns * 1000 + event.offset_ps) * _PICOSECOND
                    yield Span(names[key], start, event.duration_ps * _PICOSECOND, *settings[key])


def _text(stat: Any, words: dict[int, str]) -> str:
    field = stat.WhichOneof("value")
    return words[stat.ref_value] if field == "ref_value" else str(field and getattr(stat, field))


def _trace_spans(content: bytes) -> Iterator[Span]:
    for event in trace_events_pb2.Trace.FromString(content).trace_events:
        stats = dict(pair.partition("=")[::2] for pair in event.args["label"].split(","))
        start, secs = event.timestamp_ps * _PICOSECOND, event.duration_ps * _PICOSECOND
        yield Span(event.args["long name"], start, secs, *_settings(stats))


def _settings(stats: dict[str, str]) -> tuple[int, bool]:
    threads = stats.get("parallelism", "1")  # It is "unavailable" while the stage is locked.
    return int(threads) if threads.isdigit() else 0, stats.get("autotune") == "true"
