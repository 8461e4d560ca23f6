"""The batches that an Estimator's step is counted for, also where their lengths vary."""

from __future__ import annotations

import threading
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from tfhooks.compat.estimator import (
    ModelFn,
    batch_size_in,
    build_prediction_graph,
    build_training_graph,
    call_input_fn,
    model_fn_wrapped,
    with_arguments_of,
)
from tfhooks.cost.inputs import READERS, with_batch_size, with_shapes
from tfhooks.cost.ops import Op, is_known, product
from tfhooks.graph.batch import find_batch_size

_READING_SECS = 60
_NOTHING_DROPPED = (
    "Where the model drops entries by their values, as in removing padding, it is taken to keep "
    "all of them."
)


class SizeError(ValueError):
    """A batch size or a length was asked for that cannot be applied to this graph."""


class Sizes(NamedTuple):
    """What a user asked for. Real batches are read only if nothing else gives their sizes."""

    batch_size: int | None
    length: int | None
    batches_to_read: int


class Batch(NamedTuple):
    """What the graph is walked with.

    Attributes:
        size: The examples of all cores together, if that is known.
        fill: Completes the shapes of an input op.
        shapes: Those of the features and labels, if this batch was really read.
    """

    size: int | None
    fill: Callable[[Op], None]
    shapes: tuple[tuple[int, ...], ...] = ()


class Input:
    """An Estimator's `input_fn` for a `mode`. Build a graph with it, then ask for its batches."""

    def __init__(self, estimator: Any, input_fn: Callable[..., Any], mode: str) -> None:
        self.mode, self.told = mode, batch_size_in(estimator, mode)
        self._estimator, self._input_fn = estimator, input_fn
        self._given: list[Any] = []  # The features and labels that the model_fn got.

    def training_graph(self) -> tf.Graph:
        with model_fn_wrapped(self._estimator, self._noting):
            return build_training_graph(self._estimator, self._input_fn)

    def prediction_graph(self) -> tuple[tf.Graph, Any]:
        """The graph and its predictions."""
        with model_fn_wrapped(self._estimator, self._noting):
            graph, spec = build_prediction_graph(self._estimator, self._input_fn, self.mode)
        return graph, spec.predictions

    def batches(
        self, graph: tf.GraphDef, sizes: Sizes, usual_size: int | None = None
    ) -> tuple[list[Batch], list[str]]:
        """The batches to count, and what a report must say about them.

        They have the graph's own batch size. Where it leaves that open and nothing is read, they
        have that of `sizes`, or else the `usual_size`.
        """
        used = [i for i, each in enumerate(self._given) if _has_axes(each) and each.consumers()]
        shapes = [self._given[i].shape.as_list() for i in used if self._given[i].shape.ndims]
        lacks_ranks = len(shapes) < len(used)
        is_open = lacks_ranks or any(shape[0] is None for shape in shapes)
        found = find_batch_size(graph, [] if is_open else shapes, told=self.told)
        size = found.size if found else (sizes.batch_size or usual_size) if is_open else None
        has_lengths = any(None in shape[1:] for shape in shapes)
        # The first axis may be time, if the batch size is on the second.
        lacks_first = any(s[0] is None and (not size or s[1:2] == [size]) for s in shapes)
        batches, notes = [Batch(size, with_batch_size(graph, size))], []
        on_dropping = [_NOTHING_DROPPED] * any(node.op == "Where" for node in graph.node)

        if sizes.length:
            if not has_lengths:
                raise SizeError(
                    f"A length of {sizes.length:,} cannot be applied, because the inputs "
                    f"{_listed(shapes)} have no unknown axis after the first. Set it with the "
                    "script's own arguments."
                )
            if not size:
                raise SizeError("The input shows no batch size, so give that as well as a length.")
            batches = [Batch(size, _keeping_all(with_batch_size(graph, size, sizes.length)))]
            note = (
                f"Each unknown axis of the inputs but the first is {sizes.length:,} long, as given."
            )
            notes = [note, *on_dropping]
        elif has_lengths or lacks_first or lacks_ranks:
            advice = "Give a length and a batch size." if has_lengths else "Give it static shapes."
            notes = [f"The input's sizes vary. {advice}"]
            try:
                if sizes.batches_to_read:
                    batches, notes = self._real(graph, used, sizes.batches_to_read), on_dropping
            except Exception as error:
                notes = [
                    f"The input's sizes vary, and reading it raised {summary_of(error)}. {advice}"
                ]
        if sizes.batch_size and not all(batch.size for batch in batches):
            raise SizeError(
                f"The inputs {_listed(shapes)} show no one batch size, so their cost cannot be "
                f"scaled to {sizes.batch_size:,}. Set it with the script's own arguments."
            )
        return batches, notes

    def _noting(self, model_fn: ModelFn) -> ModelFn:
        def noted(**arguments: Any) -> Any:
            self._given = tf.nest.flatten([arguments["features"], arguments.get("labels")])
            return model_fn(**arguments)

        return with_arguments_of(model_fn, noted)

    def _real(self, graph: tf.GraphDef, used: list[int], most: int) -> list[Batch]:
        """The input is built again in a graph of its own, so that no weight is allocated."""
        with tf.Graph().as_default() as own_graph:
            tf.train.get_or_create_global_step()
            *given, hooks = call_input_fn(self._estimator, self._input_fn, self.mode)
            inputs = tf.nest.flatten(given)
            readers = [op for op in own_graph.get_operations() if READERS.match(op.type)]
            fetches = (
                tuple(tf.shape(inputs[i]) for i in used),
                {op.name: list(map(tf.shape, op.outputs)) for op in readers},
            )
        batches: list[Batch] = []
        distinct: dict[Any, Batch] = {}
        for fetched in _read(own_graph, fetches, hooks, most):
            of_inputs, of_readers = tf.nest.map_structure(lambda s: tuple(s.tolist()), fetched)
            shapes = tuple(shape for shape in of_inputs if shape)
            if shapes not in distinct:
                found = find_batch_size(graph, shapes, told=self.told)
                fill = _keeping_all(with_shapes(of_readers))
                distinct[shapes] = Batch(found.size if found else None, fill, shapes)
            batches.append(distinct[shapes])
        return batches


def _keeping_all(fill_inputs: Callable[[Op], None]) -> Callable[[Op], None]:
    """Which entries a `Where` picks can depend on the weights, so the most is assumed."""

    def fill(op: Op) -> None:
        fill_inputs(op)
        mask: Any = op.type == "Where" and op.inputs[0].shape
        if mask and is_known(mask):
            op.outputs[0].shape = (product(mask), len(mask))

    return fill


def describe(batch: Batch) -> str:
    return _listed(batch.shapes)


def summary_of(error: Exception) -> str:
    # A session raises an op's error again, with a traceback in front of its message.
    while isinstance(error, tf.errors.OpError) and type(error.__context__) is type(error):
        error = error.__context__
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__} ({first_line})"


def _listed(shapes: Iterable[Sequence[int | None]]) -> str:
    return ", ".join(dict.fromkeys(str(list(shape)).replace("None", "?") for shape in shapes))


def _has_axes(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.shape.ndims != 0


def _read(graph: tf.Graph, fetches: Any, hooks: list[Any], most: int) -> list[Any]:
    """The results of up to `most` runs: as many as come before an error, or in the time limit."""
    results: list[Any] = []
    errors: list[Exception] = []

    def run() -> None:
        creator = tf.train.ChiefSessionCreator(config=tf.ConfigProto(device_count={"GPU": 0}))
        try:
            with graph.as_default(), tf.train.MonitoredSession(creator, hooks, 1) as session:
                while len(results) < most:
                    results.append(session.run(fetches))
        except Exception as error:
            errors.append(error)

    # A session's own timeout would not end a generator that blocks.
    thread = threading.Thread(target=run, name="tfhooks-input", daemon=True)
    thread.start()
    thread.join(_READING_SECS)
    if results:
        return list(results)
    if thread.is_alive():
        raise TimeoutError(f"no batch came within {_READING_SECS} s")
    raise errors[0] if errors else EOFError("it has no batch")
