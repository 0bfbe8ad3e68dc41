"""Whether a model can run frame by frame, and along which axes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qat.batches import batch_axes, resized
from qat.errors import QatError
from qat.ops.base import Call
from qat.ops.recurrent.cell import Cell
from qat.ops.recurrent.layer import Recurrent
from qat.plan.float_pass import FloatPass
from qat.plan.prepared import Prepared
from qat.plan.recording import record
from qat.plan.scope import Arguments
from qat.plan.sites import Plan, Site, Step
from qat.plan.structure import plain_tensors

_LEAST_TRIAL_STEPS = 8
_WAY_OUT = "Export it without streaming, or move that part out of the model."


class Timeline(NamedTuple):
    """Time axes by name. A result that has none is that of the latest frame."""

    arguments: dict[str, int]
    results: dict[str, int]


def find_timeline(prepared: Prepared, example: Arguments) -> Timeline:
    """Try the float model on a whole sequence and frame by frame. Refuse it if the two differ.

    A trial covers every op, whichever way it reaches across time.
    """
    with prepared.as_in_a_file():
        example = resized(prepared, example, batch_axes(prepared, example), 1)
        plan = prepared.record(example)
        layers = plan.steps_of(Recurrent)
        if not layers:
            raise QatError("streaming=True needs an LSTM or GRU, and the model has none")
        for step in layers:
            if step.layer and Cell(*step.layer.settings).reverse:
                raise QatError(
                    f"{step.name} cannot stream: it is bidirectional, and so needs the frames that "
                    "are still to come. Use a unidirectional layer."
                )
        states = {step.name for step in plan.steps if step.layer is None and step.state}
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
    training_inputs, failure = tuple(prepared.config.training_inputs), ""

    def steps_at(axes: dict[str, int], length: int) -> int:
        events = record(
            prepared.root, resized(prepared, example, axes, length), training_inputs
        ).events
        return sum(event.shape[0] for event in events if isinstance(event.op, Recurrent))

    for name, x in given.items():
        for axis, size in enumerate(x.shape):
            alike = {
                n: axis for n, other in given.items() if other.shape[axis : axis + 1] == (size,)
            }
            for axes in alike, {name: axis}:
                try:
                    many = steps_at(axes, _LEAST_TRIAL_STEPS)
                except (RuntimeError, IndexError, ValueError):
                    continue  # not an axis that forward lets vary
                try:
                    if many == _LEAST_TRIAL_STEPS * steps_at(axes, 1):
                        return axes
                except (RuntimeError, IndexError, ValueError) as error:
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


class _Carrying(FloatPass):
    """Starts each recurrent layer where the call before left it."""

    carried: dict[int, list[Tensor]]

    def run_site(self, site: Site, call: Call) -> Any:
        if not isinstance(call.op, Recurrent):
            return super().run_site(site, call)
        states = self.carried.get(site.index, call.operands[1:])
        y, *finals = super().run_site(site, call._replace(operands=(call.operands[0], *states)))
        self.carried[site.index] = finals
        return y, *finals


def _values(run: FloatPass, arguments: Arguments) -> dict[int | str, Tensor]:
    """Every step's output by number, and every result by name."""
    values: dict[int | str, Tensor] = {}

    def keep(step: Step, value: Tensor) -> None:
        values[step.index] = value.clone()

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
    plan, frame_plan = prepared.record(whole), prepared.record(frames[0])
    expected, found = _values(FloatPass(prepared, plan, root), whole), []
    carried: dict[int, list[Tensor]] = {}
    for frame in frames:
        run = _Carrying(prepared, frame_plan, root)
        run.carried = carried
        found.append(_values(run, frame))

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
    if others := sorted(set(plan.range_names) ^ set(frame_plan.range_names)):
        raise QatError(
            f"the model cannot stream: the range {others[0]!r} is not the same for every frame, "
            f"since forward treats some frames differently. {_WAY_OUT}"
        )
    return result_axes


def _comparable(plan: Plan, frame_plan: Plan) -> dict[int | str, str]:
    """What to compare, and its name. A Python loop over time has no steps to pair up."""
    pairs = [step.name for step in plan.steps] == [step.name for step in frame_plan.steps]
    steps = [s for s in plan.steps if pairs and s.state != "given" and not s.is_implied]
    return {**{s.index: s.name for s in steps}, **{n: f"the result {n!r}" for n in plan.outputs}}
