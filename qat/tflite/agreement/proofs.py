"""Proofs that another runtime computes a node as the node's own target does, on every input.

An op of one or two int8 inputs is run on all of them. An op that rescales a sum is monotone in that
sum, so it is enough to compare the sums on both sides of each step of the output.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from qat.errors import QatError
from qat.kernels.integer import Rescaling, Rounding
from qat.numerics.multipliers import alignment
from qat.numerics.scales import QuantParams
from qat.tflite import ops
from qat.tflite.agreement.whole_sums import sums_whole_numbers
from qat.tflite.graph import Graph, Node, Operator, Tensor
from qat.tflite.ops.weighted import multipliers
from qat.tflite.target import Target

SUMS_PRODUCTS = ops.Conv2d, ops.DepthwiseConv2d, ops.FullyConnected, ops.TransposeConv
IN_FLOAT = "it runs in float"
_ROUNDS_OTHERWISE = "its rounding may differ"
# IEEE 754 leaves these no freedom.
_EXACT_IN_FLOAT = {
    *("ADD", "SUB", "MUL", "ABS", "RELU", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN"),
    *("ROUND", "FLOOR", "CEIL", "CAST", "DEQUANTIZE", "SELECT_V2", "MAX_POOL_2D"),
}
_CHANNELS_AT_ONCE = 64


class Blank(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    quantization: QuantParams | None
    value: int | None  # of a constant scalar


def obstacles(graph: Graph, runtime: Target) -> Iterator[tuple[Node, str]]:
    """The nodes that `runtime` may compute otherwise, and why."""
    yield from faults(graph, runtime)  # first, since they are worse than any rounding
    writers = {node.output: node for node in graph.walk()}
    for node in graph.walk():
        is_whole = _rounds_whole_numbers(node, writers) or sums_whole_numbers(node, writers)
        if not is_whole and (reason := obstacle(node, runtime)):
            yield node, reason


def faults(graph: Graph, runtime: Target) -> Iterator[tuple[Node, str]]:
    return ((n, fault.reason) for n in graph.walk() for fault in runtime.faults if fault.strikes(n))


def obstacle(node: Node, runtime: Target) -> str | None:
    """Why `runtime` may not give the results of `node.target`. None is a proof that it does."""
    other = replace(node, target=runtime, memo=None)
    if missing := runtime.missing(node.kernel):
        features = f" for {' with '.join(missing.features)}" if missing.features else ""
        return missing.reason or f"there is no {node.output.dtype} kernel{features}"
    try:
        if check := runtime.checks.get(node.operator.code):
            check(other)
    except QatError as error:
        return "it needs" + str(error).rpartition(" needs")[2].removesuffix(" on this target")
    if node.output.dtype == "float32":
        is_exact = node.operator.only_moves or node.operator.code in _EXACT_IN_FLOAT
        # A constant divisor may be turned into a factor.
        is_exact |= isinstance(node.operator, ops.Div) and node.inputs[1].data is None
        return None if is_exact else IN_FLOAT
    return None if _agree(node, other) else _ROUNDS_OTHERWISE


def _rounds_whole_numbers(node: Node, writers: dict[Tensor, Node]) -> bool:
    """Whether it quantizes a float that has been rounded and then multiplied by the same scale."""
    product = writers.get(node.inputs[0]) if isinstance(node.operator, ops.Quantize) else None
    if not (product and isinstance(product.operator, ops.Mul)):
        return False
    source, factor = writers.get(product.inputs[0]), product.inputs[1].data
    is_scale = factor is not None and factor.flatten().tolist() == [node.output.q.scale]
    return is_scale and source is not None and source.operator.code == "ROUND"


def _agree(node: Node, other: Node) -> bool:
    operator, first, second = node.operator, node.target, other.target
    if first is second or not node.output.quantization:
        return True
    if isinstance(operator, ops.Quantize) and node.inputs[0].dtype == "float32":
        if node.output.dtype == "int16":
            return second.rounds_float_to_int16_portably
        return first.rounds_int8_input_to_even == second.rounds_int8_input_to_even
    if isinstance(operator, (*SUMS_PRODUCTS, ops.BatchMatMul)):
        return _products_agree(node, other)
    has_one_kernel = first.kernels.get(operator.code) is second.kernels.get(operator.code)
    if has_one_kernel and (
        first.multiplier_type is second.multiplier_type or not operator.uses_multiplier_type
    ):
        return True
    if isinstance(operator, ops.Mean) and node.output.dtype == "int8":
        return _reductions_agree(node, other)
    if operator.elementwise and math.prod(map(_count_values, node.inputs)) <= 2**16:
        ends = blanks(operator, [*node.inputs, node.output])
        return _agree_on_every_input(operator, first, second, *ends)
    return not (operator.uses_multiplier_type or _has_own_kernel(node) or _has_own_kernel(other))


def _has_own_kernel(node: Node) -> bool:
    """A target's kernel may leave some nodes, such as those of one type, to the reference one."""
    kernel = node.target.kernels.get(node.operator.code)
    return kernel is not None and kernel(node, *map(_any_value, node.inputs)) is not None


def _any_value(tensor: Tensor) -> torch.Tensor:
    if tensor.data is not None:
        return tensor.data.cpu()
    return torch.zeros(tensor.shape, dtype=getattr(torch, tensor.dtype), device="cpu")


def _count_values(tensor: Tensor) -> float:
    if tensor.data is not None and tensor.size == 1:
        return 1
    return 2**tensor.q.bits if tensor.quantization else math.inf


def blanks(operator: Operator, tensors: Sequence[Tensor]) -> tuple[Blank, ...]:
    """All that a proof needs of a node's inputs and output, so that it can be remembered."""
    if not operator.elementwise:
        return tuple(Blank(t.shape, t.dtype, t.quantization, None) for t in tensors)
    values = (None if t.data is None or t.size > 1 else int(t.data) for t in tensors)
    return tuple(
        Blank((1,), t.dtype, t.quantization, v) for t, v in zip(tensors, values, strict=True)
    )


def probe(operator: Operator, target: Target, ends: Sequence[Blank]) -> Node:
    tensors = [Tensor("", *end[:3]) for end in ends]
    for tensor, end in zip(tensors, ends, strict=True):
        if end.value is not None:
            tensor.data = torch.tensor([end.value], dtype=tensor.q.dtype, device="cpu")
    return Node(operator, tensors[:-1], tensors[-1:], target)


@functools.lru_cache(maxsize=4096)
def _agree_on_every_input(operator: Operator, first: Target, second: Target, *ends: Blank) -> bool:
    return _table(operator, first, ends).equal(_table(operator, second, ends))


@functools.lru_cache(maxsize=8)
def _table(operator: Operator, target: Target, ends: Sequence[Blank]) -> torch.Tensor:
    node, values = probe(operator, target, ends), []
    for position, tensor in enumerate(node.inputs):
        least, greatest = tensor.q.limits
        every = torch.arange(least, greatest + 1, device="cpu").to(tensor.q.dtype)
        values.append((every if tensor.data is None else tensor.data).view(-1, *[1] * position))
    return node.run(*values)[0].int()


def equals_convolution(node: Node) -> bool:
    """Whether an int8 dense layer gives the integers of a 1x1 convolution with its weights."""
    assert isinstance(node.operator, ops.FullyConnected)
    convolution = ops.Conv2d(fused_activation_function=node.operator.fused_activation_function)
    return _products_agree(node, replace(node, operator=convolution, memo=None))


def _products_agree(node: Node, other: Node) -> bool:
    roundings = [each.target.sum_rounding(each) for each in (node, other)]
    if roundings[0] is roundings[1] or node.output.dtype != "int8":
        return roundings[0] is roundings[1]
    reals = [multipliers(each).double() for each in (node, other)]
    ours, theirs = (alignment(m, r.is_float32) for m, r in zip(reals, roundings, strict=True))
    q = node.output.q
    limits = node.operator.limits(node) if hasattr(node.operator, "limits") else q.limits
    return all(
        agree_at_thresholds([m[part] for m in reals], roundings, q.zero_point, limits)
        for part in (ours != theirs).nonzero().flatten().split(_CHANNELS_AT_ONCE)
        if len(part)
    )


def agree_at_thresholds(
    reals: Sequence[torch.Tensor],
    roundings: Sequence[Rounding],
    zero_point: int,
    limits: tuple[int, int],
) -> bool:
    """Whether rules agree on every sum. Each has a multiplier for each channel."""
    rules = [
        Rescaling.make(rounding, m, None, zero_point, limits, torch.int8).reference
        for m, rounding in zip(reals, roundings, strict=True)
    ]
    return _agree_around_steps(rules, reals[0], zero_point, limits)


def _reductions_agree(node: Node, other: Node) -> bool:
    axes = torch.tensor([2], device="cpu")
    return reduces_like(node, [lambda sums: other.run(sums[..., None], axes)[0]])


def reduces_like(node: Node, others: Sequence[Callable[[torch.Tensor], torch.Tensor]]) -> bool:
    """Whether an int8 MEAN or SUM agrees with other functions of the sum of its raw values."""
    count, source, q = node.inputs[0].size // node.output.size, node.inputs[0].q, node.output.q
    multiplier = source.scale / q.scale / (1 if isinstance(node.operator, ops.Sum) else count)
    axes = torch.tensor([2], device="cpu")

    def centered(rule: Callable[[torch.Tensor], torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda sums: rule(sums + count * source.zero_point)

    rules = list(map(centered, [lambda sums: node.run(sums[..., None], axes)[0], *others]))
    reals = torch.tensor([multiplier], dtype=torch.float64, device="cpu")
    return _agree_around_steps(rules, reals, q.zero_point, q.limits)


def _agree_around_steps(
    rules: Sequence[Callable[[torch.Tensor], torch.Tensor]],
    reals: torch.Tensor,
    zero_point: int,
    limits: tuple[int, int],
) -> bool:
    if limits[0] == limits[1]:
        return True
    levels = torch.arange(limits[0] + 1, limits[1] + 1, device="cpu")[:, None]
    middles = ((levels - zero_point - 0.5) / reals).floor().clamp(-(2**30), 2**30).long()
    sums = torch.cat([middles + offset for offset in range(-1, 3)])
    first, *others = (rule(sums) for rule in rules)
    before, *_, after = first.split(len(levels))
    holds_each_step = bool(((before < levels) & (after >= levels)).all())
    return holds_each_step and all(map(first.equal, others))
