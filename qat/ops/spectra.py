"""Fourier transforms of real signals, and their inverse. A complex result is a last axis of two."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.core.constants import require_finite
from qat.core.op import Call, Lowering, UnsupportedOp
from qat.core.powers import Spectral
from qat.core.registry import primitive, register_complex, register_decomposition
from qat.numerics.scales import INT8_MAX, WEIGHT_SCALE_FLOOR, QuantParams
from qat.ops.complex_values import as_complex, pairs_of
from qat.tflite import graph, ops
from qat.tflite.builder import Builder
from qat.tflite.graph import Operator
from qat.tflite.layout import Shape, Value

_MOST_EDGE_GAIN = 32  # on the rounding of the samples that few frames cover


class StftSettings(NamedTuple):
    size: int
    hop: int
    gain: float
    onesided: bool


class Stft(Spectral):
    """From [..., samples] to [..., bins, frames, 2], as a strided convolution.

    It does not pad. The parameter is the window.
    """

    def compute(self, call: Call[StftSettings]) -> Tensor:
        (x,), (size, hop, gain, onesided), (window,) = call.operands, call.settings, call.parameters
        frames = x.to(torch.promote_types(x.dtype, torch.float32)).unfold(-1, size, hop)
        frames = frames if window is None else frames * window
        spectra = (torch.fft.rfft if onesided else torch.fft.fft)(frames)
        return torch.view_as_real(spectra.mT) * gain

    def lower(self, builder: Builder, job: Lowering[StftSettings]) -> Value:
        (x,), (size, hop, gain, onesided), (window,) = job.operands, job.settings, job.parameters
        require_finite(builder, window)
        *batch, length = x.shape
        bins, frames = size // 2 + 1 if onesided else size, (length - size) // hop + 1
        basis = torch.fft.fft(torch.eye(size, dtype=torch.float64, device="cpu"))[:bins] * gain
        basis = basis if window is None else basis * window.detach().cpu()
        weights = torch.view_as_real(basis).mT.reshape(2 * bins, 1, size, 1)
        rows, rank = math.prod(batch), len(batch)
        samples = builder.reshape(builder.arrange(x), (1, rows, length, 1))
        operator, shape = ops.Conv2d(stride_w=hop), (1, rows, frames, 2 * bins)
        result = _convolve_finely(builder, operator, samples, weights, shape, job.output)
        order = (*range(rank), rank + 1, rank, rank + 2)
        return Value.held(result, (*batch, bins, frames, 2), order)


class IstftSettings(NamedTuple):
    size: int
    hop: int
    center: bool
    normalized: bool
    length: int | None


class Istft(Spectral):
    """From [..., bins, frames, 2] to [..., samples], as a convolution that gives a hop a frame.

    The parameter is the window.
    """

    saves_operands = True

    def compute(self, call: Call[IstftSettings]) -> Tensor:
        (size, hop, center, normalized, length), (window,) = call.settings, call.parameters
        spectra = as_complex(call.operands[0])
        return torch.istft(spectra, size, hop, size, window, center, normalized, length=length)

    def check_call(self, call: Call[IstftSettings], is_constant: Sequence[bool]) -> None:
        (window,), frames = call.parameters, call.operands[0].shape[-2]
        assert window is not None
        if (
            not window.is_meta
            and _envelope(call.settings, window, frames)[2].max() > _MOST_EDGE_GAIN
        ):
            raise UnsupportedOp(
                "istft would magnify the rounding of samples at the very end of a window. Give it "
                "center=True, and a length that is a multiple of the hop"
            )

    def lower(self, builder: Builder, job: Lowering[IstftSettings]) -> Value:
        (x,), (size, hop, _, normalized, length), (window,) = (
            job.operands,
            job.settings,
            job.parameters,
        )
        assert window is not None
        require_finite(builder, window)
        *batch, bins, frames, _ = x.shape
        rank, rows, taps = len(batch), math.prod(batch), math.ceil(size / hop)
        steady, span, gains = _envelope(job.settings, window, frames)
        units = torch.eye(2 * bins, dtype=torch.float64, device="cpu").view(-1, bins, 2)
        basis = torch.fft.irfft(as_complex(units), size, norm="ortho" if normalized else None)
        basis = F.pad(basis * window.detach().cpu(), (0, taps * hop - size))
        weights = (basis.view(-1, taps, hop) / steady).flip(1).permute(2, 1, 0)[:, None]

        order = (*range(rank), rank + 1, rank, rank + 2)
        source = builder.reshape(builder.arrange(x, order), (1, rows, frames, 2 * bins))
        first, count = span.start // hop, math.ceil(span.stop / hop)
        before, after = taps - 1 - first, max(count - frames, 0)
        source = builder.pad(source, [(0, 0), (0, 0), (before, after), (0, 0)])
        shape = 1, rows, frames + after - first, hop
        hops = _convolve_finely(builder, ops.Conv2d(), source, weights, shape, job.output)
        kept = range(span.start - first * hop, span.stop - first * hop)
        samples = builder.slice(
            builder.reshape(hops, (rows, hops.size // rows)), [range(rows), kept]
        )
        samples = _with_edge_gains(builder, samples, gains)
        samples = builder.pad(samples, [(0, 0), (0, (length or len(span)) - len(span))])
        return Value.stored(samples).reshaped((*batch, samples.shape[1]))


def _with_edge_gains(builder: Builder, samples: graph.Tensor, gains: Tensor) -> graph.Tensor:
    """The samples between the ends are left alone, so that no constant grows with the length."""
    (rows, length), steady = samples.shape, ((gains - 1).abs() <= 2**-20).nonzero()
    start, stop = (int(steady[0]), int(steady[-1]) + 1) if len(steady) else (0, 0)
    parts = []
    for span in filter(None, (range(start), range(start, stop), range(stop, length))):
        part, own = builder.slice(samples, [range(rows), span]), gains[None, span.start : span.stop]
        if (own - 1).abs().max() > 2**-20:
            q = samples.quantization and QuantParams((_MOST_EDGE_GAIN * 2.0**-14,), bits=16)
            data = q.quantize(own) if q else own.float()
            inputs = [part, builder.constant(f"{builder.scope}/envelope", data, q)]
            scaled = builder.emit(ops.Mul(), inputs, part.shape, part.quantization, helper=True)
            part = builder.requantize(scaled, part.quantization)
        parts.append(part)
    return builder.concatenate(parts, 1)


def _envelope(settings: IstftSettings, window: Tensor, frames: int) -> tuple[Tensor, range, Tensor]:
    """The overlapped squares of the window over one hop, the samples that are kept, and the gain
    that each needs for the frames that it lacks at the ends."""
    size, hop, center, _, length = settings
    squares = F.pad(window.detach().cpu().double().square(), (0, -size % hop)).view(-1, hop)
    sums = squares.new_zeros(frames + len(squares) - 1, hop)
    for tap, part in enumerate(squares):
        sums[tap : tap + frames] += part
    start, total = size // 2 * center, (frames - 1) * hop + size
    span = range(start, total - start if length is None else min(start + length, total))
    return squares.sum(0), span, (squares.sum(0) / sums).flatten()[span.start : span.stop]


def _convolve_finely(
    builder: Builder,
    operator: Operator,
    x: graph.Tensor,
    weights: Tensor,
    shape: Shape,
    output: QuantParams | None,
) -> graph.Tensor:
    """With a high and a low byte of each weight. One byte leaks a loud bin into all, at -50 dB."""

    weights = weights.contiguous()

    def convolved(data: Tensor, scale: float | None) -> graph.Tensor:
        kinds = [None] * 2 if scale is None else [QuantParams((scale * s,)) for s in (1, x.q.scale)]
        zeros = torch.zeros(len(data), dtype=torch.int64 if scale else data.dtype, device="cpu")
        each = zip(("weight", "bias"), (data, zeros), kinds, strict=True)
        constants = [builder.constant(f"{builder.scope}/{name}", d, q) for name, d, q in each]
        return builder.emit(operator, [x, *constants], shape, output, helper=True)

    if output is None:
        return convolved(weights.float(), None)
    coarse = max(float(weights.abs().max()) / INT8_MAX, WEIGHT_SCALE_FLOOR)
    output = output.widened_to(x.q.scale * coarse / 64)  # the kernel's greatest multiplier
    high = (weights / coarse).round()
    low = ((weights / coarse - high) * 2 * INT8_MAX).round()
    parts = (high, coarse), (low, coarse / 2 / INT8_MAX)
    terms = [convolved(part.to(torch.int8), scale) for part, scale in parts]
    return builder.emit(ops.Add(), terms, shape, output)


STFT, ISTFT = Stft("stft"), Istft("istft")


@primitive
def _transform(input: Tensor, settings: StftSettings, window: Tensor | None) -> Call:
    return Call(STFT, (input,), settings, (window,))


def _is_real_stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> bool:
    """PyTorch's own function has the errors for the calls that are not."""
    length, hop = win_length or n_fft, n_fft // 4 if hop_length is None else hop_length
    has_window = window is None or (window.is_floating_point() and window.shape == (length,))
    is_signal = input.is_floating_point() and input.dim() in (1, 2) and input.numel() > 0
    fits = is_signal and 0 < length <= n_fft <= input.shape[-1] + center * (n_fft // 2 * 2)
    return fits and has_window and hop > 0 and return_complex is not None and not align_to_window


@register_decomposition(torch.stft, Tensor.stft, when=_is_real_stft)
def _stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    if center:
        padded = F.pad(input.unsqueeze(-2), (n_fft // 2, n_fft // 2), pad_mode)
        input = padded.squeeze(-2)
    if win_length not in (None, n_fft):
        window = _centered(input.new_ones(win_length) if window is None else window, n_fft)
    gain = n_fft**-0.5 if normalized else 1.0
    settings = StftSettings(n_fft, hop_length or n_fft // 4, gain, onesided is not False)
    parts = _transform(input, settings, window)
    return as_complex(parts) if return_complex else parts


def _centered(window: Tensor, size: int) -> Tensor:
    spare = size - len(window)
    return F.pad(window, (spare // 2, spare - spare // 2)) if spare else window


@primitive
def _invert(pairs: Tensor, settings: IstftSettings, window: Tensor) -> Call:
    return Call(ISTFT, (pairs,), settings, (window,))


def _is_real_istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> bool:
    size = win_length or n_fft
    has_window = window is None or (window.is_floating_point() and window.shape == (size,))
    is_half = input.is_complex() and input.dim() in (2, 3) and input.shape[-2] == n_fft // 2 + 1
    fits = size <= n_fft and hop_length != 0 and onesided is not False
    return is_half and has_window and fits and not return_complex


@register_decomposition(torch.istft, Tensor.istft, when=_is_real_istft)
def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    pairs = pairs_of(input)
    window = pairs.new_ones(win_length or n_fft) if window is None else window
    settings = IstftSettings(n_fft, hop_length or n_fft // 4, center, normalized, length)
    return _invert(pairs, settings, _centered(window, n_fft))


def _is_real_signal(input: Tensor, n: int | None = None, dim: int = -1, norm: Any = None) -> bool:
    is_valid = norm in (None, "backward", "ortho", "forward") and (n is None or n > 0)
    return input.is_floating_point() and input.dim() > 0 and input.numel() > 0 and is_valid


def _register_transform(function: Any, onesided: bool) -> None:
    @register_decomposition(function, when=_is_real_signal)
    def transform(input: Tensor, n: int | None = None, dim: int = -1, norm: Any = None) -> Tensor:
        axis, last = dim % input.dim(), input.dim() - 1
        rows = input if axis == last else input.transpose(axis, last)
        size = n or rows.shape[-1]
        rows = rows if size == rows.shape[-1] else F.pad(rows, (0, size - rows.shape[-1]))
        gain = {"ortho": size**-0.5, "forward": 1 / size}.get(norm, 1.0)
        flat = _transform(rows.reshape(-1, size), StftSettings(size, size, gain, onesided), None)
        parts = flat.reshape(*rows.shape[:-1], -1, 2)
        return as_complex(parts if axis == last else parts.transpose(axis, last))


_register_transform(torch.fft.rfft, onesided=True)
_register_transform(torch.fft.fft, onesided=False)


def _is_half_spectrum(input: Tensor, n: int | None = None, dim: int = -1, norm: Any = None) -> bool:
    is_valid = norm in (None, "backward", "ortho", "forward") and input.dim() > 0
    return is_valid and input.numel() > 0 and (2 * input.shape[dim] - 2 if n is None else n) > 0


@register_complex(torch.fft.irfft, when=_is_half_spectrum)
def _irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: Any = None) -> Tensor:
    axis, last = dim % input.dim(), input.dim() - 1
    pairs = pairs_of(input) if axis == last else pairs_of(input).transpose(axis, last)
    size = n or 2 * pairs.shape[-2] - 2
    if lacking := size // 2 + 1 - pairs.shape[-2]:
        pairs = F.pad(pairs, (0, 0, 0, lacking))
    settings = IstftSettings(size, size, False, norm == "ortho", None)
    flat = _invert(pairs.reshape(-1, size // 2 + 1, 1, 2), settings, pairs.new_ones(size))
    rows = (flat * size if norm == "forward" else flat).reshape(*pairs.shape[:-2], size)
    return rows if axis == last else rows.transpose(axis, last)
