"""From a graph, a `GraphDef` or a function to a report."""

from __future__ import annotations

import contextlib
import gc
from typing import Any, Callable, Collection, Iterator

import tensorflow.compat.v1 as tf

from tfhooks.core.arguments import whole_number
from tfhooks.cost.buffers import powers_of_the_batch
from tfhooks.cost.inputs import with_batch_size
from tfhooks.cost.layers import FORWARD, Places
from tfhooks.cost.ops import Op, as_shape, is_known, product
from tfhooks.cost.report import FlopReport
from tfhooks.cost.step import find_step
from tfhooks.cost.tally import tally
from tfhooks.cost.walk import flatten
from tfhooks.graph.batch import replicas_in
from tfhooks.graph.variables import VARIABLES, weights_in


def count_flops(graph: Any, *, batch_size: int | None = None, fetches: Any = None) -> FlopReport:
    """Counts the floating-point operations of one step, without running it.

    In a graph that trains, the step is what the updates need, over all TPU cores or replicas.
    In any other it is everything but the initializers. A multiply-add is 2, a loop counts as often
    as it runs, and a conditional counts its costlier branch. Gradients without TensorFlow's usual
    scope, as from `tf.gradients(name=...)` or 1.15's `GradientTape`, count as `forward`.

    Args:
        graph: A `Graph`, a `GraphDef` or a concrete function.
        batch_size: The global batch size, for inputs whose first axis is unknown. Any other axis
            needs a static size, and a scalar placeholder, such as a dropout rate, the shape `[]`.
        fetches: Count only what `session.run(fetches)` would run. Tensors, ops or their names.

    Returns:
        A report with `total`, `matmul`, `forward`, `backward`, `optimizer`, `parameters`,
        `by_scope(depth)` and `uncounted`. It prints as a table.

    Example:
        report = tfhooks.count_flops(tf.compat.v1.get_default_graph(), batch_size=128)
        print(report)
    """
    if batch_size is not None:
        batch_size = whole_number("batch_size", batch_size)
    graph, graph_def, names = as_graph(graph, fetches, "count_flops")
    return count_step(graph, graph_def, with_batch_size(graph_def, batch_size), names)[0]


def as_graph(graph: Any, fetches: Any, caller: str) -> tuple[Any, tf.GraphDef, set[str] | None]:
    """The graph that a user gave, its `GraphDef`, and the names of the ops to fetch."""
    if hasattr(graph, "structured_outputs") and not isinstance(graph, tf.Graph):
        graph = graph.graph
    if not isinstance(graph, (tf.Graph, tf.GraphDef)):
        raise TypeError(
            f"{caller} takes a Graph, a GraphDef or a concrete function, not a "
            f"{type(graph).__name__}. For a function or a Keras model, pass "
            "tf.function(fn).get_concrete_function(*inputs); for an Estimator, call "
            "count_estimator_flops, or run `tfhooks plan`."
        )
    graph_def = graph.as_graph_def(add_shapes=True) if isinstance(graph, tf.Graph) else graph
    if fetches is None and getattr(graph, "outputs", None) is not None:
        fetches = [*graph.outputs, *graph.control_outputs]
    names = None if fetches is None else op_names(fetches)
    missing = names and names - {node.name for node in graph_def.node}
    if missing:
        raise ValueError(f'fetches has "{min(missing)}", which is not an op of this graph.')
    return graph, graph_def, names


@contextlib.contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """A count frees almost nothing, and collecting garbage during it would double its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_garbage_collector_paused()
def count_step(
    graph: tf.Graph | tf.GraphDef,
    graph_def: tf.GraphDef,
    shape_inputs: Callable[[Op], None],
    fetches: Collection[str] | None,
    *,
    batch_size: int | None = None,
    scale: float = 1,
    only_forward: bool = False,
) -> tuple[FlopReport, dict[Op, str], Places]:
    """The report, and the phase and the layer of each op of the step.

    The report is for `scale` times the inputs' own global `batch_size`.
    """
    ops = flatten(graph_def, shape_inputs)
    step = find_step(ops, fetches)
    variables = _trainable(graph) if isinstance(graph, tf.Graph) else _read_by_model(step)
    places = Places(ops, step)
    weights = [(places.of_variable(name), size) for name, size in variables.items()]
    factors = {}
    if batch_size and scale != 1:
        powers = powers_of_the_batch(step, -(-batch_size // replicas_in(graph_def)))
        factors = {op: scale**power for op, power in powers.items()}
    if only_forward:
        step = {op: phase for op, phase in step.items() if phase == FORWARD}
    return FlopReport(*tally(ops, step, places, factors), weights), step, places


def op_names(fetches: Any) -> set[str]:
    """The ops behind anything that `session.run` takes."""
    flat = tf.nest.flatten(fetches, expand_composites=True)
    return {str(getattr(fetch, "name", fetch)).split(":")[0] for fetch in flat}


def _trainable(graph: tf.Graph) -> dict[str, int]:
    is_a_function = hasattr(graph, "trainable_variables")
    variables = graph.trainable_variables if is_a_function else weights_in(graph)
    sizes: dict[str, int] = {}
    for variable in {id(variable): variable for variable in variables}.values():
        # Keras 3 has the scopes in `path`. Eager variables may share a name.
        name = getattr(variable, "path", variable.name)
        sizes[name] = sizes.get(name, 0) + (tf.TensorShape(variable.shape).num_elements() or 0)
    return sizes


def _read_by_model(step: dict[Op, str]) -> dict[str, int]:
    """A `GraphDef` does not say what is trainable: take the floats that the forward pass reads."""
    read = {source for op in step if step[op] == FORWARD for source in op.sources()}
    shapes: dict[str, Any] = {
        op.name: as_shape(op.attr("shape").shape)
        for op in read
        if op.type in VARIABLES
        and tf.as_dtype(op.attr("dtype").type).is_floating
        and "/replica_" not in op.name
    }
    return {name: product(shapes[name]) for name in sorted(shapes) if is_known(shapes[name])}
