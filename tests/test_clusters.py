import json
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.support.clusters import run_cluster
from tests.support.events import load_events, load_scalars
from tests.support.python import run_python
from tests.support.versions import LOST_ESTIMATOR

pytestmark = pytest.mark.any_control_flow

JOB = Path(__file__).parent / "support" / "replicated_job.py"
TWO_REPLICAS = {"mean": 1.5, "sum": 3, "max": 2, "min": 1, "first": 1, "ratio": 5 / 3, "runs": 10}


def records_with(name, output):
    lines = [line[len("RECORD") :] for line in output.splitlines() if line.startswith("RECORD")]
    return [(step, values) for step, values in map(json.loads, lines) if name in values]


def our_files(model_dir):
    return sorted(
        path.name for path in model_dir.iterdir() if path.suffix in (".jsonl", ".summaries")
    )


def assert_two_replicas_were_combined(output, logdir):
    assert records_with("mean", output) == [(n, pytest.approx(TWO_REPLICAS)) for n in (10, 20)]
    assert [step for step, _ in records_with("examples_per_sec", output)] == [10, 20]
    assert load_scalars(logdir)["sum"] == [(10, 3), (20, 3)]
    buckets = tf.make_ndarray(load_events(logdir).Tensors("values")[0].tensor_proto)
    assert buckets[buckets[:, 2] > 0][:, [0, 2]].tolist() == [[1, 1], [2, 1]]


def test_mirrored_replicas_are_combined(tmp_path):
    result = run_python(JOB, "mirrored", tmp_path)
    assert_two_replicas_were_combined(result.stdout, tmp_path / "NoneNone.summaries")


@pytest.mark.skipif(
    LOST_ESTIMATOR,
    reason="TensorFlow has removed Estimator's coordinator for several workers",
)
def test_mirrored_workers_are_combined_and_only_the_chief_writes(tmp_path):
    tasks = run_cluster(JOB, {"chief": 1, "worker": 1}, "multi_worker", tmp_path)
    for task in tasks.values():
        assert_two_replicas_were_combined(task.output, tmp_path / "chief0.summaries")
    assert our_files(tmp_path) == ["chief0.jsonl", "chief0.summaries"]


def test_with_parameter_servers_throughput_is_the_whole_jobs(tmp_path):
    jobs = {"chief": 1, "worker": 1, "ps": 1, "evaluator": 1}
    tasks = run_cluster(JOB, jobs, "parameter_server", tmp_path)
    own_steps = [
        sum(values["runs"] for _, values in records_with("runs", tasks[name].output))
        for name in ("chief:0", "worker:0")
    ]
    assert min(own_steps) > 10
    assert sum(own_steps) == pytest.approx(300, abs=3)

    # Past the start, the chief's rates must account for both workers' steps.
    records = tfhooks.read_records(tmp_path / "chief0.jsonl")
    records = [record for record in records if "steps_per_sec" in record.values][1:]
    counted = sum(
        (now.time - then.time) * now.values["steps_per_sec"]
        for then, now in zip(records, records[1:])
    )
    assert counted >= 0.99 * (records[-1].step - records[0].step)
    assert records_with("eval/mean", tasks["evaluator:0"].output)[-1][0] >= 300
    evaluators = ["evaluator0.evaluator.jsonl", "evaluator0.summaries"]
    assert our_files(tmp_path) == ["chief0.jsonl", "chief0.summaries", *evaluators]
