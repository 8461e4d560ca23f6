"""Reports a Cloud TPU's state and health, and ends the job cleanly when the TPU is preempted."""

from __future__ import annotations

import logging
import sys
from typing import Any, Callable

import tensorflow.compat.v1 as tf

from tfhooks.cloud_tpu import LOST_STATES, CloudTpu
from tfhooks.compat.tpu import disable_preemption_poller
from tfhooks.core.arguments import positive_number
from tfhooks.core.locks import Lock
from tfhooks.core.log import logger
from tfhooks.hooks.base import Hook
from tfhooks.hooks.watchdog import EXIT_PREEMPTED, Response, Watchdog
from tfhooks.job.events import Event


class TpuHealthHook(Hook):
    """Logs each change of a Cloud TPU's state and health, and acts when the TPU is preempted.

    It polls the Cloud TPU API on a background thread, and goes on through failed requests. It
    replaces TPUEstimator's own poller, which exits with code 1 and flushes nothing. Needs
    the extra `tpu-vm` or, for a TPU Node, `tpu`.

    Args:
        tpu: The TPU's name, or "local" on a TPU VM.
        zone: Its zone. On a Compute Engine VM, the default is the VM's.
        project: Its project, with the same default.
        on_preemption: What to do once the state is `PREEMPTED`, `TERMINATED`, `STOPPED` or
            `DELETING`, or the TPU is gone (`DELETED`). `"exit"` flushes every writer and ends the
            process with code 91. `"log"` only reports, and TensorFlow may then wait for ever. A
            function is called with the state, usually on a background thread. A TPU that was
            never found, as with a misspelt name, only gets a warning.
        every_n_secs: The time between polls.
        timeout_secs: How long to wait for each answer.
        credentials: Google credentials, in place of the application's default ones.

    Example:
        hook = TpuHealthHook("my-tpu", zone="us-central1-b", project="my-project")
        estimator.train(input_fn, hooks=[hook])
    """

    def __init__(
        self,
        tpu: str,
        *,
        zone: str | None = None,
        project: str | None = None,
        on_preemption: str | Callable[[str], object] = "exit",
        every_n_secs: float = 30,
        timeout_secs: float = 20,
        credentials: Any = None,
    ) -> None:
        self._respond = Response("on_preemption", on_preemption, EXIT_PREEMPTED)
        self._every_n_secs = positive_number("every_n_secs", every_n_secs)
        self._tpu = CloudTpu(
            tpu,
            zone=zone,
            project=project,
            credentials=credentials,
            timeout_secs=positive_number("timeout_secs", timeout_secs),
        )
        self._polling = Lock()
        self._status: tuple[str | None, str | None] | None = None
        self._failing = False

    def begin(self) -> None:
        super().begin()
        disable_preemption_poller(self._job.hooks)
        self._job.events.subscribe(Event.CLOSING, self._poll_after_an_error)
        self._lost = False
        self._watchdog = Watchdog("tpu-health", self._poll, self._every_n_secs)
        self._job.events.during(self._watchdog)

    def end(self, session: tf.Session) -> None:
        self._watchdog.stopped.set()
        super().end(session)

    def _poll_after_an_error(self) -> None:
        # A preemption may break the session, and so end the job with code 1, between two polls.
        if isinstance(sys.exc_info()[1], tf.errors.OpError) and not self._watchdog.stopped.is_set():
            self._poll()

    def _poll(self) -> None:
        with self._polling:
            try:
                state, health = self._tpu.status()
            except Exception as error:  # The client passes on whatever its HTTP libraries raise.
                self._report_failure(error)
                return
            if not self._watchdog.stopped.is_set():  # The job may have finished while we waited.
                self._report(state, health)

    def _report_failure(self, error: Exception) -> None:
        if not self._failing:
            logger.warning(
                "Cannot read the state of TPU %s, and will keep trying: %s", self._tpu.name, error
            )
        self._failing = True

    def _report(self, state: str | None, health: str | None) -> None:
        was_lost, self._lost = self._lost, state in LOST_STATES
        if self._lost and not was_lost:
            self._respond(f"TPU {self._tpu.name} is {state}, and will not come back.", state)
        elif (state, health) != self._status or self._failing:
            well = state == "READY" and health in ("HEALTHY", None)
            logger.log(
                logging.INFO if well else logging.WARNING,
                "TPU %s: state %s, health %s",
                self._tpu.name,
                state or "unknown",
                health or "unknown",
            )
        self._status, self._failing = (state, health), False
