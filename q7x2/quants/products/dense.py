"""The product with one matrix, and the choice of its implementation.

An accelerator runs its kernel, if that has passed its trial. Otherwise a few rows of activations
take one of the products in `fused`, and many take `tiled_product`.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from q7x2 import xla
from q7x2.quants.formats import get_format
from q7x2.quants.kernels import choice, verdicts
from q7x2.quants.kernels.choice import Function
from q7x2.quants.kernels.verdicts import Trial, Verdict
from q7x2.quants.layout import (
    GAIN,
    GROUP,
    Layout,
    PackedWeight,
    file_layout,
    holds_floats,
    layout_for,
    to_planes,
)
from q7x2.quants.products.floats import matmul
from q7x2.quants.products.fused import fused_product, integer_product
from q7x2.quants.products.matrix import Matrix

# The most rows for a product that decodes once for each row. Decoding a tile takes longer.
FUSED_ROWS, INTEGER_ROWS = 8, 16
KERNEL_ROWS = 1024  # the kernel decodes again for every 128 rows, where XLA decodes once
CPU_TILE_WEIGHTS = 1 << 20  # 4 MB in float32, which stays in cache
MANY_ROWS = 256  # from here, joining the tiles' results costs more than a larger tile does
ACCELERATOR_TILE_WEIGHTS = 1 << 27  # 256 MB in bfloat16: most matrices are one tile
TRIAL_SHAPE, TRIAL_TOKENS = (4096, 8192), 32

# `[B, M, K]`, matrices `[E, N, K]` and which of them each batch takes -> float32 `[B, M, N]`.
# A batch that takes -1 is skipped, and its result is undefined.
Batched = Callable[[Array, Matrix, Array | None], Array]

# The backward pass then decodes again, instead of keeping the floats.
remat = partial(jax.checkpoint, prevent_cse=False)


@jax.jit
def product(x: Array, matrix: Matrix) -> Array:
    """`[M, K] x [N, K] -> float32 [M, N]`."""
    x, matrix = matrix.in_stored_basis(x)
    if len(x) > KERNEL_ROWS:
        return _by_xla(x, matrix)
    return with_kernel(_by_xla, _by_kernel, x, matrix)


def _by_kernel(kernel: Batched, x: Array, matrix: Matrix) -> Array:
    return kernel(x[None], matrix, None)[0]


def _by_xla(x: Array, matrix: Matrix) -> Array:
    if holds_floats(matrix.weight):
        return matmul(x, matrix.values())
    is_fused = len(x) <= FUSED_ROWS and matrix.layout.group <= GROUP
    in_floats = _fused if is_fused else tiled_product
    if matrix.weight._is_narrow and len(x) <= INTEGER_ROWS:
        return lax.platform_dependent(x, matrix, cpu=_integer, default=in_floats)
    return in_floats(x, matrix)


def _with_tiled_jvp(unrolled: Function) -> Function:
    """The transpose of an unrolled loop would store every decoded weight."""
    wrapped = jax.custom_jvp(unrolled)
    wrapped.defjvp(lambda xs, dxs: (wrapped(*xs), jax.jvp(tiled_product, xs, dxs)[1]))
    return wrapped


_fused, _integer = map(_with_tiled_jvp, (fused_product, integer_product))


def tiled_product(x: Array, matrix: Matrix) -> Array:
    """`product` for many rows, as in a prefill: decode a tile of the weight, then multiply."""

    def run(x: Array, tile_weights: int) -> Array:
        one_tile = remat(lambda tile: matmul(x, tile.tied_to(x).values()))
        return matrix.map_tiles(one_tile, tile_weights)

    x = matrix.reorder(x)
    cpu_tile = 2 * CPU_TILE_WEIGHTS if len(x) >= MANY_ROWS else CPU_TILE_WEIGHTS
    return lax.platform_dependent(
        cpu=lambda: run(x.astype(cpu_dtype(matrix)), cpu_tile),
        default=lambda: run(x, ACCELERATOR_TILE_WEIGHTS),
    )


def cpu_dtype(matrix: Matrix) -> DTypeLike:
    """What a CPU multiplies a tile in."""
    return jnp.bfloat16 if matrix.weight._is_fast and xla.has_bfloat16() else jnp.float32


def with_kernel(by_xla: Function, by_kernel: Function, x: Array, w: Matrix, *rest: Any) -> Array:
    """`by_xla(x, w, *rest)`, or `by_kernel(kernel, x, w, *rest)` with a `Batched` kernel."""
    if x.dtype != jnp.bfloat16:
        return by_xla(x, w, *rest)
    weight = jax.eval_shape(lambda same: same, w.weight)

    def choose(platform: str) -> Function | None:
        is_used = product_verdict(platform, weight, jnp.bfloat16).uses_kernel
        return partial(by_kernel, partial(_batched, kernels(platform))) if is_used else None

    return choice.either(by_xla, choose, x, w, *rest)


def product_verdict(platform: str, weight: PackedWeight, dtype: Any) -> Verdict:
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


def _batched(kernel: ModuleType, x: Array, matrices: Matrix, chosen: Array | None) -> Array:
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

    def by_kernel(x: Array, weight: PackedWeight) -> Array:
        return _by_kernel(partial(_batched, kernel), x, Matrix.of(weight))

    for tokens, plain in ((1, fused_product), (TRIAL_TOKENS, tiled_product)):
        inputs = random.standard_normal((verdicts.REPEATS, tokens, weight.shape[1]), np.float32)
        arguments = jax.device_put(inputs.astype(jnp.bfloat16)), weight
        yield Trial(by_kernel, lambda x, w, plain=plain: plain(x, Matrix.of(w)), arguments)


def _random_weight(name: str, random: np.random.Generator) -> PackedWeight:
    """Random bits. Blocks of like magnitude share a row, so that a lost subnormal scale shows."""
    format, (rows, columns) = get_format(name), TRIAL_SHAPE
    pool = random.integers(0, 256, (1 << 14, format.block_bytes), np.uint8)
    values = jax.jit(lambda pool: file_layout(format).values({"bytes": pool[..., None]}))(pool)
    peaks = np.abs(np.asarray(values).reshape(len(pool), -1)).max(1)
    order = np.argsort(peaks)
    pool = pool[order[(peaks[order] > 2**-20) & (peaks[order] < 2**10)]]
    near = random.integers(32, size=(rows, -(-columns // format.block_size)), dtype=np.int32)
    picks = np.linspace(0, len(pool) - 32, rows, dtype=np.int32)[:, None] + near
    columns = picks.shape[1] * format.block_size
    planes = to_planes(pool[picks].reshape(rows, -1), layout_for(format, columns))
    return PackedWeight(planes, None, format.name, columns)
