"""No public name, argument or flag changes by accident.

A change that could break a program needs an upgrade step in CHANGELOG.md. Write public_api.txt
anew with `python -m tests.test_public_api`.
"""

import argparse
import inspect
import re
from pathlib import Path
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf

import tfhooks
from tfhooks.cli import parser
from tfhooks.cost.report import FlopReport
from tfhooks.writers.base import Writer

SNAPSHOT = Path(__file__).with_name("public_api.txt")
SESSION_CALLS = {*dir(tf.train.SessionRunHook)}
FOR_HOOKS = {*vars(Writer)} - {"flush", "close"}


def public_names():
    names = {name: getattr(tfhooks, name) for name in tfhooks.__all__}
    for module in ("compat", "debug", "keras", "testing"):
        for name in getattr(tfhooks, module).__all__:
            names[f"{module}.{name}"] = getattr(getattr(tfhooks, module), name)
    return names


def signature(function):
    if inspect.isclass(function) and "__init__" in vars(function):
        function = function.__init__  # TensorFlow gives some base classes a `__new__`.
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    return str(inspect.Signature(bare))


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("tfhooks")]
    names = {
        name for base in ours for name in [*vars(base), *vars(base).get("__annotations__", ())]
    }
    names = {
        name for name in names - SESSION_CALLS - FOR_HOOKS if not name.startswith(("_", "on_"))
    }
    for name in sorted(names):
        member = getattr(kind, name, None)
        yield f".{name}{signature(member) if inspect.isfunction(member) else ''}"


def flags():
    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse:
        parse.side_effect = LookupError
        with pytest.raises(LookupError):
            parser.parse([])
    [commands] = [action for action in parse.call_args[0][0]._actions if action.choices]
    for name, command in commands.choices.items():
        yield f"tfhooks {name}"
        options = sorted(flag for action in command._actions for flag in action.option_strings)
        yield from (f"tfhooks {name} {flag}" for flag in options if flag not in ("-h", "--help"))


def public_api():
    lines = []
    for name, value in sorted(public_names().items()):
        lines.append(name + signature(value))
        lines += [name + member for member in members(value)] if inspect.isclass(value) else []
    return [*lines, *(f"count_flops(){member}" for member in members(FlopReport)), *flags()]


def test_names_signatures_and_flags_are_those_of_the_snapshot():
    assert public_api() == SNAPSHOT.read_text().splitlines()


def test_the_reference_has_every_name_with_its_signature():
    reference = (SNAPSHOT.parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    reference = re.sub(r"\s+", " ", reference).replace('"', "'")
    assert [n for n, v in public_names().items() if n + signature(v) not in reference] == []


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(public_api()) + "\n")
