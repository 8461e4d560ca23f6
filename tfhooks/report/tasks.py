"""The file that each task keeps in `model_dir`: `run.json` for the chief, and one of its own."""

from __future__ import annotations

import concurrent.futures
import os
import re
from typing import Any, Callable, Container, Mapping

from tfhooks.core.budget import COMPUTE, HOOKS, PARTS
from tfhooks.core.log import logger
from tfhooks.core.pace import STEP_PARTS, Span
from tfhooks.core.verdict import Spent
from tfhooks.files import (
    OUR_FOLDER,
    Checks,
    DamagedFileError,
    is_count,
    is_finite,
    is_local,
    is_text,
    load_json,
    names_in,
)
from tfhooks.report.findings import Finding
from tfhooks.report.status import FAILED, LOST, STATUSES, status_of

RUN_FILE = os.path.join(OUR_FOLDER, "run.json")
TASKS_FOLDER = os.path.join(OUR_FOLDER, "tasks")

_READERS = 32  # Each read from a bucket is a round trip.
_ROLES = ("chief", "master", "worker", "evaluator", "ps")


def _dict_of(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, dict) and all(map(is_valid, value.values()))


def _none_or(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or is_valid(value)


def _is_process(value: Any) -> bool:
    has_start = value["began"] is None or is_finite(value["began"])
    return is_text(value["machine"]) and is_count(value["pid"]) and has_start


_FIRST_FIELDS: Checks = {
    "steps": is_count,
    "time": lambda value: _dict_of(is_finite)(value) and set(value) <= set(PARTS),
    "hooks": _dict_of(is_finite),
    "counts": _dict_of(is_count),
    "step": is_count,
    "updated_at": is_finite,
}
LATER_FIELDS: Checks = {  # The `run.json` of an earlier release lacks these.
    "findings": lambda value: isinstance(value, list) and all(map(Finding.from_json, value)),
    "task": _none_or(is_text),
    "model": _none_or(is_text),
    "status": lambda value: value in STATUSES,
    "error": _none_or(is_text),
    "process": _is_process,
    "own_steps": is_count,
    "pace": lambda spans: all(all(map(is_finite, Span(*span))) for span in spans),
    "remedies": _dict_of(is_text),
}
TASK_FIELDS: Checks = {**_FIRST_FIELDS, **LATER_FIELDS, "task": is_text}
CHIEFS_FIELDS: Checks = {
    "command": lambda value: isinstance(value, list) and all(map(is_text, value)),
    "params": _dict_of(lambda value: True),
    "where": _dict_of(lambda value: True),
    "flops_per_step": _none_or(is_finite),
    "layers": _dict_of(lambda v: _dict_of(is_finite)(v) and {"parameters", "flops"} <= set(v)),
}
RUN_FIELDS: Checks = {**CHIEFS_FIELDS, **_FIRST_FIELDS, **LATER_FIELDS, "started_at": is_finite}


def task_file(task: str) -> str:
    """Below `model_dir`. Not every file system takes a colon in a name."""
    return os.path.join(TASKS_FOLDER, re.sub(r"\W", "-", task) + ".json")


def spent_in(info: Mapping[str, Any]) -> Spent:
    """The budget in a task's file."""
    secs = {part: each for part, each in info["time"].items() if part != HOOKS or not info["hooks"]}
    secs.update({f"{HOOKS}/{name}": each for name, each in info["hooks"].items()})
    return Spent(secs, info["counts"], info["steps"], info.get("remedies", {}))


def findings_in(info: Mapping[str, Any]) -> list[Finding]:
    return [Finding.from_json(each) for each in info.get("findings", ())]


def read_chief(model_dir: str) -> dict[str, Any] | None:
    """`run.json`, with its status as it is now."""
    return _read(os.path.join(model_dir, RUN_FILE), RUN_FIELDS, LATER_FIELDS)


def read_others(model_dir: str, model: str | None) -> list[dict[str, Any]]:
    """The files of the other tasks of this model, by role and number."""
    folder = os.path.join(model_dir, TASKS_FOLDER)

    def read(name: str) -> dict[str, Any] | None:
        try:
            return _read(os.path.join(folder, name), TASK_FIELDS, {"pace"})
        except FileNotFoundError:  # A new model has just begun.
            return None
        except DamagedFileError as error:
            logger.warning("%s That task is left out.", error)
            return None

    names = [name for name in names_in(folder) if name.endswith(".json")]
    if is_local(folder):
        found = list(map(read, names))
    else:
        with concurrent.futures.ThreadPoolExecutor(_READERS, "tfhooks-tasks") as readers:
            found = list(readers.map(read, names))
    tasks = [each for each in found if each and (not model or each["model"] in (None, model))]
    return sorted(tasks, key=_place_in_cluster)


def row_of(task: Mapping[str, Any]) -> dict[str, Any]:
    """A task as `report --json` gives it. Its steps and its rate are its own share of the job's."""
    steps, secs = task["own_steps"], sum(task["time"].get(part, 0.0) for part in STEP_PARTS)
    return {
        "task": task["task"],
        "status": task["status"],
        "error": task["error"] if task["status"] == FAILED else None,
        "steps": steps,
        "steps_per_sec": steps / secs if steps and task["time"].get(COMPUTE) else None,
        "time": task["time"],
    }


def _read(path: str, fields: Checks, optional: Container[str]) -> dict[str, Any] | None:
    stored = load_json(path, fields, optional)
    if stored is not None and status_of(stored) == LOST:
        again = load_json(path, fields, optional)  # It may have ended well since the first read.
        return {**stored, "status": LOST} if again == stored else again
    return stored


def _place_in_cluster(task: Mapping[str, Any]) -> tuple[int, str, int, str]:
    role, _, number = task["task"].rpartition(":")
    return _ROLES.index(role) if role in _ROLES else len(_ROLES), role, len(number), number
