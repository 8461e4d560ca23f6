"""The kinds of finding that every instrumented job looks for."""

from __future__ import annotations

from typing import Any, Collection, Sequence

from tfhooks.core.log import Once
from tfhooks.diagnosis.checkpoints import UntrainedEvaluation, WeightsNotLoaded
from tfhooks.diagnosis.constants import LargeConstant
from tfhooks.diagnosis.evaluations import EmptyEvaluation
from tfhooks.diagnosis.gradients import NoGradient
from tfhooks.diagnosis.labels import LabelOutOfRange, OrderedLabels
from tfhooks.diagnosis.losses import LossBroadcasts, SoftmaxTwice
from tfhooks.diagnosis.memory import MemoryGrows
from tfhooks.diagnosis.moving_statistics import UpdatesNotRun
from tfhooks.diagnosis.not_finite.rule import NotFinite
from tfhooks.diagnosis.repeats import RepeatedInput
from tfhooks.diagnosis.rule import Rule
from tfhooks.diagnosis.slow_input import SlowInput
from tfhooks.diagnosis.stragglers import Straggler
from tfhooks.diagnosis.training_mode import TrainingModeEvaluation
from tfhooks.diagnosis.updates import WeightsUnchanged

# These need no session, so `tfhooks check` has them too.
FROM_A_GRAPH: tuple[type[Rule], ...] = (
    WeightsNotLoaded,
    TrainingModeEvaluation,
    NoGradient,
    UpdatesNotRun,
    SoftmaxTwice,
    LossBroadcasts,
)
BUILT_IN: tuple[type[Rule], ...] = (
    NotFinite,
    *FROM_A_GRAPH,
    UntrainedEvaluation,
    EmptyEvaluation,
    WeightsUnchanged,
    LabelOutOfRange,
    RepeatedInput,
    OrderedLabels,
    MemoryGrows,
    LargeConstant,
    Straggler,
    SlowInput,
)


def check_rule(rule: Any) -> None:
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise TypeError(f"A rule is a subclass of tfhooks.Rule, and {rule!r} is not one.")
    if not (isinstance(rule.kind, str) and rule.kind):
        raise TypeError(f'{rule.__name__} needs a name for its findings, as in kind = "my_kind".')


def rules_for(own: Sequence[type[Rule]], ignore: Collection[str], once: Once) -> list[type[Rule]]:
    """Ours and the user's `own`, less the ignored kinds."""
    rules = list(dict.fromkeys([*BUILT_IN, *own]))
    kinds = sorted({rule.kind for rule in rules})
    for kind in sorted(set(ignore) - set(kinds)):
        once.warn(f'There is no kind of finding "{kind}" to ignore. There are: {", ".join(kinds)}.')
    return [rule for rule in rules if rule.kind not in ignore]
