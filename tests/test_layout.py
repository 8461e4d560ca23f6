"""The rules of docs/architecture.md that a program can check."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "tfhooks"
MODULES = [path for path in sorted(PACKAGE.rglob("*.py")) if path != PACKAGE / "__init__.py"]
LAYERS = [
    {"core"},
    {"compat"},
    {"graph"},
    {"files", "cloud_tpu"},
    {"writers", "cost", "checkpoints"},
    {"report"},
    {"job"},
    {"host_call"},
    {"profiling", "diagnosis"},
    {"hooks", "debug", "keras"},
    {"instrumentation", "stopping", "simulator"},
    {"check", "testing"},
    {"script"},
    {"cli"},
    {"__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def part_of(module):
    return module.relative_to(PACKAGE).parts[0].replace(".py", "")


def imports_of(module):
    for node in ast.walk(ast.parse(module.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    backwards = [
        (module.name, name)
        for module in MODULES
        for name in imports_of(module)
        for part in re.findall(r"^tfhooks\.([a-z]\w*)", name)
        if part != part_of(module) and LEVEL[part] >= LEVEL[part_of(module)]
    ]
    assert backwards == []


@pytest.mark.parametrize(
    ("pattern", "is_allowed"),
    [
        (r"^(tensorflow|tensorboard)", lambda part: part != "core"),
        (r"^(tensorflow\.(python|core)|tensorflow_estimator)", lambda part: part == "compat"),
    ],
)
def test_tensorflow_is_imported_only_where_it_belongs(pattern, is_allowed):
    importers = {part_of(m) for m in MODULES for name in imports_of(m) if re.match(pattern, name)}
    assert importers
    assert [part for part in importers if not is_allowed(part)] == []


def test_only_compat_checks_tensorflows_version():
    checkers = {
        part_of(m) for m in MODULES if re.search(r"tf\.(__version__|version)", m.read_text())
    }
    assert checkers <= {"compat"}


def test_importing_the_package_does_not_load_tensorflow():
    program = "import sys, tfhooks; tfhooks.compat; sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


@pytest.mark.parametrize(
    ("pattern", "files"),
    [(r"unittest", []), (r"\bf_locals\b", ["calls.py"]), (r"\b__del__\b", [])],
)
def test_tricks_stay_where_the_architecture_says(pattern, files):
    assert [m.name for m in MODULES if re.search(pattern, m.read_text(encoding="utf-8"))] == files


def test_the_architecture_names_only_files_that_exist():
    page = (PACKAGE.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    named = re.findall(r"`((?:\w+/)*\w+\.py)`", page)
    assert len(named) > 20
    assert [
        n for n in named if not (PACKAGE / n).exists() and not (PACKAGE.parent / n).exists()
    ] == []
