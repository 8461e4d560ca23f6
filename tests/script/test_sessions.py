"""`tfhooks run` on scripts that have a MonitoredTrainingSession and no Estimator."""

import json
import os
import runpy
import shutil
import textwrap
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.cli.scripts import finish, logged, reported, start
from tests.instrumentation.test_instrument import mean_losses
from tests.support.clusters import Cluster
from tests.support.jobs import wait_until
from tests.support.regression import BATCH
from tfhooks.cli import main

SCRIPT = """\
import os, threading
import tensorflow.compat.v1 as tf
from tests.support.regression import BATCH, RATE, X, Y

with tf.Graph().as_default():
    examples = tf.data.Dataset.from_tensor_slices((X.reshape(-1, 5), Y.reshape(-1))).repeat()
    x, y = tf.data.make_one_shot_iterator(examples.batch(BATCH, True)).get_next()
    step = {step}
    weights = tf.get_variable("w", [5], initializer=tf.zeros_initializer())
    errors = tf.subtract(tf.reduce_sum(x * weights, axis=1), y)
    loss = tf.reduce_mean(tf.square(errors), name="mse")
    optimizer = tf.train.GradientDescentOptimizer(RATE)
    folder, hooks = "model", []
{graph}
{loop}
"""
MINIMIZE = "train_op = optimizer.minimize(loss, step)"
LOOP = """
    with tf.train.MonitoredTrainingSession(checkpoint_dir=folder, hooks=hooks) as session:
        for number in range(6):
            {}
            session.run(weights)
        print(session.run([step, weights]))"""


def write(graph=MINIMIZE, loop="session.run(train_op)", step="tf.train.create_global_step()"):
    loop = loop if "Session" in loop else LOOP.format(loop)
    graph, loop = (textwrap.indent(textwrap.dedent(each), "    ") for each in (graph, loop))
    Path("train.py").write_text(SCRIPT.format(graph=graph, loop=loop, step=step))
    return "train.py"


def run_as_under_python(capsys, script, *flags):
    runpy.run_path(script)
    expected = capsys.readouterr().out
    shutil.rmtree("model", ignore_errors=True)
    assert main(["run", "--every", "2", *flags, script]) == 0
    assert capsys.readouterr().out == expected != ""


@pytest.mark.parametrize(
    "step",
    [
        "tf.train.create_global_step()",
        "tf.Variable(0, False, name='global_step', dtype=tf.int64, use_resource=False)",
    ],
)
def test_it_reports_the_loss_the_rates_the_time_and_the_status(capsys, step):
    run_as_under_python(capsys, write(step=step), "--scalar", "again=mse")
    assert logged("model", "loss") == logged("model", "again") == mean_losses(6, [2, 4, 6])
    rates = logged("model", "examples_per_sec")[6], logged("model", "steps_per_sec")[6]
    assert rates[0] == pytest.approx(BATCH * rates[1])
    run = reported("model")
    assert (run["status"], run["step"], run["steps"]) == ("finished", 6, 6)
    assert min(run["time"]["compute"], run["time"]["input"]) > 0

    assert main(["run", "--every", "2", "train.py"]) == 0
    assert list(logged("model", "loss")) == [2, 4, 6, 8, 10, 12]


@pytest.mark.parametrize(
    "graph",
    [
        "train_op = optimizer.minimize(loss * 128.0, step)",
        f"other = optimizer.minimize(tf.reduce_sum(weights)); {MINIMIZE}",
        f"{MINIMIZE}; other = optimizer.minimize(-loss, step)",
    ],
)
def test_a_loss_that_is_in_doubt_is_left_to_scalar(capsys, sources, graph):
    run_as_under_python(capsys, write(graph), "--scalar", "mse=mse")
    assert logged("model", "loss") == {}
    assert any("--scalar loss=" in line for line in sources)
    assert not any("HostCallBuilder" in line for line in sources)
    assert list(logged("model", "mse")) == [2, 4, 6]
    assert max(logged("model", "steps_per_sec")) == 6


def test_a_step_inside_a_conditional_is_followed(capsys):
    graph = """
        gradients = optimizer.compute_gradients(loss)
        update = lambda: optimizer.apply_gradients(gradients, step)
        train_op = tf.cond(tf.is_finite(loss), lambda: tf.group(update()), tf.no_op)"""
    run_as_under_python(capsys, write(graph))
    assert logged("model", "loss") == mean_losses(6, [2, 4, 6])


@pytest.mark.parametrize(
    "loop",
    [
        "session.run(train_op, {gradient: session.run(gradient)})",
        "feeds[gradient] = session.run(gradient); session.run(train_op); feeds.clear()",
    ],
)
def test_a_run_that_feeds_the_gradients_takes_no_batch_for_us(capsys, log, loop):
    graph = """
        gradients = optimizer.compute_gradients(loss)
        train_op = optimizer.apply_gradients(gradients, step)
        [(gradient, _)], feeds = gradients, {}
        hooks.append(tf.train.FeedFnHook(feeds.copy))"""
    run_as_under_python(capsys, write(graph, loop))
    assert any("is not reported if its feeds" in line for line in log)


def test_a_run_that_feeds_a_state_as_an_rnn_does_is_reported(capsys):
    graph = """
        state = tf.zeros_like(errors, optimize=False)
        train_op = optimizer.minimize(tf.reduce_mean(tf.square(errors + state)), step)"""
    run_as_under_python(capsys, write(graph, "session.run(train_op, {state: [0] * BATCH})"))
    assert logged("model", "loss") == mean_losses(6, [2, 4, 6])


def test_the_learning_rate_is_that_of_the_windows_last_step(capsys):
    graph = """
        rate = 0.01 / tf.cast(step + 1, tf.float32)
        train_op = tf.train.GradientDescentOptimizer(rate).minimize(loss, step)"""
    run_as_under_python(capsys, write(graph))
    assert logged("model", "learning_rate") == pytest.approx({n: 0.01 / n for n in (2, 4, 6)})


def test_a_random_op_that_a_hook_makes_keeps_its_seed(capsys):
    graph = f"""
        tf.set_random_seed(1)
        {MINIMIZE}

        class Noise(tf.train.SessionRunHook):
            def begin(self):
                self.op = weights.assign_add(tf.random_normal([5]))

            def after_run(self, context, values):
                context.session.run(self.op)

        hooks.append(Noise())"""
    run_as_under_python(capsys, write(graph))


def test_a_scalar_draws_no_random_number_that_another_train_op_would_get(capsys):
    graph = """
        other = tf.add(loss, tf.reduce_sum(weights * tf.random_normal([5], seed=1)), name="other")
        train_op, second_op = optimizer.minimize(loss, step), optimizer.minimize(other{})"""
    loop = "session.run(train_op); session.run(second_op)"
    run_as_under_python(capsys, write(graph.format(", step"), loop), "--scalar", "other=other")
    assert logged("model", "other")

    assert main(["run", "--scalar", "other=other", write(graph.format(""), loop)]) == 2
    assert "needs the op RandomStandardNormal" in capsys.readouterr().err


def test_a_scalar_that_needs_a_feed_of_its_own_is_refused_before_step_1(capsys):
    script = write(f"{MINIMIZE}; tf.add(tf.placeholder(tf.float32, []), loss, name='more')")
    assert main(["run", "--scalar", "more=more", script]) == 2
    assert "needs the op Placeholder" in capsys.readouterr().err
    assert not tf.train.latest_checkpoint("model")


def test_a_session_that_is_never_closed_has_its_last_record_and_its_status(capsys):
    loop = """
        session = tf.train.MonitoredTrainingSession(checkpoint_dir=folder)
        os.kept = session
        print([session.run([train_op, loss])[1] for _ in range(3)])"""
    run_as_under_python(capsys, write(loop=loop))
    del os.kept
    assert list(logged("model", "loss")) == [2, 3]
    assert reported("model")["status"] == "finished"


def test_several_threads_may_train(log):
    loop = """
        with tf.train.MonitoredTrainingSession(checkpoint_dir=folder) as session:
            together = threading.Barrier(2)
            train = lambda: [(session.run(train_op), together.wait(60)) for _ in range(20)]
            threads = [threading.Thread(target=train) for _ in range(2)]
            [each.start() for each in threads], [each.join() for each in threads]"""
    assert main(["run", "--every", "10", write(loop=loop)]) == 0
    assert tf.train.load_variable("model", "global_step") == 40
    assert max(logged("model", "steps_per_sec")) >= 39
    assert any("Several threads train" in line for line in log)


def test_an_error_is_the_runs_status():
    with pytest.raises(ZeroDivisionError):
        main(["run", write(loop="session.run(train_op); 1 / (3 - number)")])
    assert reported("model")["error"] == "ZeroDivisionError: division by zero"


def test_a_program_that_evaluates_beside_a_training_leaves_its_files_alone(log):
    evaluates = """
        with tf.train.MonitoredTrainingSession(
                checkpoint_dir=folder, save_checkpoint_secs=None, save_summaries_steps=None) as s:
            s.run(loss)"""
    Path(write(loop=evaluates)).rename("evaluate.py")
    loop = """
        with tf.train.MonitoredTrainingSession(checkpoint_dir=folder) as session:
            for _ in range(4):
                session.run(train_op)
            from tests.support.jobs import wait_until
            os.mkdir("trained")
            wait_until(lambda: os.path.exists("evaluated"), secs=150)"""
    with start("run", "--every", "2", write(loop=loop)) as training:
        wait_until(Path("trained").exists, secs=150)
        assert main(["run", "evaluate.py"]) == 0
        os.mkdir("evaluated")
        assert finish(training)[0] == 0
    assert any("Another process is training" in line for line in log)
    assert logged("model", "loss") == mean_losses(4, [2, 4])
    assert reported("model")["command"] == ["train.py"]


def test_with_no_folder_it_writes_only_what_a_flag_names(capsys, log):
    run_as_under_python(capsys, write(f"{MINIMIZE}; folder = None"), "--jsonl", "log.jsonl")
    assert logged("log.jsonl", "loss") == mean_losses(6, [2, 4, 6])
    assert sorted(os.listdir()) == ["log.jsonl", "train.py"]
    assert any(line.startswith("Time: ") for line in log)


def test_a_graph_whose_step_never_moves_is_left_alone(capsys, log):
    run_as_under_python(capsys, write("train_op = optimizer.minimize(loss)"))
    assert any("No op outside a loop moves the global step" in line for line in log)
    assert not Path("model/tfhooks").exists()


@pytest.mark.parametrize("kind", ["asynchronous", "synchronous"])
def test_tasks_that_take_their_place_from_a_server_each_have_their_own_row(kind):
    job = Path(__file__).with_name("session_job.py")
    arguments = ["-m", "tfhooks", "run", "--every", 10, "--batch-size", 4, job, kind]
    with Cluster({"worker": 2, "ps": 1}, *arguments) as cluster:
        cluster.finish()
    run = reported("model")
    assert [(task["task"], task["status"]) for task in run["tasks"]] == [
        ("worker:0", "finished"),
        ("worker:1", "finished"),
    ]
    assert min(task["steps"] for task in run["tasks"]) > 0
    lines = map(json.loads, Path("model/tfhooks/records.jsonl").read_text().splitlines())
    steps = [line["step"] for line in lines if "loss" in line]
    assert steps == sorted(set(steps))
    assert np.allclose(list(logged("model", "loss").values()), 1, atol=0.1)  # Worker 1's is 4.
