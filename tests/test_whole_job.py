"""Random whole jobs, killed and resumed, against NumPy and against the same job unwatched.

`make test ARGS="tests/test_whole_job.py --whole-jobs 300"` draws more of them.
"""

import contextlib
import random
import shutil
from typing import NamedTuple

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.support.events import load_scalars
from tests.support.regression import BATCH, BATCHES, RATE, X, Y, batches_from

# For each dtype, what is added to a pass's number. float32 could not hold the wide ones.
OFFSETS = {"float32": 0.5, "float64": 2.0**40, "int32": 2**25, "int64": 2**45}


class Plan(NamedTuple):
    path: object
    loop: int
    every: int
    accumulation: int
    dtype: str
    save_every: int
    steps: int
    kills: list  # After how many runs each attempt dies.


def draw(seed):
    pick = random.Random(seed)
    return Plan(
        path=["plain", 2, "cpu", 4, 1][seed % 5],
        loop=pick.randint(1, 7),
        every=pick.randint(1, 7),
        accumulation=pick.choice([1, 1, 2, 3]),
        dtype=pick.choice(list(OFFSETS)),
        save_every=pick.randint(2, 6),
        steps=pick.randint(10, 20),
        kills=[pick.randint(1, 9) for _ in range(pick.randint(0, 2))],
    )


class Killed(BaseException):
    pass


class Kill(tf.train.SessionRunHook):
    """Copies the folder as `kill -9` would leave it, before any hook can tidy up."""

    def __init__(self, runs, folder):
        self._runs, self._folder = runs, folder

    def before_run(self, run_context):
        self._runs -= 1
        if self._runs < 0:
            while not self._copied():
                shutil.rmtree(f"{self._folder}.killed")
            raise Killed

    def _copied(self):
        with contextlib.suppress(shutil.Error):  # A writer has renamed a file meanwhile.
            return shutil.copytree(self._folder, f"{self._folder}.killed")


def model_fn(features, labels, mode, params):
    plan, folder, step = params["plan"], params["watch"], tf.train.get_global_step()
    weights, total = (
        tf.get_variable(name, initializer=[0.0] * 5, use_resource=True) for name in ("w", "total")
    )
    passes = tf.get_variable("passes", initializer=0, trainable=False, use_resource=True)
    errors = tf.reduce_sum(features * weights, axis=1) - labels
    loss = tf.reduce_mean(tf.square(errors))
    [gradient] = tf.gradients(loss, [weights])
    if isinstance(plan.path, int):
        gradient = tf.tpu.cross_replica_sum(gradient) / plan.path
    number, summed = passes + 1, total + gradient
    ends = tf.cast(tf.equal(number % plan.accumulation, 0), tf.float32)
    with tf.control_dependencies([loss, number, summed]):
        train_op = tf.group(
            weights.assign_sub(ends * RATE * summed),
            total.assign((1 - ends) * summed),
            passes.assign(number),
            step.assign_add(tf.cast(ends, tf.int64)),
        )

    spec = {"loss": loss, "train_op": train_op}
    host_call = None
    if folder:
        metrics = tfhooks.HostCallBuilder()
        metrics.scalar("loss", loss)
        metrics.scalar("worst", tf.reduce_max(errors), reduce="max", window="max")
        metrics.scalar("examples", tf.size(labels), reduce="sum", window="sum")
        metrics.accuracy("accuracy", labels > 0, errors + labels > 0)
        wide = tf.cast(number, plan.dtype) + tf.constant(OFFSETS[plan.dtype], plan.dtype)
        metrics.scalar("wide", wide, reduce="first", window="last")
        host_call = metrics.build(train_op)
        writers = [
            tfhooks.JsonlWriter(f"{folder}/log.jsonl"),
            tfhooks.CsvWriter(f"{folder}/log.csv"),
            tfhooks.TensorBoardWriter(f"{folder}/events"),
        ]
        spec["training_hooks"] = [
            tfhooks.LoggingHook(metrics, every_n_steps=plan.every, writers=writers),
            tfhooks.NanGuardHook(metrics),
            tfhooks.ThroughputHook(metrics=metrics, writers=[]),
            tfhooks.TimeBudgetHook(metrics=metrics, writers=[]),
        ]
    if plan.path == "plain":
        return tf.estimator.EstimatorSpec(mode, **spec)
    return tf.estimator.tpu.TPUEstimatorSpec(mode, host_call=host_call, **spec)


def saved(folder, name):
    checkpoint = tf.train.latest_checkpoint(str(folder))
    return tf.train.load_variable(checkpoint, name) if checkpoint else 0


def train(plan, folder, *, watched, hooks=()):
    tpu, on_tpu = tf.estimator.tpu, isinstance(plan.path, int)
    params = {"plan": plan, "watch": watched and str(folder)}
    config = {"model_dir": str(folder), "save_checkpoints_steps": plan.save_every}
    if plan.path == "plain":
        estimator = tf.estimator.Estimator(model_fn, None, tf.estimator.RunConfig(**config), params)
    else:
        config = tpu.RunConfig(tpu.TPUConfig(plan.loop), **config)
        estimator = tpu.TPUEstimator(model_fn, None, config, params, on_tpu, BATCH)
    with tfhooks.testing.simulate_tpu(plan.path) if on_tpu else contextlib.nullcontext():
        estimator.train(batches_from(saved(folder, "passes")), hooks, max_steps=plan.steps)


def with_numpy(plan, record_steps):
    weights, errors = np.zeros(5), []
    for step in range(plan.steps):
        batches = np.arange(step * plan.accumulation, (step + 1) * plan.accumulation) % BATCHES
        errors.append(np.stack([X[batches] @ weights - Y[batches], Y[batches]]))
        weights = weights - RATE * 2 * np.einsum("pb,pbf->f", errors[-1][0], X[batches]) / BATCH
    for low, high in zip([0, *record_steps], record_steps):
        error, label = np.concatenate(errors[low:high], axis=1)
        yield {
            "loss": pytest.approx(np.mean(error**2), rel=1e-4),
            "worst": pytest.approx(error.max(), rel=1e-4, abs=1e-5),
            "examples": error.size,
            "accuracy": pytest.approx(np.mean((label > 0) == (error + label > 0))),
            "wide": high * plan.accumulation + OFFSETS[plan.dtype],
        }


def test_records_equal_numpy_and_the_weights_are_those_of_the_unwatched_job(job_seed, tmp_path):
    plan, folder, resumed_at = draw(job_seed), tmp_path / "watched", set()
    print(plan)
    for runs in plan.kills:
        try:
            train(plan, folder, watched=True, hooks=[Kill(runs, folder)])
        except Killed:
            shutil.rmtree(folder)
            shutil.move(f"{folder}.killed", folder)
            resumed_at.add(saved(folder, "global_step"))
    train(plan, folder, watched=True)

    records = tfhooks.read_records(folder / "log.jsonl")
    steps = [record.step for record in records]
    due = {*range(plan.every, plan.steps, plan.every), plan.steps}
    assert due <= set(steps) <= due | resumed_at
    assert [record.values for record in records] == list(with_numpy(plan, steps))
    assert tfhooks.read_records(folder / "log.csv") == records
    assert len((folder / "log.jsonl").read_text().splitlines()) == len(steps)
    assert [step for step, _ in load_scalars(folder / "events")["loss"]] == steps

    train(plan, tmp_path / "unwatched", watched=False)
    assert saved(folder, "w").tobytes() == saved(tmp_path / "unwatched", "w").tobytes()
