"""The quantizers' bytes and errors, against ggml and the gguf package."""

import gguf
import ml_dtypes
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from q7x2.quants.quantizers import encode
from q7x2.quants.quantizers.catalog import QUANTIZERS
from tests.support import ggml

LEGACY = ["Q4_0", "Q4_1", "Q5_0", "Q5_1"]
SEARCHED = [name for name in QUANTIZERS if name.startswith("IQ") or name.endswith("_K")]
COLUMNS = 1536


@pytest.fixture(scope="module")
def real():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    names = ["1.mlp.down_proj", "9.self_attn.q_proj", "17.mlp.up_proj", "28.self_attn.v_proj"]
    with safe_open(path, "numpy") as file:
        parts = [file.get_tensor(f"model.layers.{name}.weight").ravel() for name in names]
    return np.concatenate([part[: 6 * COLUMNS] for part in parts]).reshape(-1, COLUMNS).astype("f4")


def importance_of(kind):
    if kind == "none":
        return None
    importance = np.random.default_rng(0).lognormal(size=COLUMNS).astype(np.float32)
    importance[::97] *= 50
    return importance


def squared_errors(x, format, importance):
    """Ours and ggml's, both decoded by ggml."""
    return [
        (x.astype(float) - ggml.dequantize(quantizer(x, format, importance), format)) ** 2
        for quantizer in (encode, ggml.quantize)
    ]


@pytest.mark.parametrize(
    "format", [*LEGACY, "Q8_0", "TQ1_0", "TQ2_0", "MXFP4", "F16", "BF16", "F32"]
)
def test_rules_give_the_bytes_of_the_gguf_package(format, real):
    rng = np.random.default_rng(0)
    ties = rng.integers(-32, 33, (24, COLUMNS)) / 64
    edges = np.array([0.0, 1.5, -1.5])[:, None] * np.ones(COLUMNS)
    x = np.vstack([real, ties, edges, rng.normal(size=(300, COLUMNS))]).astype(np.float32)
    expected = gguf.quants.quantize(x, gguf.GGMLQuantizationType[format])
    np.testing.assert_array_equal(encode(x, format), expected.view(np.uint8))


@pytest.mark.parametrize("format", ["Q1_0", "Q2_0", "NVFP4", "MXFP4"])
def test_rules_give_the_values_of_ggml(format, real):
    ours, theirs = squared_errors(real, format, None)
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("format", "kind"),
    [(format, "varied") for format in LEGACY + SEARCHED]
    + [(format, "none") for format in SEARCHED if format not in ggml.NEEDS_IMPORTANCE],
)
@pytest.mark.slow
def test_searches_match_ggml(format, kind, real):
    importance = importance_of(kind)
    ours, theirs = squared_errors(real, format, importance)
    for w in (
        1 if importance is None else importance,
        ggml.error_weights(real, format, importance),
    ):
        assert (w * ours).sum() <= 1.01 * (w * theirs).sum()


@pytest.mark.parametrize("format", LEGACY + SEARCHED)
def test_searches_match_ggml_under_massive_activations(format, real):
    importance = importance_of("varied")
    importance[5::256] = 1e7
    ours, theirs = squared_errors(real, format, importance)
    assert (importance * ours).sum() <= 1.01 * (importance * theirs).sum()


@pytest.mark.parametrize("format", ggml.NEEDS_IMPORTANCE)
def test_no_importance_is_even_importance(format, real):
    np.testing.assert_array_equal(encode(real, format), encode(real, format, np.ones(COLUMNS)))


@pytest.mark.parametrize("importance", [None, np.zeros(256), np.arange(256) // 128 * 1e30])
@pytest.mark.parametrize("format", QUANTIZERS)
def test_degenerate_blocks_are_valid(format, importance):
    noise = np.random.default_rng(0).uniform(-1, 1, 256)
    limit = QUANTIZERS[format].limit
    rows = [0 * noise, 1e-20 * noise, 1e-42 * noise, 0 * noise + 0.5, 0 * noise - 0.5]
    rows += [np.eye(256)[3], limit * noise, 0 * noise + limit, 0 * noise - limit]
    x = np.array(rows, np.float32)
    blocks = encode(x, format, importance)
    assert ggml.is_valid(blocks, format)
    values = ggml.dequantize(blocks, format)
    assert np.isfinite(values).all()
    assert np.abs(values[:3]).max() < 1e-19
    np.testing.assert_array_equal(np.sign(values[3:5]), np.sign(x[3:5]))
    if "index" not in QUANTIZERS[format].format.fields:  # a grid has few constant points
        np.testing.assert_allclose(values[3:5], x[3:5], rtol=0.15)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float64])
def test_stored_type_does_not_matter(dtype, real):
    x = real.astype(dtype)
    np.testing.assert_array_equal(encode(x, "Q4_K"), encode(x.astype(np.float32), "Q4_K"))
