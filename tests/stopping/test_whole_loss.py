"""On several cores, what is recorded, stopped by and chosen by is the whole batch's loss."""

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tfhooks.cli import main

# By step, the loss of each of two cores. The first core's best is step 3, and the batch's step 2.
LOSSES = [[9.0, 9.0], [3.0, 5.0], [2.0, 2.0], [1.0, 9.0], [0.5, 9.5], [0.25, 9.75]]


def input_fn(params):
    return tf.data.Dataset.range(2).repeat().batch(params["batch_size"], drop_remainder=True)


def model_fn(features, mode, params):
    step = tf.train.get_global_step()
    loss = tf.gather(tf.gather(LOSSES, step), features[0])
    train_op = None
    if mode == "train":  # With control flow v1, TPUEstimator insists on a sum across the cores.
        with tf.control_dependencies([tf.tpu.cross_replica_sum(loss)]):
            train_op = tf.assign_add(step, 1)
    return tf.estimator.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


def make_estimator(folder):
    tpu = tf.estimator.tpu
    config = tpu.RunConfig(tpu.TPUConfig(1), model_dir=str(folder), save_checkpoints_steps=1)
    return tpu.TPUEstimator(model_fn, None, config, {}, True, 2, 2)


def by_the_function(folder):
    options = {"max_steps": 5, "eval_every_n_steps": 1, "eval_steps": 1, "patience": 1}
    with tfhooks.testing.simulate_tpu(2):
        tfhooks.train_and_evaluate(make_estimator(folder), input_fn, input_fn, **options)


def by_the_flags(folder):
    script = folder / "train.py"
    script.write_text(f"""from {__name__} import *
estimator = make_estimator({str(folder)!r}).train(input_fn, max_steps=5)
assert estimator.evaluate(input_fn, 1)["loss"] == 2""")
    flags = ["--simulate-tpu=2", "--eval-every=1", "--best=loss", "--patience=1"]
    assert main(["run", *flags, str(script)]) == 0
    assert tfhooks.read_records(folder)[0].values["eval/loss"] == 4


def by_the_hook_and_the_exporter(folder):
    hook = tfhooks.EarlyStoppingHook("loss", patience=1, every_n_steps=1)
    with tfhooks.testing.simulate_tpu(2):
        estimator = make_estimator(folder)
        exporter = tfhooks.BestCheckpointExporter("loss")
        for step in range(1, 6):
            result = estimator.train(input_fn, [hook], steps=1).evaluate(input_fn, 1)
            assert result["loss"] == LOSSES[min(step, 3)][0]
            exporter.export(
                estimator, f"{folder}/export/best", estimator.latest_checkpoint(), result, False
            )


@pytest.mark.parametrize("way", [by_the_function, by_the_flags, by_the_hook_and_the_exporter])
def test_the_stop_and_the_best_go_by_all_cores(way, tmp_path):
    way(tmp_path)
    steps = [
        tf.train.load_variable(str(f), "global_step") for f in (tmp_path, tmp_path / "export/best")
    ]
    assert steps == [3, 2]


def test_an_exporter_alone_measures_it_under_tensorflows_loop(tmp_path):
    exporters = [tfhooks.BestCheckpointExporter("loss")]
    with tfhooks.testing.simulate_tpu(2):
        tf.estimator.train_and_evaluate(
            make_estimator(tmp_path),
            tf.estimator.TrainSpec(input_fn, 3),
            tf.estimator.EvalSpec(input_fn, 1, exporters=exporters, throttle_secs=0),
        )
    assert tf.train.load_variable(str(tmp_path / "export/best"), "global_step") == 2
