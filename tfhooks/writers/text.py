"""A text file that grows a record at a time: appended to on a disk, in parts on an object store."""

from __future__ import annotations

import abc
import contextlib
import io
import math
import os
import re
import shutil
from typing import Any, BinaryIO, Callable, Iterable, Iterator

from tfhooks.compat.lazy import tf
from tfhooks.core.log import logger
from tfhooks.core.records import Record
from tfhooks.files import (
    Path,
    exists,
    free_name,
    is_local,
    locked,
    move,
    names_in,
    numbered,
    read_bytes,
    replacing,
    require_writable,
    sync,
    write_atomically,
)
from tfhooks.writers.file import PART_BYTES, FileWriter, Sink

_FIRST_LINE_BYTES, _BLOCK_BYTES = 1024, 1 << 20
_ZEROS = bytes(8)  # A power cut leaves these in a file, which `rewind` then mends.


class TextWriter(FileWriter):
    """A writer of lines. A subclass gives the format."""

    _HEADER = b""

    def __init__(self, path: Path) -> None:
        super().__init__("path", path)

    def _check(self) -> None:
        if tf.io.gfile.isdir(self._path):
            raise OSError(f'"{self._path}" is a folder. Give {type(self).__name__} a file\'s name.')
        if not (is_local(self._path) and os.path.exists(self._path)):
            require_writable(os.path.dirname(self._path))
        elif not os.access(self._path, os.W_OK):
            raise OSError(f'Cannot write to "{self._path}". Allow it, or choose another file.')
        elif os.path.isfile(self._path):
            with open(self._path, "rb") as file, locked(file):
                self._inspect(file)

    def _new_sink(self) -> Sink:
        if is_local(self._path):
            return _AppendedFile(self._path, self._HEADER, self._repair_end)
        return _Parts(self._path, self._HEADER)

    def _inspect(self, file: BinaryIO) -> bytes:
        """Raises unless an existing file is in this format. Returns its torn last line, if any."""
        first_line = file.readline(_FIRST_LINE_BYTES)
        file.seek(max(file.seek(0, io.SEEK_END) - len(_ZEROS), 0))
        if first_line.startswith(_ZEROS) or file.read() == _ZEROS:
            return b""
        if first_line.strip():
            self._check_first_line(first_line)
        return self._torn_line(file)

    def _repair_end(self, file: BinaryIO) -> None:
        """Makes an existing file end with a whole line, which a killed job's may not."""
        torn = self._inspect(file)
        end = file.seek(0, io.SEEK_END) - len(torn)
        if torn:
            warn_of_torn_line(self._path, torn, "removed")
            file.truncate(end)
        file.seek(max(end - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            self._before_ending_last_line(file)
            file.seek(end)
            file.write(b"\n")

    def _before_ending_last_line(self, file: BinaryIO) -> None:
        """The last line has no newline, and is about to get one."""

    @property
    def _owner_file(self) -> str:
        folder, name = os.path.split(self._path)
        return os.path.join(folder, f".{name}.tfhooks")

    @property
    def _evaluators_path(self) -> str:
        return evaluators_file(self._path)

    def _alternatives(self, name: str) -> Iterator[str]:
        stem, extension = os.path.splitext(self._path)
        return numbered(f"{stem}.{name}", extension)

    def _move_all(self) -> str | None:
        parts = parts_of(self._path)
        if not any(self._records_after(0, part) for part in parts.values()):
            return None
        aside = next(path for path in self._alternatives("earlier") if not exists(path))
        for number, part in parts.items():
            move(_resolved(part), _part(aside, number))
        return aside

    def _remove_after(self, step: float) -> None:
        stem, extension = os.path.splitext(self._path)
        aside = self._at(f"{stem}.abandoned{extension}")
        for part in reversed(list(parts_of(self._path).values())):
            with contextlib.ExitStack() as stack:
                if is_local(part):
                    stack.enter_context(locked(stack.enter_context(open(part, "rb"))))
                late = self._records_after(step, part)
                if not late:
                    return
                aside._append([(record.step, record.values, record.time) for record in late])
                aside.close()
                lines = self._lines(part, io.BytesIO(read_bytes(part)))
                _replace(part, (line for line, it in lines if it is None or it.step <= step))
            logger.info(
                'The job resumes after step %d, so later records have moved from "%s" to "%s".',
                *(step, part, aside._path),
            )

    def _records_after(self, step: float, part: str) -> list[Record]:
        """If the part is damaged, it keeps its readable lines, and the original is set aside."""
        content = read_bytes(part)
        try:
            lines = self._lines(part, io.BytesIO(content))
            return [record for _, record in lines if record and record.step > step]
        except ValueError:
            aside = free_name(f"{part}.damaged")
            write_atomically(aside, content)
        readable = {}
        for line in io.BytesIO(content.replace(b"\0", b"")):  # A power cut leaves zero bytes.
            with contextlib.suppress(ValueError):
                *_, (_, record) = self._lines(part, filter(None, [self._HEADER, line]))
                readable.update({line: record} if record else {})
        _replace(part, [self._HEADER, *readable])
        logger.warning(
            '"%s" is damaged. It keeps its %d readable lines, and the original is now "%s".',
            *(part, len(readable), aside),
        )
        return [record for record in readable.values() if record.step > step]

    @staticmethod
    @abc.abstractmethod
    def _lines(path: str, lines: Iterable[bytes]) -> Iterator[tuple[bytes, Record | None]]:
        """Each line, with its record. A header, an empty line and a torn last line have none."""

    @abc.abstractmethod
    def _check_first_line(self, line: bytes) -> None:
        """Raises if a file that starts so is not in this writer's format."""

    @abc.abstractmethod
    def _torn_line(self, file: BinaryIO) -> bytes: ...


def number_or_name(value: float) -> float | str:
    """A float, or the format's name for one that is not finite."""
    value = float(value)
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def lines_in(file: BinaryIO, start: bytes = b"") -> Iterator[bytes]:
    """As `splitlines(keepends=True)` of `start` and the rest of the file, a block at a time."""
    block = start + file.readline()
    while block:
        yield from block.splitlines(keepends=True)
        block = file.read(_BLOCK_BYTES) + file.readline()


def warn_of_torn_line(path: str, line: bytes, fate: str) -> None:
    logger.warning(
        'The last line of "%s" is unfinished, as after a kill, and was %s: %r',
        *(path, fate, line[:200].decode(errors="replace")),
    )


def evaluators_file(path: str) -> str:
    """Where a cluster's evaluator keeps the records that belong in `path`.

    >>> evaluators_file("logs/run.csv")
    'logs/run.evaluator.csv'
    """
    stem, extension = os.path.splitext(path)
    return f"{stem}.evaluator{extension}"


def parts_of(path: str) -> dict[int, str]:
    """The parts of a file that exist, in order, by number. `path` itself is number 0."""
    folder, name = os.path.split(path)
    stem, extension = map(re.escape, os.path.splitext(name))
    pattern = re.compile(rf"{stem}(?:\.part-(\d+))?{extension}")
    names = names_in(folder or ".")
    numbers = sorted(int(match[1] or 0) for match in map(pattern.fullmatch, names) if match)
    return {number: _part(path, number) for number in numbers}


def _part(path: str, number: int) -> str:
    stem, extension = os.path.splitext(path)
    return f"{stem}.part-{number:05d}{extension}" if number else path


def _resolved(path: str) -> str:
    return os.path.realpath(path) if is_local(path) else path


def _replace(path: str, lines: Iterable[bytes]) -> None:
    with replacing(_resolved(path)) as temporary, tf.io.gfile.GFile(temporary, "wb") as file:
        file.write(b"".join(lines))
        if is_local(path):
            shutil.copymode(path, temporary)


def _was_replaced(opened: os.stat_result, path: str) -> bool:
    if opened.st_nlink:
        return False
    return not (os.path.exists(path) and os.path.samestat(opened, os.stat(path)))  # /dev/stdout.


class _AppendedFile(Sink):
    """Records go out in one unbuffered write, so that a kill falls between two records."""

    def __init__(self, path: str, header: bytes, repair_end: Callable[[BinaryIO], None]) -> None:
        super().__init__()
        self._path, self._header, self._repair_end = path, header, repair_end
        self._file: io.FileIO | None = None
        self._size: int | None = None  # After our last write.

    def write(self, records: list[bytes]) -> None:
        while True:
            if self._file is None:
                os.makedirs(os.path.dirname(self._path), exist_ok=True)
                self._file, self._size = io.FileIO(self._path, "a"), None
            with locked(self._file):
                status = os.fstat(self._file.fileno())
                if not _was_replaced(status, self._path):
                    self._append(self._file, records, status)
                    return
            self.close()  # An editor or a resumed job has put another file in its place.

    def _append(self, file: io.FileIO, records: list[bytes], status: os.stat_result) -> None:
        size, is_first = status.st_size, self._size is None
        if size and size != self._size:  # Another job wrote last, and may have been killed.
            with open(self._path, "r+b") as existing:
                self._repair_end(existing)
                size = existing.seek(0, io.SEEK_END)
        unwritten = b"".join([self._header, *records] if is_first and not size else records)
        self._size = size + len(unwritten)
        try:
            while unwritten:
                unwritten = unwritten[file.write(unwritten) :]
        except OSError:
            self._size = None
            with contextlib.suppress(OSError):
                file.truncate(size)  # A full disk takes part of a record.
            raise

    def flush(self) -> None:
        if self._file is not None:
            sync(self._path)

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._let_go()

    def reset_in_child(self) -> None:
        """A lock on a file belongs to the open file, which a fork shares with its parent."""
        self._let_go()

    def _let_go(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


class _Parts(Sink):
    """Each flush uploads the newest part. Parts of earlier runs are left as they are."""

    def __init__(self, path: str, header: bytes) -> None:
        super().__init__()
        self._path, self._header = path, header
        self._file: Any = None
        self._size = 0

    def write(self, records: list[bytes]) -> None:
        for record in records:
            self._write(record)

    def _write(self, record: bytes) -> None:
        if self._size + len(record) > PART_BYTES:
            self.close()
        if self._file is None:
            tf.io.gfile.makedirs(os.path.dirname(self._path))
            number = max(parts_of(self._path), default=-1) + 1
            self._file = tf.io.gfile.GFile(_part(self._path, number), "wb")
        self._file.write(record if self._size else self._header + record)
        self._size += len(record)

    def flush(self) -> None:
        if self._file is not None:
            self._file.flush()

    def close(self) -> None:
        self.flush()  # If the upload fails, the part stays open for another try.
        file, self._file, self._size = self._file, None, 0
        if file is not None:
            file.close()
