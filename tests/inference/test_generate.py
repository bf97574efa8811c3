import logging

import jax
import numpy as np
import pytest

import q7x2
from q7x2.inference.sampling import Sampler
from tests.support.numeric import random_tokens
from tests.support.tiny import reference_logits

PROMPTS = [random_tokens(length, seed=length).tolist() for length in (5, 70, 300)]


@pytest.fixture(scope="module")
def model(tiny_llama):
    return q7x2.load(tiny_llama)


def test_greedy_replies_in_a_ragged_batch_are_transformers_choices(model, tiny_llama):
    replies = q7x2.generate(model, PROMPTS, 20, stop_tokens=())
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        logits = reference_logits(tiny_llama, [prompt + reply])[0]
        assert reply == logits[len(prompt) - 1 : -1].argmax(-1).tolist()
        assert len(reply) == 20
        assert reply == list(q7x2.stream(model, prompt, 20, stop_tokens=()))


@pytest.mark.slow
def test_a_routed_model_gives_a_ragged_batch_what_each_prompt_gets_alone(tiny_routed):
    model, prompts = q7x2.load(tiny_routed), PROMPTS[:2]
    settings = {"max_new_tokens": 18, "temperature": 2.0, "stop_tokens": (), "seed": 3}
    alone = [q7x2.generate(model, [prompt], **settings)[0] for prompt in prompts]
    assert q7x2.generate(model, prompts[::-1], **settings) == alone[::-1]
    assert q7x2.generate(model, prompts, **settings | {"seed": 4}) != alone
    first, second = q7x2.generate(model, [prompts[0]] * 2, **settings)
    assert first == alone[0] != second


@pytest.mark.parametrize("place", [0, 1, 17])
def test_a_stop_token_ends_its_own_row_and_is_not_returned(model, place):
    full = q7x2.generate(model, PROMPTS, 20, stop_tokens=())
    stop = full[1][place]
    expected = [reply[: reply.index(stop)] if stop in reply else reply for reply in full]
    assert q7x2.generate(model, PROMPTS, 20, stop_tokens=[stop]) == expected
    assert list(q7x2.stream(model, PROMPTS[1], 20, stop_tokens={stop})) == expected[1]


def test_a_reply_ends_with_the_context(model):
    assert len(q7x2.generate(model, [[7] * 1020], 50, stop_tokens=())[0]) == 5
    assert q7x2.generate(model, [[7]], 0) == [[]]
    assert q7x2.generate(model, []) == []


def test_a_second_generation_compiles_nothing(model, caplog):
    def compilations(prompt, **settings):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            q7x2.generate(model, [prompt], **settings)
        return caplog.text.count("Compiling")

    assert compilations([5] * 20, max_new_tokens=9, temperature=0.7, top_p=0.9, top_k=33)
    changed = {"temperature": 1.1, "top_p": 0.5, "seed": 9, "stop_tokens": [4, 5]}
    assert not compilations([6] * 77, max_new_tokens=40, top_k=33, **changed)


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ((1.0, None, 1.0, 0.0), [0.1, 0.4, 0.05, 0.3, 0.15]),
        ((0.5, None, 1.0, 0.0), [0.01, 0.16, 0.0025, 0.09, 0.0225]),
        ((1.0, 2, 1.0, 0.0), [0, 0.4, 0, 0.3, 0]),
        ((1.0, None, 0.75, 0.0), [0, 0.4, 0, 0.3, 0.15]),
        ((1.0, None, 0.0, 0.0), [0, 1, 0, 0, 0]),
        ((1.0, None, 1.0, 0.2), [0.1, 0.4, 0, 0.3, 0.15]),
        ((1.0, 3, 0.8, 0.0), [0, 0.4, 0, 0.3, 0]),
    ],
)
def test_samples_follow_the_filtered_distribution(settings, odds):
    logits = np.log(np.float32([0.1, 0.4, 0.05, 0.3, 0.15]))
    keys = jax.random.split(jax.random.key(0), 20_000)
    ids = jax.jit(jax.vmap(Sampler.of(*settings), (None, 0)))(logits, keys)
    shares = np.bincount(ids, minlength=5) / len(ids)
    np.testing.assert_allclose(shares, np.divide(odds, sum(odds)), atol=0.012)
    np.testing.assert_array_equal(shares > 0, np.array(odds) > 0)


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([[1, 320]], {}, "Token id 320 is out of range"),
        ([[1] * 1025], {}, "context of 1024"),
        ([[]], {}, "empty"),
        ([1, 2], {}, "list of prompts"),
        (["text"], {}, "tokenizer.encode"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_p": 2}, "top_p"),
        ([[1]], {"max_new_tokens": 1.5}, "max_new_tokens"),
        ([[1]], {"stop_tokens": [999]}, "Stop token 999"),
    ],
)
def test_wrong_arguments_are_named(model, prompts, settings, message):
    with pytest.raises(q7x2.Error, match=message):
        q7x2.generate(model, prompts, **settings)


def test_damaged_weights_raise_instead_of_babbling(model):
    damaged = jax.tree.map(lambda leaf: leaf * np.nan if leaf.dtype == "f4" else leaf, model)
    with pytest.raises(q7x2.Error, match="not finite"):
        q7x2.generate(damaged, [[1]])
