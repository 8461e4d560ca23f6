"""Rates, FLOPs and memory go by the same batch size."""

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.instrumentation.stock_model import batches, make_estimator, stock_model
from tests.support.regression import BATCH
from tfhooks.check.call import Call
from tfhooks.check.memory import memory_of
from tfhooks.compat.estimator import build_training_graph
from tfhooks.core.hardware import device_named
from tfhooks.graph.batch import find_batch_size


def next_batch(size):
    rows = tf.data.Dataset.from_tensors(tf.ones([64])).repeat().batch(size)
    return tf.data.make_one_shot_iterator(rows).get_next()


@pytest.mark.parametrize(
    ("shapes", "pipeline", "expected"),
    [
        pytest.param([[8, 5], [8]], None, 8, id="first"),
        pytest.param([[16, 5]], 8, 16, id="doubled after batch()"),
        pytest.param([[100, 8, 5]], 8, 8, id="after time"),
        pytest.param([[100, None]], 8, None, id="perhaps after time"),
        pytest.param([[32, 32, 3, 8], [8]], None, 8, id="last in images"),
        pytest.param([[2, 8, 200], [8, 35]], None, 8, id="after a state's layers"),
        pytest.param([[8, 10], [10]], None, None, id="beside a weight for each class"),
        pytest.param([[8, 10], [10]], 8, 8, id="beside those, with a pipeline"),
    ],
)
def test_the_batch_is_found_on_its_axis_or_not_at_all(shapes, pipeline, expected):
    with tf.Graph().as_default() as graph:
        if pipeline:
            next_batch(pipeline)
    found = find_batch_size(graph.as_graph_def(), shapes)
    assert (found and found.size) == expected


def test_memory_does_not_take_a_weight_for_each_class_for_the_batch():
    with tf.Graph().as_default() as graph:
        tf.tanh(tf.placeholder(tf.float32, [64, 10]) * tf.placeholder(tf.float32, [10]))
    report = tfhooks.estimate_memory(graph, device="A100")
    assert (report.batch_size, report.max_batch_size) == (None, None)
    assert "do not show one batch size" in str(report)


def test_memory_takes_an_unknown_first_axis_from_the_pipeline():
    with tf.Graph().as_default() as graph:
        tf.tanh(next_batch(8))
    report = tfhooks.estimate_memory(graph, device="A100")
    assert (report.batch_size, report.unknown) == (8, [])


def planned_batch(estimator, input_fn):
    graph = build_training_graph(estimator, input_fn)
    memory = memory_of(Call(estimator, input_fn, [], 4, "train"), graph)
    return memory.on(device_named("v3-8")).batch_size


@pytest.mark.parametrize(("path", "expected"), [("cpu", 3), (4, 12)])
def test_an_input_that_ignores_train_batch_size_is_planned_as_it_is(path, expected, tmp_path):
    per_core = {"per_host_input_for_training": tf.estimator.tpu.InputPipelineConfig.PER_HOST_V2}
    with tfhooks.testing.simulate_tpu(4):
        estimator = make_estimator(path, tmp_path, stock_model(), per_core)
        assert planned_batch(estimator, lambda params: batches({"batch_size": 3})) == expected


@pytest.mark.parametrize("mode", ["PER_HOST_V1", "PER_HOST_V2", "BROADCAST", "SLICED"])
def test_each_way_to_feed_a_tpu_gives_the_global_batch(mode, tmp_path):
    feeding = {"per_host_input_for_training": getattr(tf.estimator.tpu.InputPipelineConfig, mode)}
    with tfhooks.testing.simulate_tpu(4):
        assert planned_batch(make_estimator(4, tmp_path, stock_model(), feeding), batches) == BATCH


def test_flops_use_train_batch_size_where_the_pipeline_has_two_sizes(tmp_path):
    def rebatched(params):
        return batches({"batch_size": 100}).unbatch().batch(params["batch_size"])

    estimator = make_estimator("cpu", tmp_path, stock_model())
    report = tfhooks.count_estimator_flops(estimator, rebatched)
    assert report.uncounted == []
    assert report.forward == tfhooks.count_estimator_flops(estimator, batches).forward


@pytest.mark.parametrize("is_split_by_the_host", [False, True])
def test_a_given_batch_size_is_that_of_all_cores_together(is_split_by_the_host):
    def core(x):
        return x @ tf.ones([10, 20])

    with tf.Graph().as_default() as graph:
        inputs = [tf.placeholder(tf.float32, [None, 10]) for _ in range(4)]
        if is_split_by_the_host:
            results = tf.tpu.shard(core, inputs[:1], num_shards=4)
        else:
            results = tf.tpu.replicate(core, [[each] for each in inputs])
    assert tfhooks.count_flops(graph, batch_size=32, fetches=results).matmul == 2 * 32 * 10 * 20
