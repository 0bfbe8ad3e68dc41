"""Taking back a training call that has to be made again."""

from collections.abc import Callable

import torch
from torch import nn


def snapshot(model: nn.Module, device: torch.device) -> Callable[[], None]:
    """A function that puts the buffers and the random state back as they are now."""
    buffers = [(b, b.clone()) for b in model.buffers() if not nn.parameter.is_lazy(b)]
    cpu_state = torch.get_rng_state()
    cuda_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def undo() -> None:
        for buffer, before in buffers:
            buffer.data.copy_(before)
        torch.set_rng_state(cpu_state)
        if cuda_state is not None:
            torch.cuda.set_rng_state(cuda_state, device)

    return undo
