"""What recurrent mixers share: their cache, a causal convolution, and a chunked scan."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from q7x2 import xla
from q7x2.models.layers.scope import Scope
from q7x2.models.mixer_specs import RecurrentSpec
from q7x2.models.mixers.base import Mixer, MixerInputs, copy_block
from q7x2.models.pages import Paging, Store
from q7x2.quants.products.matrix import Index

CHUNK = 64  # tokens; the work within a chunk is quadratic in them


class RecurrentMixer(Mixer):
    """A mixer that keeps float32 arrays of fixed shapes for each row, and replaces them each step.

    `inputs.past` is that state, or None without a cache. `mix` returns the state after each row's
    last real token; `scope.mask` tells which tokens are real.
    """

    spec: RecurrentSpec

    def zero_state(self, *leading: int) -> Store:
        shapes = self.spec.state_shapes()
        return {name: jnp.zeros((*leading, *shape), jnp.float32) for name, shape in shapes.items()}

    def empty_store(self, layers: int, cache: Paging) -> Store:
        return self.zero_state(layers, len(cache.lengths))

    def view(self, store: Store, layer_index: Index, cache: Paging) -> Store:
        at = layer_index if cache._rows is None else (layer_index, cache._rows)
        # Releasing a row does not clear its state, so an empty row must be read as zeros.
        return {
            name: jnp.where(_by_row(cache.lengths > 0, array.ndim - 1), array[at], 0)
            for name, array in store.items()
        }

    def updated(self, store: Store, entries: Store, counts: Array, cache: Paging) -> Store:
        if cache._rows is not None:
            rows = jnp.where(counts > 0, cache._rows, -1)
            return {
                name: xla.scattered(old, 1, rows, entries[name].swapaxes(0, 1))
                for name, old in store.items()
            }
        return {
            name: jnp.where(_by_row(counts > 0, old.ndim - 1)[None], entries[name], old)
            for name, old in store.items()
        }

    def forked(self, store: Store, rows: Array, last_pages: Array, cache: Paging) -> Store:
        return {name: copy_block(array, rows, axis=1) for name, array in store.items()}

    def written(self, key: str, array: np.ndarray, at: np.ndarray, cache: Paging) -> np.ndarray:
        return array[0]


def _by_row(flags: Array, ndim: int) -> Array:
    return flags.reshape(-1, *[1] * (ndim - 1))


class ShortConvolutionMixer(RecurrentMixer):
    """LFM2's gated short convolution, which has no state but its latest inputs."""

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        past = inputs.past or self.zero_state(len(x))
        (joined,) = scope.project(x, "shortconv.in_proj", dtype=jnp.float32)
        input_gate, output_gate, values = jnp.split(joined, 3, axis=-1)
        mixed, conv = convolve(scope, "shortconv.conv", input_gate * values, past["conv"])
        (output,) = scope.project((output_gate * mixed).astype(x.dtype), "shortconv.out_proj")
        return output, {"conv": conv}


def convolve(
    scope: Scope, name: str, x: Array, before: Array, dilation: int = 1
) -> tuple[Array, Array]:
    """A depthwise causal convolution of `x` `[B, T, C]`, which follows `before` `[B, K - 1, C]`.

    The kernel `{name}.weight` is `[C, K]`, oldest token first, and `{name}.bias` is optional. Its
    taps lie `dilation` tokens apart, and `before` is then that many times as long.
    Also returns each row's last real inputs, which are the next call's `before`.
    """
    kernel, length = scope.array(f"{name}.weight").reshape(x.shape[-1], -1), x.shape[1]
    joined = jnp.concatenate([before, x], axis=1)
    terms = [
        joined[:, i * dilation : i * dilation + length] * kernel[None, None, :, i]
        for i in range(kernel.shape[1])
    ]
    if f"{name}.bias" in scope.stack.arrays:
        terms.append(scope.array(f"{name}.bias")[None, None])
    return sum(terms[1:], terms[0]), latest(scope, joined, before.shape[1])


def latest(scope: Scope, joined: Array, count: int) -> Array:
    """Each row's last `count` real tokens, of `[B, count + T, C]`: earlier ones and a step's."""
    places = scope.mask.sum(1)[:, None] + jnp.arange(count)[None]
    return jnp.take_along_axis(joined, places[..., None], axis=1)


def scan_chunks(
    one_chunk: Callable[..., tuple[Array, Array]], state: Array, *inputs: Array, size: int = CHUNK
) -> tuple[Array, Array]:
    """The state after all tokens, and their outputs `[B, T, heads, D]`.

    A chunk's tokens are computed together by matmuls, and only the state passes between chunks. So
    time and memory are linear in the number of tokens.

    Args:
        one_chunk: Takes the state and a chunk of each input, `[B, heads, size, D or 1]`. Returns
            the new state and the chunk's outputs. The last chunk is padded with zeros, which
            must leave the state as it is.
        inputs: Each is `[B, T, heads, D]` or `[B, T, heads]`, with its own `heads` and `D`.
        size: The most tokens in a chunk.
    """
    batch, length = inputs[0].shape[:2]
    size = min(length, size)

    def chunked(x: Array) -> Array:
        """`[B, T, heads, ...] -> [chunks, B, heads, size, -1]`"""
        x = jnp.pad(x.reshape(*x.shape[:3], -1), ((0, 0), (0, -length % size), (0, 0), (0, 0)))
        return x.reshape(batch, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    chunks = tuple(map(chunked, inputs))
    state, outputs = lax.scan(lambda state, chunk: one_chunk(state, *chunk), state, chunks)
    outputs = outputs.transpose(1, 0, 3, 2, 4)
    return state, outputs.reshape(batch, -1, *outputs.shape[3:])[:, :length]


def decays(log_decay: Array) -> Array:
    """`[B, heads, t, s]`: what remains at token `t` of what token `s` wrote, within a chunk.

    Each logarithm is summed on its own: a difference of running sums would lose its digits after
    one fast decay.
    """
    size = log_decay.shape[2]
    is_past, is_earlier = jnp.tri(size), jnp.tri(size, k=-1)[None, None]
    between = exact_einsum("tr,bhrs->bhts", is_past, log_decay * is_earlier)
    return jnp.exp(between) * is_past[None, None]


def exact_einsum(subscripts: str, a: Array, b: Array) -> Array:
    """A product in full float32 on every platform, since errors in a state add up over tokens."""
    return jnp.einsum(subscripts, a, b, precision=lax.Precision.HIGHEST)
