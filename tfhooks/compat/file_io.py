"""The native functions behind `tf.io.gfile`, and a way to divert what they write."""

from __future__ import annotations

import functools
import hashlib
import os
from typing import Any, Callable, ContextManager

import tensorflow.compat.v1 as tf
from tensorflow.python.lib.io import file_io

from tfhooks.core.patching import patched

# Every function of gfile ends in this module, however the script has imported it.
NATIVE = getattr(file_io, "_pywrap_file_io", None) or file_io.pywrap_tensorflow
CheckpointReader = tf.train.NewCheckpointReader.__globals__["CheckpointReader"]
_SKIPPED = ("CreateDir", "RecursivelyCreateDir", "DeleteFile", "DeleteRecursively")


def writes_diverted(applies: Callable[[str], bool], scratch: str) -> ContextManager[None]:
    """A context in which TensorFlow's file functions change no path for which `applies` holds.

    A file that has been written can be read back under its own name. Deleting does nothing.
    """
    real_open, real_records = file_io.FileIO.__init__, tf.io.TFRecordWriter.__init__
    real_exists, real_copy = NATIVE.FileExists, NATIVE.CopyFile

    def is_kept(path: Any) -> bool:
        return applies(os.fsdecode(path))

    def for_writing(path: Any) -> Any:
        name = hashlib.sha256(os.fsencode(path)).hexdigest()
        return os.fsencode(os.path.join(scratch, name)) if is_kept(path) else path

    def for_reading(path: Any) -> Any:
        return for_writing(path) if os.path.exists(for_writing(path)) else path

    def open_file(file: Any, name: Any, mode: str, *args: Any, **kwargs: Any) -> None:
        path = for_reading(name) if mode in ("r", "rb") else for_writing(name)
        real_open(file, os.fsdecode(path), mode, *args, **kwargs)

    def open_records(writer: Any, path: Any, options: Any = None) -> None:
        real_records(writer, for_writing(path), options)

    def transfer(real: Callable[..., None], source: Any, target: Any, overwrite: bool) -> None:
        move = real_copy if is_kept(source) else real
        move(for_reading(source), for_writing(target), overwrite or is_kept(target))

    def skip(real: Callable[[Any], None], path: Any) -> None:
        if not is_kept(path):
            real(path)

    return patched(
        (file_io.FileIO, "__init__", open_file),
        (tf.io.TFRecordWriter, "__init__", open_records),
        (NATIVE, "FileExists", lambda path: real_exists(for_reading(path))),
        (NATIVE, "CopyFile", functools.partial(transfer, real_copy)),
        (NATIVE, "RenameFile", functools.partial(transfer, NATIVE.RenameFile)),
        *((NATIVE, name, functools.partial(skip, getattr(NATIVE, name))) for name in _SKIPPED),
    )
