"""What a kind of finding is written with."""

from __future__ import annotations

import json
from typing import Any, Callable, Iterable, Mapping, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import TRAIN
from tfhooks.graph.gradients import Updates
from tfhooks.graph.places import Place, place_of
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.job.job import Job
from tfhooks.report.findings import Finding


class Model(NamedTuple):
    """What a `model_fn` was given, and what it made.

    Attributes:
        spec: What it returned.
        inputs: Its features and labels, by name.
        updates: The gradients that it asked for, and the optimizers that applied them.
        job: Its Estimator, mode and device.
        metrics: In training, the builder of the job's rows. It is built once the rules have looked.
        reported: The tensors that the job reports, by name. It is complete by then too.
    """

    spec: Any
    inputs: Mapping[str, Any]
    updates: Updates
    job: Job
    metrics: HostCallBuilder | None = None
    reported: Mapping[str, Any] = {}


class Rule(tf.train.SessionRunHook):
    """One kind of finding. Subclass it, and give the class to `instrument(rules=)` or `--rule`.

    ```
    class UsesFloat64(tfhooks.Rule):
        kind = "uses_float64"

        def look(self, model):
            if model.spec.loss.dtype == tf.float64:
                self.report("The loss is a float64, which is slow.", at=model.spec.loss)
    ```

    One is made, with no arguments, for each graph of its `modes`. To watch the running job, give
    it the methods of any `SessionRunHook`. Of what `before_run` returns, only the fetches count.

    If it raises, or asks for a tensor that cannot be fetched, it is switched off and the job goes
    on. The ops that it fetches run with the step, so an op that fails there fails the step.
    """

    kind: str = ""
    modes: tuple[str, ...] = (TRAIN,)
    _receive: Callable[[Finding], None]

    def __init__(self) -> None:
        """The inherited one logs a deprecation warning."""

    def look(self, model: Model) -> None:
        """Called as the `model_fn` returns, in its graph. On a TPU that is inside the loop."""

    def report(
        self,
        problem: str,
        *,
        fix: str = "",
        at: Any = None,
        step: int | None = None,
        names: Iterable[str] = (),
        **details: Any,
    ) -> None:
        """Makes a finding. Another with the same line and `names` counts as the same.

        Args:
            problem: What was seen, and why it matters.
            fix: What to do.
            at: The tensor or op whose line is to blame.
            step: The step in which it happened. Leave it out for a fact about the code.
            names: Those of the variables, features or tasks that it is about.
            details: More for `report --json`. They must be what JSON can hold.
        """
        place = at if at is None or isinstance(at, Place) else place_of(at)
        step = None if step is None else int(step)
        names = (names,) if isinstance(names, str) else tuple(names)
        finding = Finding(place, problem, fix, self.kind, step, names, details)
        # What could not be stored or read back fails here, as a fault of this rule alone.
        stored = json.dumps(finding.as_json(), allow_nan=False)
        self._receive(Finding.from_json(json.loads(stored)))
