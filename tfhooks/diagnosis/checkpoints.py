"""Where a model's weights come from: its own checkpoint, another model's, or nowhere."""

from __future__ import annotations

import collections
import os
from typing import Iterator, Mapping, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import EVAL, PREDICT
from tfhooks.compat.loading import loads_of
from tfhooks.diagnosis.facts import has_users_hook, listed
from tfhooks.diagnosis.rule import Model, Rule
from tfhooks.graph.ancestors import needed_by
from tfhooks.graph.places import place_in
from tfhooks.graph.variables import weights_in
from tfhooks.job.job import Job, current_job

Shapes = Mapping[str, Sequence[int]]

_READS = ("LoadAndRemapMatrix", "RestoreV2")


class Start(NamedTuple):
    """What the initializers of the default graph do.

    Attributes:
        weights: The shape of each trainable variable. The parts of a partitioned one count as one.
        loaded: For each variable that is read from a checkpoint, that checkpoint.
        used: The names in those checkpoints that are read.
    """

    weights: dict[str, list[int]]
    loaded: dict[str, str | None]
    used: set[str]

    @property
    def new(self) -> list[str]:
        return [name for name in self.weights if name not in self.loaded]


def read_start() -> Start:
    start = Start(dict(map(_name_and_shape, weights_in(tf.get_default_graph()))), {}, set())
    variables = [each for each in tf.global_variables() if each.initializer is not None]
    if not any(op.type in _READS for op in needed_by(each.initializer for each in variables)):
        return start
    for variable in variables:
        for op in needed_by([variable.initializer]):
            if op.type in _READS:
                path, name = (_text(each) for each in list(op.inputs)[:2])
                start.loaded[_name_and_shape(variable)[0]] = path
                start.used.add(name or "")
    return start


def _name_and_shape(variable: tf.Variable) -> tuple[str, list[int]]:
    name, shape = variable.op.name, variable.shape
    whole, _, part = name.rpartition("/part_")
    return whole if part.isdigit() else name, shape.as_list() if shape.ndims else []


def _text(tensor: tf.Tensor) -> str | None:
    value = tf.get_static_value(tensor)
    return None if value is None else os.fsdecode(getattr(value, "flat", [value])[0])


def _may_load_by_itself(job: Job) -> bool:
    """Whether the script has code that could restore weights without the graph showing it."""
    return job.has_init_fn or has_users_hook(job, "after_create_session")


class WeightsNotLoaded(Rule):
    """A load that takes nothing, or misses two or more layers that have another scope.

    Weights that a `Saver` restores are not looked at.
    """

    kind = "weights_not_loaded"

    def look(self, model: Model) -> None:
        self._estimator = model.job.estimator

    def begin(self) -> None:
        """A warm start and a TPU's `scaffold_fn` come after the `model_fn`."""
        loads = {load.checkpoint: load for load in loads_of(self._estimator)}
        start = read_start() if loads else None
        if start is None or not start.new or None in start.loaded.values():
            return
        # A folder may have got a newer checkpoint since the call.
        folders = {os.path.dirname(path or "") for path in start.loaded.values()}
        for checkpoint, load in loads.items():
            stored = dict(tf.train.list_variables(checkpoint))
            new = {name: start.weights[name] for name in start.new if name not in stored}
            unused = {name: shape for name, shape in stored.items() if name not in start.used}
            pairs = _renamed(new, unused)
            has_layers = len({name.rpartition("/")[0] for name in pairs}) > 1
            if os.path.dirname(checkpoint) not in folders:
                problem = (
                    f'None of the {len(start.weights):,} weights is loaded from "{checkpoint}".'
                )
                names = start.new
            elif has_layers and 2 * len(pairs) > len(new):  # A new head may match one by chance.
                problem = (
                    f'{len(pairs):,} weights are not loaded from "{checkpoint}", which has them '
                    "under another scope."
                )
                names = list(pairs)
            else:
                continue
            fix = "Check that it is the right checkpoint, and that the call selects its names."
            if pairs:
                ours, theirs = next(iter(pairs.items()))
                problem += f' The model has "{ours}" where the checkpoint has "{theirs}".'
                fix = "Use the same scope, or map the checkpoint's names to the model's."
            self.report(problem, fix=fix, at=place_in(load.frames), names=names)


def _renamed(new: Shapes, unused: Shapes) -> dict[str, str]:
    """The weights that one change of scope pairs with stored tensors, for the change with most."""
    stored = collections.defaultdict(list)
    for name, shape in unused.items():
        for scope, rest in _without_a_scope(name):
            stored[rest, tuple(shape)].append((scope, name))
    changes: dict[tuple[str, str], dict[str, str]] = collections.defaultdict(dict)
    for name, shape in new.items():
        for scope, rest in _without_a_scope(name):
            matches = stored.get((rest, tuple(shape)), [])
            if len(matches) == 1:
                changes[scope, matches[0][0]][name] = matches[0][1]
    return max(changes.values(), key=len, default={})


def _without_a_scope(name: str) -> Iterator[tuple[str, str]]:
    """Each way to take leading scopes or one inner scope out, and leave the layer's own."""
    parts = name.split("/")
    yield "", name
    for end in range(1, len(parts) - 1):
        yield "/".join(parts[:end]), "/".join(parts[end:])
        if end > 1:
            yield parts[end - 1], "/".join(parts[: end - 1] + parts[end:])


class UntrainedEvaluation(Rule):
    """Passes over a model whose weights are all loaded from elsewhere."""

    kind, modes = "untrained_evaluation", (EVAL, PREDICT)

    def begin(self) -> None:
        job = current_job()
        if job.checkpoint or job.estimator is None or _may_load_by_itself(job):
            return
        start = read_start()
        if start.new:
            self.report(
                f"{'An evaluation' if job.mode == EVAL else 'A prediction'} found no checkpoint in "
                f'"{job.estimator.model_dir}", so {len(start.new):,} of the {len(start.weights):,} '
                f"weights are untrained: {listed(start.new)}.",
                fix="Give it the model_dir in which the model was trained, or a checkpoint_path.",
                names=start.new,
            )


class WeightSourcesHook(tf.train.SessionRunHook):
    """Says how many weights come from which checkpoint, the first time that a model trains."""

    def __init__(self) -> None:
        """The inherited one logs a deprecation warning."""

    def begin(self) -> None:
        job = current_job()
        if job.estimator is not None and job.rank.is_chief and job.training.run.rounds <= 1:
            try:
                line = _sources_of_weights(job)
            except Exception as error:  # A job that works without tfhooks must also work with it.
                line = f"The weights' sources are left out: {type(error).__name__}: {error}"
            if line:
                job.once.explain(line)


def _sources_of_weights(job: Job) -> str | None:
    start, own = read_start(), tf.train.latest_checkpoint(job.estimator.model_dir)
    sources = [own or start.loaded[name] for name in start.weights if own or name in start.loaded]
    if not start.weights or None in sources:
        return None
    parts = [f'{count:,} from "{path}"' for path, count in collections.Counter(sources).items()]
    if start.new and not own:
        doubt = ", unless a hook or an init_fn loads them" * _may_load_by_itself(job)
        names = f": {listed(start.new)}" if parts else ""
        parts.append(f"{len(start.new):,} new{doubt}{names}")
    return f"Weights: {', '.join(parts)}."
