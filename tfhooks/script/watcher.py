"""What `tfhooks run` adds to each `train`, `evaluate` and training session of a script."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import logging
import os
import re
from typing import Any, ContextManager, Iterator, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.checkpoints import checkpoint_step, skip_damaged_checkpoints, step_within
from tfhooks.compat.calls import TRAIN
from tfhooks.compat.estimator import model_fn_wrapped, uses_tpu
from tfhooks.core.cluster import is_evaluator
from tfhooks.core.log import Once, logger
from tfhooks.core.records import EVAL_PREFIX
from tfhooks.core.verdict import verdict
from tfhooks.files import OUR_FOLDER, absolute, require_writable
from tfhooks.hooks.stall import StallHook
from tfhooks.hooks.timeline import TimelineHook
from tfhooks.hooks.xprof import XProfHook
from tfhooks.instrumentation.options import Options
from tfhooks.instrumentation.session import for_session
from tfhooks.instrumentation.values import RequestError
from tfhooks.instrumentation.wrapper import wrap
from tfhooks.job.job import Job, current_job, watch_for_sigterm
from tfhooks.job.signals import runs_ended_on_sigterm
from tfhooks.job.training import Training, all_trainings, forget_trainings, repeat_findings
from tfhooks.profiling.remote import parse_addresses
from tfhooks.script.control import Control
from tfhooks.script.errors import NEVER_TRAINED, refusing
from tfhooks.script.interceptor import Call, intercepting
from tfhooks.script.sessions import Sessions
from tfhooks.script.tpu import simulated_tpu
from tfhooks.stopping.patience import Goal
from tfhooks.writers.base import Writer, as_writer
from tfhooks.writers.console import ConsoleWriter
from tfhooks.writers.csv import CsvWriter
from tfhooks.writers.jsonl import JsonlWriter
from tfhooks.writers.tensorboard import TensorBoardWriter
from tfhooks.writers.trackers import MlflowWriter, WandbWriter

_FILE_WRITERS: dict[str, Any] = {
    "jsonl": JsonlWriter,
    "csv": CsvWriter,
    "tensorboard": TensorBoardWriter,
}
_TRACKERS: dict[str, Any] = {"mlflow": MlflowWriter, "wandb": WandbWriter}
_STOCK_LINE = re.compile(r"(global_step|examples)/sec: \S+|loss = \S+, step = \d+( \(\S+ sec\))?")
_NEED_AN_ESTIMATOR = ("best", "patience", "eval_every", "grad_norm", "tokens", "rule")
_WARM_UP_STEPS = 10
_PROFILED_STEPS = 10


class Watcher:
    """Made once the script has imported TensorFlow. It is a handler for `intercepting`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._files = _file_writers(arguments)
        with refusing(ImportError):
            self._files += [kind() for name, kind in _TRACKERS.items() if getattr(arguments, name)]
        self._users_hooks: list[tf.train.SessionRunHook] | None = None
        self._tracing = _Tracing(arguments)
        self._control = _control(arguments)
        self._sessions = Sessions(self._hooks_for_a_session)
        self._once, self._has_used_a_model = Once(), False
        self._why_idle: str | None = None
        self._options = Options(
            [ConsoleWriter()],
            every_n_steps=arguments.every,
            every_n_secs=arguments.every_secs,
            scalars=arguments.scalar,
            batch_size=arguments.batch_size,
            nan_guard=arguments.nan_guard,
            progress_bar=True,
            grad_norm=arguments.grad_norm,
            tokens=arguments.tokens,
            device=arguments.device,
            steps_per_epoch=arguments.steps_per_epoch,
            total_steps=arguments.total_steps,
            save_on_sigterm=arguments.save_on_sigterm,
            ignore=arguments.ignore,
        )

    @property
    def why_untrained(self) -> str | None:
        """None if the script has trained, was told that patience ran out, or only uses a model."""
        if self._trainings() or self._control.has_stopped or is_evaluator():
            return None
        if self._why_idle:
            return self._why_idle
        if self._sessions.why_unwatched:
            return f"The MonitoredTrainingSession was not watched. {self._sessions.why_unwatched}"
        return None if self._has_used_a_model else NEVER_TRAINED

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        arguments, tensorflow_log = self._arguments, logging.getLogger("tensorflow")
        control = [self._control] if arguments.best or arguments.eval_every else []
        with contextlib.ExitStack() as stack:
            if arguments.simulate_tpu:
                stack.enter_context(simulated_tpu(arguments.simulate_tpu, arguments.simulate_hosts))
            if any(writer.needs_ending for writer in self._files):
                stack.enter_context(runs_ended_on_sigterm())
            forget_trainings()  # A process that has run another script must not report that one's.
            stack.enter_context(intercepting(_SoundCheckpoints(), *control, self))
            stack.enter_context(self._sessions.watching())
            tensorflow_log.addFilter(self._is_not_replaced)
            stack.callback(tensorflow_log.removeFilter, self._is_not_replaced)
            yield

    def start_afresh(self) -> None:
        """Forgets what has been trained so far. A forked child reports only its own trainings."""
        forget_trainings()
        self._control.start_afresh()
        self._sessions.start_afresh()

    def script_has(self, how: str | None) -> None:
        """Called after the script's last line, or with None if it was interrupted."""
        self._control.finish_training(how) if how else self._control.abort_training()

    def conclude(self) -> None:
        self._sessions.leave_open_ones()
        summary, trainings = self._control.summary(), self._trainings()
        for training in trainings:
            training.run.take_reading()
            training.run.flush()
            summary += [f"{training.model_dir or 'With no folder'}:"] * (len(trainings) > 1)
            summary += verdict(training.run.spent)
        for line in summary:
            logger.info("%s", line)

    def repeat_findings(self) -> None:
        repeat_findings()

    def train(self, call: Call) -> Any:
        estimator, given = call.estimator, call.arguments
        if self._arguments.simulate_tpu and not uses_tpu(estimator):
            self._once.warn(
                "--simulate-tpu has no effect: the script does not train a TPUEstimator with "
                "use_tpu=True. Give it its own flag for that, such as --use_tpu."
            )
        step = checkpoint_step(estimator) if given["max_steps"] else 0
        if step and step >= given["max_steps"]:
            self._why_idle = (
                f'train() did nothing, because "{estimator.model_dir}" already has a checkpoint of '
                f"step {step}, and max_steps is {given['max_steps']}. Raise max_steps to train on, "
                "or use a new model_dir to start again."
            )
        hooks = [*(given["hooks"] or ()), *self._make_plugins()]
        stock = [hook for hook in hooks if isinstance(hook, tf.train.LoggingTensorHook)]
        hooks = [hook for hook in hooks if hook not in stock]
        hooks += self._guards()
        hooks += self._tracing.hooks(estimator, given["steps"], given["max_steps"])
        with self._instrumented(estimator, stock), refusing(RequestError):
            return call.proceed(hooks=[_RecordsOnSigterm(), *hooks])

    def evaluate(self, call: Call) -> Any:
        self._has_used_a_model = True
        self._make_plugins()
        with self._instrumented(call.estimator, []):
            return call.proceed()

    def predict(self, call: Call) -> Iterator[Any]:
        """The graph is built for the first prediction. The script may train while it reads more."""
        self._has_used_a_model = True
        with self._instrumented(call.estimator, []):
            predictions = iter(call.proceed())
            first = list(itertools.islice(predictions, 1))
        yield from first
        yield from predictions

    def _hooks_for_a_session(self, job: Job, own_hooks: Sequence[Any]) -> list[Any]:
        plugins, model_dir = self._make_plugins(), job.training.model_dir
        options = dataclasses.replace(self._options, writers=self._writers(model_dir))
        options.process.note_model_fn(job.training, TRAIN)
        with refusing(RequestError):
            hooks = for_session(job, own_hooks, options)
        if not hooks:
            return []
        for name in _NEED_AN_ESTIMATOR:
            if getattr(self._arguments, name):
                flag = name.replace("_", "-")
                self._once.warn(f"--{flag} has no effect on a session that no Estimator made.")
        return [*hooks, *plugins, *self._guards(), *self._tracing.hooks_in(model_dir)]

    def _trainings(self) -> list[Training]:
        known = dict.fromkeys([*all_trainings(), *self._sessions.trainings])
        return [training for training in known if training.run.rounds]

    def _is_not_replaced(self, entry: logging.LogRecord) -> bool:
        """In a session of the script's own, a stock hook's line may be the only one with a loss."""
        return self._sessions.has_seen_one or _is_not_a_stock_line(entry)

    def _make_plugins(self) -> list[tf.train.SessionRunHook]:
        """Makes the user's own writers, rules and hooks the first time, and returns the hooks."""
        if self._users_hooks is None:
            self._files += [as_writer(plugin.make()) for plugin in self._arguments.writer]
            rules = [type(plugin.make()) for plugin in self._arguments.rule]
            with refusing(TypeError, prefix="--rule: "):
                self._options = dataclasses.replace(self._options, rules=rules)
            self._users_hooks = [plugin.make() for plugin in self._arguments.hook]
        return self._users_hooks

    def _instrumented(self, estimator: Any, stock_hooks: list[Any]) -> ContextManager[None]:
        options = dataclasses.replace(
            self._options, writers=self._writers(absolute(estimator.model_dir))
        )
        return model_fn_wrapped(estimator, lambda fn: wrap(fn, options, estimator, stock_hooks))

    def _writers(self, model_dir: str | None) -> list[Writer]:
        writers = [*self._options.writers, *self._files]
        if model_dir and self._arguments.tensorboard is None:
            writers.append(TensorBoardWriter(os.path.join(model_dir, OUR_FOLDER)))
        return writers

    def _guards(self) -> list[tf.train.SessionRunHook]:
        timeout, on_stall = self._arguments.stall_timeout, self._arguments.on_stall
        return [StallHook(timeout, on_stall=on_stall or "log")] if timeout else []


class _RecordsOnSigterm(tf.train.SessionRunHook):
    def begin(self) -> None:
        current_job().shared(watch_for_sigterm)


class _SoundCheckpoints:
    """Has the first `train` in a folder resume from a checkpoint that is not damaged."""

    def __init__(self) -> None:
        self._checked: set[str] = set()

    def train(self, call: Call) -> Any:
        model_dir = call.estimator.model_dir
        if model_dir not in self._checked and call.estimator.config.is_chief:
            self._checked.add(model_dir)
            with refusing(ValueError):
                skip_damaged_checkpoints(model_dir)
        return call.proceed()


def _control(arguments: argparse.Namespace) -> Control:
    goal = None
    if arguments.best:
        metric, mode = arguments.best
        goal = Goal(re.sub(f"^{EVAL_PREFIX}", "", metric), mode)
    return Control(goal, arguments.patience, arguments.eval_every)


def _file_writers(arguments: argparse.Namespace) -> list[Writer]:
    writers: list[Writer] = []
    for name, kind in _FILE_WRITERS.items():
        if getattr(arguments, name) is not None:
            with refusing(OSError, ValueError, prefix=f"--{name}: "):
                writer = kind(getattr(arguments, name))
                writer.check()
            writers.append(writer)
    return writers


def _is_not_a_stock_line(entry: logging.LogRecord) -> bool:
    """Switching the stock hooks off instead would change the config that the script reads."""
    is_a_hooks = os.path.basename(entry.pathname) in (
        "basic_session_run_hooks.py",
        "tpu_estimator.py",
    )
    return not (is_a_hooks and _STOCK_LINE.fullmatch(entry.getMessage()))


class _Tracing:
    """One timeline, and a profile of the steps after it, however often the script calls `train`."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._step, self._service = arguments.trace_step, arguments.profile_service
        self._timeline, self._profile = arguments.timeline, arguments.profile
        self._hooks: list[tf.train.SessionRunHook] | None = None
        with refusing(OSError, RuntimeError, ValueError):
            for folder in filter(None, (self._timeline, self._profile)):
                require_writable(folder)
            if self._service is not None:
                parse_addresses(self._service, "--profile-service")
            self._hooks_at(1)  # This checks their arguments before anything trains.

    def hooks(self, estimator: Any, steps: int | None, max_steps: int | None) -> list[Any]:
        if self._hooks is None and (self._timeline or self._profile):
            done = checkpoint_step(estimator)
            ahead = steps or (max_steps and max_steps - done)
            if ahead is None or ahead > 0:
                self._hooks = self._hooks_at(self._step or done + _warm_up(estimator, ahead))
        return self._hooks or []

    def hooks_in(self, model_dir: str | None) -> list[Any]:
        """For a session that no Estimator made, whose last step is not known."""
        if self._hooks is None:
            latest = model_dir and tf.train.latest_checkpoint(model_dir)
            done = step_within(latest or "") or 0
            self._hooks = self._hooks_at(self._step or done + _WARM_UP_STEPS)
        return self._hooks

    def _hooks_at(self, step: int) -> list[tf.train.SessionRunHook]:
        hooks: list[tf.train.SessionRunHook] = []
        if self._timeline:
            hooks.append(TimelineHook(self._timeline, at_steps=[step]))
        if self._profile:
            window = {"start_step": step + 1, "num_steps": _PROFILED_STEPS}
            hooks.append(XProfHook(self._profile, service_addr=self._service, **window))
        return hooks


def _warm_up(estimator: Any, steps_ahead: float | None) -> int:
    """Enough steps to be past compilation, but no more than half of a short run."""
    loop = estimator.config.tpu_config.iterations_per_loop if uses_tpu(estimator) else 1
    steps = max(_WARM_UP_STEPS, loop) if isinstance(loop, int) else _WARM_UP_STEPS
    return steps if steps_ahead is None else max(min(steps, int(steps_ahead) // 2), 1)
