"""Continuous batching: against llama.cpp, and what length, sharing, lines and schemas cost.

    python -m benchmarks.bulk smol-1.7B-Q4_K_M.gguf --work peer --sequences 8 16 64
    python -m benchmarks.bulk smol-Q4_0.gguf --work mixed shared schema lines

Prompts are random tokens, and replies run to their budgets, except under a schema. The two sides of
each ratio take turns, after a round that compiles. Keep the machine quiet.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import jax
import numpy as np

import q7x2
from benchmarks.conversion import measure
from q7x2.inference.completion import Completion, Settings
from q7x2.inference.generation import complete

PROMPTS = 64
SCHEMA = {  # its strings outlast the replies, so both sides sample equally many tokens
    "type": "object",
    "properties": {
        "topic": {"enum": ["news", "sport", "science"]},
        "score": {"type": "integer", "minimum": 1, "maximum": 5},
        "notes": {"type": "array", "items": {"type": "string", "maxLength": 80}, "minItems": 60},
    },
    "required": ["topic", "score", "notes"],
    "additionalProperties": False,
}
random = np.random.default_rng(0)


def prompts_of(model, lengths):
    return [random.integers(100, model.spec.vocab_size, length).tolist() for length in lengths]


def generating(model, prompts, budgets, **settings):
    """Seconds for these replies."""
    budgets = np.broadcast_to(budgets, len(prompts)).tolist()
    start = time.perf_counter()
    common = Settings(stop_tokens=(), **settings).checked(model)
    completions = [
        Completion.of(model, prompt, common._replace(max_new_tokens=budget))
        for prompt, budget in zip(prompts, budgets, strict=True)
    ]
    complete(model, common, completions)
    assert [len(each.reply) for each in completions] == budgets
    return time.perf_counter() - start


def in_turns(name, first, second, rounds):
    _, *timed = [(first(), second()) for _ in range(rounds + 1)]
    ratios = sorted(a / b for a, b in timed)
    a, b = map(statistics.median, zip(*timed, strict=True))
    spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"| {name} | {a:.1f} s | {b:.1f} s | {spread} |", flush=True)


def peer(model, options):
    """One round takes minutes, so compiling is left in, unless JAX's cache has the programs."""
    from benchmarks.peer import Peer

    random = np.random.default_rng(0)
    lengths, budgets = random.integers(20, 601, PROMPTS), random.integers(10, 151, PROMPTS)
    prompts = prompts_of(model, lengths)
    for _ in range(options.rounds):
        ours = generating(model, prompts, budgets)
        for sequences in options.sequences:
            with Peer(options.model, context=768, sequences=sequences) as other:
                theirs = other.batched_seconds(prompts, budgets)
            name = f"llama.cpp with {sequences} sequences, over q7x2"
            print(f"| {name} | {theirs:.1f} s | {ours:.1f} s | {theirs / ours:.2f} |", flush=True)


def mixed(model, options):
    long, *short = prompts_of(model, [2000, *[20] * 31])
    together = partial(generating, model, [*short[:9], long, *short[9:]], 32)

    def apart():
        return generating(model, [long], 32) + generating(model, short, 32)

    in_turns(
        "One long prompt among short ones, over the two apart", together, apart, options.rounds
    )


def shared(model, options):
    unshared = prompts_of(model, [520] * PROMPTS)
    sharing = [unshared[0][:500] + prompt[500:] for prompt in unshared]
    both = (partial(generating, model, prompts, 10) for prompts in (sharing, unshared))
    in_turns("Prompts that share 500 tokens, over ones that do not", *both, options.rounds)


def schema(model, options):
    tokenizer = q7x2.load_tokenizer(options.model)
    for count in (1, 32):
        free = partial(generating, model, prompts_of(model, [8] * count), 100, tokenizer=tokenizer)
        name = f"A schema, over none, {count} at once"
        in_turns(name, partial(free, schema=SCHEMA), free, options.rounds)


def lines(_, options):
    """Whole processes, each with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as name:
        given, found = Path(name) / "in.jsonl", []
        command = [sys.executable, "-m", "q7x2", "generate", options.model, "--input", given]
        for count in (10_000, 1000):
            texts = ({"prompt": f"{n} is"} for n in random.integers(10**4, size=count))
            given.write_text("".join(json.dumps(text) + "\n" for text in texts))
            flags = "-o", Path(name) / f"{count}.jsonl", "--raw", "-n", 3
            found.append(measure([*command, *flags], Path(name)))
    for what, unit, (many, few) in zip(
        ("time", "memory"), ("s", "MB"), zip(*found, strict=True), strict=True
    ):
        name = f"10,000 lines over 1,000, {what}"
        print(f"| {name} | {many:.0f} {unit} | {few:.0f} {unit} | {many / few:.2f} |", flush=True)


WORK = {work.__name__: work for work in (peer, mixed, shared, schema, lines)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", metavar="GGUF")
    parser.add_argument("--work", nargs="+", choices=WORK, default=["mixed", "shared", "schema"])
    parser.add_argument("--sequences", nargs="+", type=int, default=[16, 64], help="llama.cpp's")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    model = q7x2.load(options.model, precision="fast")
    print(f"JAX {jax.__version__}\n\n| Work | First | Second | Ratio |\n|---|---|---|---|")
    for work in options.work:
        WORK[work](model, options)


if __name__ == "__main__":
    main()
