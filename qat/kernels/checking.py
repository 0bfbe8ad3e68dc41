"""Whether inputs are finite and constants are as they were, in one wait for the device."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from qat.kernels.fast_paths import gpu_integer, on_gpu

_MOST_AT_ONCE = 2**24  # elements that the plain code copies together to compare them


class Span(NamedTuple):
    """float32 values that lie in a storage from some byte on, as they do in their copy."""

    storage: torch.UntypedStorage
    start: int
    copy: Tensor

    def view(self) -> Tensor:
        offset = self.start // self.copy.itemsize
        return self.copy.new_empty(0).set_(
            self.storage, offset, self.copy.shape, self.copy.stride()
        )


def faults_in(
    rows: Sequence[Tensor], operands: Sequence[Tensor], spans: Sequence[Span]
) -> tuple[list[float], list[bool], list[bool]]:
    """The values of the `rows`, which operands are not finite, and which spans may differ."""
    device = operands[0].device
    if not (on_gpu(operands[0]) and _suit_kernel(operands)):
        return _reference(rows, operands, spans)
    pieces, owners = _pieces(_places(spans), device)
    dense = [x if _is_dense(x) else x.contiguous() for x in operands]
    values, not_finite, differ = gpu_integer().check(pieces, rows, dense)
    changed = [False] * len(spans)
    for owner, differs in zip(owners, differ, strict=True) if any(differ) else ():
        changed[owner] |= bool(differs)
    return values, not_finite, changed


def expect(spans: Sequence[Span]) -> None:
    """Upload now what `faults_in` needs for these spans, so that it will wait only once."""
    if spans and on_gpu(spans[0].copy):
        _pieces(_places(spans), spans[0].copy.device)


def _places(spans: Sequence[Span]) -> tuple[tuple[int, int, int], ...]:
    return tuple((s.storage.data_ptr() + s.start, s.copy.data_ptr(), s.copy.numel()) for s in spans)


def _suit_kernel(operands: Sequence[Tensor]) -> bool:
    return len(operands) <= gpu_integer().MOST_CHECKED and all(
        x.dtype == torch.float32 and x.device == operands[0].device and x.numel() for x in operands
    )


def _is_dense(x: Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order."""
    return x.is_contiguous() or x.permute(x.dim_order()).is_contiguous()


@functools.lru_cache(maxsize=64)
def _pieces(
    places: tuple[tuple[int, int, int], ...], device: torch.device
) -> tuple[Tensor, list[int]]:
    """Rows of two addresses and a length, and the span of each. Only new ones cost an upload."""
    most, rows, owners = gpu_integer().CHECKED_PIECE, [], []
    for owner, (address, copy, count) in enumerate(places):
        for start in range(0, count, most):
            rows.append((address + 4 * start, copy + 4 * start, min(most, count - start)))
            owners.append(owner)
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=torch.int64, device="cpu").view(-1, 3).to(device), owners


def _reference(
    rows: Sequence[Tensor], operands: Sequence[Tensor], spans: Sequence[Span]
) -> tuple[list[float], list[bool], list[bool]]:
    groups: list[list[Span]] = []
    size = 0
    for span in spans:
        size += span.copy.numel()
        if not groups or size > _MOST_AT_ONCE:
            groups.append([])
            size = span.copy.numel()
        groups[-1].append(span)
    flags = [x.isfinite().all().to(operands[0].device) for x in operands]
    for group in groups:
        now, before = _joined([s.view() for s in group]), _joined([s.copy for s in group])
        flags.append((now == before).all())
    values = torch.cat([*rows, torch.stack(flags).float()]).tolist()
    faults = [not flag for flag in values[-len(flags) :]]
    each = zip(groups, faults[len(operands) :], strict=True)
    changed = [fault for group, fault in each for _ in group]
    return values[: -len(flags)], faults[: len(operands)], changed


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([x.flatten() for x in tensors])
