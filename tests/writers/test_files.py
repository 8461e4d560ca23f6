import csv
import json
import math
import os
import resource
import signal
import time
import uuid
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf
from hypothesis import given
from hypothesis import strategies as st

import tfhooks
from tests.support.clusters import config_of
from tests.support.events import load_events, load_scalars
from tests.support.regression import Job, log_loss
from tfhooks.core.records import Values
from tfhooks.writers import tensorboard, text
from tfhooks.writers.base import Model

pytestmark = pytest.mark.any_control_flow

FORMATS = Path(__file__).parents[1] / "formats"
NAMES = ["a b", "a/b", 'say "x"', "a,b;c", "two\nlines\r", "é中", "=1+1", "-x", "@x", "'q", "1e5"]
TEXT_WRITERS = [tfhooks.JsonlWriter, tfhooks.CsvWriter]
FILE_WRITERS = [*TEXT_WRITERS, tfhooks.TensorBoardWriter]


def write(writer, *records):
    for step, values in records:
        writer(step, values)
    writer.close()


def read(kind, path):
    if kind is not tfhooks.TensorBoardWriter:
        return tfhooks.read_records(path)
    steps = {}
    for tag, points in load_scalars(path).items():
        for step, value in points:
            steps.setdefault(step, {})[tag] = value
    return sorted(steps.items())


@pytest.fixture
def bucket():
    folder = f"ram://{uuid.uuid4().hex}"
    try:
        tf.io.gfile.makedirs(folder)
    except tf.errors.UnimplementedError:
        pytest.skip("This TensorFlow has no file system in memory.")
    return folder


@pytest.mark.parametrize("kind", FILE_WRITERS)
def test_odd_names_large_steps_and_any_value_come_back_whole(tmp_path, kind):
    records = [
        (1, dict.fromkeys(NAMES, 0.5)),
        (2**31 + 1, {"late": math.inf, "x" * 300: -math.inf}),
        (2**40, {"nan": math.nan}),
    ]
    write(kind(tmp_path / "new" / "log"), *records)
    assert repr([tuple(record) for record in read(kind, tmp_path / "new" / "log")]) == repr(records)


@pytest.mark.parametrize("kind", TEXT_WRITERS)
@given(st.dictionaries(st.text(min_size=1), st.floats(allow_nan=False), min_size=1, max_size=4))
def test_any_record_comes_back(tmp_path_factory, kind, values):
    values = {name.replace("\0", "0") + ".": value for name, value in values.items()}
    path = tmp_path_factory.mktemp("log") / "log"
    write(kind(path), (3, values))
    write(kind(path), (4, values))
    assert tfhooks.read_records(path) == [(3, values), (4, values)]


@given(
    st.integers(0, 2**63 - 1),
    st.dictionaries(st.text(min_size=1, max_size=200), st.floats(allow_nan=False), min_size=1),
)
def test_an_event_is_what_protobuf_would_write(step, values):
    summary = tf.Summary()
    for tag, value in values.items():
        summary.value.add(tag=tag, simple_value=value * math.inf if abs(value) > 3.5e38 else value)
    encoded = tfhooks.TensorBoardWriter("unused")._encode(step, values, 12.5)
    assert tf.Event.FromString(encoded) == tf.Event(wall_time=12.5, step=step, summary=summary)


def test_jsonl_is_strict_json(tmp_path):
    write(tfhooks.JsonlWriter(tmp_path / "log"), (5, Values({"a": 1, "b": math.nan}, 12.5)))
    assert (tmp_path / "log").read_text() == '{"step": 5, "time": 12.5, "a": 1.0, "b": "NaN"}\n'
    with pytest.raises(ValueError, match='"time" cannot name a metric'):
        tfhooks.JsonlWriter(tmp_path / "log")(6, {"time": 1})


def test_no_csv_name_can_be_taken_for_a_formula_or_a_number(tmp_path):
    write(tfhooks.CsvWriter(tmp_path / "log"), (5, dict.fromkeys([*NAMES, "\t=1", "true"], 1)))
    with open(tmp_path / "log", newline="", encoding="utf-8") as file:
        cells = [row["name"] for row in csv.DictReader(file)]
    assert cells == [*NAMES[:6], "'=1+1", "'-x", "'@x", "''q", "'1e5", "'\t=1", "'true"]


@pytest.mark.parametrize("kind", FILE_WRITERS)
def test_a_file_opens_at_the_first_record_which_is_on_disk_at_once(tmp_path, kind):
    writer = kind(tmp_path / "log")
    writer.flush()
    writer.close()
    assert os.listdir(tmp_path) == []
    writer(1, {"x": 1})
    assert read(kind, tmp_path / "log") == [(1, {"x": 1})]
    writer.close()


@pytest.mark.parametrize("kind", FILE_WRITERS)
def test_two_writers_of_one_path_share_one_file(tmp_path, kind):
    first, second = kind(tmp_path / "log"), kind(str(tmp_path / "log"))
    first(1, {"a": 1})
    second(1, {"b": 2})
    write(first, (2, {"a": 3}))
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 1
    write(second, (2, {"b": 4}))
    assert read(kind, tmp_path / "log") == [(1, {"a": 1, "b": 2}), (2, {"a": 3, "b": 4})]


@pytest.mark.parametrize("kind", TEXT_WRITERS)
def test_where_a_resumed_job_repeated_a_step_the_later_value_wins(tmp_path, kind):
    write(kind(tmp_path / "log"), (1, {"a": 1}), (2, {"a": 2, "b": 2}), (3, {"a": 3}))
    write(kind(tmp_path / "log"), (2, Values({"a": 20}, 99.0)))
    records = tfhooks.read_records(tmp_path / "log")
    assert records == [(1, {"a": 1}), (2, {"a": 20, "b": 2}), (3, {"a": 3})]
    assert records[1].time == records[1].values.time == 99
    assert records[0].time == pytest.approx(time.time(), abs=60)


@pytest.mark.parametrize("kind", TEXT_WRITERS)
def test_a_file_cut_anywhere_reads_true_or_says_so_and_takes_more(tmp_path, kind, log):
    path = tmp_path / "log"
    records = [(1, {"a": 1.25e-5}), (2, {'"b"\né': 1234.5})]
    write(kind(path), *records)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        log.clear()
        before = tfhooks.read_records(path)
        # A CSV that is cut within its last number looks like one that an editor has saved.
        is_in_doubt = any("its value may lack digits" in line for line in log)
        assert before[: len(before) - is_in_doubt] == records[: len(before) - is_in_doubt]
        assert before or size < len(whole) - 2
        write(kind(path), (3, {"c": 3}))
        assert tfhooks.read_records(path) == [*before, (3, {"c": 3})]


def test_a_torn_line_is_named_in_a_warning(tmp_path, log):
    (tmp_path / "log").write_text('{"step": 1, "time": 2, "a": 3}\n{"step": 2, "ti')
    assert tfhooks.read_records(tmp_path / "log") == [(1, {"a": 3})]
    assert len(log) == 1
    assert str(tmp_path / "log") in log[0]


def test_a_csv_that_a_spreadsheet_saved_again_takes_more(tmp_path):
    saved = (
        '\ufeffstep,time,name,value,note\r\n1,1.7E+09,"loss",5.00E-01,hm\r\n,,,,\r\n2,17,\'=x,2,'
    )
    (tmp_path / "log").write_bytes(saved.encode())
    write(tfhooks.CsvWriter(tmp_path / "log"), (3, {"loss": 3}))
    assert tfhooks.read_records(tmp_path / "log") == [
        (1, {"loss": 0.5}),
        (2, {"=x": 2}),
        (3, {"loss": 3}),
    ]


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        (tfhooks.CsvWriter, b"step;time;name;value\r\n1;2;x;0,5\r\n", "commas between the columns"),
        (tfhooks.CsvWriter, "step,time,name,value\r\n".encode("utf-16"), "CSV UTF-8"),
        (tfhooks.CsvWriter, b"name,value,step,time\n", "columns step,time,name,value"),
        (tfhooks.CsvWriter, b'{"step": 1, "time": 2}\n', "another path"),
        (tfhooks.JsonlWriter, b"step,time,name,value\n", "not JSON Lines"),
        (tfhooks.JsonlWriter, b"my notes", "not JSON Lines"),
        (tfhooks.JsonlWriter, b'{\n  "layers": 12\n}', "not JSON Lines"),
        (tfhooks.JsonlWriter, b'{"step": 1, "time": 2}\r{"step": 2, "time": 2}', "not JSON Lines"),
        (tfhooks.CsvWriter, b"step,time,name,value\r1,2,x,3\r2,2,x,3\r", "CSV UTF-8"),
        (tfhooks.CsvWriter, b'step,time,name,value\n1,2,"x,3\n2,2,x,3\n3,2,x', "Row 2 of"),
    ],
)
def test_another_kind_of_file_is_refused_before_step_1_and_kept(tmp_path, kind, content, message):
    (tmp_path / "log").write_bytes(content)
    job = Job("plain", tmp_path, log_loss([kind(tmp_path / "log")]))
    with pytest.raises(ValueError, match=message):
        job.train(1)
    assert job.estimator.latest_checkpoint() is None
    assert (tmp_path / "log").read_bytes() == content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"step": 1, "time": 2}\n{"step": \n{"step": 3, "time": 2}\n', "Line 2 of"),
        (b'{"step": 1, "time": 2, "x": [3]}\n', "Line 1 of"),
        (b"step,time,name,value\n1,2,x,0,5\n", "Row 2 of.*points in numbers"),
        (b'step,time,name,value\n1,2,x,"1,500"\n', "Row 2 of.*points in numbers"),
        (b"step,time,name,value\n1,2,\xe9,5\n", "Row 2 of.*UTF-8"),
        (b"step;time;name;value\n1.000;2;x;0.5\n", "Row 2 of"),
        (b"A title\nstep;time;name;value\n1;2;x;0,5\n2;2;x;0.5\n", "Row 4 of.*points in numbers"),
    ],
)
def test_a_line_that_cannot_be_read_is_named(tmp_path, content, message):
    (tmp_path / "log").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tfhooks.read_records(tmp_path / "log")


@pytest.mark.parametrize(
    "saved",
    [
        '{"step":1,"time":2,"a":0.5,"B":null}\n{"step":1000.0,"time":3,"a":null,"B":1234.5}\n',
        ",step,time,name,value\n0,1,2,a,0.5\n1,1,2,B,\n2,1000,3,B,1234.5\n",
        ",step,time,a,B\n0,1,2,0.5,\n1,1000,3,,1234.5\n",
        "step;time;name;value\r\n1;2;a;5,00E-01\r\n1.000;3;B;1.234,5",
        'step,time,name,value\n1,2,a,"0,5"\n1000,3,B,"1234,500"\n',
        "step\ttime\tname\tvalue\n1\t2\ta\t0.5\n1000\t3\tB\t1,234.5\n",
        'My run, 5" wide,,\n,,,\nStep,Time,Name,Value\n1,2,a,0.5\n1000,3,B,1234.5\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_another_program_saved_reads_as_the_original(tmp_path, saved, encoding):
    (tmp_path / "log").write_bytes(saved.encode(encoding))
    assert tfhooks.read_records(tmp_path / "log") == [(1, {"a": 0.5}), (1000, {"B": 1234.5})]


def test_spaces_after_commas_are_no_part_of_a_name(tmp_path):
    (tmp_path / "log").write_text("step, time, name, value\n1, 2, loss, 3\n")
    assert tfhooks.read_records(tmp_path / "log") == [(1, {"loss": 3})]


def test_a_stray_quote_in_a_note_loses_no_row(tmp_path):
    (tmp_path / "log").write_text('step,time,name,value,note\n1,2,x,3,a 5" gap\n2,2,x,4,\n')
    write(tfhooks.CsvWriter(tmp_path / "log"), (3, {"x": 5}))
    assert tfhooks.read_records(tmp_path / "log") == [(1, {"x": 3}), (2, {"x": 4}), (3, {"x": 5})]


@pytest.mark.parametrize("kind", TEXT_WRITERS)
def test_records_follow_a_file_that_an_editor_replaces_in_mid_run(tmp_path, kind):
    writer = kind(tmp_path / "log")
    writer(1, {"x": 1})
    (tmp_path / "saved").write_bytes((tmp_path / "log").read_bytes())
    os.replace(tmp_path / "saved", tmp_path / "log")
    write(writer, (2, {"x": 2}))
    assert tfhooks.read_records(tmp_path / "log") == [(1, {"x": 1}), (2, {"x": 2})]


def test_a_missing_file_is_named(tmp_path):
    for path in (tmp_path / "no" / "log", tmp_path):
        with pytest.raises(FileNotFoundError, match=str(path)):
            tfhooks.read_records(path)


@pytest.mark.parametrize("kind", FILE_WRITERS)
def test_an_unwritable_path_is_refused_before_step_1(tmp_path, kind):
    (tmp_path / "file").write_text("")
    job = Job("plain", tmp_path, log_loss([kind(tmp_path / "file" / "log")]))
    with pytest.raises(OSError, match=f'Cannot write to "{tmp_path}/file'):
        job.train(1)
    assert job.estimator.latest_checkpoint() is None


@pytest.mark.parametrize("kind", FILE_WRITERS)
def test_a_disk_that_fills_up_in_mid_record_leaves_a_file_that_goes_on(tmp_path, kind):
    writer = kind(tmp_path / "log")
    writer(1, {"x": 1})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        for _ in range(3):
            with pytest.raises((OSError, tf.errors.OpError)):
                writer(2, {"x" * 300: 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    write(writer, (3, {"x": 3}))
    assert read(kind, tmp_path / "log") == [(1, {"x": 1}), (3, {"x": 3})]
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) <= 2


@pytest.mark.parametrize("kind", TEXT_WRITERS)
def test_on_an_object_store_parts_stay_small_and_old_ones_stay_put(bucket, monkeypatch, kind):
    def contents():
        names = tf.io.gfile.listdir(bucket)
        return {name: tf.io.gfile.GFile(f"{bucket}/{name}", "rb").read() for name in names}

    monkeypatch.setattr(text, "PART_BYTES", 1000)
    records = [(step, {"x": step}) for step in range(200)]
    write(kind(Path(bucket) / "log.txt"), *records[:100])
    first_run = contents()
    writer = kind(f"{bucket}/log.txt")
    for step, values in records[100:]:
        writer(step, values)
        writer.flush()
    assert tfhooks.read_records(f"{bucket}/log.txt") == records
    assert first_run.items() < contents().items()
    assert {"log.txt", "log.part-00001.txt", "log.part-00005.txt"} < set(contents())
    assert max(map(len, contents().values())) < 1050
    assert sum(content.count(b"x") for content in contents().values()) == 200


def test_a_part_whose_upload_failed_is_tried_again(bucket, monkeypatch):
    def unavailable(file):
        raise tf.errors.UnavailableError(None, None, "503")

    writer = tfhooks.JsonlWriter(f"{bucket}/log")
    writer(1, {"x": 1})
    with monkeypatch.context() as patch:
        patch.setattr(tf.io.gfile.GFile, "flush", unavailable)
        with pytest.raises(tf.errors.UnavailableError):
            writer.close()
    write(writer, (2, {"x": 2}))
    assert tf.io.gfile.listdir(bucket) == ["log"]
    assert tfhooks.read_records(f"{bucket}/log") == [(1, {"x": 1}), (2, {"x": 2})]


def test_event_files_on_an_object_store_go_on_in_order(bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(tensorboard, "PART_BYTES", 300)
    write(tfhooks.TensorBoardWriter(bucket), *[(step, {"x": step}) for step in range(200)])
    names = tf.io.gfile.listdir(bucket)
    for name in names:
        tf.io.gfile.copy(f"{bucket}/{name}", str(tmp_path / name))
    assert len(names) > 10
    assert [event.step for event in load_events(tmp_path).Scalars("x")] == list(range(200))


@pytest.mark.parametrize("kind", FILE_WRITERS)
def test_only_the_chief_writes(tmp_path, monkeypatch, kind):
    cluster = {"chief": ["localhost:1"], "worker": ["localhost:2"]}
    config = {"cluster": cluster, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    writer = kind(tmp_path / "new" / "log")
    writer.check()
    write(writer, (1, {"x": 1}))
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("kind", FILE_WRITERS)
def test_an_evaluator_writes_beside_the_chief_who_takes_back_both(tmp_path, monkeypatch, kind):
    def files():
        return {each: each.read_bytes() for each in tmp_path.rglob("*") if each.is_file()}

    def both():
        is_a_folder = kind is tfhooks.TensorBoardWriter
        records = read(kind, path) + (read(kind, path / "evaluator") if is_a_folder else [])
        return sorted((step, name) for step, values in records for name in values)

    path, model = tmp_path / "log.txt", Model(str(tmp_path), "id")
    write(kind(path).for_model(model), (1, {"x": 1}), (2, {"x": 2}))
    chiefs = files()
    monkeypatch.setenv("TF_CONFIG", config_of("evaluator"))
    write(kind(path).for_model(model), (1, {"eval/x": 1}), (2, {"eval/x": 2}))
    assert chiefs.items() < files().items()
    assert both() == [(1, "eval/x"), (1, "x"), (2, "eval/x"), (2, "x")]

    monkeypatch.setenv("TF_CONFIG", config_of("chief"))
    kind(path).rewind(1)
    assert both() == [(1, "eval/x"), (1, "x")]


@pytest.mark.parametrize("name", ["records_1.jsonl", "records_1.csv"])
def test_files_of_format_1_still_open_and_are_still_written_so(tmp_path, name):
    expected = [
        (100, Values({"loss": 0.4132, '=a, "b"\né': 1e-05}, 1700000000.25)),
        (2**31, Values({"eval/x": math.nan, "up": math.inf, "down": -math.inf}, 1700000001.0)),
    ]
    records = tfhooks.read_records(FORMATS / name)
    assert repr([tuple(record) for record in records]) == repr(expected)
    assert [record.time for record in records] == [values.time for _, values in expected]
    kind = tfhooks.CsvWriter if name.endswith("csv") else tfhooks.JsonlWriter
    write(kind(tmp_path / name), *expected)
    assert (tmp_path / name).read_bytes() == (FORMATS / name).read_bytes()


@pytest.mark.parametrize("kind", TEXT_WRITERS)
def test_a_file_without_its_last_newline_loses_nothing(tmp_path, kind):
    path = tmp_path / "log"
    write(kind(path), (1, {"a": 0.5}), (2, {"a": 0.125}))
    path.write_bytes(path.read_bytes().rstrip())
    write(kind(path), (3, {"a": 2}))
    assert tfhooks.read_records(path) == [(1, {"a": 0.5}), (2, {"a": 0.125}), (3, {"a": 2})]


def test_a_running_tensorboard_follows_the_training_past_an_evaluators_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "FLUSH_SECS", 0)
    trainer = tfhooks.TensorBoardWriter(tmp_path / "log")
    trainer(1, {"x": 1})
    (tmp_path / "link").symlink_to("log")  # By this name it shares no file, like another process.
    write(tfhooks.TensorBoardWriter(tmp_path / "link"), (1, {"eval/x": 1}))
    board = load_events(tmp_path / "log")
    write(trainer, (2, {"x": 2}), (3, {"x": 3}))
    assert [event.step for event in board.Reload().Scalars("x")] == [1, 2, 3]
    assert len(os.listdir(tmp_path / "log")) == 3


def test_abandoned_steps_go_though_an_evaluators_file_is_newer(tmp_path):
    write(tfhooks.TensorBoardWriter(tmp_path), (1, {"x": 1}), (2, {"x": 2}))
    write(tfhooks.TensorBoardWriter(tmp_path), (1, {"eval/x": 3}))
    tfhooks.TensorBoardWriter(tmp_path).rewind(1)
    assert read(tfhooks.TensorBoardWriter, tmp_path) == [(1, {"x": 1, "eval/x": 3})]
