"""Products through an accelerator's kernel, where there is one that has passed its trial."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2.quants.array import GAIN, QuantizedArray, holds_floats, pack_blocks
from q7x2.quants.formats import get_format
from q7x2.quants.kernels import choice, verdicts
from q7x2.quants.kernels.verdicts import Trial, Verdict
from q7x2.quants.layout import GROUP, Layout, file_layout
from q7x2.quants.products.fused import fused_product
from q7x2.quants.products.matrix import Matrix
from q7x2.quants.products.tiled import tiled_product

TRIAL_SHAPE, TRIAL_TOKENS = (4096, 8192), 32

# `[B, M, K]`, matrices `[E, N, K]` and which of them each batch takes -> float32 `[B, M, N]`.
# A batch that takes -1 is skipped, and its result is undefined.
Batched = Callable[[Array, Matrix, Array | None], Array]


def with_kernel(
    plain: Callable[..., Array], fused: Callable[..., Array], x: Array, matrix: Matrix, *rest: Any
) -> Array:
    """`plain(x, matrix, *rest)`, or `fused(kernel, x, matrix, *rest)` with a `Batched` kernel."""
    if x.dtype != jnp.bfloat16:
        return plain(x, matrix, *rest)
    weight = jax.eval_shape(lambda same: same, matrix.weight)

    def choose(platform: str) -> Callable[..., Array] | None:
        is_used = product_verdict(platform, weight, jnp.bfloat16).uses_kernel
        return partial(fused, partial(_batched, kernels(platform))) if is_used else None

    return choice.either(plain, choose, x, matrix, *rest)


def product_verdict(platform: str, weight: QuantizedArray, dtype: Any) -> Verdict:
    """Which product multiplies this weight by activations of `dtype` on a GPU or a TPU."""
    if holds_floats(weight) or weight._is_narrow or not _is_supported(platform, weight._layout):
        return Verdict(False, "the kernel cannot decode this weight")
    trials = partial(_trials, weight.format)
    return verdicts.verdict(platform, f"product {weight.format}", dtype, kernels, trials)


def kernels(platform: str) -> ModuleType:
    if platform == "tpu":
        from q7x2.quants.kernels import tpu

        return tpu
    from q7x2.quants.kernels import gpu

    return gpu


def _is_supported(platform: str, layout: Layout) -> bool:
    format = layout.format
    if layout.group != GROUP:
        return False
    if platform == "tpu":  # whose vector unit cannot look up a lattice's points
        return "index" not in format.fields
    # A step of the GPU's kernel holds whole blocks, or lies within one.
    return "blocks" not in layout.planes or 0 in (256 % format.block_size, format.block_size % 256)


def _batched(kernel: ModuleType, x: Array, matrices: Matrix, chosen: Array | None = None) -> Array:
    """A `Batched` product. Without `chosen`, there is one matrix and one batch."""
    weight, index = matrices.weight, matrices.index if chosen is None else (*matrices.index, chosen)
    which = jnp.zeros(len(x), jnp.int32)
    for at, size in zip(index, weight.shape[:-2], strict=True):
        which = which * size + jnp.int32(at)
    if chosen is not None:
        which = jnp.where(chosen < 0, -1, which)
    planes = {key: plane.reshape(-1, *plane.shape[-2:]) for key, plane in weight._planes.items()}
    if weight._order is not None:
        order = weight._order.reshape(-1, 1, matrices.columns)[which]
        x = jnp.take_along_axis(x, order, axis=-1, mode="promise_in_bounds")
    gain = planes.pop(GAIN, None)
    y = kernel.multiply(x, planes, which, matrices.layout)
    return y if gain is None else y * gain[which]


def _trials(format: str, kernel: ModuleType) -> Iterator[Trial]:
    random = np.random.default_rng(0)
    weight = _random_weight(format, random)

    def fused(x: Array, weight: QuantizedArray) -> Array:
        return _batched(kernel, x[None], Matrix.of(weight))[0]

    for tokens, product in ((1, fused_product), (TRIAL_TOKENS, tiled_product)):
        inputs = random.standard_normal((verdicts.REPEATS, tokens, weight.shape[1]), np.float32)
        arguments = jax.device_put(inputs.astype(jnp.bfloat16)), weight
        yield Trial(fused, lambda x, w, product=product: product(x, Matrix.of(w)), arguments)


def _random_weight(name: str, random: np.random.Generator) -> QuantizedArray:
    """Random bits. Blocks of like magnitude share a row, so that a lost subnormal scale shows."""
    format, (rows, columns) = get_format(name), TRIAL_SHAPE
    pool = random.integers(0, 256, (1 << 14, format.block_bytes), np.uint8)
    values = jax.jit(lambda pool: file_layout(format).values({"bytes": pool[..., None]}))(pool)
    peaks = np.abs(np.asarray(values).reshape(len(pool), -1)).max(1)
    order = np.argsort(peaks)
    pool = pool[order[(peaks[order] > 2**-20) & (peaks[order] < 2**10)]]
    near = random.integers(32, size=(rows, -(-columns // format.block_size)), dtype=np.int32)
    picks = np.linspace(0, len(pool) - 32, rows, dtype=np.int32)[:, None] + near
    return pack_blocks(pool[picks].reshape(rows, -1), format)
