"""How far the fast path, and llama.cpp, stray from the exact path: mean KL divergence.

    python -m benchmarks.precision smol-Q4_0.gguf granite-Q4_K_M.gguf --text wiki.test.txt

As in llama-perplexity, the second half of each chunk of 512 tokens is scored. The fast path
multiplies a whole chunk and a single token differently, so both are measured.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from scipy.special import log_softmax

import q7x2
from benchmarks.peer import Peer
from q7x2.calibration.text import text_chunks

CHUNK, SKIPPED = 512, 256
step = jax.jit(q7x2.step, donate_argnames="cache")


def at_once(model, chunk):
    logits, _ = step(model, chunk[None], q7x2.init_cache(model, max_tokens=CHUNK))
    return log_softmax(np.asarray(logits[0, SKIPPED:-1]), axis=-1)


def token_by_token(model, chunk):
    cache, rows = q7x2.init_cache(model, max_tokens=CHUNK), []
    for token in chunk[:-1]:
        logits, cache = step(model, token.reshape(1, 1), cache)
        rows.append(np.asarray(logits[0, 0]))
    return log_softmax(np.array(rows[SKIPPED:]), axis=-1)


def divergences(path, text, count):
    exact, fast = q7x2.load(path), q7x2.load(path, precision="fast")
    with Peer(path) as peer:
        for chunk in text_chunks(q7x2.load_tokenizer(path), text, CHUNK, count):
            truth = at_once(exact, chunk)
            others = (
                at_once(fast, chunk),
                token_by_token(fast, chunk),
                peer.log_probabilities(chunk),
            )
            yield [(np.exp(truth) * (truth - other)).sum(-1).mean() for other in others]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="+", metavar="GGUF")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=2)
    options = parser.parse_args()
    print(
        "| File | Fast, a chunk at once | Fast, token by token | llama.cpp |\n" + "|---" * 4 + "|"
    )
    for path in options.models:
        means = np.mean(list(divergences(path, options.text, options.chunks)), axis=0)
        print(f"| {Path(path).stem} |", *(f"{mean:.5f} |" for mean in means), flush=True)


if __name__ == "__main__":
    main()
