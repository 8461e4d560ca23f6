"""Waits for a script to import a module, so that tfhooks does not import it first.

Importing has effects. TensorFlow reads environment variables as it loads, and `multiprocessing`
notes which module is `__main__` and registers an exit handler.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any, Callable, Collection, Iterator

from tfhooks.compat.modern import attach_estimator, enable_estimator
from tfhooks.script.errors import refusing

# These packages import TensorFlow, and tfhooks cannot use them while they are half imported.
_NEEDED_WHOLE = ("keras", "tensorboard", "tensorflow_core", "tensorflow_estimator", "tf_keras")


@contextlib.contextmanager
def when_tensorflow_is_imported(callback: Callable[[], object]) -> Iterator[None]:
    """A context that makes `tf.estimator` available as TensorFlow is imported, and calls back."""

    def when_all_is_imported() -> None:
        attach_estimator()
        callback()

    with when_imported("tensorflow", _enable_estimator), when_imported(
        "tensorflow", when_all_is_imported, outside=(*_NEEDED_WHOLE, "tfhooks")
    ):
        yield


def _enable_estimator() -> None:
    with refusing(ImportError, RuntimeError):
        enable_estimator()


@contextlib.contextmanager
def when_imported(
    name: str, callback: Callable[[], object], outside: Collection[str] = ()
) -> Iterator[None]:
    """A context that calls back once the module `name` is imported, or at once if it already is.

    If a module of one of the packages in `outside` imports it, the call waits for that module too.
    """
    finder: Any = _Finder(name, callback, outside)
    sys.meta_path.insert(0, finder)
    try:
        finder.call_back_if_imported()
        yield
    finally:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not finder]


class _Finder:
    """Lets Python's other finders find a module, and notices when that module's code has run."""

    def __init__(self, name: str, callback: Callable[[], object], outside: Collection[str]) -> None:
        self._name, self._callback, self._outside = name, callback, outside
        self._is_importing = self._is_done = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        is_awaited = name == self._name or name.partition(".")[0] in self._outside
        if not is_awaited or self._is_importing or self._is_done:
            return None
        finders: list[Any] = [each for each in sys.meta_path if hasattr(each, "find_spec")]
        specs = (each.find_spec(name, path, target) for each in finders[finders.index(self) + 1 :])
        spec = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def call_back_if_imported(self) -> None:
        if sys.modules.get(self._name) and not self._is_importing and not self._is_done:
            self._is_done = True
            self._callback()

    def _execute(self, execute: Callable[[Any], None], module: types.ModuleType) -> None:
        was_importing, self._is_importing = self._is_importing, True
        try:
            execute(module)
        finally:
            self._is_importing = was_importing
        self.call_back_if_imported()
