"""A linear regression that runs on every path, and the same training in NumPy."""

import contextlib
import functools
from types import SimpleNamespace

import numpy as np
import tensorflow.compat.v1 as tf

import tfhooks

BATCH, BATCHES, RATE = 24, 10, 0.01
_random = np.random.RandomState(3)
X = _random.randn(BATCHES, BATCH, 5).astype("float32")
Y = (X @ _random.randn(5) + 0.3 * _random.randn(BATCHES, BATCH)).astype("float32")

# "plain" is an Estimator, "cpu" a TPUEstimator with use_tpu=False, a number that many cores.
PATHS = ["plain", "cpu", 4]


class Recorder(list):
    """A writer that keeps its records."""

    def __call__(self, step, values):
        self.append((step, values))

    @property
    def steps(self):
        return [step for step, _ in self]

    def column(self, name):
        return [values[name] for _, values in self if name in values]


@functools.lru_cache(maxsize=None)
def numpy_steps(steps):
    """For each step from 1 on, the batch's labels, guesses and errors, and the weights after."""
    weights, history = np.zeros(5), {}
    for step in range(1, steps + 1):
        x, y = X[(step - 1) % BATCHES], Y[(step - 1) % BATCHES]
        guesses = x @ weights
        weights = weights - RATE * 2 * x.T @ (guesses - y) / BATCH
        history[step] = SimpleNamespace(
            labels=y,
            guesses=guesses,
            errors=guesses - y,
            loss=np.mean((guesses - y) ** 2),
            weights=weights,
        )
    return history


def windows(steps, record_steps, start=0):
    """NumPy's steps, in a list for each record."""
    history = numpy_steps(steps)
    bounds = zip([start, *record_steps], record_steps)
    return [[history[step] for step in range(low + 1, high + 1)] for low, high in bounds]


class Job:
    """`watch(model)` returns the hooks, and may add values to `model.metrics`.

    It may also replace `model.train_op`, `model.loss` or `model.host_call`.
    """

    def __init__(self, path, model_dir, watch, *, loop=3, builder=None, tpu_config=None, **config):
        self._path, self._watch, self._builder = path, watch, builder or {}
        config = {"model_dir": str(model_dir), "log_step_count_steps": None, **config}
        if path == "plain":
            run_config = tf.estimator.RunConfig(**config)
            self.estimator = tf.estimator.Estimator(self._model_fn, config=run_config)
            return
        tpu = tf.estimator.tpu
        self.estimator = tpu.TPUEstimator(
            self._model_fn,
            config=tpu.RunConfig(tpu_config=tpu.TPUConfig(loop, **tpu_config or {}), **config),
            use_tpu=path != "cpu",
            eval_on_tpu=path != "cpu",
            train_batch_size=BATCH,
            eval_batch_size=BATCH,
        )

    def train(self, steps, **options):
        done = self.step if self.estimator.latest_checkpoint() else 0
        with self._device():
            self.estimator.train(batches_from(done), steps=steps, **options)
        return self

    def evaluate(self, steps=BATCHES, **options):
        with self._device():
            return self.estimator.evaluate(batches_from(0), steps=steps, **options)

    @property
    def step(self):
        return int(self.estimator.get_variable_value("global_step"))

    def _device(self):
        if isinstance(self._path, int):
            return tfhooks.testing.simulate_tpu(self._path)
        return contextlib.nullcontext()

    def _model_fn(self, features, labels, mode, params):
        training = mode == tf.estimator.ModeKeys.TRAIN
        weights = tf.get_variable("w", [5], initializer=tf.zeros_initializer(), use_resource=True)
        guesses = tf.reduce_sum(features * weights, axis=1)
        model = SimpleNamespace(
            metrics=tfhooks.HostCallBuilder(**self._builder),
            training=training,
            weights=weights,
            labels=labels,
            guesses=guesses,
            errors=guesses - labels,
            loss=tf.reduce_mean(tf.square(guesses - labels), name="mse"),
            train_op=None,
            host_call=lambda built: built,
        )
        if training:
            optimizer = tf.train.GradientDescentOptimizer(RATE)
            if isinstance(self._path, int):
                optimizer = tf.tpu.CrossShardOptimizer(optimizer)
            model.train_op = optimizer.minimize(model.loss, tf.train.get_global_step())
        hooks = self._watch(model)
        host_call = model.host_call(model.metrics.build(model.train_op))
        spec = {"loss": model.loss, "train_op": model.train_op}
        spec["training_hooks" if training else "evaluation_hooks"] = hooks
        if self._path == "plain":
            return tf.estimator.EstimatorSpec(mode, **spec)
        return tf.estimator.tpu.TPUEstimatorSpec(mode, host_call=host_call, **spec)


def batches_from(step):
    def input_fn(params):
        examples = tf.data.Dataset.from_tensor_slices((X.reshape(-1, 5), Y.reshape(-1))).repeat()
        examples = examples.skip(step % BATCHES * BATCH)
        return examples.batch(params.get("batch_size", BATCH), drop_remainder=True)

    return input_fn


def log_loss(writers, **options):
    """A `watch` that logs the loss."""

    def watch(model):
        model.metrics.scalar("loss", model.loss)
        return [tfhooks.LoggingHook(model.metrics, writers=writers, **options)]

    return watch


def start_at(model_dir, step):
    """Leaves a checkpoint of the untrained model at this global step."""
    with tf.Graph().as_default(), tf.Session() as session:
        variables = {
            "w": tf.Variable(tf.zeros(5)),
            "global_step": tf.Variable(step, dtype=tf.int64),
        }
        session.run(tf.global_variables_initializer())
        tf.train.Saver(variables).save(session, f"{model_dir}/model.ckpt", global_step=step)


def sliced_broadcast():
    """A `tpu_config` with which one host reads the batch, and each core gets a slice of it."""
    inputs = tf.estimator.tpu.InputPipelineConfig
    return {
        "per_host_input_for_training": inputs.BROADCAST,
        "eval_training_input_configuration": inputs.SLICED,
    }
