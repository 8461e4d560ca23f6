"""Google's BERT, unedited, from the `bert-tensorflow` package, which needs TensorFlow 1."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from tests.cli.scripts import contents, finish, logged, start
from tests.support.python import run_python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("bert"), reason="needs BERT")

CONFIG = {
    "vocab_size": 20,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
# BERT shuffles across epochs, so only with one example is a training batch an evaluation's too.
EXAMPLE = {
    "input_ids": [2, 7, 4, 9, 4, 3],
    "input_mask": [1] * 6,
    "segment_ids": [0, 0, 0, 1, 1, 1],
    "masked_lm_positions": [2, 4],
    "masked_lm_ids": [11, 12],
    "next_sentence_labels": [1],
}
PRETRAINING = """
    -m bert.run_pretraining --input_file=data.tfrecord --bert_config_file=config.json
    --output_dir=model --max_seq_length=6 --max_predictions_per_seq=2 --train_batch_size=8
    --learning_rate=0.01 --num_warmup_steps=0 --max_eval_steps=1 --do_train
"""
ON_A_TPU = "--use_tpu --tpu_name=my-tpu --num_tpu_cores=2"


@pytest.fixture(autouse=True)
def data(in_a_scratch_folder):
    Path("config.json").write_text(json.dumps(CONFIG))
    features = {name: tf.train.Feature(int64_list={"value": ids}) for name, ids in EXAMPLE.items()}
    features["masked_lm_weights"] = tf.train.Feature(float_list={"value": [1.0, 1.0]})
    with tf.io.TFRecordWriter("data.tfrecord") as file:
        file.write(tf.train.Example(features={"feature": features}).SerializeToString())


def tfhooks(line):
    status, out, err = finish(start(*line.split()))
    assert status == 0, out + err[-3000:]
    return out


def evaluated_loss():
    lines = Path("model/eval_results.txt").read_text().splitlines()
    results = dict(line.split(" = ") for line in lines)
    return float(results["masked_lm_loss"]) + float(results["next_sentence_loss"])


def test_the_logged_loss_is_berts_own_evaluation_of_the_checkpoint_before():
    run = "run --every 1 --jsonl log.jsonl"
    tfhooks(f"{run} {PRETRAINING} --num_train_steps=3 --do_eval")
    after_3 = evaluated_loss()
    tfhooks(f"{run} --simulate-tpu 2 {PRETRAINING} {ON_A_TPU} --num_train_steps=6")

    losses = logged("log.jsonl", "loss")
    assert list(losses) == [1, 2, 3, 4, 5, 6]
    assert losses[4] == pytest.approx(after_3, rel=1e-5)
    assert 1.01 * losses[5] < after_3 < 0.99 * losses[3]  # No other step would agree.


def test_check_passes():
    assert tfhooks(f"check {PRETRAINING} {ON_A_TPU} --do_eval").startswith(
        "No problem found: the training and evaluation"
    )
    assert not Path("model").exists()


CLASSIFIER = """
    -m bert.run_classifier --task_name=cola --data_dir=. --vocab_file=vocab.txt --do_train --do_eval
    --bert_config_file=config.json --output_dir=model --max_seq_length=6 --train_batch_size=8
    --learning_rate=0.01 --num_train_epochs=100 --warmup_proportion=0
"""


def write_sentences():
    Path("vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\nyes\nno\n")
    Path("train.tsv").write_text("a\t1\t\tyes\na\t0\t\tno\n" * 4)
    Path("dev.tsv").write_text("a\t0\t\tyes\na\t1\t\tno\n" * 4)


def test_looking_at_the_classifier_leaves_its_finished_run_as_it_was():
    write_sentences()
    run_python(*CLASSIFIER.split(), "--num_train_epochs=2")
    before = contents()
    assert {"model/train.tf_record", "model/eval_results.txt"} <= set(before)

    longer = f"{CLASSIFIER} {ON_A_TPU} --max_seq_length=8"  # This gives other TFRecords.
    assert tfhooks(f"check {longer}").startswith("No problem found: the training and evaluation")
    assert "fits" in tfhooks(f"plan {longer}")
    assert "bert/encoder" in tfhooks(f"flops {longer}")
    assert contents() == before


def test_one_example_of_bert_base_costs_what_the_formula_gives():
    write_sentences()
    layers, width, length = 12, 768, 128
    Path("base.json").write_text(json.dumps({"vocab_size": 30522, "type_vocab_size": 2}))
    base = f"--bert_config_file=base.json --max_seq_length={length} --num_train_epochs=1"
    counted = json.loads(tfhooks(f"flops --inference --json {CLASSIFIER} {base}"))
    encoder = layers * length * (12 * width**2 + 2 * length * width)
    token_types, pooler, classes = length * 2 * width, width**2, 2 * width
    assert counted["multiply_adds"] == encoder + token_types + pooler + classes


def test_the_classifier_stops_early_keeps_its_schedule_and_writes_its_results():
    """The evaluation's labels contradict the training's, so its loss rises from the start."""
    write_sentences()
    tfhooks(f"run --eval-every 20 --best eval_loss --patience 1 --grad-norm {CLASSIFIER}")

    losses = logged("model", "eval/eval_loss")
    best = min(losses, key=losses.get)
    assert list(losses) == list(range(20, best + 21, 20))
    assert tf.train.latest_checkpoint("model/export/best").endswith(f"-{best}")
    assert f"global_step = {best}\n" in Path("model/eval_results.txt").read_text()
    # BERT's rate races with its own update of the step, so it may be the next step's.
    for step, rate in logged("model", "learning_rate").items():
        assert rate in [pytest.approx(0.01 * (1 - done / 100)) for done in (step - 1, step)]
    assert min(logged("model", "grad_norm").values()) > 0


def finding_of(line):
    status, _, err = finish(start("run", *line.split()))
    assert status == 1
    assert "NaN loss during training" in err
    [finding] = json.loads(Path("model/tfhooks/run.json").read_text())["findings"]
    assert err.count(finding["source"]) >= 2
    return finding


def test_a_rate_that_is_too_high_is_called_a_divergence():
    finding = finding_of(f"{PRETRAINING} --learning_rate=1e4 --num_train_steps=1000")
    assert finding["phase"] == "update"
    assert "Training diverged at a learning rate of 9.9" in finding["message"]
    assert "the loss rose from" in finding["message"]
    assert "/bert/" in finding["place"]


def test_a_logarithm_of_0_in_the_installed_model_gets_its_line():
    shutil.copytree(Path(importlib.util.find_spec("bert").origin).parent, "bert")
    source = Path("bert/modeling.py").read_text()
    old = "  attention_probs = dropout(attention_probs, attention_probs_dropout_prob)\n"
    new = "  attention_probs *= tf.log(attention_probs)\n"  # Only dropout makes one of them 0.
    Path("bert/modeling.py").write_text(source.replace(old, old + new))
    Path("config.json").write_text(json.dumps({**CONFIG, "attention_probs_dropout_prob": 0.1}))
    finding = finding_of(f"{PRETRAINING} --num_train_steps=5")
    line = source[: source.index(old)].count("\n") + 2
    assert finding["place"] == f"{Path('bert/modeling.py').resolve()}:{line}"
    assert (finding["phase"], finding["op"], finding["step"]) == ("forward", "Log", 1)
