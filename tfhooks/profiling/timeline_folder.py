"""The files of the timelines in one folder: naming them, writing them, and removing old ones."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import time

import tensorflow.compat.v1 as tf

from tfhooks.compat.profiler import chrome_trace
from tfhooks.files import names_in, replacing, write_atomically
from tfhooks.profiling.layer_table import LayerTable

_EVENTS = "events.out.tfevents."
_OUR_EVENTS = re.compile(r"events\.out\.tfevents\.[\d.]+\.timeline-([\d-]+)")
_LANES_PER_DEVICE = 100_000
_SUBFOLDER = "timelines"
_FILES = ("timeline-{}.json", "layers-{}.txt", "layers-{}.csv")


class TimelineFolder:
    """Each timeline has an event file of its own, which also marks it as ours to remove."""

    def __init__(self, path: str, *, keep: int | None) -> None:
        self._path = path
        self._keep = keep

    def new_label(self, step: int) -> str:
        """The step, or "<step>-2" and so on where a resumed job or an evaluation repeats one."""
        labels = itertools.chain([str(step)], (f"{step}-{n}" for n in itertools.count(2)))
        return next(label for label in labels if not tf.io.gfile.exists(self.timeline(label)))

    def timeline(self, label: str) -> str:
        return self._files(label)[0]

    def write_trace(
        self, label: str, metadata: tf.RunMetadata, graph: tf.GraphDef, *, show_memory: bool
    ) -> None:
        self._write_events(label, metadata, graph)
        trace = json.loads(chrome_trace(metadata.step_stats, show_memory=show_memory))
        # Each device's lanes are numbered from 0. Perfetto takes these for thread ids, which it
        # expects to be unique and 0 to mean the process's own, and drops the ops that then overlap.
        for event in trace["traceEvents"]:
            if "tid" in event:
                event["tid"] += (event["pid"] + 1) * _LANES_PER_DEVICE
        write_atomically(self.timeline(label), json.dumps(trace))
        self._remove_old()

    def write_table(self, label: str, table: LayerTable) -> None:
        _, text, csv = self._files(label)
        write_atomically(text, table.as_text())
        write_atomically(csv, table.as_csv())

    def _files(self, label: str) -> list[str]:
        return [os.path.join(self._path, name.format(label)) for name in _FILES]

    def _write_events(self, label: str, metadata: tf.RunMetadata, graph: tf.GraphDef) -> None:
        # TensorBoard follows only the newest event file in a folder, so keep out of a model_dir's.
        names = names_in(self._path)
        shared = any(n.startswith(_EVENTS) and not _OUR_EVENTS.fullmatch(n) for n in names)
        folder = os.path.join(self._path, _SUBFOLDER) if shared else self._path
        tf.io.gfile.makedirs(folder)
        now = time.time()
        tagged = {"tag": f"step_{label}", "run_metadata": metadata.SerializeToString()}
        events = [
            tf.Event(wall_time=now, file_version="brain.Event:2"),
            tf.Event(wall_time=now, graph_def=graph.SerializeToString()),
            tf.Event(wall_time=now, tagged_run_metadata=tagged),
        ]
        path = os.path.join(folder, f"{_EVENTS}{now:.6f}.timeline-{label}")
        with replacing(path) as temporary, tf.io.TFRecordWriter(temporary) as file:
            for event in events:
                file.write(event.SerializeToString())

    def _remove_old(self) -> None:
        if self._keep is None:
            return
        oldest_first = sorted(
            (match.group(), folder, match.group(1))
            for folder in (self._path, os.path.join(self._path, _SUBFOLDER))
            for match in filter(None, map(_OUR_EVENTS.fullmatch, names_in(folder)))
        )
        kept = {label for _, _, label in oldest_first[-self._keep :]}
        for name, folder, label in oldest_first[: -self._keep]:
            files = [] if label in kept else self._files(label)
            for path in [*files, os.path.join(folder, name)]:
                with contextlib.suppress(tf.errors.NotFoundError):
                    tf.io.gfile.remove(path)
