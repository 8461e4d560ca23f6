"""Which stage of a `tf.data` pipeline a job waits for, from a trace of the calls to its stages."""

from __future__ import annotations

import collections
import re
from typing import Iterable, NamedTuple, Tuple

import numpy as np

INNER = -1  # The branch of a pipeline that a `flat_map` or an `interleave` makes for each element.

_MOMENTS = 2000
_MAKES_PIPELINES = re.compile(r"FlatMap|(Legacy)?(Parallel)?Interleave(V\d)?")
_HAS_BRANCHES = ("Concatenate", "DirectedInterleave", "Zip")
_ONLY_FORWARDS = ("FileCache", "MemoryCache")  # Each has an "Impl" that does the work.


class Span(NamedTuple):
    """An event of a trace, in seconds: a call to a stage, or an op that is named `NAME:TYPE`."""

    name: str
    start: float
    secs: float
    threads: int = 1  # How many calls of its function a stage makes at once. 0 if it did not say.
    is_tuned: bool = False  # Whether TensorFlow chooses that number.


class Link(NamedTuple):
    """A stage as the runtime names it, and which of its reader's inputs it is."""

    name: str
    branch: int = 0


Path = Tuple[Link, ...]  # From the end of a pipeline back to one of its stages.


def path_of(event: str) -> Path:
    """The stages in an event's name.

    >>> [tuple(link) for link in path_of("Iterator::Zip[1]::FlatMap[7]::TFRecord")]
    [('Zip', 0), ('FlatMap', 1), ('TFRecord', -1)]
    """
    path, branch = [], 0
    for name, index in re.findall(r"::(\w+)(?:\[(\d+)\])?", event):
        if name not in _ONLY_FORWARDS:
            path.append(Link(name, branch))
            is_inner = index and _MAKES_PIPELINES.fullmatch(name)
            branch = INNER if is_inner else int(index or 0) * (name in _HAS_BRANCHES)
    return tuple(path)


def parallel_stage_around(path: Path) -> Path:
    """The parallel `interleave` that runs this stage on several threads, or ()."""
    outer = (path[:at] for at, link in enumerate(path) if link.branch == INNER)
    return next((each for each in outer if "Parallel" in each[-1].name), ())


def _copies_to_a_device(path: Path) -> bool:
    """The generator of `from_generator` is inside a `flat_map`."""
    return path[-1].name == "Generator" and path[-1].branch != INNER


class Stages:
    """What a trace of `secs` seconds shows, in which the process kept `busy_cores` at work.

    Attributes:
        calls: Each stage's calls that both began and ended within the trace.
        op_threads: By type, how many ops ran at once on average.
    """

    def __init__(self, spans: Iterable[Span], secs: float, busy_cores: float = 0.0) -> None:
        self.secs, self.busy_cores = secs, busy_cores
        self.calls: dict[Path, list[Span]] = {}
        self.op_threads: dict[str, float] = collections.defaultdict(float)
        by_name = collections.defaultdict(list)
        for span in spans:
            by_name[span.name].append(span)
        for name, alike in by_name.items():
            if not name.startswith("Iterator::"):
                lengths = [span.secs for span in alike]
                seen = max(secs - max(lengths), secs / 2)  # An op at either end is missing.
                self.op_threads[name.rpartition(":")[2]] += sum(lengths) / seen
            elif not name.endswith(_ONLY_FORWARDS):
                self.calls.setdefault(path_of(name), []).extend(alike)
        self._paths = {path[:end] for path in self.calls for end in range(1, len(path) + 1)}

    @property
    def batches(self) -> list[Span]:
        """The job's own calls, in order."""
        calls = [span for path in self.inputs_of(()) for span in self.calls.get(path, ())]
        return sorted(calls, key=lambda span: span.start)

    def last_call(self, path: Path) -> Span:
        """The last that gave its number of threads. An empty span, if the trace has none."""
        calls = [span for span in self.calls.get(path, ()) if span.threads]
        return max(calls, key=lambda span: span.start, default=Span("", 0, 0))

    def inputs_of(self, path: Path) -> list[Path]:
        return sorted(each for each in self._paths if each[:-1] == path)

    def through(self, path: Path) -> Path:
        """The longest path that passes this stage."""
        return max((each for each in sorted(self._paths) if each[: len(path)] == path), key=len)

    def shares(self) -> dict[Path, float]:
        """Each stage's own share of the job's wait.

        Stages run on threads of their own, so their times cannot simply be subtracted. Instead,
        each moment at which the job waits is handed back from stage to stage, for as long as an
        input of that stage is at work too. Threads that work at once share the moment.
        """
        moments, shares = self._moments_of_waiting(), {}

        def at_work(path: Path) -> np.ndarray:
            if path not in self.calls:  # One call has lasted for the whole trace.
                return np.maximum(sum(map(at_work, self.inputs_of(path))), np.ones(len(moments)))
            starts, secs = np.array([span[1:3] for span in self.calls[path]]).T
            begun = np.searchsorted(np.sort(starts), moments, "right")
            return begun - np.searchsorted(np.sort(starts + secs), moments, "right")

        def hand_back(path: Path, blame: np.ndarray, threads: np.ndarray) -> None:
            inputs = {each: at_work(each) for each in self.inputs_of(path)}
            total = sum(inputs.values(), np.zeros(len(moments)))
            each_thread = blame / np.maximum(np.maximum(threads, total), 1)
            shares[path] = float(np.mean(blame - each_thread * total))
            for each, count in inputs.items():
                hand_back(each, each_thread * count, count)

        if self.calls:
            hand_back((), np.ones(len(moments)), np.ones(len(moments)))
        # A strategy copies batches to each device through a generator that reads the real input.
        own = {p: each for p, each in shares.items() if p and not _copies_to_a_device(p)}
        copying = sum(each for path, each in shares.items() if path and path not in own)
        return {path: each / (1 - copying) for path, each in own.items()} if copying < 1 else {}

    def secs_per_element(self, path: Path) -> float | None:
        """How long the stages before this one work for an element. None if it read none."""
        count = sum(len(self.calls.get(each, ())) for each in self.inputs_of(path))
        before = [calls for each, calls in self.calls.items() if each[:-1][: len(path)] == path]
        return max(sum(span.secs for span in calls) for calls in before) / count if count else None

    def _moments_of_waiting(self) -> np.ndarray:
        # The first batches were made by calls that began before the trace, which it lacks.
        waits = self.batches[len(self.batches) // 4 :]
        if not waits:
            spans = [span for calls in self.calls.values() for span in calls]
            start = min((span.start for span in spans), default=0.0)
            waits = [Span("", start, max((s.start + s.secs for s in spans), default=0.0) - start)]
        starts, secs = np.array([span[1:3] for span in waits]).T
        ends = np.cumsum(secs)
        offsets = (np.arange(_MOMENTS) + 0.5) / _MOMENTS * ends[-1]
        wait = np.searchsorted(ends, offsets)
        return starts[wait] + offsets - (ends - secs)[wait]
