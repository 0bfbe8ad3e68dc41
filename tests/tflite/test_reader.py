"""Mutations of our own files."""

import contextlib
import random

import pytest
import torch
from torch import nn

import qat
from qat.deploy.inspecting import describe_file
from qat.targets import TARGETS
from qat.tflite.reader import parse
from tests.helpers import calibrated, exported, images, small_cnn


@pytest.fixture(params=["cnn", "loop"])
def content(request):
    if request.param == "cnn":
        return exported(calibrated(small_cnn(), images(), config=qat.Config(weights="int4")))
    return exported(calibrated(nn.GRU(2, 2), torch.randn(40, 1, 2)))


def mutated(content, rng):
    result = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        place, size = rng.randrange(len(content) - 11), rng.choice([1, 4])
        new = rng.choice([rng.randbytes(4), b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])
        result[place : place + size] = new[:size]
    return bytes(result)


def test_any_change_fails_the_checksum(content):
    rng = random.Random(0)
    for changed in {mutated(content, rng) for _ in range(200)} - {content}:
        with pytest.raises(qat.QatError, match=r"damaged|not a TFLite file"):
            parse(changed)


def test_without_a_checksum_a_file_is_read_or_refused_and_nothing_else(content):
    rng, read = random.Random(0), 0
    for _ in range(250):
        with contextlib.suppress(qat.QatError):
            stored = parse(mutated(content, rng)[:-8] + bytes(8))
            describe_file(stored)
            stored.graph(TARGETS["reference"])
            read += 1
    assert 0 < read < 250


def test_every_truncation_is_refused(content):
    for length in *range(0, len(content), 211), len(content) - 1:
        with pytest.raises(qat.QatError, match="truncated"):
            parse(content[:length])
