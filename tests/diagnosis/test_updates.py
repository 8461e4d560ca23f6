import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.diagnosis.models import (
    BATCH,
    X,
    batches,
    classifier,
    dense,
    estimator_of,
    found,
    found_in_training,
    the_one,
)

pytestmark = pytest.mark.usefixtures("scratch")


def with_rate(schedule, cores=0):
    def model(x, y):
        loss, step = classifier(x, y), tf.train.get_global_step()
        optimizer = tf.train.MomentumOptimizer(schedule(tf.cast(step, tf.float32)), 0.9)
        optimizer = tf.tpu.CrossShardOptimizer(optimizer) if cores else optimizer
        return loss, lambda _: optimizer.minimize(loss, step)

    return model


def decay(step):
    return tf.train.polynomial_decay(0.1, step, 10, end_learning_rate=0.0)


def decay_by_hand(x, y):
    loss, step, weights = classifier(x, y), tf.train.get_global_step(), tf.trainable_variables()
    rate = 0.1 * tf.maximum(1 - tf.cast(step, tf.float32) / 10, 0.0)
    updates = [w.assign_sub(rate * g) for w, g in zip(weights, tf.gradients(loss, weights))]
    with tf.control_dependencies(updates):
        train_op = step.assign_add(1)
    return loss, lambda _: train_op


@pytest.mark.parametrize(("model", "cores"), [(with_rate(decay, 2), 2), (decay_by_hand, 0)])
def test_a_rate_that_has_fallen_to_0_is_found(model, cores):
    findings = found_in_training(model, steps=40, cores=cores)
    assert "0 since step 11," in the_one(findings, "weights_unchanged", has_a_line=False).problem


def test_a_schedule_may_end_with_the_training_but_not_before_it_resumes():
    shuffled = batches(then=lambda examples: examples.shuffle(len(X)))
    assert found_in_training(with_rate(decay), shuffled, steps=10) == []
    findings = found_in_training(with_rate(decay), shuffled, steps=30)
    the_one(findings, "weights_unchanged", has_a_line=False)


@pytest.mark.parametrize(
    "schedule",
    [lambda step: tf.floor(step / 50) / 100, lambda step: tf.maximum(tf.sin(step / 3), 0.0) / 10],
    ids=["a warm-up by epochs", "cycles"],
)
def test_a_rate_that_is_0_for_a_while_has_no_finding(schedule):
    assert found_in_training(with_rate(schedule), steps=60) == []


def test_the_pauses_of_rounds_hide_nothing():
    with estimator_of(with_rate(decay)) as estimator:
        rounds = {"max_steps": 40, "eval_every_n_steps": 20, "eval_steps": 1}
        tfhooks.train_and_evaluate(estimator, batches(), batches(), **rounds)
    the_one(found(), "weights_unchanged", has_a_line=False)


def steep_at_0(x):
    return tf.reduce_mean(tf.sqrt(tf.square(x[:, :1] * dense(x, 1))))


def loss_scaling(x, y):
    loss, optimizer = steep_at_0(x), tf.train.GradientDescentOptimizer(1e-3)
    optimizer = tf.train.experimental.MixedPrecisionLossScaleOptimizer(optimizer, "dynamic")
    return loss, lambda _: optimizer.minimize(loss, tf.train.get_global_step())


def skipping_by_hand(x, y):
    loss = steep_at_0(x)

    def train(optimizer):
        pairs = optimizer.compute_gradients(loss)
        is_bad = tf.reduce_any([tf.reduce_any(tf.is_nan(gradient)) for gradient, _ in pairs])
        update = tf.cond(is_bad, tf.no_op, lambda: tf.group(optimizer.apply_gradients(pairs)))
        return tf.group(update, tf.train.get_global_step().assign_add(1))

    return loss, train


@pytest.mark.parametrize("model", [loss_scaling, skipping_by_hand])
def test_skipped_updates_are_found_only_if_they_do_not_end(model):
    def input_of(good, bad, times):
        x = np.concatenate([X[: good * BATCH], 0 * X[: bad * BATCH]])
        return batches(x, np.zeros(len(x), "int32"), lambda examples: examples.repeat(times))

    assert found_in_training(model, input_of(good=1, bad=40, times=4), steps=None) == []
    findings = found_in_training(model, input_of(good=0, bad=40, times=3), steps=None)
    assert "skipped" in the_one(findings, "weights_unchanged", has_a_line=False).problem
