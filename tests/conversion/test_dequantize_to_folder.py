"""`dequantize --hf`, judged by transformers."""

import json
import shutil

import numpy as np
import pytest
import transformers
from safetensors.numpy import load_file

import q7x2
from q7x2.cli import main
from tests.support.cases import CASES
from tests.support.families import folder_of as folder_of
from tests.support.numeric import random_tokens, relative_error
from tests.support.rewriting import rewritten_gguf
from tests.support.tiny import as_published, reference_logits, write_tiny_model

TOKENS = random_tokens(1, 84)
pytestmark = pytest.mark.filterwarnings("ignore:.*q7x2[.]")


def to_folder(source, target, *flags):
    assert main(["dequantize", str(source), "--hf", "-o", str(target), *flags]) == 0
    return target


@pytest.mark.parametrize("name", CASES)
def test_a_gguf_becomes_the_folder_that_it_came_from(name, folder_of, tmp_path):
    q7x2.convert(folder_of(name), tmp_path / "model.gguf", "F32")
    folder = to_folder(tmp_path / "model.gguf", tmp_path / "back")
    expected = reference_logits(folder_of(name), TOKENS)
    assert relative_error(reference_logits(folder, TOKENS), expected) < 1e-4

    ours, theirs = (load_file(each / "model.safetensors") for each in (folder, folder_of(name)))
    theirs = {key: values for key, values in theirs.items() if not key.startswith("model.vis")}
    theirs = as_published(theirs)
    assert ours.keys() == theirs.keys()
    for key, values in theirs.items():
        np.testing.assert_allclose(ours[key], values, atol=1e-6, err_msg=key, strict=True)
    ours, theirs = (json.loads((f / "config.json").read_text()) for f in (folder, folder_of(name)))
    assert ours["architectures"] == theirs["architectures"]


@pytest.mark.slow
def test_a_quantized_file_gives_our_logits_and_its_tokenizer(tiny_routed, tmp_path):
    q7x2.convert(tiny_routed, path := tmp_path / "model.gguf", "Q4_0")
    folder = to_folder(path, tmp_path / "back")
    ours = q7x2.forward(q7x2.load(path), TOKENS)
    assert relative_error(reference_logits(folder, TOKENS), ours) < 1e-4

    chat = [{"role": "user", "content": "Où est la gare ?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert ids == q7x2.load_tokenizer(tiny_routed).encode_chat(chat)
    assert q7x2.load(folder).stop_tokens == q7x2.load(tiny_routed).stop_tokens


@pytest.mark.parametrize(("stops", "expected"), [(2, 2), ([2, 0], [0, 2])])
def test_smollm2s_tokenizer_keeps_its_settings(stops, expected, smol, tmp_path):
    sizes = {"vocab_size": 49152, "hidden_size": 32, "max_position_embeddings": 8192}
    source = write_tiny_model(tmp_path / "model", "llama", tie_word_embeddings=True, **sizes)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smol / name, source / name)
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    q7x2.convert(source, path := tmp_path / "model.gguf", "F32")
    folder = to_folder(path, tmp_path / "back")
    assert transformers.GenerationConfig.from_pretrained(folder).eos_token_id == expected
    assert json.loads((folder / "tokenizer_config.json").read_text())["model_max_length"] == 8192


def test_a_token_that_only_the_template_ends_turns_with_still_stops(tiny_llama, tmp_path):
    q7x2.convert(tiny_llama, path := tmp_path / "model.gguf", "F32")
    rewritten_gguf(path, path, lambda keys, _: keys.update({"tokenizer.ggml.eos_token_id": 0}))
    assert q7x2.load(to_folder(path, tmp_path / "back")).stop_tokens == (0, 2)


def test_a_folder_keeps_its_tokenizer_files(tiny_llama, tmp_path):
    folder = to_folder(tiny_llama, tmp_path / "back", "--dtype", "bfloat16")
    assert (folder / "tokenizer.json").read_bytes() == (tiny_llama / "tokenizer.json").read_bytes()
    assert str(transformers.AutoModelForCausalLM.from_pretrained(folder).dtype) == "torch.bfloat16"


def test_fused_experts_and_multipliers_are_undone(folder_of, tmp_path):
    def fuse(metadata, arrays):
        for layer in range(2):
            halves = [arrays.pop(f"blk.{layer}.ffn_{part}_exps.weight") for part in ("gate", "up")]
            arrays[f"blk.{layer}.ffn_gate_up_exps.weight"] = np.concatenate(halves, 1) / 4
            arrays[f"blk.{layer}.ffn_gate_up_exps.scale"] = np.full(4, 4, np.float32)

    q7x2.convert(folder_of("qwen3_moe"), path := tmp_path / "model.gguf", "F32")
    rewritten_gguf(path, path, fuse)
    found = load_file(to_folder(path, tmp_path / "back") / "model.safetensors")
    np.testing.assert_equal(found, load_file(folder_of("qwen3_moe") / "model.safetensors"))


def test_a_setting_that_no_config_has_is_refused(folder_of, tmp_path, capsys):
    q7x2.convert(folder_of("llama3"), path := tmp_path / "model.gguf", "F32")
    rewritten_gguf(path, path, lambda _, arrays: arrays["rope_freqs.weight"].put(0, 3))
    assert main(["dequantize", str(path), "--hf", "-o", str(tmp_path / "back")]) == 1
    assert "cannot express: rope_freqs.weight" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]
