"""A small model, with one cause of a NaN after another planted in it.

Each cause has "# here" on the line to blame. `p` is 1, but 0 for one example at one step.
"""

import inspect
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tensorflow.compat.v1 as tf

import tfhooks

BATCH, STEP, EXAMPLE = 8, 3, 5
CAUSES = {}


def cause(phase, op, *, example=EXAMPLE, fix=""):
    def register(plant):
        lines, first = inspect.getsourcelines(plant)
        marked = [number for number, text in enumerate(lines, first) if "# here" in text]
        place = f"{__file__}:{marked[0]}" if marked else None
        expected = {"phase": phase, "op": op, "example": example, "place": place, "step": STEP}
        CAUSES[plant.__name__] = SimpleNamespace(plant=plant, expected=expected, fix=fix)
        return plant

    return register


@cause("input", None, fix="input_fn")
def feature(m):
    return m.h * m.features["nan"]


@cause("input", None, fix="input_fn")
def label(m):
    return m.h * m.labels


@cause("forward", "Log", fix="above 0")
def log_of_0(m):
    innocent = tf.log(tf.sigmoid(m.h))
    logs = tf.log(m.p * tf.exp(m.h))  # here
    return innocent + (1 - m.p) * logs


@cause("forward", "RealDiv", fix="divide_no_nan")
def zero_by_zero(m):
    return m.h * m.p / m.p  # here


@cause("forward", "Pow", fix="negative")
def negative_base(m):
    return m.h * tf.pow(2 * m.p - 1, 0.3)  # here


@cause("forward", "Exp", fix="logsumexp")
def overflow_in_exp(m):
    e = tf.exp(m.h + 200 * (1 - m.p))  # here
    return e / (1 + e)


@cause("forward", "Mul")
def overflow_in_a_product(m):
    large = 1 + 1e25 * (1 - m.p)
    product = large * (large + m.h)  # here
    return tf.sin(product)


@cause("forward", "Log", example=None)
def in_map_fn(m):
    def body(row):
        return tf.log(row)  # here

    return m.h * tf.map_fn(body, m.p, back_prop=False)


@cause("forward", "Sqrt", example=None)
def in_a_loop(m):
    def body(i, x):
        x = tf.log(x * x + 3.0)  # It is not finite either, but only in the turn after.
        root = tf.sqrt(x - tf.cast(i, tf.float32) * 9 * (1 - m.p))  # here
        return i + 1, root

    return tf.while_loop(lambda i, _: i < 3, body, (0, m.h), maximum_iterations=3)[1]


@cause("forward", "Rsqrt", example=None)
def in_a_conditional(m):
    def taken():
        return m.h * tf.rsqrt(m.p)  # here

    return tf.cond(tf.reduce_sum(m.p) > 0, taken, lambda: tf.log(m.h - 100))


@cause("forward", "Log")
def in_a_keras_layer(m):
    class Logarithm(tf.keras.layers.Layer):
        def call(self, inputs):
            return tf.log(inputs)  # here

    return m.h * Logarithm()(m.p)


@cause("forward", "RealDiv")
def beside_harmless_infinities(m):
    mask = tf.log(tf.stack([m.p * 0 + 1, m.p * 0], axis=1)) + np.float32([0, -np.inf])
    ratio = m.h / m.p  # here
    return tf.nn.softmax(tf.stack([ratio, m.h], axis=1) + mask)[:, 0]


@cause("forward", "Softmax", fix="-1e9")
def a_row_that_is_all_masked(m):
    mask = tf.where(tf.stack([m.p, m.p * 0], axis=1) > 0, m.pair * 0, m.pair * 0 - np.inf)
    return tf.nn.softmax(m.pair + mask)[:, 0]  # here


@cause("backward", "Sqrt", fix="1e-12")
def norm_at_0(m):
    squares = tf.square(m.pair * m.p[:, None])  # The newest tf.norm guards against this itself.
    return tf.sqrt(tf.reduce_sum(squares, axis=1))  # here


@cause("backward", "Log", fix="another tf.where")
def the_branch_not_taken(m):
    x = m.p * tf.exp(m.h)
    logs = tf.log(x)  # here
    return tf.where(x > 0, logs, x)


@cause("backward", "Sqrt", example=None)
def gradient_in_a_loop(m):
    def body(row):
        return tf.sqrt(row)  # here

    return tf.map_fn(body, m.p * tf.exp(m.h))


@cause("backward", "Sqrt")
def gradient_from_a_tape(m):
    with tf.GradientTape() as tape:
        innocent = tf.sqrt(tf.exp(m.w))
        roots = tf.sqrt(m.p * innocent[0])  # here
        m.loss = tf.reduce_mean(roots)
    m.train_op = m.apply(tape.gradient(m.loss, m.w))


@cause("update", "RealDiv", example=None)
def arithmetic_of_a_written_update(m):
    m.loss = tf.reduce_mean(m.h) * m.all_p
    gradient = m.shared(tf.gradients(m.loss, m.w)[0])
    direction = gradient / tf.abs(gradient)  # here
    m.train_op = tf.group(m.w.assign(m.w - 0.01 * direction), m.step.assign_add(1))


@cause("update", "ResourceApplyAdam", example=None, fix="epsilon")
def arithmetic_of_adam(m):
    m.loss = tf.reduce_mean(m.h) * m.all_p
    gradient = m.shared(tf.gradients(m.loss, m.w)[0])
    adam = tf.train.AdamOptimizer(0.01, beta1=0.0, beta2=0.0, epsilon=0.0)
    m.train_op = adam.apply_gradients([(gradient, m.w)], m.step)  # here


def input_fn(params):
    p = np.ones([STEP + 3, BATCH], "float32")
    p[STEP - 1, EXAMPLE] = 0
    x = np.random.RandomState(0).rand(p.size, 2).astype("float32")
    p = p.ravel()
    features = {"x": x, "p": p, "nan": np.where(p, p, np.nan).astype("float32")}
    examples = tf.data.Dataset.from_tensor_slices((features, np.where(p, p, np.inf).astype("f")))
    return examples.repeat().batch(params.get("batch_size", BATCH), drop_remainder=True)


def model_with(plant, *, use_resource=True, rate=0.01, hooks=lambda m: {}):
    """`plant(m)` returns a loss for each example, or sets `m.loss` and `m.train_op` itself."""

    def model_fn(features, labels, mode, params):
        on_tpu = params.get("use_tpu")
        m = SimpleNamespace(features=features, labels=labels, p=features["p"], train_op=None)
        m.w = tf.get_variable("w", initializer=[0.5, 0.25], use_resource=use_resource)
        m.pair, m.step = features["x"] * m.w, tf.train.get_global_step()
        m.h = tf.reduce_sum(m.pair, axis=1)
        m.shared = tf.tpu.cross_replica_sum if on_tpu else tf.identity
        m.all_p = 1 - m.shared(1 - tf.reduce_min(m.p))
        optimizer = tf.train.GradientDescentOptimizer(rate)
        m.apply = lambda gradient: optimizer.apply_gradients([(m.shared(gradient), m.w)], m.step)
        losses = plant(m)
        if m.train_op is None:
            m.loss = tf.reduce_mean(losses)
            m.train_op = m.apply(tf.gradients(m.loss, m.w)[0])
        spec = tf.estimator.tpu.TPUEstimatorSpec if on_tpu else tf.estimator.EstimatorSpec
        return spec(mode, loss=m.loss, train_op=m.train_op, **hooks(m))

    return model_fn


def train(path, folder, model_fn, steps=STEP + 2, **config):
    """`path` is "plain" or a number of cores."""
    config = {"model_dir": str(folder), "save_summary_steps": 0, **config}
    if path == "plain":
        estimator = tf.estimator.Estimator(model_fn, config=tf.estimator.RunConfig(**config))
        return estimator.train(input_fn, steps=steps)
    tpu = tf.estimator.tpu
    run_config = tpu.RunConfig(tpu_config=tpu.TPUConfig(steps), **config)
    estimator = tpu.TPUEstimator(model_fn, config=run_config, train_batch_size=BATCH)
    with tfhooks.testing.simulate_tpu(path):
        return estimator.train(input_fn, steps=steps)


def watched(model_fn, **options):
    return tfhooks.instrument(model_fn, writers=[lambda *_: None], **options)


def findings_in(folder):
    return json.loads(Path(folder, "tfhooks/run.json").read_text())["findings"]
