"""Records a profile through the profiler services of other machines, such as a TPU's hosts.

TensorFlow's own client records for a time that is fixed beforehand. The service can also be told
when to stop, so we call it ourselves. TensorFlow ships no Python messages for it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from typing import Any, Iterable

import grpc
import tensorflow.compat.v1 as tf
from google.protobuf import descriptor_pb2, message_factory, text_format

from tfhooks.compat.profiler import profiler_is_active
from tfhooks.files import absolute, write_atomically
from tfhooks.profiling.capture import Capture, CaptureError
from tfhooks.profiling.repair import find_profiles, read_repaired

_CONNECT_SECS = 5.0
_SETTLE_SECS = 0.5  # The service does not say when it has started, only when it could not.
_SAVE_SECS = 300.0
_LONGEST_MS = 3_600_000  # The service requires a duration, which `terminate` cuts short.
_TOOLS = (  # What TensorFlow's client asks for. All but the first are for older TPU runtimes.
    "xplane.pb",
    "trace_viewer",
    "op_profile",
    "input_pipeline",
    "kernel_stats",
    "memory_viewer",
    "memory_profile",
    "overview_page",
    "pod_viewer",
    "tensorflow_stats",
)
# The fields that we use, with their numbers in profiler_service.proto and profiler_options.proto.
_SCHEMA = """
name: "tfhooks/profiler_service.proto" package: "tfhooks" syntax: "proto3"
message_type {
  name: "Options"
  field { name: "include_dataset_ops" number: 1 type: TYPE_BOOL }
  field { name: "host_tracer_level" number: 2 type: TYPE_UINT32 }
  field { name: "device_tracer_level" number: 3 type: TYPE_UINT32 }
  field { name: "version" number: 5 type: TYPE_UINT32 }
  field { name: "enable_hlo_proto" number: 7 type: TYPE_BOOL }
  field { name: "duration_ms" number: 9 type: TYPE_UINT64 }
}
message_type {
  name: "Request"
  field { name: "duration_ms" number: 1 type: TYPE_UINT64 }
  field { name: "tools" number: 3 type: TYPE_STRING label: LABEL_REPEATED }
  field { name: "opts" number: 4 type: TYPE_MESSAGE type_name: ".tfhooks.Options" }
  field { name: "repository_root" number: 5 type: TYPE_STRING }
  field { name: "session_id" number: 6 type: TYPE_STRING }
  field { name: "host_name" number: 7 type: TYPE_STRING }
}
message_type {
  name: "Tool"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "data" number: 2 type: TYPE_BYTES }
}
message_type {
  name: "Response"
  field {
    name: "tool_data" number: 6 type: TYPE_MESSAGE type_name: ".tfhooks.Tool" label: LABEL_REPEATED
  }
}
message_type {
  name: "Terminate"
  field { name: "session_id" number: 1 type: TYPE_STRING }
}
"""


def parse_addresses(service_addr: str, name: str = "service_addr") -> list[str]:
    """The `host:port` addresses in a comma-separated string, each with or without `grpc://`."""
    parts = service_addr.split(",") if isinstance(service_addr, str) else [""]
    matches = [re.fullmatch(r"(?:grpc://)?([^/\s]+:\d+)/?", part.strip()) for part in parts]
    if not all(matches):
        raise ValueError(
            f'{name} must be a host and a port, such as "grpc://10.0.0.2:8466", or several '
            f"with commas between them, not {service_addr!r}."
        )
    return list(dict.fromkeys(match.group(1) for match in matches if match))


class RemoteCapture(Capture):
    """Profiles the workers at `addresses`, each of which writes its own file into `logdir`."""

    def __init__(self, logdir: str, addresses: list[str]) -> None:
        super().__init__(absolute(logdir))
        self._addresses = addresses

    def _start(self) -> None:
        # Closing a channel cancels its call, which releases that worker's profiler.
        with contextlib.ExitStack() as channels:
            self._services = {
                address: ProfilerService(channels.enter_context(self._connect(address)))
                for address in self._addresses
            }
            self._replies = {
                address: service.profile(self._folder, address)
                for address, service in self._services.items()
            }
            wait = _SETTLE_SECS
            for address, reply in self._replies.items():
                with contextlib.suppress(grpc.FutureTimeoutError):
                    error = reply.exception(wait)
                    if error is not None:
                        raise _refusal(address, error)
                wait = 0.0
            self._channels = channels.pop_all()

    def _stop(self) -> None:
        has_our_markers = profiler_is_active()  # The service may be in this very process.
        with self._channels:
            # Every worker stops now, and not only once the one before it has saved its profile.
            stops = [service.terminate(self._folder) for service in self._services.values()]
            for address, stop in zip(self._addresses, stops):
                try:
                    stop.result(_CONNECT_SECS)
                    self._save(address, self._replies[address].result(_SAVE_SECS).tool_data)
                except grpc.RpcError as error:
                    raise _refusal(address, error) from None
                except grpc.FutureTimeoutError:
                    raise CaptureError(f"{address} did not finish saving it in time.") from None
        if not tf.io.gfile.exists(self._folder):
            raise CaptureError(
                f'the worker wrote it to "{self._folder}" on its own disk. Choose a logdir that '
                "both machines can reach, such as a gs:// folder."
            )
        if has_our_markers:
            for path in find_profiles(self._folder):
                write_atomically(path, read_repaired(path)[0])

    def _save(self, address: str, tools: Iterable[Any]) -> None:
        """Saves the files in a worker's reply. Older TPU runtimes send them and write nothing."""
        for tool in tools:
            tf.io.gfile.makedirs(self._folder)
            name = f"{address.replace(':', '_')}.{os.path.basename(tool.name)}"
            write_atomically(os.path.join(self._folder, name), tool.data)

    @staticmethod
    def _connect(address: str) -> grpc.Channel:
        channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        try:
            grpc.channel_ready_future(channel).result(_CONNECT_SECS)
        except grpc.FutureTimeoutError:
            channel.close()
            raise CaptureError(
                f"no profiler service answers at {address}. A Cloud TPU has one on port 8466; "
                "elsewhere, call tf.profiler.experimental.server.start(port) on the worker."
            ) from None
        return channel


def _refusal(address: str, error: grpc.RpcError) -> CaptureError:
    return CaptureError(f"{address} answered {error.code().name}: {error.details()}")


class ProfilerService:
    """One worker's service. A capture goes by its folder, `<logdir>/plugins/profile/<run>`."""

    def __init__(self, channel: grpc.Channel) -> None:
        self._channel = channel

    def profile(self, folder: str, host_name: str) -> grpc.Future:
        """Starts a capture. The reply comes once it has ended and is saved."""
        root, run = os.path.split(folder)
        options = _messages()["tfhooks.Options"](
            version=1,
            include_dataset_ops=True,
            host_tracer_level=2,
            device_tracer_level=1,
            enable_hlo_proto=True,
            duration_ms=_LONGEST_MS,
        )
        request = _messages()["tfhooks.Request"](
            duration_ms=_LONGEST_MS,
            tools=_TOOLS,
            opts=options,
            repository_root=root,
            session_id=run,
            host_name=host_name,
        )
        return self._call("Profile", request, _messages()["tfhooks.Response"].FromString)

    def terminate(self, folder: str) -> grpc.Future:
        request = _messages()["tfhooks.Terminate"](session_id=os.path.basename(folder))
        return self._call("Terminate", request)

    def _call(self, name: str, request: Any, parse: Any = None) -> grpc.Future:
        method = self._channel.unary_unary(
            f"/tensorflow.ProfilerService/{name}", response_deserializer=parse
        )
        return method.future(request.SerializeToString())


@functools.lru_cache(maxsize=None)
def _messages() -> dict[str, Any]:
    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([schema])
