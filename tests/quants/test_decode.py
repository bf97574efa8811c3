import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import q7x2
from q7x2.quants.formats import GGUF_FORMATS
from tests.support import ggml
from tests.support.blocks import BLOCK_FORMATS, LEVELS, NUMPY_TYPES, expected_values, random_blocks

pytestmark = pytest.mark.optimized
FORMATS = [*BLOCK_FORMATS, "F32", "F16", "BF16", *NUMPY_TYPES]


def assert_exact(found, expected):
    """But for non-finite and subnormal values, which XLA may not keep."""
    is_normal = np.isfinite(expected) & ((np.abs(expected) >= 2.0**-126) | (expected == 0))
    assert found.dtype == np.float32
    assert is_normal.mean() > 0.4
    np.testing.assert_array_equal(np.asarray(found)[is_normal], expected[is_normal])


@pytest.mark.parametrize("format", FORMATS)
def test_random_bytes_decode_exactly_and_survive_packing(format):
    blocks = random_blocks(format, 2, 64, 512)
    expected = expected_values(blocks, format)
    assert_exact(q7x2.quants.decode(blocks, format.lower()), expected)

    w = q7x2.QuantizedArray.from_bytes(blocks, format)
    assert (w.shape, w.format) == ((2, 64, 512), format)
    assert blocks.nbytes <= w.nbytes <= 1.04 * blocks.nbytes
    assert_exact(q7x2.dequantize(w), expected)
    np.testing.assert_array_equal(w.to_bytes(), blocks)


@pytest.mark.parametrize("format", LEVELS)
def test_the_expected_values_are_ggmls_where_the_gguf_package_has_none(format):
    blocks = random_blocks(format, 2, 64, 512)
    np.testing.assert_array_equal(expected_values(blocks, format), ggml.dequantize(blocks, format))


@pytest.mark.parametrize("format", GGUF_FORMATS.values(), ids=GGUF_FORMATS)
def test_fields_cover_each_bit_of_a_block_once(format):
    bits = np.concatenate([table.ravel() for table in format.fields.values()])
    assert sorted(bits) == list(range(8 * format.block_bytes))


@pytest.mark.parametrize("format", ["Q4_0", "Q5_K", "IQ2_XS", "TQ1_0"])
def test_decoding_composes_with_vmap_and_scan_and_calls_no_host(format):
    blocks = random_blocks(format, 3, 2, 256)

    def both(blocks):
        mapped = jax.vmap(lambda row: q7x2.quants.decode(row, format))(blocks)
        packed = q7x2.QuantizedArray.from_bytes(blocks, format)
        return mapped, jax.lax.scan(lambda _, w: (None, q7x2.dequantize(w)), None, packed)[1]

    for found in jax.jit(both)(blocks):
        assert_exact(found, expected_values(blocks, format))
    assert "callback" not in jax.jit(both).lower(blocks).as_text()


def test_the_output_is_the_exact_value_rounded_once():
    blocks = random_blocks("Q4_K", 4, 256) & 0x3F
    found = q7x2.quants.decode(blocks, "Q4_K", dtype="bfloat16")
    np.testing.assert_array_equal(found, expected_values(blocks, "Q4_K").astype(jnp.bfloat16))


def test_every_f8_e4m3_byte_decodes_as_in_ml_dtypes():
    codes = np.arange(256, dtype=np.uint8)
    expected, found = expected_values(codes, "F8_E4M3"), q7x2.quants.decode(codes, "F8_E4M3")
    np.testing.assert_array_equal(found, expected)  # NaNs too
    assert np.signbit(found)[[0, 128]].tolist() == [False, True]


def test_mxfp4s_subnormal_scales_still_give_normal_results():
    blocks = np.array([[exponent] + [0x77] * 16 for exponent in (0, 1, 2)], np.uint8)
    assert q7x2.quants.decode(blocks, "MXFP4")[:, 0].tolist() == [
        6 * 2.0**e for e in (-127, -126, -125)
    ]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False))
def test_64_bit_types_round_as_numpy_does(integer, real):
    for format, value in [("I64", np.int64([integer])), ("F64", np.float64([real]))]:
        expected = expected_values(value.view(np.uint8), format)
        found = q7x2.quants.decode(value.view(np.uint8), format)
        np.testing.assert_allclose(found, expected, rtol=0, atol=2.0**-126)


def test_integers_decode_exactly_to_an_integer_dtype():
    values = np.int32([2**31 - 1, -(2**24) - 1])
    np.testing.assert_array_equal(q7x2.quants.decode(values.view(np.uint8), "I32", "int32"), values)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(19, np.uint8), "Q4_0"), "19 bytes.*18 bytes"),
        ((np.zeros(18, np.float32), "Q4_0"), "uint8.*float32"),
        ((np.zeros(18, np.uint8), "Q4_9"), "Q4_9"),
        ((np.zeros(18, np.uint8), "Q4_0", "float33"), "float33"),
        ((np.zeros(18, np.uint8), "Q4_0", "float64"), "jax_enable_x64"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(q7x2.Error, match=message):
        q7x2.quants.decode(*arguments)


def test_an_array_is_a_small_pytree_with_a_short_repr():
    blocks = random_blocks("Q4_0", 3, 5, 64)
    w = q7x2.QuantizedArray.from_bytes(blocks, "Q4_0")
    assert repr(w) == "QuantizedArray(Q4_0, shape=(3, 5, 64), 4.5 bits/weight)"
    assert repr(jax.tree.map(lambda leaf: "anything", w)) == "QuantizedArray(Q4_0)"
    np.testing.assert_array_equal(jax.jit(lambda w: w[1])(w).to_bytes(), blocks[1])
    vector = q7x2.QuantizedArray.from_bytes(blocks[0, 0], "Q4_0")
    assert vector.shape == (64,)
    np.testing.assert_array_equal(vector.to_bytes(), blocks[0, 0])
