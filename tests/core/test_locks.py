import multiprocessing
import os
import threading
import time

import pytest

import tfhooks
from tfhooks.core.log import logger


@pytest.mark.parametrize("kind", ["file", "console"])
def test_a_fork_can_use_a_writer_that_another_thread_was_using(tmp_path, monkeypatch, kind):
    is_busy, parent = threading.Event(), os.getpid()

    def slow(*_):
        if os.getpid() == parent:
            is_busy.set()
            time.sleep(0.3)

    def write():
        writer(1, {"x": 1})
        writer.flush()

    monkeypatch.setattr(os, "fsync", slow)
    monkeypatch.setattr(logger, "info", slow)
    writer = tfhooks.JsonlWriter(tmp_path / "log") if kind == "file" else tfhooks.ConsoleWriter()
    thread = threading.Thread(target=write)
    thread.start()
    is_busy.wait()
    child = multiprocessing.get_context("fork").Process(target=write)
    child.start()
    child.join(20)
    code = child.exitcode
    child.kill()
    thread.join()
    assert code == 0
