"""The vector arithmetic on rows, at widths on both sides of a vector's."""

import numpy as np
import pytest

from oarlock.kernels.jit import jit
from oarlock.kernels.runs import add_scaled, set_scaled, sum_of_squares
from oarlock.table.columns import all_below


@jit
def combine(into, source, count):
    set_scaled(into, 1, source, 2, np.float32(3), count)
    add_scaled(into, 1, source, 5, np.float32(-0.5), count)
    return sum_of_squares(into, 1, count)


@pytest.mark.parametrize("count", [0, 1, 7, 8, 9, 16, 27])
def test_a_run_is_computed_and_its_neighbours_are_left_alone(count):
    into, source = np.random.default_rng(count).standard_normal((2, 40), np.float32)
    expected = into.copy()
    expected[1 : 1 + count] = 3 * source[2 : 2 + count] - 0.5 * source[5 : 5 + count]
    assert combine(into, source, count) == pytest.approx(np.square(expected[1 : 1 + count]).sum(), rel=1e-6)
    np.testing.assert_array_equal(into, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf, 8, -9])
def test_one_value_out_of_bounds_is_found_anywhere(dtype, bad):
    values = np.linspace(-7.9, 7.9, 70, dtype=dtype)
    assert all_below(values, 8) and all_below(values[:0], 8)
    for place in range(len(values)):
        assert not all_below(np.where(np.arange(70) == place, dtype(bad), values), 8)
