"""`tfhooks report`: what runs have left behind, one by one or side by side."""

from __future__ import annotations

import argparse
import json
import os
import sys

from tfhooks.compat.lazy import tf
from tfhooks.files import is_local
from tfhooks.report.plot import plot_runs
from tfhooks.report.requirements import Requirement
from tfhooks.report.runs import Run
from tfhooks.report.tables import describe_runs
from tfhooks.script.errors import refusing


def main(arguments: argparse.Namespace) -> int:
    with refusing(ValueError, prefix="--require: "):
        requirements = list(map(Requirement.parse, arguments.require))
    runs = []
    for path in arguments.runs:
        with refusing(OSError, ValueError, *([] if is_local(path) else [tf.errors.OpError])):
            runs.append(Run(path))
    with refusing(ValueError, prefix="--require: "):
        judgements = [requirement.judge(runs) for requirement in requirements]
    if arguments.plot:
        missing = '--plot needs Matplotlib, as from pip install ".[plot]": '
        with refusing(ImportError, prefix=missing), refusing(
            OSError, ValueError, prefix="--plot: "
        ):
            plot_runs(runs, os.path.expanduser(arguments.plot))
    text = (
        json.dumps([run.as_json() for run in runs], indent=2)
        if arguments.json
        else describe_runs(runs)
    )
    try:
        print(text, flush=True)
    except BrokenPipeError:  # As under `| head`. Python would flush once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    for _, line in judgements:
        print(line, file=sys.stderr)
    return 0 if all(is_met for is_met, _ in judgements) else 1
