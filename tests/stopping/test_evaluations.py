import os

import pytest
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tests.stopping.curves import append, encoded
from tfhooks.compat.events import events_from
from tfhooks.stopping import evaluations
from tfhooks.stopping.patience import Goal, Patience, Progress


def watch(folder, metric="loss", limit=2):
    """A function that polls, and returns the standing."""
    patience = Patience(Goal(metric, "min"), limit)
    reader = evaluations.Evaluations(str(folder), patience, lambda step, at: False)
    return lambda: reader.poll() or patience.progress


def damaged(content):
    return content[:-6] + b"?" + content[-5:]


def test_summaries_of_tensorflow_2_count(tmp_path):
    with tf.Graph().as_default(), tf.Session() as session:
        summary = tf2.summary
        writer = summary.create_file_writer(str(tmp_path))
        with writer.as_default():
            ops = [summary.scalar("loss", value, step=step) for step, value in [(1, 2.0), (2, 1.5)]]
        session.run(writer.init())
        session.run(ops)
        session.run(writer.flush())
    assert watch(tmp_path)() == Progress(2, 1.5, 2, 0)


def test_several_files_make_one_curve(tmp_path):
    append(tmp_path, encoded([(10, 3.0), (30, 4.0)]), number=1)
    append(tmp_path, encoded([(20, 2.0), (40, 5.0)]), number=2)
    assert watch(tmp_path)() == Progress(20, 2.0, 40, 2)


def test_a_step_evaluated_twice_counts_once_with_its_later_value(tmp_path):
    poll = watch(tmp_path)
    append(tmp_path, encoded([(10, 3.0), (20, 4.0), (20, 4.0)], wall_time=1), number=2)
    assert poll() == Progress(10, 3.0, 20, 1)
    append(tmp_path, encoded([(20, 2.0)], wall_time=2), number=1)
    assert poll() == watch(tmp_path)() == Progress(20, 2.0, 20, 0)


def test_a_file_is_followed_as_it_grows_a_byte_at_a_time(tmp_path, log):
    poll, first = watch(tmp_path), len(encoded([(10, 3.0)]))
    content = encoded([(10, 3.0), (20, 2.0)])
    steps = []
    for byte in content:
        append(tmp_path, bytes([byte]))
        steps.append(poll().last_step)
    assert steps == [None] * (first - 1) + [10] * (len(content) - first) + [20]
    assert not log


def test_only_what_is_new_is_read(tmp_path, monkeypatch):
    poll = watch(tmp_path)
    path = append(tmp_path, encoded((step, -step) for step in range(100)))
    poll()
    size, reads = path.stat().st_size, []
    monkeypatch.setattr(
        evaluations, "events_from", lambda *args: reads.append(args) or events_from(*args)
    )
    poll()
    append(tmp_path, encoded([(100, -100)]))
    assert poll().best_step == 100
    assert reads == [(str(path), size, path.stat().st_size)]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs /proc")
def test_polls_leave_no_file_open(tmp_path):
    poll, before = watch(tmp_path), len(os.listdir("/proc/self/fd"))
    for step in range(50):
        append(tmp_path, encoded([(step, -step)]))
        poll()
    assert len(os.listdir("/proc/self/fd")) < before + 10


def test_a_torn_file_is_named_once_and_the_next_file_goes_on(tmp_path, log):
    poll = watch(tmp_path)
    path = append(tmp_path, encoded([(10, 3.0), (20, 4.0), (30, 9.0)])[:-3])
    assert [poll() for _ in range(3)] == [Progress(10, 3.0, 20, 1)] * 3
    assert [f'"{path}" ends in half an event' in line for line in log] == [True]
    append(tmp_path, encoded([(30, 9.0)]), number=2)
    assert poll() == Progress(10, 3.0, 30, 2)


@pytest.mark.parametrize("number", [1, 2], ids=["in the middle", "from its start"])
def test_a_best_lost_in_a_damaged_file_does_not_cause_a_stop(tmp_path, log, number):
    append(tmp_path, encoded([(10, 3.0), (20, 4.0)]))
    path = append(tmp_path, damaged(encoded([(30, 1.0)])) + encoded([(40, 0.5)]), number)
    append(tmp_path, encoded([(50, 3.5)]), number=3)
    poll = watch(tmp_path)
    assert poll() == poll() == Progress(10, 3.0, 50, 1)
    assert [f'"{path}" is damaged at byte' in line for line in log] == [True]


def test_a_misspelt_metric_is_answered_with_the_names_that_exist(tmp_path, log):
    poll = watch(tmp_path, "acuracy")
    append(tmp_path, encoded([(10, 3.0)]) + encoded([(10, 0.5)], "accuracy"))
    poll()  # The rest of this evaluation may be on its way.
    assert '"accuracy", "loss"' in log[0]
    append(tmp_path, encoded([(20, 3.0)]))
    with pytest.raises(ValueError, match=r'no "acuracy" in .*: "accuracy", "loss"'):
        poll()


def test_a_long_silence_gives_a_warning_and_not_a_flood(tmp_path, log, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(evaluations.time, "monotonic", lambda: now[0])
    poll = watch(tmp_path / "missing")
    for minutes in range(60):
        now[0] = 60.0 * minutes
        poll()
    assert len(log) == 1
    assert f'arrived in "{tmp_path}/missing" in the last 31 minutes' in log[0]


def test_a_failed_read_is_tried_again(tmp_path, log, monkeypatch):
    def unavailable(*_):
        raise tf.errors.UnavailableError(None, None, "503")

    poll = watch(tmp_path)
    path = append(tmp_path, encoded([(10, 3.0)]))
    with monkeypatch.context() as patch:
        patch.setattr(evaluations, "events_from", unavailable)
        assert poll() == poll() == Progress()
    assert [str(path) in line for line in log] == [True]
    assert poll().best_step == 10
