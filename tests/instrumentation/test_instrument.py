import functools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.instrumentation.stock_model import batches, make_estimator, series, stock_model, train
from tests.support.regression import BATCH, PATHS, RATE, Recorder, X, Y, numpy_steps, windows
from tests.support.versions import IS_TF1


def mean_losses(steps, record_steps):
    means = [np.mean([step.loss for step in window]) for window in windows(steps, record_steps)]
    return pytest.approx(dict(zip(record_steps, means)), rel=1e-4)


def batch_sizes(records):
    rates = [values for _, values in records if "steps_per_sec" in values]
    return {round(rate["examples_per_sec"] / rate["steps_per_sec"]) for rate in rates}


@pytest.mark.parametrize("path", PATHS)
def test_loss_and_throughput_are_reported_and_training_is_unchanged(path, tmp_path, log):
    records = Recorder()
    model_fn = tfhooks.instrument(stock_model(), every_n_steps=4, writers=[records])
    estimator = train(path, tmp_path, model_fn, 10)
    assert series(records, "loss") == mean_losses(10, [4, 8, 10])
    assert batch_sizes(records) == {BATCH}
    rate = series(records, "steps_per_sec")[8]
    assert series(records, "eta_secs")[8] >= 2 / rate * 0.999  # Overhead is added.
    weights = estimator.get_variable_value("w")
    np.testing.assert_allclose(weights, numpy_steps(10)[10].weights, rtol=1e-4)
    assert log == []


@pytest.mark.parametrize("mode", ["PER_HOST_V2", "BROADCAST"])
def test_the_batch_size_is_global_in_every_input_mode(mode, tmp_path):
    records = Recorder()
    config = {"per_host_input_for_training": getattr(tf.estimator.tpu.InputPipelineConfig, mode)}
    train(2, tmp_path, tfhooks.instrument(stock_model(), writers=records), 6, tpu_config=config)
    assert batch_sizes(records) == {BATCH}


def test_a_batch_of_no_static_size_is_read_from_the_pipeline(tmp_path):
    records = Recorder()
    estimator = make_estimator(
        "plain", tmp_path, tfhooks.instrument(stock_model(), writers=records)
    )
    estimator.train(lambda: tf.data.Dataset.from_tensor_slices((X[0], Y[0])).repeat(4).batch(16))
    assert batch_sizes(records) == {16}
    assert records.column("eta_secs") == []


def test_mirrored_replicas_report_the_estimators_loss_and_the_whole_batch(tmp_path, log):
    def logged(model):
        return {"training_hooks": [tf.train.LoggingTensorHook(["stats/bias"], every_n_iter=1)]}

    with tf.Graph().as_default():
        strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    records = Recorder()
    estimator = make_estimator(
        "plain",
        tmp_path,
        tfhooks.instrument(stock_model(logged), every_n_steps=1, writers=records),
        train_distribute=strategy,
        session_config=tf.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True),
    )
    estimator.train(lambda: batches({"batch_size": BATCH // 2}), steps=4)
    assert log == []
    assert series(records, "loss") == mean_losses(4, [1, 2, 3, 4])
    assert batch_sizes(records) == {BATCH}
    assert list(series(records, "stats/bias")) == [1, 2, 3, 4]


def test_a_random_op_that_a_hook_makes_keeps_its_seed(tmp_path):
    drawn = []

    class Draw(tf.train.SessionRunHook):
        def begin(self):
            self.op = tf.random_normal([])

        def end(self, session):
            drawn.append(session.run(self.op))

    def model_fn(features, mode):
        train_op = tf.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=tf.reduce_sum(features), train_op=train_op)

    for name, each in {"plain": model_fn, "watched": tfhooks.instrument(model_fn)}.items():
        config = tf.estimator.RunConfig(str(tmp_path / name), tf_random_seed=1)
        tf.estimator.Estimator(each, config=config).train(lambda: tf.ones([2]), [Draw()], steps=1)
    assert drawn[0] == drawn[1]


@pytest.mark.skipif(IS_TF1, reason="its strategies use no AutoGraph")
def test_a_model_fn_under_a_strategy_keeps_autograph(tmp_path):
    def model_fn(features, labels, mode):
        loss = tf.constant(2.0)
        if loss > 1:
            loss *= 3
        step = tf.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    with tf.Graph().as_default():
        strategy = tf.distribute.MirroredStrategy(["/cpu:0"])
    records = Recorder()
    watched = tfhooks.instrument(model_fn, writers=records)
    make_estimator("plain", tmp_path, watched, train_distribute=strategy).train(batches, steps=1)
    assert series(records, "loss") == {1: 6}


def _spec(features, **_):
    step = tf.assign_add(tf.train.get_global_step(), 1)
    return tf.estimator.EstimatorSpec("train", loss=tf.reduce_sum(features), train_op=step)


class _Model:
    def __call__(self, features, config):
        assert config.model_dir
        return _spec(features)

    def method(self, mode, features, params):
        assert (mode, params) == ("train", {})
        return _spec(features)


@pytest.mark.parametrize(
    "model_fn",
    [
        _spec,
        _Model(),
        _Model().method,
        functools.partial(lambda size, features, labels, rate: _spec(features), 1, rate=2),
    ],
    ids=["features alone", "object", "method", "partial"],
)
def test_every_kind_of_model_fn_gets_its_own_arguments(model_fn, tmp_path):
    records = Recorder()
    estimator = tf.estimator.Estimator(tfhooks.instrument(model_fn, writers=records), tmp_path)
    estimator.train(lambda: tf.ones([3]), steps=1)
    assert series(records, "loss") == {1: 3}


def test_estimator_still_refuses_a_model_fn_that_ignores_params():
    with pytest.raises(ValueError, match="does not include params"):
        tf.estimator.Estimator(tfhooks.instrument(_spec), params={"size": 1})


@pytest.mark.parametrize("mode", ["eval", "infer"])
def test_evaluation_and_prediction_are_untouched(mode):
    with tf.Graph().as_default() as graph:
        spec = tf.estimator.EstimatorSpec(mode, predictions=tf.ones([1]), loss=tf.ones([]))
        ops = len(graph.get_operations())
        assert tfhooks.instrument(lambda features, mode: spec)(None, mode) is spec
        assert len(graph.get_operations()) == ops


@pytest.mark.parametrize("path", ["cpu", 2])
def test_a_tpu_spec_keeps_its_host_call_scaffold_and_hooks(path, tmp_path):
    seen, events = [], []

    def extras(model):
        def note(errors):
            return [tf.py_func(lambda values: seen.append(values.copy()), [errors], [])]

        hook = tf.train.SessionRunHook()
        hook.begin = lambda: events.append("hook")
        return {
            "host_call": (note, {"errors": model.errors}),
            "scaffold_fn": lambda: tf.train.Scaffold(init_fn=lambda *_: events.append("scaffold")),
            "training_hooks": [hook],
        }

    records = Recorder()
    train(path, tmp_path, tfhooks.instrument(stock_model(extras, True), writers=records), 3)
    np.testing.assert_allclose(seen, [s.errors for s in numpy_steps(3).values()], atol=1e-5)
    assert events == ["hook", "scaffold"]
    assert series(records, "loss") == mean_losses(3, [3])


def test_instrumenting_twice_reports_once_to_all_writers(tmp_path, log):
    inner, both = Recorder(), Recorder()
    once = tfhooks.instrument(
        stock_model(), every_n_steps=2, writers=[inner, both, tfhooks.ConsoleWriter()]
    )
    twice = tfhooks.instrument(
        lambda features, labels, mode, params: once(features, labels, mode, params),
        writers=[both, tfhooks.ConsoleWriter()],
    )
    train(2, tmp_path, twice, 4)
    for records in (inner, both):
        assert len(records.column("loss")) == 2
        assert series(records, "loss") == mean_losses(4, [2, 4])
    assert sum("| loss" in line for line in log) == 2


def test_a_model_fn_with_tfhooks_of_its_own_keeps_them(tmp_path):
    own, added = Recorder(), Recorder()

    def extras(model):
        metrics = tfhooks.HostCallBuilder()
        metrics.scalar("loss", model.loss)
        hook = tfhooks.LoggingHook(metrics, every_n_steps=2, writers=own)
        return {"host_call": metrics.build(model.train_op), "training_hooks": [hook]}

    train(2, tmp_path, tfhooks.instrument(stock_model(extras, True), writers=added), 4)
    assert series(own, "loss") == mean_losses(4, [2, 4])
    assert series(added, "loss") == mean_losses(4, [4])


def test_a_job_with_no_room_for_rows_still_trains_and_reports_by_loop(tmp_path, log):
    records = Recorder()
    model_fn = tfhooks.instrument(stock_model(), every_n_steps=3, writers=records)
    config = {"experimental_host_call_every_n_steps": 3}
    train(1, tmp_path, model_fn, 9, tpu_config=config)
    expected = {step: numpy_steps(9)[step].loss for step in (3, 6, 9)}
    assert series(records, "loss") == pytest.approx(expected, rel=1e-4)
    assert batch_sizes(records) == {BATCH}
    assert len(log) == 1
    assert "experimental_host_call_every_n_steps=3" in log[0]


@pytest.mark.parametrize("path", ["plain", 2])
def test_scalars_are_found_by_the_names_they_have_on_a_cpu(path, tmp_path):
    def extras(model):
        tf.constant(RATE, name="learning_rate")

    records = Recorder()
    scalars = {"lr": "learning_rate", "bias": "stats/bias:0", "done": "global_step"}
    model_fn = tfhooks.instrument(stock_model(extras), scalars=scalars, writers=records)
    train(path, tmp_path, model_fn, 3)
    bias = np.mean([step.errors for step in numpy_steps(3).values()])
    values = next(values for _, values in records if "loss" in values)
    assert [values[name] for name in scalars] == pytest.approx([RATE, bias, 2], rel=1e-4)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ("bias", "not in the graph. Near matches: stats/bias"),
        ("stats/bais", "Near matches: stats/bias"),
        ("errors", r"float32 of shape \(12,\)"),
    ],
)
def test_a_wrong_scalar_is_refused_before_the_first_step(tensor, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(2, tmp_path, tfhooks.instrument(stock_model(), scalars={"x": tensor}), 3)
    assert tf.train.latest_checkpoint(str(tmp_path)) is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"every_n_steps": 0}, "every_n_steps"),
        ({"batch_size": 0.5}, "batch_size"),
        ({"scalars": ["lr"]}, "names of tensors"),
        ({"scalars": {"step": "global_step"}}, "cannot name a metric"),
        ({"writers": "log.jsonl"}, "not a writer"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfhooks.instrument(stock_model(), **options)
