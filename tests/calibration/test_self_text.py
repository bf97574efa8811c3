import math

import gguf
import numpy as np
import pytest

import q7x2
from q7x2.calibration import mapped
from q7x2.calibration import self_text as sampling
from q7x2.inference import batches as scratch
from q7x2.inference.load import open_streamed
from q7x2.inference.sampling import Sampler
from tests.support.families import folder_of as folder_of
from tests.support.families import rewritten
from tests.support.tiny import reference_logits

PROMPTS = [[5], [9, 8, 7, 6], [100, 200]]
GREEDY, RANDOM = Sampler.of(0, None, 1, 0), Sampler.of(1, None, 1, 0)


@pytest.fixture(autouse=True)
def two_batches_in_float32_files(monkeypatch):
    monkeypatch.setattr(mapped, "is_quantizable", lambda *_: False)
    monkeypatch.setattr(mapped.Int8Bank, "suits", lambda *_: False)
    monkeypatch.setattr(mapped, "marked", lambda weights: weights)
    monkeypatch.setattr(sampling, "MOST_ROWS", 2)
    monkeypatch.setattr(scratch, "LEAST_MAPPED_BYTES", 1 << 10)


@pytest.mark.parametrize(
    ("family", "room"),
    [
        ("mistral", 0),
        ("mistral", math.inf),  # as on an accelerator
        pytest.param("gemma4", 0, marks=pytest.mark.slow),
        pytest.param("lfm2", 0, marks=pytest.mark.slow),
        pytest.param("qwen4_exp", 0, marks=pytest.mark.slow),
    ],
)
def test_greedy_texts_are_those_of_transformers(family, room, folder_of, monkeypatch):
    """Up to the rounding of the cache. The texts outgrow any sliding window's ring."""
    monkeypatch.setattr(sampling, "_accelerator_bytes", lambda: room)
    model = open_streamed(folder_of(family))
    texts = sampling.sample_texts(model, PROMPTS, 48, GREEDY, 0)
    logits = reference_logits(folder_of(family), texts[:, :-1])
    regrets = logits.max(-1) - np.take_along_axis(logits, texts[:, 1:, None], 2)[..., 0]
    for text, prompt, own in zip(texts, PROMPTS, regrets, strict=True):
        assert text[: len(prompt)].tolist() == prompt
        assert own[len(prompt) - 1 :].max() < 0.05 * logits.std()


def test_texts_follow_the_seed_and_copies_of_a_prompt_differ(folder_of, tmp_path):
    def sample(source, seed):
        model = open_streamed(source)
        return sampling.sample_texts(model, [[5]] * 4, 48, RANDOM, seed).tolist()

    folder = folder_of("mistral")
    first = sample(folder, 0)
    assert first == sample(folder, 0)
    assert len(set(map(tuple, first + sample(folder, 2**63)))) == 8

    def spoil(tensors):
        return tensors | {"model.norm.weight": tensors["model.norm.weight"] * np.nan}

    with pytest.raises(q7x2.SourceError, match="not finite"):
        sample(rewritten(folder, tmp_path, tensors=spoil), 0)


def test_mapped_tables_are_near_the_floats_and_experts_are_ggmls_q8_0(tiny_routed, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(mapped, "PIECE_WEIGHTS", 160 * 64)
    model = open_streamed(tiny_routed)
    outer, layers = mapped.mapped_weights(model)
    table = model.tensors["token_embd.weight"].floats().astype(np.float32)
    found = outer.bank_of("token_embd").look_up(np.arange(len(table)))
    assert np.linalg.norm(found - table) < 0.01 * np.linalg.norm(table)
    floats = model.tensors["blk.1.ffn_up_exps.weight"].floats()
    expected = gguf.quantize(floats, gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(layers[1].tensor("ffn_up_exps.weight", 0).to_bytes(), expected)
