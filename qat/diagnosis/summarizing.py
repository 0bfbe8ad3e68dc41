"""`summary`: what each layer has become."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from qat.batches import batch_axes, each_batch, last_seen, resized
from qat.deploy.exporting import lower, require_data
from qat.diagnosis.isolation import isolated
from qat.diagnosis.layers import describe
from qat.diagnosis.measuring import Measurement
from qat.diagnosis.statistics import real_range
from qat.diagnosis.table import LayerSummary, Summary
from qat.errors import QatError
from qat.numerics.scales import Quantization
from qat.ops.base import OPS
from qat.ops.recurrent.layer import Recurrent
from qat.plan.install import prepared_state
from qat.plan.lowering import Lowered
from qat.plan.prepared import Prepared
from qat.plan.scope import Arguments
from qat.plan.sites import Step
from qat.tflite.graph import Tensor


def summary(model: nn.Module, batches: Iterable[Any] | None = None) -> Summary:
    """Types, ranges, bytes and arithmetic of each layer; with `batches`, clipping and error too.

    Shapes are those of the first batch, or else those last seen, at batch 1.
    """
    return examine(prepared_state(model), batches)[0]


def examine(
    prepared: Prepared, batches: Iterable[Any] | None
) -> tuple[Summary, Measurement, Lowered]:
    require_data(prepared)
    if not (batches is None or hasattr(batches, "__iter__") or hasattr(batches, "__getitem__")):
        raise QatError(f"batches must be an iterable of batches, not {type(batches).__name__}")
    if batches is None and prepared.last_arguments is None:
        raise QatError("the model has not been called, so its shapes are unknown. Pass batches.")
    measurement, example = Measurement(prepared), None
    with isolated(prepared):
        for arguments in () if batches is None else each_batch(prepared, batches):
            measurement.add(arguments)
            example = example or arguments
        lowered = _lower_one(prepared, example)
        return Summary(tuple(_rows(prepared, lowered, measurement))), measurement, lowered


def _lower_one(prepared: Prepared, example: Arguments | None) -> Lowered:
    try:
        if example is None:
            return lower(prepared, last_seen(prepared))
        example = resized(prepared, example, {}, 0)
        return lower(prepared, resized(prepared, example, batch_axes(prepared, example), 1))
    except (RuntimeError, IndexError):  # `forward` needs its batch size
        given = example or prepared.last_arguments
        assert given is not None
        return lower(prepared, resized(prepared, given, {}, 0))


def _rows(prepared: Prepared, lowered: Lowered, measurement: Measurement) -> Iterable[LayerSummary]:
    plan, names = lowered.plan, measurement.names.of(lowered.plan)
    calls: dict[str, list[Step]] = defaultdict(list)
    for index in lowered.values:  # in the order in which they run
        step = plan.steps[index]
        for part in (index, *step.inner) if _is_recurrent(step) else (index,):
            calls[names[part]].append(plan.steps[part])

    grids, kept, stored = prepared.ranges.grids(plan), set(lowered.graph.nodes), set[bytes]()
    for name, steps in calls.items():
        step, measured = steps[0], measurement.layers.get(name)
        nodes = [node for s in steps for node in lowered.nodes.get(s.index, ()) if node in kept]
        read = dict.fromkeys(t for node in nodes for inner in node.walk() for t in inner.inputs)
        constants = [
            t for t in read if t.data is not None and (t.quantization or t.dtype == "float32")
        ]
        new = {t.content() for t in constants} - stored  # the file holds equal constants once
        stored |= new
        if step.index in lowered.values:
            tensor = lowered.values[step.index].tensor
            q, dtype = tensor.quantization, tensor.dtype
        else:
            grid = grids[step.index]
            assert grid is not None
            q = Quantization.from_grid(grid.tolist())
            dtype = f"int{q.bits}"
        low, high = real_range(q) if q else (None, None)
        yield LayerSummary(
            name=name,
            op=describe(step),
            runs_in_float=step.layer is not None and not step.layer.quantized,
            dtype=dtype,
            weight_dtype=_weight_type(step, constants),
            scale=q.scale if q else None,
            zero_point=q.zero_point if q else None,
            low=low,
            high=high,
            clipped=measured.clipped if measured else None,
            levels=measured.levels if measured else None,
            snr_db=measured.snr_db if measured else None,
            bytes=sum(map(len, new)),
            operations=sum(node.operator.operations(node) for node in nodes),
        )


def _is_recurrent(step: Step) -> bool:
    return step.layer is not None and isinstance(OPS[step.layer.op], Recurrent)


def _weight_type(step: Step, constants: list[Tensor]) -> str | None:
    if not (step.layer and OPS[step.layer.op].has_weights and constants):
        return None
    if _is_recurrent(step) and step.layer.quantized:  # its largest constant may be a loop's buffer
        return f"int{step.layer.weight_bits}"
    return max(constants, key=lambda constant: constant.size).dtype
