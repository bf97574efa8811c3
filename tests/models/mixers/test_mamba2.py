"""Mamba-2 alone: its chunks against the recurrence as it is defined, and its compiled programs."""

import jax
import numpy as np

import q7x2
from q7x2.models.expected import expected_in_layer
from q7x2.models.mixers import mamba2
from q7x2.models.mixers.recurrent import CHUNK, scan_chunks
from tests.support.hlo import count_work
from tests.support.numeric import relative_error


def test_chunks_keep_their_digits_after_a_token_that_forgets_everything():
    random, length = np.random.default_rng(0), CHUNK + 9
    q, k = random.standard_normal((2, 1, length, 2, 8), np.float32)  # two groups
    v = random.standard_normal((1, length, 4, 3), np.float32)
    log_decay = -random.uniform(0, 0.1, (1, length, 4)).astype(np.float32)
    log_decay[:, 5] = -3e4
    start = random.standard_normal((1, 4, 3, 8), np.float32)

    state, expected = start[0].astype(np.float64), np.zeros((length, 4, 3))
    for t, head in np.ndindex(length, 4):
        state[head] *= np.exp(log_decay[0, t, head])
        state[head] += np.outer(v[0, t, head], k[0, t, head // 2])
        expected[t, head] = state[head] @ q[0, t, head // 2]
    found = jax.jit(scan_chunks, static_argnums=0)(mamba2._one_chunk, start, q, k, v, log_decay)
    assert relative_error(found[0][0], state) < 1e-5
    assert relative_error(found[1][0], expected) < 1e-5


def compiled(tokens):
    mixer = q7x2.Mamba2(heads=4, head_dim=32, state_size=128)
    spec = q7x2.LayerSpec(64, mixer, dense=q7x2.Dense(64))
    wanted = {name: each for name, each in expected_in_layer(spec).items() if each.required}
    layer = q7x2.Layer.from_arrays(spec, {name: np.ones(t.shape) for name, t in wanted.items()})
    x = jax.ShapeDtypeStruct((1, tokens, 64), np.float32)
    return jax.jit(q7x2.run_layer).lower(layer, x, q7x2.init_cache(layer, 1, tokens)).compile()


def test_a_prefill_keeps_no_state_for_each_token_and_no_score_for_each_pair():
    """One state has 16,384 numbers, and so have one head's scores for one of these tokens."""
    tokens = 1 << 14
    scratch = compiled(tokens).memory_analysis().temp_size_in_bytes
    assert scratch / 4 / tokens < 4096


def test_a_decode_step_has_no_data_dependent_control_flow():
    assert count_work(compiled(1).as_text())[1] == 0
