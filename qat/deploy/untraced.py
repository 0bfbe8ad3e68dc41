"""Refuses a model that does something which no trace shows, and which its file would lack."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qat.batches import as_arguments
from qat.checks.rows import can_take
from qat.core.op import is_real
from qat.deploy.baked_values import numpy_inputs, with_array
from qat.deploy.lowering import as_the_model_takes
from qat.errors import QatError
from qat.graph.trace import Trace
from qat.intercept.borders import replay_of
from qat.intercept.forward import Arguments, Interceptor, PatchedForward
from qat.intercept.pytrees import tensors_in
from qat.intercept.snapshot import on_copies
from qat.model.borders import models_own, with_hidden
from qat.model.prepared import Prepared
from qat.torch_compat.modules import has_forward_hooks


def check_constants(
    prepared: Prepared, example: Arguments, traced: Trace, gives_same: Callable[[Arguments], bool]
) -> None:
    """What the trace cannot see (NumPy, TorchScript, a counter) looks like a constant.

    A real constant is the same for other data, and one call later.
    """
    other = _other_data(prepared, example)
    if replay_of(example):  # code outside the file may hand it a number that depends on the data
        changed = with_hidden(
            prepared, other, lambda x: _other_data(prepared, as_arguments(x)).args[0]
        )
        other = changed if can_take(prepared, changed) else other
    with prepared.as_in_a_file():
        if traced.changes_state:
            prepared.run_in_float(prepared.root, as_the_model_takes(prepared, example))
        if not gives_same(other):
            raise QatError(
                "the model's constants changed from one call to the next, so the file would hold "
                "those of one input. Values that pass through NumPy, `.item()` or TorchScript, or "
                "that are kept between calls, cannot be exported. Compute them with tensor ops."
            )
    for name, array in numpy_inputs(prepared, example).items():
        changed = (array == 0).astype(array.dtype)  # zeros and ones are valid indices too
        if not gives_same(with_array(prepared, example, array, changed)):
            raise QatError(
                f"the argument {name!r} is a NumPy array, whose values the file would hold as "
                "constants. Pass it as a tensor, in training too."
            )


def _other_data(prepared: Prepared, example: Arguments) -> Arguments:
    generator = torch.Generator().manual_seed(0)

    def noise(_: str, x: Tensor) -> Tensor:
        if not is_real(x):
            return x
        values = torch.rand(x.shape, generator=generator, device="cpu")
        return (values if x.is_floating_point() else values * 128).to(x)

    return prepared.root.map(noise, example)


class _Probe(Interceptor):
    """Notes what the outermost `forward` takes and returns."""

    def enter(self, forward: PatchedForward, arguments: Arguments) -> Any:
        if forward.path:
            return super().enter(forward, arguments)
        self.taken = [tensor.clone() for tensor in tensors_in(arguments)]
        result = super().enter(forward, arguments)
        self.returned = [tensor.clone() for tensor in tensors_in(result)]
        return result


def check_hooks(prepared: Prepared, example: Arguments) -> None:
    """The file is `forward`. Hooks on the model itself run outside it, and must only look."""
    model, probe = prepared.model, _Probe(prepared)
    if not has_forward_hooks(model):
        return
    with prepared.as_in_a_file():
        noise = _other_data(prepared, models_own(prepared, example))
        with on_copies(prepared.root, noise) as given:
            result = probe.intercept(lambda: model(*given.args, **given.kwargs))
    if not (_equal(probe.taken, tensors_in(noise)) and _equal(probe.returned, tensors_in(result))):
        raise QatError(
            "a hook on the model itself changes its input or output, and the file would lack that. "
            "Move it into forward, or prepare nn.Sequential(model)."
        )


def _equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))
