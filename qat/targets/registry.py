"""The targets by name."""

from qat.registries import register_once
from qat.tflite.target import Target

TARGETS: dict[str, Target] = {}


def register_target(target: Target) -> Target:
    return register_once(TARGETS, target.name, target)
