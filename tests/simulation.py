"""How far rounding may move a model's outputs, found without the library.

The float model runs several times, with its weights and each op's result rounded at scales of a
random coarseness, and once with only the weights rounded, at their plain scales. Activations get
8 bits whatever their type, as int16 tables are little better.
"""

import copy
import random
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode, wrap_torch_function

FIXED_STEPS = {
    **dict.fromkeys(["sigmoid", "hardsigmoid", "softmax", "causal_softmax"], 1 / 256),
    **dict.fromkeys(["tanh", "normalize"], 1 / 128),
    **dict.fromkeys(["lstm", "gru"], 1 / 64),  # for the rounding inside them
    "log_softmax": 1 / 16,
}
MOVES = "transpose", "flatten", "flip", "chunk", "__getitem__", "__get__"
SHARE_A_SCALE = "cat", "stack", "max", "pad", "amax", "interpolate", "avg_pool", "adaptive"


@wrap_torch_function(lambda scores: (scores,))
def causal_softmax(scores):
    return (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)


def attention(query, key, value, is_causal):
    scores = query @ key.mT * query.shape[-1] ** -0.5
    return causal_softmax(scores) @ value


def saturating_gru(x, first, weights, *_):
    """One layer, batch first, whose two products saturate as docs/recurrent.md says."""
    outputs, limit = [], 32 / 3
    for reverse, h in enumerate(first):
        w_ih, w_hh, b_ih, b_hh = weights[4 * reverse : 4 * reverse + 4]
        direction, states = -1 if reverse else 1, []
        for frame in x.unbind(1)[::direction]:
            a = F.linear(frame, w_ih, b_ih).clamp(-limit, limit).chunk(3, 1)
            b = F.linear(h, w_hh, b_hh).clamp(-limit, limit).chunk(3, 1)
            new = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
            h = new.lerp(h, (a[1] + b[1]).sigmoid())
            states.append(h)
        outputs.append(torch.stack(states[::direction], 1))
    return torch.cat(outputs, 2), None


PARTS = {F.scaled_dot_product_attention: attention, torch.Tensor.div: lambda a, b: a * b**-1}


class Rounding(TorchFunctionMode):
    """The first run observes each result's range. Later runs round to it."""

    def __init__(self, clips):
        super().__init__()
        self.clips, self.rng = clips, random.Random(0)
        self.groups, self.group_of, self.results = [], {}, []

    def run(self, model, x):
        self.is_first, self.count = not self.groups, 0
        x = self.round("input", x, [])
        with self:
            return model(x)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in PARTS:
            with self:
                return PARTS[function](*args, **kwargs or {})
        saturates = function is torch.gru and not self.is_first
        y = (saturating_gru if saturates else function)(*args, **kwargs or {})
        name = function.__name__
        operands = args[0] if args and isinstance(args[0], (list, tuple)) else args
        if isinstance(y, tuple) and isinstance(y[0], torch.Tensor):
            return self.round(name, y[0], operands), *y[1:]
        return self.round(name, y, operands) if isinstance(y, torch.Tensor) else y

    def round(self, name, y, operands):
        index, self.count = self.count, self.count + 1
        if self.is_first:
            self.groups.append([0.0, float(y.min()), float(y.max())])
            for x in operands if name in MOVES or name.startswith(SHARE_A_SCALE) else ():
                if id(x) in self.group_of:
                    old = self.groups[self.group_of[id(x)]]
                    self.groups[index].extend(list(old))
                    self.groups = [self.groups[index] if g is old else g for g in self.groups]
            self.group_of[id(y)] = index
            self.results.append(y)  # so that no other tensor takes its id
            return y
        low, high = min(self.groups[index]), max(self.groups[index])
        high = max(high, low + 255 * 2**-24)  # scales have a floor
        step = max((high - low) / 255, FIXED_STEPS.get(name, 0)) * self.rng.uniform(1, 2)
        if name == "log_softmax":
            y = y.clamp(min=-255 / 16)
        if name in MOVES:
            return y
        kept = 1 - self.clips * self.rng.random()
        return ((y / step).round() * step).clamp(kept * low, kept * high)


def round_weights(layer, limit, per_channel_dense, coarseness):
    for module in layer.modules():
        for weight in module.parameters(recurse=False):
            if isinstance(module, nn.PReLU):
                step = weight.abs().max() / 127
            elif weight.dim() == 1:
                continue
            elif isinstance(module, nn.RNNBase) and limit == 7:  # never fused, so a scale a row
                step = weight.abs().amax(1, keepdim=True) / limit
            elif isinstance(module, nn.RNNBase) or (weight.dim() == 2 and not per_channel_dense):
                step = weight.abs().max() / limit
            else:
                axis = int("Transpose" in type(module).__name__)
                others = [each for each in range(weight.dim()) if each != axis]
                step = weight.abs().amax(others, keepdim=True) / limit
            step = step.clamp(min=1e-30) * coarseness()
            weight.copy_((weight / step).round() * step)


@torch.no_grad()
def rounding_errors(model, x, weight_limits, per_channel_dense, clips, runs=8):
    """The greatest error seen in each output.

    `weight_limits` has the largest integer weight of each of `model.layers`. `clips` is the share
    of a range that its estimator may cut off.
    """
    rounding = Rounding(clips)
    expected = rounding.run(model, x)
    errors = [0.0] * len(expected)
    for is_plain in [False] * runs + [True]:
        rounded = copy.deepcopy(model)
        coarseness = partial(rounding.rng.uniform, 1, 1 if is_plain else 2)
        for layer, limit in zip(rounded.layers, weight_limits, strict=True):
            round_weights(layer, limit, per_channel_dense, coarseness)
        for index, y in enumerate(rounded(x) if is_plain else rounding.run(rounded, x)):
            error = (y - expected[index]).abs().nan_to_num(torch.inf, torch.inf).max()
            errors[index] = max(errors[index], float(error))
    return errors
