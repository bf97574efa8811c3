"""Shapes, tiles, tracing and refusals."""

import tracemalloc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.quants.array import dequantize
from q7x2.quants.quantizers import encode, quantize, tiles


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("format", ["Q4_0", "Q4_K"])
def test_experts_across_tiles_use_their_own_importance(format):
    x, importance = normal(3, 250, 768), np.exp(2 * normal(3, 768))
    alone = [encode(matrix, format, row) for matrix, row in zip(x, importance, strict=True)]
    np.testing.assert_array_equal(encode(x, format, importance), alone)


@pytest.mark.parametrize("shape", [(64,), (2, 3, 5, 32), (0, 32), (3, 0), (1, 9 * tiles.TILE)])
def test_shapes(shape):
    x = normal(*shape)
    blocks = encode(x, "q8_0")
    assert blocks.shape == (*shape[:-1], shape[-1] // 32 * 34)
    np.testing.assert_array_equal(blocks.ravel(), encode(x.reshape(-1, 32), "Q8_0").ravel())


@pytest.mark.parametrize("format", ["Q8_0", "F16"])
def test_strided_and_device_arrays(format):
    x = normal(64, 96).T
    expected = encode(x.copy(), format)
    np.testing.assert_array_equal(encode(x, format), expected)
    np.testing.assert_array_equal(encode(jnp.asarray(x), format), expected)


def test_a_mapped_tensor_is_never_converted_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1}, raising=False)
    x = np.memmap(tmp_path / "weights", ml_dtypes.bfloat16, "w+", shape=(8192, 1024))
    encode(x[:1], "Q4_0")
    tracemalloc.start()
    blocks = encode(x, "Q4_0")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak - blocks.nbytes < x.nbytes / 2


@pytest.mark.parametrize("format", ["Q8_0", "BF16"])
def test_quantize_under_jit_gives_the_same_bytes(format):
    x = normal(300, 256)
    traced = jax.jit(quantize, static_argnums=1)(x, format)
    np.testing.assert_array_equal(traced.to_bytes(), encode(x, format))


def test_quantize_searches_with_traced_importance():
    x, importance = normal(2, 8, 64), np.exp(2 * normal(2, 64))
    traced = jax.jit(lambda m: quantize(x, "Q4_0", m))(importance)
    errors = [
        (importance[:, None] * (x - np.asarray(dequantize(w))) ** 2).sum()
        for w in (traced, quantize(x, "Q4_0", importance))
    ]
    assert errors[0] == pytest.approx(errors[1], rel=1e-3)


def test_quantize_takes_a_packed_weight():
    w = quantize(normal(300, 256), "Q8_0")
    assert quantize(w, "q8_0") is w
    np.testing.assert_array_equal(quantize(w, "BF16").to_bytes(), encode(dequantize(w), "BF16"))


@pytest.mark.parametrize(
    ("format", "value", "message"),
    [
        ("Q4_0", np.nan, "NaN or infinite"),
        ("Q8_0", -np.inf, "NaN or infinite"),
        ("F32", np.inf, "NaN or infinite"),
        ("F16", 7e4, "reaches 65504"),
        ("BF16", 3.4e38, "reaches"),
        ("Q4_0", -6e5, "reaches"),
        ("Q4_K", 1e9, "reaches"),
        ("NVFP4", 3000, "reaches 2688"),
    ],
)
def test_bad_weights_name_the_tensor(format, value, message):
    x = np.zeros((1100, 256), np.float32)
    x[-1, -1] = value
    with pytest.raises(ArgumentError, match=f"blk.0.ffn_up.*{message}"):
        encode(x, format, name="blk.0.ffn_up")


@pytest.mark.parametrize(
    ("matrix", "importance"),
    [
        (np.ones((2, 576)), None),
        (np.float32(1), None),
        (np.ones((2, 256), complex), None),
        ([[1.0], [1.0, 2.0]], None),
        (np.ones((2, 256)), np.ones(128)),
        (np.ones((2, 256)), np.ones((2, 256))),
        (np.ones((2, 4, 256)), np.ones((3, 256))),
        (np.ones((2, 256)), -np.ones(256)),
        (np.ones((2, 256)), np.full(256, np.nan)),
        (np.ones((2, 256)), "imatrix.gguf"),
    ],
)
def test_bad_arguments_name_the_tensor(matrix, importance):
    with pytest.raises(ArgumentError, match=r"blk\.0\.ffn_up"):
        encode(matrix, "Q4_K", importance, name="blk.0.ffn_up")


@pytest.mark.parametrize("format", ["I32", "Q4_K_M"])
def test_formats_without_a_quantizer(format):
    with pytest.raises(UnsupportedError, match="Choose from"):
        encode(np.ones((2, 256)), format)
