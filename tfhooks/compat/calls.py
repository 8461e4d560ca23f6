"""What the call stack shows of a job, which TensorFlow tells neither a `model_fn` nor a hook."""

from __future__ import annotations

import inspect
import operator
import sys
import traceback
from typing import Any, Iterable, NamedTuple

TRAIN, EVAL, PREDICT = "train", "eval", "infer"  # Estimator's `ModeKeys`.

_SESSIONS = "tensorflow.python.training.monitored_session"
_ESTIMATORS = "tensorflow_estimator.python.estimator.estimator"
_EXECUTORS = "tensorflow_estimator.python.estimator.training"
_METHODS = [
    ("create", _SESSIONS, "_MonitoredSession.__init__"),
    ("in_session", _SESSIONS, "_HookedSession.run"),
    ("in_session", _SESSIONS, "_MonitoredSession._close_internal"),
    ("model_fn", _ESTIMATORS, "Estimator._call_model_fn"),
    (TRAIN, _ESTIMATORS, "Estimator._train_with_estimator_spec"),
    (EVAL, _ESTIMATORS, "Estimator._evaluate_run"),
    (PREDICT, _ESTIMATORS, "Estimator.predict"),
    ("train_and_evaluate", _EXECUTORS, "train_and_evaluate"),
    ("executor", _EXECUTORS, "_TrainingExecutor.run"),
    ("evaluator", _EXECUTORS, "_TrainingExecutor._execute_evaluator_once"),
]


class Caller(NamedTuple):
    """Who is calling a `model_fn` or a hook's `begin`.

    `session` is the `MonitoredSession` that is being made, and None in a `model_fn`. `facts` are
    then the fields of its `Job` that only a session has.
    """

    estimator: Any
    mode: str | None
    session: Any
    facts: dict[str, Any]


def find_caller() -> Caller:
    calls = tensorflow_calls()
    creating = calls.pop(0)[1] if calls and calls[0][0] == "create" else {}
    session = creating.get("self")
    name, variables = calls[0] if calls else ("", {})
    if session is None:
        own = variables if name == "model_fn" else {}
        return Caller(own.get("self"), own.get("mode"), None, {})
    facts = {"hooks": tuple(session._hooks), "is_nested": "in_session" in dict(calls)}
    scaffold = getattr(creating["session_creator"], "_scaffold", None)
    facts["has_init_fn"] = getattr(scaffold, "init_fn", None) is not None
    if name not in (TRAIN, EVAL, PREDICT):
        return Caller(None, None, session, facts)
    estimator = variables["self"]
    if name == TRAIN:
        facts["spec"] = variables["estimator_spec"]
    if name == EVAL:
        facts.update(results=variables["eval_dict"], checkpoint=variables["checkpoint_path"])
        facts["evaluation_name"] = variables["output_dir"][len(estimator.eval_dir()) + 1 :]
    if name == PREDICT:
        facts["checkpoint"] = variables["checkpoint_path"]
    return Caller(estimator, name, session, facts)


def tensorflow_calls(
    methods: Iterable[tuple[str, str, str]] = _METHODS,
) -> list[tuple[str, dict[str, Any]]]:
    """The calls of `methods` that this thread is in, innermost first, with their locals.

    This is the only place where tfhooks looks for its job on the call stack. It goes by code
    objects, so no class or function of the user's can be mistaken for TensorFlow's.
    """
    loaded = [
        (name, operator.attrgetter(path)(sys.modules[module]))
        for name, module, path in methods
        if module in sys.modules
    ]
    names = {id(inspect.unwrap(method).__code__): name for name, method in loaded}
    return [
        (names[id(frame.f_code)], frame.f_locals)
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if id(frame.f_code) in names
    ]


def running_eval_spec() -> Any:
    """The `EvalSpec` of the `tf.estimator.train_and_evaluate` that is calling, or None."""
    executor = dict(tensorflow_calls()).get("executor")
    return executor and executor["self"]._eval_spec


def is_in_train_and_evaluate() -> bool:
    """Whether `tf.estimator.train_and_evaluate` is calling, with a strategy or without."""
    return any(name in ("train_and_evaluate", "executor") for name, _ in tensorflow_calls())


def own_training_session() -> dict[str, Any] | None:
    """The arguments of the `MonitoredTrainingSession` that is calling, unless an Estimator's."""
    calls = tensorflow_calls([*_METHODS, ("session", _SESSIONS, "MonitoredTrainingSession")])
    names = [name for name, _ in calls]
    return calls[0][1] if names[:1] == ["session"] and TRAIN not in names else None
