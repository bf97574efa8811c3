import warnings

import gguf
import ml_dtypes
import numpy as np
import pytest

import q7x2
from q7x2.quants.quantizers import encode
from q7x2.quants.quantizers.grids import encode_on_grid, is_on_grid
from tests.support.calibration import write_prose
from tests.support.families import bound, rewritten


def on_grid(shape, seed=0):
    """Levels, and their weights after bfloat16. Some blocks are clipped, some use few levels."""
    random = np.random.default_rng(seed)
    blocks = random.standard_normal((np.prod(shape) // 32, 32))
    levels = np.clip(np.round(blocks * random.uniform(1, 4, (len(blocks), 1))), -8, 7)
    scales = random.lognormal(-4, 0.7, (len(blocks), 1))
    weights = (levels * scales).astype(ml_dtypes.bfloat16)
    return levels.reshape(shape), weights.reshape(shape)


def levels_of(blocks):
    """By the `gguf` package, with every scale set to one."""
    blocks = blocks.reshape(-1, 18).copy()
    blocks[:, :2] = np.float16([1]).view(np.uint8)
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0).ravel()


def test_the_trained_codes_come_back_where_ordinary_rounding_loses_them():
    levels, weights = on_grid((600, 512))
    assert is_on_grid(weights)
    assert (levels_of(encode_on_grid(weights)) == levels.ravel()).mean() >= 0.999
    assert (levels_of(encode(weights, "Q4_0")) == levels.ravel()).mean() < 0.6


def test_negative_scales_and_blocks_off_the_grid():
    _, weights = on_grid((64, 64))
    weights[::2], weights[1] = -weights[::2], 0
    weights[3] = np.random.default_rng(1).standard_normal(64)
    blocks = encode_on_grid(weights)
    np.testing.assert_array_equal(blocks[3], encode(weights, "Q4_0")[3])
    found = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.Q4_0)
    np.testing.assert_allclose(*(np.delete(x, 3, 0).astype("f4") for x in (found, weights)), 2**-7)


def test_other_weights_are_on_no_grid():
    normal = np.random.default_rng(0).standard_normal((16, 256)).astype(ml_dtypes.bfloat16)
    for weights in (normal, np.sign(normal), 0 * normal, np.nan * normal):
        assert not is_on_grid(weights)


@pytest.fixture(scope="module")
def trained(tiny_llama, tmp_path_factory):
    def snapped(tensors):
        layers = {name: x for name, x in tensors.items() if name.endswith("_proj.weight")}
        return tensors | {name: on_grid(x.shape)[1].astype("f4") for name, x in layers.items()}

    return rewritten(tiny_llama, tmp_path_factory.mktemp("trained"), tensors=snapped)


@pytest.mark.parametrize("way", ["recipe", pytest.param("size", marks=pytest.mark.slow)])
def test_convert_keeps_the_grid_and_says_so(way, trained, tmp_path):
    options = {"quant": "Q4_0"}
    if way == "size":
        options = {"size": "6bpw", "calibrate": [write_prose(tmp_path)] * 4, "chunks": 2}
    with warnings.catch_warnings(record=True, action="always") as said:
        q7x2.convert(trained, path := tmp_path / "model.gguf", **options)
    assert any("written with their trained scales" in str(each.message) for each in said)
    old, new = bound(trained).tensors, bound(path).tensors
    for name in (name for name in old if name.startswith("blk.") and len(old[name].shape) == 2):
        assert new[name].format == "Q4_0"
        np.testing.assert_allclose(new[name].floats(), old[name].floats(), 2**-7)


def test_another_recipe_is_told_of_the_grid(trained):
    with warnings.catch_warnings(record=True, action="always") as said:
        q7x2.convert(trained, None, "Q5_0", dry_run=True)
    assert any("The recipe Q4_0 keeps them" in str(each.message) for each in said)
