import json
import shutil
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from tests.diagnosis.models import (
    BATCH,
    EXAMPLES,
    X,
    Y,
    batches,
    classifier,
    estimator_of,
    found,
    found_in_training,
    the_one,
)
from tfhooks.job.training import forget_trainings

pytestmark = pytest.mark.usefixtures("scratch")
EPOCH = EXAMPLES // BATCH


def from_records():
    with tf.io.TFRecordWriter("data") as file:
        for row in X:
            file.write(row.tobytes())

    def parse(record):
        return tf.reshape(tf.io.decode_raw(record, tf.float32), [4]), 0

    return lambda: tf.data.TFRecordDataset(["data"]).shuffle(99, 1).repeat().map(parse).batch(BATCH)


def from_lines():
    Path("data").write_text("".join(",".join(map(str, row)) + "\n" for row in X))

    def parse(lines):
        x = tf.stack(tf.io.decode_csv(lines, [0.0] * 4), 1)
        return x, tf.argmax(x[:, :3], 1)

    return lambda: tf.data.TextLineDataset("data").repeat().batch(BATCH).map(parse)


@pytest.mark.parametrize(("make", "cores"), [(batches, 2), (from_records, 0), (from_lines, 0)])
def test_a_restart_that_reads_the_same_first_batches_is_found(make, cores):
    input_fn = make()
    assert found_in_training(input_fn=input_fn, steps=10, cores=cores) == []
    forget_trainings()
    findings = found_in_training(input_fn=input_fn, steps=5, cores=cores)
    assert "than 10 steps" in the_one(findings, "repeated_input", has_a_line=False).problem


@pytest.mark.parametrize(
    ("make", "rounds"),
    [
        (batches, [EPOCH - 1, 10, 10]),
        (from_records, [EPOCH, EPOCH]),
        (batches, [10, EPOCH]),
        (lambda: batches(then=lambda examples: examples.shuffle(EXAMPLES)), [10, 10]),
        (lambda: batches(then=lambda examples: examples.take(10 * BATCH).repeat()), [10, 10]),
    ],
    ids=["an epoch first", "whole epochs", "an epoch last", "shuffled", "a part on purpose"],
)
def test_rounds_that_leave_nothing_out_have_no_finding(make, rounds):
    input_fn = make()
    with estimator_of(classifier) as estimator:
        for steps in rounds:
            estimator.train(input_fn, steps=steps)
    assert found() == []


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_worker_is_found_if_it_reads_the_chiefs_batches(is_sharded, monkeypatch):
    found_in_training(steps=10)
    forget_trainings()
    with estimator_of(classifier) as estimator:
        cluster = {"chief": ["localhost:1"], "worker": ["localhost:2"]}
        task = {"type": "worker", "index": 0}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
        estimator.train(batches(X[is_sharded:], Y[is_sharded:]), steps=10)
    assert [each.problem[:11] for each in found()] == ([] if is_sharded else ["This worker"])


def test_the_stored_sums_open_and_damaged_ones_do_no_harm():
    path = Path("model/tfhooks/first_batches.json")
    found_in_training(steps=10)
    path.write_text("{")
    assert found_in_training(steps=10) == []
    shutil.copy(Path(__file__).parents[1] / "formats" / "first_batches_1.json", path)
    whole = batches(X.round(), Y)
    the_one(found_in_training(input_fn=whole, steps=10), "repeated_input", has_a_line=False)
