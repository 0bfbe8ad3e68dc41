"""Whether a new node may stand for others."""

from collections.abc import Sequence
from typing import NamedTuple

from qat.errors import QatError
from qat.tflite.agreement.proofs import obstacle
from qat.tflite.graph import Node
from qat.tflite.target import Fault, Target
from qat.tflite.validation import check_kernel


class Constraints(NamedTuple):
    runtimes: Sequence[Target] = ()  # on which a graph must stay exact, if it is
    faults: Sequence[Fault] = ()  # besides those of the runtimes

    def allow(self, new: Node, *replaced: Node) -> bool:
        if not _is_valid(new):
            return False
        of_runtimes = (fault for runtime in self.runtimes for fault in runtime.faults)
        faults = *self.faults, *of_runtimes, *new.target.faster_forms
        if any(f.strikes(new) and not any(map(f.strikes, replaced)) for f in faults):
            return False
        doubted = (runtime for runtime in self.runtimes if obstacle(new, runtime))
        return all(any(obstacle(old, runtime) for old in replaced) for runtime in doubted)


def _is_valid(node: Node) -> bool:
    try:
        check_kernel(node)
    except QatError:
        return False
    return not node.target.missing(node.kernel)
