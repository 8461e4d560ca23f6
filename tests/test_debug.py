import re

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.simulator.linear import batches, estimator, model
from tfhooks import debug
from tfhooks.testing import simulate_tpu

AT_RUN_TIME = [debug.print_checksum, debug.print_message, debug.print_shape, debug.print_tensor]
HELPERS = [*AT_RUN_TIME, debug.print_static_shape]


@pytest.fixture(params=["graph", "tf.function"])
def run(request, capfd):
    """Computes `function(value)`, with its first axis unknown. Returns that and the output."""

    def run(function, value):
        value = np.asarray(value)
        spec = tf.TensorSpec([None, *value.shape[1:]], value.dtype)
        if request.param == "tf.function":
            function = tf.function(function, [spec], autograph=False)
        capfd.readouterr()
        if request.param == "tf.function" and tf.executing_eagerly():
            return function(value).numpy(), capfd.readouterr().err
        with tf.Graph().as_default(), tf.Session() as session:
            fed = tf.placeholder(spec.dtype, spec.shape)
            return session.run(function(fed), {fed: value}), capfd.readouterr().err

    return run


@pytest.mark.parametrize(
    ("helper", "line"),
    [
        (debug.print_tensor, "run 7 x: [5 6 7]"),
        (debug.print_shape, "run 7 x: shape [3]"),
        (debug.print_static_shape, "run 7 x: static shape [None]"),
        (debug.print_message, "run 7 x"),
        (debug.print_checksum, "run 7 x: checksum 38"),
    ],
)
def test_each_helper_prints_one_line(run, helper, line):
    _, printed = run(lambda x: helper(x, "x", prefix="run 7"), [5, 6, 7])
    assert printed.splitlines().count(line) == 1


def test_a_tensor_is_printed_whole_unless_summarised(run):
    _, whole = run(lambda x: debug.print_tensor(x, "x"), np.arange(100))
    assert f"x: [{' '.join(map(str, range(100)))}]" in whole
    _, short = run(lambda x: debug.print_tensor(x, "x", summarize=2), np.arange(100))
    assert "x: [0 1 ... 98 99]" in short


def test_a_label_is_only_text(run):
    _, printed = run(lambda x: debug.print_tensor(x, "{} 100%s 'é'\\n"), [1])
    assert "{} 100%s 'é'\\n: [1]" in printed


@pytest.mark.parametrize("helper", HELPERS)
def test_values_and_gradients_pass_through(run, helper):
    def cube_and_slope(x):
        cube = helper(x, "x") ** 3
        return tf.concat([cube, tf.gradients(cube, x)[0]], 0)

    np.testing.assert_allclose(run(cube_and_slope, [1.0, 2.0])[0], [1, 8, 3, 12])


@pytest.mark.parametrize("helper", HELPERS)
def test_a_trigger_prints_a_tensor_that_nothing_uses(run, helper):
    result, printed = run(lambda x: helper(-x, "unused", trigger=x + 1), [1, 2])
    assert list(result) == [2, 3]
    assert "unused" in printed


def test_a_train_op_can_be_the_trigger(capfd):
    with tf.Graph().as_default(), tf.Session() as session:
        step = tf.get_variable("step", initializer=0, use_resource=True)
        rate = tf.get_variable("rate", initializer=0.5, use_resource=True)
        session.run(tf.global_variables_initializer())
        session.run(debug.print_tensor(rate, "rate", trigger=step.assign_add(1).op))
        assert session.run(step) == 1
    assert "rate: 0.5" in capfd.readouterr().err


@pytest.mark.parametrize("use_resource", [False, True])
def test_a_variable_is_read_after_the_op_that_is_its_trigger(capfd, use_resource):
    with tf.Graph().as_default(), tf.Session() as session:
        w = tf.get_variable("w", initializer=[0, 0], use_resource=use_resource)
        update = w.assign_add(tf.py_func(lambda: np.int32([0, 1]), [], tf.int32))
        train_op = debug.print_checksum(w, "w", trigger=tf.group(update))
        session.run(tf.global_variables_initializer())
        for _ in range(3):
            session.run(train_op)
    assert re.findall(r"w: checksum (\d)", capfd.readouterr().err) == ["2", "4", "6"]


def test_a_trigger_may_be_anything_that_a_session_fetches(capfd):
    with tf.Graph().as_default(), tf.Session() as session:
        fetches = {"train_op": tf.no_op(), "loss": tf.constant(2.0), "gradient": None}
        fetches = debug.print_message(np.ones(2), "reached", trigger=fetches)
        assert fetches.pop("gradient") is None
        assert session.run(fetches) == {"train_op": None, "loss": 2.0}
    assert "reached" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("convert", "line"),
    [
        (lambda x: tf.cast(x, tf.bfloat16), "x: [1 2.5]"),
        (lambda x: tf.complex(x, -x), 'x: ["(1,-1)" "(2.5,-2.5)"]'),
    ],
    ids=["bfloat16", "complex"],
)
def test_types_that_tf_print_shows_as_question_marks(run, convert, line):
    _, printed = run(lambda x: debug.print_tensor(convert(x), "x", trigger=x), np.float32([1, 2.5]))
    assert line in printed


def test_a_static_shape_adds_no_op(capfd):
    with tf.Graph().as_default() as graph:
        w = tf.get_variable("w", [2, 3], use_resource=True)
        for value in (w, tf.SparseTensor([[0, 1]], [1.0], [2, 3])):
            graph.finalize()
            assert debug.print_static_shape(value, "x") is value
    assert capfd.readouterr().err.count("x: static shape [2, 3]") == 2


@pytest.mark.parametrize("helper", [debug.print_checksum, debug.print_shape, debug.print_tensor])
def test_what_is_no_tensor_is_named_by_its_label(helper):
    with tf.Graph().as_default():
        for value, kind in [(None, "None"), ({"a": tf.ones(2)}, "a dict")]:
            with pytest.raises(TypeError, match=f'"gradient" is {kind}, '):
                helper(value, "gradient")


def test_a_sparse_gradient_stays_sparse(run):
    def gradient(x):
        slices = tf.IndexedSlices(x, tf.constant([2]), tf.constant([3]))
        passed = debug.print_tensor(slices, "gradient")
        assert isinstance(passed, tf.IndexedSlices)
        return passed.values

    assert "gradient: [0 0 4]" in run(gradient, np.float32([4]))[1]


@pytest.mark.parametrize(
    "values",
    [
        np.full(5000, 999.5, np.float16),
        np.full(5000, 127, np.int8),
        np.full(5000, 2**31 - 1, np.int32),
        np.array([0, 2**53 + 1]),
        np.ones(5000, bool),
        np.float32([0, 2**-40]),
        np.arange(6).reshape(2, 3),
        np.arange(6).reshape(2, 3).T,
        np.zeros(0),
        np.float32([0.25]),
    ],
)
def test_the_checksum_is_exact_for_narrow_types(run, values):
    expected = sum(index * value for index, value in enumerate(values.ravel().tolist(), 1))
    _, printed = run(lambda x: debug.print_checksum(x, "x"), values)
    text = printed.partition("x: checksum ")[2].split()[0]
    if values.dtype.kind == "f":
        assert float(text) == pytest.approx(expected, rel=1e-14, abs=0)
    else:
        assert int(text) == expected


def test_bad_arguments_are_named(run):
    with pytest.raises(TypeError, match='"words" is string'):
        run(lambda x: debug.print_checksum(tf.as_string(x), "words"), [1])
    with pytest.raises(TypeError, match="The tensor comes first"):
        run(lambda x: debug.print_tensor("label", x), [1])
    with pytest.raises(ValueError, match="summarize must be"):
        run(lambda x: debug.print_tensor(x, "x", summarize=0), [1])


@pytest.mark.parametrize("helper", AT_RUN_TIME)
def test_inside_the_tpu_loop_the_error_points_to_the_builder(tmp_path, helper):
    job = estimator(tmp_path, model(lambda loss: {"loss": helper(loss, "loss")}))
    with simulate_tpu(2), pytest.raises(ValueError, match=r'"loss".*HostCallBuilder'):
        job.train(batches, steps=1)


def test_a_tpu_job_can_print_static_shapes_and_print_on_the_host(tmp_path, capfd):
    def extras(loss):
        losses = debug.print_static_shape(tf.reshape(loss, [1]), "one core")
        return {"host_call": (lambda losses: [debug.print_shape(losses, "all cores")], [losses])}

    with simulate_tpu(2):
        estimator(tmp_path, model(extras)).train(batches, steps=1)
    printed = capfd.readouterr().err
    assert "one core: static shape [1]" in printed
    assert "all cores: shape [2]" in printed
