"""The table of covered ops. `python -m qat.ops.support > docs/ops.md` writes it."""

from collections import defaultdict

from qat.ops.base import COMPOSITES, OPS, Op, ScaleRule
from qat.ops.recurrent.layer import FINAL_STATE, Recurrent
from qat.ops.recurrent.packing import REPACK
from qat.ops.reductions import Position
from qat.ops.shape import REQUANTIZE
from qat.ops.weighted import Convolution, Linear

_TARGETS = "reference", "xnnpack", "micro"
_INTRODUCTION = """# Covered ops

Generated from the library's registry by `python -m qat.ops.support`. Module, functional, method and
in-place spellings give the same file. A cell gives the types of the op's results on that target;
`float` needs `Config(allow_float=True)`. Any other op, or an option that is not covered, is an
error at `prepare` that names it.
"""
_NOTES = """
- `reshape` stands for view, flatten, squeeze, dropout and casts; `permute` for every transpose;
  `index` for numbers, slices and `narrow`; `clamp` for ReLU, ReLU6 and hardtanh; and `mul` also for
  `neg`, `square` and division by a number.
- A batch norm after a layer with weights is folded into it. A clamp fuses into the op before it.
- With int16 activations, int4 weights need LiteRT and no groups. An embedding's
  table stays int8.
- Layer norm is computed in int16, by about 25 ops.
- `sqrt`, `reciprocal` and `div` look up a table, as do `exp`, `log`, `elu` and `gelu` on `micro`.
- `pad` is constant or reflecting, and `interpolate` nearest or linear. A transposed convolution has
  no groups or dilation.
"""


def _range(op: Op) -> str:
    if isinstance(op, Position) or not op.has_integer_form:
        return "none"
    if op.fixed:
        return f"fixed, in steps of 1/{1 / op.fixed.scale:g}"
    return "the input's" if op.rule is ScaleRule.SAME or op.name == "reshape" else "observed"


def _precision(op: Op, target: str) -> str:
    if target not in op.targets:
        return "no"
    if isinstance(op, Recurrent):
        return ("int8, int16" if op.name == "lstm" else "int16") + "; int4 weights" * (
            target != "micro"
        )
    if isinstance(op, Position) or not op.has_integer_form:
        return "int32" if op.has_integer_form else "float"
    is_wide = target in op.int16_targets and op.name != "embedding"
    has_int4 = isinstance(op, Linear) or (isinstance(op, Convolution) and target != "xnnpack")
    return "int8" + ", int16" * is_wide + "; int4 weights" * has_int4


def support_page() -> str:
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, op in sorted(OPS.items()):
        if op not in (FINAL_STATE, REPACK, REQUANTIZE):
            family = type(op).__module__.split(".")[2].replace("_", " ").replace("base", "shape")
            groups[family, _range(op), *(_precision(op, target) for target in _TARGETS)].append(
                name
            )
    rows = [
        ("Family", "Ops", "Output range", *(f"`{target}`" for target in _TARGETS)),
        ("---",) * (3 + len(_TARGETS)),
    ]
    rows += [(family, ", ".join(names), *rest) for (family, *rest), names in sorted(groups.items())]
    names = {function.__name__ for function in COMPOSITES}
    spellings = ", ".join(f"`{name}`" for name in sorted(names - set(OPS)))
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{_INTRODUCTION}\n{table}\n\nMade of these: {spellings}.\n{_NOTES}"


if __name__ == "__main__":
    print(support_page(), end="")
