import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tests.profiling import models
from tests.support.versions import IS_TF1
from tfhooks import count_estimator_flops, count_flops
from tfhooks.testing import simulate_tpu

needs_tf2 = pytest.mark.skipif(IS_TF1, reason="needs eager execution")
BATCH = 16
# Three products for the second layer. The first needs no gradient for its input.
MATMUL = BATCH * (2 * 2 * 10 * 20 + 3 * 2 * 20 * 5)


def input_fn(params):
    examples = tf.data.Dataset.from_tensors(np.ones(10, np.float32)).repeat().map(tf.tanh)
    return examples.batch(params["batch_size"], drop_remainder=params.get("static", True))


def model_fn(features, mode, params):
    with tf.variable_scope("hidden"):
        hidden = tf.nn.relu(features @ tf.get_variable("w", [10, 20]))
    with tf.variable_scope("logits"):
        logits = hidden @ tf.get_variable("w", [20, 5])
    tf.matmul(logits, logits, transpose_b=True, name="only_for_predictions")
    loss = tf.reduce_mean(tf.square(logits))
    optimizer = tf.train.AdamOptimizer()
    if "context" in params and params["use_tpu"]:
        optimizer = tf.tpu.CrossShardOptimizer(optimizer)
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    if "context" not in params:
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)
    host_call = (lambda x: [tf.matmul(x, x, transpose_a=True)], [logits])
    return tf.estimator.tpu.TPUEstimatorSpec(
        mode, loss=loss, train_op=train_op, host_call=host_call
    )


def tpu_estimator(model_dir, use_tpu, model_fn=model_fn):
    config = tf.estimator.tpu.RunConfig(
        model_dir=str(model_dir), tpu_config=tf.estimator.tpu.TPUConfig(iterations_per_loop=7)
    )
    return tf.estimator.tpu.TPUEstimator(
        model_fn, config=config, use_tpu=use_tpu, train_batch_size=BATCH
    )


class CountInBegin(tf.train.SessionRunHook):
    def begin(self):
        self.report = count_flops(tf.get_default_graph(), batch_size=BATCH)


@pytest.mark.parametrize("static", [True, False])
def test_an_estimator_is_counted_without_a_trace_of_it(tmp_path, static):
    params = {"batch_size": BATCH, "static": static}
    estimator = tf.estimator.Estimator(model_fn, str(tmp_path / "model"), params=params)
    report = count_estimator_flops(estimator, input_fn)
    assert (report.matmul, report.parameters, report.uncounted) == (MATMUL, 300, [])
    assert list(tmp_path.iterdir()) == []

    hook = CountInBegin()
    estimator.train(input_fn, steps=2, hooks=[hook])
    assert estimator.get_variable_value("global_step") == 2
    assert (hook.report.total, hook.report.uncounted) == (report.total, [])


def test_a_pipeline_with_two_batch_sizes_is_not_guessed_at(tmp_path):
    def rebatched():
        return input_fn({"batch_size": 100}).unbatch().batch(BATCH)

    estimator = tf.estimator.Estimator(model_fn, str(tmp_path))
    assert "MatMul" in {op.type for op in count_estimator_flops(estimator, rebatched).uncounted}
    assert count_estimator_flops(estimator, rebatched, batch_size=BATCH).matmul == MATMUL


@pytest.mark.parametrize(("use_tpu", "cores"), [(False, None), (True, None), (True, 2)])
def test_a_tpu_estimator_counts_one_step_over_all_cores(tmp_path, use_tpu, cores):
    with simulate_tpu(cores) if cores else contextlib.nullcontext():
        report = count_estimator_flops(tpu_estimator(tmp_path / "model", use_tpu), input_fn)
    assert (report.matmul, report.parameters, report.uncounted) == (MATMUL, 300, [])
    assert list(report.by_scope(1))[:2] == ["hidden", "logits"]
    assert list(tmp_path.iterdir()) == []
    # Each core sums and applies every gradient.
    assert report.optimizer // 300 == ((cores or 8) * 13 if use_tpu else 12)


def test_a_tpu_job_is_counted_from_a_hook_and_then_trains(tmp_path):
    hook = CountInBegin()
    with simulate_tpu(2):
        estimator = tpu_estimator(tmp_path, use_tpu=True)
        report = count_estimator_flops(estimator, input_fn)
        estimator.train(input_fn, steps=7, hooks=[hook])
    assert (hook.report.matmul, hook.report.total) == (MATMUL, report.total)


def test_einsums_and_loops_inside_the_tpu_loop(tmp_path):
    def encoder_fn(features, mode, params):
        x = tf.gather(models.weights("embedding", 50, 16), tf.cast(features, tf.int32))
        x = models.stack("encoder", x, None, 1, 2, 32, einsum=True)
        w = models.weights("w", 16, 16)
        _, x = tf.while_loop(
            lambda *_: True,
            lambda i, x: (i + 1, tf.einsum("bli,io->blo", x, w)),
            (0, x),
            maximum_iterations=3,
        )
        loss = tf.reduce_mean(x)
        optimizer = tf.tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(0.1))
        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    report = count_estimator_flops(tpu_estimator(tmp_path, True, encoder_fn), input_fn)
    assert report.matmul == 3 * BATCH * (models.encoder_flops(10, 1, 16, 32) + 3 * 2 * 10 * 16 * 16)


def test_mirrored_replicas_share_the_global_batch(tmp_path):
    with tf.Graph().as_default():
        strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    config = tf.estimator.RunConfig(
        str(tmp_path),
        train_distribute=strategy,
        session_config=tf.ConfigProto(device_count={"CPU": 2}),
    )
    params = {"batch_size": BATCH // 2, "static": False}
    estimator = tf.estimator.Estimator(model_fn, config=config, params=params)
    for batch_size in (None, BATCH):
        report = count_estimator_flops(estimator, input_fn, batch_size=batch_size)
        assert (report.matmul, report.parameters, report.uncounted) == (MATMUL, 300, [])

    hook = CountInBegin()
    estimator.train(input_fn, steps=1, hooks=[hook])
    assert (hook.report.matmul, hook.report.total) == (MATMUL, report.total)


def test_only_an_estimator_will_do():
    with pytest.raises(TypeError, match="must be an Estimator, not a function"):
        count_estimator_flops(model_fn, input_fn)


@needs_tf2
def test_a_keras_model_and_its_training_step():
    keras = tf2.keras
    layers = [keras.layers.Dense(20, "relu", name="hidden"), keras.layers.Dense(5, name="logits")]
    model = keras.Sequential([keras.Input([10]), *layers], name="model")
    optimizer = keras.optimizers.Adam()

    def train_step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x)))
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        return loss

    spec = tf.TensorSpec([None, 10])
    forward = count_flops(tf.function(model).get_concrete_function(spec), batch_size=BATCH)
    assert forward.by_scope(2) == {
        "model/hidden": BATCH * (2 * 10 * 20 + 20 + 20),
        "model/logits": BATCH * (2 * 20 * 5 + 5),
    }
    step = count_flops(tf.function(train_step).get_concrete_function(spec), batch_size=BATCH)
    assert (step.matmul, step.parameters, step.uncounted) == (MATMUL, model.count_params(), [])
    assert step.forward == forward.total + 2 * BATCH * 5
    assert step.by_scope(2)["model/logits"] == 3 * 2 * BATCH * 20 * 5 + 2 * BATCH * 5
    assert 10 < step.optimizer / step.parameters < 16


@needs_tf2
def test_a_keras_layer_has_one_row_for_its_weights_and_both_passes():
    keras = tf2.keras
    layers = [keras.layers.LSTM(5, name="lstm"), keras.layers.Dense(3, name="out")]
    model = keras.Sequential([keras.Input([7, 6]), *layers], name="model")

    def gradients(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return y, tape.gradient(y, [x, *model.trainable_variables])

    step = tf.function(gradients, autograph=False).get_concrete_function(tf.zeros([BATCH, 7, 6]))
    report = count_flops(step)
    lstm, out = (3 * 2 * BATCH * size for size in (7 * 4 * 5 * (6 + 5), 5 * 3))
    assert (report.matmul, report.uncounted) == (lstm + out, [])
    assert report.parameters_by_scope(2) == {"model/lstm": 4 * 5 * 12, "model/out": 3 * 6}
    assert report.by_scope(9)["model/out"] == out + 2 * BATCH * 3
    assert report.by_scope(2)["model/lstm"] > lstm
    assert all("model/lstm/model" not in layer for layer in report.by_scope(9))


@needs_tf2
def test_autographs_loops():
    @tf.function
    def power(x):
        for _ in tf.range(6):
            x = x @ x
        return x

    assert count_flops(power.get_concrete_function(tf.ones([4, 4]))).matmul == 6 * 2 * 4**3
