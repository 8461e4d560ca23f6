"""The simulated TPU, for a whole script."""

from __future__ import annotations

import contextlib
from typing import Iterator

import tfhooks
from tfhooks.core.patching import patched
from tfhooks.script.errors import CommandError


def require_even_share(cores: int, hosts: int | None) -> None:
    if cores % (hosts or 1):
        raise CommandError(
            f"{cores} cores cannot be shared evenly by {hosts} hosts. Give --simulate-hosts a "
            f"divisor of {cores}."
        )


@contextlib.contextmanager
def simulated_tpu(cores: int, hosts: int | None = None) -> Iterator[None]:
    """A script that calls `simulate_tpu` itself gets this TPU, since a process has only one."""
    require_even_share(cores, hosts)
    testing = tfhooks.testing
    already_there = testing, "simulate_tpu", lambda *_, **__: contextlib.nullcontext()
    with testing.simulate_tpu(cores, hosts=hosts or 1), patched(already_there):
        yield
