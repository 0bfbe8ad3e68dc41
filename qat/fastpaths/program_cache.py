"""The lowered layers that `eval()` keeps from one call to the next.

An edit through `.data` leaves no trace but the values. So a layer is kept with a copy of all that
it was made from, and compared with that at each call.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.op import Program
from qat.torch_compat.tensors import is_view


class _Entry(NamedTuple):
    key: Hashable
    constants: list[Tensor | None]
    program: Program
    pairs: list[tuple[Tensor, Tensor]]  # constants on a device, each with its copy


class ProgramCache:
    """One for each node, so that the memory stays that of the model whatever shapes it sees."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramCache, ()  # a copy starts empty

    def clear(self) -> None:
        self._entries.clear()

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Tensors on a device that layers were made from, each with its copy."""
        return (pair for entry in self._entries.values() for pair in entry.pairs)

    def get(
        self,
        node: int,
        key: Hashable,
        constants: Sequence[Tensor | None],
        make: Callable[[], Program],
        is_known_equal: Callable[[Tensor, Tensor], bool],
    ) -> Program:
        entry = self._entries.get(node)
        is_same = functools.partial(_is_same, is_known_equal)
        if not (entry and entry.key == key and all(map(is_same, constants, entry.constants))):
            with torch.inference_mode(False), torch.no_grad():
                copies = [None if x is None else x.clone() for x in constants]
                # A view is new at each call, and holding it would keep its base from being swapped.
                pairs = [
                    (x, copy)
                    for x, copy in zip(constants, copies, strict=True)
                    if x is not None and copy is not None and not (x.is_cpu or is_view(x))
                ]
                entry = self._entries[node] = _Entry(key, copies, make(), pairs)
        return entry.program


def _is_same(
    is_known_equal: Callable[[Tensor, Tensor], bool], x: Tensor | None, copy: Tensor | None
) -> bool:
    if x is None or copy is None:
        return x is copy
    if (x.shape, x.dtype, x.device) != (copy.shape, copy.dtype, copy.device):
        return False
    if x.is_cpu and x.stride() == copy.stride() and not x.is_neg():  # the copy has no gaps
        return not _memcmp()(x.data_ptr(), copy.data_ptr(), x.nbytes)
    return is_known_equal(x, copy) or x.equal(copy)


@functools.cache
def _memcmp() -> Callable[[int, int, int], int]:
    """Several times as fast as `torch.equal`."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return kind(("memcmp", library))
