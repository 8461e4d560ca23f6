"""Keeps a copy of the best checkpoint, where `keep_checkpoint_max` cannot delete it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
from typing import Any, Mapping, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import checkpoints_in, point_at
from tfhooks.compat import enable_estimator
from tfhooks.compat.calls import running_eval_spec
from tfhooks.core.log import logger
from tfhooks.core.records import scalars_in
from tfhooks.files import (
    copy_file,
    free_name,
    is_count,
    is_finite,
    is_text,
    load_own_json,
    move,
    names_in,
    store_json,
)
from tfhooks.hooks.evaluation import (
    has_one_cores_loss,
    looks_empty,
    measure_whole_loss,
    true_scalars,
)
from tfhooks.job.training import Training, training_in
from tfhooks.stopping.evaluations import TAKEN_FOR_EMPTY, evaluated_steps
from tfhooks.stopping.patience import Goal
from tfhooks.stopping.state import GOAL_FIELDS, require_goal, store, written_at

_SUFFIX = r"\.(index|meta|data-\d+-of-(?P<shards>\d+))"
_UNFINISHED = ".changing.json"
_FIELDS = {
    "step": is_count,
    "value": is_finite,
    "checkpoint": lambda name: bool(re.fullmatch(r"\w+\.ckpt-\d+", name)),
}


class Best(NamedTuple):
    step: int
    value: float
    checkpoint: str


class BestFolder:
    """A folder whose manifest, `best.json`, always names a whole checkpoint.

    A task that only `looks` leaves it as it is, since the evaluator may be changing it.
    """

    def __init__(self, folder: str, goal: Goal, training: Training, *, looks: bool = False) -> None:
        self._folder, self._goal = folder, goal
        self._manifest = os.path.join(folder, "best.json")
        self._unfinished = os.path.join(folder, _UNFINISHED)
        self.best: Best | None = None
        # An abandoned best is moved only once there is a new one, since a warm start may read it.
        self._abandoned: str | None = None
        fields = load_own_json(self._manifest, {**GOAL_FIELDS, **_FIELDS})
        if fields is None:
            return
        copy, step = os.path.join(folder, fields["checkpoint"]), fields["step"]
        if training.has_abandoned_checkpoint(copy, step, written_at(self._manifest)):
            self._abandoned = fields["checkpoint"]
        else:
            require_goal(self._manifest, fields, goal, f'Move "{folder}" away to find a new best.')
            self.best = Best(step, fields["value"], copy)
            if not looks:
                self._tidy()

    def offer(self, checkpoint: str, step: int, value: float) -> bool:
        """Keeps the checkpoint if it is the best so far, and returns whether it did."""
        before = self.best
        try:
            self._keep_if_better(checkpoint, step, value)
        except tf.errors.NotFoundError:
            logger.warning(
                'The best checkpoint so far, "%s", was deleted before it could be copied. Raise '
                "keep_checkpoint_max, or save checkpoints less often.",
                checkpoint,
            )
        except (OSError, tf.errors.OpError) as error:
            logger.warning(
                'The best checkpoint so far, "%s", cannot be copied: %s', checkpoint, error
            )
        self._tidy()
        return self.best is not before

    def _keep_if_better(self, checkpoint: str, step: int, value: float) -> None:
        if self._abandoned is not None:
            aside = free_name(f"{self._folder}_earlier")
            ours = {"best.json", "checkpoint", _UNFINISHED, *self._files_of(self._abandoned)}
            for name in ours.intersection(names_in(self._folder)):
                move(os.path.join(self._folder, name), os.path.join(aside, name))
            logger.warning('The best checkpoint of an abandoned training is now in "%s".', aside)
            self._abandoned = None
        self._tidy()
        best = self.best
        # Copying the best's step again would overwrite the files that the manifest names.
        if not self._goal.beats(value, best and best.value) or (best and best.step == step):
            return
        # The folder may have a user's own checkpoints, or ours from before a damaged manifest.
        names = itertools.chain(
            [f"model.ckpt-{step}"], (f"best{n}.ckpt-{step}" for n in itertools.count(2))
        )
        name = next(each for each in names if not self._files_of(each))
        copy = os.path.join(self._folder, name)
        rivals = [name, os.path.basename(best.checkpoint)] if best else [name]
        store_json(self._unfinished, {"checkpoints": rivals})
        for suffix in _suffixes_of(checkpoint):
            copy_file(checkpoint + suffix, copy + suffix)
        store(self._manifest, self._goal, {"step": step, "value": value, "checkpoint": name})
        self.best = Best(step, value, copy)

    def _tidy(self) -> None:
        """Ends a change of the best, also one that a kill cut short, by deleting the loser.

        The change has noted the old and the new checkpoint, so no other file is ever deleted.
        """
        unfinished = load_own_json(
            self._unfinished, {"checkpoints": lambda v: all(map(is_text, v))}
        )
        if unfinished is None or self._abandoned:
            return
        with contextlib.suppress(OSError, tf.errors.OpError):  # The next offer tries again.
            kept = self.best and os.path.basename(self.best.checkpoint)
            if kept:
                point_at(self._folder, [kept])
            for name in set(unfinished["checkpoints"]) - {kept}:
                for file in self._files_of(name):
                    tf.io.gfile.remove(os.path.join(self._folder, file))
            tf.io.gfile.remove(self._unfinished)

    def _files_of(self, name: str) -> list[str]:
        return [
            file for file in names_in(self._folder) if re.fullmatch(re.escape(name) + _SUFFIX, file)
        ]


def _suffixes_of(checkpoint: str) -> list[str]:
    """The endings of all files of a whole checkpoint, so that copying fails if one has gone."""
    folder, name = os.path.split(checkpoint)
    pattern = re.compile(re.escape(name) + _SUFFIX)
    found = [match for match in map(pattern.fullmatch, tf.io.gfile.listdir(folder or ".")) if match]
    shards = max((int(match["shards"]) for match in found if match["shards"]), default=1)
    data = [f".data-{shard:05d}-of-{shards:05d}" for shard in range(shards)]
    return [".index", *data, *(".meta" for match in found if match[1] == "meta")]


class BestCheckpointExporter:
    """Copies the checkpoint with the best `metric` to `model_dir/export/best`.

    ```
    exporter = tfhooks.BestCheckpointExporter("accuracy")
    eval_spec = tf.estimator.EvalSpec(eval_input_fn, exporters=[exporter])
    ```

    `mode` is "min" or "max", unless the metric's name tells. A gain counts if it is more than
    `min_delta`. `name` replaces "best" in the path.
    `tf.train.latest_checkpoint` of that folder is the best checkpoint.

    It takes an evaluation whose numbers are all 0 for empty, and names each checkpoint that was
    never evaluated. On a TPU it repeats its first evaluation, to measure the whole batch's `loss`.
    """

    def __new__(cls: Any, *args: Any, **kwargs: Any) -> BestCheckpointExporter:
        return object.__new__(_as_exporter(cls))

    def __init__(
        self, metric: str, *, mode: str | None = None, min_delta: float = 0.0, name: str = "best"
    ) -> None:
        self._goal = Goal(metric, mode, min_delta)
        self._name = name
        self._seen: dict[str, set[int]] = {}

    @property
    def name(self) -> str:
        return self._name

    def export(
        self,
        estimator: Any,
        export_path: str,
        checkpoint_path: str,
        eval_result: Mapping[str, Any],
        is_the_final_export: bool,
    ) -> str | None:
        """Returns the path of the copy, or None if this checkpoint is not the best."""
        training = training_in(getattr(estimator, "model_dir", None))
        self._goal.explain(training.once)
        numbers, step = scalars_in(eval_result), int(eval_result["global_step"])
        value = self._goal.value_in(numbers)
        if looks_empty(numbers):
            logger.warning(TAKEN_FOR_EMPTY, step)
            return None
        if self._goal.metric == "loss" and has_one_cores_loss(estimator):
            value = _whole_loss(estimator, eval_result, checkpoint_path)
        folder = BestFolder(export_path, self._goal, training)
        self._name_unscored(estimator, step)
        kept = folder.offer(checkpoint_path, step, value)
        return folder.best.checkpoint if kept and folder.best else None

    def _name_unscored(self, estimator: Any, step: int) -> None:
        """Warns of skipped checkpoints, since TensorFlow's evaluator takes only the newest."""
        model_dir = getattr(estimator, "model_dir", None)
        if model_dir is None:
            return
        if model_dir not in self._seen:  # An earlier evaluator may have scored some.
            self._seen[model_dir] = evaluated_steps(model_dir) | {0}
        seen = self._seen[model_dir]
        unscored = [each for each in checkpoints_in(model_dir) if each < step and each not in seen]
        seen.update([step, *unscored])
        if unscored:
            logger.warning(
                "The checkpoints of steps %s were never evaluated, so the best may be among them. "
                "Lower the EvalSpec's throttle_secs and start_delay_secs, or save less often.",
                ", ".join(map(str, unscored)),
            )


def _whole_loss(estimator: Any, result: Mapping[str, Any], checkpoint: str) -> float:
    """An exporter first meets its Estimator after an evaluation, so it may have to repeat that."""
    spec = running_eval_spec()
    if spec and "loss" not in true_scalars(estimator, result, spec.name):
        measure_whole_loss(estimator)
        estimator.evaluate(spec.input_fn, spec.steps, checkpoint_path=checkpoint, name=spec.name)
    loss = true_scalars(estimator, result, spec and spec.name).get("loss")
    if loss is None:
        raise ValueError(
            "On a TPU, the loss that evaluate() returns is core 0's alone. Use this exporter in "
            "tf.estimator.train_and_evaluate, or wrap the model_fn with tfhooks.instrument."
        )
    return loss


@functools.lru_cache(maxsize=None)
def _as_exporter(cls: Any) -> type:
    """`EvalSpec` insists on this base class, which may not exist before `enable_estimator()`."""
    enable_estimator()
    base = tf.estimator.Exporter
    return cls if issubclass(cls, base) else type(cls.__name__, (cls, base), {})
