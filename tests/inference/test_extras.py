"""Scores, log-probabilities, penalties, processors, edits and stop strings."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import q7x2
from q7x2.inference.completion import Choice, StopStrings
from q7x2.inference.scoring import score_pairs
from tests.support.generation import BURST, recorded_bursts
from tests.support.hooks import hooked, reference_model, twins  # noqa: F401
from tests.support.numeric import random_tokens, relative_error
from tests.test_accelerators import as_on_a_gpu  # noqa: F401

# ruff: noqa: F811
PROMPTS = [random_tokens(length, seed=length).tolist() for length in (5, 70, 300)]
DIRECTION = np.random.default_rng(0).standard_normal(64, np.float32)


@pytest.fixture(scope="module")
def model(tiny_llama):
    return q7x2.load(tiny_llama)


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return q7x2.load_tokenizer(tiny_llama)


@torch.no_grad()
def reference_logprobs(reference, context, continuation):
    logs = reference(torch.tensor([context + continuation])).logits[0].log_softmax(-1)
    return logs[np.arange(len(continuation)) + len(context) - 1, continuation].numpy()


@pytest.mark.slow
def test_scores_equal_those_of_transformers(twins):
    """The longest pair takes several chunks."""
    with torch.no_grad():
        likeliest = twins.reference(torch.tensor(PROMPTS[:1])).logits[0, -1].argmax().item()
    contexts = [PROMPTS[0], PROMPTS[1], [7], PROMPTS[0]]
    continuations = [[likeliest], PROMPTS[2][:100], PROMPTS[0], []]
    pairs = zip(contexts, continuations, strict=True)
    expected = [reference_logprobs(twins.reference, *pair).sum() for pair in pairs]
    np.testing.assert_allclose(q7x2.score(twins.model, contexts, continuations), expected, 1e-4)
    is_greedy = score_pairs(twins.model, contexts, continuations).is_greedy
    assert is_greedy.tolist() == [True, False, False, True]


def never_twice_running(logits, tokens, lengths):
    last = jnp.take_along_axis(tokens, lengths[:, None] - 1, axis=1)
    return jnp.where(jnp.arange(320)[None] == last, -jnp.inf, logits.at[:, :100].add(0.5))


def steered(x, positions):
    return x + (positions >= 4)[..., None] * DIRECTION


EXTRAS = {
    "repetition_penalty": 1.5,
    "logits_processor": never_twice_running,
    "edit": {"blk.0.output": steered},
    "logprobs": True,
}


@pytest.mark.slow
def test_a_penalty_a_processor_and_an_edit_give_transformers_tokens(model, tiny_llama):
    def their_processor(tokens, logits):
        logits[:, :100] += 0.5
        return logits.scatter(1, tokens[:, -1:], -np.inf)

    def their_edit(x):
        return x + (torch.arange(x.shape[1]) >= 4)[:, None] * torch.tensor(DIRECTION)

    replies = q7x2.generate(model, PROMPTS[:2], 20, stop_tokens=(), **EXTRAS)
    theirs = {"repetition_penalty": 1.5, "logits_processor": [their_processor], "use_cache": False}
    with hooked(reference_model(tiny_llama), {"model.layers.0": their_edit}) as reference:
        reference.generation_config.eos_token_id = None
        for prompt, reply in zip(PROMPTS, replies, strict=False):
            expected = reference.generate(torch.tensor([prompt]), max_new_tokens=20, **theirs)
            assert reply == expected[0, len(prompt) :].tolist()
            assert (
                relative_error(reply.logprobs, reference_logprobs(reference, prompt, reply)) < 1e-4
            )


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_a_gpu")
def test_an_accelerators_burst_has_no_data_dependent_control_flow(model, monkeypatch):
    calls = recorded_bursts(monkeypatch)
    q7x2.generate(model, PROMPTS[:1], 2, stop_tokens=(), **EXTRAS)
    burst = BURST.trace(*calls[0]).jaxpr
    assert "scan[" in str(burst)
    assert "cond[" not in str(burst)
    assert "while[" not in str(burst)


@pytest.mark.slow
def test_a_stop_string_ends_its_own_row(model, tokenizer):
    full = q7x2.generate(model, PROMPTS, 20, stop_tokens=())
    texts = [tokenizer.decode(reply) for reply in full]
    stop = next(texts[1][i : i + 2] for i in range(3, 40) if texts[1][i : i + 2].isascii())
    options = {"stop_tokens": (), "stop_strings": [stop], "tokenizer": tokenizer}
    replies = q7x2.generate(model, PROMPTS, 20, **options)
    assert [reply.text for reply in replies] == [text.partition(stop)[0] for text in texts]
    assert len(replies[1]) < 20 == max(map(len, replies))
    assert all(whole[: len(reply)] == reply for whole, reply in zip(full, replies, strict=True))
    assert list(q7x2.stream(model, PROMPTS[1], 20, **options)) == replies[1]


@pytest.mark.parametrize(
    ("stops", "given", "tail", "rest"),
    [
        (["he c"], "é", b" t", ""),  # begins and ends inside tokens
        (["cafe", "é t"], "", b"", ""),  # the earliest counts
        (["the cafe"], "é the café", b"", ""),  # held back, and then released
        (["fé!"], "é the ca", b"", "fé"),  # still held at the end
    ],
)
def test_tokens_are_held_back_only_while_they_may_be_a_stop_string(
    tokenizer, stops, given, tail, rest
):
    watch, released = StopStrings(tokenizer, stops), []
    for token in tokenizer.encode("é the café"):
        if not watch.is_found:
            released += watch.add(Choice(token, None))
    texts = [tokenizer.decode(c.token for c in choices) for choices in (released, watch.rest())]
    assert (texts, watch.tail) == ([given, rest], tail)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop_strings": ["\n"]}, "tokenizer="),
        ({"stop_strings": [""]}, "not empty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logits_processor": lambda x: x[0]}, r"processor must return .*\(1, 320\), not \(320,\)"),
        ({"edit": {"blk.9.output": jnp.tanh}}, "No tap matches"),
    ],
)
def test_wrong_settings_are_named_before_any_work(model, settings, message):
    with pytest.raises(q7x2.ArgumentError, match=message):
        q7x2.stream(model, [1], **settings)


def test_tap_passes_edits_to_generation_but_no_patterns(model):
    with pytest.raises(q7x2.ArgumentError, match="must return the shape"):
        q7x2.tap(q7x2.generate, edit={"blk.0.output": jnp.sum})(model, [[1]])
    with pytest.raises(q7x2.ArgumentError, match="generate takes edits, but gives no taps"):
        q7x2.tap(q7x2.generate, "blk.0.output")


@pytest.mark.parametrize(
    ("contexts", "continuations", "message"),
    [
        ([[1], []], [[1], [1]], "Pair 1: the context is empty"),
        ([[1]], [[1], [2]], "1 contexts but 2 continuations"),
        ([1], [2], "flat list"),
        (["text"], [[1]], "tokenizer.encode"),
        ([[1]], [[320]], "Token id 320"),
        ([[1] * 1000], [[1] * 26], "context of 1024"),
    ],
)
def test_wrong_pairs_are_named(model, contexts, continuations, message):
    with pytest.raises(q7x2.Error, match=message):
        q7x2.score(model, contexts, continuations)
