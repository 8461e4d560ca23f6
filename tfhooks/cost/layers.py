"""Which layer each op and each variable of a step counts towards.

Names alone mislead in two ways. TensorFlow opens a scope for one op's own helpers and gradients,
as in "dense/MatMul/ReadVariableOp". And the names of variables, and of a tape's gradients, can lack
outer scopes: Keras 2 has "dense/kernel" beside "model/dense/MatMul".
"""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from typing import Callable, Tuple

from tfhooks.core.arguments import whole_number
from tfhooks.cost.ops import Op
from tfhooks.graph.gradients import GRADIENT_SUFFIX, GRADIENTS_SCOPE, is_gradient
from tfhooks.graph.variables import VARIABLES

Scopes = Tuple[str, ...]

NO_SCOPE = "(no scope)"
FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"

_USUAL_DEPTH = 2
# TensorFlow inlines a loop's or a conditional's function as "while/body/_7/<the op's own name>".
_INLINED = re.compile(r"/(?:body|cond|then|else|branch\d+)/_\d+(?=/)")
_PLUMBING = re.compile(
    r"(while|cond|(Stateful)?PartitionedCall|replica|ConstantFolding|ArithmeticOptimizer)(_\d+)?"
    r"|TensorArray\w*"
    # Mesh TensorFlow and tensor2tensor open one of these for each device.
    r"|parallel_\d+(_\d+)?"
    # Scopes that TensorFlow's own functions open around the few ops that they make.
    r"|(random_(uniform|normal)|truncated_normal|[Ee]insum|Tensordot|moments|batchnorm|one_hot"
    r"|embedding_lookup|clip_by_value|logistic_loss)(_\d+)?"
)
# A tape names the gradient of the loop "a/while" as "gradient_tape/a/while/a/while_grad".
_TWICE = re.compile(r"^((?:/.+)?/(?:while|cond)(?:_\d+)?)\1$")
# Ops that are named after the op or the variable that they serve.
_HELPERS = re.compile(
    r"(Assign\w*|Const|Enter|Identity|IsVariableInitialized|Placeholder|ReadVariableOp|Switch"
    r"|VarHandleOp|VariableV2|VarIsInitializedOp)$"
)


def as_inlined(name: str) -> str:
    """A name from a trace, without the numbers that TensorFlow gives the functions it inlines.

    >>> as_inlined("while/body/_37/dense/MatMul")
    'while/body/_0/dense/MatMul'
    """
    return re.sub(r"/_\d+/", "/_0/", name)


def layer_of(name: str) -> Scopes:
    """The scopes around an op or a variable. A gradient's op has those of its forward op.

    >>> layer_of("gradients/encoder/while/dense/MatMul_grad/MatMul_1")
    ('encoder', 'dense')

    Mesh TensorFlow puts the scope of a gradient inside that of its forward op:

    >>> layer_of("encoder/dense/einsum/gradients/einsum_1/MatMul")
    ('encoder', 'dense')
    """
    before, *gradients = GRADIENTS_SCOPE.split(name)
    if (
        gradients
        and "gradient_tape" not in name
        and not any(map(GRADIENT_SUFFIX.search, gradients))
    ):
        before, gradients = f"{before}/", []
    if gradients:
        names = [_TWICE.sub(r"\1", GRADIENT_SUFFIX.split(part)[0]) for part in gradients]
    else:
        names = _INLINED.split(before)
    layer: Scopes = ()
    for part in names:
        scopes = tuple(s for s in part.split("/")[:-1] if s and not _PLUMBING.fullmatch(s))
        # Since TensorFlow 2.3, the ops in a loop's function repeat the scopes around the loop.
        layer = scopes if scopes[: len(layer)] == layer else layer + scopes
    return layer


def layer_name(layer: Scopes, depth: int) -> str:
    return "/".join(layer[:depth]) or NO_SCOPE


def _tied_scopes(forward: set[Op]) -> dict[Scopes, Scopes]:
    """Maps a re-entered scope such as "a_1" to the scope "a" whose weights it uses."""
    owners: dict[Scopes, set[Scopes]] = defaultdict(set)
    for op in forward:
        for weight in (source for source in op.sources() if source.type in VARIABLES):
            layer, owner = layer_of(op.name), layer_of(weight.name)
            for n in range(1, len(layer) + 1):
                owners[layer[:n]].add(owner[:n])
    originals = {scope: (*scope[:-1], re.sub(r"_\d+$", "", scope[-1])) for scope in owners}
    return {scope: base for scope, base in originals.items() if owners[scope] == {base} != {scope}}


class Places:
    """Assigns ops and variables to layers, which are the scopes that the forward pass works in."""

    def __init__(self, ops: list[Op], step: dict[Op, str]) -> None:
        self._step = step
        forward: set[Op] = set()
        for op in ops:  # An op whose result is unused is not in the step, but its gradient may be.
            # Keras's first, unused call of a layer shares only the variables with the step.
            data = (source for source in op.sources() if source.type not in VARIABLES)
            follows = op not in step and not forward.isdisjoint(data)
            if step.get(op) == FORWARD or (follows and not is_gradient(op.name)):
                forward.add(op)
        innermost = {layer_of(op.name) for op in forward if not _HELPERS.match(op.type)}
        self._layers = {layer[:n] for layer in innermost for n in range(len(layer) + 1)}
        self._by_ending: dict[Scopes, list[Scopes]] = defaultdict(list)
        for layer in self._layers:
            for n in range(1, len(layer)):
                self._by_ending[layer[n:]].append(layer)
        self._originals = _tied_scopes(forward)

    def of_op(self, op: Op) -> Scopes:
        if self._step[op] == OPTIMIZER:
            return ("(optimizer)",)
        outer = layer_of(op.forward_call.name) if op.forward_call else ()
        return self._untied(self._split(outer + layer_of(op.name))[0])

    def of_name(self, name: str) -> Scopes:
        """The layer of an op that TensorFlow added or renamed before it ran the graph."""
        return self._untied(self._split(layer_of(name))[0])

    def of_variable(self, name: str) -> Scopes:
        layer, rest = self._split(layer_of(name))
        return layer + rest

    def _untied(self, layer: Scopes) -> Scopes:
        for n in range(len(layer), 0, -1):
            layer = self._originals.get(layer[:n], layer[:n]) + layer[n:]
        return layer

    def _split(self, scopes: Scopes) -> tuple[Scopes, Scopes]:
        """Splits `scopes` into the layer that most of its first scopes name, and the rest."""
        for n in range(len(scopes), 0, -1):
            if scopes[:n] in self._layers:
                return scopes[:n], scopes[n:]
            if len(self._by_ending.get(scopes[:n], ())) == 1:
                return self._by_ending[scopes[:n]][0], scopes[n:]
        return (), scopes


def layer_namer(amounts: list[tuple[Scopes, int]], depth: int | None) -> Callable[[Scopes], str]:
    """A function from scopes to their row's name.

    With no `depth` it is 2, and more for a layer that would have over half of the amounts.
    """
    if depth is not None:
        return functools.partial(layer_name, depth=whole_number("depth", depth))
    sums: Counter[Scopes] = Counter()
    for layer, amount in amounts:
        sums.update({layer[:n]: amount for n in range(len(layer) + 1)})

    def name_of(layer: Scopes) -> str:
        depth = _USUAL_DEPTH
        while depth < len(layer) and 2 * sums[layer[:depth]] > sums[()]:
            depth += 1
        return layer_name(layer, depth)

    return name_of
