"""Whether the Python loops of a model become loops in its file."""

from collections import Counter
from collections.abc import Sequence

from qat.config import MOST_UNROLLED_STEPS
from qat.graph.plan import Plan
from qat.tflite.ops import UpdateSlice
from qat.tflite.target import Fault

_LEAST_TURNS = 4


def least_turns(plan: Plan, recurrent_lowering: str, faults: Sequence[Fault]) -> int | None:
    """How many equal turns are worth a WHILE, or None if the file is to have none for them.

    That is fewer than the steps. The first steps have ranges of their own, and scales that are
    moved for the runtimes to agree may repeat only every few steps.
    """
    lacks_kernel = any(UpdateSlice.code in each.codes and not each.rewrite for each in faults)
    if recurrent_lowering == "unrolled" or lacks_kernel:
        return None
    most = _LEAST_TURNS if recurrent_lowering == "loop" else MOST_UNROLLED_STEPS
    # The turns of a loop over time share their ranges, and those of a loop over layers do not.
    computed = (node for node in plan.nodes if node.traced and node.spec and not node.moves_input)
    steps = Counter(node.range_names for node in computed)
    return _LEAST_TURNS if max(steps.values(), default=0) > most else None
