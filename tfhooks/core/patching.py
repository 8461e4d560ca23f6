"""Replaces an attribute for a while, where TensorFlow or Keras offers no other way in."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, ContextManager, Iterator

from tfhooks.core.locks import Lock


@contextlib.contextmanager
def patched(*patches: tuple[Any, str, Any]) -> Iterator[None]:
    """A context in which each `(owner, name, value)` is set, on a class, a module or an object."""
    with contextlib.ExitStack() as stack:
        for owner, name, value in patches:
            stack.callback(_restore, owner, name, value, vars(owner).get(name, _INHERITED))
            _set(owner, name, value)
        yield


def wrapped_method(owner: object, name: str, wrapper: Callable[..., Any]) -> ContextManager[None]:
    """A context in which `owner.name(...)` calls `wrapper(the original, ...)`."""
    return patched((owner, name, functools.partial(wrapper, getattr(owner, name))))


_INHERITED = object()


def _set(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        setattr(owner, name, value)
    else:
        vars(owner)[name] = value  # Keras would track a value that goes through setattr.


def _restore(owner: Any, name: str, ours: Any, before: Any) -> None:
    if vars(owner).get(name) is not ours:  # Someone else has replaced it since.
        return
    if before is not _INHERITED:
        _set(owner, name, before)
    elif isinstance(owner, type):
        delattr(owner, name)
    else:
        del vars(owner)[name]


class Listeners:
    """Keeps the patches of `install()` in place for as long as anyone listens, on any thread."""

    def __init__(self, install: Callable[[], ContextManager[Any]]) -> None:
        self.all: list[Any] = []
        self._install = install
        self._installed = contextlib.ExitStack()
        self._lock = Lock()

    @contextlib.contextmanager
    def including(self, listener: Any) -> Iterator[None]:
        with self._lock:
            if not self.all:
                self._installed.enter_context(self._install())
            self.all = [*self.all, listener]
        try:
            yield
        finally:
            with self._lock:
                self.all = [each for each in self.all if each is not listener]
                if not self.all:
                    self._installed.close()
