"""Runs the code in the README and in docs/.

A page's Python blocks make one script. Its shell blocks run after that, in the same folder, where
the script is `example.py`. A block under `<!-- needs: ... -->` runs only where that is at hand.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.python import run_python
from tests.support.versions import IS_TF1

pytestmark = pytest.mark.any_control_flow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
AT_HAND = {"", *([] if IS_TF1 else ["tensorflow 2"])}
BLOCK = re.compile(
    r"^(?:<!-- needs: ([^\n]*) -->\n)?```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE
)


def blocks(page, language):
    found = BLOCK.findall(page.read_text(encoding="utf-8"))
    assert {kind for _, kind, _ in found} <= {"python", "sh", "text", "json"}
    return [(needs, code) for needs, kind, code in found if kind == language]


def run_commands(commands, folder):
    """Lines that only call tfhooks go to a process that has TensorFlow loaded already."""
    lines = [shlex.split(line) for line in commands.replace("\\\n", "").splitlines() if line]
    if any(words[:1] != ["tfhooks"] for words in lines):
        return run(["bash", "-ec", commands], folder)
    results = [run_python("-m", *words, cwd=folder) for words in lines]
    return "".join(each.stdout + each.stderr for each in results)


def run(command, folder):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    result = subprocess.run(
        command, cwd=folder, env={**os.environ, "PATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs_and_prints_the_losses_shown(tmp_path, page):
    for _, code in blocks(page, "python"):
        compile(code, page.name, "exec")
    for _, code in blocks(page, "sh"):
        run(["bash", "-n", "-c", code], tmp_path)

    script = "\n".join(code for needs, code in blocks(page, "python") if needs in AT_HAND)
    commands = "\n".join(code for needs, code in blocks(page, "sh") if needs in AT_HAND)
    shutil.copytree(ROOT / "tpu_examples", tmp_path / "tpu_examples")
    if "enable_estimator" not in script:
        script = script and "import tfhooks\ntfhooks.compat.enable_estimator()\n" + script
    (tmp_path / "example.py").write_text(script, encoding="utf-8")
    ran = run_python("example.py", cwd=tmp_path)
    output = ran.stdout + ran.stderr + run_commands(commands, tmp_path)

    for needs, shown in blocks(page, "text"):
        if not needs:
            for line in re.findall(r"^step \d+ \| (?:eval/)?loss .*", shown, re.MULTILINE):
                assert line in output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^):#]*)(#[^)]*)?\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor[1:] in [
                re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings
            ]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
