"""The weights and products of `precision="fast"`."""

import jax
import numpy as np
import pytest

import q7x2
from q7x2 import xla
from q7x2.quants.fast import prepared
from q7x2.quants.formats import get_format
from q7x2.quants.formats.expanded import EXPANSIONS
from q7x2.quants.layout import stretch_of
from tests.support.blocks import expected_values, tame_blocks
from tests.support.numeric import relative_error

EVENLY_SPACED = ["Q4_0", "Q5_1", "Q1_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "TQ2_0"]


def weight(format, *shape):
    blocks = tame_blocks(format, *shape)
    return prepared(q7x2.QuantizedArray.from_bytes(blocks, format)), blocks


def rounded(x, format):
    """In steps with which the largest codes could just fill an int16, stretch by stretch."""
    declared = get_format(format)
    stretch, largest = stretch_of(declared), 2 ** (declared.fields["codes"].shape[1] - 1)
    parts = x.reshape(len(x), -1, stretch)
    steps = np.abs(parts).cumsum(-1)[..., -1:] * np.float32(1 / (32767 // largest - stretch // 2))
    return (np.round(parts / steps) * steps).reshape(x.shape)


@pytest.mark.parametrize("format", [*EXPANSIONS, *EVENLY_SPACED])
def test_a_prepared_weight_has_the_same_values_and_products(format):
    w, blocks = weight(format, 64, 512)
    dense = expected_values(blocks, format)
    np.testing.assert_array_equal(q7x2.dequantize(w), dense)
    assert w.nbytes <= 1.4 * blocks.nbytes
    x = np.random.default_rng(0).standard_normal((3, 512), np.float32)
    seen = rounded(x, w.format) if w._is_narrow else x
    assert relative_error(q7x2.linear(x, w), seen @ dense.T) < 1e-5


@pytest.mark.parametrize("format", ["Q4_0", "Q5_0", "Q2_0", "Q4_K", "Q6_K"])
@pytest.mark.parametrize("columns", [768, 3328])
def test_one_row_gives_what_it_gives_among_several(format, columns):
    w, _ = weight(format, 3, 40, columns)
    x = np.random.default_rng(0).standard_normal((2, columns), np.float32)
    assert relative_error(q7x2.linear(x[:1], w[1]), q7x2.linear(x, w[1])[:1]) < 1e-5


@pytest.mark.parametrize(
    ("format", "codes"), [("Q4_0", slice(2, None)), ("Q5_0", slice(2, None)), ("Q6_K", slice(192))]
)
def test_the_largest_sums_do_not_overflow(format, codes):
    size = get_format(format).block_size
    blocks = tame_blocks(format, 2, size)
    blocks[0, codes], blocks[1, codes] = 0, 255
    w = prepared(q7x2.QuantizedArray.from_bytes(blocks, format))
    dense = expected_values(blocks, format)
    spread = np.random.default_rng(0).uniform(1, 2, (15, size))
    positive = np.vstack([spread, 1e-9 + np.eye(1, size)]).astype(np.float32)
    for x in (positive, -positive):
        seen = rounded(x, format) if w._is_narrow else x
        assert relative_error(q7x2.linear(x, w), seen @ dense.T) < 1e-5


@pytest.mark.parametrize("format", ["Q4_0", "Q5_0", "Q6_K"])
def test_rounding_costs_less_than_8_bits_with_a_scale_for_every_32(format):
    w, blocks = weight(format, 64, 512)
    x = np.random.default_rng(0).standard_normal((16, 512), np.float32)
    parts, dense = x.reshape(16, -1, 32), expected_values(blocks, format)
    steps = np.abs(parts).max(-1, keepdims=True) / 127
    coarse = (np.round(parts / steps) * steps).reshape(x.shape) @ dense.T
    assert relative_error(q7x2.linear(x, w), x @ dense.T) < relative_error(coarse, x @ dense.T)


def test_zeros_give_zeros_and_a_nan_stays_in_its_row():
    w, _ = weight("Q4_K", 64, 512)
    x = np.zeros((3, 512), np.float32)
    x[1, 7] = np.nan
    y = np.asarray(q7x2.linear(x, w))
    assert np.isnan(y[1]).all()
    assert not y[[0, 2]].any()


def test_rounding_does_not_hide_the_gradient():
    w, blocks = weight("Q4_K", 64, 512)
    gradient = jax.grad(lambda x: q7x2.linear(x, w).sum())(np.ones(512, np.float32))
    assert relative_error(gradient, expected_values(blocks, "Q4_K").sum(0)) < 1e-2


@pytest.mark.parametrize(("has_bfloat16", "rows"), [(True, 40), (False, 48)])
def test_many_rows_take_bfloat16_only_where_the_cpu_has_it(has_bfloat16, rows, monkeypatch):
    monkeypatch.setattr(xla, "has_bfloat16", lambda: has_bfloat16)
    w, blocks = weight("Q4_0", 3, rows, 96)  # each case has its own shape, and so its own trace
    dense, chosen = expected_values(blocks, "Q4_0"), np.arange(42).reshape(21, 2) % 3
    x = np.random.default_rng(0).standard_normal((21, 96), np.float32)
    left, right = (a.astype("bfloat16").astype("f4") if has_bfloat16 else a for a in (x, dense))
    assert relative_error(q7x2.linear(x, w[1]), left @ right[1].T) < 1e-5
    expected = np.einsum("tk,tenk->ten", left, right[chosen])
    assert relative_error(q7x2.expert_linear(x, w, chosen), expected) < 1e-5
