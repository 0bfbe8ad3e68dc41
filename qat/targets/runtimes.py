"""Every runtime whose arithmetic is known, as reports list them."""

from qat.targets.litert import LITERT, LITERT_ON_ARM
from qat.targets.micro import MICRO, MICRO_WITH_CMSIS
from qat.targets.xnnpack import XNNPACK_ON_ARM, XNNPACK_ON_X86

RUNTIMES = LITERT, LITERT_ON_ARM, XNNPACK_ON_X86, XNNPACK_ON_ARM, MICRO, MICRO_WITH_CMSIS
