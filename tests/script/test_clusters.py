"""`tfhooks run --best loss --patience 2` on every task of a real cluster, on loopback."""

import collections
import json
import os
import re
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from tests.cli.scripts import logged, reported
from tests.support.clusters import Cluster
from tests.support.versions import LOST_ESTIMATOR

pytestmark = pytest.mark.any_control_flow

JOB = Path(__file__).with_name("cluster_job.py")
SERVERS = {"chief": 1, "worker": 2, "ps": 1, "evaluator": 1}


def start(jobs, folder, layout="servers"):
    flags = ["--best", "loss", "--patience", 2, "--every", 20, "--jsonl", folder / "log.jsonl"]
    return Cluster(jobs, "-m", "tfhooks", "run", *flags, JOB, layout, folder)


def step_in(checkpoint):
    return int(tf.train.load_variable(str(checkpoint), "global_step"))


def tensorflows_evaluations(model):
    paths = sorted((model / "eval").glob("*tfevents*"))
    events = [event for path in paths for event in tf.train.summary_iterator(str(path))]
    return {e.step: v.simple_value for e in events for v in e.summary.value if v.tag == "loss"}


def lines_in(*paths):
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def assert_it_stopped_well(folder, tasks):
    model, last = folder / "model", tf.train.latest_checkpoint(str(folder / "model"))
    losses = tensorflows_evaluations(model)
    best = min(losses, key=losses.get)
    assert len([step for step in losses if step > best]) >= 2
    assert step_in(last) in losses
    finals = re.findall(r"final export of (\S+)", tasks["evaluator:0"].output)
    assert finals == [os.path.basename(last)]

    copy = tf.train.latest_checkpoint(str(model / "export" / "best"))
    originals = tf.train.get_checkpoint_state(str(model)).all_model_checkpoint_paths
    originals = {*originals, *(str(path.with_suffix("")) for path in model.glob("*.index"))}
    weights = [tf.train.load_variable(path, "w") for path in originals if step_in(path) == best]
    assert (step_in(copy), tf.train.load_variable(copy, "w") in weights) == (best, True)
    assert all(f"goes on with {copy}" in task.output for task in tasks.values())

    for records in (model, folder / "log.jsonl", model / "evaluations.jsonl"):
        assert logged(records, "eval/loss") == pytest.approx(losses)
    for paths in [
        [model / "evaluations.jsonl"],
        [model / "tfhooks" / "records.jsonl", model / "tfhooks" / "records.evaluator.jsonl"],
        [folder / "log.jsonl", folder / "log.evaluator.jsonl"],
    ]:
        lines = lines_in(*paths)
        counts = collections.Counter(
            (line["step"], name) for line in lines for name in ("loss", "eval/loss") if name in line
        )
        assert set(counts.values()) == {1}

    run = reported(model)
    assert run["status"] == "stopped"
    assert run["values"]["eval/loss"]["best_step"] == best
    statuses = {task["task"]: task["status"] for task in run["tasks"]}
    assert {name: statuses[name] for name in tasks} == dict.fromkeys(tasks, "stopped")
    return run


def test_a_cluster_stops_by_itself_and_one_report_shows_all_its_tasks(tmp_path):
    (tmp_path / "peak").write_text("400")
    with start(SERVERS, tmp_path) as cluster:
        tasks = cluster.finish()
    run = assert_it_stopped_well(tmp_path, tasks)
    assert [task["task"] for task in run["tasks"]] == [*tasks, "ps:0"]
    [straggler] = [each for each in run["findings"] if each["kind"] == "straggler"]
    assert (straggler["names"], "input" in straggler["message"]) == (["worker:1"], True)


def test_a_killed_worker_and_a_killed_parameter_server_lose_and_double_no_record(tmp_path):
    model = tmp_path / "model"

    def sessions(task):
        return len(list(tmp_path.glob(f"session-{task}-*")))

    def trains_on(cluster):
        """Waits for an evaluation of a later checkpoint, and returns its step."""

        def evaluated():
            history = model / "evaluations.jsonl"
            return max(logged(history, "eval/loss"), default=0) if history.exists() else 0

        before = evaluated()
        cluster.wait_until(lambda: evaluated() >= before + 50)
        return evaluated()

    with start(SERVERS, tmp_path) as cluster:
        trains_on(cluster)
        cluster.restart("worker:0")
        cluster.wait_until(lambda: sessions("worker:0") == 2)
        trains_on(cluster)
        cluster.restart("ps:0")
        cluster.wait_until(lambda: sessions("worker:0") > 2 and sessions("worker:1") > 1)
        (tmp_path / "next").write_text(str(trains_on(cluster) + 100))
        (tmp_path / "next").rename(tmp_path / "peak")
        tasks = cluster.finish()
    run = assert_it_stopped_well(tmp_path, tasks)
    assert [task["task"] for task in run["tasks"]] == [*tasks, "ps:0"]

    # The chief's console has every record. A new session takes back those after its step.
    shown = []
    for restored, step in re.findall(
        r"session at step (\d+)|step (\d+) \| loss", tasks["chief:0"].output
    ):
        shown = [*shown, int(step)] if step else [n for n in shown if n <= int(restored)]
    assert sessions("chief:0") > 1
    assert len(shown) > 5
    for records in (model, tmp_path / "log.jsonl"):
        assert set(shown) <= set(logged(records, "loss"))


@pytest.mark.skipif(LOST_ESTIMATOR, reason="Estimator has lost its strategy across machines")
def test_workers_in_lockstep_stop_together_and_stay_stopped(tmp_path):
    (tmp_path / "peak").write_text("50")
    jobs = {"chief": 1, "worker": 1, "evaluator": 1}
    with start(jobs, tmp_path, "lockstep") as cluster:
        tasks = cluster.finish()
    assert_it_stopped_well(tmp_path, tasks)
    step = step_in(tmp_path / "model")
    assert all(
        f"Stopping early at step {step}:" in tasks[f"{n}:0"].output for n in ("chief", "worker")
    )

    with start(jobs, tmp_path, "lockstep") as cluster:
        assert_it_stopped_well(tmp_path, cluster.finish())
    assert step_in(tmp_path / "model") == step
