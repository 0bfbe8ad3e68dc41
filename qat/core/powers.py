"""Powers, which a file holds as their square roots.

A square in int16 has only 45 dB of amplitude range. So from a square to the root, logarithm or
quotient that undoes it, each tensor is stored as its root, which has 90 dB. `forward` still gets
the powers, and ranges and qparams are still theirs: only the levels within a range lie otherwise.
"""

import math
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.config import Config
from qat.core.op import Call, FusedOpSpec, Op, ScaleRule
from qat.numerics.scales import INT16_MAX, QuantParams
from qat.tflite.layout import Shape

ROOTS = "roots"  # the `form` of a spec whose result is stored so
POWER_FORMS: list["PowerForm"] = []


def roots_of(q: QuantParams) -> QuantParams:
    """Of the roots of a range of powers."""
    return QuantParams((math.sqrt(q.scale * q.row[2]) / INT16_MAX,), bits=16)


class Role(Enum):
    STARTS = "makes a power of any operand"
    KEEPS = "makes a power of powers"
    ENDS = "brings powers back to a narrow range"


class Use(NamedTuple):
    """A traced call."""

    op: Op
    settings: Any
    inputs: tuple[int | None, ...]  # nodes, with None for a constant
    shapes: tuple[Shape, ...]  # of the operands
    parameter_count: int  # of those that are given
    has_fixed_gains: bool  # whether no constant or parameter is trained or negative

    @property
    def is_function(self) -> bool:
        """Whether it is a fixed function of each element of one tensor."""
        op = self.op
        is_plain = op.rule is ScaleRule.OBSERVED and not (op.dynamic_settings or op.returns_indices)
        return op.is_elementwise and is_plain and len(self.inputs) == 1 and not self.parameter_count

    def on(self, x: Tensor) -> Tensor:
        """For a function."""
        return self.op.compute(Call(self.op, (x,), self.settings))

    @property
    def is_logarithm(self) -> bool:
        if not self.is_function:
            return False
        first, second = self.on(torch.logspace(4, 12, 3, dtype=torch.float64, device="cpu")).diff()
        return bool((first - second).abs() < 0.01 * first.abs())


class PowerSettings(NamedTuple):
    calls: tuple[tuple[Op, Any], ...]  # the ops that the node stands for, with their settings
    takes_roots: bool


class PowerForm(Op):
    """The lowering of another op on roots. Training and calibration still run that op."""

    absorbs_clamp = is_listed = False
    is_function = False  # whether it stands for any `Use` that is one

    def __init__(self, name: str) -> None:
        super().__init__(name)
        POWER_FORMS.append(self)

    def role(self, use: Use) -> Role | None:
        """None if it cannot stand for the call."""
        raise NotImplementedError

    def operand_bits(self, spec: FusedOpSpec, position: int) -> None:
        return None

    def output_bits(self, spec: FusedOpSpec) -> int:
        return 16 if spec.form == ROOTS else spec.bits


class Spectral(Op):
    """Its results span too much for int8, so they are int16 under any config."""

    absorbs_clamp = False

    def specialize(self, spec: FusedOpSpec, config: Config) -> FusedOpSpec:
        return spec._replace(bits=16) if spec.quantized else spec


def takes_roots(spec: FusedOpSpec) -> bool:
    return isinstance(spec.settings, PowerSettings) and spec.settings.takes_roots


def are_fixed_gains(constants: list[Tensor]) -> bool:
    return all(not x.requires_grad and (x.is_meta or bool((x.real >= 0).all())) for x in constants)
