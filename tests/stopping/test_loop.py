import json
import math
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.stopping.curves import CURVE, AtStep, batches, kill, on_curve
from tests.support.python import run_python
from tests.support.regression import Job, numpy_steps, start_at
from tfhooks.host_call.tensors import read

FORMATS = Path(__file__).parents[1] / "formats"


def make_job(path, model_dir, curve=CURVE, in_training=lambda model: [], **config):
    def watch(model):
        if model.training:
            return in_training(model)
        model.loss = on_curve(curve) + 1e-30 * model.loss  # NaN if the weights are.
        return []

    return Job(path, model_dir, watch, loop=5, keep_checkpoint_max=1, **config)


def run(job, train_input_fn=batches, **options):
    options = {"max_steps": 100, "eval_every_n_steps": 10, "eval_steps": 1, **options}
    with job._device():
        return tfhooks.train_and_evaluate(job.estimator, train_input_fn, batches, **options)


def steps_of(result):
    return [record.step for record in result.history]


def assert_best_is(step, result):
    assert result.best_step == tf.train.load_variable(result.best_checkpoint, "global_step") == step
    weights = tf.train.load_variable(result.best_checkpoint, "w")
    np.testing.assert_allclose(weights, numpy_steps(step)[step].weights, atol=1e-5)


def poison_at(step):
    def in_training(model):
        with tf.control_dependencies([model.train_op]):
            due = tf.equal(read(tf.train.get_global_step(), tf.int64), step)
            model.train_op = model.weights.assign_add(tf.fill([5], tf.where(due, math.nan, 0.0))).op
        return []

    return in_training


@pytest.mark.parametrize("path", ["plain", 4])
def test_it_stops_at_the_expected_evaluation_and_stays_stopped(path, tmp_path):
    job = make_job(path, tmp_path, curve=[2.0, 3.0, 1.75, 0.0])
    result = run(job, patience=2, min_delta=0.5)
    assert (result.stop_reason, job.step, result.best_value) == ("patience", 30, 2.0)
    assert [values["eval/loss"] for _, values in result.history] == [2.0, 3.0, 1.75]
    assert_best_is(10, result)
    assert not list(tmp_path.glob("model.ckpt-10.*"))
    assert run(job, patience=2, min_delta=0.5) == result
    assert job.step == 30


@pytest.mark.parametrize("path", ["plain", 4])
def test_a_kill_changes_neither_the_stop_nor_the_best(path, tmp_path):
    run_python("-m", __name__, json.dumps(path), tmp_path, expect=-signal.SIGKILL)
    job = make_job(path, tmp_path, curve=[2.0, 3.0, 3.0, 0.0])
    assert job.step == 20
    result = run(job, patience=2)
    assert (result.stop_reason, steps_of(result)) == ("patience", [10, 20, 30])
    assert_best_is(10, result)


def test_rounds_keep_their_rhythm_and_the_last_step_is_evaluated(tmp_path):
    job = make_job("cpu", tmp_path).train(4)
    result = run(job, max_steps=15, mode="max")
    assert (result.stop_reason, steps_of(result), result.best_step) == ("max_steps", [10, 15], 10)
    assert steps_of(run(job, max_steps=20, mode="max")) == [10, 15, 20]


def test_a_checkpoint_that_a_kill_left_unevaluated_comes_first(tmp_path):
    result = run(make_job("plain", tmp_path).train(10), max_steps=20)
    assert steps_of(result) == [10, 20]


def test_a_history_of_format_1_is_resumed(tmp_path):
    shutil.copy(FORMATS / "evaluations_1.jsonl", tmp_path / "evaluations.jsonl")
    start_at(tmp_path, 50)
    result = run(make_job("plain", tmp_path), patience=2)
    assert (result.stop_reason, steps_of(result)) == ("patience", [10, 20, 30, 40, 50, 60])
    assert "at step 40" in result.stop_detail


def test_evaluations_past_the_newest_checkpoint_cannot_stop_the_job(tmp_path, log):
    shutil.copy(FORMATS / "evaluations_1.jsonl", tmp_path / "evaluations.jsonl")
    result = run(make_job("plain", tmp_path), max_steps=10, patience=1)
    assert (result.stop_reason, steps_of(result)) == ("max_steps", [10])
    assert "evaluations.jsonl" in log[0]


@pytest.mark.parametrize(
    ("path", "step", "detail"),
    [("plain", 13, "NaN loss"), (4, 13, "Tensor had NaN"), ("plain", 20, '"w" is not finite')],
)
def test_divergence_is_a_result_with_the_best_from_before(path, step, detail, tmp_path):
    result = run(make_job(path, tmp_path, in_training=poison_at(step)))
    assert (result.stop_reason, steps_of(result)) == ("diverged", [10])
    assert detail in result.stop_detail
    assert_best_is(10, result)


def test_the_nan_guard_names_the_step_of_a_divergence(tmp_path):
    def guarded(model):
        model.metrics.scalar("loss", model.loss)
        return [*poison_at(3)(model), tfhooks.NanGuardHook(model.metrics)]

    result = run(make_job("plain", tmp_path, in_training=guarded))
    assert (result.stop_reason, result.best_checkpoint, result.history) == ("diverged", None, [])
    assert '"loss" is nan at step 4' in result.stop_detail


def test_a_nan_evaluation_of_sound_weights_is_a_miss(tmp_path):
    result = run(make_job("plain", tmp_path, curve=[math.nan, 1.0]), max_steps=20, patience=2)
    assert (result.stop_reason, result.best_step) == ("max_steps", 20)


def test_an_evaluation_that_reads_nothing_is_not_the_best_and_spends_no_patience(tmp_path):
    counts = iter([1, 0, 1])
    options = {"max_steps": 30, "eval_every_n_steps": 10, "patience": 1}
    result = tfhooks.train_and_evaluate(
        make_job("plain", tmp_path, curve=[3.0, 9.0, 2.0]).estimator,
        batches,
        lambda params: batches(params).take(next(counts)),
        **options,
    )
    assert (result.stop_reason, steps_of(result), result.best_step) == ("max_steps", [10, 30], 30)


def test_other_errors_are_raised(tmp_path):
    def fail(_):
        raise tf.errors.InvalidArgumentError(None, None, "Bad shape")

    with pytest.raises(tf.errors.InvalidArgumentError, match="Bad shape"):
        run(make_job("plain", tmp_path), hooks=[AtStep(1, fail)])


@pytest.mark.parametrize(("path", "step"), [("plain", 7), ("plain", 10), (4, 10)])
def test_a_hooks_request_ends_the_job_even_at_a_rounds_end(path, step, tmp_path):
    hook = AtStep(step, lambda run_context: run_context.request_stop())
    result = run(make_job(path, tmp_path), hooks=[hook])
    assert (result.stop_reason, steps_of(result)) == ("requested", [step])


def test_a_hook_that_allows_no_step_ends_the_job(tmp_path):
    shutil.copy(FORMATS / "early_stopping_1.json", tmp_path / "early_stopping.json")
    hook = tfhooks.EarlyStoppingHook("loss", patience=3, state_dir=tmp_path)
    assert run(make_job("plain", tmp_path), hooks=[hook]).stop_reason == "requested"


@pytest.mark.parametrize(
    ("path", "count", "evaluated"), [("plain", 0, []), ("plain", 4, [4]), (4, 7, [])]
)
def test_input_that_runs_out_ends_the_job(tmp_path, path, count, evaluated):
    result = run(make_job(path, tmp_path), lambda params: batches(params).take(count))
    assert (result.stop_reason, steps_of(result)) == ("end_of_input", evaluated)


def test_a_misspelt_metric_is_answered_and_loses_no_training(tmp_path):
    job = make_job("plain", tmp_path)
    with pytest.raises(ValueError, match=r'no "los" in .*: "loss"\.'):
        run(job, metric="los", mode="min")
    assert_best_is(10, run(job, max_steps=10))


def test_a_job_without_checkpoints_is_told_so(tmp_path):
    with pytest.raises(ValueError, match="save_checkpoints_steps"):
        run(make_job("plain", tmp_path, save_checkpoints_secs=None))


def test_a_cluster_is_sent_to_the_stock_loop(tmp_path, monkeypatch):
    cluster = {"chief": ["localhost:1"], "worker": ["localhost:2"]}
    config = {"cluster": cluster, "task": {"type": "chief", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with pytest.raises(ValueError, match="one process"):
        run(make_job("plain", tmp_path))


if __name__ == "__main__":
    tfhooks.compat.enable_estimator()
    killed = make_job(json.loads(sys.argv[1]), sys.argv[2], curve=[2.0, 3.0])
    run(killed, patience=2, hooks=[AtStep(25, kill)])
