import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tfhooks
from tests.cli.scripts import write_script
from tests.support.regression import numpy_steps
from tfhooks.cli import main

SAMPLE = Path(__file__).parents[1] / "formats" / "run_1.json"
NEWEST_SAMPLE = SAMPLE.with_name("run_1_with_status.json")


def stored_run(name, losses, secs_a_step, **changes):
    """The format's sample, with a record every 10 steps."""
    Path(name, "tfhooks").mkdir(parents=True)
    Path(name, "tfhooks/run.json").write_text(
        json.dumps({**json.loads(SAMPLE.read_text()), **changes})
    )
    writer = tfhooks.JsonlWriter(f"{name}/tfhooks/records.jsonl")
    for number, loss in enumerate(losses, start=1):
        writer(10 * number, {"loss": loss, "time/compute": 10 * secs_a_step})
    writer.close()
    return name


def report(capsys, *arguments):
    assert main(["report", *arguments]) == 0
    return capsys.readouterr().out


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_a_run_with_no_flags_leaves_a_report_also_while_it_runs(capsys, log, monkeypatch):
    monkeypatch.setenv("MY_SETTING", "not-for-the-file")
    script = write_script("""
        from tfhooks.cli import main
        hook = After(3, lambda: print(main(["report", "model"]), file=sys.stderr))
        plain().train(input_fn, [hook], steps=5)""")
    main(["run", script, "--api_key", "hunter2", "--db=sql://me:hunter2@host", "--max_tokens=9"])
    assert capsys.readouterr().err.splitlines()[-1] == "0"
    assert log[-2].startswith("Time: ")

    stored = Path("model/tfhooks/run.json").read_text()
    assert "hunter2" not in stored
    assert "not-for-the-file" not in stored
    assert set(json.loads(stored)) == set(json.loads(NEWEST_SAMPLE.read_text()))
    [run] = json.loads(report(capsys, "--json", "model"))
    assert run["command"][1:] == ["--api_key", "***", "--db=***", "--max_tokens=9"]
    mean = sum(step.loss for step in numpy_steps(5).values()) / 5
    assert run["values"]["loss"]["last"] == pytest.approx(mean, rel=1e-4)
    assert sum(layer["parameters"] for layer in run["layers"].values()) == 5


def test_a_secret_that_an_earlier_version_stored_is_not_shown(capsys):
    run = stored_run("a", [1], 1, command=["a.py", "--login=me:hunter2"], params={"pw": "hunter2"})
    other = stored_run("b", [1], 1)
    shown = report(capsys, run) + report(capsys, run, other) + report(capsys, "--json", run)
    assert "--login=***" in shown
    assert "hunter2" not in shown


def test_one_run_shows_its_values_layers_budget_and_verdict(capsys):
    shown = rows(report(capsys, stored_run("a", [4, 1, float("nan"), 2], 1)))
    assert {"loss 2 1 20", "dense 650 166,400", "hooks: LoggingHook 0.50"} <= set(shown)
    assert shown[-1].startswith("Checkpoints took 60% of the time: 20 saves of 3.0 s.")


def test_an_eta_is_shown_only_while_it_is_the_latest_word(capsys):
    writer = tfhooks.JsonlWriter("log.jsonl")
    writer(10, {"loss": 2, "eta_secs": 7})
    writer.close()
    assert "eta_secs 7" in rows(report(capsys, "log.jsonl"))

    writer(20, {"loss": 1})
    writer.close()
    assert "eta_secs" not in report(capsys, "log.jsonl") + report(capsys, "log.jsonl", "log.jsonl")
    [run] = json.loads(report(capsys, "--json", "log.jsonl"))
    assert run["values"]["eta_secs"]["last_step"] == 10


def test_runs_are_compared_at_the_same_step_time_and_flops(capsys):
    layers = {"dense": {"parameters": 1300, "flops": 332_800}}
    changes = {
        "command": ["train.py", "--width", "20"],
        "flops_per_step": 665_600,
        "layers": layers,
    }
    runs = stored_run("a", [8, 6, 4, 2], 1), stored_run("b", [4, 3, 2, 1], 2, **changes)
    assert {
        "--width 10 20",
        "step 40 2 1 (-50%)",
        "40.0 s 2 3 (+50%)",
        "6.66e+06 FLOPs 2 4 (+100%)",
        "dense: parameters 650 1,300 (+100%)",
    } <= set(rows(report(capsys, *runs)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no"),
        ('{"format": 1, "comm', "is damaged"),
        ('{"format": 1, "command": 3}', 'has no valid "command"'),
        ('{"format": 2}', "Upgrade tfhooks"),
    ],
)
def test_a_missing_damaged_or_newer_file_is_named(content, message, capsys):
    path = Path(stored_run("a", [1], 1), "tfhooks/run.json")
    path.write_text(content) if content else path.unlink()
    assert main(["report", "a"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert str(path) in line


@pytest.mark.parametrize("name", ["records_1.csv", "records_1.jsonl"])
def test_a_file_of_records_is_a_run_too(name, capsys):
    [run] = json.loads(report(capsys, "--json", shutil.copy(SAMPLE.with_name(name), name)))
    assert run["step"] == tfhooks.read_records(name)[-1].step


def test_a_plot_keeps_names_as_text(capsys):
    matplotlib = pytest.importorskip("matplotlib")
    runs = stored_run("$\\frac$", [3, 2], 1), stored_run("_b", [2], 1)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        report(capsys, "--plot", "runs.svg", *runs)
    drawn = Path("runs.svg").read_text(encoding="utf-8")
    assert (drawn.count("$\\frac$<"), drawn.count("_b<")) == (2, 2)  # The legend, and the bars.

    assert main(["report", "--plot", "runs.txt", *runs]) == 2
    assert ".png, .svg, .pdf" in capsys.readouterr().err


def test_reading_a_local_run_does_not_load_tensorflow():
    program = "import sys, tfhooks.cli; sys.exit(tfhooks.cli.main() or 'tensorflow' in sys.modules)"
    command = [sys.executable, "-c", program, "report", stored_run("a", [3, 2], 0.1)]
    assert subprocess.run(command, stdout=subprocess.DEVNULL).returncode == 0


def test_a_reader_that_has_gone_gets_no_traceback():
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "tfhooks", "report", stored_run("a", [3, 2], 0.1)]
    result = subprocess.run(command, stdout=write, stderr=subprocess.PIPE)
    os.close(write)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("requirements", "code"),
    [
        (["loss<=2"], 0),
        (["loss<2"], 1),  # It was 1 before, but the newest value counts.
        ([" loss >= 2e0 ", "step>29"], 0),
        (["loss>2", "step>29"], 1),
        (["loss<=50%"], 0),
        (["loss<49%"], 1),
    ],
)
def test_a_requirement_is_about_the_last_runs_newest_value(requirements, code, capsys):
    runs = stored_run("old", [3, 4], 1), stored_run("new", [5, 1, 2], 1)
    flags = [f"--require={each}" for each in requirements]
    assert main(["report", "--json", *flags, *runs]) == code
    out, err = capsys.readouterr()
    assert len(json.loads(out)) == 2
    assert (len(err.splitlines()), err.count("Not met")) == (len(requirements), code)


@pytest.mark.parametrize(
    ("requirement", "message"),
    [
        ("loss=2", "is not a key"),
        ("loss<=two", "is not a key"),
        ("loss<nan", "is not a key"),
        ("1<loss<3", "is not a key"),
        ("<=2", "is not a key"),
        ("los<=2", "The nearest are 'loss'"),
        ("loss<=95%", "such as 0.95"),
        ("loss>=-1%", "Did you mean 99%?"),
        ("loss>=+1%", "Did you mean 101%?"),
        ("steps>=10", "The nearest are 'step'"),
    ],
)
def test_a_requirement_that_cannot_be_applied_is_one_line(requirement, message, capsys):
    assert main(["report", "--require", requirement, stored_run("a", [1], 1)]) == 2
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 1)
    assert message in err


@pytest.mark.parametrize(
    ("status", "loss", "code"),
    [("stopped", 1, 0), ("failed", 1, 1), ("running", 1, 1), ("finished", float("-inf"), 1)],
)
def test_a_run_that_failed_was_lost_or_diverged_meets_no_requirement(status, loss, code):
    stored = {**json.loads(NEWEST_SAMPLE.read_text()), "status": status}  # It is years old.
    assert main(["report", "--require", "loss<2", stored_run("a", [loss], 1, **stored)]) == code


@pytest.mark.parametrize(
    ("first", "last", "requirement", "code"),
    [
        (-1, -1, "loss>=95%", 0),
        (-1, -1.04, "loss>=105%", 1),
        (-1, -0.96, "loss<=95%", 1),
        (-1, -1.06, "loss<=95%", 0),
        (0.7, 0.7, "loss<=100%", 0),
        (float("inf"), 9, "loss<=105%", 1),
        (1, float(np.float32(0.9)), "loss>=0.9", 0),
        (1, float(np.float32(0.9)), "loss<0.9", 1),
    ],
)
def test_a_limit_means_what_a_person_means_by_it(first, last, requirement, code):
    runs = stored_run("old", [first], 1), stored_run("new", [last], 1)
    assert main(["report", "--require", requirement, *runs]) == code


def test_a_value_from_before_the_loss_diverged_meets_no_requirement(capsys):
    writer = tfhooks.JsonlWriter("log.jsonl")
    writer(1, {"loss": 1, "eval/auc": 0.9}), writer(2, {"loss": float("nan")}), writer.close()
    assert main(["report", "--require", "eval/auc>0.5", "log.jsonl"]) == 1
    assert "last loss is nan" in capsys.readouterr().err


def test_the_later_value_of_a_step_wins_whatever_else_its_record_holds(capsys):
    writer = tfhooks.JsonlWriter("log.jsonl")
    for step, values in [
        (2, {"loss": 1}),
        (2, {"x": 0, "loss": 2}),
        (2, {"loss": 4}),
        (1, {"loss": 3}),
    ]:
        writer(step, values)
    writer.close()
    [run] = json.loads(report(capsys, "--json", "log.jsonl"))
    assert run["values"]["loss"] == {"last": 4, "last_step": 2, "best": 3, "best_step": 1}


@pytest.mark.parametrize("count", [3, 100])
def test_any_number_of_runs_fits_a_terminal(count, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    names = [f"experiments/of/the/last/week/trial_{number}" for number in range(count)]
    for number, name in enumerate(names):
        command = ["train.py", f"--width={number}", f"--model_dir={name}"]
        stored_run(name, [number + 0.5], 1, command=command, time={"compute": 5.0})
    shown = report(capsys, *names)
    assert max(map(len, shown.splitlines())) <= 80
    assert ("trial_7 10 7.5 7 compute" if count == 100 else "--width 0 1 2") in rows(shown)
