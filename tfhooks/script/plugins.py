"""The user's own hooks, rules and writers, which `--hook`, `--rule` and `--writer` name."""

from __future__ import annotations

import importlib.util
import os
import re
from typing import Any

from tfhooks.compat.lazy import tf
from tfhooks.script.errors import CommandError, refusing
from tfhooks.script.runner import Script

_WANTED = {
    "hook": "a SessionRunHook",
    "rule": "a tfhooks.Rule",
    "writer": "a function of (step, values)",
}


class Plugin:
    """A MODULE:NAME. The module is looked for at once, but only `make` imports it."""

    def __init__(self, kind: str, reference: str, script: Script) -> None:
        module, _, self._name = reference.rpartition(":")
        self._module = re.sub(r"\.py$", "", module).replace(os.sep, ".")
        self._kind, self._script, self._prefix = kind, script, f"--{kind} {reference}: "
        package = self._module.partition(".")[0]
        if not package or not self._name:
            raise CommandError(f"{self._prefix}give MODULE:NAME, as in my_module:make_{kind}.")
        with script.importing_beside():
            if importlib.util.find_spec(package) is None:
                raise CommandError(
                    f'{self._prefix}there is no module "{package}". Put it beside the script.'
                )

    def make(self) -> Any:
        """Call it once the script's own imports are over, since the module may share some."""
        with refusing(ImportError, prefix=self._prefix), self._script.importing_beside():
            contents = vars(importlib.import_module(self._module))
        if not callable(contents.get(self._name)):
            own = [n for n, v in contents.items() if getattr(v, "__module__", "") == self._module]
            raise CommandError(
                f"{self._prefix}the module has no such class or function. "
                f"It has: {', '.join(own) or 'none'}."
            )
        with refusing(TypeError, prefix=f"{self._prefix}it is called with no arguments, and "):
            made = contents[self._name]()
        is_hook = self._kind != "writer"
        if not (isinstance(made, tf.train.SessionRunHook) if is_hook else callable(made)):
            wanted = _WANTED[self._kind]
            raise CommandError(f"{self._prefix}calling it gives {made!r}, and not {wanted}.")
        return made
