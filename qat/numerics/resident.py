"""Constants that are copied to a device once, since each copy waits for it."""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_COPIES = WeakTensorKeyDictionary()


def resident(constant: Tensor, device: torch.device) -> Tensor:
    """`constant.to(device)`, kept for as long as `constant` lives. Neither may be written to."""
    if constant.device == device:
        return constant
    copies = _COPIES.setdefault(constant, {})
    if device not in copies:
        with torch.inference_mode(False):
            copies[device] = constant.detach().to(device)
    return copies[device]
