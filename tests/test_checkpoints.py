"""Records are as safe as the checkpoint that they belong to, and a bad checkpoint is not used."""

import json
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.cli.scripts import write_script
from tests.instrumentation.test_instrument import mean_losses
from tests.support.regression import Job, Recorder, log_loss, start_at
from tfhooks.cli import main
from tfhooks.hooks import reporting
from tfhooks.writers.delivery import flush_all

FORMATS = Path(__file__).parent / "formats"


class AfterSave(tf.train.CheckpointSaverListener):
    def __init__(self, act):
        self.after_save = lambda session, step: act(step) and None


@pytest.mark.parametrize("path", ["plain", 2])
def test_a_slow_writer_has_flushed_every_record_before_a_checkpoint_counts(path, tmp_path):
    class Slow(Recorder):
        flushed = 0

        def __call__(self, step, values):
            time.sleep(0.03)
            self.append((step, values))

        def flush(self):
            self.flushed = self.steps[-1]

    writer, seen = Slow(), {}
    listener = AfterSave(lambda step: seen.update({step: writer.flushed}))
    job = Job(path, tmp_path, log_loss([writer], every_n_steps=1), save_checkpoints_steps=6)
    job.train(12, saving_listeners=[listener])
    assert seen == {0: 0, 6: 6, 12: 12}


def test_a_writer_that_hangs_delays_a_save_by_a_bounded_time(tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "_SAVE_WAITS_SECS", 0.1)
    saved = threading.Event()
    waits = []
    writer = lambda step, values: waits.append(saved.wait(60))  # noqa: E731
    job = Job("plain", tmp_path, log_loss([writer], every_n_steps=2))
    job.train(2, saving_listeners=[AfterSave(lambda step: step and saved.set())])
    assert waits == [True]


def test_the_records_of_an_abandoned_attempt_move_aside(tmp_path):
    writers = [tfhooks.JsonlWriter(tmp_path / "log.jsonl")]
    job = Job("plain", tmp_path / "model", log_loss(writers, every_n_steps=2)).train(4)
    shutil.copytree(tmp_path / "model", tmp_path / "at_4")
    (tmp_path / "at_4" / "tfhooks" / "resume.json").unlink()
    job.train(6)
    shutil.rmtree(tmp_path / "model")
    shutil.move(str(tmp_path / "at_4"), tmp_path / "model")
    job.train(3)

    records = tfhooks.read_records(tmp_path / "log.jsonl")
    assert {step: values["loss"] for step, values in records} == mean_losses(7, [2, 4, 6, 7])
    assert [r.step for r in tfhooks.read_records(tmp_path / "log.abandoned.jsonl")] == [6, 8, 10]


def test_the_window_at_a_checkpoint_is_written_once_however_often_the_job_resumes(tmp_path):
    def job_in(name):
        writers = [tfhooks.JsonlWriter(tmp_path / name / "log.jsonl")]
        return Job("plain", tmp_path / name, log_loss(writers), save_checkpoints_steps=3)

    def copy(source, target):  # As `kill -9` would leave the folder.
        flush_all()
        shutil.copytree(tmp_path / source, tmp_path / target)

    listener = AfterSave(lambda step: step == 3 and copy("first", "second"))
    job_in("first").train(4, saving_listeners=[listener])
    hook = tf.train.SessionRunHook()
    hook.before_run = lambda _: copy("second", "last")
    job_in("second").train(1, hooks=[hook])
    job_in("last").train(1)

    lines = (tmp_path / "last" / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [3, 4]


def test_format_1_of_resume_json_gives_back_the_open_window(tmp_path):
    start_at(tmp_path, 3)
    (tmp_path / "tfhooks").mkdir()
    shutil.copy(FORMATS / "resume_1.json", tmp_path / "tfhooks" / "resume.json")
    [windows] = json.loads((FORMATS / "resume_1.json").read_text())["windows"].values()
    records = Recorder()
    Job("plain", tmp_path, log_loss([records])).train(1)
    assert records[0] == (3, windows["3"]["values"])


@pytest.mark.parametrize("suffix", ["index", "data-00000-of-00001"])
def test_a_checkpoint_that_was_cut_short_is_skipped_by_name(suffix, tmp_path, monkeypatch, log):
    monkeypatch.chdir(tmp_path)
    script = write_script("plain().train(input_fn, steps=2)")
    main(["run", script]), main(["run", script])
    damaged = tmp_path / "model" / f"model.ckpt-4.{suffix}"
    damaged.write_bytes(damaged.read_bytes()[:-9])

    assert main(["run", script]) == 0
    assert tf.train.latest_checkpoint("model").endswith("model.ckpt-4")
    assert [line for line in log if 'model.ckpt-4" is damaged' in line and 'ckpt-2"' in line]


@pytest.mark.parametrize("path", ["plain", 2])
def test_no_checkpoint_with_nan_is_kept_however_late_the_rows_come(path, tmp_path):
    def late(errors):
        return [tf.py_func(lambda: time.sleep(0.05), [], [])]

    def watch(model):
        model.metrics.scalar("loss", model.loss)
        extra = tf.get_variable("extra", initializer=0.0, use_resource=True)
        left = tf.get_variable("left", initializer=5.5, use_resource=True).assign_sub(1)
        # It spoils step 6, and not that step's loss.
        model.train_op = tf.group(model.train_op, extra.assign(tf.sqrt(left)))
        model.host_call = lambda built: tfhooks.merge_host_calls(built, (late, [model.errors]))
        return [tfhooks.NanGuardHook(model.metrics)]

    with pytest.raises((tfhooks.NonFiniteError, tf.errors.InvalidArgumentError)):
        Job(path, tmp_path, watch, save_checkpoints_steps=3).train(12)
    newest = tf.train.latest_checkpoint(str(tmp_path))
    assert newest.endswith("-3")
    assert np.isfinite(tf.train.load_variable(newest, "extra"))


def test_a_job_with_an_object_based_saver_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = """
        import tensorflow.compat.v2 as tf2
        def with_saver(features, labels, mode, params):
            spec = model_fn(features, labels, mode, params)
            step, weights = tf.train.get_global_step(), tf.trainable_variables()[0]
            saver = tf2.train.Checkpoint(step=step, weights=weights)
            return spec._replace(scaffold=tf.train.Scaffold(saver=saver))
        tf.estimator.Estimator(with_saver, "model").train(input_fn, max_steps=int(sys.argv[1]))"""
    assert [main(["run", write_script(lines), steps]) for steps in "24"] == [0, 0]
    assert tf.train.latest_checkpoint("model").endswith("-4")
