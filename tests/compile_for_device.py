"""Compile decode steps and prefills with a GPU's or TPU's real compiler, and no device.

    python -m tests.compile_for_device cuda   # with the extras `cuda` and `bounds`: an H100
    python -m tests.compile_for_device tpu    # with the `tpu` extra: a v5e

Each extra needs a virtual environment of its own, so pytest does not collect this.
"""

import math
import re
import sys
from unittest.mock import patch

from benchmarks.absent import absent_device, abstract_weight, placed

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters.mlir import ModuleContext

import q7x2
from benchmarks.limits import active_weights
from benchmarks.synthetic import CONFIGS, random_model
from q7x2 import xla
from q7x2.inference import decode_loop as loop
from q7x2.inference.sampling import Sampler
from q7x2.models import slots
from q7x2.models.assemble import assemble
from q7x2.models.cache import with_empty_stores
from q7x2.models.layers.inputs import Overrides
from q7x2.models.mixers import mixer_for
from q7x2.models.slots import Room
from q7x2.models.taps import Request
from q7x2.models.weights import assembly as stacking
from q7x2.quants.formats.table import byte_count
from tests.support.hlo import count_work, float_buffers

DEPTH, BATCH = 4096, 32
ROWS, COLUMNS = 14336, 4096
MOST_DECODE_SCRATCH = 0.05  # of the weights
MOST_PREFILL_SCRATCH = 2.5e9
MOST_READ = 1.3
MODELS = {  # the recipe, the kinds of layer, and the most launches a layer
    "llama-3-8b": ("Q4_K_M", 1, {"decode": 40, "burst": 40, "prefill": 60, "chunks": 60}),
    "gpt-oss-20b": ("MXFP4_MOE", 2, {"decode": 60, "burst": 60, "prefill": 90}),
    # To keep CI short, only these models' decode step is compiled, in a recipe of few formats.
    "granite-4.0-h-small": ("Q4_0", 1, {"decode": 80}),
    "deepseek-v3-11-layers": ("Q4_0", 1, {"decode": 80}),
    "qwen3.8-flash-next-4-layers": ("Q4_0", 1, {"decode": 80}),
    "deepseek-v4-flash-2-layers": ("Q4_0", 1, {"decode": 280}),
}
MOST_INSTRUCTIONS = {  # a weight
    3.5: "Q4_0 Q4_K Q8_0",
    5: "Q2_K Q3_K Q5_K Q6_K Q4_1 Q5_0 Q5_1 IQ4_NL IQ4_XS MXFP4 NVFP4",
    10: "IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S",
}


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
    cache = jax.eval_shape(lambda: q7x2.init_cache(model, 1, capacity))
    arguments = placed(device, model, jax.ShapeDtypeStruct((1, tokens), jnp.int32), cache)
    step = jax.jit(q7x2.step, donate_argnames="cache", static_argnames="last_only")
    # Lowering a host callback asks for the device's client, which only wraps the function.
    with patch.object(ModuleContext, "get_backend", _cpu_client):
        lowered = step.lower(*arguments, last_only=True)
    lowered._lowering.compile_args["host_callbacks"] = ()  # which only running needs
    return lowered.compile(options), cache


def _cpu_client(context, optional=False):
    return None if optional else jax.devices("cpu")[0].client


def traffic(config, recipe, device):
    """Bytes read and written over the bytes needed, by the TPU compiler's cost model.

    That counts a loop's body once, so `config` must need no loop. It also counts a prefetched
    weight at every hop, so prefetching is off.
    """
    model = abstract_model(config, recipe)
    program, cache = compiled_step(model, device, 1, 128, {"xla_msa_enable": False})
    return program.cost_analysis()["bytes accessed"] / (active_weights(model)[1] + cache.nbytes)


def compiled_for_slots(model, device, work):
    """What `generate` runs for many prompts, in a pool of pages: a burst, or a prefill step."""
    room = Room(slots=BATCH + 3, reach=DEPTH, row_pages=DEPTH // slots.PAGE, pages=512)
    with patch.object(slots, "with_empty_stores", lambda cache: cache):
        pool = slots.Slots(model, room, None)
    pool.update(jax.eval_shape(with_empty_stores, pool.cache))
    row = np.zeros(BATCH if work == "burst" else 8, np.int32)
    common = model, Request(), pool.batch(row, row, row, DEPTH)
    sampled = loop.Sampled(np.zeros(room.slots, np.int32))
    if work != "burst":
        inputs = np.zeros((len(row), 32), np.int32), row, Overrides(), (sampled.token, row)
        return loop.step.lower(*placed(device, *common, *inputs)).compile()
    sampler = Sampler.stacked([Sampler.of(0.8, 40, 0.9, 0.05)] * BATCH)
    rows = loop.Rows(row, row, sampler, np.zeros((BATCH, 2), np.uint32))
    rules = loop.Rules(np.zeros(model.spec.vocab_size, bool))
    return loop.burst.lower(*placed(device, *common, rules, rows, sampled)).compile()


def faults(name, device):
    """Prints a row for each program, and yields what is over its limit."""
    recipe, kinds, most_launches = MODELS[name]
    model = abstract_model(CONFIGS[name], recipe)
    for work, most_scratch in (
        ("decode", MOST_DECODE_SCRATCH * model.nbytes),
        ("burst", MOST_DECODE_SCRATCH * model.nbytes),
        ("prefill", MOST_PREFILL_SCRATCH),
        ("chunks", MOST_PREFILL_SCRATCH),
    ):
        if work not in most_launches:
            continue
        if work in ("burst", "chunks"):
            program = compiled_for_slots(model, device, work)
        else:
            program, _ = compiled_step(model, device, 1 if work == "decode" else 512, DEPTH)
        scratch = program.memory_analysis().temp_size_in_bytes
        row = f"| {name} {recipe} | {work} | {scratch / 1e6:,.0f} ({scratch / model.nbytes:.1%}) |"
        if scratch >= most_scratch:
            yield f"{name}: the scratch memory of {work}"
        if device.platform == "gpu":
            launches, decisions = count_work(program.as_text())
            launches /= loop.BURST if work == "burst" else 1
            row += f" {launches / len(model.spec.layers):.1f} | {decisions} |"
            if decisions or launches > most_launches[work] * len(model.spec.layers):
                yield f"{name}: the launches or decisions of {work}"
            if work == "decode" and widens_cache(program.as_text(), model):
                yield f"{name}: {work} widens the cache"
            if model.spec.ngrams and holds_table(program.as_text(), model):
                yield f"{name}: {work} has the n-gram table on the device, or calls the host twice"
            if work != "decode" and multiplies_in_xla(program.as_text()):
                yield f"{name}: {work} stores a decoded matrix or scores"
            if work == "burst" and stores_a_matrix(program.as_text(), model):
                yield f"{name}: {work} stores an array as large as a weight"
        print(row, flush=True)
    if "prefill" not in most_launches:
        return
    if device.platform == "tpu":
        moved = traffic(CONFIGS[name] | {"num_hidden_layers": kinds}, recipe, device)
        print(f"{name} moves {moved:.2f} times the bytes that it needs.")
        if moved > MOST_READ:
            yield f"{name}: the bytes moved"


def widens_cache(text, model):
    """Whether a float32 buffer has the shape of a layer's cached keys or values."""
    mixers = [layer.mixer for layer in model.spec.layers if any(layer.mixer.head_counts)]
    pools = [pool for mixer in mixers for pool in mixer.entry_shapes().values()]
    wanted = [sorted((DEPTH // block, width)) for block, width in pools]
    if not pools:
        attention = mixer_for(mixers[-1]).spec
        wanted = [sorted(n for n in (attention.kv_heads, attention.head_dim, DEPTH) if n > 1)]
    return any(sorted(n for n in shape if n > 1) in wanted for shape in float_buffers(text, "f32"))


def holds_table(text, model):
    """Whether any array is as long as the n-gram table, or there is not just one host callback."""
    rows, _ = model.spec.ngrams.table_shape
    return str(rows) in text or len(re.findall(r'custom_call_target="\w*callback', text)) != 1


def multiplies_in_xla(text):
    """Where it does not, only kernels see decoded weights and attention's scores."""
    return bool(re.search(r" dot\(|cublas", text))


def stores_a_matrix(text, model):
    """For a decode step, all of whose activations are smaller than a layer's square weight."""
    return any(
        math.prod(shape) >= model.spec.width**2 for shape in float_buffers(text, "f(?:16|32)")
    )


def product_faults():
    """Prints a row for each format, and yields what is over its limit."""
    from benchmarks.bounds import bounds

    print(
        "\n| Format | Instructions a weight, at 1, 4, 8 and 32 rows | Scratch, MB |\n|---|---|---|"
    )
    for limit, formats in MOST_INSTRUCTIONS.items():
        for format in formats.split():
            found = [bounds(format, (ROWS, COLUMNS), rows) for rows in (1, 4, 8, 32)]
            counts = [each["instructions_per_weight"] for each in found]
            scratch = max(each["scratch_bytes"] for each in found)
            listed = ", ".join(f"{count:.2f}" for count in counts)
            print(f"| {format} | {listed} | {scratch / 1e6:.1f} |", flush=True)
            if max(counts) > limit or scratch >= 16e6 or any(each["spill_bytes"] for each in found):
                yield f"{format}: the instructions, scratch memory or spills of a product"


def needs_row_major(device):
    """Whether that workaround still saves memory in XLA's product."""
    x, w = jax.ShapeDtypeStruct((4, COLUMNS), jnp.float16), abstract_weight("Q4_K", ROWS, COLUMNS)

    def scratch():
        jax.clear_caches()
        program = jax.jit(q7x2.linear).lower(*placed(device, x, w)).compile()
        return program.memory_analysis().temp_size_in_bytes

    with patch.object(xla, "row_major", lambda array: array):
        without = scratch()
    return scratch() < min(without, 2 * ROWS * COLUMNS)


if __name__ == "__main__":
    target = absent_device(sys.argv[1])
    print(f"JAX {jax.__version__}\n")
    print("| Model | Program | Scratch, MB (of the weights) | Launches a layer | Decisions |")
    print("|---" * 5 + "|")
    failed = [fault for name in MODELS for fault in faults(name, target)]
    if target.platform == "gpu":
        failed += product_faults()
        failed += [] if needs_row_major(target) else ["xla.row_major is no longer needed"]
    assert not failed, failed
