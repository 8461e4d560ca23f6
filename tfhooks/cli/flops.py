"""`tfhooks flops`: the cost of a script's training step."""

from __future__ import annotations

import argparse
import json

from tfhooks.check.call import Call
from tfhooks.compat.calls import TRAIN
from tfhooks.cost import count_estimator_flops
from tfhooks.cost.report import FlopReport, as_json
from tfhooks.script.examination import Examination


def examination(arguments: argparse.Namespace) -> Examination[FlopReport]:
    def count(call: Call) -> FlopReport:
        return count_estimator_flops(call.estimator, call.input_fn, batch_size=arguments.batch_size)

    def conclude(done: Examination[FlopReport]) -> int:
        report, depth = done.results[TRAIN], arguments.depth
        if arguments.json:
            print(json.dumps(as_json(report, depth), indent=2))
        else:
            print(report.table(depth) if depth else report)
        return 0

    return Examination(count, conclude)
