"""Evaluates traced graphs on arrays.

A value that is known on the host stays NumPy's, in full precision, until it meets an array of the
host. So a device needs no float64 for what follows from the hyperparameters.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from adamite.engines.portable.arrays import NUMPY, ArrayOps
from adamite.engines.trace import Node, Varies
from adamite.ops import Array

INPUTS = ("uniform", "load", "position", "inside")

_OPERATORS: dict[str, Callable[..., Array]] = {
    name: getattr(operator, name)
    for name in ("add", "sub", "mul", "xor", "lt", "le", "gt", "ge", "eq", "ne", "neg", "abs")
} | {
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "pow": operator.pow,
    "one_less_power": lambda base, exponent: 1 - base**exponent,
}
_NEUTRAL = {"add": 0, "mul": 1, "shl": 0, "shr": 0}
_LIMITS = {"lt": "at_least", "gt": "at_most"}
_NUMPYS = (np.generic, np.ndarray)


class _Instruction(NamedTuple):
    node: Node
    op: str
    args: tuple[int, ...]
    last_reads: list[int]  # values that nothing later needs


class Listing:
    """The operations that `roots` need. Those for which `is_given` holds are read instead."""

    def __init__(
        self, roots: Sequence[Node], is_given: Callable[[Node], bool] = lambda n: n.op in INPUTS
    ) -> None:
        found: dict[int, _Instruction] = {}
        pending = list(roots)
        while pending:
            if (node := pending.pop()).index not in found:
                op, args = ("read", ()) if is_given(node) else _fused(node)
                found[node.index] = _Instruction(node, op, tuple(x.index for x in args), [])
                pending += args
        self._instructions = [found[index] for index in sorted(found)]
        self._roots = [root.index for root in roots]
        self.given = [each.node for each in self._instructions if each.op == "read"]
        readers = {arg: each for each in self._instructions for arg in each.args}
        for arg in readers.keys() - self._roots:
            readers[arg].last_reads.append(arg)

    def run(self, xp: ArrayOps, read: Callable[[Node], Array], batch: Any = None) -> list[Array]:
        """The value of each root. A number is a NumPy scalar. `batch` has `on_matrices`."""
        values: dict[int, Array] = {}
        with np.errstate(all="ignore"):
            for node, op, args, last_reads in self._instructions:
                if op == "read":
                    values[node.index] = read(node)
                elif op == "constant":
                    values[node.index] = np.dtype(node.dtype).type(node.detail)
                elif op == "on_matrices":
                    values[node.index] = batch.on_matrices(node.detail, *(values[k] for k in args))
                else:
                    values[node.index] = _operate(xp, op, node.dtype, [values[k] for k in args])
                for index in last_reads:
                    del values[index]
        return [values[index] for index in self._roots]


def _fused(node: Node) -> tuple[str, tuple[Node, ...]]:
    """A node's operation and arguments, with pairs that arrays do better as one."""
    if node.op == "where" and node.args[0].op in _LIMITS:
        test, limit, x = node.args
        if test.args[0] is x and test.args[1] is limit and limit.varies == Varies.BY_CALL:
            return _LIMITS[test.op], (x, limit)
    if node.op == "sub" and node.args[1].op == "pow":
        one, power = node.args
        if one.op == "constant" and one.detail == 1:
            return "one_less_power", power.args
    return node.op, node.args


def is_number(x: Array) -> bool:
    return isinstance(x, np.generic)


def _positive(x: Array) -> bool:
    return bool((x > 0).all())


def _operate(xp: ArrayOps, op: str, dtype: str, args: list[Array]) -> Array:
    first, last = args[0], args[-1]
    if op == "where" and is_number(first):
        return args[1] if first else last
    if op in _NEUTRAL and is_number(last) and last == _NEUTRAL[op]:
        return first
    like = next((x for x in args if not isinstance(x, _NUMPYS)), None)
    if like is None and op in ("pow", "one_less_power"):
        power = np.power(first, last)  # `**` on a scalar can differ from it in the last bit
        return power if op == "pow" else 1 - power
    if like is None:
        return _apply(NUMPY, op, dtype, args)

    if op in ("pow", "one_less_power") and isinstance(first, _NUMPYS) and _positive(first):
        # In float32, β itself has too few digits to give 1 - β^t.
        exponent = _operate(xp, "mul", dtype, [last, np.log(first)])
        return xp.exp(exponent) if op == "pow" else -xp.expm1(exponent)
    if op == "where" and is_number(args[1]) and is_number(last):
        args[1] = xp.upload(args[1], like)  # or the result would have a default dtype
    if op in _LIMITS.values() and is_number(first):
        args[0] = xp.upload(first, like)
    for k, x in enumerate(args):
        if isinstance(x, np.ndarray):
            args[k] = xp.upload(x, like)
        elif is_number(x):
            args[k] = x.item()
    return _apply(xp, op, dtype, args)


def _apply(xp: ArrayOps, op: str, dtype: str, args: Sequence[Array]) -> Array:
    if op in _OPERATORS:
        return _OPERATORS[op](*args)
    if op in ("cast", "bitcast"):
        return getattr(xp, op)(*args, dtype)
    if op == "pair_sum":
        (x,) = args
        pairs = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
        return xp.broadcast(pairs.sum(-1, keepdims=True), pairs.shape).reshape(x.shape)
    return getattr(xp, op)(*args)
