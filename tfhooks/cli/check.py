"""`tfhooks check`: what would fail on a real TPU."""

from __future__ import annotations

import argparse
import dataclasses
from typing import List, Optional

from tfhooks.check.call import Call
from tfhooks.check.hooks import HookInspection
from tfhooks.check.job import find_faults
from tfhooks.compat.calls import TRAIN
from tfhooks.compat.estimator import is_tpu_estimator, uses_tpu
from tfhooks.compat.xla import can_compile
from tfhooks.core.hardware import device_named
from tfhooks.job.job import job_of
from tfhooks.report.findings import Finding
from tfhooks.script.errors import CommandError, refusing
from tfhooks.script.examination import MODE_NAMES, Examination

Findings = Optional[List[Finding]]  # None for a call that does not use the TPU.


def examination(arguments: argparse.Namespace) -> Examination[Findings]:
    hooks, cores = HookInspection(), []
    device = device_named(arguments.device, "--device") if arguments.device else None

    def check(call: Call) -> Findings:
        if call.mode == TRAIN:
            _require_tpu(call)
        with refusing(NotImplementedError):  # The simulator's limits.
            if job_of(call.estimator, call.mode).tpu is None:
                return None
            cores.append(call.cores)
            return find_faults(call, hooks, device)

    return Examination(
        check,
        lambda done: _conclude(done, cores[0]),
        all_modes=True,
        context=hooks.noting_where_hooks_are_made(),
    )


def _conclude(done: Examination[Findings], cores: int) -> int:
    checked = {mode: found for mode, found in done.results.items() if found is not None}
    findings: dict[Finding, str] = {}
    for mode, found in checked.items():
        for finding in found:
            findings.setdefault(finding, mode)
    for finding, mode in findings.items():
        where = "" if mode == TRAIN else f"In {MODE_NAMES[mode]}: "
        print(dataclasses.replace(finding, problem=where + finding.problem), end="\n\n")

    faults = sum(finding.kind == "fails_on_tpu" for finding in findings)
    if faults:
        print(f"{faults} problem{'s' * (faults > 1)} would show on a TPU.")
    else:
        *others, last = (MODE_NAMES[mode] for mode in checked)
        steps = f"{', '.join(others)} and {last} steps build" if others else f"{last} step builds"
        compiles = f", and compile{'s' * (not others)}" if can_compile() else ""
        verdict = "No problem with the TPU" if findings else "No problem found"
        print(f"{verdict}: the {steps} for {cores} cores{compiles}.")
    if not can_compile():
        print(
            "Skipped: compiling, which this build of TensorFlow cannot do on a CPU. Each op has "
            "been looked up among the TPU's kernels, but a dynamic shape would go unseen. To "
            "find that too, check with the stock tensorflow package."
        )
    if done.cut_short and len(done.results) < len(MODE_NAMES):
        missing = " or ".join(word for mode, word in MODE_NAMES.items() if mode not in done.results)
        print(f"Skipped: any later {missing}, because {done.cut_short}.")
    return int(bool(faults))


def _require_tpu(call: Call) -> None:
    if not is_tpu_estimator(call.estimator):
        raise CommandError(
            f"The script trains a plain {type(call.estimator).__name__}, which has no TPU "
            "graph to check. Give it its flag for a TPU, such as --use_tpu, or make it a "
            "TPUEstimator."
        )
    if not uses_tpu(call.estimator):
        raise CommandError(
            "The script made its TPUEstimator with use_tpu=False, so it has no TPU graph to "
            "check. Give it its own flag for a TPU, such as --use_tpu."
        )
