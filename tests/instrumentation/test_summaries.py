import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.instrumentation.stock_model import series, stock_model, train
from tests.support.events import load_events, load_scalars
from tests.support.regression import BATCH, Recorder, numpy_steps
from tests.support.workers import remote_worker

BIASES = pytest.approx({step: numpy_steps(4)[step].errors.mean() for step in (2, 4)}, rel=1e-4)


def summarise(model):
    tf.summary.scalar("loss", model.loss)
    with tf.name_scope("fit"):
        tf.summary.scalar("bias", model.bias)
        tf.summary.scalar("bias", model.bias, family="family")
    tf.summary.histogram("spread", model.errors)


def run(path, model_dir, extras, **config):
    records = Recorder()
    model_fn = tfhooks.instrument(stock_model(extras), writers=[records, tfhooks.ConsoleWriter()])
    train(path, model_dir, model_fn, 4, **{"save_summary_steps": 2, **config})
    return records


def warnings(log):
    return [line for line in log if not line.startswith("step ")]


def test_on_a_cpu_summaries_stay_and_their_scalars_reach_the_writers(tmp_path, log):
    records = run("plain", tmp_path, summarise)
    assert series(records, "fit/bias") == series(records, "family/fit/family/bias") == BIASES
    tf.summary.FileWriterCache.clear()
    assert {"fit/bias", "family/fit/family/bias"} <= set(load_scalars(tmp_path))
    assert load_events(tmp_path).Tags()["histograms"] == ["spread"]
    assert not any("bias" in line for line in log)


def test_on_a_tpu_summaries_keep_their_tags(tmp_path, log):
    records = run(2, tmp_path, summarise)
    assert series(records, "fit/bias") == BIASES
    scalars = load_scalars(tmp_path / "tfhooks")
    assert sorted(scalars) == ["family/fit/family/bias", "fit/bias", "loss"]
    assert dict(scalars["fit/bias"]) == BIASES
    histograms = load_events(tmp_path / "tfhooks_histograms").Tensors("spread")
    assert [event.step for event in histograms] == [2, 4]
    buckets, errors = tf.make_ndarray(histograms[1].tensor_proto), numpy_steps(4)[4].errors
    assert buckets[:, 2].sum() == BATCH
    np.testing.assert_allclose([buckets[0, 0], buckets[-1, 1]], [min(errors), max(errors)], 1e-4)
    assert warnings(log) == []


def test_summaries_that_a_tpu_cannot_send_are_left_out(tmp_path, log):
    def extras(model):
        def branch():
            tf.summary.scalar("sometimes", model.bias)
            return tf.constant(1)

        tf.cond(model.bias > 0, branch, lambda: tf.constant(0))
        tf.summary.image("picture", tf.ones([1, 2, 2, 1]))
        kept = tf.summary.scalar("fit/bias", model.bias)
        saver = tf.train.SummarySaverHook(2, output_dir=str(tmp_path), summary_op=kept)
        return {"training_hooks": [saver]}

    assert series(run(2, tmp_path, extras), "fit/bias") == BIASES
    saver, conditional, image = warnings(log)
    assert "SummarySaverHook" in saver
    assert 'sometimes" is made inside a conditional' in conditional
    assert '"picture" is neither' in image


def test_a_tag_that_a_hook_has_too_is_one_series(tmp_path):
    def extras(model):
        tf.summary.scalar("bias", model.bias)
        tf.summary.scalar("loss", model.bias)
        hook = tf.train.LoggingTensorHook({"bias": tf.identity(model.bias)}, every_n_iter=2)
        return {"training_hooks": [hook]}

    records = run(2, tmp_path, extras)
    assert len(records.column("bias")) == 2
    assert series(records, "bias") == series(records, "summaries/loss") == BIASES
    assert dict(load_scalars(tmp_path / "tfhooks")["bias"]) == BIASES


def test_summaries_that_are_switched_off_stay_off(tmp_path):
    assert run(2, tmp_path, summarise, save_summary_steps=None).column("fit/bias") == []
    assert not list(tmp_path.glob("tfhooks*/events*"))


def test_a_remote_worker_with_a_local_model_dir_loses_no_summary(tmp_path, log):
    with remote_worker() as address:
        run(2, tmp_path, summarise, master=address)
    assert dict(load_scalars(tmp_path / "tfhooks")["fit/bias"]) == BIASES
    assert len(load_events(tmp_path / "tfhooks_histograms").Tensors("spread")) == 2
    assert warnings(log) == []


def test_a_scalar_from_outside_the_tpu_loop_is_reported_unless_it_would_read_input(tmp_path, log):
    def extras(model):
        with tf.init_scope():
            tf.summary.scalar("rate", tf.rsqrt(tf.constant(100.0)))
            numbers = tf.data.make_one_shot_iterator(tf.data.Dataset.range(9))
            tf.summary.scalar("next", numbers.get_next())

    assert series(run(2, tmp_path, extras), "rate") == pytest.approx({2: 0.1, 4: 0.1})
    assert ['"next" needs the op IteratorGetNext' in line for line in warnings(log)] == [True]
