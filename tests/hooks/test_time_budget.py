"""Time that is planted in one part is found there. benchmarks/budget.py measures how closely."""

import json
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.instrumentation.stock_model import batches, make_estimator, series, stock_model
from tests.support.jobs import counting_session
from tests.support.python import run_python
from tests.support.regression import BATCH, Recorder, X, Y, numpy_steps
from tests.support.versions import IS_TF1
from tfhooks.cli import main
from tfhooks.core.budget import USUAL_PARTS

STEPS, PLANTED = 12, 1.2


class Dawdler(tf.train.SessionRunHook):
    def __init__(self, secs):
        self.after_run = lambda *_: time.sleep(secs)


class SlowListener(tf.train.CheckpointSaverListener):
    def after_save(self, session, step):
        time.sleep(PLANTED / 2)


def slow_batches(params):
    def wait(*batch):
        secs = PLANTED / STEPS * params.get("batch_size", BATCH) / BATCH
        with tf.control_dependencies([tf.py_func(lambda: time.sleep(secs), [], [])]):
            return tuple(map(tf.identity, batch))

    return batches(params).map(wait)


def slow_host_call(model):
    def wait(errors):
        return [tf.py_func(lambda _: time.sleep(2 * PLANTED / 60), [errors], [])]

    return {"host_call": (wait, [model.errors])}


def report(folder, capsys):
    assert main(["report", "--json", str(folder)]) == 0
    return json.loads(capsys.readouterr().out)[0]


@pytest.mark.parametrize("path", ["plain", 2])
@pytest.mark.parametrize("part", ["input", "checkpoint", "hooks"])
def test_planted_time_is_the_bottleneck_and_the_parts_add_up(part, path, tmp_path, capsys):
    records, runs = Recorder(), STEPS if path == "plain" else STEPS // 3
    began = time.perf_counter()
    model_fn = tfhooks.instrument(stock_model(), every_n_steps=6, writers=records)
    estimator = make_estimator(path, tmp_path, model_fn)
    with tfhooks.testing.simulate_tpu(2):
        estimator.train(
            slow_batches if part == "input" else batches,
            hooks=[Dawdler(PLANTED / runs)] * (part == "hooks"),
            saving_listeners=[SlowListener()] * (part == "checkpoint"),
            steps=STEPS,
        )
        wall = time.perf_counter() - began

    found = report(tmp_path, capsys)
    assert found["bottleneck"] == part, found["time"]
    assert (next(iter(found["hooks"])) == "Dawdler") == (part == "hooks")
    assert PLANTED / 2 < found["time"][part] < sum(found["time"].values()) <= wall
    assert list(series(records, f"time/{part}")) == [6, 12]
    assert PLANTED / 2 < sum(records.column(f"time/{part}")) <= found["time"][part] + 1e-6


def test_an_input_fn_that_loads_slowly_is_start_up(tmp_path, capsys):
    def input_fn(params):
        time.sleep(PLANTED)
        return batches(params)

    model_fn = tfhooks.instrument(stock_model(), writers=[])
    make_estimator("plain", tmp_path, model_fn).train(input_fn, steps=2)
    assert report(tmp_path, capsys)["time"]["startup"] > PLANTED


def test_a_host_call_that_holds_the_outfeed_back_is_named(tmp_path, capsys):
    model_fn = tfhooks.instrument(stock_model(slow_host_call, tpu_spec=True), writers=[])
    with tfhooks.testing.simulate_tpu(2):
        make_estimator(2, tmp_path, model_fn).train(batches, steps=60)
    assert report(tmp_path, capsys)["verdict"][-1].startswith("The host_call held the outfeed back")


def test_an_evaluation_inside_a_listener_is_no_checkpoint(tmp_path, capsys):
    model_fn = tfhooks.instrument(stock_model(), writers=[])
    tf.estimator.train_and_evaluate(
        make_estimator("plain", tmp_path, model_fn),
        tf.estimator.TrainSpec(batches, 2),
        tf.estimator.EvalSpec(slow_batches, STEPS),
    )
    found = report(tmp_path, capsys)
    assert (found["bottleneck"], found["counts"]) == (
        "evaluation",
        {"checkpoint": 2, "evaluation": 1},
    )


def test_input_from_a_py_func_is_input_and_no_estimator_has_anothers_time(tmp_path, capsys):
    def input_fn():
        def read():
            time.sleep(PLANTED / 4)
            return X[0], Y[0]

        features, labels = tf.py_func(read, [], [tf.float32, tf.float32])
        return tf.reshape(features, X[0].shape), tf.reshape(labels, Y[0].shape)

    model_fn = tfhooks.instrument(stock_model(), writers=[])
    first, second = (make_estimator("plain", tmp_path / name, model_fn) for name in "ab")
    began = time.perf_counter()
    first.train(batches, steps=2)
    second.train(input_fn, steps=4)
    first.train(batches, steps=2)
    wall = time.perf_counter() - began

    a, b = (report(tmp_path / name, capsys)["time"] for name in "ab")
    assert b["input"] > PLANTED / 2
    assert sum(a.values()) + sum(b.values()) <= wall


DETERMINISTIC = """
import sys
import tfhooks
tfhooks.compat.enable_estimator()
from tests.hooks.test_time_budget import STEPS, batches, make_estimator, slow_batches, stock_model
from tests.support.workers import remote_worker

def train(name, path, input_fn, **config):
    model_fn = tfhooks.instrument(stock_model(), writers=[])
    make_estimator(path, name, model_fn, tf_random_seed=1, **config).train(input_fn, steps=STEPS)

train("cpu", "plain", slow_batches)
with tfhooks.testing.simulate_tpu(2):
    train("tpu", 2, batches)
    with remote_worker() as address:
        train(sys.argv[1], 2, batches, master=address)
"""


@pytest.mark.any_control_flow
@pytest.mark.skipif(IS_TF1, reason="TensorFlow 1's clock works under op determinism")
def test_op_determinism_stops_no_job_and_a_local_ones_input_is_timed(tmp_path, capsys):
    env = {"TF_DETERMINISTIC_OPS": "1"}
    run_python("-c", DETERMINISTIC, tmp_path / "remote", cwd=tmp_path, env=env)
    loss = np.mean([step.loss for step in numpy_steps(STEPS).values()])
    for name in ("cpu", "tpu", "remote"):
        assert dict(tfhooks.read_records(tmp_path / name))[STEPS]["loss"] == pytest.approx(
            loss, 1e-4
        )
    assert report(tmp_path / "cpu", capsys)["time"]["input"] > PLANTED / 2


def test_training_that_a_hook_runs_is_compute():
    class Trains(tf.train.SessionRunHook):
        def begin(self):
            weight = tf.get_variable("critic", initializer=1.0)
            with tf.control_dependencies([tf.py_func(lambda: time.sleep(0.1), [], [])]):
                self._update = tf.train.GradientDescentOptimizer(0.1).minimize(weight * weight)

        def before_run(self, run_context):
            run_context.session.run(self._update)

    records = Recorder()
    with counting_session([Trains(), tfhooks.TimeBudgetHook(writers=records)]) as run:
        run(6)
    [(step, secs)] = records
    assert step == 6
    assert set(secs) == {f"time/{part}" for part in USUAL_PARTS if part != "input"}
    assert secs["time/compute"] >= 0.5 > secs["time/hooks"]


def test_a_part_that_stays_large_is_reported_once_while_the_job_runs(log, monkeypatch):
    monkeypatch.setattr("tfhooks.hooks.time_budget._STAYS_SECS", 0.1)
    monkeypatch.setattr("tfhooks.hooks.time_budget._LOOK_SECS", 0.01)
    with counting_session([Dawdler(0.05), tfhooks.TimeBudgetHook(writers=[])]) as run:
        run(10)
        assert [line.split()[:2] for line in log] == [["Dawdler", "took"]]


def test_a_script_with_rounds_is_not_shown_as_finished_after_each(tmp_path):
    def etas(folder, **options):
        records = Recorder()
        model_fn = tfhooks.instrument(stock_model(), every_n_steps=3, writers=records, **options)
        estimator = make_estimator("plain", folder, model_fn)
        estimator.train(batches, steps=6).train(batches, steps=6)
        return series(records, "eta_secs"), series(records, "round_eta_secs")

    assert [list(each) for each in etas(tmp_path / "a")] == [[3], [9]]
    whole, _ = etas(tmp_path / "b", total_steps=12)
    assert [eta > 0 for eta in whole.values()] == [True, True, True, False]
