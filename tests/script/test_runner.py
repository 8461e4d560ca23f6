"""A script under `tfhooks run` and under `python`, each in a new interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.scripts import logged, write_script

NEVER_TRAINED = "tfhooks: The script never trained an Estimator, so there was nothing to report.\n"
RUN = ["-m", "tfhooks", "run"]


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    return result.returncode, result.stdout, result.stderr


SCRIPTS = {
    "error": "def fail(): 1 / 0\nfail()",
    "syntax": "def",
    "message": "import sys; sys.exit('No data.')",
    "ctrl-c": "raise KeyboardInterrupt",
    "own hook": "import sys; sys.excepthook = lambda *error: print(error[1]); 1 / 0",
    "annotations": "x: int = 1; print(__annotations__, sorted(globals()))",
    "imports": "import sys; print({'tensorflow', 'multiprocessing'} & set(sys.modules))",
    "after its last line": """
import atexit, pickle, sys, threading
class History: pass
def save(): print(pickle.dumps(History()), sys.argv, sys.path[0])
atexit.register(save)
threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()""",
    "a spawned child's result": """
import multiprocessing
class Result: pass
def work(): return Result()
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(type(pool.apply(work)) is Result)""",
}


@pytest.mark.parametrize("as_module", [False, True])
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_output_and_the_exit_status_are_pythons(name, as_module, tmp_path):
    Path("job.py").write_text(SCRIPTS[name] + "\n")
    how = ["-m", "job", "--flag"] if as_module else [str(tmp_path / "job.py"), "--flag"]
    status, out, err = python(*RUN, *how)
    assert (status, out, err.replace(NEVER_TRAINED, "")) == python(*how)


@pytest.mark.parametrize(
    "first",
    ["tensorflow.compat.v1", "tensorflow_estimator", "tfhooks.hooks.logging", "keras", "mine"],
)
def test_tensorflow_is_loaded_by_the_script_and_its_late_training_is_watched(first):
    if first == "keras" and sys.version_info < (3, 8):
        pytest.skip("TensorFlow 1 has no package named keras")
    Path("mine.py").write_text("import tensorflow.compat.v1 as tf\nHook = tf.train.SessionRunHook")
    script = write_script("""
        import threading
        def train():
            threading.main_thread().join()
            plain().train(input_fn, steps=2)
        threading.Thread(target=train).start()""")
    start = f"import os, sys\nprint('tensorflow' in sys.modules)\nos.chdir('..')\nimport {first}\n"
    Path(script).write_text(start + Path(script).read_text())
    Path("inner").mkdir()
    command = [sys.executable, *RUN, "--jsonl=log.jsonl", "--hook=mine:Hook", f"../{script}"]
    result = subprocess.run(command, cwd="inner", capture_output=True, text=True)
    assert result.stdout == "False\n"
    assert "Time: " in result.stderr, result.stderr
    assert list(logged("inner/log.jsonl", "loss")) == [2]


def test_a_mistake_in_a_flag_is_found_before_the_script_starts():
    Path("job.py").write_text("print('started')")
    status, out, err = python(*RUN, "--device", "abacus", "job.py")
    assert (status, out, len(err.splitlines())) == (2, "", 1)


def test_the_children_of_every_start_method_are_watched_and_give_their_own_summary():
    Path("sweep.py").write_text("""
import multiprocessing
def trial(name):
    import train
    train.tf.estimator.Estimator(train.model_fn, name).train(train.input_fn, steps=2)
if __name__ == "__main__":
    for name in ("fork", "spawn", "forkserver"):
        multiprocessing.get_context(name).Process(target=trial, args=[name]).start()
""")
    write_script("")
    status, _, err = python(*RUN, "sweep.py")
    assert (status, err.count("Time: "), NEVER_TRAINED in err) == (0, 3, False), err
    assert all(list(logged(name, "loss")) == [2] for name in ("fork", "spawn", "forkserver"))
