"""Lets a call that is put off see its variables as they were when it was asked for.

A script may rebind what its `input_fn` reads as soon as `train` returns, as in `data = test_set`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from typing import Any, Iterator, NamedTuple

from absl import flags

from tfhooks.graph.places import is_users_file

_UNBOUND = object()
_MOST_ITEMS = 1000  # A larger container holds data, and its items are not looked into.


class _Binding(NamedTuple):
    """A key of a namespace or a dict; a closure's cell; or, with no key, all of a list."""

    holder: Any
    key: Any = None

    def get(self) -> Any:
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, _UNBOUND)
        if isinstance(self.holder, list):
            return list(self.holder)
        try:
            return self.holder.cell_contents
        except ValueError:
            return _UNBOUND

    def set(self, value: Any) -> None:
        if isinstance(self.holder, list):
            self.holder[:] = value
        elif not isinstance(self.holder, dict):
            self.holder.cell_contents = value
            if value is _UNBOUND:
                del self.holder.cell_contents
        elif value is _UNBOUND:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value

    def holds(self, value: Any) -> bool:
        if isinstance(self.holder, list):
            return list(map(id, self.holder)) == list(map(id, value))
        return self.get() is value


class Bindings:
    """The flags, and the variables, attributes and items that these functions can reach."""

    def __init__(self, *functions: Any) -> None:
        found = [_Binding(vars(flags.FLAGS[name]), "_value") for name in flags.FLAGS]
        self._before = [(each, each.get()) for each in (*found, *_reachable(functions))]

    def keep_changed(self) -> None:
        """Forgets those that are still the same, so that the functions may change them freely."""
        self._before = [(each, value) for each, value in self._before if not each.holds(value)]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        now = [(each, each.get()) for each, _ in self._before]
        for each, value in self._before:
            each.set(value)
        try:
            yield
        finally:
            self._before = [(each, each.get()) for each, _ in self._before]
            for each, value in now:
                each.set(value)


def _reachable(functions: tuple[Any, ...]) -> list[_Binding]:
    """Of modules, classes and objects, only the attributes that the user's code names."""
    bindings: list[_Binding] = []
    names = {"__call__"}
    namespaces: dict[int, tuple[Any, set[str]]] = {}  # Each with the names that are done.
    seen: dict[int, Any] = {}
    pending = list(functions)
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            own, inner, spaces = _parts(value, names)
            bindings += own
            pending += inner
            namespaces.update({id(s): (s, set()) for s in spaces if id(s) not in namespaces})
        for space, done in () if pending else namespaces.values():
            new = names.intersection(space) - done
            done |= new
            pending += [space[name] for name in new]
            bindings += [_Binding(space, name) for name in new if isinstance(space, dict)]
    return bindings


def _parts(value: Any, names: set[str]) -> tuple[list[_Binding], list[Any], list[Any]]:
    """A value's own bindings, the values in it, and its namespaces. Adds to `names`."""
    kind = type(value)  # `isinstance` would load a lazy module.
    if kind is types.FunctionType:
        cells = [_Binding(cell) for cell in value.__closure__ or ()]
        inner = [*(cell.get() for cell in cells), *(value.__defaults__ or ())]
        if not is_users_file(value.__code__.co_filename):
            return [], inner, []
        names.update(_names_in(value.__code__))
        return cells, inner, [value.__globals__]
    if kind is types.MethodType:
        return [], [value.__func__, value.__self__], []
    if issubclass(kind, functools.partial):
        return [], [value.func, *value.args, *value.keywords.values()], []
    if issubclass(kind, dict):
        keys = list(value) if len(value) <= _MOST_ITEMS else []
        return [_Binding(value, key) for key in keys], [value[key] for key in keys], []
    if issubclass(kind, (list, tuple)):
        inner = list(value) if len(value) <= _MOST_ITEMS else []
        return [_Binding(value)] if issubclass(kind, list) else [], inner, []
    if issubclass(kind, type):
        return [], [], [vars(each) for each in inspect.getmro(value)]
    try:
        return [], [kind], [object.__getattribute__(value, "__dict__")]
    except (AttributeError, TypeError):
        return [], [], []


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return set(code.co_names).union(*inner)
