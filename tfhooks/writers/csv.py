"""Format 1 of CSV: a line for each value, so that a name may first appear at any step."""

from __future__ import annotations

import csv
import io
import itertools
import re
from typing import BinaryIO, Iterable, Iterator, Mapping, NamedTuple

from tfhooks.core.log import logger
from tfhooks.core.records import Record, Values, as_cell, from_cell
from tfhooks.writers.text import TextWriter, lines_in, number_or_name, warn_of_torn_line

_COLUMNS = ["step", "time", "name", "value"]
_HOW_TO_SAVE = 'Save it as "CSV UTF-8", with commas between the columns and points in numbers'

_MOST_TITLE_ROWS = 50
# "1,234" alone does not show a decimal comma, because it may be over a thousand.
_WITH_DECIMAL_COMMA = rb"-?(?![1-9]\d{0,2},\d{3}(?![\dEe]))\d[\d.]*,\d+(?:[Ee][+-]?\d+)?"
_GROUPED = re.compile(r"-?[1-9]\d{0,2}(?:_\d{3})+(?:\.\d*)?")

_TORN = Record(-1, Values({}, 0.0))
_PAGE_BYTES = _LONGEST_ROW_BYTES = 4096
# Only what could be the start of a row of ours may be removed. A stray quote does not make the
# rows after it one long name.
_NAME = rb'(?:"(?:(?!\n\d+,)[^"]|"")*"?|[^,"\r\n]*)'
_START_OF_OUR_ROW = re.compile(rb"\d+(?:,[\d.]*(?:,%s(?:,[\w.+-]*)?)?)?" % _NAME)
_ENDS_WITH_OUR_ROW = re.compile(rb'\n\d+,[\d.]+,(?:[^,"\n]+|"[^"\n]+"),[\w.+-]+\n\Z')


class CsvWriter(TextWriter):
    """Appends a line for each value of each record to the file at `path`.

    ```
    step,time,name,value
    5,1700000000.25,loss,0.41
    ```

    A name that a spreadsheet could take for a formula or a number gets an apostrophe in front,
    which `read_records` removes. On an object store the file goes on in numbered parts.
    """

    _HEADER = ",".join(_COLUMNS).encode() + b"\n"

    def _encode(self, step: int, values: Mapping[str, float], at: float) -> bytes:
        return "".join(
            f"{step},{at},{_quoted(as_cell(name))},{number_or_name(value)}\n"
            for name, value in values.items()
        ).encode()

    def _check_first_line(self, line: bytes) -> None:
        if _header_in(line, ",")[:4] != _COLUMNS and not self._HEADER.startswith(line):
            raise ValueError(
                f'Cannot append to "{self._path}": it starts with {line[:60]!r}, not with the '
                f"columns {','.join(_COLUMNS)}. {_HOW_TO_SAVE}, or give CsvWriter another path."
            )

    def _torn_line(self, file: BinaryIO) -> bytes:
        file.seek(max(file.seek(0, io.SEEK_END) - _LONGEST_ROW_BYTES, 0))
        if _ENDS_WITH_OUR_ROW.search(file.read()):
            return b""
        file.seek(0)  # Only from the start can one tell whether a line ends inside quotes.
        return b"".join(row for row, record in _rows(self._path, file) if record is _TORN)

    def _before_ending_last_line(self, file: BinaryIO) -> None:
        file.seek(0)
        for _ in parse_csv(self._path, file.read()):  # For its warning.
            pass

    @staticmethod
    def _lines(path: str, lines: Iterable[bytes]) -> Iterator[tuple[bytes, Record | None]]:
        return ((row, None if record is _TORN else record) for row, record in _rows(path, lines))


class _Layout(NamedTuple):
    """How a file was saved. The defaults are how `CsvWriter` does it."""

    title_rows: int = 0
    separator: str = ","
    decimal_mark: str = "."


_AS_WRITTEN = _Layout()


def _layout_of(content: bytes) -> _Layout:
    for number, line in enumerate(
        itertools.islice(lines_in(io.BytesIO(content)), _MOST_TITLE_ROWS)
    ):
        for separator in ",;\t":
            if {"step", "time"} <= set(_header_in(line, separator)):
                quote = b'"' if separator == "," else b'"?'
                cell = rb"%s%s%s%s(?:[%s\r\n]|\Z)" % (
                    *(separator.encode(), quote, _WITH_DECIMAL_COMMA, quote, separator.encode()),
                )
                return _Layout(number, separator, "," if re.search(cell, content) else ".")
    return _AS_WRITTEN


def parse_csv(path: str, content: bytes) -> Iterator[Record]:
    for row, record in _rows(path, lines_in(io.BytesIO(content)), _layout_of(content)):
        if record is _TORN:
            warn_of_torn_line(path, row, "skipped")
        elif record is not None:
            if _START_OF_OUR_ROW.fullmatch(row):
                logger.warning(
                    'The last row of "%s" has no newline, as after some editors. It is taken as '
                    "whole. If the file was cut short, its value may lack digits: %r",
                    *(path, row[:200].decode(errors="replace")),
                )
            yield record


def _rows(
    path: str, lines: Iterable[bytes], layout: _Layout = _AS_WRITTEN
) -> Iterator[tuple[bytes, Record | None]]:
    """Each row's bytes, with its record: None if it has none, and `_TORN` if it is unfinished."""
    row: list[bytes] = []  # A quoted name can span lines.

    def text() -> Iterator[str]:
        for line in itertools.islice(lines, layout.title_rows, None):
            row.append(line)
            yield line.decode("utf-8-sig", "surrogateescape")

    header: list[str] = []
    number, size = layout.title_rows + 1, 0
    try:
        for cells in csv.reader(text(), delimiter=layout.separator, skipinitialspace=True):
            raw, record = b"".join(row), None
            size += len(raw)
            if (
                layout == _AS_WRITTEN
                and header[:4] in ([], _COLUMNS)
                and _is_torn(raw, cells, size)
            ):
                record = _TORN
            elif header and "".join(cells).strip():
                record = _record(header, cells, layout.decimal_mark)
            elif "".join(cells).strip():
                header = [c.strip().lower() if c.strip().lower() in _COLUMNS else c for c in cells]
                _record(header, ["0"] * len(header), layout.decimal_mark)
            yield raw, record
            number += 1
            row.clear()
    except (ValueError, KeyError, csv.Error):
        raise ValueError(
            f'Row {number} of "{path}" does not hold {",".join(_COLUMNS)}: '
            f"{b''.join(row)[:200]!r}. {_HOW_TO_SAVE}."
        ) from None


def _is_torn(row: bytes, cells: list[str], end: int) -> bool:
    """A last row with no newline may look whole, though "0.41" was the start of "0.41e-3".

    A kill or a power cut ends a file where a page does, and an editor anywhere.
    """
    if not _START_OF_OUR_ROW.fullmatch(row):
        return CsvWriter._HEADER[:-1].startswith(row)
    try:
        float(cells[3])
    except (IndexError, ValueError):
        return True
    return end % _PAGE_BYTES == 0


def _record(header: list[str], cells: list[str], decimal_mark: str) -> Record:
    """Without the columns "name" and "value", each column holds a name's values, as from pandas."""
    if "".join(cells[len(header) :]).strip():
        raise ValueError("more cells than columns, as with decimal commas")
    fields = dict(zip(header, cells))
    if decimal_mark == "." and re.fullmatch(r"\d{1,3}\.000", fields["step"].strip()):
        raise ValueError("a point that may stand between thousands")
    step, at = (_number(fields.pop(name), decimal_mark) for name in ("step", "time"))
    if not step.is_integer():
        raise ValueError("not a step")
    if "name" in header or "value" in header:
        fields = {fields["name"]: fields["value"]}
    values = {
        from_cell(name).encode().decode(): _number(cell, decimal_mark)  # Refuses all but UTF-8.
        for name, cell in fields.items()
        if name and cell.strip()
    }
    return Record(int(step), Values(values, at))


def _number(cell: str, decimal_mark: str) -> float:
    """Takes the other mark only between thousands, and only where it cannot be a decimal mark."""
    text = cell.strip().replace("," if decimal_mark == "." else ".", "_").replace(",", ".")
    is_in_doubt = decimal_mark == "." and "." not in text and text.count("_") == 1
    if "_" in text and (is_in_doubt or not _GROUPED.fullmatch(text)):
        raise ValueError("an unclear decimal mark")
    return float(text)


def _header_in(line: bytes, separator: str) -> list[str]:
    cells = line.decode("utf-8-sig", "replace").replace('"', "").split(separator)
    return [cell.strip().lower() for cell in cells]


def _quoted(cell: str) -> str:
    # Some spreadsheets also split at semicolons and tabs, which `csv.writer` leaves bare.
    needs_quotes = not set(cell).isdisjoint(',;"\t\r\n')
    return '"' + cell.replace('"', '""') + '"' if needs_quotes else cell
