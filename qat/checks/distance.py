"""The distance to the float model, as a signal-to-noise ratio."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qat.checks.isolation import isolated
from qat.checks.rows import copied
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import plain_tensors
from qat.model.prepared import Prepared


@dataclass
class Noise:
    """Sums of squares, over the elements that are finite in float."""

    signal: float = 0.0
    noise: float = 0.0
    elements: int = 0

    def add(self, real: Tensor, quantized: Tensor) -> None:
        usable = real.isfinite()
        real, quantized = real[usable].double(), quantized.to(real.device)[usable].double()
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


def float_results(prepared: Prepared, arguments: Arguments) -> dict[str, Tensor]:
    root = prepared.root
    arguments = copied(prepared, root.without(prepared.training_inputs, arguments))
    with isolated(prepared), prepared.as_in_a_file():
        results = plain_tensors(prepared.run_in_float(root, arguments))
        return {name: torch.clone(value) for name, value in results.items()}


def describe_distance(snr_db: float) -> str:
    return "equal to float" if snr_db == math.inf else f"{snr_db:.1f} dB from float"
