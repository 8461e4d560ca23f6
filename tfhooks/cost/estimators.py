"""The FLOPs of an Estimator's training step, or of its prediction."""

from __future__ import annotations

import statistics
from typing import Any, Callable, Collection

import tensorflow.compat.v1 as tf

from tfhooks.compat.calls import TRAIN
from tfhooks.core.arguments import whole_number
from tfhooks.cost.batches import Input, Sizes, describe, summary_of
from tfhooks.cost.count import count_step, op_names
from tfhooks.cost.inputs import entries
from tfhooks.cost.report import FlopReport, mean_of
from tfhooks.cost.rules import is_product_type


def count_estimator_flops(
    estimator: Any,
    input_fn: Callable[..., Any],
    *,
    batch_size: int | None = None,
    length: int | None = None,
    inference: bool = False,
    read_batches: int = 0,
) -> FlopReport:
    """Counts the FLOPs of an Estimator's training step. Nothing is trained or written.

    A `TPUEstimator` is counted for the TPU that its config names, or else for `num_shards` cores,
    or 8.

    Args:
        estimator: An `Estimator` or a `TPUEstimator`.
        input_fn: What you would pass to `train`.
        batch_size: The global batch size to count for. By default, that of the input.
        length: The size of each unknown axis of the inputs but the first.
        inference: Count the predictions for one example, or for `batch_size`.
        read_batches: Where the input's sizes vary, read this many batches and give their mean.
            An `input_fn` that takes from a shared iterator loses those, so the default is none.

    Returns:
        The same report as `count_flops`. Its `notes` say where the sizes came from.

    Example:
        print(tfhooks.count_estimator_flops(estimator, train_input_fn))
    """
    if not isinstance(estimator, tf.estimator.Estimator):
        raise TypeError(f"estimator must be an Estimator, not a {type(estimator).__name__}.")
    batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
    length = None if length is None else whole_number("length", length)
    read_batches = read_batches and whole_number("read_batches", read_batches)
    count = count_inference if inference else count_training
    return count(Input(estimator, input_fn, TRAIN), Sizes(batch_size, length, read_batches))


def count_training(source: Input, sizes: Sizes) -> FlopReport:
    return _count(source, source.training_graph(), sizes, "one training step")


def count_inference(source: Input, sizes: Sizes) -> FlopReport:
    """Where the predictions cannot be counted, a training's forward pass stands in for them."""
    try:
        graph, predictions = source.prediction_graph()
    except Exception as error:
        if source.mode != TRAIN:
            raise
        report, problem = None, f"Building the predictions raised {summary_of(error)}"
    else:
        fetches = op_names(predictions)
        report = _count(source, graph, sizes, "the predictions", fetches, inference=True)
        missing = _missing_products(report)
        if not missing or source.mode != TRAIN:
            return report
        problem = f"The predictions have a product that cannot be counted ({missing[0]})"
    graph = source.training_graph()
    forward = _count(source, graph, sizes, "training's forward pass", inference=True)
    if report and _missing_products(forward):
        return report
    forward.notes.append(f"{problem}, so this count has training's loss and dropout.")
    return forward


def _missing_products(report: FlopReport) -> list[str]:
    return [op.reason for op in report.uncounted if is_product_type(op.type)]


def _count(
    source: Input,
    graph: tf.Graph,
    sizes: Sizes,
    what: str,
    fetches: Collection[str] | None = None,
    *,
    inference: bool = False,
) -> FlopReport:
    """Another batch size is reached by scaling, since a `model_fn` may have its own built in."""
    graph_def = graph.as_graph_def(add_shapes=True)
    batches, notes = source.batches(graph_def, sizes, usual_size=1 if inference else None)
    own = statistics.mean(b.size or 0 for b in batches) if all(b.size for b in batches) else 0
    wanted = own and (sizes.batch_size or (1 if inference else own))
    # The prediction's own graph may have gradients, as for a saliency map, and those count.
    how: Any = {"scale": wanted / own if own else 1, "only_forward": inference and not fetches}
    reports = {
        shapes: count_step(graph, graph_def, batch.fill, fetches, batch_size=batch.size, **how)[0]
        for shapes, batch in {batch.shapes: batch for batch in batches}.items()
    }
    report = mean_of([reports[batch.shapes] for batch in batches])

    report.batch_size = round(wanted) or None
    examples = {0: "one batch, whose size the inputs do not show", 1: "one example"}.get(
        round(wanted), f"{round(wanted):,} examples"
    )
    scaled = f", scaled from the input's {'mean ' * (len(reports) > 1)}batch of {round(own):,}" * (
        wanted != own
    )
    report.notes = [f"These are the FLOPs of {what} for {examples}{scaled}."]
    if batches[0].shapes:
        ordered = sorted(batches, key=lambda batch: entries(batch.shapes))
        span = " to ".join(dict.fromkeys(map(describe, [ordered[0], ordered[-1]])))
        report.notes.append(
            f"They are the mean of the first {len(batches)} real batches, with the shapes {span}."
        )
    report.notes += notes
    return report
