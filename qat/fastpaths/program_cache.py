"""The lowered layers that `eval()` keeps from one call to the next.

An edit through `.data` leaves no trace but the values. So a layer is kept with a copy of all that
it was made from, and compared with that at each call.
"""

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.core.op import Program
from qat.kernels.fake_quant import is_eager


class Original:
    """A copy of a constant, and where the constant lay.

    It holds on to neither the tensor, which could then not be swapped, nor its memory. So it serves
    for a slice of a weight too, which is a new tensor at each call.
    """

    def __init__(self, x: Tensor) -> None:
        self.copy = x.clone()
        self._place: tuple[Any, ...] | None = None
        self._storage: Callable[[], torch.UntypedStorage | None] = lambda: None
        self.note_place(x)

    def note_place(self, x: Tensor) -> None:
        is_plain = is_eager(x) and x.layout == torch.strided and not x.is_neg()
        if is_plain and x.dtype == torch.float32 and x.stride() == self.copy.stride():  # no gaps
            self._place, self._storage = _place_of(x), weakref.ref(x.untyped_storage())
            self._start = int(x.storage_offset()) * x.itemsize
            self._stop = self._start + x.nbytes

    def memory(self) -> tuple[torch.UntypedStorage, int] | None:
        """The constant's storage and its first byte there, unless that was freed."""
        storage = self._storage()
        return None if storage is None or storage.nbytes() < self._stop else (storage, self._start)

    def lay_at(self, x: Tensor) -> bool:
        return (
            is_eager(x) and self._place == _place_of(x) and self._storage() is x.untyped_storage()
        )


def _place_of(x: Tensor) -> tuple[Any, ...]:
    return x.storage_offset(), x.shape, x.stride(), x.dtype


class _Entry(NamedTuple):
    key: Hashable
    originals: list[Original | None]
    program: Program


class ProgramCache:
    """One for each node, so that the memory stays that of the model whatever shapes it sees."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramCache, ()  # a copy starts empty

    def clear(self) -> None:
        self._entries.clear()

    def originals(self) -> Iterator[Original]:
        return (each for entry in self._entries.values() for each in entry.originals if each)

    def get(
        self,
        node: int,
        key: Hashable,
        constants: Sequence[Tensor | None],
        make: Callable[[], Program],
        is_known_equal: Callable[[Tensor, Original], bool],
    ) -> Program:
        entry = self._entries.get(node)
        is_same = functools.partial(_is_same, is_known_equal)
        if not (entry and entry.key == key and all(map(is_same, constants, entry.originals))):
            with torch.inference_mode(False), torch.no_grad():
                originals = [None if x is None else Original(x) for x in constants]
                entry = self._entries[node] = _Entry(key, originals, make())
        return entry.program


def _is_same(
    is_known_equal: Callable[[Tensor, Original], bool], x: Tensor | None, original: Original | None
) -> bool:
    if x is None or original is None:
        return x is None and original is None
    copy, is_cpu = original.copy, x.is_cpu
    if not is_cpu and is_known_equal(x, original):
        return True
    if (x.shape, x.dtype, x.device) != (copy.shape, copy.dtype, copy.device):
        return False
    if is_cpu and x.stride() == copy.stride() and not x.is_neg():  # the copy has no gaps
        return not _memcmp()(x.data_ptr(), copy.data_ptr(), x.nbytes)
    if is_equal := x.equal(copy):
        original.note_place(x)  # it may have moved, and the next call should look there
    return is_equal


@functools.cache
def _memcmp() -> Callable[[int, int, int], int]:
    """Several times as fast as `torch.equal`."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    return kind(("memcmp", library))
