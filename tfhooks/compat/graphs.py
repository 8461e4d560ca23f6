"""Where an op is being made, and the private marks and signatures in a `GraphDef`."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Iterator

import numpy as np
import tensorflow.compat.v1 as tf
from tensorflow.core.protobuf.tpu.topology_pb2 import TopologyProto
from tensorflow.python.autograph.core import config as autograph
from tensorflow.python.distribute import multi_worker_util
from tensorflow.python.framework import config, ops, smart_cond
from tensorflow.python.ops import gradients_util
from tensorflow.python.tpu import tpu_function

# Under a distribution strategy, AutoGraph rewrites all that a model_fn calls, which takes seconds
# for our code. Our wrapper must still be rewritten, or the user's model_fn inside it is not.
autograph.CONVERSION_RULES = (
    autograph.Convert("tfhooks.instrumentation.wrapper"),
    autograph.DoNotConvert("tfhooks.instrumentation"),
    autograph.DoNotConvert("tfhooks.host_call"),
    autograph.DoNotConvert("tfhooks.graph"),
    autograph.DoNotConvert("tfhooks.diagnosis"),
    autograph.DoNotConvert("tfhooks.compat.graphs"),
    autograph.DoNotConvert("tfhooks.compat.loading"),
    *autograph.CONVERSION_RULES,
)

# The module and the name of the function that every version of `tf.gradients` calls.
GRADIENTS_FUNCTION = (gradients_util, "_GradientsHelper")
# Whether a `tf.function` is being traced. TensorFlow 1.15 has no public name for this.
inside_function = ops.inside_function
# Whether tf.data by default prefetches at its end, and gives a map with no state more threads.
TUNES_INPUT = hasattr(tf.data.experimental.OptimizationOptions, "inject_prefetch")
# Whether the functions of a tf.data input run on the threads that the session's own ops need.
INPUT_SHARES_THREADS = tf.__version__.startswith("1.")
_MOST_ADDED_OPS = 10**9


def ops_are_deterministic() -> bool:
    """Whether op determinism is on, by a call or by TF_DETERMINISTIC_OPS. 1.15 has no such mode."""
    return getattr(config, "is_op_determinism_enabled", lambda: False)()


@contextlib.contextmanager
def keeping_later_seeds() -> Iterator[None]:
    """A context whose ops do not change the seeds of the random ops that are made after it.

    TensorFlow 1.15 seeds an op with the graph's last op id, so these ops get ids below zero.
    """
    graph = tf.get_default_graph()
    last_id = getattr(graph, "_last_id", -1)
    if last_id < 0:
        yield
        return
    graph._next_id_counter = min(graph._nodes_by_id, default=0) - _MOST_ADDED_OPS
    try:
        yield
    finally:
        graph._next_id_counter = last_id


def in_tpu_loop() -> bool:
    """Whether the ops being made now will run on a TPU's cores."""
    return tpu_function.get_tpu_context().number_of_shards is not None


def is_outermost(tensor: Any) -> bool:
    """Whether a tensor or an op is outside every loop, conditional and function."""
    op = getattr(tensor, "op", tensor)
    return not op.graph.building_function and op._control_flow_context is None


def is_in_reach(tensor: tf.Tensor) -> bool:
    """Whether an op made now could use the tensor, which is then computed at every step."""
    graphs, graph = [], tf.get_default_graph()
    contexts, context = [None], graph._get_control_flow_context()
    while graph is not None:
        graphs.append(graph)
        graph = getattr(graph, "outer_graph", None) if graph.building_function else None
    while context is not None:
        contexts.append(context)
        context = context.outer_context
    if tensor.graph is not graphs[0]:
        return tensor.graph in graphs
    return tensor.op._control_flow_context in contexts


def is_in_current_context(op: tf.Operation) -> bool:
    """Whether an op is in the very function, loop or branch that an op made now would be in."""
    graph = tf.get_default_graph()
    return op.graph is graph and op._control_flow_context is graph._get_control_flow_context()


def is_in_v1_loop(op: tf.Operation) -> bool:
    """Whether an op is in a loop of control flow v1 that an op made now would not be in."""
    own, current = op._control_flow_context, tf.get_default_graph()._get_control_flow_context()
    return (own and own.GetWhileContext()) is not (current and current.GetWhileContext())


def run_after(op: tf.Operation, earlier: tf.Operation) -> None:
    """Makes an op that already exists wait for another. No session may have run it yet."""
    op._add_control_input(earlier)


def gradient_function_name(op: tf.Operation) -> str | None:
    with contextlib.suppress(LookupError, AttributeError):
        return ops.get_gradient_function(op).__name__
    return None


def differentiated_graph(graph: tf.Graph) -> tf.Graph | None:
    """The body or the branch whose gradient this function computes."""
    return getattr(graph, "_forward_graph", None)


def without_optimizers(config: tf.ConfigProto) -> tf.ConfigProto:
    """For a local session that runs each op as it was made, and takes no more of a GPU."""
    plain = tf.ConfigProto(
        allow_soft_placement=True, gpu_options=config.gpu_options, device_count=config.device_count
    )
    plain.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    plain.graph_options.rewrite_options.disable_meta_optimizer = True
    return plain


def replica_id() -> tf.Tensor:
    """The current replica's number among those of all workers."""
    context = tf.distribute.get_replica_context()
    number = tf.cast(context.replica_id_in_sync_group, tf.int32)
    strategy = context.strategy.extended
    cluster = getattr(strategy, "_cluster_spec", None)
    if not cluster or hasattr(strategy, "_get_replica_id_in_sync_group"):
        return number
    # Older versions of TensorFlow number the replicas from 0 on each worker.
    worker = multi_worker_util.id_in_cluster(cluster, strategy._task_type, strategy._task_id)
    return worker * len(strategy.worker_devices) + number


@functools.lru_cache(maxsize=None)
def _empty_graph() -> tf.Graph:
    return tf.Graph()


def op_signature(op_type: str, graph: tf.Graph | None = None) -> Any:
    """The `OpDef` of an op, or of a function in `graph`. None if no loaded library defines it."""
    graph = graph or _empty_graph()
    try:
        return (getattr(graph, "op_def_for_type", None) or graph._get_op_def)(op_type)
    except (RuntimeError, tf.errors.NotFoundError):  # Which one depends on the version.
        return None


def function_graph(graph: tf.Graph, name: str) -> tf.Graph | None:
    """The graph in which a function was traced, if TensorFlow has kept it."""
    return getattr(graph._functions.get(name), "graph", None)


def function_graphs(graph: Any) -> list[tf.Graph]:
    """Those of all the graph's functions, as far as TensorFlow has kept them."""
    graphs = (function_graph(graph, name) for name in getattr(graph, "_functions", {}))
    return [each for each in graphs if each is not None]


def function_def(graph: tf.Graph, name: str) -> Any:
    """The `FunctionDef` of one of the graph's functions, or None."""
    function = graph._functions.get(name)
    return getattr(function, "cached_definition", None) or getattr(function, "definition", None)


def operation_named(graph: Any, name: str, op_type: str) -> tf.Operation | None:
    """The op in the graph or in one of its functions, if TensorFlow has kept it."""
    for each in [graph, *function_graphs(graph)]:
        with contextlib.suppress(AttributeError, KeyError):
            if each.get_operation_by_name(name).type == op_type:
                return each.get_operation_by_name(name)
    return None


def graph_for_runtime(graph_def: tf.GraphDef) -> tf.Graph:
    """A graph that only the runtime will read, which spares Python an object for each op."""
    graph = tf.Graph()
    graph._add_new_tf_operations = lambda *_, **__: []
    with graph.as_default():
        tf.import_graph_def(graph_def, name="")
    return graph


def fold(tensor: tf.Tensor) -> Any:
    """The value of a tensor that depends on constants alone, or None.

    It opens no session: the first one fixes the thread pools and GPU options of the process.
    """
    return smart_cond.smart_constant_value(tensor)


def tpu_computation(node: tf.NodeDef) -> bytes | None:
    """The name of the replicated TPU computation that a node is part of, if any."""
    return node.attr["_tpu_replicate"].s if "_tpu_replicate" in node.attr else None


def replicas_by_place(metadata: tf.NodeDef, cores_per_host: int) -> dict[tuple[int, int], int]:
    """The replica on each (task, ordinal), from a `TPUReplicateMetadata`."""
    places = list(range(metadata.attr["num_replicas"].i))
    assignment = metadata.attr["device_assignment"].list.i
    if assignment:
        topology = TopologyProto.FromString(metadata.attr["topology"].s)
        devices, replicas = (
            np.reshape(each, [-1, len(topology.mesh_shape)]).tolist()
            for each in (list(topology.device_coordinates), list(assignment))
        )
        places = [devices.index(coordinates) for coordinates in replicas]
    return {divmod(place, cores_per_host): replica for replica, place in enumerate(places)}


def recorded_shapes(node: tf.NodeDef) -> Any:
    """The shapes of a node's outputs as they were known when the graph was built, if saved."""
    return node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()


def has_gradient_override(op: tf.Operation) -> bool:
    """Whether `gradient_override_map` has given this op another gradient."""
    return "_gradient_op_type" in op.node_def.attr


def is_outside_compiled(node: tf.NodeDef) -> bool:
    return "_xla_outside_compilation" in node.attr


def read_only_inputs(node: tf.NodeDef) -> list[int]:
    """The positions of the variables that a loop, conditional or call is known not to change."""
    name = "_read_only_resource_inputs"
    return list(node.attr[name].list.i) if name in node.attr else []


def remove_marks(node: tf.NodeDef) -> None:
    """Makes this an ordinary node: not replicated, compiled, or tied to another's device."""
    for name in [name for name in node.attr if name.startswith(("_tpu", "_class", "_Xla"))]:
        del node.attr[name]


def outside(tensor: tf.Tensor) -> tf.Tensor:
    """The outer tensor that a function has captured as `tensor`, or else `tensor` itself."""
    while tensor.op.type == "Placeholder" and tensor.graph.building_function:
        captures = zip(tensor.graph.internal_captures, tensor.graph.external_captures)
        outer = next((outer for inner, outer in captures if inner is tensor), None)
        if not hasattr(outer, "op"):
            break
        tensor = outer
    return tensor
