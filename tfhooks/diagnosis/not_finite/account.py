"""Puts a failure into words: what happened, where it began, and the usual fix."""

from __future__ import annotations

import contextlib
import math
import re
from typing import Mapping, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import checkpoints_in, sound_checkpoint_before
from tfhooks.diagnosis.not_finite.replay import largest
from tfhooks.diagnosis.not_finite.step import ELEMENTWISE, Cause, Step, ops_inside
from tfhooks.graph.ancestors import reach
from tfhooks.graph.gradients import forward_op, is_backward, is_gradient
from tfhooks.graph.places import Place, place_of, shortened
from tfhooks.graph.updates import applies_gradient, is_update
from tfhooks.report.findings import Finding

KIND = "not_finite"

_RISE = 100  # Of the loss, since the session's first step.
_GROWTH, _HUGE = 1e4, 1e6  # Of the largest weight, since the oldest checkpoint.
_DIVISIONS = ("Div", "FloorDiv", "FloorMod", "Inv", "RealDiv", "Reciprocal", "Xdivy")
# These are not finite for some small inputs. Any other op that makes such a value has overflowed.
_HAS_A_DOMAIN = re.compile(
    "|".join(
        [*_DIVISIONS, r"A(cosh?|sin|tanh)|Const|L(gamma|og|og1p)|Pow|(Rs|S)qrt(Grad)?|.*PyFunc"]
    )
)


class Failure(NamedTuple):
    """A step in which a value that is not finite began, and what it then reached.

    Attributes:
        weight: The weight that it reached, or None for the loss.
        value: What that became.
        first: The step and the loss of the session's first run, if that came earlier.
        last: The same for the newest run with a finite loss.
        largest_weights: Each weight's largest value, from before the step.
    """

    step: int
    cause: Cause
    weight: tf.Operation | None
    value: float
    learning_rate: float
    first: tuple[int, float] | None
    last: tuple[int, float] | None
    largest_weights: Mapping[tf.Operation, float]


def account(failure: Failure, step: Step, model_dir: str | None) -> Finding:
    cause, op = failure.cause, failure.cause.op
    phase, blamed = _phase(failure, step), op
    if op is not None and is_backward(op):
        blamed = None if cause.is_inside else forward_op(op)
    if phase == "update":  # All cores make the same one.
        cause = cause._replace(core=None)
        failure = failure._replace(cause=cause)
    rise, growth = _rise(failure), _growth(failure, model_dir)
    has_diverged = bool(rise or growth) and _is_an_overflow(cause)
    what = "The loss" if failure.weight is None else f'The weight "{failure.weight.name}"'
    sentences = [f"{what} became {_number(failure.value)} at step {failure.step:,}."]
    fix = _usual_fix(cause, blamed, phase)
    rate = failure.learning_rate
    at_a_rate = "" if math.isnan(rate) else f" at a learning rate of {rate:.3g}"
    if has_diverged:
        phase, fix = "update", "Lower the learning rate, or warm it up over more steps."
        sentences.append(
            f"Training diverged{at_a_rate}: {' and '.join(filter(None, [rise, growth]))}."
        )
        sentences.append(f"Then {_what_the_op_did(cause)}")
    else:
        sentences.append(_beginning(failure, phase, blamed))
        sentences += [f"Before that, {rise}{at_a_rate}."] if rise else []
    sentences += filter(None, [cause.note, _way_back(failure, phase, model_dir)])
    details = {
        "phase": phase,
        "op": op and (blamed or op).type,
        "core": cause.core,
        "example": cause.example,
    }
    names = (cause.name,) if cause.name else (failure.weight.name,) if failure.weight else ()
    return Finding(_place(blamed), " ".join(sentences), fix, KIND, failure.step, names, details)


def _phase(failure: Failure, step: Step) -> str | None:
    op, owner = failure.cause.op, failure.cause.owner
    if op is None:
        return "input" if failure.cause.name and owner else None
    if is_backward(op) or (owner is not None and is_backward(owner)):
        return "backward"
    if failure.weight is None:
        return "forward"
    if step.loss is None:
        feeds_a_gradient = reach([each for each in step.ops if is_gradient(each.name)], _sources)
        return "forward" if owner in feeds_a_gradient else "update"
    return "backward" if owner in step.forward else "update"


def _sources(op: tf.Operation) -> list[tf.Operation]:
    return [each.op for each in op.inputs]


def _place(op: tf.Operation | None) -> Place | None:
    return None if op is None else place_of(op)


def _beginning(failure: Failure, phase: str | None, blamed: tf.Operation | None) -> str:
    cause, op = failure.cause, failure.cause.op
    if phase == "input":
        return f'It came with the input: "{cause.name}" has {_number(cause.value)}{_for(cause)}.'
    if op is None and cause.name:
        return (
            f'It came through the variable "{cause.name}", which held {_number(cause.value)}. No '
            "input or op of this step was found to make it."
        )
    if op is None:
        ruled_out = f"The loss was finite up to step {failure.last[0]:,}. " if failure.last else ""
        return f"{ruled_out}Where it began could not be found."
    where = "the update" if phase == "update" else f"the {phase} pass"
    if phase == "backward" and not is_backward(op):
        return f"The loss was finite, but not all that its gradient used: {_what_the_op_did(cause)}"
    if phase == "backward" and blamed is not None:
        where += f", in the gradient of {blamed.type}"
    began = "It began" if failure.weight is None else "The loss was finite. It began"
    return f"{began} in {where}: {_what_the_op_did(cause)}"


def _what_the_op_did(cause: Cause) -> str:
    assert cause.op is not None
    kind, value = cause.op.type, _number(cause.value)
    if cause.is_inside:
        return f"a loop, conditional or function gave {value}{_for(cause)}."
    if kind == "Const":
        return f"a constant holds {value}."
    if is_update(kind) or ops_inside(cause.op):
        return f"{kind if is_update(kind) else 'it'} wrote {value}, from a finite gradient."
    listed = " and ".join(map(_number, cause.operands))
    inputs = "its input was" if len(cause.operands) == 1 else "its inputs were"
    if kind not in ELEMENTWISE:
        inputs = inputs.replace("was", "reached").replace("were", "reached")
    return f"{kind} gave {value}{_for(cause)}" + (f", where {inputs} {listed}." if listed else ".")


def _for(cause: Cause) -> str:
    if cause.example is None:
        return "" if cause.core is None else f" on core {cause.core}"
    batch = "the batch" if cause.core is None else f"core {cause.core}'s batch"
    return f" for example {cause.example} of {batch}"


def _number(value: float) -> str:
    return "NaN" if math.isnan(value) else f"{value + 0.0:.3g}"


def _is_an_overflow(cause: Cause) -> bool:
    if cause.op is None or not all(map(math.isfinite, cause.operands)):
        return False
    return not _HAS_A_DOMAIN.fullmatch(cause.op.type) or any(abs(x) > _HUGE for x in cause.operands)


def _rise(failure: Failure) -> str:
    if failure.first is None or failure.last is None:
        return ""
    (from_step, low), (to_step, high) = failure.first, failure.last
    if not high > _RISE * abs(low) > 0:
        return ""
    return f"the loss rose from {low:.3g} at step {from_step:,} to {high:.3g} at step {to_step:,}"


def _growth(failure: Failure, model_dir: str | None) -> str:
    """A rate that is far too high can overflow in one step, before the loss has shown a rise."""
    sizes = {
        op.name: abs(size) for op, size in failure.largest_weights.items() if abs(size) > _HUGE
    }
    checkpoints = checkpoints_in(model_dir) if sizes else {}
    with contextlib.suppress(tf.errors.OpError, ValueError):  # There is none, or it lacks the name.
        name, oldest = max(sizes, key=sizes.__getitem__), min(checkpoints)
        before = abs(largest(tf.train.load_variable(checkpoints[oldest], name)))
        if sizes[name] > _GROWTH * before:
            return f'"{name}" grew from {before:.3g} at step {oldest:,} to {sizes[name]:.3g}'
    return ""


def _way_back(failure: Failure, phase: str | None, model_dir: str | None) -> str:
    if phase is None:  # It may have begun earlier, so the checkpoints have to be read.
        path = sound_checkpoint_before(model_dir, failure.step)
    else:
        earlier = {n: path for n, path in checkpoints_in(model_dir).items() if n < failure.step}
        path = earlier[max(earlier)] if earlier else None
    return f"The newest checkpoint from before it is {shortened(path)}." if path else ""


def _usual_fix(cause: Cause, blamed: tf.Operation | None, phase: str | None) -> str:
    if phase == "input":
        return "Repair or filter out such examples in the input_fn."
    if blamed is None or cause.op is None or cause.is_inside:
        return ""
    kind, operands, is_own = blamed.type, list(cause.operands), cause.op is blamed
    is_half = any(each.dtype == tf.float16 for each in cause.op.outputs)
    fixes = [
        (
            phase == "backward" and _is_a_branch_of_where(blamed),
            "tf.where passes a gradient to both branches, so make this op's input safe with "
            "another tf.where.",
        ),
        (
            kind in ("Sqrt", "EuclideanNorm") and not is_own,
            "A root has no gradient at 0, so add a small number under it, as in sqrt(x + 1e-12).",
        ),
        (
            applies_gradient(kind) and math.isnan(cause.value),
            "If the optimizer has an epsilon, make it larger than 0 in the weight's dtype.",
        ),
        (
            "Softmax" in kind or (kind == "Mul" and any(map(math.isinf, operands))),
            "Mask with a large finite number, such as -1e9, in place of an infinity.",
        ),
        (
            is_half and _is_an_overflow(cause),
            "A float16 ends at 65,504, so compute this in float32.",
        ),
        (
            kind in _DIVISIONS and operands[-1:] == [0],
            "Add a small number to the divisor, or use tf.math.divide_no_nan.",
        ),
        (
            kind in ("Log", "Pow", "Rsqrt", "Sqrt") and is_own and min(operands[:1], default=0) < 0,
            "Keep its input from being negative, as with tf.maximum or tf.abs.",
        ),
        (
            kind == "Log" and 0 in operands,
            "Keep its input above 0, as with x + 1e-8, or use a loss that takes logits.",
        ),
        (kind == "Rsqrt" and 0 in operands, "Keep its input above 0, as with x + 1e-8."),
        (kind == "Exp", "Bound its input, or use tf.reduce_logsumexp or tf.nn.softmax."),
    ]
    return next((fix for applies, fix in fixes if applies), "")


def _is_a_branch_of_where(op: tf.Operation) -> bool:
    """Whether the op's result goes into a `tf.where`, with only elementwise ops in between."""

    def users(each: tf.Operation) -> list[tf.Operation]:
        passes = each is op or each.type in ELEMENTWISE or each.type == "Neg"
        found = [user for tensor in each.outputs for user in tensor.consumers()] if passes else []
        return [user for user in found if not is_gradient(user.name)]

    return any(each.type in ("Select", "SelectV2") for each in reach([op], users))
