"""The entry points: they choose a back end, allocate for it and connect it to autograd."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qat.kernels.fast_paths import on_cpu, on_gpu
from qat.kernels.recurrent import reference
from qat.kernels.recurrent.buffers import (
    GruGradients,
    GruInputs,
    GruTape,
    LstmGradients,
    LstmInputs,
    LstmTape,
)


def lstm(given: LstmInputs) -> tuple[Tensor, Tensor, list[Tensor]]:
    """See `reference.lstm`. A raw value that only an absent feature needs may be empty."""
    if not _is_fused(given.sums):
        return reference.lstm(given)
    y, c, *raw, gates = _Lstm.apply(*(x.contiguous() for x in given))
    return y, c, [*raw, gates.chunk(4, 2)[1]]


def gru(given: GruInputs, reset_after: bool, hard: bool) -> Tensor:
    if not _is_fused(given.sums):
        return reference.gru(given, reset_after, hard)
    return _Gru.apply(reset_after, hard, *(x.contiguous() for x in given))


def _is_fused(x: Tensor) -> bool:
    return (on_cpu(x) or on_gpu(x)) and x.dtype == torch.float32 and x.numel() > 0


@functools.cache
def _backend(kind: str, is_gpu: bool) -> ModuleType:
    name = "gpu" if is_gpu else f"cpu_{kind}"
    return importlib.import_module(f"qat.kernels.recurrent.{name}")


def _outer(gradient: Tensor, x: Tensor) -> Tensor:
    """A weight matrix's gradient, summed over time and batch in one product."""
    return gradient.flatten(0, 1).T @ x.flatten(0, 1)


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        tape = LstmTape(*torch.ops.qat.lstm_forward(list(tensors)))
        ctx.save_for_backward(*tensors[1:], *tape)  # the sums are not needed again
        ctx.set_materialize_grads(False)
        count = len(tape.unprojected)
        raw_unprojected = tape.gates[:count].chunk(4, 2)[3] * tape.cells[1 : count + 1].tanh()
        raw = tape.raw_ys, tape.raw_cells, raw_unprojected, tape.raw_sums, tape.gates
        ctx.mark_non_differentiable(*raw)
        return tape.ys[1:].clone(), tape.cells[-1].clone(), *raw

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor | None, dc: Tensor | None, *_: None) -> tuple[Any, ...]:
        saved, count = ctx.saved_tensors, len(LstmInputs._fields) - 1
        tape = LstmTape(*saved[count:])
        given = LstmInputs(tape.gates, *saved[:count])
        dy = torch.zeros_like(tape.raw_ys) if dy is None else dy.contiguous()
        dc = given.c[:0] if dc is None else dc.contiguous()
        d = LstmGradients(*torch.ops.qat.lstm_backward(list(given), list(tape), dy, dc))

        peepholes = norm = projection = None
        if len(given.peepholes):
            i, f, _g, o = d.sums.chunk(4, 2)
            products = i * tape.cells[:-1], f * tape.cells[:-1], o * tape.cells[1:]
            peepholes = torch.stack([product.sum((0, 1)) for product in products])
        if len(given.norm):
            terms = d.norm_outputs * tape.normalized, d.norm_outputs
            norm = torch.stack([term.sum((0, 1)) for term in terms])
        if len(given.projection):
            projection = _outer(d.raw_ys, tape.unprojected)
        weights = _outer(d.sums, tape.ys[:-1])
        return d.sums, d.h, d.c, weights, peepholes, norm, projection, None, None, None


class _Gru(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, reset_after: bool, hard: bool, *tensors: Tensor) -> Tensor:
        tape = GruTape(*torch.ops.qat.gru_forward(list(tensors), reset_after, hard))
        ctx.save_for_backward(*tensors[1:], *tape)
        ctx.reset_after, ctx.hard = reset_after, hard
        return tape.ys[1:].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        saved, count = ctx.saved_tensors, len(GruInputs._fields) - 1
        tape = GruTape(*saved[count:])
        arguments = [tape.gates, *saved[:count]], list(tape), dy.contiguous()
        d = GruGradients(*torch.ops.qat.gru_backward(*arguments, ctx.reset_after, ctx.hard))
        gates, before = d.sums[..., : 2 * dy.shape[2]], tape.ys[:-1]
        if ctx.reset_after and on_gpu(dy):  # three launches fewer, for the memory of a copy
            recurrent = torch.cat([gates, d.candidate], 2)
            weights, bias = _outer(recurrent, before), recurrent.sum((0, 1))
        else:
            candidate = _outer(d.candidate, before if ctx.reset_after else tape.partial)
            weights = torch.cat([_outer(gates, before), candidate])
            bias = torch.cat([gates.sum((0, 1)), d.candidate.sum((0, 1))])
        return None, None, d.sums, d.h, weights, bias, None, None, None


def _lstm_tape(tensors: list[Tensor]) -> list[Tensor]:
    given = LstmInputs(*tensors)
    (steps, batch, width), outputs = given.sums.shape, given.h.shape[1]
    normed = steps if len(given.norm) else 0
    sizes = LstmTape(
        ys=(steps + 1, outputs),
        cells=(steps + 1, width // 4),
        gates=(steps, width),
        raw_ys=(steps, outputs),
        raw_cells=(steps, width // 4),
        unprojected=(steps if len(given.projection) else 0, width // 4),
        raw_sums=(normed, width),
        normalized=(normed, width),
        inverse_deviations=(normed, 4),
    )
    return [given.sums.new_empty(length, batch, size) for length, size in sizes]


def _lstm_forward(tensors: list[Tensor]) -> list[Tensor]:
    given, tape = LstmInputs(*tensors), LstmTape(*_lstm_tape(tensors))
    _backend("lstm", on_gpu(given.h)).lstm_forward(given, tape)
    return list(tape)


def _lstm_gradients(
    given: list[Tensor], tape: list[Tensor], dy: Tensor, dc: Tensor
) -> list[Tensor]:
    inputs, saved = LstmInputs(*given), LstmTape(*tape)
    likes = inputs.sums, inputs.h, inputs.c, dy[: len(saved.unprojected)], saved.normalized
    return [like.new_empty(like.shape) for like in likes]


def _lstm_backward(given: list[Tensor], tape: list[Tensor], dy: Tensor, dc: Tensor) -> list[Tensor]:
    d = LstmGradients(*_lstm_gradients(given, tape, dy, dc))
    _backend("lstm", on_gpu(dy)).lstm_backward(LstmInputs(*given), LstmTape(*tape), d, dy, dc)
    return list(d)


def _gru_tape(tensors: list[Tensor], *_: bool) -> list[Tensor]:
    sums = GruInputs(*tensors).sums
    steps, batch, width = sums.shape
    sizes = GruTape(ys=(steps + 1, width // 3), gates=(steps, width), partial=(steps, width // 3))
    return [sums.new_empty(length, batch, size) for length, size in sizes]


def _gru_forward(tensors: list[Tensor], *flags: bool) -> list[Tensor]:
    given, tape = GruInputs(*tensors), GruTape(*_gru_tape(tensors))
    _backend("gru", on_gpu(given.h)).gru_forward(given, tape, *flags)
    return list(tape)


def _gru_gradients(given: list[Tensor], tape: list[Tensor], dy: Tensor, *_: bool) -> list[Tensor]:
    inputs = GruInputs(*given)
    return [like.new_empty(like.shape) for like in (inputs.sums, inputs.h, dy)]


def _gru_backward(
    given: list[Tensor], tape: list[Tensor], dy: Tensor, *flags: bool
) -> list[Tensor]:
    d = GruGradients(*_gru_gradients(given, tape, dy))
    _backend("gru", on_gpu(dy)).gru_backward(GruInputs(*given), GruTape(*tape), d, dy, *flags)
    return list(d)


_library = torch.library.Library("qat", "FRAGMENT")
_FLAGS = "bool reset_after, bool hard"
for _name, _more, _real, _fake in (
    ("lstm_forward", "", _lstm_forward, _lstm_tape),
    ("lstm_backward", ", Tensor[] tape, Tensor dy, Tensor dc", _lstm_backward, _lstm_gradients),
    ("gru_forward", f", {_FLAGS}", _gru_forward, _gru_tape),
    ("gru_backward", f", Tensor[] tape, Tensor dy, {_FLAGS}", _gru_backward, _gru_gradients),
):
    _library.define(f"{_name}(Tensor[] given{_more}) -> Tensor[]")
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qat::{_name}", _fake)
