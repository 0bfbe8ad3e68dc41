import functools

import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from torch import nn

import qat
from tests.helpers import Net, calibrated, exported, op_counts

# Each follows a convolution of 8 x 8. The first are right at any size.
FREE = {
    "pool": lambda _, x: F.max_pool2d(x, 2),
    "padded pool": lambda _, x: F.max_pool2d(x, 3, 2, 1),
    "strided": lambda m, x: m.strided(x),
    "residual": lambda _, x: torch.cat([x + x.relu(), x.sigmoid()], 1),
}
FIXED = {
    "strided, as SAME": lambda m, x: m.even(x),
    "ceil mode": lambda _, x: F.max_pool2d(x, 2, ceil_mode=True),
    "adaptive": lambda _, x: F.adaptive_avg_pool2d(x, 2),
    "global": lambda _, x: F.adaptive_avg_pool2d(x, 1),
    "upsampled": lambda _, x: F.interpolate(x, scale_factor=2),
    "transposed": lambda m, x: m.up(x),
    "last row": lambda _, x: x[:, :, -1],
    "cropped": lambda _, x: x[:, :, 1:-1, ::2],
    "positions": lambda _, x: x + torch.linspace(0, 1, 8)[:, None],
    "softmax by tables": lambda _, x: x.softmax(1),
    "flattened": lambda _, x: x.flatten(1),
}


def resized_result(content, x, resolver):
    file = Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    file.resize_tensor_input(file.get_input_details()[0]["index"], x.shape)
    file.allocate_tensors()
    file.set_tensor(file.get_input_details()[0]["index"], x.numpy())
    file.invoke()
    return torch.from_numpy(file.get_tensor(file.get_output_details()[0]["index"]))


@pytest.mark.parametrize("resolver", [OpResolverType.BUILTIN_REF, OpResolverType.AUTO])
@pytest.mark.parametrize("name", [*FREE, *FIXED])
def test_a_resized_file_is_right_or_fails(name, resolver):
    model, content = model_and_file(name)
    for shape in (1, 3, 9, 11), (1, 3, 16, 16), (2, 3, 8, 8), (1, 3, 2, 2):
        x = torch.rand(shape)
        if name in FREE:
            assert "RESHAPE" not in op_counts(content)
            assert resized_result(content, x, resolver).equal(model(x))
        else:
            with pytest.raises(RuntimeError, match=r"RESHAPE|reshape|failed to prepare"):
                resized_result(content, x, resolver)


@functools.cache
def model_and_file(name):
    layers = {
        "conv": nn.Conv2d(3, 4, 3, padding=1),
        "strided": nn.Conv2d(4, 4, 3, 2, 1),
        "even": nn.Conv2d(4, 4, 4, 2, 1),
        "up": nn.ConvTranspose2d(4, 4, 2, 2),
    }
    model = Net(lambda m, x: {**FREE, **FIXED}[name](m, m.conv(x)), **layers)
    calibrated(model, torch.rand(4, 3, 8, 8), config=qat.Config(target="portable"))
    return model, exported(model, io="float")
