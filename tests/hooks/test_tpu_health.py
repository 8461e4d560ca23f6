import importlib.util
import itertools
import subprocess
import sys
import threading

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tests.simulator import linear
from tests.support.cloud_tpu import cloud_tpu_api, has_a_client, stock_poller
from tests.support.jobs import counting_session, wait_until
from tests.support.python import run_python
from tfhooks import TpuHealthHook
from tfhooks.compat.tpu import disable_preemption_poller
from tfhooks.job.job import current_job

HEALTHY = "TPU my-tpu: state READY, health HEALTHY"


@pytest.fixture
def api():
    if not has_a_client():
        pytest.skip("needs the extra tpu or tpu-vm")
    with cloud_tpu_api() as api:
        yield api


def health_hook(tpu="my-tpu", **arguments):
    from google.auth.credentials import AnonymousCredentials

    defaults = {"zone": "my-zone", "project": "my-project", "on_preemption": "log"}
    defaults.update(every_n_secs=0.01, credentials=AnonymousCredentials())
    return TpuHealthHook(tpu, **{**defaults, **arguments})


def answer(api, reply):
    """Changes the reply, and waits until the hook has been through a whole poll with it."""
    api.reply = reply
    goal = api.requests + 5
    wait_until(lambda: api.requests >= goal)


def test_each_change_is_reported_once(api, log):
    with counting_session([health_hook()]):
        answer(api, {"state": "READY", "health": "HEALTHY"})
        answer(api, {"state": "READY", "health": "UNHEALTHY_MAINTENANCE"})
        answer(api, {"state": "READY"})
        answer(api, {"state": "REPAIRING"})
        answer(api, {})
    assert log == [
        HEALTHY,
        "TPU my-tpu: state READY, health UNHEALTHY_MAINTENANCE",
        "TPU my-tpu: state READY, health unknown",
        "TPU my-tpu: state REPAIRING, health unknown",
        "TPU my-tpu: state unknown, health unknown",
    ]


def test_failed_requests_are_reported_once_and_polling_goes_on(api, log):
    api.reply = "fail"
    with counting_session([health_hook()]):
        answer(api, "fail")
        answer(api, {"state": "READY", "health": "HEALTHY"})
    assert log[0].startswith("Cannot read the state of TPU my-tpu")
    assert "503" in log[0]
    assert log[1:] == [HEALTHY]


def test_a_request_that_hangs_holds_up_neither_training_nor_later_polls(api, log):
    api.reply, states = "hang", []
    with counting_session([health_hook(timeout_secs=0.3, on_preemption=states.append)]) as run:
        wait_until(lambda: api.requests and log)
        assert run(3) == [1, 2, 3]
        api.reply = {"state": "PREEMPTED"}
        wait_until(lambda: states)
    # The hook's own limit and the HTTP client's are equal, so either may come first.
    assert "no answer within 0.3 s" in log[0] or "read timeout=0.3" in log[0]


def test_a_misspelt_name_is_reported_and_ends_nothing(api, log):
    with counting_session([health_hook("my-tup", on_preemption=pytest.fail)]):
        wait_until(lambda: log)
    assert "my-tup" in log[0]
    assert "404" in log[0]


@pytest.mark.parametrize("name", ["my-tpu", "local"])
def test_what_is_not_given_is_the_vms(api, log, monkeypatch, name):
    if importlib.util.find_spec("cloud_tpu_client"):
        monkeypatch.setattr("cloud_tpu_client.client._GCE_METADATA_ENDPOINT", api.url)
    with counting_session([health_hook(name, zone=None, project=None)]):
        wait_until(lambda: log)
    assert log == [HEALTHY]


def test_a_tpu_that_has_gone_is_the_end(api):
    states = []
    with counting_session([health_hook(on_preemption=states.append)]):
        answer(api, {"state": "READY"})
        answer(api, "gone")
    assert states == ["DELETED"]


@pytest.mark.parametrize("state", ["PREEMPTED", "TERMINATED", "STOPPED", "DELETING"])
def test_a_function_is_called_once_and_off_the_training_thread(api, state):
    calls = []
    hook = health_hook(on_preemption=lambda s: calls.append((s, threading.current_thread().name)))
    with counting_session([hook]):
        answer(api, {"state": state})
    assert calls == [(state, "tfhooks-tpu-health")]


def test_a_session_that_breaks_between_polls_gets_one_more(api, log):
    states = []

    def train():
        with counting_session([health_hook(every_n_secs=999, on_preemption=states.append)]):
            wait_until(lambda: log)
            api.reply = {"state": "PREEMPTED"}
            raise tf.errors.CancelledError(None, None, "Step was cancelled")

    with pytest.raises(tf.errors.CancelledError):
        train()
    assert states == ["PREEMPTED"]


def test_polling_goes_on_while_the_session_waits_for_its_lost_worker(api):
    class LoseWorker(tf.train.SessionRunHook):
        runs, sessions = itertools.count(1), itertools.count(1)

        def after_create_session(self, session, coord):
            if next(self.sessions) == 2:
                answer(api, {"state": "PREEMPTED"})

        def before_run(self, run_context):
            if next(self.runs) == 2:
                raise tf.errors.UnavailableError(None, None, "Socket closed")

    states = []
    with counting_session([LoseWorker(), health_hook(on_preemption=states.append)]) as run:
        run(3)
    assert states == ["PREEMPTED"]


@pytest.mark.parametrize("stood_down", [False, True])
def test_tpu_estimators_own_poller_exits_unless_it_is_stood_down(tmp_path, stood_down):
    hook, exits = tf.train.SessionRunHook(), []
    if stood_down:
        hook.begin = lambda: disable_preemption_poller(current_job().hooks)
    with tfhooks.testing.simulate_tpu(cores=1), stock_poller(exits.append):
        linear.estimator(tmp_path).train(linear.batches, max_steps=3, hooks=[hook])
    assert set(exits) == (set() if stood_down else {1})


_PREEMPTED_JOB = """
import os, threading
import tfhooks
tfhooks.compat.enable_estimator()
import tensorflow.compat.v1 as tf
from tests.hooks.test_tpu_health import health_hook
from tests.support.cloud_tpu import cloud_tpu_api, stock_poller
from tests.simulator import linear

class Preempt(tf.train.SessionRunHook):
    loops = 0
    def before_run(self, run_context):
        self.loops += 1
        if self.loops == 3:
            api.reply = {"state": "PREEMPTED"}
            threading.Event().wait()

with cloud_tpu_api() as api, tfhooks.testing.simulate_tpu(cores=2), stock_poller(os._exit):
    logging = tfhooks.LoggingHook(every_n_steps=1, writers=[tfhooks.JsonlWriter("metrics.jsonl")])
    hooks = [Preempt(), health_hook(on_preemption="exit")]
    model_fn = linear.model(lambda loss: {"training_hooks": [logging]})
    linear.estimator("model", model_fn).train(linear.batches, max_steps=99, hooks=hooks)
"""


def test_a_preempted_tpu_job_flushes_and_exits_with_our_code(api, tmp_path):
    job = run_python("-c", _PREEMPTED_JOB, cwd=tmp_path, expect=91)
    assert "TPU my-tpu is PREEMPTED" in job.stderr
    assert [step for step, _ in tfhooks.read_records(tmp_path / "metrics.jsonl")] == [3, 6]


def test_tensorflows_copy_of_the_client_serves_where_its_flags_came_first(api):
    script = (
        "import sys\n"
        "sys.modules['cloud_tpu_client'] = None\n"
        "import tensorflow.python.tpu.client.client\n"
        "del sys.modules['cloud_tpu_client']\n"
        "import tfhooks\n"
        "tfhooks.TpuHealthHook('my-tpu', zone='my-zone', project='my-project')"
    )
    pytest.importorskip("cloud_tpu_client")
    pytest.importorskip("tensorflow.python.tpu.client")
    subprocess.run([sys.executable, "-c", script], check=True)


def test_without_the_client_the_error_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloud_tpu_client", None)
    monkeypatch.setitem(sys.modules, "google.cloud", None)
    with pytest.raises(ImportError, match=r'pip install ".\[tpu-vm\]"'):
        TpuHealthHook("my-tpu", zone="my-zone", project="my-project")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tpu", "grpc://localhost:8470"),
        ("tpu", None),
        ("on_preemption", "stop"),
        ("every_n_secs", 0),
        ("timeout_secs", -1),
    ],
)
def test_a_bad_argument_is_named(name, value):
    with pytest.raises(ValueError, match=f"^{name} must"):
        TpuHealthHook(**{"tpu": "my-tpu", "zone": "my-zone", "project": "my-project", name: value})
