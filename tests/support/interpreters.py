"""Running the accelerators' kernels on a CPU, in Pallas's interpreters.

Those cannot run PTX, so this has each operation of `q7x2.quants.kernels.registers` in JAX.
Where JAX has the accelerator, its kernels run there instead.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from q7x2.models.weights.sharding import platform_of
from q7x2.quants.kernels import choice

PLATFORMS = [pytest.param("cuda", marks=pytest.mark.newest), "tpu"]


def split(words):
    words = jnp.uint32(words)
    return words & 0xFFFF, words >> 16


def widened(half):
    return lax.bitcast_convert_type(half << 16, jnp.float32)


def pair(low, high):
    low, high = (each.astype(jnp.bfloat16).view(jnp.uint16).astype("u4") for each in (low, high))
    return low | high << 16


def as_integer(half):
    """A bfloat16 under 2^-125, in units of 2^-133. A CPU would flush most of them to zero."""
    size = (half & 0x7FFF).astype(jnp.int32)
    return jnp.where(half >> 15, -size, size)


def product(a, b):
    """Of two halves, of which the first may be subnormal."""
    tiny = as_integer(a) * 2.0**-69 * (widened(b) * 2.0**-64)
    return jnp.where(a & 0x7FFF < 0x100, tiny, widened(a) * widened(b))


def multiply_add(a, b, c):
    return pair(
        *(product(a, b) + widened(c) for a, b, c in zip(*map(split, (a, b, c)), strict=True))
    )


def subtract(a, b):
    """Only codes are subtracted."""
    low, high = (as_integer(a) - as_integer(b) for a, b in zip(split(a), split(b), strict=True))
    low, high = (jnp.where(each < 0, 0x8000 - each, each).astype("u4") for each in (low, high))
    return low | high << 16


def operand(pairs):
    words = jnp.concatenate([each[:, odd::2] for each in pairs for odd in range(2)], axis=1)
    return words.view(jnp.bfloat16)


REGISTERS = {
    "pair": pair,
    "multiply": lambda a, b: multiply_add(a, b, 0),
    "subtract": subtract,
    "multiply_add": multiply_add,
    "halves": lambda a, a_half, b, b_half: split(a)[a_half] | split(b)[b_half] << 16,
    "count_ones": lax.population_count,
    "gather": lambda ref, index: ref[...].ravel()[index].astype("u4"),
    "operand": operand,
}


def take_branches_of(platform, monkeypatch):
    def their_branch(*operands, default, **branches):
        return branches.get(platform, default)(*operands)

    monkeypatch.setattr(lax, "platform_dependent", their_branch)


@contextmanager
def interpreted(platform):
    """Within this, programs are those of "cuda" or "tpu". Yields the names of the modules
    whose kernels are traced.
    """
    used = []

    def either(plain, choose, *arguments):
        if (kernel := choose(platform)) is not None:
            used.append(kernel.func.__module__.rpartition(".")[2])
        return (kernel or plain)(*arguments)

    with ExitStack() as stack, pytest.MonkeyPatch.context() as monkeypatch:
        if platform == platform_of(None):  # the device itself is here
            monkeypatch.setenv("Q7X2_KERNELS", "pallas")
        elif platform == "tpu":
            from jax.experimental.pallas import tpu

            stack.enter_context(
                tpu.force_tpu_interpret_mode(
                    tpu.InterpretParams(out_of_bounds_reads="uninitialized")
                )
            )
        else:
            from jax.experimental.pallas import mosaic_gpu

            from q7x2.quants.kernels import registers

            stack.enter_context(patch.multiple(registers, **REGISTERS))
            stack.enter_context(mosaic_gpu.force_gpu_interpret_mode())
        take_branches_of(platform, monkeypatch)
        monkeypatch.setattr(choice, "either", either)
        # Traces hold one platform's branches.
        jax.clear_caches()
        stack.callback(jax.clear_caches)
        yield used
