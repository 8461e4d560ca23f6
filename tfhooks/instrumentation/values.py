"""Finds the values to report: those asked for by name or line, and those a model already has."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import re
from typing import Any, Callable, Mapping

import tensorflow.compat.v1 as tf

from tfhooks.compat.events import scalars_written_by
from tfhooks.compat.graphs import is_in_reach
from tfhooks.graph.ancestors import handle_of, source_of
from tfhooks.graph.gradients import is_gradient
from tfhooks.graph.places import Place, is_from_keras, place_of
from tfhooks.graph.tensors import is_scalar, is_variable, named, near_matches
from tfhooks.host_call.tensors import say_where_from
from tfhooks.instrumentation.takeover import Takeover
from tfhooks.job.job import Job

_LINE = re.compile(r"(.+\.py):(\d+)")
_NEAREST_LINES = 5
_PLUMBING = ("Enter", "Switch", "Placeholder", "ReadVariableOp", "VarIsInitializedOp")
# What a host function may do with the cores' copies of a scalar, as a builder's `reduce`.
_REDUCTIONS = {"StridedSlice": "first", "Mean": "mean", "Sum": "sum", "Max": "max", "Min": "min"}


class RequestError(ValueError):
    """Something that was asked for is not in the model. The message lists what is."""


def requested_scalar(name: str, wanted: str, job: Job) -> Any:
    """The tensor or variable that `wanted` stands for: a name, or FILE.py:LINE."""
    line = _LINE.fullmatch(wanted)
    value = _made_on(line[1], int(line[2])) if line else named(wanted)
    if value is None:
        why = (
            _nothing_on(line[1], int(line[2]))
            if line
            else f"is not in the graph. {near_matches(wanted)}"
        )
    elif not is_scalar(value):
        why = f"is {value.dtype.name} of shape {value.shape}. Name a tensor that holds one number."
    elif not is_variable(value) and not is_in_reach(value):
        why = "is computed inside a conditional or a loop. Name the result of that instead."
    elif line:
        job.once.explain(f'"{name}" is the result of {value.op.type} on {wanted}.')
        return value
    else:
        say_where_from(name, wanted, value, job)
        return value
    raise RequestError(f'"{name}" cannot be reported: "{wanted}" {why}')


def _scalars_by_line(file: str) -> dict[tuple[str, int], Any]:
    """The last scalar that each line of such a file made, itself or in what it called."""
    ending = os.sep + os.path.normpath(file)
    outputs = [op.outputs[0] for op in tf.get_default_graph().get_operations() if op.outputs]
    tensors = [t for t in outputs if t.op.type not in _PLUMBING and not is_gradient(t.name)]
    found = {}
    for value in filter(is_scalar, [*tensors, *tf.global_variables()]):
        if is_variable(value) or (is_in_reach(value) and "/Initializer/" not in value.name):
            for frame in value.op.traceback or ():
                path = os.path.abspath(frame[0])
                if path.endswith(ending) or path == os.path.abspath(file):
                    found[path, _first_line_of_statement(path, frame[1])] = value
    return found


def _made_on(file: str, line: int) -> Any:
    made = _scalars_by_line(file).items()
    found = [v for (path, first), v in made if first == _first_line_of_statement(path, line)]
    return found[-1] if found else None


def _nothing_on(file: str, line: int) -> str:
    places = sorted(_scalars_by_line(file), key=lambda place: abs(place[1] - line))
    if places:
        nearest = [Place(*place) for place in sorted(places[:_NEAREST_LINES])]
        listed = "".join(f"\n  {place}: {place.source}" for place in nearest)
        return f"makes no scalar. The nearest lines that do:{listed}"
    made = map(place_of, tf.get_default_graph().get_operations())
    files = sorted({str(place).rpartition(":")[0] for place in set(made) if place})
    return f"is not in a file that builds the model. These files do: {', '.join(files)}."


def _first_line_of_statement(path: str, line: int) -> int:
    """Where a statement starts. Versions of Python report different lines of a long one."""
    if not linecache.getline(path, line).partition("#")[0].strip():
        return line
    return max((first for first in _statements_in(path) if first <= line), default=line)


@functools.lru_cache(maxsize=None)
def _statements_in(path: str) -> set[int]:
    tree = ast.parse("".join(linecache.getlines(path)))
    return {node.lineno for node in ast.walk(tree) if isinstance(node, ast.stmt)}


def by_name(features: Any, labels: Any) -> dict[str, Any]:
    """The inputs of a `model_fn` under their keys, or as "features" and "labels"."""

    def leaves(value: Any, name: str) -> list[tuple[str, Any]]:
        if isinstance(value, Mapping):
            inner = "" if name in ("features", "labels") else f"{name}/"
            return [leaf for key in value for leaf in leaves(value[key], f"{inner}{key}")]
        if isinstance(value, (list, tuple)):
            return [leaf for i, each in enumerate(value) for leaf in leaves(each, f"{name}/{i}")]
        return [] if value is None else [(name, value)]

    inputs = dict(leaves(features, "features"))
    return {
        **inputs,
        **{f"labels/{n}" if n in inputs else n: v for n, v in leaves(labels, "labels")},
    }


def token_counts(feature: str, inputs: Mapping[str, Any]) -> tuple[tf.Tensor, tf.Tensor]:
    """A feature's entries that are not zero, and all its entries."""
    tensor = inputs.get(feature)
    if not isinstance(tensor, tf.Tensor) or tensor.dtype == tf.string:
        usable = [n for n, v in inputs.items() if isinstance(v, tf.Tensor) and v.dtype != tf.string]
        raise RequestError(
            f'Tokens cannot be counted: "{feature}" is not a dense, numeric feature. '
            f"Choose one of these: {', '.join(usable) or 'none'}."
        )
    return tf.count_nonzero(tensor, dtype=tf.int32), tf.size(tensor)


def keras_ratios(spec: Any, takeover: Takeover) -> dict[str, tuple[tf.Tensor, tf.Tensor]]:
    """The numerator and the denominator that one step adds to each compiled Keras metric.

    The metric's own variables are of no use, because they add up the whole session.
    """
    metrics = getattr(spec, "eval_metric_ops", None) or {}
    results = {name: each[0] for name, each in metrics.items() if is_from_keras(each[0])}
    ops = tf.get_default_graph().get_operations() if results else []
    added = {handle_of(op): op.inputs[1] for op in ops if op.type == "AssignAddVariableOp"}

    def terms_of(total: tf.Tensor) -> list[Any]:
        op = source_of(total).op
        if op.type in ("Add", "AddV2"):
            return [term for each in op.inputs for term in terms_of(each)]
        return [added.get(handle_of(op)) if op.type == "ReadVariableOp" else None]

    ratios = {}
    for name, result in results.items():
        op = source_of(result).op
        op = source_of(op.inputs[0]).op if op.type == "StridedSlice" else op
        above, below = map(terms_of, op.inputs) if op.type == "DivNoNan" else ([None], [])
        if all(is_scalar(term) and not takeover.obstacle(term) for term in above + below):
            ratios[name] = tf.add_n(above), tf.add_n(below)
        else:
            takeover.job.once.explain(
                f'The metric "{name}" is not a ratio of sums, so it is left out.'
            )
    return ratios


def host_call_scalars(function: Callable[..., Any], arguments: Any) -> dict[str, tuple[Any, str]]:
    """The scalars that a host_call writes as summaries: each tag's tensor and `reduce`.

    The function is called once more, in a graph that is then thrown away.
    """
    given: dict[Any, Any] = dict(
        arguments if isinstance(arguments, Mapping) else enumerate(arguments)
    )
    with tf.Graph().as_default():
        copies = {
            key: tf.placeholder(each.dtype.base_dtype, each.shape) for key, each in given.items()
        }
        by_key = isinstance(arguments, Mapping)
        written = scalars_written_by(
            lambda: function(**copies) if by_key else function(*copies.values())
        )
    originals = {copies[key].name: each for key, each in given.items() if is_scalar(each)}
    found = {}
    for tag, value in written.items():
        op, reduce = source_of(value).op, "mean"
        if op.type in _REDUCTIONS:
            op, reduce = source_of(op.inputs[0]).op, _REDUCTIONS[op.type]
        if op.outputs[0].name in originals:
            found[tag] = originals[op.outputs[0].name], reduce
    return found
