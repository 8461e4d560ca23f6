"""A function's graph, for TensorBoard's Graphs tab."""

from __future__ import annotations

import time
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import inside_function
from tfhooks.compat.profiler import HAS_PROFILER
from tfhooks.core.arguments import whole_number
from tfhooks.core.cluster import is_chief
from tfhooks.core.log import logger
from tfhooks.files import Path, as_path, passes
from tfhooks.profiling import capture


def trace_graph(
    fn: Callable[..., Any],
    *args: Any,
    logdir: Path,
    name: str,
    step: int = 0,
    profile: bool = False,
) -> None:
    """Writes the graph of `fn(*args)` for TensorBoard's Graphs tab, without running it.

    Unlike `tf.summary.trace_on`, this works for a function that has already run, in graph mode,
    inside another `tf.function` (when that one is traced), and on TensorFlow 1.15.

    Args:
        fn: A `tf.function`, a concrete function, a Keras model or any other callable.
        *args: Its arguments. A `tf.TensorSpec` will do for a tensor, unless `profile` is set.
        logdir: The folder to give TensorBoard.
        name: The tag under which TensorBoard lists the graph.
        step: The step to file it under.
        profile: Whether to also call `fn` once, and record that for the Profile tab. Without
            TensorFlow 2 and eager execution, there is a warning in its place.

    Example:
        tfhooks.trace_graph(train_step, images, labels, logdir="logs", name="train_step")
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a model, not {fn!r}.")
    if not isinstance(name, str) or not name:
        raise ValueError(f"name must be a string that is not empty, not {name!r}.")
    logdir = as_path("logdir", logdir)
    step = whole_number("step", _known_now(step), minimum=0)
    obstacle = _obstacle_to_profiling(args) if profile else None

    function: Any = fn
    if _is_concrete(function):
        concrete = function
    else:
        if not hasattr(function, "get_concrete_function"):
            function = tf.function(function)
        concrete = function.get_concrete_function(*args)
    if is_chief() and passes(logdir):
        try:
            _write(concrete.graph.as_graph_def(add_shapes=True), logdir, name, step)
        except tf.errors.OpError as error:
            logger.warning('trace_graph could not write to "%s": %s', logdir, error.message)
    if obstacle:
        logger.warning("trace_graph wrote the graph, but no profile: %s", obstacle)
    elif profile:
        with capture.profile(logdir) as recording, recording.step(step):
            function(*args)


def _is_concrete(fn: Any) -> bool:
    return isinstance(getattr(fn, "graph", None), tf.Graph) and hasattr(fn, "structured_outputs")


def _known_now(step: Any) -> Any:
    return step.numpy() if hasattr(step, "numpy") and tf.executing_eagerly() else step


def _obstacle_to_profiling(args: tuple[Any, ...]) -> str | None:
    if any(isinstance(arg, tf.TensorSpec) for arg in tf.nest.flatten(args)):
        raise ValueError(
            "trace_graph(profile=True) has to run the function, so it needs tensors in place of "
            "each tf.TensorSpec."
        )
    if not HAS_PROFILER:
        return "profiling needs TensorFlow 2. Record steps with tfhooks.TimelineHook."
    if inside_function() or not tf.executing_eagerly():
        return (
            "a function does not run in graph mode or in a tf.function. Call trace_graph eagerly."
        )
    return None


def _write(graph_def: tf.GraphDef, logdir: str, name: str, step: int) -> None:
    """Writes the summary that `tf.summary.trace_export` would."""
    run = tf.RunMetadata()
    run.function_graphs.add().pre_optimization_graph.CopyFrom(graph_def)
    summary = tf.Summary()
    value = summary.value.add(tag=name, tensor=tf.make_tensor_proto(run.SerializeToString()))
    value.metadata.plugin_data.plugin_name = "graph_run_metadata_graph"
    value.metadata.plugin_data.content = b"1"
    # FileWriter refuses eager execution. Its file names change only once a second, and
    # TensorBoard reads the files in the order of their names.
    with tf.Graph().as_default():
        writer = tf.summary.FileWriter(logdir, filename_suffix=f".{time.time_ns()}.graph")
    with writer:
        writer.add_summary(summary, step)
