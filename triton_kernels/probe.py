"""The least kernel. Launching it shows whether Triton can build and run anything here."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def probe_kernel(pointer: tl.tensor) -> None:
    tl.store(pointer, 0.0)


def launch_probe(scalar: Tensor) -> None:
    probe_kernel[(1,)](scalar)
