"""Timing generation as a user meets it."""

import statistics
import time
from typing import NamedTuple

import jax
import numpy as np

from q7x2.inference.generation import generate
from q7x2.io.progress import progress_bar
from q7x2.models.assemble import kernel_verdicts
from q7x2.models.model import Model, is_on_cpu
from q7x2.quants.fast import cpu_arithmetic


class Speed(NamedTuple):
    """`prefill` and `decode` are medians, in tokens a second."""

    prefill: float
    decode: float
    prompt_tokens: int
    new_tokens: int
    weight_bytes: int
    device: str
    precision: str
    arithmetic: str
    kernels: dict[str, str]  # for each format and for attention: what runs it, and why


def measure_speed(
    model: Model, prompt_tokens: int, new_tokens: int, repeats: int, *, progress: bool = False
) -> Speed:
    """Each starts from an empty cache. A first round, which compiles, is not counted."""
    context = model.spec.context_length
    prompt_tokens, new_tokens = min(prompt_tokens, context), min(new_tokens, max(context - 1, 1))
    prompt = np.random.default_rng(0).integers(model.spec.vocab_size, size=prompt_tokens)
    prefills, decodes = [], []
    with progress_bar("Timing", repeats + 1, "rounds", progress) as bar:
        for _ in range(repeats + 1):
            start = time.perf_counter()
            generate(model, [prompt], 1, stop_tokens=())
            prefills.append(prompt_tokens / (time.perf_counter() - start))

            start = time.perf_counter()
            (reply,) = generate(model, [prompt[:1]], new_tokens, stop_tokens=())
            decodes.append(len(reply) / (time.perf_counter() - start))
            bar.update()
    prefill, decode = (statistics.median(rounds[1:]) for rounds in (prefills, decodes))
    device = jax.devices()[0].device_kind
    sizes = prompt_tokens, new_tokens, model.nbytes
    kernels = {name: str(verdict) for name, verdict in kernel_verdicts(model).items()}
    return Speed(prefill, decode, *sizes, device, model.precision, _arithmetic(model), kernels)


def _arithmetic(model: Model) -> str:
    if not is_on_cpu(model):
        return model.dtype
    return cpu_arithmetic() if model.precision == "fast" else "float32"
