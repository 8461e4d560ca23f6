"""Batch norm whose moving statistics training leaves as they began."""

from __future__ import annotations

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import in_tpu_loop
from tfhooks.diagnosis.facts import has_users_hook, listed, step_ops, weights_to_train
from tfhooks.diagnosis.rule import Model, Rule
from tfhooks.graph.ancestors import handle_behind, handle_of
from tfhooks.graph.nodes import callees
from tfhooks.graph.places import is_from_keras
from tfhooks.graph.statistics import MovingStatistic, layer_of, moving_statistics
from tfhooks.graph.updates import is_update
from tfhooks.job.job import current_job


class UpdatesNotRun(Rule):
    """Passes over frozen layers, and a TPU's loop under control flow v2, which runs all updates.

    If one of the user's hooks could run the updates, the finding waits for the end of `train`.
    """

    kind = "updates_not_run"

    def look(self, model: Model) -> None:
        self._stale = _left_out_of_the_step(model)
        self._fix = _fix_for(self._stale[0]) if self._stale else ""
        self._watched: list[tf.Variable] = []
        if in_tpu_loop():  # No hook can run an op of the loop.
            self._report()

    def begin(self) -> None:
        if self._stale and has_users_hook(current_job(), "before_run", "after_run"):
            # That hook may run the updates, so only the variables' values can tell.
            names = {each.variable.name for each in self._stale}
            self._watched = [each for each in tf.global_variables() if each.op.name in names]
            self._watched.append(tf.train.get_global_step())
        else:
            self._report()

    def after_create_session(self, session: tf.Session, coord: tf.train.Coordinator) -> None:
        self._before = session.run(self._watched) if self._watched else []

    def end(self, session: tf.Session) -> None:
        if self._watched:
            *statistics, step = map(np.array_equal, self._before, session.run(self._watched))
            if all(statistics) and not step:
                self._report()

    def _report(self) -> None:
        stale, self._stale = self._stale, []
        if stale:
            layers = list(dict.fromkeys(layer_of(each.variable.name) for each in stale))
            self.report(
                f"The moving statistics of {listed(layers)} are never updated, so evaluation will "
                "use their starting values.",
                fix=self._fix,
                at=stale[0].update,
                names=sorted({each.variable.name for each in stale}),
            )


def _left_out_of_the_step(model: Model) -> list[MovingStatistic]:
    # A function, such as a TPU's loop under control flow v2, runs all the updates in it.
    statistics = [] if tf.get_default_graph().building_function else moving_statistics()
    if not statistics:
        return []
    ops = step_ops(model)
    statistics = [each for each in statistics if each.update not in ops]
    statistics = [each for each in statistics if not ops.isdisjoint(each.sources)]
    if not statistics:
        return []
    updated = {handle_of(op) for op in ops if is_update(op.type)}
    # A function may update any variable that it is handed.
    for op in ops:
        handles = [each for each in op.inputs if each.dtype == tf.resource]
        if handles and any(callees(op.node_def)):
            updated.update(handle_behind(each) for each in handles)
    frozen = _frozen_layers(model)
    return [
        s
        for s in statistics
        if s.variable not in updated and layer_of(s.variable.name) not in frozen
    ]


def _frozen_layers(model: Model) -> set[str]:
    """Those that have a scale or an offset, which training is not asked to change."""
    asked = weights_to_train(model)
    if not asked:
        return set()
    with_weights = {
        layer_of(each.op.name)
        for each in tf.global_variables()
        if each.trainable or each.op.name.endswith(("/beta", "/gamma"))
    }
    return with_weights - set(map(layer_of, asked))


def _fix_for(statistic: MovingStatistic) -> str:
    if tf.get_collection(tf.GraphKeys.UPDATE_OPS):
        return "Run tf.get_collection(tf.GraphKeys.UPDATE_OPS) with the train op."
    if is_from_keras(statistic.update):
        return "Run the layer's or the model's .updates with the train op."
    return "Run this update with the train op, as with tf.group."
