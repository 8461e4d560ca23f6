"""Batch norm and dropout: `updates_not_run` and `training_mode_evaluation`."""

import functools

import pytest
import tensorflow.compat.v1 as tf

from tests.diagnosis.models import (
    BATCH,
    batches,
    cases,
    classifier,
    dense,
    estimator_of,
    found,
    found_in_graph,
    found_in_training,
    keras,
    the_one,
)

pytestmark = pytest.mark.usefixtures("scratch")
NORMS, DROPOUTS, HEALTHY_IN_EVALUATION = [], [], []


@cases(NORMS)
def tf_layers(h, training):
    h = tf.layers.batch_normalization(h, training=training)  # here
    return h, tf.get_collection(tf.GraphKeys.UPDATE_OPS)


@cases(NORMS)
def fused(h, training):
    images = tf.reshape(h, [-1, 1, 1, 3])
    h = tf.layers.batch_normalization(images, training=training, fused=True)  # here
    return h[:, 0, 0], tf.get_collection(tf.GraphKeys.UPDATE_OPS)


@cases(NORMS)
def keras_layer(h, training):
    before = set(tf.get_default_graph().get_operations())
    h = keras().layers.BatchNormalization()(h, training=training)  # here
    made = set(tf.get_default_graph().get_operations()) - before
    return h, [op for op in made if op.type == "AssignSubVariableOp"]


@cases(NORMS)
def by_hand(h, training):
    moving = [tf.get_variable(name, [3], trainable=False) for name in ("norm/mu", "norm/sigma")]
    batch = tf.nn.moments(h, [0])  # here
    updates = [tf.assign(old, 0.9 * old + 0.1 * new) for old, new in zip(moving, batch)]  # here
    mean, variance = batch if training else moving
    return (h - mean) / tf.sqrt(variance + 1e-3), updates


def normalized(norm, training=True, runs_updates=False):
    def model(x, y):
        h, updates = norm(dense(x), training)
        loss, step = classifier(h, y), tf.train.get_or_create_global_step()
        return loss, lambda opt: tf.group(opt.minimize(loss, step), *updates * runs_updates)

    return model


@pytest.mark.parametrize("norm", NORMS)
def test_moving_statistics_are_found_only_if_nothing_updates_them(norm):
    assert len(the_one(found_in_graph(normalized(norm)), "updates_not_run").names) == 2
    assert found_in_graph(normalized(norm, runs_updates=True)) == []
    assert found_in_graph(normalized(norm, training=False)) == []


def test_a_frozen_layer_an_unused_one_and_a_shared_one_need_no_update():
    def frozen(x, y):
        loss = classifier(tf_layers(dense(x), True)[0], y)
        return loss, lambda opt: opt.minimize(loss, var_list=tf.trainable_variables("dense_1"))

    def unused(x, y):
        tf_layers(dense(x), True)
        return classifier(x, y)

    def shared(x, y):
        norm = functools.partial(tf.layers.batch_normalization, training=True, name="norm")
        h, updates = norm(x), tf.get_collection(tf.GraphKeys.UPDATE_OPS)
        loss = classifier(h + norm(2 * x, reuse=True), y)
        return loss, lambda opt: tf.group(opt.minimize(loss), updates)

    assert [found_in_graph(model) for model in (frozen, unused, shared)] == [[], [], []]


@pytest.mark.parametrize("runs_updates", [False, True])
def test_on_simulated_cores_the_finding_agrees_with_the_checkpoint(runs_updates):
    kinds = [f.kind for f in found_in_training(normalized(tf_layers, True, runs_updates), cores=2)]
    has_moved = tf.train.load_variable("model", "batch_normalization/moving_mean").any()
    assert has_moved == (runs_updates or tf.control_flow_v2_enabled())
    assert kinds == ([] if has_moved else ["updates_not_run"])


@pytest.mark.parametrize("runs_updates", [False, True])
def test_a_hook_may_run_the_updates(runs_updates):
    class Hook(tf.train.SessionRunHook):
        def before_run(self, run_context):
            updates = run_context.session.graph.get_collection(tf.GraphKeys.UPDATE_OPS)
            return tf.train.SessionRunArgs(updates * runs_updates)

    kinds = [each.kind for each in found_in_training(normalized(tf_layers), hooks=[Hook()])]
    assert kinds == ([] if runs_updates else ["updates_not_run"])


@pytest.mark.parametrize("norm", NORMS)
def test_batch_norm_is_found_in_an_evaluation_only_in_its_training_mode(norm):
    the_one(found_in_graph(normalized(norm), "eval"), "training_mode_evaluation")
    assert found_in_graph(normalized(norm, training=False), "eval") == []


@cases(DROPOUTS)
def nn_dropout(h):
    return tf.nn.dropout(h, keep_prob=0.75)  # here


@cases(DROPOUTS)
def keras_dropout(h):
    return keras().layers.Dropout(0.25)(h, training=True)  # here


@cases(DROPOUTS)
def dropout_by_floor(h):
    return h / 0.75 * tf.floor(0.75 + tf.random_uniform(tf.shape(h)))  # here


@cases(DROPOUTS)
def dropout_by_a_scaled_mask(h):
    return h * (tf.cast(tf.random_uniform(tf.shape(h)) < 0.75, tf.float32) / 0.75)  # here


@cases(DROPOUTS)
def dropout_in_a_loop(h):
    def body(count, h):
        return count + 1, tf.nn.dropout(h, rate=0.25)  # here

    return tf.while_loop(lambda count, _: count < 2, body, [0, h])[1]


@pytest.mark.parametrize("dropout", DROPOUTS)
def test_dropout_is_found_in_an_evaluation_and_not_in_training(dropout):
    def model(x, y):
        return classifier(dropout(dense(x)), y)

    finding = the_one(found_in_graph(model, "eval"), "training_mode_evaluation")
    assert "rate of 0.25 in this layer." in finding.problem
    assert found_in_graph(model, "train") == []


@cases(HEALTHY_IN_EVALUATION)
def rate_of_0(h):
    return tf.nn.dropout(h, rate=tf.constant(0.0))


@cases(HEALTHY_IN_EVALUATION)
def rate_that_is_fed(h):
    return tf.nn.dropout(h, rate=tf.placeholder_with_default(0.5, []))


@cases(HEALTHY_IN_EVALUATION)
def switched_off_at_run_time(h):
    training = tf.placeholder_with_default(False, [])
    h = tf.layers.batch_normalization(tf.layers.dropout(h, training=training), training=training)
    return tf.where(training, tf.nn.dropout(h, rate=0.5), h)


@cases(HEALTHY_IN_EVALUATION)
def layer_norm(h):
    mean, variance = tf.nn.moments(h, [1], keep_dims=True)
    return keras().layers.LayerNormalization()((h - mean) * tf.rsqrt(variance + 1e-6))


@cases(HEALTHY_IN_EVALUATION)
def batch_statistics_with_no_moving_ones(h):
    return tf.nn.batch_normalization(h, *tf.nn.moments(h, [0]), None, None, 1e-3)


@cases(HEALTHY_IN_EVALUATION)
def masking_and_sampling(h):
    return h * tf.cast(tf.random_uniform([BATCH, 1]) < 0.85, tf.float32) + tf.random_normal([3])


@pytest.mark.parametrize("layer", HEALTHY_IN_EVALUATION)
def test_a_healthy_evaluation_has_no_finding(layer):
    assert found_in_graph(lambda x, y: classifier(layer(dense(x)), y), "eval") == []


def test_noise_on_the_input_may_be_the_task():
    assert found_in_graph(lambda x, y: classifier(nn_dropout(x), y), "eval") == []


def test_dropout_is_found_on_simulated_cores():
    with estimator_of(lambda x, y: classifier(nn_dropout(dense(x)), y), cores=2) as estimator:
        estimator.train(batches(), steps=1).evaluate(batches(), steps=1)
    the_one(found(), "training_mode_evaluation")
