"""Format 1 of JSON Lines: an object a record."""

from __future__ import annotations

import codecs
import io
import json
from typing import BinaryIO, Iterable, Iterator, Mapping

from tfhooks.core.records import Record, Values, check_name
from tfhooks.writers.text import TextWriter, number_or_name, warn_of_torn_line

_TAIL_BYTES = 16 * 1024 * 1024  # Longer than any line, so the rest of a file need not be read.


class JsonlWriter(TextWriter):
    """Appends a strict JSON object for each record to the file at `path`.

    ```
    {"step": 5, "time": 1700000000.25, "loss": 0.41, "gradient_norm": "NaN"}
    ```

    Values that are not finite are the strings "NaN", "Infinity" and "-Infinity". On an object
    store the file goes on in numbered parts, which `read_records` joins.
    """

    def _encode(self, step: int, values: Mapping[str, float], at: float) -> bytes:
        fields: dict[str, float | str] = {"step": step, "time": at}
        for name, value in values.items():
            check_name(name)
            fields[name] = number_or_name(value)
        return json.dumps(fields).encode() + b"\n"

    def _check_first_line(self, line: bytes) -> None:
        is_ours = b'"step"' in line or b'{"step"'.startswith(line)
        if not (looks_like_jsonl(line) and is_ours) or b"}\r{" in line:
            raise ValueError(
                f'"{self._path}" is not JSON Lines of records, in UTF-8: it starts with '
                f"{line[:40]!r}. Give JsonlWriter another path."
            )

    def _torn_line(self, file: BinaryIO) -> bytes:
        size = file.seek(0, io.SEEK_END)
        file.seek(max(size - 1, 0))
        if file.read() == b"\n":
            return b""
        file.seek(max(size - _TAIL_BYTES, 0))
        last_line = file.read().rpartition(b"\n")[2]
        return last_line if _is_torn(last_line) else b""

    @staticmethod
    def _lines(path: str, lines: Iterable[bytes]) -> Iterator[tuple[bytes, Record | None]]:
        for number, line in enumerate(lines, start=1):
            if not line.strip() or (not line.endswith(b"\n") and _is_torn(line)):
                yield line, None
                continue
            try:
                fields = json.loads(line)
                step, at = int(fields.pop("step")), float(fields.pop("time"))
                values = {name: float(v) for name, v in fields.items() if v not in (None, "")}
                yield line, Record(step, Values(values, at))
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError):
                raise ValueError(
                    f'Line {number} of "{path}" is not a JSON object of "step", "time" and '
                    f"numbers: {line[:200]!r}. Correct or delete that line."
                ) from None


def looks_like_jsonl(first_line: bytes) -> bool:
    return first_line.lstrip(codecs.BOM_UTF8 + b" \t").startswith(b"{")


def _is_torn(unterminated_line: bytes) -> bool:
    try:
        json.loads(unterminated_line)
    except ValueError:
        return unterminated_line.startswith(b"{") and b"\r" not in unterminated_line
    return False


def parse_jsonl(path: str, lines: Iterable[bytes]) -> Iterator[Record]:
    for line, record in JsonlWriter._lines(path, lines):
        if record is not None:
            yield record
        elif line.strip():
            warn_of_torn_line(path, line, "skipped")
