"""A task of a job with a parameter server and no Estimator, which leaves TF_CONFIG unset."""

import json
import os
import sys
import time
from pathlib import Path

import tensorflow.compat.v1 as tf

from tests.support.jobs import wait_until

config = json.loads(os.environ.pop("TF_CONFIG"))
job, index = config["task"]["type"], config["task"]["index"]
tf.disable_eager_execution()
server = tf.train.Server(config["cluster"], job, index)
if job == "ps":
    server.join()

worker = f"/job:worker/task:{index}"
with tf.device(tf.train.replica_device_setter(cluster=config["cluster"], worker_device=worker)):
    weight = tf.get_variable("w", [], initializer=tf.zeros_initializer())
    target = tf.placeholder(tf.float32, [])
    optimizer, hooks = tf.train.GradientDescentOptimizer(1e-5), [tf.train.StopAtStepHook(None, 60)]
    if sys.argv[1] == "synchronous":
        optimizer = tf.train.SyncReplicasOptimizer(optimizer, 2, 2)
    train_op = optimizer.minimize(tf.square(weight - target), tf.train.create_global_step())
    if sys.argv[1] == "synchronous":
        hooks.append(optimizer.make_session_run_hook(index == 0))

if index:  # A worker that finds no variables sleeps for 30 seconds before it looks again.
    wait_until(Path("started-0").exists, secs=150)
filters = tf.ConfigProto(device_filters=["/job:ps", worker])
with tf.train.MonitoredTrainingSession(
    server.target, index == 0, "model", hooks=hooks, config=filters, stop_grace_period_secs=1
) as session:
    Path(f"started-{index}").touch()
    wait_until(Path("started-1").exists, secs=150)
    while not session.should_stop():
        session.run(train_op, {target: index + 1})
        time.sleep(0.02)
