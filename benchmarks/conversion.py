"""The time and memory of `q7x2 convert` beside llama.cpp's quantizer, and memory against depth.

    python -m benchmarks.conversion --source model-BF16.gguf --quant Q4_K_M --layers 4 16 64

Each run is a whole process on every core, and the two programs take turns. q7x2 starts with an
empty compilation cache each time. Memory is the peak of Linux's RssAnon, sampled every 10 ms,
which leaves out the mapped source file.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from q7x2.io.container import TensorInfo
from q7x2.io.gguf.writer import plan_shards, save_gguf
from q7x2.models.recipes import get_recipe

WIDTH = 1024
MATRICES = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
PEER = """
import ctypes, os, sys, llama_cpp
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype, settings.nthread = int(sys.argv[3]), len(os.sched_getaffinity(0))
sys.exit(llama_cpp.llama_model_quantize(*map(os.fsencode, sys.argv[1:3]), ctypes.byref(settings)))
"""


def measure(command: list[object], scratch: Path) -> tuple[float, float]:
    """A process's seconds and peak anonymous megabytes."""
    with tempfile.TemporaryDirectory(dir=scratch) as cache, tempfile.TemporaryFile() as log:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *map(int, re.findall(r"RssAnon:\s*(\d+) kB", status))])
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read()[-2000:].decode(errors="replace"))
    return seconds, peak * 1024 / 1e6


def ours(source: Path, output: Path, quant: str) -> list[object]:
    return [sys.executable, "-m", "q7x2", "convert", source, "-o", output, "--quant", quant]


def peer(source: Path, output: Path, quant: str) -> list[object]:
    return [sys.executable, "-c", PEER, source, output, get_recipe(quant).file_type]


def compare(source: Path, quant: str, repeats: int, scratch: Path) -> None:
    with source.open("rb") as stream:  # so that neither program pays for the disk
        while stream.read(1 << 24):
            pass
    programs, output = {"q7x2": ours, "llama.cpp": peer}, scratch / "out.gguf"
    runs: dict[str, list[tuple[float, float, int]]] = {name: [] for name in programs}
    for _ in range(repeats):
        for name, program in programs.items():
            figures = measure(program(source, output, quant), scratch)
            runs[name].append((*figures, output.stat().st_size))
            output.unlink()

    print("| Program | Median seconds (range) | Anonymous MB | File bytes |\n|---|---|---|---|")
    medians = {}
    for name, results in runs.items():
        seconds, memory, sizes = zip(*results, strict=True)
        medians[name] = statistics.median(seconds)
        times = f"{medians[name]:.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        print(f"| {name} | {times} | {max(memory):,.0f} | {sizes[0]:,} |")
    print(f"\nq7x2 runs at {medians['llama.cpp'] / medians['q7x2']:.2f} times llama.cpp's speed.\n")


def write_synthetic(path: Path, layers: int) -> None:
    weights = np.random.default_rng(0).normal(0, 0.02, (WIDTH, WIDTH)).astype(ml_dtypes.bfloat16)
    names = [f"blk.{layer}.{name}.weight" for layer in range(layers) for name in MATRICES]
    infos = [TensorInfo(name, "BF16", weights.shape) for name in ["token_embd.weight", *names]]
    metadata = {"general.architecture": "llama", "llama.block_count": layers}
    save_gguf(plan_shards(path, metadata, infos), [weights] * len(infos))


def against_depth(depths: list[int], quant: str, scratch: Path) -> None:
    source, output = scratch / "synthetic.gguf", scratch / "out.gguf"
    print("| Layers | Source MB | Seconds | Anonymous MB |\n|---|---|---|---|")
    for layers in depths:
        write_synthetic(source, layers)
        seconds, memory = measure(ours(source, output, quant), scratch)
        print(f"| {layers} | {source.stat().st_size / 1e6:,.0f} | {seconds:.1f} | {memory:,.0f} |")
        source.unlink()
        output.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--source", type=Path, help="a float GGUF, for the comparison")
    parser.add_argument("--quant", default="Q4_K_M")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, nargs="+", help="depths of synthetic models")
    parser.add_argument("--scratch", type=Path, help="a folder with room for the outputs")
    options = parser.parse_args()
    if not (options.source or options.layers):
        parser.error("give --source, --layers or both")
    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        if options.source:
            compare(options.source, options.quant, options.repeats, Path(scratch))
        if options.layers:
            against_depth(options.layers, options.quant, Path(scratch))


if __name__ == "__main__":
    main()
