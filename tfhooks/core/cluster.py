"""This process's place in a cluster, by `TF_CONFIG` or by Horovod."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any, NamedTuple

_CHIEFS = ("chief", "master")
_LAUNCHERS = ("HOROVOD", "OMPI_COMM_WORLD", "PMI")  # horovodrun, Open MPI, and MPICH or Intel MPI.


class Rank(NamedTuple):
    """The chief writes the files: the task "chief", or else worker 0, or rank 0, or a lone job.

    `number` and `size` are Horovod's, whose ranks each train on a batch of their own at every
    step. `source` says where they were found.
    """

    is_chief: bool = True
    number: int = 0
    size: int = 1
    source: str = ""


def this_rank() -> Rank:
    cluster, task = _configured()
    if not cluster or not task:
        return _horovod_rank()
    if task.get("type") in _CHIEFS:
        return Rank()
    has_chief = any(job in cluster for job in _CHIEFS)
    return Rank(not has_chief and task.get("type") == "worker" and int(task.get("index", 0)) == 0)


def is_chief() -> bool:
    return this_rank().is_chief


def is_evaluator() -> bool:
    return (this_task() or "").startswith("evaluator:")


def this_task() -> str | None:
    """A name such as "worker:1", which Horovod's rank 1 has too. None for a lone job."""
    cluster, task = _configured()
    if cluster and task:
        return f"{task.get('type')}:{int(task.get('index', 0))}"
    rank = _horovod_rank()
    return f"worker:{rank.number}" if rank.size > 1 or rank.number else None


def _configured() -> tuple[dict[str, Any], dict[str, Any]]:
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    return config.get("cluster") or {}, config.get("task") or {}


def _horovod_rank() -> Rank:
    horovod = sys.modules.get("horovod.tensorflow")
    if horovod is not None:
        with contextlib.suppress(ValueError):  # It has not been initialised.
            return Rank(horovod.rank() == 0, horovod.rank(), horovod.size(), "Horovod")
    for prefix in _LAUNCHERS:
        number, size = (os.environ.get(f"{prefix}_{name}", "") for name in ("RANK", "SIZE"))
        if number.isdigit() and size.isdigit():
            return Rank(int(number) == 0, int(number), int(size), f"{prefix}_SIZE")
    return Rank()


def count_tasks() -> int:
    return max(sum(map(len, _configured()[0].values())), this_rank().size)


def is_one_of_several() -> bool:
    return count_tasks() > 1
