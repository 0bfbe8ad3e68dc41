"""Tables that a runtime fills as it loads a file, and so with its own platform's arithmetic.

Another C library, or a fused multiply-add, moves an entry by an ulp or two before it is rounded.
That changes nothing if no entry is that near a half.
"""

import functools
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.scales import INT8_MAX, INT8_MIN, QuantParams
from qat.tflite.graph import Node, Operator

Checks = Mapping[str, Callable[..., None]]

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "LOGISTIC": torch.sigmoid,
    "TANH": torch.tanh,
    "EXP": torch.exp,
    "LOG": torch.log,
    "ELU": F.elu,
    "GELU": F.gelu,
}
_ERROR = 2.0**-22  # relative: four roundings in float32


@functools.lru_cache(maxsize=1024)
def _has_margin(operator: Operator, source: QuantParams, result: QuantParams) -> bool:
    x = source.dequantize(torch.arange(INT8_MIN, INT8_MAX + 1, device="cpu")).double()
    is_approximate = getattr(operator, "approximate", False)
    real = F.gelu(x, approximate="tanh") if is_approximate else _FUNCTIONS[operator.code](x)
    _, lowest, highest = result.row
    levels = (real / result.scale).nan_to_num(lowest).clamp(lowest, highest)
    # One kernel adds the zero point before it rounds.
    margin = _ERROR * (levels.abs() + (levels + result.zero_point).abs() / 4)
    return bool(((levels.frac().abs() - 0.5).abs() > margin).all())


def _check_margin(node: Node) -> None:
    if node.output.dtype == "int8":
        is_safe = _has_margin(node.operator, node.inputs[0].q, node.output.q)
        node.require(is_safe, "a table with no entry near a half")


def with_table_checks(checks: Checks) -> Checks:
    def both(node: Node) -> None:
        _check_margin(node)
        if own := checks.get(node.operator.code):
            own(node)

    return {**checks, **dict.fromkeys(_FUNCTIONS, both)}
