"""Runs ratings.py on a cluster of five processes on this machine, and prints its report.

It stands in for a scheduler: each task gets the same `tfhooks run` and its own TF_CONFIG. Worker 1
is given a slow input.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TFHOOKS = [sys.executable, "-m", "tfhooks"]
RUN = [*TFHOOKS, "run", "--best", "loss", "--patience", "2", "--every", "1000"]
SCRIPT = str(Path(__file__).with_name("ratings.py"))


def free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [f"localhost:{probe.getsockname()[1]}" for probe in probes]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_dir", type=Path, help="each task's output is kept there too")
    folder = parser.parse_args().model_dir or Path(tempfile.mkdtemp(prefix="tfhooks-example-"))
    folder.mkdir(parents=True, exist_ok=True)
    chief, server, *workers = free_addresses(4)
    cluster = {"chief": [chief], "ps": [server], "worker": workers}

    with contextlib.ExitStack() as stack:

        def start(role: str, index: int = 0, *flags: str) -> subprocess.Popen[bytes]:
            config = json.dumps({"cluster": cluster, "task": {"type": role, "index": index}})
            log = stack.enter_context(open(folder / f"{role}-{index}.log", "a"))
            command = [*RUN, SCRIPT, f"--model_dir={folder}", *flags]
            environment = {**os.environ, "TF_CONFIG": config}
            task = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            stack.enter_context(task)
            stack.callback(task.terminate)  # A parameter server never ends by itself.
            return task

        print(f"Training in {folder}, where each task has a .log file.", flush=True)
        start("ps")
        tasks = [start("chief"), start("evaluator")]
        # A worker that comes before the chief's variables sleeps for 30 seconds.
        while not (folder / "checkpoint").exists() and tasks[0].poll() is None:
            time.sleep(0.1)
        tasks += [start("worker", 0), start("worker", 1, "--delay=0.05")]
        while True:
            codes = [task.poll() for task in tasks]
            if any(codes):
                sys.exit(f"A task has failed. See the .log files in {folder}.")
            if None not in codes:
                break
            time.sleep(0.1)
    return subprocess.call([*TFHOOKS, "report", str(folder)])


if __name__ == "__main__":
    sys.exit(main())
