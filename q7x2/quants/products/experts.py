"""Products with a stack of matrices: the experts that each token chose, or one for each head."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2 import xla
from q7x2.quants.layout import PackedWeight, holds_floats
from q7x2.quants.products.dense import (
    CPU_TILE_WEIGHTS,
    Batched,
    cpu_dtype,
    product,
    remat,
    tiled_product,
    with_kernel,
)
from q7x2.quants.products.floats import matmul
from q7x2.quants.products.matrix import Matrix

MAX_BATCH = 256  # the most rows that meet one decoding of an expert
KERNEL_BATCH = 128  # the same in a kernel
SIZES = 8  # a CPU compiles this many sizes of batch
UNROLLED = 8  # experts that can run side by side for one token
ACCELERATOR_WEIGHTS = 1 << 28  # decoded at once: 512 MB in bfloat16


@jax.jit
def expert_product(x: Array, experts: Matrix, chosen: Array) -> Array:
    """`[M, 1 or k, K] x [E, N, K]`, with `chosen` `[M, k]` -> float32 `[M, k, N]`.

    A choice outside `[0, E)` gives zeros, which padding uses.
    """
    x, experts = experts.in_stored_basis(x)
    is_real = (chosen >= 0) & (chosen < experts.count)
    flat = jnp.where(is_real, chosen, experts.count).ravel().astype(jnp.int32)
    sources = jnp.arange(flat.size, dtype=jnp.int32) // (chosen.shape[1] // x.shape[1])
    rows = x.reshape(-1, x.shape[-1])
    result = with_kernel(_by_xla, _by_kernel, rows, experts, sources, flat)
    return jnp.where(is_real[..., None], result.reshape(*chosen.shape, -1), 0)


def _by_xla(rows: Array, experts: Matrix, sources: Array, chosen: Array) -> Array:
    many: Callable[..., Array] = _grouped_floats if holds_floats(experts.weight) else _grouped
    strategy = _one_by_one if chosen.size <= 2 * experts.count else many
    return strategy(rows, sources, experts, chosen)


def _by_kernel(
    kernel: Batched, rows: Array, experts: Matrix, sources: Array, chosen: Array
) -> Array:
    """One launch for all batches. It skips the empty ones, so an idle expert is never read."""
    if chosen.size <= max(UNROLLED, experts.count // 4):  # too few meet for sorting to pay
        members, owners, places = sources[:, None], chosen, jnp.arange(chosen.size)
    else:
        size = min(-(-2 * chosen.size // (8 * experts.count)) * 8, KERNEL_BATCH)
        needed = min(chosen.size // size + experts.count, chosen.size)
        members, owners, places = _dispatch(sources, chosen, experts.count, size, needed)
    inputs = rows.at[members].get(mode="clip")
    results = kernel(inputs, experts, jnp.where(owners < experts.count, owners, -1))
    return results.reshape(-1, experts.rows).at[places].get(mode="clip")


def _one_by_one(rows: Array, sources: Array, experts: Matrix, chosen: Array) -> Array:
    def one(pair: tuple[Array, Array]) -> Array:
        source, expert = pair
        row = rows if len(rows) == 1 else lax.dynamic_index_in_dim(rows, source)
        return product(row, experts.at(expert))[0]

    def run(unroll: int) -> Array:
        body = remat(lambda _, pair: (None, one(pair)))
        return lax.scan(body, None, (sources, chosen), unroll=unroll)[1]

    # Unrolled, one token's experts can run side by side. A CPU then takes twice as long to compile.
    on_cpu = UNROLLED if experts.weight._is_fast else 1
    return lax.platform_dependent(cpu=partial(run, on_cpu), default=partial(run, UNROLLED))


@jax.custom_jvp
def _grouped(rows: Array, sources: Array, experts: Matrix, chosen: Array) -> Array:
    """Gather each expert's rows into batches, and decode the expert once for each batch."""
    return lax.platform_dependent(
        cpu=lambda: _in_ragged_batches(rows.astype(cpu_dtype(experts)), sources, experts, chosen),
        default=lambda: _in_fixed_batches(rows, sources, experts, chosen),
    )


def _in_fixed_batches(rows: Array, sources: Array, experts: Matrix, chosen: Array) -> Array:
    """Enough batches of one size for any loads, so there is no data-dependent control flow.

    A batch holds twice the mean load. With at most one partly filled batch for each expert, the
    arithmetic is at most three times what is needed, and a little more for rounding.
    """
    size = min(2 * chosen.size // experts.count, MAX_BATCH)
    size -= size % 8 if size > 8 else 0  # matrix units take rows by eights
    needed = chosen.size // size + experts.count
    turns = min(-(-needed * experts.rows * experts.columns // ACCELERATOR_WEIGHTS), needed)
    at_once = -(-needed // turns)
    members, owners, places = _dispatch(sources, chosen, experts.count, size, turns * at_once)

    def one_batch(batch: tuple[Array, Array]) -> Array:
        expert, inputs = experts.at(batch[0]), rows.at[batch[1]].get(mode="clip")
        return matmul(expert.reorder(inputs), expert.values())

    batches = jnp.minimum(owners, experts.count - 1), members
    results = lax.map(one_batch, batches, batch_size=at_once)
    return results.reshape(-1, experts.rows).at[places].get(mode="clip")


def _dispatch(
    sources: Array, chosen: Array, count: int, size: int, batches: int
) -> tuple[Array, Array, Array]:
    """Each batch's rows and expert (`count` if it is empty), and where each choice has gone."""
    is_chosen = jax.nn.one_hot(chosen, count, dtype=jnp.int32)  # [choices, E]
    so_far = jnp.cumsum(is_chosen, axis=0)
    batch_counts = -(-so_far[-1] // size)
    ends = jnp.cumsum(batch_counts)
    # Each choice's place among all batches' rows. Padding has chosen nothing, and gets -1.
    places = (is_chosen * (so_far + size * (ends - batch_counts)[None])).sum(1) - 1
    members = jnp.zeros(batches * size, sources.dtype)
    members = members.at[places].set(sources, mode="drop", wrap_negative_indices=False)
    owners = jnp.searchsorted(ends, jnp.arange(batches), "right", method="compare_all")
    return members.reshape(batches, size), owners, places


def _in_ragged_batches(rows: Array, sources: Array, experts: Matrix, chosen: Array) -> Array:
    """Shapes are static and loads are not, so each batch picks the least of a few sizes that holds
    it. What it writes past its end, the next batch overwrites."""
    unit = _unit(chosen, experts.count)
    most = SIZES * unit
    order = jnp.argsort(chosen)
    members = jnp.pad(sources[order], (0, most))

    def multiply(size: int, values: Array, start: Array, tile: Matrix) -> Array:
        batch = rows.at[lax.dynamic_slice_in_dim(members, start, size)].get(mode="clip")
        return jnp.pad(matmul(tile.reorder(batch), values), ((0, most - size), (0, 0)))

    def one_batch(expert: Array, start: Array, load: Array) -> Array:
        def one_tile(tile: Matrix) -> Array:
            sizes = [partial(multiply, size) for size in range(unit, most + 1, unit)]
            branch = (load - 1) // unit
            return lax.switch(branch, sizes, tile.values().astype(rows.dtype), start, tile)

        return experts.at(expert).map_tiles(one_tile, CPU_TILE_WEIGHTS)

    def zeros(length: int) -> Array:
        return jnp.zeros((length, experts.rows), jnp.float32)

    # The result stays out of the branches, which would copy it.
    def write(result: Array, batch: tuple[Array, Array, Array]) -> tuple[Array, None]:
        _, start, load = batch
        part = lax.cond(load > 0, one_batch, lambda *_: zeros(most), *batch)
        return lax.dynamic_update_slice_in_dim(result, part, start, axis=0), None

    result, _ = lax.scan(write, zeros(len(members)), _ragged_batches(chosen, experts.count, most))
    # A loop that gathered these as it read them would not vectorise.
    return xla.stored(result.at[jnp.argsort(order)].get(mode="clip"))


@_grouped.defjvp
def _grouped_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The product is linear in the rows. Transposing ragged batches would copy the whole stack."""
    return _grouped(*primals), _in_sequence(tangents[0], *primals[1:])


def _grouped_floats(*arguments: Any) -> Array:
    """`_grouped` for dense experts, in forms whose derivative also reaches the weights."""
    return lax.platform_dependent(*arguments, cpu=_in_sequence, default=_in_fixed_batches)


def _in_sequence(rows: Array, sources: Array, experts: Matrix, chosen: Array) -> Array:
    """Batches of about the mean load, one at a time, in a form that JAX transposes cheaply."""
    size = SIZES // 2 * _unit(chosen, experts.count)
    order = jnp.pad(jnp.argsort(chosen), (0, size))

    def multiply(expert: Matrix, batch: Array) -> Array:
        """The product's derivative is the product, without the workarounds that are not linear."""
        linear = partial(tiled_product, matrix=expert)
        return jax.jvp(linear, (jnp.zeros(batch.shape, batch.dtype),), (batch,))[1]

    def zeros(*_: Any) -> Array:
        return jnp.zeros((size, experts.rows), jnp.float32)

    @remat
    def add(total: Array, batch: tuple[Array, Array, Array]) -> tuple[Array, None]:
        expert, start, load = batch
        pairs = lax.dynamic_slice_in_dim(order, start, size)
        # The transpose of a branch copies what the branch reads, so it gets only its own expert.
        own = jax.tree.map(itemgetter((*experts.index, expert)), experts.weight)
        part = lax.cond(load > 0, multiply, zeros, Matrix.of(own), rows[sources[pairs]])
        return total.at[pairs].add(jnp.where(jnp.arange(size)[:, None] < load, part, 0)), None

    blank = jnp.zeros((chosen.size, experts.rows), jnp.float32)
    return lax.scan(add, blank, _ragged_batches(chosen, experts.count, size))[0]


def _unit(chosen: Array, count: int) -> int:
    """The smallest batch: about a quarter of an expert's mean load."""
    return min(MAX_BATCH // SIZES, max(8, chosen.size // count // 32 * 8))


def _ragged_batches(chosen: Array, count: int, most: int) -> tuple[Array, Array, Array]:
    """Each batch's expert, start among the sorted choices, and load. Spare batches are empty."""
    loads = jnp.zeros(count, jnp.int32).at[chosen].add(1, mode="drop")
    batches = -(-loads // most)
    ends = jnp.cumsum(batches, dtype=jnp.int32)
    index = jnp.arange(chosen.size // most + count, dtype=jnp.int32)
    expert = jnp.searchsorted(ends[:-1], index, "right", method="compare_all")
    done = (index - (ends - batches)[expert]) * most
    starts = jnp.cumsum(loads, dtype=jnp.int32) - loads
    return expert, starts[expert] + done, jnp.minimum(loads[expert] - done, most)


@jax.jit
def head_product(x: Array, matrices: Matrix, heads: Array) -> Array:
    """`[M, H, K] x [H, N, K] -> float32 [M, H, N]`, in one batched product.

    `heads` `[M, H]` numbers the heads in order, as `expert_product` takes its choices. On a mesh,
    a device may hold only a run of them. Its first is then numbered 0, and the others give zeros.
    """
    x, matrices = matrices.in_stored_basis(x)
    all_heads, held = partial(with_kernel, _heads_by_xla, _heads_by_kernel), matrices.count
    if held == x.shape[1]:
        return all_heads(x, matrices)
    first = -heads[0, 0]
    own = all_heads(lax.dynamic_slice_in_dim(x, first, held, axis=1), matrices)
    zeros = jnp.zeros((*heads.shape, matrices.rows), own.dtype)
    return lax.dynamic_update_slice_in_dim(zeros, own, first, axis=1)


def _heads_by_kernel(kernel: Batched, x: Array, matrices: Matrix) -> Array:
    return kernel(x.swapaxes(0, 1), matrices, jnp.arange(x.shape[1])).swapaxes(0, 1)


def _heads_by_xla(x: Array, matrices: Matrix) -> Array:
    def one_head(x: Array, weight: PackedWeight) -> Array:
        return product(x, Matrix.of(weight))

    weights = jax.tree.map(itemgetter(matrices.index), matrices.weight)
    return jax.vmap(one_head, in_axes=(1, 0), out_axes=1)(x, weights)
