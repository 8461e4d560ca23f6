"""Models that others wrote: Google's BERT with planted mistakes, and the canned Estimators."""

import contextlib
import importlib
import importlib.util
import re
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.cli.scripts import finish, start, write_script
from tests.diagnosis.models import BATCH, CLASSES, X, Y, found
from tfhooks.compat.estimator import model_fn_wrapped

pytestmark = pytest.mark.usefixtures("scratch")


def quietly(model_fn):
    return tfhooks.instrument(model_fn, writers=[lambda *_: None])


@pytest.mark.skipif(not importlib.util.find_spec("bert"), reason="needs BERT")
@pytest.mark.parametrize("use_tpu", [False, True])
def test_four_mistakes_are_named_in_berts_classifier(use_tpu):
    bert = importlib.import_module("tests.support.bert_classifier")
    estimator = bert.classifier("model", bert.save_body("old/ckpt", "other"), use_tpu, quietly)
    labels = [1] * 800 + [2] * 800
    with tfhooks.testing.simulate_tpu(2) if use_tpu else contextlib.nullcontext():
        estimator.evaluate(bert.sentences(labels, is_training=False), steps=1)
        estimator.train(bert.sentences(labels), steps=50)
    sources = {each.kind: each.source for each in found()}
    assert sources == {
        "untrained_evaluation": "",
        "weights_not_loaded": "tf.train.init_from_checkpoint(init_checkpoint, assignment_map)",
        "label_out_of_range": (
            "one_hot_labels = tf.one_hot(labels, depth=num_labels, dtype=tf.float32)"
        ),
        "ordered_labels": "",
    }


def test_a_canned_estimator_with_batch_norm_and_dropout_has_no_finding():
    def input_fn():
        return tf.data.Dataset.from_tensor_slices(({"x": X}, Y)).batch(BATCH)

    columns = [tf.feature_column.numeric_column("x", [4])]
    estimator = tf.estimator.DNNClassifier(
        [4], columns, "model", CLASSES, dropout=0.1, batch_norm=True
    )
    with model_fn_wrapped(estimator, quietly):
        estimator.train(input_fn).evaluate(input_fn)
    assert found() == []


def test_check_prints_a_finding_and_its_exit_code_stays_about_the_tpu():
    model = "loss = tf.reduce_mean(tf.square(features @ weights[:, None] - labels))"
    script = write_script("on_tpu(cores=2).train(input_fn, steps=1)", model)
    code, out, _ = finish(start("check", script))
    line = Path(script).read_text().splitlines().index(f"    {model}") + 1
    assert code == 0
    assert out.startswith(f"{script}:{line}: Predictions of shape")
    assert "No problem with the TPU: the training step builds" in out


def test_the_readme_shows_what_the_example_gets():
    root = Path(__file__).parents[2]
    _, _, err = finish(start("run", root / "tpu_examples" / "mistake.py", "--train_steps=1"))
    shown = re.search(r"tpu_examples/mistake\.py:\d+:[^`]+", (root / "README.md").read_text())[0]
    assert " ".join(shown.split()) in " ".join(err.split())
