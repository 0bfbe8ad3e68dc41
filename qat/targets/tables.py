"""Tables that a runtime fills as it loads a file, and so with its own platform's arithmetic.

Another C library, or a fused multiply-add, moves an entry by an ulp or two before it is rounded.
That changes nothing if no entry is that near a half. Some of an int16 table's knots always are, so
those are computed in each way, and compared.
"""

import functools
from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.numerics.scales import INT8_MAX, INT8_MIN, QuantParams
from qat.tflite.graph import Node, Operator
from qat.tflite.ops.pointwise import Gelu, Knotted

Checks = Mapping[str, Callable[..., None]]

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "LOGISTIC": torch.sigmoid,
    "TANH": torch.tanh,
    "EXP": torch.exp,
    "LOG": torch.log,
    "ELU": F.elu,
    "GELU": F.gelu,
}
_WITH_SQUARE = {**_FUNCTIONS, "MUL": torch.square}
_ERROR = 2.0**-22  # relative: four roundings in float32


@functools.lru_cache(maxsize=1024)
def has_margin(operator: Operator, source: QuantParams, result: QuantParams) -> bool:
    x = source.dequantize(torch.arange(INT8_MIN, INT8_MAX + 1, device="cpu")).double()
    is_approximate = getattr(operator, "approximate", False)
    real = F.gelu(x, approximate="tanh") if is_approximate else _WITH_SQUARE[operator.code](x)
    _, lowest, highest = result.row
    levels = (real / result.scale).nan_to_num(lowest).clamp(lowest, highest)
    # One kernel adds the zero point before it rounds.
    margin = _ERROR * (levels.abs() + (levels + result.zero_point).abs() / 4)
    return bool(((levels.frac().abs() - 0.5).abs() > margin).all())


def _gelu_error(x: Tensor) -> Tensor:
    """From the last bit of erfc or tanh, as long as they have not reached their limits."""
    return x.abs() * 2.0**-24 * (x.abs() < 6)


def _has_stable_knots(operator: Knotted, node: Node) -> bool:
    errors = (_gelu_error, lambda x: -_gelu_error(x)) if isinstance(operator, Gelu) else ()
    knots = operator.knots(node)
    return all(
        knots.equal(operator.knots(node, fused=True, error=error))
        for error in errors or [torch.zeros_like]  # a square root is correctly rounded everywhere
    )


def _check_table(node: Node) -> None:
    if node.output.dtype == "int16" and isinstance(node.operator, Knotted):
        node.require(_has_stable_knots(node.operator, node), "a table with no knot near a half")
    elif node.output.dtype == "int8" and node.operator.code in _FUNCTIONS:
        is_safe = has_margin(node.operator, node.inputs[0].q, node.output.q)
        node.require(is_safe, "a table with no entry near a half")


def with_table_checks(checks: Checks) -> Checks:
    def both(node: Node) -> None:
        _check_table(node)
        if own := checks.get(node.operator.code):
            own(node)

    return {**checks, **dict.fromkeys([*_FUNCTIONS, "RSQRT"], both)}
