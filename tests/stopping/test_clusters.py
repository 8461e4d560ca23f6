import json
import os
import re

import pytest
import tensorflow.compat.v1 as tf

from tests.stopping import cluster_job
from tests.support.clusters import config_of, run_cluster
from tests.support.versions import LOST_ESTIMATOR
from tfhooks.stopping.agreement import agreement_for_graph

pytestmark = pytest.mark.any_control_flow

needs_coordinator = pytest.mark.skipif(
    LOST_ESTIMATOR, reason="Estimator has lost the code for a strategy across machines"
)


def runs_of(task):
    return [int(runs) for runs in re.findall(r"runs: (\d+)", task.output)]


def variables_in(model_dir):
    return dict(tf.train.list_variables(str(model_dir))).keys()


def assert_the_last_checkpoint_was_exported(tasks, model_dir):
    last = os.path.basename(tf.train.latest_checkpoint(str(model_dir)))
    assert re.findall(r"final export of (\S+)", tasks["evaluator:0"].output) == [last]


def test_a_stop_ends_the_workers_of_a_parameter_server_and_the_evaluator(tmp_path):
    jobs = {"chief": 1, "worker": 1, "ps": 1, "evaluator": 1}
    tasks = run_cluster(cluster_job.__file__, jobs, "servers", "evaluations", tmp_path)
    assert '"loss" did not improve' in tasks["chief:0"].output
    assert "The chief stopped the job" in tasks["worker:0"].output
    assert [runs > 0 for runs in runs_of(tasks["worker:0"])] == [True, False]
    assert_the_last_checkpoint_was_exported(tasks, tmp_path)
    assert variables_in(tmp_path) == {"global_step", "w"}


@needs_coordinator
def test_workers_in_lockstep_stop_after_the_same_step_and_stay_stopped(tmp_path):
    jobs = {"worker": 2, "evaluator": 1}
    tasks = run_cluster(cluster_job.__file__, jobs, "lockstep", "windows", tmp_path)
    assert [runs_of(tasks[f"worker:{index}"]) for index in (0, 1)] == [[70], [70]]
    assert_the_last_checkpoint_was_exported(tasks, tmp_path)
    assert json.loads((tmp_path / "early_stopping.json").read_text())["best_step"] == 40
    assert variables_in(tmp_path) == {"global_step", "w"}

    tasks = run_cluster(cluster_job.__file__, {"worker": 2}, "lockstep", "windows", tmp_path)
    assert [runs_of(task) for task in tasks.values()] == [[0], [0]]


def test_mirrored_replicas_stop_at_the_expected_step(tmp_path):
    with tf.Graph().as_default():
        strategy = tf.distribute.MirroredStrategy(["/cpu:0", "/cpu:1"])
    two_cpus = tf.ConfigProto(device_count={"CPU": 2}, allow_soft_placement=True)
    hooks = cluster_job.run(strategy, "windows", str(tmp_path), session_config=two_cpus)
    assert hooks[0].best_step == 40
    assert tf.train.load_variable(str(tmp_path), "global_step") == 70


def test_a_worker_whose_last_run_fails_still_learns_that_the_chief_stopped(monkeypatch):
    """So end the workers of a SyncReplicasOptimizer, which wait for a token that never comes."""

    def agreement_of(role):
        monkeypatch.setenv("TF_CONFIG", config_of(role, worker=1))
        return agreement_for_graph("topic", None)

    with tf.Graph().as_default():
        server = tf.train.Server({"ps": ["localhost:0"]})
        with tf.device("/job:ps"):
            tf.train.create_global_step()
        chief, worker = map(agreement_of, ["chief", "worker"])
        with tf.Session(server.target) as session:
            assert [each.start(session, int, False) for each in (chief, worker)] == [False, False]
            assert not worker.was_stopped()
            assert chief.stops(True)
            assert worker.was_stopped()
