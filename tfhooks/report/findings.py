"""A fact about a job that its owner would want to act on, as it is shown and as it is stored."""

from __future__ import annotations

import dataclasses
from typing import Any, Hashable, Mapping

from tfhooks.files import is_count, is_text
from tfhooks.graph.places import Place


@dataclasses.dataclass(frozen=True)
class Finding:
    """What was seen, where, and what to do about it.

    Attributes:
        place: The innermost line of the user's own code, or None. It prints as `FILE:LINE`.
        problem: What was seen, and why it matters.
        fix: What to do, or "" if nothing is known to help.
        kind: The name that `--ignore` takes.
        step: The step in which it happened. None if it is about the code, whatever the step.
        names: Those of the variables, features or tasks that it is about.
        details: What only this kind has. Each is an attribute too, such as `finding.phase`.
        source: The text of the line. It is kept because the file may change.
    """

    place: Place | None
    problem: str
    fix: str = ""
    kind: str = "fails_on_tpu"
    step: int | None = None
    names: tuple[str, ...] = ()
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    source: str = ""

    def __post_init__(self) -> None:
        if self.place and not self.source:
            object.__setattr__(self, "source", self.place.source)

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["details"][name]
        except KeyError:
            raise AttributeError(f"This finding has no {name!r}.") from None

    def __str__(self) -> str:
        lines = [f"{self.place}: {self.problem}" if self.place else self.problem]
        lines += [f"    > {self.source}"] if self.source else []
        lines += [f"    Fix: {self.fix}"] if self.fix else []
        return "\n".join(lines)

    @property
    def message(self) -> str:
        return f"{self.problem} {self.fix}".strip()

    @property
    def subject(self) -> Hashable:
        """Two findings with the same subject are one, even if their numbers differ."""
        return self.kind, self.place, self.names

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "message": self.message,
            "step": self.step,
            "names": list(self.names),
            "place": self.place and f"{self.place.file}:{self.place.line}",
            "source": self.source,
            "fix": self.fix,
            **self.details,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Finding:
        """Raises KeyError, TypeError or ValueError if `as_json` cannot have made it."""
        details = dict(stored)
        kind, message, source, fix = map(details.pop, ("kind", "message", "source", "fix"))
        step, names, place = map(details.pop, ("step", "names", "place"))
        has_text = all(map(is_text, [kind, message, source, fix, *names]))
        if not has_text or not (step is None or is_count(step)):
            raise ValueError(f"{stored!r} is not a finding.")
        if place is not None:
            file, _, line = str(place).rpartition(":")
            place = Place(file, int(line))
        problem = message[: len(message) - len(fix)].strip()
        return cls(place, problem, fix, kind, step, tuple(names), details, source)
