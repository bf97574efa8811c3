"""What the families with indexers, several streams and n-gram tables add to the others."""

import json

import gguf
import jax
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import q7x2
from q7x2.inference.batches import in_batches
from q7x2.inference.evaluation import tile_logits
from q7x2.inference.load import open_streamed
from q7x2.inference.runner import Runner
from q7x2.io import tensor
from q7x2.io.names import NGRAM_TABLE
from q7x2.models.mixers import indexer
from tests.support.cases import CASES
from tests.support.families import assert_same_model, bound, rewritten, write_case
from tests.support.families import folder_of as folder_of
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import random_tokens, relative_error
from tests.support.rewriting import rewritten_gguf
from tests.support.tiny import reference_logits

pytestmark = pytest.mark.filterwarnings("ignore:.*fall back")
slow = pytest.mark.slow
step = jax.jit(q7x2.step)


def converted(folder, target, quant="F32", **options):
    return q7x2.convert(folder, target / "model.gguf", quant, **options).files[0]


@slow
def test_summaries_of_long_blocks_in_tiles_and_through_a_cache(folder_of, tmp_path, monkeypatch):
    """DeepSeek V4 pools 128 tokens, more than a page has. The steps end inside blocks."""
    monkeypatch.setattr(indexer, "CPU_TILE_VALUES", 1 << 15)
    folder, tokens = folder_of("deepseek_v4"), random_tokens(1, 303)
    model, expected = q7x2.load(folder), reference_logits(folder, tokens)
    cache, found = q7x2.init_cache(model, max_tokens=304), []
    for part in np.split(tokens, 3, axis=1):
        logits, cache = step(model, part, cache)
        found.append(logits)
    assert relative_error(np.concatenate(found, 1), expected) < 1e-4
    assert relative_error(llama_cpp_logits(converted(folder, tmp_path), tokens), expected) < 1e-2


@slow
def test_ngrams_end_at_a_boundary_and_a_quantized_table_stays_in_its_file(folder_of, tmp_path):
    folder, tokens = folder_of("qwen4_exp"), random_tokens(1, 84)
    tokens[0, [5, 6, 20, 22]] = 2
    expected, model = reference_logits(folder, tokens), q7x2.load(folder)
    assert relative_error(jax.jit(q7x2.forward)(model, tokens), expected) < 1e-4
    assert NGRAM_TABLE not in model.tensors()

    path = converted(folder, tmp_path, embedding_type="Q4_0")
    assert bound(path).tensors[NGRAM_TABLE].format == "Q4_0"
    found = q7x2.forward(model := q7x2.load(path), tokens)
    assert relative_error(llama_cpp_logits(path, tokens), found) < 1e-2
    assert_same_model(q7x2.save(model, tmp_path / "saved.gguf").files[0], path)


def test_a_table_is_written_in_slabs_as_ggml_rounds_it(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor, "STREAMED_WEIGHTS", 32 * 100)
    stored = load_file(folder_of("qwen4_exp") / "model.safetensors")
    name = "model.layers.0.ple.ple_embedding.ngram_embedding.shard_{}.weight"
    table = torch.cat([stored[name.format(number)] for number in range(128)]).numpy()
    found = bound(converted(folder_of("qwen4_exp"), tmp_path, embedding_type="Q8_0")).tensors
    expected = gguf.quantize(table, gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(found[NGRAM_TABLE].blocks(), expected)


def test_the_stored_hash_counts_and_is_transformers_own_without_one(folder_of, tmp_path):
    folder, suffix = folder_of("qwen4_exp"), ("multipliers", "offsets", "sizes")
    assert_same_model(rewritten(folder, tmp_path / "a", lambda c: c | {"seed": 8}), folder)

    def without(tensors):
        return {name: values for name, values in tensors.items() if not name.endswith(suffix)}

    def as_floats(tensors):
        return {name: values.astype(np.float32) for name, values in tensors.items()}

    assert_same_model(rewritten(folder, tmp_path / "b", tensors=without), folder)
    with pytest.raises(q7x2.SourceError, match=r"layer_multipliers.*needs I64"):
        bound(rewritten(folder, tmp_path / "c", tensors=as_floats))


def test_matrices_that_llama_cpps_converter_joins_are_split(folder_of, tmp_path):
    joins = {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    joins |= {f"hc_{x}_down_inject": (f"hc_{x}_down", f"hc_{x}_inject") for x in ("attn", "ffn")}

    def join(metadata, arrays):
        for name, parts in joins.items():
            arrays[f"blk.0.{name}.weight"] = np.vstack(
                [arrays.pop(f"blk.0.{x}.weight") for x in parts]
            )

    folder, tokens = folder_of("qwen4_exp"), random_tokens(1, 20)
    path = rewritten_gguf(converted(folder, tmp_path), tmp_path / "joined.gguf", join)
    assert_same_model(path, folder)
    assert relative_error(llama_cpp_logits(path, tokens), reference_logits(folder, tokens)) < 1e-2


def test_deepseek_v4s_fp8_matrices_and_fp4_experts_are_read(folder_of, tmp_path):
    folder = rewritten(folder_of("deepseek_v4"), tmp_path)
    config, stored = json.loads((folder / "config.json").read_text()), {}
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    random, expected = np.random.default_rng(0), {}
    for name, values in load_file(folder / "model.safetensors").items():
        stored[name], is_expert = values, ".experts." in name
        if not (is_expert or name.endswith("wo_a.weight")):
            continue
        powers = random.integers(
            120, 130, (len(values) // (1 if is_expert else 32), values.shape[1] // 32)
        )
        scales = np.kron(2.0 ** (powers - 127), np.ones((1 if is_expert else 32, 32)))
        stored[name.replace("weight", "scale")] = torch.tensor(powers.astype("u1")).view(
            torch.float8_e8m0fnu
        )
        if is_expert:
            codes = random.integers(16, size=values.shape, dtype=np.uint8)
            stored[name] = torch.tensor((codes[:, ::2] | codes[:, 1::2] << 4).view(np.int8))
        else:
            stored[name] = values.to(torch.float8_e4m3fn)
        expected[name] = scales * (levels[codes] if is_expert else stored[name].float().numpy())
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))

    found = bound(folder).tensors
    for name in ("blk.1.ffn_down_exps.weight", "blk.1.attn_output_a.weight"):
        wanted = np.stack([expected[x] for x in found[name].sources if x.endswith("weight")])
        np.testing.assert_array_equal(found[name].floats().ravel(), wanted.ravel())
    assert found["blk.1.ffn_down_exps.weight"].format == "MXFP4"


@slow
@pytest.mark.parametrize("name", ["glm5", "qwen4_exp", "deepseek_v4"])
def test_a_layer_at_a_time_gives_transformers_logits(name, folder_of):
    """Lent picks, the n-gram table and token ids must each reach their layers."""
    model, tokens = open_streamed(folder_of(name)), random_tokens(6, 84)
    states = Runner(model, in_batches([tokens])).run().states[0]
    ((_, outer),) = model.head_tiles()
    found = tile_logits(model.spec, outer, states)
    assert relative_error(found, reference_logits(folder_of(name), tokens)) < 1e-4


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("qwen4_exp", {"output_gate_type": "silu"}, "SiLU.*--q7x2-only"),
        ("glm5", {"rope_parameters": CASES["deepseek_v3"][1]["rope_parameters"]}, "mscale_all_dim"),
        ("glm5_next", {"hc_mult": 2}, "number of streams.*--q7x2-only"),
        ("glm5_next", {"index_kpool_always_select_tail": False}, "always_select_tail"),
        ("deepseek_v4", {"scoring_func": "sigmoid"}, "scoring_func"),
        ("deepseek_v4", {"mlp_layer_types": ["moe", "hash_moe", "moe"]}, "mlp_layer_types"),
    ],
)
def test_other_settings_are_refused_by_name(name, changes, cause, tmp_path):
    with pytest.raises(q7x2.UnsupportedError, match=cause):
        converted(write_case(tmp_path / "folder", name, **changes), tmp_path)
