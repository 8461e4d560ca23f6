"""Who asked for the checkpoint that is being saved."""

from __future__ import annotations

from typing import Any

from tfhooks.compat.calls import tensorflow_calls

ON_SCHEDULE, AT_AN_END = "on schedule", "as a session starts or ends"

_HOOKS = "tensorflow.python.training.basic_session_run_hooks"
_METHODS = [
    (ON_SCHEDULE, _HOOKS, "CheckpointSaverHook.after_run"),
    (AT_AN_END, _HOOKS, "CheckpointSaverHook.after_create_session"),
    (AT_AN_END, _HOOKS, "CheckpointSaverHook.end"),
]


def saving_hook() -> tuple[str | None, Any]:
    """Why a `CheckpointSaverHook` is saving on this thread, and that hook. Else two Nones."""
    calls = tensorflow_calls(_METHODS)
    return (calls[0][0], calls[0][1]["self"]) if calls else (None, None)


def follows_config(hook: Any, config: Any) -> bool:
    """Whether a saver's schedule is that of a `RunConfig`, which a script's own saver replaces."""
    schedule = hook._timer._every_steps, hook._timer._every_secs
    return schedule == (config.save_checkpoints_steps, config.save_checkpoints_secs)
