"""Models as their authors wrote them: a training step, an integer file, no mismatch."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import qat
from qat.intercept.pytrees import tensors_in
from qat.targets import TARGETS
from qat.tflite.reader import read
from tests.helpers import assert_within, output_scales
from tests.sweeps import in_the_sweep


def vision(name, **options):
    return lambda: getattr(pytest.importorskip("torchvision").models, name)(
        num_classes=10, **options
    )


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(True)
    )


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([block(3, 8), block(8, 16), block(16, 16)])
        self.widen = nn.ModuleList(
            [nn.ConvTranspose2d(16, 16, 2, 2), nn.Upsample(None, 2, "bilinear")]
        )
        self.up = nn.ModuleList([block(32, 16), block(24, 8)])
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        skips = []
        for layer in self.down[:2]:
            skips.append(layer(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[2](x)
        for widen, layer in zip(self.widen, self.up, strict=True):
            x = layer(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x)


class CRNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            block(1, 8), nn.MaxPool2d(2), block(8, 8), nn.MaxPool2d((2, 1))
        )
        self.rnn, self.head = nn.GRU(32, 16, bidirectional=True), nn.Linear(32, 11)

    def forward(self, x):
        columns = self.features(x).flatten(1, 2).permute(2, 0, 1)
        return self.head(self.rnn(columns)[0]).log_softmax(2)


class TCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3, padding=2 * d, dilation=d))
            for d in (1, 2, 4)
        )

    def forward(self, x):
        for layer in self.layers:
            x = F.relu(x + F.dropout(layer(x)[..., : -layer.padding[0]].relu(), 0.1, self.training))
        return x


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2)


def vit():
    model = pytest.importorskip("torchvision").models.VisionTransformer(
        32, 8, 2, 4, 32, 64, num_classes=10
    )
    nn.init.normal_(model.heads.head.weight, std=0.1)  # it starts at zero
    return model


IMAGE = 3, 64, 64
# The model, its input's shape, and the counts of its ops but for RESHAPE.
ZOO = {
    "resnet18": (
        vision("resnet18"),
        IMAGE,
        "8 ADD, 21 CONV_2D, 1 MAX_POOL_2D, 1 MEAN, 5 PAD",
    ),
    "mobilenet_v2": (
        vision("mobilenet_v2"),
        IMAGE,
        "10 ADD, 36 CONV_2D, 17 DEPTHWISE_CONV_2D, 1 MEAN, 5 PAD",
    ),
    "mobilenet_v3_small": (
        vision("mobilenet_v3_small"),
        IMAGE,
        "15 ADD, 43 CONV_2D, 11 DEPTHWISE_CONV_2D, 19 HARD_SWISH, 10 MEAN, 18 MUL, 5 PAD",
    ),
    "efficientnet_b0": (
        vision("efficientnet_b0"),
        IMAGE,
        "9 ADD, 66 CONV_2D, 16 DEPTHWISE_CONV_2D, 65 LOGISTIC, 17 MEAN, 65 MUL, 5 PAD",
    ),
    "shufflenet_v2": (
        vision("shufflenet_v2_x0_5"),
        IMAGE,
        "16 CONCATENATION, 38 CONV_2D, 19 DEPTHWISE_CONV_2D, 1 MAX_POOL_2D, 1 MEAN, 8 PAD, "
        "26 SLICE",
    ),
    "squeezenet": (
        vision("squeezenet1_1"),
        IMAGE,
        "8 CONCATENATION, 26 CONV_2D, 3 MAX_POOL_2D, 1 MEAN",
    ),
    "unet": (
        UNet,
        (3, 16, 16),
        "2 CONCATENATION, 6 CONV_2D, 2 MAX_POOL_2D, 1 RESIZE_BILINEAR, 1 TRANSPOSE_CONV",
    ),
    "crnn": (
        CRNN,
        (1, 16, 80),
        "12 ADD, 1 CONCATENATION, 7 CONV_2D, 2 DYNAMIC_UPDATE_SLICE, 2 LESS, 4 LOGISTIC, "
        "1 LOG_SOFTMAX, 2 MAX_POOL_2D, 6 MUL, 2 PAD, 3 QUANTIZE, 2 SLICE, 4 SPLIT, 2 SUB, "
        "2 TANH, 1 TRANSPOSE, 2 WHILE",
    ),
    "tcn": (
        TCN,
        (8, 30),
        "3 ADD, 3 CONV_2D, 3 PAD, 3 RELU, 3 SLICE",
    ),
    "encoder": (
        encoder,
        (10, 32),
        "4 ABS, 20 ADD, 4 BATCH_MATMUL, 12 CONV_2D, 8 MEAN, 40 MUL, 8 QUANTIZE, 4 REDUCE_MAX, "
        "12 RSQRT, 2 SOFTMAX, 4 SUB, 8 TRANSPOSE",
    ),
    "vit": (
        vit,
        (3, 32, 32),
        "5 ABS, 25 ADD, 4 BATCH_MATMUL, 1 CONCATENATION, 14 CONV_2D, 2 GELU, 10 MEAN, 50 MUL, "
        "10 QUANTIZE, 5 REDUCE_MAX, 15 RSQRT, 1 SLICE, 2 SOFTMAX, 5 SUB, 8 TRANSPOSE",
    ),
}

# Export's own check lowers the weights several times more, and `verify` compares these anyway.
UNCHECKED = "resnet18", "efficientnet_b0"


def assert_trains_and_exports(model, batch, path, **options):
    """Returns the counts of the file's ops."""
    args, kwargs = ((), batch) if isinstance(batch, dict) else ((batch,), {})
    for module in model.modules():  # so that untrained statistics do not let the signal die out
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    optimizer = torch.optim.SGD(qat.prepare(model).parameters(), 1e-6)
    tensors_in(model.train()(*args, **kwargs))[0].square().mean().backward()
    assert all(p.grad is None or p.grad.isfinite().all() for p in model.parameters())
    optimizer.step()
    report = qat.export(model, path, **options)
    assert not [t for part in read(path).subgraphs for t in part.tensors if t.dtype == "float32"]
    result = qat.verify(model, path, [batch])
    assert result.mismatches == 0
    assert len(tensors_in(model.eval()(*args, **kwargs))[-1].unique()) > 5
    return report.ops


def without_forms_that_follow_the_ranges(counts, graph):
    """A mean may be a layer of equal weights, and a sigmoid's input may move by a hair."""
    writers = {node.output: node for node in graph.nodes}
    for node in graph.nodes:
        code, source = node.operator.code, writers.get(node.inputs[0])
        if (
            code in ("DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
            and not node.inputs[1].data.diff(dim=1).any()
            and len(node.inputs[1].q.scales) == 1
        ):
            counts.update({"MEAN": 1, code: -1, "TRANSPOSE": -(code == "FULLY_CONNECTED")})
        elif code == "LOGISTIC" and source.operator.code == "QUANTIZE":
            counts["QUANTIZE"] -= 1
    return +counts


@pytest.mark.parametrize("name", [in_the_sweep(n) if n == "mobilenet_v2" else n for n in ZOO])
def test_model(name, tmp_path):
    make, shape, expected = ZOO[name]
    path = tmp_path / "m.tflite"
    options = {"channels_last": True, "check": name not in UNCHECKED}
    counts = Counter(assert_trains_and_exports(make(), torch.randn(8, *shape), path, **options))
    counts = without_forms_that_follow_the_ranges(counts, read(path).graph(TARGETS["reference"]))
    found = ", ".join(
        f"{count} {code}" for code, count in sorted(counts.items()) if code != "RESHAPE"
    )
    assert found == expected


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_distilbert_honours_its_padding_mask(attention, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(1)
    config = transformers.DistilBertConfig(
        vocab_size=50,
        dim=32,
        n_layers=2,
        n_heads=2,
        hidden_dim=64,
        num_labels=5,
        initializer_range=0.2,
        attn_implementation=attention,
    )
    model, path = transformers.DistilBertForSequenceClassification(config), tmp_path / "m.tflite"
    tokens, mask = (
        torch.randint(50, (4, 9)),
        (torch.arange(9) < torch.tensor([[9], [3], [5], [7]])).long(),
    )
    batch = {"input_ids": tokens, "attention_mask": mask}
    expected = copy.deepcopy(model).eval()(**batch).logits
    full = {**batch, "attention_mask": torch.ones_like(mask)}  # which the model's code skips
    assert_trains_and_exports(model, {**full, "labels": torch.arange(4)}, path)
    qat.calibrate(model, [batch])
    qat.export(model, path, {name: x[:1] for name, x in full.items()})
    assert (model(**batch).logits - expected).norm() < 0.15 * expected.norm()
    assert_within(8, model(**batch).logits, expected, output_scales(model, **batch))
    other = {**batch, "input_ids": tokens.where(mask == 1, 7)}
    assert model(**other).logits.equal(model(**batch).logits)
    assert not model(**full).logits.equal(model(**batch).logits)
    assert qat.verify(model, path, [batch, other]).mismatches == 0
