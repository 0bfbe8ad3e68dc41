"""Streaming a model that carries its states itself: each call of the file is one of `forward`."""

import torch
from torch import Tensor

from qat.batches import resized
from qat.deploy.lowering import Timeline
from qat.errors import QatError
from qat.graph.plan import Plan
from qat.intercept.forward import Arguments
from qat.intercept.pytrees import plain_tensors
from qat.model.kept_states import is_close
from qat.model.prepared import Prepared

_TRIAL_CALLS = 8
ONE_CALL_OF_FORWARD = (
    "the model carries its own states, and takes no shorter pieces with the same result. So each "
    "call of the file is one of forward at the example's shapes"
)


def carries_its_states(plan: Plan) -> bool:
    """Whether it has any but the unchanged states of recurrent layers, which a file can replace."""
    plain = {node.name for node in plan.nodes if node.spec is None and node.state}
    return any(plan.feedback[result] not in plain for result in plan.states)


def runs_one_step(plan: Plan) -> bool:
    return bool(plan.states) and all(n.shape[0] == 1 for n in plan.nodes if n.is_stateful)


def find_own_timeline(
    prepared: Prepared,
    plan: Plan,
    example: Arguments,
    choices: list[dict[str, int]],
    frames: int | None,
    is_required: bool,
) -> Timeline:
    """Along the first of `choices` on which pieces give what the whole does.

    If there is none, as for a model that takes one frame or one window, the timeline has no axes.
    """
    for axes in choices:
        if (
            results := _time_axes_of_results(prepared, plan, example, axes, frames or 1)
        ) is not None:
            return Timeline(axes, results, None, frames or 1, has_own_states=True)
    if is_required:
        raise QatError(
            "the model carries its own states, and along that axis its calls on pieces do not give "
            "what one on the whole sequence does. Leave out time_axis and frames_per_call, and "
            "each call of the file is one of forward on the example's shapes."
        )
    return Timeline({}, {}, has_own_states=True)


def _time_axes_of_results(
    prepared: Prepared, plan: Plan, example: Arguments, axes: dict[str, int], frames: int
) -> dict[str, int] | None:
    root, generator = prepared.root, torch.Generator().manual_seed(0)

    def noise(name: str, x: Tensor) -> Tensor:
        values = torch.randn(x.shape, generator=generator, device="cpu")
        is_state = name in plan.feedback.values()
        return x if is_state else (values if x.is_floating_point() else values > 0).to(x)

    whole = root.map(noise, resized(prepared, example, axes, _TRIAL_CALLS * frames))
    given, calls = root.plain_tensors(whole), []
    try:
        expected, piece = plain_tensors(prepared.try_in_float(whole)), dict(given)
        for start in range(0, _TRIAL_CALLS * frames, frames):
            piece |= {name: given[name].narrow(axis, start, frames) for name, axis in axes.items()}
            calls.append(plain_tensors(prepared.try_in_float(root.map(piece.get, whole))))
            piece |= {state: calls[-1][result] for result, state in plan.feedback.items()}
    except Exception:  # `forward` takes no other length there
        return None
    if any(piece[state].shape != given[state].shape for state in plan.feedback.values()):
        return None
    found = {}
    for name in plan.outputs.keys() - plan.feedback.keys():
        sizes = enumerate(zip(expected[name].shape, calls[0][name].shape, strict=False))
        if longer := [axis for axis, (own, part) in sizes if own != part]:
            found[name] = longer[0]
        parts = [call[name] for call in calls]
        if not is_close(
            expected[name], torch.cat(parts, found[name]) if name in found else parts[-1]
        ):
            return None
    return found
