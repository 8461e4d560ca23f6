"""Every feature takes the same ops for updates."""

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.instrumentation.stock_model import series, stock_model, train
from tests.support.regression import Recorder
from tfhooks.compat.graphs import op_signature
from tfhooks.graph.updates import is_update, trains


def test_updates_are_the_ops_with_such_a_name_that_take_a_variable_in_tensorflows_registry():
    def takes_a_variable(op_type):
        first = op_signature(op_type).input_arg[0]
        return first.is_ref or first.type == tf.resource.as_datatype_enum

    words = ("Apply", "Assign", "CountUpTo", "Scatter")
    named = [name for name in dir(tf.raw_ops) if any(word in name for word in words)]
    expected = [name for name in named if takes_a_variable(name) and "TensorArray" not in name]
    assert len(expected) > 80
    assert list(filter(is_update, dir(tf.raw_ops))) == expected


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_run_trains_if_it_counts_the_global_step_up_and_not_another_variable(use_resource):
    with tf.Graph().as_default(), tf.variable_scope("", use_resource=use_resource):
        step = tf.train.get_or_create_global_step()
        other = tf.get_variable("other", initializer=0)
        assert (trains(step.count_up_to(9)), trains(other.count_up_to(9))) == (True, False)


def test_the_result_of_scatter_nd_takes_memory():
    with tf.Graph().as_default() as graph:
        tf.reduce_sum(tf.scatter_nd([[0]], tf.placeholder(tf.float32, [1]), [2**20]))
    assert tfhooks.estimate_memory(graph, device="A100").memory["activations"] >= 4 * 2**20


def product_and_gradient():
    weights = tf.get_variable("w", [30, 20], use_resource=True)
    return tf.reduce_sum(tf.placeholder(tf.float32, [4, 30]) @ weights), weights


def test_an_assignment_to_a_slice_makes_a_step_of_training():
    with tf.Graph().as_default() as graph:
        loss, weights = product_and_gradient()
        weights[:].assign(weights - tf.gradients(loss, weights)[0])
        tf.matmul(weights, weights, transpose_a=True, name="never_run")
    assert tfhooks.count_flops(graph).matmul == 2 * (2 * 4 * 30 * 20)


def test_a_step_includes_the_gradients_that_go_to_an_accumulator():
    with tf.Graph().as_default() as graph:
        optimizer = tf.train.SyncReplicasOptimizer(tf.train.GradientDescentOptimizer(1), 2)
        optimizer.minimize(product_and_gradient()[0], tf.train.get_or_create_global_step())
        optimizer.ready_for_local_init_op.mark_used()  # Or TensorFlow logs that it is unused.
    assert tfhooks.count_flops(graph).matmul == 2 * (2 * 4 * 30 * 20)


def test_a_logged_value_that_needs_an_update_does_not_run_it_at_every_step(tmp_path):
    def extras(model):
        logged = tf.get_variable("times_logged", initializer=0.0, use_resource=True)
        update = tf.raw_ops.ResourceApplyGradientDescent(var=logged.handle, alpha=1.0, delta=-1.0)
        with tf.control_dependencies([update]):
            hook = tf.train.LoggingTensorHook({"one": tf.identity(1.0)}, every_n_iter=5)
        return {"training_hooks": [hook]}

    records = Recorder()
    model_fn = tfhooks.instrument(stock_model(extras), writers=records)
    estimator = train("plain", str(tmp_path), model_fn, 10)
    assert estimator.get_variable_value("times_logged") == len(series(records, "one")) < 10
