"""Holds back the lowering of a layer until the gains and offsets that fold into it are known.

`forward` may compute those after it has called the layer, so they cannot be read ahead.
"""

import torch
from torch import Tensor

from qat.core.op import Affine, Call
from qat.graph.plan import CallSite


class Rescalings:
    def __init__(self) -> None:
        # By node and site, since activation checkpointing may run a site again.
        self._layers: dict[int, Call] = {}
        self._affines: dict[int, dict[int, Affine]] = {}

    def to_lower(self, site: CallSite, call: Call) -> Call | None:
        """The first call of the site's node, at the one site where the node is lowered.

        The gain and the offset of a rescaled layer are its last parameters.
        """
        node = site.node
        if not (node.spec and node.spec.is_rescaled):
            return call if site.first else None
        if site.first:  # the model may yet overwrite the operand
            operands = tuple(x.detach().clone() for x in call.operands)
            self._layers[node.index], self._affines[node.index] = (
                call._replace(operands=operands),
                {},
            )
            return None
        if node.index not in self._layers:  # a direct call of a submodule has begun in between
            return None
        position = next(i for i, made_by in enumerate(site.key[3]) if isinstance(made_by, int))
        if call.op.is_channel_affine or call.op.affine_role(call.settings, position):
            affine = call.op.affine(
                call._replace(operands=tuple(map(_unexpanded, call.operands))), position
            )
            self._affines[node.index][site.index] = Affine(*map(_flat, affine))
        if not site.last:
            return None
        layer = self._layers[node.index]
        gain = layer.operands[0].new_ones(1, dtype=torch.float32)
        offset = torch.zeros_like(gain)
        for step in self._affines[node.index].values():
            gain, offset = gain * step.gain, offset * step.gain + step.offset
        return layer._replace(parameters=(*layer.parameters, gain, offset))

    def release(self, site: CallSite) -> None:
        if site.last and site.node.index in self._layers:
            del self._layers[site.node.index], self._affines[site.node.index]


def _unexpanded(x: Tensor) -> Tensor:
    return x[tuple([slice(None if stride else 1) for stride in x.stride()])]


def _flat(term: Tensor | float) -> Tensor | float:
    """A copy. A scalar keeps no axes, since it may be on the CPU beside a GPU's tensors."""
    if not isinstance(term, Tensor):
        return term
    return term.detach().to(torch.float32, copy=True).flatten().squeeze()
