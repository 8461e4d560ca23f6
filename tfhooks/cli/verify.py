"""`tfhooks verify`: trains a tiny model on a device, and holds its records against NumPy's."""

from __future__ import annotations

import argparse
import contextlib
import tempfile
from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf
from absl import flags
from tabulate import tabulate

from tfhooks.hooks.logging import LoggingHook
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.script.errors import CommandError, refusing
from tfhooks.script.tpu import simulated_tpu

TOLERANCE = 1e-4
_STEPS, _WINDOW, _LOOP, _RATE = 25, 10, 7, 0.05
_BATCH = 2048  # Divides among the cores of any TPU up to a whole v3 Pod.


def main(arguments: argparse.Namespace) -> int:
    if arguments.tpu is None and (arguments.zone or arguments.project):
        raise CommandError("--zone and --project do nothing without --tpu.")
    if arguments.simulate_hosts and not arguments.simulate_tpu:
        raise CommandError("--simulate-hosts does nothing without --simulate-tpu.")
    if _BATCH % (arguments.simulate_tpu or 1):
        raise CommandError(f"The batch of {_BATCH} needs a number of cores that is a power of 2.")
    tf.logging.set_verbosity(tf.logging.ERROR)
    flags.FLAGS.mark_as_parsed()  # The TPU's client reads flags, which only absl.app would parse.
    random = np.random.RandomState(0)
    x = random.randn(_STEPS, _BATCH, 4).astype(np.float32)
    y = (x @ [1, -2, 3, 0.5] + random.randn(_STEPS, _BATCH)).astype(np.float32)

    cores = arguments.simulate_tpu
    with simulated_tpu(cores, arguments.simulate_hosts) if cores else contextlib.nullcontext():
        with refusing(ValueError, ImportError, RuntimeError, prefix="Cannot use the TPU: "):
            config = _config(arguments)
        with refusing(tf.errors.OpError, RuntimeError, prefix="The job could not run: "):
            reported = _train(x, y, config)

    expected = _with_numpy(x, y)
    rows = [
        (step, name, value, reported.get(step, {}).get(name, np.nan))
        for step, values in expected.items()
        for name, value in values.items()
    ]
    worst = np.max([abs(theirs / ours - 1) for _, _, ours, theirs in rows])
    agrees = worst <= TOLERANCE and list(reported) == list(expected)
    print(tabulate(rows, ["step", "name", "NumPy", "reported"], floatfmt=".7g"))
    print(
        f"\n{'OK' if agrees else 'FAILED'} on {_device(arguments)}: the largest relative "
        f"difference is {worst:.1e}, of {TOLERANCE:.0e} allowed."
    )
    return 0 if agrees else 1


def _config(arguments: argparse.Namespace) -> Any:
    cluster = None
    if arguments.tpu is not None or arguments.simulate_tpu:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver
        cluster = resolver(arguments.tpu, zone=arguments.zone, project=arguments.project)
    # With no checkpoints, a remote TPU needs no bucket.
    return tf.estimator.tpu.RunConfig(
        cluster=cluster,
        save_checkpoints_secs=None,
        save_summary_steps=0,
        log_step_count_steps=None,
        tpu_config=tf.estimator.tpu.TPUConfig(
            _LOOP, per_host_input_for_training=tf.estimator.tpu.InputPipelineConfig.PER_HOST_V1
        ),
    )


def _train(x: np.ndarray, y: np.ndarray, config: Any) -> dict[int, dict[str, float]]:
    records: dict[int, dict[str, float]] = {}

    def input_fn(params: dict[str, Any]) -> tf.data.Dataset:
        context, size = params.get("context"), params["batch_size"]
        first = size * context.current_input_fn_deployment()[1] if context else 0
        share = slice(first, first + size)  # Each host of a Pod feeds its part of every batch.
        return tf.data.Dataset.from_tensor_slices((x[:, share], y[:, share])).repeat()

    def model_fn(features: tf.Tensor, labels: tf.Tensor, mode: str, params: Any) -> Any:
        weights = tf.get_variable("w", [4], initializer=tf.zeros_initializer(), use_resource=True)
        # No matrix product, which TPUs and recent GPUs round to fewer bits.
        errors = tf.reduce_sum(features * weights, axis=1) - labels
        loss = tf.reduce_mean(tf.square(errors))
        optimizer = tf.train.GradientDescentOptimizer(_RATE)
        if params["use_tpu"]:
            optimizer = tf.tpu.CrossShardOptimizer(optimizer)
        train_op = optimizer.minimize(loss, tf.train.get_global_step())
        metrics = HostCallBuilder()
        metrics.scalar("loss", loss)
        metrics.scalar("worst_error", tf.reduce_max(errors), reduce="max", window="max")
        metrics.scalar("examples", tf.size(labels), reduce="sum", window="sum")
        metrics.precision("precision", labels > 0, features[:, 2] > 0)
        return tf.estimator.tpu.TPUEstimatorSpec(
            mode,
            loss=loss,
            train_op=train_op,
            host_call=metrics.build(train_op),
            training_hooks=[
                LoggingHook(metrics, every_n_steps=_WINDOW, writers=records.__setitem__)
            ],
        )

    with tempfile.TemporaryDirectory() as folder:
        use_tpu = config.cluster is not None
        estimator = tf.estimator.tpu.TPUEstimator(
            model_fn, folder, config, use_tpu=use_tpu, train_batch_size=_BATCH
        )
        estimator.train(input_fn, steps=_STEPS)
    return records


def _with_numpy(x: np.ndarray, y: np.ndarray) -> dict[int, dict[str, float]]:
    weights, errors = np.zeros(4), np.zeros(y.shape)
    for step in range(_STEPS):
        errors[step] = x[step] @ weights - y[step]
        weights -= _RATE * 2 * errors[step] @ x[step] / _BATCH
    records = {}
    for start in range(0, _STEPS, _WINDOW):
        window = slice(start, min(start + _WINDOW, _STEPS))
        records[window.stop] = {
            "loss": np.mean(errors[window] ** 2),
            "worst_error": errors[window].max(),
            "examples": errors[window].size,
            "precision": np.mean(y[window][x[window, :, 2] > 0] > 0),
        }
    return records


def _device(arguments: argparse.Namespace) -> str:
    if arguments.simulate_tpu:
        return f"a simulated TPU of {arguments.simulate_tpu} cores"
    if arguments.tpu is not None:
        return f'the TPU "{arguments.tpu}"'
    return "a GPU" if tf.config.experimental.list_physical_devices("GPU") else "the CPU"
