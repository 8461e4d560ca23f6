"""An unedited cluster in which worker 1 is slow in one part, and the chief's saves are slow.

    python uneven_job.py async|sync_replicas|multi_worker input|compute MODEL_DIR

It ends once worker 1 has taken 16 steps.
"""

import json
import os
import sys
import time

import tensorflow.compat.v1 as tf
from tensorflow_estimator.python.estimator import training

KIND, SLOW_PART, MODEL_DIR = sys.argv[1:]
TASK = json.loads(os.environ["TF_CONFIG"])["task"]
IS_SLOW = TASK == {"type": "worker", "index": 1}
STEP_SECS, SLOW_SECS = 0.02, 0.25


def after_sleeping(secs, tensor):
    with tf.control_dependencies([tf.py_func(lambda _: time.sleep(secs), [tensor], [])]):
        return tf.identity(tensor)


def input_fn():
    batches = tf.data.Dataset.from_tensors([1.0]).repeat()
    is_slow = IS_SLOW and SLOW_PART == "input"
    return batches.map(lambda batch: after_sleeping(SLOW_SECS, batch)) if is_slow else batches


class SlowSave(tf.train.CheckpointSaverListener):
    def after_save(self, session, step):
        time.sleep(0.3)


class EndsWithTheSlowWorker(tf.train.SessionRunHook):
    """Asynchronous workers would use up any number of steps before the slow one has begun."""

    runs = 0

    def after_run(self, run_context, run_values):
        self.runs += 1
        if IS_SLOW and self.runs == 16:
            open(f"{MODEL_DIR}/done", "w").close()
        if os.path.exists(f"{MODEL_DIR}/done"):
            run_context.request_stop()


def model_fn(features, mode, config):
    features = after_sleeping(
        STEP_SECS + SLOW_SECS * (IS_SLOW and SLOW_PART == "compute"), features
    )
    loss = tf.reduce_sum(tf.square(tf.get_variable("w", []) - features))
    optimizer, hooks = tf.train.GradientDescentOptimizer(0.01), []
    if KIND == "sync_replicas":
        optimizer = tf.train.SyncReplicasOptimizer(optimizer, config.num_worker_replicas)
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    if KIND == "sync_replicas":
        hooks.append(optimizer.make_session_run_hook(config.is_chief, num_tokens=0))
    if KIND == "async":
        hooks.append(EndsWithTheSlowWorker())
    saver = tf.train.CheckpointSaverHook(MODEL_DIR, save_secs=1, listeners=[SlowSave()])
    return tf.estimator.EstimatorSpec(
        mode,
        loss=loss,
        train_op=train_op,
        training_hooks=hooks,
        training_chief_hooks=[saver] * (KIND == "async"),
    )


# TensorFlow would have worker N wait 5 N seconds, and then 30 more if the chief is not ready.
training._DELAY_SECS_PER_WORKER = 0
manage = tf.train.SessionManager.__init__
tf.train.SessionManager.__init__ = lambda *a, **k: manage(*a, **{**k, "recovery_wait_secs": 0.2})
# A synchronous chief would wait two minutes for the thread that takes the next gradients.
join = tf.train.Coordinator.join
tf.train.Coordinator.join = lambda *a, **k: join(*a, **{**k, "stop_grace_period_secs": 0.1})

tf.disable_eager_execution()
strategy = (
    tf.distribute.experimental.MultiWorkerMirroredStrategy() if KIND == "multi_worker" else None
)
estimator = tf.estimator.Estimator(
    model_fn, MODEL_DIR, tf.estimator.RunConfig(train_distribute=strategy)
)
tf.estimator.train_and_evaluate(
    estimator,
    tf.estimator.TrainSpec(input_fn, max_steps=None if KIND == "async" else 16),
    tf.estimator.EvalSpec(input_fn, steps=1),
)
