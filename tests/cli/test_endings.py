"""However a job under `tfhooks run` ends, its records are written and its ending is its own."""

import os
import signal
import time

import pytest

from tests.cli.scripts import finish, logged, start, write_script
from tests.instrumentation.test_instrument import mean_losses
from tests.support.jobs import wait_until
from tfhooks.cli import main

pytestmark = pytest.mark.any_control_flow

FLAGS = ["run", "--every", "3", "--jsonl", "log.jsonl"]


@pytest.mark.parametrize(("estimator", "runs"), [("plain()", 8), ("on_tpu(loop=4)", 2)])
def test_an_error_in_training_is_the_one_that_shows(estimator, runs):
    script = write_script(f"{estimator}.train(input_fn, [After({runs}, lambda: 1 / 0)], steps=99)")
    with pytest.raises(ZeroDivisionError):
        main([*FLAGS, "--simulate-tpu", "2", script])
    assert logged("log.jsonl", "loss") == mean_losses(8, [3, 6, 8])
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_ctrl_c_passes_through():
    script = write_script("""
        import signal
        def press():
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(30)
        plain().train(input_fn, [After(8, press)], steps=99)""")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has none.
    try:
        with pytest.raises(KeyboardInterrupt):
            main([*FLAGS, script])
    finally:
        signal.signal(signal.SIGINT, before)
    assert logged("log.jsonl", "loss") == mean_losses(8, [3, 6, 8])


def test_a_scripts_own_handler_decides_what_sigterm_means_once_the_records_are_written():
    script = write_script("""
        import signal, tfhooks
        def handle(*_):
            sys.exit([r.step for r in tfhooks.read_records("log.jsonl") if "loss" in r.values])
        signal.signal(signal.SIGTERM, handle)
        def terminate():
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(30)
        plain().train(input_fn, [After(8, terminate)], steps=99)""")
    try:
        with pytest.raises(SystemExit) as stop:
            main([*FLAGS, script])
    finally:
        handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert stop.value.code == [3, 6]
    assert handler.__name__ == "handle"


def test_sigterm_ends_an_absl_script_after_its_last_window_but_not_when_it_hits_a_child():
    script = write_script("""
        import multiprocessing
        from absl import app, flags
        flags.DEFINE_integer("runs", 0, "")
        def end_a_child():
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
            child.start()
            child.terminate()
            child.join()
            time.sleep(2.5)
            print(child.exitcode, flush=True)
        def wait():
            open("waiting", "w").close()
            time.sleep(60)
        def main(_):
            try:
                hooks = [After(2, end_a_child), After(flags.FLAGS.runs, wait)]
                plain().train(input_fn, hooks, steps=99)
            finally:
                print("Python's own ending runs no finally.", flush=True)
        app.run(main)""")
    with start(*FLAGS, script, "--runs=8") as process:
        wait_until(lambda: os.path.exists("waiting") or process.poll(), 120)
        process.terminate()
        status, out, err = finish(process)
    assert (status, out) == (-signal.SIGTERM, f"{-signal.SIGTERM}\n")
    assert logged("log.jsonl", "loss") == mean_losses(8, [3, 6, 8])
    assert err.count("step 8 | loss") == 1
    assert "Traceback" not in err


def test_sigterm_does_not_wait_for_the_end_of_a_tpu_loop():
    script = write_script("""
        batches = input_fn
        def input_fn(params):
            def hang_after(step):
                if step == 7:
                    time.sleep(150)
            def gate(step, batch):
                with tf.control_dependencies([tf.py_func(hang_after, [step], [])]):
                    return tuple(map(tf.identity, batch))
            return batches(params).enumerate().map(gate)
        on_tpu(loop=1000).train(input_fn, steps=1000)""")
    with start(*FLAGS, "--simulate-tpu", "2", script) as process:
        # The infeed runs ahead, so its hanging does not show that the loop has begun.
        wait_until(lambda: os.path.exists("log.jsonl") or process.poll(), 120)
        process.terminate()
        sent_at = time.monotonic()
        status, _, err = finish(process)
    assert status == -signal.SIGTERM, err
    assert time.monotonic() - sent_at < 100
    assert logged("log.jsonl", "loss") == mean_losses(7, [3, 6, 7])


def test_a_stall_can_end_the_job():
    script = write_script("plain().train(input_fn, [After(7, lambda: time.sleep(150))], steps=99)")
    status, _, _ = finish(start(*FLAGS, "--stall-timeout", "1", "--on-stall", "exit", script))
    assert status == 90
    assert logged("log.jsonl", "loss") == mean_losses(7, [3, 6, 7])


@pytest.mark.parametrize(
    ("ending", "code"), [("", 0), ("1 / 0", 1), ("os.kill(os.getpid(), 15)", -15)]
)
def test_warnings_come_again_after_the_scripts_output(ending, code):
    script = write_script(f"""
        def end():
            print("The script's last line.", file=sys.stderr)
            {ending}
        plain().train(input_fn, [After(2, end)], steps=2)""")
    status, _, err = finish(start("run", "--simulate-tpu", "2", script))
    assert status == code
    assert err.partition("last line.")[2].count("tfhooks: (repeated) --simulate-tpu has no") == 1
