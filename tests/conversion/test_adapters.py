"""Merged files and converted adapters, in llama.cpp and in q7x2, against peft's logits."""

import json
import shutil

import numpy as np
import pytest

import q7x2
from q7x2.cli import _parser, common, main
from q7x2.conversion.calibrate import Calibration
from q7x2.io.tensor import slice_reader
from tests.support.adapters import PROJECTIONS, train_with_peft, write_adapter
from tests.support.conversion import TOKENS, formats_of, keys_of, tensors_of
from tests.support.encoders import add_pooling, write_encoder
from tests.support.families import folder_of, rewritten  # noqa: F401 (a fixture)
from tests.support.ggml import llama_cpp_logits
from tests.support.marks import slow_but_for
from tests.support.numeric import relative_error
from tests.support.tiny import write_tiny_model
from tests.support.tokenizer import write_tiny_tokenizer

PATTERNS = {
    "use_rslora": True,
    "rank_pattern": {"k_proj": 2, r"layers\.1\.mlp\.up_proj": 8},
    "alpha_pattern": {"v_proj": 1, "^model.layers.0.self_attn.q_proj": 3},
}
ENDS = ["embed_tokens", "lm_head"]
# Adapters that a GGUF adapter can hold, by their family and settings.
LOW_RANK = {
    "llama": ("llama", PATTERNS | {"target_modules": PROJECTIONS + ENDS}),
    "qwen3": ("qwen3", PATTERNS),
    "saved matrices": ("qwen3", {"modules_to_save": ENDS}),
    "fused projections": ("phi3", {"target_modules": "all-linear"}),
    "reordered columns": ("qwen35", {"target_modules": "all-linear"}),
}
# Adapters that can only be merged, by the model's settings and their own.
TIED = {"tie_word_embeddings": True}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32}
MERGED_ONLY = {
    "tied, saved head": ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "tied, saved embedding": ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied, low-rank embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "tied, low-rank head": ("llama", TIED, {"target_modules": ["lm_head"]}),
    "kept tied, saved": ("llama", TIED, {"modules_to_save": ENDS, "ensure_weight_tying": True}),
    "kept tied, low-rank": ("llama", TIED, {"target_modules": ENDS, "ensure_weight_tying": True}),
    "kept tied, resized": ("llama", TIED, {"vocab_size": 324}),
    "resized": ("llama", {}, {"modules_to_save": ENDS, "vocab_size": 324}),
    "biases": ("qwen2", {}, {"bias": "all"}),
    "shifted norms": ("gemma3_text", GEMMA, {"modules_to_save": ["input_layernorm"]}),
}


def assert_agrees(found, expected):
    assert np.abs(found - expected).max() < 1e-2
    assert relative_error(found, expected) < 2e-3


@pytest.fixture
def adapter(tiny_llama, tmp_path):
    write_adapter(tiny_llama, folder := tmp_path / "adapter")
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", slow_but_for(["llama", "qwen3"], LOW_RANK))
def test_llama_cpp_gives_pefts_logits(case, tiny_llama, folder_of, tmp_path):  # noqa: F811
    family, settings = LOW_RANK[case]
    base, peft = tiny_llama if family == "llama" else folder_of(family), tmp_path / "peft"
    if family == "phi3":  # without LongRoPE, whose factors llama.cpp picks by its context
        base = write_tiny_model(tmp_path / "base", family)
    expected = train_with_peft(base, peft, TOKENS, **settings)
    plain, adapter, path = (tmp_path / f"{name}.gguf" for name in ("plain", "adapter", "merged"))
    q7x2.convert(base, plain, "F32")
    assert relative_error(llama_cpp_logits(plain, TOKENS), expected) > 0.1

    assert main(["convert", str(peft), "-o", str(adapter)]) == 0
    assert_agrees(llama_cpp_logits(plain, TOKENS, lora_path=str(adapter)), expected)
    for source in (base, plain):
        for lora in (peft, adapter):
            q7x2.convert(source, path, "F32", lora=lora, overwrite=True)
            assert_agrees(llama_cpp_logits(path, TOKENS), expected)
    for name, pair in q7x2.Lora.load(peft).factors.items():
        for found, wanted in zip(pair, q7x2.Lora.load(adapter).factors[name], strict=True):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", slow_but_for(["tied, saved head", "resized"], MERGED_ONLY))
def test_whole_tensors_and_tied_heads_merge(case, tmp_path):
    model_type, model_settings, settings = MERGED_ONLY[case]
    base, peft = (
        write_tiny_model(tmp_path / "base", model_type, **model_settings),
        tmp_path / "peft",
    )
    expected = train_with_peft(base, peft, TOKENS, **settings)
    if "vocab_size" in settings:
        with pytest.raises(q7x2.SourceError, match="324 tokens, but has no tokenizer"):
            q7x2.convert(base, tmp_path / "merged.gguf", "F32", lora=peft)
        write_tiny_tokenizer(peft, 324)
    (path,) = q7x2.convert(base, tmp_path / "merged.gguf", "F32", lora=peft).files
    assert_agrees(llama_cpp_logits(path, TOKENS), expected)
    if model_settings is TIED:
        assert ("output.weight" not in formats_of(path)) == case.startswith("kept tied")
    with pytest.raises(q7x2.UnsupportedError, match=r"Merge it instead: q7x2 convert BASE --lora"):
        q7x2.convert(peft, tmp_path / "adapter.gguf")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_latent_attention_splits_factors_by_head(folder_of, tmp_path):  # noqa: F811
    base, targets = folder_of("deepseek_v3"), ["q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]
    expected = train_with_peft(base, tmp_path / "peft", TOKENS, target_modules=targets)
    (path,) = q7x2.convert(base, tmp_path / "merged.gguf", "F32", lora=tmp_path / "peft").files
    assert_agrees(llama_cpp_logits(path, TOKENS), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [PATTERNS, {"modules_to_save": ["lm_head", "norm"]}, {"vocab_size": 324}]
)
def test_commands_run_a_peft_folder(settings, tmp_path):
    base, peft = write_tiny_model(tmp_path / "base", "llama", **TIED), tmp_path / "peft"
    expected = train_with_peft(base, peft, TOKENS, **settings)
    write_tiny_tokenizer(peft)
    command = ["generate", str(base), "--lora", str(peft), "-p", "x", "--precision", "exact"]
    model = common.load_model(common.open_model(options := _parser().parse_args(command)), options)
    assert_agrees(np.asarray(q7x2.forward(model, TOKENS)), expected)


def test_single_experts_merge_into_their_stack(folder_of, tmp_path):  # noqa: F811
    base, peft = folder_of("mixtral"), tmp_path / "peft"
    sums = write_adapter(base, peft, ["experts.1.w2", "w3", "block_sparse_moe.gate"])
    assert len(sums) == 2 * (1 + 4 + 1)
    by_hand = rewritten(base, tmp_path / "by-hand", tensors=lambda old: old | sums)
    q7x2.convert(base, tmp_path / "merged.gguf", "F32", lora=peft)
    with q7x2.open_checkpoint(tmp_path / "merged.gguf") as found:
        (path,) = q7x2.convert(by_hand, tmp_path / "by-hand.gguf", "F32").files
        for name, expected in q7x2.open_checkpoint(path).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-6, err_msg=name)


def test_an_encoder_merges_without_its_idle_pooler(tmp_path, out):
    sums = write_adapter(write_encoder(tmp_path / "bert", "bert"), tmp_path / "peft", ["dense"])
    assert "pooler.dense.weight" in sums
    add_pooling(tmp_path / "bert", "mean_tokens")
    q7x2.convert(tmp_path / "bert", out, "F32", lora=tmp_path / "peft")
    found = q7x2.open_checkpoint(out)["blk.1.ffn_up.weight"]
    np.testing.assert_allclose(found, sums["encoder.layer.1.intermediate.dense.weight"], atol=1e-6)


def test_calibration_sees_the_merged_weights(tiny_llama, tmp_path, monkeypatch):
    def improve(self, *_):
        tensor = self._model.tensors["blk.1.ffn_down.weight"]
        seen.extend([tensor.floats(), slice_reader(tensor)(slice(None))])
        raise KeyboardInterrupt

    seen, sums = [], write_adapter(tiny_llama, tmp_path / "peft")
    monkeypatch.setattr(Calibration, "round_with_feedback", improve)
    with pytest.raises(KeyboardInterrupt):
        q7x2.convert(
            tiny_llama, tmp_path / "m.gguf", "Q8_0", calibrate="self", lora=tmp_path / "peft"
        )
    np.testing.assert_allclose(seen, [sums["model.layers.1.mlp.down_proj.weight"]] * 2, atol=1e-6)


def test_a_copy_keeps_the_formats_and_quantized_weights_need_the_flag(tiny_llama, adapter, out):
    for recipe in ("BF16", "Q8_0"):
        (source,) = q7x2.convert(tiny_llama, out.with_name(f"{recipe}.gguf"), recipe).files
        if recipe == "Q8_0":
            with pytest.raises(q7x2.ArgumentError, match=r"after merging.*--allow-requantize"):
                q7x2.convert(source, out, "COPY", lora=adapter, overwrite=True)
        q7x2.convert(source, out, "COPY", lora=adapter, overwrite=True, allow_requantize=True)
        before, after = tensors_of(source), tensors_of(out)
        changed = {name.split(".")[2] for name in before if before[name] != after[name]}
        assert (changed, formats_of(out)) == ({"attn_q", "ffn_down"}, formats_of(source))


def test_the_adapters_own_template_and_licence_are_used(folder, adapter, out):
    (folder / "README.md").write_text("---\nlicense: other\nlicense_name: base\n---\n")
    (adapter / "README.md").write_text(f"---\nlicense: mit\nbase_model: {folder}\n---\n")
    write_tiny_tokenizer(adapter)
    (adapter / "chat_template.jinja").write_text(template := "Tuned: {{ messages[0].content }}")
    with pytest.warns(UserWarning, match="differs from the base model's in tokenizer.chat_templ"):
        q7x2.convert(folder, out, "F16", lora=adapter)
    keys = {key: value for key, (_, value) in keys_of(out).items()}
    assert (keys["tokenizer.chat_template"], keys["general.finetune"]) == (template, "adapter")
    assert (keys["general.license"], "general.license.name" in keys) == ("mit", False)
    q7x2.convert(adapter, out, "F16", overwrite=True)
    assert set(formats_of(out).values()) == {"F16"}
    assert str(folder).encode() not in out.read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "has no lora_magnitude_vector"),
        ({"use_dora": "false"}, "'use_dora' = 'false', which is not true or false"),
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights 'pissa_niter_4'"),
        ({"lora_bias": True}, "sets lora_bias"),
        ({"next_years_variant": 2}, "sets next_years_variant to 2"),
        ({"rank_pattern": {"(.*)*x": 2}}, "repeats a group"),
        ({"rank_pattern": {".*" * 12 + "x": 2}}, "so many repeats"),
        ({"rank_pattern": {"a{99999999999}": 2}}, "is no regex"),
        ({"layer_replication": [[0, 2]]}, "sets layer_replication"),
        ({"arrow_config": {"top_k": 1}}, "sets arrow_config"),
        ({"r": 4}, "rank 4, but its factors are"),
        ({"alpha_pattern": {"(": 1}}, "is no regex"),
        ({"extra": {"model.norm.lora_magnitude_vector": np.ones(2, "f4")}}, "no two matrices"),
        ({"extra": {"model.norm.lora_diag": np.ones(2, "f4")}}, "lora_diag"),
        ({"extra": {"score.weight": np.ones(2, "f4")}}, "'score.weight', which has no place"),
        ({"extra": {"lm_head.lora_A.weight": np.ones((2, 64), "f4")}}, "no two matrices"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(settings, message, tiny_llama, tmp_path, out):
    write_adapter(tiny_llama, peft := tmp_path / "peft", **settings)
    with pytest.raises(q7x2.Error, match=message):
        q7x2.convert(tiny_llama, out, "F32", lora=peft)
    with pytest.raises(q7x2.Error, match=message):
        q7x2.Lora.load(peft)
    assert not list(out.parent.iterdir())


def test_an_adapter_for_another_model(tiny_llama, wide, tiny_routed, adapter, tmp_path, out):
    deeper = write_tiny_model(tmp_path / "deeper", "llama", num_hidden_layers=3)
    write_adapter(deeper, tmp_path / "deep")
    (as_gguf,) = q7x2.convert(adapter, tmp_path / "adapter.gguf").files
    for source, lora, evidence in [
        (
            wide,
            adapter,
            r"'blk.0.attn_q.weight' has shape \(64, 64\), and the model's \(256, 256\)",
        ),
        (wide, as_gguf, "has shape"),
        (tiny_routed, adapter, "trained on a llama model"),
        (tiny_routed, as_gguf, "not a granitemoe"),
        (deeper, adapter, "for 2 layers, and the model has 3"),
        (tiny_llama, tmp_path / "deep", "'model.layers.2.+', which has no place"),
    ]:
        with pytest.raises(q7x2.ArgumentError, match=f"is for another model: .*{evidence}"):
            q7x2.convert(source, out, "F16", lora=lora)
    assert not list(out.parent.iterdir())


def test_the_base_is_found_or_asked_for(tiny_llama, adapter, out, hub):
    expected = tensors_of(q7x2.convert(adapter, out).files[0])
    config = json.loads((path := adapter / "adapter_config.json").read_text())
    for base, message in [("/gone/model", "not on this machine.*--base"), (None, "--base")]:
        path.write_text(json.dumps(config | {"base_model_name_or_path": base}), "utf-16")
        with pytest.raises(q7x2.Error, match=message):
            q7x2.convert(adapter, out, overwrite=True)
    q7x2.convert(adapter, out, base=tiny_llama, overwrite=True)
    assert tensors_of(out) == expected

    shutil.copytree(tiny_llama, hub.remote, dirs_exist_ok=True)
    path.write_text(json.dumps(config | {"base_model_name_or_path": "owner/name"}))
    q7x2.convert(adapter, out, overwrite=True)
    assert (tensors_of(out), "model.safetensors" in hub.fetched) == (expected, False)
    with pytest.raises(q7x2.ArgumentError, match="give its base model as the source"):
        q7x2.convert(adapter, out, "Q4_0", overwrite=True)
    with pytest.raises(q7x2.OutputError, match="is an input"):
        q7x2.convert(tiny_llama, path, "F16", lora=adapter, overwrite=True)
