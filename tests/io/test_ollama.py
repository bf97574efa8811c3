"""Files as Ollama's converter writes them are the models that they were made from."""

import re

import numpy as np
import pytest

import q7x2
from q7x2.io.container import TensorInfo
from q7x2.io.gguf.writer import write_gguf
from q7x2.tokenizer import to_gguf
from tests.support.families import assert_same_model, bound, write_case
from tests.support.families import folder_of as folder_of
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import random_tokens, relative_error
from tests.support.tiny import reference_logits
from tests.support.vocabularies import save, texts

G = "tokenizer.ggml."
TOKENS = random_tokens(1, 40)
TOWER = {"v.blk.0.attn_q.weight": np.ones((32, 32), np.float32)}
pytestmark = pytest.mark.filterwarnings("ignore:.*q7x2[.]")


def converted(folder, tmp_path):
    """The keys and tensors of the folder's GGUF, to edit."""
    q7x2.convert(folder, path := tmp_path / "usual.gguf", "F32")
    with q7x2.open_checkpoint(path) as file:
        return dict(file.container.typed_metadata), {name: np.array(file[name]) for name in file}


def written(path, keys, tensors):
    infos = [TensorInfo(name, "F32", values.shape) for name, values in tensors.items()]
    with path.open("wb") as stream:
        write_gguf(stream, keys, infos, map(np.ascontiguousarray, tensors.values()))
    return path


def renamed(mapping, *changes):
    for old, new in changes:
        mapping = {re.sub(old, new, name): value for name, value in mapping.items()}
    return mapping


def assert_converts_for_llama_cpp(path, folder):
    q7x2.convert(path, copy := path.with_name("copy.gguf"), "COPY")
    assert relative_error(llama_cpp_logits(copy, TOKENS), reference_logits(folder, TOKENS)) < 2e-3
    assert_same_model(copy, path)


def test_gemma3_1b_with_its_own_rope_keys_and_a_spare_token(tmp_path):
    ropes = {
        "full_attention": {"rope_type": "default", "rope_theta": 5e5},
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
    }
    folder = write_case(tmp_path / "model", "gemma3", num_hidden_layers=6, rope_parameters=ropes)
    keys, tensors = converted(folder, tmp_path)
    keys = renamed(keys, ("freq_base$", "global.freq_base"), ("freq_base_swa", "local.freq_base"))
    del keys["gemma3.vocab_size"]
    keys[G + "tokens"] = [*keys[G + "tokens"], "<image_soft_token>"]
    keys[G + "token_type"] = np.append(keys[G + "token_type"], np.int32(3))
    path = written(tmp_path / "blob", keys, tensors)
    assert_same_model(path, folder)
    assert q7x2.load_tokenizer(path).vocab_size == 320
    assert_converts_for_llama_cpp(path, folder)


def test_a_larger_gemma3_with_a_tower_and_no_rope_keys_or_epsilon(tmp_path):
    ropes = {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    sizes = {"num_hidden_layers": 6, "max_position_embeddings": 131072}
    folder = write_case(tmp_path / "model", "gemma3", rope_parameters=ropes, **sizes)
    keys, tensors = converted(folder, tmp_path)
    keys = {key: value for key, value in keys.items() if not re.search("rope|epsilon", key)}
    path = written(tmp_path / "blob", keys, tensors | TOWER)
    assert_same_model(path, folder)
    assert bound(path).skipped == [*TOWER]
    with pytest.warns(UserWarning, match="tower.*llama.cpp does not"):
        assert TOWER.keys() <= q7x2.convert(path, tmp_path / "copy.gguf", "COPY").formats.keys()


def test_gemma4s_expert_scales(folder_of, tmp_path):
    keys, tensors = converted(folder_of("gemma4_moe"), tmp_path)
    tensors = renamed(tensors, ("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"))
    tensors |= TOWER | {"model.vision_tower.std_bias": np.ones(2, np.float32)}
    assert_same_model(written(tmp_path / "blob", keys, tensors), folder_of("gemma4_moe"))


@pytest.mark.parametrize("name", ["qwen3_next", "qwen35", "qwen35_moe"])
def test_hybrid_qwen(name, folder_of, tmp_path):
    keys, tensors = converted(folder_of(name), tmp_path)
    prefix = keys["general.architecture"]
    keys[f"{prefix}.attention.head_count_kv"] = np.array([0, 2], np.uint32)
    del keys[f"{prefix}.full_attention_interval"]
    if keys.pop("q7x2.expert_weights_norm", None) is not None:
        keys[f"{prefix}.norm_top_k_prob"] = False
    if name != "qwen3_next":
        keys[f"{prefix}.rope.dimension_sections"] = [2, 1, 1]
    path = written(tmp_path / "blob", keys, renamed(tensors, ("ssm_dt.bias", "ssm_dt")))
    assert_same_model(path, folder_of(name))
    if name == "qwen35":
        assert_converts_for_llama_cpp(path, folder_of(name))


def test_lfm2_with_its_own_name_for_the_final_norm_and_an_unadjusted_width(folder_of, tmp_path):
    keys, tensors = converted(folder_of("lfm2"), tmp_path)
    keys |= {"lfm2.feed_forward_length": 144, G + "pre": "default"}
    path = written(tmp_path / "blob", keys, renamed(tensors, ("token_embd_norm", "output_norm")))
    assert_same_model(path, folder_of("lfm2"))
    assert_converts_for_llama_cpp(path, folder_of("lfm2"))
    assert q7x2.open_checkpoint(tmp_path / "copy.gguf").metadata[G + "pre"] == "lfm2"


@pytest.mark.parametrize("is_fused", [False, True])
def test_gptoss(is_fused, tmp_path):
    rope = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    folder = write_case(tmp_path / "model", "gpt_oss", rope_parameters=rope)
    keys, tensors = converted(folder, tmp_path)
    del keys["gpt-oss.rope.scaling.type"], keys["gpt-oss.expert_feed_forward_length"]
    keys = renamed(keys, ("^gpt-oss", "gptoss")) | {"general.architecture": "gptoss"}
    keys |= {G + "pre": "default", G + "eos_token_ids": [2, 77]}
    changes = ("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention", "ffn")
    tensors = renamed(tensors, *changes)
    for name in [name for name in tensors if is_fused and ".attn_q." in name]:
        parts = [tensors.pop(name.replace("attn_q", f"attn_{part}")) for part in "qkv"]
        tensors[name.replace("attn_q", "attn_qkv")] = np.concatenate(parts)
        gate, up = (tensors.pop(name.replace("attn_q", f"ffn_{p}_exps")) for p in ("gate", "up"))
        alternating = np.stack([gate, up], 2).reshape(len(gate), -1, *gate.shape[2:])
        tensors[name.replace("attn_q", "ffn_gate_up_exps")] = alternating
    path = written(tmp_path / "blob", keys, tensors)
    assert_same_model(path, folder)
    assert 77 in q7x2.load(path).stop_tokens
    assert_converts_for_llama_cpp(path, folder)


@pytest.mark.parametrize(
    ("architecture", "kind", "changes"),
    [
        ("gemma3", "gemma3", {G + "add_space_prefix": None, G + "add_padding_token": False}),
        ("gemma4", "gemma4", {G + "model": "llama", G + "pre": "gemma4"}),
        ("gptoss", "gpt-4o", {G + "pre": "default"}),
        ("llama", "llama-bpe", {G + "pre": None}),
    ],
)
def test_tokenizers_that_ollama_labels_otherwise(architecture, kind, changes, tmp_path):
    original = save(kind, tmp_path)
    original.add_special_tokens(["<|start_header_id|>", "<|eot_id|>"])
    original.save(str(tmp_path / "tokenizer.json"))
    keys = {"general.architecture": architecture} | to_gguf(tmp_path, 640, []) | changes
    keys = {key: value for key, value in keys.items() if value is not None}
    tokenizer = q7x2.load_tokenizer(written(tmp_path / "blob", keys, {}))
    for text in texts():
        assert tokenizer.encode(text) == original.encode(text).ids, text
