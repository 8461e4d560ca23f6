"""What the rules for findings cost, in CPU time."""

from __future__ import annotations

import time

import numpy as np
import tensorflow.compat.v1 as tf

from benchmarks.bert_race import JOB, RUN, STEPS, WATCHED, race_berts
from benchmarks.harness import Result, show, slower
from tfhooks.compat.calls import EVAL, TRAIN
from tfhooks.diagnosis.checkpoints import read_start
from tfhooks.diagnosis.hook import RulesHook
from tfhooks.diagnosis.kinds import BUILT_IN
from tfhooks.diagnosis.rule import Model
from tfhooks.graph.gradients import Updates
from tfhooks.hooks.rule_rows import RuleRowsHook
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.job.job import job_of

RULES = [rule for rule in BUILT_IN if rule.kind != "not_finite"]  # It has a benchmark of its own.
WITHOUT_RULES = [*RUN, *(f"--ignore={rule.kind}" for rule in RULES), JOB, str(STEPS)]


def bert(folder: str) -> list[Result]:
    contenders = {"none": WITHOUT_RULES, "ours": WATCHED}
    measured = race_berts(folder, contenders, batch=8)
    times, starts = measured.cpu_times, measured.cpu_starts
    share = 100 * (starts["ours"] / starts["none"] - 1)
    start = f"{share:+.1f}%, to {starts['none']:.1f} s"
    return [
        slower("all rules: a step of unedited BERT", "no rule", times, target=0.5),
        Result("the same: its start", "no rule", start, "5%", share < 5),
    ]


def growth(folder: str) -> list[Result]:
    (few, short), (many, long) = _time_to_look(10_000), _time_to_look(100_000)
    ratio = (long / many) / (short / few)
    result = f"{long:.2f} s; an op takes {ratio:.2f} times as long"
    return [Result(f"all rules on {many:,} ops", f"{few:,} ops", result, "1.5", ratio < 1.5)]


def _time_to_look(least_ops: int) -> tuple[int, float]:
    """The ops of a deep model, and the median seconds of its training's and evaluation's rules."""
    with tf.Graph().as_default() as graph:
        inputs = {"x": tf.placeholder(tf.float32, [8, 4]), "y": tf.placeholder(tf.int32, [8])}
        h, updates, layers = inputs["x"], Updates(), 0
        with updates.noting():
            while graph.version < least_ops * 0.4:  # The gradients make the rest.
                layers += 1
                with tf.variable_scope(f"layer_{layers}", use_resource=True):
                    h = _layer(h)
            loss = tf.losses.sparse_softmax_cross_entropy(inputs["y"], h)
            train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
        spec, times = tf.estimator.EstimatorSpec(TRAIN, loss=loss, train_op=train_op), []
        for _ in range(3):
            began_at = time.process_time()
            for mode in (EVAL, TRAIN):
                model = Model(spec, inputs, updates, job_of(None, mode))
                RuleRowsHook(HostCallBuilder(), RulesHook(RULES, model), model, [])
            read_start()
            times.append(time.process_time() - began_at)
        return graph.version, float(np.median(times))


def _layer(h: tf.Tensor) -> tf.Tensor:
    """A dense layer with dropout and batch norm, so that each rule has something to follow."""
    h = tf.nn.dropout(tf.nn.softmax(h @ tf.get_variable("kernel", [4, 4])), rate=0.1)
    mean, variance = tf.nn.moments(h, [0])
    moving = tf.get_variable("moving_variance", [4], trainable=False)
    moving.assign_sub(0.1 * (moving - variance))
    return (h - mean) * tf.rsqrt(variance + 1e-3)


if __name__ == "__main__":
    show([bert, growth])
