"""A real local MLflow store, and W&B's offline mode."""

import gzip
import http.server
import importlib.util
import json
import shutil
import signal
import socket
import struct
import threading
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.cli.scripts import write_script
from tests.instrumentation.test_instrument import mean_losses
from tests.support.clusters import config_of
from tests.support.python import run_python
from tests.support.regression import Job, log_loss
from tfhooks.writers import trackers
from tfhooks.writers.base import Model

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
    names = ["top@5", "top_5", "../a//b", "loss", "loss/x", "a/b", "a", "中" * 200]
    with mlflow.start_run() as run:
        tfhooks.MlflowWriter()(1, {name: number for number, name in enumerate(names)})
    metrics = mlflow.get_run(run.info.run_id).data.metrics
    assert sorted(metrics.values()) == list(range(len(names)))
    assert (metrics["top_5"], metrics["_/a/_/b"]) == (1, 2)


@pytest.mark.parametrize("is_purged", [False, True])
def test_a_job_whose_mlflow_run_is_gone_goes_on_in_a_new_one(mlflow, tmp_path, is_purged):
    train(tmp_path / "model", tfhooks.MlflowWriter(), 2)
    [gone] = losses_by_run(mlflow)
    shutil.rmtree(tmp_path / "store/0" / gone) if is_purged else mlflow.delete_run(gone)
    for _ in range(2):
        trackers._runs.clear()  # As in a new process.
        train(tmp_path / "model", tfhooks.MlflowWriter(), 2)
    assert [list(losses) for losses in losses_by_run(mlflow).values()] == [[4, 6]]


def test_a_job_resumes_while_mlflow_is_down_and_keeps_its_run(mlflow, tmp_path, monkeypatch, log):
    train(tmp_path / "model", tfhooks.MlflowWriter(), 2)
    trackers._runs.clear()
    monkeypatch.setattr(trackers, "_RETRY_SECS", 0)
    with monkeypatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        train(tmp_path / "model", tfhooks.MlflowWriter(), 2)
    assert any("mlflow cannot be reached" in line for line in log)
    train(tmp_path / "model", tfhooks.MlflowWriter(), 2)
    assert [list(losses) for losses in losses_by_run(mlflow).values()] == [[2, 6]]


def evaluate_as_a_task(writer, folder):
    writer = writer.for_model(Model(str(folder)))
    writer(2, {"eval/loss": 0.5})
    writer.close()
    trackers.end_runs(trackers.Outcome.FINISHED)


def test_an_evaluator_logs_to_the_chiefs_mlflow_run(mlflow, tmp_path, monkeypatch):
    train(tmp_path / "model", tfhooks.MlflowWriter(), 2)
    monkeypatch.setenv("TF_CONFIG", config_of("evaluator"))
    evaluate_as_a_task(tfhooks.MlflowWriter(), tmp_path / "model")
    [run] = mlflow.tracking.MlflowClient().search_runs(["0"])
    assert (set(run.data.metrics), run.info.status) == ({"loss", "eval/loss"}, "FINISHED")


def wandb_records(folder):
    """The file is a LevelDB log: 32 KiB blocks of fragments, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = folder.glob("*.wandb")
    data, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = struct.unpack_from("<4xHB", data, at)
        record += data[at + 7 : at + 7 + size]
        at += 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):  # A whole record, or the last fragment of one.
            yield Record.FromString(record)
            record = b""


def wandb_column(folder, name):
    items = [item for record in wandb_records(folder) for item in record.history.item]
    return [json.loads(i.value_json) for i in items if (i.key or i.nested_key[0]) == name]


@pytest.fixture
def wandb_folder(tmp_path, monkeypatch):
    if not importlib.util.find_spec("wandb"):
        pytest.skip("needs the extra wandb")
    monkeypatch.chdir(tmp_path)
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path))

    def folder_of(run_id=None, model=None):
        run_id = run_id or json.loads(Path(model, "tfhooks/wandb.json").read_text())["run_id"]
        [folder] = tmp_path.glob(f"wandb/offline-run-*-{run_id}")
        return folder

    return folder_of


def test_an_evaluator_has_a_wandb_run_that_is_named_after_the_chiefs(wandb_folder):
    Path("model/tfhooks").mkdir(parents=True)
    shutil.copy(SAMPLE, "model/tfhooks/wandb.json")
    program = """if True:
        import tfhooks
        tfhooks.compat.enable_estimator()
        from tests.writers.test_trackers import evaluate_as_a_task
        evaluate_as_a_task(tfhooks.WandbWriter(), "model")"""
    run_python("-c", program, env={"TF_CONFIG": config_of("evaluator")})
    chiefs = json.loads(SAMPLE.read_text())["run_id"]
    assert wandb_column(wandb_folder(f"{chiefs}-evaluator"), "eval/loss") == [0.5]
    assert Path("model/tfhooks/wandb.json").read_text() == SAMPLE.read_text()


def test_a_scripts_wandb_rows_and_a_resumed_jobs_all_arrive(wandb_folder):
    train("model", lambda *_: None, 2)
    shutil.copy(SAMPLE, "model/tfhooks/wandb.json")
    program = """if True:
        import tfhooks, wandb
        tfhooks.compat.enable_estimator()
        from tests.writers.test_trackers import train
        wandb.init(id="first", config={"width": 3})
        train("model", tfhooks.WandbWriter(), 4)
        tfhooks.WandbWriter()(1, {"a*b": 1.0, "_step": 2.0, "global_step": 3.0})
        wandb.log({"clicks": 1}, step=0)
        wandb.finish()
        wandb.init(id="second")
        wandb.log({"clicks": 2}, step=0)"""
    run_python("-c", program)

    ours = wandb_folder(json.loads(SAMPLE.read_text())["run_id"])
    assert wandb_column(ours, "global_step") == [4, 6]
    assert "width" in {item.key for each in wandb_records(ours) for item in each.run.config.update}
    assert [wandb_column(wandb_folder(run), "clicks") for run in ("first", "second")] == [[1], [2]]
    runs = list(ours.parent.glob("offline-run-*"))
    for value, name in enumerate(["a*b", "_step_", "global_step_"], start=1):
        assert [each for run in runs for each in wandb_column(run, name)] == [value]


@pytest.mark.parametrize(
    ("ending", "code", "status", "wandb_code"),
    [
        ("second.train(input_fn, [After(3, terminate)], steps=9)", -signal.SIGTERM, "KILLED", 255),
        ("second.train(input_fn, steps=3); terminate()", -signal.SIGTERM, "KILLED", 255),
        ("second.train(input_fn, steps=3); raise SystemExit(3)", 3, "FAILED", 1),
    ],
    ids=["SIGTERM in training", "SIGTERM after it", "an error after it"],
)
def test_each_model_has_a_run_that_ends_as_it_did(
    mlflow, wandb_folder, ending, code, status, wandb_code
):
    script = write_script(f"""
        def terminate():
            os.kill(os.getpid(), 15)
            time.sleep(60)
        plain().train(input_fn, steps=2)
        second = tf.estimator.Estimator(model_fn, "second")
        {ending}""")
    run_python("-m", "tfhooks", "run", "--mlflow", "--wandb", "--every", "2", script, expect=code)

    for model, steps, endings in [
        ("model", [2], ["FINISHED", 0]),
        ("second", [2, 3], [status, wandb_code]),
    ]:
        expected = mean_losses(steps[-1], steps)
        run_id = json.loads(Path(model, "tfhooks/mlflow.json").read_text())["run_id"]
        folder = wandb_folder(model=model)
        assert losses_by_run(mlflow)[run_id] == expected
        assert dict(zip(steps, wandb_column(folder, "loss"))) == expected
        codes = [each.exit.exit_code for each in wandb_records(folder) if each.HasField("exit")]
        assert [mlflow.get_run(run_id).info.status, *codes] == endings


def test_an_error_in_training_fails_the_mlflow_run(mlflow, tmp_path):
    class Fails(tf.train.SessionRunHook):
        def after_run(self, run_context, run_values):
            raise ZeroDivisionError

    job = Job("plain", tmp_path / "model", log_loss([tfhooks.MlflowWriter()]))
    try:
        job.train(2, hooks=[Fails()])
    except ZeroDivisionError:
        [run_id] = losses_by_run(mlflow)
        statuses = [mlflow.get_run(run_id).info.status]
        job.train(2)
    assert [*statuses, mlflow.get_run(run_id).info.status] == ["FAILED", "FINISHED"]


class WandbServer(http.server.BaseHTTPRequestHandler):
    """It has deleted the sample's run. It keeps the rows of any other run."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] else body)
        status, data = 200, {"viewer": {"id": "v", "entity": "me"}}
        if "createRunFiles" in request.get("query", ""):
            data = {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": []}}
        if "upsertBucket" in request.get("query", ""):
            name = request["variables"].get("name")
            status = 409 if name == json.loads(SAMPLE.read_text())["run_id"] else 200
            project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "me"}}
            data = {"upsertBucket": {"bucket": {"id": "r", "name": name, "project": project}}}
        self.server.rows += (
            request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
        )
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())


def test_a_job_whose_wandb_run_is_gone_goes_on_in_a_new_one(wandb_folder):
    script = write_script("plain().train(input_fn, steps=2)")
    train("model", lambda *_: None, 2)
    shutil.copy(SAMPLE, "model/tfhooks/wandb.json")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), WandbServer) as server:
        server.rows = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        settings = {
            "WANDB_MODE": "online",
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "WANDB_API_KEY": "0" * 40,
        }
        run_python("-m", "tfhooks", "run", "--wandb", script, env=settings)
        server.shutdown()

    assert [row["global_step"] for row in map(json.loads, server.rows) if "loss" in row] == [4]
    assert json.loads(Path("model/tfhooks/wandb.json").read_text()) != json.loads(
        SAMPLE.read_text()
    )
