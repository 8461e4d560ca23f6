import os
import signal
import sys
from pathlib import Path

import pytest

import tfhooks
from tests.support.jobs import wait_until
from tests.support.python import Python, run_python

pytestmark = pytest.mark.any_control_flow

EXAMPLES = Path(__file__).parents[1] / "tpu_examples"


def records_of(example, model_dir, *flags):
    result = run_python(EXAMPLES / example, f"--model_dir={model_dir}", *flags)
    assert "global_step/sec" not in result.stderr
    return dict(tfhooks.read_records(model_dir / "metrics.jsonl"))


def test_the_digits_example_learns_and_reports_the_same_on_8_simulated_cores(tmp_path):
    cpu = records_of("digits.py", tmp_path / "cpu", "--train_steps=150", "--use_tpu=False")
    tpu = records_of("digits.py", tmp_path / "tpu", "--train_steps=150", "--simulate_tpu")
    assert list(cpu) == list(tpu) == [50, 100, 150]
    assert cpu[150]["eval/accuracy"] > 0.95
    assert min(cpu[100]["examples_per_sec"], tpu[100]["examples_per_sec"]) > 0
    for step in cpu:
        for name in ("loss", "accuracy", "precision_of_8", "recall_of_8"):
            assert tpu[step][name] == pytest.approx(cpu[step][name], rel=1e-4)


def test_the_transformer_example_learns_and_starts_the_same_on_8_simulated_cores(tmp_path):
    cpu = records_of("transformer.py", tmp_path / "cpu")
    tpu = records_of("transformer.py", tmp_path / "tpu", "--train_steps=50", "--simulate_tpu")
    assert cpu[300]["eval/accuracy"] > 0.9
    for name in ("loss", "accuracy", "tokens"):
        assert tpu[50][name] == pytest.approx(cpu[50][name], rel=1e-4)


def test_the_clusters_example_script_also_runs_in_one_process(tmp_path):
    flags = [f"--model_dir={tmp_path}", "--train_steps=20"]
    run_python("-m", "tfhooks", "run", "--best", "loss", EXAMPLES / "ratings.py", *flags)
    assert (tmp_path / "export" / "best" / "model.ckpt-20.index").exists()


# In place of a task, it notes its process and then outlasts every signal but SIGKILL.
STUBBORN_TASK = """
import json, os, pathlib, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
role = "{type}-{index}".format(**json.loads(os.environ["TF_CONFIG"])["task"])
pathlib.Path("checkpoint").touch()
os.symlink(str(os.getpid()), role + ".pid")
time.sleep(200)
"""


@pytest.mark.parametrize(
    ("target", "number", "status"),
    [
        ("launcher", signal.SIGINT, 130),
        ("launcher", signal.SIGTERM, 143),
        ("ps-0", signal.SIGKILL, 1),
        ("worker-1", signal.SIGKILL, 1),
    ],
)
def test_the_clusters_launcher_leaves_no_process_behind(tmp_path, target, number, status):
    command = [sys.executable, "-c", STUBBORN_TASK]
    code = (
        f"import sys; sys.path.append({str(EXAMPLES)!r}); import cluster; "
        f"cluster.RUN, cluster.GRACE_SECS = {command!r}, 0.2; "
        "sys.argv = ['cluster.py', '--model_dir=.']; cluster.main()"
    )
    with Python("-c", code, cwd=tmp_path) as launcher:
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) == 5, secs=150)
        tasks = {path.stem: int(os.readlink(path)) for path in tmp_path.glob("*.pid")}
        if target == "launcher":
            launcher.send_signal(number)
        else:
            os.kill(tasks[target], number)
        assert launcher.finish().returncode == status
    for task in tasks.values():
        with pytest.raises(ProcessLookupError):
            os.kill(task, 0)
