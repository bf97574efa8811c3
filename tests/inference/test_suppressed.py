"""`suppress_tokens` of generation_config.json, judged by transformers."""

import json
import shutil

import torch
import transformers

import q7x2
from q7x2.cli import main

PROMPT = [5, 80, 271, 33]


def test_suppressed_tokens_are_never_generated(tiny_llama, tmp_path):
    def reply(folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return model.generate(torch.tensor([PROMPT]), max_new_tokens=6)[0, 4:].tolist()

    folder, usual = shutil.copytree(tiny_llama, tmp_path / "model"), reply(tiny_llama)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": usual}))
    expected = reply(folder)
    assert not set(expected) & set(usual)
    q7x2.convert(folder, path := tmp_path / "model.gguf", "F32")
    assert q7x2.generate(q7x2.load(path), [PROMPT], 6, stop_tokens=()) == [expected]
    assert main(["dequantize", str(path), "--hf", "-o", str(tmp_path / "back")]) == 0
    assert reply(tmp_path / "back") == expected
