"""Portable files in the forms that Arm's Vela compiler maps to an Ethos-U55 or U65."""

from dataclasses import replace

from qat.targets.portable import PORTABLE
from qat.targets.registry import register_target
from qat.tflite.accelerator import ON_THE_NPU
from qat.tflite.target import INT4_WEIGHTS, Missing

_WEIGHTED = "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"
_LEFT = "Vela leaves it to the CPU, so other ops stand in where they can"
_BEYOND_VELA = (
    Missing(("GATHER",), ("int8",), (ON_THE_NPU,), _LEFT),
    Missing(("WHILE",), ("int32",), (ON_THE_NPU,), _LEFT),
    Missing(_WEIGHTED, ("int8", "int16"), (INT4_WEIGHTS,), "Vela takes only int8 weights"),
)

ETHOS_U = register_target(
    replace(PORTABLE, name="ethos_u", missing_kernels=(*PORTABLE.missing_kernels, *_BEYOND_VELA))
)
