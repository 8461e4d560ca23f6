"""`train_and_evaluate`: training and evaluation in turns, on one device."""

from __future__ import annotations

import math
import re
from typing import Any, Callable, Iterable, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import checkpoint_step, non_finite_variable, skip_damaged_checkpoints
from tfhooks.core.arguments import whole_number
from tfhooks.core.log import logger
from tfhooks.core.records import Record, eval_name
from tfhooks.files import passes
from tfhooks.hooks.evaluation import counted, measure_whole_loss
from tfhooks.job.training import training_in
from tfhooks.stopping.patience import Goal
from tfhooks.stopping.rounds import NoCheckpointsError, Rounds, Stop
from tfhooks.stopping.scoreboard import Scoreboard


class TrainingResult(NamedTuple):
    """How `train_and_evaluate` ended.

    `stop_reason` is "max_steps", "patience", "diverged", "requested" or "end_of_input", and
    `stop_detail` says more in a sentence. `history` has a `Record` for each evaluation, those
    before a restart included. The `best_` fields are None if none had a finite value.

    "requested" means that one of the hooks asked. At "end_of_input", a TPU loses the steps since
    its last checkpoint. An evaluation that is not finite means "diverged" only if a variable is not
    finite either.
    """

    stop_reason: str
    stop_detail: str
    best_step: int | None
    best_value: float | None
    best_checkpoint: str | None
    history: list[Record]


def train_and_evaluate(
    estimator: Any,
    train_input_fn: Callable[..., Any],
    eval_input_fn: Callable[..., Any],
    *,
    max_steps: int,
    eval_every_n_steps: int,
    eval_steps: int | None = None,
    metric: str = "loss",
    mode: str | None = None,
    patience: int | None = None,
    min_delta: float = 0.0,
    hooks: Iterable[tf.train.SessionRunHook] = (),
) -> TrainingResult:
    """Trains and evaluates in turns, keeps the best checkpoint, and resumes where it was.

    ```
    result = tfhooks.train_and_evaluate(
        estimator, train_input_fn, eval_input_fn,
        max_steps=100_000, eval_every_n_steps=1000, eval_steps=50, patience=5)
    estimator.predict(input_fn, checkpoint_path=result.best_checkpoint)
    ```

    It evaluates `eval_steps` batches (None: all) at each multiple of `eval_every_n_steps` and at
    the end. It stops once `patience` evaluations in a row fail to beat the best `metric` by more
    than `min_delta`; `mode` is "min" or "max", unless the metric's name tells. `hooks` go to
    training. A run that diverges returns, and does not raise. The training input goes on from one
    round to the next. With `patience=None`, the best checkpoint is still kept.
    """
    max_steps = whole_number("max_steps", max_steps)
    every = whole_number("eval_every_n_steps", eval_every_n_steps)
    eval_steps = None if eval_steps is None else whole_number("eval_steps", eval_steps)
    goal, training = Goal(metric, mode, min_delta), training_in(estimator.model_dir)
    _require_one_process(estimator.config)
    passes(estimator.model_dir)
    skip_damaged_checkpoints(estimator.model_dir)
    training.start()
    measure_whole_loss(estimator)
    board = Scoreboard(estimator.model_dir, goal, patience)
    board.warn_if_out_of_reach(every, max_steps, "lower eval_every_n_steps")
    rounds = Rounds(estimator, every, board)

    def train(own: Rounds) -> None:
        estimator.train(train_input_fn, hooks=[own, *(hooks or ())], max_steps=max_steps)

    def evaluate(checkpoint: str) -> None:
        result, numbers = counted(
            estimator,
            lambda hook: estimator.evaluate(eval_input_fn, eval_steps, [hook], checkpoint),
        )
        step = int(result["global_step"])
        if numbers is None:
            logger.warning("The evaluation of step %d read no example, so it does not count.", step)
            return
        value = goal.value_in(numbers)
        # A bad example or a metric of 0/0 gives NaN too, but leaves the weights finite.
        if not math.isfinite(value + numbers.get("loss", 0.0)):
            variable = non_finite_variable(checkpoint)
            if variable is not None:
                raise _Diverged(f'The variable "{variable}" is not finite at step {step}.')
        is_best = board.add(checkpoint, step, numbers)
        logger.info("step %d | %s %.6g%s", step, eval_name(goal.metric), value, " | best" * is_best)

    try:
        reason = board.reason()
        if reason and checkpoint_step(estimator) < max_steps:
            stop = Stop("patience", reason)
        else:
            stop = _run(rounds, train, evaluate)
    except Exception as error:
        cause = _cause_of_divergence(error)
        if cause is None:
            raise
        stop = Stop("diverged", cause)
        training.note_failure(error)
    finally:
        rounds.abort()
    if stop.reason == "patience":
        training.note_stop()
    logger.info("Training ends (%s): %s", *stop)
    best_step, best_value, best_checkpoint = board.best or (None, None, None)
    return TrainingResult(*stop, best_step, best_value, best_checkpoint, training.history)


def _run(rounds: Rounds, train: Callable[[Rounds], None], evaluate: Callable[[str], None]) -> Stop:
    try:
        rounds.start(train)
        if tf.train.latest_checkpoint(rounds.estimator.model_dir) is None:
            raise NoCheckpointsError("Training has left no checkpoint to evaluate.")
        return rounds.evaluate_and_go_on(evaluate)
    except tf.errors.OutOfRangeError:  # On a TPU, Estimator passes the input's end on to us.
        if rounds.is_paused:
            raise
        return rounds.evaluate_and_go_on(evaluate)


class _Diverged(Exception):
    pass


def _cause_of_divergence(error: Exception) -> str | None:
    """None for other errors. Each TPU loop ends in a `check_numerics` of the weights."""
    if isinstance(error, tf.errors.InvalidArgumentError):
        found = re.search(r".*Tensor had [-+]?(NaN|Inf).*", error.message)
        return found[0].strip() if found else None
    is_divergence = isinstance(error, (_Diverged, tf.train.NanLossDuringTrainingError))
    return str(error) if is_divergence else None


def _require_one_process(config: Any) -> None:
    has_strategy_across_workers = config.train_distribute and config.cluster_spec
    if config.num_worker_replicas > 1 or has_strategy_across_workers or not config.is_chief:
        raise ValueError(
            "tfhooks.train_and_evaluate runs in one process, and TF_CONFIG describes several. Use "
            "tf.estimator.train_and_evaluate, with EarlyStoppingHook and BestCheckpointExporter."
        )
