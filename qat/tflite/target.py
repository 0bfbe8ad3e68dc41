"""`Target`: all that the library knows about one runtime. The instances are in `qat.targets`."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from qat.errors import QatError
from qat.kernels.integer import Rounding
from qat.numerics import xnnpack
from qat.numerics.scales import QuantParams

INT4_WEIGHTS, GROUPS = "int4 weights", "groups"  # features of a kernel


class Kernel(NamedTuple):
    """An operator at one output type, with the features of it that are used."""

    code: str
    dtype: str
    features: tuple[str, ...] = ()


class Missing(NamedTuple):
    """Kernels that a runtime lacks or computes wrongly: any of `codes` at any of `dtypes`.

    With `features`, only the kernels that use all of them are missing.
    """

    codes: tuple[str, ...]
    dtypes: tuple[str, ...]
    features: tuple[str, ...] = ()
    reason: str = ""

    def covers(self, kernel: Kernel) -> bool:
        uses_all = set(self.features) <= set(kernel.features)
        return kernel.code in self.codes and kernel.dtype in self.dtypes and uses_all

    def describe(self, dtype: str, target: "Target") -> str:
        features = f" for {' with '.join(self.features)}" if self.features else ""
        reason = f", since {self.reason}" if self.reason else ""
        return f"no {dtype} kernel{features} on target {target.name!r}{reason}"


class Fault(NamedTuple):
    """Nodes that a runtime gets wrong for their shapes or options, at any scale."""

    codes: tuple[str, ...]
    applies: Callable[..., bool]  # to a node with one of those codes
    reason: str
    rewrite: Callable[..., Any] | None  # from `rewrites.py`, if there is a way round

    def strikes(self, node: Any) -> bool:
        return node.operator.code in self.codes and self.applies(node)


class InterpreterSpec(NamedTuple):
    """How to run a file: a class in `interpreters.py`, its options, and the package it needs."""

    kind: str
    options: Mapping[str, Any]
    package: str
    how_to_install: str
    example: tuple[str, ...]  # for the export report, with `{path}` and `{arena}` to fill in


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Target:
    """No field has a default, so a new target cannot take another's behaviour by oversight."""

    name: str
    title: str
    interpreter: InterpreterSpec
    is_embedded: bool  # whether it takes a C array, and needs a tensor arena
    extra_arena: Callable[..., int] | None  # for a graph, beyond what `interpreter` measures

    # The runtimes on which its files must give the same integers, whatever that costs in ops or in
    # scale, and those on which they should where it costs nothing. Each is described as a target.
    exact_on: Sequence["Target"]
    exact_if_free_on: Sequence["Target"]
    refuses_inexact: bool  # a file that breaks the promise of `exact_on`. Otherwise it warns.

    # What it supports. Each function is found by an operator's code, and is given a graph node.
    missing_kernels: Sequence[Missing]
    slow_kernels: Sequence[Missing]  # which lowering avoids, where it knows another way
    checks: Mapping[str, Callable[..., None]]  # rules beyond the operator's own
    faults: Sequence[Fault]  # avoided by the targets that have it in `exact_on`
    faster_forms: Sequence[Fault]  # rewritten in its own files, though no integer would be wrong

    # Its arithmetic. A kernel that returns None leaves the node to the operator's reference one.
    kernels: Mapping[str, Callable[..., Tensor | list[Tensor] | None]]
    sum_rounding: Callable[..., Rounding]  # of a node with weights
    multiplier_type: type[np.floating]  # in HARD_SWISH, RSQRT and the fused LSTM
    rounds_int8_input_to_even: bool
    saturates_recurrent_product: bool  # in the fused LSTM, before it is added to the input's

    # What lowering must respect.
    # (builder, inputs, output qparams) -> inputs and output qparams at scales that suit the kernel
    scale_adjustments: Mapping[str, Callable[..., tuple[Sequence[Any], QuantParams]]]
    aligns_weight_scales: frozenset[
        int
    ]  # of weights of these widths; see `numerics/multipliers.py`
    bounds_int8_multipliers: bool
    needs_symmetric_matmul: bool  # of the second int8 operand
    has_per_channel_int4_dense: bool
    int4_row_alignment: int  # in elements, of a dense layer with int8 input
    rounds_float_to_int16_portably: bool

    def __repr__(self) -> str:
        return self.name

    def __deepcopy__(self, _: Any) -> Self:
        return self

    @property
    def other_runtimes(self) -> tuple["Target", ...]:
        return *self.exact_on, *self.exact_if_free_on

    @property
    def embedded_runtime(self) -> "Target | None":
        """The one that a C array of its files is for."""
        return next((each for each in (self, *self.exact_on) if each.is_embedded), None)

    def missing(self, kernel: Kernel) -> Missing | None:
        return next((entry for entry in self.missing_kernels if entry.covers(kernel)), None)

    def has(self, code: str, dtype: str) -> bool:
        return self.missing(Kernel(code, dtype)) is None

    def is_slow(self, code: str, dtype: str) -> bool:
        return any(entry.covers(Kernel(code, dtype)) for entry in self.slow_kernels)

    def quantize(self, real: Tensor, qparams: QuantParams) -> Tensor:
        """As its QUANTIZE rounds a float input."""
        if self.rounds_int8_input_to_even and qparams.bits == 8:
            levels = xnnpack.levels(real, real.new_tensor(qparams.row, dtype=torch.float32))
            return (levels + qparams.zero_point).to(qparams.dtype)
        return qparams.quantize(real)

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.interpreter.package) is not None

    def require_installed(self) -> None:
        if not self.is_installed:
            raise QatError(f"running target {self.name!r} needs {self.interpreter.how_to_install}")
