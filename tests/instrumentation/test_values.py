"""The values that need no tensor's name, against NumPy."""

import inspect
import os

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

import tfhooks
from tests.instrumentation.stock_model import batches, make_estimator, series, stock_model, train
from tests.support.jobs import ones
from tests.support.regression import BATCH, RATE, Recorder, X, Y, numpy_steps

KERAS_OPTIMIZERS = getattr(tf.keras.optimizers, "legacy", tf.keras.optimizers)


def regression(update):
    """A model_fn whose train op is `update(loss, weights, params)`, and then the step's."""

    def model_fn(features, labels, mode, params):
        weights = tf.get_variable("w", [5], initializer=tf.zeros_initializer(), use_resource=True)
        loss = tf.reduce_mean(tf.square(tf.reduce_sum(features * weights, axis=1) - labels))
        if params.get("use_tpu"):
            tf.tpu.cross_replica_sum(loss)  # TPUEstimator refuses a graph with no such op.
        with tf.control_dependencies([tf.group(update(loss, weights, params))]):
            train_op = tf.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    return model_fn


def watched(path, folder, model_fn, steps=4, **options):
    records = Recorder()
    train(
        path,
        folder,
        tfhooks.instrument(model_fn, every_n_steps=1, writers=records, **options),
        steps,
    )
    return records


def schedule():
    return RATE / (1 + tf.cast(tf.train.get_global_step(), tf.float32))


def shared(optimizer, params):
    return tf.tpu.CrossShardOptimizer(optimizer) if params.get("use_tpu") else optimizer


class LikeBerts(tf.train.Optimizer):
    def __init__(self, learning_rate):
        super().__init__(False, "LikeBerts")
        self.learning_rate = learning_rate

    def apply_gradients(self, pairs, global_step=None, name=None):
        return tf.group([v.assign(v - self.learning_rate * g) for g, v in pairs])


UPDATES = {
    "stock": lambda loss, w, params: shared(tf.train.AdamOptimizer(schedule()), params).minimize(
        loss
    ),
    "own class": lambda loss, w, params: shared(LikeBerts(schedule()), params).minimize(loss),
    "no class": lambda loss, w, params: w.assign_sub(schedule() * tf.gradients(loss, w)[0]),
    "Keras": lambda loss, w, params: KERAS_OPTIMIZERS.SGD(schedule()).get_updates(loss, [w]),
}


@pytest.mark.parametrize("path", ["plain", 2])
@pytest.mark.parametrize("kind", UPDATES)
def test_the_learning_rate_is_the_one_that_the_step_used(kind, path, tmp_path):
    records = watched(path, tmp_path, regression(UPDATES[kind]))
    assert series(records, "learning_rate") == pytest.approx({n: RATE / n for n in (1, 2, 3, 4)})


def test_each_optimizer_has_a_key_and_none_displaces_the_users(tmp_path):
    def update(loss, weights, params):
        tf.constant(7.0, name="mine")
        return [tf.train.GradientDescentOptimizer(rate).minimize(loss) for rate in (0.02, 0.03)]

    records = watched("plain", tmp_path, regression(update), 1, scalars={"learning_rate": "mine"})
    rates = {name: value for name, value in records[0][1].items() if "learning_rate" in name}
    assert rates == pytest.approx(
        {"learning_rate": 7, "tfhooks/learning_rate": 0.02, "learning_rate_1": 0.03}
    )


def test_mirrored_replicas_have_one_learning_rate(tmp_path):
    def model_fn(features, mode):
        weight = tf.get_variable("w", [])
        loss = tf.square(weight - features[0])
        optimizer = KERAS_OPTIMIZERS.SGD(0.25)
        optimizer.iterations = tf.train.get_global_step()
        train_op = optimizer.apply_gradients(zip(tf.gradients(loss, weight), [weight]))
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    with tf.Graph().as_default():
        strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    two_cpus = tf.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True)
    config = tf.estimator.RunConfig(
        str(tmp_path), train_distribute=strategy, session_config=two_cpus
    )
    tf.estimator.Estimator(tfhooks.instrument(model_fn), config=config).train(ones, steps=2)
    [(_, values)] = tfhooks.read_records(tmp_path)
    assert {name: values[name] for name in values if "learning" in name} == {"learning_rate": 0.25}


def norms(steps, clip=np.inf):
    weights, found = np.zeros(5), {}
    for step in range(steps):
        gradient = 2 * X[step].T @ (X[step] @ weights - Y[step]) / BATCH
        found[step + 1] = np.linalg.norm(gradient)
        weights -= RATE * gradient * min(1, clip / found[step + 1])
    return found


@pytest.mark.parametrize("path", ["plain", 4])
def test_the_gradient_norm_is_the_whole_batchs_before_clipping(path, tmp_path):
    def update(loss, weights, params):
        [gradient] = tf.gradients(1024 * loss, [weights])  # As for mixed precision.
        if params.get("use_tpu"):
            gradient = tf.tpu.cross_replica_sum(gradient) / path
        return weights.assign_sub(RATE * tf.clip_by_norm(gradient / 1024, 0.5))

    records = watched(path, tmp_path, regression(update), grad_norm=True)
    assert series(records, "grad_norm") == pytest.approx(norms(4, clip=0.5), rel=1e-4)


def test_the_gradient_norm_undoes_the_scale_of_a_cross_shard_optimizer(tmp_path):
    records = watched(4, tmp_path, stock_model(), grad_norm=True)
    assert series(records, "grad_norm") == pytest.approx(norms(4), rel=1e-4)


def twice(loss, weights):
    first, second = (tf.gradients(loss, [weights])[0] for _ in range(2))
    return (first + second) / 2


def with_a_penalty(loss, weights):
    [inner] = tf.gradients(loss, [weights])
    return tf.gradients(loss + 0 * tf.reduce_sum(inner**2), [weights])[0]


def another_loss_scaled(loss, weights):
    scale = tf.get_variable("scale", initializer=128.0, trainable=False, use_resource=True)
    return tf.gradients((loss + 1) * scale, [weights])[0] * (1 / scale)


@pytest.mark.parametrize("gradient", [twice, with_a_penalty, another_loss_scaled])
def test_the_norm_is_of_the_gradient_that_is_applied(gradient, tmp_path):
    model_fn = regression(lambda loss, w, _: w.assign_sub(RATE * gradient(loss, w)))
    records = watched("plain", tmp_path, model_fn, grad_norm=True)
    assert series(records, "grad_norm") == pytest.approx(norms(4), rel=1e-4)


def in_float16(loss):
    """Its gradient overflows once it is scaled by 2**16."""
    return tf.cast(tf.cast(loss, tf.float16), tf.float32)


def test_steps_that_loss_scaling_skips_have_no_norm_and_trip_no_guard(tmp_path):
    def update(loss, weights, params):
        scale = tf.train.experimental.DynamicLossScale(2**17)
        optimizer = tf.train.GradientDescentOptimizer(RATE)
        scaled = tf.train.experimental.MixedPrecisionLossScaleOptimizer(optimizer, scale)
        return scaled.minimize(in_float16(loss))

    records = watched("plain", tmp_path, regression(update), 3, grad_norm=True, nan_guard=True)
    first = np.linalg.norm(2 * X[2].T @ Y[2] / BATCH)  # The weights are still 0.
    assert series(records, "grad_norm") == pytest.approx({3: first}, rel=1e-4)


def test_an_overflow_that_is_applied_trips_the_guard(tmp_path):
    def update(loss, weights, params):
        [gradient], _ = tf.clip_by_global_norm(tf.gradients(in_float16(loss) * 2**17, [weights]), 1)
        return weights.assign_sub(gradient)

    with pytest.raises(tfhooks.NonFiniteError, match=r'"grad_norm" is (inf|nan) at step 1'):
        watched("plain", tmp_path, regression(update), grad_norm=True, nan_guard=True)


def test_keras_optimizer_beside_another_has_its_key_and_their_norm_is_left_out(tmp_path, log):
    def update(loss, weights, params):
        first = tf.train.GradientDescentOptimizer(0.02).minimize(loss)
        return [first, *KERAS_OPTIMIZERS.SGD(0.03).get_updates(loss**2, [weights])]

    records = watched("plain", tmp_path, regression(update), 1, grad_norm=True)
    assert series(records, "learning_rate_1") == pytest.approx({1: 0.03})
    assert series(records, "grad_norm") == {}
    assert [line for line in log if "the gradients of several losses" in line]


def test_without_gradients_the_norm_is_left_out_with_a_warning(tmp_path, log):
    records = watched("plain", tmp_path, regression(lambda *_: tf.no_op()), 1, grad_norm=True)
    assert series(records, "grad_norm") == {}
    assert [line for line in log if "grad_norm is left out" in line]


@pytest.mark.parametrize("path", ["plain", 4])
def test_tokens_and_padding_cover_all_cores(path, tmp_path):
    def model_fn(features, labels, mode, params):
        return stock_model()(features["x"], labels, mode, params)

    def input_fn(params):
        return batches(params).map(lambda x, y: ({"x": x, "ids": tf.cast(x > 0.5, tf.int32)}, y))

    records = Recorder()
    model_fn = tfhooks.instrument(model_fn, every_n_steps=1, writers=records, tokens="ids")
    with tfhooks.testing.simulate_tpu(4):
        make_estimator(path, tmp_path, model_fn).train(input_fn, steps=3)
        wrong = make_estimator(path, tmp_path, tfhooks.instrument(stock_model(), tokens="idz"))
        with pytest.raises(ValueError, match=r'"idz" is not a dense, .* these: features, labels\.'):
            wrong.train(batches, steps=1)

    tokens = (X > 0.5).sum(axis=(1, 2))
    padding = {step: 1 - tokens[step - 1] / X[0].size for step in (1, 2, 3)}
    assert series(records, "padding") == pytest.approx(padding)
    rate = series(records, "steps_per_sec")[3]
    assert series(records, "tokens_per_sec")[3] == pytest.approx(tokens[2] * rate)


@pytest.mark.parametrize("path", ["plain", 2])
def test_a_line_stands_for_its_last_scalar_on_every_device(path, tmp_path):
    def extras(model):
        model.unnamed = (
            tf.reduce_mean(model.errors) + 1  # A statement may span lines.
        ) * 2

    line = f"{os.path.basename(__file__)}:{inspect.getsourcelines(extras)[1] + 2}"
    records = watched(path, tmp_path, stock_model(extras), 3, scalars={"x": line})
    expected = {step: (each.errors.mean() + 1) * 2 for step, each in numpy_steps(3).items()}
    assert series(records, "x") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("stock_model.py:1", r"(?s)makes no scalar.*stock_model.py:\d+: loss = "),
        ("stok_model.py:1", r"These files do: .*stock_model.py"),
    ],
)
def test_a_wrong_line_lists_the_right_ones(line, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        watched("plain", tmp_path, stock_model(), scalars={"x": line})


def test_a_keras_models_metrics_are_exact_for_each_window(tmp_path, sources):
    keras, records = tf.keras, Recorder()
    with tf.Graph().as_default():
        layer = keras.layers.Dense(1, "sigmoid", kernel_initializer="ones", input_shape=[5])
        model = keras.Sequential([layer])
        metrics = [keras.metrics.BinaryAccuracy("right"), keras.metrics.Recall(name="found")]
        model.compile(KERAS_OPTIMIZERS.SGD(0.0), "mse", [*metrics, keras.metrics.AUC(name="auc")])
        own = keras.estimator.model_to_estimator(model, model_dir=str(tmp_path / "keras"))
    model_fn = tfhooks.instrument(own.model_fn, every_n_steps=2, writers=records)
    tf.estimator.Estimator(model_fn, str(tmp_path / "model")).train(
        lambda: batches({}).map(lambda x, y: (x, tf.cast(y[:, None] > 0, tf.float32))), steps=4
    )

    guesses, labels = X[2:4].sum(axis=2) > 0, Y[2:4] > 0
    assert series(records, "right")[4] == pytest.approx(np.mean(guesses == labels))
    assert series(records, "found")[4] == pytest.approx(np.mean(guesses[labels]))
    assert 'The metric "auc" is not a ratio of sums, so it is left out.' in sources


@pytest.mark.parametrize("path", ["cpu", 2])
def test_the_scalars_of_a_scripts_own_host_call_are_reported(path, tmp_path):
    def write(step, bias):
        summary = tf2.summary
        with summary.create_file_writer(str(tmp_path / "own")).as_default():
            with summary.record_if(True):
                summary.scalar("bias", tf.reduce_mean(bias), step=step[0])
                summary.scalar("doubled", 2 * bias[0], step=step[0])
            return tf.summary.all_v2_summary_ops()

    def extras(model):
        tensors = [tf.train.get_global_step(), model.bias]
        return {"host_call": (write, [tf.reshape(each, [1]) for each in tensors])}

    records = watched(path, tmp_path, stock_model(extras, tpu_spec=True), 3)
    expected = {step: each.errors.mean() for step, each in numpy_steps(3).items()}
    assert series(records, "bias") == pytest.approx(expected, rel=1e-4)
    assert series(records, "doubled") == {}  # Only the host knows it.


def test_a_device_and_an_epochs_length_give_mfu_and_epochs(tmp_path):
    records = watched("plain", tmp_path, stock_model(), device="v3-8", steps_per_epoch=2)
    assert series(records, "epoch")[4] == 2
    assert series(records, "mfu")[4] == pytest.approx(series(records, "flops_per_sec")[4] / 492e12)


def test_every_evaluation_is_a_record_at_its_checkpoints_step(tmp_path):
    records = Recorder()
    estimator = train("plain", tmp_path, tfhooks.instrument(stock_model(), writers=records), 3)
    results = [estimator.evaluate(batches, steps=n, name=name) for n, name in [(1, None), (2, "b")]]

    assert records[-2:] == [
        (3, {"eval/loss": results[0]["loss"], "eval/examples": 24}),
        (3, {"eval/b/loss": results[1]["loss"], "eval/b/examples": 48}),
    ]
    assert tfhooks.read_records(tmp_path)[-1].values["eval/b/loss"] == results[1]["loss"]
