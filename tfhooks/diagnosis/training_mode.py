"""Layers that act in an evaluation as they do in training."""

from __future__ import annotations

import math
from typing import Iterator

from tfhooks.compat.calls import EVAL
from tfhooks.diagnosis.facts import flow_of
from tfhooks.diagnosis.rule import Model, Rule
from tfhooks.graph.flow import CONDITIONALS, SELECTS, Flow, Value, downstream, upstream
from tfhooks.graph.statistics import AFTER_A_MEAN, layer_of, moving_statistics

_UNIFORM = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
_FIX = "Pass training=(mode == tf.estimator.ModeKeys.TRAIN), or its like, to this layer."


class TrainingModeEvaluation(Rule):
    """Passes over dropout on the input, and layers that a tensor switches on and off.

    Dropout that is on by design cannot be told apart, and is reported.
    """

    kind, modes = "training_mode_evaluation", (EVAL,)

    def look(self, model: Model) -> None:
        flow = flow_of(model)
        # A flag that is fed at run time may switch off what stands in a conditional.
        certain = upstream(flow.results[:1], lambda value: not _chooses(value))
        dropouts = [each for each in _dropouts(flow) if each[0] in certain]
        if dropouts:
            value, rate = dropouts[-1]
            others = f", as in {len(dropouts) - 1} more" if dropouts[1:] else ""
            self.report(
                f"Dropout is on in evaluation, at a rate of {rate:.3g} in this layer{others}. "
                "The scores are worse than the model's, and differ each time.",
                fix=_FIX,
                at=value.op,
            )
        self._look_at_batch_norm(certain, flow)

    def _look_at_batch_norm(self, certain: set[Value], flow: Flow) -> None:
        """Layer norm uses the same ops, but has no moving statistics that it could use instead."""
        read = {value.op for value in upstream(flow.results[:1])}
        normalizing = {value.op for value in certain if _normalizes(value)}
        for statistic in moving_statistics() if normalizing else ():
            sources = [op for op in statistic.sources if op in normalizing]
            if sources and statistic.variable not in read:
                layer = layer_of(statistic.variable.name)
                self.report(
                    f'In evaluation, "{layer}" uses the statistics of each batch in place of its '
                    "moving ones, so a score depends on how the examples are batched.",
                    fix=_FIX,
                    at=sources[0],
                )
                return


def _chooses(value: Value) -> bool:
    if value.type == "Merge":
        return all(each.type != "NextIteration" for each in value.inputs)
    return value.type in CONDITIONALS or (value.type in SELECTS and value.inputs[0].shape == [])


def _normalizes(value: Value) -> bool:
    """Whether it is a fused batch norm, or a variance whose root is taken."""
    if value.type != "Mean":
        return value.type.startswith("FusedBatchNorm")
    after = downstream([value], lambda v: v is value or v.type in AFTER_A_MEAN)
    return any(each.type in ("Rsqrt", "Sqrt") for each in after)


def _dropouts(flow: Flow) -> Iterator[tuple[Value, float]]:
    """Each activation of which a random share is set to 0 and the rest scaled up, and the share.

    Noise on the input, or a mask with no scaling, is part of many a model's task.
    """
    for noise in flow.of_type(*_UNIFORM):
        for mask, kept in _masks(noise):
            for masked in mask.uses() if 0 < kept < 1 else ():
                steps = [masked, *masked.uses()] if _scales(masked, kept) else [masked]
                for value in steps:
                    is_applied = value.type == "Mul" or value.type in SELECTS
                    near = [value, *(each.origin for each in value.inputs), *value.uses()]
                    is_scaled = any(_scales(each, kept) for each in near)
                    if is_applied and is_scaled and value in flow.from_variables:
                        yield value, 1 - kept


def _masks(noise: Value) -> Iterator[tuple[Value, float]]:
    """The masks that are made from this noise, each with the share of its entries that are 1."""
    pending = [(noise, 0.0)]  # The noise is uniform between this number and the next.
    while pending:
        value, low = pending.pop()
        for user in value.uses():
            numbers = [each.number() for each in user.inputs]
            number = next((each for each in numbers if each is not None), None)
            if user.type == "Floor":
                yield user, low
            elif number is None:
                continue
            elif user.type in ("Add", "AddV2") or (user.type == "Mul" and number == 1):
                pending.append((user, low + number * (user.type != "Mul")))
            elif user.type.startswith(("Greater", "Less")):
                keeps_the_low = user.type.startswith("Less") == (numbers[0] is None)
                yield user, number - low if keeps_the_low else 1 - number + low


def _scales(value: Value, kept: float) -> bool:
    factor = {"Mul": 1 / kept, "RealDiv": kept}.get(value.type)
    numbers = [each.number() for each in value.inputs] if factor else []
    return any(n is not None and math.isclose(n, factor or 0, rel_tol=0.01) for n in numbers)
