import os
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.diagnosis.models import (
    BATCH,
    X,
    Y,
    batches,
    classifier,
    found,
    found_in_training,
    the_one,
)
from tfhooks.diagnosis import constants

pytestmark = pytest.mark.usefixtures("scratch")
TABLE = np.random.RandomState(0).rand(1000, 300).astype("float32")


@pytest.fixture(autouse=True)
def one_megabyte_is_large(monkeypatch):
    """TensorFlow takes seconds to start with 10."""
    monkeypatch.setattr(constants, "_LEAST_BYTES", 1e6)


def using(make_table):
    return lambda x, y: classifier(x * tf.reduce_mean(make_table()), y)


def initialized():
    return tf.get_variable("table", initializer=TABLE, use_resource=True)  # here


def as_a_tensor():
    return tf.constant(TABLE)  # here


def in_pieces():
    return tf.add_n([tf.constant(part) for part in np.split(TABLE, 10)])  # here


def slices(params):
    examples = tf.data.Dataset.from_tensor_slices((TABLE, Y[:1].repeat(len(TABLE))))  # here
    return examples.map(lambda x, y: (x[:4], y)).batch(BATCH)


def in_a_map(params):
    def look_up(x, y):
        return x * tf.gather(TABLE, y)[:, :4], y  # here

    return batches()(params).map(look_up)


def strings(params):
    texts = tf.data.Dataset.from_tensor_slices([b"a long text " * 1000] * 100)  # here
    return tf.data.Dataset.zip((batches()(params), texts)).map(lambda batch, text: batch)


@pytest.mark.parametrize(
    ("model", "input_fn", "cores", "names", "fix"),
    [
        (using(initialized), None, 0, ("table",), "init_fn"),
        (using(as_a_tensor), None, 2, (), "local variable"),
        (using(in_pieces), None, 0, (), "local variable"),
        (classifier, slices, 0, (), "from_generator"),
        (classifier, strings, 0, (), "from_generator"),
        (classifier, in_a_map, 0, (), "local variable"),
    ],
    ids=["an initializer", "on a TPU", "in pieces", "slices", "strings", "in a map"],
)
def test_data_in_the_graph_is_found_with_its_line_and_cost(model, input_fn, cores, names, fix):
    finding = the_one(found_in_training(model, input_fn, 1, cores), "large_constant")
    assert (finding.names, fix in finding.fix) == (names, True)
    assert finding.bytes == pytest.approx(TABLE.nbytes, rel=0.01)
    assert finding.bytes < os.path.getsize("model/model.ckpt-1.meta") < 1.5 * finding.bytes
    as_text = int(re.search(r"about (\d+) MB", finding.problem)[1])
    saved = tf.MetaGraphDef.FromString(Path("model/model.ckpt-1.meta").read_bytes())
    assert as_text == pytest.approx(len(str(saved.graph_def)) / 1e6, abs=0.8)


def test_no_file_is_blamed_where_none_is_written():
    config = tf.estimator.RunConfig(save_checkpoints_secs=None)
    findings = found_in_training(using(as_a_tensor), config=config)
    assert not list(Path().glob("model/*.meta"))
    assert "graph.pbtxt" not in the_one(findings, "large_constant").problem


def test_large_shapes_with_little_data_are_no_finding():
    def model(x, y):
        tables = [
            tf.zeros(TABLE.shape),
            tf.constant(0.5, shape=TABLE.shape),
            tf.get_variable("same", TABLE.shape, initializer=tf.constant_initializer(0.1)),
            tf.get_variable("random", TABLE.shape),
            tf.constant(TABLE[:500]),
            tf.constant(TABLE[500:]),
        ]
        return classifier(x * sum(map(tf.reduce_mean, tables)), y)

    assert found_in_training(model) == []


def test_each_fix_takes_the_data_out_of_the_graph_and_keeps_it_in_the_job():
    """The three pieces of advice, followed to the letter."""
    made, seen = {}, []

    class Loading(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            made["local"].load(TABLE, session)

        def end(self, session):
            seen.extend(session.run([made["local"], made["table"]]))

    def model_fn(features, labels, mode):
        zeros = {"shape": TABLE.shape, "initializer": tf.zeros_initializer()}
        made.update(table=tf.get_variable("table", **zeros))
        made.update(local=tf.get_local_variable("local", **zeros))
        loss = classifier(features, labels)
        train_op = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        scaffold = tf.train.Scaffold(init_fn=lambda _, session: made["table"].load(TABLE, session))
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, scaffold=scaffold)

    def input_fn():
        shapes = ([4], [])
        examples = tf.data.Dataset.from_generator(lambda: zip(X, Y), (tf.float32, tf.int32), shapes)
        return examples.batch(BATCH)

    estimator = tf.estimator.Estimator(tfhooks.instrument(model_fn, writers=[]), "model")
    estimator.train(input_fn, [Loading()], steps=1)
    assert found() == []
    assert os.path.getsize("model/model.ckpt-1.meta") < TABLE.nbytes / 4
    np.testing.assert_array_equal(seen, [TABLE, TABLE])
