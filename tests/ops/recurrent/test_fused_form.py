"""The types, scales and zero points that TensorFlow Lite's converter gives an integer LSTM."""

import json

import pytest
import torch

from qat.core.op import FusedOpSpec
from qat.core.program import make_job
from qat.numerics.scales import QScheme, QuantParams
from qat.ops.recurrent.cell import GATE_NAMES, Cell, RecurrentSettings, Weights
from qat.ops.recurrent.fused_form import constants, intermediates
from qat.ops.recurrent.layer import LAYERS
from qat.quantizers.observer import union
from qat.targets import TARGETS
from qat.tflite.builder import Builder
from qat.tflite.ops.lstm import Slot

GATES = "input", "forget", "cell", "output"
SLOTS = {
    **{f"input_to_{g}_weights": Slot.INPUT_WEIGHTS + i for i, g in enumerate(GATES)},
    **{f"recurrent_to_{g}_weights": Slot.RECURRENT_WEIGHTS + i for i, g in enumerate(GATES)},
    **{f"cell_to_{g}_weights": Slot.PEEPHOLES + i for i, g in enumerate(GATES[:2] + GATES[3:])},
    **{f"{g}_gate_bias": Slot.BIASES + i for i, g in enumerate(GATES)},
    **{f"{g}_layer_norm_coefficients": Slot.NORM_WEIGHTS + i for i, g in enumerate(GATES)},
    "projection_weights": Slot.PROJECTION,
    "projection_bias": Slot.PROJECTION_BIAS,
}
INTERMEDIATES = [
    *(f"input_to_{g}_intermediate" for g in GATES),
    "effective_hidden_scale_intermediate",
]


def assigned(ranges, values, cell_clip):
    """The tensors, by the converter's names."""

    def rows(pattern):
        found = [values[name] for name in map(pattern.format, GATES) if name in values]
        return torch.cat([torch.tensor(x, dtype=torch.float64) for x in found]) if found else None

    weights = Weights(
        *map(rows, ("input_to_{}_weights", "recurrent_to_{}_weights", "{}_gate_bias")),
        projection=torch.tensor(values["projection_weights"]).double() if values else None,
        peepholes=rows("cell_to_{}_weights"),
        norm=rows("{}_layer_norm_coefficients"),
    )
    cifg, norm = "input_gate_bias" not in values, weights.norm is not None
    cell = Cell(
        True, projects=bool(values), peepholes=True, cifg=cifg, layer_norm=norm, cell_clip=cell_clip
    )
    spec = FusedOpSpec(LAYERS["lstm"], RecurrentSettings(cell), TARGETS["reference"], form="fused")

    seen = {name: torch.tensor([span]) for name, span in ranges.items()}
    seen.update(zip((*GATE_NAMES, "unprojected"), map(seen.get, INTERMEDIATES), strict=True))
    seen["cell"] = seen["cell_state"]
    if values:
        seen["hidden"] = union(seen["output_state"], seen["output"])  # both feed one range
    kinds = {**spec.op.inner_tensors(spec), "input": QScheme.INT8}
    q = {
        n: QuantParams.from_row(k.qparams(*seen[n][0]).tolist())
        for n, k in kinds.items()
        if n in seen
    }

    builder = Builder(TARGETS["reference"])
    ends = {"input": "input", "output": "hidden", "output_state": "hidden", "cell_state": "cell"}
    tensors = {name: builder.tensor(name, (), q[own]) for name, own in ends.items() if own in q}
    if values:
        job = make_job(spec, spec.settings, weights, [None], None)._replace(inner=q)
        made = constants(builder, job, weights, q["input"])
        tensors.update({name: made[slot] for name, slot in SLOTS.items() if slot in made})
        tensors.update(zip(INTERMEDIATES, intermediates(builder, q), strict=True))
    return tensors


def assert_is(tensor, dtype, narrow_range, scale, zero_point):
    assert (tensor.dtype, tensor.q.zero_point) == (dtype, zero_point)
    assert tensor.q.scale == pytest.approx(scale, rel=1e-6)
    if narrow_range and tensor.data is not None:
        assert int(tensor.data.int().abs().max()) == torch.iinfo(tensor.data.dtype).max


def test_all_of_the_converters_cases(real_data):
    cases = json.loads(real_data("../golden/lstm_scales.json").read_text())
    assert sum(len(case["expected"]) for case in cases.values()) == 107
    for case in cases.values():
        tensors = assigned(case["ranges"], case["values"], case["cell_clip"])
        for name, expected in case["expected"].items():
            assert_is(tensors[name], **expected)


def test_one_of_each_of_the_converters_rules():
    ranges = {
        **dict.fromkeys(INTERMEDIATES[:4], (-16.0, 3.0)),
        INTERMEDIATES[4]: (-0.5, 0.5),
        "input": (-1.2, 1.5),
        "output_state": (-2.0, 1.0),
        "output": (-1.0, 2.0),
        "cell_state": (-2.7, 7.9),
    }
    values = {
        name: [[-2.54, 1]] if "bias" not in name and "weights" in name else [0.5] for name in SLOTS
    }
    values.update({name: [3.2767] for name in SLOTS if name.startswith("cell_to")})
    tensors = assigned(ranges, values, cell_clip=50)
    assert_is(tensors["input"], "int8", False, 2.7 / 255, -15)
    assert_is(tensors["output"], "int8", False, 4 / 255, -1)
    assert_is(tensors["cell_state"], "int16", False, 2**-12, 0)
    assert_is(tensors["recurrent_to_cell_weights"], "int8", True, 0.02, 0)
    assert_is(tensors["cell_to_forget_weights"], "int16", True, 1e-4, 0)
    assert_is(tensors["cell_gate_bias"], "int32", False, 0.5 / 32767 / 1024, 0)
    assert_is(tensors["projection_bias"], "int32", False, 0.02 / 255, 0)
    assert_is(tensors[INTERMEDIATES[1]], "int16", True, 16 / 32767, 0)
    assert_is(tensors[INTERMEDIATES[4]], "int8", False, 1 / 255, -1)
