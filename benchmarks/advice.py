"""Whether advice helps: each job runs, is changed as it was told, and runs again."""

from __future__ import annotations

import logging
import os
import time
from typing import Any, Callable

import numpy as np
import tensorflow.compat.v1 as tf

import tfhooks
from benchmarks.harness import Result, show
from tfhooks.report.runs import Run

Dataset = tf.data.Dataset
BATCH, STEPS, WAIT, LEAST_GAIN = 4, 80, 0.01, 1.2
CORES = len(os.sched_getaffinity(0))


def model_fn(features: tf.Tensor, mode: str) -> Any:
    target = tf.cast(tf.reduce_min(features), tf.float32)
    loss = tf.abs(tf.get_variable("w", [], use_resource=True) - target)
    train_op = tf.train.GradientDescentOptimizer(1e-3).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def waits(x: tf.Tensor) -> tf.Tensor:
    """As a read from a remote disk does."""
    with tf.control_dependencies([tf.py_func(lambda _: time.sleep(WAIT), [x], [])]):
        return tf.identity(x)


def computes(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_min(tf.sort(tf.sin(tf.range(3e5) + tf.cast(x, tf.float32))))


def sums_in_python(x: tf.Tensor) -> tf.Tensor:
    return tf.py_func(lambda n: np.int64(sum(range(int(n), 400_000))), [x], tf.int64)


def numbers() -> tf.data.Dataset:
    return Dataset.range(16).repeat()


def with_threads(examples: tf.data.Dataset, threads: int) -> tf.data.Dataset:
    options = tf.data.Options()
    options.experimental_threading.private_threadpool_size = threads
    return examples.with_options(options)


def generated(secs: float) -> tf.data.Dataset:
    def generate() -> Any:
        while True:
            time.sleep(secs)
            yield 1

    return Dataset.from_generator(generate, tf.int64, [])


def opened(x: tf.Tensor) -> tf.data.Dataset:
    return Dataset.from_tensors(waits(x))


def read(path: str, **options: Any) -> tf.data.Dataset:
    """A buffer of a few bytes makes the reader the slow stage, as slow storage would."""
    records = tf.data.TFRecordDataset([path] * 4, buffer_size=4, **options)
    return records.repeat().map(tf.strings.length)


Examples = Callable[[], tf.data.Dataset]
# What is slow, words of the advice that it must get, and the examples before and after.
CASES: list[tuple[str, str, Examples, Examples]] = [
    (
        "a map on one thread",
        "Give it num_parallel_calls",
        lambda: numbers().map(waits),
        lambda: numbers().map(waits, 2),
    ),
    (
        "a map that waits on every core",
        "private_threadpool_size",
        lambda: numbers().map(lambda x: waits(waits(x)), CORES),
        lambda: with_threads(numbers().map(lambda x: waits(waits(x)), 4 * CORES), 4 * CORES),
    ),
    (
        "a map that computes on every core",
        "cache()",
        lambda: Dataset.range(16).map(computes, CORES).repeat(),
        lambda: Dataset.range(16).map(computes, CORES).cache().repeat(),
    ),
    (
        "a map that computes in Python",
        "Write it with TensorFlow's ops",
        lambda: numbers().map(sums_in_python),
        lambda: numbers().map(lambda x: tf.reduce_sum(tf.range(x, 400_000))),
    ),
    (
        "a filter",
        "filter on the result",
        lambda: numbers().filter(lambda x: waits(x) >= 0),
        lambda: numbers().map(waits, 2).filter(lambda x: x >= 0),
    ),
    (
        "an interleave",
        "in a map() with num_parallel_calls before it",
        lambda: numbers().interleave(opened, 2),
        lambda: numbers().map(waits, 2).interleave(Dataset.from_tensors, 2),
    ),
    (
        "a generator",
        "do its work in a map()",
        lambda: generated(WAIT),
        lambda: generated(0).map(waits, 2),
    ),
    (
        "a shuffle that fills",
        "smaller buffer",
        lambda: numbers().map(waits).shuffle(600),
        lambda: numbers().map(waits).shuffle(20),
    ),
]


def train(examples: Examples, folder: str) -> tuple[float, str]:
    """The job's seconds after start-up, and what its findings say to do."""
    estimator = tf.estimator.Estimator(tfhooks.instrument(model_fn, writers=[]), folder)
    estimator.train(lambda: examples().batch(BATCH), steps=STEPS)
    run = Run(folder).as_json()
    fixes = [each["fix"] for each in run["findings"] if each["kind"] == "slow_input"]
    return sum(run["time"].values()) - run["time"]["startup"], " ".join(fixes)


def followed(folder: str) -> list[Result]:
    path = f"{folder}/records"
    with tf.io.TFRecordWriter(path) as writer:
        for _ in range(50):
            writer.write(bytes(30_000))
    reads = (lambda: read(path), lambda: read(path, num_parallel_reads=2))
    results, cases = [], [*CASES, ("a reader", "num_parallel_reads", *reads)]
    for number, (slow, words, before, after) in enumerate(cases):
        secs, fix = train(before, f"{folder}/{number}-before")
        then, _ = train(after, f"{folder}/{number}-after")
        result = f"{then:.1f} s" if words in fix else f"it was told {fix!r}"
        met = words in fix and secs / then >= LEAST_GAIN
        results.append(Result(slow, f"{secs:.1f} s", result, f"{LEAST_GAIN}x faster", met))
    return results


def cost_of_tracing(folder: str) -> list[Result]:
    def secs(name: str, ignore: list[str]) -> float:
        watched = tfhooks.instrument(model_fn, writers=[], ignore=ignore)
        estimator = tf.estimator.Estimator(watched, f"{folder}/{name}")
        # Each example is quick, so this makes as many events as a pipeline can.
        estimator.train(lambda: Dataset.range(10**12).batch(20_000), steps=300)
        parts = Run(estimator.model_dir).as_json()["time"]
        return sum(parts.values()) - parts["startup"]

    pairs = [(secs(f"off{n}", ["slow_input"]), secs(f"on{n}", [])) for n in range(3)]
    off, on = np.median(pairs, axis=0)
    work = "tracing the busiest input, once"
    return [Result(work, f"{off:.1f} s", f"{on - off:+.1f} s", "2 s", on - off < 2)]


if __name__ == "__main__":
    logging.getLogger("tfhooks").disabled = True
    show([followed, cost_of_tracing])
