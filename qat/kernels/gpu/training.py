"""The Triton back end, for CUDA and ROCm. The callers' plain code is each function's reference."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from qat.kernels.extremes import blank_rows
from qat.kernels.memory import elementwise_buffers, laid_out_as
from qat.numerics import scales
from qat_triton_kernels import norm, ranges, states
from qat_triton_kernels.fake_quant import launch_fake_quantize
from qat_triton_kernels.layer_norm import WIDEST_ROW, launch_layer_norm
from qat_triton_kernels.mask_gradient import launch_mask_gradient
from qat_triton_kernels.probe import launch_probe
from qat_triton_kernels.scale_gradient import launch_scale_gradient
from qat_triton_kernels.weights import launch_round_layers, launch_round_rows

Function = TypeVar("Function", bound=Callable[..., Any])
WIDEST_LAYER_NORM = WIDEST_ROW
_OLDEST_CARD = 7, 0
_WEIGHT_CONSTANTS = scales.INT8_STEPS, scales.ACCUMULATOR_BUDGET, scales.WEIGHT_SCALE_FLOOR


def on_its_device(function: Function) -> Function:
    """Triton launches on the current device, and the first argument may be on another."""

    @functools.wraps(function)
    def run(x: Tensor, *rest: Any) -> Any:
        if not x.is_cuda or x.get_device() == torch.cuda.current_device():
            return function(x, *rest)
        with torch.cuda.device_of(x):
            return function(x, *rest)

    return cast(Function, run)


def probe(device: torch.device) -> None:
    """Raises whatever keeps Triton from running there."""
    # Asked first, since for an older card the compiler may abort the process.
    if (card := torch.cuda.get_device_capability(device)) < _OLDEST_CARD:
        raise RuntimeError(f"the card's compute capability is {card[0]}.{card[1]}, below 7.0")
    with torch.cuda.device(device):
        launch_probe(torch.empty(1, dtype=torch.float32, device=device))


@on_its_device
def fake_quantize(
    x: Tensor,
    qparams: Tensor,
    axis: int | None,
    low: float,
    high: float,
    min_max: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    x, result, passes, run = elementwise_buffers(x, axis)
    min_max = blank_rows(qparams.shape[0], x) if min_max is None else min_max
    launch_fake_quantize(x, result, passes, min_max, qparams, run, float(low), float(high))
    return result, passes, min_max


@on_its_device
def mask_gradient(gradient: Tensor, passes: Tensor) -> Tensor:
    result = torch.empty_like(gradient)
    launch_mask_gradient(gradient, passes, result)
    return result


@on_its_device
def scale_gradient(
    gradient: Tensor, x: Tensor, qparams: Tensor, axis: int | None, low: float, high: float
) -> tuple[Tensor, Tensor]:
    x, result, _, run = elementwise_buffers(x, axis)
    buffers = laid_out_as(x, gradient), x, result
    return result, launch_scale_gradient(*buffers, qparams, run, float(low), float(high))


@on_its_device
def round_rows(
    weight: Tensor,
    result: Tensor,
    known: Tensor | None,
    vectors: Sequence[Tensor | None],
    eps: float,
    input_qparams: Tensor,
    to_int8_scale: float,
    limit: float,
    taps: int,
) -> Tensor:
    """Fills `result`, and returns the scales. `vectors` are the bias and any folded norm's four."""
    found = weight.new_empty(weight.shape[0]) if known is None else known
    dense = [p if p is None else p.contiguous() for p in (*vectors, *[None] * (5 - len(vectors)))]
    numbers = float(eps), float(to_int8_scale), float(limit)
    constants = _WEIGHT_CONSTANTS if known is None else None
    launch_round_rows(weight, result, found, dense, input_qparams, taps, numbers, constants)
    return found


@on_its_device
def round_layers(
    qparams: Tensor, description: Sequence[Tensor], size: int, has_groups: bool
) -> tuple[Tensor, Tensor]:
    """All the rounded weights and all their scales, each end to end."""
    found = qparams.new_empty(size), qparams.new_empty(description[0].shape)
    launch_round_layers((*description, qparams, *found), _WEIGHT_CONSTANTS, has_groups)
    return found


advance_ranges = on_its_device(ranges.launch_advance)


open_call = on_its_device(ranges.launch_opening)


@functools.cache
def scheme_terms(qscheme: scales.QScheme) -> tuple[float, ...]:
    """The least scale, whether it is balanced, the greatest level and its reciprocal if it is
    symmetric, and the least and most bits of the fraction if its scale is a power of two.
    """
    is_balanced, bits = qscheme is scales.QScheme.INT8_BALANCED, qscheme.fraction_bits or [0]
    is_symmetric = qscheme.bits == 16 or qscheme is scales.QScheme.INT8_SYMMETRIC
    greatest = 2 ** (qscheme.bits - 1) - 1
    terms = is_balanced, greatest * is_symmetric, 1 / greatest, bits[0], bits[-1]
    return scales.ACTIVATION_SCALE_FLOOR, *map(float, terms)


@on_its_device
def calculate_qparams(table: Tensor, qscheme: str) -> Tensor:
    return ranges.launch_qparams(table.contiguous(), scheme_terms(scales.QScheme[qscheme]))


recurrent_bounds = on_its_device(states.launch_bounds)
observe = on_its_device(states.launch_observe)
observe_lstm = on_its_device(states.launch_observe_lstm)

layer_norm = on_its_device(launch_layer_norm)
norm_terms = on_its_device(norm.launch_terms)
normalize = on_its_device(norm.launch_normalize)
norm_gradients = on_its_device(norm.launch_gradients)
