"""Check every format and family on this device against the CPU, and time the main jobs.

    python -m benchmarks.device            # Llama-3-8B's shapes: 16 GB of device memory and more
    python -m benchmarks.device --small    # shapes that suit a CPU

It needs no network and no model. The exit status is 1 if any result differs.
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import q7x2
from benchmarks.limits import active_weights, seconds
from benchmarks.synthetic import CONFIGS, random_model, random_tensor
from q7x2.inference.speed import measure_speed
from q7x2.models.assemble import activation_dtype, assemble
from q7x2.quants.quantizers.catalog import QUANTIZERS
from tests.support.cases import CASES, SIZES
from tests.support.numeric import relative_error

TOLERANCES = {"float32": 1e-4, "bfloat16": 2**-6}  # of the largest result
ROWS, COPIES, REPEATS = (1, 32, 512), 4, 64
SEQUENCES, NEW_TOKENS, CHUNKS = 32, 128, 2
FORMATS = list(dict.fromkeys([*QUANTIZERS, "F16", "BF16"]))


def difference(function, *arguments):
    """Between this device's results and the CPU's, as a share of the largest."""
    ours, cpus = (
        jax.device_get(jax.jit(function)(*jax.device_put(arguments, device)))
        for device in (jax.devices()[0], jax.devices("cpu")[0])
    )
    return np.max([relative_error(*pair) for pair in zip(ours, cpus, strict=True)])


@jax.jit
def repeated(weights, x):
    """Products that depend on one another. The weights take turns, so no cache holds them."""

    def one_turn(_, x):
        for w in weights:
            x += (1e-20 * q7x2.linear(x, w).max(-1, keepdims=True)).astype(x.dtype)
        return x

    return lax.fori_loop(0, REPEATS // len(weights), one_turn, x)


def products(w, x):
    return q7x2.linear(x[0], w), q7x2.linear(x, w), q7x2.embed(w, jnp.arange(3))


def side_by_side(function, items):
    """Compiling takes most of the time, so every core does some. Nothing is timed meanwhile."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, items))


def formats(names, shape):
    """Yields each difference over its tolerance."""
    buffer = jnp.ones(1 << 27)
    bandwidth = 2 * buffer.nbytes / seconds(jax.jit(jnp.negative), buffer)
    random = np.random.default_rng(0)
    x = jnp.asarray(
        random.standard_normal((max(ROWS), shape[1]), np.float32), activation_dtype(None)
    )
    sample = random.standard_normal((20, 512), np.float32)
    floats = random.standard_normal((shape[0] // 8, shape[1]), np.float32)

    def timed(weights):
        return [partial(repeated, weights, x[:rows]) for rows in ROWS]

    def prepare(format):
        small = random_tensor(format, (256, 512)).packed()
        errors = [difference(products, small, sample.astype(dtype)) for dtype in TOLERANCES]
        weights = [random_tensor(format, shape).packed() for _ in range(COPIES)]
        jobs = [*timed(weights), partial(q7x2.quantize, floats, format, np.ones(shape[1]))]
        jax.block_until_ready([job() for job in jobs])
        return errors, weights[0].nbytes, jobs

    def times(jobs):
        return " | ".join(f"{1e6 * seconds(job) / REPEATS:.0f}" for job in jobs)

    print(
        "| Format | Difference in float32, bfloat16 | MB | 1 row, µs | 32 rows | 512 rows | "
        "Quantizing, million weights/s |\n" + "|---" * 7 + "|"
    )
    dense = [jnp.tile(jnp.asarray(floats, x.dtype), (8, 1)) for _ in range(COPIES)]
    print(f"| Dense {x.dtype} | | {dense[0].nbytes / 1e6:.0f} | {times(timed(dense))} | |")
    for format, (errors, size, jobs) in zip(names, side_by_side(prepare, names), strict=True):
        print(
            f"| {format} | {errors[0]:.0e}, {errors[1]:.0e} | {size / 1e6:.0f} | "
            f"{times(jobs[:-1])} | {floats.size / seconds(jobs[-1], rounds=1) / 1e6:.0f} |",
            flush=True,
        )
        yield from np.divide(errors, list(TOLERANCES.values()))
    print(f"\nCopying moves {bandwidth / 1e9:,.0f} GB/s.\n")


def prefill_and_step(model, tokens):
    first, cache = q7x2.step(model, tokens[:, :-1], q7x2.init_cache(model, max_tokens=96))
    return first, q7x2.step(model, tokens[:, -1:], cache)[0]


def families(names):
    tokens = np.random.default_rng(0).integers(SIZES["vocab_size"], size=(1, 84))

    def check(name):
        model_type, settings = CASES[name]
        _, spec, tensors = random_model(SIZES | settings | {"model_type": model_type}, "Q8_0")
        return difference(prefill_and_step, assemble(spec, tensors, "float32"), tokens)

    print("| Family | Difference |\n|---|---|")
    for name, error in zip(names, side_by_side(check, names), strict=True):
        print(f"| {name} | {error:.0e} |", flush=True)
        yield error / TOLERANCES["float32"]


def whole_models(config, recipes):
    print(
        f"\n| Recipe | Prefill, tokens/s | Decode | {SEQUENCES} sequences | Imatrix | "
        "Weights read, GB/s |\n" + "|---" * 6 + "|"
    )
    chunks = np.random.default_rng(0).integers(config["vocab_size"], size=(CHUNKS, 512))
    prompts, verdicts = chunks[0, :SEQUENCES, None], {}
    for recipe in recipes:
        _, spec, tensors = random_model(config, recipe)
        model = assemble(spec, tensors, activation_dtype(None), precision="fast")
        speed = measure_speed(model, 512, NEW_TOKENS, 3)
        batch = seconds(partial(q7x2.generate, model, prompts, NEW_TOKENS, 0, ()), rounds=1)
        imatrix = seconds(partial(q7x2.collect_imatrix, model, chunks), rounds=1)
        print(
            f"| {recipe} | {speed.prefill:.0f} | {speed.decode:.0f} | "
            f"{SEQUENCES * NEW_TOKENS / batch:.0f} | {chunks.size / imatrix:.0f} | "
            f"{speed.decode * active_weights(model)[1] / 1e9:.0f} |",
            flush=True,
        )
        verdicts |= speed.kernels
    print("".join(f"\n{name}: {verdict}" for name, verdict in verdicts.items()))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--formats", nargs="*", default=FORMATS)
    parser.add_argument("--families", nargs="*", default=CASES)
    parser.add_argument("--recipes", nargs="*", default=("Q4_K_M", "BF16"))
    options = parser.parse_args(arguments)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}\n")
    shape = (512, 1024) if options.small else (14336, 4096)
    errors = [*formats(options.formats, shape), *families(options.families)]
    small = {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1024, "head_dim": 16}
    whole_models(
        CONFIGS["llama-3-8b"] | (small | {"num_hidden_layers": 2} if options.small else {}),
        options.recipes,
    )
    return int(not np.max([0, *errors]) <= 1)


if __name__ == "__main__":
    raise SystemExit(main())
