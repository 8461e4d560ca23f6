"""This process's place in a cluster, by `TF_CONFIG`, by its own server or by Horovod."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Iterator, Mapping, NamedTuple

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


class Place(NamedTuple):
    """A task of TensorFlow's own runtime. `jobs` has the number of tasks of each kind."""

    jobs: Mapping[str, int]
    task: str
    is_chief: bool


_places: list[Place] = []


@contextlib.contextmanager
def placed(place: Place) -> Iterator[None]:
    """A context in which this is the process's place, unless `TF_CONFIG` gives it one."""
    _places.append(place)
    try:
        yield
    finally:
        _places.pop()


def this_rank() -> Rank:
    place = _this_place()
    return Rank(place.is_chief) if place else _horovod_rank()


def is_chief() -> bool:
    return this_rank().is_chief


def is_evaluator() -> bool:
    return (this_task() or "").startswith("evaluator:")


def this_task() -> str | None:
    """A name such as "worker:1", which Horovod's rank 1 has too. None for a lone job."""
    place = _this_place()
    if place:
        return place.task
    rank = _horovod_rank()
    return f"worker:{rank.number}" if rank.size > 1 or rank.number else None


def _this_place() -> Place | None:
    config = json.loads(os.environ.get("TF_CONFIG") or "{}")
    cluster, task = config.get("cluster"), config.get("task")
    if not cluster or not task:
        return _places[-1] if _places else None
    name = f"{task.get('type')}:{int(task.get('index', 0))}"
    has_chief = any(job in cluster for job in _CHIEFS)
    leads = task.get("type") in _CHIEFS or (name == "worker:0" and not has_chief)
    return Place({job: len(addresses) for job, addresses in cluster.items()}, name, leads)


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
    place = _this_place()
    return sum(place.jobs.values()) if place else this_rank().size


def count_workers() -> int:
    """The tasks of TensorFlow's own runtime that train."""
    place = _this_place()
    return sum(n for job, n in place.jobs.items() if job not in ("ps", "evaluator")) if place else 1


def is_one_of_several() -> bool:
    return count_tasks() > 1
