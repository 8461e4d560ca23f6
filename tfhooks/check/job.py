"""Builds and compiles a job's TPU graph, and collects what would fail."""

from __future__ import annotations

import re
import traceback
from typing import Iterator

from tfhooks.check.call import Call
from tfhooks.check.computation import Computation
from tfhooks.check.divergence import unshared_updates
from tfhooks.check.hooks import HookInspection
from tfhooks.check.inspection import SUMMARY_FIX, Inspection, has_broadcast_input
from tfhooks.check.learning import Review
from tfhooks.check.memory import too_large
from tfhooks.check.xla import Problem, find_problems
from tfhooks.compat.calls import TRAIN
from tfhooks.compat.estimator import build_graph, kept_off_the_tpu, model_fn_wrapped
from tfhooks.core.hardware import Device
from tfhooks.graph.places import Place, place_in, place_of
from tfhooks.report.findings import Finding

# Each entry is a pattern for XLA's "<op type>: <reason>", what that means, and the fix. Where a
# line of the script has several problems, only the earliest entry is reported.
_MEANINGS = [
    (
        r"(Eager)?PyFunc",
        "py_func cannot run on a TPU, which has no Python.",
        "Use TensorFlow's own ops, or move the call into the input_fn or a host_call.",
    ),
    (
        r"Print",
        "tf.print cannot run on a TPU.",
        "Add the value to a tfhooks.HostCallBuilder, and print it with a LoggingHook.",
    ),
    (r"\w*Summary", "A summary cannot run on a TPU.", SUMMARY_FIX),
    (
        r"\w*String|.* on .*string",
        "A TPU cannot compute with strings. {reason}",
        "Turn text into numbers in the input_fn, and numbers into text in a host_call.",
    ),
    (
        r"\w*(While|TensorList\w*):.*(max number of elements|maximum_iterations)",
        "The gradient of this loop needs a bound on its iterations.",
        "Pass maximum_iterations to tf.while_loop.",
    ),
    (
        r"(Where|Unique\w*|ListDiff|DynamicPartition):|.*(compile-time constant|[Dd]ynamic)",
        "{op_type} makes a dynamic shape, which depends on the data. {reason}",
        "Keep every shape fixed: pad, or multiply by a mask instead of selecting.",
    ),
    (
        r".*: A TPU",
        "{reason}",
        "Compute this in float32 or int32, or in complex64, and cast the result.",
    ),
    (
        r"",
        "The device loop does not compile. {reason}",
        "Compute this with other ops, or move it into the input_fn or a host_call.",
    ),
]


def find_faults(call: Call, hooks: HookInspection, device: Device | None) -> list[Finding]:
    """What would fail on a TPU or not learn, by line. An error that a CPU also has is raised.

    Any other error in building the graph is a finding. It may hide more, until it is mended.
    """
    inspection, review = Inspection(call, hooks), Review(call)
    findings = inspection.findings
    try:
        with model_fn_wrapped(call.estimator, lambda fn: inspection.wrap(review.wrap(fn))):
            graph = build_graph(call.estimator, inspection.input_fn(), call.mode)
    except Exception as error:
        findings.append(_build_failure(call, error))
    else:
        computation = Computation(graph)
        findings += [*hooks.unconnected(), *_refused_by_xla(computation, findings)]
        findings += too_large(call, graph, device) if call.mode == TRAIN else []
        if call.mode == TRAIN and call.cores > 1:
            findings += _unshared_gradients(computation, has_broadcast_input(call))
        findings += review.findings(graph)
    return sorted(findings, key=lambda finding: finding.place or ("", 0))


def _build_failure(call: Call, error: Exception) -> Finding:
    """Raises if the script is broken whatever the device, or if the simulator is what fails."""
    if isinstance(error, NotImplementedError) and "simulate_tpu" in str(error):
        raise error
    try:
        with kept_off_the_tpu(call.estimator):
            build_graph(call.estimator, call.input_fn, call.mode)
    except Exception:
        raise error from None
    code = getattr(call.input_fn, "__code__", None)
    blames_input = code and re.search("input_fn|[Ii]nfeed|static shape", str(error))
    frames = [(code.co_filename, code.co_firstlineno)] if code and blames_input else []
    return Finding(
        place_in([*traceback.extract_stack(), *frames, *traceback.extract_tb(error.__traceback__)]),
        f"The graph builds for a CPU, but not for a TPU. {type(error).__name__}: {error}",
        "Fix this and check again, since it may hide other problems. A TPU takes only numbers in "
        "fixed shapes from the input_fn, in a batch that its cores can share evenly.",
    )


def _unshared_gradients(computation: Computation, is_broadcast: bool) -> Iterator[Finding]:
    """One finding for each line, since an optimizer updates many variables."""
    variables: dict[Place | None, set[str]] = {}
    for variable, op in unshared_updates(computation, is_broadcast):
        variables.setdefault(place_of(op) if op else None, set()).add(variable)
    for place, names in variables.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        yield Finding(
            place,
            f'The cores do not share their gradients for "{min(names)}"{others}, so each would '
            "train a model of its own.",
            "Wrap the optimizer: tf.compat.v1.tpu.CrossShardOptimizer(optimizer).",
        )


def _refused_by_xla(computation: Computation, known: list[Finding]) -> Iterator[Finding]:
    """One finding for each line, since one call such as `tf.print` makes several ops."""
    places = {finding.place for finding in known if "summary" in finding.problem}
    for problem in sorted(find_problems(computation), key=_meaning):
        place = place_of(problem.op) if problem.op else None
        if place is None or place not in places:
            places.add(place)
            _, text, fix = _MEANINGS[_meaning(problem)]
            yield Finding(place, text.format(**problem._asdict()), fix)


def _meaning(problem: Problem) -> int:
    text = f"{problem.op_type}: {problem.reason}"
    return next(index for index, (kind, _, _) in enumerate(_MEANINGS) if re.match(kind, text))
