"""`tfhooks report` says how a run ended."""

import contextlib
import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.cli.scripts import finish, reported, start, write_script
from tests.support.jobs import wait_until
from tests.support.python import Python
from tfhooks.cli import main

pytestmark = pytest.mark.any_control_flow

FORMATS = Path(__file__).parents[1] / "formats"
WAIT = "def wait():\n    open('waiting', 'w').close()\n    time.sleep(150)\n"
KILL = "os.kill(os.getpid(), 9)"
INSTRUMENTED = """
import tfhooks
tfhooks.compat.enable_estimator()
model_fn = tfhooks.instrument(model_fn, every_n_steps=2)
"""


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def ending(folder="model"):
    run = reported(folder)
    return run["status"], run["error"]


def run_to_its_end(lines, *flags, model="", raises=()):
    with contextlib.suppress(raises):
        main(["run", *flags, write_script(lines, model)])


@pytest.mark.parametrize(
    ("last_line", "expected"),
    [
        ("sys.exit(0)", ("finished", None)),
        ("1 / 0", ("failed", "ZeroDivisionError: division by zero")),
        ("sys.exit(3)", ("failed", "The process exited with code 3.")),
        ("raise KeyboardInterrupt", ("stopped", None)),
    ],
)
def test_a_run_ends_as_its_script_does(last_line, expected):
    lines = f"""
        from tests.cli.scripts import reported
        plain().train(input_fn, steps=2)
        assert reported("model")["status"] == "running"
        {last_line}"""
    run_to_its_end(lines, raises=(SystemExit, ZeroDivisionError, KeyboardInterrupt))
    assert ending() == expected


def test_each_model_of_a_sweep_has_its_own_ending():
    lines = """
        for name, divisor in [("bad", 0), ("good", 1), ("last", 1)]:
            try:
                estimator = tf.estimator.Estimator(model_fn, name)
                estimator.train(input_fn, [After(1, lambda: 1 / divisor)], steps=2)
            except ZeroDivisionError:
                pass
        sys.exit(1)"""
    run_to_its_end(lines, raises=SystemExit)
    assert [ending(name)[0] for name in ("bad", "good", "last")] == ["failed", "finished", "failed"]


def test_a_start_that_opens_no_session_still_has_the_last_word():
    run_to_its_end("plain().train(input_fn, max_steps=2)")
    before = reported("model")
    run_to_its_end(
        "plain().train(input_fn, max_steps=4)",
        model="raise ValueError('No data.')",
        raises=ValueError,
    )
    assert ending() == ("failed", "ValueError: No data.")
    run_to_its_end("plain().train(input_fn, max_steps=2)")
    for key in ("status", "error", "steps", "layers", "where", "counts"):
        assert reported("model")[key] == before[key]


def test_only_an_ended_run_with_an_evaluation_of_its_latest_start_is_promoted():
    require = ["report", "--require=eval/loss<1e9", "model"]
    run_to_its_end(f"""
        from tfhooks.cli import main
        plain().train(input_fn, steps=2).evaluate(input_fn, steps=1)
        assert main({require}) == 1
        plain().train(input_fn, steps=2)""")
    codes = [main(require)]
    for max_steps in (4, 6):  # The first finds nothing left to train.
        run_to_its_end(f"plain().train(input_fn, max_steps={max_steps})")
        codes.append(main(require))
    assert codes == [0, 0, 1]


def test_an_ops_error_is_given_by_its_cause():
    check = "loss = tf.check_numerics(loss / 0, 'The loss overflowed')"
    run_to_its_end("plain().train(input_fn, steps=2)", model=check, raises=tf.errors.OpError)
    assert ending()[1].startswith("InvalidArgumentError: The loss overflowed")


def test_an_error_leaks_no_secret(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "swordfish")
    script = write_script("""
        plain().train(input_fn, steps=1)
        raise OSError(f"No sql://me:hunter2@db for {sys.argv[2]}, swordfish, token is sesame")""")
    with pytest.raises(OSError, match="hunter2"):
        main(["run", script, "--api_key", "marmalade"])
    assert ending() == ("failed", "OSError: No *** for ***, ***, token ***")


@pytest.mark.parametrize("place", ["hooks.append(After(1, fail))", "fail()"])
def test_an_error_leaks_no_secret_from_inside_a_setting(place, monkeypatch):
    monkeypatch.setattr("tfhooks.core.secrets._secrets_in_params", set())
    lines = """
        import argparse
        def fail():
            raise OSError("Refused alpha, bravo, delta, gamma, omega and sigma for admin")
        os.makedirs("model")
        params = {"password": "alpha", "db": {"user": "admin", "token": "bravo"},
                  "hparams": argparse.Namespace(api_keys=["delta"]), "url": "sql://me:gamma@db"}
        tf.estimator.Estimator(model_fn, "model", params=params).train(input_fn, steps=2)"""
    with pytest.raises(OSError, match="alpha"):
        main(["run", write_script(lines, place), "--with=pwd=omega,a=1", '{"secret": "sigma"}'])
    assert ending()[1] == "OSError: Refused ***, ***, ***, ***, *** and *** for admin"


def test_an_error_code_counts_after_patience_but_not_after_ctrl_c():
    lines = "plain().train(input_fn, max_steps=50).evaluate(input_fn, steps=1); sys.exit(1)"
    run_to_its_end(lines, "--best=loss:max", "--patience=1", "--eval-every=2", raises=SystemExit)
    assert ending() == ("failed", "The process exited with code 1.")
    lines = """
        def interrupt():
            raise KeyboardInterrupt
        try:
            plain().train(input_fn, [After(1, interrupt)], steps=2)
        except KeyboardInterrupt:
            sys.exit(130)"""
    run_to_its_end(lines, raises=SystemExit)
    assert ending() == ("stopped", None)


def test_patience_stops_a_run_and_it_stays_stopped():
    lines = "plain().train(input_fn, max_steps=50).evaluate(input_fn, steps=1)"
    for _ in range(2):
        run_to_its_end(lines, "--best=loss:max", "--patience=1", "--eval-every=2")
        assert ending() == ("stopped", None)


def test_an_instrumented_model_ends_with_each_session():
    script = {}
    exec(Path(write_script(INSTRUMENTED)).read_text(), script)
    estimator, input_fn, after = script["plain"](), script["input_fn"], script["After"]
    with pytest.raises(ZeroDivisionError):
        estimator.train(input_fn, [after(1, lambda: 1 / 0)], steps=2)
    assert ending()[0] == "failed"

    seen = []
    estimator.train(input_fn, [after(1, lambda: seen.append(ending()))], steps=2)
    assert [*seen, ending()] == [("running", None), ("finished", None)]

    arguments = {"max_steps": 50, "eval_every_n_steps": 2, "eval_steps": 1, "patience": 1}
    tfhooks.train_and_evaluate(estimator, input_fn, input_fn, mode="max", **arguments)
    assert ending() == ("stopped", None)

    hook = tfhooks.EarlyStoppingHook(
        "x", mode="min", patience=1, metrics={"x": 1.0}, every_n_steps=1
    )
    tf.estimator.Estimator(script["model_fn"], "hooked").train(input_fn, [hook], steps=50)
    assert ending("hooked") == ("stopped", None)


def test_an_error_that_ends_an_instrumented_program_between_sessions_counts():
    # The suite's processes are forks, in which Python does not keep the last error by itself.
    lines = "plain().train(input_fn, steps=2); sys.last_value = KeyError('label')"
    Python(write_script(INSTRUMENTED + lines)).finish()
    assert ending() == ("failed", "KeyError: 'label'")


@pytest.mark.parametrize(
    ("steps", "last_line", "expected"),
    [(2, KILL, "lost"), (4, KILL, "finished"), (2, "", "finished")],
)
def test_an_instrumented_model_is_not_finished_before_its_total_steps(steps, last_line, expected):
    lines = INSTRUMENTED.replace("every_n_steps=2", "total_steps=4")
    Python(write_script(f"{lines}plain().train(input_fn, steps={steps}); {last_line}")).finish()
    assert ending() == (expected, None)


OWN_HANDLER = "import signal; signal.signal(15, lambda *_: sys.exit(143))\n"
IN_A_SESSION = "plain().train(input_fn, [After(5, wait)], steps=99)"


@pytest.mark.parametrize(
    ("command", "lines", "number", "expected"),
    [
        ("-m tfhooks run --every=2", IN_A_SESSION, signal.SIGKILL, "lost"),
        ("-m tfhooks run", "plain().train(input_fn, steps=2); wait()", signal.SIGTERM, "stopped"),
        ("-m tfhooks run", OWN_HANDLER + IN_A_SESSION, signal.SIGTERM, "stopped"),
        ("", INSTRUMENTED + IN_A_SESSION, signal.SIGTERM, "stopped"),
    ],
    ids=["killed", "between sessions", "own handler", "instrument"],
)
def test_a_signal_stops_a_run_and_a_kill_loses_it_at_once(command, lines, number, expected):
    with Python(*command.split(), write_script(WAIT + lines)) as process:
        wait_until(lambda: os.path.exists("waiting") or process.poll(), 120)
        assert ending() == ("running", None)
        if lines == IN_A_SESSION:
            wait_until(lambda: "eta_secs" in reported("model")["values"], 60)
        process.send_signal(number)
        assert process.finish().returncode in (-number, 143)
    assert ending() == (expected, None)
    assert "eta_secs" not in reported("model")["values"]


def test_a_pool_that_ends_its_workers_leaves_their_models_finished():
    script = write_script("""
        import multiprocessing
        def trial():
            plain().train(input_fn, steps=2)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply(trial)""")
    assert finish(start("run", script))[0] == 0
    assert ending() == ("finished", None)


def test_a_run_that_hangs_still_gives_signs_of_life(monkeypatch):
    monkeypatch.setattr("tfhooks.job.run_file.HEARTBEAT_SECS", 0.05)
    script = write_script("""
        import json, pathlib
        from tests.support.jobs import wait_until
        def hang():
            path, now = pathlib.Path("model/tfhooks/run.json"), time.time()
            wait_until(lambda: json.loads(path.read_text())["updated_at"] > now + 0.2, 60)
        plain().train(input_fn, [After(1, hang)], steps=1)""")
    assert main(["run", script]) == 0


@pytest.mark.parametrize(("silent_secs", "expected"), [(290, "running"), (310, "lost")])
def test_on_another_machine_a_run_is_lost_after_five_minutes(silent_secs, expected):
    stored = json.loads((FORMATS / "run_1_with_status.json").read_text())
    stored.update(status="running", error=None, updated_at=time.time() - silent_secs)
    os.makedirs("model/tfhooks")
    Path("model/tfhooks/run.json").write_text(json.dumps(stored))
    assert ending() == (expected, None)


@pytest.mark.parametrize("sample", ["run_1.json", "run_1_with_findings.json"])
def test_a_run_of_an_earlier_release_opens_and_has_no_status(sample):
    os.makedirs("model/tfhooks")
    shutil.copy(FORMATS / sample, "model/tfhooks/run.json")
    assert (*ending(), reported("model")["tasks"]) == (None, None, [])
