"""Whether the Python loops of a model become loops in its file."""

from collections import Counter
from collections.abc import Sequence

from qat.config import MOST_UNROLLED_STEPS
from qat.graph.plan import Plan
from qat.tflite.accelerator import leaves_to_cpu
from qat.tflite.costs import weighs_bytes
from qat.tflite.loops.rolling import Rolling
from qat.tflite.ops import UpdateSlice, While
from qat.tflite.target import Fault

_LEAST_TURNS = 4


def least_turns(plan: Plan, recurrent_lowering: str, faults: Sequence[Fault]) -> Rolling | None:
    """How many equal turns are worth a WHILE, or None if the file is to have none for them.

    That is fewer than the steps. The first steps have ranges of their own, and scales that are
    moved for the runtimes to agree may repeat only every few steps.
    """
    lacks_kernel = any(UpdateSlice.code in each.codes and not each.rewrite for each in faults)
    if recurrent_lowering == "unrolled" or lacks_kernel:
        return None
    # The turns of a loop over time share their ranges, and those of a loop over layers do not.
    computed = [node for node in plan.nodes if node.traced and node.spec and not node.moves_input]
    steps = max(Counter(node.range_names for node in computed).values(), default=0)
    if steps <= _LEAST_TURNS:
        return None
    if recurrent_lowering == "loop":
        return Rolling(_LEAST_TURNS, must_pay=False)
    assert computed[0].spec is not None
    if leaves_to_cpu(target := computed[0].spec.target, While.code, "int32"):
        return None
    is_short = steps <= MOST_UNROLLED_STEPS
    return None if is_short and not weighs_bytes(target) else Rolling(_LEAST_TURNS, is_short)
