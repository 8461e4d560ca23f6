"""What watching costs on a simulated pod, as its cores grow."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow.compat.v1 as tf

import tfhooks
from benchmarks.harness import Result, show

STEPS, SCALARS, CORES_A_HOST = 60, 20, 8


def measure(cores: int, folder: str) -> tuple[int, float, int]:
    """Outfeed bytes a step, the host_call's seconds a step, and the rows that arrived."""
    sizes, spans, rows = [], [], {}

    def timed(host_fn: Any) -> Any:
        def host_call(**tensors: tf.Tensor) -> list[Any]:
            sizes.extend(each.shape.num_elements() * each.dtype.size for each in tensors.values())
            graph = tf.get_default_graph()
            dequeues = [op for op in graph.get_operations() if op.type == "OutfeedDequeueTuple"]
            with tf.control_dependencies(dequeues):
                began_at = tf.timestamp()
            taps = host_fn(**tensors)
            with tf.control_dependencies([fetch for tap in taps for fetch in tap.fetches]):
                return [*taps, tf.py_func(spans.append, [tf.timestamp() - began_at], [])]

        return host_call

    def model_fn(features: tf.Tensor, mode: str, params: Any) -> Any:
        loss, train_op = features[0], tf.assign_add(tf.train.get_global_step(), 1)
        metrics = tfhooks.HostCallBuilder()
        metrics.scalars({f"metric_{index}": features[index] for index in range(SCALARS)})
        host_fn, tensors = metrics.build(train_op)
        hooks = [tfhooks.LoggingHook(metrics, every_n_steps=1, writers=[rows.__setitem__])]
        spec = {"loss": loss, "train_op": train_op, "host_call": (timed(host_fn), tensors)}
        return tf.estimator.tpu.TPUEstimatorSpec(mode, training_hooks=hooks, **spec)

    def input_fn(params: Any) -> tf.data.Dataset:
        return tf.data.Dataset.from_tensors(tf.range(float(SCALARS))).repeat()

    tpu = tf.estimator.tpu
    mode = tpu.InputPipelineConfig.PER_HOST_V2
    config = tpu.RunConfig(tpu.TPUConfig(STEPS, per_host_input_for_training=mode), model_dir=folder)
    with tfhooks.testing.simulate_tpu(cores, hosts=cores // CORES_A_HOST):
        estimator = tpu.TPUEstimator(model_fn, config=config, train_batch_size=cores * SCALARS)
        estimator.train(input_fn, steps=STEPS)
    return sum(sizes), float(np.median(spans)), sum(row["metric_7"] == 7 for row in rows.values())


def growth(folder: str) -> list[Result]:
    (size, secs, _), (pod_size, pod_secs, rows) = (measure(n, f"{folder}/{n}") for n in (8, 512))
    sizes = f"{pod_size / size:.0f}x: {pod_size:,} and {size:,}"
    times = f"{pod_secs / secs:.1f}x: {pod_secs * 1e3:.2f} and {secs * 1e3:.2f} ms"
    return [
        Result("outfeed bytes a step, 512 cores", "8 cores", sizes, "64x", pod_size <= 64 * size),
        Result("the host_call's time a step", "8 cores", times, "64x", pod_secs <= 64 * secs),
        Result("rows that arrived, and are right", "", f"{rows} of {STEPS}", "all", rows == STEPS),
    ]


if __name__ == "__main__":
    show([growth])
