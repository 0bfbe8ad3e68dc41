"""Ranges that give up a few outliers for a finer scale. They depend on a tensor's tails alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qat.numerics.clipping import least_error_bound
from qat.numerics.scales import INT8_STEPS
from qat.quantizers.observer import Observer, Summary, register_observer
from qat.quantizers.weights import MseWeightQuantizer


class TailObserver(Observer):
    reads_values = True

    def summarize(self, x: Tensor, bounds: tuple[float, float]) -> Tensor:
        """[2, k]: how far below and above zero the outermost thousandth of the values lie."""
        values, count = x.detach().flatten(), x.numel() // 1000 + 1
        ends = torch.stack([values.topk(count, largest=side).values for side in (False, True)])
        below, above = ends.float().clamp(*bounds)
        return torch.stack([-below, above]).clamp(min=0)

    def estimate(self, summaries: Sequence[Summary]) -> Tensor:
        tails = summaries[0].values
        if len(summaries) > 1:
            tails = torch.cat([each.values for each in summaries], 1).sort(descending=True).values
        below, above = self.clip(tails, sum([each.numel for each in summaries]))
        return torch.stack([-below, above])[None]

    def clip(self, tails: Tensor, numel: int) -> Tensor:
        """How far the range goes below and above zero. Each row of `tails` is falling."""
        raise NotImplementedError


@register_observer("percentile")
class PercentileObserver(TailObserver):
    share_outside = 1e-4  # at each end

    def clip(self, tails: Tensor, numel: int) -> Tensor:
        return tails[:, int(numel * self.share_outside)]


@register_observer("mse")
class MseObserver(TailObserver):
    weight_quantizer = MseWeightQuantizer

    def clip(self, tails: Tensor, numel: int) -> Tensor:
        return least_error_bound(tails, numel / (12 * INT8_STEPS**2), tails[:, :1].flip(0))
