"""Folders whose config and tensors disagree, or that hold more than a model."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import q7x2
from q7x2.cli import main
from tests.support.conversion import keys_of, tensors_of
from tests.support.families import assert_same_model, bound, rewritten
from tests.support.families import folder_of as folder_of
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import random_tokens, relative_error
from tests.support.tiny import reference_logits, write_tiny_model

TOKENS = random_tokens(1, 12)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
pytestmark = pytest.mark.filterwarnings("error::UserWarning:q7x2")


@pytest.mark.parametrize("name", ["qwen2", "gemma4"])
def test_a_trained_head_is_used_although_the_config_says_tied(name, folder_of, tmp_path):
    def trained(tensors):
        head = tensors[EMBEDDING].copy()
        head[-1] = head[0]  # as when only a new token's row is trained
        return tensors | {HEAD: head}

    folder = rewritten(folder_of(name), tmp_path / "model", tensors=trained)
    expected = reference_logits(folder, TOKENS)
    assert relative_error(expected, reference_logits(folder_of(name), TOKENS)) > 0.02
    q7x2.convert(folder, path := tmp_path / "model.gguf", "F32")
    assert relative_error(llama_cpp_logits(path, TOKENS), expected) < 2e-3
    assert_same_model(folder, path)


@pytest.mark.parametrize("layout", ["copy", "wider copy", "head alone"])
def test_a_head_that_is_the_embedding_stays_tied(layout, folder_of, tmp_path):
    def with_head(tensors):
        values = tensors.pop(EMBEDDING) if layout == "head alone" else tensors[EMBEDDING]
        return tensors | {HEAD: values.astype("f8" if layout == "wider copy" else "f4")}

    folder = rewritten(folder_of("qwen2"), tmp_path / "model", tensors=with_head)
    q7x2.convert(folder, path := tmp_path / "model.gguf", "F32")
    assert_same_model(path, folder_of("qwen2"))


def test_biases_that_llama_cpp_lacks_are_dropped_only_if_zero(folder_of, tmp_path):
    def biased(tensors):
        modules = [n for n in tensors if n.endswith("o_proj.weight") or ".mlp." in n]
        return tensors | {f"{n[:-6]}bias": np.zeros(len(tensors[n]), "f2") for n in modules}

    folder = rewritten(folder_of("qwen2"), tmp_path / "model", tensors=biased)
    q7x2.convert(folder, path := tmp_path / "model.gguf", "F32")
    expected = reference_logits(folder_of("qwen2"), TOKENS)
    assert relative_error(llama_cpp_logits(path, TOKENS), expected) < 2e-3

    name = "model.layers.1.mlp.up_proj.bias"
    rewritten(folder, folder, tensors=lambda old: old | {name: np.eye(96, dtype="f2")[5]})
    assert "blk.1.ffn_up.bias" in bound(folder).tensors
    with pytest.raises(q7x2.UnsupportedError, match=f"'{name}'.*llama.cpp refuses"):
        q7x2.convert(folder, tmp_path / "other.gguf", "F32")


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4"])
def test_integer_matrices_without_a_scheme_are_refused(dtype, folder_of, tmp_path):
    name = "model.layers.0.mlp.up_proj.weight"
    rewritten(folder_of("qwen2"), tmp_path, tensors=lambda t: t | {name: t[name].astype(dtype)})
    with pytest.raises(q7x2.SourceError, match=f"'{name}' holds .* no quantization_config"):
        q7x2.convert(tmp_path, tmp_path / "model.gguf", "F32")


@pytest.mark.parametrize("weights", ["model.safetensors", "weights.safetensors"])
def test_an_adapter_beside_the_weights_is_refused_until_one_is_chosen(weights, folder_of, tmp_path):
    folder = rewritten(folder_of("qwen2"), tmp_path / "model")
    (folder / "model.safetensors").rename(folder / weights)
    factor = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    save_file({factor: np.ones((2, 64), "f4")}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(q7x2.ArgumentError, match=r"both .* with --lora too.* name their file"):
        q7x2.load(folder)
    q7x2.convert(folder / weights, path := tmp_path / "model.gguf", "F32")
    assert_same_model(path, folder_of("qwen2"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("q_proj.", "q_proj.lora_A.default.", "adapter that is not merged"),
        (".mlp.", ".feed_forward.", "layout, that q7x2 does not know"),
        ("lm_head.", None, "saved without its head"),
        ("layers.1.", None, "not saved"),
    ],
)
def test_a_refusal_names_its_cause_in_a_few_lines(old, new, cause, folder_of, tmp_path, capsys):
    def edited(tensors):
        if new is None:
            return {name: values for name, values in tensors.items() if old not in name}
        return {name.replace(old, new): values for name, values in tensors.items()}

    rewritten(folder_of("llama3"), tmp_path, tensors=edited)
    with pytest.raises(q7x2.SourceError, match=cause) as caught:
        q7x2.load(tmp_path)
    assert "again" not in str(caught.value)
    main(["inspect", str(tmp_path)])
    assert capsys.readouterr().out.count("model.layers.") <= 18


def test_a_mistral_that_lists_its_layers_has_windows_only_in_those(tmp_path):
    layers = {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 4}
    folder = write_tiny_model(tmp_path / "model", "ministral", head_dim=32, **layers)
    rewritten(folder, folder, lambda config: config | {"model_type": "mistral"})
    expected = reference_logits(folder, TOKENS)
    assert relative_error(q7x2.forward(q7x2.load(folder), TOKENS), expected) < 1e-5
    assert main(["dequantize", str(folder), "--hf", "-o", str(tmp_path / "back")]) == 0
    assert relative_error(reference_logits(tmp_path / "back", TOKENS), expected) < 1e-5


def test_generation_settings_are_written_or_named(folder_of, tmp_path):
    folder = rewritten(folder_of("qwen2"), tmp_path / "model")
    settings = {"suppress_tokens": [9, 7, 999], "mirostat": 2, "bad_words_ids": [[4, 5]]}
    neutral = {"num_beams": 1, "typical_p": 1.0, "begin_suppress_tokens": None}
    (folder / "generation_config.json").write_text(json.dumps(settings | neutral))
    with pytest.warns(UserWarning, match="no key for bad_words_ids in"):
        q7x2.convert(folder, path := tmp_path / "model.gguf", "F32")
    types, ids = keys_of(path)["tokenizer.ggml.suppress_tokens"]
    assert ([kind.name for kind in types], ids) == (["ARRAY", "INT32"], [7, 9])
    assert keys_of(path)["general.sampling.mirostat"][1] == 2
    assert bound(path).spec.suppressed_tokens == bound(folder).spec.suppressed_tokens == (7, 9)
    assert "output.weight" not in tensors_of(path)
