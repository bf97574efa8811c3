"""Gradients through packed weights, and adapters as llama.cpp reads them."""

import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers

import q7x2
from q7x2.cli import main
from tests.support.containers import reference_gguf
from tests.support.ggml import llama_cpp_logits
from tests.support.numeric import random_tokens, relative_error
from tests.support.tiny import write_tiny_model

TOKENS = random_tokens(1, 24)


def randomised(adapter):
    random = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: 0.1 * random.standard_normal(leaf.shape, "f4"), adapter)


def total(adapter, model):
    return (q7x2.forward(adapter.apply(model), TOKENS) ** 2).mean()


@pytest.fixture(scope="module")
def wide_gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 8}
    q7x2.convert(write_tiny_model(folder, "llama", **sizes), path := folder / "m.gguf", "Q4_K_M")
    return path


@pytest.mark.slow
def test_the_example_lowers_the_loss_of_a_q4_k_m_file(wide_gguf, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(wide_gguf), str(tmp_path / "adapter.gguf")])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_lora.py"))
    losses = [float(value) for value in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < losses[0] / 2
    assert len(q7x2.Lora.load(tmp_path / "adapter.gguf").factors) == 8 * 4


@pytest.mark.slow
def test_a_gradient_keeps_no_float_copy_of_the_weights(wide_gguf):
    model = q7x2.load(wide_gguf)
    compiled = jax.jit(jax.grad(total)).lower(q7x2.Lora.init(model, 2), model).compile()
    float_bytes = 4 * 8 * 3 * 256 * 2048
    assert compiled.memory_analysis().temp_size_in_bytes < float_bytes / 3


def test_gradients_equal_those_of_transformers(tiny_llama, tmp_path):
    q7x2.convert(tiny_llama, path := tmp_path / "model.gguf", "Q4_0")
    assert main(["dequantize", str(path), "--hf", "-o", str(tmp_path / "floats")]) == 0
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "floats")
    (reference(torch.tensor(TOKENS)).logits ** 2).mean().backward()
    expected = reference.model.layers[0].self_attn.v_proj.weight.grad.numpy()

    model = q7x2.load(path)
    adapter = q7x2.Lora.init(model, 4, "blk.0.attn_v")
    ((a, _),) = adapter.factors.values()
    ((_, found),) = jax.jit(jax.grad(total))(adapter, model).factors.values()
    assert relative_error(found, expected @ np.asarray(a).T) < 1e-4


@pytest.mark.parametrize("source", ["tiny_llama", "tiny_routed"])
def test_llama_cpp_with_the_adapter_gives_our_logits(source, request, tmp_path):
    q7x2.convert(request.getfixturevalue(source), path := tmp_path / "model.gguf", "F32")
    model = q7x2.load(path)
    adapter = randomised(q7x2.Lora.init(model, 4, ["attn_*", "ffn_[ud]*"], alpha=6))
    adapter.save(saved := tmp_path / "adapter.gguf")
    found = q7x2.forward(q7x2.Lora.load(saved).apply(model), TOKENS)
    assert relative_error(found, llama_cpp_logits(path, TOKENS, lora_path=str(saved))) < 1e-3
    assert relative_error(found, llama_cpp_logits(path, TOKENS)) > 0.1


def test_adapters_add_up(tiny_llama):
    model = q7x2.load(tiny_llama)
    once = randomised(q7x2.Lora.init(model, 4, "blk.1.ffn_up"))
    twice = q7x2.forward(once.apply(once.apply(model)), TOKENS)
    assert relative_error(twice, q7x2.forward(replace(once, alpha=8).apply(model), TOKENS)) < 1e-5


def test_refusals(tiny_llama, tiny_routed, wide_gguf, tmp_path):
    model = q7x2.load(tiny_llama)
    adapter = q7x2.Lora.init(model)
    with pytest.raises(q7x2.ArgumentError, match=r"'q_proj'.*attn_q"):
        q7x2.Lora.init(model, targets="q_proj")
    with pytest.raises(q7x2.ArgumentError, match="for a llama model, not granitemoe"):
        adapter.apply(q7x2.load(tiny_routed))
    with pytest.raises(q7x2.ArgumentError, match="Use the model that it was trained on"):
        adapter.apply(q7x2.load(wide_gguf))
    with pytest.raises(q7x2.SourceError, match="not a LoRA adapter"):
        q7x2.Lora.load(wide_gguf)
    with pytest.raises(q7x2.ArgumentError, match="NaN"):
        jax.tree.map(lambda leaf: leaf * np.nan, adapter).save(tmp_path / "adapter.gguf")
    assert not list(tmp_path.iterdir())


def test_an_adapter_on_the_embeddings_and_with_norms(tiny_llama, tmp_path):
    """As mergekit's adapters are, once llama.cpp's converter has written them."""
    q7x2.convert(tiny_llama, path := tmp_path / "model.gguf", "F32")
    random = np.random.default_rng(0)
    shapes = {
        "token_embd.weight.lora_a": (320, 4),
        "token_embd.weight.lora_b": (64, 4),
        "output.weight.lora_a": (2, 64),
        "output.weight.lora_b": (320, 2),
        "blk.0.attn_norm.weight": (64,),
    }

    def describe(writer):
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", 6.0)

    tensors = {name: 0.1 * random.standard_normal(shape, "f4") for name, shape in shapes.items()}
    theirs = reference_gguf(tmp_path / "theirs.gguf", tensors, setup=describe)
    with pytest.warns(UserWarning, match="1 norms.*not applied"):
        adapter = q7x2.Lora.load(theirs)
    adapter.save(ours := tmp_path / "ours.gguf")
    found = q7x2.forward(adapter.apply(q7x2.load(path)), TOKENS)
    for file in (theirs, ours):
        assert relative_error(found, llama_cpp_logits(path, TOKENS, lora_path=str(file))) < 1e-3
    assert relative_error(found, llama_cpp_logits(path, TOKENS)) > 0.1
