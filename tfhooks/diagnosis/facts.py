"""What several rules ask about a model. The answers that cost a walk of its graph are shared."""

from __future__ import annotations

import inspect
from typing import Any, Callable, Sequence, TypeVar

import tensorflow.compat.v1 as tf

from tfhooks.diagnosis.rule import Model
from tfhooks.graph.ancestors import needed_by
from tfhooks.graph.flow import Flow
from tfhooks.graph.places import is_users_file
from tfhooks.job.job import Job

Answer = TypeVar("Answer")

_MOST_NAMES = 3


def flow_of(model: Model) -> Flow:
    """Its first result is the loss. The others are all that the model differentiates."""
    targets = [each for of, _, _ in model.updates.gradients for each in of]
    results = [each for each in [model.spec.loss, *targets] if isinstance(each, tf.Tensor)]
    return _shared(model, "flow", lambda: Flow(results, model.inputs))


def step_ops(model: Model) -> set[tf.Operation]:
    """The ops that a training step runs."""
    fetches = [*tf.nest.flatten(model.spec.train_op), model.spec.loss]
    return _shared(model, "step", lambda: needed_by(fetches))


def weights_to_train(model: Model) -> dict[str, bool]:
    """The weights whose gradients were asked for, and whether TensorFlow found one."""
    weights = {variable.op.name for variable in tf.trainable_variables()}
    wanted: dict[str, bool] = {}
    for _, by, gradients in model.updates.gradients:
        # An optimizer names a variable of the older kind by its tensor.
        for name, gradient in zip((each.name.rpartition(":")[0] for each in by), gradients):
            if name in weights:
                wanted[name] = wanted.get(name, False) or gradient is not None
    return wanted


def _shared(model: Model, question: str, answer: Callable[[], Answer]) -> Answer:
    answers, key = model.job.shared(_answers), (question, id(model.spec.loss))
    if key not in answers:  # Each replica of a strategy has a loss of its own.
        answers[key] = answer()
    return answers[key]


def _answers(job: Job) -> dict[Any, Any]:
    return {}


def has_users_hook(job: Job, *methods: str) -> bool:
    """Whether the user wrote one of these methods of a hook, which may then run any op."""
    codes = [
        getattr(inspect.unwrap(getattr(hook, name)), "__code__", None)
        for hook in job.hooks
        for name in methods
    ]
    return any(code is not None and is_users_file(code.co_filename) for code in codes)


def listed(names: Sequence[str]) -> str:
    """The first few names, for a message.

    >>> print(listed("ab"), listed("abcde"), sep="; ")
    "a" and "b"; "a", "b", "c" and 2 more
    """
    parts = [f'"{name}"' for name in names[:_MOST_NAMES]]
    parts += [f"{len(names) - _MOST_NAMES:,} more"] * (len(names) > _MOST_NAMES)
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
