"""Streaming by calling `forward` on one frame, for a model that loops over time in Python.

Such a model has another graph at each length. Only its recurrent layers can carry a state.
"""

from typing import Any

import torch
from torch import Tensor

from qat.batches import resized
from qat.core.op import Call
from qat.deploy.lowering import Timeline
from qat.errors import ForwardError, QatError
from qat.execute.interpreter import Interpreter
from qat.execute.modes.observe import ObserveMode
from qat.graph.plan import CallSite, Plan, PlanNode
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import plain_tensors
from qat.model.prepared import Prepared

_LEAST_TRIAL_STEPS = 8
_WAY_OUT = "Export it without streaming, or move that part out of the model."


def find_stepping_timeline(prepared: Prepared, example: Arguments) -> Timeline:
    """Try the float model on a whole sequence and frame by frame. Refuse it if the two differ.

    A trial covers every op, whichever way it reaches across time.
    """
    with prepared.as_in_a_file():
        example = resized(prepared, example, prepared.batch_axes(example), 1)
        plan = prepared.make_plan(example)
        layers = [(node.name, node.spec) for node in plan.nodes if node.spec and node.is_stateful]
        for name, spec in layers:
            if obstacle := spec.op.streaming_obstacle(spec.settings):
                raise QatError(f"{name} cannot stream: {obstacle}")
        states = {node.name for node in plan.nodes if node.spec is None and node.state}
        axes = _time_axes(prepared, example, states)
        seen = [
            prepared.root.plain_tensors(a or example) for a in (example, prepared.last_arguments)
        ]
        lengths = [
            x[n].shape[a] for x in seen for n, a in axes.items() if n in x and x[n].dim() > a
        ]
        whole = resized(prepared, example, axes, max(_LEAST_TRIAL_STEPS, *lengths))
        return Timeline(axes, _compare(prepared, _with_noise(prepared, whole, states), axes))


def _time_axes(prepared: Prepared, example: Arguments, states: set[str]) -> dict[str, int]:
    """The axis that gives the recurrent layers one step for each of its entries."""
    given = {n: x for n, x in prepared.root.plain_tensors(example).items() if n not in states}
    failure = ""

    def steps_at(axes: dict[str, int], length: int) -> int:
        arguments = resized(prepared, example, axes, length)
        with prepared.attributing_errors(arguments):
            nodes = prepared.trace(arguments).nodes
        return sum(node.shape[0] for node in nodes if node.op and node.op.is_stateful)

    for name, x in given.items():
        for axis, size in enumerate(x.shape):
            alike = {
                n: axis for n, other in given.items() if other.shape[axis : axis + 1] == (size,)
            }
            for axes in alike, {name: axis}:
                try:
                    many = steps_at(axes, _LEAST_TRIAL_STEPS)
                except ForwardError:
                    continue  # not an axis that forward lets vary
                try:
                    if many == _LEAST_TRIAL_STEPS * steps_at(axes, 1):
                        return axes
                except ForwardError as error:
                    failure = f" On a single frame, forward fails with: {error}."
    raise QatError(
        "the model cannot stream: no input axis gives its recurrent layers one step a frame. "
        f"A layer that pools, strides or flattens over time prevents that, as does a loop of "
        f"fixed length.{failure} {_WAY_OUT}"
    )


def _with_noise(prepared: Prepared, arguments: Arguments, states: set[str]) -> Arguments:
    generator = torch.Generator().manual_seed(0)

    def noise(name: str, x: Tensor) -> Tensor:
        values = torch.randn(x.shape, generator=generator, device="cpu")
        return x if name in states else (values if x.is_floating_point() else values > 0).to(x)

    return prepared.root.map(noise, arguments)


class _Carrying(ObserveMode):
    """Starts each stateful op where the call before left it."""

    def __init__(self, prepared: Prepared, plan: Plan, carried: dict[int, list[Tensor]]) -> None:
        super().__init__(prepared, plan)
        self.carried = carried

    def run_site(self, site: CallSite, call: Call) -> Any:
        if not call.op.is_stateful:
            return super().run_site(site, call)
        states = self.carried.get(site.index, call.operands[1:])
        y, *finals = super().run_site(site, call._replace(operands=(call.operands[0], *states)))
        self.carried[site.index] = finals
        return y, *finals


def _values(run: Interpreter, arguments: Arguments) -> dict[int | str, Tensor]:
    """Every node's output by number, and every result by name."""
    values: dict[int | str, Tensor] = {}

    def keep(node: PlanNode, value: Tensor) -> None:
        values[node.index] = value.clone()

    run.watch = keep
    values.update(plain_tensors(run.run(arguments)))
    return values


def _compare(prepared: Prepared, whole: Arguments, axes: dict[str, int]) -> dict[str, int]:
    root = prepared.root
    first, axis = next(iter(axes.items()))
    frames = [
        root.map(lambda n, x, t=t: x.narrow(axes[n], t, 1) if n in axes else x, whole, unpack=True)  # type: ignore[misc]
        for t in range(root.plain_tensors(whole)[first].shape[axis])
    ]
    plan, frame_plan = prepared.make_plan(whole), prepared.make_plan(frames[0])
    expected = _values(Interpreter(ObserveMode(prepared, plan), root), whole)
    carried: dict[int, list[Tensor]] = {}
    found = [
        _values(Interpreter(_Carrying(prepared, frame_plan, carried), root), f) for f in frames
    ]

    result_axes = {}
    for key, name in _comparable(plan, frame_plan).items():
        value, parts = expected[key], [values.get(key, expected[key][None]) for values in found]
        longer = [
            a for a, (m, n) in enumerate(zip(value.shape, parts[0].shape, strict=False)) if m != n
        ]
        joined = torch.cat(parts, longer[0]) if longer else parts[-1]
        slack = 100 * torch.finfo(value.dtype).eps ** 0.8 if value.is_floating_point() else 0
        if joined.shape != value.shape or (joined - value).abs().max() > slack * value.abs().max():
            raise QatError(
                f"{name} cannot stream: it depends on earlier or later frames, as pooling or a "
                f"convolution over time does. {_WAY_OUT}"
            )
        if longer and isinstance(key, str):
            result_axes[key] = longer[0]
    if others := sorted(set(plan.required_ranges) ^ set(frame_plan.required_ranges)):
        raise QatError(
            f"the model cannot stream: the range {others[0]!r} is not the same for every frame, "
            f"since forward treats some frames differently. {_WAY_OUT}"
        )
    return result_axes


def _comparable(plan: Plan, frame_plan: Plan) -> dict[int | str, str]:
    """What to compare, and its name. Only the layers before a Python loop can be paired up."""
    pairs = [node.name for node in plan.nodes] == [node.name for node in frame_plan.nodes]
    nodes = [node for node in plan.nodes if pairs and node.state != "given" and node.traced]
    for node, twin in zip(plan.nodes, frame_plan.nodes, strict=False) if not pairs else ():
        if node.is_stateful or node.name != twin.name:
            break
        nodes += [node] if node.shape != twin.shape and node.op and node.op.has_weights else []
    names: dict[int | str, str] = {node.index: node.name for node in nodes}
    return {
        **names,
        **{name: f"the result {name!r}" if name else "the result" for name in plan.outputs},
    }
