"""Brings `tf.estimator` back on TensorFlow 2.16 and later."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import re
import sys
import types
from pathlib import Path
from typing import Any

# TensorFlow loads its v1 and v2 namespaces several times over, under names like these.
_NAMESPACE = re.compile(r"tensorflow((\._api\.v2)?(\.compat\.v[12])+)?")
_KERAS_ALIASES = ("initializers", "losses", "metrics", "optimizers")
_EMBEDDING_OPTIMIZERS = (
    "Adagrad Adam Ftrl Momentum ProximalAdagrad RMSProp StochasticGradientDescent"
)


@functools.lru_cache(maxsize=None)
def enable_estimator() -> None:
    """Makes `tf.estimator` and `tf.compat.v1.estimator` work on TensorFlow 2.16 and later.

    They come from the `tensorflow-estimator` package. As on TensorFlow 2.15, `tf.keras` and
    `tf.compat.v1.layers` are then Keras 2, from `tf-keras`; `import keras` still gives Keras 3.
    Call it before or after `import tensorflow`, as often as you like. On TensorFlow 2.15 and
    earlier it does nothing.

    It sets `TF_USE_LEGACY_KERAS=1`, which child processes inherit. `tf-keras` must have
    TensorFlow's own minor version. The profile, FLOP, Keras and debug parts of tfhooks do not need
    this call.

    Raises:
        ImportError: `tensorflow-estimator` 2.15 or `tf-keras` is not installed.
        RuntimeError: The program has already imported Keras 3 as `tensorflow.keras`.

    Example:
        tfhooks.compat.enable_estimator()
        estimator = tf.estimator.Estimator(model_fn)
    """
    import tensorflow as tf

    release = tuple(int(number) for number in tf.__version__.split(".")[:2])
    if release < (2, 16):
        return
    estimator_folder, keras_folder = _find_packages(release)
    _require_keras_not_imported()
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    for version in ("v1", "v2"):
        importlib.import_module(f"tensorflow.compat.{version}")
    for name in list(filter(_NAMESPACE.fullmatch, sys.modules)):
        version = "v1" if name.endswith("v1") else "v2"
        _use_keras_2(sys.modules[name], version, keras_folder)
        _add_estimator(sys.modules[name], version, estimator_folder)
    _restore_removed_modules()


def attach_estimator() -> None:
    """TensorFlow 1.15 has no `tf.estimator` if `tensorflow_estimator` was imported before it."""
    import tensorflow.compat.v1 as tf

    if not hasattr(tf, "estimator"):
        tf.estimator = importlib.import_module("tensorflow_estimator").estimator


def _find_packages(release: tuple[int, ...]) -> tuple[Path, Path]:
    requirements = {
        "tensorflow_estimator": "tensorflow-estimator==2.15.*",
        "tf_keras": "tf-keras=={}.{}.*".format(*release),
    }
    folders, missing = [], []
    for package, requirement in requirements.items():
        spec = importlib.util.find_spec(package)
        if spec and spec.origin:
            folders.append(Path(spec.origin).parent)
        else:
            missing.append(f'"{requirement}"')
    if missing:
        raise ImportError(
            "TensorFlow {}.{} has no tf.estimator of its own. To bring it back, run: "
            "pip install {}".format(*release, " ".join(missing))
        )
    return folders[0], folders[1]


def _require_keras_not_imported() -> None:
    keras = sys.modules.get("tensorflow.keras")
    if keras and "_tf_keras" in Path(keras.__file__ or "").parts:
        raise RuntimeError(
            "It is too late for enable_estimator(): tensorflow.keras has been imported as Keras 3, "
            "which does not work in an Estimator. Call enable_estimator() above that import, or "
            "set TF_USE_LEGACY_KERAS=1 before Python starts."
        )


def _use_keras_2(namespace: Any, version: str, folder: Path) -> None:
    """Gives a namespace what it would have had if TF_USE_LEGACY_KERAS had been set all along."""
    from tensorflow.python.util.lazy_loader import KerasLazyLoader

    def load(name: str, submodule: str | None = None) -> Any:
        return KerasLazyLoader({}, mode=version, submodule=submodule, name=name)

    api = folder / "api" / f"_{version}"
    _search_first(namespace, api)
    namespace.keras = load("keras")
    if version == "v1":
        _search_first(namespace, api / "keras" / "__internal__" / "legacy")
        namespace.layers = load("layers", "__internal__.legacy.layers")
        namespace.nn.rnn_cell = load("rnn_cell", "__internal__.legacy.rnn_cell")
    else:
        for alias in _KERAS_ALIASES:
            setattr(namespace, alias, load(alias, alias))


def _add_estimator(namespace: Any, version: str, folder: Path) -> None:
    from tensorflow.python.util.lazy_loader import LazyLoader

    _search_first(namespace, folder / "python" / "estimator" / "api" / f"_{version}")
    module = f"tensorflow_estimator.python.estimator.api._{version}.estimator"
    namespace.estimator = LazyLoader("estimator", vars(namespace), module)


def _search_first(package: Any, folder: Path) -> None:
    """Lets `import package.name` find what is in `folder`."""
    package.__path__ = [str(folder), *package.__path__]


def _restore_removed_modules() -> None:
    """Adds stand-ins for the private modules that `tensorflow-estimator` 2.15 still imports."""
    from tensorflow.python.util import tf_export

    from tfhooks.compat.session import IdleHook

    if not hasattr(tf_export, "ESTIMATOR_API_NAME"):
        tf_export.ESTIMATOR_API_NAME = "estimator"
        for table, suffix in [(tf_export.API_ATTRS, ""), (tf_export.API_ATTRS_V1, "_v1")]:
            table["estimator"] = tf_export._Attributes(
                f"_estimator_api_names{suffix}", f"_estimator_api_constants{suffix}"
            )
    _add_module(
        "distribute.estimator_training",
        init_run_config=_init_run_config,
        should_run_distribute_coordinator=lambda config: False,
    )
    _add_module(
        "tpu.session_support",
        # TPUEstimator asks for these two by default, to save a checkpoint before maintenance.
        GracefulShutdownHook=lambda **_: IdleHook(),
        ResetComputation=object,
        ShutdownAllWorkers=_removed("TF_TPU_GRACEFUL_SHUTDOWN_MODE"),
        ShutdownLameWorkers=_removed("TF_TPU_GRACEFUL_SHUTDOWN_MODE"),
        start_worker_watchdog=_removed("TF_TPU_WATCHDOG_TIMEOUT"),
    )
    classes = [f"{optimizer}Parameters" for optimizer in _EMBEDDING_OPTIMIZERS.split()]
    classes += ["FeatureConfig", "TableConfig", "TPUEmbedding"]
    _add_module("tpu.tpu_embedding", **dict.fromkeys(classes, _removed("TPU embeddings")))
    _add_module("tpu.tpu_embedding_gradient")


def _add_module(path: str, **contents: Any) -> None:
    name = f"tensorflow.python.{path}"
    if name in sys.modules or importlib.util.find_spec(name):
        return
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(contents)
    package, _, attribute = name.rpartition(".")
    setattr(importlib.import_module(package), attribute, module)


def _removed(feature: str) -> type:
    class Removed:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise _gone(feature)

    return Removed


def _gone(feature: str) -> NotImplementedError:
    import tensorflow as tf

    return NotImplementedError(
        f"TensorFlow {tf.__version__} has lost the code that Estimator needs for {feature}. "
        "Do without, or use TensorFlow 2.15."
    )


def _init_run_config(config: Any, tf_config: dict[str, Any]) -> None:
    """Finishes a `RunConfig` that has a distribution strategy, which must stay on one machine."""
    jobs = tf_config.get("cluster") or {}
    if config._experimental_distribute:
        raise _gone("experimental_distribute")
    if config._train_distribute and jobs and "master" not in jobs:
        raise _gone("train_distribute across the machines of TF_CONFIG")
    config._distribute_coordinator_mode = None
    config._init_distributed_setting_from_environment_var(tf_config)
    config._maybe_overwrite_session_config_for_distributed_training()


def tensorflow_version() -> str:
    import tensorflow as tf

    return tf.__version__
