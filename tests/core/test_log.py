import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "set_up",
    [
        "pass",
        "logging.basicConfig()",
        "logging.getLogger('tfhooks').addHandler(logging.StreamHandler())",
        "import absl.logging; absl.logging.use_absl_handler()",
    ],
)
def test_a_line_shows_once_with_any_logging_set_up(set_up):
    program = f"import logging, tfhooks; w = tfhooks.ConsoleWriter(); {set_up}; w(7, {{'x': 1}})"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert (result.stdout + result.stderr).count(b"step 7 | x 1\n") == 1


@pytest.mark.parametrize(
    "set_up",
    [
        "logging.basicConfig()",
        "logging.basicConfig(format='%(message)s')",
        "import absl.logging; absl.logging.use_absl_handler()",
    ],
)
def test_a_line_says_once_whose_it_is(set_up):
    program = f"import logging; from tfhooks.core.log import logger; {set_up}; logger.warning('x')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert result.stderr.count(b"tfhooks") == 1
