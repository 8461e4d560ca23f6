"""Which TensorFlow the tests run on, found without the help of `tfhooks.compat`."""

import tensorflow as tf

_RELEASE = tuple(map(int, tf.__version__.split(".")[:2]))

IS_TF1 = _RELEASE < (2, 0)
LOST_ESTIMATOR = _RELEASE >= (2, 16)
