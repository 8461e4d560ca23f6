"""`--best`, `--patience` and `--eval-every`, for a script that knows nothing of them."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from typing import Any

import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import checkpoint_step
from tfhooks.compat.calls import is_in_train_and_evaluate
from tfhooks.compat.hooks import evaluate_without_training, is_evaluating
from tfhooks.core.cluster import is_chief, is_evaluator, is_one_of_several, this_rank
from tfhooks.core.log import Once, logger
from tfhooks.files import exists, is_inside
from tfhooks.graph.nodes import all_nodes, strings_in
from tfhooks.hooks.evaluation import BatchCounter, counted
from tfhooks.job.training import Training, training_in
from tfhooks.script.errors import CommandError, TrainingFailed, refusing
from tfhooks.script.interceptor import Call
from tfhooks.script.looks import Looks
from tfhooks.stopping.best import Best
from tfhooks.stopping.notes import StopNotes
from tfhooks.stopping.patience import Goal, Patience
from tfhooks.stopping.rounds import NoCheckpointsError, Rounds
from tfhooks.stopping.scoreboard import Scoreboard, evaluators_best
from tfhooks.stopping.stopper import NEEDS_AN_EVALUATOR, Stopper, requests_in
from tfhooks.writers.base import Model

EXIT_KEPT_TRAINING = 92

# After a stop, a script may wait for a step that never comes. It is ended once it passes both.
_MOST_SKIPPED_CALLS = 1000
_LONGEST_SKIPPING_SECS = 60.0


class Control:
    """A handler for `intercepting`.

    With `every`, `train` returns at the first evaluation, since only the script's `evaluate` has
    the input for it. The rest of the training takes place within that call. If the script first
    does anything that could show the difference, the training runs to its end at that moment.
    An error in a later round is raised by `evaluate`, or else ends the script.

    In a cluster, the task that evaluates keeps the history and the best checkpoint. `StopNotes`
    carry a stop from there to the chief, and an `Agreement` from the chief to the workers.
    """

    def __init__(self, goal: Goal | None, patience: int | None, every: int | None) -> None:
        self._goal, self._patience, self._every = goal, patience, every
        self._terms = Patience(goal, patience).terms if goal else ""
        self._refuse_what_would_hang()
        self._watching = contextlib.ExitStack()
        self._waiting: Rounds | None = None
        self.start_afresh()

    def start_afresh(self) -> None:
        self._boards: dict[Training, Scoreboard] = {}
        self._scored_elsewhere: set[Training] = set()
        self._has_a_schedule = False  # tf.estimator.train_and_evaluate ignores --eval-every.
        self._skipped, self._skipping_since = 0, 0.0
        # The models whose training we have ended, so that the script gets their best checkpoint.
        self._ended: set[Model] = set()
        # Those that the script has then trained on. It has rounds of its own, and needs the latest.
        self._trained_on: set[Model] = set()
        self._why_no_best = "the script evaluated nothing"
        self._once = Once()

    @property
    def has_stopped(self) -> bool:
        return self._skipped > 0

    def train(self, call: Call) -> Any:
        self.finish_training("called train() again")
        estimator, given = call.estimator, call.arguments
        steps, max_steps, hooks = given["steps"], given["max_steps"], list(given["hooks"] or ())
        limits = [each for each in (steps, max_steps) if each is not None]
        if len(limits) > 1 or min(limits, default=1) <= 0:
            return call.proceed()  # Estimator refuses these.
        if any(isinstance(hook, Rounds) for hook in hooks):
            self._once.warn(
                "--best, --patience and --eval-every have no effect on tfhooks.train_and_evaluate, "
                "which goes by its own arguments."
            )
            return call.proceed()
        self._has_a_schedule |= is_in_train_and_evaluate()
        in_a_cluster = bool(estimator.config.cluster_spec) and is_in_train_and_evaluate()
        self._refuse_what_would_hang(can_agree=in_a_cluster)
        training, listeners = training_in(estimator.model_dir), given["saving_listeners"] or ()
        if not is_chief() or (in_a_cluster and not any(map(is_evaluating, listeners))):
            self._scored_elsewhere.add(training)
        training.start()
        notes = StopNotes(training, self._terms)
        if training in self._scored_elsewhere:
            if is_chief():
                self._best_of(estimator.model_dir)  # This refuses the best of another metric.
            if not self._patience:
                return call.proceed()
            why_stop = requests_in(notes, training)
        else:
            board = self._board_of(estimator, afresh=True)
            why_stop = board.reason
        # A cluster has stopped only once its chief has told the workers, which takes a session.
        reason = notes.why_stopped() if in_a_cluster else why_stop()
        step = checkpoint_step(estimator) if reason or self._every else 0
        last_step = step + steps if steps else max_steps
        if reason and step < (last_step or math.inf):
            self._skip(training, step, reason)
            evaluate_without_training(listeners, step)
            return estimator
        self._skipped = 0
        self._trained_on |= self._ended & {training.model}
        self._ended.discard(training.model)
        announce = functools.partial(self._announce_stop, training)
        hooks.append(
            Stopper(why_stop, announce, notes if in_a_cluster and self._patience else None)
        )
        if not self._every or not self._can_pause():
            return call.proceed(hooks=hooks)
        if last_step:
            board.warn_if_out_of_reach(self._every, last_step, "lower --eval-every")
        rounds = Rounds(estimator, self._every, board)
        looks = Looks(estimator.model_dir, self._finish_before_a_look)
        with refusing(NoCheckpointsError, prefix="--eval-every: "):
            rounds.start(lambda own: call.proceed(hooks=[own, *hooks]))
        self._wait(rounds, looks)
        return estimator

    def evaluate(self, call: Call) -> Any:
        hooks, checkpoint = call.arguments["hooks"] or (), call.arguments["checkpoint_path"]
        if any(isinstance(hook, BatchCounter) for hook in hooks):  # `train_and_evaluate` scores it.
            return call.proceed()
        training = training_in(call.estimator.model_dir)
        if is_evaluator():
            return self._evaluate_for_a_cluster(call, training)
        if training in self._scored_elsewhere or not is_chief():
            return call.proceed(checkpoint_path=checkpoint or self._best_for(call))
        board = self._board_of(call.estimator)
        if self._waiting and (checkpoint or self._waiting.board is not board):
            self.finish_training("evaluated another checkpoint")
        if self._waiting and self._waiting.has_any_of(hooks):
            self.finish_training("gave evaluate() one of its training's hooks")
        if self._waiting is None:
            return self._evaluate(call, checkpoint or self._best_for(call))
        rounds, results = self._take(), []
        try:
            stop = rounds.evaluate_and_go_on(
                lambda path: results.append(self._evaluate(call, path))
            )
        except Exception:  # Under `python`, the training would be complete whatever evaluate did.
            self._waiting = rounds
            self.finish_training("failed to evaluate")
            raise
        finally:
            rounds.abort()
        if self._goal and results and not board.values():
            self._once.warn(
                "--eval-every repeats the script's first evaluate(). That gave --best nothing to "
                f"go by, because {self._why_no_best}."
            )
        if stop.reason == "patience":
            self._announce_stop(training, checkpoint_step(call.estimator), stop.detail)
        self._ended |= {board.training.model} - self._trained_on
        best = self._best_for(call)
        return results[-1] if results and not best else self._evaluate(call, best)

    def predict(self, call: Call) -> Any:
        self.finish_training("used its checkpoint")
        return call.proceed(
            checkpoint_path=call.arguments["checkpoint_path"] or self._best_for(call)
        )

    export_saved_model = predict

    def latest_checkpoint(self, call: Call) -> Any:
        self.finish_training("used its checkpoint")
        return self._best_for(call) or call.proceed()

    def get_variable_value(self, call: Call) -> Any:
        self.finish_training("used its checkpoint")
        best = self._best_for(call)
        return tf.train.load_variable(best, call.arguments["name"]) if best else call.proceed()

    def finish_training(self, action: str) -> None:
        """Lets a paused training run to its end, because the script has done this."""
        if self._waiting is None:
            return
        rounds = self._take()
        if rounds.is_paused:
            self._once.warn(
                f"--eval-every cannot evaluate this script, because it {action} before an "
                "evaluate() showed what to evaluate. The training now runs to its end. For "
                "evaluations on the way, use tfhooks.train_and_evaluate."
            )
            rounds.finish()
        elif rounds.board.last_step >= checkpoint_step(rounds.estimator):
            self._ended.add(rounds.board.training.model)  # An earlier process did its rounds.

    def abort_training(self) -> None:
        if self._waiting is not None:
            self._take().abort()

    def summary(self) -> list[str]:
        """A line on the best checkpoint of each `model_dir`."""
        bests = []
        for board in self._boards.values() if self._goal else ():
            bests.append(board.best)
            if board.best is None:
                logger.warning("--best has kept nothing, because %s.", self._why_no_best)
            message = board.out_of_reach(
                "evaluate more often"
                if self._has_a_schedule or is_evaluator()
                else "lower --eval-every"
            )
            if message and board.values():
                board.training.once.warn(message)
        for training in self._scored_elsewhere if self._goal and is_chief() else ():
            bests.append(self._best_of(training.model_dir or ""))
            if bests[-1] is None:
                logger.warning("--best has kept nothing so far. %s", NEEDS_AN_EVALUATOR)
        metric, so_far = self._goal and self._goal.metric, " so far" * bool(self._scored_elsewhere)
        return [
            f"The best {metric}{so_far} is {best.value:.6g}, in {best.checkpoint}."
            for best in filter(None, bests)
        ]

    def _refuse_what_would_hang(self, *, can_agree: bool = True) -> None:
        """It is asked again at each `train`, since a script may join its cluster late."""
        if self._every and is_one_of_several():
            raise CommandError(
                "--eval-every needs a job in one process. In a cluster, the evaluator task of "
                "tf.estimator.train_and_evaluate evaluates the checkpoints."
            )
        if self._patience and this_rank().size > 1:
            raise CommandError(
                "--patience cannot stop Horovod's ranks together, and those that went on would "
                "fail. Leave it out: --best alone keeps the best checkpoint."
            )
        if self._patience and is_one_of_several() and not can_agree:
            raise CommandError(
                "In a cluster, --patience needs tf.estimator.train_and_evaluate, and this script "
                "calls train() itself. Leave it out: --best alone keeps the best checkpoint."
            )

    def _announce_stop(self, training: Training, step: int, reason: str) -> None:
        logger.info("Stopping early at step %d: %s", step, reason)
        training.note_stop()
        training.resume.load(again=False)  # A worker that makes no session has not read it yet.
        self._ended.add(training.model)
        self._skipped, self._skipping_since = 1, time.monotonic()

    def _evaluate_for_a_cluster(self, call: Call, training: Training) -> Any:
        training.start()
        board = self._board_of(call.estimator, afresh=True)  # The chief may have rolled back.
        result = self._evaluate(call, call.arguments["checkpoint_path"] or self._best_for(call))
        notes = StopNotes(training, self._terms)
        notes.request_stop(board.reason())  # Without --patience, this withdraws an earlier job's.
        if self._patience:
            notes.end_the_evaluator(lambda: self._ended.add(training.model))
        return result

    def _best_of(self, model_dir: str) -> Best | None:
        training = training_in(model_dir)
        if self._goal is None or training not in self._scored_elsewhere:
            return self._boards[training].best if training in self._boards else None
        with refusing(OSError, ValueError):
            return evaluators_best(model_dir, self._goal)

    def _best_for(self, call: Call) -> str | None:
        """The checkpoint to use in place of the latest, once we have ended this training."""
        training = training_in(call.estimator.model_dir)
        best = self._best_of(call.estimator.model_dir) if training.model in self._ended else None
        if best is None or not exists(f"{best.checkpoint}.index"):
            return None
        step = checkpoint_step(call.estimator)
        if step <= best.step:
            return None
        self._once.tell(
            f"From here on, the script gets the best checkpoint, of step {best.step}, and not the "
            f"last, of step {step}, wherever it names none."
        )
        return best.checkpoint

    def _can_pause(self) -> bool:
        if is_in_train_and_evaluate():
            self._once.warn(
                "--eval-every has no effect: tf.estimator.train_and_evaluate evaluates at each "
                "checkpoint. Set save_checkpoints_steps, and throttle_secs=0."
            )
        elif threading.current_thread() is not threading.main_thread():
            self._once.warn("--eval-every has no effect on a train() outside the main thread.")
        else:
            return True
        return False

    def _finish_before_a_look(self, action: str) -> None:
        try:
            self.finish_training(action)
        except Exception as error:
            raise TrainingFailed(error) from None

    def _wait(self, rounds: Rounds, looks: Looks) -> None:
        self._waiting = rounds
        if rounds.is_paused:
            nodes = list(all_nodes(rounds.graph.as_graph_def()))
            runs_python = any("PyFunc" in node.op for node in nodes)
            if runs_python:
                self._once.explain(
                    "--eval-every pauses training until the script calls evaluate(). This training "
                    "calls Python code, which will see any variable that the script changes before."
                )
            self._watching.enter_context(looks.watching(strings_in(nodes), runs_python))

    def _take(self) -> Rounds:
        waiting, self._waiting = self._waiting, None
        assert waiting is not None
        self._watching.close()
        return waiting

    def _board_of(self, estimator: Any, *, afresh: bool = False) -> Scoreboard:
        training = training_in(estimator.model_dir)
        if afresh or training not in self._boards:
            with refusing(OSError, ValueError):
                self._boards[training] = Scoreboard(estimator.model_dir, self._goal, self._patience)
        return self._boards[training]

    def _evaluate(self, call: Call, checkpoint: str | None) -> Any:
        checkpoint = checkpoint or tf.train.latest_checkpoint(call.estimator.model_dir)
        hooks, folder = call.arguments["hooks"] or (), call.estimator.model_dir
        result, numbers = counted(
            call.estimator,
            lambda hook: call.proceed(checkpoint_path=checkpoint, hooks=[*hooks, hook]),
            call.arguments["name"],
        )
        if not checkpoint or numbers is None:
            what = "read no example" if checkpoint else "found no checkpoint"
            self._why_no_best = f"the evaluation {what}"
        elif not is_inside(checkpoint, folder) and tf.train.latest_checkpoint(folder):
            self._why_no_best = "the evaluated checkpoint is another model's"
        elif self._goal:
            self._score(call, checkpoint, int(result["global_step"]), numbers)
        return result

    def _score(self, call: Call, checkpoint: str, step: int, numbers: dict[str, float]) -> None:
        """Scores each step once, and under one name, so that a test set's result does not count."""
        board, name = self._board_of(call.estimator), call.arguments["name"]
        goal = board.goal
        numbers.update({f"{name}/{key}": value for key, value in numbers.items() if name})
        scored = board.values()
        is_followed = (name or None) == board.evaluation_name or goal.metric.startswith(f"{name}/")
        if goal.metric not in numbers:
            self._why_no_best = f'no evaluation had "{goal.metric}"'
            if not name and not scored:
                raise CommandError(f"--best: {goal.not_among(numbers, 'the evaluation')}")
        elif step not in scored and (not scored or is_followed):
            is_finite = math.isfinite(numbers[goal.metric])
            self._why_no_best = (
                "no copy could be made" if is_finite else f'"{goal.metric}" was not finite'
            )
            if board.add(checkpoint, step, numbers):
                logger.info("step %d is the best so far", step)
        elif is_evaluator() and is_followed:
            return  # It takes a step again after a restart, and for the final exporters.
        elif abs(numbers[goal.metric] - scored.get(step, math.inf)) > 0:
            self._once.warn(
                f'--best follows the first evaluation that had "{goal.metric}", once a step. '
                f"For another, add its name: --best {name or 'NAME'}/{goal.metric}."
            )

    def _skip(self, training: Training, step: int, reason: str) -> None:
        if not self._skipped:
            self._announce_stop(training, step, reason)
        self._skipped += 1
        secs = time.monotonic() - self._skipping_since
        if self._skipped > _MOST_SKIPPED_CALLS and secs > _LONGEST_SKIPPING_SECS:
            logger.warning(
                "Training stopped early, but the script keeps calling train(). It is ended here, "
                "with code %d, and its remaining lines do not run.",
                EXIT_KEPT_TRAINING,
            )
            raise SystemExit(EXIT_KEPT_TRAINING)
