"""Taking back a call that has to be made again, or a load that is refused."""

from collections.abc import Callable
from typing import Any

from torch import nn

from qat.intercept.snapshot import Snapshot
from qat.torch_compat.modules import buffer_table, parameter_table


def snapshot(model: nn.Module, arguments: Any = ()) -> Callable[[], object]:
    """A function that puts back the model's state, the arguments and the random generators."""
    return Snapshot(model, arguments).restore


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
