"""From the examples and batches that users pass to arguments of `forward`."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from qat.errors import QatError
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import tensors_in
from qat.model.borders import at_border
from qat.model.loss_calls import for_prediction
from qat.model.prepared import Prepared


def as_arguments(example: Any) -> Arguments:
    """A tensor is the one argument; a tuple or list, the positional ones; a dict, keywords."""
    if isinstance(example, Arguments):
        return example
    if isinstance(example, Mapping):
        return Arguments((), {key: _from_numpy(value) for key, value in example.items()})
    is_several = isinstance(example, (tuple, list)) and not isinstance(example, PackedSequence)
    values = example if is_several else (example,)
    return Arguments(tuple(map(_from_numpy, values)), {})


def _from_numpy(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    # float64 is NumPy's default, not a choice. The copy also removes negative strides.
    return torch.from_numpy(value.astype(np.float32 if value.dtype == float else value.dtype, "C"))


def fit_arguments(prepared: Prepared, batch: Any, wanted: Collection[str] = ()) -> Arguments:
    """A batch on the model's device, less the labels that a `DataLoader` adds.

    An optional argument that is `wanted` is never taken for the labels.
    """
    root = prepared.root
    args, kwargs = root.bound(as_arguments(batch))
    while len(args) > 1 and not _ends_in_argument(prepared, Arguments(args, kwargs), wanted):
        args = args[:-1]
    labels = set(prepared.config.training_inputs) - set(root.names)
    arguments = Arguments(args, {key: kwargs[key] for key in kwargs if key not in labels})
    if not tensors_in(arguments):
        raise QatError(f"expected a tensor, or a tuple or dict of them, not {type(batch).__name__}")
    if next(prepared.model.parameters(), None) is not None:
        arguments = root.map(lambda _, x: x.to(prepared.device()), arguments)
    return for_prediction(prepared, arguments)


def fit_example(prepared: Prepared, example: Any) -> Arguments:
    """An example is written out by hand, so a tensor is meant wherever one could be the default."""
    root = prepared.root
    given = dict(zip(root.positional, root.bound(as_arguments(example)).args, strict=False))
    wanted = [name for name, default in root.defaults.items() if _suits(given.get(name), default)]
    return fit_arguments(prepared, example, wanted)


def _suits(value: Any, default: Any) -> bool:
    if isinstance(default, Tensor) and isinstance(value, Tensor):
        return value.is_floating_point() or not default.is_floating_point() or value.dim() > 1
    return default is None or isinstance(default, (tuple, list))


def _ends_in_argument(prepared: Prepared, batch: Arguments, wanted: Collection[str]) -> bool:
    """Whether a batch's last item is meant for `forward`."""
    root, last = prepared.root, prepared.last_arguments
    index, value = len(batch.args) - 1, batch.args[-1]
    if index >= len(root.positional):
        return root.takes_any_count and (last is None or index < len(last.args))
    name = root.positional[index]
    if name not in root.defaults or not isinstance(value, Tensor) or name in wanted:
        return True
    if any(name in plan.modules[""].arguments for plan in prepared.plans()):
        return True
    # Class labels do not belong in a flag or an optional mask that has never been given a tensor.
    if last and tensors_in((last.args[index : index + 1], last.kwargs.get(name))):
        return True
    default = root.defaults[name]
    if default is None and value.is_floating_point() and last is None:
        return True
    if isinstance(default, Tensor) and (default.dtype, default.dim()) == (value.dtype, value.dim()):
        return True
    return not isinstance(default, (bool, str)) and _comes_back(prepared, batch, value)


def _comes_back(prepared: Prepared, batch: Arguments, value: Tensor) -> bool:
    """Whether the model takes the value as it would a state, and returns a next one like it."""
    if not value.is_floating_point() or value.dim() < 2:
        return False
    try:
        on_device = prepared.root.map(lambda _, x: x.to(prepared.device()), batch)
        results = tensors_in(prepared.try_in_float(on_device))
    except Exception:  # as labels in the place of a state are likely to cause
        return False
    # Labels have the shape of the prediction, which comes first.
    return any(result.shape == value.shape for result in results[1:])


def each_batch(
    prepared: Prepared, batches: Iterable[Any] | Tensor, wanted: Collection[str] = ()
) -> Iterator[Arguments]:
    is_single = isinstance(batches, (Tensor, np.ndarray, Mapping, PackedSequence))
    count = 0
    for batch in [batches] if is_single else batches:
        arguments = fit_arguments(prepared, batch, wanted)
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
    arguments = resized(prepared, prepared.last_arguments, {}, 0)
    arguments = arguments if prepared.zones is None else _with_data(prepared, arguments)
    arguments = for_the_file(prepared, arguments)
    return resized(prepared, arguments, prepared.batch_axes(arguments), 1)


def _with_data(prepared: Prepared, zeros: Arguments) -> Arguments:
    """Code outside the file may fail on silence. So it gets the latest rows, or else noise."""
    root, generator = prepared.root, torch.Generator().manual_seed(0)
    rows = {
        n: x for c in prepared.observed.recent.calls[:1] for n, x in root.plain_tensors(c).items()
    }

    def filled(name: str, x: Tensor) -> Tensor:
        if name in rows and rows[name].shape == x.shape:
            return rows[name].to(x)
        if x.is_floating_point():
            return torch.rand(x.shape, generator=generator, device="cpu").to(x)
        return x

    return root.map(filled, zeros)


def for_the_file(prepared: Prepared, arguments: Arguments) -> Arguments:
    """Arguments whose tensors are the file's inputs.

    Those may be tensors inside the model, or states that it keeps, which are given as zeros.
    """
    root, kept = prepared.root, prepared.kept
    if not prepared.latest:  # as after a checkpoint: only planning finds the states
        with contextlib.suppress(Exception), prepared.as_in_a_file():  # the caller will meet it too
            last = prepared.last_arguments
            prepared.find_states(arguments if last is None else resized(prepared, last, {}, 0))
    if prepared.zones is None and not kept.places:
        return arguments
    typed = root.map(lambda _, x: x.to(float_type(prepared, x)), arguments)
    return at_border(prepared, kept.at_start(root, typed, prepared.last_arguments or typed))


def resized(
    prepared: Prepared, arguments: Arguments, axes: Mapping[str, int], size: int
) -> Arguments:
    """Zeros in the same shapes, but for one axis of each tensor that `axes` names."""
    device = prepared.device()

    def zeros(name: str, x: Tensor) -> Tensor:
        shape = [size if axis == axes.get(name) else n for axis, n in enumerate(x.shape)]
        return torch.zeros(shape, dtype=float_type(prepared, x), device=device)

    real = prepared.root.map(lambda _, x: torch.zeros_like(x, device=device), arguments)
    return prepared.root.map(zeros, real, unpack=True)


def float_type(prepared: Prepared, x: Tensor) -> torch.dtype:
    """The type in which the model takes `x` outside autocast."""
    weight = next(prepared.model.parameters(), x)
    return weight.dtype if x.is_floating_point() else x.dtype
