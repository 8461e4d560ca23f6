"""Records as lines of the log."""

from __future__ import annotations

import math
import sys
from typing import Mapping

from tqdm import tqdm

from tfhooks.core.locks import delaying_forks
from tfhooks.core.log import logger, wait_for_stderr
from tfhooks.writers.base import Writer


class ConsoleWriter(Writer):
    """Logs one line a record on the `tfhooks` logger. It shows with no logging set-up.

    ```
    step 1200 | loss 0.4132 | accuracy 0.871
    ```

    Where the program's log format hides the logger's name, as absl's does, lines start with
    "tfhooks:".
    """

    is_console = True

    def __call__(self, step: int, values: Mapping[str, float]) -> None:
        wait_for_stderr(math.inf)  # Later records wait in this writer's queue.
        with delaying_forks, tqdm.external_write_mode(file=sys.stderr):  # Above a progress bar.
            logger.info("%s", " | ".join([f"step {step}", *describe(values)]))


def describe(values: Mapping[str, float]) -> list[str]:
    """Each value as "name 0.1234"."""
    return [
        f"{name if name.isprintable() else repr(name)} {short_number(value)}"
        for name, value in values.items()
    ]


def short_number(value: float) -> str:
    return f"{value:.0f}" if 1e3 <= abs(value) < 1e10 else f"{value:.4g}"
