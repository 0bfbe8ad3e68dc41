"""The size of the tensor arena, measured on TensorFlow Lite Micro itself."""

import re

from qat.tflite.isolated import RuntimeFailure, RuntimeTimeout, isolated
from qat.tflite.target import Target

_BLOCK = 256


def measure_arena(
    target: Target, content: bytes, foreign: bool = False, timeout: float | None = None
) -> int:
    """A size in which the file loads, within 256 bytes or 2% of the least."""
    with isolated(target, content, foreign=foreign, timeout=timeout) as child:
        child.ask("print_allocations")
        if not (found := re.search(r"Arena allocation total (\d+)", child.printed())):
            raise RuntimeFailure("this release of tflite-micro does not report its arena")

    def fits(blocks: int) -> bool:
        try:  # in too small an arena, some kernels crash
            with isolated(target, content, foreign=True, timeout=timeout, arena=blocks * _BLOCK):
                return True
        except RuntimeTimeout:
            raise
        except RuntimeFailure:
            return False

    # The total leaves out what planning borrows, which may be more than the tensors take.
    low = int(found[1]) // _BLOCK
    high = low + max(1, low // 50)
    while not fits(high):
        if high * _BLOCK >= 2**31:
            raise RuntimeFailure(f"{target.title} cannot load the file in any arena")
        low, high = high, 2 * high
    while high - low > max(1, high // 50):
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high * _BLOCK
