"""Estimator's private parts: its specs, its `model_fn` and its graph.

Estimator is imported inside each function, because it may not exist before `enable_estimator()`.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from typing import Any, Callable, ContextManager, Iterator

import tensorflow.compat.v1 as tf
from absl import flags
from tensorflow.python.util import function_utils

from tfhooks.core.patching import patched

ModelFn = Callable[..., Any]
DEFAULT_CORES = 8


def argument_names(function: Callable[..., Any]) -> tuple[str, ...]:
    return function_utils.fn_args(function)


def with_arguments_of(original: Callable[..., Any], wrapper: Any, *more: str) -> Callable[..., Any]:
    """Has Estimator pass `wrapper` the arguments that it would pass `original`, and `more`."""
    names = list(dict.fromkeys([*argument_names(original), *more]))
    functools.update_wrapper(wrapper, original, updated=())
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    wrapper.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return wrapper


def is_tpu_spec(spec: object) -> bool:
    from tensorflow_estimator.python.estimator import model_fn

    return isinstance(spec, model_fn._TPUEstimatorSpec)


def with_tpu_spec_fields(spec: Any, **changes: Any) -> Any:
    """`spec._replace` would not do, since TPUEstimatorSpec keeps its host_call on its class."""
    kind = tf.estimator.tpu.TPUEstimatorSpec
    fields = {name: value for name, value in spec._asdict().items() if name in kind._fields}
    return kind(**{**fields, **changes})


def is_training_spec(spec: Any) -> bool:
    is_spec = is_tpu_spec(spec) or isinstance(spec, tf.estimator.EstimatorSpec)
    return is_spec and spec.mode == "train" and spec.loss is not None and spec.train_op is not None


def loss_reduction() -> str:
    """How Estimator combines the losses of a `tf.distribute` strategy's replicas."""
    from tensorflow_estimator.python.estimator import estimator

    return estimator._get_loss_reduce_op_for_reporting().name.lower()


@contextlib.contextmanager
def model_fn_wrapped(estimator: Any, wrap: Callable[[ModelFn], ModelFn]) -> Iterator[None]:
    """The Estimator calls `wrap(model_fn)` in place of the `model_fn` that it was made with."""
    owner, name = model_fn_holder(estimator)
    original = getattr(owner, name)
    setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        setattr(owner, name, original)


def model_fn_holder(estimator: Any) -> tuple[Any, str]:
    """The object and the attribute that hold the `model_fn` that it was made with."""
    outer = estimator._model_fn
    if is_tpu_estimator(estimator) and inspect.isfunction(outer):
        # Its own model_fn builds the device loop, and has the user's in its closure.
        cells = dict(zip(outer.__code__.co_freevars, outer.__closure__ or ()))
        if "model_fn" in cells:
            return cells["model_fn"], "cell_contents"
    return estimator, "_model_fn"


def model_dir_moved(estimator: Any, model_dir: str) -> ContextManager[Any]:
    config = estimator.config.replace(model_dir=model_dir)
    return patched((estimator, "_model_dir", model_dir), (estimator, "_config", config))


def params_of(estimator: Any) -> Any:
    """`Estimator.params` would make a deep copy, and they may hold an embedding table."""
    return getattr(estimator, "_params", {})


def is_tpu_estimator(estimator: Any) -> bool:
    """Not by its class: some projects, such as MLPerf's, train with their own copy of that."""
    return hasattr(getattr(estimator, "_ctx", None), "_use_tpu")


def uses_tpu(estimator: Any) -> bool:
    return is_tpu_estimator(estimator) and bool(estimator._ctx._use_tpu)


def train_batch_size(estimator: Any) -> int | None:
    """The global batch size that a TPUEstimator was given. Other Estimators have none."""
    return batch_size_in(estimator, "train")


def batch_size_in(estimator: Any, mode: str) -> int | None:
    name = "_predict_batch_size" if mode == "infer" else f"_{mode}_batch_size"
    return getattr(estimator._ctx, name) if is_tpu_estimator(estimator) else None


def kept_off_the_tpu(estimator: Any) -> ContextManager[Any]:
    return patched((estimator._ctx, "_use_tpu", False))


def build_training_graph(estimator: Any, input_fn: Callable[..., Any]) -> tf.Graph:
    """The graph that `train` would build. No hook is begun and no session opened."""
    # Warm starting, the savers and the summary writers all come in with this method.
    patches: list[Any] = [
        (estimator, "_train_with_estimator_spec", lambda *_: tf.get_default_graph())
    ]
    if is_tpu_estimator(estimator):
        patches.append((estimator, "_rendezvous", {"train": None}))
    with tf.Graph().as_default(), patched(*patches), _some_tpu(estimator):
        strategy = estimator._train_distribution
        if strategy:  # Not through `_train_model`, which would start a cluster's servers.
            return estimator._actual_train_model_distributed(strategy, input_fn, [], [])
        return estimator._train_model_default(input_fn, [], [])


def build_graph(estimator: Any, input_fn: Callable[..., Any], mode: str) -> tf.Graph:
    """The graph of a TPUEstimator's `train`, `evaluate` or `predict`."""
    if mode == "train":
        return build_training_graph(estimator, input_fn)
    with tf.Graph().as_default() as graph, patched((estimator, "_rendezvous", {mode: None})):
        estimator._create_and_assert_global_step(graph)
        features, labels, _ = estimator._get_features_and_labels_from_input_fn(input_fn, mode)
        labels = labels if mode == "eval" else None
        estimator._call_model_fn(features, labels, mode, estimator.config)
    return graph


def call_input_fn(estimator: Any, input_fn: Callable[..., Any], mode: str) -> Any:
    """The features, labels and hooks of a whole batch, as on a CPU, in the default graph."""
    with kept_off_the_tpu(estimator) if is_tpu_estimator(estimator) else contextlib.nullcontext():
        return estimator._get_features_and_labels_from_input_fn(input_fn, mode)


def build_prediction_graph(
    estimator: Any, input_fn: Callable[..., Any], input_mode: str
) -> tuple[tf.Graph, Any]:
    """The graph and the spec of a prediction on one device, from the input of any mode."""
    patches: list[Any] = []
    if is_tpu_estimator(estimator):
        patches += [
            (estimator._ctx, "_use_tpu", False),
            (estimator._ctx, "_predict_batch_size", batch_size_in(estimator, input_mode)),
            (estimator, "_rendezvous", {"infer": None}),
        ]
    with tf.Graph().as_default() as graph, patched(*patches):
        estimator._create_and_assert_global_step(graph)
        features = call_input_fn(estimator, input_fn, input_mode)[0]
        return graph, estimator._call_model_fn(features, None, "infer", estimator.config)


def _some_tpu(estimator: Any) -> ContextManager[None]:
    """A stand-in for the TPU, where the config names none and this machine has none."""
    from tensorflow.python.tpu import tpu_system_metadata

    from tfhooks.compat.simulation import usual_tpu

    config = estimator.config
    if (
        not uses_tpu(estimator)
        or config.master
        or tpu_system_metadata._query_tpu_system_metadata("").num_cores
    ):
        return contextlib.nullcontext()
    return usual_tpu(config.tpu_config.num_shards or DEFAULT_CORES)


def cloud_tpu_client_class() -> Any:
    """`cloud_tpu_client.Client`. Raises ImportError if that package is not installed."""
    try:
        from cloud_tpu_client import Client
    except flags.DuplicateFlagError:
        # TensorFlow's copy of the same client is loaded, and both define the same flags.
        from tensorflow.python.tpu.client.client import Client
    return Client


def is_simulating() -> bool:
    """Whether `simulate_tpu` has put its TPU in place of the real one."""
    from tensorflow.python.tpu import tpu_system_metadata

    return tpu_system_metadata._query_tpu_system_metadata.__module__.startswith("tfhooks")


def before_train_and_evaluate(callback: Callable[[Any], None]) -> ContextManager[None]:
    """A context in which `tf.estimator.train_and_evaluate` first calls back with its Estimator."""
    from tensorflow_estimator.python.estimator import training

    real = training._TrainingExecutor.__init__

    def make(executor: Any, *args: Any, **kwargs: Any) -> None:
        real(executor, *args, **kwargs)
        callback(executor.estimator)

    return patched((training._TrainingExecutor, "__init__", make))
