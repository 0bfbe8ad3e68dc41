"""What `eval()` must know of a device's tensors, read in one wait and not in several a layer."""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from qat.fastpaths.program_cache import Original
from qat.kernels.checking import Span, expect, faults_in
from qat.kernels.fake_quant import is_eager
from qat.numerics.resident import resident


class Readback:
    """It lasts for one call. What it does not know is asked of the device when it is needed."""

    def __init__(self) -> None:
        self.is_read = False
        self._device: torch.device | None = None
        self.finite: set[int] = set()  # the nodes whose outputs are known to be finite
        self._finite_memories: dict[int | None, Tensor] = {}  # each kept, so that none is reused
        self._rows: dict[int, tuple[Tensor, tuple[float, ...]]] = {}  # by the tensor's identity
        self._unchanged: dict[Original, int] = {}  # each with its memory
        self._written: set[int | None] = set()  # memories

    def read(
        self, qparams: Iterable[Tensor], originals: Iterable[Original], values: Sequence[Tensor]
    ) -> None:
        """All the memory of the `values` is looked through, so their other views are known too."""
        self.is_read, device = True, values[0].device
        by_memory = {
            memory_of(x): x for x in values if x.device == device and x.is_floating_point()
        }
        wholes = {at: _all_memory_of(x) for at, x in by_memory.items() if at and x.numel()}
        rows = [row for row in qparams if row.device == device]
        self._device, spans = device, _spans(originals, device)
        numbers, not_finite, changed = faults_in(rows, [*wholes.values()], [*spans.values()])
        self._rows = {
            id(row): (row, tuple(numbers[3 * i : 3 * i + 3])) for i, row in enumerate(rows)
        }
        self._unchanged = {
            original: span.storage.data_ptr()
            for (original, span), is_changed in zip(spans.items(), changed, strict=True)
            if not is_changed
        }
        each = zip(wholes.items(), not_finite, strict=True)
        self._finite_memories = {at: x for (at, x), fault in each if not fault}

    def is_finite(self, node: int | None, x: Tensor) -> bool:
        """Whether `x`, which is the node's output or else a constant, is known to be."""
        if node in self.finite:
            return True
        whole = self._finite_memories.get(memory_of(x)) if self._finite_memories else None
        return whole is not None and whole.dtype == x.dtype

    def prepare_next(self, originals: Iterable[Original]) -> None:
        """For the end of a call that has lowered some layer."""
        if self._device is not None:
            expect(list(_spans(originals, self._device).values()))

    def row(self, qparams: Tensor) -> tuple[float, ...]:
        known = self._rows.get(id(qparams))
        return known[1] if known else tuple(qparams.tolist())

    def new_row(self, values: tuple[float, ...], device: torch.device) -> Tensor:
        """Qparams that only the first call has to copy to the device, and none to read back."""
        row = resident(_row_on_host(values), device)
        self._rows[id(row)] = row, values
        return row

    def is_unchanged(self, constant: Tensor, original: Original) -> bool:
        memory = self._unchanged.get(original)
        return memory is not None and memory not in self._written and original.lay_at(constant)

    def distrust(self, tensors: Iterable[Tensor]) -> None:
        """The model's own code has got hold of these, and may write to them."""
        for x in tensors if self.is_read else ():
            if x.is_floating_point() and not isinstance(x, nn.Parameter):
                self.finite.clear()
            self.note_write(x)

    def note_write(self, x: Tensor) -> None:
        """Its memory is about to change, though the outputs of nodes stay finite if they were."""
        self._written.add(memory := memory_of(x))
        self._finite_memories.pop(memory, None)
        if memory is None:
            self._unchanged.clear()
            self._finite_memories.clear()


@functools.lru_cache(maxsize=4096)
def _row_on_host(values: tuple[float, ...]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device="cpu")


def _spans(originals: Iterable[Original], device: torch.device) -> dict[Original, Span]:
    return {
        original: Span(*memory, original.copy)
        for original in originals
        if (memory := original.memory()) and original.copy.device == device
    }


def _all_memory_of(x: Tensor) -> Tensor:
    storage = x.untyped_storage()
    return x.new_empty(0).set_(storage, 0, (storage.nbytes() // x.itemsize,), (1,))


def memory_of(x: Tensor) -> int | None:
    """The same for all views of a tensor, or None if that cannot be told."""
    return x.untyped_storage().data_ptr() if is_eager(x) and x.layout == torch.strided else None
