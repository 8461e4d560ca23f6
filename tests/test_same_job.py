"""Random scripts do the same under `tfhooks run` as under `python`.

`make test ARGS="tests/test_same_job.py --whole-jobs 100"` draws more of them.
"""

import random

import pytest
import tensorflow.compat.v1 as tf

from tests.support.python import Python

pytestmark = pytest.mark.any_control_flow

PRELUDE = """
import os, re, shutil, sys
import numpy as np
import tensorflow.compat.v1 as tf
import tfhooks.compat

tfhooks.compat.enable_estimator()
tf.logging.set_verbosity(tf.logging.ERROR)
X = np.random.RandomState(0).randn(64, 3).astype("float32")
labels = X.sum(axis=1)

def input_fn():
    return tf.data.Dataset.from_tensor_slices(({"x": X}, labels)).shuffle(16).repeat().batch(4)

def model_fn(features, labels, mode):
    x = tf.nn.dropout(features["x"], rate=0.3) if mode == "train" else features["x"]
    scores = tf.reduce_sum(x * tf.get_variable("w", [3], use_resource=True), axis=1)
    if mode == "infer":
        return tf.estimator.EstimatorSpec(mode, predictions=scores)
    loss = tf.reduce_mean(tf.square(scores - labels))
    optimizer = tf.train.MomentumOptimizer(0.02, 0.9)
    return tf.estimator.EstimatorSpec(
        mode, loss=loss, train_op=optimizer.minimize(loss, tf.train.get_global_step()))

def new_estimator():
    config = tf.estimator.RunConfig("model", tf_random_seed=1, keep_checkpoint_max=0)
    return tf.estimator.Estimator(model_fn, config=config)

def note(value):
    with open("results.txt", "a") as file:
        print(repr(value), file=file)

def weights(checkpoint):
    return tf.train.load_variable(checkpoint, "w").tobytes()

def export():
    features = lambda: {"x": tf.placeholder(tf.float32, [None, 3])}
    serve = lambda: tf.estimator.export.ServingInputReceiver(*[features()] * 2)
    return weights(estimator.export_saved_model("served", serve).decode() + "/variables/variables")

def roll_back(step):
    with open("model/checkpoint") as file:
        text = file.read()
    with open("model/checkpoint", "w") as file:
        file.write(re.sub(r"ckpt-\\d+", "ckpt-%d" % step, text, count=1))

def clear():
    tf.summary.FileWriterCache.clear()
    shutil.rmtree("model", ignore_errors=True)

estimator = new_estimator()
"""
FLAGS = ["--eval-every 3", "", "--eval-every 2 --csv ../log.csv", "--best loss --grad-norm"]
ENDINGS = ["", "", "sys.exit(3)", "1 / 0"]
KINDS = ["train"] * 4 + ["evaluate"] * 3 + ["predict", "export", "clear", "roll back", "relabel"]


def draw(seed):
    """The script's lines. `ends` has the steps at which its trainings have ended."""
    pick, ends, lines = random.Random(seed), [], []
    for kind in ["train", *pick.choices(KINDS, k=pick.randint(3, 7))]:
        if kind == "train":
            steps = pick.randint(1, 8)
            ends.append(steps + (ends[-1] if ends else 0))
            how = pick.choice([f"steps={steps}", f"max_steps={ends[-1]}"])
            lines.append(f"estimator.train(input_fn, {how})")
        elif kind == "evaluate":
            name = pick.choice([None, "test"])
            lines.append(f"note(estimator.evaluate(input_fn, {pick.randint(1, 3)}, name={name!r}))")
        elif kind == "predict":
            lines.append("note(next(estimator.predict(input_fn)))")
        elif kind == "export":  # With no checkpoint, this ends the script with an error.
            lines.append("note(export())")
        elif kind == "clear":
            lines.append("clear(); " + pick.choice(["estimator = new_estimator()", "pass"]))
            ends = []
        elif kind == "roll back" and ends:
            del ends[pick.randint(1, len(ends)) :]
            lines.append(f"roll_back({ends[-1]})")
        elif kind == "relabel":
            lines.append("labels[:] = -labels")
    return [*lines, pick.choice(ENDINGS)]


def outcome(process, folder):
    result, latest = process.finish(), tf.train.latest_checkpoint(str(folder / "model"))
    results = folder / "results.txt"
    return {
        "status": result.returncode,
        "error": result.stderr.splitlines()[-1] if result.returncode == 1 else None,
        "files": sorted(path.name for path in folder.iterdir()),
        "exports": len(list(folder.glob("served/*"))),
        "results": results.exists() and results.read_text(),
        "step": latest and latest.rpartition("-")[2],
        "weights": latest and tf.train.load_variable(latest, "w").tobytes(),
    }


def test_weights_results_files_and_status_are_those_under_python(job_seed, tmp_path):
    lines, flags = draw(job_seed), FLAGS[job_seed % len(FLAGS)]
    print(flags, *lines, sep="\n")
    script = tmp_path / "train.py"
    script.write_text(PRELUDE + "\n".join(lines))
    outcomes = []
    for name, command in [("python", []), ("run", ["-m", "tfhooks", "run", *flags.split()])]:
        (tmp_path / name).mkdir()
        outcomes.append(outcome(Python(*command, script, cwd=tmp_path / name), tmp_path / name))
    assert outcomes[0]["status"] in (0, 1, 3)
    assert outcomes[0]["status"] != 1 or "1 / 0" in lines or "export" in "".join(lines)
    assert outcomes[1] == outcomes[0]
