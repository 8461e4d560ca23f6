import tensorflow.compat.v1 as tf

import tfhooks
from tests.support.regression import Job, sliced_broadcast
from tfhooks.check.computation import Computation
from tfhooks.check.xla import find_problems


def problems_of(folder, add_values, **options):
    found = []

    class Compile(tf.train.SessionRunHook):
        def begin(self):
            found.extend(find_problems(Computation(tf.get_default_graph()), machine_code=True))

    def watch(model):
        add_values(model)
        return [tfhooks.LoggingHook(model.metrics, writers=[]), Compile()]

    Job(2, folder, watch, builder={"logdir": folder / "log"}, **options).train(1)
    return [problem.op_type for problem in found]


def test_every_op_that_a_builder_adds_to_the_device_loop_compiles(tmp_path):
    def add_values(model):
        metrics, positive = model.metrics, model.labels > 0
        metrics.scalars(
            {d: tf.cast(model.loss, d) for d in ("bfloat16", "float32", "int32", "bool")}
        )
        metrics.scalars({"python": 3, "variable": tf.train.get_global_step(), "[1]": [model.loss]})
        metrics.ratio("ratio", model.loss, tf.size(model.labels))
        for add in (metrics.accuracy, metrics.precision, metrics.recall):
            add(add.__name__, positive, model.guesses > 0, weights=tf.abs(model.labels))
        metrics.histogram("errors", model.errors)
        metrics.histogram("weights", model.weights)
        metrics.histogram("large", tf.tile(model.errors[:, None], [1, 9999]))
        metrics.image("image", tf.reshape(model.errors, [2, 2, 3, 1]))

    assert problems_of(tmp_path, add_values) == []


def test_so_does_the_exchange_for_sliced_broadcast_input(tmp_path):
    def add_values(model):
        model.metrics.scalars({dtype: tf.cast(model.loss, dtype) for dtype in ("float64", "int32")})

    assert problems_of(tmp_path, add_values, tpu_config=sliced_broadcast()) == []


def test_the_same_check_refuses_the_stock_histogram(tmp_path):
    def add_values(model):
        model.metrics.scalar("x", tf.histogram_fixed_width(model.errors, [-1.0, 1.0])[0])

    assert problems_of(tmp_path, add_values) == ["HistogramFixedWidth"]
