"""Each module's share of the outputs' noise, from a few backward passes whatever the depth.

Float values flow on, and each node's integer ops also run on them, with an error `e`. To first
order, that moves a random projection of the outputs by the sum of `g * e`, where `g` is the
projection's gradient. The mean square of that is the noise which the node causes.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qat.checks.isolation import isolated
from qat.checks.rows import copied
from qat.core.op import Call
from qat.execute.interpreter import Interpreter
from qat.execute.mode import Mode, Model
from qat.execute.modes.integer import IntegerMode
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import plain_tensors
from qat.model.prepared import Prepared

_PROJECTIONS = 16  # over all batches. Each example is a sample of each.


class _Probing(Mode):
    """Adds each error to its tensor, times a zero for each example. The zeros get the gradient."""

    def __init__(self, model: Model, plan: Plan, examples: int) -> None:
        super().__init__(model, plan)
        self._integer, self._examples = IntegerMode(model, plan), examples
        self.zeros: dict[str, Tensor] = {}
        self.own_noise = defaultdict[str, float](float)  # over the energy of the node's own result
        self.scores: list[Tensor] = []  # what indices and truth values are decided from

    def run_input(self, node: PlanNode, x: Tensor) -> Tensor:
        return x.clone()

    def run_site(self, site: CallSite, call: Call) -> Any:
        with torch.no_grad():
            exact = self._integer.run_site(site, call)
        node, real = site.node, call.op.compute_safely(call)
        if isinstance(real, Tensor) and not real.is_floating_point():
            self.scores += [x.clone() for x in call.operands if x.requires_grad]
            return real
        if not (site.last and node.traced and node.is_quantized) or call.op.only_copies:
            return real
        if call.op.is_mask:  # its rows are shifted, which only the softmax undoes
            real = real.nan_to_num(0, 0, 0)
            return exact + (real - real.detach())
        if isinstance(real, tuple):
            return tuple(self._probed(node, *pair) for pair in zip(real, exact, strict=True))
        return self._probed(node, real, exact)

    def _probed(self, node: PlanNode, real: Tensor, exact: Tensor) -> Tensor:
        if not real.is_floating_point():
            return real
        path, error = node.traced[0].path, (exact - real.detach()).nan_to_num(0, 0, 0)
        if size := _norm(real):
            self.own_noise[path] += (_norm(error) / size) ** 2
        new = torch.zeros(self._examples, device=real.device, requires_grad=True)
        zeros = self.zeros.setdefault(path, new).to(real.dtype)
        # Sequences have time first. Where no axis is the batch's, the whole tensor is one sample.
        for axis in range(node.is_stateful and real.dim() > 2, real.dim()):
            if real.shape[axis] == len(zeros):
                return real + zeros.view(-1, *[1] * (real.dim() - axis - 1)) * error
        return real + zeros[0] * error


def noise_by_module(prepared: Prepared, batches: Sequence[Arguments]) -> dict[str, float]:
    """Summed over the outputs, as a share of each one's energy."""
    found, count = defaultdict[str, float](float), math.ceil(_PROJECTIONS / len(batches))
    generator = torch.Generator().manual_seed(0)
    for batch in batches:
        with isolated(prepared), prepared.as_in_a_file():
            plan, given = prepared.plan_for(batch).plan, prepared.root.plain_tensors(batch)
            sizes = (given[name].shape[axis] for name, axis in prepared.batch_axes(batch).items())
            mode = _Probing(prepared, plan, next(sizes, 1))
            with torch.enable_grad():
                result = Interpreter(mode, prepared.root).run(copied(prepared, batch))
                ends = [y for name, y in plain_tensors(result).items() if name in plan.outputs]
            if not all(y.is_floating_point() for y in ends):
                ends += mode.scores
            reached = _projected(ends, mode.zeros, count, generator)
        # Where no gradient comes, as under `no_grad`, a module's own noise has to stand in.
        for path, noise in {**mode.own_noise, **reached}.items():
            found[path] += noise / len(batches)
    return found


def _projected(
    ends: list[Tensor], zeros: dict[str, Tensor], count: int, generator: torch.Generator
) -> dict[str, float]:
    found, ends = defaultdict[str, float](float), [y for y in ends if y.requires_grad and _norm(y)]
    for _ in range(count if ends and zeros else 0):
        probes = [torch.randn(y.shape, generator=generator, device="cpu") / _norm(y) for y in ends]
        probes = [probe.to(y) for probe, y in zip(probes, ends, strict=True)]
        try:
            moves = torch.autograd.grad(ends, [*zeros.values()], probes, True, allow_unused=True)
        except RuntimeError:  # a model that was never trained may overwrite what autograd saved
            return {}
        for path, move in zip(zeros, moves, strict=True):
            if move is not None and move.isfinite().all():
                found[path] += _norm(move) ** 2 / count
    return found


def _norm(x: Tensor) -> float:
    return float(x.detach().float().nan_to_num(0, 0, 0).norm())
