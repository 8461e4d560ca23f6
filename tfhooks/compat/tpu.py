"""The private parts of a TPUEstimator and of the hooks that it puts in a session."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.tpu import preempted_hook

from tfhooks.compat.calls import TRAIN
from tfhooks.compat.estimator import is_tpu_estimator


class Tpu(NamedTuple):
    cores: int
    has_broadcast_input: bool  # Every core reads the same batch.
    host_gets_one_core: bool  # A host_call is handed only the first core's tensors.
    host_call_every_n_steps: int


def tpu_and_batch(estimator: Any, mode: str) -> tuple[Tpu | None, int | None]:
    """The TPU on which this mode runs, and the global batch that a TPUEstimator was given."""
    if not is_tpu_estimator(estimator):
        return None, None
    with estimator._ctx.with_mode(mode) as context:
        if context._is_running_on_cpu(is_export_mode=False):
            return None, context.global_batch_size
        config, inputs = context.config.tpu_config, tf.estimator.tpu.InputPipelineConfig
        is_broadcast = config.per_host_input_for_training is inputs.BROADCAST
        # Despite its name, this also slices a training's BROADCAST input.
        is_sliced = config.eval_training_input_configuration is inputs.SLICED
        every = config.experimental_host_call_every_n_steps if mode == TRAIN else 1
        tpu = Tpu(context.num_replicas, is_broadcast and not is_sliced, is_broadcast, every)
        return tpu, context.global_batch_size


def loop_length_variable() -> tf.Variable | None:
    """The variable of the default graph that says how many steps the next loop takes."""
    return next(iter(tf.get_collection("tpu_estimator_iterations_per_loop")), None)


def is_feed_hook(hook: Any) -> bool:
    """Whether it starts and shuts down the TPU, and runs the infeed and outfeed threads."""
    return hasattr(hook, "_run_infeed_loop_on_coordinator")


def is_preemption_poller(hook: Any) -> bool:
    return isinstance(hook, preempted_hook.CloudTPUPreemptedHook)


def disable_preemption_poller(hooks: Sequence[Any]) -> None:
    """TPUEstimator's poller answers a preemption with `os._exit(1)`, and flushes nothing."""
    for hook in filter(is_preemption_poller, hooks):
        hook.after_create_session = hook.end = lambda *args, **kwargs: None


def disable_ctrl_c_reset(hooks: Sequence[Any]) -> None:
    """TPUEstimator gives SIGINT its default action before each loop, which flushes nothing."""
    for hook in hooks:
        if hasattr(hook, "_signal_fn"):
            hook.before_run = lambda run_context: None


def add_to_feeds(
    hooks: Sequence[Any], infeed: Callable[..., Any], outfeed: Callable[..., Any]
) -> bool:
    """Has the infeed and outfeed threads also fetch what these functions make of their ops.

    The outfeed thread makes a run for each step. Returns whether the infeed thread does too, as
    it may instead make one for each loop.
    """
    [hook] = filter(is_feed_hook, hooks)
    hook._enqueue_ops = [hook._enqueue_ops, infeed(tf.nest.flatten(hook._enqueue_ops))]
    hook._dequeue_ops = [hook._dequeue_ops, outfeed(tf.nest.flatten(hook._dequeue_ops))]
    return hook._run_infeed_loop_on_coordinator
