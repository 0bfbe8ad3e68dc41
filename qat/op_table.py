"""The page of covered ops. `python -m qat.op_table > docs/ops.md` writes it."""

import contextlib
from collections import defaultdict

from qat.config import Config
from qat.core.op import OPS, Op, ScaleRule, UnsupportedOp
from qat.core.registry import DECOMPOSITIONS
from qat.core.support import make_spec
from qat.targets import TARGETS

_INTRODUCTION = """# Covered ops

This page lists the PyTorch ops that have an integer form. Each cell gives the types that the op's
result can have on that target, and `float` needs `Config(allow_float=True)`. Module, functional,
method and in-place spellings give the same file. Any other function, or an option that is not
covered, [becomes a table, these ops or float](functions.md), or is an error at `prepare` that names
it. `python -m qat.op_table` generates the page from the data that `prepare` itself checks.
"""
_NOTES = """
- `reshape` stands for view, flatten, squeeze, dropout and casts; `permute` for every transpose;
  `index` for numbers, slices and `narrow`; `clamp` for ReLU, ReLU6 and hardtanh; and `mul` also for
  `neg`, `square` and division by a number.
- A batch norm after a layer with weights is folded into it, and so are
  [gains and offsets on each channel](layers.md#gains-and-offsets).
- A clamp fuses into the op before it.
- An embedding's table stays int8. For an int16 result, each row has a scale of its own.
- An int16 table is within two steps of its function, even where that is steep. Most take 2 to 8 kB.
- `stft`, `istft` and `magnitude`, and the ops between a square and its root or logarithm, are in
  [Audio](audio.md).
- Layer norm is computed in int16, by about 25 ops. `group_norm` stands for instance norm too, and
  `instance_norm` for one with running statistics.
- `sqrt`, `reciprocal` and `div` look up a table, as do `exp`, `log`, `elu` and `gelu` on a target
  that lacks their kernels.
- `pad` has every mode. With minus infinity, it must lead to a maximum or a max pool.
- `take` stands for indexing by lists and tensors, and `topk` also for `sort`. They and `compare`,
  `where` and `masked_mean` have [their own section](functions.md#indices-comparisons-and-choices).
- [Layers that the runtime lacks](layers.md) has the forms of transposed and 3-D convolutions, 3-D
  pooling and resizing.

## Kernels that a target lacks

Lowering works around these where it can. The table above shows what is left.
"""


def _output_range(op: Op) -> str:
    if op.returns_indices or not op.activation_bits:
        return "none"
    if op.fixed:
        return f"fixed, in steps of 1/{1 / op.fixed.scale:g}"
    return "the input's" if op.rule is ScaleRule.SAME else "observed"


def _result_types(op: Op, target: str, weights: str) -> list[str]:
    found = set()
    for activations in "int8", "int16":
        with contextlib.suppress(UnsupportedOp):
            config = Config(activations, weights, target)
            spec = make_spec(op, None, config, quantized=bool(op.activation_bits))
            bits = 32 if op.returns_indices else op.output_bits(spec)
            found.add(f"int{bits}" if spec.quantized else "float")
    return sorted(found, key=len)


def _cell(op: Op, target: str) -> str:
    types = _result_types(op, target, "int8")
    with_int4 = _result_types(op, target, "int4") if op.has_weight_matrix else []
    only = "" if with_int4 == types else f" ({', '.join(with_int4)} only)"
    return (", ".join(types) or "no") + (f"; int4 weights{only}" if with_int4 else "")


def _table(*rows: tuple[str, ...]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *body))


def op_page() -> str:
    targets = sorted(TARGETS)
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, op in sorted(OPS.items()):
        if op.is_listed:
            family = type(op).__module__.removeprefix("qat.ops.").partition(".")[0]
            cells = (_cell(op, target) for target in targets)
            groups[family.replace("_", " "), _output_range(op), *cells].append(name)
    covered = _table(
        ("Family", "Ops", "Output range", *(f"`{target}`" for target in targets)),
        *((family, ", ".join(names), *rest) for (family, *rest), names in sorted(groups.items())),
    )
    lacking = _table(
        ("Target", "Operators", "Types", "Only with", "Reason, if the kernel exists"),
        *(
            (f"`{target}`", ", ".join(codes), ", ".join(dtypes), " and ".join(features), reason)
            for target in targets
            for codes, dtypes, features, reason in TARGETS[target].missing_kernels
        ),
    )
    names = {function.__name__ for function in DECOMPOSITIONS}
    names.difference_update(("__getitem__", "__setitem__"))  # the notes cover indexing
    decomposed = ", ".join(f"`{name}`" for name in sorted(names - set(OPS)))
    return f"{_INTRODUCTION}\n{covered}\n\nMade of these: {decomposed}.\n{_NOTES}\n{lacking}\n"


if __name__ == "__main__":
    print(op_page(), end="")
