"""`tfhooks run`: an unedited script, with its Estimators instrumented.

The flags that can be checked without TensorFlow are checked here. `Watcher` checks the others.
"""

from __future__ import annotations

import argparse

from tfhooks.core.hardware import peak_flops_of
from tfhooks.core.records import check_name
from tfhooks.files import absolute, as_path
from tfhooks.script.errors import CommandError, refusing
from tfhooks.script.plugins import Plugin
from tfhooks.script.processes import WatchedProcess
from tfhooks.script.tpu import require_even_share

_PATHS = ("jsonl", "csv", "tensorboard", "timeline", "profile")
_NEEDS = {
    "patience": ["best"],
    "on_stall": ["stall_timeout"],
    "simulate_hosts": ["simulate_tpu"],
    "trace_step": ["timeline", "profile"],
    "profile_service": ["profile"],
}


def main(arguments: argparse.Namespace) -> int:
    _check(arguments)
    _resolve(arguments)
    with arguments.script.as_main() as stack:
        process = WatchedProcess(arguments, stack)
        stack.callback(process.conclude)
        process.run(arguments.script.run)
    return 0


def _check(arguments: argparse.Namespace) -> None:
    for name, companions in _NEEDS.items():
        if getattr(arguments, name) and not any(getattr(arguments, each) for each in companions):
            needed = " or ".join(map(_flag, companions))
            raise CommandError(f"{_flag(name)} does nothing without {needed}.")
    if arguments.simulate_tpu:
        require_even_share(arguments.simulate_tpu, arguments.simulate_hosts)
        if arguments.profile_service:
            raise CommandError("--profile-service names a real TPU. Leave out --simulate-tpu.")
    if arguments.device:
        with refusing(ValueError):
            peak_flops_of(arguments.device, "--device")


def _resolve(arguments: argparse.Namespace) -> None:
    """Paths are made absolute now, because the script may change its working directory."""
    for name in _PATHS:
        if getattr(arguments, name) is not None:
            with refusing(ValueError):
                setattr(arguments, name, absolute(as_path(_flag(name), getattr(arguments, name))))
    with refusing(ValueError, prefix="--scalar: "):
        arguments.scalar = _scalars(arguments.scalar)
    arguments.hook = [Plugin("hook", each, arguments.script) for each in arguments.hook]
    arguments.rule = [Plugin("rule", each, arguments.script) for each in arguments.rule]
    arguments.writer = [Plugin("writer", each, arguments.script) for each in arguments.writer]


def _scalars(pairs: list[tuple[str, str]]) -> dict[str, str]:
    scalars: dict[str, str] = {}
    for name, tensor in pairs:
        check_name(name)
        if scalars.setdefault(name, tensor) != tensor:
            raise ValueError(f'"{name}" was given twice. Give each tensor a name of its own.')
    return scalars


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
