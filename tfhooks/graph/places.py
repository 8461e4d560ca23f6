"""Finds the line of the user's own code that made an op or a call."""

from __future__ import annotations

import functools
import linecache
import os
import sys
from typing import Any, Iterable, NamedTuple

_LIBRARIES = (
    "absl",
    "keras",
    "tensorflow",
    "tensorflow_core",
    "tensorflow_estimator",
    "tf_keras",
    "tfhooks",
)


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{shortened(self.file)}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(*self).strip()


def shortened(path: str) -> str:
    """A path as it is shown: relative, if it is below the working directory."""
    try:
        relative = os.path.relpath(path) if os.path.isabs(path) else path
    except (OSError, ValueError):  # That directory has been deleted, or is on another drive.
        return path
    return path if relative.startswith(os.pardir) else relative


def _absolute(file: str) -> str:
    """Before Python 3.9 a script's path stays as it was typed, and the script may call `chdir`."""
    if os.path.isabs(file) or file != getattr(sys.modules["__main__"], "__file__", None):
        return os.path.abspath(file)
    beside = (os.path.join(folder, os.path.basename(file)) for folder in sys.path)
    return os.path.abspath(next(filter(os.path.isfile, [file, *beside]), file))


def is_users_file(file: str) -> bool:
    """Whether this is a file of code that is not TensorFlow's, Python's or ours."""
    file = _absolute(file)
    is_python = os.path.dirname(file) == os.path.dirname(os.__file__)
    return (
        not is_python and not file.startswith(_folders(len(sys.modules))) and os.path.isfile(file)
    )


@functools.lru_cache(maxsize=1)
def _folders(_modules_loaded: int) -> tuple[str, ...]:
    modules = [sys.modules[name] for name in _LIBRARIES if name in sys.modules]
    return tuple(os.path.dirname(module.__file__ or "") + os.sep for module in modules)


def place_in(frames: Iterable[Any]) -> Place | None:
    """The innermost frame of a stack that is the user's."""
    for frame in reversed(list(frames)):
        if is_users_file(frame[0]):
            return Place(_absolute(frame[0]), frame[1])
    return None


def place_of(tensor: Any) -> Place | None:
    """The user's line that made a tensor or an op."""
    return place_in(getattr(tensor, "op", tensor).traceback or ())


def is_from_keras(made: Any) -> bool:
    """Whether Keras made this tensor or op."""
    frames = getattr(getattr(made, "op", made), "traceback", ())
    return any(f"keras{os.sep}" in frame[0] for frame in frames)
