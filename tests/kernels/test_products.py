"""The products' kernels in Pallas's interpreters, against the `gguf` package and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import q7x2
from q7x2.quants import format as formats
from q7x2.quants.array import pack_blocks, take_columns, with_gain
from q7x2.quants.formats import get_format
from tests.support.blocks import BLOCK_FORMATS, SIZES, expected_values, tame_blocks
from tests.support.interpreters import take_branches_of

QUICK = "Q4_K", "MXFP4"
ROUNDING = 2**-8  # of a bfloat16


def activations(*shape):
    return jnp.asarray(np.random.default_rng(0).standard_normal(shape), jnp.bfloat16)


def assert_close(found, x, dense):
    """A scale, a weight and the result are each rounded once, and the errors add at random."""

    def product(x, dense):
        return np.einsum("...k,...nk->...n", np.float64(x), np.float64(dense))

    errors = np.float64(found) - product(x, dense)
    assert (np.abs(errors) < 3 * ROUNDING * product(abs(x), abs(dense))).all()
    assert np.mean(errors**2 / product(np.float64(x) ** 2, np.float64(dense) ** 2)) < ROUNDING**2


@pytest.mark.parametrize(
    "format", [pytest.param(f, marks=[] if f in QUICK else pytest.mark.slow) for f in BLOCK_FORMATS]
)
def test_every_format_on_shapes_that_fill_no_tile(format, platform, used):
    blocks = tame_blocks(format, 137, 5 * max(SIZES[format][0], 64))
    w = q7x2.QuantizedArray.from_bytes(blocks, format)
    x = activations(3, w.shape[1])
    assert_close(q7x2.linear(x, w), x, expected_values(blocks, format))
    is_left_to_xla = format == "TQ1_0" or (
        platform == "tpu" and format[:3] in ("IQ1", "IQ2", "IQ3")
    )
    assert used == ([] if is_left_to_xla else ["dense"])


@pytest.mark.parametrize("format", ["Q4_0", "Q6_K"])
def test_subnormal_scales(format, used):
    floats = np.random.default_rng(0).normal(0, 2e-5, (24, 256)).astype(np.float32)
    blocks = q7x2.quantize(floats, format).to_bytes()
    scales = blocks[:, :2] if format == "Q4_0" else blocks[:, -2:]
    assert (np.abs(scales.copy().view(np.float16)) < 2**-14).all()
    x, w = activations(2, 256), q7x2.QuantizedArray.from_bytes(blocks, format)
    assert_close(q7x2.linear(x, w), x, expected_values(blocks, format))
    assert used


def test_a_tpu_assembles_every_float16_exactly(monkeypatch):
    take_branches_of("tpu", monkeypatch)
    bits = np.arange(1 << 16, dtype=np.uint32)
    expected = bits.astype(np.uint16).view(np.float16).astype(np.float32)
    found = np.asarray(formats.half(jnp.asarray(bits)))
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(np.signbit(found), np.signbit(expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    "format", ["BF16", "MLX3_G64_BF16", "GPTQ4_G512_F16", "FP8_G128_F32", "FP4_G16_E4M3"]
)
def test_other_formats_with_a_gain_and_an_order_of_columns(format, used):
    random, found = np.random.default_rng(0), get_format(format)
    size = 1024 // found.block_size * found.block_bytes
    blocks = random.integers(0x38, 0x40, (40, size), np.uint8) | 128 * random.integers(
        0, 2, (40, size), np.uint8
    )
    w = with_gain(pack_blocks(blocks, found), random.uniform(1, 2, 40))
    w, x = take_columns(w, random.permutation(1024)), activations(130, 1024)
    assert_close(q7x2.linear(x, w), x, np.asarray(w))
    assert used


@pytest.mark.parametrize("tokens", [1, 21])
def test_experts_some_of_which_get_no_token(tokens, used):
    blocks = tame_blocks("Q4_0", 6, 40, 96)
    w, x = q7x2.QuantizedArray.from_bytes(blocks, "Q4_0"), activations(tokens, 96)
    chosen = np.random.default_rng(0).choice([1, 4, 4, 5], (tokens, 3))
    chosen[0, 1] = 6  # padding
    found, is_real = np.asarray(jax.jit(q7x2.expert_linear)(x, w, chosen)), chosen < 6
    rows = np.broadcast_to(x[:, None], (tokens, 3, 96))
    assert_close(found[is_real], rows[is_real], expected_values(blocks, "Q4_0")[chosen[is_real]])
    assert not found[0, 1].any()
    assert used == ["experts"]


def test_the_choice_of_a_kernel_passes_through_transformations():
    blocks = tame_blocks("Q4_0", 24, 64)
    w, dense = q7x2.QuantizedArray.from_bytes(blocks, "Q4_0"), expected_values(blocks, "Q4_0")
    x, y = activations(2, 3, 64), activations(2, 3, 24)
    found, pull_back = jax.vjp(jax.vmap(lambda x: q7x2.linear(x, w)), x)
    assert_close(found, x, dense)
    assert_close(*pull_back(y), y, dense.T)
    with jax.disable_jit():
        assert_close(q7x2.linear(x[0], w), x[0], dense)
