"""Checkpoints as people publish them bind to the models that test_families.py checks."""

import dataclasses
import json
import sys

import gguf
import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file, save_file
from transformers.modeling_rope_utils import RopeParameters

import q7x2
from q7x2.io.known_keys import MODEL_CONFIG
from q7x2.io.settings import Settings
from q7x2.models.families import FAMILIES, family_of_config
from q7x2.models.families.gemma3 import GEMMA3
from q7x2.models.vision.bindings import TOWER_FAMILIES, bind_tower
from tests.support.cases import CASES, GLOBAL, LOCAL, SIZES
from tests.support.containers import reference_gguf
from tests.support.families import assert_same_model, bound, in_older_spelling, nested, rewritten
from tests.support.families import folder_of as folder_of
from tests.support.tokenizer import write_tiny_tokenizer


def metadata_of(config):
    family, settings = family_of_config(json.loads(json.dumps(config)), "config.json")
    return {key: np.asarray(value).tolist() for key, value in family.metadata(settings).items()}


def edited_gguf(folder, target, keys, edit):
    bindings = bound(folder)
    arrays = edit({name: tensor.floats() for name, tensor in bindings.tensors.items()})
    writer = gguf.GGUFWriter(target, bindings.family.architecture)
    for key, value in (bindings.metadata | keys).items():
        plain = np.asarray(value).tolist()
        if key != "general.architecture":
            writer.add_key_value(key, plain, gguf.GGUFValueType.get_type(plain))
    for name, array in arrays.items():
        writer.add_tensor(name, np.ascontiguousarray(array))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize("name", CASES)
def test_the_older_spelling_with_nulls_a_bom_and_crlf(name, folder_of, tmp_path):
    def older(config):
        nulls = {"quantization_config": None, "rope_parameters": None, "attention_bias": None}
        return nulls | in_older_spelling(config) | {"eos_token_id": [2, 1]}

    path = rewritten(folder_of(name), tmp_path, older) / "config.json"
    text = json.dumps(json.loads(path.read_text()), indent=2).replace("\n", "\r\n")
    path.write_bytes(text.encode("utf-8-sig"))
    assert_same_model(tmp_path, folder_of(name))


# GTE's `new` and `kimi_k2` are names in their makers' own code, which transformers lacks.
MODEL_TYPES = [t for f in FAMILIES for t in f.model_types if t not in ("new", "kimi_k2")]


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_omitted_keys_have_transformers_defaults(model_type):
    whole = transformers.AutoConfig.for_model(model_type).to_dict()
    found, expected = metadata_of({"model_type": model_type}), metadata_of(whole)
    heads = {key: value for key, value in expected.items() if key.endswith("head_count_kv")}
    assert heads | found == expected


@pytest.fixture
def read_keys(monkeypatch):
    """Every key that is looked up in any `Settings` from now on."""
    keys, full_name = set(), Settings.full_name

    def recorded(self, key):
        if sys._getframe(1).f_code.co_name in ("_get", "__contains__"):
            keys.add(key)
        return full_name(self, key)

    monkeypatch.setattr(Settings, "full_name", recorded)
    return keys


def unplaced(config, read_keys):
    keys = config.to_dict().keys() | {field.name for field in dataclasses.fields(config)}
    return {key for key in keys - read_keys if key not in MODEL_CONFIG}


# Some keys count only under one of these.
_SWITCHES = {"use_sliding_window": True, "enable_moe_block": True, "top_k_experts": 1}
_SWITCHES |= {"num_experts": 16, "moe_intermediate_size": 8}


@pytest.mark.parametrize("model_type", [*MODEL_TYPES, "mistral3", "gemma4_unified"])
def test_every_key_of_a_config_class_is_read_harmless_or_refused(model_type, read_keys):
    config = transformers.AutoConfig.for_model(model_type)
    values = config.to_dict()
    switches = {key: value for key, value in _SWITCHES.items() if key in values and not values[key]}
    for changes in ({}, switches | {"max_window_layers": 0, "layer_types": None}):
        family, settings = family_of_config(json.loads(json.dumps(values | changes)), "")
        family.metadata(settings), family.generated(settings), family.promised(settings)
    of_its_tower = {"spatial_merge_size"} if model_type == "mistral3" else set()  # which is not run
    assert unplaced(config, read_keys) == of_its_tower


@pytest.mark.parametrize("model_type", [t for f in TOWER_FAMILIES for t in f.model_types])
def test_every_key_of_a_towers_class_is_read_harmless_or_refused(model_type, read_keys, tmp_path):
    config = transformers.AutoConfig.for_model(model_type, vision_config={"patch_size": 16})
    config.save_pretrained(tmp_path)
    save_file({"lm_head.weight": np.zeros(1)}, tmp_path / "model.safetensors")
    bind_tower(q7x2.open_checkpoint(tmp_path))
    # transformers' tower stores these, and never applies them.
    idle = {"attention_bias", "max_position_embeddings"} if model_type == "gemma4" else set()
    assert unplaced(config, read_keys) | unplaced(config.vision_config, read_keys) == idle

    channels = "in_channels" if model_type.startswith("qwen") else "num_channels"
    setattr(config.vision_config, channels, 1)
    config.save_pretrained(tmp_path)
    with pytest.raises(q7x2.UnsupportedError, match=f"sets {channels} to 1"):
        q7x2.load_tower(tmp_path)


def test_every_key_of_rope_is_read(read_keys):
    factors = {"low_freq_factor": 1, "high_freq_factor": 4, "short_factor": [1], "long_factor": [1]}
    for kind, given in [("yarn", {}), ("llama3", factors), ("longrope", factors)]:
        rope = {"rope_type": kind, "factor": 2, "mscale": 1} | given
        family, settings = family_of_config({"model_type": "qwen3_5", "rope_parameters": rope}, "")
        family.metadata(settings), family.generated(settings)
    assert RopeParameters.__annotations__.keys() <= read_keys


def test_gemma3_27b_as_published():
    text = {
        "model_type": "gemma3_text",
        "head_dim": 128,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_hidden_layers": 62,
        "num_key_value_heads": 16,
        "query_pre_attn_scalar": 168,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
        "sliding_window": 1024,
    }
    metadata = metadata_of({"model_type": "gemma3", "text_config": text})
    assert not [key for key in metadata if key.startswith("q7x2.")]
    settings = Settings(metadata, "", "gemma3.")
    layers = GEMMA3.spec(settings, lambda name: False).layers
    local, wide = layers[4].mixer, layers[5].mixer
    assert (local.window, local.rope, local.scale) == (
        1024,
        q7x2.Rope(128),
        pytest.approx(168**-0.5),
    )
    assert (wide.window, wide.rope) == (None, q7x2.Rope(128, 1e6, factor=8))


def test_qwen2_has_windows_only_if_it_uses_them():
    config = {"model_type": "qwen2", "num_hidden_layers": 3, "max_window_layers": 1}
    key = "q7x2.attention.sliding_window"
    assert key not in metadata_of(config)
    assert metadata_of(config | {"use_sliding_window": True})[key] == [0, 4096, 4096]


def test_num_experts_is_an_alias_as_in_transformers():
    config = {"model_type": "mixtral", "num_experts": 3}
    assert transformers.AutoConfig.for_model(**config).num_local_experts == 3
    assert metadata_of(config)["llama.expert_count"] == 3


_TOWER = {"hidden_size": 16, "intermediate_size": 16}
_TOWERS = {
    "gemma3": ("gemma3", _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 1}),
    "gemma4_moe": ("gemma4", _TOWER | {"num_hidden_layers": 1, "position_embedding_size": 4}),
    "qwen35_moe": ("qwen3_5_moe", _TOWER | {"depth": 1, "num_heads": 1, "out_hidden_size": 64}),
}


@pytest.mark.parametrize("name", _TOWERS)
def test_a_vision_tower_is_skipped_and_reported(name, folder_of, tmp_path):
    model_type, tower = _TOWERS[name]
    text = transformers.AutoModelForCausalLM.from_pretrained(folder_of(name))
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text.config, vision_config=tower
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    write_tiny_tokenizer(tmp_path)

    assert_same_model(tmp_path, folder_of(name))
    stored = load_file(tmp_path / "model.safetensors")
    others = {key for key in stored if "language_model" not in key and "lm_head" not in key}
    assert set(bound(tmp_path).skipped) == others != set()
    with pytest.warns(UserWarning, match="Left out.*vis"):
        q7x2.convert(tmp_path, tmp_path / "text.gguf", quant="F32")
    assert_same_model(tmp_path / "text.gguf", folder_of(name))


def test_draft_layers_are_skipped(folder_of, tmp_path):
    original, extra = folder_of("qwen35"), np.ones((64, 128), np.float32)
    folder = rewritten(original, tmp_path / "f", tensors=lambda old: old | {"mtp.fc.weight": extra})
    keys = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    draft = {"blk.2.nextn.eh_proj.weight": extra}
    file = edited_gguf(original, tmp_path / "m.gguf", keys, lambda old: old | draft)
    for source, name in [(folder, "mtp.fc.weight"), (file, *draft)]:
        assert_same_model(source, original)
        assert bound(source).skipped == [name]


def test_unused_keys_of_sharing_layers_are_skipped(folder_of, tmp_path):
    original, extra = folder_of("gemma4"), np.ones((64, 64), np.float32)
    spare = {"model.layers.3.self_attn.k_proj.weight": extra}
    folder = rewritten(original, tmp_path / "f", tensors=lambda old: nested(old | spare))
    file = edited_gguf(
        original, tmp_path / "m.gguf", {}, lambda old: old | {"blk.3.attn_v.weight": extra}
    )
    for source in (folder, file):
        assert_same_model(source, original)
        assert len(bound(source).skipped) == 1


def test_an_older_qwen3_next_file_with_one_input_projection(folder_of, tmp_path):
    original = folder_of("qwen3_next")
    stored = load_file(original / "model.safetensors")

    def older(arrays):
        del arrays["blk.0.attn_qkv.weight"], arrays["blk.0.attn_gate.weight"]
        whole = stored["model.layers.0.linear_attn.in_proj_qkvz.weight"]
        return arrays | {"blk.0.ssm_in.weight": whole}

    assert_same_model(edited_gguf(original, tmp_path / "m.gguf", {}, older), original)


def test_more_embedding_rows_than_tokens(folder_of, tmp_path):
    folder = rewritten(folder_of("gemma3"), tmp_path / "folder")
    write_tiny_tokenizer(folder, 300)
    q7x2.convert(folder, tmp_path / "m.gguf", quant="F32")
    assert_same_model(tmp_path / "m.gguf", folder_of("gemma3"))
    assert len(bound(tmp_path / "m.gguf").metadata["tokenizer.ggml.tokens"]) == SIZES["vocab_size"]


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("qwen2", "self_attn.k_proj.bias"),
        ("gemma3", "pre_feedforward_layernorm.weight"),
        ("gemma4", "self_attn.v_proj.weight"),
        ("gemma4_moe", "router.per_expert_scale"),
        ("gpt_oss", "mlp.experts.down_proj_bias"),
        ("mixtral", "block_sparse_moe.experts.3.w2.weight"),
    ],
)
def test_a_missing_tensor_is_named(name, tensor, folder_of, tmp_path):
    tensor = f"model.layers.0.{tensor}"
    rewritten(
        folder_of(name), tmp_path, tensors=lambda old: {k: old[k] for k in old.keys() - {tensor}}
    )
    with pytest.raises(q7x2.SourceError, match=f"'{tensor}' is missing"):
        q7x2.load(tmp_path)


@pytest.mark.parametrize(
    ("tensor", "stored_as", "message"),
    [
        ("model.layers.0.linear_attn.in_proj_z.weight", "blk.0.attn_gate.weight", r"\(96, 64\)"),
        ("model.layers.0.adapter.weight", "blk.0.adapter.weight", "has no place"),
        ("model.layers.2.input_layernorm.weight", "blk.2.attn_norm.weight", "has no place"),
    ],
)
def test_a_misshapen_or_unexpected_tensor_is_named(tensor, stored_as, message, folder_of, tmp_path):
    original, odd = folder_of("qwen35"), np.ones((64, 96), np.float32)
    folder = rewritten(original, tmp_path / "f", tensors=lambda old: old | {tensor: odd})
    file = edited_gguf(original, tmp_path / "m.gguf", {}, lambda old: old | {stored_as: odd})
    for source, name in [(folder, tensor), (file, stored_as)]:
        with pytest.raises(q7x2.SourceError, match=f"'{name}'.*{message}"):
            q7x2.load(source)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("qwen3", {"model_type": "t5"}, q7x2.UnsupportedError, "'t5'.*It runs.*qwen3"),
        ("qwen3", {"hidden_act": "relu"}, q7x2.UnsupportedError, "'relu'"),
        ("qwen3", {"rope_scaling": {"type": "novel"}}, q7x2.UnsupportedError, "'novel'"),
        ("qwen3", {"num_key_value_heads": 3}, q7x2.SourceError, "4 heads.*3 key heads"),
        ("qwen3", {"hidden_size": "wide"}, q7x2.SourceError, "'hidden_size' = 'wide'"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, q7x2.UnsupportedError, "mlp_only_layers"),
        ("qwen35", {"linear_value_head_dim": 8}, q7x2.UnsupportedError, "different widths"),
        ("qwen35", {"layer_types": [LOCAL, GLOBAL]}, q7x2.UnsupportedError, LOCAL),
        ("nemotron", {"mlp_hidden_act": "silu"}, q7x2.UnsupportedError, "mlp_hidden_act"),
        ("gemma4", {"use_bidirectional_attention": "all"}, q7x2.UnsupportedError, "encoder"),
        ("gemma3", {"num_hidden_layers": 10**9}, q7x2.SourceError, "1 to 4096"),
        ("gemma3", {"layer_types": [LOCAL]}, q7x2.SourceError, "no entry for layer 1"),
        ("gemma4", {"num_kv_shared_layers": 5}, q7x2.SourceError, "no earlier layer"),
        ("lfm2", {"is_causal": False}, q7x2.UnsupportedError, "bidirectional"),
        ("qwen3", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, q7x2.UnsupportedError, "eps"),
        ("granite", {"mlp_bias": True}, q7x2.SourceError, "gate_proj.bias' is missing"),
        ("qwen3", {"add_cross_attention": True}, q7x2.UnsupportedError, "add_cross_attention"),
        ("gpt_oss", {"swiglu_limit": 5.0}, q7x2.UnsupportedError, "swiglu_limit"),
    ],
)
def test_a_config_that_cannot_run_is_refused(name, changes, error, message, folder_of, tmp_path):
    with pytest.raises(error, match=message):
        q7x2.load(rewritten(folder_of(name), tmp_path, lambda old: old | changes))


def test_a_gguf_of_another_architecture_is_refused(tmp_path):
    path = reference_gguf(
        tmp_path / "m.gguf", setup=lambda w: w.add_string("general.architecture", "mamba")
    )
    with pytest.raises(q7x2.UnsupportedError, match=r"'mamba'.*It runs.*gpt-oss"):
        q7x2.load(path)
