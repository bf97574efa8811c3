"""Error feedback lowers a layer's output error, in blocks that ggml reads."""

import numpy as np
import pytest

from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.quants.quantizers import encode
from q7x2.quants.quantizers.feedback import (
    FEEDBACK_FORMATS,
    encode_factored,
    factor,
    grouping,
)
from tests.support import ggml
from tests.support.marks import slow_but_for

K = 512
_rng = np.random.default_rng(0)
# Inputs with a decaying spectrum, and channels of unequal strength.
MIXING = (
    _rng.normal(size=(K, K)) / np.sqrt(np.arange(1, K + 1))[:, None] * _rng.lognormal(0, 0.5, K)
)
SEEN, HELD_OUT = (_rng.normal(size=(2, 4096, K)) @ MIXING).astype(np.float32)
HESSIAN = SEEN.T @ SEEN
WEIGHTS = (0.05 * _rng.normal(size=(24, K))).astype(np.float32)


def encode_with_feedback(matrix, format, hessian, shrinkage, name="the array"):
    factored = factor(hessian, format, shrinkage, name=name)
    return encode_factored(matrix, format, factored, name=name).blocks


def output_error(blocks, format):
    return np.square(HELD_OUT @ (WEIGHTS - ggml.dequantize(blocks, format)).T).sum()


@pytest.mark.parametrize("format", slow_but_for(["Q4_0", "Q4_K"], FEEDBACK_FORMATS))
def test_feedback_lowers_held_out_error(format):
    result = encode_factored(WEIGHTS, format, factor(HESSIAN, format, 0.05))
    assert ggml.is_valid(result.blocks, format)
    np.testing.assert_allclose(result.values, ggml.dequantize(result.blocks, format), atol=1e-7)
    rounded = encode(WEIGHTS, format, np.diag(HESSIAN))
    assert output_error(result.blocks, format) < 0.7 * output_error(rounded, format)


@pytest.mark.parametrize(
    "hessian",
    [
        np.zeros((K, K)),
        np.ones((K, K)),
        SEEN[:3].T @ SEEN[:3],
        HESSIAN * np.outer(*[np.arange(K) % 3 == 0] * 2),
        np.eye(K) - 0.5,
        1e-30 * HESSIAN,
    ],
    ids=["zero", "constant", "three tokens", "dead channels", "indefinite", "tiny"],
)
@pytest.mark.parametrize("format", ["Q4_0", "Q4_K", "IQ3_S"])
@pytest.mark.slow
def test_singular_hessians_leave_the_weights_close(format, hessian):
    blocks = encode_with_feedback(WEIGHTS, format, hessian, 0.0)
    assert ggml.is_valid(blocks, format)
    assert np.square(WEIGHTS - ggml.dequantize(blocks, format)).mean() < 0.25 * WEIGHTS.var()


def test_full_shrinkage_ignores_correlations():
    np.testing.assert_array_equal(
        encode_with_feedback(WEIGHTS, "Q4_0", HESSIAN, 1.0),
        encode_with_feedback(WEIGHTS, "Q4_0", np.diag(np.diag(HESSIAN)), 0.1),
    )


def test_one_factor_serves_many_rows_and_formats():
    assert grouping("Q4_0") == grouping("IQ4_NL") != grouping("Q4_K")
    shared = factor(HESSIAN, "IQ4_NL", 0.1)
    many = encode_factored(np.tile(WEIGHTS, (25, 1, 1)), "Q4_0", shared).blocks
    assert many.shape == (25, 24, K // 32 * 18)
    once = output_error(encode_with_feedback(WEIGHTS, "Q4_0", HESSIAN, 0.1), "Q4_0")
    assert [output_error(many[i], "Q4_0") for i in (0, 11, 24)] == pytest.approx([once] * 3, 0.01)
    with pytest.raises(ArgumentError, match="another factor"):
        encode_factored(WEIGHTS, "Q4_K", shared)


@pytest.mark.parametrize(
    ("matrix", "hessian", "shrinkage", "message"),
    [
        (WEIGHTS * np.nan, HESSIAN, 0.1, "ffn_up: it holds NaN"),
        (WEIGHTS, HESSIAN * np.nan, 0.1, "NaN.*Hessian of ffn_up"),
        (WEIGHTS, HESSIAN[:32], 0.1, "square"),
        (WEIGHTS[:, :256], HESSIAN, 0.1, "512 columns"),
        (WEIGHTS, HESSIAN, 1.5, "from 0 to 1"),
    ],
)
def test_refusals(matrix, hessian, shrinkage, message):
    with pytest.raises(ArgumentError, match=message):
        encode_with_feedback(matrix, "Q4_0", hessian, shrinkage, name="ffn_up")


def test_formats_without_feedback():
    with pytest.raises(UnsupportedError, match="no error feedback"):
        encode_with_feedback(WEIGHTS, "MXFP4", HESSIAN, 0.1)
