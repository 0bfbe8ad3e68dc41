import contextlib
import copy
import os
import subprocess
import sys
import tempfile
import warnings
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from torch import nn

import qat
from qat.core.widening import SUBDIVISIONS
from qat.intercept.pytrees import map_tensors, tensors_in
from qat.model.install import prepared_state
from qat.targets import TARGETS
from qat.tflite.reader import parse
from qat.tflite.runtime import open_on
from tests.other_pythons import assert_same_on_arm


class Net(nn.Module):
    """A model from a function of (self, *inputs), and modules or parameters by name."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def run_python(code, folder=None, **environment):
    """Run `code` in a new process, which must succeed. It finds modules in `folder` first."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, sys.path)])
    environment = {**os.environ, "PYTHONPATH": path, **environment}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def source_files():
    root = Path(__file__).parents[1]
    return sorted(
        x for top in ("qat", "triton_kernels", "recipes") for x in root.glob(f"{top}/**/*.py")
    )


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(8 * 4 * 4, 5),
    )


def images(count=8, device="cpu"):
    return torch.randn(count, 3, 8, 8, device=device)


def on_int8_levels(x):
    """Data that its own range does not round, so that all error is the model's."""
    step = (x.max() - x.min()) / 255
    return (x / step).round() * step


def randomize_norms(model):
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.3)
            module.running_var.uniform_(0.3, 2)
            if module.affine:
                module.weight.data.normal_(0, 1)
                module.bias.data.normal_(0, 0.5)
    return model


def calibrated(model, *inputs, config=None):
    """Unchecked, as `exported` is, since the tests make their own comparisons."""
    qat.prepare(model, inputs, config)
    qat.calibrate(model, [inputs], check=False)
    return model.eval()


def trained(model, *inputs, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        sum(y.square().mean() for y in tensors_in(model.train()(*inputs))).backward()
        optimizer.step()
    return model


def stored_entries(state, kind):
    """A `state_dict`'s ranges or learned scales, by name."""
    keys = {key.partition(f"_qat.{kind}.")[2]: key for key in state}
    return {bytes.fromhex(digits).decode(): state[key] for digits, key in keys.items() if digits}


def ranges(model):
    return stored_entries(model.state_dict(), "ranges")


def without_measuring_the_arena():
    """That takes several processes for each file."""
    return mock.patch("qat.deploy.export_report.measure_arena", return_value=None)


@contextlib.contextmanager
def _lowering_once():
    """Without the second lowering, on other data, and without asking XNNPACK what it takes."""
    with (
        mock.patch("qat.deploy.exporting.check_constants"),
        mock.patch("qat.deploy.export_report._delegation", return_value=()),
    ):
        yield


_options_exported_with = weakref.WeakKeyDictionary()


def _export(model, *args, check=False, **options):
    """The file and the report. A model's later exports with the same options lower it once."""
    earlier = _options_exported_with.setdefault(model, [])
    with (
        tempfile.TemporaryDirectory() as folder,
        without_measuring_the_arena(),
        _lowering_once() if repr(options) in earlier and not check else contextlib.nullcontext(),
    ):
        path = Path(folder, "model.tflite")
        report = qat.export(model, path, *args, check=check, **options)
        earlier.append(repr(options))
        return path.read_bytes(), report


def exported(model, *args, **options):
    return _export(model, *args, **options)[0]


def op_counts(content):
    return Counter(
        operator.code
        for operator in (o for part in parse(content).subgraphs for o in part.operators)
    )


def op_counts_but_reshapes(content):
    return {code: count for code, count in op_counts(content).items() if code != "RESHAPE"}


def interpreter(content):
    result = Interpreter(
        model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    result.allocate_tensors()
    return result


def litert_outputs(content, inputs, target="reference"):
    """Real values in and out of the target, from the second of two calls with no reset."""
    described, values = interpreter(content), []
    for detail, x in zip(described.get_input_details(), inputs, strict=True):
        value, (scale, zero) = x.cpu().numpy(), detail["quantization"]
        if scale:
            steps = (value / np.float32(scale)).astype(np.float64)
            rounded = np.sign(steps) * np.floor(np.abs(steps) + 0.5)
            if (target, detail["dtype"]) == ("xnnpack", np.int8):
                rounded = np.rint(value * (1 / np.float32(scale)))
            limits = np.iinfo(detail["dtype"])
            value = np.clip(rounded + zero, limits.min, limits.max)
        values.append(torch.as_tensor(value.astype(detail["dtype"])))
    runtime, outputs = open_on(TARGETS[target], content), []
    assert_same_on_arm(target, content, values, runtime(values))
    for detail, value in zip(described.get_output_details(), runtime(values), strict=True):
        value, (scale, zero) = value.numpy(), detail["quantization"]
        if scale:
            value = (value.astype(np.float32) - np.float32(zero)) * np.float32(scale)
        outputs.append(torch.as_tensor(value))
    return outputs


def assert_exact(model, *inputs, **options):
    """`eval()` equals its target on these inputs. Returns the file."""
    content, report = _export(model, inputs, **options)
    _assert_equals_file(model, inputs, content, report.target)
    return content


def _assert_equals_file(model, inputs, content, target):
    with torch.no_grad():
        ours = tensors_in(model.eval()(*copy.deepcopy(inputs)))
    theirs = litert_outputs(content, tensors_in(inputs), target)
    for expected, actual in zip(theirs, ours, strict=True):
        torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def output_scales(model, *inputs, **named):
    """The step of each output in the model's file, or None if it is not quantized."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore", qat.QatWarning)
        path = Path(folder, "model.tflite")
        with without_measuring_the_arena(), _lowering_once():
            report = qat.export(copy.deepcopy(model), path, named or inputs, check=False)
    return [output.scale for output in report.outputs]


def snr_db(actual, expected):
    return float(
        10 * (expected.square().sum() / (actual - expected).square().sum()).log10().detach()
    )


def steps_apart(actual, expected, scale):
    """The greatest difference, in steps of `scale`."""
    assert actual.shape == expected.shape
    return float((actual - expected).detach().abs().max()) / scale


def assert_within(steps, actual, expected, scales):
    """Each output is within `steps` of its own scale. A list gives each output its own number."""
    limits = steps if isinstance(steps, list) else [steps] * len(scales)
    outputs = zip(tensors_in(actual), tensors_in(expected), scales, limits, strict=True)
    for found, wanted, scale, limit in outputs:
        distance = steps_apart(found, wanted, scale)
        assert distance <= limit, f"{distance:.2f} steps apart, and {limit} are allowed"


def _louder(_, x):
    return 3 * torch.randn_like(x) if x.is_floating_point() else x


def check_model(model, *inputs, config=None, steps=2):
    """The file equals `eval()`, and `eval()` is within `steps` of float, at each output's scale.

    Both `eval()` and the file come from one lowering, so only the float model can show that the
    lowering computes the right function. Returns the file.
    """
    with torch.no_grad():
        expected = copy.deepcopy(model).eval()(*copy.deepcopy(inputs))
        calibrated(model, *inputs, config=config)
        actual = model(*inputs)
    content, report = _export(model, inputs)
    for each in map_tensors(_louder, inputs), inputs:
        _assert_equals_file(model, each, content, report.target)
    assert_within(steps, actual, expected, _planned_steps(model, content))
    return content


def _planned_steps(model, content):
    """An output that has become int16 is still made from int8 tensors, and is judged as one."""
    details, plan = interpreter(content).get_output_details(), prepared_state(model).plans()[-1]
    specs = [plan.nodes[index].spec for index in plan.outputs.values()]
    widened = {i for i, spec in enumerate(specs) if spec and spec.may_widen}
    return [
        each["quantization"][0]
        * (SUBDIVISIONS if i in widened and each["dtype"] == np.int16 else 1)
        for i, each in enumerate(details)
    ]
