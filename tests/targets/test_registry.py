import ast
import dataclasses
import inspect
from pathlib import Path

import pytest

import qat
from qat.core.op import FusedOpSpec
from qat.targets import TARGETS, register_target
from qat.tflite.builder import Builder
from qat.tflite.graph import Node
from qat.tflite.ops import OPERATORS
from qat.tflite.reader import StoredModel
from qat.tflite.target import Target

PACKAGE = Path(qat.__file__).parent


def test_outside_the_targets_only_the_configs_default_names_one():
    found = [
        (path.name, node.value)
        for path in PACKAGE.rglob("*.py")
        if not path.is_relative_to(PACKAGE / "targets")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in tuple(TARGETS)
    ]
    assert found == [("config.py", "reference")]


def test_nothing_has_a_default_target_and_a_target_has_no_default():
    for function in Builder, Node, FusedOpSpec, StoredModel.graph:
        assert inspect.signature(function).parameters["target"].default is inspect.Parameter.empty
    assert {field.default for field in dataclasses.fields(Target)} == {dataclasses.MISSING}


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_names_only_operators_that_exist(name):
    target = TARGETS[name]
    lacking = {code for entry in target.missing_kernels for code in entry.codes}
    assert {*lacking, *target.kernels, *target.checks, *target.scale_adjustments} <= set(OPERATORS)


def test_a_name_cannot_be_taken_twice():
    with pytest.raises(ValueError, match="'micro' is already registered"):
        register_target(dataclasses.replace(TARGETS["micro"]))
