import itertools
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.stopping.curves import batches, on_curve
from tests.support.regression import Job, numpy_steps, start_at
from tests.support.versions import IS_TF1

SAMPLE = Path(__file__).parents[1] / "formats" / "best_checkpoint_1.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model [1]")
    plain = tmp_path_factory.mktemp("model")
    for step in (4, 40, 400):
        start_at(plain, step)
    for file in plain.iterdir():
        shutil.copy(file, folder)
    return folder


def export(saved, folder, step, value, metric="loss"):
    """Each call is a job of its own, as after a restart."""
    result = {"global_step": np.int64(step), metric: np.float32(value), "summary": b"text"}
    exporter = tfhooks.BestCheckpointExporter(metric, mode="min")
    return exporter.export(None, str(folder), f"{saved}/model.ckpt-{step}", result, False)


def step_in(checkpoint):
    return tf.train.NewCheckpointReader(checkpoint).get_tensor("global_step")


def manifest_in(folder):
    with tf.io.gfile.GFile(f"{folder}/best.json") as file:
        return json.load(file)


def best_under_the_stock_loop(folder, curve, last_step, mode):
    def watch(model):
        if not model.training:
            model.loss = on_curve(curve)
        return []

    job = Job("plain", folder, watch, save_checkpoints_steps=10, keep_checkpoint_max=1)
    exporter = tfhooks.BestCheckpointExporter("loss", mode=mode)
    tf.estimator.train_and_evaluate(
        job.estimator,
        tf.estimator.TrainSpec(batches, max_steps=last_step),
        tf.estimator.EvalSpec(batches, steps=1, throttle_secs=0, exporters=exporter),
    )
    return job, tf.train.latest_checkpoint(str(folder / "export" / "best"))


def test_the_stock_loop_keeps_the_best_weights(tmp_path):
    job, best = best_under_the_stock_loop(tmp_path, [1.0, 3.0, 2.0], 30, "max")
    assert job.evaluate(1, checkpoint_path=best) == {"loss": 3.0, "global_step": 20}
    weights = tf.train.load_variable(best, "w")
    np.testing.assert_allclose(weights, numpy_steps(20)[20].weights, atol=1e-5)


def test_only_the_best_is_kept_across_restarts(saved, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    offers = [(4, math.nan), (4, 5.0), (40, 3.0), (40, 1.0), (400, 3.0)]
    kept = [export(saved, tmp_path, step, value) for step, value in offers]
    assert kept == [None, f"{tmp_path}/model.ckpt-4", f"{tmp_path}/model.ckpt-40", None, None]
    assert manifest_in(tmp_path) == json.loads(SAMPLE.read_text())
    names = {path.stem for path in tmp_path.iterdir()}
    assert names == {"best", "checkpoint", "model.ckpt-40", "notes"}


def test_a_manifest_of_format_1_is_the_one_to_beat(saved, tmp_path):
    shutil.copy(SAMPLE, tmp_path / "best.json")
    assert export(saved, tmp_path, 400, 3.0) is None
    assert export(saved, tmp_path, 400, 2.5) is not None


class Killed(BaseException):
    pass


@pytest.mark.parametrize("scheme", ["", "ram://"])
def test_a_kill_at_any_moment_leaves_a_whole_best(saved, tmp_path, monkeypatch, scheme):
    if scheme and IS_TF1:
        pytest.skip("TensorFlow 1 has no ram://")

    def mortal(action, lives):
        def act(*args, **kwargs):
            if next(lives) == 0:
                if action.__name__.startswith("copy"):
                    with tf.io.gfile.GFile(args[1], "w") as half:
                        half.write("half")
                raise Killed
            return action(*args, **kwargs)

        return act

    survivors = []
    for moment in itertools.count():
        folder = f"{scheme}{tmp_path.name if scheme else tmp_path}/{moment}"
        export(saved, folder, 4, 5.0)
        with monkeypatch.context() as patch:
            lives = itertools.count(moment, -1)
            for name in ("copy", "rename", "remove"):
                patch.setattr(tf.io.gfile, name, mortal(getattr(tf.io.gfile, name), lives))
            try:
                export(saved, folder, 40, 3.0)
                break
            except Killed:
                manifest = manifest_in(folder)
        named = f"{folder}/{manifest['checkpoint']}"
        assert step_in(named) == manifest["step"]
        assert step_in(tf.train.latest_checkpoint(folder)) in (4, 40)
        survivors.append(manifest["step"])
        export(saved, folder, 40, 3.0)
        assert step_in(tf.train.latest_checkpoint(folder)) == 40
        assert len(tf.io.gfile.glob(f"{folder}/model.ckpt-*")) == 3
    assert set(survivors) == {4, 40}


@pytest.mark.parametrize("gone", ["index", "data-00000-of-00001"])
def test_a_checkpoint_that_is_being_deleted_leaves_the_old_best(saved, tmp_path, log, gone):
    source = shutil.copytree(saved, tmp_path / "model")
    export(source, tmp_path / "best", 4, 5.0)
    (source / f"model.ckpt-40.{gone}").unlink()
    assert export(source, tmp_path / "best", 40, 3.0) is None
    assert manifest_in(tmp_path / "best")["step"] == 4
    assert "keep_checkpoint_max" in log[0]


def test_a_best_that_cannot_be_compared_is_named_and_never_deleted(saved, tmp_path, log):
    export(saved, tmp_path, 4, 5.0)
    with pytest.raises(ValueError, match=r'best\.json" is about the min of "loss"'):
        export(saved, tmp_path, 40, 1.0, metric="error")
    (tmp_path / "best.json").write_text("{")
    assert step_in(export(saved, tmp_path, 40, 9.0)) == 40
    assert 'best.json" is damaged' in log[0]
    assert step_in(f"{tmp_path}/model.ckpt-4") == 4


def test_a_checkpoint_that_the_user_put_in_the_folder_is_never_touched(saved, tmp_path):
    mine = {path.name: path.read_bytes() for path in saved.glob("model.ckpt-4.*")}
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content + b"mine")
    assert [step_in(export(saved, tmp_path, step, 1 / step)) for step in (4, 40)] == [4, 40]
    assert {name: (tmp_path / name).read_bytes()[:-4] for name in mine} == mine
    assert len(list(tmp_path.glob("*.index"))) == 2


def test_a_full_disk_costs_one_copy_and_not_the_job(saved, tmp_path, monkeypatch, log):
    def full(*_, **__):
        raise tf.errors.ResourceExhaustedError(None, None, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(tf.io.gfile, "copy", full)
        assert export(saved, tmp_path, 4, 5.0) is None
    assert "No space left" in log[0]
    assert step_in(export(saved, tmp_path, 40, 6.0)) == 40


def test_the_best_of_an_earlier_model_is_not_the_one_to_beat(tmp_path):
    for last_step, curve in [(20, [2.0, 1.0]), (10, [5.0])]:
        for path in [*tmp_path.glob("model.ckpt*"), *tmp_path.glob("checkpoint")]:
            path.unlink()
        best = best_under_the_stock_loop(tmp_path, curve, last_step, "min")[1]
    assert (step_in(best), step_in(f"{tmp_path}/export/best_earlier/model.ckpt-20")) == (10, 20)
