"""Weights that the loss depends on, and that it cannot teach."""

from __future__ import annotations

from tfhooks.compat.graphs import has_gradient_override
from tfhooks.diagnosis.facts import flow_of, listed, step_ops, weights_to_train
from tfhooks.diagnosis.rule import Model, Rule
from tfhooks.graph.ancestors import handle_of, reach
from tfhooks.graph.flow import COPIES, Flow, Value, downstream, upstream
from tfhooks.graph.updates import is_update
from tfhooks.graph.variables import VARIABLES

_FLAT = ("Ceil", "Floor", "FloorDiv", "PyFunc", "PyFuncStateless", "Rint", "Round", "Sign")
_ON_PURPOSE = ("PreventGradient", "StopGradient")


class NoGradient(Rule):
    """Passes over what is behind `tf.stop_gradient`, and labels or masks for other layers."""

    kind = "no_gradient"

    def look(self, model: Model) -> None:
        flow = flow_of(model)
        wanted = weights_to_train(model)
        barriers, taught = _follow_gradients(flow)
        untaught = {v for v in flow.of_type(*VARIABLES) if v.op.name in wanted} - taught
        if not untaught:
            return
        # A weight with no gradient that the step updates all the same, such as a codebook of
        # moving averages, is trained by other means.
        updated = {handle_of(op).name for op in step_ops(model) if is_update(op.type)}
        untaught = {v for v in untaught if wanted[v.op.name] or v.op.name not in updated}
        learning = downstream(v for v in taught if v.type in VARIABLES and v.op.name in wanted)
        behind = downstream(untaught, lambda value: value.type not in _ON_PURPOSE)
        for barrier in sorted(barriers & behind, key=lambda value: value.op.name):
            if untaught and not _is_a_target_or_a_mask(barrier, learning, flow):
                before = upstream([barrier], lambda value: value.type not in _ON_PURPOSE)
                self._report(barrier, before, untaught)
                untaught -= before

    def _report(self, barrier: Value, before: set[Value], untaught: set[Value]) -> None:
        names = sorted({value.op.name for value in before & untaught})
        # An integer is only passed on by the ops after the one that made it.
        causes = upstream([barrier], lambda value: not _loses_the_gradient(value))
        causes = {value for value in causes if _loses_the_gradient(value)} & downstream(untaught)
        if names and causes:
            cause = min(causes, key=lambda value: value.op.name)
            self.report(
                f"The loss depends on {listed(names)} only through this {cause.type}, which has "
                f"no gradient, so the data cannot train {'them' if names[1:] else 'it'}.",
                fix="Use an op that has a gradient. If this is meant, add tf.stop_gradient.",
                at=cause.op,
                names=names,
            )


def _follow_gradients(flow: Flow) -> tuple[set[Value], set[Value]]:
    """The values at which gradients end, and those that get a gradient which depends on data.

    A penalty on the weights gives each of them a gradient, but teaches them nothing of the data.
    """
    with_gradient = upstream(flow.results, _passes_gradients)
    barriers = {v for v in with_gradient if v.type not in _ON_PURPOSE and not _passes_gradients(v)}
    if not flow.from_data:
        return barriers, with_gradient
    # The sum that adds a penalty to the loss depends on data too.
    terms = reach(flow.results, lambda value: value.inputs if _only_adds_up(value) else ())
    start = [value for value in terms if value in flow.from_data and not _only_adds_up(value)]
    # A gradient that is carried across a barrier by hand starts from a value of its own.
    start += [value for value in flow.results if value not in flow.from_data]
    return barriers, upstream(start, _passes_gradients)


def _only_adds_up(value: Value) -> bool:
    if value.type in ("Mul", "RealDiv"):
        return any(each.number() is not None for each in value.inputs)
    return value.type in ("Add", "AddN", "AddV2", "Identity") and value.shape == []


def _passes_gradients(value: Value) -> bool:
    if value.type in _ON_PURPOSE:
        return False
    return not (_is_discrete(value) or value.type in _FLAT) or has_gradient_override(value.op)


def _is_discrete(value: Value) -> bool:
    return value.tensor.dtype.is_integer or value.tensor.dtype.is_bool


def _loses_the_gradient(value: Value) -> bool:
    has_real_input = any(each.tensor.dtype.is_floating for each in value.inputs)
    return has_real_input and not _passes_gradients(value) and value.type not in _ON_PURPOSE


def _is_a_target_or_a_mask(barrier: Value, learning: set[Value], flow: Flow) -> bool:
    """Whether it meets the activations of weights that do learn, as a teacher's labels do."""
    alone = downstream([barrier], lambda value: value is barrier or value not in learning)
    return any(
        each.origin in learning and each.origin in flow.from_data and each.shape != []
        for value in alone
        if value in learning and value.type not in COPIES
        for each in value.inputs
    )
