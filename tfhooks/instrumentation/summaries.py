"""Takes over v1 summaries, which cannot run on a TPU."""

from __future__ import annotations

import os
from typing import Any, Iterable

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import is_in_reach, is_outermost
from tfhooks.compat.hooks import saved_summaries
from tfhooks.files import OUR_FOLDER, absolute
from tfhooks.graph.tensors import is_scalar, plain_name
from tfhooks.host_call.builder import HostCallBuilder
from tfhooks.instrumentation.takeover import Takeover
from tfhooks.writers.base import distinct, without_console
from tfhooks.writers.tensorboard import TensorBoardWriter

# This folder is in model_dir. Each source has its own, since TensorBoard follows only one event
# file in a folder.
HISTOGRAMS_FOLDER = "tfhooks_histograms"

_CARRIED = ("ScalarSummary", "HistogramSummary")


def take_over_summaries(hooks: Iterable[Any], config: Any, takeover: Takeover) -> list[Any]:
    """Returns the hooks that remain. Off a TPU, the summaries themselves stay as they are."""
    summaries = tf.get_collection(tf.GraphKeys.SUMMARIES)
    savers = [hook for hook in hooks if _saves_from_the_loop(hook)] if takeover.on_tpu else []
    if takeover.on_tpu:
        tf.get_collection_ref(tf.GraphKeys.SUMMARIES)[:] = filter(is_outermost, summaries)
        # One that was made outside the loop, as T5's rate is, stays in the collection as on a CPU.
        summaries = [s for s in summaries if s.op.type == "ScalarSummary" or not is_outermost(s)]
    if savers:
        takeover.leave_out(
            f"Summaries are written below {config.model_dir}. The script's SummarySaverHook",
            "cannot fetch them from the TPU loop",
        )
    if config.save_summary_steps or savers:
        steps = [config.save_summary_steps, takeover.options.every_n_steps]
        _report(
            summaries, absolute(config.model_dir), min(filter(None, steps), default=100), takeover
        )
    return [hook for hook in hooks if hook not in savers]


def _report(summaries: list[tf.Tensor], model_dir: str, steps: int, takeover: Takeover) -> None:
    scalars, repeats, histograms = {}, {}, {}
    for summary in summaries:
        tag, why = _tag(summary), _obstacle(summary, takeover)
        if why:
            if takeover.on_tpu:
                takeover.leave_out(f'The summary "{tag}"', why)
            continue
        value = summary.op.inputs[1]
        if summary.op.type == "HistogramSummary":
            histograms[takeover.claim(tag, value, "summaries")] = value
        elif takeover.reports(tag, value):
            repeats[tag] = value
        else:
            scalars[takeover.claim(tag, value, "summaries")] = value

    writers, cadence = without_console(takeover.options.writers), {"every_n_steps": steps}
    events = TensorBoardWriter(os.path.join(model_dir, OUR_FOLDER))
    if takeover.on_tpu and len(distinct([*writers, events])) > len(writers):
        writers.append(events)
        takeover.report(repeats, cadence, [events])
    # Only a strategy's first replica makes summaries, and a builder needs the same from all.
    has_replicas = tf.distribute.get_strategy().num_replicas_in_sync > 1
    takeover.report(scalars, cadence, writers, sample_all=has_replicas)
    if histograms and takeover.on_tpu:
        builder = HostCallBuilder(os.path.join(model_dir, HISTOGRAMS_FOLDER), every_n_steps=steps)
        for name, value in histograms.items():
            builder.histogram(name, value)
        takeover.build(builder)


def _obstacle(summary: tf.Tensor, takeover: Takeover) -> str | None:
    if summary.op.type not in _CARRIED:
        return "is neither a scalar nor a histogram"
    if not is_in_reach(summary):
        return "is made inside a conditional, a loop or a function"
    value = summary.op.inputs[1]
    if summary.op.type == "ScalarSummary" and not is_scalar(value):
        return "has no static scalar shape"
    return takeover.obstacle(value)


def _tag(summary: tf.Tensor) -> str:
    tag = tf.get_static_value(summary.op.inputs[0]) if summary.op.type in _CARRIED else None
    if tag is None:
        return plain_name(summary.op.name)
    # A family's tags are "family/scope/name".
    family, _, rest = np.ravel(tag)[0].decode().partition("/")
    return plain_name(f"{family}/{plain_name(rest)}" if rest else family)


def _saves_from_the_loop(hook: Any) -> bool:
    is_saver = isinstance(hook, tf.train.SummarySaverHook)
    return is_saver and not all(map(is_outermost, saved_summaries(hook)))
