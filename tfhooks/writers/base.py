"""What every destination of records can do."""

from __future__ import annotations

import abc
import weakref
from typing import Any, Callable, Hashable, Iterable, Mapping, NamedTuple, Sequence, Tuple, Union

from tfhooks.core.outcome import Outcome
from tfhooks.core.records import Values

Timed = Tuple[int, Mapping[str, float], float]  # A record's step, values and time.
WriterFunction = Callable[[int, Values], Any]
Writers = Union[WriterFunction, Iterable[WriterFunction], None]  # As users give them.


class Model(NamedTuple):
    """Whose records a writer gets. `id` tells apart the models that one folder holds in turn."""

    folder: str | None = None
    id: str | None = None


class Writer(abc.ABC):
    """A destination of records. Only `__call__` is required of a subclass."""

    is_console = False
    needs_ending = False  # Whether even flushed records are lost if the process just dies.
    most_records_at_once = 1  # The limit for one call of `write_all`.

    @abc.abstractmethod
    def __call__(self, step: int, values: Mapping[str, float]) -> None: ...

    @property
    def destination(self) -> Hashable:
        """Two writers that put records in the same place have equal destinations."""
        return type(self)

    def write_all(self, records: Sequence[Timed]) -> None:
        for step, values, at in records:
            self(step, Values(values, at))

    def for_model(self, model: Model) -> Writer:
        """The writer that this model's records go to. Raises if they could not be written.

        It is called on the training thread before each session.
        """
        return self

    def set_aside(self) -> None:  # noqa: B027
        """Makes room for a new model's curve, without losing the earlier model's."""

    def rewind(self, step: int) -> None:  # noqa: B027
        """Takes back the records after `step`, because training goes on from there."""

    def flush(self) -> None:  # noqa: B027
        """Makes the records so far safe from a kill."""

    def note_outcome(self, outcome: Outcome) -> None:  # noqa: B027
        """Says how a session is ending, before `close`. It must not block."""

    def close(self) -> None:
        """Called as each session ends. A later record must still be accepted."""
        self.flush()

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class FunctionWriter(Writer):
    """A user's function of `(step, values)`, or an object that may have `flush` and `close`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, step: int, values: Mapping[str, float]) -> None:
        self._function(step, values)

    @property
    def destination(self) -> Hashable:
        return id(self._function)

    def flush(self) -> None:
        getattr(self._function, "flush", super().flush)()

    def close(self) -> None:
        getattr(self._function, "close", super().close)()

    def __repr__(self) -> str:
        return getattr(self._function, "__qualname__", repr(self._function))


# A function that several hooks share gets one writer, and so is called from one thread.
_by_function: weakref.WeakValueDictionary[int, Writer] = weakref.WeakValueDictionary()


def as_writer(given: Any) -> Writer:
    if isinstance(given, Writer):
        return given
    if not callable(given) or isinstance(given, type):
        raise TypeError(
            f"{given!r} is not a writer. Give objects such as tfhooks.JsonlWriter(path), or "
            "functions of (step, values)."
        )
    return _by_function.setdefault(id(given), FunctionWriter(given))


def distinct(writers: Iterable[Writer]) -> list[Writer]:
    """One writer for each destination."""
    return list({writer.destination: writer for writer in writers}.values())


def without_console(writers: Iterable[Writer]) -> list[Writer]:
    return [writer for writer in writers if not writer.is_console]
