"""Each job gets advice that fits it. Where time is planted, following the advice must help."""

import itertools
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.diagnosis.models import model_fn_of
from tests.support.jobs import counting_session, ones
from tests.support.regression import Recorder
from tests.support.sleeps import after_sleep, model
from tests.support.versions import IS_TF1
from tfhooks.report.runs import Run

pytestmark = pytest.mark.any_control_flow

STEPS, SECS = 12, 0.1


@pytest.fixture
def make(tmp_path):
    """Makes an Estimator with a folder of its own."""
    numbers = itertools.count()

    def make(model=model, ignore="slow_input", **config):
        model_fn = tfhooks.instrument(model_fn_of(model), writers=[], ignore=ignore)
        folder = str(tmp_path / str(next(numbers)))
        return tf.estimator.Estimator(model_fn, folder, tf.estimator.RunConfig(**config))

    return make


def outcome(estimator):
    """The seconds by part and the last line of the verdict, as `tfhooks report` has them."""
    found = Run(estimator.model_dir).as_json()
    return found["time"], found["verdict"][-1]


def sleep(x):
    return after_sleep(x, SECS)


class Acts(tf.train.SessionRunHook):
    def __init__(self, act, every=1):
        runs = itertools.count(1)
        self.after_run = lambda context, _: next(runs) % every or act(context.session)


def test_a_map_is_told_to_run_in_parallel_only_until_it_does(make):
    before, advice = outcome(make().train(lambda: ones().map(sleep), steps=STEPS))
    assert "num_parallel_calls" in advice
    after, advice = outcome(make().train(lambda: ones().map(sleep, 2), steps=3 * STEPS))
    assert after["input"] / 3 < 0.75 * before["input"]
    assert advice.startswith("Waiting for input")
    assert "num_parallel_calls" not in advice
    assert "prefetch" not in advice


def test_prefetch_is_advised_only_where_tensorflow_does_not_add_it(make):
    def slow_model(x, y):
        return model(after_sleep(x, SECS), y)

    before, advice = outcome(make(slow_model).train(lambda: ones().map(sleep), steps=STEPS))
    assert ("prefetch" in advice) == IS_TF1 == (before["input"] > STEPS * SECS / 2)
    if IS_TF1:
        # Each sleep holds a thread, and the ops that tell the time need one too.
        threads = tf.ConfigProto(use_per_session_threads=True, inter_op_parallelism_threads=4)
        ahead = make(slow_model, session_config=threads)
        ahead.train(lambda: ones().map(sleep).prefetch(1), steps=STEPS)
        assert outcome(ahead)[0]["input"] < before["input"] / 2


def test_work_after_get_next_is_input(make):
    def input_fn():
        return sleep(tf.data.make_one_shot_iterator(ones()).get_next())

    secs, advice = outcome(make(ignore=()).train(input_fn, steps=STEPS))
    assert secs["input"] > 0.9 * STEPS * SECS > secs["compute"]
    assert "after get_next()" in advice


def test_an_input_fn_may_end_in_a_branch_or_a_loop(make):
    def input_fn():
        x = tf.data.make_one_shot_iterator(ones()).get_next()
        x = tf.cond(x[0] > 0, lambda: sleep(x), lambda: x - 1)
        return tf.map_fn(lambda each: each * 2, x)

    assert outcome(make().train(input_fn, steps=4))[0]["input"] > 3 * SECS


def test_a_queue_is_told_to_use_more_threads(make):
    def train(threads):
        def input_fn():
            return tf.train.batch([sleep(tf.ones([]))], 1, num_threads=threads, capacity=1)

        return outcome(make().train(input_fn, steps=STEPS + 4))

    before, advice = train(1)
    assert "num_threads" in advice
    assert "map()" not in advice
    assert train(4)[0]["input"] < before["input"] / 2


class SlowSaver(tf.train.Saver):
    def _RecordLastCheckpoint(self, path):
        time.sleep(2 * SECS)
        super()._RecordLastCheckpoint(path)


def test_a_scripts_own_saver_is_not_told_to_change_the_config(make, tmp_path):
    class Saves(Acts):
        def begin(self):
            self.saver = SlowSaver()

    hook = Saves(lambda session: hook.saver.save(session, str(tmp_path / "own")))
    advice = outcome(make().train(ones, steps=6, hooks=[hook]))[1]
    assert "own Saver, at " in advice
    assert "test_remedies.py:" in advice


class SlowListener(tf.train.CheckpointSaverListener):
    def after_save(self, session, step):
        time.sleep(2 * SECS)


def test_saves_are_traced_to_the_config_to_a_hook_or_to_rounds(make):
    slow = [SlowListener()]
    advice = outcome(make(save_checkpoints_steps=1).train(ones, steps=6, saving_listeners=slow))[1]
    assert "At save_checkpoints_steps=" in advice

    estimator = make()
    own = tf.train.CheckpointSaverHook(estimator.model_dir, save_steps=1, listeners=slow)
    assert "CheckpointSaverHook" in outcome(estimator.train(ones, steps=6, hooks=[own]))[1]

    estimator = make(save_checkpoints_steps=100)
    for _ in range(3):
        estimator.train(ones, steps=1, saving_listeners=slow)
    assert "Make fewer, longer calls" in outcome(estimator)[1]


def test_train_and_evaluate_is_told_of_its_throttle(make):
    def run(throttle_secs):
        estimator = make(save_checkpoints_steps=1)
        spec = tf.estimator.EvalSpec(lambda: ones().map(sleep), 4, throttle_secs=throttle_secs)
        tf.estimator.train_and_evaluate(estimator, tf.estimator.TrainSpec(ones, 5), spec)
        return outcome(estimator)

    before, advice = run(0)
    assert advice.endswith("Raise the EvalSpec's throttle_secs.")
    assert run(60)[0]["evaluation"] < 0.75 * before["evaluation"]


def test_a_prediction_is_a_part_of_its_own_and_the_scripts_work_on_it_is_not(make):
    estimator = make().train(ones, steps=1)
    for _ in estimator.predict(lambda: ones().take(4).map(lambda x: after_sleep(x, 3 * SECS))):
        time.sleep(SECS)
    secs, _ = outcome(estimator.train(ones, steps=1))
    assert secs["prediction"] > 6 * SECS
    assert 4 * SECS < secs["other"] < secs["prediction"]


def test_only_a_hook_that_acts_now_and_then_is_told_to_act_less_often(make):
    def advice(secs, every, steps):
        hook = Acts(lambda _: time.sleep(secs), every)
        return outcome(make().train(ones, steps=steps, hooks=[hook]))[1]

    assert advice(3 * SECS, 10, 50).endswith("Have it act less often.")
    assert "ms in every step" in advice(SECS, 1, STEPS)
    assert advice(0.0005, 1, 2000).endswith("as with a larger batch.")


@pytest.mark.parametrize("inside", ["the run", "a hook"])
def test_waiting_for_a_lost_task_is_a_part_of_its_own(inside, monkeypatch):
    """TensorFlow takes an UnavailableError for a lost task, and opens a new session."""
    errors = [tf.errors.UnavailableError(None, None, "The parameter server is gone.")]

    def fail_once(*_):
        if errors:
            time.sleep(3 * SECS)
            raise errors.pop()

    class Reopens(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            time.sleep(0 if errors else 3 * SECS)

    records = Recorder()
    hooks = [Reopens(), tfhooks.TimeBudgetHook(writers=records)]
    hooks += [Acts(fail_once, every=2)] * (inside == "a hook")

    with counting_session(hooks) as run:
        run(1)
        if inside == "the run":
            real = tf.Session._do_call
            monkeypatch.setattr(tf.Session, "_do_call", lambda *args: fail_once() or real(*args))
        run(3)
        time.sleep(SECS)
        run(1)
    secs = {n: np.sum([each.get(n, 0) for _, each in records]) for n in records[-1][1]}
    assert secs["time/recovery"] > 6 * SECS > secs["time/other"] > SECS


@pytest.mark.skipif(IS_TF1, reason="TensorFlow 1's saver asks only when a save is near")
def test_a_saver_that_asks_a_distant_server_at_every_step_is_told_to_save_by_time(
    make, monkeypatch
):
    def run(session, fetches, *args, **kwargs):
        time.sleep(SECS * isinstance(fetches, tf.Tensor))
        return real(session, fetches, *args, **kwargs)

    real = tf.Session.run
    monkeypatch.setattr(tf.Session, "run", run)
    before, advice = outcome(make(save_checkpoints_steps=1000).train(ones, steps=STEPS))
    assert advice.endswith("as with save_checkpoints_secs.")
    after, _ = outcome(make(save_checkpoints_secs=600).train(ones, steps=STEPS))
    assert after["hooks"] < before["hooks"] / 2
