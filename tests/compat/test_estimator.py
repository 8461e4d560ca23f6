import os
import subprocess
import sys

import pytest
import tensorflow.compat.v1 as tf

from tests.support.versions import LOST_ESTIMATOR
from tfhooks.compat import enable_estimator

modern_only = pytest.mark.skipif(not LOST_ESTIMATOR, reason="this TensorFlow has its own Estimator")


def run(script):
    environment = {key: value for key, value in os.environ.items() if key != "TF_USE_LEGACY_KERAS"}
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def input_fn():
    return tf.data.Dataset.from_tensors(({"x": [[1.0], [2.0]]}, [[2.0], [4.0]])).repeat()


def model_fn(features, labels, mode):
    hidden = tf.layers.dense(features["x"], 4, kernel_initializer=tf.ones_initializer())
    guess = tf.keras.layers.Dense(1, kernel_initializer="zeros")(hidden)
    loss = tf.losses.mean_squared_error(labels, guess)
    train_op = tf.train.GradientDescentOptimizer(0.02).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)


def test_importing_it_loads_no_tensorflow():
    run("import sys, tfhooks.compat; assert 'tensorflow' not in sys.modules")


def test_a_second_call_changes_nothing():
    before = tf.estimator.Estimator, list(tf.__path__)
    enable_estimator()
    assert (tf.estimator.Estimator, list(tf.__path__)) == before


@pytest.mark.skipif(LOST_ESTIMATOR, reason="this TensorFlow has no Estimator of its own")
def test_an_older_tensorflow_is_left_alone():
    enable_estimator()
    assert "TF_USE_LEGACY_KERAS" not in os.environ
    assert sys.modules["tensorflow.python.tpu.session_support"].__file__


@modern_only
@pytest.mark.parametrize("mirrored", [False, True])
def test_an_estimator_with_v1_and_keras_layers_learns(tmp_path, mirrored):
    strategy = tf.distribute.MirroredStrategy(["/cpu:0"]) if mirrored else None
    config = tf.estimator.RunConfig(str(tmp_path), train_distribute=strategy)
    results, _ = tf.estimator.train_and_evaluate(
        tf.estimator.Estimator(model_fn, config=config),
        tf.estimator.TrainSpec(input_fn, max_steps=50),
        tf.estimator.EvalSpec(input_fn, steps=1),
    )
    assert results["loss"] < 0.1  # It starts at 10.


@modern_only
def test_a_canned_estimator_trains(tmp_path):
    columns = [tf.feature_column.numeric_column("x")]
    regressor = tf.estimator.LinearRegressor(columns, model_dir=str(tmp_path))
    assert regressor.train(input_fn, steps=50).evaluate(input_fn, steps=1)["average_loss"] < 1


@modern_only
def test_what_cannot_come_back_says_so(monkeypatch):
    with pytest.raises(NotImplementedError, match="TPU embeddings"):
        sys.modules["tensorflow.python.tpu.tpu_embedding"].AdamParameters(0.1)
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": ["localhost:1", "localhost:2"]}}')
    with pytest.raises(NotImplementedError, match="across the machines"):
        tf.estimator.RunConfig(train_distribute=tf.distribute.OneDeviceStrategy("/cpu:0"))


@modern_only
def test_every_way_to_import_works_even_after_keras_3_was_used():
    run("""
import tensorflow as tf
tf.keras.layers, tf.losses.Huber

import tfhooks.compat
tfhooks.compat.enable_estimator()
import tensorflow_estimator
import tensorflow.compat.v1 as v1
import tensorflow.compat.v2 as v2
from tensorflow import estimator as v2_estimator
from tensorflow.compat.v1 import estimator, layers
from tensorflow.compat.v1.estimator.tpu import TPUEstimator
from tensorflow.keras.layers import Dense
import keras, tf_keras

for each in (estimator, v1.estimator, v1.compat.v1.estimator, v2.compat.v1.estimator,
             tf.compat.v1.estimator, tensorflow_estimator.estimator):
    assert each.tpu.TPUEstimator is TPUEstimator
assert tf.estimator.Estimator is v2.estimator.Estimator is v2_estimator.Estimator
assert Dense is tf.keras.layers.Dense is v1.keras.layers.Dense is tf_keras.layers.Dense
assert tf.losses.Huber is tf_keras.losses.Huber
assert issubclass(layers.Dense, Dense) and v1.nn.rnn_cell.GRUCell

assert keras.__version__.startswith("3.")
model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
model.compile("sgd", "mse")
losses = model.fit(tf.ones([4, 1]), tf.ones([4, 1]), epochs=2, verbose=0).history["loss"]
assert losses[1] < losses[0]
""")


@modern_only
def test_a_missing_package_or_a_late_call_is_explained():
    run("""
import os
import sys
import pytest
from tfhooks.compat import enable_estimator

sys.modules["tensorflow_estimator"] = None
with pytest.raises(ImportError, match='pip install "tensorflow-estimator==2.15'):
    enable_estimator()
del sys.modules["tensorflow_estimator"]

from tensorflow.keras import layers
with pytest.raises(RuntimeError, match="too late"):
    enable_estimator()
""")
