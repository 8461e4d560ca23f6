import pytest

from tests.support.python import run_python

SCRIPT = """
import os, tempfile
import tensorflow.compat.v1 as tf

def model_fn(features, mode):
    scores = tf.nn.softmax(features @ tf.get_variable("w", [4, 3]))
    loss = tf.losses.sparse_softmax_cross_entropy([0, 1], scores)
    train_op = tf.train.AdamOptimizer().minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    tf.estimator.Estimator(model_fn, "model").train(lambda: tf.ones([2, 4]), steps=2)
"""


@pytest.mark.any_control_flow
def test_a_line_is_named_after_the_script_has_moved_to_a_folder_and_deleted_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    said = run_python("-m", "tfhooks", "run", "train.py", cwd=tmp_path).stderr
    assert "Traceback" not in said
    assert said.count(f"{tmp_path / 'train.py'}:7: This loss takes logits") == 2
