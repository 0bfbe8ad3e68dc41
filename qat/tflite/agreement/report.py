"""On which runtimes a graph is exact."""

from collections.abc import Iterable

from qat.tflite.agreement.proofs import IN_FLOAT, obstacles
from qat.tflite.graph import Graph
from qat.tflite.target import Target

EXACT = "exact"


def exactness(graph: Graph, runtimes: Iterable[Target], with_float: bool = True) -> dict[str, str]:
    """For each runtime, "exact" or the first layer that prevents it."""
    verdicts = {}
    for runtime in runtimes:
        verdicts[runtime.name] = EXACT
        each = (
            found for found in obstacles(graph, runtime) if with_float or IN_FLOAT not in found[1]
        )
        if found := next(each, None):
            node, reason = found
            verdicts[runtime.name] = (
                f"prevented by {node.output.name} ({node.operator.code}): {reason}"
            )
    return verdicts


def without_embedded(verdicts: dict[str, str], runtimes: Iterable[Target]) -> dict[str, str]:
    """For a file of several signatures."""
    reason = "prevented by the signatures: it runs only the first"
    return {**verdicts, **{each.name: reason for each in runtimes if each.is_embedded}}


def describe_exactness(verdicts: dict[str, str]) -> list[str]:
    """A line for each verdict, with the runtimes that have it."""
    distinct = sorted(dict.fromkeys(verdicts.values()), key=lambda verdict: verdict != EXACT)
    names = {v: ", ".join(name for name in verdicts if verdicts[name] == v) for v in distinct}
    return [f"{names[verdict]}: {verdict}" for verdict in distinct]
