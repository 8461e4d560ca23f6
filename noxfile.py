"""The environments that the tests, the linters, the demo and the benchmarks run in."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import nox

nox.options.reuse_existing_virtualenvs = True
nox.options.default_venv_backend = "venv"

# uv saves minutes of a first run. Where it is missing, nox uses venv and pip.
QUICK = "uv|venv"

TEST_TOOLS = ["hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "scikit-learn"]


def find_python(*versions: str) -> str | None:
    """This Python if it is one of these, or else the first that is on the PATH or in pyenv."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser() / "versions"
    if "{}.{}".format(*sys.version_info) in versions:
        return sys.executable
    for version in versions:
        for python in [shutil.which(f"python{version}"), *pyenv.glob(f"{version}.*/bin/python")]:
            # pyenv puts every version on the PATH, but only the selected ones start.
            if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                return str(python)
    return None


OLD = find_python("3.7")
CLASSIC = find_python("3.11", "3.10", "3.9")
MODERN = find_python("3.13", "3.12")


def require_python(session: nox.Session, python: str | None, wanted: str) -> None:
    if python is None:
        session.error(f"This needs Python {wanted}, which is neither on the PATH nor in pyenv.")


def run_suite(session: nox.Session, *requirements: str) -> None:
    # Compiling all of TensorFlow would double the install. What the tests import is compiled once.
    session.install("--no-compile", *requirements, *TEST_TOOLS)
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    session.run("python", "-c", "import tensorflow", silent=True)
    workers = str((os.cpu_count() or 1) + 1)  # Many tests wait for a thread or a process.
    session.run("python", "-m", "pytest", "-q", "-n", workers, "--dist=worksteal", *session.posargs)


@nox.session(name="tf-1.15", python=OLD or False)
def tensorflow_1(session: nox.Session) -> None:
    """TensorFlow 1.15, with Google's BERT, Mesh TensorFlow and the Cloud TPU client."""
    require_python(session, OLD, "3.7")
    session.install("--upgrade", "pip")
    run_suite(session, "-e", ".[tpu]", "tensorflow==1.15.5", "bert-tensorflow", "mesh-tensorflow")


@nox.session(name="tf-2.15", python=CLASSIC or False, venv_backend=QUICK)
def tensorflow_2(session: nox.Session) -> None:
    """The last TensorFlow with its own Estimator."""
    require_python(session, CLASSIC, "3.9, 3.10 or 3.11")
    run_suite(
        session, "-e", ".[mlflow,plot,wandb]", "tensorflow==2.15.*", 'xprof; python_version > "3.9"'
    )


@nox.session(name="tf-current", python=MODERN or False, venv_backend=QUICK)
def tensorflow_current(session: nox.Session) -> None:
    """The newest TensorFlow, through enable_estimator()."""
    require_python(session, MODERN, "3.12 or 3.13")
    run_suite(session, "-e", ".[gcs,tpu-vm]", "tensorboard", "xprof")


@nox.session(name="tf-default", python=False)
def tensorflow_default(session: nox.Session) -> None:
    """The TensorFlow that suits this Python."""
    suited = {OLD: "tf-1.15", CLASSIC: "tf-2.15", MODERN: "tf-current"}
    session.notify(suited.get(sys.executable, "tf-other"), session.posargs)


@nox.session(name="tf-other")
def tensorflow_other(session: nox.Session) -> None:
    """Whatever pip picks for a Python that has no session of its own."""
    run_suite(session, "-e", ".", "tensorboard")


@nox.session(python=False)
@nox.parametrize("source", ["wheel", "git"])
@nox.parametrize("version", ["3.11", "3.12"])
def install(session: nox.Session, version: str, source: str) -> None:
    """Installs the last commit as a new user would, and runs the README's code elsewhere."""
    base = find_python(version)
    require_python(session, base, version)
    url = f"git+{Path.cwd().as_uri()}"
    readme, examples = Path("README.md").read_text(encoding="utf-8"), Path("tpu_examples").resolve()
    example = readme.split("```python\n")[1].split("```")[0]
    commands = re.findall(r"```sh\n(tfhooks .*?)```", readme, re.DOTALL)
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run(base, "-m", "venv", "env")
        pip = ["env/bin/python", "-m", "pip", "--quiet"]
        if source == "wheel":
            session.run(*pip, "wheel", "--no-deps", url)
        session.run(
            *pip, "install", *([url] if source == "git" else map(str, Path().glob("*.whl")))
        )
        output = session.run("env/bin/python", "-c", example, silent=True, log=False)
        shutil.copytree(examples, examples.name)
        for command in [*commands, "tfhooks verify --simulate-tpu=8"]:
            session.run("sh", "-c", f"env/bin/{command}", silent=True)
    lines = [line for line in output.splitlines() if "| loss" in line]
    session.log("\n".join(["The example printed:", *lines]))
    if len(lines) != 4 or lines[:2] != lines[2:]:
        session.error("The CPU and the simulated TPU did not print the same two records.")


@nox.session
def lint(session: nox.Session) -> None:
    session.install("mypy", "numpy<2", "ruff", "types-tabulate", "types-tqdm")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")


@nox.session
def demo(session: nox.Session) -> None:
    """Trains the digits example on the CPU and on 8 simulated TPU cores, and compares the runs."""
    session.install("-e", ".", "scikit-learn")
    session.env["TF_CPP_MIN_LOG_LEVEL"] = "3"
    example = Path("tpu_examples/digits.py").resolve()
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("python", example, "--model_dir=cpu")
        session.run("python", example, "--model_dir=tpu", "--simulate_tpu")
        session.run("tfhooks", "report", "cpu/metrics.jsonl", "tpu/metrics.jsonl")


@nox.session(python=CLASSIC or sys.executable)
def bench(session: nox.Session) -> None:
    session.install("-e", ".", "tensorboard", "xprof")
    with_bert = {"not_finite", "real_jobs", "rules"}  # BERT needs TensorFlow 1.15.
    if not session.posargs or with_bert & set(session.posargs):
        require_python(session, OLD, "3.7")
        python = session.env["BERT_PYTHON"] = str(session.cache_dir.resolve() / "bert/bin/python")
        session.run(OLD, "-m", "venv", session.cache_dir / "bert", external=True)
        for packages in [["-U", "pip"], ["-e", ".", "tensorflow==1.15.5", "bert-tensorflow"]]:
            session.run(python, "-m", "pip", "install", "--quiet", *packages, external=True)
    session.run("python", "-m", "benchmarks", *session.posargs)
