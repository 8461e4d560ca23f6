"""What the jobs that people really run pay for being watched."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import tfhooks
from benchmarks.bert_race import PLAIN, SIMULATED, race_berts
from benchmarks.harness import (
    NEVER,
    Model,
    Result,
    Watch,
    estimate,
    race,
    show,
    slower,
    unwatched,
)
from benchmarks.memory import measured_peak
from tfhooks.host_call.pictures import Histogram

HISTOGRAM_SHAPE = [4096, 1024]


def transformer_example(folder: str) -> list[Result]:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tpu_examples"))
    import transformer

    params = {"batch_size": 64, "use_tpu": False, "model_dir": folder, "train_steps": NEVER}
    specs: list[Any] = []

    def model() -> Model:
        tf.train.get_or_create_global_step()
        batch = tf.data.make_one_shot_iterator(transformer.input_fn("train", params)).get_next()
        specs.append(transformer.model_fn(*batch, "train", params))
        return Model(specs[-1].train_op, specs[-1].loss, {})

    rounds, steps = 200, 5
    contenders: dict[str, Watch] = {"none": unwatched, "ours": lambda _: specs[-1].training_hooks}
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
        times = race(contenders, rounds=rounds, steps=steps, model=model)
    assert tfhooks.read_records(f"{folder}/metrics.jsonl")[-1].step == (rounds + 1) * steps
    return [slower("the Transformer example, with its three hooks", "no hooks", times, target=3)]


def simulated_bert(folder: str) -> list[Result]:
    times, _, starts, *_ = race_berts(
        folder, {"none": PLAIN, "ours": SIMULATED}, batch=32, copies=2, rounds=12
    )
    ratio, low, high = estimate(np.divide, times["ours"], times["none"])
    start = starts["ours"] / starts["none"]
    result = f"{ratio:.1f}x a step ({low:.1f} to {high:.1f}), and {start:.1f}x to start"
    return [Result("unedited BERT on 8 simulated cores", "the CPU", result, "2x", ratio < 2)]


def histogram(folder: str) -> list[Result]:
    def builder(train_op: tf.Operation, every: int) -> tfhooks.HostCallBuilder:
        metrics = tfhooks.HostCallBuilder(folder, every_n_steps=every)
        metrics.histogram("large", tf.get_variable("large", HISTOGRAM_SHAPE, use_resource=True))
        metrics.build(train_op)
        return metrics

    def watch(every: int) -> Any:
        return lambda model: [tfhooks.LoggingHook(builder(model.train_op, every), writers=[])]

    def peak(is_watched: bool) -> int:
        with tf.Graph().as_default() as graph:
            large = tf.get_variable("large", HISTOGRAM_SHAPE, use_resource=True)
            picture = Histogram("large", large)
            return measured_peak(graph, picture.pack() if is_watched else tf.no_op())

    # The copies warm up for 2 steps, and end at step 32: no step of "idle" is a multiple of 100.
    times = race({"none": unwatched, "idle": watch(100), "due": watch(1)}, rounds=15, steps=2)
    idle, due = (np.median(times[name] - times["none"]) / 1000 for name in ("idle", "due"))
    share = (peak(True) - peak(False)) / (4 * np.prod(HISTOGRAM_SHAPE))
    work = "a histogram of 4M values, on a step that is not due"
    return [
        Result(work, "one that is", f"{idle:.2f} ms, and {due:.0f} ms", "1/20", idle < due / 20),
        Result("a histogram's extra memory", "its tensor", f"{share:.2f}x", "0.25x", share < 0.25),
    ]


def read_records(folder: str) -> list[Result]:
    writer, times = tfhooks.JsonlWriter(f"{folder}/log.jsonl"), []
    for step in range(1000):
        writer(step, {"loss": 1 / (1 + step)})
    writer.close()
    program = "import tfhooks; assert len(tfhooks.read_records('log.jsonl')) == 1000"
    for _ in range(7):
        began_at = time.perf_counter()
        subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
        times.append(time.perf_counter() - began_at)
    work, secs = "read_records of 1,000 records, in a new process", np.median(times)
    return [Result(work, "", f"{secs:.2f} s", "0.5 s", secs < 0.5)]


ROWS = [
    transformer_example,
    simulated_bert,
    histogram,
    read_records,
]

if __name__ == "__main__":
    show(ROWS)
