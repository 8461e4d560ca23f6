"""Where weights come from, and evaluations with no weights or no examples."""

import pytest
import tensorflow.compat.v1 as tf

from tests.cli.scripts import finish, start, write_script
from tests.diagnosis.models import (
    BATCH,
    X,
    Y,
    batches,
    classifier,
    cross_entropy,
    dense,
    estimator_of,
    found,
    found_in_training,
    the_one,
)

pytestmark = pytest.mark.usefixtures("scratch")


def network(x, y, body="body", head="head"):
    h = dense(x, 5, "embed")
    with tf.variable_scope(body):
        h = dense(dense(h, 6, "first"), 7, "second")
    return cross_entropy(y, dense(h, name=f"{head}/out"))


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    with tf.Graph().as_default(), tf.Session() as session:
        network(tf.constant(X), tf.constant(Y))
        session.run(tf.global_variables_initializer())
        return tf.train.Saver().save(session, str(tmp_path_factory.mktemp("pretrained") / "ckpt"))


def loading(checkpoint, outer="", without="no name", **scopes):
    """As BERT does, it loads the variables whose names the checkpoint has."""

    def model(x, y):
        with tf.variable_scope(outer):
            return network(x, y, **scopes)

    def load():
        stored = dict(tf.train.list_variables(checkpoint))
        names = [v.op.name for v in tf.trainable_variables() if without not in v.name]
        tf.train.init_from_checkpoint(checkpoint, {n: n for n in names if n in stored})  # here

    model.loaders = [load]
    return model


def test_a_call_that_loads_nothing_is_found_with_the_names_that_differ(pretrained):
    finding = the_one(found_in_training(loading(pretrained, "new")), "weights_not_loaded")
    assert finding.problem.startswith("None of the 8 weights is loaded")
    assert '"new/embed/kernel" where the checkpoint has "embed/kernel"' in finding.problem


def test_layers_that_are_left_for_their_scope_are_found_on_simulated_cores(pretrained):
    findings = found_in_training(loading(pretrained, body="trunk"), cores=2)
    names = the_one(findings, "weights_not_loaded").names
    assert set(names) == {f"trunk/{a}/{b}" for a in ("first", "second") for b in ("kernel", "bias")}


def test_a_warm_start_that_selects_nothing_is_found(pretrained):
    settings = tf.estimator.WarmStartSettings(pretrained, "encoder.*")
    with estimator_of(network, warm_start_from=settings) as estimator:
        estimator.train(batches(), steps=1)  # here
    the_one(found(), "weights_not_loaded")


@pytest.mark.parametrize(
    ("arguments", "counts"),
    [
        ({"head": "other_head"}, '6 from "{}", 2 new: "other_head/out/kernel" and "other_head/'),
        ({"without": "body"}, '4 from "{}", 4 new: "body/first/kernel"'),
    ],
)
def test_new_layers_are_counted_and_are_no_finding(pretrained, arguments, counts, sources):
    assert found_in_training(loading(pretrained, **arguments)) == []
    assert f"Weights: {counts.format(pretrained)}" in "".join(sources)


def test_a_whole_warm_start_needs_no_checkpoint_of_its_own(pretrained, sources):
    with estimator_of(network, warm_start_from=pretrained) as estimator:
        estimator.evaluate(batches(), steps=1)
        estimator.train(batches(), steps=1).train(batches(), steps=1)
    assert found() == []
    assert [line for line in sources if "Weights" in line] == [f'Weights: 8 from "{pretrained}".']


@pytest.mark.parametrize("cores", [0, 2])
def test_an_evaluation_with_no_checkpoint_names_the_untrained_weights(pretrained, cores):
    with estimator_of(loading(pretrained, head="new"), cores) as estimator:
        estimator.evaluate(batches(), steps=1)
    finding = the_one(found(), "untrained_evaluation", has_a_line=False)
    assert finding.names == ("new/out/kernel", "new/out/bias")


def test_a_prediction_is_found_only_with_no_weights_to_restore(pretrained):
    class Restore(tf.train.SessionRunHook):
        def begin(self):
            self.saver = tf.train.Saver(tf.trainable_variables())

        def after_create_session(self, session, coord):
            self.saver.restore(session, pretrained)

    with estimator_of(classifier, folder="other") as other:
        checkpoint = other.train(batches(), steps=1).latest_checkpoint()
    with estimator_of(classifier) as estimator, estimator_of(network) as restored:
        next(estimator.predict(batches(), checkpoint_path=checkpoint))
        restored.evaluate(batches(), steps=1, hooks=[Restore()])
        assert found() == []
        next(estimator.predict(batches()))
    assert "A prediction" in the_one(found(), "untrained_evaluation", has_a_line=False).problem


def test_the_command_watches_a_prediction_and_yields_all_of_it():
    script = write_script(
        """
        def predicting(features, mode):
            return tf.estimator.EstimatorSpec(mode, features * tf.get_variable("w", []))
        three = lambda: tf.data.Dataset.from_tensors([1.0]).repeat(3)
        print(len(list(tf.estimator.Estimator(predicting, "model").predict(three))))
        """
    )
    _, out, err = finish(start("run", script))
    assert out == "3\n"
    assert "A prediction found no checkpoint" in err


@pytest.mark.parametrize(
    "then", [lambda examples: examples.take(BATCH - 1), lambda e: e.filter(lambda _, y: y > 9)]
)
def test_an_evaluation_of_no_examples_is_found(then):
    records = {}
    with estimator_of(classifier, records=records) as estimator:
        estimator.train(batches(), steps=1).evaluate(batches(then=then), name="dev")
    assert the_one(found(), "empty_evaluation", has_a_line=False).names == ("dev",)
    assert "eval/dev/loss" not in records[1]


def test_the_examples_of_an_evaluation_are_counted():
    records = {}
    with estimator_of(classifier, records=records) as estimator:
        estimator.train(batches(), steps=1)
        estimator.evaluate(batches(X[:37], Y[:37], lambda examples: examples))
        assert records[1]["eval/examples"] == 32
        estimator.evaluate(lambda: tf.data.Dataset.from_tensor_slices((X, Y)).take(37).batch(BATCH))
        assert records[1]["eval/examples"] == 37
    with estimator_of(classifier, cores=2, records=records) as estimator:
        estimator.evaluate(batches(), steps=7)
    assert (records[1]["eval/examples"], found()) == (7 * BATCH, [])
