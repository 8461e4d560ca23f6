"""Rank 0 alone writes, and the rate is the job's. Real Horovod is used where it is installed."""

import glob
import importlib.util
import os
import runpy
import socket
import subprocess
import sys

import pytest

from tests.cli.scripts import logged, write_script
from tests.support.regression import BATCH
from tfhooks.cli import main

pytestmark = pytest.mark.any_control_flow
RUN = ["run", "--every", "5", "--jsonl", "log.jsonl"]


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def examples_a_step():
    return round(
        logged("log.jsonl", "examples_per_sec")[10] / logged("log.jsonl", "steps_per_sec")[10]
    )


@pytest.mark.parametrize("launcher", ["HOROVOD", "OMPI_COMM_WORLD", "PMI"])
def test_a_launchers_variables_give_the_rank(launcher, monkeypatch, sources):
    script = write_script("plain().train(input_fn, steps=10)")
    monkeypatch.setenv(f"{launcher}_SIZE", "3")
    monkeypatch.setenv(f"{launcher}_RANK", "1")
    main([*RUN, script])
    assert not os.path.exists("log.jsonl")

    os.rename("model", "other")
    monkeypatch.setenv(f"{launcher}_RANK", "0")
    main([*RUN, script])
    assert examples_a_step() == 3 * BATCH
    assert any("rank 0 of 3" in line and "this rank's own" in line for line in sources)


def test_patience_is_refused_before_step_1_by_every_rank(monkeypatch, capsys):
    """The script's Horovod is a stand-in that only knows its rank."""
    script = write_script(
        """
        import types, tfhooks
        hvd = types.SimpleNamespace(rank=lambda: int(sys.argv[1]), size=lambda: 2)
        sys.modules["horovod.tensorflow"] = hvd
        hooks = [tfhooks.EarlyStoppingHook("loss", patience=2)] * ("hook" in sys.argv)
        plain().train(input_fn, hooks, steps=10)"""
    )
    for rank in "01":
        monkeypatch.setitem(sys.modules, "horovod.tensorflow", None)
        assert main(["run", "--best", "loss", "--patience", "2", script, rank]) == 2
        assert "--patience cannot stop Horovod's ranks" in capsys.readouterr().err
        monkeypatch.setattr(sys, "argv", [script, rank, "hook"])
        with pytest.raises(ValueError, match="EarlyStoppingHook cannot stop Horovod's ranks"):
            runpy.run_path(script)
    assert not glob.glob("model/*ckpt*")


@pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="needs Horovod, with Gloo")
def test_two_real_ranks_on_loopback():
    from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
    from horovod.runner.gloo_run import create_slot_env_vars
    from horovod.runner.http.http_server import RendezvousServer

    model = "loss += hvd.rank() * 1000; optimizer = hvd.DistributedOptimizer(optimizer)"
    start = """
        import horovod.tensorflow as hvd
        hvd.init()
        estimator = tf.estimator.Estimator(model_fn, f"model_{hvd.rank()}")
        estimator.train(input_fn, [hvd.BroadcastGlobalVariablesHook(0)], steps=10)"""
    command = [sys.executable, "-m", "tfhooks", *RUN, write_script(start, model)]
    server, slots = RendezvousServer(), get_host_assignments(parse_hosts("localhost:2"), 2)
    shared = {
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_IFACE": socket.if_indextoname(1),
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(server.start()),
    }
    server.init(slots)
    environments = [{**os.environ, **shared, **create_slot_env_vars(slot)} for slot in slots]
    ranks = [subprocess.Popen(command, env=each) for each in environments]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
        server.stop()

    with open("log.jsonl") as lines:
        assert sum('"loss"' in line for line in lines) == 2
    assert max(logged("log.jsonl", "loss").values()) < 1000
    assert examples_a_step() == 2 * BATCH
