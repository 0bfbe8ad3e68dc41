"""`summary`: what each layer has become."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn

from qat.batches import each_batch, for_the_file, last_seen, resized
from qat.checks.isolation import isolated
from qat.checks.layers import describe
from qat.deploy.lowering import lower, require_data
from qat.diagnosis.measuring import Measurement
from qat.diagnosis.statistics import real_range
from qat.diagnosis.table import LayerSummary, Summary
from qat.errors import ForwardError, QatError
from qat.execute.lowered import Ends, Lowered
from qat.graph.plan import PlanNode
from qat.intercept.forward import Arguments
from qat.model.install import prepared_state
from qat.model.prepared import Prepared
from qat.model.sharded import with_whole_weights
from qat.numerics.scales import QuantParams
from qat.tflite.graph import Tensor

_BY_LAYER = Ends(rolls_loops=False)  # a WHILE would belong to no one layer


@with_whole_weights
def summary(model: nn.Module, batches: Iterable[Any] | None = None) -> Summary:
    """List each layer's types, range, bytes and arithmetic and, on batches, its clipping and error.

    The model does not change. See docs/accuracy.md#finding-lost-accuracy.

    Args:
        model: A prepared model that has seen data.
        batches: An iterable of batches to measure on. Shapes are those of the first, or else those
            last seen, at batch 1.

    Returns:
        A `Summary`, which prints as a table.

    Raises:
        QatError: The model has seen no data, or `forward` fails on a batch.

    Example:
        >>> model, batches = qat.prepare(nn.Linear(8, 2)), [torch.randn(16, 8)]
        >>> qat.calibrate(model, batches)
        >>> layer = qat.summary(model, batches).layers[-1]
        >>> layer.op, layer.weight_dtype, layer.snr_db > 25
        ('linear', 'int8', True)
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
            measurement.add(arguments := for_the_file(prepared, arguments))
            example = example or arguments
        lowered = _lower_one(prepared, example)
        return Summary(tuple(_rows(prepared, lowered, measurement))), measurement, lowered


def _lower_one(prepared: Prepared, example: Arguments | None) -> Lowered:
    try:
        if example is None:
            return lower(prepared, last_seen(prepared), _BY_LAYER)
        example = resized(prepared, example, {}, 0)
        return lower(
            prepared, resized(prepared, example, prepared.batch_axes(example), 1), _BY_LAYER
        )
    except ForwardError:  # `forward` needs its batch size
        given = example or prepared.last_arguments
        assert given is not None
        return lower(prepared, for_the_file(prepared, resized(prepared, given, {}, 0)), _BY_LAYER)


def _rows(prepared: Prepared, lowered: Lowered, measurement: Measurement) -> Iterable[LayerSummary]:
    plan, names = lowered.plan, measurement.names.of(lowered.plan)
    calls: dict[str, list[PlanNode]] = defaultdict(list)
    for index in lowered.values:  # in the order in which they run
        node = plan.nodes[index]
        for part in [i for _, i in node.inner] if node.is_stateful and node.inner else [index]:
            calls[names[part]].append(plan.nodes[part])

    qparams = prepared.observer.calculate_qparams(plan.nodes)
    kept, stored = set(lowered.graph.nodes), set[bytes]()
    for name, nodes in calls.items():
        node, measured = nodes[0], measurement.layers.get(name)
        emitted = [op for each in nodes for op in lowered.nodes.get(each.index, ()) if op in kept]
        read = dict.fromkeys(t for op in emitted for inner in op.walk() for t in inner.inputs)
        constants = [
            t for t in read if t.data is not None and (t.quantization or t.dtype == "float32")
        ]
        new = {t.content() for t in constants} - stored  # the file holds equal constants once
        stored |= new
        if node.index in lowered.values:
            tensor = lowered.values[node.index].tensor
            q, dtype = tensor.quantization, tensor.dtype
        else:
            row = qparams[node.index]
            assert row is not None
            q = QuantParams.from_row(row.tolist())
            dtype = f"int{q.bits}"
        low, high = real_range(q) if q else (None, None)
        yield LayerSummary(
            name=name,
            op=describe(node),
            runs_in_float=node.spec is not None and not node.spec.quantized,
            dtype=dtype,
            weight_dtype=_weight_type(node, constants),
            scale=q.scale if q else None,
            zero_point=q.zero_point if q else None,
            low=low,
            high=high,
            clipped=measured.clipped if measured else None,
            levels=measured.levels if measured else None,
            snr_db=measured.snr_db if measured else None,
            bytes=sum(map(len, new)),
            operations=sum(op.operator.operations(op) for op in emitted),
        )


def _weight_type(node: PlanNode, constants: list[Tensor]) -> str | None:
    if not (node.spec and node.spec.op.has_weights and constants):
        return None
    if node.is_stateful and node.spec.quantized:  # its largest constant may be a loop's buffer
        return f"int{node.spec.weight_bits}"
    return max(constants, key=lambda constant: constant.size).dtype
