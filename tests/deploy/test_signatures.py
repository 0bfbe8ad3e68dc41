import pytest
import torch
from ai_edge_litert.interpreter import Interpreter
from torch import nn

import qat
from qat.deploy.inspecting import describe_file
from qat.tflite.reader import read
from tests.helpers import Net, calibrated, interpreter, small_cnn, snr_db


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.tflite"


def call(file, key, **inputs):
    return list(file.get_signature_runner(key)(**inputs).values())


class Autoencoder(nn.Module):
    """The code leaves a sum and a mean, whose scales lowering may move."""

    def __init__(self):
        super().__init__()
        self.conv, self.skip = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(3, 8, 1)
        self.decoder = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 6))

    def encode(self, x):
        maps = self.conv(x) + self.skip(x)
        return maps.mean((2, 3)), maps

    def decode(self, x, maps):
        return self.decoder(x) * maps[:, :6, 0, 0]

    def forward(self, x):
        return self.decode(*self.encode(x))


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("reference", {"dynamic_batch": True}),
        ("xnnpack", {"io": "float", "channels_last": True}),
        ("portable", {"io": "uint8"}),
    ],
)
def test_an_encoder_and_a_decoder_chain_exactly(target, options, path):
    x, model = torch.rand(6, 3, 4, 4), Autoencoder()
    real = model(x)
    calibrated(model, x, config=qat.Config(target=target, input_ranges={"x": (0, 1)}))
    whole = qat.export(model, path, x, check=False, **options)
    signatures = {"encode": "encode", "decode": "decode", "head": "decoder", "all": ""}
    report = qat.export(model, path, x, signatures=signatures, **options)
    weights = [data for t, data in read(path).constants.items() if t.name == "decoder.0.weight"]
    assert (len(weights), path.read_bytes().count(weights[0])) == (3, 1)
    assert [t.name for t in report.signatures["decode"].inputs] == ["x", "maps"]
    assert report.runtimes["micro"] == "prevented by the signatures: it runs only the first"

    (taken,), (given,) = whole.inputs, whole.outputs
    file = Interpreter(str(path)) if target != "reference" else interpreter(path.read_bytes())
    file.allocate_tensors()
    data = x.permute(0, 2, 3, 1) if options.get("channels_last") else x
    data = (data * 255).round() + taken.zero_point if taken.scale else data
    data = data.numpy().astype(taken.dtype)
    code, maps = call(file, "encode", x=data)
    (y,) = call(file, "decode", x=code, maps=maps)
    assert (y == call(file, "all", x=data)[0]).all()
    y = torch.from_numpy(y).float()
    y = (y - given.zero_point) * given.scale if given.scale else y
    assert y.equal(model(x))
    assert snr_db(y, real) > 25

    verified = qat.verify(model, path, [torch.rand(9, 3, 4, 4), x[:1]])
    assert (report.mismatches, verified.mismatches) == (0, 0)
    assert verified.elements == 10 * (8 + 8 * 16 + 3 * 6)
    assert "micro" not in verified.others
    assert "signature decode\n  takes x: " in describe_file(read(path))


def test_verify_names_the_signature_that_differs(path):
    model = calibrated(Autoencoder(), x := torch.rand(6, 3, 4, 4))
    qat.export(model, path, signatures=["encode", "decoder"], check=False)
    model.decoder[2].bias.data += 0.1
    assert qat.verify(model, path, [x]).first_differing_layer == "the signature 'decoder'"
    with pytest.raises(qat.QatError, match="Export the model at the shapes to be verified"):
        qat.verify(model, path, [torch.rand(1, 3, 8, 4)])


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.encoder = nn.Embedding(9, 8), nn.LSTM(8, 8, batch_first=True)
        self.decoder = nn.LSTM(8, 8, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def encode(self, source):
        return self.encoder(self.embed(source))

    def decode(self, tokens, memory, state, padding):
        y = self.decoder(self.embed(tokens), state)[0]
        return self.attention(y, memory, memory, padding, need_weights=False)[0]

    def forward(self, source, tokens):
        return self.decode(tokens, *self.encode(source), source == 0)


def test_states_pass_between_parts_and_a_mask_comes_from_the_models_argument(path):
    inputs = torch.randint(0, 9, (3, 5)).index_fill(1, torch.tensor(0), 1), torch.randint(9, (3, 4))
    model = calibrated(Translator(), *inputs)
    report = qat.export(model, path, signatures=["encode", "decode"])
    encode, decode = report.signatures.values()
    assert [t.name for t in decode.inputs] == ["tokens", "memory", "state.0", "state.1", "source"]
    scales = [
        [(t.scale, t.zero_point) for t in ends] for ends in (encode.outputs, decode.inputs[1:4])
    ]
    assert scales[0] == scales[1]
    assert report.mismatches == qat.verify(model, path, [inputs]).mismatches == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"signatures": ["bodyy"]}, "matches nothing.*Did you mean 'body'"),
        ({"signatures": []}, "must list submodules or methods"),
        ({"signatures": ["body.0"]}, "inside what the file runs as one layer"),
        ({"signatures": ["twice"]}, "'twice' runs 2 times"),
        ({"signatures": ["unused"]}, "'unused' runs 0 times"),
        ({"signatures": ["body"], "streaming": True}, "a streaming file has one signature"),
        ({"signatures": ["body"], "outputs": [0]}, "no signature is ''"),
        ({"signatures": ["body"], "labels": ["a"]}, "for a file without signatures"),
    ],
)
def test_what_cannot_be_a_signature_is_refused(options, message, path):
    members = {"body": small_cnn(), "twice": nn.Linear(5, 5), "unused": nn.Linear(5, 5)}
    model = Net(lambda m, x: m.twice(m.twice(m.body(x))), **members)
    with pytest.raises(qat.QatError, match=message):
        qat.export(calibrated(model, torch.randn(2, 3, 8, 8)), path, **options)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_microcontroller_has_no_signatures(path):
    model = calibrated(Autoencoder(), torch.rand(2, 3, 4, 4), config=qat.Config(target="micro"))
    with pytest.raises(qat.QatError, match="TensorFlow Lite Micro has no signatures"):
        qat.export(model, path, signatures=["encode"])
