"""Reads back what `JsonlWriter` and `CsvWriter` wrote."""

from __future__ import annotations

import codecs
import os
from typing import Iterator

from tfhooks.core.records import Record, Values
from tfhooks.files import RECORDS_FILE, Path, as_path, is_folder, read_bytes
from tfhooks.writers.csv import parse_csv
from tfhooks.writers.jsonl import looks_like_jsonl, parse_jsonl
from tfhooks.writers.text import parts_of


def read_records(path: Path) -> list[Record]:
    """The records in a JSONL or CSV file and its parts: one `(step, values)` a step, in order.

    A `model_dir` stands for the records that `tfhooks run` or `instrument` left there.
    What several hooks wrote for one step is merged. Where a name has a step twice, the
    later value wins. An unfinished last line is skipped with a warning. A file that pandas or a
    spreadsheet has saved again reads as the original does.

    ```
    losses = {step: values["loss"] for step, values in tfhooks.read_records("metrics.jsonl")}
    ```
    """
    path = as_path("path", path)
    parts = parts_of(os.path.join(path, RECORDS_FILE) if is_folder(path) else path).values()
    if not parts:
        raise FileNotFoundError(
            f'There are no records in "{path}". Give the path that the writer had, or the '
            "model_dir of a job under `tfhooks run`."
        )
    steps: dict[int, Values] = {}
    for part in parts:
        for step, values in _parse(part):
            merged = steps.setdefault(step, values)
            merged.update(values)
            merged.time = values.time
    return [Record(step, steps[step]) for step in sorted(steps)]


def _parse(path: str) -> Iterator[Record]:
    content = read_bytes(path)
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # Excel's "Unicode text".
        content = content.decode("utf-16").encode()
    if looks_like_jsonl(content[:1024].lstrip()):
        return parse_jsonl(path, content.splitlines(keepends=True))
    return parse_csv(path, content)
