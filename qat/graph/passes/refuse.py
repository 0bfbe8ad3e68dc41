"""One refusal for all that the passes before have found, with like problems counted together."""

from collections import defaultdict

from qat.core.fallbacks import LOSS_WORDS
from qat.errors import QatError, some_of
from qat.graph.plan import Context, Plan
from qat.graph.trace import TraceNode, ancestors
from qat.intercept.forward import describe

_MOST_CAUSES = 12
_USE_COVERED_OPS = "Use covered ops there, or move that part out of the model."


def refuse_problems(plan: Plan, context: Context) -> Plan:
    problems = [(node.problem, node.traced[0]) for node in plan.nodes if node.problem]
    if not problems:
        return plan
    places: dict[str, list[str]] = defaultdict(list)
    for problem, traced in problems:
        if problem.fault is not None:
            problem.fault.add_note("This is a fault in exact-qat, and not in the model.")
            raise problem.fault
        places[problem.text].append(f"{describe(traced.path)}{traced.source_line}")
    shown = [f"{text}, in {some_of(found, 'place', 1)}" for text, found in places.items()]
    if len(shown) > _MOST_CAUSES + 1:
        shown[_MOST_CAUSES:] = [f"and {len(shown) - _MOST_CAUSES} more causes"]
    hints = [problem.hint or _USE_COVERED_OPS for problem, _ in problems]
    if labels := _likely_labels(plan, [traced for _, traced in problems]):
        hints.append(
            f"If that is a loss and {labels[0]!r} holds its labels, list it in "
            f"Config.training_inputs, now {context.config.training_inputs}."
        )
    raise QatError(
        f"cannot quantize the model: {'; '.join(shown)}. {' '.join(dict.fromkeys(hints))}"
    )


def _likely_labels(plan: Plan, refused: list[TraceNode]) -> list[str]:
    """The arguments that reach no weights, and reach a loss with a refused op in it."""
    nodes = plan.traced
    scalars = [plan.nodes[i].traced[-1] for i in plan.outputs.values() if not plan.nodes[i].shape]
    losses = [node for node in refused if any(word in node.name for word in LOSS_WORDS)]
    in_loss = ancestors(nodes, scalars + losses)
    in_model = set(ancestors(nodes, [node for node in nodes if node.op and node.op.has_weights]))
    if not in_model or not set(refused) & set(in_loss) - in_model:
        return []
    return [node.name for node in in_loss if node.is_input and node not in in_model]
