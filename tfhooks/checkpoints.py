"""What is in a job's checkpoints, and whether they can be trusted."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from typing import Any, Collection, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.core.log import logger
from tfhooks.files import read_bytes, write_atomically

# These errors mean damage. Others may be an outage of the file system, which passes.
_DAMAGE = (tf.errors.DataLossError, tf.errors.NotFoundError, tf.errors.OutOfRangeError, IndexError)
# TensorFlow 2's reader drops the codes of most errors, so their messages are searched too.
_DAMAGE_IN_WORDS = re.compile(
    r"(?i)sstable|checksum|corrupt|truncated|bad block|(less|fewer) bytes"
)


def checkpoint_step(estimator: Any) -> int:
    """The latest checkpoint's step, or 0 if there is none."""
    checkpoint = tf.train.latest_checkpoint(estimator.model_dir)
    if checkpoint is None:
        return 0
    reader = tf.train.NewCheckpointReader(checkpoint)
    if reader.has_tensor("global_step"):
        return int(reader.get_tensor("global_step"))
    return step_in_name(checkpoint) or 0  # An object-based checkpoint has other keys.


def checkpoints_in(folder: str | None) -> dict[int, str]:
    """The checkpoints that a folder's `checkpoint` file lists, by the steps in their names."""
    state = folder and tf.train.get_checkpoint_state(folder)
    paths = state.all_model_checkpoint_paths if state else []
    return {step: path for path in paths for step in [step_in_name(path)] if step is not None}


def step_in_name(checkpoint: str) -> int | None:
    match = re.search(r"-(\d+)$", checkpoint)
    return int(match[1]) if match else None


def step_within(checkpoint: str) -> int | None:
    """Asynchronous workers go on during a save, so its step may be past the one in its name."""
    named = step_in_name(checkpoint)
    if named is None:
        return None
    with contextlib.suppress(tf.errors.OpError, IndexError):  # It is damaged, or has other keys.
        return max(int(tf.train.NewCheckpointReader(checkpoint).get_tensor("global_step")), named)
    return named


def fingerprint(checkpoint: str) -> str | None:
    """A hash that tells weights apart. A checkpoint's index has a checksum of each tensor."""
    try:
        return hashlib.sha256(read_bytes(f"{checkpoint}.index")).hexdigest()[:16]
    except (OSError, tf.errors.OpError):
        return None


def non_finite_variable(checkpoint: str, ignored: Collection[str] = ()) -> str | None:
    for name, dtype, value in _tensors(checkpoint):
        if dtype.is_floating and name not in ignored and not np.isfinite(value).all():
            return name
    return None


def sound_checkpoint_before(
    folder: str | None, step: int, ignored: Collection[str] = ()
) -> str | None:
    """The newest one from before this step whose variables are finite."""
    for saved, path in sorted(checkpoints_in(folder).items(), reverse=True):
        with contextlib.suppress(tf.errors.OpError, IndexError):  # It is damaged or gone.
            if saved < step and non_finite_variable(path, ignored) is None:
                return path
    return None


def skip_damaged_checkpoints(folder: str) -> None:
    """If the latest checkpoint is damaged, points at the whole one before it. Deletes nothing."""
    state = tf.train.get_checkpoint_state(folder)
    if state is None:
        return
    # After a user's roll-back, the file also lists checkpoints that are later than its latest.
    paths = [*state.all_model_checkpoint_paths, state.model_checkpoint_path]
    del paths[paths.index(state.model_checkpoint_path) + 1 :]
    damaged = {}
    while paths:
        damage = _damage_of(paths[-1])
        if damage is None:
            break
        damaged[paths.pop()] = damage
    if not paths and any(tf.io.gfile.glob(f"{path}.*") for path in damaged):
        path, damage = next(iter(damaged.items()))
        raise ValueError(
            f'The checkpoint "{path}" is damaged ({damage}), and no earlier one is whole. Restore '
            f'it from a copy or, to start afresh, move "{folder}" away.'
        )
    if paths and damaged:
        for path, damage in damaged.items():
            logger.warning(
                'The checkpoint "%s" is damaged, as after a preemption (%s). The job goes on from '
                '"%s".',
                *(path, damage, paths[-1]),
            )
        names = [os.path.relpath(p, folder) if p.startswith(folder) else p for p in paths]
        point_at(folder, names)


def point_at(folder: str, names: list[str]) -> None:
    """Writes the `checkpoint` file, where `tf.train.latest_checkpoint` finds the last of these."""
    state = tf.train.generate_checkpoint_state_proto(os.path.abspath(os.sep), names[-1], names)
    write_atomically(os.path.join(folder, "checkpoint"), str(state))


def _damage_of(checkpoint: str) -> str | None:
    try:
        for _ in _tensors(checkpoint):  # Reading a tensor verifies its checksum.
            pass
    except (tf.errors.OpError, IndexError) as error:
        if not isinstance(error, _DAMAGE) and not _DAMAGE_IN_WORDS.search(str(error)):
            raise
        return str(getattr(error, "message", error)).strip().partition("\n")[0]
    return None


def _tensors(checkpoint: str) -> Iterator[tuple[str, tf.DType, Any]]:
    reader = tf.train.NewCheckpointReader(checkpoint)
    for name, dtype in sorted(reader.get_variable_to_dtype_map().items()):
        if dtype not in (tf.variant, tf.resource):
            yield name, dtype, reader.get_tensor(name)
