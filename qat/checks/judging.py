"""Each layer on its own inputs: the float model's values, rounded once.

Noise from earlier layers then cannot add up, while a layer that magnifies the rounding of its
inputs, as a logarithm does near zero, still shows it.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.checks.distance import Noise, masked
from qat.core.op import WHOLE, Call, InnerValues
from qat.core.program import with_float64
from qat.execute.mode import Mode, Model
from qat.execute.modes.fake_quant import FakeQuantMode
from qat.execute.modes.integer import IntegerMode
from qat.graph.plan import CallSite, Plan, PlanNode


class Saturation(NamedTuple):
    """A tensor inside a layer that passes the end of its range."""

    name: str
    node: int
    max_abs: float
    limit: float


@dataclass
class Evidence:
    """What one layer's values show. A layer in a loop adds to it at each turn."""

    node: PlanNode
    plan: Plan
    names: dict[int, str]  # of all the plan's nodes
    total: Noise = field(default_factory=Noise)
    scale: float = 0.0
    ends: tuple[float, float] = 0.0, 0.0  # of the range
    least: float = math.inf
    greatest: float = -math.inf
    clipped: int = 0
    clipping_noise: float = 0.0
    rounding_noise: float = 0.0
    saturation: Saturation | None = None
    holds_mask: bool = False

    @property
    def is_clipped(self) -> bool:
        return self.clipping_noise > self.total.noise / 2

    @property
    def is_from_inputs(self) -> bool:
        """Whether the noise is mostly other than that of the layer's own range and step."""
        return not self.is_clipped and self.rounding_noise < self.total.noise / 4

    def add(self, real: Tensor, exact: Tensor, qparams: Tensor) -> None:
        usable = real.isfinite()
        real, exact = with_float64(real[usable]).double(), exact[usable]
        if not len(real):
            return
        self.scale, lowest, highest = qparams.tolist()
        self.ends = lowest * self.scale, highest * self.scale
        self.least = min(self.least, float(real.min()))
        self.greatest = max(self.greatest, float(real.max()))
        self.holds_mask |= bool(masked(real).any())
        inside = real.clamp(*self.ends)
        self.total.add(real, exact)
        self.clipped += int(((real - inside).abs() > self.scale).sum())
        self.clipping_noise += float((real - inside).square().sum())
        rounded = (inside / self.scale).round() * self.scale
        self.rounding_noise += float((rounded - inside).square().sum())


class NarrowWeightsMode(Mode):
    """The float model, but with int4 weights rounded.

    Training moves such weights so that their rounded values are right. The unrounded ones are then
    no standard to judge by.
    """

    def __init__(self, model: Model, plan: Plan) -> None:
        super().__init__(model, plan)
        self._fake_quant = FakeQuantMode(model, plan)
        self._fake_quant.observations.match = None

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        return x.clone()

    def run_site(self, site: CallSite, call: Call) -> Any:
        node, qparams = site.node, self._fake_quant.qparams
        if not has_narrow_weights(node):
            return call.op.compute_safely(call)
        if site.first:  # finds the weights' scales, which may depend on the output's
            self._fake_quant.fake_quantize_inputs(node, call)
        own = {index: qparams[index] for index in (node.index, *dict(node.inner).values())}
        for index in own:  # a scale of zero leaves the output as it is
            qparams[index] = torch.zeros_like(self._fake_quant.qparams_of(index))
        result = self._fake_quant.run_site(site, call)
        for index, row in own.items():
            qparams[index] = row
        return result


def has_narrow_weights(node: PlanNode) -> bool:
    return node.spec is not None and node.spec.quantized and node.spec.weight_bits < 8


class JudgingMode(Mode):
    """Float values flow on. Each node's integer ops also run on them, and are compared."""

    def __init__(self, model: Model, plan: Plan, evidence: dict[int, Evidence]) -> None:
        super().__init__(model, plan)
        self.evidence = evidence
        self._float, self._integer = NarrowWeightsMode(model, plan), IntegerMode(model, plan)

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        return self._judged(node, x, self._integer.run_input(node, x)).clone()

    def run_site(self, site: CallSite, call: Call) -> Any:
        node, exact = site.node, self._integer.run_site(site, call)
        real = self._float.run_site(site, call)
        if site.first and node.is_stateful and node.inner[1:]:
            self._check_states(node, call.op.compute_with_inner(call)[1])
        if not site.last:
            return real
        if isinstance(real, tuple):
            return self._judged(node, real[0], exact[0]), *real[1:]
        return self._judged(node, real, exact)

    def _judged(self, node: PlanNode, real: Tensor, exact: Tensor) -> Tensor:
        """`real` within its range, so that later layers are not blamed for this one's clipping."""
        qparams = self._integer.qparams[node.index]
        if qparams is None or not real.is_floating_point() or node.moves_input:
            return real
        if node.op and node.op.is_mask:  # its rows are shifted, which only the softmax undoes
            return exact
        self.evidence[node.index].add(real, exact, qparams)
        scale, lowest, highest = qparams.tolist()
        return real.clamp((lowest - 1) * scale, (highest + 1) * scale)

    def _check_states(self, node: PlanNode, values: InnerValues) -> None:
        for name, index in node.inner[1:]:
            qparams = self._integer.qparams[index]
            if qparams is None:
                continue
            scale, lowest, highest = qparams.tolist()
            whole = values.get(WHOLE + name, values[name])
            max_abs = float(torch.cat([x.flatten() for x in whole]).abs().max())
            if max_abs > (limit := scale * max(-lowest, highest)) + scale:
                self.evidence[node.index].saturation = Saturation(name, index, max_abs, limit)
