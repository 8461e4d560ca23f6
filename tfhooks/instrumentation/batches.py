"""How many examples a step reads, from the tensors that its `model_fn` was given."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import tensorflow.compat.v1 as tf

from tfhooks.graph.ancestors import needed_by
from tfhooks.graph.batch import find_batch_size
from tfhooks.job.job import Job

_TENSORS = (tf.Tensor, tf.SparseTensor, tf.RaggedTensor)
_UNKNOWN = -(2**40)  # A count that stays below 0 when the other replicas' are added to it.


class Batch(NamedTuple):
    """The examples of one pass: a fixed `size` for all cores, or a `tensor` for each core's own."""

    size: int | None = None
    tensor: tf.Tensor | None = None


def evaluated_batch(job: Job, inputs: Any, loss: Any) -> Batch:
    """The batch of an evaluation, where the inputs that its loss reads leave no doubt about it.

    It includes the examples that only pad a batch.
    """
    with contextlib.suppress(Exception):  # A model_fn that works without tfhooks must still work.
        ops = needed_by([loss])
        # To count a batch that nothing else reads would make the evaluation read it.
        used = [each for each in inputs.values() if _first_op(each) in ops]
        if used:
            batch = find_batch(job, used, quietly=True)
            return batch if batch.tensor is None or _copies(job)[0] == 1 else Batch()
    return Batch()


def _first_op(value: Any) -> tf.Operation | None:
    return getattr(tf.nest.flatten(value, expand_composites=True)[0], "op", None)


def find_batch(job: Job, inputs: Any, *, quietly: bool = False) -> Batch:
    """Finds the batch in the features and labels, and logs where it came from or that it failed."""
    tensors = [each for each in tf.nest.flatten(inputs) if isinstance(each, _TENSORS)]
    tensors = [each for each in tensors if each.shape.ndims]
    shapes = [each.shape.as_list() for each in tensors]
    copies, unit = _copies(job)
    graph = tf.get_default_graph()
    graph_def = None if job.global_batch or graph.building_function else graph.as_graph_def()

    varying = [each for each, shape in zip(tensors, shapes) if shape[0] is None]
    found = find_batch_size(
        graph_def, [] if varying else shapes, told=job.global_batch, copies=copies
    )
    if varying:
        if not quietly:
            job.once.explain(
                "Examples are counted at each step, along the first axis of the input."
            )
        return Batch(tensor=_count(varying, found.size // copies if found else None))
    if quietly:
        return Batch(found.size if found else None)
    if not found:
        job.once.warn(
            f"examples_per_sec is left out: inputs of the shapes {shapes} do not show one batch "
            "size. Give batch_size, or --batch-size."
        )
        return Batch()
    factors = [f"{job.rank.size} ranks"] * (job.rank.size > 1) + [f"{copies} {unit}"] * (copies > 1)
    product = f" = {' x '.join([*factors, str(found.size // copies)])}" if factors else ""
    job.once.explain(f"global batch {found.size * job.rank.size}{product}, from {found.source}")
    return Batch(found.size)


def _copies(job: Job) -> tuple[int, str]:
    """How many different batches one pass reads, and who reads them."""
    if job.tpu:
        return 1 if job.tpu.has_broadcast_input else job.tpu.cores, "cores"
    return tf.distribute.get_strategy().num_replicas_in_sync, "replicas"


def _count(tensors: list[Any], nominal: int | None) -> tf.Tensor:
    """Counts the examples along the first axis, or gives `_UNKNOWN` where that is in doubt.

    It is in doubt if the tensors disagree, or if the batch seems to come second, after time.
    """
    shapes = [_shape(each) for each in tensors]
    count = shapes[0][0]
    doubts = [tf.not_equal(shape[0], count) for shape in shapes[1:]]
    if nominal and all(each.shape.as_list()[1:2] in ([None], [nominal]) for each in tensors):
        is_second = tf.reduce_all([tf.equal(shape[1], nominal) for shape in shapes])
        doubts.append(tf.logical_and(is_second, tf.not_equal(count, nominal)))
    if not doubts:
        return count
    return tf.where(tf.reduce_any(doubts), tf.constant(_UNKNOWN, tf.int64), count)


def _shape(tensor: Any) -> tf.Tensor:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.bounding_shape(out_type=tf.int64)
    return tf.shape(tensor, out_type=tf.int64)
