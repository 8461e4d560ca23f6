import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.diagnosis.models import (
    BATCH,
    CLASSES,
    EXAMPLES,
    X,
    Y,
    batches,
    classifier,
    dense,
    found_in_training,
    the_one,
)

pytestmark = pytest.mark.usefixtures("scratch")
IS_TF_1 = tf.__version__.startswith("1.")


def errors(x, y):
    labels = tf.one_hot(tf.reshape(y, [-1]), CLASSES)  # here
    return -tf.reduce_sum(labels * tf.nn.log_softmax(dense(x)), axis=1)


def by_hand(x, y):
    return tf.reduce_mean(errors(x, y))


def with_one(value, at=2 * BATCH + BATCH - 1):
    labels = Y.copy()
    labels[at] = value
    return labels


@pytest.mark.parametrize("cores", [0, 2])
def test_one_label_past_the_end_is_found_in_its_step_on_any_core(cores):
    findings = found_in_training(by_hand, batches(y=with_one(CLASSES)), 5, cores)
    finding = the_one(findings, "label_out_of_range")
    assert (finding.step, finding.names) == (3, ("labels",))
    assert "the value 3 in step 3, but this op takes only 0 to 2" in finding.problem


def test_a_finding_is_logged_while_the_job_runs(log):
    class Look(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            seen.append(len(log))

    seen = []
    found_in_training(by_hand, batches(y=with_one(CLASSES)), 4, hooks=[Look()])
    assert seen == [0, 0, 1, 1]


def test_a_token_past_the_vocabulary_is_found_through_a_function():
    @tf.function(autograph=False)
    def embed(ids):
        return tf.reduce_sum(tf.one_hot(tf.cast(ids, tf.int32), 10), axis=1)  # here

    tokens = np.arange(EXAMPLES * 2, dtype="uint8").reshape(-1, 2) % 11
    findings = found_in_training(lambda x, y: classifier(embed(x), y), batches(x=tokens))
    assert the_one(findings, "label_out_of_range").names == ("features",)


@pytest.mark.skipif(IS_TF_1, reason="needs jit_compile")
def test_a_lookup_that_xla_lets_pass_is_found():
    @tf.function(autograph=False, jit_compile=True)
    def embed(table, ids):
        return tf.gather(table, ids)  # here

    def model(x, y):
        return classifier(embed(tf.ones([10, 4]), x), y)

    the_one(found_in_training(model, batches(x=Y + 8)), "label_out_of_range")


def masked_by_a_test(x, y):
    return tf.reduce_mean(tf.boolean_mask(errors(x, y), y < CLASSES))


def masked_by_a_feature(x, y):
    return tf.reduce_mean(errors(x, y) * x[:, 0])


def split_vocabulary(x, y):
    return classifier(tf.concat([tf.one_hot(y, 2), tf.one_hot(y - 2, 2)], 1), y * 0)


def any_or_none(x, y):
    return classifier(x, tf.cast(tf.cast(y, tf.bool), tf.int32))


@pytest.mark.parametrize(
    ("model", "value"),
    [
        (by_hand, -1),
        (by_hand, 255),
        (masked_by_a_test, CLASSES),
        (masked_by_a_feature, CLASSES),
        (split_vocabulary, CLASSES),
        (any_or_none, CLASSES),
    ],
)
def test_a_label_that_is_meant_to_be_ignored_has_no_finding(model, value):
    assert found_in_training(model, batches(y=with_one(value, at=0))) == []


def smoothed(x, y):
    return tf.losses.softmax_cross_entropy(y, dense(x), label_smoothing=0.1)


def binary(x, y):
    return tf.losses.sigmoid_cross_entropy(y, dense(x, 1))


SORTED = np.sort(Y)


@pytest.mark.parametrize(
    ("model", "labels", "cores"),
    [
        (classifier, SORTED, 2),
        (smoothed, np.eye(CLASSES, dtype="float32")[SORTED], 0),
        (binary, np.float32(SORTED > 0)[:, None], 0),
    ],
)
def test_sorted_labels_are_found_behind_a_small_shuffle(model, labels, cores):
    input_fn = batches(y=labels, then=lambda examples: examples.shuffle(20, seed=0).repeat())
    findings = found_in_training(model, input_fn, 35, cores)
    assert "was 0 in" in the_one(findings, "ordered_labels", has_a_line=False).problem


@pytest.mark.parametrize(
    "labels",
    [Y, np.int32(np.arange(EXAMPLES) % 200 == 199), np.int32(np.arange(EXAMPLES) // BATCH % 2)],
    ids=["shuffled", "a rare class", "one class a batch, in turns"],
)
def test_other_labels_have_no_finding(labels):
    assert found_in_training(classifier, batches(y=labels), 100) == []


def test_tiny_batches_have_one_label_by_chance():
    def input_fn():
        return tf.data.Dataset.from_tensor_slices((X, Y % 2)).batch(1)

    assert found_in_training(classifier, input_fn, EXAMPLES) == []
