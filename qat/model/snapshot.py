"""Taking back a call that has to be made again, or a load that is refused."""

from collections.abc import Callable

import torch
from torch import nn

from qat.torch_compat.modules import buffer_table, parameter_table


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


def snapshot_tensors(model: nn.Module) -> Callable[[], None]:
    """A function that puts every parameter and buffer back, even if it has been replaced.

    The copies are kept on the CPU, since the device may have no room for them.
    """
    tables = [table for m in model.modules() for table in (parameter_table(m), buffer_table(m))]
    before = [table.copy() for table in tables]
    copies = [
        (x, x.detach().to("cpu", copy=True))
        for x in (*model.parameters(), *model.buffers())
        if not (nn.parameter.is_lazy(x) or x.is_meta)
    ]

    def undo() -> None:
        for table, earlier in zip(tables, before, strict=True):
            table.update(earlier)
        for x, copy in copies:
            if x.shape == copy.shape:
                x.copy_(copy)

    return undo
