import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.simulator import linear
from tests.simulator.linear import BATCH, X, Y, assert_trained, batches, estimator, model
from tests.support.versions import IS_TF1
from tfhooks.testing import simulate_tpu


@pytest.mark.parametrize("cores", [1, 8])
def test_each_core_trains_on_its_share_of_the_batch(tmp_path, cores):
    calls = []
    model_fn = model(lambda loss: {"host_call": linear.collect(calls, loss)})
    with simulate_tpu(cores):
        trained = estimator(tmp_path, model_fn).train(batches, steps=7)
    assert_trained(trained, 7)
    np.testing.assert_allclose(calls, linear.numpy_training(7, cores)[1], rtol=1e-4)


def test_evaluation_and_prediction_cover_every_row(tmp_path):
    rows = 2 * BATCH + 5  # The last batch is padded.

    def rows_to_predict(params):
        return tf.data.Dataset.from_tensor_slices(X[:rows]).batch(params["batch_size"])

    with simulate_tpu(4):
        trained = estimator(tmp_path).train(batches, steps=2)
        results = trained.evaluate(batches, steps=linear.BATCHES)
        guesses = [row["guess"] for row in trained.predict(rows_to_predict)]
    w, _ = linear.numpy_training(2)
    assert results["mse"] == pytest.approx(np.mean((X @ w - Y) ** 2), rel=1e-4)
    np.testing.assert_allclose(guesses, X[:rows] @ w, rtol=1e-4)


@pytest.mark.parametrize(
    ("mode", "rows_of"),
    [
        ("PER_HOST_V2", lambda step: np.arange(BATCH) + step * BATCH),
        ("BROADCAST", lambda step: np.arange(BATCH) + step * BATCH),
        # Each core has a pipeline of its own, and they all start at row 0.
        ("PER_SHARD_V1", lambda step: np.arange(BATCH // 2) + step * BATCH // 2),
    ],
)
def test_every_input_mode_feeds_the_cores(tmp_path, mode, rows_of):
    def input_fn(params):
        if mode == "PER_SHARD_V1":
            return tf.data.make_one_shot_iterator(batches(params)).get_next()
        return batches(params)

    per_host = getattr(tf.estimator.tpu.InputPipelineConfig, mode)
    with simulate_tpu(2):
        trained = estimator(tmp_path, per_host_input_for_training=per_host).train(input_fn, steps=5)
    assert_trained(trained, 5, rows_of=rows_of)


def test_a_model_that_ignores_its_input_still_empties_the_infeed(tmp_path):
    def with_made_up_data(features, labels, mode, params):
        return model()(tf.ones(features.shape), tf.ones(labels.shape), mode, params)

    with simulate_tpu(2):
        trained = estimator(tmp_path, with_made_up_data).train(batches, steps=40)
        assert trained.evaluate(batches, steps=40)["global_step"] == 40


def test_loops_can_be_timed_in_seconds(tmp_path):
    with simulate_tpu(2):
        assert_trained(estimator(tmp_path, loop="1s").train(batches, steps=20), 20)


def test_without_a_cross_shard_optimizer_only_core_0_is_kept(tmp_path):
    def extras(loss):  # With control flow v1, TensorFlow insists on some sum across cores.
        return {"loss": tf.tpu.cross_replica_sum(loss)}

    with simulate_tpu(4):
        trained = estimator(tmp_path, model(extras, cross_shard=False)).train(batches, steps=5)
    assert_trained(trained, 5, rows_of=lambda step: np.arange(BATCH // 4) + step * BATCH)


def test_sums_stay_within_their_groups(tmp_path):
    calls = []

    def extras(loss):
        return {
            "host_call": linear.collect(calls, tf.tpu.cross_replica_sum(loss, [[0, 2], [3, 1]]))
        }

    with simulate_tpu(4):
        estimator(tmp_path, model(extras)).train(batches, steps=4)
    losses = linear.numpy_training(4, cores=4)[1]
    np.testing.assert_allclose(calls, losses + losses[:, [2, 3, 0, 1]], rtol=1e-4)


def test_a_sum_in_a_function_has_its_gradient(tmp_path):
    def model_fn(features, labels, mode, params):
        w = tf.get_variable("w", [3, 1], initializer=tf.zeros_initializer(), use_resource=True)
        mean = tf.function(lambda x: tf.tpu.cross_replica_sum(x) / 2, autograph=False)
        loss = mean(tf.reduce_mean(tf.square(tf.matmul(features, w) - labels)))
        optimizer = tf.tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(linear.RATE))
        train_op = optimizer.minimize(loss, tf.train.get_global_step())
        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)

    with simulate_tpu(2):
        assert_trained(estimator(tmp_path, model_fn).train(batches, steps=5), 5)


@pytest.mark.parametrize("groups", [[[0]], [[0, 1], [2, 3]], [0, 1]])
def test_groups_must_name_each_core_once(tmp_path, groups):
    model_fn = model(lambda loss: {"loss": tf.tpu.cross_replica_sum(loss, groups)})
    with simulate_tpu(2), pytest.raises(ValueError, match="each of the TPU's 2 cores once"):
        estimator(tmp_path, model_fn).train(batches, steps=1)


def test_with_a_seed_each_core_draws_its_own_numbers_and_a_job_repeats(tmp_path):
    def draws(folder):
        calls = []
        model_fn = model(lambda _: {"host_call": linear.collect(calls, tf.random.uniform([]))})
        with simulate_tpu(4):
            estimator(folder, model_fn, run_config={"tf_random_seed": 1}).train(batches, steps=3)
        return calls

    first = draws(tmp_path / "first")
    assert len(np.unique(first)) == 4 * 3
    np.testing.assert_array_equal(first, draws(tmp_path / "second"))


def test_loops_and_conditionals_in_the_model_have_their_gradients(tmp_path):
    def model_fn(features, labels, mode, params):
        w = tf.get_variable("w", [3, 1], initializer=tf.zeros_initializer(), use_resource=True)
        _, guess = tf.while_loop(
            lambda i, total: i < 2,
            lambda i, total: (i + 1, total + tf.matmul(features, w) / 2),
            (0, tf.zeros_like(labels)),
            maximum_iterations=2,
        )
        step = tf.train.get_global_step()
        error = tf.cond(labels[0, 0] > 0, lambda: guess - labels, lambda: labels - guess)
        loss = tf.reduce_mean(tf.square(error))
        optimizer = tf.tpu.CrossShardOptimizer(tf.train.GradientDescentOptimizer(linear.RATE))
        return tf.estimator.tpu.TPUEstimatorSpec(
            mode, loss=loss, train_op=optimizer.minimize(loss, step)
        )

    with simulate_tpu(2):
        assert_trained(estimator(tmp_path, model_fn).train(batches, steps=5), 5)


def test_a_tensor_of_the_device_loop_cannot_be_fetched(tmp_path):
    def extras(loss):
        return {"training_hooks": [tf.train.LoggingTensorHook({"loss": loss}, every_n_iter=1)]}

    with simulate_tpu(2), pytest.raises(ValueError, match=r"not fetchable|graph attribute"):
        estimator(tmp_path, model(extras)).train(batches, steps=1)


def test_an_estimator_can_move_to_a_tpu_of_another_size(tmp_path):
    calls = []
    job = estimator(tmp_path, model(lambda loss: {"host_call": linear.collect(calls, loss)}))
    for cores in (2, 4):
        with simulate_tpu(cores):
            job.train(batches, steps=1)
    assert [len(call) for call in calls] == [2, 4]


def test_a_trained_model_can_be_exported(tmp_path):
    def serving_input():
        rows = tf.placeholder(tf.float32, [None, 3])
        return tf.estimator.export.TensorServingInputReceiver(rows, rows)

    with simulate_tpu(2):
        trained = estimator(tmp_path / "model").train(batches, steps=2)
        folder = trained.export_saved_model(str(tmp_path / "export"), serving_input)
    saved = tf.train.load_variable(f"{folder.decode()}/variables/variables", "w")
    np.testing.assert_allclose(saved, linear.numpy_training(2)[0], rtol=1e-4)


def test_tf_contrib_runs_too(tmp_path):
    if not IS_TF1:
        pytest.skip("TensorFlow 2 has no tf.contrib")
    from tensorflow.contrib import cluster_resolver, tpu

    with simulate_tpu(2):
        resolver = cluster_resolver.TPUClusterResolver("my-tpu")
        config = tpu.RunConfig(cluster=resolver, model_dir=str(tmp_path))
        job = tpu.TPUEstimator(model(), config=config, train_batch_size=BATCH)
        assert_trained(job.train(batches, steps=3), 3)
