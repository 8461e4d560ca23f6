"""`tfhooks report`: its time and memory on long runs, and its output for many tasks or runs."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import tfhooks
from benchmarks.harness import Result, show
from tfhooks.files import RECORDS_FILE
from tfhooks.report.tasks import RUN_FILE, task_file

FORMATS = Path(__file__).parents[1] / "tests" / "formats"
COLUMNS, LINES = 100, 50  # One screen.

# A child's peak memory starts at its parent's size, so a small process starts the command.
MEASURE = """
import resource, subprocess, sys, time
began_at = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - began_at, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
PARSE = "import json, sys; [0 for line in open(sys.argv[1]) if not json.loads(line)]"


class Measured(NamedTuple):
    secs: float
    megabytes: float
    lines: list[str]


def measured(*arguments: str) -> Measured:
    """The median of three runs of Python."""
    command = [sys.executable, "-c", MEASURE, sys.executable, *arguments]
    environment, runs = {**os.environ, "COLUMNS": str(COLUMNS)}, []
    for _ in range(3):
        *lines, figures = subprocess.check_output(command, env=environment, text=True).splitlines()
        secs, peak = map(float, figures.split())
        runs.append(Measured(secs, peak * (1 if sys.platform == "darwin" else 1024) / 1e6, lines))
    return statistics.median_low(runs)


def report(*runs: str) -> Measured:
    return measured("-m", "tfhooks", "report", *runs)


def store(path: str, sample: str, **changes: Any) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    content = {**json.loads((FORMATS / sample).read_text()), **changes}
    Path(path).write_text(json.dumps(content, indent=2))


def generate(folder: str, steps: int, every: int, **changes: Any) -> str:
    changes = {"status": "finished", "error": None, **changes}
    store(f"{folder}/{RUN_FILE}", "run_1_with_status.json", **changes)
    writer = tfhooks.JsonlWriter(f"{folder}/{RECORDS_FILE}")
    for step in range(every, steps + 1, every):
        writer(step, {"loss": 1 / step, "learning_rate": 0.1, "steps_per_sec": 50.0})
    writer.close()
    return folder


def long_runs(folder: str) -> list[Result]:
    results = []
    for every in (100, 1):
        runs = [generate(f"{folder}/{every}-{steps}", steps, every) for steps in (10**5, 10**6)]
        short, long = map(report, runs)
        work, ratio = f"100,000 steps, with --every {every}", long.secs / short.secs
        results.append(Result(work, "", f"{short.secs:.2f} s", "2 s", short.secs < 2))
        results.append(Result("ten times as many", "those", f"{ratio:.1f}x", "12x", ratio <= 12))
    floor = (
        f"json.loads of each line: {measured('-c', PARSE, f'{runs[1]}/{RECORDS_FILE}').secs:.1f} s"
    )
    result = f"{long.megabytes:.0f} MB, {long.secs:.1f} s"
    return [*results, Result("1,000,000 records", floor, result, "150 MB", long.megabytes <= 150)]


def many_tasks(folder: str) -> list[Result]:
    """A chief, an evaluator, 48 parameter servers and 950 workers, of which some fare badly."""
    generate(folder, 10**5, 100, status="running", updated_at=time.time())
    for task in ["evaluator:0", *(f"ps:{number}" for number in range(48))]:
        changes = {"task": task, "own_steps": 0, "time": {}, "pace": [], "updated_at": time.time()}
        store(f"{folder}/{task_file(task)}", "task_1.json", **changes)
    for number in range(950):
        task, wait = f"worker:{number}", 0.2 if number % 100 == 7 else 0.001
        starts = [time.time() - 30 * span - number / 32 for span in range(16, 0, -1)]
        pace = [[at, at + 30, 100, wait + 0.05, wait, 0.048, 0.001, 0.001] for at in starts]
        changes = {"task": task, "pace": pace, "updated_at": time.time() - 600 * (number % 90 == 5)}
        if number % 200 == 9:
            changes.update(status="failed", error="OSError: No space left on device")
        store(f"{folder}/{task_file(task)}", "task_1.json", **changes)
    secs, _, lines = report(folder)
    assert any("worker:7 takes" in line for line in lines)
    rows = sum(max(len(line) - 1, 0) // COLUMNS + 1 for line in lines)
    return [
        Result("1,000 tasks", "", f"{secs:.2f} s", "3 s", secs < 3),
        Result(f"its rows of {COLUMNS} columns", "", str(rows), str(LINES), rows <= LINES),
    ]


def many_runs(folder: str) -> list[Result]:
    commands = {f"{folder}/trial_{n}": ["train.py", f"--rate={n / 1000}"] for n in range(100)}
    runs = [generate(name, 10**4, 100, command=command) for name, command in commands.items()]
    width = max(map(len, report(*runs).lines))
    return [Result("the longest line for 100 runs", "", str(width), str(COLUMNS), width <= COLUMNS)]


if __name__ == "__main__":
    show([long_runs, many_tasks, many_runs])
