"""On a CPU or GPU: holds the update back until the step is known to be finite, or has been kept.

To run a step again takes its batch, its random numbers and the weights that its update is about to
overwrite. They are copied by ops that only a failing step runs. Random numbers inside a loop or a
conditional are not kept, nor are variables that are no weights, so a failure may not recur.
"""

from __future__ import annotations

import collections
import os
import re
from typing import Any, Dict

import numpy as np
import tensorflow.compat.v1 as tf

from tfhooks.compat.graphs import run_after
from tfhooks.diagnosis.not_finite.replay import RANDOM, can_run_again, inputs_of_known
from tfhooks.diagnosis.not_finite.step import Step, as_scalar
from tfhooks.graph.updates import is_update
from tfhooks.graph.variables import (
    VARIABLES,
    beside,
    holds,
    squared_sums,
    value_between_runs,
    value_of,
)

Values = Dict[tf.Tensor, Any]

_MOST_OF_MEMORY = 1 / 8  # The replay holds the weights three more times.
_MAKES_A_MASK = re.compile(r"Floor|Greater(Equal)?|Less(Equal)?")
_LEADS_TO_A_MASK = re.compile(rf"Add(V2)?|Cast|Mul|Sub|{_MAKES_A_MASK.pattern}")


class Gate:
    """Make it once the graph is complete, and before there is a session.

    Attributes:
        before: A scalar that is finite if the loss and `step.checked` are.
        after: One that is finite if what the update wrote is. Both overflow for values above 1e19.
        obstacle: Why no step is kept, or None.
    """

    def __init__(self, step: Step) -> None:
        self._step, self.obstacle = step, None
        losses = [] if step.loss is None else [step.loss]
        kept, variables = self._sources([*losses, *step.checked])
        weights = [op for op in variables if op in step.updates]
        if sum(map(_bytes_in, weights)) > _MOST_OF_MEMORY * _bytes_of_memory():
            self.obstacle = "a copy of the weights might not fit in memory"
        if any(each.dtype in (tf.variant, tf.resource) for each in kept):
            self.obstacle = "a part of its input cannot be copied"
        self._unstage: Values = {}
        state = (op for op in variables if op not in step.updates)
        self._state = {op.outputs[0]: value_between_runs(op) for op in state}
        self._weights = {op: value_between_runs(op) for op in step.updates}
        self._carried = {op: value_between_runs(op) for op in self._carried_between_runs()}
        with tf.control_dependencies([step.train_op]):
            self.after = _total(self._written())
        self.before = _total(step.checked, *(as_scalar(each, tf.float32) for each in losses))
        if self.obstacle is None:
            self.before = self._keep_unless_finite(self.before, kept, weights)
            for update in step.held_back:  # Last, so that a fault above leaves the step as it was.
                run_after(update, self.before.op)

    def kept(self, session: tf.Session, step_before: int) -> Values:
        """What the run that has just ended began with. Call it only if `before` was not finite.

        A variable that is no weight has its value from after that run, unless it is the step.
        """
        tensors = {**self._state, **self._unstage}
        values = dict(zip(tensors, session.run(list(tensors.values()))))
        counter = tf.train.get_global_step(session.graph)
        for copy in getattr(counter, "values", [counter]):
            if copy.op.outputs[0] in values:
                values[copy.op.outputs[0]] = np.array(step_before, holds(copy.op).as_numpy_dtype)
        return values

    def weights(self, session: tf.Session) -> dict[tf.Operation, np.ndarray]:
        return dict(zip(self._weights, session.run(list(self._weights.values()))))

    def carries_a_spoilt_value(self, session: tf.Session) -> bool:
        """Whether a sum of gradients, or other state, is not finite and may yet reach a weight."""
        values = session.run(list(self._carried.values()))
        return not all(np.isfinite(np.asarray(each, np.float64)).all() for each in values)

    def _sources(self, targets: list[tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Operation]]:
        """The tensors that a second run would compute differently, and the variables it reads."""
        step = self._step
        masks = {_mask_from(op, step) for op in step.ops if RANDOM.search(op.type) and op.outputs}

        kept: set[tf.Tensor] = set()

        def must_be_kept(tensor: tf.Tensor) -> bool:
            op = tensor.op
            if not step.is_plain(op) or op.type in VARIABLES:
                return False
            is_state = op.type == "ReadVariableOp" or is_update(op.type)
            if is_state and tensor.shape.ndims == 0:  # Such as a counter, which the step moves.
                return op.inputs[0].op not in step.updates
            return tensor in masks or tensor in step.inputs or not can_run_again(op, is_plain=True)

        def sources(tensor: tf.Tensor) -> list[tf.Tensor]:
            op = tensor.op
            if must_be_kept(tensor):
                kept.add(tensor)
                return inputs_of_known(tensor, step)
            return [*op.inputs, *(each for tie in step.ties(op) for each in tie.inputs)]

        found = step.upstream(targets, sources)
        return [t for t in found if t in kept], [t.op for t in found if t.op.type in VARIABLES]

    def _carried_between_runs(self) -> list[tf.Operation]:
        step = self._step
        sums = (op for op in step.ops if op.type.startswith("AssignAdd") and step.is_plain(op))
        variables = dict.fromkeys(op.inputs[0].op for op in sums)
        return [op for op in variables if op.type in VARIABLES and holds(op).is_floating]

    def _written(self) -> list[tf.Tensor]:
        """What the updates leave in the weights, unless it was checked before."""
        step, written = self._step, []
        for weight in step.updates:
            if step.is_assigned(weight):
                continue
            rows, handle = step.changed_rows(weight), weight.outputs[0]
            with beside(weight):
                if rows is None:
                    value = value_of(weight)
                elif weight.type == "VarHandleOp":
                    gather = tf.raw_ops.ResourceGather
                    value = gather(resource=handle, indices=rows, dtype=holds(weight))
                else:
                    value = tf.gather(handle, rows)
            written.append(value)
        return written

    def _keep_unless_finite(
        self, total: tf.Tensor, kept: list[tf.Tensor], weights: list[tf.Operation]
    ) -> tf.Tensor:
        """Returns `total`, once that is done. `tf.cond` would add an op for each tensor."""
        if_not, if_finite = tf.raw_ops.Switch(data=total, pred=tf.is_finite(total))
        failed = tf.identity(if_not)
        by_host: dict[str, Values] = collections.defaultdict(dict)
        with tf.control_dependencies([failed]):
            for tensor in [*kept, *(op.outputs[0] for op in weights)]:
                with beside(tensor.op):
                    copy = _copy(tensor.op) if tensor.op in weights else tf.identity(tensor)
                by_host[_host_of(tensor.op)][tensor] = copy
        stored = [self._store(copies, host, failed) for host, copies in by_host.items()]
        with tf.control_dependencies(stored):
            done = tf.identity(failed)
        return tf.raw_ops.Merge(inputs=[if_finite, done]).output

    def _store(self, copies: Values, host: str, failed: tf.Tensor) -> tf.Operation:
        """Each host keeps its own tensors, in place of any that nobody has fetched."""
        name = f"tfhooks_step_{failed.device}_{host}"  # Workers share their servers.
        area = {"shared_name": name}
        dtypes = [each.dtype for each in copies.values()]
        with tf.device(host):
            self._unstage.update(zip(copies, tf.raw_ops.Unstage(dtypes=dtypes, **area)))
            with tf.control_dependencies([failed]):
                emptied = tf.raw_ops.StageClear(dtypes=dtypes, **area)
            with tf.control_dependencies([emptied]):
                return tf.raw_ops.Stage(values=list(copies.values()), **area)


def _mask_from(random: tf.Operation, step: Step) -> tf.Tensor:
    """Dropout's mask, which the gradient keeps alive anyway, or else the random numbers."""
    tensor, is_a_mask = random.outputs[0], False
    while True:
        users = [op for op in tensor.consumers() if op in step.ops and op.type != "Shape"]
        op = users[0] if len(users) == 1 else None
        if op is None or not _LEADS_TO_A_MASK.fullmatch(op.type) or not step.is_plain(op):
            break
        if any(each.shape.ndims != 0 for each in op.inputs if each is not tensor):
            break
        tensor, is_a_mask = op.outputs[0], is_a_mask or bool(_MAKES_A_MASK.fullmatch(op.type))
    return tensor if is_a_mask else random.outputs[0]


def _total(tensors: list[tf.Tensor], *scalars: tf.Tensor) -> tf.Tensor:
    """Each device adds up its own, since each scalar from a parameter server is a request."""
    by_device = collections.defaultdict(list)
    for squares, _ in squared_sums(tensors):
        by_device[squares.device].append(squares)
    terms = list(scalars)
    for device, own in by_device.items():
        with tf.device(device):
            terms.append(tf.add_n(own))
    return tf.add_n(terms) if terms else tf.zeros([])


def _copy(variable: tf.Operation) -> tf.Tensor:
    """An update spares what was read from a resource variable, but not from a reference one."""
    value = value_of(variable)
    return value if variable.type == "VarHandleOp" else tf.raw_ops.DeepCopy(x=value)


def _bytes_in(variable: tf.Operation) -> int:
    return (tf.TensorShape(variable.get_attr("shape")).num_elements() or 0) * holds(variable).size


def _bytes_of_memory() -> float:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # This is Windows.
        return float("inf")


def _host_of(op: tf.Operation) -> str:
    device = tf.DeviceSpec.from_string(op.device)
    return device.replace(device_type="CPU", device_index=0).to_string()
