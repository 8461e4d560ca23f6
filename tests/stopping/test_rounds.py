"""Evaluations in the middle of a training leave that training as it was."""

import collections
import json
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.support.jobs import needs_input_checkpoints
from tests.support.versions import IS_TF1
from tfhooks.cli import main

DATA = np.random.RandomState(0).randn(400, 8, 5).astype("float32")


class Counted:
    """A model with dropout, which counts its training graphs, its batches and its hook's calls."""

    def __init__(self, folder, cores=0, transform=None):
        self.graphs, self.read, self.calls, self._transform = (
            0,
            [],
            collections.Counter(),
            transform,
        )
        tpu = tf.estimator.tpu
        config = tpu.RunConfig(tpu.TPUConfig(3), model_dir=str(folder), tf_random_seed=1)
        self.estimator = tpu.TPUEstimator(self.model_fn, None, config, {}, bool(cores), 8, 8)
        self.hook = tf.train.SessionRunHook()
        for name in ("begin", "end"):
            setattr(self.hook, name, lambda *_, name=name: self.calls.update([name]))

    def batches(self):
        for number, batch in enumerate(DATA):
            self.read.append(number)
            yield batch

    def input_fn(self, params):
        if self._transform is None:
            return tf.data.Dataset.from_generator(self.batches, tf.float32, [8, 5])
        examples = self._transform(tf.data.Dataset.from_tensor_slices(DATA.reshape(-1, 5)))
        return examples.batch(params["batch_size"], drop_remainder=True)

    def eval_input_fn(self, params):
        return tf.data.Dataset.from_tensors(DATA[0, : params["batch_size"]]).repeat()

    def model_fn(self, features, mode, params):
        self.graphs += mode == "train"
        weights = tf.get_variable("w", initializer=[1.0] * 5, use_resource=True)
        optimizer = tf.train.GradientDescentOptimizer(0.01)
        if params["use_tpu"]:
            optimizer = tf.tpu.CrossShardOptimizer(optimizer)
        else:
            features = tf.nn.dropout(features, rate=0.5)
        loss = tf.reduce_mean(tf.square(tf.reduce_sum(features * weights, axis=1) - 1))
        train_op = optimizer.minimize(loss, tf.train.get_global_step()) if mode == "train" else None
        return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)

    def plainly(self, steps):
        self.estimator.train(self.input_fn, [self.hook], max_steps=steps)
        self.estimator.evaluate(self.eval_input_fn, steps=1)
        return self

    def in_rounds(self, steps, every):
        options = {"max_steps": steps, "eval_every_n_steps": every, "eval_steps": 1}
        inputs = self.input_fn, self.eval_input_fn
        tfhooks.train_and_evaluate(self.estimator, *inputs, hooks=[self.hook], **options)
        return self

    @property
    def weights(self):
        return self.estimator.get_variable_value("w").tobytes()


def evaluated_steps(folder):
    return [record.step for record in tfhooks.read_records(folder / "evaluations.jsonl")]


@pytest.mark.parametrize("way", ["function", "flag"])
def test_rounds_give_the_weights_of_one_train_from_one_graph_and_one_reading(way, tmp_path):
    if way == "function":
        model = Counted(tmp_path / "rounds").in_rounds(60, every=5)
    else:
        model = Counted.under_the_flag = Counted(tmp_path / "rounds")
        script = tmp_path / "train.py"
        script.write_text(f"from {__name__} import Counted; Counted.under_the_flag.plainly(60)")
        assert main(["run", "--eval-every=5", "--best=loss", str(script)]) == 0

    assert evaluated_steps(tmp_path / "rounds") == list(range(5, 61, 5))
    assert model.weights == Counted(tmp_path / "plain").plainly(60).weights
    assert (model.graphs, model.calls) == (1, {"begin": 1, "end": 1})
    assert model.read == list(range(len(model.read)))


def test_an_evaluation_that_draws_random_numbers_leaves_the_trainings_as_they_were(tmp_path):
    def drawn(name, way):
        model = Counted(tmp_path / name, transform=lambda examples: examples)
        draws = []
        model.hook.before_run = lambda _: draws.append(np.random.rand())
        quiet = model.eval_input_fn
        model.eval_input_fn = lambda params: quiet(params).take(1 + np.random.randint(1, 3))
        np.random.seed(0)
        way(model)
        return draws

    assert drawn("a", lambda model: model.in_rounds(6, 2)) == drawn("b", lambda m: m.plainly(6))


@needs_input_checkpoints
def test_the_inputs_position_is_saved_with_each_rounds_checkpoint(tmp_path):
    model = Counted(tmp_path, transform=lambda examples: examples)
    model.hook = tf.data.experimental.CheckpointInputPipelineHook(model.estimator)
    quiet, seen = model.eval_input_fn, []

    def noting(params):
        seen.append(max(path.stem for path in tmp_path.glob("input*.index")).rpartition("-")[2])
        return quiet(params)

    model.eval_input_fn = noting
    model.in_rounds(4, every=2)
    assert seen == ["2", "4"]


def noisy(examples):
    return examples.map(lambda x: x + 0 * tf.random.uniform([]))


@pytest.mark.parametrize(
    ("transform", "said"),
    [
        (lambda examples: examples.shuffle(50), None),
        (noisy, "cannot be saved" if IS_TF1 else "random ops start again"),
        (None, "cannot be saved"),
    ],
    ids=["shuffled", "random", "generator"],
)
def test_on_a_tpu_the_input_goes_on_or_one_warning_says_why_not(transform, said, tmp_path, log):
    cores = 2 if transform else 1
    with tfhooks.testing.simulate_tpu(cores):
        model = Counted(tmp_path / "rounds", cores, transform).in_rounds(14, every=4)
        plain = Counted(tmp_path / "plain", cores, transform).plainly(14)

    assert evaluated_steps(tmp_path / "rounds") == [4, 8, 12, 14]
    assert model.weights == plain.weights
    assert (model.graphs, model.calls) == (1, {"begin": 1, "end": 1})
    assert [said in line for line in log if "On a TPU" in line] == [True] * bool(said)


def test_an_evaluation_is_a_pause_and_no_stall(tmp_path):
    model, stalls = Counted(tmp_path), []
    model.hook = tfhooks.StallHook(1, on_stall=stalls.append)
    model.estimator._model_fn = tfhooks.instrument(model.estimator._model_fn, writers=[])
    quick = model.eval_input_fn

    def slow(params):
        time.sleep(1.5)
        return quick(params)

    model.eval_input_fn = slow
    model.in_rounds(4, every=2)
    run = json.loads((tmp_path / "tfhooks" / "run.json").read_text())
    assert (stalls, run["counts"]["evaluation"]) == ([], 2)
    assert run["time"]["evaluation"] >= 1.5
