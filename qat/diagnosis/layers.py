"""The steps of plans as the layers that a user sees."""

import math
from collections import Counter
from typing import Any

from qat.plan.sites import Plan, Step


class LayerNames:
    """Names steps alike in every plan, whatever the length of its loops.

    Calls that share a range are one layer. A step with no range of its own is known by its inputs.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], str] = {}
        self._counts: Counter[str] = Counter()

    def of(self, plan: Plan) -> dict[int, str]:
        names: dict[int, str] = {}
        for step in plan.steps:
            sources = (plan.steps[i].observes or names[i] for i in step.inputs if i is not None)
            key = step.name, describe(step), step.kind, step.observes or frozenset(sources)
            if key not in self._known:
                self._counts[step.name] += 1
                count = self._counts[step.name]
                self._known[key] = step.name if count == 1 else f"{step.name} #{count}"
            names[step.index] = self._known[key]
        return names


def describe(step: Step) -> str:
    if step.layer is None:
        return "inner" if step.is_implied else "input"
    parts = [step.layer.op, *(["batch_norm"] if step.norm else [])]
    if step.layer.op != "clamp" and step.layer.bounds != (-math.inf, math.inf):
        parts.append("clamp")
    return "+".join(parts)
