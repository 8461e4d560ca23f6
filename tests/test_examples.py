from pathlib import Path

import pytest

import tfhooks
from tests.support.python import run_python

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
