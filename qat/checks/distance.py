"""The distance to the float model, as a signal-to-noise ratio."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qat.checks.isolation import isolated
from qat.checks.rows import copied
from qat.core.op import UnsupportedOp
from qat.core.program import with_float64
from qat.core.registry import SPELLINGS, parse
from qat.intercept.forward import Arguments, Interceptor
from qat.intercept.pytrees import plain_tensors
from qat.intercept.snapshot import on_copies
from qat.model.prepared import Prepared

_HIGHEST_MASK = -1000
_MASK_GAP = 100  # times the greatest magnitude among the other elements


def masked(real: Tensor) -> Tensor:
    """The elements that a mask has made huge and negative, far from all the others."""
    real = real.nan_to_num(0, 0, 0)
    is_low = real < min(_HIGHEST_MASK, float(real.min()) / 2) if real.numel() else real.bool()
    if is_low.all() or not is_low.any():
        return torch.zeros_like(is_low)
    return is_low & bool(0 < real[~is_low].abs().max() * _MASK_GAP < -real.min())


@dataclass
class Noise:
    """Sums of squares, over the elements that are finite in float.

    Those that are masked on both sides are left out too, or they would drown all the others.
    """

    signal: float = 0.0
    noise: float = 0.0
    elements: int = 0

    def add(self, real: Tensor, quantized: Tensor) -> None:
        real = with_float64(real)
        quantized = quantized.to(real.device)
        usable = real.isfinite() & ~(masked(real) & (quantized < real / 2))
        real, quantized = real[usable].double(), quantized[usable].double()
        self.signal += float(real.square().sum())
        self.noise += float((quantized.nan_to_num(0, 0, 0) - real).square().sum())
        self.elements += len(real)

    @property
    def snr_db(self) -> float:
        if not self.noise:
            return math.inf
        return 10 * math.log10(self.signal / self.noise) if self.signal else -math.inf


class OutputNoise:
    """Each float output apart, so that a loud one cannot hide a quiet one."""

    def __init__(self) -> None:
        self._outputs: dict[str, Noise] = defaultdict(Noise)

    def add(self, real: Mapping[str, Tensor], quantized: Mapping[str, Tensor]) -> None:
        for name, value in quantized.items():
            if value.is_floating_point() and name in real and real[name].shape == value.shape:
                self._outputs[name].add(real[name], value)

    @property
    def snr_db(self) -> float | None:
        """Of the worst output. One that is all zeros in float has no ratio."""
        return min((each.snr_db for each in self._outputs.values() if each.signal), default=None)


class _AtFullLength(Interceptor):
    """The float model, with sequences packed at full length as in a file."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        with contextlib.suppress(UnsupportedOp, TypeError):  # as `parse` raises for other uses
            if func in SPELLINGS and (call := parse(func, args, kwargs or {})).op.takes_lengths:
                return call.op.compute(call.op.at_full_length(call))
        return func(*args, **(kwargs or {}))


def float_results(prepared: Prepared, arguments: Arguments) -> dict[str, Tensor]:
    root, mode = prepared.root, _AtFullLength(prepared)
    arguments = copied(prepared, root.without(prepared.training_inputs, arguments))
    with isolated(prepared), prepared.as_in_a_file(), on_copies(root, arguments) as copies:
        results = plain_tensors(mode.intercept(mode.enter, root, copies))
        return {name: torch.clone(value) for name, value in results.items()}


def describe_distance(snr_db: float) -> str:
    return "equal to float" if snr_db == math.inf else f"{snr_db:.1f} dB from float"
