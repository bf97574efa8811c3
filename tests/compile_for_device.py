"""Compile decode steps and prefills with a GPU's or TPU's real compiler, and no device.

    python -m tests.compile_for_device cuda   # with the `cuda` extra: an H100
    python -m tests.compile_for_device tpu    # with the `tpu` extra: a v5e

Each extra needs a virtual environment of its own, so pytest does not collect this.
"""

import sys
from unittest.mock import patch

from benchmarks.absent import absent_device, placed

# isort: split
import jax
import jax.numpy as jnp

import q7x2
from benchmarks.limits import active_weights
from benchmarks.synthetic import CONFIGS, random_model
from q7x2 import xla
from q7x2.generation import loop
from q7x2.generation.sampling import Sampler
from q7x2.models.loading import assemble
from q7x2.models.mixers import mixer_for
from q7x2.models.weights import stacking
from q7x2.quants.formats.table import byte_count
from tests.support.hlo import count_work, float32_buffers

DEPTH = 4096
ROWS, COLUMNS = 14336, 4096
MOST_DECODE_SCRATCH = 0.05  # of the weights
MOST_PREFILL_SCRATCH = 2.5e9
MOST_READ = 1.3
MODELS = {  # the recipe, the kinds of layer, and the most launches a layer
    "llama-3-8b": ("Q4_K_M", 1, {"decode": 40, "prefill": 60}),
    "gpt-oss-20b": ("MXFP4_MOE", 2, {"decode": 60, "prefill": 90}),
    # To keep CI short, only these models' decode step is compiled, in a recipe of few formats.
    "granite-4.0-h-small": ("Q4_0", 1, {"decode": 80}),
    "deepseek-v3-11-layers": ("Q4_0", 1, {"decode": 80}),
}
FORMATS = "Q4_0", "Q8_0", "Q4_K", "IQ4_XS", "MXFP4"


def abstract_model(config, recipe):
    """What `load` would give on an accelerator, with shapes in place of arrays."""

    def stacked(members, shares, progress, prepare):
        (share,), part = shares, members[0][0]
        size = byte_count("a row", part.format, part.shape[-1:])
        blocks = jnp.zeros((len(members), *part.shape[:-2], len(share.rows), size), jnp.uint8)
        return {share: q7x2.QuantizedArray.from_bytes(blocks, part.format)}

    _, spec, tensors = random_model(config, recipe)
    with patch.object(stacking, "_stacked", stacked):
        return jax.eval_shape(lambda: assemble(spec, tensors, "bfloat16"))


def compiled_step(model, device, tokens, capacity, options=None):
    cache = jax.eval_shape(lambda: q7x2.init_cache(model, max_tokens=capacity))
    arguments = placed(device, model, jax.ShapeDtypeStruct((1, tokens), jnp.int32), cache)
    step = jax.jit(q7x2.step, donate_argnames="cache", static_argnames="last_only")
    return step.lower(*arguments, last_only=True).compile(options), cache


def traffic(config, recipe, device):
    """Bytes read and written over the bytes needed, by the TPU compiler's cost model.

    That counts a loop's body once, so `config` must need no loop. It also counts a prefetched
    weight at every hop, so prefetching is off.
    """
    model = abstract_model(config, recipe)
    program, cache = compiled_step(model, device, 1, 128, {"xla_msa_enable": False})
    return program.cost_analysis()["bytes accessed"] / (active_weights(model)[1] + cache.nbytes)


def compiled_burst(model, device):
    """The program that `generate` runs between two waits, sampling with every option."""
    cache = jax.eval_shape(lambda: q7x2.init_cache(model, max_tokens=DEPTH))
    row, is_stop = jnp.zeros(1, jnp.int32), jnp.zeros(model.spec.vocab_size, bool)
    rules = loop.Rules(Sampler.of(0.8, 40, 0.9, 0.05), jnp.zeros((1, 2), jnp.uint32), is_stop)
    arguments = placed(device, model, rules, loop.State(cache, row, row), jnp.int32(loop.BURST))
    return loop.advance.lower(*arguments).compile()


def faults(name, device):
    """Prints a row for each program, and yields what is over its limit."""
    recipe, kinds, most_launches = MODELS[name]
    model = abstract_model(CONFIGS[name], recipe)
    for work, tokens, most_scratch in (
        ("decode", 1, MOST_DECODE_SCRATCH * model.nbytes),
        ("prefill", 512, MOST_PREFILL_SCRATCH),
    ):
        if work not in most_launches:
            continue
        program, _ = compiled_step(model, device, tokens, DEPTH)
        scratch = program.memory_analysis().temp_size_in_bytes
        row = f"| {name} {recipe} | {work} | {scratch / 1e6:,.0f} ({scratch / model.nbytes:.1%}) |"
        if scratch >= most_scratch:
            yield f"{name}: the scratch memory of {work}"
        if device.platform == "gpu":
            launches, decisions = count_work(program.as_text())
            row += f" {launches / len(model.spec.layers):.1f} | {decisions} |"
            if decisions or launches > most_launches[work] * len(model.spec.layers):
                yield f"{name}: the launches or decisions of {work}"
            if work == "decode" and widens_cache(program.as_text(), model):
                yield f"{name}: {work} widens the cache"
        print(row, flush=True)
    if "prefill" not in most_launches:
        return
    if device.platform == "gpu" and count_work(compiled_burst(model, device).as_text())[1]:
        yield f"{name}: a burst of tokens has decisions"
    if device.platform == "tpu":
        moved = traffic(CONFIGS[name] | {"num_hidden_layers": kinds}, recipe, device)
        print(f"{name} moves {moved:.2f} times the bytes that it needs.")
        if moved > MOST_READ:
            yield f"{name}: the bytes moved"


def widens_cache(text, model):
    """Whether a float32 buffer has the shape of a layer's cached keys or values."""
    mixers = [mixer_for(layer.mixer) for layer in model.spec.layers]
    attention = [mixer.spec for mixer in mixers if any(mixer.head_counts)][-1]
    wanted = sorted(n for n in (attention.kv_heads, attention.head_dim, DEPTH) if n > 1)
    return any(sorted(n for n in shape if n > 1) == wanted for shape in float32_buffers(text))


def stores_weights(format, device):
    """Whether a product takes as much scratch memory as the matrix in bfloat16."""
    return product_scratch(format, device) >= 2 * ROWS * COLUMNS


def product_scratch(format, device, rows=ROWS, columns=COLUMNS):
    """For four rows of activations."""
    blocks = jax.ShapeDtypeStruct((rows, byte_count("a row", format, (columns,))), jnp.uint8)
    w = jax.eval_shape(lambda data: q7x2.QuantizedArray.from_bytes(data, format), blocks)
    x = jax.ShapeDtypeStruct((4, columns), jnp.bfloat16)
    program = jax.jit(q7x2.linear).lower(*placed(device, x, w)).compile()
    return program.memory_analysis().temp_size_in_bytes


def needs_row_major(device):
    """Whether that workaround still saves memory."""

    def scratch():
        jax.clear_caches()
        return product_scratch("Q4_K", device)

    with patch.object(xla, "row_major", lambda array: array):
        without = scratch()
    return scratch() < without


if __name__ == "__main__":
    target = absent_device(sys.argv[1])
    print(f"JAX {jax.__version__}\n")
    print("| Model | Program | Scratch, MB (of the weights) | Launches a layer | Decisions |")
    print("|---" * 5 + "|")
    failed = [fault for name in MODELS for fault in faults(name, target)]
    if target.platform == "gpu":
        failed += [f"{format} is stored" for format in FORMATS if stores_weights(format, target)]
        failed += [] if needs_row_major(target) else ["xla.row_major is no longer needed"]
    assert not failed, failed
