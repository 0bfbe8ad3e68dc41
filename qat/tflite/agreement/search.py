"""Scales near the wanted ones at which the runtimes agree on an int8 node, or an int16 table.

Layers with a weight scale for each channel are aligned as their weights are rounded. Every other
node is settled here, mostly by a move of its output's scale.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from qat.numerics.multipliers import EXCESS, neighbours
from qat.numerics.scales import QuantParams
from qat.tflite import ops
from qat.tflite.agreement.proofs import SUMS_PRODUCTS, Blank, blanks, obstacle, probe
from qat.tflite.graph import Node, Operator
from qat.tflite.ops.pointwise import Knotted
from qat.tflite.ops.weighted import multipliers
from qat.tflite.target import Target

_RESCALES_A_SUM = ops.BatchMatMul, ops.Mean, *SUMS_PRODUCTS
_FREE_WIDENING = 1.125  # one decibel of an output's rounding noise
_LEAST_DENOMINATOR = 64  # from which odd numbers lie near enough to each other
_FREE_NARROWING = 1 - 2**-9  # clips half a step


class Settled(NamedTuple):
    inputs: tuple[QuantParams | None, ...]  # a constant keeps its integers at its new scale
    output: QuantParams


def settle(node: Node, may_move_output: bool) -> Settled | None:
    """None if no scales near the node's keep its target's promise."""
    operator, scales = node.operator, tuple(tensor.quantization for tensor in node.inputs)
    is_searched = (
        (node.output.dtype == "int8" or isinstance(operator, (Knotted, ops.BatchMatMul)))
        and node.inputs[0].dtype != "float32"
        and (operator.elementwise or isinstance(operator, _RESCALES_A_SUM))
        and all(q is None or len(q.scales) == 1 for q in scales)
    )
    if not (is_searched and node.target.other_runtimes):
        return Settled(scales, node.output.q)
    ends = blanks(operator, [*node.inputs, node.output])
    return _settle(operator, ends, node.target, may_move_output)


@functools.lru_cache(maxsize=4096)
def _settle(
    operator: Operator, ends: tuple[Blank, ...], target: Target, may_move_output: bool
) -> Settled | None:
    node = probe(operator, target, ends)
    wanted = Settled(tuple(t.quantization for t in node.inputs), node.output.q)

    def holds(runtimes: Sequence[Target], choice: Settled) -> bool:
        each = zip(ends, (*choice.inputs, choice.output), strict=True)
        moved = probe(operator, target, [end._replace(quantization=q) for end, q in each])
        return not any(obstacle(moved, runtime) for runtime in runtimes)

    def is_free(choice: Settled) -> bool:
        if choice.output == wanted.output:
            return True
        return may_move_output and choice.output.scale <= _FREE_WIDENING * wanted.output.scale

    def choices() -> Iterator[Settled]:
        yield wanted
        yield from _nearby(node, wanted)

    # No scale reconciles an int16 table with a kernel of another kind.
    hoped = target.other_runtimes if node.output.dtype == "int8" else target.exact_on
    able = [runtime for runtime in hoped if not runtime.missing(node.kernel)]
    if found := next((c for c in filter(is_free, choices()) if holds(able, c)), None):
        return found
    return next((c for c in choices() if holds(target.exact_on, c)), None)


def _nearby(node: Node, wanted: Settled) -> Iterator[Settled]:
    operator, output = node.operator, wanted.output

    def with_output(factor: float) -> Settled:
        return wanted._replace(output=_times(output, factor))

    def with_input(position: int, factor: float) -> Settled:
        inputs = list(wanted.inputs)
        inputs[position] = _times(node.inputs[position].q, factor)
        return wanted._replace(inputs=tuple(inputs))

    if output.bits == 16:  # of a table's scales, a tenth or more serve
        yield from (with_output(1 + step * 2**-14) for step in range(1, 200))
    elif isinstance(operator, ops.Add):  # about half of all scales serve
        yield from (with_output(1 + step * 2**-17) for step in range(1, 48))
    elif isinstance(operator, ops.Logistic):  # its output is fixed
        yield from (with_input(0, 1 + step * 2**-12) for step in range(1, 7))
    elif isinstance(operator, (ops.Mul, ops.BatchMatMul, *SUMS_PRODUCTS)):
        for position, tensor in enumerate(node.inputs if isinstance(operator, ops.Mul) else ()):
            if tensor.data is not None:
                steps = (sign * step for step in range(1, 17) for sign in (1, -1))
                yield from (with_input(position, 1 + step * 2**-13) for step in steps)
        yield from (with_output(1 + step * 2**-15) for step in (1, 2))
        yield from map(with_output, _aligning_factors(node))
        yield from (with_output(1 + step * 2**-12) for step in range(1, 7))
    elif not isinstance(operator, ops.Quantize):
        yield from (with_output(1 + step * 2**-12) for step in range(1, 7))
        if type(operator) is ops.Mean:
            yield from map(with_output, _factors_with_no_tie(node))


def _factors_with_no_tie(node: Node) -> Iterator[float]:
    """Factors on a mean's scale that make its multiplier a fraction with an odd denominator."""
    terms = node.inputs[0].size // node.output.size
    divisor = terms * node.output.q.scale / node.inputs[0].q.scale
    denominator = divisor * math.ceil(_LEAST_DENOMINATOR / divisor)
    first = math.ceil(denominator) | 1
    yield from (odd / denominator for odd in range(first, first + 8, 2))


def _aligning_factors(node: Node) -> Iterator[float]:
    """Factors on the output's scale that give the node an aligned multiplier."""
    multiplier = float(multipliers(node))
    start = multiplier / _FREE_NARROWING
    for _ in range(2):
        below = float(neighbours(torch.tensor(start, dtype=torch.float64, device="cpu"))[0])
        if below > start:
            return
        # A larger excess takes a product further past a half, where N leaves room for it.
        yield from (multiplier / below / (1 + times * EXCESS) for times in (1, 8, 40))
        start = below * (1 - 2**-20)


def _times(q: QuantParams, factor: float) -> QuantParams:
    return replace(q, scales=(q.scale * factor,))
