"""The private parts of the hooks and listeners that TensorFlow and Estimator put in a session."""

from __future__ import annotations

import copy
from typing import Any, Callable, NamedTuple, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.training import sync_replicas_optimizer

from tfhooks.compat.calls import tensorflow_calls


def last_step_of(hooks: Sequence[Any]) -> int | None:
    """Where `steps` or `max_steps` ends training. Ask once the session has been created."""
    steps = [hook._last_step for hook in hooks if isinstance(hook, tf.train.StopAtStepHook)]
    steps += [hook._final_step for hook in hooks if type(hook).__name__ == "_TPUStopAtStepHook"]
    return min((int(step) for step in steps if step is not None), default=None)


def replicas_to_aggregate(hooks: Sequence[Any]) -> int:
    """How many workers' gradients a `SyncReplicasOptimizer` waits for, or 1 without one."""
    return getattr(_sync_optimizer_of(hooks), "_replicas_to_aggregate", 1)


def local_step_of(hooks: Sequence[Any]) -> tf.Variable | None:
    """The variable that a `SyncReplicasOptimizer`'s train op sets, or None without one."""
    return getattr(_sync_optimizer_of(hooks), "_local_step", None)


def _sync_optimizer_of(hooks: Sequence[Any]) -> Any:
    kind = sync_replicas_optimizer._SyncReplicasOptimizerHook
    return next((hook._sync_optimizer for hook in hooks if isinstance(hook, kind)), None)


def folder_of(saver: tf.train.CheckpointSaverHook) -> str:
    return saver._checkpoint_dir


def writes_the_graph(saver: tf.train.CheckpointSaverHook) -> bool:
    """Whether it writes graph.pbtxt and .meta files. On TensorFlow 1.15 it always does."""
    return getattr(saver, "_save_graph_def", True)


def save_now(saver: tf.train.CheckpointSaverHook, session: tf.Session, step: int) -> None:
    """Saves a step that is not saved yet. The hook's schedule and listeners do not notice."""
    if saver._timer.last_triggered_step() != step:
        saver._get_saver().save(session, saver._save_path, global_step=step)


def is_evaluating(listener: Any) -> bool:
    """Whether this saving listener is the one with which `train_and_evaluate` evaluates."""
    return hasattr(getattr(listener, "_evaluator", None), "_max_training_steps")


def evaluate_without_training(listeners: Sequence[Any], step: int) -> None:
    """Has `tf.estimator.train_and_evaluate` end as it would after a training up to `step`."""
    for listener in filter(is_evaluating, listeners):
        listener.begin()
        _make_final(listener)
        listener.end(None, step)


def export_finally(savers: Sequence[Any]) -> None:
    """Has `tf.estimator.train_and_evaluate` run its final exporters although it stops early.

    It runs them only after an evaluation at `max_steps`, and evaluates no checkpoint twice.
    """
    for saver in savers:
        for listener in filter(is_evaluating, saver._listeners):
            _make_final(listener)


def _make_final(listener: Any) -> None:
    _make_next_export_final(listener._evaluator)
    listener._timer.reset()


def _make_next_export_final(evaluator: Any) -> None:
    evaluator._max_training_steps, evaluator._previous_ckpt_path = -1, None


def end_evaluator_when(
    topic: str, has_stopped: Callable[[], object], on_end: Callable[[], None]
) -> None:
    """In an "evaluator" task, ends `train_and_evaluate` as `max_steps` would, once training stops.

    The latest checkpoint is then evaluated, and the final exporters run. `has_stopped` is asked
    before and after each look for a checkpoint. Every evaluation may bring new hooks, so only the
    first call for a topic counts.
    """
    variables = dict(tensorflow_calls()).get("evaluator", {})
    listener, evaluator = variables.get("continuous_eval_listener"), variables.get("evaluator")
    if listener is None or evaluator is None:
        return
    if topic in vars(listener).setdefault("_topics", set()):
        return
    listener._topics.add(topic)

    def goes_on() -> bool:
        if evaluator.is_final_export_triggered or not has_stopped():
            return True
        _make_next_export_final(evaluator)
        evaluator.evaluate_and_export()
        on_end()
        return False

    before, after = listener.before_eval, listener.after_eval
    listener.before_eval = lambda: before() and goes_on()
    listener.after_eval = lambda result: after(result) and goes_on()


class LoggingSettings(NamedTuple):
    tensors: dict[Any, Any]
    every_n_iter: float | None
    every_n_secs: float | None
    at_end: bool
    formatter: Callable[[dict[Any, Any]], str] | None


def logging_settings(hook: tf.train.LoggingTensorHook) -> LoggingSettings:
    return LoggingSettings(
        tensors={tag: hook._tensors[tag] for tag in hook._tag_order},
        every_n_iter=getattr(hook._timer, "_every_steps", None),
        every_n_secs=getattr(hook._timer, "_every_secs", None),
        at_end=hook._log_at_end,
        formatter=hook._formatter,
    )


def logging_only(hook: tf.train.LoggingTensorHook, tensors: dict[Any, Any]) -> Any:
    """A copy of the hook that logs these of its tensors, with no formatter."""
    rest = copy.copy(hook)
    rest._tensors, rest._tag_order, rest._formatter = tensors, list(tensors), None
    return rest


def saved_summaries(hook: tf.train.SummarySaverHook) -> list[tf.Tensor]:
    """The summaries that the hook was given, if not through a scaffold."""
    return [op for op in tf.nest.flatten(hook._summary_op) if isinstance(op, tf.Tensor)]
