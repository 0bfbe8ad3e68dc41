"""Other Pythons to run files on. `tools/` makes them, and each variable lists their paths."""

import os

import pytest

from qat.targets import RUNTIMES, TARGETS
from qat.tflite.agreement.proofs import obstacles
from qat.tflite.isolated import isolated
from qat.tflite.reader import parse
from qat.tflite.runtime import Runtime


def _listed(variable):
    return [path for path in os.environ.get(variable, "").split(os.pathsep) if path]


def _each(variable):
    skip = pytest.mark.skip(reason=f"needs the Pythons that {variable} names")
    return pytest.mark.parametrize("python", _listed(variable) or [pytest.param("", marks=skip)])


ARM_PYTHONS = _listed("QAT_ARM_PYTHONS")
on_each_arm_python, on_each_old_python = _each("QAT_ARM_PYTHONS"), _each("QAT_OLD_PYTHONS")
ON_ARM = {each.name.split()[0]: each for each in RUNTIMES if each.name.endswith(" on Arm")}


def run_on(python, runtime, content, inputs, foreign=False):
    with isolated(runtime, content, python=python, foreign=foreign) as child:
        return Runtime(child.ask)(inputs)


def assert_same_on_arm(target, content, inputs, expected):
    """On each Python that is named, unless the file's report would say that it is not exact."""
    runtime = ON_ARM.get("xnnpack" if target == "portable" else target)
    if not (ARM_PYTHONS and runtime):
        return
    if not any(obstacles(parse(content).graph(TARGETS[target]), runtime)):
        for python in ARM_PYTHONS:
            pairs = zip(run_on(python, runtime, content, inputs), expected, strict=True)
            assert all(found.equal(wanted) for found, wanted in pairs), python
