"""What is kept of one layer's values, in the same memory for any number of batches."""

import math

import numpy as np
import torch
from torch import Tensor

from qat.numerics.scales import QuantParams

# A histogram has BINS across the range and MARGIN to each side. The outermost take all the rest.
BINS, MARGIN = 64, 16


def real_range(q: QuantParams) -> tuple[float, float]:
    scale, lowest, highest = q.row
    return lowest * scale, highest * scale


class Statistics:
    def __init__(self, quantization: QuantParams | None, is_fixed: bool) -> None:
        self.quantization = quantization
        self.sources: set[str] = set()  # the layers that it reads
        self.counts = np.zeros(BINS + 2 * MARGIN, np.int64)  # of the float model's values
        self.least, self.greatest, self.total, self.signal = math.inf, -math.inf, 0.0, 0.0
        self._noise: float | None = None
        if quantization:
            scale, lowest, highest = quantization.row
            # A fixed range ends one step short of a sigmoid's 1, and that is no clipping.
            self._ends = (lowest - 0.5) * scale, (highest + (1 if is_fixed else 0.5)) * scale
            self._used = np.zeros(2**quantization.bits, bool)

    def add(self, real: Tensor, exact: Tensor | None) -> None:
        """Finite values of the float model and, if it shows them, those of `eval()`."""
        least, greatest = map(float, real.aminmax())
        self.least, self.greatest = min(self.least, least), max(self.greatest, greatest)
        self.total += float(real.sum())
        self.signal += float(real.square().sum())
        if exact is not None:
            self._noise = (self._noise or 0) + float((exact - real).square().sum())
        if q := self.quantization:
            low, high = self._ends
            bins = ((real - low) * (BINS / (high - low))).floor_()
            # Rounding must not carry a value across an end of the range.
            inside = bins.clamp(0, BINS - 1).where(
                real <= high, bins.clamp(BINS, BINS + MARGIN - 1)
            )
            bins = inside.where(real >= low, bins.clamp(-MARGIN, -1))
            self.counts += _count(bins + MARGIN, len(self.counts))
            if exact is not None:
                self._used |= _count(q.quantize(exact).int() - q.limits[0], len(self._used)) > 0

    @property
    def edges(self) -> np.ndarray:
        low, high = self._ends
        return low + np.arange(-MARGIN, BINS + MARGIN + 1) * (high - low) / BINS

    @property
    def clipped(self) -> float:
        outside = self.counts[:MARGIN].sum() + self.counts[-MARGIN:].sum()
        return float(outside / self.counts.sum()) if outside else 0.0

    @property
    def levels(self) -> int | None:
        return (int(self._used.sum()) or None) if self.quantization else None

    @property
    def snr_db(self) -> float | None:
        if not self._noise:
            return None if self._noise is None else math.inf
        return 10 * math.log10(self.signal / self._noise) if self.signal else -math.inf

    @property
    def heights(self) -> np.ndarray:
        """Of the histogram's bars, from 0 to 1. They are logarithmic, so that one outlier shows."""
        return np.log1p(self.counts) / np.log1p(self.counts.max())


def _count(indices: Tensor, length: int) -> np.ndarray:
    return torch.bincount(indices.int(), minlength=length).cpu().numpy()
