"""Step sizes that are trained by gradient.

Each is the logarithm of a factor on the step that its tensor would otherwise have. So zero is a
sound start whatever weights are loaded later, weight decay does no harm, and the step still follows
a tensor that drifts. They are the entries of one parameter of the model.
"""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qat.errors import QatError, QatWarning
from qat.numerics.estimators import LEARNING_GAIN

PARAMETER = "_qat_steps"


class Learned:
    def __init__(self, names: Iterable[str], parameters: dict[str, Any]) -> None:
        self.places = {name: place for place, name in enumerate(sorted(set(names)))}
        self.parameters = parameters  # the model's own dict, since `.to()` may replace the entry
        # While frozen. The optimizer's momentum and decay would still move the parameter.
        self.held: Tensor | None = None
        self._before: tuple[Tensor, Tensor] | None = None
        self._is_checked = False

    @property
    def parameter(self) -> Tensor:
        return self.parameters[PARAMETER]

    def values(self) -> Tensor:
        return self.parameter.detach() if self.held is None else self.held

    def as_dict(self) -> dict[str, Tensor]:
        return dict(zip(self.places, self.values(), strict=True))

    def as_tensor(self, stored: Mapping[str, Tensor]) -> Tensor:
        if strangers := sorted(stored.keys() - self.places.keys()):
            raise QatError(
                f"the checkpoint has a learned step for {strangers[0]!r}, and the model has none. "
                "Prepare it with the same example_inputs and Config as before."
            )
        return self.parameter.new_tensor([float(stored.get(name, 0)) for name in self.places])

    def hold(self, frozen: bool) -> None:
        if frozen:
            self.held = self.values().clone()
        elif self.held is not None:
            self.parameter.data.copy_(self.held)
            self.held = None

    def handle(self, name: str | None) -> Tensor | None:
        """What takes the gradient with respect to the logarithm of a step.

        Dividing by the gain keeps SGD's update of that logarithm at its plain size. When frozen,
        the gradient is zero and not absent, because DistributedDataParallel waits for it.
        """
        if name not in self.places:
            return None
        return self.parameter[self.places[name]].float() * ((self.held is None) / LEARNING_GAIN)

    def warn_of_strangers(self, names: Iterable[str]) -> None:
        if strangers := [name for name in names if name not in self.places]:
            warnings.warn(
                f"the step of {strangers[0]!r} is not learned, since example_inputs took another "
                "path through forward. It follows the observed range.",
                QatWarning,
                stacklevel=2,
            )

    def check_optimizer(self, model: nn.Module) -> None:
        """Warn, once, if the weights have been updated and the steps, with a gradient, have not."""
        own = self.parameter
        if self._is_checked or own.grad is None or self.held is not None:
            return
        others = [p.detach() for p in model.parameters() if p is not own and p.requires_grad]
        now = own.detach().clone(), torch.tensor([float(p.float().abs().sum()) for p in others])
        if self._before is None or not (own.grad.isfinite().all() and own.grad.any()):
            self._before = now
        elif not now[1].equal(self._before[1]):
            self._is_checked = True
            if now[0].equal(self._before[0].to(own)):
                warnings.warn(
                    f"the learned steps are not being trained, because the optimizer lacks model."
                    f"{PARAMETER}. Make the optimizer after qat.prepare, from model.parameters().",
                    QatWarning,
                    stacklevel=2,
                )
