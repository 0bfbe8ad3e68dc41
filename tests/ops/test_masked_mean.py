import pytest
import torch
from torch import nn

import qat
from qat.tflite.reader import parse
from tests.helpers import Net, assert_exact, check_model, snr_db, trained

LENGTHS = torch.tensor([1, 2, 37, 499, 512])
MASK = (torch.arange(512) < LENGTHS[:, None]).long()


def has_float(content):
    return any(tensor.dtype == "float32" for tensor in parse(content).subgraphs[0].tensors)


def means(h, mask, lengths):
    wide = mask.unsqueeze(-1).expand(h.size()).float()
    keep = torch.arange(h.shape[1]) < lengths[:, None]
    total = h.masked_fill(~keep[..., None], 0).sum(1)
    total /= lengths.unsqueeze(1)
    return (
        torch.sum(h * wide, 1) / torch.clamp(wide.sum(1), min=1e-9),
        (h * mask[..., None]).sum(1) / mask.sum(1, keepdim=True),
        (h.mT * keep[:, None].type_as(h)).sum(2, True) / (lengths.float().view(-1, 1, 1) + 1e-8),
        total,
    )


@pytest.mark.parametrize(
    ("activations", "steps", "target"),
    [("int8", 1.5, "micro"), ("int16", 3, "xnnpack")],
    indirect=["target"],
)
def test_a_mean_is_near_float_at_every_length(activations, steps, target):
    model, h = Net(lambda _, *inputs: means(*inputs)), torch.randn(5, 512, 4).clamp(-2, 2) + 1
    h[0, 0, :2] = torch.tensor([-1, 3])
    config = qat.Config(activations, target=target)
    assert not has_float(check_model(model, h, MASK, LENGTHS, config=config, steps=steps))


def test_pooling_by_token_numbers():
    def forward(m, ids):
        keep, rows = ids.ne(0).int(), torch.arange(len(ids))
        h = m.a(m.words(ids) + m.places((keep.cumsum(1) * keep).long()))
        last = (torch.arange(ids.shape[1]) * keep).argmax(-1)
        before_padding = (torch.eq(ids, 0).int().argmax(-1) - 1) % ids.shape[1]
        mean = (h * keep[..., None]).sum(1) / keep.sum(1)[:, None]
        return h[rows, ids.argmax(-1)], h[rows, last], h[rows, before_padding], mean

    ids = torch.randint(1, 9, (6, 5)) * (torch.arange(5) < torch.randint(1, 6, (6, 1)))
    model = Net(forward, words=nn.Embedding(9, 4), places=nn.Embedding(6, 4), a=nn.Linear(4, 8))
    assert not has_float(check_model(model, ids, steps=3))
    trained(model, ids)
    for ours, exact in zip(model.train()(ids), model.eval()(ids), strict=True):
        assert snr_db(ours, exact) > 30
    assert_exact(model, ids.flip(0))


def test_pooling_and_choices_stay_on_their_device(device):
    def forward(m, x, lengths):
        h, keep = m.a(x), torch.arange(5, device=x.device) < lengths[:, None]
        h[..., :2] = torch.where(h[..., :2] > h[..., 2:], h[..., :2], m.fill)
        mean = (h * keep[..., None]).sum(1) / lengths[:, None]
        picked = h[[0, 1, 2], lengths - 1][:, [3, 0]], m.fill[h[..., :2].argmax(2)]
        return mean, *picked, h.topk(2).values * (h[..., :2] < 0.3)

    model = Net(forward, a=nn.Linear(3, 4), fill=nn.Parameter(torch.randn(2))).to(device)
    inputs = torch.randn(3, 5, 3, device=device), torch.tensor([1, 5, 3], device=device)
    assert_exact(trained(qat.prepare(model), *inputs), *inputs)
