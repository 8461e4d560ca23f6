"""Step markers, and the changes to a recorded profile that let XProf see them.

XProf takes as a step each outermost event that has the stat `_r` (for root), and numbers it by
its `step_num`. Either kind of loop in a step defeats that:

- If iterations of a lowered loop carry different values of `iter_num`, those become the steps.
- If a functional loop has left its events, XProf looks for no steps at all.

So a repair renames that stat and those events. It adds `_r` to markers that lack it, as those of
Keras 3's TensorBoard callback do. If there are no markers, it marks each call of the `tf.function`
that took the most time, or each `session.run`, counting from 1.
"""

from __future__ import annotations

import collections
import os
from typing import Any, Iterator, NamedTuple

import tensorflow.compat.v2 as tf
from google.protobuf.message import DecodeError

from tfhooks.compat.profiler import parse_xspace, require_profiler
from tfhooks.files import Path, absolute, as_path, read_bytes, write_atomically

MARKER = "tfhooks step"

_HOST = "/host:CPU"
_FUNCTIONAL_LOOP_EVENTS = (
    "WhileOp-EvalCond",
    "WhileOp-StartBody",
    "ForOp",
    "ParallelForOp",
    "ForeverOp",
)
_CALL_EVENTS = ("SessionRun", "EagerLocalExecute: __inference_")
_EXTENSION = ".xplane.pb"
_REPAIRED = "_repaired"


class Marker:
    """An event that begins now. It is a step only if `end` is given a number."""

    def __init__(self) -> None:
        self._trace = tf.profiler.experimental.Trace(MARKER).__enter__()

    def end(self, step: int | None) -> None:
        if step is not None:
            self._trace.set_metadata(step_num=step, _r=1)
        self._trace.__exit__(None, None, None)


def _repair_markers(space: Any) -> int:
    """Gives each step in an `XSpace` one marker that XProf accepts. Returns how many there are.

    The markers are ours if there are any, or else those of Keras, Estimator or the user, or else
    the calls that took the most time.
    """
    return sum(_repair_host(plane) for plane in space.planes if plane.name == _HOST)


def _repair_host(plane: Any) -> int:
    step_num, root = _id_in(plane.stat_metadata, "step_num"), _id_in(plane.stat_metadata, "_r")
    marked = [event for event in _events(plane) if _has(event, step_num)]
    ours = _id_in(plane.event_metadata, MARKER)
    if any(event.metadata_id == ours for event in marked):
        # Estimator and Keras 2 mark each step too, counting from wherever they started.
        for event in marked:
            if event.metadata_id != ours:
                _remove_stats(event, (step_num, root))
        count = sum(event.metadata_id == ours for event in marked)
    elif marked:
        for event in marked:
            if not _has(event, root):  # Keras 3's TensorBoard callback leaves it out.
                event.stats.add(metadata_id=root, int64_value=1)
        count = len(marked)
    else:
        count = _mark_main_calls(plane, ours, step_num, root)
    if count:
        _hide_loops(plane)
    return count


def _mark_main_calls(plane: Any, ours: int, step_num: int, root: int) -> int:
    """Puts a marker around each call of the function, or the session, that took the most time."""
    calls = {
        key for key, kind in plane.event_metadata.items() if kind.name.startswith(_CALL_EVENTS)
    }
    totals: collections.Counter[int] = collections.Counter()
    for event in _events(plane):
        if event.metadata_id in calls:
            totals[event.metadata_id] += event.duration_ps
    if not totals:
        return 0
    [(main, _)] = totals.most_common(1)

    count = 0
    for line in plane.lines:
        for call in [event for event in line.events if event.metadata_id == main]:
            count += 1
            marker = line.events.add(
                metadata_id=ours, offset_ps=call.offset_ps, duration_ps=call.duration_ps
            )
            marker.stats.add(metadata_id=step_num, int64_value=count)
            marker.stats.add(metadata_id=root, int64_value=1)
        # XProf nests events in this order: a parent comes before its children.
        line.events.sort(key=lambda e: (e.offset_ps, -e.duration_ps, e.metadata_id != ours))
    return count


def _hide_loops(plane: Any) -> None:
    for stat in plane.stat_metadata.values():
        if stat.name == "iter_num":
            stat.name = "loop_iteration"
    for kind in plane.event_metadata.values():
        if kind.name in _FUNCTIONAL_LOOP_EVENTS:
            kind.name += " (loop)"


def _events(plane: Any) -> Iterator[Any]:
    return (event for line in plane.lines for event in line.events)


def _has(event: Any, stat_id: int) -> bool:
    return any(stat.metadata_id == stat_id for stat in event.stats)


def _remove_stats(event: Any, stat_ids: tuple[int, ...]) -> None:
    for index in reversed(range(len(event.stats))):
        if event.stats[index].metadata_id in stat_ids:
            del event.stats[index]


def _id_in(table: Any, name: str) -> int:
    """The id that a plane's table has for this name, which is added if it is new."""
    for key, entry in table.items():
        if entry.name == name:
            return key
    key = max(table, default=0) + 1
    table[key].id, table[key].name = key, name
    return key


class Repair(NamedTuple):
    """What became of one host's profile. With no steps to mark, there is no `repaired` copy."""

    original: str
    repaired: str | None
    steps: int


def repair_profiles(path: Path) -> list[Repair]:
    """Writes a repaired copy of each profile in or below `path`, and leaves the originals alone.

    The copy of `plugins/profile/RUN/` is `plugins/profile/RUN_repaired/`, which TensorBoard lists
    beside it. A folder of its own also keeps it clear of the results that XProf has cached.
    """
    require_profiler("Repairing a profile")
    path = absolute(as_path("path", path))
    originals = [
        file for file in find_profiles(path) if not os.path.dirname(file).endswith(_REPAIRED)
    ]
    if not originals:
        raise FileNotFoundError(
            f'There is no profile to repair in "{path}". Give the folder that the profiler wrote '
            f"to, which holds plugins/profile/<run>/<host>{_EXTENSION}."
        )
    return [_repair(original) for original in originals]


def find_profiles(path: str) -> list[str]:
    if not tf.io.gfile.isdir(path):
        return [path] if path.endswith(_EXTENSION) and tf.io.gfile.exists(path) else []
    return sorted(
        os.path.join(folder, name)
        for folder, _, names in tf.io.gfile.walk(path)
        for name in names
        if name.endswith(_EXTENSION)
    )


def read_repaired(path: str) -> tuple[bytes, int]:
    """A profile's content with its step markers repaired, and how many steps it has."""
    try:
        space = parse_xspace(read_bytes(path))
    except DecodeError:
        raise ValueError(
            f'"{path}" is not a whole profile: it may have been cut short while it was written or '
            "copied. Copy or record it again, or move it away."
        ) from None
    steps = _repair_markers(space)
    return space.SerializeToString(), steps


def _repair(original: str) -> Repair:
    content, steps = read_repaired(original)
    if not steps:
        return Repair(original, None, 0)
    folder, name = os.path.split(original)
    tf.io.gfile.makedirs(folder + _REPAIRED)
    repaired = os.path.join(folder + _REPAIRED, name)
    write_atomically(repaired, content)
    return Repair(original, repaired, steps)
