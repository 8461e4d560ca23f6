"""A real local MLflow store, and W&B's offline mode."""

import importlib.util
import json
import shutil
import struct
from pathlib import Path

import pytest

import tfhooks
from tests.instrumentation.test_instrument import mean_losses
from tests.support.python import run_python
from tests.support.regression import Job, log_loss

pytestmark = pytest.mark.any_control_flow
SAMPLE = Path(__file__).parents[1] / "formats" / "tracker_1.json"


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    client = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    return client


def losses_by_run(mlflow):
    api = mlflow.tracking.MlflowClient()
    ids = [run.info.run_id for run in api.search_runs(["0"])]
    return {run: {m.step: m.value for m in api.get_metric_history(run, "loss")} for run in ids}


def train(folder, writer, steps):
    Job("plain", folder, log_loss([writer], every_n_steps=2)).train(steps)


def test_mlflow_gets_the_records_in_the_scripts_run(mlflow, tmp_path):
    with mlflow.start_run() as run:
        train(tmp_path / "model", tfhooks.MlflowWriter(), 4)
        assert mlflow.get_run(run.info.run_id).info.status == "RUNNING"
    assert losses_by_run(mlflow) == {run.info.run_id: mean_losses(4, [2, 4])}


def test_a_resumed_job_goes_on_in_its_mlflow_run(mlflow, tmp_path):
    for _ in range(2):
        train(tmp_path / "model", tfhooks.MlflowWriter(run_name="mine"), 2)

    [(run_id, losses)] = losses_by_run(mlflow).items()
    assert losses == mean_losses(4, [2, 4])
    info = mlflow.get_run(run_id).info
    assert (info.run_name, info.status, mlflow.active_run()) == ("mine", "FINISHED", None)
    stored = json.loads((tmp_path / "model/tfhooks/mlflow.json").read_text())
    assert stored == {**json.loads(SAMPLE.read_text()), "run_id": run_id}


def test_the_mlflow_extra_is_enough_for_the_default_store(tmp_path):
    pytest.importorskip("mlflow")
    program = """import mlflow, tfhooks
tfhooks.MlflowWriter()(1, {"loss": 2.0})
print(mlflow.tracking.MlflowClient().search_runs(["0"])[0].data.metrics)"""
    assert "{'loss': 2.0}" in run_python("-c", program, cwd=tmp_path).stdout


def test_mlflow_takes_any_name(mlflow):
    with mlflow.start_run() as run:
        tfhooks.MlflowWriter()(1, {"top@5": 1.0, "../a//b": 2.0})
    assert mlflow.get_run(run.info.run_id).data.metrics == {"top_5": 1, "_/a/_/b": 2}


OFFLINE_JOB = """
import tfhooks, wandb
from tests.writers.test_trackers import train
tfhooks.compat.enable_estimator()
train("model", tfhooks.WandbWriter(project="tests"), 2)
wandb.finish()
"""


def wandb_history(path):
    """The file is a LevelDB log: 32 KiB blocks of fragments, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<4xHB", data, at)
        record += data[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):  # A whole record, or the last fragment of one.
            items, record = Record.FromString(record).history.item, b""
            if items:
                yield {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}


@pytest.mark.skipif(not importlib.util.find_spec("wandb"), reason="needs the extra wandb")
def test_a_resumed_job_goes_on_in_the_wandb_run_of_a_format_1_file(tmp_path):
    train(tmp_path / "model", lambda *_: None, 2)
    shutil.copy(SAMPLE, tmp_path / "model/tfhooks/wandb.json")
    folders = {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    run_python("-c", OFFLINE_JOB, cwd=tmp_path, env=folders)

    run_id = json.loads(SAMPLE.read_text())["run_id"]
    [folder] = tmp_path.glob(f"wandb/offline-run-*-{run_id}")
    [row] = wandb_history(folder / f"run-{run_id}.wandb")
    assert row["global_step"] == 4
    assert row["loss"] == pytest.approx(mean_losses(4, [2, 4]).expected[4], rel=1e-4)
