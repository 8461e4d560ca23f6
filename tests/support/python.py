"""Python processes that start at once, as forks of one that has only imported TensorFlow."""

import atexit
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import warnings

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tensorflow"])


class Python:
    """Runs a file, `-m MODULE` or `-c CODE` with its arguments. It is killed as a `with` ends."""

    def __init__(self, *arguments, cwd=None, env=None):
        self._arguments = [str(each) for each in arguments]
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [os.path.join(self._folder.name, name) for name in ("out", "err")]
        setting = str(cwd or os.getcwd()), {**os.environ, **(env or {})}, self._outputs
        self._process = _FORKS.Process(target=_main, args=(self._arguments, *setting))
        self._process.start()
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._process.join()

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def finish(self, timeout_secs=200):
        """Waits for the end. The result has `returncode`, `stdout` and `stderr`."""
        with self:
            self._process.join(timeout_secs)
            code = self.poll()
        texts = []
        for path in self._outputs:
            with open(path, "a+", encoding="utf-8", errors="replace") as file:
                file.seek(0)
                texts.append(file.read())
        return subprocess.CompletedProcess(self._arguments, code, *texts)


def run_python(*arguments, expect=0, **options):
    result = Python(*arguments, **options).finish()
    assert result.returncode == expect, result.stdout + result.stderr
    return result


def _main(arguments, cwd, environment, outputs):
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    warnings.simplefilter("ignore")
    multiprocessing.current_process().name = "MainProcess"
    first, *rest = arguments
    sys.argv = rest if first in ("-m", "-c") else arguments
    sys.path.insert(0, cwd if first in ("-m", "-c") else os.path.dirname(os.path.abspath(first)))
    try:
        if first == "-m":
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif first == "-c":
            exec(rest[0], {"__name__": "__main__"})
        else:
            runpy.run_path(first, run_name="__main__")
    except SystemExit as stop:
        sys.exit(stop.code or 0)  # Python 3.7's multiprocessing takes None for a failure.
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them.
