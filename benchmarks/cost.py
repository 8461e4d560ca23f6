"""What watching adds to a step, beside the stock way to see the same."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from google.protobuf.internal import api_implementation

import tfhooks
from benchmarks.harness import (
    COPIES,
    NEVER,
    Model,
    Result,
    Watch,
    built,
    estimate,
    race,
    show,
    slower,
    unwatched,
)

ROUNDS, STEPS, LONGER = 39, 100, 4
ALL_STEPS = (ROUNDS + 1) * STEPS


class UsualHostCall(tf.train.SessionRunHook):
    """One `tf.summary.scalar` a value, run as TPUEstimator runs a host_call on the CPU."""

    def __init__(self, model: Model, logdir: str) -> None:
        summary = tf.compat.v2.summary
        step = tf.reshape(tf.train.get_global_step(), [1])
        values = {name: tf.reshape(value, [1]) for name, value in model.scalars.items()}
        self._writer = summary.create_file_writer(logdir, max_queue=1000)
        with self._writer.as_default(), summary.record_if(True):
            self._writes = [summary.scalar(n, v[0], step=step[0]) for n, v in values.items()]
        self._flush = self._writer.flush()

    def after_create_session(self, session: tf.Session, coord: Any) -> None:
        session.run(self._writer.init())

    def before_run(self, run_context: Any) -> tf.train.SessionRunArgs:
        return tf.train.SessionRunArgs(self._writes)

    def end(self, session: tf.Session) -> None:
        session.run(self._flush)


class BareFetch(tf.train.SessionRunHook):
    def __init__(self, tensor: tf.Tensor) -> None:
        self._request = tf.train.SessionRunArgs(tensor)

    def before_run(self, run_context: Any) -> tf.train.SessionRunArgs:
        return self._request


def cheaper(
    work: str,
    against: str,
    stock: Watch,
    ours: Watch,
    target: float,
    wait_for_writers: bool = False,
) -> list[Result]:
    contenders = {"none": unwatched, "stock": stock, "ours": ours}
    rounds = 3 * ROUNDS if "idle" in work else ROUNDS  # They cost little more than the noise.
    steps = STEPS
    if wait_for_writers:  # Each block then ends in an fsync, which a job makes every 2 seconds.
        rounds, steps = (ROUNDS + 1) // LONGER - 1, STEPS * LONGER
    times = race(contenders, rounds=rounds, steps=steps, wait_for_writers=wait_for_writers)
    added = [times[name] - times["none"] for name in ("stock", "ours")]
    ratio, low, high = estimate(lambda stock, ours: stock / max(ours, 0.1), *added)
    micros = " and ".join(f"{np.median(each):.0f} µs" for each in reversed(added))
    result = f"{ratio:.1f}x cheaper ({low:.1f} to {high:.1f}): {micros}"
    return [Result(work, against, result, f"{target}x", ratio >= target)]


def values_in(logdir: str) -> int:
    events = (e for path in Path(logdir).iterdir() for e in tf.train.summary_iterator(str(path)))
    return sum(len(event.summary.value) for event in events)


def every_step_to_tensorboard(folder: str) -> list[Result]:
    def ours(model: Model) -> list[Any]:
        writers = [tfhooks.TensorBoardWriter(f"{folder}/ours")]
        return [tfhooks.LoggingHook(built(model), every_n_steps=1, writers=writers)]

    pure = api_implementation.Type() == "python"
    row = cheaper(
        "the same, with pure-Python protobuf" if pure else "20 scalars to TensorBoard, every step",
        "the usual host_call",
        lambda model: [UsualHostCall(model, f"{folder}/stock")],
        ours,
        target=3 if pure else 8,
        wait_for_writers=True,
    )
    assert values_in(f"{folder}/ours") == values_in(f"{folder}/stock") == 20 * ALL_STEPS * COPIES
    return row


def bare_fetch(folder: str) -> list[Result]:
    """The least that any way of watching the scalars costs: their step and values, in one fetch."""

    def fetch(model: Model) -> list[Any]:
        with tf.control_dependencies([model.train_op]):
            step = tf.train.get_global_step().read_value()
        values = [tf.cast(each, tf.float64) for each in (step, *model.scalars.values())]
        return [BareFetch(tf.stack(values))]

    def stock(model: Model) -> list[Any]:
        return [UsualHostCall(model, folder)]

    return cheaper("a bare fetch of that row", "the usual host_call", stock, fetch, target=8)


def with_pure_python_protobuf(folder: str) -> list[Result]:
    environment = {**os.environ, "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "python"}
    command = [sys.executable, "-m", "benchmarks.cost", "every_step_to_tensorboard"]
    line = subprocess.check_output(command, env=environment, text=True).splitlines()[-1]
    *cells, met = (cell.strip() for cell in line.strip("|").split("|"))
    return [Result(*cells, met == "yes")]


def window_means(folder: str) -> list[Result]:
    records: list[int] = []

    def ours(model: Model) -> list[Any]:
        writers = [lambda step, values: records.append(len(values))]
        return [tfhooks.LoggingHook(built(model), writers=writers)]

    # The stock hook's lines are formatted and then dropped, so no terminal slows it down.
    row = cheaper(
        "window means of 20 scalars, every 100 steps",
        "LoggingTensorHook, every step",
        lambda model: [tf.train.LoggingTensorHook(model.scalars, every_n_iter=1)],
        ours,
        target=5,
    )
    assert records == [20] * (ALL_STEPS // 100 * COPIES)
    return row


def idle_timeline(folder: str) -> list[Result]:
    return cheaper(
        "an idle TimelineHook",
        "ProfilerHook",
        lambda model: [tf.train.ProfilerHook(save_steps=NEVER, output_dir=folder)],
        lambda model: [tfhooks.TimelineHook(folder, every_n_steps=NEVER)],
        target=1,
    )


def idle_early_stopping(folder: str) -> list[Result]:
    logging.getLogger("tfhooks").setLevel(logging.ERROR)  # No evaluation ever comes.
    estimator = tf.estimator.Estimator(lambda features: None, folder)
    stock = tf.estimator.experimental.stop_if_no_decrease_hook
    row = cheaper(
        "an idle EarlyStoppingHook",
        "stop_if_no_decrease_hook",
        lambda model: [stock(estimator, "loss", NEVER)],
        lambda model: [tfhooks.EarlyStoppingHook("loss", patience=3, eval_dir=folder)],
        target=1,
    )
    logging.getLogger("tfhooks").setLevel(logging.INFO)
    return row


def idle_throughput(folder: str) -> list[Result]:
    return cheaper(
        "an idle ThroughputHook",
        "StepCounterHook",
        lambda model: [tf.train.StepCounterHook(every_n_steps=NEVER)],
        lambda model: [tfhooks.ThroughputHook(64, every_n_steps=NEVER, writers=[])],
        target=1,
    )


def slow_writer(folder: str) -> list[Result]:
    written: list[int] = []

    def bucket(step: int, values: Any) -> None:
        time.sleep(0.05)
        written.append(step)

    contenders: dict[str, Watch] = {
        "none": lambda model: [tfhooks.LoggingHook(built(model), writers=[])],
        "ours": lambda model: [tfhooks.LoggingHook(built(model), writers=[bucket])],
    }
    times = race(contenders, rounds=ROUNDS, steps=STEPS)
    assert sorted(written) == sorted([*range(100, ALL_STEPS + 1, 100)] * COPIES)
    return [slower("a writer that takes 50 ms, every 100 steps", "no writer", times, target=5)]


ROWS = [
    every_step_to_tensorboard,
    bare_fetch,
    with_pure_python_protobuf,
    window_means,
    idle_timeline,
    idle_early_stopping,
    idle_throughput,
    slow_writer,
]


if __name__ == "__main__":
    show(ROWS)
