"""One example, another batch, and batches of varying length. Expected values are formulas."""

import itertools
import json
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.cli.scripts import write_script
from tests.support.regression import Recorder
from tfhooks import count_estimator_flops
from tfhooks.cli import main
from tfhooks.cost import batches

WIDTH, BATCH = 8, 6
SHAPES = [(12, 5), (3, 20), (6, 10), (1, 70)]  # Buckets, in which longer examples are fewer.


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def forward(examples, length):
    """The FLOPs in the products of `attention`."""
    return 2 * examples * length * (WIDTH * WIDTH + length * WIDTH)


def step(examples, length):
    return 3 * forward(examples, length)


def attention(tokens):
    x = tf.gather(tf.get_variable("table", [100, WIDTH], use_resource=True), tokens)
    queries = tf.tensordot(x, tf.get_variable("w", [WIDTH, WIDTH], use_resource=True), 1)
    return tf.matmul(queries, x, transpose_b=True)


def model_fn_of(model=attention, predict=None):
    def model_fn(features, mode, params):
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, (predict or model)(features))
        loss = tf.reduce_mean(tf.square(model(features)))
        optimizer = tf.train.GradientDescentOptimizer(0.1)
        if params.get("use_tpu"):
            optimizer = tf.tpu.CrossShardOptimizer(optimizer)
        train_op = optimizer.minimize(loss, tf.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    return model_fn


def estimator_of(*models, **arguments):
    return tf.estimator.Estimator(model_fn_of(*models), "model", **arguments)


def fixed(params):
    examples = tf.data.Dataset.from_tensors(np.ones(10, "int32")).repeat()
    return examples.batch(params.get("batch_size", BATCH), params.get("is_static", True))


def bucketed(shapes=SHAPES):
    def generate():
        for number, shape in enumerate(itertools.cycle(shapes)):
            yield np.full(shape, number % 100)

    return lambda: tf.data.Dataset.from_generator(generate, tf.int32, [None, None])


@pytest.mark.parametrize("is_static", [True, False])
def test_one_example_and_another_batch_of_a_model_with_its_batch_built_in(is_static):
    def model(tokens):
        return attention(tf.reshape(tokens, [BATCH, 10]))

    estimator = estimator_of(model, params={"is_static": is_static})
    one = count_estimator_flops(estimator, fixed, inference=True)
    assert (one.matmul, one.backward, one.optimizer, one.batch_size) == (forward(1, 10), 0, 0, 1)
    assert "the predictions for one example, scaled from the input's batch of 6" in one.notes[0]
    own, larger = (count_estimator_flops(estimator, fixed, batch_size=n) for n in (None, 40))
    assert (own.matmul, larger.matmul) == (step(BATCH, 10), step(40, 10))


def test_work_is_scaled_by_how_it_depends_on_the_batch():
    def model(tokens):
        x, w = tf.cast(tokens, tf.float32), tf.get_variable("w", [10, 10])
        queries = tf.tile(tf.get_variable("query", [1, 10]), [BATCH, 1]) @ w
        return tf.matmul(x @ (w @ w) + queries, x, transpose_b=True)

    report = count_estimator_flops(estimator_of(model), fixed, inference=True, batch_size=3)
    once, for_each, for_each_pair = 2 * 10**3, 2 * 2 * 10**2, 2 * 10
    assert report.matmul == once + 3 * for_each + 3 * 3 * for_each_pair
    training = count_estimator_flops(estimator_of(model), fixed, batch_size=3)
    # The tokens need no gradient, so two of the products have one gradient and not two.
    assert training.matmul == 3 * once + 3 * for_each * 5 // 2 + 2 * 3 * 3 * for_each_pair


def test_a_tpu_estimator_is_counted_for_one_example_and_for_another_batch():
    def model_fn(features, mode, params):
        tokens = tf.reshape(features, [params["batch_size"], 10])
        return model_fn_of()(tokens, mode, params)

    tpu = tf.estimator.tpu
    estimator = tpu.TPUEstimator(model_fn, config=tpu.RunConfig(), train_batch_size=16)
    one = count_estimator_flops(estimator, fixed, inference=True)
    assert (one.matmul, len(one.notes)) == (forward(1, 10), 1)
    assert count_estimator_flops(estimator, fixed, batch_size=64).matmul == step(64, 10)


def decode(tokens):
    return tf.while_loop(lambda x: x[0, 0, 0] < 1, lambda x: x @ x, [attention(tokens)])


@pytest.mark.parametrize(
    ("predict", "why"), [(lambda tokens: {}["labels"], "KeyError"), (decode, "trip count")]
)
def test_trainings_forward_pass_stands_in_for_predictions_that_cannot_be_counted(predict, why):
    report = count_estimator_flops(estimator_of(attention, predict), fixed, inference=True)
    assert (report.matmul, report.total) == (forward(1, 10), report.forward)
    assert why in report.notes[-1]


def test_varying_batches_give_their_mean_and_only_if_they_may_be_read():
    estimator = estimator_of()
    unread = count_estimator_flops(estimator, bucketed([("would", "raise")]))
    assert (unread.matmul, unread.notes[-1].endswith("Give a length and a batch size.")) == (
        0,
        True,
    )

    report = count_estimator_flops(estimator, bucketed(), read_batches=8)
    assert report.matmul == sum(step(*shape) for shape in SHAPES) / 4
    assert "8 real batches, with the shapes [12, 5] to [1, 70]" in report.notes[1]
    one = count_estimator_flops(estimator, bucketed(), read_batches=4, inference=True)
    assert one.matmul == pytest.approx(sum(forward(*shape) for shape in SHAPES) / 22, abs=2)
    assert not Path("model").exists()


def test_a_batch_with_time_first_is_read_and_not_taken_for_a_square():
    def input_fn():
        examples = tf.data.Dataset.range(1).map(lambda n: tf.ones([n + 20], tf.int32)).repeat()
        return examples.batch(BATCH, drop_remainder=True).map(tf.transpose)

    estimator = estimator_of(lambda tokens: attention(tf.transpose(tokens)))
    report = count_estimator_flops(estimator, input_fn, read_batches=2)
    assert (report.matmul, report.batch_size) == (step(BATCH, 20), BATCH)


def test_a_queue_and_a_strategys_replicas_are_read_too():
    def queue():
        length = tf.random.uniform([], 7, 8, tf.int32)
        return tf.train.batch([tf.ones([length], tf.int32)], BATCH, dynamic_pad=True)

    assert count_estimator_flops(estimator_of(), queue, read_batches=2).matmul == step(BATCH, 7)
    with tf.Graph().as_default():
        strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    estimator = estimator_of(config=tf.estimator.RunConfig(train_distribute=strategy))
    report = count_estimator_flops(estimator, bucketed([(3, 7)]), read_batches=2)
    assert (report.matmul, report.batch_size) == (step(6, 7), 6)


def without_padding(tokens):
    return attention(tf.boolean_mask(tokens, tokens >= 0)[:, None])


def test_a_model_that_removes_its_padding_is_taken_to_keep_all():
    report = count_estimator_flops(
        estimator_of(without_padding), bucketed(), length=9, batch_size=4
    )
    assert report.matmul == step(4 * 9, 1)
    assert "taken to keep all" in report.notes[-1]


def test_an_input_that_fails_or_blocks_is_named_as_the_reason(monkeypatch):
    def missing():
        return tf.data.TextLineDataset("missing.txt").map(
            lambda s: tf.ones([1, tf.strings.length(s)], tf.int32)
        )

    def blocking():
        return tf.data.Dataset.from_generator(lambda: [] * released.wait(), tf.int32, [None, None])

    assert "missing.txt" in count_estimator_flops(estimator_of(), missing, read_batches=1).notes[-1]
    released = threading.Event()
    monkeypatch.setattr(batches, "_READING_SECS", 0.2)
    try:
        assert (
            "Timeout" in count_estimator_flops(estimator_of(), blocking, read_batches=1).notes[-1]
        )
    finally:
        released.set()


class TestCommands:
    VARYING = "estimator_of().train(bucketed(), steps=5)"

    def run(self, capsys, line, call=VARYING):
        script = write_script(f"from {__name__} import *\n{call}")
        return (main([*line.split(), script]), *capsys.readouterr())

    @pytest.mark.parametrize(
        "call", ["train(fixed)", "evaluate(fixed)", "predict(fixed).__next__()"]
    )
    def test_inference_takes_the_input_of_any_first_call(self, call, capsys):
        code, out, _ = self.run(capsys, "flops --inference", f"estimator_of().{call}; 1 / 0")
        assert (code, f" {forward(1, 10) // 2:,} multiply-adds" in out) == (0, True)

    def test_flops_says_whether_sizes_were_read_or_given(self, capsys):
        read = json.loads(self.run(capsys, "flops --json")[1])
        assert read["matmul"] == pytest.approx(
            np.mean([step(*s) for s in (SHAPES * 3)[:10]]), abs=2
        )
        assert "real batches" in read["notes"][1]
        given = json.loads(self.run(capsys, "flops --json --length 9 --batch-size 4")[1])
        assert (given["matmul"], "9 long, as given" in given["notes"][1]) == (step(4, 9), True)

    def test_plan_is_for_the_costliest_real_batch(self, capsys):
        call = "estimator_of().train(bucketed([(4, 5), (400, 5), (4, 300)]), steps=5)"
        (read,) = json.loads(self.run(capsys, "plan --json --device A100", call)[1])
        line = "plan --json --device A100 --length 300 --batch-size 4"
        (given,) = json.loads(self.run(capsys, line, call)[1])
        assert (read["verdict"], read["batch_size"], read["min_job_secs"]) == ("fits", 4, None)
        assert read["memory"] == given["memory"]
        assert read["memory"]["activations"] > 4 * 4 * 300 * 300
        assert "[4, 300]" in read["notes"][0]

    @pytest.mark.parametrize(
        ("line", "call", "error"),
        [
            ("flops --length 9", "estimator_of().train(fixed)", "no unknown axis"),
            ("plan --length 9", VARYING, "give that as well"),
            (
                "flops --batch-size 9",
                "estimator_of(lambda f: attention(f['a']) + tf.reduce_sum(f['b']))"
                ".train(lambda: {'a': tf.ones([3, 7], tf.int32), 'b': tf.ones([5])})",
                "cannot be scaled to 9",
            ),
        ],
    )
    def test_a_size_that_cannot_be_applied_is_an_error(self, line, call, error, capsys):
        code, out, err = self.run(capsys, line, call)
        assert (code, out, error in err, "Traceback" in err) == (2, "", True, False)


class TestRunningJob:
    @pytest.mark.parametrize("is_instrumented", [True, False])
    def test_each_step_has_its_own_flops_and_the_job_its_own_batches(self, is_instrumented):
        shapes, records, seen = [*SHAPES, (5, 11), (2, 19)], Recorder(), []

        def model(tokens):
            note = tf.py_func(lambda batch: seen.append(int(batch[0, 0])), [tokens], [])
            with tf.control_dependencies([note]):
                return attention(tf.identity(tokens))

        model_fn, hooks, reporting = (
            model_fn_of(model),
            [],
            {"every_n_steps": 1, "writers": records},
        )
        if is_instrumented:
            model_fn = tfhooks.instrument(model_fn, device=1e12, **reporting)
        else:
            hooks = [tfhooks.ThroughputHook(flops_per_step="auto", peak_flops=1e12, **reporting)]
        tf.estimator.Estimator(model_fn, "model").train(bucketed(shapes), hooks, steps=12)
        assert seen == list(range(12))

        each = {n: v["mfu"] * 1e12 / v["steps_per_sec"] for n, v in records if "mfu" in v}
        for n, shape in enumerate(shapes, start=7):
            counted = count_estimator_flops(estimator_of(), bucketed([shape]), read_batches=1)
            assert counted.matmul == step(*shape)
            assert each[n] == pytest.approx(counted.total, rel=1e-4 if shape in SHAPES else 0.1)

    def test_padding_that_the_model_removes_is_not_counted(self):
        def half_padded():
            return bucketed([(4, 10)])().map(lambda x: tf.concat([x, -1 - x], axis=1))

        records = Recorder()
        hook = tfhooks.ThroughputHook(flops_per_step="auto", every_n_steps=4, writers=records)
        estimator_of(without_padding).train(half_padded, [hook], steps=4)
        rates = list(records)[-1][1]
        assert 1 <= rates["flops_per_sec"] / rates["steps_per_sec"] / step(40, 1) < 1.2

    def test_an_input_that_a_hook_replaces_is_not_read_for_its_shapes(self):
        def model(tokens):
            return attention(tf.placeholder_with_default(tokens, [2, 3], name="fed"))

        feed = tf.train.FeedFnHook(lambda: {"fed:0": np.ones([2, 3])})
        hook = tfhooks.ThroughputHook(flops_per_step="auto", writers=[])
        estimator = estimator_of(model).train(bucketed([("would", "raise")]), [feed, hook], steps=2)
        assert estimator.get_variable_value("global_step") == 2
