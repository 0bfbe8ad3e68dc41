"""`summary`: what each layer has become."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qat.batches import each_batch, last_seen
from qat.exporting import lower, require_data
from qat.ops.masking import BLOCKING, MASK
from qat.plan.evaluation import ExactPass
from qat.plan.install import prepared_state
from qat.plan.lowering import Lowered
from qat.plan.prepared import Prepared
from qat.plan.scope import Arguments, evaluating
from qat.plan.sites import Step
from qat.plan.training import FloatPass


@dataclass(frozen=True)
class LayerSummary:
    """One input or layer.

    `clipped` is the share of the float model's values outside the range, and `snr_db` compares
    `eval()` with the float model; both need batches. `operations` is for one example, with a
    multiply-accumulate counted as one.
    """

    name: str
    op: str
    dtype: str
    weight_dtype: str | None
    scale: float | None
    zero_point: int | None
    clipped: float | None
    snr_db: float | None
    bytes: int
    operations: int


@dataclass(frozen=True)
class Summary:
    """Prints as a table."""

    layers: tuple[LayerSummary, ...]

    def __str__(self) -> str:
        from tabulate import tabulate  # here, because it is slow to import

        headers = (
            "layer",
            "op",
            "type",
            "weights",
            "scale",
            "zero",
            "clipped",
            "SNR dB",
            "bytes",
            "ops",
        )
        totals = sum(x.bytes for x in self.layers), sum(x.operations for x in self.layers)
        rows = [*(vars(layer).values() for layer in self.layers), ["total", *[None] * 7, *totals]]
        formats = ["", "", "", "", ".3g", "", ".2%", ".1f"]
        return tabulate(rows, headers, floatfmt=formats, intfmt=",", disable_numparse=[0])

    __repr__ = __str__


def summary(model: nn.Module, batches: Iterable[Any] | None = None) -> Summary:
    """Types, scales, bytes and arithmetic of each layer; with `batches`, clipping and error too."""
    prepared = prepared_state(model)
    require_data(prepared)
    # By step: elements, clipped elements, signal energy and error energy.
    totals: dict[int, Tensor] = defaultdict(
        lambda: torch.zeros(4, dtype=torch.float64, device="cpu")
    )
    lowered = None
    for arguments in () if batches is None else each_batch(prepared, batches):
        prepared.plan_for(arguments)
        lowered = lowered or lower(prepared, last_seen(prepared))
        _measure(prepared, lowered, arguments, totals)
    lowered = lowered or lower(prepared, last_seen(prepared))
    return Summary(
        tuple(
            _row(lowered, step, totals.get(step.index))
            for step in lowered.plan.steps
            if step.index in lowered.values
        )
    )


def _measure(
    prepared: Prepared, lowered: Lowered, arguments: Arguments, totals: dict[int, Tensor]
) -> None:
    reference: dict[int, Tensor] = {}

    def keep(step: Step, value: Tensor) -> None:
        reference[step.index] = value.to(torch.float32, copy=True)

    def compare(step: Step, value: Tensor) -> None:
        real, clipped = reference.pop(step.index), 0
        if step.layer and step.layer.op == MASK.name:  # minus infinity is no signal, and no error
            real, value = real[real > BLOCKING], value[real > BLOCKING]
        if quantization := lowered.values[step.index].quantization:
            scale, lowest, highest = quantization.grid
            clipped = int(
                ((real < (lowest - 0.5) * scale) | (real > (highest + 0.5) * scale)).sum()
            )
        energies = float(real.square().sum()), float((value - real).square().sum())
        totals[step.index] += totals[step.index].new_tensor([real.numel(), clipped, *energies])

    with torch.no_grad(), evaluating(prepared.model):
        for kind, watch in (FloatPass, keep), (ExactPass, compare):
            run = kind(prepared, lowered.plan, prepared.root)
            run.watch = watch
            run.run(arguments)


def _row(lowered: Lowered, step: Step, total: Tensor | None) -> LayerSummary:
    tensor, nodes = lowered.values[step.index].tensor, lowered.nodes.get(step.index, [])
    read = dict.fromkeys(t for node in nodes for inner in node.walk() for t in inner.inputs)
    constants = [t for t in read if t.data is not None and (t.quantization or t.dtype == "float32")]
    weights = max(constants, key=lambda constant: constant.size, default=None)
    clipped = snr_db = None
    if total is not None:
        elements, outside, signal, noise = total.tolist()
        clipped = outside / elements
        snr_db = math.inf if not noise else 10 * math.log10(signal / noise) if signal else -math.inf
    return LayerSummary(
        name=tensor.name
        if re.fullmatch(rf"{re.escape(step.name)}_\d+", tensor.name)
        else step.name,
        op=_describe(step),
        dtype=tensor.dtype,
        weight_dtype=weights.dtype if weights else None,
        scale=tensor.q.scale if tensor.quantization else None,
        zero_point=tensor.q.zero_point if tensor.quantization else None,
        clipped=clipped,
        snr_db=snr_db,
        bytes=sum(len(t.content()) for t in constants),
        operations=sum(node.operator.operations(node) for node in nodes),
    )


def _describe(step: Step) -> str:
    if step.layer is None:
        return "input"
    parts = [step.layer.op, *(["batch_norm"] if step.norm else [])]
    if step.layer.op != "clamp" and step.layer.bounds != (-math.inf, math.inf):
        parts.append("clamp")
    return "+".join(parts)
