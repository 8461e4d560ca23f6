"""Keeps a script that is only looked at from changing files, on this machine and in buckets.

The kernel protects the machine's files (see `sandbox`). It cannot tell reading a bucket from
writing to one, so each way to a bucket is handled here.
"""

from __future__ import annotations

import contextlib
import http.client
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, ContextManager, NoReturn

from tfhooks.core.patching import patched
from tfhooks.files import is_local
from tfhooks.script import sandbox
from tfhooks.script.errors import CommandError
from tfhooks.script.imports import when_imported

PROGRAM_STARTERS = [
    (subprocess.Popen, "_execute_child"),
    (os, "system"),
    (os, "execv"),
    (os, "execve"),
]

_BUCKET = re.compile(r"\b(gs|s3a?|hdfs|az|abfss?|oss)://[^\s'\"]*")
# Cloud Storage and S3 use POST for some uploads and deletions, and other services for reading.
_STORAGE_REQUEST = re.compile(r"/storage/v1|[?&](delete|uploads)\b")


class Guard:
    """Protects files for the rest of the process. Closing `stack` removes the scratch folder.

    `refuse` is told what the script was about to do, where that cannot be made harmless.
    """

    def __init__(
        self, arguments: list[str], stack: contextlib.ExitStack, refuse: Callable[[str], NoReturn]
    ) -> None:
        self._refuse = refuse
        self._has_private_view = True
        try:
            sandbox.enter_private_view([each.rpartition("=")[2] for each in arguments])
            self._scratch = tempfile.mkdtemp(prefix="tfhooks-")
        except OSError:
            self._has_private_view = False
            self._forbid_changes(stack)
        self._for_good = contextlib.ExitStack()  # It stays open, since a thread may still write.
        self._for_good.enter_context(self._requests_checked())
        for owner, name in PROGRAM_STARTERS:
            self._start_offline(owner, name)
        self._for_good.enter_context(when_imported("multiprocessing.util", self._spawn_offline))

    def divert_tensorflows_writes(self) -> None:
        """Lets the script write its TFRecords even where the real place is closed to it."""
        from tfhooks.compat.file_io import writes_diverted  # It imports TensorFlow.

        def is_closed(path: str) -> bool:
            is_open = self._has_private_view or path.startswith(self._scratch)
            return not (is_local(path) and is_open)

        self._for_good.enter_context(writes_diverted(is_closed, self._scratch))

    def _forbid_changes(self, stack: contextlib.ExitStack) -> None:
        # Only a thread that was started before the ban can remove the scratch folder.
        free_thread = ThreadPoolExecutor(1)
        self._scratch = free_thread.submit(tempfile.mkdtemp, prefix="tfhooks-").result()
        stack.callback(lambda: free_thread.submit(shutil.rmtree, self._scratch, True).result())
        try:
            sandbox.forbid_changes(except_in=[self._scratch, "/dev"])
        except OSError:
            raise CommandError(
                "This system cannot keep the script from changing your files: that needs Linux "
                "with user namespaces or Landlock. Give the script an output folder that you can "
                "spare, and add --no-sandbox before the script's name."
            ) from None
        os.environ["TMPDIR"] = tempfile.tempdir = self._scratch

    def _requests_checked(self) -> ContextManager[None]:
        """The Python clients of Cloud Storage and S3 send their requests through `http.client`."""
        real = http.client.HTTPConnection.putrequest

        def putrequest(connection: Any, method: str, url: str, *args: Any, **kwargs: Any) -> None:
            is_upload = method == "POST" and _STORAGE_REQUEST.search(url)
            if is_upload or method in ("PUT", "PATCH", "DELETE"):
                self._refuse(f"send {method} to {connection.host}{url.partition('?')[0]}")
            real(connection, method, url, *args, **kwargs)

        return patched((http.client.HTTPConnection, "putrequest", putrequest))

    def _spawn_offline(self) -> None:
        self._start_offline(sys.modules["multiprocessing.util"], "spawnv_passfds")

    def _start_offline(self, owner: Any, name: str) -> None:
        """A program inherits the network of the thread that starts it, so it gets one with none."""
        real = getattr(owner, name)

        def start(*args: Any, **kwargs: Any) -> Any:
            bucket = _BUCKET.search(str([args[:2], kwargs]))
            if bucket:
                self._refuse(f"start a program that could change {bucket[0]}")
            with ThreadPoolExecutor(1) as thread:
                thread.submit(sandbox.leave_the_network)  # It fails where Landlock is too old.
                return thread.submit(real, *args, **kwargs).result()

        self._for_good.enter_context(patched((owner, name, start)))
