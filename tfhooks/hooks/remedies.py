"""What would shorten each part of a job's time, from what that job really has."""

from __future__ import annotations

import collections
import statistics
import traceback

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import running_eval_spec
from tfhooks.compat.graphs import TUNES_INPUT
from tfhooks.compat.saves import AT_AN_END, follows_config, saving_hook
from tfhooks.core.budget import (
    AFTER_READING,
    CHECKPOINT,
    COMPUTE,
    EVALUATION,
    HOOKS,
    INPUT,
    OTHER,
    by_hook,
    by_part,
)
from tfhooks.core.log import logger
from tfhooks.core.verdict import LEAST_SECS, WORTH_A_CHANGE
from tfhooks.graph.pipeline import (
    all_stages,
    is_made_by,
    is_pure,
    last_stages,
    op_types_in,
    works_ahead,
)
from tfhooks.graph.places import place_in, place_of
from tfhooks.job.events import Event
from tfhooks.job.job import Job

_MOST_SAMPLES = 25
_IDLE_HOOK_SECS = 0.002  # A hook that has nothing to do in a run takes less, even if it reads.


class Remedies:
    """Keeps the budget's `remedies` current. Use `job.shared`.

    Attributes:
        reads: On a CPU or GPU, the ops that wait for a batch.
    """

    def __init__(self, job: Job) -> None:
        self.reads: list[tf.Operation] = []
        self._job, self._budget, self._graph = job, job.budget, tf.get_default_graph()
        self._saves: collections.Counter[str] = collections.Counter()  # By what would avoid them.
        self._runs, self._before = 0, job.budget.read()
        self._sample_from: dict[str, float] | None = None
        # Each hook's seconds in some single runs.
        self._samples: collections.deque[dict[str, float]] = collections.deque(maxlen=_MOST_SAMPLES)
        job.events.subscribe(Event.BEFORE_SAVE, self._note_save)
        if running_eval_spec() is not None:
            self._budget.remedies[EVALUATION] = "Raise the EvalSpec's throttle_secs."

    def before_run(self, takes_a_sample: bool) -> None:
        self._runs += 1
        if takes_a_sample or self._sample_from is not None:
            hooks = by_hook(self._budget.read())
            if self._sample_from is not None:
                self._samples.append(_less(hooks, self._sample_from))
            self._sample_from = hooks if takes_a_sample else None

    def renew(self) -> None:
        secs, remedies = self._budget.read(), self._budget.remedies
        parts, own = by_part(secs), _less(secs, self._before)
        try:
            if parts[INPUT] >= LEAST_SECS and INPUT not in remedies:
                remedies[INPUT] = self._for_input(secs.get(AFTER_READING, 0.0), parts)
            if parts[CHECKPOINT] >= LEAST_SECS and self._saves:
                [(remedies[CHECKPOINT], _)] = self._saves.most_common(1)
            if parts[HOOKS] >= LEAST_SECS and self._samples:
                remedies.update(self._for_hooks(by_hook(own)))
            if parts[OTHER] >= LEAST_SECS and self._job.estimator is not None:
                # Between an Estimator's steps, only a pause lets the script's own code run.
                is_the_loops = parts[OTHER] / 2 < own[OTHER] < _IDLE_HOOK_SECS * self._runs
                loop = self._for_overhead(own[OTHER], "TensorFlow's own loop")
                remedies[OTHER] = loop if is_the_loops else ""
        except Exception as error:  # The job must not fail for the sake of advice.
            logger.debug("The verdict has no remedy: %s", error)

    def _for_input(self, after_reading: float, parts: dict[str, float]) -> str:
        if after_reading > parts[INPUT] / 2:
            return (
                "Most of that is work that the input_fn adds to each step, as after get_next(). "
                "Do it in a tf.data map() with num_parallel_calls, and end with prefetch()."
            )
        if any(op.type.startswith("QueueDequeue") for op in self.reads):
            return (
                "The threads that fill the input's queue do not keep up. Raise num_threads where "
                "the queue is made, which numpy_input_fn allows only with shuffle=True."
            )
        ends = last_stages(self._graph)
        if not ends:
            is_python = any("PyFunc" in op.type for op in self.reads)
            return is_python * (
                "Each step calls Python for its batch. Make that call in a tf.data map() with "
                "num_parallel_calls, and end with prefetch()."
            )
        # Where there are other candidates, only a trace could tell which is slow.
        busy = [op for op in all_stages(self._graph) if _may_be_slow(op)]
        is_plain_map = len(busy) == 1 and _runs_on_one_thread(busy[0])
        changes = (
            [f"give the map at {place_of(busy[0])} num_parallel_calls"] if is_plain_map else []
        )
        # To prefetch hides the wait behind the step's own work, so it saves no more than that.
        could_hide = parts[COMPUTE] >= WORTH_A_CHANGE * parts[INPUT] and not self._job.tpu
        if could_hide and not any(map(works_ahead, ends)) and not TUNES_INPUT:
            changes.append("end the input with prefetch()")
        return f"You could {', and '.join(changes)}." if changes else ""

    def _note_save(self) -> None:
        job, (why, hook) = self._job, saving_hook()
        if job.budget.part == EVALUATION:
            return
        if why == AT_AN_END:
            has_rounds = job.training.run.rounds > 1
            remedy = (
                has_rounds * "Each train() saves as it starts and ends. Make fewer, longer calls."
            )
        elif hook is None:
            place = place_in(traceback.extract_stack())
            remedy = f"Most come from the script's own Saver, at {place}. Call it less often."
        elif job.estimator is None or not follows_config(hook, job.estimator.config):
            remedy = "Have the script's CheckpointSaverHook save less often."
        else:
            remedy = ""  # The verdict then works out a save_checkpoints_steps.
        self._saves[remedy] += 1

    def _for_hooks(self, secs: dict[str, float]) -> dict[str, str]:
        """Acting less often helps only a hook whose time goes into a few of the runs."""
        name, run = max(secs, key=secs.__getitem__), "loop" if self._job.tpu else "step"
        usual = statistics.median_low(sample.get(name, 0.0) for sample in self._samples)
        takes_most = secs[name] > sum(secs.values()) / 2
        if takes_most and usual * self._runs < secs[name] / 2:
            own = "Have it act less often."
        elif takes_most and name == "CheckpointSaverHook":
            own = (
                f"To save by steps, it asks the session for the global step after every {run}. "
                "Save by time, as with save_checkpoints_secs."
            )
        elif usual >= _IDLE_HOOK_SECS:
            own = f"It takes {usual * 1000:,.0f} ms in every {run}. Have it skip most {run}s."
        else:
            return {HOOKS: self._for_overhead(sum(secs.values()), "merely calling them")}
        return {HOOKS: "", f"{HOOKS}/{name}": own}

    def _for_overhead(self, secs: float, cause: str) -> str:
        return (
            f"Most of that is {cause}. Its {1000 * secs / self._runs:.2f} ms in each run weigh "
            "less in a longer step, as with a larger batch."
        )


def _may_be_slow(stage: tf.Operation) -> bool:
    """Whether it calls a function that does more than to pass its input on, or reads files."""
    return bool(op_types_in(stage) - {"Identity"}) or is_made_by(stage, file="readers.py")


def _runs_on_one_thread(stage: tf.Operation) -> bool:
    return stage.type == "MapDataset" and not (TUNES_INPUT and is_pure(stage))


def _less(secs: dict[str, float], before: dict[str, float]) -> dict[str, float]:
    return {name: each - before.get(name, 0.0) for name, each in secs.items()}
