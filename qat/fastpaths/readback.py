"""What `eval()` must know of a device's tensors, read in one wait and not in several a layer."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from qat.kernels.fake_quant import is_eager
from qat.numerics.resident import resident

_MOST_AT_ONCE = 2**24  # elements that are copied together to be compared

Pair = tuple[Tensor, Tensor]  # a constant, and the copy that was made when its layer was lowered


class Readback:
    """It lasts for one call. What it does not know is asked of the device when it is needed."""

    def __init__(self) -> None:
        self.is_read = False
        self.finite: set[int] = set()  # the nodes whose outputs are known to be finite
        self._rows: dict[Tensor, tuple[float, ...]] = {}
        self._unchanged: defaultdict[int, dict[Tensor, Tensor]] = defaultdict(dict)  # by memory

    def read(
        self, qparams: Iterable[Tensor], pairs: Iterable[Pair], operands: Sequence[Tensor]
    ) -> list[bool]:
        """Returns whether each of the `operands` is finite."""
        self.is_read, device = True, operands[0].device
        rows = [row for row in qparams if row.device == device]
        groups = _groups(pair for pair in pairs if pair[0].device == device)
        flags = [x.isfinite().all().to(device) for x in operands]
        for group in groups:
            constants, copies = (_joined(side) for side in zip(*group, strict=True))
            flags.append((constants == copies).all())
        values = torch.cat([*rows, torch.stack(flags).float()]).tolist()

        self._rows = {row: tuple(values[3 * i : 3 * i + 3]) for i, row in enumerate(rows)}
        answers = list(map(bool, values[3 * len(rows) :]))
        for group, is_unchanged in zip(groups, answers[len(operands) :], strict=True):
            for constant, copy in group if is_unchanged else ():
                self._unchanged[_memory_of(constant)][copy] = constant
        return answers[: len(operands)]

    def row(self, qparams: Tensor) -> tuple[float, ...]:
        return self._rows.get(qparams) or tuple(qparams.tolist())

    def new_row(self, values: tuple[float, ...], device: torch.device) -> Tensor:
        """Qparams that only the first call has to copy to the device, and none to read back."""
        row = resident(_row_on_host(values), device)
        self._rows[row] = values
        return row

    def is_unchanged(self, constant: Tensor, copy: Tensor) -> bool:
        if not (self._unchanged and _is_plain(constant)):
            return False
        return self._unchanged[_memory_of(constant)].get(copy) is constant

    def distrust(self, tensors: Iterable[Tensor]) -> None:
        """The model's own code has got hold of these, and may write to them."""
        for x in tensors:
            if x.is_floating_point():
                self.finite.clear()
            if is_eager(x) and x.layout == torch.strided:
                self._unchanged.pop(_memory_of(x), None)
            else:
                self._unchanged.clear()


@functools.lru_cache(maxsize=4096)
def _row_on_host(values: tuple[float, ...]) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=torch.float32, device="cpu")


def _is_plain(x: Tensor) -> bool:
    """Not so a sharded model's weight between its uses, whose memory has been freed."""
    return is_eager(x) and x.layout == torch.strided and x.untyped_storage().nbytes() >= x.nbytes


def _memory_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _groups(pairs: Iterable[Pair]) -> list[list[Pair]]:
    groups: list[list[Pair]] = []
    size = 0
    for constant, copy in pairs:
        is_alike = constant.shape == copy.shape and constant.device == copy.device
        if _is_plain(constant) and is_alike and constant.dtype == copy.dtype == torch.float32:
            size += copy.numel()
            if not groups or size > _MOST_AT_ONCE:
                groups.append([])
                size = copy.numel()
            groups[-1].append((constant, copy))
    return groups


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat([x.flatten() for x in tensors])
