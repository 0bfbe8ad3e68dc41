"""The public interface is a promise. Add to what stands here, but never change it."""

import dataclasses
import operator

import pytest

import qat
from qat.api_page import RESULTS, bare_signature

CALLS = {
    "prepare": "(model, example_inputs=None, config=None)",
    "calibrate": "(model, batches, *, check=True)",
    "tune": "(model, batches, *, snr_db=25.0, progress=True)",
    "freeze": "(model, ranges=True, batch_norm=True)",
    "export": (
        "(model, path, example_inputs=None, *, io='int', channels_last=False, "
        "streaming=False, dynamic_batch=False, check=True, outputs=None, signatures=None, "
        "labels=None, normalization=None, min_runtime_version=None, time_axis=None, "
        "frames_per_call=None, internal_states=False, strip=False)"
    ),
    "verify": "(model, path, batches, *, python=None)",
    "summary": "(model, batches=None)",
    "log": "(model, writer, step, batch)",
    "report": "(model, path, batches, *, logs=None, exported=None, results=None)",
    "search": "(model, batches, *, max_bytes=None, min_snr_db=None, config=None, streaming=False)",
    "Config": (
        "(activations='int8', weights='int8', target='reference', rules=(), *, "
        "per_channel_dense=True, fixed_output_ranges=True, range_estimator='ema', "
        "recurrent_lowering='auto', allow_float=False, training_inputs=('labels', 'target', "
        "'targets'), per_channel_conv=True, input_ranges=None)"
    ),
    "Rule": (
        "(match, *, quantize=True, activations=None, weights=None, per_channel_dense=None, "
        "per_channel_conv=None, output_range=None, headroom=None, outside=None)"
    ),
    "Config.from_yaml": "(path)",
    "Config.to_yaml": "(path)",
}
LSTM = "peepholes=False, cifg=False, layer_norm=False, cell_clip=None, proj_clip=None, "
GRU = "reset_after=True, recurrent_activation='sigmoid', "
MODULE_OPTIONS = {
    **dict.fromkeys(
        ("FakeQuantize", "Linear", "Conv1d", "Conv2d", "Sigmoid", "Tanh", "Softmax"), ""
    ),
    **{"LSTM": LSTM, "LSTMCell": LSTM, "GRU": GRU, "GRUCell": GRU},
}
ATTRIBUTES = {
    "ExportReport": (
        "path bytes target inputs outputs ops notes states variables frames_per_call delays "
        "arena_bytes device_arena_bytes mismatches snr_db runtimes signatures "
        "min_runtime_version oldest_releases delegation"
    ),
    "Signature": "inputs outputs",
    "TensorInfo": "name shape dtype scale zero_point",
    "VerifyReport": (
        "elements mismatches max_lsb first_differing_layer target others snr_db release"
    ),
    "Distance": "mismatches max_lsb failure",
    "TuneReport": "before_db after_db rounded widened equalized int8_layers",
    "Summary": "layers bytes operations to_dict",
    "LayerSummary": (
        "name op runs_in_float dtype weight_dtype scale zero_point low high clipped levels "
        "snr_db bytes operations"
    ),
}


def public_names(kind):
    names = {*vars(kind), *(field.name for field in dataclasses.fields(kind))}
    return {name for name in names if not name.startswith("_")}


def test_the_public_names():
    calls = {name for name in CALLS if "." not in name}
    assert set(qat.__all__) == calls | {"nn", "QatError", "QatWarning"}
    assert set(qat.nn.__all__) == MODULE_OPTIONS.keys()
    for package in qat, qat.nn:  # nothing else leaks in, but the submodules that Python binds
        others = {name for name in vars(package) if name[0] != "_"}.difference(package.__all__)
        assert {vars(package)[x].__name__ for x in others} == {
            f"{package.__name__}.{x}" for x in others
        }


@pytest.mark.parametrize("name", CALLS)
def test_signature(name):
    assert str(bare_signature(operator.attrgetter(name)(qat))) == CALLS[name]


def test_the_settings_have_no_other_members():
    for kind, methods in (qat.Config, {"from_yaml", "to_yaml"}), (qat.Rule, set()):
        assert public_names(kind) == {*bare_signature(kind).parameters, *methods}


def test_the_options_of_the_modules():
    for name, options in MODULE_OPTIONS.items():
        signature = bare_signature(getattr(qat.nn, name))
        assert str(signature) == f"(*args, {options}config=None, **kwargs)"


def test_the_attributes_of_results():
    found = {kind.__name__: public_names(kind) for kind in RESULTS}
    assert found == {name: set(names.split()) for name, names in ATTRIBUTES.items()}
