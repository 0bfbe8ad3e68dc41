"""A stateful layer or a front end that was trained with an int8 output, and now has an int16 one.

Its readers now need a change of type. That has seen no data, and takes the range that they had.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from qat.core.op import REQUANTIZE
from qat.graph.plan import Plan


def ranges_after_states(plan: Plan, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The rows of (min, max, batches seen) that `rows` lacks."""

    def is_known(name: str) -> bool:
        return name in rows and bool(rows[name][2] > 0)

    outputs, found = {n.observes for n in plan.nodes if n.is_stateful or n.is_widened}, {}
    for node in plan.nodes if outputs else ():
        if node.op is REQUANTIZE and node.observes and (index := node.inputs[0]) is not None:
            names = plan.nodes[index].ranges
            is_new = outputs.intersection(names) and not is_known(node.observes)
            if is_new and all(map(is_known, names)):
                low, high, count = torch.stack([rows[name] for name in names]).unbind(1)
                found[node.observes] = torch.stack([low.min(), high.max(), count.min()])
    return found
