"""How many times a loop runs, for both kinds of control flow."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfhooks.cost.ops import Region, Shape, Value

# A comparison as (the direction in which a counter must move to end it, whether it takes a tie).
_COMPARISONS = {
    "Less": (1, False),
    "LessEqual": (1, True),
    "Greater": (-1, False),
    "GreaterEqual": (-1, True),
}
_SUMS = {"Add": 1, "AddV2": 1, "Sub": -1}  # The sign of the second term.


@dataclass
class Carried:
    """A loop variable: its value before the loop, in an iteration, and for the next one."""

    start: Value
    current: Value
    declared: Shape
    length: int | None  # If the variable is a list, its length before the loop.
    next: Value | None = None

    def stride(self) -> Any:
        """What each iteration adds, if this is a counter."""
        if self.next is None or np.ndim(self.start.constant) or self.start.constant is None:
            return None
        if self.next is self.current:
            return 0
        op = self.next.source
        if op.type in _SUMS:
            left, right = op.inputs
            if left is self.current and right.constant is not None:
                return right.constant.item() * _SUMS[op.type]
            if right is self.current and left.constant is not None and op.type != "Sub":
                return left.constant.item()
        return None


class Loop(Region):
    """`trips` is None where the number of iterations depends on the data."""

    def __init__(self, parent: Region) -> None:
        super().__init__(parent)
        self.variables: dict[str, Carried] = {}
        self.condition: Value | None = None
        self.trips: int | None = None

    def count_trips(self) -> None:
        trips = self._holds_for(self.condition) if self.condition else None
        self.trips = None if trips is None or trips == math.inf else int(trips)

    def result(self, variable: Carried) -> Value:
        """A variable's value after the loop. A counter's sets the gradient loop's trips."""
        current, stride, start = variable.current, variable.stride(), variable.start.constant
        value = Value(current.source, current.dtype, current.shape, None, current.contents)
        if stride is not None and self.trips is not None:
            value.constant = np.array(start + stride * self.trips, start.dtype)
        return value

    def _holds_for(self, condition: Value) -> float | None:
        """The number of iterations before `condition` turns false."""
        op = condition.source
        if condition.constant is not None:
            return math.inf if condition.constant.all() else 0
        if op.type == "Squeeze":
            return self._holds_for(op.inputs[0])
        if op.type == "LogicalAnd":
            left, right = map(self._holds_for, op.inputs)
            return None if left is None or right is None else min(left, right)
        if op.type not in _COMPARISONS:
            return None
        direction, takes_tie = _COMPARISONS[op.type]
        left_line, right_line = map(self._line, op.inputs)
        if left_line is None or right_line is None:
            return None
        gap = direction * (right_line[0] - left_line[0])
        closing = direction * (left_line[1] - right_line[1])
        if gap < 0 or (gap == 0 and not takes_tie):
            return 0
        if closing <= 0 or gap == math.inf:
            return math.inf
        return gap // closing + 1 if takes_tie else -(-gap // closing)

    def _line(self, value: Value) -> tuple[Any, Any] | None:
        """`value` as (its first value, what each iteration adds)."""
        if value.constant is not None and value.constant.size == 1:
            return value.constant.item(), 0
        for variable in self.variables.values():
            if variable.current is value and variable.stride() is not None:
                return variable.start.constant.item(), variable.stride()
        op = value.source
        if op.type not in _SUMS or op.region is not self:
            return None
        left, right = map(self._line, op.inputs)
        sign = _SUMS[op.type]
        return left and right and (left[0] + sign * right[0], left[1] + sign * right[1])
