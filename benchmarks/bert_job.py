"""Runs Google's unedited BERT in turns, so that several jobs can share a noisy machine.

After each block of runs it prints the block's seconds, its seconds of CPU time and the peak memory
so far, and waits for a line on stdin.
Usage: bert_job.py RUNS_IN_A_BLOCK [BERT's flags]
"""

import resource
import runpy
import sys
import time
from typing import Any

import tensorflow.compat.v1 as tf


class Turns(tf.train.SessionRunHook):
    def __init__(self, runs_in_a_block: int) -> None:
        self._runs_in_a_block, self._runs_left = runs_in_a_block, 1
        self._began_at, self._cpu_secs = time.perf_counter(), 0.0

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._runs_left -= 1
        if not self._runs_left:
            secs = time.perf_counter() - self._began_at, time.process_time() - self._cpu_secs
            print(*secs, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, flush=True)
            if not sys.stdin.readline():
                run_context.request_stop()
            self._runs_left, self._began_at = self._runs_in_a_block, time.perf_counter()
            self._cpu_secs = time.process_time()


def main() -> None:
    turns, real_train = Turns(int(sys.argv.pop(1))), tf.estimator.Estimator.train

    def train(estimator: Any, input_fn: Any, hooks: Any = None, *args: Any, **kwargs: Any) -> Any:
        return real_train(estimator, input_fn, [*(hooks or ()), turns], *args, **kwargs)

    tf.estimator.Estimator.train = train
    runpy.run_module("bert.run_pretraining", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
