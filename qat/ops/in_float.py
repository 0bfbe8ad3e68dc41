"""Any function in float in the file, if its operators have float forms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from qat.core.constants import require_finite
from qat.core.op import Call, Lowering, Op, UnsupportedOp
from qat.core.recipes import Recipe, Step, record
from qat.core.registry import primitive
from qat.core.signatures import Signature, Slot, Template, described, signature_of
from qat.numerics.scales import FLOAT32_WHOLE_MAX
from qat.ops.float_forms import OTHERS, POINTWISE, Real, expanded, if_equal, trunc
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.torch_compat.dispatch import operator_name

_BITWISE = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor", "not")}


class Applied(NamedTuple):
    """One of PyTorch's functions with its arguments. The tensors are operands and parameters."""

    name: str
    function: Callable[..., Tensor]
    template: Template
    is_operand: tuple[bool, ...] = (True,)
    overwrites: bool = False  # its first argument
    is_singular: bool = False  # whether it lacks a finite value somewhere

    def tensors(self, operands: Sequence[Any], parameters: Sequence[Any]) -> list[Any]:
        kinds = list(parameters), list(operands)
        return [kinds[int(is_operand)].pop(0) for is_operand in self.is_operand]

    def arguments(self, tensors: Sequence[Any]) -> tuple[Any, dict[str, Any]]:
        return self.template.filled(lambda x: tensors[x.index] if isinstance(x, Slot) else x)

    def on(self, operands: Sequence[Tensor], parameters: Sequence[Tensor | None]) -> Tensor:
        first, *others = self.tensors(operands, parameters)
        args, kwargs = self.arguments([first.clone() if self.overwrites else first, *others])
        return self.function(*args, **kwargs)


class AnyFunction(Op):
    absorbs_clamp = False

    @classmethod
    def named(cls, name: str) -> Self:
        """An op for a function that a model turns out to use. The table of ops does not list it."""
        op = cls.__new__(cls)
        op.name = name
        return op

    def compute(self, call: Call[Applied]) -> Tensor:
        return call.settings.on(call.operands, call.parameters)

    def call(self, settings: Applied, *tensors: Tensor) -> Call:
        pairs = list(zip(tensors, settings.is_operand, strict=True))
        operands = tuple([x for x, is_operand in pairs if is_operand])
        return Call(self, operands, settings, tuple([x for x, is_own in pairs if not is_own]))


class FloatFunction(AnyFunction):
    activation_bits = ()

    def compute(self, call: Call[Applied]) -> Tensor:
        # Rounding leaves minus zeros, which a file lacks and which `atan2` would tell apart.
        return call.settings.on([x + 0.0 for x in call.operands], call.parameters)

    def lower(self, builder: Builder, job: Lowering[Applied]) -> Value:
        operands = [Real(builder, builder.arrange(x), x.shape) for x in job.operands]
        result = lower_in_float(builder, job.settings, operands, job.parameters)
        return Value.stored(result.tensor).reshaped(result.shape)


@primitive
def apply(op: AnyFunction, settings: Applied, *tensors: Tensor) -> Call:
    return op.call(settings, *tensors)


def _form_of(name: str) -> Callable[..., Real] | None:
    return POINTWISE.get(_BITWISE.get(name, name)) or OTHERS.get(name)


def _spell(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], _: list[bool]) -> Any:
    name = operator_name(op)
    if name in _BITWISE and args[0].dtype != torch.bool:
        return None
    if name == "index":
        is_plain = all(x is not None and x.dtype != torch.bool for x in args[1])
        fits = len(args[1]) == args[0].dim() and args[0].numel() <= FLOAT32_WHOLE_MAX
        return op if is_plain and fits else None
    return op if _form_of(name) or name in ("expand", "_to_copy") else None


@functools.lru_cache(maxsize=256)
def float_recipe(signature: Signature) -> Recipe | None:
    """None unless the function has one float result, and all of its steps have float forms."""
    recipe = record(signature, _spell)
    return recipe if recipe and recipe.container is None else None


def _recipe_for(settings: Applied, tensors: Sequence[Tensor]) -> Recipe:
    description = described(*settings.arguments(tensors), settings.is_operand)
    assert description is not None
    if (recipe := float_recipe(signature_of(settings.function, description))) is None:
        raise UnsupportedOp(f"{settings.name} has no float form")
    return recipe


def require_float_form(settings: Applied) -> None:
    """For an elementwise function, whose form does not depend on shapes."""
    _recipe_for(settings, [torch.empty(1, device="meta") for _ in settings.is_operand])


def lower_in_float(
    builder: Builder, settings: Applied, operands: Sequence[Real], parameters: Sequence[Any]
) -> Real:
    for parameter in parameters:
        require_finite(builder, parameter)
    likes = [torch.ones(x.shape, dtype=torch.float32, device="cpu") for x in operands]
    tensors = settings.tensors(likes, [parameter.detach().cpu() for parameter in parameters])
    recipe = _recipe_for(settings, tensors)
    # These give every shape and type, and the values of the constants.
    values = recipe.values(tensors)
    given = enumerate(settings.tensors(operands, [None] * len(parameters)))
    reals: dict[int, Real] = {slot: x for slot, x in given if x is not None}

    def real_of(x: Any) -> Any:
        if isinstance(x, Slot) and x.index not in reals:
            reals[x.index] = Real.constant(builder, values[x.index])
        return reals[x.index] if isinstance(x, Slot) else x

    for step in recipe.data_steps:
        (slot,) = step.results
        reals[slot] = _lower_step(step, *step.template.filled(real_of), values[slot])
    return reals[recipe.results[0]]


def _lower_step(step: Step, args: Any, kwargs: dict[str, Any], like: Tensor) -> Real:
    if step.name == "_to_copy" and not like.is_floating_point():
        return if_equal(args[0], 0, 0, 1) if like.dtype == torch.bool else trunc(args[0])
    result = form(*args, **kwargs) if (form := _form_of(step.name)) else args[0]
    is_whole = result.tensor.size == like.numel()
    return result.reshape(like.shape) if is_whole else expanded(result, tuple(like.shape))
