"""Each quantizer's error and speed beside ggml's, on real weights.

    python -m benchmarks.quantizers --source HuggingFaceTB/SmolLM2-135M-Instruct

Errors are ours over ggml's: first weighted by importance alone, then as ggml's search weighs them.
Both quantizers use every core, and compilation is not timed. Importance is synthetic.
"""

import argparse
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from q7x2.io.sources import open_container
from q7x2.quants.quantizers import encode
from q7x2.quants.quantizers.catalog import QUANTIZERS
from tests.support import ggml

COLUMNS = 1024
PIECES = 16


def sample(source: str, count: int) -> np.ndarray:
    """About `count` weights, in their stored type, from matrices all through the model."""
    size = max(1, count // PIECES // COLUMNS) * COLUMNS
    with open_container(source) as container:
        matrices = [
            tensor
            for _, tensor in sorted(container.tensors.items())
            if len(tensor.shape) > 1 and not tensor.is_blocked and np.prod(tensor.shape) >= size
        ]
        if not matrices:
            raise SystemExit(f"{source} has no float matrix of {size} weights.")
        picks = np.linspace(0, len(matrices) - 1, PIECES).astype(int)
        pieces = [matrices[pick].read().reshape(-1)[:size] for pick in picks]
        return np.concatenate(pieces, dtype=pieces[0].dtype, casting="unsafe").reshape(-1, COLUMNS)


def threaded_ggml(x: np.ndarray, format: str, importance: np.ndarray | None) -> np.ndarray:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = np.array_split(x, PIECES)
        return np.concatenate(list(pool.map(lambda p: ggml.quantize(p, format, importance), parts)))


def timed(job: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    """The result, and the least time among the runs that fit in a third of a second."""
    times: list[float] = []
    while sum(times) < 0.3:
        start = time.perf_counter()
        result = job()
        times.append(time.perf_counter() - start)
    return result, min(times)


def measure(x: np.ndarray, format: str, importance: np.ndarray | None) -> str:
    """Three table cells: the two error ratios, and both speeds."""
    weights = ggml.error_weights(x, format, importance)
    if format in ggml.NEEDS_IMPORTANCE if importance is None else weights is None:
        return "| |"
    errors, rates = [], []
    for quantizer in (encode, threaded_ggml):
        quantizer(x[:PIECES], format, importance)
        blocks, seconds = timed(partial(quantizer, x, format, importance))
        errors.append((x.astype(np.float64) - ggml.dequantize(blocks, format)) ** 2)
        rates.append(x.size / seconds / 1e6)
    ratios = [
        "" if w is None else f"{(w * errors[0]).sum() / (w * errors[1]).sum():.3f}"
        for w in (1 if importance is None else importance, weights)
    ]
    return f"{ratios[0]} | {ratios[1]} | {rates[0]:.0f} / {rates[1]:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", required=True, help="a float GGUF, a folder or a Hub id")
    parser.add_argument("--weights", type=int, default=1 << 20, help="how many to sample")
    parser.add_argument("--formats", nargs="+", choices=QUANTIZERS, default=list(QUANTIZERS))
    options = parser.parse_args()
    x = sample(options.source, options.weights)
    importance = np.random.default_rng(0).lognormal(size=COLUMNS).astype(np.float32)
    importance[::97] *= 50  # real layers have a few far stronger channels
    cells = "Error | ggml's measure | Mweights/s, ours / ggml"
    print(f"| Format | {cells} | With importance: {cells} |\n" + "|---" * 7 + "|")
    for format in options.formats:
        row = format, measure(x, format, None), measure(x, format, importance)
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
