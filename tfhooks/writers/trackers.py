"""Records in MLflow and in Weights & Biases, through their makers' clients."""

from __future__ import annotations

import abc
import atexit
import contextlib
import copy
import importlib
import os
import re
import sys
import threading
import time
import uuid
from typing import Any, Callable, Hashable, Iterator, Mapping

from tfhooks.core.cluster import is_chief, is_evaluator
from tfhooks.core.locks import Lock, in_forked_children
from tfhooks.core.log import Once
from tfhooks.core.outcome import Outcome, outcome_of
from tfhooks.core.records import EVAL_PREFIX
from tfhooks.files import OUR_FOLDER, is_text, load_own_json, store_json
from tfhooks.writers.base import Model, Writer

_OPENING_WAITS_SECS = 30.0
_ENDING_WAITS_SECS = 60.0
_RETRY_SECS = 30.0
_MLFLOW_BATCH = 1000
_MLFLOW_NAME_BYTES = 240  # It allows 250, which leaves room to tell two names apart.
_WANDB_EXIT_CODES = {Outcome.FINISHED: 0, Outcome.FAILED: 1, Outcome.KILLED: 255}
# By default W&B retries for many minutes, and keeps the process from exiting meanwhile.
_WANDB_LIMITS = {"x_graphql_retry_max": 2, "finish_timeout": _ENDING_WAITS_SECS}
_WANDB_OWN_NAMES = ("global_step", "_step", "_runtime", "_timestamp", "_wandb")

_runs: dict[Hashable, _Run] = {}  # The one that was used last comes last.
in_forked_children(_runs.clear)  # Those runs are the parent's to end.


class Tracker(Writer):
    """Gives each model a run. A tracker that cannot be reached is tried again, and ends no job."""

    needs_ending = True
    _CLIENT: str

    def __init__(self, **arguments: Any) -> None:
        try:
            self._client: Any = importlib.import_module(self._CLIENT)
        except ImportError as error:
            raise ImportError(
                f"{type(self).__name__} needs {self._CLIENT}. Install the extra of that name, as "
                f'in: pip install ".[{self._CLIENT}]"'
            ) from error
        self._arguments = arguments
        self._bound: dict[Hashable, Tracker] = {}
        self._run: _Run | None = None

    def __call__(self, step: int, values: Mapping[str, float]) -> None:
        if self._run is None and is_chief():
            self._run = self._for(Model())._run
        if self._run is not None:
            self._run.log(int(step), values)

    def for_model(self, model: Model) -> Writer:
        return self._for(model) if is_chief() or is_evaluator() else self

    def rewind(self, step: int) -> None:
        """A tracker takes nothing back, but now it is known that this process trains."""
        if self._run is not None:
            self._run.is_training = True

    def note_outcome(self, outcome: Outcome) -> None:
        if self._run is not None:
            self._run.outcome = outcome

    def close(self) -> None:
        if self._run is not None:
            self._run.leave()

    def _for(self, model: Model) -> Tracker:
        """A copy of this writer that is bound to the model's run."""
        scripts_run = self._scripts_run()
        key = self._CLIENT, model if model.folder else self, id(scripts_run)
        run = _runs.pop(key, None) or self._new_run(model, scripts_run)
        earlier = [each for each in _runs.values() if type(each) is type(run)]
        _runs[key] = run
        run.enter([each for each in earlier if not each.is_in_use])
        writer = self._bound.setdefault(key, copy.copy(self))
        writer._run = run
        return writer

    @abc.abstractmethod
    def _scripts_run(self) -> Any:
        """The run that the script has open on this thread, or None."""

    @abc.abstractmethod
    def _new_run(self, model: Model, scripts_run: Any) -> _Run: ...


class MlflowWriter(Tracker):
    """Logs each value as an MLflow metric. Needs the extra `mlflow`.

    ```
    tfhooks.LoggingHook(metrics, writers=[tfhooks.MlflowWriter()])
    ```

    It joins the active run, or else starts one called `run_name`, wherever `mlflow.start_run`
    would. A character that MLflow refuses in a name becomes "_", and a name that is then taken
    gets one more. A run that it started ends as FINISHED, FAILED or KILLED, as the job does.
    """

    _CLIENT = "mlflow"

    def __init__(self, *, run_name: str | None = None) -> None:
        super().__init__(run_name=run_name)

    def _scripts_run(self) -> Any:
        return self._client.active_run()

    def _new_run(self, model: Model, scripts_run: Any) -> _Run:
        return _MlflowRun(self._client, self._arguments, model, scripts_run)


class WandbWriter(Tracker):
    """Logs each record to Weights & Biases, against `global_step`. Needs the extra `wandb`.

    ```
    tfhooks.LoggingHook(metrics, writers=[tfhooks.WandbWriter(project="bert")])
    ```

    Each model gets a run with this `project` and `name`. If the script has a run open, the model's
    goes beside it, with its config: rows of ours in that run would use up its steps, and W&B drops
    a row whose step has passed. A cluster's evaluator has a run of its own for the same reason.

    `global_step` and W&B's own names, such as `_step`, get a "_" at the end. The run's exit code is
    0 if the job finishes, 1 if it fails, and 255 if it is killed.
    """

    _CLIENT = "wandb"

    def __init__(self, *, project: str | None = None, name: str | None = None) -> None:
        super().__init__(project=project, name=name)

    def _scripts_run(self) -> Any:
        run = self._client.run
        is_ours = any(each.is_own and each.handle is run for each in _runs.values())
        return None if is_ours else run

    def _new_run(self, model: Model, scripts_run: Any) -> _Run:
        return _WandbRun(self._client, self._arguments, model, scripts_run)


def end_runs(outcome: Outcome) -> None:
    """Ends the runs of a job that is over. Those of its earlier models keep their own outcome."""
    runs = list(_runs.values())
    newest = {type(run): run for run in runs}.values()

    def end() -> None:
        for run in reversed(runs):
            if outcome is not Outcome.FINISHED and (run.is_in_use or run in newest):
                run.end(outcome)
            elif not run.is_in_use:  # Otherwise another thread of the script is still training.
                run.end(run.outcome)

    if runs:
        _wait_for(end, _ENDING_WAITS_SECS)


@atexit.register
def _end_mlflow_runs() -> None:
    """Python keeps the error that ended a script. W&B looks for it, and MLflow does not."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for run in [each for each in _runs.values() if isinstance(each, _MlflowRun)][-1:]:
        if error is not None:
            run.end(outcome_of(error))


def _wait_for(function: Callable[[], None], secs: float) -> None:
    """A client retries for minutes when its server is down, and the job must not wait so long."""
    thread = threading.Thread(target=function, name="tfhooks-tracker", daemon=True)
    thread.start()
    thread.join(secs)


class _Run(abc.ABC):
    """One model's run. Its id is kept in `MODEL_DIR/tfhooks`, so that a resumed job goes on in it.

    Attributes:
        handle: What the client logs through, while the run is open.
        is_own: False if it is the script's run, which the script ends.
        is_training: False in a process that only evaluates, perhaps beside the training.
        outcome: That of its newest session.
    """

    def __init__(
        self, client: Any, arguments: Mapping[str, Any], model: Model, scripts_run: Any
    ) -> None:
        self._client, self._arguments, self._scripts_run = client, arguments, scripts_run
        name = f"{client.__name__}.json"
        self._path = model.folder and os.path.join(model.folder, OUR_FOLDER, name)
        self.handle: Any = None
        self.is_own, self.is_in_use, self.outcome = True, False, Outcome.FINISHED
        self.is_training = False
        self._id: str | None = None
        self._stored_id: str | None = None
        self._failure: tuple[float, Exception] | None = None
        self._is_opening = False
        self._lock, self._once = Lock(), Once()

    def enter(self, idle: list[_Run]) -> None:
        """A session begins. The `idle` runs, of other models, need not stay open."""

        def prepare() -> None:
            for run in idle:
                run.end(run.outcome)
            with self._tolerating("cannot be reached. It is tried again later"), self._lock:
                self._open()

        self.is_in_use = True
        if self.handle is None:
            is_down, self._is_opening = self._is_opening, True
            _wait_for(prepare, 0 if is_down else _OPENING_WAITS_SECS)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        with self._lock:
            self.is_in_use = True
            self._open()
            try:
                self._log(step, values)
            except Exception:  # The run may have been deleted or ended since it was opened.
                self.handle = None
                self._open()
                self._log(step, values)

    def leave(self) -> None:
        """A session has ended. Another may follow."""
        self.is_in_use = False
        with self._lock:
            if self.handle is not None:
                self._store_id()
                self._leave()

    def end(self, outcome: Outcome) -> None:
        if self.handle is not None:
            with self._tolerating("could not be told how the job ended"), self._lock:
                self.outcome = outcome
                self._end()

    def _open(self) -> None:
        if self.handle is not None:
            return
        if self._failure and time.monotonic() < self._failure[0] + _RETRY_SECS:
            raise self._failure[1].with_traceback(None)
        if self._path and self._id is None:
            with self._tolerating("gets a new run, as the id of the earlier one cannot be read"):
                stored = load_own_json(self._path, {"run_id": is_text})
                self._id = self._stored_id = self._id_from(stored["run_id"]) if stored else None
        try:
            earlier, self._id = self._id, self._start(self._id)
        except Exception as error:
            self._failure = time.monotonic(), error
            raise
        self._is_opening = False
        if self.is_own and earlier not in (None, self._id):
            self._once.warn(
                f"The {self._client.__name__} run {earlier} cannot be resumed, as when it has been "
                f"deleted. The job goes on in the new run {self._id}."
            )
        self._store_id()

    def _id_from(self, chiefs_id: str) -> str:
        """The id of the run that this task logs to."""
        return chiefs_id

    def _store_id(self) -> None:
        if self._path and self.is_own and self._id != self._stored_id and is_chief():
            with self._tolerating("will get a new run if the job resumes"):
                store_json(self._path, {"run_id": self._id})
                self._stored_id = self._id

    @contextlib.contextmanager
    def _tolerating(self, consequence: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The clients pass on whatever their HTTP libraries raise.
            self._once.warn(f"{self._client.__name__} {consequence}: {error}", topic=consequence)

    @abc.abstractmethod
    def _start(self, earlier: str | None) -> str:
        """Resumes the run with this id if it can, or starts one. Sets `handle`, returns the id."""

    @abc.abstractmethod
    def _log(self, step: int, values: Mapping[str, float]) -> None: ...

    @abc.abstractmethod
    def _leave(self) -> None: ...

    @abc.abstractmethod
    def _end(self) -> None: ...


class _MlflowRun(_Run):
    """Its status is set after each session, since a notebook's process may go on for days."""

    _status: str | None = None  # As this process has set it.

    def _start(self, earlier: str | None) -> str:
        api = self._client.tracking.MlflowClient()
        self._keys: dict[str, str] = {}
        if self._scripts_run is not None:
            self.is_own, run_id = False, self._scripts_run.info.run_id
        elif earlier and self._exists(api, earlier):
            run_id = earlier
        else:
            # It must not stay active, or the script could start no run of its own later.
            with self._client.start_run(**self._arguments) as run:
                run_id = run.info.run_id
            api.set_terminated(run_id, "RUNNING")
            self._status = "RUNNING"
        self.handle = api
        return run_id

    def _exists(self, api: Any, run_id: str) -> bool:
        try:
            info = api.get_run(run_id).info
            experiment = api.get_experiment(info.experiment_id)
        except self._client.MlflowException as error:
            if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                return False
            raise
        return info.lifecycle_stage == experiment.lifecycle_stage == "active"

    def _log(self, step: int, values: Mapping[str, float]) -> None:
        if not all(name.startswith(EVAL_PREFIX) for name in values):
            self._set_status("RUNNING")
        millis = int(1000 * getattr(values, "time", time.time()))
        metrics = [
            self._client.entities.Metric(self._key(name), float(values[name]), millis, step)
            for name in sorted(values, key=lambda name: name != _mlflow_name(name))
        ]
        for start in range(0, len(metrics), _MLFLOW_BATCH):
            self.handle.log_batch(self._id, metrics[start : start + _MLFLOW_BATCH])

    def _key(self, name: str) -> str:
        """No two names get one key. A file store cannot have both "a" and "a/b" either."""
        if name not in self._keys:
            key, taken = _mlflow_name(name), set(self._keys.values())
            if re.match(r"file:|[^:]*$", self.handle.tracking_uri):
                if any(key.startswith(f"{each}/") for each in taken):
                    key = key.replace("/", "_")
                taken.update(os.path.dirname(each) for each in self._keys.values())
            while key in taken:
                key += "_"
            self._keys[name] = key
        return self._keys[name]

    def _leave(self) -> None:
        if self._status == "RUNNING" or (self.is_training and self._status is None):
            self._set_status(self.outcome.name)

    def _end(self) -> None:
        if self._status == "RUNNING" or (self._status and self.outcome is not Outcome.FINISHED):
            self._set_status(self.outcome.name)

    def _set_status(self, status: str) -> None:
        if self.is_own and status != self._status:
            self.handle.set_terminated(self._id, status)
            self._status = status


def _mlflow_name(name: str) -> str:
    """A name is a path to MLflow, so it may have no empty part, and no part of dots alone."""
    short = re.sub(r"[^/\w.\- ]", "_", name).encode()[:_MLFLOW_NAME_BYTES].decode(errors="ignore")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in short.split("/"))


class _WandbRun(_Run):
    """It stays open between sessions, because to finish and resume a run takes seconds."""

    _is_a_stand_in = False  # If it is, the job's next start goes on in the earlier run.

    def _start(self, earlier: str | None) -> str:
        library, theirs = self._client.setup(), self._scripts_run
        # A sweep or a launched job has one run, and so has a process before wandb 0.19.10.
        is_managed = library.settings.sweep_id or library.settings.launch
        self._is_separate = not is_managed and hasattr(library, "remove_active_run")
        if theirs is not None and not self._is_separate:
            self.is_own, run = False, theirs
        else:
            run = self._resumed_or_new(earlier)
        if self._is_separate:
            library.remove_active_run(run)  # Or the script's own `wandb.init` would return ours.
        self._defined: set[str] = set()
        self.handle = run
        return earlier if earlier and self._is_a_stand_in else run.id

    def _id_from(self, chiefs_id: str) -> str:
        """W&B drops rows if two processes log to one run, and the first to finish would end it."""
        return f"{chiefs_id}-evaluator" if is_evaluator() else chiefs_id

    def _resumed_or_new(self, earlier: str | None) -> Any:
        try:
            return self._init(earlier)
        except Exception as error:  # An id that has failed cannot be used again in this process.
            # W&B does not say that a run was deleted. It only fails after the first request.
            if earlier and "resume status" not in str(error):
                return self._resumed_or_new(None)
            run = self._init(_new_id(), mode="offline")
            self._once.warn(
                f"wandb cannot be reached, so the records go to the offline run {run.id}. Upload "
                f"it later with `wandb sync`. The error was: {error}"
            )
            self._is_a_stand_in = True
            return run

    def _init(self, run_id: str | None, **arguments: Any) -> Any:
        theirs = self._scripts_run
        known = getattr(self._client.Settings, "model_fields", ())
        settings = {name: value for name, value in _WANDB_LIMITS.items() if name in known}
        arguments.update(reinit="create_new" if self._is_separate else True, settings=settings)
        if theirs is not None:
            arguments.update(
                entity=theirs.entity or None,
                project=theirs.project,
                group=theirs.group or None,
                name=f"{theirs.name or theirs.id}-tfhooks",
                config=dict(theirs.config),
                settings={**settings, "console": "off"},
            )
        arguments.update({name: value for name, value in self._arguments.items() if value})
        if is_evaluator():
            arguments.update(
                job_type="evaluator", name=f"{arguments.get('name', 'tfhooks')}-evaluator"
            )
        # The id in WANDB_RUN_ID can serve one run only.
        has_others = any(each._id for each in list(_runs.values()) if isinstance(each, _WandbRun))
        if run_id is None and (theirs is not None or has_others or is_evaluator()):
            run_id = _new_id()
        return self._client.init(id=run_id, resume="allow", **arguments)

    def _log(self, step: int, values: Mapping[str, float]) -> None:
        row = {name + "_" * (name in _WANDB_OWN_NAMES): value for name, value in values.items()}
        # W&B drops what comes for an earlier step of its own, as an evaluation's record may.
        for name in row.keys() - self._defined:
            pattern = "".join(name.partition("*")[:2])  # It allows a star only at the end.
            self.handle.define_metric(pattern, step_metric="global_step")
            self._defined.add(name)
        self.handle.log({**row, "global_step": step})

    def _leave(self) -> None:
        if self.is_own and self.outcome is not Outcome.FINISHED:
            self._end()

    def _end(self) -> None:
        """Until a run is finished, its last rows are only in the memory of W&B's own process."""
        if self.handle is not None and (self.is_own or self.outcome is Outcome.KILLED):
            try:
                self.handle.finish(exit_code=_WANDB_EXIT_CODES[self.outcome])
            finally:
                self.handle = None


def _new_id() -> str:
    return uuid.uuid4().hex[:8]
