"""Paths, local or on an object store. Reading a local one does not load TensorFlow."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import uuid
from typing import Any, Callable, Container, Iterator, Mapping, Union

from tfhooks.compat.lazy import tf
from tfhooks.core.log import Once, logger

Path = Union[str, "os.PathLike[str]"]
Checks = Mapping[str, Callable[[Any], bool]]

FLUSH_SECS = 2.0  # Cloud Storage allows one write a second to an object.
JSON_FORMAT = 1
OUR_FOLDER = "tfhooks"  # In a model_dir.
RECORDS_FILE = os.path.join(OUR_FOLDER, "records.jsonl")

_passed: set[str] = set()
_once = Once()


def as_path(name: str, path: Path) -> str:
    """The argument `name` as a string that gfile understands."""
    if not isinstance(path, (str, os.PathLike)) or not os.fspath(path):
        raise ValueError(f"{name} must be a path, not {path!r}.")
    text = re.sub(r"^file://", "", os.path.expanduser(path))
    return re.sub(r"^(gs|s3|ram):/(?!/)", r"\1://", text)  # pathlib folds the two slashes.


def is_local(path: str) -> bool:
    return "://" not in path


def absolute(path: str) -> str:
    """A path that still means the same place after a change of the working directory."""
    return os.path.abspath(path) if is_local(path) else path


def exists(path: str) -> bool:
    return os.path.exists(path) if is_local(path) else tf.io.gfile.exists(path)


def is_folder(path: str) -> bool:
    return os.path.isdir(path) if is_local(path) else tf.io.gfile.isdir(path)


def names_in(folder: str) -> list[str]:
    if not is_folder(folder):
        return []
    return os.listdir(folder) if is_local(folder) else tf.io.gfile.listdir(folder)


def read_bytes(path: str) -> bytes:
    with (open if is_local(path) else tf.io.gfile.GFile)(path, "rb") as file:
        return file.read()


def is_inside(path: str, folder: str) -> bool:
    return os.path.join(absolute(path), "").startswith(os.path.join(absolute(folder), ""))


def numbered(stem: str, extension: str = "") -> Iterator[str]:
    """Names to try in turn: "log.csv", "log-2.csv", "log-3.csv" and so on."""
    yield stem + extension
    yield from (f"{stem}-{number}{extension}" for number in itertools.count(2))


def free_name(stem: str, extension: str = "") -> str:
    return next(name for name in numbered(stem, extension) if not exists(name))


def move(source: str, target: str) -> None:
    tf.io.gfile.makedirs(os.path.dirname(target))
    tf.io.gfile.rename(source, target)


@contextlib.contextmanager
def locked(file: Any) -> Iterator[None]:
    """Keeps other jobs out of an open file, where the file system has locks."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, OSError):
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX)
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
        yield


def require_writable(directory: str) -> None:
    """Makes `directory`, and raises an error that names it if no file can be written there.

    A full disk is only a warning, because there may be room later.
    """
    probe = os.path.join(directory, f".tfhooks-{uuid.uuid4().hex}")
    try:
        tf.io.gfile.makedirs(directory)
        with tf.io.gfile.GFile(probe, "wb") as file:
            file.write(b"")
        tf.io.gfile.remove(probe)
    except tf.errors.ResourceExhaustedError as error:
        _once.warn(f'There is no room in "{directory}": {error.message}.', topic=directory)
    except tf.errors.OpError as error:
        raise OSError(
            f'Cannot write to "{directory}": {error.message}. Choose a folder that this job may '
            "write to."
        ) from None


def passes(path: str, check: Callable[[], None] | None = None) -> bool:
    """Runs a check of a place for logs: by default, that it is a folder that can be written to.

    A failure raises before a job's first step. It is only a warning for a place that has passed in
    this process, so that a log that breaks in one `train` does not end the next.
    """
    try:
        check() if check else require_writable(path)
    except (OSError, ValueError, tf.errors.OpError) as error:
        if absolute(path) not in _passed:
            raise
        logger.warning("%s Training goes on.", error)
        return False
    _passed.add(absolute(path))
    return True


def sync(path: str) -> None:
    """Gets a local file onto the disk. On a gcsfuse mount, only this or closing uploads it."""
    if is_local(path) and os.path.isfile(path):
        with open(path, "ab") as file:
            os.fsync(file.fileno())


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a name to write to. A reader or a kill then finds all of the old file or the new."""
    temporary = os.path.join(os.path.dirname(path), f".tfhooks-{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        sync(temporary)
        tf.io.gfile.rename(temporary, path, overwrite=True)  # On GCS a copy, which appears whole.
    except BaseException:
        with contextlib.suppress(tf.errors.OpError):
            tf.io.gfile.remove(temporary)
        raise


def write_atomically(path: str, content: str | bytes) -> None:
    with replacing(path) as temporary, tf.io.gfile.GFile(temporary, "wb") as file:
        file.write(content)


def copy_file(source: str, target: str) -> None:
    """Within Cloud Storage the server copies, where TensorFlow would download and upload."""
    if source.startswith("gs://") and target.startswith("gs://"):
        try:
            _copy_on_server(source, target)
            return
        except Exception as error:  # The client passes on whatever its HTTP libraries raise.
            advice = 'pip install ".[gcs]"' if isinstance(error, ImportError) else error
            _once.warn(
                f"Checkpoints are copied through this machine, and not in the bucket: {advice}",
                topic="copy",
            )
    tf.io.gfile.copy(source, target, overwrite=True)


def _copy_on_server(source: str, target: str) -> None:
    from google.cloud import storage

    client = storage.Client(project=None)
    paths = (path[len("gs://") :].partition("/") for path in (source, target))
    original, copy = (client.bucket(bucket).blob(name) for bucket, _, name in paths)
    token = copy.rewrite(original)[0]
    while token is not None:  # A large object takes several calls.
        token = copy.rewrite(original, token)[0]


class DamagedFileError(ValueError):
    pass


def store_json(path: str, fields: Mapping[str, Any]) -> None:
    tf.io.gfile.makedirs(os.path.dirname(path))
    content = {"format": JSON_FORMAT, **fields}
    write_atomically(path, json.dumps(content, indent=2, allow_nan=False) + "\n")


def load_json(path: str, checks: Checks, optional: Container[str] = ()) -> dict[str, Any] | None:
    """What `store_json` wrote, or None if there is no file. `checks` has a test for each field."""
    if not exists(path):
        return None
    try:
        content = json.loads(read_bytes(path))
    except ValueError as error:
        raise DamagedFileError(f'"{path}" is damaged: it is not JSON ({error}).') from None
    version = content.get("format") if isinstance(content, dict) else None
    if type(version) is int and version > JSON_FORMAT:
        raise ValueError(
            f'"{path}" is in format {version}, and this tfhooks reads up to {JSON_FORMAT}. '
            "Upgrade tfhooks."
        )
    for name, is_valid in {"format": is_count, **checks}.items():
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            if (name in optional and name not in content) or is_valid(content[name]):
                continue
        raise DamagedFileError(f'"{path}" is damaged: it has no valid "{name}".')
    return content


def load_own_json(
    path: str, checks: Checks, optional: Container[str] = ()
) -> dict[str, Any] | None:
    """As `load_json`, for the job that owns the file. A damaged one is set aside."""
    try:
        return load_json(path, checks, optional)
    except DamagedFileError as error:
        aside = free_name(f"{path}.damaged")
        with contextlib.suppress(tf.errors.OpError):
            move(path, aside)
        logger.warning('%s It is now "%s", and the job goes on without it.', error, aside)
        return None


def is_text(value: Any) -> bool:
    return isinstance(value, str)


def is_finite(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < float("inf")


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0
