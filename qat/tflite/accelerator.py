"""Kernels that a target has, but only on the CPU beside its NPU. Lowering avoids them if it can."""

from qat.tflite.target import Kernel, Target

ON_THE_NPU = "the NPU"  # a feature of a kernel, which no node needs


def leaves_to_cpu(target: Target, code: str, dtype: str) -> bool:
    return target.has(code, dtype) and bool(target.missing(Kernel(code, dtype, (ON_THE_NPU,))))
