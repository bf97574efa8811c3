import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2.calibration import hessians
from q7x2.calibration.hessians import HessianSum


def summed(*batches, heads=1, cap=np.inf, shares=None, ridge=0):
    total = HessianSum(heads, batches[0].shape[1] // heads, cap)
    for x in batches:
        total.add(x, len(x), shares)
    return total.packed(ridge)


def assert_close(found, expected, tolerance):
    """As correlations, so that weak channels count as much as strong ones."""
    spread = np.sqrt(np.diag(expected))
    assert np.abs((found - expected) / spread / spread[:, None]).max() < tolerance


@pytest.mark.parametrize(("heads", "columns"), [(3, 8), (1, 600)])
def test_each_matrix_gets_the_hessian_of_its_own_weighted_inputs(heads, columns):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((500, heads, columns), "f4") * rng.lognormal(0, 3, columns).astype("f4")
    shares, gains = rng.random(500, "f4"), rng.uniform(0.5, 2, columns).astype("f4")
    found = summed(*[x.reshape(500, -1)] * 2, heads=heads, shares=shares)
    for head in range(heads):
        weighted = x[:, head] * shares[:, None] * gains
        assert_close(found.whole(head, gains), 2 * weighted.T @ weighted, 5e-3)


def test_an_accelerators_products_give_the_same_sums():
    x = np.random.default_rng(0).standard_normal((1, 200, 300), "f4")
    first, second = jax.jit(hessians._plus_bfloat16)(hessians._zeros(1, 300), x)
    expected = x[0].T @ x[0]
    np.testing.assert_allclose(first[0], expected[:256, :256], atol=0.5)
    np.testing.assert_allclose(second[0], expected[256:], atol=0.5)


def test_a_huge_token_counts_as_a_few_and_padding_as_none():
    x = np.random.default_rng(0).standard_normal((500, 8), "f4")
    x[100:], sink = 0, np.zeros_like(x)
    sink[0, 3] = 1e4
    expected = x.T @ x
    expected[3, 3] += 32 * np.median(np.square(x[:100]).sum(1))
    assert_close(summed(x, sink, cap=32).whole(0), expected, 1e-2)


def test_the_ridge_follows_the_median_channel():
    x = np.diag(np.array([0, 1, 2, 2, 2, 3, 4, 100], "f4"))
    np.testing.assert_allclose(summed(x, ridge=0.5).whole(0), x * x + 2 * np.eye(8), rtol=1e-5)


def test_one_nan_among_many_tokens_shows_in_its_channels_power():
    x = np.ones((512, 256), np.float32)
    x[7, 9] = np.nan
    (total := HessianSum(1, 256, 32.0)).add(jnp.asarray(x), len(x))
    assert np.isnan(total.packed(0.05).power[0, 9])
