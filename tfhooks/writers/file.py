"""What the writers of files have in common."""

from __future__ import annotations

import abc
import contextlib
import copy
import itertools
import os
import time
import weakref
from typing import Any, Hashable, Iterator, Mapping, Sequence

from tfhooks.compat.lazy import tf
from tfhooks.core.cluster import is_chief, is_evaluator
from tfhooks.core.locks import Lock, in_forked_children
from tfhooks.core.log import logger
from tfhooks.files import (
    OUR_FOLDER,
    Path,
    absolute,
    as_path,
    exists,
    is_inside,
    is_local,
    is_text,
    load_own_json,
    locked,
    passes,
    store_json,
)
from tfhooks.writers.base import Model, Timed, Writer

# TensorFlow uploads a whole object again at each flush, so a file there goes on in a new part.
PART_BYTES = 256 * 1024

_OWNER_FIELDS = {"folder": is_text, "id": lambda value: value is None or is_text(value)}


class Sink(abc.ABC):
    """An open destination. `FileWriter` calls it under `lock`."""

    def __init__(self) -> None:
        self.lock = Lock()

    @abc.abstractmethod
    def write(self, records: list[bytes]) -> None: ...

    @abc.abstractmethod
    def flush(self) -> None: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Flushes and lets go of the file. The next `write` opens one again."""

    def reset_in_child(self) -> None:  # noqa: B027
        """Called in a process that has just been forked."""


# Two writers of one path share a sink, or they would both write a header, or the same part.
_sinks: weakref.WeakValueDictionary[Hashable, Sink] = weakref.WeakValueDictionary()
_sinks_lock = Lock()


@in_forked_children
def _reset_sinks() -> None:
    for sink in _sinks.values():
        sink.reset_in_child()


class FileWriter(Writer):
    """A writer that opens its file at the first record, and only in the chief's process.

    A cluster's evaluator writes to a path of its own beside the chief's, with "evaluator" in its
    name. Only the chief takes records back from either, as it alone knows of a roll-back.
    """

    _is_the_evaluators = False

    def __init__(self, argument: str, path: Path) -> None:
        self._path = absolute(as_path(argument, path))
        self._sink: Sink | None = None
        if type(self).__call__ is FileWriter.__call__:  # A subclass's own must get each record.
            self.most_records_at_once = 256

    def __call__(self, step: int, values: Mapping[str, float]) -> None:
        at = getattr(values, "time", None)
        self._append([(int(step), values, time.time() if at is None else at)])

    @property
    def destination(self) -> Hashable:
        return type(self), self._path

    def write_all(self, records: Sequence[Timed]) -> None:
        (self._append if self.most_records_at_once > 1 else super().write_all)(records)

    def _append(self, records: Sequence[Timed]) -> None:
        if self._sink is None:
            if not self._is_ours:
                return
            with _sinks_lock:
                self._sink = _sinks.setdefault(self.destination, self._new_sink())
        encoded = list(itertools.starmap(self._encode, records))
        with self._sink.lock:
            self._sink.write(encoded)

    def check(self) -> None:
        """Raises an error that names the path if records could not be added to it."""
        if self._is_ours:
            self._check()

    def flush(self) -> None:
        """Gets the records onto the disk, or uploads them to an object store."""
        if self._sink is not None:
            with self._sink.lock:
                self._sink.flush()

    def close(self) -> None:
        """Flushes and closes the file. A later record is appended as usual."""
        if self._sink is not None:
            with self._sink.lock:
                self._sink.close()
            self._sink = None

    def for_model(self, model: Model) -> Writer:
        """If this path has another model's records, the writer that is returned has another."""
        if is_evaluator() and not self._is_the_evaluators:
            chiefs = self
            with self._tolerating("cannot tell whose records it has"):
                chiefs = self._free_for(model.folder)[0] if model.folder else self
            return chiefs._for_the_evaluator().for_model(model)
        is_sound = passes(self._path, self.check)
        ours = os.path.join(model.folder or "", OUR_FOLDER)
        if is_sound and model.folder and self._is_kept and not is_inside(self._path, ours):
            with self._tolerating("cannot tell whose records it has"), _alone_beside(self._path):
                return self._claimed_for(model, model.folder)
        return self

    def set_aside(self) -> None:
        for writer in self._kept_writers():
            with writer._tolerating("keeps the records of an earlier model"):
                writer.close()
                aside = writer._move_all()
                if aside:
                    logger.warning(
                        '"%s" had the records of an earlier model. They are now in "%s".',
                        *(writer._path, aside),
                    )

    def rewind(self, step: float) -> None:
        for writer in self._kept_writers():
            with writer._tolerating(f"keeps its records after step {step}"):
                writer.close()
                writer._remove_after(step)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._path!r})"

    def _free_for(self, folder: str) -> tuple[FileWriter, dict[str, Any] | None]:
        """The first of this path and its alternatives that no other existing model_dir owns."""
        for path in itertools.chain([self._path], self._alternatives(os.path.basename(folder))):
            writer = self if path == self._path else self._at(path)
            owner = load_own_json(writer._owner_file, _OWNER_FIELDS)
            is_free = owner is None or owner["folder"] == folder or not exists(owner["folder"])
            if is_free or is_inside(path, folder):  # A copied folder names its original as owner.
                break
        return writer, owner

    def _claimed_for(self, model: Model, folder: str) -> FileWriter:
        writer, owner = self._free_for(folder)
        if owner is None or Model(owner["folder"], owner["id"]) != model:
            if owner and owner["id"] and model.id and owner["id"] != model.id:
                writer.set_aside()
            with writer._tolerating("cannot note whose records it has"):
                store_json(writer._owner_file, model._asdict())
            if writer is not self:
                logger.warning(
                    '"%s" has the records of another model, so those of "%s" go to "%s".',
                    *(self._path, folder, writer._path),
                )
        return writer

    def _at(self, path: str) -> FileWriter:
        other = copy.copy(self)
        other._path, other._sink = path, None
        return other

    def _for_the_evaluator(self) -> FileWriter:
        other = self._at(self._path if self._is_a_stream else self._evaluators_path)
        other._is_the_evaluators = True
        return other

    def _kept_writers(self) -> list[FileWriter]:
        if not self._is_kept:
            return []
        return [self] if self._is_the_evaluators else [self, self._for_the_evaluator()]

    @property
    def _is_ours(self) -> bool:
        return self._is_the_evaluators or is_chief()

    @property
    def _is_kept(self) -> bool:
        """Whether this process keeps records here."""
        return self._is_ours and not self._is_a_stream

    @property
    def _is_a_stream(self) -> bool:
        """A pipe or /dev/stdout only passes records on."""
        path = self._path
        is_special = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
        return is_special or path.startswith(("/dev/std", "/dev/fd/"))

    @contextlib.contextmanager
    def _tolerating(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, tf.errors.OpError) as error:
            logger.warning("%r %s: %s", self, consequence, error)

    @property
    @abc.abstractmethod
    def _owner_file(self) -> str:
        """Where it is noted which model these records belong to."""

    @property
    @abc.abstractmethod
    def _evaluators_path(self) -> str: ...

    @abc.abstractmethod
    def _alternatives(self, name: str) -> Iterator[str]:
        """Other paths like this one, for the model of this name."""

    @abc.abstractmethod
    def _check(self) -> None: ...

    @abc.abstractmethod
    def _move_all(self) -> str | None:
        """Moves the records away if any is past step 0, and returns their new path."""

    @abc.abstractmethod
    def _remove_after(self, step: float) -> None: ...

    @abc.abstractmethod
    def _new_sink(self) -> Sink: ...

    @abc.abstractmethod
    def _encode(self, step: int, values: Mapping[str, float], at: float) -> bytes: ...


@contextlib.contextmanager
def _alone_beside(path: str) -> Iterator[None]:
    """Jobs that start at the same moment take turns at claiming a path."""
    with contextlib.ExitStack() as stack:
        if is_local(path):
            with contextlib.suppress(OSError):  # Windows cannot open a folder.
                folder = os.open(os.path.dirname(path), os.O_RDONLY)
                stack.callback(os.close, folder)
                stack.enter_context(locked(folder))
        yield
