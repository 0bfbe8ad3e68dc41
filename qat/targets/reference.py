"""The default: exact on LiteRT's reference kernels, and on the others where that costs nothing."""

from dataclasses import replace

from qat.targets.litert import LITERT, LITERT_ON_ARM
from qat.targets.registry import register_target
from qat.targets.runtimes import RUNTIMES

REFERENCE = register_target(
    replace(
        LITERT,
        exact_on=(LITERT_ON_ARM,),
        exact_if_free_on=tuple(each for each in RUNTIMES if each not in (LITERT, LITERT_ON_ARM)),
        aligns_weight_scales=frozenset({8}),
    )
)
