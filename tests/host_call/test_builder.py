import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.support.events import load_events
from tests.support.regression import PATHS, Job, Recorder, log_loss, numpy_steps
from tests.support.versions import IS_TF1
from tfhooks.host_call import builder, outfeed

REDUCE = {"mean": np.mean, "sum": np.sum, "max": np.max, "min": np.min, "first": lambda v: v[0]}
WINDOW = {"mean": np.mean, "sum": np.sum, "max": np.max, "min": np.min, "last": lambda v: v[-1]}


@pytest.fixture
def metrics():
    with tf.Graph().as_default():
        tf.train.get_or_create_global_step()
        yield tfhooks.HostCallBuilder()


def report(metrics):
    """The builder's values after one step of a hand-written loop."""
    records = Recorder()
    train_op = tf.assign_add(tf.train.get_global_step(), 1)
    assert metrics.build(train_op) is None
    hook = tfhooks.LoggingHook(metrics, writers=[records])
    with tf.train.MonitoredTrainingSession(hooks=[hook]) as session:
        session.run(train_op)
    return records[0][1]


def train(path, model_dir, add_values, steps, **options):
    records = Recorder()

    def watch(model):
        add_values(model)
        return [tfhooks.LoggingHook(model.metrics, writers=[records], **options)]

    Job(path, model_dir, watch).train(steps)
    return records


def test_every_reduce_with_every_window(tmp_path):
    def add_values(model):
        for reduce in REDUCE:
            for window in WINDOW:
                values = {"float": model.loss, "int": tf.count_nonzero(model.labels > 0)}
                named = {f"{kind} {reduce} {window}": value for kind, value in values.items()}
                model.metrics.scalars(named, reduce=reduce, window=window)

    [(_, values)] = train(4, tmp_path, add_values, 7)
    steps = numpy_steps(7).values()
    cores = {
        "float": [np.mean(step.errors.reshape(4, -1) ** 2, axis=1) for step in steps],
        "int": [np.sum(step.labels.reshape(4, -1) > 0, axis=1) for step in steps],
    }
    expected = {
        f"{kind} {reduce} {window}": WINDOW[window]([REDUCE[reduce](row) for row in cores[kind]])
        for kind in cores
        for reduce in REDUCE
        for window in WINDOW
    }
    assert values == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("path", PATHS)
def test_a_ratio_is_a_sum_over_a_sum_and_absent_over_zero(tmp_path, path):
    def add_values(model):
        mask = tf.cast(model.labels > 1, tf.float32)
        model.metrics.ratio("masked", tf.reduce_sum(mask * model.errors**2), tf.reduce_sum(mask))
        model.metrics.ratio("never", 1.0, 0)

    [(_, values)] = train(path, tmp_path, add_values, 5)
    chosen = np.concatenate([step.errors[step.labels > 1] for step in numpy_steps(5).values()])
    assert values == {"masked": pytest.approx(np.mean(chosen**2), rel=1e-4)}


@pytest.mark.parametrize("path", PATHS)
def test_nan_and_infinity_on_one_core_are_logged_as_they_are(tmp_path, path):
    special = numpy_steps(2)[2].labels[10]

    def add_values(model):
        here = tf.reduce_any(tf.equal(model.labels, special))
        for how in ("mean", "max", "min"):
            model.metrics.scalar(how, tf.where(here, np.nan, 1.0), reduce=how, window=how)
        model.metrics.scalar("infinite", tf.where(here, -np.inf, 1.0))
        model.metrics.scalar("neighbour", 2.0)

    first, second = [values for _, values in train(path, tmp_path, add_values, 6, every_n_steps=3)]
    np.testing.assert_equal(list(first.values()), [np.nan, np.nan, np.nan, -np.inf, 2])
    assert list(second.values()) == [1, 1, 1, 1, 2]


@pytest.mark.parametrize("path", PATHS)
def test_every_real_dtype_and_shape_arrives(tmp_path, path):
    dtypes = ["float16", "bfloat16", "float32", "float64", "int32", "int64"]
    dtypes += ["int8", "uint8", "int16", "uint16"]

    def add_values(model):
        model.metrics.scalars({dtype: tf.cast(3.0, dtype) for dtype in dtypes})
        model.metrics.scalars({dtype: tf.constant(3, dtype) for dtype in ("uint32", "uint64")})
        model.metrics.scalars({"[1]": tf.constant([3.0]), "float": 3.0, "numpy": np.float64(3)})
        model.metrics.scalars({"bool": tf.constant(True), "True": True, "big": 2**40 + 1})

    [(_, values)] = train(path, tmp_path, add_values, 1)
    assert [values.pop(name) for name in ("bool", "True", "big")] == [1, 1, 2**40 + 1]
    assert list(values.values()) == [3] * 15
    assert {type(value) for value in values.values()} == {float}


@pytest.mark.parametrize("path", PATHS)
def test_a_variable_is_read_after_the_update(tmp_path, path):
    def add_values(model):
        count = tf.get_variable("count", [], initializer=tf.zeros_initializer(), use_resource=True)
        model.metrics.scalar("count", count)
        model.train_op = tf.group(model.train_op, count.assign_add(2))

    records = train(path, tmp_path, add_values, 60, every_n_steps=1)
    assert records.column("count") == list(range(2, 122, 2))


def test_reference_variables_of_any_width_are_read_after_the_update(tmp_path):
    dtypes = ["float16", "float32", "float64", "int32", "int64"]

    def add_values(model):
        with tf.control_dependencies([model.train_op]):
            late = tf.reduce_max(tf.ones([200, 200]) @ tf.random.uniform([200, 200])) > 0
        for dtype in dtypes:
            count = tf.Variable(0, dtype=dtype, trainable=False, use_resource=False)
            model.metrics.scalar(dtype, count)
            model.train_op = tf.group(model.train_op, count.assign_add(tf.cast(late, dtype)))

    records = train("plain", tmp_path, add_values, 30, every_n_steps=1)
    assert records == [(step, dict.fromkeys(dtypes, step)) for step in range(1, 31)]


@pytest.mark.parametrize("kind", ["accuracy", "precision", "recall"])
@pytest.mark.parametrize(
    ("labels", "predictions", "weights"),
    [
        ((6,), (6,), None),
        ((6, 1), (6,), (6,)),
        ((6,), (6, 1), (6, 1)),
        ((6, 4), (6, 4), ()),
        ((6, 4), (6, 4), (6,)),
        ((6, 4), (6, 4), (1, 4)),
    ],
)
def test_arguments_mean_what_they_mean_in_tf_metrics(metrics, kind, labels, predictions, weights):
    random = np.random.RandomState(1)
    arguments = [
        tf.constant(random.randint(0, 3, labels)),
        tf.constant(random.randint(0, 3, predictions), tf.float32),
        None if weights is None else tf.constant(random.rand(*weights), tf.float32),
    ]
    getattr(metrics, kind)("ours", *arguments)
    metrics.scalar("stock", getattr(tf.metrics, kind)(*arguments)[1])
    values = report(metrics)
    assert 0 < values["stock"] < 1
    assert values["ours"] == pytest.approx(values["stock"])


def graph_of(path, model_dir, watch, **options):
    graphs = []

    class Keep(tf.train.SessionRunHook):
        def begin(self):
            graphs.append(tf.get_default_graph())

    Job(path, model_dir, watch, **options).train(1, hooks=[Keep()])
    return graphs[0]


def test_the_outfeed_carries_three_safe_tensors(tmp_path):
    def watch(model):
        model.metrics.scalars({f"m{i}": tf.cast(model.loss, tf.bfloat16) for i in range(20)})
        model.metrics.scalar("flag", model.loss > 0)
        model.metrics.histogram("wide", tf.random.normal([100_000]))
        model.metrics.image("pictures", tf.zeros([64, 2, 2, 1], tf.uint8))
        return [tfhooks.LoggingHook(model.metrics, writers=[])]

    options = {"builder": {"logdir": tmp_path / "log"}}
    ops = graph_of(2, tmp_path, watch, **options).get_operations()
    dequeue = next(op for op in ops if op.type == "OutfeedDequeueTuple")
    assert sorted((t.dtype.name, t.shape.num_elements()) for t in dequeue.outputs) == [
        ("float32", 20),
        ("float32", (2 + 65) + (1 + 3 * 2 * 2)),
        ("int64", 2),
    ]


def test_an_unread_queue_never_blocks_the_outfeed(tmp_path, monkeypatch):
    monkeypatch.setattr(outfeed, "MAX_QUEUED_ROWS", 4)
    job = Job(2, tmp_path, lambda model: model.metrics.scalar("loss", model.loss), loop=60)
    assert job.train(60).step == 60


def test_rows_that_found_the_queue_full_are_counted(tmp_path, monkeypatch, log):
    monkeypatch.setattr(outfeed, "MAX_QUEUED_ROWS", 4)
    monkeypatch.setattr(outfeed, "_POLL_SECS", 60)
    records = Recorder()
    Job(2, tmp_path, log_loss([records], every_n_steps=1), loop=100).train(100)
    assert records.steps[:4] == [1, 2, 3, 4]  # The loop's last rows may find room again.
    assert [line.partition(",")[0] for line in log] == [f"{100 - len(records)} rows were dropped"]


def test_a_forgotten_host_call_is_an_error_on_a_tpu(tmp_path):
    def watch(model):
        model.host_call = lambda built: None
        return log_loss(None)(model)

    with pytest.raises(ValueError, match=r'"loss" cannot leave the TPU.*host_call=metrics.build'):
        Job(2, tmp_path, watch).train(1)


def test_a_thinned_out_host_call_is_refused_on_a_tpu_only(tmp_path):
    thinned = {"experimental_host_call_every_n_steps": 5}
    with pytest.raises(ValueError, match="experimental_host_call_every_n_steps=5"):
        Job(2, tmp_path, log_loss(None), tpu_config=thinned).train(1)
    assert Job("cpu", tmp_path, log_loss([]), tpu_config=thinned).train(1).step == 1


@pytest.mark.parametrize("path", PATHS)
def test_a_forgotten_train_op_is_an_error_in_training(tmp_path, path):
    def watch(model):
        own = tfhooks.HostCallBuilder()
        own.build()
        return [tfhooks.LoggingHook(own)] if path == "plain" else []

    with pytest.raises(ValueError, match=r"call metrics.build\(train_op\)"):
        Job(path, tmp_path, watch).train(1)


def train_with_more_after_build(model_dir, more):
    records = Recorder()

    def model_fn(features, mode):
        step = tf.train.get_global_step()
        weight = tf.get_variable("w", [], use_resource=True)
        updates = {"weight": weight.assign_add(1), "step": tf.assign_add(step, 1)}
        late = updates.pop(more)
        metrics = tfhooks.HostCallBuilder()
        metrics.scalar("one", 1)
        metrics.build(*updates.values())
        return tf.estimator.EstimatorSpec(
            mode,
            loss=tf.constant(0.0),
            train_op=tf.group(late, *updates.values()),
            training_hooks=[tfhooks.LoggingHook(metrics, every_n_steps=1, writers=[records])],
        )

    tf.estimator.Estimator(model_fn, str(model_dir)).train(lambda: tf.zeros(1), steps=2)
    return records


def test_an_op_that_leaves_out_the_steps_update_is_refused(tmp_path):
    with pytest.raises(ValueError, match="leaves out the global step's update"):
        train_with_more_after_build(tmp_path, "step")


def test_the_train_op_may_gain_other_updates_after_build(tmp_path):
    assert train_with_more_after_build(tmp_path, "weight").steps == [1, 2]


def test_a_value_of_unknown_rank_is_reported(metrics):
    metrics.scalar("one", tf.placeholder_with_default([2.5], shape=None))
    assert report(metrics) == {"one": 2.5}


def test_a_value_of_unknown_rank_that_is_no_scalar_is_named_by_the_run(metrics):
    metrics.scalar("val/loss", tf.placeholder_with_default([1.0, 2.0], shape=None))
    with pytest.raises(tf.errors.InvalidArgumentError, match="val_loss_must_be_a_scalar"):
        report(metrics)


def test_a_forgotten_build_is_an_error(metrics):
    with pytest.raises(RuntimeError, match="never built"):
        tf.train.MonitoredTrainingSession(hooks=[tfhooks.LoggingHook(metrics)])


@pytest.mark.parametrize(
    ("add", "message"),
    [
        (lambda m: m.scalar("x", tf.zeros([8])), r'"x" has shape \[8\].*tf.reduce_mean'),
        (lambda m: m.scalar("x", tf.placeholder(tf.float32, [None])), r'"x" has shape \[None\]'),
        (lambda m: m.scalar("x", tf.constant("text")), '"x" has dtype string'),
        (lambda m: m.scalar("x", "loss:0"), '"x" has dtype string'),
        (lambda m: m.scalar("x", 1j), '"x" has dtype complex'),
        (lambda m: m.scalar("x", None), '"x" is None'),
        (lambda m: m.scalar("x", tf.no_op()), '"x" is <tf.Operation'),
        (lambda m: m.scalar("x", tf.metrics.mean([1.0])), r'"x" has shape \[2\]'),
        (lambda m: m.scalar("x", 1, reduce="last"), "reduce must be one of.*'last'"),
        (lambda m: m.scalar("x", 1, window="first"), "window must be one of.*'first'"),
        (lambda m: m.scalar(tf.constant(1.0), "x"), "name must be a string"),
        (lambda m: m.scalar("step", 1), '"step" cannot name a metric'),
        (lambda m: m.scalar("time", 1), '"time" cannot name a metric'),
        (lambda m: m.scalars([1.0]), "takes a dict"),
        (lambda m: [m.scalar("x", 1), m.ratio("x", 1, 1)], '"x" was added twice'),
        (lambda m: [m.build(), m.scalar("x", 1)], r'"x" was added after build\(\)'),
        (lambda m: [m.build(), m.build()], "called twice"),
        (lambda m: m.histogram("x", [1.0]), r'"x".*HostCallBuilder\(logdir='),
        (lambda m: m.accuracy("x", tf.zeros([4]), tf.zeros([4, 10])), '"x" has labels.*argmax'),
        (lambda m: m.recall("x", [1, 0], [1, 0], [1, 1, 1]), '"x" has weights'),
        (lambda m: tfhooks.HostCallBuilder(every_n_steps=0), "every_n_steps must be.*not 0"),
    ],
)
def test_bad_input_names_the_value_and_the_fix(metrics, add, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        add(metrics)


def test_build_needs_a_global_step():
    with tf.Graph().as_default(), pytest.raises(RuntimeError, match="get_or_create_global_step"):
        tfhooks.HostCallBuilder().build()


def test_the_most_metrics_work_and_one_more_is_refused(metrics):
    one = tf.constant(1.0)
    metrics.scalars({f"m{i}": one for i in range(builder.MAX_METRICS)})
    with pytest.raises(ValueError, match="limit of 10,000 metrics"):
        metrics.scalar("more", one)
    assert sum(report(metrics).values()) == 10_000


@pytest.mark.skipif(IS_TF1, reason="TensorFlow 1 has mixed precision only on a GPU")
def test_automatic_mixed_precision_rounds_no_other_value(tmp_path):
    config, records = tf.ConfigProto(), Recorder()
    rewrites = config.graph_options.rewrite_options
    rewrites.auto_mixed_precision_cpu, rewrites.min_graph_nodes = rewrites.ON, -1
    with tf.Graph().as_default():
        train_op = tf.assign_add(tf.train.get_or_create_global_step(), 1)
        given = tf.get_variable("given", initializer=[419_164.0, 1e-8], use_resource=True)
        column = tf.get_variable("column", initializer=tf.fill([3001, 1], 0.1), use_resource=True)
        products = column @ tf.get_variable("one", initializer=[[1.0]], use_resource=True)
        metrics = tfhooks.HostCallBuilder(tmp_path, every_n_steps=1)
        metrics.scalars({"rounded": tf.reduce_max(products), "large": given[0], "small": given[1]})
        metrics.histogram("products", products)
        metrics.build(train_op)
        hooks = [tfhooks.LoggingHook(metrics, writers=records)]
        with tf.train.MonitoredTrainingSession(hooks=hooks, config=config) as session:
            session.run(train_op)
    assert records == [
        (1, {"rounded": np.float16(0.1), "large": 419_164, "small": np.float32(1e-8)})
    ]
    [histogram] = load_events(tmp_path).Tensors("products")
    assert tf.make_ndarray(histogram.tensor_proto)[:, 2].sum() == 3001  # No float16 holds it.


def test_a_float64_leaves_a_tpu_with_no_constant_beyond_float32s_range(tmp_path):
    """XLA splits each float64 into two float32s, which the simulator does not."""
    values, constants = {"zero": 0.0, "small": -1e-25, "large": 1e25, "infinite": np.inf}, []

    def note_constants(built):
        ops = [op for op in tf.get_default_graph().get_operations() if op.type == "Const"]
        doubles = [op.get_attr("value") for op in ops if op.outputs[0].dtype == tf.float64]
        constants.extend(n for each in doubles for n in np.abs(tf.make_ndarray(each)).ravel())
        return built

    def add_values(model):
        model.metrics.scalars(values)
        model.host_call = note_constants

    assert train(2, tmp_path, add_values, 1) == [(1, pytest.approx(values, rel=1e-12, abs=0))]
    assert {n for n in constants if not 1e-37 < n < 1e38} == {0, np.inf}
