"""A Transformer of the real `mesh-tensorflow` package, which needs TensorFlow 1's behaviour."""

import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from tests.cli.scripts import logged
from tests.support.events import load_events
from tests.support.python import run_python

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("mesh_tensorflow"), reason="needs Mesh TensorFlow"
)
SCRIPT = Path(__file__).parents[1] / "support" / "mesh_transformer.py"


def tfhooks(line, *arguments):
    return run_python("-m", "tfhooks", *line.split(), SCRIPT, *arguments).stdout


def test_split_over_batch_and_model_it_has_the_loss_of_one_device():
    tfhooks("run", "cpu", "one", 1)
    shutil.copytree("one", "eight")
    tfhooks("run --every 1", "cpu", "one", 5)
    tfhooks("run --every 1 --simulate-tpu 8 --simulate-hosts 2", "tpu", "eight", 5)

    losses = logged("one", "loss")
    assert losses[5] < 0.99 * losses[2]
    assert logged("eight", "loss") == pytest.approx(losses, rel=1e-4)
    events = load_events("eight")
    own = [float(tf.make_ndarray(each.tensor_proto)) for each in events.Tensors("own_loss")]
    assert own == pytest.approx([losses[step] for step in (2, 3, 4, 5)], rel=1e-4)


def test_check_passes_and_flops_are_those_of_one_device():
    assert tfhooks("check", "tpu", "model", 1).startswith("No problem found")
    one, eight = (json.loads(tfhooks("flops --json", kind, "model", 1)) for kind in ("cpu", "tpu"))
    assert eight["parameters"] == one["parameters"]
    assert eight["uncounted"] == []
    for counted in one, eight:  # A product has a gradient for each of its two operands.
        layer = counted["layers"]["dense_relu_dense/wo"]
        assert layer["backward"] == pytest.approx(2 * layer["forward"], rel=0.1)
    doubled = json.loads(tfhooks("flops --json --batch-size 16", "tpu", "model", 1))
    assert doubled["matmul"] == 2 * eight["matmul"]
    # What is split along neither axis, such as the positions' embedding, is done on each core.
    assert one["matmul"] <= eight["matmul"] < 1.2 * one["matmul"]
