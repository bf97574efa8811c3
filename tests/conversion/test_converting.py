"""Folders as people have them."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import q7x2
from tests.support.conversion import (
    TOKENS,
    keys_of,
    open_in_llama_cpp,
    tensors_of,
)
from tests.support.encoders import write_encoder
from tests.support.ggml import llama_cpp_logits
from tests.support.tiny import reference_logits, write_tiny_model
from tests.support.tokenizer import CHAT_TEMPLATE, write_tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning:q7x2", "error:.*Left out")


def edit(path, *removed, **added):
    content = {key: v for key, v in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(content | added))


def values(path):
    return {key: value for key, (_, value) in keys_of(path).items()}


def assert_llama_cpp_agrees(folder, path, tokens=TOKENS):
    expected = reference_logits(folder, tokens)
    error = np.linalg.norm(llama_cpp_logits(path, tokens) - expected) / np.linalg.norm(expected)
    assert error < 2e-3


@pytest.mark.parametrize("model", ["tiny_llama", "tiny_routed"])
def test_llama_cpp_gives_transformers_logits(model, request, out):
    folder = request.getfixturevalue(model)
    result = q7x2.convert(folder, out, "F32")
    assert (result.files, result.size, result.bits_per_weight) == ((out,), out.stat().st_size, 32)
    assert_llama_cpp_agrees(folder, out)


@pytest.mark.parametrize("style", ["older", "nested", "nulls", "windows"])
def test_spellings_of_config_json(style, folder, out):
    path = folder / "config.json"
    edit(path, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 5e4})
    expected = q7x2.convert(folder, out, "F32").files[0].read_bytes()
    config = json.loads(path.read_text())
    if style == "older":
        older = {"rope_theta": 5e4, "rope_scaling": {"type": "linear", "factor": 2}}
        edit(path, "rope_parameters", "dtype", torch_dtype="float32", **older)
    elif style == "nested":
        path.write_text(json.dumps({"model_type": "llava", "text_config": config}))
    elif style == "nulls":
        edit(path, head_dim=None, rope_scaling=None, sliding_window=None, eos_token_id=[2])
    else:
        path.write_bytes(json.dumps(config, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    q7x2.convert(folder, out, "F32", overwrite=True)
    assert out.read_bytes() == expected
    assert values(out)["llama.rope.scaling.factor"] == 2


def test_llama3_scaling_uses_the_configured_context(tmp_path, out):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope |= {"original_max_position_embeddings": 32, "rope_theta": 1e4}
    folder = write_tiny_model(tmp_path / "model", "llama", rope_parameters=rope)
    q7x2.convert(folder, out, "F32")
    assert_llama_cpp_agrees(folder, out, np.tile(TOKENS, 4))


def test_an_edited_vocabulary_is_padded_and_added_tokens_stay_whole(folder, out):
    write_tiny_tokenizer(folder, 300)
    spec = json.loads((folder / "tokenizer.json").read_text())
    added = [
        spec["added_tokens"][0] | {"id": 300, "content": "<start_of_turn>", "special": True},
        spec["added_tokens"][0] | {"id": 301, "content": "<think>", "special": False},
    ]
    edit(folder / "tokenizer.json", added_tokens=spec["added_tokens"] + added)
    q7x2.convert(folder, out, "F32")
    keys = values(out)
    assert keys["tokenizer.ggml.pre"] == "gpt-2"
    assert keys["tokenizer.ggml.token_type"][300:] == [3, 4] + [5] * 18
    with open_in_llama_cpp(out) as llama:
        assert llama.tokenize(b"<start_of_turn><think>", special=True) == [300, 301]


def test_more_tokens_than_embedding_rows(folder, out):
    write_tiny_tokenizer(folder, 330)
    with pytest.raises(q7x2.SourceError, match=r"330 tokens.*320 embedding rows"):
        q7x2.convert(folder, out, "F32")
    assert not out.exists()


def test_templates_are_embedded(folder, out):
    named = [{"name": "default", "template": "A"}, {"name": "tool_use", "template": "B"}]
    edit(folder / "tokenizer_config.json", chat_template=named)
    keys = values(q7x2.convert(folder, out, "F32").files[0])
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == ("A", "B")

    edit(folder / "tokenizer_config.json", "chat_template")
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    q7x2.convert(folder, out, "F32", overwrite=True)
    assert values(out)["tokenizer.chat_template"] == CHAT_TEMPLATE


def test_a_setting_that_gguf_lacks_is_kept_and_named(tmp_path, out):
    folder = write_tiny_model(tmp_path / "model", "mistral", sliding_window=4, head_dim=32)
    with pytest.warns(UserWarning, match=r"q7x2\.attention\.sliding_window = 4"):
        q7x2.convert(folder, out, "F32")
    logits = q7x2.forward(q7x2.load(out), TOKENS)
    np.testing.assert_allclose(logits, reference_logits(folder, TOKENS), atol=1e-4)


def test_towers_and_draft_layers_are_reported(folder, out):
    expected = tensors_of(q7x2.convert(folder, out, "F32").files[0])
    extras = dict.fromkeys(["model.vision_tower.w", "mtp.fc.weight"], np.ones((2, 32), np.float32))
    save_file(load_file(folder / "model.safetensors") | extras, folder / "model.safetensors")
    with pytest.warns(UserWarning, match="2 tensors of 'mtp', 'vision_tower'"):
        q7x2.convert(folder, out, "F32", overwrite=True)
    assert tensors_of(out) == expected


def test_a_character_of_several_tokens_streams_whole(tiny_llama, out):
    tokenizer = q7x2.load_tokenizer(q7x2.convert(tiny_llama, out, "F32").files[0])
    ids = tokenizer.encode("🙂")
    assert len(ids) == 4
    assert list(filter(None, tokenizer.decode_stream(ids))) == ["🙂"]


def test_general_keys(folder, out):
    card = "---\r\nlicense: mit\r\nlanguage: [en, no]\r\ntags: chat\r\n---\r\n# A model"
    (folder / "README.md").write_bytes(card.encode("utf-8-sig"))
    edit(folder / "generation_config.json", temperature=0.5, top_k=20, top_p=None)
    keys = values(q7x2.convert(folder, out, "BF16").files[0])
    assert {key[8:]: value for key, value in keys.items() if key.startswith("general.")} == {
        "architecture": "llama",
        "type": "model",
        "name": "model",
        "size_label": "103K",
        "license": "mit",
        "languages": ["en", "no"],
        "tags": ["chat"],
        "sampling.temp": 0.5,
        "sampling.top_k": 20,
        "file_type": 32,
        "quantization_version": 2,
    }
    (folder / "README.md").write_text("---\nlicense: [\n---\n")
    with pytest.warns(UserWarning, match="licence and tags are left out"):
        q7x2.convert(folder, out, "BF16", dry_run=True)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [("gte", {}, "no gte architecture"), ("bert", {"hidden_act": "silu"}, "activation 'silu'")],
)
def test_an_encoder_that_llama_cpp_lacks_is_refused(model_type, settings, cause, tmp_path, out):
    folder = write_encoder(tmp_path / "encoder", model_type, **settings)
    with pytest.raises(q7x2.UnsupportedError, match=f"{cause}.*--q7x2-only"):
        q7x2.convert(folder, out, "F32")


def test_stop_tokens_that_llama_cpp_would_miss_are_refused(folder, out):
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 70, 80, 90]}')
    with pytest.raises(q7x2.UnsupportedError, match=r"will not stop at .*90.*--q7x2-only"):
        q7x2.convert(folder, out, "F32")
    q7x2.convert(folder, out, "F32", q7x2_only=True)
    assert {70, 80, 90} <= set(q7x2.load(out).stop_tokens)
