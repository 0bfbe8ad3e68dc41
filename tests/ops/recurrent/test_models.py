"""PyTorch's own recurrent modules, in models as people write them."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import qat
from qat.intercept.pytrees import map_tensors, tensors_in
from qat.targets import TARGETS
from qat.tflite.reader import parse
from qat.tflite.runtime import open_on
from tests.helpers import (
    Net,
    assert_exact,
    assert_within,
    calibrated,
    check_model,
    exported,
    op_counts,
    output_scales,
    ranges,
    trained,
)
from tests.sweeps import targets_take_turns

KINDS = [(nn.LSTM, "fused"), (nn.LSTM, "loop"), (nn.GRU, "auto")]
each_kind = pytest.mark.parametrize(("kind", "form"), KINDS)


def states_for(kind, *shape):
    return (torch.randn(shape), 2 * torch.randn(shape)) if kind is nn.LSTM else torch.randn(shape)


@targets_take_turns(batch=(3,))
@each_kind
@pytest.mark.parametrize("batch", [(), (3,)], ids=["unbatched", "batched"])
def test_given_states_come_back_at_the_scale_they_go_in(kind, form, batch, target):
    layer, config = (
        kind(5, 8, 2, bidirectional=True),
        qat.Config(target=target, recurrent_lowering=form),
    )
    steps = {"fused": [1, 1, 32], "loop": [16, 28, 8], "auto": 60}[form]  # int16 steps are finer
    inputs = torch.randn(7, *batch, 5), states_for(kind, 4, *batch, 8)
    content = check_model(layer, *inputs, config=config, steps=steps)
    main = parse(content).subgraphs[0]
    assert [t.q for t in main.inputs[1:]] == [t.q for t in main.outputs[1:]]
    assert main.inputs[-1].dtype == "int16"


@each_kind
@pytest.mark.parametrize("squash", [torch.tanh, lambda h: h / 9], ids=["fixed", "observed"])
def test_states_from_another_layer_are_rescaled_as_the_target_does(kind, form, squash, target):
    def forward(m, x, context):
        h, c = squash(m.hidden(context))[None], m.cell(context)[None]
        return m.rnn(x, (h, c) if kind is nn.LSTM else h)[0]

    model = Net(forward, hidden=nn.Linear(6, 16), cell=nn.Linear(6, 16), rnn=kind(5, 16))
    inputs = torch.randn(3, 32, 5), torch.randn(32, 6)
    config = qat.Config(target=target, recurrent_lowering=form)
    assert_exact(calibrated(model, *inputs, config=config), *inputs)


@each_kind
def test_a_sequence_in_pieces_equals_the_whole_though_training_never_gave_states(kind, form):
    layer, x = kind(5, 8, 2), torch.randn(12, 3, 5)
    trained(qat.prepare(layer, config=qat.Config(recurrent_lowering=form)), x).eval()
    first, state = layer(x[:5])
    assert torch.cat([first, layer(x[5:], state)[0]]).equal(layer(x)[0])
    assert_exact(layer, x[5:], map_tensors(lambda _, s: s.detach(), state))


HEADS = {
    "last step": lambda m, y, h: m.head(y[:, -1]),
    "final state": lambda m, y, h: m.head(h[-1]),
    "mean": lambda m, y, h: m.head(y.relu().mean(1)),
    "joined": lambda m, y, h: torch.cat([h[0], 30 * h[1]], 1),
    "residual": lambda m, y, h: m.head(y + m.rnn(y)[0]),
}


@targets_take_turns
@each_kind
@pytest.mark.parametrize("head", HEADS)
def test_between_other_layers(kind, form, head, target):
    def forward(m, x):
        y, state = m.rnn(m.conv(x).relu().transpose(1, 2))
        return HEADS[head](m, y, tensors_in(state)[0])

    model = Net(
        forward, conv=nn.Conv1d(3, 8, 3), rnn=kind(8, 8, 2, batch_first=True), head=nn.Linear(8, 4)
    )
    x, config = torch.randn(4, 3, 11), qat.Config(target=target, recurrent_lowering=form)
    check_model(model, x, config=config)
    assert_exact(trained(model, x), x)
    assert model.conv.weight.grad.any()


@each_kind
def test_a_state_that_another_layer_computes(kind, form):
    def decode(m, x, z):
        h = m.start(z).tanh()[None]
        return m.rnn(x, (h, m.learned.expand_as(h)) if kind is nn.LSTM else h)[0]

    model = Net(decode, start=nn.Linear(2, 8), rnn=kind(5, 8), learned=nn.Parameter(torch.randn(8)))
    config, steps = qat.Config(recurrent_lowering=form), {"fused": 1.5, "loop": 128, "auto": 256}
    check_model(model, torch.randn(6, 3, 5), torch.randn(3, 2), config=config, steps=steps[form])


def looped(m, x):
    state, outputs = None, []
    for frame in x.unbind():
        state = m.cell(frame, state)
        outputs.append(m.head(tensors_in(state)[0]))
    return torch.stack(outputs)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTMCell(32, 64),
        lambda: nn.GRUCell(32, 64, bias=False),
        lambda: qat.nn.LSTMCell(32, 64, peepholes=True, cifg=True),
        lambda: qat.nn.GRUCell(32, 64, reset_after=False),
    ],
)
def test_a_cell_in_a_python_loop_of_any_length(make, target):
    model = qat.prepare(
        Net(looped, cell=make(), head=nn.Linear(64, 2)), config=qat.Config(target=target)
    )
    names = set(ranges(trained(model, torch.randn(3, 4, 32))))
    assert len(trained(model, torch.randn(9, 4, 32))(torch.randn(9, 40, 32)).unique()) <= 256
    content = assert_exact(model, torch.randn(12, 1, 32))
    assert set(ranges(model)) == names
    weights = sum(p.numel() for p in model.parameters())
    buffers = {bytes(data): t.size for t, data in parse(content).constants.items()}
    assert sum(buffers.values()) < 1.2 * weights  # a loop's body shares those of the first steps


def test_a_cell_equals_the_layer_with_its_weights():
    layer, cell, x = nn.GRU(5, 8), nn.GRUCell(5, 8), torch.randn(1, 3, 5)
    cell.load_state_dict({k.removesuffix("_l0"): v for k, v in layer.state_dict().items()})
    assert calibrated(layer, x)(x)[0][0].equal(calibrated(cell, x[0])(x[0]))
    assert_exact(cell, x[0, 0])


@pytest.mark.parametrize(("kind", "form"), [(nn.LSTM, "auto"), (nn.GRU, "auto")])
def test_the_file_does_not_grow_with_a_long_sequence(kind, form):
    layer = calibrated(kind(5, 8), torch.randn(9, 2, 5))
    short, long = (exported(layer, torch.randn(steps, 1, 5)) for steps in (100, 1000))
    assert op_counts(short) == op_counts(long)
    assert abs(len(short) - len(long)) < 64


@each_kind
@pytest.mark.parametrize("batch_first", [False, True])
def test_export_and_verify_find_the_batch_axis(kind, form, batch_first, tmp_path):
    layer, x = kind(5, 8, batch_first=batch_first), torch.randn(4, 4, 5)
    arguments = x, states_for(kind, 1, 4, 8)
    calibrated(layer, *arguments, config=qat.Config(recurrent_lowering=form))
    report = qat.export(layer, tmp_path / "m.tflite")
    assert [end.shape for end in report.inputs[:2]] == [
        (1, 4, 5) if batch_first else (4, 1, 5),
        (1, 1, 8),
    ]
    assert f"l0 is lowered as {'loop' if form == 'auto' else form!r}: " in report.notes[0]
    result = qat.verify(layer, report.path, [arguments])
    assert (result.mismatches, result.elements) == (0, 4 * 8 * (6 if kind is nn.LSTM else 5))
    assert qat.summary(layer, [arguments]).layers[-1].snr_db > 25
    layer.weight_hh_l0.data *= 2
    assert qat.verify(layer, report.path, [arguments]).first_differing_layer.startswith("l0")


class Packing(nn.Module):
    def __init__(self, kind, as_list=False):
        super().__init__()
        self.rnn, self.as_list = kind(5, 8, 2, batch_first=True, bidirectional=True), as_list
        self.head = nn.Linear(16, 3)

    def forward(self, x, lengths):
        lengths = lengths.tolist() if self.as_list else lengths.cpu()
        y, state = self.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return self.head(pad_packed_sequence(y, True, total_length=x.shape[1])[0]), state


@each_kind
@pytest.mark.parametrize("as_list", [False, True])
def test_padding_touches_neither_ranges_nor_final_states(kind, form, as_list, tmp_path):
    x, lengths = torch.randn(4, 9, 5), torch.tensor([3, 8, 1, 5])
    model = Packing(kind, as_list)
    expected = tensors_in(model(x, lengths))
    twin = copy.deepcopy(qat.prepare(model, config=qat.Config(recurrent_lowering=form)))
    filled = x.masked_fill((torch.arange(9) >= lengths[:, None])[..., None], 1000)
    actual = model(x, lengths)
    steps = {"fused": [2, 1.5, 160], "loop": [2, 128, 8], "auto": [2, 192]}[form]
    assert_within(steps, actual, expected, output_scales(model, x, lengths))
    twin(filled, lengths)
    torch.testing.assert_close(ranges(model), ranges(twin), rtol=0, atol=0)

    y, *finals = tensors_in(model.eval()(filled, lengths))
    for row, length in enumerate(lengths):
        alone, *own = tensors_in(model(x[row : row + 1, :length], length[None]))
        assert alone[0].equal(y[row, :length])
        assert all(a[:, 0].equal(b[:, row]) for a, b in zip(own, finals, strict=True))
    model(x, lengths)
    report = qat.export(model, tmp_path / "m.tflite")
    assert [end.shape for end in report.inputs] == [(1, 9, 5)]
    assert any("full length" in note for note in report.notes)
    assert qat.verify(model, report.path, [(x, lengths)]).mismatches == 0


@each_kind
def test_a_packed_sequence_as_the_argument(kind, form, tmp_path):
    layer = qat.prepare(kind(5, 8), config=qat.Config(recurrent_lowering=form))
    packed = pack_sequence([torch.randn(n, 5) for n in (2, 6, 4)], enforce_sorted=False)
    trained(layer, packed)
    report = qat.export(layer, tmp_path / "m.tflite")
    assert (report.inputs[0].shape, report.outputs[0].shape) == ((6, 1, 5), (6, 1, 8))
    assert qat.verify(layer, report.path, [packed]).mismatches == 0
    assert_exact(layer, torch.randn(7, 2, 5))


def test_lengths_may_leave_as_numbers_only_for_packing():
    with pytest.raises(qat.QatError, match="reads a tensor's value"):
        qat.prepare(Net(lambda m, x, n: x * n.item()), (torch.ones(2), torch.tensor(3)))


def test_the_default_interpreter_reads_the_cell_after_the_op_has_written_it():
    def forward(m, x, h, c):
        return m.rnn(m.first(m.gru(x)[0]), (h, c))[1][1]

    model = Net(forward, gru=nn.GRU(5, 5), first=nn.Linear(5, 5), rnn=nn.LSTM(5, 8))
    inputs = torch.randn(6, 1, 5), *states_for(nn.LSTM, 1, 1, 8)
    content = exported(calibrated(model, *inputs), inputs, io="float")
    actual = open_on(TARGETS["xnnpack"], content)(inputs)
    # The file is for the reference kernels, and an int8 step before the LSTM may differ.
    assert_within(64, actual, model(*inputs), output_scales(model, *inputs))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("steps", [4, 40])
def test_a_rule_keeps_a_layer_in_float(kind, steps, tmp_path):
    model = Net(
        lambda m, x: m.head(m.rnn(x)[0]), rnn=kind(5, 8, bidirectional=True), head=nn.Linear(16, 2)
    )
    x = torch.randn(steps, 2, 5)
    calibrated(model, x, config=qat.Config(rules=[qat.Rule("rnn", quantize=False)]))
    report = qat.export(model, tmp_path / "m.tflite")
    assert any(f"rnn.l0 ({kind.__name__.lower()}) runs in float" in note for note in report.notes)
    assert qat.verify(model, report.path, [x]).max_lsb <= 1


def test_fused_is_refused_for_a_gru():
    with pytest.raises(qat.QatError, match="no fused GRU"):
        qat.prepare(nn.GRU(2, 2), torch.ones(1, 1, 2), qat.Config(recurrent_lowering="fused"))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_gradients_are_close_to_float_and_survive_checkpointing_and_autocast(kind, device):
    x, gradients = torch.randn(10, 8, 5, device=device), []
    for how in "float", "plain", "checkpoint", "autocast":
        torch.manual_seed(1)
        run = (
            (lambda f, x: checkpoint(f, x, use_reentrant=False))
            if how == "checkpoint"
            else lambda f, x: f(x)
        )
        model = Net(lambda m, x, run=run: run(m.rnn, x)[0], rnn=kind(5, 8, 2)).to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=how == "autocast"):
            y = (model if how == "float" else qat.prepare(model))(x)
        y.float().square().sum().backward()
        gradients.append(torch.cat([p.grad.flatten() for p in model.parameters()]))
    assert gradients[1].equal(gradients[2])
    for gradient in gradients[1:]:
        assert (gradient - gradients[0]).norm() < 0.03 * gradients[0].norm()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_nan_reaches_the_output_and_no_range(kind):
    layer, x = kind(5, 8), torch.randn(6, 2, 5)
    before = ranges(trained(qat.prepare(layer), x))
    x[2, 0] = torch.nan
    for mode in True, False:
        assert layer.train(mode)(x)[0][-1].isnan().any(1).tolist() == [True, False]
    torch.testing.assert_close(ranges(layer), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make", [lambda: nn.LSTM(5, 8), lambda: qat.nn.LSTM(5, 8, layer_norm=True, cifg=True)]
)
def test_checkpoints_and_copies(make):
    x = torch.randn(6, 2, 5)
    layer, fresh = trained(qat.prepare(make()), x), qat.prepare(make())
    fresh.load_state_dict(layer.state_dict())
    assert exported(fresh, x) == exported(copy.deepcopy(layer), x) == exported(layer, x)


def test_a_compiled_cell(device):
    torch.compiler.reset()
    model, x = (
        Net(looped, cell=nn.LSTMCell(5, 8), head=nn.Linear(8, 2)),
        torch.randn(2, 3, 5, device=device),
    )
    twin = copy.deepcopy(trained(qat.prepare(model.to(device)), x))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert exported(trained(compiled, x, steps=1)) == exported(trained(twin, x, steps=1))


def test_tracing_does_not_advance_a_state_that_the_module_keeps():
    def forward(m, x):
        y, h = m.rnn(x, m.h)
        m.h = h.detach()
        return y

    model, x = Net(forward, rnn=nn.GRU(5, 8), h=None), torch.randn(3, 2, 5)
    prepared = qat.prepare(copy.deepcopy(model))
    assert_within(160, prepared(x), model(x), [2**-15])  # a GRU's state is int16


@pytest.mark.parametrize("streaming", [False, True])
def test_verify_with_time_and_batch_merged_in_the_output(streaming, tmp_path):
    model = Net(
        lambda m, x: m.head(m.rnn(x)[0].view(-1, 8)), rnn=nn.GRU(5, 8), head=nn.Linear(8, 3)
    )
    x = torch.randn(9, 4, 5)
    report = qat.export(calibrated(model, x), tmp_path / "m.tflite", streaming=streaming)
    result = qat.verify(model, report.path, [x])
    assert (result.mismatches, result.elements) == (0, 108)


def test_a_state_that_cannot_be_fed_back_is_reported():
    def function(m, x, h):
        return m.gru(x, h[0] * 0.9)[1].expand_as(h)

    inputs = torch.randn(4, 1, 5), torch.rand(2, 1, 1, 8)
    model = calibrated(Net(function, gru=nn.GRU(5, 8)), *inputs)
    with pytest.warns(qat.QatWarning, match="cannot be fed back"):
        exported(model, inputs)
