"""Notices when a script is about to do something that could show that its training is paused."""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import io
import os
import pathlib
import re
import shutil
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, Callable, Iterator

import tensorflow.compat.v1 as tf

from tfhooks.compat.file_io import NATIVE, CheckpointReader
from tfhooks.core.patching import patched
from tfhooks.files import exists, is_inside, is_local, names_in

_TRAININGS_OWN = re.compile(
    r"^(checkpoint|eval|eval_\w+|export|graph\.pbtxt)$|ckpt|tfevents|tfhooks"
)
_STARTS_A_PROCESS = "execv execve fork forkpty posix_spawn posix_spawnp system"

# What a function does to each of its first arguments: it finds, reads or changes that path.
FINDS, READS, APPENDS, CHANGES = "finds", "reads", "appends", "changes"
_EFFECTS = {
    (FINDS,): "access lstat stat FileExists IsDirectory Stat",
    (READS,): "listdir scandir GetChildren GetMatchingFiles",
    (CHANGES,): "remove rmdir rmtree truncate unlink DeleteFile DeleteRecursively",
    (READS, CHANGES): "link CopyFile",
    (CHANGES, CHANGES): "rename replace RenameFile",
}


class Looks:
    """Calls back, with what the script is about to do, before this thread does it.

    Make it before the training starts, when `folder` still has only what was there before.
    """

    def __init__(self, folder: str, callback: Callable[[str], None]) -> None:
        self._folder, self._callback = _resolved(folder), callback
        self._scripts_own = {name for name in names_in(folder) if not _TRAININGS_OWN.search(name)}
        self._thread: int | None = None

    @contextlib.contextmanager
    def watching(self, inputs: set[str], runs_python: bool) -> Iterator[None]:
        """`inputs` are the paths and patterns in the training's graph. Python may read any file."""
        self._inputs, self._runs_python = set(map(_resolved, inputs)), runs_python
        self._thread = threading.get_ident()
        try:
            with patched(*self._patches()):
                yield
        finally:
            self._thread = None  # A module that was imported meanwhile may keep a replacement.

    def _patches(self) -> Iterator[tuple[Any, str, Any]]:
        functions = {**vars(NATIVE), **vars(os), "rmtree": shutil.rmtree}
        checks: dict[Any, Callable[..., str | None]] = {
            functions[name]: functools.partial(self._check_paths, effects)
            for effects, names in _EFFECTS.items()
            for name in names.split()
        }
        for name in set(_STARTS_A_PROCESS.split()) & set(functions):
            checks[functions[name]] = lambda *_, **__: "started a process"
        checks[io.open] = self._check_opening
        checks[os.open] = self._check_flags
        checks[os.chdir] = lambda *_, **__: "changed its working directory"
        checks[os._exit] = lambda *_, **__: "ended"
        checks[time.sleep] = lambda secs: "began to wait" if secs >= 1 else None

        # A module that has said `from os import listdir` holds a reference of its own.
        by_id = {id(real): functools.partial(self._call, real, checks[real]) for real in checks}
        modules = [module for name, module in sys.modules.copy().items() if name != os.name]
        for owner in [*modules, getattr(pathlib, "_NormalAccessor", None)]:
            for name, value in list(getattr(owner, "__dict__", {}).items()):
                if id(value) in by_id:
                    yield owner, name, by_id[id(value)]
        for kind, method, check in [
            (tf.io.gfile.GFile, "__init__", self._check_gfile),
            (tf.gfile.FastGFile, "__init__", self._check_gfile),
            (tf.io.TFRecordWriter, "__init__", self._check_records),
            (CheckpointReader, "__init__", lambda _, path: self._check_opening(path)),
            (subprocess.Popen, "__init__", lambda *_, **__: "started a process"),
            (Connection, "_send_bytes", lambda *_: "sent a message to another process"),
            (threading.Thread, "start", _check_thread),
        ]:
            call = functools.partial(self._call, getattr(kind, method), check)
            yield kind, method, lambda *args, _call=call, **kwargs: _call(*args, **kwargs)

    def _call(self, real: Callable[..., Any], check: Any, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if threading.get_ident() == thread:
            self._thread, action = None, None  # The check looks at files too.
            with contextlib.suppress(TypeError, ValueError):  # The real function reports these.
                action = check(*args, **kwargs)
            self._thread = thread
            if action:
                self._callback(action)
        return real(*args, **kwargs)

    def _check_paths(self, effects: tuple[str, ...], *args: Any, **kwargs: Any) -> str | None:
        paths = [*args, *kwargs.values()] or [os.curdir]
        return next(filter(None, map(self._check_path, effects, paths)), None)

    def _check_opening(self, file: Any, mode: str = "r", *_: Any, **__: Any) -> str | None:
        effect = APPENDS if "a" in mode else READS if set(mode).isdisjoint("wx+") else CHANGES
        return self._check_path(effect, file)

    def _check_records(self, _: Any, path: Any, options: Any = None) -> str | None:
        """Scripts such as BERT's write their evaluation's data into `model_dir`."""
        self._scripts_own.add(os.path.basename(os.fsdecode(path)))
        return self._check_path(CHANGES, path)

    def _check_gfile(self, _: Any, name: Any, mode: str = "r") -> str | None:
        return self._check_opening(name, mode)

    def _check_flags(self, path: Any, flags: int, *_: Any, **__: Any) -> str | None:
        return self._check_opening(path, "w" if flags & (os.O_WRONLY | os.O_RDWR) else "r")

    def _check_path(self, effect: str, given: Any) -> str | None:
        path, folder = _resolved(os.fsdecode(given)), self._folder
        if effect == CHANGES and is_inside(folder, path):
            return "changed its model_dir"
        if effect in (CHANGES, APPENDS) and self._is_input(path, effect):
            return f'changed "{path}", which the training may read,'
        if not is_inside(path, folder):
            pattern = os.sep.join(path.split(os.sep)[: folder.count(os.sep) + 1])
            matches = "*" in path and fnmatch.fnmatch(folder, pattern)
            return "looked into its model_dir" if matches else None
        name = path[len(folder) + 1 :].partition("/")[0]
        if name in self._scripts_own if name else effect == FINDS:
            return None
        # A file that a script writes there now may well say that its training is complete.
        return (
            "wrote into its model_dir"
            if effect in (CHANGES, APPENDS)
            else "looked into its model_dir"
        )

    def _is_input(self, path: str, effect: str) -> bool:
        if any(is_inside(each, path) or fnmatch.fnmatch(path, each) for each in self._inputs):
            return True
        return self._runs_python and effect == CHANGES and path != os.devnull and exists(path)


def _resolved(path: str) -> str:
    return os.path.realpath(path) if is_local(path) else path.rstrip("/")


def _check_thread(thread: threading.Thread) -> str | None:
    """Another thread could look at the folder unnoticed. Those of tqdm and of tfhooks do not."""
    is_known = thread.name.startswith("tfhooks") or type(thread).__module__.startswith("tqdm")
    return None if is_known else "started a thread"
