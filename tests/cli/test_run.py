import json
import os
import pty
import sys
from pathlib import Path

import pytest

import tfhooks
from tests.cli.scripts import logged, write_script
from tests.instrumentation.stock_model import tensorflow_lines
from tests.instrumentation.test_instrument import mean_losses
from tests.support.events import load_scalars
from tests.support.regression import BATCH, RATE, numpy_steps
from tests.support.versions import IS_TF1
from tfhooks.cli import main

NEVER_TRAINED = "The script never trained an Estimator, so there was nothing to report."


def run(flags, main_lines, model=""):
    return main(["run", *flags.split(), write_script(main_lines, model)])


@pytest.mark.parametrize(
    ("flags", "estimator"),
    [("", "plain()"), ("", "on_tpu(False)"), ("--simulate-tpu 4", "on_tpu()")],
)
def test_records_reach_the_console_and_every_file(flags, estimator, log):
    flags += " --every 4 --scalar lr=learning_rate --jsonl log.jsonl --csv log.csv"
    with tensorflow_lines() as lines:
        assert run(flags, f"{estimator}.train(input_fn, max_steps=110)") == 0
    expected = mean_losses(110, [*range(4, 110, 4), 110])
    assert logged("log.jsonl", "loss") == logged("log.csv", "loss") == expected
    assert dict(load_scalars("model/tfhooks")["loss"]) == expected
    assert logged("log.jsonl", "lr")[8] == pytest.approx(RATE)
    rate = logged("log.jsonl", "steps_per_sec")[8]
    [budget] = [line for line in log if line.startswith("Time: ")]
    assert logged("log.jsonl", "examples_per_sec")[8] == pytest.approx(BATCH * rate)
    assert logged("log.jsonl", "eta_secs")[8] >= 102 / rate * 0.999  # Overhead is added.
    assert all(line.startswith("step ") for line in log[: log.index(budget)])
    assert sum(" | loss " in line for line in log) == 28
    assert any("Saving checkpoints" in line for line in lines)
    assert not [line for line in lines if "/sec" in line or line.startswith("loss = ")]


@pytest.mark.parametrize("how", [["tools/show.py"], ["-m", "tools.show"], ["--", "tools/show.py"]])
def test_the_script_sees_what_python_would_show_it(how, tmp_path, capsys, log, monkeypatch):
    monkeypatch.delitem(sys.modules, "tools", raising=False)
    Path("tools").mkdir()
    Path("tools/show.py").write_text(
        "import json, sys\n"
        "is_main = __name__ == '__main__' and vars(sys.modules[__name__]) is globals()\n"
        "print(json.dumps([sys.argv, sys.path[0], is_main, __package__, __file__]))"
    )
    own = ["--every", "5", "--help", "--", "-m", "--t", "two words"]
    assert main(["run", *how, *own]) == 0
    argv, folder, is_main, package, file = json.loads(capsys.readouterr().out)
    assert argv == [str(tmp_path / "tools/show.py") if "-m" in how else "tools/show.py", *own]
    assert folder == str(tmp_path if "-m" in how else tmp_path / "tools")
    assert is_main
    assert (package, file) == ("tools" if "-m" in how else None, str(tmp_path / "tools/show.py"))
    assert log == [NEVER_TRAINED]


@pytest.mark.parametrize(("code", "lines"), [(None, [NEVER_TRAINED]), (7, [])])
def test_the_scripts_exit_passes_through(code, lines, log):
    with pytest.raises(SystemExit) as stop:
        run("", f"sys.exit({code})")
    assert stop.value.code == code
    assert log == lines


def test_a_script_that_only_evaluates_is_not_told_that_nothing_was_reported(log):
    assert run("", "plain().evaluate(input_fn, steps=1)") == 0
    assert any("eval/loss" in line for line in log)
    assert NEVER_TRAINED not in log


WAYS = {
    "subclass": """
        class Mine(tf.estimator.Estimator):
            def __init__(self):
                super().__init__(model_fn, "model")
        Mine().train(input_fn, None, 2)""",
    "v2": """
        import tensorflow.compat.v2 as tf2
        tf2.estimator.Estimator(model_fn, "model").train(input_fn=input_fn, steps=2)""",
    "train_and_evaluate": """
        tf.estimator.train_and_evaluate(
            plain(), tf.estimator.TrainSpec(input_fn, 2), tf.estimator.EvalSpec(input_fn, 1))""",
    "nested": """
        inner = plain()
        tf.estimator.add_metrics(inner, lambda: {}).train(input_fn, steps=2)""",
    "instrumented": """
        import tfhooks
        model_fn = tfhooks.instrument(model_fn)
        plain().train(input_fn, steps=2)""",
    "contrib": """
        import tensorflow
        tpu = tensorflow.contrib.tpu
        config = tpu.RunConfig(model_dir="model")
        estimator = tpu.TPUEstimator(model_fn, config=config, use_tpu=False, train_batch_size=BATCH)
        estimator.train(input_fn, steps=2)""",
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_an_estimator_reports_once(way, log):
    if way == "contrib" and not IS_TF1:
        pytest.skip("tf.contrib is TensorFlow 1's")
    run("--jsonl log.jsonl", WAYS[way])
    assert logged("log.jsonl", "loss") == mean_losses(2, [2])
    assert sum(" | loss " in line for line in log) == 1


def test_a_canned_estimator_reports_its_loss():
    script = """
        columns = [tf.feature_column.numeric_column("x", [5])]
        estimator = tf.estimator.LinearRegressor(columns, "model")
        estimator.train(lambda: input_fn({}).map(lambda x, y: ({"x": x}, y)), steps=1)"""
    run("--jsonl log.jsonl", script)
    assert logged("log.jsonl", "loss") == pytest.approx({1: BATCH * numpy_steps(1)[1].loss})


def test_a_stock_hook_that_is_passed_to_train_works_on_a_tpu_each_time():
    script = """
        hooks, estimator = [tf.train.LoggingTensorHook({"error": "mse"}, every_n_iter=2)], on_tpu()
        for _ in range(2):
            estimator.train(input_fn, hooks, steps=10)"""
    run("--simulate-tpu 2 --jsonl log.jsonl --tensorboard events", script)
    expected = {step: numpy_steps(20)[step].loss for step in range(2, 21, 2)}
    assert logged("log.jsonl", "error") == pytest.approx(expected, rel=1e-4)
    assert "error" in load_scalars("events")
    assert not list(Path("model/tfhooks").glob("events*"))


def test_a_wrong_scalar_is_one_line_with_near_matches(capsys):
    script = """
        try:
            on_tpu().train(input_fn, steps=2)
        except Exception:
            pass"""
    assert run("--simulate-tpu 2 --scalar lr=lerning_rate", script) == 2
    assert (
        capsys.readouterr().err.splitlines()[-1].endswith("matches: learning_rate (train.py:13).")
    )


def test_a_scalar_that_only_a_later_estimator_lacks_does_not_end_the_job(log):
    script = """
        plain().train(input_fn, steps=1)
        second = True
        plain().train(input_fn, steps=1)"""
    model = "if 'second' not in globals(): tf.constant(1.0, name='early')"
    assert run("--scalar early=early --jsonl log.jsonl", script, model) == 0
    assert list(logged("log.jsonl", "loss")) == [1, 2]
    assert sum('"early" is not in the graph' in line for line in log) == 1


def test_simulating_for_a_script_that_asks_for_no_tpu_says_so(log):
    run("--simulate-tpu 8", "on_tpu(False).train(input_fn, steps=1)")
    assert "--use_tpu" in log[0]


def test_a_terminal_gets_a_bar_that_ends_at_the_last_step(monkeypatch):
    screen, terminal = pty.openpty()
    with open(terminal, "w", encoding="utf-8") as stderr, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stderr)
        patch.setattr("tqdm.std._screen_shape_wrapper", lambda: lambda file: (100, 24))
        run("", "plain().train(input_fn, steps=5)")
    shown = os.read(screen, 10_000).decode()
    os.close(screen)
    assert "100%" in shown
    assert "5/5 [00:00<00:00" in shown


def test_the_nan_guard_names_the_step_inside_a_loop():
    model = "loss *= tf.sqrt(3.5 - tf.cast(tf.train.get_global_step(), tf.float32))"
    with pytest.raises(tfhooks.NonFiniteError) as error:
        run("--nan-guard --simulate-tpu 2", "on_tpu(loop=8).train(input_fn, steps=8)", model)
    assert (error.value.name, error.value.step) == ("loss", 5)


def test_a_stall_is_logged_and_the_job_goes_on(log):
    script = "plain().train(input_fn, [After(3, lambda: time.sleep(1.5))], steps=5)"
    assert run("--stall-timeout 0.3", script) == 0
    assert any("has stalled" in line and "The last step was 3" in line for line in log)


def test_the_timeline_and_the_profile_count_from_where_the_job_resumes():
    run("", "plain().train(input_fn, max_steps=50)")
    flags = "--timeline traces" if IS_TF1 else "--timeline traces --profile logs"
    run(flags, "for last in (50, 80, 110): plain().train(input_fn, max_steps=last)")
    assert [path.name for path in Path("traces").glob("timeline*")] == ["timeline-60.json"]
    assert len(list(Path().glob("logs/**/*.xplane.pb"))) == (0 if IS_TF1 else 1)


@pytest.mark.parametrize(("flags", "step"), [("", 3), ("--trace-step 5", 5)])
def test_a_short_run_gets_its_timeline_too(flags, step):
    run(f"--timeline traces {flags}", "plain().train(input_fn, steps=6)")
    assert Path(f"traces/timeline-{step}.json").exists()


@pytest.mark.skipif(not IS_TF1, reason="TensorFlow 2 has a profiler")
def test_a_profile_on_tensorflow_1_is_refused_before_the_script_starts(capsys):
    assert run("--profile logs", "raise AssertionError") == 2
    assert "TensorFlow 2" in capsys.readouterr().err


def test_the_users_own_hook_and_writer_are_used(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    Path("mine.py").write_text(
        "import tensorflow.compat.v1 as tf\n"
        "class Ends(tf.train.SessionRunHook):\n"
        "    def after_run(self, context, values): context.request_stop()\n"
        "def printer(): return lambda step, values: 'loss' in values and print(step)\n"
    )
    assert run("--hook mine:Ends --writer mine:printer", "plain().train(input_fn, steps=9)") == 0
    assert capsys.readouterr().out == "1\n"

    for flag, message in [
        ("--hook mine:End", "It has: Ends, printer."),
        ("--hook mine:printer", "and not a SessionRunHook."),
        ("--writer nine:printer", 'no module "nine". Put it beside the script.'),
        ("--writer mine", "give MODULE:NAME, as in my_module:make_writer."),
        ("--patience 2", "--patience does nothing without --best."),
    ]:
        assert run(flag, "plain().train(lambda: 1 / 0)") == 2
        assert capsys.readouterr().err.strip().endswith(message)


def test_the_help_fits_two_screens(capsys):
    with pytest.raises(SystemExit):
        main(["run", "--help"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 60
    assert max(map(len, lines)) <= 100
