import pytest
import tensorflow.compat.v1 as tf

from tests.diagnosis.models import (
    CLASSES,
    cases,
    classifier,
    cross_entropy,
    dense,
    found_in_graph,
    found_in_training,
    keras,
    the_one,
)

pytestmark = pytest.mark.usefixtures("scratch")
CUT_OFF, HEALTHY = [], []


@cases(CUT_OFF)
def rounded(x, y):
    h = tf.round(tf.layers.dense(x, 5, name="body"))  # here
    return classifier(tf.nn.relu(h), y)


@cases(CUT_OFF)
def looked_up_by_argmax(x, y):
    codes = tf.argmax(keras().layers.Dense(5, name="body")(x), axis=1)  # here
    return classifier(tf.one_hot(tf.cast(codes, tf.int32), 5), y)


@cases(CUT_OFF)
def through_python(x, y):
    h = tf.py_func(abs, [dense(x, name="body")], tf.float32)  # here
    return classifier(tf.reshape(h, [-1, CLASSES]), y)


@cases(CUT_OFF)
def accuracy_with_a_penalty_that_hides_it(x, y):
    guesses = tf.argmax(dense(x, name="body"), 1, output_type=tf.int32)  # here
    penalty = tf.add_n([tf.nn.l2_loss(each) for each in tf.trainable_variables()])
    return -tf.reduce_mean(tf.cast(tf.equal(guesses, y), tf.float32)) + 1e-4 * penalty


@cases(CUT_OFF)
def in_a_function(x, y):
    @tf.function(autograph=False)
    def threshold(h, kernel):
        return tf.matmul(tf.cast(h > 0, tf.float32), kernel)  # here

    return cross_entropy(y, threshold(dense(x, name="body"), 2 * tf.get_variable("w", [3, 3])))


@cases(HEALTHY)
def straight_through(x, y):
    h = dense(x)
    return classifier(h + tf.stop_gradient(tf.round(h) - h), y)


@cases(HEALTHY)
def custom_gradient(x, y):
    return classifier(tf.custom_gradient(lambda h: (tf.round(h), lambda dy: dy))(dense(x)), y)


@cases(HEALTHY)
def overridden_gradient(x, y):
    h = dense(x)
    with tf.get_default_graph().gradient_override_map({"Round": "Identity"}):
        h = tf.round(h)
    return classifier(h, y)


@cases(HEALTHY)
def gradient_carried_across_by_hand(x, y):
    kernel = tf.get_variable("kernel", [4, CLASSES])
    bounded = tf.tanh(kernel)
    binary = tf.round(bounded)
    loss = cross_entropy(y, tf.matmul(x, binary))
    gradients = tf.gradients(bounded, kernel, tf.gradients(loss, binary))
    return loss, lambda optimizer: optimizer.apply_gradients(zip(gradients, [kernel]))


@cases(HEALTHY)
def frozen_by_stop_gradient(x, y):
    return classifier(
        tf.round(tf.stop_gradient(dense(x))) + tf.stop_gradient(tf.round(dense(x))), y
    )


@cases(HEALTHY)
def frozen_by_var_list(x, y):
    loss = rounded(x, y)
    return loss, lambda optimizer: optimizer.minimize(
        loss, var_list=tf.trainable_variables("dense")
    )


@cases(HEALTHY)
def unused_pooler(x, y):
    dense(x, name="pooler")
    return classifier(x, y)


@cases(HEALTHY)
def labels_from_a_teacher(x, y):
    labels = tf.argmax(dense(x, name="teacher"), 1)
    by_hand = -tf.reduce_mean(tf.one_hot(labels, CLASSES) * tf.nn.log_softmax(dense(x)))
    return classifier(x, labels) + by_hand


@cases(HEALTHY)
def generator_with_a_loss_of_its_own(x, y):
    logits = dense(x)
    return cross_entropy(y, logits) + classifier(tf.one_hot(tf.argmax(logits, 1), CLASSES), y)


@cases(HEALTHY)
def only_the_shape_is_used(x, y):
    return classifier(x, y) / tf.cast(tf.shape(dense(x))[0], tf.float32)


@cases(HEALTHY)
def codebook_of_moving_averages(x, y):
    codebook = tf.get_variable("codebook", [4, 5])
    codes = tf.one_hot(tf.argmax(tf.matmul(x, codebook), 1), 5)
    update = tf.assign(codebook, 0.9 * codebook + 0.1 * tf.matmul(x, codes, transpose_a=True))
    loss = classifier(codes, y)
    return loss, lambda optimizer: tf.group(optimizer.minimize(loss), update)


@pytest.mark.parametrize("model", CUT_OFF)
def test_the_op_that_cuts_weights_off_is_found(model):
    assert the_one(found_in_graph(model), "no_gradient").names == ("body/bias", "body/kernel")


@pytest.mark.parametrize("model", HEALTHY)
def test_what_has_no_gradient_on_purpose_has_no_finding(model):
    assert found_in_graph(model) == []


def test_it_is_found_on_simulated_cores():
    finding = the_one(found_in_training(rounded, cores=2), "no_gradient")
    assert finding.names == ("body/bias", "body/kernel")
