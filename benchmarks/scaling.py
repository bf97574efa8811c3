"""Time and memory with a usual vocabulary, tensor count and text, and with ten times as much.

python -m benchmarks.scaling
"""

import itertools
import multiprocessing
import re
import string
import tempfile
import time
from pathlib import Path

import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

import q7x2
from q7x2.io.container import TensorInfo
from q7x2.io.gguf.writer import plan_shards, save_gguf


def tokenizer_keys(tokens):
    """A byte-level BPE in which each word merges from its start and its last letter."""
    letters, singles = string.ascii_letters, sorted(ByteLevel.alphabet())
    spellings = (itertools.product(letters, repeat=length) for length in itertools.count(2))
    words = map("".join, itertools.chain.from_iterable(spellings))
    words = list(itertools.islice(words, tokens - len(singles)))
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [*singles, *words],
        "tokenizer.ggml.merges": [f"{word[:-1]} {word[-1]}" for word in words],
    }


def write(path, tokens=1000, tensors=1):
    metadata = {"general.architecture": "llama", **tokenizer_keys(tokens)}
    infos = [TensorInfo(f"blk.{i}.ffn_up.weight", "F32", (2, 32)) for i in range(tensors)]
    save_gguf(plan_shards(path, metadata, infos), [np.ones((2, 32), "f4")] * tensors)
    return path


def vocabulary(folder, count):
    path = write(folder / "model.gguf", tokens=count)
    return lambda: q7x2.load_tokenizer(path).encode("a few words")


def tensors(folder, count):
    path = write(folder / "model.gguf", tensors=count)
    return lambda: (q7x2.describe(path), q7x2.convert(path, folder / "copy.gguf", "COPY"))


def text(folder, count):
    tokenizer, path = q7x2.load_tokenizer(write(folder / "model.gguf")), folder / "text.txt"
    alphabet = np.frombuffer(f"{string.ascii_lowercase}     ".encode(), np.uint8)
    path.write_bytes(np.random.default_rng(0).choice(alphabet, count).tobytes())
    return lambda: q7x2.text_chunks(tokenizer, path)


USUAL = {vocabulary: 128_000, tensors: 1_000, text: 1_000_000}


def measure(work, count):
    def megabytes(key):
        return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3

    for name in q7x2.__all__:  # so that importing is not timed
        getattr(q7x2, name)
    with tempfile.TemporaryDirectory() as folder:
        run = work(Path(folder), count)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = megabytes("VmRSS"), time.perf_counter()
        run()
        return (
            f"{count:,}: {time.perf_counter() - start:.2f} s, {megabytes('VmHWM') - before:.0f} MB"
        )


if __name__ == "__main__":
    print("| Input | Usual | Ten times |\n|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for work, count in USUAL.items():
            cells = [pool.apply(measure, (work, times * count)) for times in (1, 10)]
            print(f"| {work.__name__} | {' | '.join(cells)} |", flush=True)
