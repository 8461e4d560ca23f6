"""`check`, `plan` and `flops` on scripts that change files, all in a temporary folder."""

import http.server
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import tensorflow.compat.v1 as tf

from tests.cli.scripts import contents, write_script
from tests.support.jobs import wait_until
from tests.support.python import Python
from tests.support.versions import IS_TF1
from tfhooks.compat.file_io import writes_diverted

TRAIN = "on_tpu(cores=2).train(input_fn, steps=5)"
COMMAND = """
import sys
from tfhooks.cli import main
from tfhooks.script import sandbox
def refuse(*args, **kwargs): raise PermissionError
for name in {}: setattr(sandbox, name, refuse)
sys.exit(main())"""


def works(call):
    program = f"from tfhooks.script import sandbox; sandbox.{call}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


needs_a_view = pytest.mark.skipif(not works("enter_private_view([])"), reason="needs namespaces")
needs_landlock = pytest.mark.skipif(not works("forbid_changes([])"), reason="needs Landlock")
# What a system refuses.
NOTHING, NAMESPACES, BOTH = [], ["enter_private_view"], ["enter_private_view", "forbid_changes"]
SYSTEMS = [
    pytest.param(NOTHING, marks=needs_a_view, id="view"),
    pytest.param(NAMESPACES, marks=needs_landlock, id="landlock"),
]


@pytest.fixture(autouse=True)
def finished_run(in_a_scratch_folder):
    Path("model").mkdir()
    for name in ("model/weights", "data.tfrecord", "log.txt", "old.txt"):
        Path(name).write_text("from the real run")
    database = sqlite3.connect("results.db")
    database.executescript("CREATE TABLE results (loss); INSERT INTO results VALUES (1);")
    database.close()


def look(command, script, refused=NOTHING):
    """Runs the command, and asserts that it has changed nothing."""
    write_script(script)
    before = contents()
    result = Python("-c", COMMAND.format(refused), *command.split(), "train.py").finish()
    assert contents() == before
    return result.returncode, result.stdout, result.stderr


CHANGES = [
    "import shutil; shutil.rmtree('model'); os.mkdir('model'); assert not os.listdir('model')",
    "open('log.txt', 'a').write('more')",
    "import sqlite3; sqlite3.connect('results.db').executescript('DELETE FROM results')",
    "X.tofile('data.tfrecord')",
    "os.truncate('log.txt', 0)",
    "os.replace('log.txt', 'data.tfrecord')",
    "import subprocess; subprocess.check_call(['rm', 'old.txt'])",
]


@needs_a_view
@pytest.mark.parametrize("command", ["check", "plan", "flops"])
def test_a_script_may_change_anything_in_its_private_view(command):
    at_exit = "import atexit; atexit.register(os.remove, 'results.db')"
    lines = [at_exit, "os.chmod('log.txt', 0o600)", *CHANGES, TRAIN]
    code, _, err = look(command, "\n".join(lines))
    assert code == 0, err


@needs_a_view
def test_it_may_after_training_too():
    code, out, _ = look(
        "check", "\n".join([TRAIN, *CHANGES[:-1], "on_tpu().evaluate(input_fn, 1)"])
    )
    assert (code, "the training and evaluation steps" in out) == (0, True)


@needs_landlock
def test_without_namespaces_each_change_is_refused_and_the_last_is_named():
    tries = f"""
        for change in {CHANGES}:
            try:
                exec(change)
            except Exception:
                print("refused")
        open("model/weights", "w")"""
    code, _, err = look("flops", tries, NAMESPACES)
    assert (code, err.count("refused\n")) == (2, len(CHANGES))
    assert "'model/weights'" in err.splitlines()[-1]
    assert "--no-sandbox" in err.splitlines()[-1]


@pytest.mark.parametrize("refused", SYSTEMS)
def test_a_script_may_clear_its_folder_and_rewrite_its_records_with_tensorflow(refused):
    script = f"""
        tf.io.gfile.rmtree("model")
        tf.io.gfile.makedirs("model")
        with tf.io.TFRecordWriter("data.tfrecord") as file:
            file.write(b"example")
        tf.io.gfile.rename("data.tfrecord", "model/data")
        assert b"example" in tf.io.gfile.GFile("model/data", "rb").read()
        {TRAIN}"""
    code, _, err = look("flops", script, refused)
    assert code == 0, err


def test_a_system_with_no_sandbox_needs_the_flag():
    script = f"os.remove('old.txt'); {TRAIN}"
    code, _, err = look("flops", script, BOTH)
    assert (code, "--no-sandbox" in err) == (2, True)

    result = Python("-c", COMMAND.format(BOTH), "flops", "--no-sandbox", "train.py").finish()
    assert (result.returncode, Path("old.txt").exists()) == (0, False)


@needs_a_view
@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests are already an ordinary user's")
def test_an_ordinary_user_gets_a_view_of_each_mount():
    program = """
import ctypes, os, subprocess, sys, encodings.unicode_escape, encodings.latin_1
from tfhooks.script import sandbox
def shell(line): subprocess.run(line, shell=True, check=True)
sandbox._libc("unshare", sandbox._CLONE_NEWNS)
sandbox._set_mount_attributes("/")
shell('''chmod 755 . && mkdir "a disk" home && mount -t tmpfs none "a disk" &&
    mkdir -p "a disk/roots/mine/model" home/model && touch beside &&
    touch "a disk/roots/mine/model/weights" home/model/weights &&
    chown -R 65534:65534 "a disk/roots/mine" home beside''')
if os.fork() == 0:
    os.setgid(65534), os.setuid(65534)
    sandbox._libc("prctl", 4, 1)  # A process that has changed its user may not write to /proc.
    sandbox.enter_private_view(["a disk/roots/mine/model"])
    shell('for each in a*/roots/mine home; do rm -r "$each/model" || exit; done')
    shell('for each in a*/roots/mine home; do mkdir "$each/model" || exit; done')
    shell("! chmod 600 beside && find . -name weights && echo cleared")
    os._exit(0)
os.wait()
shell("find . -name weights | sort")"""
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True)
    kept = ["./a disk/roots/mine/model/weights", "./home/model/weights"]
    assert result.stdout.decode().splitlines() == ["cleared", *kept], result.stderr.decode()


@pytest.mark.skipif(IS_TF1, reason="TensorFlow 1 has no ram://")
def test_tensorflow_reads_a_bucket_and_leaves_it_as_it_was():
    gfile = tf.io.gfile
    with gfile.GFile("ram://guarded/vocabulary", "w") as file:
        file.write("real")
    with writes_diverted(lambda path: "://" in path, os.getcwd()):
        gfile.rename("ram://guarded/vocabulary", "ram://guarded/moved")
        assert gfile.exists("ram://guarded/moved")
        assert gfile.GFile("ram://guarded/moved").read() == "real"
        gfile.copy("log.txt", "ram://guarded/vocabulary", overwrite=True)
        gfile.remove("ram://guarded/vocabulary")
        gfile.rmtree("ram://guarded")
    assert gfile.listdir("ram://guarded") == ["vocabulary"]
    assert gfile.GFile("ram://guarded/vocabulary").read() == "real"


@needs_a_view
def test_a_script_may_write_to_a_bucket_with_tensorflow():
    """TensorFlow would raise if it were really asked to use this scheme."""
    script = f"""
        tf.io.gfile.rmtree("bucket://model")
        tf.io.gfile.makedirs("bucket://model")
        tf.io.TFRecordWriter("bucket://model/train.tf_record").close()
        {TRAIN}"""
    assert look("flops", script)[0] == 0


@pytest.fixture
def store():
    """A server on loopback. Its `methods` are those of the requests that it has received."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.methods.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_DELETE = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.methods = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("refused", SYSTEMS)
def test_a_client_may_read_a_store_and_neither_it_nor_a_program_may_delete(refused, store):
    url = f"http://127.0.0.1:{store.server_port}/bucket/weights"
    delete = f"import urllib.request as r; r.urlopen(r.Request('{url}', method='DELETE'))"
    script = f"""
        import subprocess, urllib.request
        urllib.request.urlopen("{url}")
        subprocess.call([sys.executable, "-c", "{delete}"])
        {delete}"""
    code, _, err = look("flops", script, refused)
    assert (code, store.methods, "URLError" in err) == (2, ["GET"], True)
    assert "DELETE to 127.0.0.1/bucket/weights" in err.splitlines()[-1]


@needs_a_view
def test_a_spawned_process_cannot_reach_a_store(store):
    Path("job.py").write_text(f"""
import multiprocessing, urllib.request
if __name__ == "__main__":
    url = "http://127.0.0.1:{store.server_port}/bucket"
    child = multiprocessing.get_context("spawn").Process(target=urllib.request.urlopen, args=[url])
    child.start()
    child.join()""")
    command = [sys.executable, "-m", "tfhooks", "plan", "job.py"]
    assert b"URLError" in subprocess.run(command, capture_output=True).stderr
    assert store.methods == []


@needs_a_view
@pytest.mark.parametrize("start", ["os.system('echo {}')", "subprocess.call(['echo', '{}'])"])
def test_a_program_that_names_a_bucket_is_not_started(start):
    code, _, err = look("plan", "import subprocess; " + start.format("gs://bucket/model"))
    [line] = err.splitlines()
    assert (code, "could change gs://bucket/model before" in line) == (2, True)


@needs_a_view
def test_the_scripts_programs_write_to_stderr_and_end_with_it():
    script = f"""
        import subprocess
        os.system("echo noise")
        print("pid", subprocess.Popen(["sleep", "100"]).pid)
        {TRAIN}"""
    _, out, err = look("flops --json", script)
    assert json.loads(out)["parameters"] == 5
    command_line = Path("/proc", err.partition("pid ")[2].split()[0], "cmdline")
    wait_until(lambda: not command_line.exists() or not command_line.read_bytes(), 10)


@needs_a_view
def test_the_script_is_the_first_to_import_tensorflow():
    script = Path(write_script(TRAIN))
    script.write_text("import sys; assert 'tensorflow' not in sys.modules\n" + script.read_text())
    result = subprocess.run([sys.executable, "-m", "tfhooks", "check", script], capture_output=True)
    assert result.stdout.startswith(b"No problem found"), result.stderr.decode()
