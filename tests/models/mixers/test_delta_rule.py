"""The delta rule alone: its chunks against the recurrence as it is defined."""

import jax
import numpy as np

from q7x2.models.mixers import delta_rule
from q7x2.models.mixers.recurrent import CHUNK, scan_chunks
from tests.support.numeric import relative_error


def test_chunks_keep_their_digits_after_a_token_that_forgets_everything():
    random, length = np.random.default_rng(0), CHUNK + 9
    q, k, v = random.standard_normal((3, 1, length, 2, 8), np.float32)
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    beta, rate = random.uniform(0, 1, (2, 1, length, 2)).astype(np.float32)
    log_decay = -0.1 * rate
    log_decay[:, 5] = -3e4
    start = random.standard_normal((1, 2, 8, 8), np.float32)

    state, expected = start[0].astype(np.float64), np.zeros((length, 2, 8))
    for t, head in np.ndindex(length, 2):
        at = 0, t, head
        state[head] *= np.exp(log_decay[at])
        state[head] += np.outer(k[at], beta[at] * (v[at] - k[at] @ state[head]))
        expected[t, head] = q[at] @ state[head]
    scan = jax.jit(scan_chunks, static_argnums=0)
    found = scan(delta_rule._one_chunk, start, q, k, v, beta, log_decay)
    assert relative_error(found[0][0], state) < 1e-6
    assert relative_error(found[1][0], expected) < 1e-6
