"""Runs ratings.py on a cluster of five processes on this machine, and prints its report.

It stands in for a scheduler: each task gets the same `tfhooks run` and its own TF_CONFIG. Worker 1
is given a slow input.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Callable

TFHOOKS = [sys.executable, "-m", "tfhooks"]
RUN = [*TFHOOKS, "run", "--best", "loss", "--patience", "2", "--every", "1000"]
SCRIPT = str(Path(__file__).with_name("ratings.py"))
GRACE_SECS = 10.0


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [f"localhost:{probe.getsockname()[1]}" for probe in probes]


def end_all(tasks: list[subprocess.Popen[bytes]]) -> None:
    """SIGTERM lets a task write its last records. One that is still there afterwards is killed."""
    deadline = time.monotonic() + GRACE_SECS
    try:
        for task in tasks:
            task.terminate()
        while any(task.poll() is None for task in tasks) and time.monotonic() < deadline:
            time.sleep(0.1)
    finally:
        for task in tasks:
            task.kill()
            task.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_dir", type=Path, help="each task's output is kept there too")
    folder = parser.parse_args().model_dir or Path(tempfile.mkdtemp(prefix="tfhooks-example-"))
    folder.mkdir(parents=True, exist_ok=True)
    chief, server, *workers = free_addresses(4)
    cluster = {"chief": [chief], "ps": [server], "worker": workers}
    tasks: list[subprocess.Popen[bytes]] = []

    def start(role: str, index: int = 0, *flags: str) -> None:
        config = json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})
        command = [*RUN, SCRIPT, f"--model_dir={folder}", *flags]
        environment = {**os.environ, "TF_CONFIG": config}
        with open(folder / f"{role}-{index}.log", "a") as log:
            tasks.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))

    def wait_until(condition: Callable[[], bool]) -> None:
        while True:
            is_met = condition()
            if any(task.poll() for task in tasks):  # The others would wait for it for ever.
                sys.exit(f"A task has failed. See the .log files in {folder}.")
            if is_met:
                return
            time.sleep(0.1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    print(f"Training in {folder}, where each task has a .log file.", flush=True)
    try:
        for role in ("ps", "chief", "evaluator"):
            start(role)
        # A worker that comes before the chief's variables sleeps for 30 seconds.
        wait_until((folder / "checkpoint").exists)
        start("worker", 0)
        start("worker", 1, "--delay=0.05")
        # The parameter server never ends by itself.
        wait_until(lambda: all(task.poll() is not None for task in tasks[1:]))
    finally:
        end_all(tasks)
    return subprocess.call([*TFHOOKS, "report", str(folder)])


if __name__ == "__main__":
    sys.exit(main())
