import jax
import numpy as np
import pytest

from q7x2.quants.quantizers.hessian import cholesky, lower_inverse
from tests.support.numeric import relative_error


@pytest.mark.parametrize("size", [32, 800])  # one panel, and three strips of unequal width
def test_factors_and_inverses_are_lapacks(size):
    x = np.random.default_rng(0).standard_normal((size // 2, size))
    matrix = x.T @ x / len(x) + 0.04 * np.eye(size)
    expected, factor = np.linalg.cholesky(matrix), jax.jit(cholesky)
    assert relative_error(factor(matrix), expected) < 1e-4
    assert np.isnan(factor(matrix - np.eye(size))).any()
    corner = expected[None, :32, :32]
    assert relative_error(jax.jit(lower_inverse)(corner), np.linalg.inv(corner)) < 1e-5
