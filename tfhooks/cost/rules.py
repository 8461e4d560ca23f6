"""The table from an op's type to its FLOPs.

A multiply-add is 2. Any other function of one or two numbers is 1, be it a sum or a tanh.
A convolution's padding counts, also what TensorFlow adds to dilate one.
"""

from __future__ import annotations

import re
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfhooks.core.arguments import positive_number
from tfhooks.cost.ops import Op, Value, is_known, product

Rule = Callable[[Op], int]
_REGISTERED: dict[str, Rule] = {}


class UncountableError(Exception):
    """An op's FLOPs cannot be counted. The message is the reason that the report gives."""


def register_flop_rule(op_type: str, rule: Callable[[list[Any], list[Any]], float]) -> None:
    """Has every later count price this type of op with `rule(input shapes, output shapes)`.

    A shape is a tuple of sizes. An op with an unknown one stays uncounted. The rule replaces any
    other for that type, and its FLOPs are part of `total`.

    Example:
        tfhooks.register_flop_rule("Cholesky", lambda inputs, outputs: inputs[0][-1] ** 3 / 3)
    """
    if not isinstance(op_type, str) or not callable(rule):
        raise TypeError(
            'register_flop_rule takes the type of an op, such as "Cholesky", and a function of '
            f"(input shapes, output shapes), not {op_type!r} and {rule!r}."
        )

    def flops(op: Op) -> int:
        counted = rule(list(map(_dims, op.inputs)), list(map(_dims, op.outputs)))
        return round(
            positive_number(f"The result of the rule for {op_type}", counted, or_zero=True)
        )

    _REGISTERED[op_type] = flops


def flops_of(op: Op) -> int:
    """The FLOPs of one run of `op`."""
    if op.type in _REGISTERED:
        return _REGISTERED[op.type](op)
    rule = _PRODUCTS.get(op.type)
    dtypes = {value.dtype % _REFERENCE for value in op.inputs + op.outputs}
    if rule is None and (op.type in _FREE or dtypes <= _NOT_FLOATING):
        return 0
    rule = rule or _OTHERS.get(op.type)
    if rule is None and _FREE_FAMILIES.search(op.type):
        return 0
    if rule is None:
        raise UncountableError("no rule for this op")
    if dtypes & _COMPLEX:
        raise UncountableError("no rule for complex numbers")
    return rule(op)


def is_product(op: Op) -> bool:
    """Whether `op` is a matrix product or a convolution. An einsum of one operand is neither."""
    return op.type in _PRODUCTS and len(op.inputs) > 1


def _dims(value: Value) -> tuple[int, ...]:
    if not is_known(value.shape):
        shape = "" if value.shape is None else f" {list(value.shape)}".replace("None", "?")
        raise UncountableError(f"unknown shape{shape}")
    return value.shape  # type: ignore[return-value]


def _size(value: Value) -> int:
    return product(_dims(value))


def _matmul(op: Op) -> int:
    transposed = op.attr("adj_x" if "Batch" in op.type else "transpose_a").b
    return 2 * _dims(op.inputs[0])[-2 if transposed else -1] * _size(op.outputs[0])


def _sparse_matmul(op: Op) -> int:
    return 2 * _size(op.inputs[1]) * _dims(op.inputs[3])[0 if op.attr("adjoint_b").b else 1]


def _einsum(op: Op) -> int:
    terms, _, result = op.attr("equation").s.decode().replace(" ", "").partition("->")
    operands = [_axes(term, _dims(value)) for term, value in zip(terms.split(","), op.inputs)]
    if len(operands) == 1:
        return _reduction(op)
    left, right = operands
    # An axis that only one operand has, and the result lacks, is summed before the product.
    return 2 * product(
        right.get(axis, 1) if left.get(axis, 1) == 1 else left[axis]
        for axis in {*left, *right}
        if axis in result or axis.startswith(".") or (axis in left and axis in right)
    )


def _axes(term: str, dims: tuple[int, ...]) -> dict[str, int]:
    """The size of each label. Those of an ellipsis are numbered from the right, to broadcast."""
    before, _, after = term.partition("...")
    spread = [f".{i}" for i in range(len(dims) - len(before) - len(after), 0, -1)]
    return dict(zip([*before, *spread, *after], dims))


def _convolution(op: Op) -> int:
    """A convolution and its two gradients pair the same weights with the same outputs."""
    weights = op.outputs[0] if "BackpropFilter" in op.type else op.inputs[1]
    outputs = op.inputs[2] if "Backprop" in op.type else op.outputs[0]
    return 2 * _size(outputs) * product(_dims(weights)[: -2 if "Depthwise" in op.type else -1])


def _per_output(flops: int) -> Rule:
    return lambda op: flops * _size(op.outputs[0])


def _per_input(flops: int, position: int = 0) -> Rule:
    return lambda op: flops * _size(op.inputs[position])


def _reduction(op: Op) -> int:
    """0 if nothing is reduced, as when a gradient sums over a broadcast that did not occur."""
    size, result = _size(op.inputs[0]), op.outputs[0]
    return 0 if is_known(result.shape) and _size(result) == size else size


def _pooling(pooled: Callable[[Op], Value]) -> Rule:
    return lambda op: _size(pooled(op)) * product(op.attr("ksize").list.i)


def _batch_norm(training: int, inference: int) -> Rule:
    return lambda op: (training if op.attr("is_training").b else inference) * _size(op.inputs[0])


def _local_response_norm(passes: int) -> Rule:
    """A sum of squares over a window of channels, then a scale, a bias, a power and a division."""
    return lambda op: passes * (2 * (2 * op.attr("depth_radius").i + 1) + 4) * _size(op.inputs[0])


def _sparse_segments(op: Op) -> int:
    """One row is added for each index."""
    rows = op.inputs[0]
    return _size(op.inputs[1]) * _size(Value(op, rows.dtype, rows.shape and rows.shape[1:]))


def _each(types: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(types.split(), rule)


def _optimizer(name: str, flops: int, gradient: int) -> dict[str, Rule]:
    """`flops` for each element of the gradient, which is the input at this position."""
    kinds = ("", "Resource", "Sparse", "ResourceSparse")
    return {f"{kind}Apply{name}": _per_input(flops, gradient) for kind in kinds}


_PRODUCTS: dict[str, Rule] = {
    **_each("MatMul SparseMatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 _FusedMatMul", _matmul),
    **_each("Einsum XlaEinsum", _einsum),
    "SparseTensorDenseMatMul": _sparse_matmul,
    **_each(
        """Conv Conv2D Conv2DBackpropInput Conv2DBackpropFilter _FusedConv2D
        Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2 DepthwiseConv2dNative
        DepthwiseConv2dNativeBackpropInput DepthwiseConv2dNativeBackpropFilter""",
        _convolution,
    ),
}

_OTHERS: dict[str, Rule] = {
    **_each(
        """Abs Acos Acosh Add AddV2 Asin Asinh Atan Atan2 Atanh BiasAdd BiasAddV1 Ceil Cos Cosh
        Digamma Div DivNoNan Elu Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater
        GreaterEqual Inv LeakyRelu LeakyReluGrad Less LessEqual Lgamma Log Log1p Maximum Minimum
        Mod Mul MulNoNan Neg NotEqual Pow RealDiv Reciprocal Relu Relu6 Relu6Grad ReluGrad Rint
        Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square Sub Tan Tanh
        CollectiveReduce CollectiveReduceV2 CrossReplicaSum NcclAllReduce""",
        _per_output(1),
    ),
    **_each(
        """ClipByValue EluGrad ReciprocalGrad SeluGrad SoftplusGrad SqrtGrad SquaredDifference
        Xdivy Xlog1py Xlogy""",
        _per_output(2),
    ),
    **_each("RsqrtGrad SigmoidGrad SoftsignGrad TanhGrad", _per_output(3)),
    "AddN": lambda op: (len(op.inputs) - 1) * _size(op.outputs[0]),
    "ResizeBilinear": _per_output(9),  # Three interpolations.
    "ResizeBilinearGrad": _per_input(9),
    # Reductions.
    **_each("Max Mean Min Prod Sum", _reduction),
    **_each(
        """ArgMax ArgMin BiasAddGrad Cumprod Cumsum InTopK InTopKV2 MirrorPadGrad SegmentMax
        SegmentMean SegmentMin SegmentProd SegmentSum TopKV2 UnsortedSegmentMax
        UnsortedSegmentMin UnsortedSegmentProd UnsortedSegmentSum ResizeNearestNeighborGrad""",
        _per_input(1),
    ),
    **_each(
        """SparseSegmentMean SparseSegmentMeanGrad SparseSegmentSqrtN SparseSegmentSqrtNGrad
        SparseSegmentSum SparseSegmentSumGrad""",
        _sparse_segments,
    ),
    **_each("EuclideanNorm L2Loss", _per_input(2)),
    **_each("AvgPool AvgPool3D MaxPool MaxPool3D", _pooling(lambda op: op.outputs[0])),
    **_each(
        "AvgPoolGrad AvgPool3DGrad MaxPoolGrad MaxPool3DGrad", _pooling(lambda op: op.inputs[1])
    ),
    # Normalisation. A softmax takes a maximum, subtracts it, exponentiates, sums and divides.
    **_each("LogSoftmax Softmax", _per_input(5)),
    "SparseSoftmaxCrossEntropyWithLogits": _per_input(6),
    "SoftmaxCrossEntropyWithLogits": _per_input(9),
    **_each("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3", _batch_norm(7, 3)),
    **_each("FusedBatchNormGrad FusedBatchNormGradV2 FusedBatchNormGradV3", _batch_norm(9, 5)),
    "LRN": _local_response_norm(1),
    "LRNGrad": _local_response_norm(2),
    # Updates.
    **_each("AssignAdd AssignAddVariableOp AssignSub AssignSubVariableOp", _per_input(1, 1)),
    **_each(
        """ResourceScatterAdd ResourceScatterNdAdd ResourceScatterNdSub ResourceScatterSub
        ScatterAdd ScatterNdAdd ScatterNdSub ScatterSub TensorScatterAdd TensorScatterSub""",
        _per_input(1, 2),
    ),
    **_optimizer("GradientDescent", 2, gradient=2),
    **_optimizer("Momentum", 4, gradient=3),
    **_optimizer("KerasMomentum", 4, gradient=3),
    **_optimizer("Adagrad", 6, gradient=3),
    **_optimizer("AdagradV2", 7, gradient=4),
    **_optimizer("AdaMax", 10, gradient=8),
    **_optimizer("RMSProp", 11, gradient=7),
    **_optimizer("Adam", 12, gradient=9),
    **_optimizer("AdamWithAmsgrad", 13, gradient=10),
    **_optimizer("Adadelta", 16, gradient=6),
    **_optimizer("CenteredRMSProp", 16, gradient=8),
    **_optimizer("Ftrl", 19, gradient=3),
}

# Ops that make, move, convert or check numbers, and compute none.
_FREE = set(
    """AllToAll Assert Assign AssignVariableOp BatchToSpace BatchToSpaceND Bitcast BroadcastTo Call
    Cast CheckNumerics CollectivePermute Concat ConcatV2 Const ControlTrigger DepthToSpace Diag
    DiagPart DynamicPartition DynamicStitch Empty EnsureShape Enter Exit ExpandDims
    ExtractImagePatches FakeParam Fill Identity IdentityN InplaceUpdate IsFinite IsInf IsNan
    IsVariableInitialized LinSpace Merge MirrorPad NextIteration OneHot OnesLike Pack Pad PadV2
    ParallelDynamicStitch PreventGradient Print Range Rank ReadVariableOp Reshape
    ResizeNearestNeighbor ResourceScatterNdUpdate ResourceScatterUpdate Reverse ReverseSequence
    ReverseV2 Roll ScatterNd ScatterNdUpdate ScatterUpdate Select SelectV2 Shape ShapeN Size Slice
    Snapshot SpaceToBatch SpaceToBatchND SpaceToDepth SparseToDense Split SplitV Squeeze
    StopGradient StringFormat Switch TensorScatterUpdate Tile Transpose Unpack Variable VariableV2
    Where XlaSharding ZerosLike _SwitchN""".split()  # noqa: SIM905
)
_FREE_FAMILIES = re.compile(
    r"^(Decode|Infeed|Iterator|Matrix(Band|Diag|SetDiag)|Optional|Outfeed|Parse|Placeholder|Queue"
    r"|Restore|Save|Stack|TPUReplicate|TensorArray|TensorList)"
    r"|Dataset|Gather|Random|StridedSlice|Summary|TruncatedNormal"
)
_NOT_FLOATING = {
    dtype.as_datatype_enum
    for dtypes in [
        (tf.int8, tf.int16, tf.int32, tf.int64, tf.uint8, tf.uint16, tf.uint32, tf.uint64),
        (tf.bool, tf.resource, tf.string, tf.variant),
    ]
    for dtype in dtypes
}
_REFERENCE = 100  # What a reference variable adds to the number of its dtype.
_COMPLEX = {tf.complex64.as_datatype_enum, tf.complex128.as_datatype_enum}


def is_product_type(op_type: str) -> bool:
    return op_type in _PRODUCTS
