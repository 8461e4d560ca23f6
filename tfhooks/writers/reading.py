"""Reads back what `JsonlWriter` and `CsvWriter` wrote."""

from __future__ import annotations

import codecs
import io
import itertools
import os
from typing import Iterator

from tfhooks.core.records import Record, Values
from tfhooks.files import RECORDS_FILE, Path, as_path, is_folder, is_local, read_bytes
from tfhooks.writers.csv import parse_csv
from tfhooks.writers.jsonl import looks_like_jsonl, parse_jsonl
from tfhooks.writers.text import evaluators_file, lines_in, parts_of


def read_records(path: Path) -> list[Record]:
    """The records in a JSONL or CSV file and its parts: one `(step, values)` a step, in order.

    A `model_dir` stands for the records that `tfhooks run` or `instrument` left there.
    What several hooks wrote for one step is merged, and so is what a cluster's evaluator wrote
    beside the file, as in "metrics.evaluator.jsonl". Where a name has a step twice, the
    later value wins. An unfinished last line is skipped with a warning. A file that pandas or a
    spreadsheet has saved again reads as the original does: in UTF-8 or UTF-16, with `null` or an
    empty cell for a missing value, semicolons or tabs, decimal commas, a title above the header,
    or a column for each name. A number such as 1,500 is refused unless the file shows its decimal
    mark elsewhere.

    ```
    losses = {step: values["loss"] for step, values in tfhooks.read_records("metrics.jsonl")}
    ```
    """
    steps: dict[int, Values] = {}
    for step, values in records_in(as_path("path", path)):
        merged = steps.setdefault(step, values)
        merged.update(values)
        merged.time = values.time
    return [Record(step, steps[step]) for step in sorted(steps)]


def records_in(path: str) -> Iterator[Record]:
    """As `read_records`, but one at a time and as they were written, with nothing merged."""
    file = os.path.join(path, RECORDS_FILE) if is_folder(path) else path
    parts = [*parts_of(file).values(), *parts_of(evaluators_file(file)).values()]
    if not parts:
        raise FileNotFoundError(
            f'There are no records in "{path}". Give the path that the writer had, or the '
            "model_dir of a job under `tfhooks run`."
        )
    return itertools.chain.from_iterable(map(_parse, parts))


def _parse(path: str) -> Iterator[Record]:
    with open(path, "rb") if is_local(path) else io.BytesIO(read_bytes(path)) as file:
        start = file.read(1024)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # Excel's "Unicode text".
            start = (start + file.read()).decode("utf-16").encode()
        if looks_like_jsonl(start[:1024].lstrip()):
            yield from parse_jsonl(path, lines_in(file, start))
        else:
            yield from parse_csv(path, start + file.read())
