"""A rate counts the examples and the FLOPs that its steps really had, or is left out."""

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.instrumentation.stock_model import make_estimator, stock_model, train
from tests.support.regression import BATCH, Recorder, numpy_steps, sliced_broadcast


def per_step(records, name):
    return [round(v[name] / v["steps_per_sec"]) for _, v in records if name in v]


def counting(runs_a_step=1):
    def model_fn(features, mode, params):
        runs = tf.get_variable(
            "runs", initializer=0, trainable=False, use_resource=True
        ).assign_add(1)
        ends = tf.cast(tf.equal(runs % runs_a_step, 0), tf.int64)
        loss = sum(map(tf.reduce_sum, tf.nest.flatten(features)))
        loss = tf.tpu.cross_replica_sum(loss) if params.get("use_tpu") else loss
        train_op = tf.train.get_global_step().assign_add(ends)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    return model_fn


def rates(folder, input_fn, path="plain", runs_a_step=1):
    records = Recorder()
    model_fn = tfhooks.instrument(counting(runs_a_step), every_n_steps=1, writers=records)
    with tfhooks.testing.simulate_tpu(2):
        make_estimator(path, folder, model_fn).train(input_fn, max_steps=4)
    return records


def rows():
    return tf.data.Dataset.from_tensors([1.0]).repeat()


@pytest.mark.parametrize(
    ("input_fn", "expected"),
    [
        (lambda: rows().batch(64).unbatch().batch(6), [6, 6]),
        (lambda: rows().batch(5).map(lambda x: tf.concat([x, x], 0)), [10, 10]),
        (lambda: tf.data.Dataset.range(1, 9).map(lambda n: tf.ones([n, 2])), [3, 4]),
        (lambda: rows().take(14).batch(4), [4, 2]),
    ],
    ids=["rebatched", "concatenated", "varying", "a short last one"],
)
def test_examples_are_those_that_each_step_read(input_fn, expected, tmp_path):
    """Estimator's first two runs each have new fetches, and are not timed."""
    assert per_step(rates(tmp_path, input_fn), "examples_per_sec") == expected


@pytest.mark.parametrize("path", ["plain", 2])
def test_a_step_has_the_examples_of_all_its_runs(path, tmp_path):
    def input_fn(params):
        return rows().batch(params.get("batch_size", BATCH), drop_remainder=True)

    assert set(per_step(rates(tmp_path, input_fn, path, 3), "examples_per_sec")) == {3 * BATCH}


def test_inputs_that_disagree_give_no_rate_of_examples_and_name_the_argument(tmp_path, log):
    records = rates(tmp_path, lambda: {"a": tf.ones([3, 7]), "b": tf.ones([5])})
    assert records.column("steps_per_sec")
    assert records.column("examples_per_sec") == []
    assert ["--batch-size" in line for line in log] == [True]


@pytest.mark.parametrize("whole_batches", [False, True])
def test_time_is_not_taken_for_the_batch(whole_batches, tmp_path):
    def input_fn():
        lengths = tf.data.Dataset.from_tensors(100).repeat()
        rows = lengths.map(lambda n: tf.ones([n if whole_batches else 100]))
        return rows.batch(8, drop_remainder=whole_batches).map(tf.transpose)

    assert rates(tmp_path, input_fn).column("examples_per_sec") == []


def test_the_global_batch_says_once_what_it_came_from(tmp_path, sources):
    train(4, tmp_path, tfhooks.instrument(stock_model(), writers=[]), 1)
    assert sum(line.startswith("global batch 24 = 4 cores x 6, from") for line in sources) == 1


def test_flops_cover_each_run_of_a_step_and_the_updates_that_hooks_run():
    records = Recorder()
    with tf.Graph().as_default() as graph:
        step = tf.train.get_or_create_global_step()
        updates = []
        for size in (8, 32):
            weights = tf.get_variable(f"w{size}", [size, size], use_resource=True)
            loss = tf.reduce_sum(tf.ones([4, size]) @ weights)
            updates.append(tf.train.GradientDescentOptimizer(0.1).minimize(loss))
        with tf.control_dependencies(updates[:1]):
            train_op = step.assign_add(1)

        class TrainsTheCritic(tf.train.SessionRunHook):
            def before_run(self, run_context):
                for _ in range(2):
                    run_context.session.run(updates[1])

        hook = tfhooks.ThroughputHook(flops_per_step="auto", every_n_steps=3, writers=records)
        with tf.train.MonitoredSession(hooks=[TrainsTheCritic(), hook]) as session:
            for _ in range(6):
                session.run(train_op)
    own, critic = (tfhooks.count_flops(graph, fetches=op).total for op in (train_op, updates[1]))
    assert per_step(records, "flops_per_sec")[-1] == own + 2 * critic


@pytest.mark.parametrize("is_sliced", [False, True])
def test_broadcast_input_has_the_whole_batchs_examples_and_loss(is_sliced, tmp_path):
    records, config = Recorder(), sliced_broadcast()
    if not is_sliced:
        del config["eval_training_input_configuration"]
    model_fn = tfhooks.instrument(stock_model(), every_n_steps=1, writers=records)
    train(4, tmp_path, model_fn, 6, tpu_config=config)
    assert set(per_step(records, "examples_per_sec")) == {BATCH}
    losses = [step.loss for step in numpy_steps(6).values()]
    assert records.column("loss") == pytest.approx(losses, rel=1e-4)
