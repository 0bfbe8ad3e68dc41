"""Functions that have neither an op nor a written fallback.

The first of these that serves is taken: one covered op, a table, PyTorch's decomposition into
covered ops, and float.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.fallbacks import LOSS_WORDS, has_written_fallback, register_finder
from qat.core.op import UnsupportedOp
from qat.core.recipes import Recipe, only_reads_metadata, record
from qat.core.registry import SPELLINGS, Function, decomposes, parse, register_op
from qat.core.signatures import Signature, tensors_of
from qat.ops.functions import Table
from qat.ops.in_float import AnyFunction, Applied, FloatFunction, apply, float_recipe
from qat.ops.shape import alias_of
from qat.torch_compat.dispatch import is_operator, operator_name, undisturbed
from qat.torch_compat.functions import call_through_mode

_PROBES = -8.0, -2.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 8.0
_SYNONYMS = {
    **dict.fromkeys(["rpow", "ipow", "float_power"], "pow"),
    **dict.fromkeys(["mod", "rmod", "imod"], "remainder"),
    **dict.fromkeys(["floordiv", "rfloordiv", "ifloordiv"], "floor_divide"),
    **{"fix": "trunc", "sgn": "sign", "gammaln": "lgamma", "psi": "digamma"},
}


def _slice(x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    end = None if end is None or end >= x.shape[dim] else end
    return x[(*[slice(None)] * (dim % x.dim()), slice(start or None, end, step))]


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[tuple([slice(None) if index is None else index for index in indices])]


# Operators that are spelled otherwise in Python, or with other arguments.
_RESPELLED: dict[str, Callable[..., Tensor]] = {
    "alias": lambda x: x.view_as(x),
    "slice": _slice,
    "expand": lambda x, size, **_: x.expand(size),
    "copy": lambda x, source, *_: source.expand_as(x).clone(),
    "_softmax": lambda x, dim, _: x.softmax(dim),
    "_safe_softmax": lambda x, dim, *_: x.softmax(dim),
    "_log_softmax": lambda x, dim, _: x.log_softmax(dim),
    "constant_pad_nd": lambda x, pad, value=0: F.pad(x, pad, value=value),
    "_to_copy": lambda x, **_: x.clone(),
    "index": _index,
}


def _namesakes(name: str) -> list[Any]:
    prefix, _, rest = name.partition("_")
    own = [getattr(getattr(torch, prefix), rest, None)] if prefix in ("special", "linalg") else []
    return [*own, *(getattr(owner, name, None) for owner in (torch, F, Tensor))]


def _is_covered(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        if decomposes(function, args, kwargs) or has_written_fallback(function, args, kwargs):
            return True
        return function in SPELLINGS and bool(parse(function, args, kwargs))
    except (UnsupportedOp, TypeError):
        return False


def _covered(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], is_data: list[bool]) -> Any:
    """The covered function for an operator. Itself, if it will be a table."""
    name, tensors = operator_name(op), tensors_of(args, kwargs)
    if name == "_to_copy" and not (
        args[0].is_floating_point() and (kwargs.get("dtype") or torch.float32).is_floating_point
    ):
        return None
    if name == "index" and (any(is_data[1:]) or any(x.dtype == torch.bool for x in tensors)):
        return None
    if name in _RESPELLED:
        return _RESPELLED[name]
    for function in _namesakes(name):
        if callable(function) and _is_covered(function, args, kwargs):
            return function
    if torch.Tag.pointwise not in op.tags or not _has_one_operand(tensors, is_data):
        return None
    result = op(*args, **kwargs)
    return op if isinstance(result, Tensor) and result.is_floating_point() else None


def _has_one_operand(tensors: Sequence[Any], is_data: Sequence[bool]) -> bool:
    """Any other tensor has one element, and adds no axis."""
    data = [x for x, flag in zip(tensors, is_data, strict=True) if flag]
    others = [x for x, flag in zip(tensors, is_data, strict=True) if not flag]
    return (
        len(data) == 1
        and data[0].dtype.is_floating_point
        and all(set(x.shape) <= {1} and len(x.shape) <= len(data[0].shape) for x in others)
    )


def _pointwise(op: Any, *_: Any) -> Any:
    return op if torch.Tag.pointwise in op.tags or operator_name(op) == "_to_copy" else None


def _elementwise_recipe(signature: Signature) -> Recipe | None:
    if not _has_one_operand(signature.tensors, [x.is_data for x in signature.tensors]):
        return None
    if (recipe := record(signature, _pointwise)) is None or recipe.container:
        return None
    with undisturbed():
        values = recipe.values(signature.examples())
    # The mask of `tril` is a constant too. At some shapes it is uniform, but it is never a scalar.
    constants = [step for step in recipe.steps if not (step.is_data or step.name.endswith("_like"))]
    is_uniform = not any(values[slot].dim() for step in constants for slot in step.results)
    return recipe if is_uniform and values[recipe.results[0]].is_floating_point() else None


def _gives_float(recipe: Recipe, signature: Signature) -> bool:
    with undisturbed():
        return bool(recipe(*signature.examples()).is_floating_point())


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "").partition(".")[0].strip("_").removeprefix("special_")
    return _SYNONYMS.get(name, name.replace("arc", "a", name.startswith("arc")))


def _applied(signature: Signature, recipe: Recipe) -> Applied:
    function, is_data = signature.function, tuple(x.is_data for x in signature.tensors)
    overwrites = recipe.overwritten is not None
    return Applied(_name_of(function), function, signature.template, is_data, overwrites)


@functools.cache
def _op(kind: Any, name: str) -> AnyFunction:
    """One object for each, since plans are compared."""
    return kind.named(name)


def _as_table(signature: Signature, recipe: Recipe) -> Function:
    settings = _applied(signature, recipe)
    with undisturbed():
        probes = torch.tensor(_PROBES, device="cpu")
        is_regular = len(signature.tensors) == 1 and settings.on([probes], []).isfinite().all()
    settings = settings._replace(is_singular=not is_regular)
    return functools.partial(apply, _op(Table, settings.name), settings)


def _in_place(body: Function, position: int, *tensors: Tensor) -> Tensor:
    """The backward pass may need what the target held."""
    target = tensors[position]
    before = target.clone()
    return _overwrite(body(*[before if x is target else x for x in tensors]), target)


def _overwrite(value: Tensor, target: Tensor) -> Tensor:
    """From here on the target stands for the value, as the result of a reshape would."""
    return call_through_mode(_overwrite, (value, target), lambda x, y: y.copy_(x))


register_op(_overwrite)(lambda value, target: alias_of(value))


def _first_that_serves(signature: Signature) -> tuple[Function | None, Recipe | None]:
    covered = record(signature, _covered)
    steps = covered.data_steps if covered else []
    if covered and len(steps) <= 1 and not any(is_operator(step.function) for step in steps):
        return covered.__call__, covered
    if recipe := _elementwise_recipe(signature):
        return _as_table(signature, recipe), recipe
    is_circular = is_operator(signature.function) and len(steps) == 1
    if covered and not is_circular:
        return covered.__call__, covered
    if (recipe := float_recipe(signature)) and _gives_float(recipe, signature):
        settings = _applied(signature, recipe)
        return functools.partial(apply, _op(FloatFunction, settings.name), settings), recipe
    return None, None


@register_finder
def _find(signature: Signature) -> Function | None:
    name = _name_of(signature.function)
    # A signature does not tell a list from a tuple, as an index does. A loss is to be refused,
    # since it shows that some labels are not listed.
    if name in ("getitem", "setitem") or any(word in name for word in LOSS_WORDS):
        return None
    if only_reads_metadata(signature):
        return None
    body, recipe = _first_that_serves(signature)
    if body is None or recipe is None or recipe.overwritten is None:
        return body
    return functools.partial(_in_place, body, recipe.overwritten)
