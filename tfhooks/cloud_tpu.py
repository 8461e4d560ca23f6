"""One Cloud TPU, as the Cloud TPU API describes it: version 1 for a TPU Node, 2 for a TPU VM."""

from __future__ import annotations

import concurrent.futures
import contextlib
import logging
import os
import re
import threading
import urllib.request
from typing import Any, Callable, NamedTuple

from tfhooks.compat.estimator import cloud_tpu_client_class

# A TPU does not come back by itself from these states. "DELETED" stands for an HTTP 404.
LOST_STATES = ("PREEMPTED", "TERMINATED", "STOPPED", "DELETING", "DELETED")


class Status(NamedTuple):
    """A field is None if the API's reply lacks it. A TPU that is not running has no health."""

    state: str | None
    health: str | None = None


class _Where(NamedTuple):
    name: str
    zone: str | None
    project: str | None


class CloudTpu:
    """Asks for a TPU's status, never waiting longer than `timeout_secs`."""

    def __init__(
        self,
        name: str,
        *,
        zone: str | None,
        project: str | None,
        credentials: Any,
        timeout_secs: float,
    ) -> None:
        if not isinstance(name, str) or not name.strip() or "/" in name or ":" in name:
            raise ValueError(
                'tpu must be the name that the TPU was created with, or "local" on a TPU VM, not '
                f"{name!r}. The Cloud TPU API cannot look one up by its address or path."
            )
        self._where = _Where(name.strip(), zone, project)
        self._credentials, self._timeout_secs = credentials, timeout_secs
        self._clients: dict[str, Any] = {}
        self._was_found = False
        self._ways: list[Callable[[], Status | None]] = []
        with contextlib.suppress(ImportError):
            from google.cloud import tpu_v2  # noqa: F401

            self._ways.append(self._ask_version_2)
        with contextlib.suppress(ImportError):
            cloud_tpu_client_class()
            self._ways.append(self._ask_version_1)
        if not self._ways:
            raise ImportError(
                "Watching a TPU's health needs a client of the Cloud TPU API. For a TPU VM, run "
                'pip install ".[tpu-vm]", and for a TPU Node pip install ".[tpu]".'
            )

    @property
    def name(self) -> str:
        return self._where.name

    def status(self) -> Status:
        # Not every call takes a timeout, so a request that hangs is left behind on a daemon thread.
        reply: concurrent.futures.Future[Status] = concurrent.futures.Future()

        def request() -> None:
            try:
                reply.set_result(self._ask())
            except Exception as error:
                reply.set_exception(error)

        threading.Thread(target=request, name="tfhooks-tpu-request", daemon=True).start()
        if not concurrent.futures.wait([reply], self._timeout_secs).done:
            raise TimeoutError(f"the API gave no answer within {self._timeout_secs:g} s")
        return reply.result()

    def _ask(self) -> Status:
        if self._where.name == "local":
            self._where = _this_tpu_vm(self._where)
        for way in self._ways:
            status = way()
            if status is not None:
                self._ways, self._was_found = [way], True
                return status
        if self._was_found:
            return Status("DELETED")
        # A misspelt name must not end a job that is running well.
        raise LookupError(
            "the API has no such TPU (404). Check its name, zone and project. A TPU VM needs the "
            "extra tpu-vm, and a TPU Node the extra tpu."
        )

    def _ask_version_1(self) -> Status | None:
        if "v1" not in self._clients:
            _quieten_client()
            self._clients["v1"] = cloud_tpu_client_class()(
                *self._where, self._credentials or "default"
            )
        try:
            state = self._clients["v1"].state()
            return Status(state, None if state in LOST_STATES else self._clients["v1"].health())
        except ValueError as error:
            if getattr(getattr(error.__context__, "resp", None), "status", None) != 404:
                raise
            return None

    def _ask_version_2(self) -> Status | None:
        from google.api_core.exceptions import NotFound
        from google.cloud import tpu_v2

        if "v2" not in self._clients:
            name, zone, project = self._where
            zone = zone or _metadata("instance/zone").rpartition("/")[2]
            project = project or _metadata("project/project-id")
            self._path = f"projects/{project}/locations/{zone}/nodes/{name}"
            endpoint = os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", "").rstrip("/")
            self._clients["v2"] = tpu_v2.TpuClient(
                credentials=self._credentials,
                transport="rest",
                client_options={"api_endpoint": endpoint or None},
            )
        try:
            node = self._clients["v2"].get_node(name=self._path, timeout=self._timeout_secs)
        except NotFound:
            return None
        return Status(
            *(getattr(each, "name", None) if each else None for each in (node.state, node.health))
        )


def _this_tpu_vm(given: _Where) -> _Where:
    """Asks the metadata server which TPU this VM belongs to, since its host name does not say."""
    settings = dict(re.findall(r"(?m)^(\w+): '(.*)'$", _metadata("instance/attributes/tpu-env")))
    zone, project = given.zone or settings["ZONE"], given.project or settings["CONSUMER_PROJECT_ID"]
    return _Where(settings["NODE_ID"], zone, project)


def _metadata(path: str) -> str:
    host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    url = f"http://{host}/computeMetadata/v1/{path}"
    request = urllib.request.Request(url, headers={"Metadata-Flavor": "Google"})
    with urllib.request.urlopen(request, timeout=60) as response:
        return response.read().decode()


def _quieten_client() -> None:
    """The client logs every URL that it requests, which would be four lines a poll."""
    for name in ("googleapiclient.discovery", "oauth2client"):
        if logging.getLogger(name).level == logging.NOTSET:
            logging.getLogger(name).setLevel(logging.WARNING)
