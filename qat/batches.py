"""From the examples and batches that users pass to arguments of `forward`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qat.errors import QatError
from qat.plan.prepared import Prepared
from qat.plan.scope import Arguments
from qat.plan.structure import tensors_in


def as_arguments(example: Any) -> Arguments:
    """A tensor is the one argument; a tuple or list, the positional ones; a dict, keywords."""
    if isinstance(example, Mapping):
        return Arguments((), {key: _from_numpy(value) for key, value in example.items()})
    values = example if isinstance(example, (tuple, list)) else (example,)
    return Arguments(tuple(map(_from_numpy, values)), {})


def _from_numpy(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    # float64 is NumPy's default, not a choice. The copy also removes negative strides.
    return torch.from_numpy(value.astype(np.float32 if value.dtype == float else value.dtype, "C"))


def fit_arguments(prepared: Prepared, batch: Any) -> Arguments:
    """An example or batch on the model's device, less the labels that a `DataLoader` adds."""
    root, (args, kwargs) = prepared.root, as_arguments(batch)
    if kwargs and not root.takes_any_keyword and not set(kwargs) & set(root.names):
        args, kwargs = (kwargs,), {}  # `forward` takes the dict itself
    while len(args) > 1 and not _is_argument(prepared, len(args) - 1, args[-1]):
        args = args[:-1]
    labels = set(prepared.config.training_inputs) - set(root.names)
    arguments = Arguments(args, {key: kwargs[key] for key in kwargs if key not in labels})
    if not tensors_in(arguments):
        raise QatError(f"expected a tensor, or a tuple or dict of them, not {type(batch).__name__}")
    has_weights = next(prepared.model.parameters(), None) is not None
    return root.map(lambda _, x: x.to(prepared.device()), arguments) if has_weights else arguments


def _is_argument(prepared: Prepared, index: int, value: Any) -> bool:
    """Whether a batch's last item is meant for `forward`."""
    root, last = prepared.root, prepared.last_arguments
    if index >= len(root.positional):
        return root.takes_any_count and (last is None or index < len(last.args))
    name = root.positional[index]
    if name not in root.defaults or not isinstance(value, Tensor):
        return True
    # Class labels do not belong in a flag or an optional mask that has never been given a tensor.
    if last and tensors_in((last.args[index : index + 1], last.kwargs.get(name))):
        return True
    return root.defaults[name] is None and value.is_floating_point() and last is None


def each_batch(prepared: Prepared, batches: Iterable[Any] | Tensor) -> Iterator[Arguments]:
    is_single = isinstance(batches, (Tensor, np.ndarray, Mapping))
    count = 0
    for batch in [batches] if is_single else batches:
        arguments = fit_arguments(prepared, batch)
        if any(x.numel() for x in tensors_in(arguments)):
            count += 1
            yield arguments
    if not count:
        raise QatError("batches is empty. If it is a generator, it may have been used up already.")


def last_seen(prepared: Prepared) -> Arguments:
    """Zeros in the shapes that the model last saw, at batch 1."""
    if prepared.last_arguments is None:
        raise QatError(
            "the model has not been called, so its shapes are unknown. Pass example_inputs."
        )
    first = next((x for x in tensors_in(prepared.last_arguments) if x.dim() > 1), None)

    def zeros(_: str, x: Tensor) -> Tensor:
        is_batched = first is not None and x.shape[:1] == first.shape[:1]
        shape = (1, *x.shape[1:]) if is_batched else x.shape
        return torch.zeros(shape, dtype=float_type(prepared, x), device=prepared.device())

    return prepared.root.map(zeros, prepared.last_arguments)


def float_type(prepared: Prepared, x: Tensor) -> torch.dtype:
    """The type in which the model takes `x` outside autocast."""
    weight = next(prepared.model.parameters(), x)
    return weight.dtype if x.is_floating_point() else x.dtype
