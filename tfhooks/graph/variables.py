"""Reads variables by the ops that define them, and tests many tensors for NaN with few ops.

Each op that is added for each variable makes a job's start longer: TensorFlow copies the graph
about ten times, writes it as text, and optimises it for each set of fetches.
"""

from __future__ import annotations

import collections
import re
from typing import Any, ContextManager, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import is_outermost
from tfhooks.graph.tensors import is_variable

VARIABLES = ("VarHandleOp", "Variable", "VariableV2")
_SMALL = 2**16  # Values. Reading a larger tensor takes longer than starting an op.


def weights_in(graph: tf.Graph) -> list[tf.Variable]:
    """Mesh TensorFlow saves each weight whole, and marks its working slices as trainable too."""
    saved = set(map(id, graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES)))
    return [
        variable
        for variable in graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
        if id(variable) in saved or not re.search(r"_slice_\d+(_\d+)?:0$", variable.name)
    ]


def definitions(variable: Any) -> list[tf.Operation]:
    """The op that defines a variable, or one for each of a strategy's copies."""
    return [each.op for each in getattr(variable, "values", [variable]) if is_variable(each)]


def holds(variable: tf.Operation) -> tf.DType:
    return variable.get_attr("dtype")


def value_of(variable: tf.Operation) -> tf.Tensor:
    """For an op that is made next, which then reads the variable under its own dependencies."""
    if variable.type != "VarHandleOp":
        return variable.outputs[0]
    return tf.raw_ops.ReadVariableOp(resource=variable.outputs[0], dtype=holds(variable))


def value_between_runs(variable: tf.Operation) -> tf.Tensor:
    """For a run of its own. Most resource variables come with a read that serves."""
    if variable.type == "VarHandleOp":
        for op in variable.outputs[0].consumers():
            if op.type == "ReadVariableOp" and not op.control_inputs and is_outermost(op):
                return op.outputs[0]
    with beside(variable):
        return value_of(variable)


def beside(op: tf.Operation) -> ContextManager[None]:
    """Ops made in it go wherever `op` is placed. `tf.colocate_with` logs a deprecation warning."""
    return op.graph.colocate_with(op)


def squared_sums(tensors: Sequence[tf.Tensor]) -> list[tuple[tf.Tensor, list[int]]]:
    """Scalars, each with the positions of the tensors that it stands for.

    One is not finite if one of its tensors is not, or if they have values above about 1e19. Small
    tensors of one shape are added up first. To stack them would let automatic mixed precision
    round them, and the ops that made them, to float16.
    """
    groups = collections.defaultdict(list)
    for position, each in enumerate(tensors):
        size, dtype = each.shape.num_elements(), each.dtype.base_dtype
        can_be_added = size is not None and size <= _SMALL and dtype in (tf.float32, tf.float64)
        key = (each.device, dtype, *each.shape.as_list()) if can_be_added else position
        groups[key].append(position)
    sums = []
    for positions in groups.values():
        first, *others = members = [tensors[position] for position in positions]
        with beside(first.op):
            total = tf.raw_ops.AddN(inputs=members) if others else first
            # This is one op, where the cheapest exact test takes two and a constant.
            sums.append((tf.nn.l2_loss(tf.cast(total, tf.float32)), positions))
    return sums
