"""Runs the benchmarks that are named, or all, each in a process of its own."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

HELPERS = {"bert_job", "bert_race", "every_op", "harness", "wide_job"}


def main() -> int:
    scripts = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    names = sys.argv[1:] or [script.stem for script in scripts if script.stem not in HELPERS]
    environment = {**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"}
    failed = False
    for name in names:
        print(f"\n## {name}", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        failed |= subprocess.run(command, env=environment).returncode != 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
