import json

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import q7x2
from tests.support import packed
from tests.support.numeric import random_tokens, relative_error
from tests.support.packed import awq, compressed, fp8, gptq, integers, mlx, write, write_module
from tests.support.tiny import reference_logits, write_tiny_model


def floats(**weights):
    return compressed("float-quantized", num_bits=8, type="float", **weights)


def int8(**weights):
    return compressed("int-quantized", num_bits=8, type="int", **weights)


# A scheme, its format, and a shape if it is not the usual one.
MODULES = {
    "gpt-oss": (packed.BLOCKS, "MXFP4", (3, 32, 256)),
    "mlx-mxfp4": (mlx(4, 32, "mxfp4"), "MXFP4", (3, 32, 256)),
    "mlx-nvfp4": (mlx(4, 16, "nvfp4"), "NVFP4"),
    "mlx-mxfp8": (mlx(8, 32, "mxfp8"), "FP8_G32_E8M0"),
    "mlx2": (mlx(2, 32, dtype="float16"), "MLX2_G32_F16"),
    "mlx3": (mlx(3, 64), "MLX3_G64_BF16", (3, 32, 256)),
    "mlx4": (mlx(4, 64), "MLX4_G64_BF16"),
    "mlx5": (mlx(5, 128, dtype="float32"), "MLX5_G128_F32"),
    "mlx6": (mlx(6, 32), "MLX6_G32_BF16"),
    "mlx8": (mlx(8, 64), "MLX8_G64_BF16"),
    "ct-mxfp4": (packed.COMPRESSED_MXFP4, "MXFP4"),
    "ct-nvfp4": (packed.COMPRESSED_NVFP4, "NVFP4"),
    "ct-int4": (integers(4, 128), "INT4_G128_BF16"),
    "ct-int4-zeros": (integers(4, 32, symmetric=False), "UINT4_G32_BF16", (20, 256)),
    "ct-int8-rows": (integers(8), "INT8_G128_BF16"),
    "ct-w8a8": (int8(strategy="channel"), "INT8_G128_BF16"),
    "ct-w8a8-tensor": (int8(strategy="tensor"), "INT8_G128_BF16"),
    "ct-w8a8-zeros": (int8(strategy="group", group_size=32, symmetric=False), "UINT8_G32_BF16"),
    "ct-fp8-tensor": (floats(strategy="tensor"), "FP8"),
    "ct-fp8-rows": (floats(strategy="channel"), "FP8"),
    "ct-fp8-blocks": (floats(strategy="block", block_structure=[16, 64]), "FP8_G64_BF16"),
    "modelopt-nvfp4": (packed.MODELOPT_FP4, "NVFP4"),
    "modelopt-nvfp4-narrow": (packed.MODELOPT_FP4, "FP4_G16_E4M3", (32, 96)),
    "modelopt-fp8": (packed.MODELOPT_FP8, "FP8"),
    "fp8-partial": (fp8(128, 128), "FP8_G64_F32", (136, 192)),
    "fp8-exponents": (fp8(16, 32, exponents=True), "FP8_G32_E8M0"),
    "gptq2": (gptq(2, 16), "GPTQ2_G16_F16"),
    "gptq3-act-order": (gptq(3, 64, shuffled=True), "GPTQ3_G64_F16"),
    "gptq4-partial-act-order": (gptq(4, 128, shuffled=True), "GPTQ4_G64_F16", (32, 192)),
    "gptq4-v2": (gptq(4, 128, version=2), "UINT4_G128_F16"),
    "gptq8-one-group": (gptq(8, -1), "GPTQ8_G128_F16"),
    "awq": (awq(128), "AWQ4_G128_F16"),
}


def values_of(folder, name="m.weight"):
    return q7x2.dequantize(q7x2.open_checkpoint(folder)[name])


@pytest.mark.parametrize("case", MODULES)
def test_a_module_has_its_makers_values_and_stays_packed(case, tmp_path):
    scheme, format, *shape = MODULES[case]
    stored, expected = write_module(tmp_path, scheme, *shape)
    checkpoint = q7x2.open_checkpoint(tmp_path)
    assert list(checkpoint) == ["m.weight"]
    lazy, w = checkpoint.tensors["m.weight"], checkpoint["m.weight"]
    assert sorted(lazy.sources) == sorted(stored)
    assert (lazy.format, lazy.shape) == (w.format, w.shape) == (format, expected.shape)
    assert w.nbytes <= 1.15 * sum(tensor.nbytes for tensor in stored.values())
    assert relative_error(q7x2.dequantize(w), expected) < 2e-7
    x = np.random.default_rng(0).normal(size=(1, w.shape[-1])).astype(np.float32)
    assert relative_error(q7x2.linear(x, w), x.astype(float) @ expected.mT) < 1e-5


def test_stored_names_work_without_being_listed(tmp_path):
    stored, expected = write_module(tmp_path, awq(128))
    checkpoint = q7x2.open_checkpoint(tmp_path)
    assert len(checkpoint) == 1
    assert "m.scales" in checkpoint
    np.testing.assert_array_equal(checkpoint["m.scales"], stored["m.scales"].numpy())
    np.testing.assert_array_equal(q7x2.dequantize(checkpoint["m.qweight"]), expected)


def test_mlx_overrides_replace_the_models_settings(tmp_path):
    w = torch.randn(32, 256)
    (first, a), (second, b) = mlx(4, 32, "mxfp4").pack(w), mlx(8, 64).pack(w)
    tensors = {f"a{k}": v for k, v in first.items()} | {f"b{k}": v for k, v in second.items()}
    overrides = {"b": {"bits": 8, "group_size": 64}, "c": False}
    config = {"quantization": mlx(4, 32, "mxfp4").config["quantization"] | overrides}
    write(tmp_path, tensors | {"b.bias": w[:, 0], "c.weight": w}, config)
    assert set(q7x2.open_checkpoint(tmp_path)) == {"a.weight", "b.weight", "b.bias", "c.weight"}
    for name, expected in (("a", a), ("b", b), ("c", w)):
        assert relative_error(values_of(tmp_path, f"{name}.weight"), expected) < 2e-7


def side_file(folder):
    layers = {"a": {"quant_algo": "NVFP4", "group_size": 16}, "b": {"quant_algo": "FP8"}}
    settings = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return packed.MODELOPT_FP4, packed.MODELOPT_FP8, {}


def groups_of_equal_shapes(folder):
    schemes = integers(4), integers(8)
    own = [scheme.config["quantization_config"] for scheme in schemes]
    groups = {f"group_{i}": one["config_groups"]["group_0"] for i, one in enumerate(own)}
    return *schemes, {"quantization_config": own[0] | {"config_groups": groups}}


def dynamic_gptq(folder):
    settings = gptq(2, 16).config["quantization_config"] | {"dynamic": {"+:b": {"bits": 8}}}
    (folder / "quantize_config.json").write_text(json.dumps(settings))
    return gptq(2, 16), gptq(8, 128), {}


@pytest.mark.parametrize("describe", [side_file, groups_of_equal_shapes, dynamic_gptq])
def test_mixed_checkpoints(describe, tmp_path):
    *schemes, config = describe(tmp_path)
    modules = {name: s.pack(torch.randn(32, 256)) for name, s in zip("ab", schemes, strict=True)}
    tensors = {name + k: v for name, (stored, _) in modules.items() for k, v in stored.items()}
    write(tmp_path, tensors, config)
    for name, (_, expected) in modules.items():
        assert relative_error(values_of(tmp_path, f"{name}.weight"), expected) < 2e-7


def test_negative_nvfp4_scales_keep_their_sign(tmp_path):
    stored, expected = write_module(tmp_path, packed.MODELOPT_FP4)
    write(tmp_path, stored | {"m.weight_scale": (-stored["m.weight_scale"].float()).to(packed.FP8)})
    assert relative_error(values_of(tmp_path), -expected) < 2e-7


@pytest.mark.parametrize(
    "case", ["gpt-oss", "mlx4", "ct-nvfp4", "ct-int4-zeros", "modelopt-nvfp4", "fp8-partial", "awq"]
)
def test_each_missing_or_misshapen_companion_is_named(case, tmp_path):
    scheme, _, *shape = MODULES[case]
    stored, _ = write_module(tmp_path / "whole", scheme, *shape)
    _, *companions = q7x2.open_checkpoint(tmp_path / "whole").tensors["m.weight"].sources
    for name in (name for name in companions if "input" not in name):
        without = {key: tensor for key, tensor in stored.items() if key != name}
        misshapen = stored | {name: torch.zeros(7, 7).to(stored[name].dtype)}
        for fault, tensors in (("missing", without), ("misshapen", misshapen)):
            checkpoint = q7x2.open_checkpoint(write(tmp_path / fault, tensors, scheme.config))
            assert list(checkpoint) == ["m.weight"]
            with pytest.raises(q7x2.SourceError, match=name):
                checkpoint["m.weight"]


@pytest.mark.parametrize(
    ("scheme", "change", "error", "message"),
    [
        (awq(), {"version": "gemv"}, q7x2.UnsupportedError, "gemv"),
        (awq(), {"quant_method": "hqq"}, q7x2.UnsupportedError, "hqq"),
        (gptq(), {"checkpoint_format": "marlin"}, q7x2.UnsupportedError, "marlin"),
        (gptq(), {"bits": 16}, q7x2.UnsupportedError, "16-bit"),
        (gptq(), {"bits": "four"}, q7x2.SourceError, "'bits'"),
        (gptq(shuffled=True), {"desc_act": False}, q7x2.SourceError, "desc_act"),
        (fp8(16, 32), {"weight_block_size": [0, 32]}, q7x2.SourceError, "weight_block_size"),
        (packed.MODELOPT_FP4, {"quant_algo": "NVFP4_AWQ"}, q7x2.UnsupportedError, "NVFP4_AWQ"),
        (integers(4, 32), {"transform_config": {"a": 1}}, q7x2.UnsupportedError, "rotations"),
    ],
)
def test_other_schemes_open_but_are_refused(scheme, change, error, message, tmp_path):
    config = {"quantization_config": scheme.config["quantization_config"] | change}
    write_module(tmp_path, scheme._replace(config=config))
    checkpoint = q7x2.open_checkpoint(tmp_path)
    with pytest.raises(error, match=message):
        checkpoint["m.weight"]


def test_load_says_what_is_wrong_with_a_module(tiny_llama, tmp_path):
    def without_zeros(w):
        stored, values = gptq().pack(w)
        return {key: part for key, part in stored.items() if key != ".qzeros"}, values

    folder, _ = packed.write_model(tiny_llama, tmp_path / "a", gptq()._replace(pack=without_zeros))
    with pytest.raises(q7x2.SourceError, match=r"lacks its companion '.*q_proj.qzeros'"):
        q7x2.load(folder)
    unknown = gptq()._replace(config={"quantization_config": {"quant_method": "aqlm"}})
    with pytest.raises(q7x2.UnsupportedError, match="aqlm"):
        q7x2.load(packed.write_model(tiny_llama, tmp_path / "b", unknown)[0])


@pytest.fixture(scope="module")
def tiny_mixtral(tmp_path_factory):
    settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
    return write_tiny_model(tmp_path_factory.mktemp("mixtral"), "mixtral", **settings)


@pytest.fixture(scope="module")
def tiny_gpt_oss(tmp_path_factory):
    settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    return write_tiny_model(tmp_path_factory.mktemp("gpt-oss"), "gpt_oss", **settings)


@pytest.mark.parametrize(
    ("source", "scheme", "also"),
    [
        pytest.param("tiny_gpt_oss", packed.BLOCKS, (), id="mxfp4"),
        pytest.param("tiny_llama", mlx(3, 32), ("embed_tokens", "lm_head"), id="mlx"),
        pytest.param("tiny_llama", fp8(24, 64), (), id="fp8"),
        pytest.param("tiny_llama", awq(), (), id="awq"),
        pytest.param("tiny_llama", integers(4, 32), (), id="compressed-tensors"),
        pytest.param("tiny_mixtral", packed.MODELOPT_FP4, (), id="nvfp4"),
        pytest.param("tiny_mixtral", gptq(shuffled=True), (), id="gptq-act-order"),
    ],
)
@pytest.mark.slow
def test_whole_models_agree_with_transformers(source, scheme, also, request, tmp_path):
    folder, twin = packed.write_model(request.getfixturevalue(source), tmp_path, scheme, also)
    model, tokens = q7x2.load(folder), random_tokens(1, 12)
    assert relative_error(q7x2.forward(model, tokens), reference_logits(twin, tokens)) < 1e-4
    assert model.nbytes <= 1.15 * (folder / "model.safetensors").stat().st_size


@pytest.mark.slow
def test_a_swiglu_layer_runs_from_mxfp4_tensors_through_a_paged_bfloat16_cache(tmp_path):
    names = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    tensors = {f"{name}_norm.weight": torch.ones(32) for name in ("attn", "ffn")}
    for name in names:
        tensors[f"{name}_blocks"] = torch.full((32, 1, 16), 0x22, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((32, 1), 127, dtype=torch.uint8)
    spec = q7x2.LayerSpec(32, q7x2.Attention(1, 1, 32, q7x2.Rope(32)), q7x2.Dense(32))
    layer = q7x2.Layer.from_arrays(spec, q7x2.open_checkpoint(write(tmp_path, tensors)))
    cache = q7x2.init_cache(layer, max_tokens=4, page_size=2, dtype="bfloat16")
    for _ in range(3):  # the third token lies on a second page
        output, cache = q7x2.run_layer(layer, jnp.ones((1, 1, 32), jnp.bfloat16), cache)
        np.testing.assert_array_equal(output, jnp.full((1, 1, 32), 33_793, jnp.bfloat16))


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_v1_with_zero_points_of_0(bits, tmp_path):
    """GPTQModel subtracts the ones from whole words, and from 3-bit codes one by one."""
    zeros = np.random.default_rng(0).integers(0, 1 << bits, (2, 32))
    zeros[:, ::3] = 0
    stored = packed.words((zeros - 1) % 8, 3)
    if bits != 3:
        stored = packed.words(zeros, bits) - packed.words(np.ones_like(zeros), bits)
    tensors = {
        "m.qweight": packed.words(np.ones((32, 64)), bits).T,
        "m.scales": torch.ones(2, 32, dtype=torch.float16),
        "m.qzeros": stored,
    }
    packed.write(tmp_path, tensors, gptq(bits).config)
    values = q7x2.dequantize(q7x2.open_checkpoint(tmp_path)["m.weight"])
    np.testing.assert_array_equal(values, 1 - zeros.T.repeat(32, 1))
