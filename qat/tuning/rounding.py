"""Moves int4 weights onto the levels that keep each layer nearest to float, and mends its bias.

Layers are rounded from first to last. Each is first fitted to give the float model's outputs from
the inputs that the rounded layers before it leave, so that errors do not pile up.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from qat.checks.isolation import isolated
from qat.checks.rows import copied
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.numerics.scales import weight_limit
from qat.tuning.compensation import Inputs, least_error_bounds, rounded_with_compensation
from qat.tuning.matrices import Matrix, in_stages
from qat.tuning.moments import Moments, gather_moments
from qat.tuning.sample import Sample
from qat.tuning.saved import Saved

_LIMIT = weight_limit(4)


def edited_tensors(matrices: list[Matrix]) -> Iterator[Tensor]:
    for matrix in matrices:
        yield from (matrix.weight, *(matrix.offset or ())[:1])


class _Rounding:
    """Of one matrix, as [groups, rows, columns] with the file's factor on each column."""

    def __init__(self, matrix: Matrix, moments: Moments) -> None:
        self.matrix, weight, count = matrix, matrix.weight.detach().float(), moments.count
        shape = len(moments.inputs), -1, moments.inputs.shape[2]
        factors = torch.ones_like(weight) if matrix.factors is None else matrix.factors
        self.of_rows = factors.reshape(shape)[:, :, :1]
        self.of_columns = columns = factors.reshape(shape)[:, :1] / self.of_rows[:, :1]
        self.original = weight.reshape(shape) * columns
        self.mean, self.mean_error = moments.inputs / count / columns, moments.errors / count
        # What errs at the mean goes into the offset. A share of the mean stays in the moments, so
        # that float32's cancellation cannot make a variance negative.
        center = self.mean * (matrix.offset is not None)
        products = moments.products / count / (columns.mT * columns)
        self.inputs = Inputs(products - 0.99 * center.mT @ center, count)
        self.wanted = self.original
        if matrix.corrects:
            covariances = moments.error_products / count / columns - self.mean_error * center
            self.wanted = self.original + self.inputs.fitted(covariances)
        self.is_per_channel = bool(matrix.node.spec and matrix.node.spec.per_channel)
        # With fewer examples than columns, the others cannot make up for a clipped weight.
        self.may_clip = count >= shape[2]

    def clip(self) -> None:
        """So that the scales are found from the bounds."""
        self.clipped = self.wanted
        if self.is_per_channel and self.may_clip:
            bounds = least_error_bounds(self.wanted, self.inputs.variances, _LIMIT)
            self.clipped = self.wanted.clamp(-bounds, bounds)
        self._write(self.clipped)

    def round(self, scales: Tensor | None) -> None:
        if scales is None:
            scales = self.clipped.abs().amax(2, keepdim=True) / _LIMIT
        else:
            scales = scales.to(self.of_rows).reshape(self.of_rows.shape) / self.of_rows
        # An aligned scale may be wider than the row's own. One for all rows is the loudest row's.
        pinned_from = _LIMIT - (2 if self.is_per_channel else 0.01)
        rounded = rounded_with_compensation(
            self.wanted, self.inputs, scales.clamp(min=1e-30), _LIMIT, pinned_from
        )
        self._write(rounded)
        if self.matrix.offset:
            tensor, sign = self.matrix.offset
            error = (self.original - rounded) @ self.mean.mT + self.mean_error
            tensor.detach().add_(error.flatten().to(tensor), alpha=sign)

    def _write(self, rows: Tensor) -> None:
        weight = self.matrix.weight
        weight.detach().copy_((rows / self.of_columns).reshape(weight.shape))


@torch.no_grad()
def round_weights(
    sample: Sample, matrices: list[Matrix], saved: Saved, tick: Callable[[int], Any]
) -> None:
    """`saved` has the float model's values of all `edited_tensors`."""
    for stage in in_stages(matrices):
        pairs = zip(stage, gather_moments(sample, stage, saved), strict=True)
        roundings = [_Rounding(matrix, sums) for matrix, sums in pairs if sums.is_usable]
        for rounding in roundings:
            rounding.clip()
        scales = _scales(sample, [rounding.matrix for rounding in roundings])
        for rounding, own in zip(roundings, scales, strict=True):
            rounding.round(own)
        tick(len(stage))


def _scales(sample: Sample, matrices: list[Matrix]) -> list[Tensor | None]:
    """Those that training gives each matrix now, if its op has one matrix."""
    prepared, modes = sample.prepared, dict[int, FakeQuantMode]()
    for matrix in matrices:
        if id(matrix.batch) not in modes:
            with isolated(prepared), prepared.as_in_a_file():
                modes[id(matrix.batch)] = FakeQuantMode(prepared, sample.plan(matrix.batch))
                sample.run(modes[id(matrix.batch)], copied(prepared, matrix.batch))
    return [modes[id(m.batch)].weight_quantizer(m.node).training_scales for m in matrices]
