"""How much of a tuning survives a merge into a Q4_K_M file at the same size, judged by llama.cpp.

    python -m benchmarks.merging --text wiki.test.txt --work runs

An adapter learns to rewrite a sentence as a record, and is validated on other names and places.
Files stay in the work folder, and the base and the adapter are not made again.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax

import q7x2
from benchmarks.peer import Peer
from q7x2.calibration.text import text_chunks

NAMES = "Anna Ben Carl Dora Emma Frank Grace Henry Jack Kate Leo Mary Nick Paul Rose Tom"
CITIES = "Paris Rome Berlin Madrid London Tokyo Boston Dublin Vienna Sydney Moscow Delhi"
GOODS = "books apples chairs lamps shoes maps cups coats pens clocks boxes plates"
BATCH, VALIDATION = 4, 16


def examples(tokenizer, count, is_validation):
    """Pairs of a prompt's ids and its answer's. A quarter of the words are for validation alone."""
    random = np.random.default_rng(int(is_validation))
    pools = [
        [word for i, word in enumerate(words.split()) if (i % 4 == 0) == is_validation]
        for words in (NAMES, CITIES, GOODS)
    ]
    for _ in range(count):
        (name, city, goods), number = map(random.choice, pools), random.integers(2, 10)
        prompt = f"{name} sent {number} {goods} to {city}.\n"
        answer = f"to: {city} | {goods} x{number} | by {name};"
        yield tokenizer.encode(prompt), tokenizer.encode(answer)


def train(base, path, steps, rate):
    model, optimizer = q7x2.load(base), optax.adam(rate)
    pairs = list(examples(q7x2.load_tokenizer(base), steps * BATCH, False))
    tokens = np.zeros((len(pairs), max(len(p + a) for p, a in pairs)), np.int32)
    scored = np.zeros(tokens.shape, bool)
    for row, (prompt, answer) in enumerate(pairs):
        end = len(prompt + answer)
        tokens[row, :end], scored[row, len(prompt) : end] = prompt + answer, True

    def loss(adapter, model, tokens, scored):
        logits = q7x2.forward(adapter.apply(model), tokens[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean(where=scored[:, 1:])

    @jax.jit
    def update(adapter, state, *inputs):
        changes, state = optimizer.update(jax.grad(loss)(adapter, *inputs), state)
        return optax.apply_updates(adapter, changes), state

    adapter = q7x2.Lora.init(model, 8, ["attn_*", "ffn_*"])
    state = optimizer.init(adapter)
    for batch in zip(np.split(tokens, steps), np.split(scored, steps), strict=True):
        adapter, state = update(adapter, state, model, *batch)
    adapter.save(path)


def judged(path, pairs, chunks, adapter=None):
    """The loss on the answers, and log-probabilities on the chunks."""
    with Peer(path, n_threads=1, n_threads_batch=1) as peer:  # threads spin on a busy machine
        if adapter:
            peer.add_adapter(adapter)
        losses = [
            -peer.log_probabilities(prompt + answer, len(answer) + 1)[range(len(answer)), answer]
            for prompt, answer in pairs
        ]
        return np.concatenate(losses).mean(), np.stack(list(map(peer.log_probabilities, chunks)))


def divergence(reference, other):
    return (np.exp(reference) * (reference - other)).sum(-1).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, required=True, help="for the KL divergence")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--chunks", type=int, default=2, help="of 512 tokens")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rate", type=float, default=1e-4)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    names = "BF16", "Q4_K_M", f"adapter-{options.steps}-{options.rate:g}", "nearest", "merged"
    floats, base, adapter, nearest, merged = (options.work / f"{name}.gguf" for name in names)
    for path in (base, floats):
        if not path.exists():
            q7x2.convert(options.model, path, path.stem)
    if not adapter.exists():
        train(base, adapter, options.steps, options.rate)

    model, sums = q7x2.load(base), q7x2.Lora.load(adapter)
    tuned = sums.apply(model)
    rounded = {n: q7x2.quantize(tuned.tensor(n), model.tensor(n).format) for n in sums.factors}
    q7x2.save(model.replace(rounded), nearest, overwrite=True)
    result = q7x2.convert(base, merged, "COPY", lora=adapter, allow_requantize=True, overwrite=True)
    print(f"The merge reports that {result.change_kept:.1%} of the change survived.")

    tokenizer = q7x2.load_tokenizer(base)
    pairs = list(examples(tokenizer, VALIDATION, True))
    chunks = text_chunks(tokenizer, options.text, count=options.chunks)
    before, of_base = judged(base, pairs, chunks)
    limit = divergence(judged(floats, pairs[:1], chunks)[1], of_base)
    after, of_pair = judged(base, pairs, chunks, adapter)
    print(f"Validation loss: {before:.3f} for the base, and {after:.3f} with the adapter.")
    print(f"KL divergence of the base from BF16: {limit:.4f}")
    print("| File | Bytes | Loss | Fall kept | KL from the unmerged pair |\n|---|---|---|---|---|")
    scores = []
    for path in (nearest, merged):
        loss, own = judged(path, pairs, chunks)
        scores.append(((before - loss) / (before - after), divergence(of_pair, own)))
        kept, kl = scores[-1]
        print(f"| {path.stem} | {path.stat().st_size} | {loss:.3f} | {kept:.1%} | {kl:.4f} |")
    if not (scores[0][0] < 0.2 and kept >= 0.9 and kl <= limit):
        raise SystemExit("Missed: under 20% for nearest, and 90% within the base's KL for merged.")


if __name__ == "__main__":
    main()
