from time import sleep

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.support.jobs import counting_estimator, counting_op, counting_session, ones, wait_until
from tests.support.regression import BATCH, Job, Recorder
from tfhooks.core import budget
from tfhooks.hooks import throughput
from tfhooks.host_call import fetch, outfeed


class Clock:
    now = 1000.0

    def time(self):
        return self.now

    perf_counter = monotonic = time
    sleep = staticmethod(sleep)

    def step(self, step):
        """Steps take a quarter of a second, and the first compiles for a minute."""
        self.now += 0.25 + 60 * (step == 1)


class SlowSave(tf.train.CheckpointSaverListener):
    def __init__(self, wait):
        self._wait = wait

    def after_save(self, session, step):
        if step:
            self._wait(step)


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(throughput, "time", clock)
    monkeypatch.setattr(fetch, "time", clock)
    monkeypatch.setattr(outfeed, "time", clock)
    monkeypatch.setattr(budget, "time", clock)
    return clock


def test_every_key_follows_from_the_clock(tmp_path, clock):
    records = Recorder()
    hook = tfhooks.ThroughputHook(
        32,
        total_steps=100,
        steps_per_epoch=40,
        flops_per_step=12.3e12,
        peak_flops="v3-8",
        every_n_steps=10,
        writers=[records],
    )
    counting_estimator(tmp_path, clock.step).train(ones, steps=25, hooks=[hook])
    assert records.steps == [10, 20, 25]
    assert records[0][1].pop("overhead_secs") == 60
    assert [values.pop("wall_steps_per_sec") for _, values in records] == [10 / 62.5, 4, 4]
    for step, values in records:
        assert values == pytest.approx(
            {
                "steps_per_sec": 4,
                "step_time_ms": 250,
                "examples_per_sec": 128,
                "eta_secs": (100 - step) / 4,
                "epoch": step / 40,
                "flops_per_sec": 49.2e12,
                "total_flops": 12.3e12 * step,
                "mfu": 0.1,
            }
        )
        assert values.time == 1060 + step / 4


def test_a_new_set_of_fetches_counts_as_compilation(tmp_path, clock):
    class FetchesOnce(tf.train.SessionRunHook):
        runs = 0

        def begin(self):
            self.slow = tf.py_func(lambda: setattr(clock, "now", clock.now + 9), [], [])

        def before_run(self, run_context):
            self.runs += 1
            return tf.train.SessionRunArgs(self.slow) if self.runs == 15 else None

    records = Recorder()
    hooks = [tfhooks.ThroughputHook(every_n_steps=10, writers=[records]), FetchesOnce()]
    counting_estimator(tmp_path, clock.step).train(ones, steps=20, hooks=hooks)
    assert records.column("steps_per_sec") == [4, 4]
    assert records.column("overhead_secs") == [60, 9]


@pytest.mark.parametrize("save_every", [1, 7])
def test_checkpoints_are_overhead_however_regular(tmp_path, clock, save_every):
    def wait(step):
        clock.now += 5

    records = Recorder()
    hook = tfhooks.ThroughputHook(8, steps_per_epoch=10, every_n_steps=10, writers=[records])
    estimator = counting_estimator(tmp_path, clock.step, save_checkpoints_steps=save_every)
    estimator.train(ones, steps=20, hooks=[hook], saving_listeners=[SlowSave(wait)])
    overheads = {1: [60 + 9 * 5, 10 * 5], 7: [60 + 5, 5]}[save_every]
    assert records.column("steps_per_sec") == [4, 4]
    assert records.column("overhead_secs") == records.column("epoch_overhead_secs") == overheads
    assert records.column("epoch_secs") == [2.5 + overhead for overhead in overheads]
    assert records.column("epoch_examples_per_sec") == [32, 32]


def test_an_evaluation_is_overhead_but_work_between_all_steps_is_not(clock):
    records = Recorder()
    hook = tfhooks.ThroughputHook(every_n_steps=10, writers=[records])
    with counting_session([hook], clock.step) as run:
        for step in range(1, 31):
            run(1)
            clock.now += 30 if step in (13, 17) else 0.25
    assert records.column("steps_per_sec") == [2, 2, 2]
    assert records[1][1]["overhead_secs"] == 2 * (30 - 0.25)


def test_with_a_builder_a_hand_written_evaluation_is_overhead(clock):
    records = Recorder()
    with tf.Graph().as_default():
        train_op, evaluate = counting_op(clock.step), tf.py_func(clock.step, [0], [])
        metrics = tfhooks.HostCallBuilder()
        metrics.build(train_op)
        hook = tfhooks.ThroughputHook(metrics=metrics, every_n_steps=10, writers=[records])
        with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
            for op in [train_op] * 15 + [evaluate] * 40 + [train_op] * 5:
                session.run(op)
    assert records.column("steps_per_sec") == [4, 4]
    assert records.column("overhead_secs") == [60, 10]


def test_other_workers_steps_during_a_save_do_not_inflate_the_rate(tmp_path, clock):
    class OthersGoOn(tf.train.CheckpointSaverListener):
        def begin(self):
            self.forty_steps = tf.assign_add(tf.train.get_global_step(), 40)

        def after_save(self, session, step):
            if step == 50:
                session.run(self.forty_steps)
                clock.now += 10

    records = Recorder()
    hook = tfhooks.ThroughputHook(writers=[records])
    estimator = counting_estimator(tmp_path, clock.step, save_checkpoints_steps=50)
    estimator.train(ones, max_steps=100, hooks=[hook], saving_listeners=[OthersGoOn()])
    assert records.column("steps_per_sec") == [4]


def test_an_epoch_goes_on_across_train_calls(tmp_path, clock):
    records = Recorder()
    hook = tfhooks.ThroughputHook(steps_per_epoch=10, writers=[records])
    estimator = counting_estimator(tmp_path, clock.step)
    estimator.train(ones, steps=6, hooks=[hook])
    clock.now += 100
    estimator.train(ones, steps=6, hooks=[hook])
    assert records.column("epoch_secs") == [60 + 100 + 2.5]
    assert records.column("steps_per_sec") == [4, 4]


@pytest.mark.parametrize(("increments", "rate"), [([5], 20), ([0, 0, 0, 1], 1)])
def test_a_step_that_jumps_or_repeats_gives_global_steps_a_second(clock, increments, rate):
    records = Recorder()
    with tf.Graph().as_default():
        increment = tf.placeholder(tf.int64, [])
        with tf.control_dependencies([tf.py_func(clock.step, [0], [])]):
            train_op = tf.assign_add(tf.train.get_or_create_global_step(), increment)
        hook = tfhooks.ThroughputHook(every_n_steps=10, writers=[records])
        with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
            for value in increments * (30 // sum(increments)):
                session.run(train_op, {increment: value})
    assert records.steps == [10, 20, 30]
    assert records.column("steps_per_sec") == [rate] * 3


def test_a_fast_job_is_reported_exactly(clock):
    def step(number):
        clock.now += 2**-10

    records = Recorder()
    hook = tfhooks.ThroughputHook(steps_per_epoch=250, every_n_steps=200, writers=[records])
    with counting_session([hook], step) as run:
        run(333)
        clock.now += 7
        run(280)
    assert records.steps == [200, 250, 400, 500, 600, 613]
    assert records.column("steps_per_sec") == [1024] * 4
    assert records.column("overhead_secs") == [7]


def test_a_fast_job_that_keeps_waiting_for_input_is_slow(clock):
    def step(number):
        clock.now += 2**-10 + (number in (150, 250))

    records = Recorder()
    with counting_session([tfhooks.ThroughputHook(writers=[records])], step) as run:
        run(300)
    assert records.column("steps_per_sec") == pytest.approx([1024, *[100 / (1 + 100 / 1024)] * 2])
    assert records.column("overhead_secs") == []


def test_a_cadence_in_seconds(clock):
    records = Recorder()
    hook = tfhooks.ThroughputHook(every_n_secs=2, writers=[records])
    with counting_session([hook], clock.step) as run:
        run(20)
    assert records.steps == [9, 17, 20]


@pytest.mark.parametrize("given_metrics", [True, False])
def test_on_a_tpu_it_times_rows_if_it_has_them_and_else_loops(
    tmp_path, clock, monkeypatch, given_metrics
):
    rows, queue_up = [], outfeed.OutfeedTransport._queue_up

    def after_a_step(transport, fetched):
        clock.step(len(rows) + 1)
        queue_up(transport, fetched)
        rows.append(fetched)

    def wait(step):
        clock.now += 5

    class WaitsForTheOutfeed(tf.train.SessionRunHook):
        """The fake clock moves with the rows, so a run may not end before its last row."""

        def begin(self):
            step = tf.train.get_global_step()
            with tf.control_dependencies(tf.get_collection("_tpu_train_op")):
                self.wait = tf.py_func(
                    lambda n: wait_until(lambda: len(rows) == n), [step.read_value()], []
                )

        def before_run(self, run_context):
            return tf.train.SessionRunArgs(self.wait)

    def watch(model):
        metrics = model.metrics if given_metrics else None
        return [tfhooks.ThroughputHook(BATCH, metrics=metrics, every_n_steps=10, writers=[records])]

    records = Recorder()
    monkeypatch.setattr(outfeed.OutfeedTransport, "_queue_up", after_a_step)
    job = Job(2, tmp_path, watch, loop=20, save_checkpoints_steps=20)
    job.train(60, hooks=[WaitsForTheOutfeed()], saving_listeners=[SlowSave(wait)])
    assert records.steps == ([10, 20, 30, 40, 50, 60] if given_metrics else [40, 60])
    assert set(records.column("examples_per_sec")) == {4 * BATCH}
    assert sum(records.column("overhead_secs")) == 60 + 2 * 5


def test_a_single_tpu_loop_says_why_there_is_no_rate(tmp_path, log):
    Job(2, tmp_path, lambda model: [tfhooks.ThroughputHook()], loop=10).train(10)
    assert len(log) == 1
    assert "Give it metrics=" in log[0]


@pytest.mark.parametrize("path", ["plain", 2])
def test_an_evaluation_gives_one_record(tmp_path, path):
    records = Recorder()

    def watch(model):
        options = {"metrics": model.metrics, "total_steps": 9, "every_n_steps": 1}
        return [] if model.training else [tfhooks.ThroughputHook(4, **options, writers=[records])]

    Job(path, tmp_path, watch).train(2).evaluate()
    [(step, values)] = records
    assert step == 2
    assert list(values) == ["eval/steps_per_sec", "eval/step_time_ms", "eval/examples_per_sec"]


@pytest.mark.parametrize("path", ["plain", 4])
def test_flops_are_counted_when_asked(tmp_path, path):
    records = Recorder()

    def watch(model):
        product = tf.matmul(model.errors[:, None] + tf.ones([1, 300]), tf.ones([300, 300]))
        model.loss += 0 * tf.reduce_sum(product)
        options = {"flops_per_step": "auto", "metrics": model.metrics, "writers": [records]}
        return [tfhooks.ThroughputHook(BATCH, **options)]

    Job(path, tmp_path, watch).train(10)
    assert records.column("total_flops") == pytest.approx([10 * 2 * BATCH * 300 * 300], rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"total_steps": -5}, "total_steps must be"),
        ({"steps_per_epoch": "10"}, "steps_per_epoch must be"),
        ({"flops_per_step": "count"}, 'flops_per_step.*"auto"'),
        ({"peak_flops": "v3-8"}, "needs flops_per_step"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        tfhooks.ThroughputHook(**options)
