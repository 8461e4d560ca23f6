"""What watching adds to a short job whose time is nearly all start-up."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import tfhooks
from benchmarks.harness import Result, show

VARIABLES = 5000
JOB = str(Path(__file__).with_name("wide_job.py"))
TARGETS = {"": 1.1, "--ignore=not_finite": 1.1, "--grad-norm --nan-guard": 1.4}


def short_training(folder: str) -> list[Result]:
    def seconds(model_dir: str, *launcher: str) -> float:
        command = [sys.executable, *launcher, JOB, str(VARIABLES), model_dir]
        job = subprocess.run(command, capture_output=True, text=True)
        assert job.returncode == 0, job.stderr
        assert "switched off" not in job.stderr, job.stderr
        return float(job.stdout)

    plain, results = seconds(f"{folder}/plain"), []
    for number, (flags, target) in enumerate(TARGETS.items()):
        ratio = seconds(f"{folder}/{number}", "-m", "tfhooks", "run", *flags.split()) / plain
        assert tfhooks.read_records(f"{folder}/{number}")[-1].step == 10
        work = f"ten steps of a model with {VARIABLES:,} variables: tfhooks run {flags}"
        result = f"{ratio:.2f} times {plain:.0f} s"
        results.append(Result(work, "python", result, f"{target} times", ratio <= target))
    return results


if __name__ == "__main__":
    show([short_training])
