from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from q7x2.calibration.backward import _redrawn
from q7x2.inference.batches import in_batches
from q7x2.inference.load import open_streamed
from q7x2.inference.runner import Runner
from q7x2.inference.streaming import ROUGH
from q7x2.quants.products.int8 import int8_product, to_int8
from tests.support.numeric import random_tokens

RANDOM = np.random.default_rng(0)
W, X = (RANDOM.standard_normal((rows, 1024), np.float32) for rows in (96, 8))


def row_errors(found, expected):
    return np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize(("outlier", "most"), [(1, 0.02), (1000, 0.03)])
def test_every_rows_error_is_small_beside_huge_tokens_and_channels(outlier, most):
    x = X.copy()
    x[0] *= 1e4
    x[:, 5] *= outlier
    assert row_errors(int8_product(x, to_int8(W)), x @ W.T).max() < most


def test_zeros_give_zeros_and_nan_is_not_hidden():
    x, w = X.copy(), W.copy()
    x[0], x[1, 3], w[0] = 0, np.nan, 0
    y = np.asarray(int8_product(x, to_int8(w)))
    assert not y[0].any()
    assert not y[2:, 0].any()
    assert np.isnan(y[1]).all()


def test_rows_and_gradients_are_those_of_the_matrix():
    matrix, ids = to_int8(W), np.array([[3, 95], [0, 3]])
    assert row_errors(matrix.rows(ids), W[ids]).max() < 0.015
    at_y = X[:, : len(W)]
    (at_x,) = jax.vjp(lambda x: int8_product(x, matrix), X)[1](at_y)
    assert row_errors(at_x, at_y @ W).max() < 0.015


def test_a_layer_stays_near_the_exact_one(tiny_routed):
    exact, batches = open_streamed(tiny_routed), in_batches(random_tokens(2, 32))
    states = []
    for model in (replace(exact, precision=ROUGH), exact):
        (runner := Runner(model, batches)).advance(model.layer(0))
        states.append(runner.states.rows[:64])
    assert 0 < np.median(row_errors(*states)) < 0.05


def test_targets_are_drawn_from_the_softmax_over_all_tiles():
    chances, count = np.array([0.1, 0, 0.3, 0.05, 0.55, 0], np.float32), 20_000
    logits = jnp.broadcast_to(jnp.log(chances), (1, count, 6))
    draws = np.zeros((1, count), np.int32), np.full((1, count), -np.inf, np.float32)
    for first in (0, 3):
        draws = _redrawn(*draws, logits[..., first : first + 3], first, jax.random.key(0), 0)
    found = np.bincount(draws[0][0], minlength=6) / count
    np.testing.assert_allclose(found, chances, rtol=0.1)
