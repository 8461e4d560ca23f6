import contextlib
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.diagnosis.planted import (
    BATCH,
    CAUSES,
    EXAMPLE,
    STEP,
    findings_in,
    model_with,
    train,
    watched,
)
from tests.support.clusters import run_cluster
from tests.support.python import run_python
from tests.support.versions import IS_TF1, LOST_ESTIMATOR
from tfhooks.check.computation import Computation
from tfhooks.check.xla import find_problems
from tfhooks.job.training import forget_trainings


@pytest.fixture(autouse=True)
def nothing_is_switched_off(log):
    yield
    forget_trainings()
    assert not [line for line in log if "switched off" in line], "\n".join(log)


def finding_of(folder, model_fn, **options):
    with contextlib.suppress(tf.train.NanLossDuringTrainingError):
        train("plain", folder, watched(model_fn), **options)
    [finding] = findings_in(folder)
    return finding


@pytest.mark.parametrize("name", CAUSES)
def test_each_cause_gets_its_line_step_and_phase(name, tmp_path):
    cause = CAUSES[name]
    finding = finding_of(tmp_path, model_with(cause.plant))
    assert {key: finding[key] for key in cause.expected} == cause.expected
    assert cause.fix in finding["fix"]


@pytest.mark.parametrize("name", CAUSES)
def test_on_simulated_cores_it_gets_its_core_too(name, tmp_path):
    if name == "gradient_in_a_loop" and not tf.control_flow_v2_enabled():
        pytest.skip("On a TPU, the line of a gradient inside a loop needs control flow v2.")
    expected = {**CAUSES[name].expected, "core": 1}
    if expected["phase"] == "update":
        expected["core"] = None
    if expected["example"] is not None:
        is_known = expected["phase"] != "backward" and expected["op"] != "Softmax"
        expected["example"] = EXAMPLE - BATCH // 2 if is_known else None
    with pytest.raises(tfhooks.NonFiniteError) as caught:
        train(2, tmp_path, watched(model_with(CAUSES[name].plant), nan_guard=True))
    [finding] = findings_in(tmp_path)
    assert {key: finding[key] for key in expected} == expected
    assert caught.value.finding.as_json() == finding


def test_the_job_ends_with_tensorflows_error_and_the_whole_message_is_logged(tmp_path, log):
    model_fn = watched(model_with(CAUSES["zero_by_zero"].plant, use_resource=False))
    with pytest.raises(tf.train.NanLossDuringTrainingError) as caught:
        train("plain", tmp_path, model_fn, save_checkpoints_steps=2)
    assert type(caught.value) is tf.train.NanLossDuringTrainingError
    [shown] = log
    assert shown.partition(": ")[2] == (
        "The loss became NaN at step 3. It began in the forward pass: RealDiv gave NaN for example "
        "5 of the batch, where its inputs were 0 and 0. The newest checkpoint from before it is "
        f"{tmp_path}/model.ckpt-2.\n"
        "    > return m.h * m.p / m.p  # here\n"
        "    Fix: Add a small number to the divisor, or use tf.math.divide_no_nan."
    )


@pytest.mark.parametrize(("path", "rate"), [("plain", 1e3), (2, 1e3), ("plain", 1e25)])
def test_a_divergence_is_called_one(path, rate, tmp_path):
    model_fn = watched(model_with(lambda m: tf.square(m.h), rate=rate), nan_guard=True)
    with pytest.raises(tfhooks.NonFiniteError) as caught:
        train(path, tmp_path, model_fn, steps=20)
    finding = caught.value.finding
    assert (finding.phase, finding.op, finding.step) == ("update", "Square", caught.value.step)
    assert f"diverged at a learning rate of {rate:.3g}" in finding.message
    assert '"w" grew from 0.5 at step 0' in finding.message
    assert ("the loss rose from" in finding.message) == (rate == 1e3)


@pytest.mark.parametrize("use_resource", [False, True])
def test_the_failing_steps_own_dropout_is_replayed(use_resource, tmp_path):
    """Only one mask in 2**32 makes the logarithm's input 0."""

    def plant(m):
        mask = tf.nn.dropout(tf.ones([32]), rate=0.5)
        kept = tf.py_func(lambda values: values, [mask], tf.float32)
        distance = tf.reduce_sum(tf.abs(mask - kept)) + tf.reduce_min(m.p)
        return m.h * tf.log(distance)  # here

    finding = finding_of(tmp_path, model_with(plant, use_resource=use_resource))
    assert (finding["op"], finding["step"]) == ("Log", STEP)
    assert finding["source"].endswith("# here")


def test_a_cause_that_depends_on_the_step_is_replayed_at_that_step(tmp_path):
    def plant(m):
        return m.h / tf.cast(m.step - 3, tf.float32)

    finding = finding_of(tmp_path, model_with(plant))
    assert (finding["op"], finding["step"]) == ("RealDiv", 4)


def test_a_py_func_is_not_called_again_and_is_blamed_only_for_its_own(tmp_path):
    calls = []

    def through_python(function, tensor):
        result = tf.py_func(lambda x: calls.append(1) or function(x), [tensor], tf.float32)
        return tf.reshape(result, [BATCH])

    passes_on = model_with(lambda m: m.h * through_python(lambda x: x, m.p / m.p))
    assert finding_of(tmp_path / "a", passes_on)["op"] == "RealDiv"
    assert len(calls) == STEP
    makes = model_with(lambda m: m.h * through_python(lambda x: x + np.where(x, x, np.nan), m.p))
    assert finding_of(tmp_path / "b", makes)["op"] == "PyFunc"


def test_what_cannot_be_run_again_gets_no_line(tmp_path):
    def plant(m):
        taken = lambda: tf.reshape(tf.py_func(np.copy, [tf.log(m.p)], tf.float32), [BATCH])  # noqa: E731
        return m.h * tf.cond(m.step >= 0, taken, lambda: m.p)

    finding = finding_of(tmp_path, model_with(plant))
    assert (finding["place"], finding["phase"], finding["step"]) == (None, None, STEP)
    assert "finite up to step 2" in finding["message"]
    assert "it has a PyFunc op inside a loop or a conditional" in finding["message"]


def test_a_sum_of_gradients_is_traced_to_the_run_that_spoilt_it(tmp_path):
    def plant(m):
        m.loss = tf.reduce_mean(tf.sqrt(m.p * tf.exp(m.h)))
        total = tf.get_variable("total", initializer=[0.0, 0.0], trainable=False, use_resource=True)
        with tf.control_dependencies([total.assign_add(tf.gradients(m.loss, m.w)[0])]):
            step = m.step.assign_add(1)
            update = lambda: tf.group(m.w.assign_sub(0.01 * total.read_value()))  # noqa: E731
            m.train_op = tf.cond(tf.equal(step % 5, 0), update, tf.no_op)

    finding = finding_of(tmp_path, model_with(plant), steps=7)
    assert (finding["op"], finding["phase"], finding["step"]) == ("Sqrt", "backward", STEP)


def test_a_sparse_update_is_checked_in_its_own_step(tmp_path):
    def plant(m):
        table = tf.get_variable("table", initializer=tf.ones([9]))
        m.loss = tf.reduce_mean(tf.gather(table, [tf.cast(m.step, tf.int32)])) * m.all_p
        optimizer = tf.train.RMSPropOptimizer(0.1, decay=0.0, epsilon=0.0)
        with tf.control_dependencies([m.loss]):
            m.train_op = optimizer.minimize(m.loss, m.step, [table])

    finding = finding_of(tmp_path, model_with(plant))
    assert (finding["phase"], finding["step"], finding["names"]) == ("update", STEP, ["table"])


def test_a_resume_from_a_spoilt_checkpoint_is_told_the_first_cause(tmp_path, log):
    model_fn = model_with(CAUSES["norm_at_0"].plant)
    first = finding_of(tmp_path, model_fn, steps=STEP)
    forget_trainings()
    assert finding_of(tmp_path, model_fn) == first
    assert log == [log[0]] * 2


def scaled(extra, start=2.0**20):
    """By default, the scale starts so high that the first steps are skipped."""

    def plant(m):
        m.loss = tf.reduce_mean(tf.cast(tf.square(tf.cast(m.h, tf.float16)), tf.float32) + extra(m))
        scale = tf.train.experimental.DynamicLossScale(start)
        optimizer = tf.train.GradientDescentOptimizer(0.01)
        optimizer = tf.train.experimental.MixedPrecisionLossScaleOptimizer(optimizer, scale)
        m.train_op = optimizer.minimize(m.loss, m.step)

    return plant


def with_dropout_and_a_mask(m):
    scores = tf.nn.dropout(m.pair, rate=0.5, seed=1) + tf.log([1.0, 0.0])
    m.loss = tf.reduce_mean(tf.nn.softmax(scores)[:, 0] * tf.nn.dropout(m.h, rate=0.5))
    m.train_op = tf.train.AdamOptimizer(0.1).minimize(m.loss, m.step)


def with_a_weight_that_is_meant_to_be_infinite(m):
    bias = tf.get_variable("bias", initializer=[0.0, -np.inf], use_resource=True)
    m.loss = tf.reduce_mean(tf.nn.softmax(m.pair + bias)[:, 0] * m.h)
    m.train_op = tf.train.GradientDescentOptimizer(0.1).minimize(m.loss, m.step)


def with_its_own_skipping(m):
    m.loss = tf.reduce_mean(tf.sqrt(m.p * tf.exp(m.h)))
    [gradient] = tf.gradients(m.loss, m.w)
    update = lambda: tf.group(m.w.assign_sub(0.1 * gradient))  # noqa: E731
    m.train_op = tf.group(
        tf.cond(tf.is_finite(tf.norm(gradient)), update, tf.no_op), m.step.assign_add(1)
    )


@pytest.mark.parametrize(
    "plant",
    [
        with_dropout_and_a_mask,
        with_a_weight_that_is_meant_to_be_infinite,
        with_its_own_skipping,
        scaled(lambda m: m.h),
    ],
)
def test_a_healthy_job_has_no_finding_and_the_same_weights_bit_for_bit(plant, tmp_path):
    weights = [
        train("plain", tmp_path / name, model_fn, 8, tf_random_seed=3).get_variable_value("w")
        for name, model_fn in [("bare", model_with(plant)), ("ours", watched(model_with(plant)))]
    ]
    assert weights[0].tobytes() == weights[1].tobytes() != np.float32([0.5, 0.25]).tobytes()
    assert findings_in(tmp_path / "ours") == []


def test_with_loss_scaling_a_true_cause_is_still_found(tmp_path):
    finding = finding_of(tmp_path, model_with(scaled(lambda m: m.p / m.p, start=8.0)))
    assert (finding["op"], finding["step"]) == ("RealDiv", STEP)


def test_a_healthy_step_has_no_further_call_into_the_session(tmp_path, monkeypatch):
    calls, real = [], tf.Session.run
    monkeypatch.setattr(tf.Session, "run", lambda *a, **k: calls.append(1) or real(*a, **k))
    model_fn = model_with(with_dropout_and_a_mask)
    train("plain", tmp_path / "off", watched(model_fn, ignore="not_finite"))
    without = len(calls)
    train("plain", tmp_path / "on", watched(model_fn))
    assert len(calls) == 2 * without > 0


@pytest.mark.skipif(IS_TF1, reason="1.15 cannot switch it on")
def test_it_works_with_op_determinism(tmp_path):
    from tensorflow.python.framework import config

    config.enable_op_determinism()
    try:
        finding = finding_of(tmp_path, model_with(CAUSES["log_of_0"].plant), tf_random_seed=1)
    finally:
        config.disable_op_determinism()
    assert finding["place"] == CAUSES["log_of_0"].expected["place"]


def test_under_a_strategy_it_names_the_replica(tmp_path):
    def plant(m):
        m.loss = tf.reduce_mean(tf.sqrt(m.p * tf.exp(m.h)))
        m.train_op = tf.train.GradientDescentOptimizer(0.1).minimize(m.loss, m.step)

    with tf.Graph().as_default():
        strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    session_config = tf.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True)
    config = {"train_distribute": strategy, "session_config": session_config}
    finding = finding_of(tmp_path, model_with(plant), **config)
    # The replicas take batches in turn, so the third is replica 0's in the second step.
    seen = [finding[key] for key in ("op", "phase", "step", "core", "example")]
    assert seen == ["Sqrt", "backward", 2, 0, EXAMPLE]


@pytest.mark.parametrize(("path", "is_built_first"), [("plain", True), (2, True), (2, False)])
def test_the_guard_alone_gives_it_too(path, is_built_first, tmp_path):
    def hooks(m):
        metrics = tfhooks.HostCallBuilder()
        metrics.scalar("loss", m.loss)
        host_call = metrics.build(m.train_op) if is_built_first else None
        guard = tfhooks.NanGuardHook(metrics)
        host_call = host_call if is_built_first else metrics.build(m.train_op)
        return {"training_hooks": [guard], **({"host_call": host_call} if host_call else {})}

    cause = CAUSES["the_branch_not_taken"]
    with pytest.raises(tfhooks.NonFiniteError) as caught:
        train(path, tmp_path, model_with(cause.plant, hooks=hooks))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.step, error.finding.step, error.finding.phase) == (STEP + 1, STEP, "backward")
    assert error.finding.as_json()["place"] == cause.expected["place"]
    assert error.finding.source in str(error)


def test_on_cores_the_last_step_of_a_loop_is_guarded_too(tmp_path):
    model_fn = watched(model_with(CAUSES["norm_at_0"].plant), nan_guard=True)
    with pytest.raises(tfhooks.NonFiniteError, match='"w" is nan at step 3'):
        train(2, tmp_path, model_fn, steps=STEP)


def test_on_cores_two_possible_lines_are_listed_and_neither_is_named(tmp_path):
    def plant(m):
        one = tf.log(m.p)
        return m.h * (one - 1 / m.p)

    with pytest.raises(tfhooks.NonFiniteError) as caught:
        train(2, tmp_path, watched(model_with(plant), nan_guard=True))
    assert caught.value.finding.place is None
    assert caught.value.finding.message.count("test_not_finite.py:") == 2


def test_the_probes_compile_under_xla(tmp_path):
    problems = []

    class Compile(tf.train.SessionRunHook):
        def begin(self):
            graph = tf.get_default_graph()
            problems.append(find_problems(Computation(graph), machine_code=True))

    def plant(m):
        names = ("in_map_fn", "in_a_conditional", "beside_harmless_infinities", "norm_at_0")
        return tf.add_n([CAUSES[name].plant(m) for name in names])

    model_fn = model_with(plant, hooks=lambda m: {"training_hooks": [Compile()]})
    train(2, tmp_path, watched(model_fn, nan_guard=True), steps=1)
    assert [list(found) for found in problems] == [[]]


def test_the_manual_begins_with_the_command_and_its_real_output(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "nan.md").read_text(encoding="utf-8")
    command, shown, script = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:3]
    (tmp_path / "boxes.py").write_text(script)
    printed = run_python("-m", *command.split(), cwd=tmp_path, expect=1).stderr
    assert " ".join(shown.split()) in " ".join(printed.split())


@pytest.mark.skipif(LOST_ESTIMATOR, reason="TensorFlow has removed Estimator's coordinator")
@pytest.mark.parametrize(
    ("kind", "other"), [("parameter_server", "ps"), ("multi_worker", "worker")]
)
def test_in_a_cluster_the_worker_that_made_it_names_the_line(kind, other, tmp_path):
    job = Path(__file__).with_name("cluster_job.py")
    tasks = run_cluster(job, {"chief": 1, other: 1}, kind, tmp_path, timeout_secs=60)
    output = "".join(task.output for task in tasks.values())
    assert re.search(r"cluster_job\.py:\d+: .* in the gradient of Sqrt: SqrtGrad gave inf", output)
    assert "switched off" not in output
