"""Scales that are trained by gradient.

Each is the logarithm of a factor on the scale that its tensor would otherwise have. So zero is a
sound start whatever weights are loaded later, weight decay does no harm, and the scale still
follows a tensor that drifts. They are the entries of one parameter of the model.
"""

import warnings
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qat.errors import QatError, QatWarning
from qat.quantizers.bounded_steps import watch

PARAMETER = "_qat_steps"
# A learned number counts this many times in the logarithm of its scale, so that Adam can move the
# scale by a useful factor within a short fine-tuning.
LEARNING_GAIN = 10
# In that logarithm. A range gains nothing far beyond the extremes, and that is where it starts.
LONGEST_STEP, BOUNDS = 0.03, (-4.0, 0.4)


def learned_factor(learned: Tensor) -> Tensor:
    # float32's exp can differ in the last bit with an element's position, and scales must not.
    wide = learned.detach().to(torch.float32 if learned.is_mps else torch.float64)
    return (wide * LEARNING_GAIN).clamp(-8, 8).exp().float()


class LearnedScales:
    def __init__(self, names: Iterable[str], parameters: dict[str, Any]) -> None:
        self.positions = {name: position for position, name in enumerate(names)}
        self.parameters = parameters  # the model's own dict, since `.to()` may replace the entry
        # A copy, since the optimizer's momentum and decay would still move the parameter.
        self.frozen_values: Tensor | None = None
        self._before: tuple[Tensor, Tensor] | None = None
        self._is_checked = False
        watch(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        watch(self)

    @property
    def parameter(self) -> Tensor:
        return self.parameters[PARAMETER]

    def is_among(self, ids: Container[int]) -> bool:
        return id(self.parameters.get(PARAMETER)) in ids  # a refused `prepare` takes it away again

    def bound_step(self, before: Tensor) -> None:
        step, (least, most) = LONGEST_STEP / LEARNING_GAIN, (x / LEARNING_GAIN for x in BOUNDS)
        self.parameter.data.clamp_(least, most).clamp_(before - step, before + step)

    def values(self) -> Tensor:
        return self.parameter.detach() if self.frozen_values is None else self.frozen_values

    def value(self, name: str | None) -> Tensor | None:
        return self.values()[self.positions[name]].clone() if name in self.positions else None

    def as_dict(self) -> dict[str, Tensor]:
        return dict(zip(self.positions, self.values(), strict=True))

    def as_tensor(self, stored: Mapping[str, Tensor]) -> Tensor:
        if unknown := sorted(stored.keys() - self.positions.keys()):
            raise QatError(
                f"the checkpoint has a learned scale for {unknown[0]!r}, and the model has none. "
                "Prepare it with the same example_inputs and Config as before."
            )
        return self.parameter.new_tensor([float(stored.get(name, 0)) for name in self.positions])

    def rename(self, new_names: Mapping[str, str]) -> None:
        self.positions = {new_names.get(name, name): i for name, i in self.positions.items()}

    def freeze(self, is_frozen: bool) -> None:
        if is_frozen:
            self.frozen_values = self.values().clone()
        elif self.frozen_values is not None:
            self.parameter.data.copy_(self.frozen_values)
            self.frozen_values = None

    def log_scale(self, name: str | None) -> Tensor | None:
        """What takes the gradient with respect to the logarithm of a scale.

        Dividing by the gain keeps SGD's update of that logarithm at its plain size. When frozen,
        the gradient is zero and not absent, because DistributedDataParallel waits for it.
        """
        if name not in self.positions:
            return None
        gain = (self.frozen_values is None) / LEARNING_GAIN
        return self.parameter[self.positions[name]].float() * gain

    def warn_if_not_learned(self, names: Iterable[str]) -> None:
        if unknown := [name for name in names if name not in self.positions]:
            warnings.warn(
                f"the scale of {unknown[0]!r} is not learned, since example_inputs took another "
                "path through forward. It follows the observed range.",
                QatWarning,
                stacklevel=2,
            )

    def check_optimizer(self, model: nn.Module) -> None:
        """Warn, once, if an optimizer step has moved the weights but not the scales."""
        own = self.parameter
        if self._is_checked or own.grad is None or self.frozen_values is not None:
            return
        others = [p.detach() for p in model.parameters() if p is not own and p.requires_grad]
        now = own.detach().clone(), torch.tensor([float(p.float().abs().sum()) for p in others])
        if self._before is None or not (own.grad.isfinite().all() and own.grad.any()):
            self._before = now
        elif not now[1].equal(self._before[1]):
            self._is_checked = True
            if now[0].equal(self._before[0].to(own)):
                warnings.warn(
                    f"the learned scales are not being trained, because the optimizer lacks model."
                    f"{PARAMETER}. Make the optimizer after qat.prepare, from model.parameters().",
                    QatWarning,
                    stacklevel=2,
                )
