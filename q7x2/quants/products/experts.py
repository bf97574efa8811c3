"""Products with the experts that each token chose, and no others."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2 import xla
from q7x2.quants.array import holds_floats
from q7x2.quants.products.dense import product
from q7x2.quants.products.floats import matmul
from q7x2.quants.products.kernels import Batched, with_kernel
from q7x2.quants.products.matrix import Matrix
from q7x2.quants.products.tiled import CPU_TILE_WEIGHTS, cpu_dtype, forgetful, tiled_product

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
    count = experts.weight.shape[-3]
    is_real = (chosen >= 0) & (chosen < count)
    flat = jnp.where(is_real, chosen, count).ravel().astype(jnp.int32)
    sources = jnp.arange(flat.size, dtype=jnp.int32) // (chosen.shape[1] // x.shape[1])
    rows = x.reshape(-1, x.shape[-1])
    result = with_kernel(_by_xla, _by_kernel, rows, experts, sources, flat)
    return jnp.where(is_real[..., None], result.reshape(*chosen.shape, -1), 0)


def _by_xla(rows: Array, experts: Matrix, sources: Array, chosen: Array) -> Array:
    many: Callable[..., Array] = _grouped_floats if holds_floats(experts.weight) else _grouped
    strategy = _one_by_one if chosen.size <= 2 * experts.weight.shape[-3] else many
    return strategy(rows, sources, experts, chosen)


def _by_kernel(
    kernel: Batched, rows: Array, experts: Matrix, sources: Array, chosen: Array
) -> Array:
    """One launch for all batches. It skips the empty ones, so an idle expert is never read."""
    count = experts.weight.shape[-3]
    if chosen.size <= max(UNROLLED, count // 4):  # few choices meet, so sorting would not pay
        members, owners, places = sources[:, None], chosen, jnp.arange(chosen.size)
    else:
        size = min(-(-2 * chosen.size // (8 * count)) * 8, KERNEL_BATCH)
        needed = min(chosen.size // size + count, chosen.size)
        members, owners, places = _equal_batches(sources, chosen, count, size, needed)
    results = kernel(
        rows.at[members].get(mode="clip"), experts, jnp.where(owners < count, owners, -1)
    )
    return results.reshape(-1, experts.rows).at[places].get(mode="clip")


def _one_by_one(rows: Array, sources: Array, experts: Matrix, chosen: Array) -> Array:
    def one(pair: tuple[Array, Array]) -> Array:
        source, expert = pair
        row = rows if len(rows) == 1 else lax.dynamic_index_in_dim(rows, source)
        return product(row, experts.at(expert))[0]

    def run(unroll: int) -> Array:
        body = forgetful(lambda _, pair: (None, one(pair)))
        return lax.scan(body, None, (sources, chosen), unroll=unroll)[1]

    # Unrolled, one token's experts can run side by side. A CPU then takes twice as long to compile.
    on_cpu = UNROLLED if experts.weight._is_fast else 1
    return lax.platform_dependent(cpu=partial(run, on_cpu), default=partial(run, UNROLLED))


@jax.custom_jvp
def _grouped(rows: Array, sources: Array, experts: Matrix, chosen: Array) -> Array:
    """Gather each expert's rows into batches, and decode the expert once for each batch."""
    return lax.platform_dependent(
        cpu=lambda: _in_fitted_batches(rows.astype(cpu_dtype(experts)), sources, experts, chosen),
        default=lambda: _in_equal_batches(rows, sources, experts, chosen),
    )


def _in_equal_batches(rows: Array, sources: Array, experts: Matrix, chosen: Array) -> Array:
    """Enough batches of one size for any loads, so that the program decides nothing.

    A batch holds twice the mean load. With at most one partly filled batch for each expert, the
    arithmetic is at most three times what is needed, and a little more for rounding.
    """
    count = experts.weight.shape[-3]
    size = min(2 * chosen.size // count, MAX_BATCH)
    size -= size % 8 if size > 8 else 0  # matrix units take rows by eights
    needed = chosen.size // size + count
    turns = min(-(-needed * experts.rows * experts.columns // ACCELERATOR_WEIGHTS), needed)
    at_once = -(-needed // turns)
    members, owners, places = _equal_batches(sources, chosen, count, size, turns * at_once)

    def one_batch(batch: tuple[Array, Array]) -> Array:
        expert, inputs = experts.at(batch[0]), rows.at[batch[1]].get(mode="clip")
        return matmul(expert.reorder(inputs), expert.values())

    results = lax.map(one_batch, (jnp.minimum(owners, count - 1), members), batch_size=at_once)
    return results.reshape(-1, experts.rows).at[places].get(mode="clip")


def _equal_batches(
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


def _in_fitted_batches(rows: Array, sources: Array, experts: Matrix, chosen: Array) -> Array:
    """Shapes are static and loads are not, so each batch picks the least of a few sizes that holds
    it. What it writes past its end, the next batch overwrites."""
    count = experts.weight.shape[-3]
    unit = _unit(chosen, count)
    most = SIZES * unit
    order = jnp.argsort(chosen)
    members = jnp.pad(sources[order], (0, most))

    def multiply(size: int, values: Array, start: Array, tile: Matrix) -> Array:
        batch = rows.at[lax.dynamic_slice_in_dim(members, start, size)].get(mode="clip")
        return jnp.pad(matmul(tile.reorder(batch), values), ((0, most - size), (0, 0)))

    def one_batch(expert: Array, start: Array, load: Array) -> Array:
        def one_tile(tile: Matrix) -> Array:
            sizes = [partial(multiply, size) for size in range(unit, most + 1, unit)]
            return lax.switch(
                (load - 1) // unit, sizes, tile.values().astype(rows.dtype), start, tile
            )

        return experts.at(expert).map_tiles(one_tile, CPU_TILE_WEIGHTS)

    def zeros(length: int) -> Array:
        return jnp.zeros((length, experts.rows), jnp.float32)

    # The result stays out of the branches, which would copy it.
    def write(result: Array, batch: tuple[Array, Array, Array]) -> tuple[Array, None]:
        _, start, load = batch
        part = lax.cond(load > 0, one_batch, lambda *_: zeros(most), *batch)
        return lax.dynamic_update_slice_in_dim(result, part, start, axis=0), None

    result, _ = lax.scan(write, zeros(len(members)), _batches(chosen, count, most))
    # A loop that gathered these as it read them would not vectorise.
    return xla.stored(result.at[jnp.argsort(order)].get(mode="clip"))


@_grouped.defjvp
def _grouped_derivative(at: tuple, change: tuple) -> tuple[Array, Array]:
    """The product is linear in the rows. Transposing fitted batches would copy the whole stack."""
    _, *others = at
    return _grouped(*at), _in_turns(change[0], *others)


def _grouped_floats(*arguments: Any) -> Array:
    """`_grouped` for dense experts, in forms whose derivative also reaches the weights."""
    return lax.platform_dependent(*arguments, cpu=_in_turns, default=_in_equal_batches)


def _in_turns(rows: Array, sources: Array, experts: Matrix, chosen: Array) -> Array:
    """Batches of about the mean load, one at a time, in a form that JAX transposes cheaply."""
    count = experts.weight.shape[-3]
    size = SIZES // 2 * _unit(chosen, count)
    order = jnp.pad(jnp.argsort(chosen), (0, size))

    def multiply(expert: Matrix, batch: Array) -> Array:
        """The product's derivative is the product, without the workarounds that are not linear."""
        linear = partial(tiled_product, matrix=expert)
        return jax.jvp(linear, (jnp.zeros(batch.shape, batch.dtype),), (batch,))[1]

    def zeros(*_: Any) -> Array:
        return jnp.zeros((size, experts.rows), jnp.float32)

    @forgetful
    def add(total: Array, batch: tuple[Array, Array, Array]) -> tuple[Array, None]:
        expert, start, load = batch
        pairs = lax.dynamic_slice_in_dim(order, start, size)
        # The transpose of a branch copies what the branch reads, so it gets only its own expert.
        own = jax.tree.map(itemgetter((*experts.index, expert)), experts.weight)
        part = lax.cond(load > 0, multiply, zeros, Matrix.of(own), rows[sources[pairs]])
        return total.at[pairs].add(jnp.where(jnp.arange(size)[:, None] < load, part, 0)), None

    blank = jnp.zeros((chosen.size, experts.rows), jnp.float32)
    return lax.scan(add, blank, _batches(chosen, count, size))[0]


def _unit(chosen: Array, count: int) -> int:
    """The smallest batch: about a quarter of an expert's mean load."""
    return min(MAX_BATCH // SIZES, max(8, chosen.size // count // 32 * 8))


def _batches(chosen: Array, count: int, most: int) -> tuple[Array, Array, Array]:
    """Each batch's expert, start among the sorted choices, and load. Spare batches are empty."""
    loads = jnp.zeros(count, jnp.int32).at[chosen].add(1, mode="drop")
    batches = -(-loads // most)
    ends = jnp.cumsum(batches, dtype=jnp.int32)
    index = jnp.arange(chosen.size // most + count, dtype=jnp.int32)
    expert = jnp.searchsorted(ends[:-1], index, "right", method="compare_all")
    done = (index - (ends - batches)[expert]) * most
    starts = jnp.cumsum(loads, dtype=jnp.int32) - loads
    return expert, starts[expert] + done, jnp.minimum(loads[expert] - done, most)
