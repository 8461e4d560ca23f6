"""`--best`, `--patience` and `--eval-every`, for a script that knows nothing of them."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from typing import Any

import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import checkpoint_step
from tfhooks.compat.calls import running_eval_spec
from tfhooks.compat.hooks import evaluate_without_training, export_finally
from tfhooks.core.log import Once, logger
from tfhooks.files import exists, is_inside
from tfhooks.graph.nodes import all_nodes, strings_in
from tfhooks.hooks.base import Hook
from tfhooks.hooks.evaluation import BatchCounter, true_scalars
from tfhooks.job.job import keep_track
from tfhooks.job.training import Training, training_in
from tfhooks.script.errors import CommandError, TrainingFailed, refusing
from tfhooks.script.interceptor import Call
from tfhooks.script.looks import Looks
from tfhooks.stopping.patience import Goal
from tfhooks.stopping.rounds import NoCheckpointsError, Rounds
from tfhooks.stopping.scoreboard import Scoreboard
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
    """

    def __init__(self, goal: Goal | None, patience: int | None, every: int | None) -> None:
        self._goal, self._patience, self._every = goal, patience, every
        self._watching = contextlib.ExitStack()
        self._waiting: Rounds | None = None
        self.start_afresh()

    def start_afresh(self) -> None:
        self._boards: dict[Training, Scoreboard] = {}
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
        training_in(estimator.model_dir).start()
        board, step = self._board_of(estimator, afresh=True), checkpoint_step(estimator)
        last_step = step + steps if steps else max_steps
        if board.has_run_out and step < (last_step or math.inf):
            self._skip(board, step)
            evaluate_without_training(given["saving_listeners"] or (), step)
            return estimator
        self._skipped = 0
        self._trained_on |= self._ended & {board.training.model}
        self._ended.discard(board.training.model)
        hooks.append(_StopOutOfPatience(self, board))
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
            self.announce_stop(board, checkpoint_step(call.estimator))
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

    def announce_stop(self, board: Scoreboard, step: int) -> None:
        logger.info("Stopping early at step %d: %s", step, board.reason())
        board.training.note_stop()
        self._ended.add(board.training.model)
        self._skipped, self._skipping_since = 1, time.monotonic()

    def summary(self) -> list[str]:
        """A line on the best checkpoint of each `model_dir`."""
        lines = []
        for board in self._boards.values() if self._goal else ():
            metric, message = board.goal.metric, board.out_of_reach("lower --eval-every")
            if board.best is not None:
                lines.append(
                    f"The best {metric} is {board.best.value:.6g}, in {board.best.checkpoint}."
                )
            else:
                logger.warning("--best has kept nothing, because %s.", self._why_no_best)
            if message and board.values():
                board.training.once.warn(message)
        return lines

    def _best_for(self, call: Call) -> str | None:
        """The checkpoint to use in place of the latest, once we have ended this training."""
        training = training_in(call.estimator.model_dir)
        best = self._boards[training].best if training.model in self._ended else None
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
        if running_eval_spec():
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
        counter = BatchCounter()
        hooks = [*(call.arguments["hooks"] or ()), counter]
        result = call.proceed(checkpoint_path=checkpoint, hooks=hooks)
        folder = call.estimator.model_dir
        if not checkpoint or not counter.has_read:
            what = "read no example" if checkpoint else "found no checkpoint"
            self._why_no_best = f"the evaluation {what}"
        elif not is_inside(checkpoint, folder) and tf.train.latest_checkpoint(folder):
            self._why_no_best = "the evaluated checkpoint is another model's"
        elif self._goal:
            self._score(call, checkpoint, result)
        return result

    def _score(self, call: Call, checkpoint: str, result: Any) -> None:
        """Scores each step once, and under one name, so that a test set's result does not count."""
        board, name = self._board_of(call.estimator), call.arguments["name"]
        step, goal = int(result["global_step"]), board.goal
        numbers = true_scalars(call.estimator, result, name)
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
        elif abs(numbers[goal.metric] - scored.get(step, math.inf)) > 0:
            self._once.warn(
                f'--best follows the first evaluation that had "{goal.metric}", once a step. '
                f"For another, add its name: --best {name or 'NAME'}/{goal.metric}."
            )

    def _skip(self, board: Scoreboard, step: int) -> None:
        if not self._skipped:
            self.announce_stop(board, step)
        self._skipped += 1
        secs = time.monotonic() - self._skipping_since
        if self._skipped > _MOST_SKIPPED_CALLS and secs > _LONGEST_SKIPPING_SECS:
            logger.warning(
                "Training stopped early, but the script keeps calling train(). It is ended here, "
                "with code %d, and its remaining lines do not run.",
                EXIT_KEPT_TRAINING,
            )
            raise SystemExit(EXIT_KEPT_TRAINING)


class _StopOutOfPatience(Hook):
    """Ends a training in the middle of which the script evaluates, as in a saving listener."""

    def __init__(self, control: Control, board: Scoreboard) -> None:
        self._control, self._board = control, board

    def begin(self) -> None:
        super().begin()
        self._job.shared(keep_track)

    def after_run(self, run_context: tf.train.SessionRunContext, run_values: Any) -> None:
        if self._board.has_run_out and self._step() < (self._job.last_step or math.inf):
            self._control.announce_stop(self._board, self._step())
            export_finally(self._job.savers)
            run_context.request_stop()
