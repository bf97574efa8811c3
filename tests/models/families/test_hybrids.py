"""The variants of Granite 4 and LFM2 that the common cases leave out."""

import jax
import numpy as np
import pytest
import transformers

import q7x2
from q7x2.cli import main
from q7x2.models.families import family_of_config
from tests.support.families import assert_same_model, bound, rewritten, write_case
from tests.support.families import folder_of as folder_of
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import random_tokens, relative_error
from tests.support.tiny import reference_logits

TOKENS = random_tokens(1, 70)
ONLY_ATTENTION = {"layer_types": ["attention", "attention"]}


def to_folder(source, target):
    assert main(["dequantize", str(source), "--hf", "-o", str(target)]) == 0
    return target


@pytest.mark.parametrize(
    ("name", "changes", "architecture"),
    [
        ("granite4", ONLY_ATTENTION | {"position_embedding_type": "rope"}, "granitemoe"),
        ("granite4_dense", ONLY_ATTENTION | {"position_embedding_type": "nope"}, "granite"),
        ("granite4_dense", {"mamba_conv_bias": False, "intermediate_size": 32}, "granitehybrid"),
    ],
)
def test_llama_cpp_runs_other_granites(name, changes, architecture, tmp_path):
    folder, path = write_case(tmp_path / "model", name, **changes), tmp_path / "model.gguf"
    q7x2.convert(folder, path, "F32")
    assert bound(path).spec.architecture == architecture
    assert relative_error(llama_cpp_logits(path, TOKENS), reference_logits(folder, TOKENS)) < 1e-2
    assert_same_model(path, folder)
    assert_same_model(to_folder(folder, tmp_path / "back"), folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "refusal"),
    [
        ("granite4_dense", {"mamba_expand": 1, "mamba_proj_bias": True}, "mamba_expand"),
        ("lfm2", {"conv_bias": True, "conv_L_cache": 5}, "conv.in_proj.bias"),
    ],
)
def test_what_llama_cpp_refuses_runs_from_its_folder(name, changes, refusal, tmp_path):
    folder = write_case(tmp_path / "model", name, **changes)
    expected = reference_logits(folder, TOKENS)
    assert relative_error(q7x2.forward(q7x2.load(folder), TOKENS), expected) < 1e-4
    with pytest.raises(q7x2.UnsupportedError, match=f"{refusal}.*--q7x2-only"):
        q7x2.convert(folder, tmp_path / "model.gguf", "F32")
    q7x2.convert(folder, tmp_path / "model.gguf", "F32", q7x2_only=True)
    assert_same_model(tmp_path / "model.gguf", folder)
    back = to_folder(folder, tmp_path / "back")
    assert relative_error(reference_logits(back, TOKENS), expected) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        {"block_ff_dim": 6656, "intermediate_size": 4608},
        {"intermediate_size": 1000, "block_ffn_dim_multiplier": 1.3, "block_multiple_of": 48},
        {"intermediate_size": 1000, "block_auto_adjust_ff_dim": False},
    ],
)
def test_lfm2s_feed_forward_is_as_wide_as_in_transformers(settings):
    config = {"model_type": "lfm2", "hidden_size": 64} | settings
    theirs = transformers.models.lfm2.modeling_lfm2.Lfm2MLP(
        transformers.AutoConfig.for_model(**config)
    )
    family, ours = family_of_config(config, "config.json")
    assert family.metadata(ours)["lfm2.feed_forward_length"] == theirs.w1.out_features


def test_lfm2s_own_key_for_a_tied_head_counts(folder_of, tmp_path):
    rewritten(folder_of("lfm2"), tmp_path, lambda old: old | {"tie_embedding": False})
    assert not transformers.AutoConfig.from_pretrained(tmp_path).tie_word_embeddings
    assert q7x2.describe(tmp_path).missing == ["lm_head.weight"]


@pytest.mark.parametrize(
    ("kind", "refusal"), [("attention", "neither Mamba nor RoPE"), ("mamba", "no attention layer")]
)
def test_a_granite_of_one_kind_of_layer_that_llama_cpp_cannot_run(kind, refusal, tmp_path):
    folder = write_case(tmp_path / "model", "granite4", layer_types=[kind] * 2)
    assert q7x2.describe(folder).ready
    with pytest.raises(q7x2.UnsupportedError, match=refusal):
        q7x2.convert(folder, tmp_path / "model.gguf", "F32")


def test_mlxs_layout_of_a_dense_granite(folder_of, tmp_path):
    def as_in_mlx(tensors):
        for name in [name for name in tensors if "conv1d.weight" in name]:
            tensors[name] = tensors[name].swapaxes(1, 2)
        for layer in ("model.layers.0", "model.layers.1"):
            gate, up = np.split(tensors.pop(f"{layer}.shared_mlp.input_linear.weight"), 2)
            down = tensors.pop(f"{layer}.shared_mlp.output_linear.weight")
            parts = {"gate": gate, "up": up, "down": down}
            tensors |= {f"{layer}.mlp.{part}_proj.weight": w for part, w in parts.items()}
        return tensors

    original = folder_of("granite4_dense")
    assert_same_model(rewritten(original, tmp_path, tensors=as_in_mlx, format="mlx"), original)


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("granite4", {"mamba_n_heads": 3}, q7x2.SourceError, "128 among 3 Mamba heads"),
        ("granite4", {"mamba_n_groups": 3}, q7x2.SourceError, "4 Mamba heads in 3 groups"),
        ("granite4", {"time_step_limit": [0, 0.1]}, q7x2.UnsupportedError, "time_step_limit"),
        ("granite4", {"layer_types": ["mamba", "conv"]}, q7x2.UnsupportedError, "'conv' layers"),
        ("granite4", {"mamba_proj_bias": True}, q7x2.SourceError, "in_proj.bias' is missing"),
        ("lfm2", {"conv_bias": True}, q7x2.SourceError, "in_proj.bias' is missing"),
        ("lfm2", {"layer_types": None, "full_attn_idxs": ["1"]}, q7x2.SourceError, "full_attn"),
    ],
)
def test_a_config_that_cannot_run_is_refused(name, changes, error, message, folder_of, tmp_path):
    with pytest.raises(error, match=message):
        q7x2.load(rewritten(folder_of(name), tmp_path, lambda old: old | changes))


def test_the_report_names_each_mixer(folder_of):
    granite, lfm2 = (q7x2.describe(folder_of(name)) for name in ("granite4", "lfm2"))
    assert granite.attention == [
        "layer 0: Mamba-2 state space, 4 heads of 32, state size 16, convolution over 4 tokens",
        "layer 1: grouped-query, 2 heads of 32 over 1 KV head, no rotary positions",
    ]
    assert granite.state_bytes_per_sequence == 4 * (4 * 32 * 16 + 3 * (128 + 2 * 16))
    assert lfm2.attention[0] == "layer 0: gated short convolution over 3 tokens"
    assert (lfm2.ready, lfm2.final_norm) == (True, "model.embedding_norm.weight")


def test_a_star_in_a_tap_finds_the_projections_with_a_dot_in_their_names(folder_of):
    tapped = q7x2.tap(q7x2.forward, "blk.0.*.input", "blk.*.output")
    _, taps = jax.eval_shape(tapped, q7x2.load(folder_of("lfm2")), TOKENS)
    projections = ["shortconv.in_proj", "shortconv.out_proj", "ffn_gate", "ffn_up", "ffn_down"]
    inputs = {f"blk.0.{name}.input" for name in projections}
    assert set(taps) == inputs | {"blk.0.output", "blk.1.output"}
