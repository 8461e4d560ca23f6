"""A sleep to plant in an input, and a model that takes next to no time."""

import time

import tensorflow.compat.v1 as tf

SECS = 0.025


def after_sleep(x, secs=SECS):
    if not secs:
        return x + 0
    with tf.control_dependencies([tf.py_func(lambda _: time.sleep(secs), [x], [])]):
        return x + 0


def model(x, _):
    return tf.square(tf.get_variable("w", [], use_resource=True) - tf.to_float(tf.reduce_min(x)))
