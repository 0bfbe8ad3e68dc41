"""Modules and methods that a rule leaves outside the file."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import qat
from tests.helpers import Net, litert_outputs, ranges, snr_db, trained


class Spectrum(nn.Module):
    def forward(self, x):
        window = torch.hann_window(16)
        power = torch.stft(x, 16, 8, window=window, return_complex=True).abs()
        if x.abs().max().item() == 0:
            raise ValueError("silence")
        return torch.from_numpy(np.log1p(power.detach().numpy()))


class Peaks(nn.Module):
    def forward(self, scores):
        return [
            {"at": (row > row.mean()).nonzero(), "best": row.max(), "kind": object}
            for row in scores
        ]


def outside(*names, inside=(), **settings):
    rules = [qat.Rule(name, outside=name in names) for name in (*names, *inside)]
    return qat.Config(rules=rules, **settings)


def spotter():
    def forward(self, x):
        features = self.front(x * 0.5)
        return self.head(self.conv(features).relu().reshape(len(x), -1))

    return Net(forward, front=Spectrum(), conv=nn.Conv1d(9, 4, 3), head=nn.Linear(28, 3))


def test_the_file_starts_after_a_front_end(tmp_path):
    model, x, path = spotter(), torch.randn(6, 64), tmp_path / "m.tflite"
    qat.prepare(model, x, outside("front"))
    trained(model, x)
    report = qat.export(model, path)
    assert [(t.name, t.shape) for t in report.inputs] == [("front.output", (1, 9, 9))]
    assert report.mismatches == 0
    assert report.snr_db > 25
    assert "the file starts at 'front.output'" in report.notes
    (y,) = litert_outputs(path.read_bytes(), [model.front(x[:1] * 0.5)])
    assert torch.equal(y, model.eval()(x[:1]))
    assert qat.verify(model, path, [x, x[:3]]).mismatches == 0
    assert "front.output" in str(qat.summary(model, [x]))
    assert qat.summary(model)


def test_the_file_ends_before_post_processing(tmp_path):
    model = nn.Sequential(Spectrum(), nn.Conv1d(9, 4, 3), nn.Flatten(), Peaks())
    x, path = torch.randn(2, 64), tmp_path / "m.tflite"
    qat.calibrate(qat.prepare(model, x, outside("0", "3")), [x])
    assert qat.export(model, path, x).mismatches == 0
    (scores,) = litert_outputs(path.read_bytes(), [Spectrum()(x)])
    for ours, theirs in zip(model.eval()(x), Peaks()(scores), strict=True):
        assert torch.equal(ours["at"], theirs["at"])
        assert ours["best"] == theirs["best"]


class Batch:
    def __init__(self, tensors, sizes):
        self.tensors, self.sizes = tensors, sizes


class Transform(nn.Module):
    def forward(self, images, targets):
        resized = [nn.functional.interpolate(x[None], (6, 6))[0] for x in images]
        return Batch(torch.stack(resized), [x.shape[1] for x in images]), targets

    def undo(self, found, sizes):
        return [x * size for x, size in zip(found, sizes, strict=True)]


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.transform = Transform()
        self.backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.head = nn.Conv2d(4, 2, 1)

    def forward(self, images, targets=None):
        batch, targets = self.transform(images, targets)
        features = self.backbone(batch.tensors)
        scores = self.head(features)
        if self.training:
            return (scores.mean((1, 2, 3)) - torch.stack(targets)).square().mean()
        return self.transform.undo(self.suppress(scores, features.shape[-1]), batch.sizes)

    def suppress(self, scores, width):
        return [row[row > row.median()] / width for row in scores]


@pytest.mark.parametrize(
    ("config", "ends"),
    [
        (outside("transform", "suppress"), ["transform.output.0.tensors", "suppress.scores"]),
        (outside("", inside=["backbone", "head"]), ["backbone.input", "head.output"]),
    ],
)
def test_a_detector_with_a_list_of_images(config, ends, tmp_path):
    images, path = [torch.rand(3, 7 + i, 8) for i in range(3)], tmp_path / "m.tflite"
    config.to_yaml(tmp_path / "c.yaml")
    model = qat.prepare(Detector(), (images,), qat.Config.from_yaml(tmp_path / "c.yaml"))
    for _ in range(3):
        model(images, list(torch.rand(3))).backward()
    assert all(p.grad.any() for p in model.head.parameters())
    report = qat.export(model, path)
    assert [t.name for t in (*report.inputs, *report.outputs)] == ends
    assert report.inputs[0].shape == (1, 3, 6, 6)
    assert report.mismatches == 0
    assert qat.verify(model, path, [(images,), (images[:2],)]).mismatches == 0
    batch, _ = Transform()(images[:1], None)
    (scores,) = litert_outputs(path.read_bytes(), [batch.tensors])
    assert torch.equal(model.eval()(images[:1])[0], model.suppress(scores, 4)[0] * 7)

    torch.save(model, stream := io.BytesIO())
    loaded = qat.prepare(Detector(), config=config)
    loaded.load_state_dict(model.state_dict())
    pickled = torch.load(io.BytesIO(stream.getvalue()), weights_only=False)
    for twin in loaded, pickled, copy.deepcopy(model):
        qat.export(twin, tmp_path / "twin.tflite", (images[:1],), check=False)
        assert (tmp_path / "twin.tflite").read_bytes() == path.read_bytes()
    assert "suppress" not in vars(model)


def test_code_outside_gets_the_files_inputs_unrounded(tmp_path):
    def forward(self, x):
        spectrum = self.front(x)
        return self.back(self.conv(spectrum).sigmoid(), spectrum)

    back = Net(lambda _, mask, spectrum: (mask * spectrum, spectrum))
    model = Net(forward, front=Spectrum(), conv=nn.Conv1d(9, 9, 1), back=back)
    x = torch.randn(2, 64)
    expected = model(x)
    qat.calibrate(qat.prepare(model, x, outside("front", "back")), [x])
    clean, spectrum = model.eval()(x)
    assert torch.equal(spectrum, expected[1])
    assert snr_db(clean, expected[0]) > 35
    assert len(qat.export(model, tmp_path / "m.tflite").outputs) == 1


def test_an_augmentation_that_only_trains_is_outside(tmp_path):
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(4, 2)), torch.randn(16, 4)
    trained(qat.prepare(model, x, outside("0")), x)
    report = qat.export(model, tmp_path / "m.tflite")
    assert report.inputs[0].name == "input"
    assert report.mismatches == 0


def test_a_checkpointed_region_may_cross_the_border():
    def net(run):
        torch.manual_seed(0)
        model = Net(lambda self, x: run(self.body, x.sin()).cumsum(1), body=nn.Linear(4, 4))
        return trained(qat.prepare(model, x, outside("", inside=["body"])), x)

    x = torch.randn(8, 4)
    plain, repeated = (
        net(lambda f, x: f(x)),
        net(lambda f, x: checkpoint(f, x, use_reentrant=False)),
    )
    assert torch.equal(plain.body.weight, repeated.body.weight)
    assert ranges(plain).keys() == ranges(repeated).keys()


class ThroughNumpy(nn.Module):
    def forward(self, x):
        return torch.from_numpy(np.sort(x.numpy()))


@pytest.mark.parametrize(
    ("config", "name"),
    [(outside("1"), "module '1'"), (outside("", inside=["0", "2"]), "the model's own forward")],
)
@pytest.mark.parametrize("middle", [nn.Tanh, ThroughNumpy])
def test_a_module_in_the_middle_is_refused(middle, config, name):
    model = nn.Sequential(nn.Linear(4, 4), middle(), nn.Linear(4, 2))
    with pytest.raises(
        qat.QatError, match=f"{name} cannot be outside the file, since it is in the mi"
    ):
        qat.prepare(model, torch.randn(2, 4), config)


def test_a_number_from_outside_that_depends_on_the_data_is_refused(tmp_path):
    def forward(self, x):
        features, peak = self.front(x)
        return self.dense(features) * peak

    front, x = Net(lambda _, x: (x.sin(), x.max().item())), torch.randn(4, 4)
    model = qat.prepare(Net(forward, front=front, dense=nn.Linear(4, 2)), x, outside("front"))
    qat.calibrate(model, [x])
    with pytest.raises(qat.QatError, match="constants changed from one call to the next"):
        qat.export(model, tmp_path / "m.tflite", x)


def test_features_from_outside_stream(tmp_path):
    front = Net(lambda _, x: Spectrum()(x)[:, :, 1:])
    model, x = nn.Sequential(front, nn.ZeroPad1d((2, 0)), nn.Conv1d(9, 4, 3)), torch.randn(2, 96)
    qat.calibrate(qat.prepare(model, x, outside("0")), [x])
    report = qat.export(model, tmp_path / "m.tflite", streaming=True)
    assert report.inputs[0].shape == (1, 9, 1)
    assert qat.verify(model, report.path, [x]).mismatches == 0


def test_rules_that_leave_nothing_or_match_nothing_are_refused():
    with pytest.raises(qat.QatError, match="no layer is left inside the file"):
        qat.prepare(spotter(), torch.randn(2, 64), outside(""))
    with pytest.raises(qat.QatError, match="'supress' matches nothing"):
        qat.prepare(Detector(), config=outside("supress"))


def test_a_float_module_that_no_file_can_hold_goes_outside(tmp_path):
    front = Net(lambda _, x: torch.linalg.eigvalsh(x @ x.mT))
    model, x = nn.Sequential(front, nn.Linear(3, 2)), torch.randn(8, 3, 5)
    trained(qat.prepare(model, x, qat.Config(rules=[qat.Rule("0", quantize=False)])), x)
    qat.calibrate(model, [x])
    report = qat.export(model, tmp_path / "m.tflite")
    assert report.inputs[0].shape == (1, 3)
    assert report.mismatches == 0
    assert "outside the file, and for its caller to compute: module '0'" in report.notes
