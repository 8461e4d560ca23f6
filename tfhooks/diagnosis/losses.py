"""Losses that run without an error, and measure something else than was meant."""

from __future__ import annotations

from typing import Iterator

from tfhooks.diagnosis.facts import flow_of
from tfhooks.diagnosis.rule import Model, Rule
from tfhooks.graph.flow import COPIES, SELECTS, Flow, Value, downstream, upstream

CROSS_ENTROPIES = ("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")
_DIVISIONS = ("Div", "DivNoNan", "RealDiv")
_COMPARE_TWO = ("Mul", "SquaredDifference", "Sub")
# What a loss does between comparing two values and averaging the errors.
_PLAIN = (
    *(*COPIES, *SELECTS, *_COMPARE_TWO, *_DIVISIONS),
    *("Abs", "Add", "AddV2", "Greater", "GreaterEqual", "Less", "LessEqual", "Maximum", "Mean"),
    *("Minimum", "Neg", "Pow", "Relu", "Sqrt", "Square", "Sum"),
)


class SoftmaxTwice(Rule):
    kind = "softmax_twice"

    def look(self, model: Model) -> None:
        flow = flow_of(model)
        for loss, logits in _softmax_losses(flow):
            given = logits.origin
            has_the_same_classes = (given.shape or [0])[-1] == (logits.shape or [0])[-1]
            if has_the_same_classes and _is_a_softmax(given):
                self._report("softmax", loss)
        for loss, logits in _sigmoid_losses(flow):
            if logits.origin.type == "Sigmoid":
                self._report("sigmoid", loss)

    def _report(self, function: str, loss: Value) -> None:
        self.report(
            f"This loss takes logits and applies a {function} to them, but it is given the result "
            f"of a {function}. The loss cannot come near 0, and its gradients are weak.",
            fix=f"Give it the values from before the {function}.",
            at=loss.op,
        )


def _softmax_losses(flow: Flow) -> Iterator[tuple[Value, Value]]:
    """Each op that takes the logarithm of a softmax, with the logits that it is given."""
    for value in flow.of_type(*CROSS_ENTROPIES, "LogSoftmax"):
        yield value, value.inputs[0]
    for log in flow.of_type("Log"):
        value = log.inputs[0]
        while _guards_a_log(value):
            value = value.inputs[0]
        if value.type == "Softmax" and value.inputs:
            yield log, value.inputs[0]


def _guards_a_log(value: Value) -> bool:
    """Probabilities are often clipped or raised a little before their logarithm is taken."""
    if not value.inputs:
        return False
    is_bounded = value.type in ("Add", "AddV2", "Maximum", "Minimum")
    return value.type in COPIES or (is_bounded and value.inputs[1].number() is not None)


def _sigmoid_losses(flow: Flow) -> Iterator[tuple[Value, Value]]:
    """Each log(1 + exp(-|x|)), which is the stable form of a sigmoid's cross-entropy, with x."""
    for value in flow.of_type("Log1p"):
        if value.inputs[0].type == "Exp":
            power = value.inputs[0].inputs[0]
            if power.type in SELECTS and power.inputs[1].type == "Neg":
                yield value, power.inputs[2]
            elif power.type == "Neg" and power.inputs[0].type == "Abs":
                yield value, power.inputs[0].inputs[0]


def _is_a_softmax(value: Value) -> bool:
    if value.type in _DIVISIONS and value.inputs:
        above, below = (each.origin for each in value.inputs)
        if above.type == "Exp" and below.type == "Sum" and below.inputs[0].origin.type == "Exp":
            is_over_classes = below.inputs[1].number() in (-1, len(value.shape or ()) - 1)
            return is_over_classes and below.inputs[0].origin.inputs == above.inputs
    return value.type == "Softmax"


class LossBroadcasts(Rule):
    """Passes over an added axis, as in `x[:, None]`, and pairs that are masked or chosen among."""

    kind = "loss_broadcasts"

    def look(self, model: Model) -> None:
        flow = flow_of(model)
        suspects = [value for value in flow.of_type(*_COMPARE_TWO) if _crosses(value, flow)]
        if not suspects or not _are_only_averaged(suspects):
            return
        value = suspects[-1]
        ours, given = sorted(value.inputs, key=lambda each: each not in flow.from_variables)
        names = sorted({each.name for each in upstream([given]) if each.name})
        self.report(
            f'Predictions of shape {_shown(ours)} and "{names[0]}" of shape {_shown(given)} '
            f"broadcast to {_shown(value)}, so the loss pairs each example with every other.",
            fix="Give both the same shape, as with tf.squeeze(x, -1).",
            at=value.op,
            names=names,
        )


def _crosses(value: Value, flow: Flow) -> bool:
    """Whether it combines predictions and data of the shapes [..., n] and [..., n, 1]."""
    predictions = [each for each in value.inputs if each in flow.from_variables]
    if len(predictions) != 1 or not all(each in flow.from_data for each in value.inputs):
        return False
    row, column = sorted(value.inputs, key=lambda each: len(each.shape or ()))
    shape, longer = row.shape, column.shape
    if not shape or not longer or longer[-1] != 1 or len(longer) != len(shape) + 1:
        return False
    sizes = {*shape, *longer[:-1]} - {None}
    if len(sizes) > 1 or sizes == {1}:
        return False
    # Whoever adds the axis to a vector, as in x[:, None], may want all pairs.
    copies = upstream([column], lambda each: each.type in (*COPIES, "StridedSlice"))
    return not any(
        each.type in ("ExpandDims", "Reshape", "StridedSlice")
        and each.inputs
        and len(each.inputs[0].shape or ()) < len(each.shape or ())
        for each in copies
    )


def _are_only_averaged(suspects: list[Value]) -> bool:
    """A loss that is meant to be pairwise masks the pairs, or picks or ranks among them."""
    after = downstream(suspects, lambda value: value.shape != [])
    others = [each for value in after for each in value.inputs if each not in after]
    is_masked = any(len([n for n in each.shape or () if n != 1]) > 1 for each in others)
    return not is_masked and all(value.type in _PLAIN for value in after)


def _shown(value: Value) -> str:
    return str(value.shape).replace("None", "?")
