"""How a call begins on a GPU: one kernel gives every tensor its qparams.

`Observer.calculate_qparams` is the reference. Results last for one call, so a replay of it as a
CUDA graph makes them again.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from qat.errors import QatWarning
from qat.kernels.extremes import blank_rows
from qat.kernels.fast_paths import gpu, is_capturing
from qat.quantizers.observer import Activation, Observer, has_kernels


class Opening(NamedTuple):
    qparams: list[Tensor | None]
    table: Tensor | None  # which the qparams are the rows of, if they come from the kernel
    blanks: Tensor | None  # rows of (min, max): the observer's, and then one for each activation


class _Layout(NamedTuple):
    """The kernel's arguments, with what they were made from."""

    activations: Sequence[Activation]
    rows: dict[str, int]
    tensors: tuple[Tensor, Tensor] | None  # None if ranges are tied, which the kernel cannot do
    is_quantized: list[bool]


_LAYOUTS: WeakKeyDictionary[Observer, dict[tuple[int, torch.device], _Layout]] = WeakKeyDictionary()
# CUDA graphs use these ranges, windows and layouts by address, so they must never be freed.
_CAPTURED: WeakKeyDictionary[Observer, list[tuple[Tensor, Tensor, _Layout]]] = WeakKeyDictionary()


def open_call(observer: Observer, activations: Sequence[Activation]) -> Opening:
    if not (activations and has_kernels(observer.table)):
        return Opening(observer.calculate_qparams(activations), None, None)
    layout, count = _layout(observer, activations), len(observer.rows) + len(activations)
    _follow_graphs(observer, layout)
    if layout.tensors is None or observer.learned is not None:
        blanks = blank_rows(count, observer.table)
        return Opening(observer.calculate_qparams(activations), None, blanks)
    table, blanks = gpu().open_call(observer.table, *layout.tensors, count)
    rows = zip(table.unbind(), layout.is_quantized, strict=True)
    return Opening([row if is_quantized else None for row, is_quantized in rows], table, blanks)


def _follow_graphs(observer: Observer, layout: _Layout) -> None:
    if is_capturing(observer.table):
        _CAPTURED.setdefault(observer, []).append((observer.table, observer.windows, layout))
    elif (captured := _CAPTURED.get(observer)) and captured[-1][0] is not observer.table:
        captured.append((observer.table, observer.windows, layout))  # so that it warns once
        warnings.warn(
            "the ranges have moved in memory since a step was captured as a CUDA graph, as when "
            "forward takes a new path. Replays no longer train them, so capture the step again.",
            QatWarning,
            stacklevel=2,
        )


def _layout(observer: Observer, activations: Sequence[Activation]) -> _Layout:
    known, key = _LAYOUTS.setdefault(observer, {}), (id(activations), observer.table.device)
    if key not in known or known[key].rows is not observer.rows:  # which only grows in place
        tensors = None if any(a.tie for a in activations) else _upload(observer, activations)
        is_quantized = [a.fixed is not None or bool(a.ranges) for a in activations]
        known[key] = _Layout(activations, observer.rows, tensors, is_quantized)
    return known[key]


def _upload(observer: Observer, activations: Sequence[Activation]) -> tuple[Tensor, Tensor]:
    headroom = {a.ranges: a.headroom for a in activations if a.headroom != 1}
    width, terms, members = max(1, *(len(a.ranges) for a in activations)), [], []
    for a in activations:
        otherwise = (0.0, 0.0, 0.0) if a.fixed is None else a.fixed.row
        terms.append([*gpu().scheme_terms(a.qscheme), headroom.get(a.ranges, 1.0), *otherwise])
        rows = [observer.rows[name] for name in a.ranges if a.fixed is None]
        members.append(rows + [-1] * (width - len(rows)))
    with torch.inference_mode(False):
        return observer.table.new_tensor(terms), observer.table.new_tensor(members, dtype=torch.int)
