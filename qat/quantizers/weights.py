"""Weight quantizers. Training and the file get a layer's scales and rounding from the same one."""

import torch
from torch import Tensor

from qat.kernels.dampening import dampened
from qat.kernels.fake_quant import fake_quantize
from qat.numerics.clipping import least_error_bound
from qat.numerics.fixed_point import round_away
from qat.numerics.scales import weight_limit, weight_scales
from qat.quantizers.learned_scales import learned_factor

# Three times what int8 weights usually add to a result; see `ops/low_bytes.py`.
MOST_ROUNDING_NOISE = 0.02


class WeightQuantizer:
    """Symmetric scales that cover each output channel's greatest weight.

    `state` is all that a quantizer holds from one call to the next, and is in checkpoints. Here it
    is the noise that `calibrate` has measured, for a layer that has ever had too much.
    """

    is_learned = False

    def __init__(self, bits: int, state: Tensor | None = None) -> None:
        self.bits, self.limit, self.state = bits, weight_limit(bits), state
        self.log_scale: Tensor | None = None  # takes the gradient for the scales' logarithm
        # Kept once found, so that activation checkpointing runs the layer again with the same ones.
        self.training_scales: Tensor | None = None

    @property
    def needs_low_byte(self) -> Tensor | bool:
        return not self.is_learned and self.state is not None and self.state > MOST_ROUNDING_NOISE

    def max_abs(self, magnitudes: Tensor) -> Tensor:
        """The value of the greatest level, for each row of absolute weights."""
        return magnitudes.amax(1)

    def scales(
        self,
        max_abs: Tensor,
        l1_norm: Tensor,
        bias: Tensor,
        input_scale: Tensor | float,
        per_channel: bool,
    ) -> Tensor:
        """Scales that are wide enough that no int8 input can overflow a channel's sum."""
        return weight_scales(max_abs, l1_norm, bias, input_scale, per_channel, self.bits)

    def fake_quantize(self, weight: Tensor, scales: Tensor, axis: int) -> Tensor:
        # Before the rounding, or the pull would count in the gradient of a learned scale.
        weight = dampened(weight, scales, axis, self.limit)
        limit = torch.full_like(scales, self.limit)
        qparams = torch.stack([scales, -limit, limit], dim=1).float()
        rounded = fake_quantize(weight, qparams, axis, log_scale=self.log_scale)[0]
        if isinstance(is_fine := self.needs_low_byte, Tensor):
            return weight.where(is_fine.to(weight.device), rounded)
        return rounded

    def integers(self, rows: Tensor, scales: Tensor) -> Tensor:
        """The levels that the file stores, still in the type of `rows`."""
        return round_away(rows / scales[:, None]).clamp_(-self.limit, self.limit)


class MseWeightQuantizer(WeightQuantizer):
    """Clips each channel to the range with the least squared error."""

    def max_abs(self, magnitudes: Tensor) -> Tensor:
        count = magnitudes.shape[1]
        falling = magnitudes.topk(count // 2 ** (self.bits - 1) + 2 if count > 16 else count).values
        return least_error_bound(falling, count / (12 * self.limit**2), 0)


class LearnedWeightQuantizer(MseWeightQuantizer):
    """`state` is the layer's learned scale, which widens or narrows the range of every channel."""

    is_learned = True

    def max_abs(self, magnitudes: Tensor) -> Tensor:
        bound = super().max_abs(magnitudes)
        return bound if self.state is None else bound * learned_factor(self.state).to(bound)
