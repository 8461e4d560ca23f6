"""What kind of value a tensor is, and how to find one by its name."""

from __future__ import annotations

import difflib
import re
from typing import Any

import tensorflow.compat.v1 as tf

from tfhooks.graph.gradients import is_gradient
from tfhooks.graph.places import place_of

_MOST_MATCHES = 5


def is_variable(value: Any) -> bool:
    return hasattr(value, "read_value")


def is_scalar(value: Any) -> bool:
    """Whether this is a tensor or a variable that is known to hold one real number or bool."""
    is_tensor = isinstance(value, tf.Tensor) or is_variable(value)
    return is_tensor and is_real(value.dtype) and value.shape.num_elements() == 1


def is_real(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_integer or dtype.base_dtype.is_bool


def named(name: str) -> Any:
    """The variable or tensor of this name, with its ":0" or without, or None."""
    name = name if ":" in name else f"{name}:0"
    variables = {variable.name: variable for variable in _variables()}
    if name in variables:
        return variables[name]
    for full_name in (_scope() + name, name):
        try:
            return tf.get_default_graph().get_tensor_by_name(full_name)
        except (KeyError, ValueError):
            continue
    return None


def plain_name(name: str) -> str:
    """A name without the scope that TPUEstimator's loop or a strategy's replica puts before it."""
    scope = _scope()
    return name[len(scope) :] if name.startswith(scope) else name


def is_numbered(value: Any) -> bool:
    """Whether several ops asked for this name, so that TensorFlow numbered them."""
    graph, name = value.op.graph, value.op.name
    try:
        return bool(re.search(r"_\d+$", name) or graph.get_operation_by_name(f"{name}_1"))
    except KeyError:
        return False


def near_matches(name: str) -> str:
    """A sentence with the scalars whose names are most like this one, and their lines."""
    tensors = [op.outputs[0] for op in tf.get_default_graph().get_operations() if op.outputs]
    scalars: dict[str, Any] = {}
    for value in filter(is_scalar, [*_variables(), *tensors]):
        if not is_gradient(value.name):
            scalars.setdefault(plain_name(value.name.partition(":")[0]), value)
    wanted = name.partition(":")[0].lower()

    def rank(each: str) -> tuple[bool, bool, int]:
        """Puts a match in the op's own name before a match in its scope, and constants last."""
        is_own = wanted in each.lower().rpartition("/")[2]
        return not is_own, scalars[each].op.type == "Const", len(each) * is_own

    containing = sorted(
        (each for each in reversed(list(scalars)) if wanted in each.lower()), key=rank
    )
    close = difflib.get_close_matches(name.partition(":")[0], list(scalars), _MOST_MATCHES)
    near = list(dict.fromkeys(containing + close))[:_MOST_MATCHES]
    if not near:
        return "No scalar has a name like it. TensorBoard's Graphs tab shows the names."
    places = {each: place_of(scalars[each]) for each in near}
    return f"Near matches: {', '.join(f'{n} ({at})' if at else n for n, at in places.items())}."


def _variables() -> list[tf.Variable]:
    return [*tf.global_variables(), *tf.local_variables()]


def _scope() -> str:
    """The name scope around `model_fn`. Call this only after `model_fn` has returned."""
    scope = tf.get_default_graph().get_name_scope()
    return f"{scope}/" if scope else ""
