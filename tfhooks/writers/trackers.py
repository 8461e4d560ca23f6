"""Records in MLflow and in Weights & Biases, through their makers' clients."""

from __future__ import annotations

import abc
import importlib
import os
import re
import time
from typing import Any, Mapping

from tfhooks.core.cluster import is_chief
from tfhooks.core.log import logger
from tfhooks.files import OUR_FOLDER, is_text, load_own_json, store_json
from tfhooks.writers.base import Model, Writer

_MLFLOW_BATCH, _MLFLOW_NAME_LENGTH = 1000, 250


class Tracker(Writer):
    """Logs to the run that the script has open, or else to one of the job's own.

    The id of that one is kept in `MODEL_DIR/tfhooks`, so that a resumed job goes on in it.
    """

    _CLIENT: str

    def __init__(self) -> None:
        try:
            self._client: Any = importlib.import_module(self._CLIENT)
        except ImportError as error:
            raise ImportError(
                f"{type(self).__name__} needs {self._CLIENT}. Install the extra of that name, as "
                f'in: pip install ".[{self._CLIENT}]"'
            ) from error
        self._own_runs: dict[Model, str] = {}
        self._has_run = False

    def __call__(self, step: int, values: Mapping[str, float]) -> None:
        if not self._has_run:
            self.for_model(Model())
        if self._has_run:
            self._log(int(step), values)

    def for_model(self, model: Model) -> Writer:
        """A failure raises before a job's first step, and is a warning in its later rounds."""
        try:
            if is_chief():
                self._join(model)
        except Exception as error:  # The clients pass on whatever their HTTP libraries raise.
            if not self._has_run:
                raise
            logger.warning("%r cannot reach its run, and training goes on: %s", self, error)
        return self

    def _join(self, model: Model) -> None:
        if not self._join_open_run():
            path = model.folder and os.path.join(model.folder, OUR_FOLDER, f"{self._CLIENT}.json")
            stored = load_own_json(path, {"run_id": is_text}) if path else None
            earlier = stored["run_id"] if stored else self._own_runs.get(model)
            run_id = self._own_runs[model] = self._start_run(earlier)
            if path and not stored:
                store_json(path, {"run_id": run_id})
        self._has_run = True

    @abc.abstractmethod
    def _join_open_run(self) -> bool:
        """Returns whether the script has one."""

    @abc.abstractmethod
    def _start_run(self, earlier: str | None) -> str:
        """Resumes the run with this id, or starts one. Returns its id."""

    @abc.abstractmethod
    def _log(self, step: int, values: Mapping[str, float]) -> None: ...


class MlflowWriter(Tracker):
    """Logs each value as an MLflow metric. Needs the extra `mlflow`.

    ```
    tfhooks.LoggingHook(metrics, writers=[tfhooks.MlflowWriter()])
    ```

    It joins the active run, or else starts one called `run_name`, wherever `mlflow.start_run`
    would. A character that MLflow refuses in a name becomes "_".
    """

    _CLIENT = "mlflow"

    def __init__(self, *, run_name: str | None = None) -> None:
        super().__init__()
        self._run_name = run_name
        self._is_own = False

    def close(self) -> None:
        """Marks a run that the writer started as finished. A later `train` takes it up again."""
        if self._is_own:
            self._api.set_terminated(self._run_id)

    def _join_open_run(self) -> bool:
        run, self._api = self._client.active_run(), self._client.tracking.MlflowClient()
        if run is not None:
            self._run_id, self._is_own = run.info.run_id, False
        return run is not None

    def _start_run(self, earlier: str | None) -> str:
        # It must not stay active, or the script could start no run of its own later.
        with self._client.start_run(earlier, run_name=None if earlier else self._run_name) as run:
            self._run_id, self._is_own = run.info.run_id, True
        self._api.set_terminated(self._run_id, "RUNNING")
        return self._run_id

    def _log(self, step: int, values: Mapping[str, float]) -> None:
        millis = int(1000 * getattr(values, "time", time.time()))
        metrics = [
            self._client.entities.Metric(_mlflow_name(name), float(value), millis, step)
            for name, value in values.items()
        ]
        for start in range(0, len(metrics), _MLFLOW_BATCH):
            self._api.log_batch(self._run_id, metrics[start : start + _MLFLOW_BATCH])


def _mlflow_name(name: str) -> str:
    """A name is a path to MLflow, so it may have no empty part, and no part of dots alone."""
    parts = re.sub(r"[^/\w.\- ]", "_", name)[:_MLFLOW_NAME_LENGTH].split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)


class WandbWriter(Tracker):
    """Logs each record to Weights & Biases, against `global_step`. Needs the extra `wandb`.

    ```
    tfhooks.LoggingHook(metrics, writers=[tfhooks.WandbWriter(project="bert")])
    ```

    It joins `wandb.run`, or else calls `wandb.init` with `project` and `name`. That run ends with
    the process.
    """

    _CLIENT = "wandb"

    def __init__(self, *, project: str | None = None, name: str | None = None) -> None:
        super().__init__()
        self._arguments = {"project": project, "name": name}
        self._run: Any = None
        self._defined: set[str] = set()

    def _join_open_run(self) -> bool:
        run = self._client.run
        if run is None or run.id in self._own_runs.values():
            return False
        self._use(run)
        return True

    def _start_run(self, earlier: str | None) -> str:
        run = self._client.run
        if run is not None and run.id != earlier:  # Ours, of a job in another model_dir.
            run.finish()
        self._use(
            self._client.run or self._client.init(id=earlier, resume="allow", **self._arguments)
        )
        return self._run.id

    def _use(self, run: Any) -> None:
        if run is not self._run:
            self._run, self._defined = run, set()

    def _log(self, step: int, values: Mapping[str, float]) -> None:
        # W&B drops what comes for an earlier step of its own, as an evaluation's record may.
        for name in values.keys() - self._defined:
            self._run.define_metric(name, step_metric="global_step")
            self._defined.add(name)
        self._run.log({**values, "global_step": step})
