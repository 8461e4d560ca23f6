"""The tasks that are much slower than their peers."""

from __future__ import annotations

import math
from typing import Any, Mapping, Sequence

import numpy as np

from tfhooks.core.budget import COMPUTE, HOOKS, INPUT, OTHER
from tfhooks.core.pace import STEP_PARTS, Span
from tfhooks.report.findings import Finding

KIND = "straggler"

# A span is slow if, at its peers' speed, the task would save this much of each step.
_LEAST_SHARE, _LEAST_SECS = 1 / 3, 0.005
_FEWEST_SPANS, _FEWEST_RUNS, _SHARE_OF_SPANS = 5, 10, 0.8
_MOST_PEERS = 32  # The median of so many is as good as that of a thousand.
_FIXES = {
    INPUT: "Look at its share of the data, and at how fast its machine reads and prepares that.",
    COMPUTE: "Look for other load on its machine, slower hardware or network, or larger batches.",
    HOOKS: "Look for a hook that only this task has, or that writes to a slow place.",
    OTHER: "Look at what its script does between the steps.",
}


def stragglers_among(tasks: Sequence[Mapping[str, Any]]) -> list[Finding]:
    """Takes the tasks' files, and gives the slowest first.

    Each span of a task is compared with those that its peers had at the same moment. So a late
    start, a restart, or a time in which all were slow makes nobody a straggler.
    """
    paced = [task for task in tasks if task.get("pace")]
    if len(paced) < 2:
        return []
    sample = paced[:: math.ceil(len(paced) / _MOST_PEERS)]
    spans = np.array([span for task in sample for span in task["pace"]], float)
    owners = np.array([task["task"] for task in sample for _ in task["pace"]], object)
    found: list[tuple[float, int, Finding]] = []
    for task in paced:
        own, usual = _beside_peers(np.array(task["pace"], float), spans[owners != task["task"]])
        if _is_slow(own, usual):
            found.append((-np.median(_own_secs(own)), len(found), _finding(task, own, usual)))
    return [finding for *_, finding in sorted(found)]


def _beside_peers(own: np.ndarray, peers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The spans during which some peer trained and, for each, that of the median peer."""
    peers = peers[np.argsort(_own_secs(peers))]
    middles = own[:, :2].mean(axis=1, keepdims=True)
    is_during = (peers[:, 0] <= middles) & (middles < peers[:, 1])
    counts = is_during.sum(axis=1, keepdims=True)
    median = (is_during.cumsum(axis=1) > counts // 2).argmax(axis=1)  # Of two, the slower.
    has_peers = counts[:, 0] > 0
    return own[has_peers], peers[median[has_peers]]


def _own_secs(spans: np.ndarray) -> np.ndarray:
    return spans[:, -len(STEP_PARTS) :].sum(axis=1)


def _is_slow(own: np.ndarray, usual: np.ndarray) -> bool:
    columns = Span(*own.T)
    if len(own) < _FEWEST_SPANS or np.sum(columns.runs) < _FEWEST_RUNS:
        return False
    excess = _own_secs(own) - _own_secs(usual)
    is_slow = excess >= np.maximum(_LEAST_SHARE * columns.whole, _LEAST_SECS)
    return bool(is_slow.mean() >= _SHARE_OF_SPANS)


def _finding(task: Mapping[str, Any], own: np.ndarray, usual: np.ndarray) -> Finding:
    mine, theirs = (Span(*np.median(spans, axis=0))._asdict() for spans in (own, usual))
    secs, usual_secs = (float(np.median(_own_secs(spans))) for spans in (own, usual))
    part = max(STEP_PARTS, key=lambda each: mine[each] - theirs[each])
    is_waited_for = float(theirs["whole"]) - usual_secs > (secs - usual_secs) / 2
    problem = (
        f"{task['task']} takes {_ms(secs)} for its work in a step, and its peers {_ms(usual_secs)}"
        f"{', so they wait for it' * is_waited_for}. The part that differs most is {part}: "
        f"{_ms(mine[part])} against {_ms(theirs[part])}."
    )
    return Finding(None, problem, _FIXES[part], KIND, task["step"], (task["task"],), {"part": part})


def _ms(secs: float) -> str:
    return f"{secs * 1e3:,.{1 if secs < 0.01 else 0}f} ms"
