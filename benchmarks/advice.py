"""Whether advice helps: each job runs, is changed as it was told, and runs again."""

from __future__ import annotations

import itertools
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
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, predictions=features)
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
        "TensorFlow's ops",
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


def after_start_up(run: dict[str, Any]) -> float:
    return sum(run["time"].values()) - run["time"]["startup"]


def result_of(work: str, words: str, advice: str, before: float, after: float) -> Result:
    result = f"{after:.1f} s" if words in advice else f"it was told {advice!r}"
    met = words in advice and before / after >= LEAST_GAIN
    return Result(work, f"{before:.1f} s", result, f"{LEAST_GAIN}x faster", met)


def train(examples: Examples, folder: str) -> tuple[float, str]:
    """The job's seconds after start-up, and what its findings say to do."""
    estimator = tf.estimator.Estimator(tfhooks.instrument(model_fn, writers=[]), folder)
    estimator.train(lambda: examples().batch(BATCH), steps=STEPS)
    run = Run(folder).as_json()
    fixes = [each["fix"] for each in run["findings"] if each["kind"] == "slow_input"]
    return after_start_up(run), " ".join(fixes)


def findings(folder: str) -> list[Result]:
    path = f"{folder}/records"
    with tf.io.TFRecordWriter(path) as writer:
        for _ in range(50):
            writer.write(bytes(30_000))
    reads = (lambda: read(path), lambda: read(path, num_parallel_reads=2))
    results, cases = [], [*CASES, ("a reader", "num_parallel_reads", *reads)]
    for number, (slow, words, before, after) in enumerate(cases):
        secs, fix = train(before, f"{folder}/{number}-before")
        then, _ = train(after, f"{folder}/{number}-after")
        results.append(result_of(slow, words, fix, secs, then))
    return results


class Acts(tf.train.SessionRunHook):
    def __init__(self, act: Callable[[tf.Session], Any], every: int) -> None:
        runs = itertools.count(1)
        self.after_run = lambda context, _: next(runs) % every or act(context.session)


class Saves(Acts):
    def __init__(self, folder: str, every: int) -> None:
        super().__init__(lambda session: self._saver.save(session, f"{folder}/own/model"), every)

    def begin(self) -> None:
        self._saver = tf.train.Saver()


def batches() -> tf.data.Dataset:
    return numbers().batch(BATCH)


def work_on_a_batch(make: Any, follows: bool) -> Any:
    def input_fn() -> Any:
        if follows:
            return batches().map(waits, 2).prefetch(1)
        return waits(tf.data.make_one_shot_iterator(batches()).get_next())

    return make().train(input_fn, steps=200)


def own_saver(make: Any, follows: bool) -> Any:
    estimator = make()
    return estimator.train(batches, [Saves(estimator.model_dir, 50 if follows else 1)], steps=200)


def own_saver_hook(make: Any, follows: bool) -> Any:
    estimator = make()
    hook = tf.train.CheckpointSaverHook(estimator.model_dir, save_steps=50 if follows else 1)
    return estimator.train(batches, [hook], steps=200)


def configured_saves(make: Any, follows: bool) -> Any:
    return make(save_checkpoints_steps=50 if follows else 1).train(batches, steps=200)


def short_rounds(make: Any, follows: bool) -> Any:
    estimator, listener = make(), tf.train.CheckpointSaverListener()
    listener.after_save = lambda *_: time.sleep(0.1)
    for steps in [200] if follows else [20] * 10:
        estimator.train(batches, steps=steps, saving_listeners=[listener])
    return estimator


def predictions(make: Any, follows: bool) -> Any:
    estimator = make().train(batches, steps=1)
    for count in [30] if follows else [1] * 30:
        list(estimator.predict(lambda count=count: batches().take(count)))
    return estimator.train(batches, steps=1)


def hook_now_and_then(make: Any, follows: bool) -> Any:
    return make().train(batches, [Acts(lambda _: time.sleep(0.1), 50 if follows else 10)], 200)


def hook_in_every_step(make: Any, follows: bool) -> Any:
    return make().train(batches, [Acts(lambda _: time.sleep(WAIT), 10 if follows else 1)], 200)


def idle_hooks(make: Any, follows: bool) -> Any:
    hooks, size = [Acts(print, 10**9) for _ in range(100)], 10 * BATCH if follows else BATCH
    return make().train(lambda: numbers().batch(size), hooks, steps=20_000 // size)


JOBS = {
    work_on_a_batch: "after get_next()",
    own_saver: "own Saver",
    own_saver_hook: "CheckpointSaverHook",
    configured_saves: "At save_checkpoints_steps=",
    short_rounds: "fewer, longer calls",
    predictions: "fewer calls",
    hook_now_and_then: "act less often",
    hook_in_every_step: "skip most steps",
    idle_hooks: "larger batch",
}


def verdicts(folder: str) -> list[Result]:
    folders = (f"{folder}/{number}" for number in itertools.count())

    def make(**config: Any) -> Any:
        watched = tfhooks.instrument(model_fn, writers=[])
        return tf.estimator.Estimator(watched, next(folders), tf.estimator.RunConfig(**config))

    results = []
    for job, words in JOBS.items():
        before, after = (Run(job(make, follows).model_dir).as_json() for follows in (False, True))
        secs = after_start_up(before), after_start_up(after)
        results.append(
            result_of(job.__name__.replace("_", " "), words, before["verdict"][-1], *secs)
        )
    return results


def cost_of_tracing(folder: str) -> list[Result]:
    def secs(name: str, ignore: list[str]) -> float:
        watched = tfhooks.instrument(model_fn, writers=[], ignore=ignore)
        estimator = tf.estimator.Estimator(watched, f"{folder}/{name}")
        # Each example is quick, so this makes as many events as a pipeline can.
        estimator.train(lambda: Dataset.range(10**12).batch(20_000), steps=300)
        return after_start_up(Run(estimator.model_dir).as_json())

    pairs = [(secs(f"off{n}", ["slow_input"]), secs(f"on{n}", [])) for n in range(3)]
    off, on = np.median(pairs, axis=0)
    work = "tracing the busiest input, once"
    return [Result(work, f"{off:.1f} s", f"{on - off:+.1f} s", "2 s", on - off < 2)]


if __name__ == "__main__":
    logging.getLogger("tfhooks").setLevel(logging.ERROR)
    show([findings, verdicts, cost_of_tracing])
