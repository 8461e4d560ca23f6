"""The context in which the CPU plays a TPU."""

from __future__ import annotations

import contextlib
import re
import threading
from typing import Iterator

import tensorflow.compat.v1 as tf

from tfhooks.compat import enable_estimator
from tfhooks.compat.graphs import graph_for_runtime
from tfhooks.compat.session import config_of
from tfhooks.core.arguments import whole_number
from tfhooks.simulator.lowering import Lowering, is_tpu_graph

_LOOPBACK = re.compile(r"grpc://(localhost|127(\.\d{1,3}){3}|\[::1\]):\d+")
_in_use = threading.Lock()


@contextlib.contextmanager
def simulate_tpu(cores: int = 8, *, hosts: int = 1) -> Iterator[None]:
    """A context in which an unmodified `TPUEstimator(use_tpu=True)` runs on the CPU.

    TensorFlow builds its real TPU graph and runs its real infeed and outfeed threads, so hooks and
    host_calls meet what they meet on a TPU. Each core computes on its own share of the batch, with
    its own copy of the variables. Nothing is compiled: speed and rounding are the CPU's.

    A `TPUClusterResolver` made inside the context finds the simulated TPU under any name. A
    `grpc://` address on loopback is taken for a `tf.train.Server` that plays a host, with commas
    between those of a pod; no other address is contacted. What cannot be simulated raises
    `NotImplementedError`.

    Start each such server in a process of its own. All of a pod's cores compute on its first host.

    The infeed takes bool, int32, int64, uint32, bfloat16, float32 and complex64, and from
    TensorFlow 2.15 int8 and uint8. Each core has its own random numbers, but with a seed and
    control flow v2 the first two loops can draw the same ones. TPUEstimator's preemption and
    shutdown hooks are off, and a failed input or host_call closes the session after half a second,
    not 5. The context patches TensorFlow for the whole process, so it cannot be nested.

    Args:
        cores: How many cores the TPU has in all.
        hosts: How many hosts share them, each with its own input pipeline, infeed and outfeed.

    Example:
        with tfhooks.testing.simulate_tpu(cores=8):
            estimator.train(input_fn, steps=100)
    """
    cores, hosts = whole_number("cores", cores), whole_number("hosts", hosts)
    if cores % hosts:
        raise ValueError(f"{cores} cores cannot be shared evenly by {hosts} hosts.")
    enable_estimator()
    from tfhooks.compat import simulation  # This import needs Estimator to be enabled.

    if not _in_use.acquire(blocking=False):
        raise RuntimeError(
            "simulate_tpu is already active, and a process has one simulated TPU at a time. "
            "Leave the first context before you enter another."
        )
    with contextlib.ExitStack() as stack:
        stack.callback(_in_use.release)
        stack.enter_context(simulation.tpu_system(cores, hosts))
        stack.enter_context(simulation.resolvers_offline(cores, on_this_machine))
        stack.enter_context(simulation.constant_replica_groups())
        stack.enter_context(simulation.feed_threads_ended())
        stack.enter_context(simulation.sessions_redirected(on_this_machine))
        stack.enter_context(
            simulation.sessions_replaced(is_tpu_graph, lambda each: _stand_in(each, cores, hosts))
        )
        yield


def on_this_machine(target: str) -> str:
    """`target` if it names only workers on loopback; otherwise "", which is this process."""
    return target if all(map(_LOOPBACK.fullmatch, target.split(","))) else ""


def _stand_in(session: tf.Session, cores: int, hosts: int) -> tf.Session:
    remote = bool(session.sess_str)
    config = config_of(session)
    if not remote:
        config.ClearField("cluster_def")
        config.device_count["GPU"] = 0
        # As on a TPU, busy cores must not keep the host's ops waiting for a thread.
        config.use_per_session_threads = True
        config.inter_op_parallelism_threads = cores + 4
    # With a copy of the model for each core, optimizing takes longer than a test runs.
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    if remote and hosts > 1 and not config.cluster_def.job:
        raise ValueError(
            f"A pod of {hosts} hosts needs a worker for each. Give RunConfig cluster=, a "
            "TPUClusterResolver of their addresses with commas between them."
        )
    lowered = Lowering(session.graph.as_graph_def(), cores // hosts, remote=remote).graph_def()
    return tf.Session(session.sess_str, graph_for_runtime(lowered), config)
