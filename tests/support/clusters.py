"""Real clusters on loopback: one process a task, each with its own `TF_CONFIG`."""

import contextlib
import json
import socket
import time
from typing import NamedTuple

from tests.support.python import Python


class Task(NamedTuple):
    exit_code: int
    output: str  # stdout and stderr


def run_cluster(script, jobs, *args, timeout_secs=200):
    """Runs `python script args` for each task of `jobs`, and returns `Cluster.finish()`."""
    with Cluster(jobs, script, *args) as cluster:
        return cluster.finish(timeout_secs)


class Cluster:
    """Starts `python arguments` for each task of `jobs`, such as `{"chief": 1, "worker": 2}`."""

    def __init__(self, jobs, *arguments):
        names = [f"{job}:{index}" for job, count in jobs.items() for index in range(count)]
        addresses = iter(_free_addresses(len(names)))
        self._spec = {job: [next(addresses) for _ in range(count)] for job, count in jobs.items()}
        self._arguments, self._processes = arguments, {}
        for name in names:
            self._start(name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes.values():
            process.finish(0)

    def restart(self, name):
        self._processes[name].finish(0)
        self._start(name)

    def wait_until(self, condition, timeout_secs=200):
        """Fails with every task's output if one of them ends first."""
        deadline = time.monotonic() + timeout_secs
        while not condition():
            has_ended = any(process.poll() is not None for process in self._processes.values())
            assert not has_ended and time.monotonic() < deadline, _report(self._end())  # noqa: PT018
            time.sleep(0.05)

    def finish(self, timeout_secs=200):
        """Returns `{"chief:0": Task, "worker:0": Task, ...}`.

        It fails with every task's output if one of them fails or hangs. Parameter servers never
        exit: they are killed, and left out.
        """
        awaited = [name for name in self._processes if not name.startswith("ps:")]
        _wait([self._processes[name] for name in awaited], timeout_secs)
        tasks = self._end()
        assert all(tasks[name].exit_code == 0 for name in awaited), _report(tasks)
        return {name: tasks[name] for name in awaited}

    def _start(self, name):
        job, index = name.split(":")
        config = json.dumps({"cluster": self._spec, "task": {"type": job, "index": int(index)}})
        self._processes[name] = Python(*self._arguments, env={"TF_CONFIG": config})

    def _end(self):
        ends = {name: process.finish(0) for name, process in self._processes.items()}
        return {name: Task(end.returncode, end.stdout + end.stderr) for name, end in ends.items()}


def config_of(role, **jobs):
    """`TF_CONFIG` for a task that runs in the tests' own process, and so starts no server."""
    cluster = {job: ["localhost:0"] * count for job, count in {"chief": 1, **jobs}.items()}
    return json.dumps({"cluster": cluster, "task": {"type": role, "index": 0}})


def _report(tasks):
    return "\n".join(
        f"===== {name}: {'still running' if code is None else f'exit code {code}'}\n{output}"
        for name, (code, output) in tasks.items()
    )


def _wait(processes, timeout_secs):
    """Until all have ended, or one has failed: the others might wait for it for ever."""
    deadline = time.monotonic() + timeout_secs
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        if any(codes) or None not in codes:
            return
        time.sleep(0.05)


def _free_addresses(count):
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [f"localhost:{probe.getsockname()[1]}" for probe in probes]
