"""Scripts that know nothing of tfhooks, and ways to start them."""

import json
import textwrap
from pathlib import Path

import tfhooks
from tests.support.python import Python
from tfhooks.report.runs import Run

REGRESSION = """\
import os, sys, time
import tensorflow.compat.v1 as tf
from tests.support.regression import BATCH, RATE, X, Y

def input_fn(params):
    examples = tf.data.Dataset.from_tensor_slices((X.reshape(-1, 5), Y.reshape(-1))).repeat()
    return examples.batch(params.get("batch_size", BATCH), drop_remainder=True)

def model_fn(features, labels, mode, params):
    weights = tf.get_variable("w", [5], initializer=tf.zeros_initializer(), use_resource=True)
    errors = tf.reduce_sum(features * weights, axis=1) - labels
    loss = tf.reduce_mean(tf.square(errors), name="mse")
    optimizer = tf.train.GradientDescentOptimizer(tf.constant(RATE, name="learning_rate"))
    if params.get("use_tpu"):
        optimizer = tf.tpu.CrossShardOptimizer(optimizer)
    hooks, host_call = [], None
{model}
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    if "use_tpu" not in params:
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op, training_hooks=hooks)
    return tf.estimator.tpu.TPUEstimatorSpec(
        mode, loss=loss, train_op=train_op, training_hooks=hooks, host_call=host_call)

def plain():
    return tf.estimator.Estimator(model_fn, "model")

def on_tpu(use_tpu=True, loop=3, cores=None):
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver("my-tpu") if use_tpu else None
    tpu_config = tf.estimator.tpu.TPUConfig(loop, cores)
    config = tf.estimator.tpu.RunConfig(tpu_config, cluster=resolver, model_dir="model")
    return tf.estimator.tpu.TPUEstimator(
        model_fn, config=config, use_tpu=use_tpu, train_batch_size=BATCH, eval_batch_size=BATCH,
        predict_batch_size=BATCH)

class After(tf.train.SessionRunHook):
    def __init__(self, runs, act):
        self.runs, self.act = runs, act

    def after_run(self, context, values):
        self.runs -= 1
        if self.runs == 0:
            self.act()

{main}
"""


def write_script(main, model="", name="train.py"):
    """Writes the regression in the current folder, with more lines in `model_fn` and at its end."""
    model = textwrap.indent(textwrap.dedent(model), "    ")
    with open(name, "w") as file:
        file.write(REGRESSION.format(model=model, main=textwrap.dedent(main)))
    return name


def start(*arguments, **options):
    """The command, in a process of its own."""
    return Python("-m", "tfhooks", *arguments, **options)


def finish(process):
    """Its exit status, stdout and stderr."""
    result = process.finish()
    return result.returncode, result.stdout, result.stderr


def contents():
    """Each file and folder below the current one, with its mode, time and bytes."""
    return {
        str(path): (
            path.stat().st_mode,
            path.stat().st_mtime_ns,
            path.is_file() and path.read_bytes(),
        )
        for path in Path().rglob("*")
    }


def logged(path, name):
    records = tfhooks.read_records(path)
    return {record.step: record.values[name] for record in records if name in record.values}


def reported(folder):
    """The run as `tfhooks report --json` gives it."""
    return json.loads(json.dumps(Run(str(folder)).as_json()))
