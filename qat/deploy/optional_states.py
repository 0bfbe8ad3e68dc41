"""Ranges for a state that training left at its default, and that the exported call passes in.

A causal convolution with an optional cache trains on whole clips and is deployed frame by frame.
Both paths compute the same values, but the second has ranges of its own, which have seen no data.
"""

from collections.abc import Iterator

from torch import Tensor

from qat.errors import some_of
from qat.execute.interpreter import Interpreter
from qat.execute.modes.observe import ObserveMode
from qat.graph.plan import Plan, PlanNode
from qat.graph.planner import make_plan
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import plain_tensors
from qat.model.prepared import Prepared
from qat.quantizers.observer import union

_Ranges = Iterator[tuple[str, Tensor]]


def derive_ranges(prepared: Prepared, example: Arguments) -> list[str]:
    """Set those ranges, or set them again if nothing else has since. Returns the report's notes."""
    root, observer = prepared.root, prepared.observer
    if not any(name.partition(".")[0] in root.defaults for name in root.plain_tensors(example)):
        return []
    with prepared.as_in_a_file(), prepared.attributing_errors(example):
        plan = _plan_aside(prepared, example)
    states = {name.partition(".")[0] for name in plan.feedback.values()} & root.defaults.keys()
    if not states:
        return []
    trained = _trained_plan(prepared, example, tuple(states))
    if trained is None:  # then more is missing than the state, as after an edit to the model
        return []
    with prepared.as_in_a_file():
        plan = prepared.make_plan(example)
    rows, derived = observer.as_dict(), prepared.derived_ranges
    ours = {name for name in plan.observed_ranges if derived.get(name) == rows[name].tolist()}
    missing = ours.union(observer.unknown(plan.observed_ranges))
    if missing.isdisjoint(plan.required_ranges):
        return []
    known = {name: row[None, :2].cpu() for name, row in rows.items() if row[2] > 0}
    known = {name: min_max for name, min_max in known.items() if name not in missing}
    found: dict[str, Tensor] = {}
    for name, min_max in (
        *_of_same_layers(plan, trained, known),
        *_with_state_fed_back(prepared, plan, example),
    ):
        found[name] = union(found[name], min_max) if name in found else min_max
    if not (missing & set(plan.required_ranges)) <= found.keys():
        return []  # lowering names the first that has seen no data
    for name in missing & found.keys():
        rows[name] = rows[name].new_tensor([*found[name][0].tolist(), 1])
        derived[name] = rows[name].tolist()
    observer.load(rows)
    return [
        f"training never passed {some_of(map(repr, sorted(states)), 'state')}, so the ranges on "
        "that path come from the calls without it. To set them yourself, calibrate with it."
    ]


def _plan_aside(prepared: Prepared, arguments: Arguments) -> Plan:
    """One that the model does not learn of, and so does not compare with a loaded checkpoint."""
    return make_plan(prepared.trace(arguments), prepared.modules, prepared.config)


def _trained_plan(prepared: Prepared, example: Arguments, states: tuple[str, ...]) -> Plan | None:
    """The plan without the states, if all of its ranges have seen data."""
    root, observer = prepared.root, prepared.observer
    # One frame with no state may be too short for the model.
    for arguments in example, *prepared.observed.recent.calls[:1]:
        stateless = root.map(lambda _, x: x.to(prepared.device()), root.without(states, arguments))
        with prepared.as_in_a_file():
            try:
                needed = _plan_aside(prepared, stateless).required_ranges
            except Exception:
                continue
            if observer.rows.keys() >= set(needed) and not observer.unknown(needed):
                return prepared.make_plan(stateless)
    return None


def _of_same_layers(plan: Plan, trained: Plan, known: dict[str, Tensor]) -> _Ranges:
    """The trained ranges of the same lines of code, and of whatever must share their scale."""

    def place(node: PlanNode) -> object:
        return node.name, [(traced.path, traced.stack) for traced in node.traced]

    for node in plan.nodes:
        alike = [other.observes for other in trained.nodes if place(other) == place(node)]
        for name in *alike, *node.ranges:
            if node.observes and name in known:
                yield node.observes, known[name]


def _with_state_fed_back(prepared: Prepared, plan: Plan, example: Arguments) -> _Ranges:
    """What the float model reaches on the latest rows, given the states that they left."""
    root = prepared.root
    for call in prepared.observed.recent.calls:
        call = root.map(lambda _, x: x.to(prepared.device()), call)
        results, given = plain_tensors(prepared.try_in_float(call)), root.plain_tensors(call)
        given |= {state: results[name] for name, state in plan.feedback.items() if name in results}
        if not root.plain_tensors(example).keys() <= given.keys():
            continue
        arguments = root.map(lambda name, x, given=given: given[name].to(x), example)  # type: ignore[misc]
        try:
            with prepared.as_in_a_file():
                mode = ObserveMode(prepared, prepared.make_plan(arguments))
                Interpreter(mode, root).run(arguments)
        except Exception:  # with a state, the model may take single frames only
            continue
        seen = mode.observations.by_range().items()
        yield from ((name, min_max.cpu()) for name, min_max in seen if min_max.isfinite().all())
