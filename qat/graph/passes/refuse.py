"""One refusal for all that the passes before have found."""

from qat.errors import QatError
from qat.graph.plan import Context, Plan
from qat.intercept.forward import describe

_MOST_SHOWN = 40


def refuse_problems(plan: Plan, context: Context) -> Plan:
    problems = [(node.problem, node.traced[0]) for node in plan.nodes if node.problem]
    if not problems:
        return plan
    for problem, _ in problems:
        if problem.fault is not None:
            problem.fault.add_note("This is a fault in exact-qat, and not in the model.")
            raise problem.fault
    texts = (f"{p.text}, in {describe(traced.path)}{traced.source_line}" for p, traced in problems)
    shown = list(dict.fromkeys(texts))
    if len(shown) > _MOST_SHOWN:
        shown[_MOST_SHOWN:] = [f"and {len(shown) - _MOST_SHOWN} more"]
    usual = (
        "Use covered ops there, or move that part out of the model. For a loss, list the argument "
        f"that holds the labels in Config.training_inputs, now {context.config.training_inputs}."
    )
    hints = dict.fromkeys(problem.hint or usual for problem, _ in problems)
    raise QatError(f"cannot quantize the model: {'; '.join(shown)}. {' '.join(hints)}")
