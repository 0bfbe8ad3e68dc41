"""Complex tensors. Each stands for a real one with a last axis of two, on which the ops run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.op import Call, Lowering
from qat.core.powers import Spectral
from qat.core.registry import primitive, register_complex, register_decomposition, register_op
from qat.ops.block_scaling import row_norms, sizes
from qat.ops.rows import as_rows
from qat.ops.shape import alias_of
from qat.tflite import ops
from qat.tflite.builder import Builder
from qat.tflite.layout import Value
from qat.tflite.ops.pointwise import FLOAT_ONLY

register_op(torch.view_as_real, torch.view_as_complex)(alias_of)


class Magnitude(Spectral):
    """Of the pairs along the last axis."""

    saves_operands = True

    def compute(self, call: Call[None]) -> Tensor:
        return as_complex(call.operands[0]).abs()  # whose gradient at zero is zero

    def lower(self, builder: Builder, job: Lowering[None]) -> Value:
        (x,) = job.operands
        pairs, result_in = as_rows(builder, x, [len(x.shape) - 1], keepdim=False)
        if job.output:
            return result_in(row_norms(builder, sizes(builder, pairs), job.output))
        both = builder.emit(ops.Mul(), [pairs, pairs], pairs.shape, None, helper=True)
        terms = builder.split(both, 1, 2)
        power = builder.emit(ops.Add(), terms, terms[0].shape, None, helper=True)
        return result_in(builder.emit(FLOAT_ONLY["SQRT"](), [power], power.shape, None))


MAGNITUDE = Magnitude("magnitude")


@primitive
def _magnitude(pairs: Tensor) -> Call:
    return Call(MAGNITUDE, (pairs,), None)


def as_complex(pairs: Tensor) -> Tensor:
    *others, last = pairs.stride()
    is_paired = last == 1 and not any(stride % 2 for stride in others)
    copied = pairs if is_paired else pairs.clone(memory_format=torch.contiguous_format)
    return torch.view_as_complex(copied)


def pairs_of(z: Tensor) -> Tensor:
    is_lazy = not torch.compiler.is_compiling() and z.is_conj()  # which Dynamo cannot ask
    return torch.view_as_real(z.resolve_conj() if is_lazy else z)


def _getter(name: str) -> Callable[..., Tensor]:
    return getattr(Tensor, name).__get__


def _is_complex(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_complex()


def _is_real(x: Any) -> bool:
    return isinstance(x, int | float) or (isinstance(x, Tensor) and not x.is_complex())


def _is_of_float32(real: Tensor, imag: Tensor) -> bool:
    return real.dtype == imag.dtype == torch.float32 and real.shape == imag.shape


@register_decomposition(torch.complex, when=_is_of_float32)
def _complex(real: Tensor, imag: Tensor) -> Tensor:
    return as_complex(torch.stack([real, imag], -1))


@register_complex(torch.abs, torch.absolute, Tensor.abs, Tensor.absolute, Tensor.__abs__)
def _abs(input: Tensor) -> Tensor:
    return _magnitude(pairs_of(input))


@register_complex(torch.real, _getter("real"))
def _real(input: Tensor) -> Tensor:
    return pairs_of(input)[..., 0]


@register_complex(torch.imag, _getter("imag"))
def _imag(input: Tensor) -> Tensor:
    return pairs_of(input)[..., 1]


@register_complex(torch.conj, Tensor.conj, torch.conj_physical, Tensor.conj_physical)
def _conj(input: Tensor) -> Tensor:
    return torch.complex(input.real, -input.imag)


@register_complex(torch.angle, Tensor.angle)
def _angle(input: Tensor) -> Tensor:
    return torch.atan2(input.imag, input.real)


@register_decomposition(torch.polar, when=lambda abs, angle: _is_of_float32(abs, angle))
def _polar(abs: Tensor, angle: Tensor) -> Tensor:
    return torch.complex(abs * angle.cos(), abs * angle.sin())


@register_complex(torch.exp, Tensor.exp)
def _exp(input: Tensor) -> Tensor:
    return _polar(input.real.exp(), input.imag)


@register_complex(torch.cat, torch.concat)
def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return as_complex(torch.cat([_as_pairs(x) for x in tensors], dim - (dim < 0)))


@register_complex(torch.stack)
def _stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return as_complex(torch.stack([_as_pairs(x) for x in tensors], dim - (dim < 0)))


def _pads_zeros(input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> bool:
    return mode == "constant" and not value


@register_complex(F.pad, when=_pads_zeros)
def _pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    return as_complex(F.pad(pairs_of(input), (0, 0, *pad)))


@register_complex(Tensor.__getitem__)
def _index(input: Tensor, index: Any) -> Tensor:
    parts = index if isinstance(index, tuple) else (index,)
    return as_complex(pairs_of(input)[(*parts, slice(None))])


def _register_permutation(function: Callable[..., Tensor]) -> None:
    @register_complex(function)
    def permute(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        order = function(torch.empty(tuple(range(input.dim()))), *args, **kwargs).shape
        return as_complex(pairs_of(input).permute(*order, input.dim()))


for _name in "transpose", "permute", "swapaxes", "movedim":
    _register_permutation(getattr(torch, _name))
    _register_permutation(getattr(Tensor, _name))
_register_permutation(_getter("mT"))


def _scales(input: Any, other: Any, **options: Any) -> bool:
    return _is_complex(input) and _is_real(other) and not any(options.values())


def _register_scaling(function: Callable[..., Tensor]) -> None:
    @register_complex(function, when=_scales)
    def scale(input: Tensor, other: Any, **options: Any) -> Tensor:
        has_axes = isinstance(other, Tensor) and other.dim() > 0
        return as_complex(function(pairs_of(input), other.unsqueeze(-1) if has_axes else other))


for _function in torch.div, Tensor.div, Tensor.__truediv__, Tensor.div_, Tensor.mul_:
    _register_scaling(_function)


def _is_product(input: Any, other: Any) -> bool:
    return all(_is_complex(x) or _is_real(x) or isinstance(x, complex) for x in (input, other))


@register_complex(torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__, when=_is_product)
def _multiply(input: Any, other: Any) -> Tensor:
    z, w = (input, other) if _is_complex(input) or isinstance(other, complex) else (other, input)
    if _is_real(z):  # times a number such as 1j
        dtype = torch.promote_types(z.dtype, torch.float32)
        return as_complex(z.unsqueeze(-1) * z.new_tensor([w.real, w.imag], dtype=dtype))
    if _is_real(w):
        return as_complex(
            pairs_of(z) * (w.unsqueeze(-1) if isinstance(w, Tensor) and w.dim() else w)
        )
    a, b, c, d = z.real, z.imag, w.real, w.imag
    return torch.complex(a * c - b * d, a * d + b * c)


def _are_tensors(input: Any, other: Any, **options: Any) -> bool:
    return isinstance(input, Tensor) and isinstance(other, Tensor) and not options


def _as_pairs(x: Tensor) -> Tensor:
    return pairs_of(x) if x.is_complex() else F.pad(x.unsqueeze(-1), (0, 1))


def _register_sum(function: Callable[..., Tensor]) -> None:
    @register_complex(function, when=_are_tensors)
    def add(input: Tensor, other: Tensor) -> Tensor:
        return as_complex(function(_as_pairs(input), _as_pairs(other)))


for _sum in torch.add, Tensor.add, Tensor.__add__, torch.sub, Tensor.sub, Tensor.__sub__:
    _register_sum(_sum)
