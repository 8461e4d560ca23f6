"""Follows values into variables, arrays, lists and stacks, and out again.

Loops keep their inputs, results and the activations for their gradients in these, and
TensorFlow's shape functions see only a handle.
"""

from __future__ import annotations

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.cost.ops import Contents, Op, Shape, Value, as_shape, either, is_known, refined

_HANDLES = {tf.resource.as_datatype_enum, tf.variant.as_datatype_enum}
# These three tables give the position of the input that holds a container's length, one item, or
# many items along its first axis.
_LENGTH = {"TensorArrayV3": 0, "TensorListReserve": 1}
_PUTS_ONE = {
    "OptionalFromValue": 0,
    "StackPushV2": 1,
    "TensorArrayWriteV3": 2,
    "TensorListPushBack": 1,
    "TensorListSetItem": 2,
}
_PUTS_MANY = {
    "TensorArrayScatterV3": 2,
    "TensorListFromTensor": 0,
    "TensorListScatterIntoExistingList": 1,
    "TensorListScatterV2": 0,
}
_RESIZES = {"TensorListPopBack", "TensorListPushBack", "TensorListResize"}
_GETS_ONE = {
    "OptionalGetValue",
    "ReadVariableOp",
    "StackPopV2",
    "TensorArrayReadV3",
    "TensorListGetItem",
    "TensorListPopBack",
}
_GATHERS = {"TensorArrayGatherV3", "TensorListGather"}


def follow_containers(op: Op) -> None:
    """Notes what `op` stores, and adds to its outputs what is known of the values it takes out."""
    held = op.inputs[0].contents if op.inputs and op.type != "OptionalFromValue" else None
    contents = held
    for output in op.outputs:
        if output.dtype in _HANDLES:
            contents = output.contents = contents or Contents()
    if contents is not None:
        _put(op, contents)
    if held is not None and op.outputs:
        _get(op, held, op.outputs[-1])


def item_put_by(op: Op) -> Value | None:
    """The one value that `op` adds to an array, a list or a stack."""
    return op.inputs[_PUTS_ONE[op.type]] if op.type in _PUTS_ONE else None


def gets_an_item(op: Op) -> bool:
    return op.type in _GETS_ONE


def _put(op: Op, contents: Contents) -> None:
    if _may_resize(op, contents.length):
        contents.length = None
    if op.type == "VarHandleOp":
        contents.item = Value(op, op.attr("dtype").type, as_shape(op.attr("shape").shape))
    elif op.type in _LENGTH:
        length = op.inputs[_LENGTH[op.type]].constant
        grows = op.attr("dynamic_size").b
        contents.length = None if length is None or grows else int(length)
    elif op.type in _PUTS_ONE:
        item = op.inputs[_PUTS_ONE[op.type]]
        contents.item = either(op, [item, contents.item]) if contents.item else item
    elif op.type in _PUTS_MANY:
        items = op.inputs[_PUTS_MANY[op.type]]
        if items.shape:
            contents.item = Value(op, items.dtype, items.shape[1:])
            if op.type == "TensorListFromTensor":
                contents.length = items.shape[0]


def _may_resize(op: Op, length: int | None) -> bool:
    """Whether `op` may change a list's length. Only the writes show that it has `dynamic_size`."""
    if op.type == "TensorListScatterIntoExistingList" and length is not None:
        indices = op.inputs[2]
        if indices.constant is not None:
            return bool((indices.constant >= length).any())
        return not indices.shape or (indices.shape[0] or 0) > length
    if op.type == "TensorListSetItem":
        return op.attr("resize_if_index_out_of_bounds").b
    return op.type in _RESIZES


def _get(op: Op, contents: Contents, output: Value) -> None:
    item = contents.item
    if op.type in ("TensorArraySizeV3", "TensorListLength") and contents.length is not None:
        output.constant = np.array(contents.length, np.int32)
    if item is None:
        return
    if op.type in _GETS_ONE and len(op.attr("output_types").list.type) <= 1:
        output.shape = refined(output.shape, item.shape)
        output.constant, output.contents = item.constant, item.contents
        if op.type == "StackPopV2":  # No edge leads from a push to its pop.
            op.inputs.append(item)
    elif op.type in ("TensorListElementShape", "VariableShape") and is_known(item.shape):
        output.constant = np.array(item.shape, tf.as_dtype(output.dtype).as_numpy_dtype)
        output.shape = output.constant.shape
    else:
        output.shape = refined(output.shape, _shape_of_many(op, contents.length, item.shape))


def _shape_of_many(op: Op, length: int | None, item: Shape) -> Shape:
    if item is None:
        return None
    if op.type == "TensorListStack":
        return (length, *item)
    indices = op.inputs[1].shape if len(op.inputs) > 1 else None
    if indices is not None and op.type in _GATHERS:
        return indices + item
    if indices is not None and op.type == "ResourceGather":
        return indices + item[1 + op.attr("batch_dims").i :]
    return None
