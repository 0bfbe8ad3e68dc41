import numba
import numpy as np
import pytest

from qat.kernels.cpu import products as cpu_products
from qat.kernels.cpu.products import ROWS, WIDTH, multiply, pack


@pytest.mark.parametrize(("level", "depth"), [(255, 2**16), (-(2**15), 516)])
def test_sums_stay_exact_at_the_worst_inputs(level, depth):
    weights = np.array([[127], [-127], [1]]).repeat(depth, 1)
    levels, sums = np.full((ROWS, depth), level, np.int16), np.empty(ROWS * WIDTH, np.int32)
    numba.njit(lambda a, b, c: multiply(a, b, ROWS, c, 3))(sums, levels, pack(weights))
    assert sums[: 3 * ROWS].tolist() == [level * depth * weight for weight in (127, -127, 1)] * ROWS


def test_a_tile_is_the_same_without_avx2(monkeypatch):
    monkeypatch.setattr(cpu_products, "_HAS_AVX2", False)
    random, tile = np.random.default_rng(0), cpu_products._tile
    weights = random.integers(-127, 128, (WIDTH, 10))
    levels = random.integers(-(2**15), 2**15, (ROWS, 10), np.int16)
    sums = np.empty((ROWS, WIDTH), np.int32)
    numba.njit(lambda a, b, c: tile(a, WIDTH, b, c))(sums, levels, pack(weights)[0])
    assert (sums == levels @ weights.T).all()
