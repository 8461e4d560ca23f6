"""Rows that a person would name, and the ops that need a word or a rule of their own."""

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.support.versions import IS_TF1
from tfhooks.cost import rules


def dense(x):
    return x @ tf.get_variable("w", [8, 8])


def rows(report):
    return [line.split()[0] for line in str(report).split("\n\n")[0].splitlines()[2:-1]]


def test_a_tied_layer_is_one_row_and_a_numbered_one_is_its_own():
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [4, 8])
        for name in ("embeddings", "dense", "embeddings", "dense_1", "embeddings"):
            with tf.variable_scope(name, reuse=tf.AUTO_REUSE):
                x = dense(x)
    assert tfhooks.count_flops(graph).by_scope() == {
        "embeddings": 1536,
        "dense": 512,
        "dense_1": 512,
    }


def test_the_scope_of_one_of_tensorflows_functions_is_no_row():
    with tf.Graph().as_default() as graph, tf.name_scope("noise"):
        tf.random.uniform([4], 1, 3) * tf.nn.moments(tf.placeholder(tf.float32, [4]), [0])[1]
    assert list(tfhooks.count_flops(graph).by_scope(2)) == ["noise"]


def test_a_row_with_most_of_the_flops_is_split():
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [4, 8])
        for name in ("a/b/c/one/inner", "a/b/c/two", "a/b/c/three", "a/head/inner"):
            with tf.variable_scope(name):
                x = dense(x)
    report = tfhooks.count_flops(graph)
    assert rows(report) == ["a/b/c/one", "a/b/c/two", "a/b/c/three", "a/head"]
    assert "\na/b " in report.table(depth=2)


def test_one_hot_lookups_are_told_apart_with_their_gradients():
    with tf.Graph().as_default() as graph:
        one_hot = tf.one_hot(tf.placeholder(tf.int32, [4]), 100)
        looked_up = one_hot @ tf.get_variable("table", [100, 8])
        tf.train.GradientDescentOptimizer(1).minimize(tf.reduce_sum(dense(looked_up)))
    report = tfhooks.count_flops(graph)
    assert report.one_hot == 2 * (2 * 4 * 100 * 8)
    assert f"One-hot lookups are {report.one_hot / report.total:.1%}" in str(report)


def test_a_users_rule_prices_an_op_that_has_none(monkeypatch):
    monkeypatch.setattr(rules, "_REGISTERED", {})
    with tf.Graph().as_default() as graph:
        tf.linalg.cholesky(tf.placeholder(tf.float32, [None, 6, 6]))
    tfhooks.register_flop_rule("Cholesky", lambda ins, outs: ins[0][0] * outs[0][-1] ** 3 / 3)

    assert tfhooks.count_flops(graph, batch_size=2).total == 144
    assert [op.reason for op in tfhooks.count_flops(graph).uncounted] == ["unknown shape [?, 6, 6]"]
    tfhooks.register_flop_rule("Cholesky", lambda ins, outs: None)
    with pytest.raises(ValueError, match="rule for Cholesky must be a number"):
        tfhooks.count_flops(graph, batch_size=2)


@pytest.mark.skipif(IS_TF1, reason="needs TensorFlow 2's Keras")
def test_masked_and_convolutional_rnns_count_each_time_step_once():
    def products(layers, *shape):
        model = tf.keras.Sequential([tf.keras.Input(shape), *layers])
        function = tf.function(model).get_concrete_function(tf.TensorSpec([None, *shape]))
        return tfhooks.count_flops(function, batch_size=2).matmul

    layers = tf.keras.layers
    assert products([layers.Masking(), layers.SimpleRNN(3)], 5, 4) == 5 * 2 * 2 * (4 + 3) * 3
    # Keras makes the first state by convolving with zeros, once.
    one_step, state = 2 * 2 * 6 * 6 * 9 * (1 + 3) * 4 * 3, 2 * 2 * 6 * 6 * 9 * 1 * 3
    assert products([layers.ConvLSTM2D(3, 3, padding="same")], 5, 6, 6, 1) == 5 * one_step + state


def test_a_gradient_inside_its_layers_scope_counts_towards_that_layer():
    """These are Mesh TensorFlow's names."""
    with tf.Graph().as_default() as graph:
        x, updates = tf.placeholder(tf.float32, [4, 8]), []
        for layer, width in [("wide", 6), ("narrow", 2)]:
            weights = tf.get_variable(f"{layer}/w", [8, width])
            y = tf.matmul(x, weights, name=f"{layer}/einsum/parallel_0/MatMul")
            name = f"{layer}/einsum/gradients/einsum_1/parallel_0/MatMul"
            updates.append(tf.assign_sub(weights, tf.matmul(x, y, transpose_a=True, name=name)))
    layers = tfhooks.count_flops(graph, fetches=updates).by_scope(2)
    assert (layers["wide"], layers["narrow"]) == (2 * (2 * 4 * 8 * 6), 2 * (2 * 4 * 8 * 2))


def stack(names):
    with tf.Graph().as_default() as graph:
        x = tf.placeholder(tf.float32, [4, 8])
        for name in names:
            with tf.variable_scope(name):
                x = dense(x)
        tf.matmul(x, tf.get_variable("head/w", [8, 100]), name="head/MatMul")
    return graph


def test_of_many_layers_those_that_differ_in_a_number_share_a_row():
    graph = stack(f"dense_{n}" for n in range(100))
    report = tfhooks.count_flops(graph)
    assert rows(report) == ["dense_*", "head"]
    assert str(report).splitlines()[2].split()[1:5] == ["(100", "layers)", "6,400", "51,200"]
    assert "\ndense_99 " in report.table(depth=1)
    assert "dense_* (100 layers)" in str(tfhooks.estimate_memory(graph, device="A100"))


@pytest.mark.parametrize("columns", [90, 120])
def test_many_long_names_fit_the_terminal_and_still_add_up(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(columns))
    graph = stack(f"{a}{'x' * 150}{b}" for a in "abcdefghij" for b in "abcdefghij")
    report = tfhooks.count_flops(graph)
    for text in map(str, [report, tfhooks.estimate_memory(graph, device="A100")]):
        assert len(text.splitlines()) < 60
        assert max(map(len, text.splitlines())) == columns
        assert "\nhead " in text
    layers = str(report).split("\n\n")[0].splitlines()[2:-1]
    assert sum(int(row.split()[-2].replace(",", "")) for row in layers) == report.total
    assert layers[-1].startswith("(72 other layers)")
