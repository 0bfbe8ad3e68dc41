"""Seeded models for `portable`: the same bytes must give the integers of `eval()` everywhere."""

import copy
import os
import random

import pytest
import torch

import qat
from tests.helpers import output_scales, steps_apart
from tests.other_pythons import ARM_PYTHONS
from tests.test_wild_models import (
    UNAVAILABLE_ON_PORTABLE,
    assert_refused,
    error_bounds,
    random_config,
    random_model,
    types_of,
)

pytest.importorskip("tflite_micro", reason="there is no wheel for this platform")


def expected_refusals(model, config):
    found = set()
    for function in model.functions:
        if config.activations == "int8" and (op := UNAVAILABLE_ON_PORTABLE.get(function)):
            found.add((f"{op} has no {config.activations} kernel", "own forward"))
    for index, layer in enumerate(model.layers):
        activations, weights = types_of(config, index)
        for path, module in layer.named_modules(prefix=f"layers.{index}"):
            op = type(module).__name__.lower().replace("transpose", "_transpose")
            if getattr(module, "groups", 1) > 1 and (activations, weights) == ("int16", "int4"):
                found.add((f"{op} has no int", repr(path)))
    return found


def portable_model(seed):
    """The calibrated model and its data, or None after the refusal that it must get."""
    rng = random.Random(f"{seed} portable")
    torch.manual_seed(seed)
    shape = [rng.randint(1, 6) for _ in range(rng.randint(1, 3))]
    x = torch.randn(4, *shape) * rng.choice([1, 1, 1, 1e-5, 1e4]) + rng.choice([0, 0, 0, 50])
    model = random_model(rng, x)
    config = random_config(rng, model.layers, "portable")
    if refusals := expected_refusals(model, config):
        assert_refused(model, x, config, refusals)
        return None
    expected, bounds = copy.deepcopy(model)(x), error_bounds(model, x, config)
    qat.calibrate(qat.prepare(model, x, config), [x], check=False)
    with torch.no_grad():
        outputs = zip(model(x), expected, bounds, output_scales(model, x), strict=True)
        for actual, real, bound, scale in outputs:
            assert steps_apart(actual, real, scale) <= 1 + bound / scale
    return model, x


@pytest.mark.filterwarnings("ignore::qat.QatWarning")
@pytest.mark.parametrize("seed", range(int(os.environ.get("QAT_RANDOM_MODELS", 40))))
def test_one_file_is_exact_on_every_runtime(seed, tmp_path):
    if made := portable_model(seed):
        model, x = made
        report = qat.export(model, tmp_path / "m.tflite", x, check=False)
        assert set(report.runtimes.values()) == {"exact"}
        batches = [x, -x, 3 * x.flip(0), x.roll(1, -1)]
        found = qat.verify(model, report.path, batches)
        assert found.mismatches == 0
        others = {name: each.mismatches for name, each in found.others.items()}
        assert others == {"reference": 0, "xnnpack": 0, "micro": 0}, found
        for python in ARM_PYTHONS:
            found = qat.verify(model, report.path, batches, python=python)
            assert found.release.endswith("aarch64")
            assert (found.mismatches, found.others["reference"].mismatches) == (0, 0), found
