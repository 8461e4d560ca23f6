"""Each task keeps a file of its own, and `tfhooks report` joins them."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.cli.scripts import reported, write_script
from tfhooks.cli import main
from tfhooks.job import run_file

pytestmark = pytest.mark.any_control_flow

FORMATS = Path(__file__).parents[1] / "formats"
NO_GRADIENT = 'loss += tf.round(tf.get_variable("cut_off", []))'


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_rank(monkeypatch):
    """Runs one of three ranks, alone. As is usual under Horovod, only rank 0 saves."""

    def run(number, steps, *, hooks="", model="", folder="model"):
        monkeypatch.setenv("HOROVOD_SIZE", "3")
        monkeypatch.setenv("HOROVOD_RANK", str(number))
        saves = "" if number == 0 else "save_checkpoints_secs=None"
        lines = f"""
            config = tf.estimator.RunConfig("{folder}", {saves})
            tf.estimator.Estimator(model_fn, config=config).train(input_fn, [{hooks}], {steps})"""
        assert main(["run", "--every=1", write_script(lines, model)]) == 0

    return run


def rows(folder="model"):
    return [(each["task"], each["status"], each["steps"]) for each in reported(folder)["tasks"]]


def test_a_restarted_task_goes_on_in_its_own_row(run_rank):
    run_rank(0, 2)
    with pytest.raises(ZeroDivisionError):
        run_rank(2, 9, hooks="After(3, lambda: 1 / 0)")
    assert rows() == [("worker:0", "finished", 2), ("worker:2", "failed", 3)]
    assert reported("model")["tasks"][1]["error"] == "ZeroDivisionError: division by zero"
    run_rank(2, 4)
    assert rows() == [("worker:0", "finished", 2), ("worker:2", "finished", 7)]


def test_a_finding_of_any_task_is_in_the_report_once(run_rank):
    run_rank(0, 1, model='tf.get_variable("cut_off", [])')
    for number in (1, 2):
        run_rank(number, 1, model=NO_GRADIENT)
    kinds = [each["kind"] for each in reported("model")["findings"]]
    assert kinds.count("no_gradient") == 1


def test_the_tasks_of_an_earlier_model_are_not_mixed_in(run_rank):
    for number in (0, 1):
        run_rank(number, 2)
    left_over = Path("model/tfhooks/tasks/worker-1.json").read_text()
    for path in [*Path("model").glob("model.ckpt*"), Path("model/checkpoint")]:
        path.unlink()
    run_rank(0, 3)
    assert rows("model/tfhooks_earlier") == [(f"worker:{n}", "finished", 2) for n in (0, 1)]

    os.mkdir("model/tfhooks/tasks")  # A task of the earlier job has written once more.
    Path("model/tfhooks/tasks/worker-1.json").write_text(left_over)
    assert rows() == [("worker:0", "finished", 3)]
    run_rank(1, 4)
    assert rows() == [("worker:0", "finished", 3), ("worker:1", "finished", 4)]


def test_a_task_of_a_large_cluster_does_not_write_with_each_record(run_rank, monkeypatch):
    written, store_json = [], run_file.store_json
    monkeypatch.setattr(run_file, "count_tasks", lambda: 1000)
    monkeypatch.setattr(run_file, "store_json", lambda *a: (written.append(a[0]), store_json(*a)))
    os.mkdir("model")
    run_rank(1, 30, hooks="After(9, lambda: time.sleep(2.5))")
    # As it begins, as the script ends, and as the process does.
    assert written == [os.path.abspath("model/tfhooks/tasks/worker-1.json")] * 3


def test_the_folder_may_be_on_an_object_store(run_rank, tmp_path):
    tf = pytest.importorskip("tensorflow", minversion="2")
    folder = f"ram://{tmp_path.name}/model"
    tf.io.gfile.makedirs(folder)
    for number in (1, 2):
        run_rank(number, 2, folder=folder)
    assert rows(folder) == [("worker:1", "finished", 2), ("worker:2", "finished", 2)]


def test_the_stored_format_opens_and_a_damaged_file_hides_no_other(capsys, log):
    os.makedirs("model/tfhooks/tasks")
    shutil.copy(FORMATS / "run_1_with_status.json", "model/tfhooks/run.json")
    shutil.copy(FORMATS / "task_1.json", "model/tfhooks/tasks/worker-1.json")
    Path("model/tfhooks/tasks/worker-0.json").write_text("{")
    assert main(["report", "--json", "model"]) == 0
    [run] = json.loads(capsys.readouterr().out)
    assert [(each["task"], each["status"], each["steps_per_sec"]) for each in run["tasks"]] == [
        ("chief:0", "failed", pytest.approx(1200 / 37)),
        ("worker:1", "lost", pytest.approx(800 / 40)),
    ]
    assert "worker-0.json" in log[0]
