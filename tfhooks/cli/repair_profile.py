"""`tfhooks repair-profile`: step markers for a profile that was recorded without tfhooks."""

from __future__ import annotations

import argparse

import tensorflow.compat.v1 as tf

from tfhooks.profiling.repair import repair_profiles
from tfhooks.script.errors import refusing


def main(arguments: argparse.Namespace) -> int:
    with refusing(OSError, RuntimeError, ValueError, tf.errors.OpError):
        repairs = repair_profiles(arguments.dir)
    for repair in repairs:
        if repair.repaired:
            print(f"Marked {repair.steps} steps in {repair.repaired}")
        else:
            print(f"Found no steps to mark in {repair.original}")
    return 0 if all(repair.repaired for repair in repairs) else 1
