"""The time budget: how closely it finds planted time, and what it costs."""

from __future__ import annotations

import contextlib
import json
import logging
import subprocess
import sys
import time
from typing import Any

import tensorflow.compat.v1 as tf

import tfhooks
from benchmarks.harness import Model, Result, race, show, slower

PLANTED, STEPS, LOOP, SAVES = 3.0, 60, 10, 4


def model_fn(features: tf.Tensor, mode: str, params: Any) -> Any:
    weights = tf.get_variable("w", [64, 64], use_resource=True)
    loss = tf.reduce_mean(tf.square(tf.matmul(features, weights) - 1))
    optimizer = tf.train.GradientDescentOptimizer(1e-4)
    optimizer = tf.tpu.CrossShardOptimizer(optimizer) if params["use_tpu"] else optimizer
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


def estimator_for(folder: str, use_tpu: bool, save_every: int, **options: Any) -> Any:
    tpu = tf.estimator.tpu
    config = tpu.RunConfig(tpu.TPUConfig(LOOP), model_dir=folder, save_checkpoints_steps=save_every)
    batches = {"train_batch_size": 64, "eval_batch_size": 64}
    watched = tfhooks.instrument(model_fn, **options)
    return tpu.TPUEstimator(watched, config=config, use_tpu=use_tpu, **batches)


def input_taking(secs: float) -> Any:
    def wait(batch: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies([tf.py_func(lambda: time.sleep(secs), [], [])]):
            return tf.identity(batch)

    def input_fn(params: Any) -> tf.data.Dataset:
        options = tf.data.Options()  # By default tf.data would prefetch, ever more as it tunes.
        options.experimental_optimization.apply_default_optimizations = False
        batches = tf.data.Dataset.from_tensors(tf.ones([params["batch_size"], 64])).repeat()
        return batches.map(wait).with_options(options)

    return input_fn


class SlowHook(tf.train.SessionRunHook):
    def __init__(self, secs: float) -> None:
        self.after_run = lambda *_: time.sleep(secs)


class SlowListener(tf.train.CheckpointSaverListener):
    def __init__(self, secs: float) -> None:
        self.after_save = lambda *_: time.sleep(secs)


def report(folder: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "tfhooks", "report", "--json", folder]
    return json.loads(subprocess.check_output(command))[0]


def planted_in(part: str | None, use_tpu: bool, folder: str) -> tuple[dict[str, Any], float]:
    """The job's report, and its wall time."""
    secs = {each: PLANTED * (each == part) for each in ("input", "hooks", "checkpoint")}
    with tfhooks.testing.simulate_tpu(8) if use_tpu else contextlib.nullcontext():
        began_at = time.perf_counter()
        estimator_for(folder, use_tpu, STEPS // (SAVES - 1), writers=[]).train(
            input_taking(secs["input"] / STEPS),
            hooks=[SlowHook(secs["hooks"] / (STEPS / LOOP if use_tpu else STEPS))],
            steps=STEPS,
            saving_listeners=[SlowListener(secs["checkpoint"] / SAVES)],
        )
        wall = time.perf_counter() - began_at
    return report(folder), wall


def planted(folder: str) -> list[Result]:
    results, worst_sum = [], 0.0
    for use_tpu, device in [(False, "the CPU"), (True, "8 simulated cores")]:
        healthy = planted_in(None, use_tpu, f"{folder}/{use_tpu}")[0]
        for part in ("input", "checkpoint", "hooks"):
            found, wall = planted_in(part, use_tpu, f"{folder}/{use_tpu}-{part}")
            secs = found["time"][part] - healthy["time"][part]
            worst_sum = max(worst_sum, abs(sum(found["time"].values()) / wall - 1))
            met = found["bottleneck"] == part and (use_tpu or abs(secs / PLANTED - 1) < 0.1)
            result = f"{secs:.2f} s; the bottleneck is {found['bottleneck']}"
            target = "named" if use_tpu else "10%"
            results.append(Result(f"3 s in {part}, on {device}", "none", result, target, met))
    result = f"{worst_sum:.1%} off at worst"
    return [*results, Result("the parts' sum", "the wall time", result, "2%", worst_sum < 0.02)]


def eta(folder: str) -> list[Result]:
    steps, seen = 1000, {}

    def keep(step: int, values: Any) -> None:
        if step == steps // 2 and "eta_secs" in values:
            seen.update(eta=values["eta_secs"], at=values.time)

    estimator = estimator_for(folder, False, 100, writers=[keep])
    tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(input_taking(0.005), steps),
        tf.estimator.EvalSpec(input_taking(0.05), steps=10, throttle_secs=0),
    )
    left = time.time() - seen["at"]
    work, result = "the ETA at half-way, with saves and evaluations", f"{seen['eta']:.1f} s"
    return [Result(work, f"{left:.1f} s", result, "15%", abs(seen["eta"] / left - 1) < 0.15)]


def overhead(folder: str) -> list[Result]:
    def model() -> Model:
        batches = tf.data.Dataset.from_tensors(tf.ones([512, 1024])).repeat()
        features = tf.data.make_one_shot_iterator(batches).get_next()
        loss = tf.reduce_mean(tf.square(features @ tf.get_variable("w", [1024, 1024]) - 1))
        step = tf.train.get_or_create_global_step()
        return Model(tf.train.GradientDescentOptimizer(1e-6).minimize(loss, step), loss, {})

    def logged(model: Model, *more: Any) -> list[Any]:
        metrics = tfhooks.HostCallBuilder()
        metrics.scalar("loss", model.loss)
        metrics.build(model.train_op)
        kinds = [tfhooks.LoggingHook, tfhooks.ThroughputHook, *more]
        return [kind(metrics=metrics, writers=[]) for kind in kinds]

    contenders = {"none": logged, "ours": lambda model: logged(model, tfhooks.TimeBudgetHook)}
    times = race(contenders, rounds=200, steps=2, model=model)
    return [slower("TimeBudgetHook", "a job that logs its loss and rate", times, target=0.5)]


if __name__ == "__main__":
    logging.getLogger("tfhooks").disabled = True
    show([planted, eta, overhead])
