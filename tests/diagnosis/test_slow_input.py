"""A sleep is planted in one stage, and the finding must have that stage's line."""

import linecache
import os
import threading
import time

import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

import tfhooks
from tests.diagnosis.models import model_fn_of
from tests.support.jobs import wait_until
from tests.support.sleeps import SECS, after_sleep, model
from tests.support.versions import IS_TF1
from tests.support.workers import remote_worker
from tfhooks.compat import profiler, tracing
from tfhooks.job.training import training_in

pytestmark = [pytest.mark.usefixtures("scratch"), pytest.mark.any_control_flow]

Dataset = tf.data.Dataset
BATCH, STEPS = 2, 32
CORES = len(os.sched_getaffinity(0))
FULL_TRACE = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)


def train(input_fn, steps=STEPS, hooks=(), cores=None, master="", config=None, **options):
    """The findings about the input."""
    model_fn = tfhooks.instrument(model_fn_of(model), writers=[], **options)
    if cores:
        tpu = tf.estimator.tpu
        config = tpu.RunConfig(tpu.TPUConfig(8), master=master, model_dir="model")
        estimator = tpu.TPUEstimator(model_fn, config=config, train_batch_size=BATCH)
    else:
        estimator = tf.estimator.Estimator(model_fn, "model", config)
    estimator.train(lambda params: input_fn(), steps=steps, hooks=hooks)
    return [each for each in training_in("model").run.findings if each.kind == "slow_input"]


class UntilFound(tf.train.SessionRunHook):
    def begin(self):
        self._deadline = time.monotonic() + 30

    def after_run(self, run_context, run_values):
        if list(training_in("model").run.findings) or time.monotonic() > self._deadline:
            run_context.request_stop()


def until_found(input_fn, *hooks, **more):
    return train(input_fn, 10**6, [*hooks, UntilFound()], **more)


def line_of(findings):
    [finding] = findings
    assert finding.place.file == __file__
    return linecache.getline(*finding.place)


def five_stages(slow):
    def secs(stage):
        return SECS * (stage == slow)

    def numbers():
        for number in range(10**6):
            time.sleep(secs("generator"))
            yield number

    def inner(x):
        return Dataset.from_tensors(after_sleep(x, secs("interleave")))

    examples = Dataset.from_generator(numbers, tf.int32, [])  # generator
    examples = examples.interleave(inner, 1)  # interleave
    examples = examples.map(lambda x: after_sleep(x, secs("first map")))  # first map
    examples = examples.filter(lambda x: after_sleep(x, secs("filter")) >= 0)  # filter
    examples = examples.map(lambda x: after_sleep(x, secs("fused map")))  # fused map
    return examples.batch(BATCH, drop_remainder=True).prefetch(1)


def slow_map():
    return five_stages("fused map")


@pytest.mark.parametrize("stage", ["generator", "interleave", "first map", "filter", "fused map"])
def test_each_of_five_stages_is_named_when_it_is_the_slow_one(stage):
    findings = until_found(lambda: five_stages(stage))
    assert line_of(findings).endswith(f"# {stage}\n")
    assert f"of that is this {stage.split()[-1]}" in findings[0].problem
    assert findings[0].share > 0.5
    assert f"test_slow_input.py:{findings[0].place.line}" in "".join(
        training_in("model").run.spent.remedies.values()
    )


def test_a_job_that_ends_during_the_trace_still_gets_its_line():
    assert line_of(train(slow_map, steps=24)).endswith("# fused map\n")


def inside_an_interleave():
    def inner(x):
        return Dataset.from_tensors(x).repeat().map(lambda y: after_sleep(y, 2 * SECS))  # here

    return Dataset.range(2).interleave(inner, 2, num_parallel_calls=2).batch(BATCH)


def in_a_branch_with_stages_that_are_dropped():
    quick = Dataset.range(10**6).map(lambda x: x + 1)
    slow = Dataset.range(10**6).map(after_sleep)  # here
    slow = slow.map(lambda x: x).take(-1).cache()
    pairs = Dataset.zip((quick, slow)).shuffle(2).repeat()
    return tf.data.make_one_shot_iterator(pairs.batch(BATCH)).get_next()


def among_maps_that_are_fused():
    options = tf.data.Options()
    options.experimental_optimization.map_fusion = True
    examples = Dataset.range(10**6).map(lambda x: x * 2)
    examples = examples.map(after_sleep)  # here
    examples = examples.map(lambda x: x - 1)
    return examples.filter(lambda x: x > -9).batch(BATCH).with_options(options)


def holding_the_threads_that_other_stages_need():
    examples = Dataset.range(10**6).map(lambda x: after_sleep(x, 1e-6)).filter(lambda x: x >= 0)
    examples = examples.map(lambda x: after_sleep(x, CORES * SECS), 4 * CORES)  # here
    return examples.filter(lambda x: x > -9).batch(BATCH)


@pytest.mark.parametrize(
    "input_fn",
    [
        inside_an_interleave,
        in_a_branch_with_stages_that_are_dropped,
        among_maps_that_are_fused,
        holding_the_threads_that_other_stages_need,
    ],
)
def test_a_map_is_found_wherever_it_is(input_fn):
    assert line_of(until_found(input_fn)).endswith("# here\n")


def test_a_reader_is_named():
    def input_fn():
        lines = tf.data.experimental.CsvDataset(["lines"], [""], buffer_size=1)  # here
        return lines.repeat().batch(BATCH).map(tf.strings.length)

    with open("lines", "w") as file:  # With a buffer of one byte, a long line takes a while.
        file.write(("x" * 50_000 + "\n") * BATCH)

    findings = until_found(input_fn)
    assert line_of(findings).endswith("# here\n")
    assert "this reader" in findings[0].problem


def test_a_shuffle_that_fills_is_named_and_a_smaller_buffer_helps():
    def input_fn(size):
        examples = Dataset.range(10**6).map(lambda x: after_sleep(x, SECS / 2))
        return examples.shuffle(size).repeat().batch(BATCH)  # here

    findings = train(lambda: input_fn(160), steps=20)
    assert line_of(findings).endswith("# here\n")
    assert "buffer of 160" in findings[0].problem
    before = training_in("model").budget.read()["input"]
    train(lambda: input_fn(2), steps=20)
    assert training_in("model").budget.read()["input"] - before < before / 2


def test_a_slow_start_is_not_blamed_on_a_shuffle():
    def numbers():
        time.sleep(1.5)
        yield from range(10**6)

    def input_fn():
        return Dataset.from_generator(numbers, tf.int32, []).shuffle(20).batch(BATCH)

    assert train(input_fn, steps=100, hooks=[Each(lambda _: time.sleep(0.005))]) == []


def test_a_strategys_copying_to_its_devices_is_no_stage():
    config = tf.estimator.RunConfig(train_distribute=tf.distribute.MirroredStrategy(["/cpu:0"]))
    findings = until_found(slow_map, config=config)
    assert line_of(findings).endswith("# fused map\n")
    assert findings[0].share > 0.6


def test_a_simulated_tpus_input_is_traced():
    with tfhooks.testing.simulate_tpu(2):
        findings = until_found(slow_map, cores=2)
    assert line_of(findings).endswith("# fused map\n")


def test_a_remote_tpus_input_gets_the_command_that_traces_it(starts):
    def input_fn():  # A worker cannot call this process's Python, so this computes instead.
        def work(x):
            return x + tf.cast(tf.reduce_min(tf.sort(tf.random.uniform([400_000]))), tf.int32)

        return Dataset.from_tensors(0).repeat().map(work).batch(BATCH, drop_remainder=True)

    with tfhooks.testing.simulate_tpu(2), remote_worker() as address:
        [finding] = until_found(input_fn, cores=2, master=address)
    assert (finding.place, starts) == (None, [])
    assert ":8466" in finding.fix


@pytest.fixture
def starts(monkeypatch):
    """Gets an entry whenever the rule tries to take the profiler."""
    calls, start = [], tracing.BorrowedProfiler.start
    monkeypatch.setattr(
        tracing.BorrowedProfiler, "start", lambda self: calls.append(1) or start(self)
    )
    return calls


class Each(tf.train.SessionRunHook):
    def __init__(self, act):
        self.before_run = act


def test_a_healthy_job_is_never_traced(starts):
    assert train(lambda: five_stages(None), hooks=[Each(lambda _: time.sleep(SECS))]) == []
    assert starts == []


def test_an_ignored_kind_is_never_traced(starts):
    assert (train(slow_map, steps=24, ignore="slow_input"), starts) == ([], [])


class Interrupts(tf.train.SessionRunHook):
    """Acts once, at a moment when the rule has the profiler."""

    def __init__(self, act):
        self._act, self.has_acted = act, False

    def before_run(self, run_context):
        if self.has_acted or not profiler.borrowers:
            return None
        self.has_acted = True
        return self._act(run_context)

    def after_run(self, run_context, run_values):
        if run_values.run_metadata.step_stats.dev_stats:
            self.traced = run_values.run_metadata


def test_a_traced_run_gets_the_profiler_and_the_stage_is_still_found():
    hook = Interrupts(lambda _: tf.train.SessionRunArgs(None, options=FULL_TRACE))
    findings = until_found(slow_map, hook)
    nodes = [node for each in hook.traced.step_stats.dev_stats for node in each.node_stats]
    assert any("IteratorGetNext" in node.node_name for node in nodes)
    assert line_of(findings).endswith("# fused map\n")


@pytest.mark.skipif(IS_TF1, reason="needs the profiler of TensorFlow 2")
def test_a_users_profile_gets_the_profiler_and_keeps_it():
    hook = Interrupts(lambda _: tf2.profiler.experimental.start("logs"))
    try:
        train(slow_map, hooks=[hook])
    finally:
        tf2.profiler.experimental.stop()
    [path] = tf.io.gfile.glob(os.path.join("logs", "plugins", "profile", "*", "*.xplane.pb"))
    with open(path, "rb") as file:
        spans = tracing.Recording(file.read(), 0, 0).spans()
    assert sum(span.name == "Iterator::Root" for span in spans) > STEPS / 4


def test_an_error_in_the_middle_of_a_trace_leaves_nothing_behind():
    run = tf.Session._call_tf_sessionrun
    with pytest.raises(ZeroDivisionError):
        train(slow_map, steps=400, hooks=[Interrupts(lambda _: 1 / 0)])
    wait_until(lambda: "tfhooks-input-trace" not in [each.name for each in threading.enumerate()])
    assert tf.Session._call_tf_sessionrun is run
    with tf.Graph().as_default(), tf.Session() as session:
        session.run(tf.no_op(), options=FULL_TRACE, run_metadata=tf.RunMetadata())
