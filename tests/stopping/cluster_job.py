"""One task of a job that only early stopping can end. Arguments: layout, source, model_dir."""

import json
import os
import sys
import time
from pathlib import Path

import tensorflow.compat.v1 as tf

import tfhooks
from tests.stopping.curves import CURVE, on_curve
from tests.support.jobs import final_exporter, wait_until


def run(strategy, source, model_dir, **config):
    """Returns the hooks, which watch "windows" or "evaluations"."""
    hooks = []

    def model_fn(features, mode):
        weight = tf.get_variable("w", [], initializer=tf.zeros_initializer())
        loss = tf.reduce_mean(tf.square(features - weight))
        metrics, train_op = tfhooks.HostCallBuilder(), None
        if mode == tf.estimator.ModeKeys.TRAIN:
            step = tf.train.get_global_step()
            train_op = tf.train.GradientDescentOptimizer(0.01).minimize(loss, step)
            metrics.scalar("loss", on_curve(CURVE[:7], after=train_op))
        else:
            loss = tf.constant(1.0)
        metrics.build(train_op)
        options = {"metrics": metrics, "state_dir": model_dir} if source == "windows" else {}
        patience = 3 if source == "windows" else 1
        hook = tfhooks.EarlyStoppingHook("loss", patience=patience, every_n_steps=10, **options)
        hooks.append(hook)
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, train_op=train_op, training_hooks=[hook], evaluation_hooks=[hook]
        )

    def input_fn():
        return tf.data.Dataset.from_tensors([1.0, 2.0]).repeat()

    config = tf.estimator.RunConfig(
        model_dir, train_distribute=strategy, save_checkpoints_steps=50, **config
    )
    estimator = tf.estimator.Estimator(model_fn, config=config)
    tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(input_fn, hooks=[Steps(config)]),
        tf.estimator.EvalSpec(
            input_fn, 1, exporters=[final_exporter()], start_delay_secs=0, throttle_secs=0.2
        ),
    )
    if config.num_ps_replicas and config.task_type == "worker":
        estimator.train(input_fn, hooks=[Steps(config)])  # As one that starts after the stop.
    return hooks


class Steps(tf.train.SessionRunHook):
    """Leaves the evaluator some time, and prints how many steps this task ran."""

    def __init__(self, config):
        self._mark, self.runs = Path(config.model_dir, f"{config.task_type}-trains"), 0

    def after_run(self, run_context, run_values):
        self._mark.touch()
        self.runs += 1
        time.sleep(0.005)

    def end(self, session):
        print("runs:", self.runs)


def take_turns(model_dir):
    """The worker would sleep for 30 s if it came before the chief, and must train before a stop."""
    task = json.loads(os.environ["TF_CONFIG"])["task"]["type"]
    if task == "worker":
        wait_until(lambda: tf.train.latest_checkpoint(model_dir), secs=150)
    elif task == "evaluator":
        wait_until(lambda: os.path.exists(f"{model_dir}/worker-trains"), secs=150)


if __name__ == "__main__":
    tfhooks.compat.enable_estimator()
    tf.disable_eager_execution()
    layout, source, model_dir = sys.argv[1:]
    strategy = None
    if layout == "lockstep":
        strategy = tf.distribute.experimental.MultiWorkerMirroredStrategy()
    else:
        take_turns(model_dir)
    run(strategy, source, model_dir, experimental_max_worker_delay_secs=0, keep_checkpoint_max=100)
