import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import q7x2
from tests.support import packed
from tests.support.calibration import write_prose
from tests.support.families import rewritten, write_case
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import random_tokens, relative_error
from tests.support.packed import gptq, integers, mlx, write_model, write_module
from tests.support.tiny import reference_logits, write_tiny_model

TOKENS = random_tokens(1, 12)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    settings = {"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 64}
    return write_tiny_model(tmp_path_factory.mktemp("mixtral"), "mixtral", **settings)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("llama"), "llama", intermediate_size=64)


@pytest.mark.parametrize(
    ("scheme", "format"),
    [
        (packed.BLOCKS, "MXFP4"),
        (mlx(4, 16, "nvfp4"), "NVFP4"),
        (integers(4, 128), "Q4_0"),
        (gptq(4, 128, sym=True, version=2), "Q4_0"),
    ],
)
def test_exact_bytes_decode_to_the_same_values_in_gguf(scheme, format, tmp_path):
    _, expected = write_module(tmp_path, scheme)
    blocks = q7x2.open_checkpoint(tmp_path)["m.weight"].to_bytes()
    values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[format])
    np.testing.assert_array_equal(values, expected)


@pytest.mark.parametrize(
    "scheme",
    [
        pytest.param(gptq(4, 128, version=2), id="zero-points"),
        pytest.param(gptq(4, 128, sym=True, version=2, shuffled=True), id="act-order"),
        pytest.param(gptq(4, 128, sym=True, dtype=torch.float32), id="fine-scales"),
        pytest.param(mlx(4, 64), id="biases"),
        pytest.param(packed.MODELOPT_FP4, id="multiplier"),
    ],
)
def test_there_are_no_inexact_bytes(scheme, tmp_path):
    write_module(tmp_path, scheme)
    with pytest.raises(q7x2.UnsupportedError, match="no exact GGUF bytes"):
        q7x2.open_checkpoint(tmp_path)["m.weight"].to_bytes()


def test_bytes_are_always_gguf_blocks():
    with pytest.raises(q7x2.ArgumentError, match="no GGUF format"):
        q7x2.QuantizedArray.from_bytes(np.zeros((1, 18), np.uint8), "INT4_G32_F16")


@pytest.mark.filterwarnings("error::UserWarning:q7x2")
@pytest.mark.parametrize(
    ("source", "scheme", "recipe", "format", "also"),
    [
        ("llama", packed.BLOCKS, "COPY", "MXFP4", ()),
        ("llama", packed.MODELOPT_FP4, "COPY", "NVFP4", ()),
        ("mixtral", packed.COMPRESSED_NVFP4, "COPY", "NVFP4", ()),
        ("llama", gptq(sym=True), "Q4_0", "Q4_0", ("embed_tokens", "lm_head")),
    ],
)
@pytest.mark.slow
def test_converting_is_a_lossless_repack(source, scheme, recipe, format, also, request, tmp_path):
    folder, twin = write_model(request.getfixturevalue(source), tmp_path, scheme, also)
    path, expected = tmp_path / "out.gguf", reference_logits(twin, TOKENS)
    formats = q7x2.convert(folder, path, recipe).formats
    assert formats["blk.0.attn_q.weight"] == format
    assert set(formats.values()) == {format, "F32"}
    assert ("blk.1.attn_q.scale" in formats) == (format == "NVFP4")
    assert relative_error(q7x2.forward(q7x2.load(path), TOKENS), expected) < 1e-5
    # llama.cpp rounds the inputs of quantized products to 8 bits.
    assert relative_error(llama_cpp_logits(path, TOKENS), expected) < 5e-2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:q7x2")
@pytest.mark.parametrize(
    ("recipe", "flags", "most"),
    [("NVFP4", {}, 1e-5), (None, {}, 0.05), (None, {"rebalance": True}, 0.05)],
)
def test_calibrating_applies_an_nvfp4_multiplier_once(recipe, flags, most, llama, tmp_path):
    folder, twin = write_model(llama, tmp_path, packed.MODELOPT_FP4)
    pins = {"tensor_types": {"token_embd|^output": "F32"}}
    flags = flags | (pins if recipe else {"size": "1GB", "allow_requantize": True})
    path, prose = tmp_path / "out.gguf", write_prose(tmp_path)
    prose.write_text(prose.read_text() * 8)
    text = {"calibrate": prose, "text_only": True, "chunks": 4}
    q7x2.convert(folder, path, recipe, **text, **flags)
    found = q7x2.forward(q7x2.load(path), TOKENS)
    assert relative_error(found, reference_logits(twin, TOKENS)) < most


def test_a_conversion_that_is_no_repack_says_so(llama, tmp_path):
    folder, _ = write_model(llama, tmp_path / "zeros", gptq())
    with pytest.warns(UserWarning, match="written as F32"):
        q7x2.convert(folder, tmp_path / "out.gguf", "COPY", dry_run=True)
    with pytest.raises(q7x2.ArgumentError, match="not lossless"):
        q7x2.convert(folder, tmp_path / "out.gguf", "Q4_0", dry_run=True)
    with pytest.warns(UserWarning, match="not lossless.*rounded again"):
        q7x2.convert(folder, tmp_path / "out.gguf", "Q8_0", allow_requantize=True, dry_run=True)

    folder, _ = write_model(llama, tmp_path / "symmetric", gptq(sym=True))
    with pytest.warns(UserWarning, match="quantizes 2 float ones"):
        q7x2.convert(folder, tmp_path / "out.gguf", "Q4_0", pure=True, dry_run=True)


def test_loading_with_a_recipe_never_rounds_a_multiplier_away(llama, tmp_path):
    folder, _ = write_model(llama, tmp_path, packed.MODELOPT_FP4)
    with pytest.raises(q7x2.ArgumentError, match="allow_requantize"):
        q7x2.load(folder, quant="NVFP4")


@pytest.mark.slow
def test_gemma4s_own_expert_scales_survive_an_nvfp4_repack(tmp_path):
    source = write_case(tmp_path / "float", "gemma4_moe", moe_intermediate_size=64)
    scheme, stored = packed.MODELOPT_FP4, load_file(source / "model.safetensors")
    twin = dict(stored)
    for name in [name for name in stored if name.endswith("experts.down_proj")]:
        parts, values = zip(*map(scheme.pack, stored.pop(name)), strict=True)
        twin[name] = torch.stack(values)
        for expert, part in enumerate(parts):
            module = name.replace("down_proj", f"{expert}.down_proj")
            stored |= {module + suffix: tensor for suffix, tensor in part.items()}
    folder = rewritten(source, tmp_path / "packed", lambda config: config | scheme.config)
    packed.write(folder, stored)
    expected = reference_logits(packed.write(source, twin), TOKENS)
    with pytest.warns(UserWarning, match="recent build"):
        formats = q7x2.convert(folder, path := tmp_path / "out.gguf", "COPY").formats
    assert formats["blk.0.ffn_down_exps.weight"] == "NVFP4"
    assert relative_error(q7x2.forward(q7x2.load(path), TOKENS), expected) < 1e-5
    assert relative_error(llama_cpp_logits(path, TOKENS), expected) < 5e-2


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("qwen2", {}), ("granite", {"attention_multiplier": 0.11}), ("llama", {"mlp_bias": True})],
)
def test_nvfp4_that_older_builds_get_wrong_is_announced(model_type, settings, tmp_path):
    source = write_tiny_model(tmp_path / "float", model_type, intermediate_size=64, **settings)
    folder, twin = write_model(source, tmp_path, packed.MODELOPT_FP4)
    with pytest.warns(UserWarning, match="needs a recent build of llama.cpp"):
        q7x2.convert(folder, path := tmp_path / "out.gguf", "COPY")
    assert relative_error(llama_cpp_logits(path, TOKENS), reference_logits(twin, TOKENS)) < 5e-2


def test_a_multiplier_that_llama_cpp_has_no_tensor_for_is_folded_in(tmp_path):
    source = write_case(tmp_path / "float", "gemma4", intermediate_size=64)
    scheme, stored = packed.MODELOPT_FP4, load_file(source / "model.safetensors")
    twin = dict(stored)
    for module in ("model.layers.0.per_layer_input_gate", "model.per_layer_model_projection"):
        parts, twin[f"{module}.weight"] = scheme.pack(stored[f"{module}.weight"])
        stored |= {module + suffix: tensor for suffix, tensor in parts.items()}
    folder = rewritten(source, tmp_path / "packed", lambda config: config | scheme.config)
    with pytest.warns(UserWarning, match="2 tensors.*written as F32"):
        q7x2.convert(packed.write(folder, stored), path := tmp_path / "out.gguf", "COPY")
    expected = reference_logits(packed.write(source, twin), TOKENS)
    assert relative_error(llama_cpp_logits(path, TOKENS), expected) < 2e-3
