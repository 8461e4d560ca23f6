import re
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from tests.cli.scripts import finish, start, write_script
from tests.support.versions import IS_TF1
from tfhooks.cli import main

TRAIN = "on_tpu(cores=2).train(input_fn, steps=5)"
EXAMPLES = Path(__file__).parents[2] / "tpu_examples"

# The line with "# here" is the one to blame.
FAULTS = {
    "hook tensor": (
        "hooks.append(tf.train.LoggingTensorHook({'loss': loss}, 10))  # here",
        'LoggingTensorHook cannot fetch "mse:0"',
    ),
    "hook name": (
        "hooks.append(tf.train.LoggingTensorHook(['learning_rate'], 10))  # here",
        'LoggingTensorHook cannot fetch "learning_rate:0"',
    ),
    "own hook": (
        """
        worst = tf.reduce_max(errors)  # here
        class Watch(tf.train.SessionRunHook):
            def before_run(self, context):
                return tf.train.SessionRunArgs(worst)
        hooks.append(Watch())""",
        "Watch cannot fetch",
    ),
    "summary": ("tf.summary.scalar('fit', loss)  # here", 'The v1 summary "fit"'),
    "print": (
        """
        with tf.control_dependencies([tf.print(loss)]):  # here
            loss = tf.identity(loss)""",
        "tf.print cannot run",
    ),
    "py_func": (
        "loss += tf.reshape(tf.py_func(abs, [tf.reduce_sum(labels)], tf.float32), [])  # here",
        "py_func cannot run",
    ),
    "string": (
        "loss += tf.strings.to_number(tf.as_string(labels[0]))  # here",
        "cannot compute with strings",
    ),
    "dynamic shape": (
        "loss += tf.reduce_sum(tf.random.uniform([tf.cast(labels[0], tf.int32)]))  # here",
        "dynamic shape",
    ),
    "rank 0": (
        "host_call = lambda value: [value], [tf.reduce_min(errors)]  # here",
        "argument 0 is a scalar (rank 0)",
    ),
}


def check(capsys, main_lines=TRAIN, model=""):
    code = main(["check", write_script(main_lines, model)])
    return (code, *capsys.readouterr())


def findings(out):
    """`{line number: problem}`. Each finding must quote its line, and give a fix."""
    found = re.findall(r"^train\.py:(\d+): (.*)\n    > (.*)\n    Fix: \w", out, re.MULTILINE)
    lines = Path("train.py").read_text().splitlines()
    assert all(lines[int(number) - 1].strip() == source for number, _, source in found)
    assert f"\n{len(found)} problem" in out, out
    return {int(number): problem for number, problem, _ in found}


def lines_with(text):
    lines = Path("train.py").read_text().splitlines()
    return [number for number, line in enumerate(lines, start=1) if text in line]


def test_a_sound_script_passes_and_nothing_of_the_users_is_touched(capsys):
    Path("model").mkdir()
    Path("model/checkpoint").write_text('model_checkpoint_path: "model.ckpt-5"')
    script = f"""
        try:
            {TRAIN}
        except Exception:
            pass
        open("model/results.txt", "w").close()"""
    model = "hooks.append(tf.train.LoggingTensorHook({'w': weights, 'step': 'global_step'}, 10))"
    code, out, _ = check(capsys, script, model)
    assert (code, out.startswith("No problem found")) == (0, True)
    assert [path.name for path in Path("model").iterdir()] == ["checkpoint"]


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_found_at_its_line(fault, capsys):
    lines, message = FAULTS[fault]
    code, out, _ = check(capsys, model=lines)
    assert code == 1
    assert list(findings(out)) == lines_with("# here")
    assert message in out


def test_all_faults_are_found_in_one_go(capsys):
    script = f"""
        def input_fn(params):
            examples = tf.data.Dataset.from_tensor_slices((X[0], Y[0])).repeat()
            return examples.batch(params["batch_size"])  # here
        {TRAIN}"""
    faults = [re.sub(r"\n {8}", "\n", lines) for lines, _ in FAULTS.values()]
    alone = "optimizer = tf.train.GradientDescentOptimizer(RATE)"
    code, out, _ = check(capsys, script, "\n".join([*faults, alone]))
    assert code == 1
    assert list(findings(out)) == sorted(lines_with("# here") + lines_with("optimizer.minimize"))
    assert "CrossShardOptimizer(optimizer)" in out
    assert "drop_remainder=True" in out


def test_sums_across_cores_in_the_model_do_not_hide_a_missing_optimizer(capsys):
    model = """
        loss += tf.tpu.cross_replica_sum(loss)
        optimizer = tf.train.GradientDescentOptimizer(RATE)"""
    _, out, _ = check(capsys, model=model)
    assert list(findings(out)) == lines_with("optimizer.minimize")


# Each of these models sets `updates`, which take the place of the script's own.
BY_UPDATES = """
alone = tf.train.GradientDescentOptimizer(RATE)
gradient, = tf.gradients(loss, weights)
{}
optimizer.minimize = lambda *_: tf.group(updates, tf.train.get_global_step().assign_add(1))"""
ACCUMULATION = """
total = tf.get_variable("total", [5], trainable=False, use_resource=True)
with tf.control_dependencies([total.assign_add(gradient)]):
    is_due = tf.equal(tf.train.get_global_step() % 2, 1)
    updates = tf.cond(is_due, lambda: {}.apply_gradients([(total * 1, weights)]), tf.no_op)  # here
"""
SHARING = {
    "sums in any scope": """
with tf.name_scope("reduce_grad"):
    updates = alone.apply_gradients([(tf.tpu.cross_replica_sum(gradient), weights)])""",
    "a loss that waits for the update": """
updates = optimizer.minimize(loss)
with tf.control_dependencies([updates]):
    loss = tf.identity(loss)""",
    "accumulation": ACCUMULATION.format("optimizer"),
    "an embedding": """
table = tf.get_variable("table", [7, 3], use_resource=True)
loss += tf.reduce_sum(tf.nn.embedding_lookup(table, tf.cast(labels > 0, tf.int32)))
updates = optimizer.minimize(loss)""",
}
NOT_SHARING = {
    "a moving average is summed": """
mean = tf.get_variable("mean", [], trainable=False, use_resource=True)
with tf.control_dependencies([mean.assign(tf.tpu.cross_replica_sum(labels[0]))]):
    updates = alone.minimize(loss)  # here""",
    "a function has a sum": """
loss += tf.function(lambda x: tf.tpu.cross_replica_sum(x), autograph=False)(loss)
updates = alone.minimize(loss)  # here""",
    "one of two optimizers": """
other = tf.get_variable("other", [], use_resource=True)
updates = [optimizer.minimize(loss)]
updates += [alone.minimize(tf.square(other - labels[0]), var_list=[other])]  # here""",
    "accumulation": ACCUMULATION.format("alone"),
    "an update by hand": "updates = weights.assign(weights - gradient)  # here",
}


@pytest.mark.parametrize("style", SHARING)
def test_gradients_may_be_shared_in_any_way(style, capsys):
    code, out, _ = check(capsys, model=BY_UPDATES.format(SHARING[style]))
    assert code == 0, out


@pytest.mark.parametrize("style", NOT_SHARING)
def test_each_update_that_is_not_shared_is_found(style, capsys):
    _, out, _ = check(capsys, model=BY_UPDATES.format(NOT_SHARING[style]))
    assert list(findings(out)) == lines_with("# here")
    assert "do not share their gradients" in out


def test_one_core_has_nothing_to_share(capsys):
    model = "optimizer = tf.train.GradientDescentOptimizer(RATE)"
    assert check(capsys, "on_tpu(cores=1).train(input_fn, steps=5)", model)[0] == 0


def test_a_result_of_unknown_shape_raises_no_further_alarm(capsys):
    model = """
        rows = tf.py_func(abs, [features], tf.float32)  # here
        logits = tf.matmul(rows, tf.tile(weights[:, None], [1, 2]))
        loss += tf.losses.sparse_softmax_cross_entropy(tf.cast(labels > 0, tf.int32), logits)"""
    assert list(findings(check(capsys, model=model)[1])) == lines_with("# here")


def test_a_loop_without_a_bound_is_one_problem_with_its_fix(capsys):
    model = "loss = tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x * x), (0, loss))[1]"
    problems = findings(check(capsys, model=model)[1])
    assert len(problems) == 1
    assert re.search("maximum_iterations|a bound on its iterations", *problems.values())


def test_a_script_that_swallows_every_exception_is_ended_too():
    script = f"""
        for attempt in range(2):
            try:
                {TRAIN}
            except:
                pass
            open("results", "w").close()"""
    code, out, _ = finish(start("check", write_script(script, FAULTS["print"][0])))
    assert (code, list(findings(out))) == (1, lines_with("# here"))
    assert not Path("results").exists()


def test_a_hook_that_is_passed_to_train_is_checked(capsys):
    script = """
        hook = tf.train.LoggingTensorHook({"loss": "mse"}, 10)  # here
        on_tpu().train(input_fn, [hook], 5)"""
    assert list(findings(check(capsys, script)[1])) == lines_with("# here")


def test_a_v1_summary_in_a_host_call_is_found(capsys):
    model = "host_call = lambda e: [tf.summary.histogram('errors', e)], [errors]  # here"
    problems = findings(check(capsys, model=model)[1])
    assert problems == {lines_with("# here")[0]: "A v1 summary cannot run in a host_call."}


def test_a_builder_without_its_host_call_is_found(capsys):
    model = """
        import tfhooks
        metrics = tfhooks.HostCallBuilder()
        metrics.scalar("loss", loss)
        metrics.build(loss)
        hooks.append(tfhooks.LoggingHook(metrics))"""
    code, out, _ = check(capsys, model=model)
    assert code == 1
    assert "host_call=metrics.build(train_op)" in out


def test_what_instrument_takes_over_is_no_problem(capsys):
    script = f"import tfhooks; model_fn = tfhooks.instrument(model_fn); {TRAIN}"
    model = "\n".join([FAULTS["hook tensor"][0], "tf.summary.histogram('errors', errors)"])
    assert check(capsys, script, model)[0] == 0
    assert not Path("model").exists()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("on_tpu(cores=16).train(input_fn, steps=5)", "must be divisible"),
        (
            "batches = input_fn\n"
            "def input_fn(params): return batches(params).map(lambda x, y: (x, tf.as_string(y)))\n"
            "original = model_fn\n"
            "def model_fn(features, labels, mode, params):\n"
            "    return original(features, features[:, 0], mode, params)\n" + TRAIN,
            "string",
        ),
    ],
    ids=["batch size", "text"],
)
def test_what_builds_only_for_a_cpu_is_a_problem(script, message, capsys):
    code, out, _ = check(capsys, script)
    assert code == 1
    assert re.match(rf"train\.py:\d+: The graph builds for a CPU.*{message}", out)


@pytest.mark.parametrize(
    ("script", "model", "message"),
    [
        ("", "", "The script ended before it trained"),
        ("sys.exit(3)", "", "exited with 3 before"),
        ("import missing", "", "(No module named 'missing') before"),
        (TRAIN, "missing", "training graph raised NameError"),
        ("plain().train(input_fn)", "", "a plain Estimator"),
        ("on_tpu(False).train(input_fn)", "", "use_tpu=False"),
        ("on_tpu().evaluate(input_fn, 1); open('results', 'w')", "", "evaluate() before train()"),
        ("list(on_tpu().predict(input_fn)); open('results', 'w')", "", "predict() before train()"),
    ],
)
def test_a_check_that_cannot_run_says_why(script, model, message, capsys):
    code, out, err = check(capsys, script, model)
    assert (code, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("example", "flag"), [("digits", "--use_tpu"), ("transformer", "--simulate_tpu")]
)
def test_the_examples_pass(example, flag):
    verbosity = tf.logging.get_verbosity()
    try:
        assert main(["check", str(EXAMPLES / f"{example}.py"), flag, "--model_dir=model"]) == 0
    finally:
        tf.logging.set_verbosity(verbosity)
    assert not Path("model").exists()


LATER_CALLS = """
    if mode != "train":
        {}
        guesses = {{"guesses": errors}}
        return tf.estimator.tpu.TPUEstimatorSpec(mode, guesses, loss + tf.reduce_sum(errors))"""
THROUGH_PYTHON = (
    "if mode == '{}': errors = tf.ensure_shape(tf.py_func(abs, [errors], 1), errors.shape)  # here"
)
EVERYTHING = """
    estimator = on_tpu(cores=2)
    estimator.train(input_fn, steps=5)
    estimator.evaluate(input_fn, steps=1)
    list(estimator.predict(lambda params: input_fn(params).map(lambda x, y: x)))"""


def check_all(capsys, script, lines="pass"):
    write_script(script, LATER_CALLS.format(lines))
    source = Path("train.py").read_text()
    Path("train.py").write_text(source.replace("- labels", "- (0 if labels is None else labels)"))
    return main(["check", "train.py"]), capsys.readouterr().out


@pytest.mark.parametrize(("mode", "word"), [("eval", "evaluation"), ("infer", "prediction")])
def test_evaluation_and_prediction_are_checked(mode, word, capsys):
    code, out = check_all(capsys, EVERYTHING, THROUGH_PYTHON.format(mode))
    assert code == 1
    assert findings(out)[lines_with("# here")[0]].startswith(f"In {word}: py_func cannot run")


def test_the_result_says_what_was_checked_and_is_all_of_stdout(capsys):
    code, out = check_all(capsys, f"\n    print('noise'){EVERYTHING}")
    steps = "the training, evaluation and prediction steps"
    assert (code, out) == (0, f"No problem found: {steps} build for 2 cores, and compile.\n")


def test_an_evaluation_that_the_script_does_not_make_is_not_checked(capsys):
    script = f"{TRAIN}\nif '--eval' in sys.argv: on_tpu().evaluate(input_fn, 1)"
    assert check_all(capsys, script, THROUGH_PYTHON.format("eval"))[0] == 0


@pytest.mark.parametrize(
    "evaluation",
    [
        "estimator.train(input_fn, steps=1); estimator.evaluate(ragged, 1)",
        "tf.estimator.train_and_evaluate(estimator, tf.estimator.TrainSpec(input_fn, 1), spec)",
    ],
)
def test_the_evaluations_own_input_is_checked(evaluation, capsys):
    script = f"""
        ragged = lambda params: input_fn(params).unbatch().batch(params["batch_size"])  # here
        estimator, spec = on_tpu(cores=2), tf.estimator.EvalSpec(ragged)
        {evaluation}"""
    assert list(findings(check_all(capsys, script)[1])) == lines_with("# here")


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        ("import socket; socket.socket().connect(('127.0.0.1', 9))", "about to use the network"),
        ("os.system('rm kept')", "was about to start a program"),
        ("time.sleep(60)", "was about to wait"),
        ("open('model/checkpoint')", "raised FileNotFoundError"),
    ],
)
def test_after_training_a_script_is_ended_before_it_has_an_effect(act, reason, capsys):
    Path("kept").touch()
    code, out = check_all(capsys, f"{TRAIN}; {act}; on_tpu().evaluate(input_fn, 1)")
    assert (code, Path("kept").exists()) == (0, True)
    assert re.search(f"\nSkipped: any later evaluation or prediction, because .*{reason}", out)


@pytest.mark.parametrize(
    ("term", "code"),
    [
        ("tf.image.resize_nearest_neighbor(errors[None, :, None, None], [3, 3], True)", 0),
        ("tf.matmul(*[tf.cast(features[:5], tf.int64)] * 2)", 1),
        ("tf.random.normal([2], dtype=tf.float64)", 1),
        ("tf.abs(tf.cast(labels, tf.complex128))", 1),
    ],
)
def test_the_verdict_on_an_op_is_the_tpus(term, code, capsys):
    model = f"loss += tf.reduce_sum(tf.cast({term}, tf.float32))"
    result = check(capsys, model=model)
    assert result[0] == code, result[1]


@pytest.mark.skipif(IS_TF1, reason="its TPUEstimator refuses a scalar")
def test_broadcast_input_on_a_pod_may_send_a_scalar(capsys):
    script = """
        tpu = tf.estimator.tpu
        config = tpu.RunConfig(tpu.TPUConfig(2, 32, None, tpu.InputPipelineConfig.BROADCAST))
        estimator = tpu.TPUEstimator(model_fn, "model", config, train_batch_size=BATCH)
        estimator.train(input_fn, steps=1)"""
    code, out, _ = check(capsys, script, FAULTS["rank 0"][0])
    assert (code, "for 32 cores" in out) == (0, True), out


def test_a_build_that_cannot_compile_looks_ops_up_and_says_what_it_skipped(capsys, monkeypatch):
    from tfhooks.compat import xla

    xla.can_compile()
    for name in ("tfhooks.compat.xla.can_compile", "tfhooks.cli.check.can_compile"):
        monkeypatch.setattr(name, lambda: False)
    monkeypatch.delattr(xla, "run")
    code, out, _ = check(capsys, model=FAULTS["py_func"][0])
    assert (code, list(findings(out))) == (1, lines_with("# here"))
    assert "Skipped: compiling" in out
