import pytest
import tensorflow.compat.v1 as tf

from tests.diagnosis.models import (
    BATCH,
    CLASSES,
    cases,
    cross_entropy,
    dense,
    found_in_graph,
    found_in_training,
    keras,
    the_one,
)

pytestmark = pytest.mark.usefixtures("scratch")
TWICE, BROADCASTS, HEALTHY = [], [], []


def real(y):
    return tf.cast(y, tf.float32)


@cases(TWICE)
def softmax_into_tf_losses(x, y):
    return tf.losses.sparse_softmax_cross_entropy(y, tf.nn.softmax(dense(x)))  # here


@cases(TWICE)
def keras_layer_through_a_cast(x, y):
    p = tf.cast(keras().layers.Dense(CLASSES, "softmax")(x), tf.float64)
    labels = tf.one_hot(y, CLASSES, dtype=tf.float64)
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits_v2(labels, p))  # here


@cases(TWICE)
def both_by_hand(x, y):
    e = tf.exp(dense(x))
    log_p = tf.nn.log_softmax(e / tf.reduce_sum(e, -1, keepdims=True))  # here
    return -tf.reduce_mean(tf.one_hot(y, CLASSES) * log_p)


@cases(TWICE)
def log_of_two_softmaxes(x, y):
    log_p = tf.log(tf.nn.softmax(tf.nn.softmax(dense(x))) + 1e-8)  # here
    return -tf.reduce_mean(tf.one_hot(y, CLASSES) * log_p)


@cases(TWICE)
def across_two_functions(x, y):
    @tf.function(autograph=False)
    def loss(p):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=p)  # here

    return tf.reduce_mean(loss(tf.function(tf.nn.softmax, autograph=False)(dense(x))))


@cases(TWICE)
def sigmoid_twice(x, y):
    return tf.losses.sigmoid_cross_entropy(y, tf.squeeze(tf.sigmoid(dense(x, 1)), 1))  # here


@cases(BROADCASTS)
def difference(x, y):
    return tf.reduce_mean(tf.square(dense(x, 1) - real(y)))  # here


@cases(BROADCASTS)
def keras_loss(x, y):
    return tf.reduce_mean(keras().losses.mean_absolute_error(real(y), dense(x, 1)))  # here


@cases(BROADCASTS)
def log_loss_by_hand(x, y):
    p, y = tf.sigmoid(dense(x, 1)), real(y)
    return -tf.reduce_mean(y * tf.log(p) + (1 - y) * tf.log(1 - p))  # here


@cases(HEALTHY)
def attention(x, y):
    h = dense(x)
    return cross_entropy(y, tf.matmul(tf.nn.softmax(tf.matmul(h, h, transpose_b=True)), h))


@cases(HEALTHY)
def log_probabilities_as_logits(x, y):
    h = dense(x)
    return cross_entropy(y, tf.nn.log_softmax(h)) + cross_entropy(y, tf.log(tf.nn.softmax(h)))


@cases(HEALTHY)
def soft_labels(x, y):
    return tf.losses.softmax_cross_entropy(tf.nn.softmax(dense(x)), dense(x))


@cases(HEALTHY)
def keras_loss_of_probabilities(x, y):
    p = keras().layers.Dense(CLASSES, "softmax")(x)
    return tf.reduce_mean(keras().losses.sparse_categorical_crossentropy(y, p))


@cases(HEALTHY)
def scaled_probabilities(x, y):
    return cross_entropy(y, 20 * tf.nn.softmax(dense(x)))


@cases(HEALTHY)
def squeezed(x, y):
    return tf.reduce_mean(tf.square(tf.squeeze(dense(x, 1), 1) - real(y)))


@cases(HEALTHY)
def pairwise_ranking(x, y):
    scores, y = dense(x, 1), real(y)
    return tf.reduce_mean(tf.nn.relu(1 - (scores - scores[:, 0]) * tf.sign(y[:, None] - y)))


@cases(HEALTHY)
def energy_distance(x, y):
    return tf.reduce_mean(tf.abs(tf.reduce_sum(dense(x), 1)[:, None] - real(y)))


@cases(HEALTHY)
def nearest_label(x, y):
    return tf.reduce_mean(tf.reduce_min(tf.square(dense(x, 1) - real(y)), axis=1))


@cases(HEALTHY)
def masked_pairs(x, y):
    return tf.reduce_mean(tf.square(dense(x, 1) - real(y)) * (1 - tf.eye(BATCH)))


@cases(HEALTHY)
def weights_of_rows(x, y):
    return tf.reduce_mean(tf.square(dense(x, 4) - x) * real(y)[:, None])


@pytest.mark.parametrize("model", TWICE)
def test_probabilities_given_as_logits_are_found(model):
    the_one(found_in_graph(model), "softmax_twice")


@pytest.mark.parametrize("batch", [BATCH, None])
@pytest.mark.parametrize("model", BROADCASTS)
def test_predictions_and_labels_that_broadcast_are_found(model, batch):
    finding = the_one(found_in_graph(model, batch=batch), "loss_broadcasts")
    assert f"to [{batch or '?'}, {batch or '?'}]" in finding.problem
    assert finding.names == ("labels",)


@pytest.mark.parametrize("model", HEALTHY)
def test_a_healthy_loss_has_no_finding(model):
    assert found_in_graph(model) == []


def test_both_are_found_on_simulated_cores():
    def model(x, y):
        return softmax_into_tf_losses(x, y) + difference(x, y)

    twice, broadcasts = found_in_training(model, cores=2)
    the_one([twice], "softmax_twice")
    the_one([broadcasts], "loss_broadcasts")
