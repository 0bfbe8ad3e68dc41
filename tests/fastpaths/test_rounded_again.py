import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import qat
from qat.fastpaths import OnePassWeights
from qat.kernels import fast_paths
from tests.helpers import Net


def attend(m, x):
    q, k, v = m.project(m.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    return x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def with_a_write(m, x):
    shares = (m.norm(x) @ x.transpose(1, 2)).softmax(-1)
    if m.training:
        shares.detach().mul_(0.5)
    return shares @ m.project(x)


def with_shared_values(m, x):
    return (m.norm(x) @ x.transpose(1, 2)).softmax(-1) @ m.project(x).mean(0)


def checkpointed(m, x):
    kept = [torch.ops.aten.addmm.default, torch.ops.aten.bmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, kept)
    return checkpoint(attend, m, x, use_reentrant=False, context_fn=contexts)


def prepared(forward, length):
    model = qat.prepare(Net(forward, norm=nn.LayerNorm(8), project=nn.Linear(8, 24)))
    x = torch.randn(3, length, 8)
    model(x)
    return model, x


@pytest.mark.parametrize("length", [5, 70])  # the longer has int16 probabilities
@pytest.mark.parametrize("forward", [attend, with_a_write, with_shared_values, checkpointed])
def test_two_derivatives_equal_those_of_the_plain_path(forward, length, monkeypatch):
    monkeypatch.setattr(OnePassWeights, "run", lambda *_: None)  # its scales may differ by a bit
    (model, x), found = prepared(forward, length), []
    x = (1.5 * x).requires_grad_()  # so that some values are clipped
    for is_enabled in True, False:
        monkeypatch.setattr(fast_paths, "ENABLED", is_enabled)
        own, is_twice = copy.deepcopy(model), forward is not checkpointed
        own(x.detach() / 2)  # a copy's first call takes no short cut
        y, wanted = own(x), [x, *own.parameters()]
        first = torch.autograd.grad(y.square().sum(), wanted, create_graph=is_twice)
        second = torch.autograd.grad(first[0].square().sum(), wanted) if is_twice else ()
        found.append((y, *first, *second))
    for ours, plain in zip(*found, strict=True):  # float32 sums in another order
        assert (ours - plain).abs().max() <= 1e-5 * plain.abs().max()


def test_one_tensor_of_the_size_of_the_scores_is_kept():
    (model, x), saved = prepared(attend, 40), {}
    y = model(x)
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [each for each, _ in node.next_functions if each and each not in nodes]
        found = [getattr(node, name) for name in dir(node) if name.startswith("_saved_")]
        for tensor in *found, *getattr(node, "saved_tensors", ()):
            if isinstance(tensor, torch.Tensor) and tensor.shape[-2:] == (40, 40):
                saved[tensor.data_ptr()] = tensor
    assert len(saved) == 1
