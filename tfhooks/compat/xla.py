"""XLA's CPU compiler, reached as `tf.xla.experimental.compile` reaches it."""

from __future__ import annotations

import functools
from typing import Any, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.framework import kernels

from tfhooks.compat.graphs import graph_for_runtime


def mark_for_compilation(node: tf.NodeDef) -> None:
    node.attr["_xla_compile_id"].s = b"device_loop"


def run(graph_def: tf.GraphDef, *targets: Sequence[str]) -> None:
    """Runs each list of nodes in turn. An `OpError` has the runtime's own message, unedited."""
    config = tf.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    with tf.Session(graph=graph_for_runtime(graph_def), config=config) as session:
        for names in filter(None, targets):
            session._make_callable_from_options(config_pb2.CallableOptions(target=names))()


@functools.lru_cache(maxsize=None)
def kernels_for(op_type: str) -> list[Any]:
    """The `KernelDef`s with which XLA compiles this kind of op: a TPU's, if this build has them."""
    can_compile()
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    own = [kernel for kernel in found if kernel.device_type == "XLA_TPU_JIT"]
    return own or [kernel for kernel in found if kernel.device_type == "XLA_CPU_JIT"]


@functools.lru_cache(maxsize=None)
def can_compile() -> bool:
    """Whether XLA can compile for the CPU, which it cannot in the `tensorflow-tpu` wheel.

    The attempt also makes TensorFlow register XLA's kernels.
    """
    with tf.Graph().as_default(), tf.xla.experimental.jit_scope(), tf.Session() as session:
        try:
            session.run(tf.negative(tf.random.uniform([])))
        except tf.errors.NotFoundError:
            return False
    return True
