"""`tfhooks flops`: the cost of a script's training step, or of one example's prediction."""

from __future__ import annotations

import argparse
import json

from tfhooks.check.call import Call
from tfhooks.cost.batches import Input, SizeError, Sizes
from tfhooks.cost.estimators import count_inference, count_training
from tfhooks.cost.report import FlopReport, as_json
from tfhooks.script.errors import refusing
from tfhooks.script.examination import Examination

_BATCHES_TO_READ = 10  # Each new shape costs a walk of the graph.


def examination(arguments: argparse.Namespace) -> Examination[FlopReport]:
    def count(call: Call) -> FlopReport:
        source = Input(call.estimator, call.input_fn, call.mode)
        counter = count_inference if arguments.inference else count_training
        with refusing(SizeError):
            return counter(source, Sizes(arguments.batch_size, arguments.length, _BATCHES_TO_READ))

    def conclude(done: Examination[FlopReport]) -> int:
        (report,), depth = done.results.values(), arguments.depth
        if arguments.json:
            print(json.dumps(as_json(report, depth), indent=2))
        else:
            print(report.table(depth) if depth else report)
        return 0

    return Examination(count, conclude, needs_training=not arguments.inference)
