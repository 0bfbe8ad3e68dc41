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
    """The values of the `rows`, which operands are not finite, and which spans may differ.

    All are on one device, and the operands are contiguous.
    """
    if not (rows and on_gpu(rows[0]) and all(x.dtype == torch.float32 for x in operands)):
        return _reference(rows, operands, spans)
    pieces, owners = _pieces(_places(spans), rows[0].device)
    values, not_finite, differ = gpu_integer().check(pieces, rows, operands)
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
    flags = [x.isfinite().all() for x in operands]
    for group in groups:
        now, before = _joined([s.view() for s in group]), _joined([s.copy for s in group])
        flags.append((now == before).all())
    parts = [*rows, torch.stack(flags).float()] if flags else list(rows)
    values = torch.cat(parts).tolist() if parts else []
    start = len(values) - len(flags)
    faults = [not flag for flag in values[start:]]
    each = zip(groups, faults[len(operands) :], strict=True)
    changed = [fault for group, fault in each for _ in group]
    return values[:start], faults[: len(operands)], changed


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([x.flatten() for x in tensors])
