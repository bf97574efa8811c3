"""Flash attention and whole models in Pallas's interpreters."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import q7x2
from benchmarks.synthetic import random_model
from q7x2.models.assemble import assemble
from q7x2.models.mixers.attention import attend
from q7x2.models.mixers.attention_xla import Context
from q7x2.models.pages import PagedKV
from tests.support.cases import CASES, SIZES
from tests.support.interpreters import interpreted
from tests.support.numeric import random_tokens, relative_error

SPEC = q7x2.Attention(heads=3, kv_heads=1, head_dim=64)
# The changes to the spec, the new tokens, and the cache's capacity and lengths.
MASKS = {
    "prefill": ({}, 50, 128, [70, 0]),
    "decode": ({"sinks": True, "softcap": 2.0}, 1, 512, [300, 5]),
    "paged": ({}, 1, 384, [300, 130]),
    "ring": ({"window": 100}, 70, 128, [333, 128]),
    "copied": ({"window": 20, "head_dim": 40, "kv_heads": 3}, 140, 32, [45, 3]),
    "encoder": ({"causal": False, "window": 30}, 90, None, [0, 0]),
    "image": ({"window": 24}, 90, None, [0, 0]),
}


def softmax_attention(spec, q, k, v, sinks, is_visible):
    """In NumPy, for one sequence."""
    k, v = (np.repeat(each, spec.heads // spec.kv_heads, axis=1) for each in (k, v))
    scores = np.einsum("thd,shd->hts", q, k) * spec.head_dim**-0.5
    if spec.softcap:
        scores = spec.softcap * np.tanh(scores / spec.softcap)
    odds = np.exp(scores) * is_visible
    total = odds.sum(-1, keepdims=True) + (np.exp(sinks)[:, None, None] if spec.sinks else 0)
    return np.einsum("hts,shd->thd", odds / total, v)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "decode" else pytest.mark.slow) for n in MASKS]
)
def test_attention_agrees_with_numpy(name, used):
    changes, new, capacity, lengths = MASKS[name]
    spec, random = replace(SPEC, **changes), np.random.default_rng(0)
    q, k, v = (
        random.standard_normal((2, max(lengths) + new, heads, spec.head_dim)).astype(jnp.bfloat16)
        for heads in (spec.heads, spec.kv_heads, spec.kv_heads)
    )
    sinks, counts = (
        random.standard_normal(spec.heads, np.float32),
        np.array([new, -(-2 * new // 3)]),
    )
    tokens = np.arange(new)
    group_ends = np.where((tokens > 10) & (tokens < 75), 74, tokens) if name == "image" else tokens

    past, table = None, np.array([[7, 2, 4], [0, 5, -1]], np.int32) if name == "paged" else None
    if capacity:
        # Places that hold no token have what an earlier sequence left. Row 0 is another device's.
        shape = 2, spec.kv_heads, 3 * capacity, spec.head_dim
        keys, values = np.full(shape, np.nan, q.dtype), np.full(shape, 9, q.dtype)
        for row, length in enumerate(lengths):
            for at in range(length):
                slot = (1 + row) * capacity + at % capacity
                slot = slot if table is None else table[row, at // 128] * 128 + at % 128
                keys[1, :, slot], values[1, :, slot] = k[row, at], v[row, at]
        pools = {"k": jnp.asarray(keys.mT).view("u2"), "v": jnp.asarray(values).view("u2")}
        past = PagedKV(
            pools,
            1,
            table,
            jnp.int32(lengths),
            "bfloat16",
            128,
            table is None,
            None,
            capacity,
            512,
            1,
        )
    new_q, *new_kv = (
        jnp.stack([each[row, at : at + new] for row, at in enumerate(lengths)])
        for each in (q, k, v)
    )
    context = Context(
        *new_kv,
        past,
        jnp.asarray(sinks) if spec.sinks else None,
        jnp.asarray(tokens < counts[:, None]),
        jnp.stack([group_ends] * 2) if name == "image" else None,
    )
    found = attend(spec, new_q, context)
    assert used == ["flash_attention"]

    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        end = length + (new if spec.causal else count)
        places = np.arange(end) - length
        distance = tokens[:count, None] - places
        is_visible = places <= group_ends[:count, None] if spec.causal else distance > -spec.window
        is_visible &= distance < (spec.window or np.inf)
        inputs = q[row, length : length + count], k[row, :end], v[row, :end]
        expected = softmax_attention(spec, *map(np.float64, inputs), sinks, is_visible)
        assert relative_error(found[row, :count], expected) < 2**-6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3", "gpt_oss", "deepseek_v3"])
def test_whole_models_are_as_near_to_float32_as_xla_is(name, platform):
    model_type, settings = CASES[name]
    _, spec, tensors = random_model(SIZES | settings | {"model_type": model_type}, "Q8_0")
    tokens = random_tokens(1, 12)

    def logits(dtype):
        model = assemble(spec, tensors, dtype)
        first, cache = q7x2.step(model, tokens[:, :-1], q7x2.init_cache(model, max_tokens=128))
        return np.concatenate([first, q7x2.step(model, tokens[:, -1:], cache)[0]], axis=1)

    expected, by_xla = logits("float32"), logits("bfloat16")
    with interpreted(platform) as used:
        found = logits("bfloat16")
    assert {"dense", "flash_attention"} <= set(used)
    assert relative_error(found, expected) < 2 * relative_error(by_xla, expected) < 0.05


def test_attention_in_bfloat16_is_differentiable():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 9, 1, 16), np.float32)

    def gradient(dtype):
        def loss(k):
            queries, *new = (each.astype(dtype) for each in (jnp.asarray(q), k, jnp.asarray(v)))
            context = Context(*new, None, None, jnp.ones((1, 9), bool))
            mixed = attend(q7x2.Attention(1, 1, 16), queries, context)
            return (mixed.astype(jnp.float32) ** 2).sum()

        return jax.jit(jax.grad(loss))(k)

    assert relative_error(gradient(jnp.bfloat16), gradient(jnp.float32)) < 2**-5
