"""The command line's arguments."""

from __future__ import annotations

import argparse
import functools
import math
from typing import Any, NoReturn, Sequence

import tfhooks
from tfhooks.core.direction import direction_of
from tfhooks.script.errors import CommandError
from tfhooks.script.runner import Script

_SCRIPT = "(SCRIPT | -m MODULE) [ARGS...]"


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # With abbreviations, a script's own flags could be taken for ambiguous ones of ours.
        wide = functools.partial(argparse.HelpFormatter, max_help_position=31, width=100)
        super().__init__(allow_abbrev=False, formatter_class=wide, **options)

    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str], *, owns_process: bool = False) -> argparse.Namespace:
    parser = _Parser(prog="tfhooks", description="Watch and check unedited Estimator scripts.")
    parser.add_argument("--version", action="version", version=f"tfhooks {tfhooks.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")
    for add in (
        _add_run,
        _add_report,
        _add_check,
        _add_plan,
        _add_flops,
        _add_repair_profile,
        _add_verify,
    ):
        add(commands)
    arguments, unknown = parser.parse_known_args(argv)
    command = commands.choices.get(arguments.command, parser)
    if unknown:
        command.error(f"{unknown[0]} is not one of its arguments")
    if arguments.command is None:
        parser.error(f"give a command: {', '.join(commands.choices)}")
    if hasattr(arguments, "script"):
        words = arguments.script[arguments.script[:1] == ["--"] :]
        if not words:
            command.error("give a script to run, or -m and a module")
        arguments.script = Script(
            words[0], words[1:], is_module=arguments.is_module, owns_process=owns_process
        )
    return arguments


def _add_run(commands: Any) -> None:
    parser = _script_command(
        commands,
        "run",
        "run a script, and report its loss, its speed and where its time goes",
        "Runs an unedited script with its Estimators instrumented. The exit code is the script's.",
    )
    add = parser.add_argument_group("what to report").add_argument
    cadence = parser.add_argument_group("how often").add_mutually_exclusive_group().add_argument
    add(
        "--scalar",
        action="append",
        default=[],
        type=_scalar,
        metavar="NAME=WHAT",
        help="also this tensor, or the last scalar made on FILE.py:LINE; may be repeated",
    )
    add("--grad-norm", action="store_true", help="the gradients' L2 norm, before clipping")
    add("--ignore", action="append", default=[], metavar="KIND", help="no findings of this kind")
    add("--tokens", metavar="FEATURE", help="tokens_per_sec and padding, by its non-zero entries")
    add("--device", metavar="NAME", help='such as "v3-8" or "8xA100", for FLOPs and mfu')
    add("--steps-per-epoch", type=_positive, metavar="N", help="for epochs and their times")
    add("--total-steps", type=_count, metavar="N", help="for the ETA of a script with rounds")
    _add_batch_size(add)
    cadence("--every", type=_count, metavar="N", help="write a record every N steps (default: 100)")
    cadence("--every-secs", type=_seconds, metavar="SECS", help="or every SECS seconds")

    add = parser.add_argument_group("where, besides the console").add_argument
    add("--jsonl", metavar="PATH", help="append records to a JSON Lines file")
    add("--csv", metavar="PATH", help="append records to a CSV file")
    add("--tensorboard", metavar="DIR", help="write events here (default: MODEL_DIR/tfhooks)")

    add("--mlflow", action="store_true", help="log to the script's MLflow run, or to a new one")
    add("--wandb", action="store_true", help="log to a Weights & Biases run of its own")

    add = parser.add_argument_group("evaluation and early stopping").add_argument
    add(
        "--best",
        type=_goal,
        metavar="METRIC[:min|:max]",
        help="keep the best checkpoint by this metric",
    )
    add("--patience", type=_count, metavar="N", help="stop after N evaluations that are no better")
    add(
        "--eval-every", type=_count, metavar="N", help="evaluate every N steps, not only at the end"
    )

    add = parser.add_argument_group("your own, made by calling NAME; may be repeated").add_argument
    for flag, what in [
        ("--hook", "a SessionRunHook"),
        ("--rule", "a tfhooks.Rule, for a kind of finding"),
        ("--writer", "a function of (step, values)"),
    ]:
        add(flag, action="append", default=[], metavar="MODULE:NAME", help=what)

    add = parser.add_argument_group("guards").add_argument
    add("--save-on-sigterm", action="store_true", help="save a checkpoint before ending by SIGTERM")
    add("--nan-guard", action="store_true", help="raise at the first NaN or infinity, by name")
    add("--stall-timeout", type=_seconds, metavar="SECS", help="report when no step ends in SECS")
    add("--on-stall", choices=["log", "exit"], help="then go on (default), or exit with code 90")

    add = parser.add_argument_group("where the time goes").add_argument
    add("--timeline", metavar="DIR", help="write one step's trace and its table by layer")
    add("--profile", metavar="DIR", help="profile the 10 steps after that one (TensorFlow 2)")
    add(
        "--trace-step",
        type=_count,
        metavar="STEP",
        help="that step (default: 10 steps into this run, or after its first TPU loop)",
    )
    add("--profile-service", metavar="HOST:PORT", help="profile this remote TPU's host instead")

    add = parser.add_argument_group("without a TPU").add_argument
    _add_simulate_tpu(add)
    _add_simulate_hosts(add)


def _add_report(commands: Any) -> None:
    parser = commands.add_parser(
        "report",
        help="show a run's values, time and cost, or compare runs",
        description="Reads what `tfhooks run` leaves in a model_dir, also while the job runs.",
    )
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a model_dir, or a JSONL or CSV file of records")
    add("--json", action="store_true", help="print a list with an object for each run")
    add(
        "--require",
        action="append",
        default=[],
        metavar='"KEY<=VALUE"',
        help="exit with 1 unless the last RUN's newest KEY meets this; <, > and >= work too, and a "
        "VALUE such as 95%% is a share of the first RUN's; may be repeated",
    )
    add("--plot", metavar="FILE", help="draw the losses and the budgets, as PNG, SVG or PDF")


def _add_check(commands: Any) -> None:
    parser = _examining_command(
        commands,
        "check",
        "find what would fail on a TPU, without one",
        "Builds and compiles the TPU graphs of the script's first train(), evaluate() and "
        "predict(), and runs none. Give the script the arguments that it would get on a TPU. The "
        "exit code is 0 if no problem was found, 1 if some were, and 2 if the check could not run.",
    )
    parser.add_argument(
        "--device", metavar="NAME", help='also fail if it does not fit this, as "v3-8"'
    )


def _add_plan(commands: Any) -> None:
    parser = _examining_command(
        commands,
        "plan",
        "say whether a script's training step fits a device, and its least time there",
        "Builds the graph of the script's first train(), and ends the script there. The exit code "
        "is 0 whatever the verdict.",
    )
    add = parser.add_argument
    add(
        "--device",
        action="append",
        metavar="NAME",
        help='as "v3-8", "8xA100" or "gpu:cores=2,gb=24,tflops=165"; may be repeated',
    )
    add("--batch-size", type=_count, metavar="N", help="plan for this global batch instead")
    _add_length(add)
    _add_depth(add)
    add("--json", action="store_true", help="print a list with an object for each device")


def _add_flops(commands: Any) -> None:
    parser = _examining_command(
        commands,
        "flops",
        "count the FLOPs of a script's training step, or of one example's prediction",
        "Builds the graph of the script's first train(), prints the FLOPs of one step by layer, "
        "and ends the script there.",
    )
    add = parser.add_argument
    _add_depth(add)
    add(
        "--inference",
        action="store_true",
        help="count the predictions for one example, as papers do, with the input of the first "
        "train(), evaluate() or predict()",
    )
    add("--batch-size", type=_count, metavar="N", help="count for this global batch instead")
    _add_length(add)
    add("--json", action="store_true", help="print an object")


def _add_repair_profile(commands: Any) -> None:
    parser = commands.add_parser(
        "repair-profile",
        help="add step markers to a profile that was recorded without tfhooks",
        description="Writes a copy of each profile, in which XProf finds the steps. TensorBoard "
        "lists it beside the original, as RUN_repaired. The exit code is 1 if a profile has no "
        "steps to mark.",
    )
    parser.add_argument("dir", metavar="DIR", help="the folder that the profiler wrote to")


def _add_verify(commands: Any) -> None:
    parser = commands.add_parser(
        "verify",
        help="check that tfhooks reports the right numbers on your TPU or GPU",
        description="Trains a tiny model and compares its records with the same training in "
        "NumPy: on a TPU if one is given, or else on this machine's GPU or CPU. The exit code is 0 "
        "if they agree, and 1 if not.",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("--tpu", metavar="NAME", help='a TPU\'s name, its grpc:// address, or "local" on a TPU VM')
    _add_simulate_tpu(add)
    _add_simulate_hosts(parser.add_argument)
    parser.add_argument("--zone", help="the TPU's zone, if it is not this VM's")
    parser.add_argument("--project", help="the TPU's project, if it is not this VM's")


def _script_command(commands: Any, name: str, summary: str, description: str) -> Any:
    usage = f"%(prog)s [OPTIONS] {_SCRIPT}"
    parser = commands.add_parser(name, help=summary, description=description, usage=usage)
    parser.add_argument(
        "script",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS...]",
        help="a Python file; whatever follows it is the script's",
    )
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    return parser


def _examining_command(commands: Any, name: str, summary: str, description: str) -> Any:
    parser = _script_command(commands, name, summary, description)
    parser.add_argument("--no-sandbox", action="store_true", help="let the script change files")
    return parser


def _add_simulate_tpu(add: Any) -> None:
    add("--simulate-tpu", type=_count, metavar="CORES", help="let the CPU play a TPU of CORES")


def _add_simulate_hosts(add: Any) -> None:
    add("--simulate-hosts", type=_count, metavar="N", help="share those cores among a pod's hosts")


def _add_length(add: Any) -> None:
    text = "the size of each unknown axis of the inputs but the first (default: read real batches)"
    add("--length", type=_count, metavar="N", help=text)


def _add_depth(add: Any) -> None:
    text = "list every layer of N scopes (default: as many rows as fit a terminal)"
    add("--depth", type=_count, metavar="N", help=text)


def _add_batch_size(add: Any) -> None:
    text = "the global batch size, where the graph does not show it"
    add("--batch-size", type=_count, metavar="N", help=text)


def _count(text: str) -> int:
    number = _number(text)
    if number < 1 or number != int(number):
        raise argparse.ArgumentTypeError(f'give a whole number of at least 1, not "{text}"')
    return int(number)


def _seconds(text: str) -> float:
    if _number(text) <= 0:
        raise argparse.ArgumentTypeError(f'give a number of seconds above 0, not "{text}"')
    return _number(text)


def _positive(text: str) -> float:
    if _number(text) <= 0:
        raise argparse.ArgumentTypeError(f'give a number above 0, not "{text}"')
    return _number(text)


def _goal(text: str) -> tuple[str, str | None]:
    metric, _, mode = text.strip().rpartition(":")
    metric, direction = (metric, mode.lower()) if metric else (mode, None)
    if not metric or direction not in ("min", "max", None):
        raise argparse.ArgumentTypeError(f'give METRIC, METRIC:min or METRIC:max, not "{text}"')
    if not (direction or direction_of(metric)):
        raise argparse.ArgumentTypeError(
            f'the name "{metric}" does not tell whether lower or higher is better. Give '
            f"{metric}:min or {metric}:max"
        )
    return metric, direction


def _number(text: str) -> float:
    """0 for whatever is not a finite number."""
    try:
        return float(text) if math.isfinite(float(text)) else 0
    except ValueError:
        return 0


def _scalar(text: str) -> tuple[str, str]:
    name, _, tensor = (part.strip() for part in text.rpartition("="))
    if not name or not tensor:
        raise argparse.ArgumentTypeError(f'give NAME=TENSOR, as in lr=learning_rate, not "{text}"')
    return name, tensor
