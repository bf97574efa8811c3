"""A layer at a time gives what the whole model gives, forward and backward."""

import dataclasses
import errno
import os
from collections import defaultdict

import jax
import numpy as np
import pytest
import torch
import transformers

import q7x2
from q7x2.calibration import backward
from q7x2.calibration.collection import Collector
from q7x2.inference import batches as scratch
from q7x2.inference import streaming as head
from q7x2.inference.batches import in_batches
from q7x2.inference.evaluation import evaluate_all
from q7x2.inference.load import open_streamed
from q7x2.inference.runner import Runner
from q7x2.source import open_source
from tests.support.families import folder_of as folder_of
from tests.support.marks import slow_but_for
from tests.support.numeric import random_tokens, relative_error

TOKENS = random_tokens(5, 128)  # two batches, of which the second is mostly padding
RAGGED = [TOKENS[0], TOKENS[1, :41], *TOKENS[2:], TOKENS[1, :3]]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a tiny model has several tiles, and uses files."""
    monkeypatch.setattr(head, "TILE_ROWS", 80)
    monkeypatch.setattr(scratch, "LEAST_MAPPED_BYTES", 1 << 12)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3", "qwen35_moe", "nemotron_moe"])
def test_an_imatrix_is_that_of_the_loaded_model(family, folder_of):
    model = open_streamed(folder_of(family))
    options = {"process_output": not model.spec.tied}
    found = Collector(model, RAGGED, **options).run(round_size=6)
    expected = q7x2.collect_imatrix(q7x2.load(folder_of(family)), RAGGED, **options)
    assert list(found) == list(expected)
    for name, entry in expected.entries.items():
        np.testing.assert_array_equal(found.entries[name].counts, entry.counts, name)
        assert relative_error(found.entries[name].sums, entry.sums) < 1e-4, name


@pytest.mark.slow
def test_a_recipe_and_an_adapter_apply_as_when_loaded(tiny_routed, tmp_path):
    loaded, random = q7x2.load(tiny_routed, "Q8_0"), np.random.default_rng(0)
    adapter = q7x2.Lora.init(loaded, 4, ("attn_q", "ffn_down_exps"), alpha=2)
    factors = adapter.factors | {"token_embd.weight": (np.zeros((4, 64)), np.zeros((320, 4)))}
    factors = jax.tree.map(lambda x: 0.1 * random.standard_normal(x.shape, "f4"), factors)
    adapter = dataclasses.replace(adapter, factors=factors)
    adapter.save(tmp_path / "lora.gguf")
    model = open_streamed(open_source(tiny_routed, tmp_path / "lora.gguf"), "Q8_0")
    reference = open_streamed(tiny_routed)
    found, same = evaluate_all([model, reference], RAGGED, reference)
    expected = q7x2.evaluate(adapter.apply(loaded), RAGGED, q7x2.load(tiny_routed))
    found, expected = (
        {k: x for k, x in vars(e).items() if x is not None} for e in (found, expected)
    )
    assert found == pytest.approx(expected, rel=1e-3)
    assert (same.kl_divergence, same.top_agreement) == (0, 1)


# For each family, some matrices and transformers' names for them.
GRADIENTS = {
    "qwen3_moe": {
        "blk.0.attn_v": "model.layers.0.self_attn.v_proj",
        "blk.0.ffn_gate_inp": "model.layers.0.mlp.gate",
        "blk.0.ffn_down_exps": "model.layers.0.mlp.experts.down_proj",
        "token_embd": "model.embed_tokens",
        "output": "lm_head",
    },
    "nemotron_moe": {
        "blk.0.ffn_latent_down": "model.layers.0.mixer.fc1_latent_proj",
        "blk.0.ffn_up_exps": "model.layers.0.mixer.experts.up_proj",
        "blk.0.ffn_latent_up": "model.layers.0.mixer.fc2_latent_proj",
        "blk.2.ssm_in": "model.layers.2.mixer.in_proj",
    },
    "gemma4": {
        "blk.0.attn_v": "model.layers.0.self_attn.v_proj",
        "blk.1.attn_v": "model.layers.1.self_attn.v_proj",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_token_embd": "model.embed_tokens_per_layer",
    },
}


@pytest.mark.parametrize("family", slow_but_for(["qwen3_moe"], GRADIENTS))
def test_inputs_and_gradients_give_the_weight_gradients_of_transformers(family, folder_of):
    found = defaultdict(float)
    model = open_streamed(folder_of(family))
    batches = in_batches(TOKENS)
    targets, _ = backward._draw_targets(Runner(model, batches).run(), jax.random.key(3)).rows
    # A further batch passes only forward.
    tape = backward.Tape(model, [*batches, *in_batches(TOKENS[:, ::-1])], len(batches))
    for weights in model.layers():
        list(tape.advancing(weights))
    for part in (part for _, parts in tape.backward(3) for part in parts):
        for rows in part.batches:
            for names, x in rows.inputs.items():
                for name in rows.gradients.keys() & names:
                    g, shape = rows.gradients[name], model.tensors["token_embd.weight"].shape
                    if name != "output":
                        shape = model.tensors[f"{part.prefix}{name}.weight"].shape
                    product = np.zeros(shape)
                    if x.ndim == 1:
                        np.add.at(product, np.asarray(x), np.asarray(g))
                    else:
                        product[part.tile or part.expert] = np.asarray(g).T @ np.asarray(x)
                    found[part.prefix + name] += product

    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        folder_of(family), dtype=torch.float32, attn_implementation="eager"
    )
    logs = oracle(torch.tensor(TOKENS), use_cache=False).logits.log_softmax(-1).flatten(0, 1)
    logs[torch.arange(TOKENS.size), torch.tensor(targets[: TOKENS.size]).long()].sum().backward()
    expected = {name.removesuffix(".weight"): p.grad for name, p in oracle.named_parameters()}
    for ours, theirs in GRADIENTS[family].items():
        assert relative_error(found[ours], expected[theirs].numpy()) < 1e-3, ours


def test_targets_are_drawn_from_the_whole_vocabulary(tiny_routed):
    texts = np.full((8192, 1), 7)
    model = open_streamed(tiny_routed)
    stream = Runner(model, in_batches([texts])).run()
    targets, _ = backward._draw_targets(stream, jax.random.key(0)).rows
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny_routed)
    expected = oracle(torch.tensor([[7]])).logits[0, 0].softmax(-1).detach().numpy() * len(texts)
    chi_squared = (np.square(np.bincount(targets, minlength=320) - expected) / expected).sum()
    assert chi_squared < 320 + 4 * 640**0.5


def test_a_full_disk_is_an_error_and_no_crash(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", refuse, raising=False)
    with pytest.raises(q7x2.OutputError, match=r"file of 4 MB in .* No space left"):
        scratch.scratch_array((1000, 1000), np.float32, tmp_path)
    assert not list(tmp_path.iterdir())
