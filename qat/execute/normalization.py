"""The gains and offsets that one call has applied to an input, for the layer that folds them in."""

from torch import Tensor

from qat.core.inserted import DEFERRED
from qat.core.op import Affine, Call
from qat.graph.plan import CallSite, Plan, PlanNode


class Normalizations:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._affines: dict[int, Affine] = {}  # from the input to each deferred node

    def is_unknown_at(self, site: CallSite) -> bool:
        """As in a direct call of a submodule, which the values reach already normalized."""
        source = site.node.affine_from
        if source is None or not site.first:
            return False
        return self._plan.nodes[source].is_deferred and source not in self._affines

    def folded(self, node: PlanNode, call: Call) -> Call:
        assert node.spec is not None
        assert node.affine_from is not None
        before = self._affines.get(node.affine_from, Affine())
        if not node.is_deferred:
            return node.spec.op.with_affine(call, before)
        position = node.spec.settings
        gain, offset = map(_flat, call.op.affine(call, position))
        self._affines[node.index] = Affine(gain * before.gain, gain * before.offset + offset)
        return Call(DEFERRED, (call.operands[position],), call)


def _flat(term: Tensor | float) -> Tensor | float:
    """A scalar keeps no axes, since it may be on the CPU beside a GPU's tensors."""
    return term.detach().float().flatten().squeeze() if isinstance(term, Tensor) else term
