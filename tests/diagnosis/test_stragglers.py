from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from tests.cli.scripts import reported
from tests.support.clusters import run_cluster
from tests.support.versions import LOST_ESTIMATOR
from tfhooks.core.pace import Pace
from tfhooks.report.stragglers import stragglers_among

pytestmark = pytest.mark.any_control_flow

JOB = Path(__file__).with_name("uneven_job.py")


@pytest.mark.parametrize(
    ("kind", "part"),
    [("async", "input"), ("sync_replicas", "compute"), ("multi_worker", "compute")],
)
def test_the_slow_worker_of_a_real_cluster_is_named_with_its_part(kind, part, tmp_path):
    if kind == "multi_worker" and LOST_ESTIMATOR:
        pytest.skip("TensorFlow has removed Estimator's coordinator for several workers")
    jobs = {"chief": 1, "worker": 2, **({} if kind == "multi_worker" else {"ps": 1})}
    tasks = run_cluster("-m", jobs, "tfhooks", "run", JOB, kind, part, tmp_path)
    run = reported(tmp_path)

    [finding] = [each for each in run["findings"] if each["kind"] == "straggler"]
    assert (finding["names"], finding["part"]) == (["worker:1"], part)
    assert ("so they wait for it" in finding["message"]) == (kind != "async")
    statuses = {each["task"]: each["status"] for each in run["tasks"]}
    killed = {"ps:0": "lost"} if "ps" in jobs else {}
    assert statuses == {**dict.fromkeys(tasks, "finished"), **killed}
    if kind == "async":
        slow = run["tasks"][2]
        assert slow["steps"] == 16
        assert slow["steps_per_sec"] < 5 < run["tasks"][1]["steps_per_sec"]
        saved = tf.train.load_variable(str(tmp_path), "global_step")
        assert sum(each["steps"] for each in run["tasks"]) == pytest.approx(saved, abs=3)


def task(name, step_at, *, start=0.0, end=100.0):
    """A task whose step at the time `t` has the parts `step_at(t)`."""
    spent, now = {}, start
    pace = Pace(lambda: spent)
    while now < end:
        for part, secs in step_at(now).items():
            spent[part], now = spent.get(part, 0.0) + secs, now + secs
        pace.note_run(now)
    return {"task": name, "step": 1, "pace": pace.spans}


def usual(now):
    return {"compute": 0.1}


def named(*tasks):
    return [(*finding.names, finding.part) for finding in stragglers_among(tasks)]


def test_the_slowest_of_a_large_cluster_come_first():
    tasks = [task(f"worker:{number}", usual) for number in range(70)]
    tasks[3] = task("worker:3", lambda _: {"compute": 0.1, "hooks": 0.1})
    tasks[5] = task("worker:5", lambda _: {"compute": 0.14})
    tasks[68] = task("worker:68", lambda _: {"compute": 0.1, "other": 0.5})
    assert named(*tasks) == [("worker:68", "other"), ("worker:3", "hooks")]


def crowded(now):
    return {"compute": 0.1 if now < 85 else 0.3}


@pytest.mark.parametrize(
    "tasks",
    [
        [(lambda _: {"compute": 0.1, "checkpoint": 0.3, "evaluation": 0.3}, {}), (usual, {})],
        [(lambda _: {"compute": 0.1, "hooks/CheckpointSaverHook": 0.1}, {}), (usual, {})],
        [(crowded, {}), (crowded, {"start": 85})],
        [(usual, {"end": 40}), (lambda _: {"compute": 0.5}, {"start": 50})],
        [(usual, {}), (lambda now: {"compute": 20 if 60 < now < 61 else 0.1}, {})],
        [(lambda _: {"compute": 0.05}, {}), (usual, {}), (usual, {})],
        [(lambda _: {"compute": 0.001}, {"end": 9}), (lambda _: {"compute": 0.003}, {"end": 9})],
    ],
    ids=[
        "saves",
        "the saver",
        "a late start slows all",
        "another attempt",
        "one stall",
        "one is fast",
        "noise",
    ],
)
def test_no_false_alarm(tasks):
    assert named(*(task(f"worker:{n}", step, **when) for n, (step, when) in enumerate(tasks))) == []
