"""The product on a Hopper GPU, in Mosaic GPU.

A thread block takes a tile of the weight's rows, and walks along them by *steps* of eight groups.
Copies into shared memory run some steps ahead. Each thread decodes whole groups in its registers,
each as 16 pairs of bfloat16, with the `Decoder` that suits the format. The tensor cores take the
weights from there as their tall operand, with the tokens as the narrow one. The activations are
permuted to the order in which weights come out.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from operator import or_
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from q7x2 import xla
from q7x2.quants.bits import element, runs
from q7x2.quants.kernels import registers
from q7x2.quants.layout import GROUP, ROW_MULTIPLE, FieldsAt, Layout, Planes

STEP_GROUPS = 8
STEP = STEP_GROUPS * GROUP  # columns
CHUNK = 64  # columns in a line of swizzled shared memory, and in one call of `wgmma`
MOST_TOKENS = 128  # in a tile
MOST_RESIDENT = 3  # blocks whose registers fit one multiprocessor
MULTIPROCESSORS, SHARED_BYTES = 132, 226 << 10  # of an H100
SWIZZLED = plgpu.TilingTransform((8, CHUNK)), plgpu.SwizzleTransform(2 * CHUNK)  # for `wgmma`
BOTH = 0x10001  # repeats a half in both halves
MOST_INDEX_BITS = 12  # of a table, which must fit in shared memory

Word = Callable[[str, int], Array]  # a plane's name and a word's number -> that word of each group


class Decoder:
    """The format's formula in float32, which suits any format.

    Attributes:
        distance: Between the positions that form a pair.
        factor: What the decoded weights must be multiplied by.
        table: uint32, which `pairs` needs in shared memory.
    """

    distance, factor = 1, 1.0
    table: np.ndarray | None = None

    def __init__(self, layout: Layout) -> None:
        self.layout, self.format = layout, layout.format

    def pairs(self, word: Word, table: Any) -> Iterator[Array]:
        for first in self.firsts:
            yield registers.pair(*map(self.format.value_of, self.fields(word, first)))

    @property
    def firsts(self) -> list[int]:
        """The position of each pair's low half."""
        return [at for at in range(GROUP) if at // self.distance % 2 == 0]

    def fields(self, word: Word, first: int) -> list[FieldsAt]:
        return [FieldsAt(self.layout, word, at) for at in (first, first + self.distance)]

    def shared(self, word: Word, compute: Callable[..., Any]) -> Callable[[int], Any]:
        """`compute(low fields, high fields)` for a pair, done once for each set of scales."""
        size = self.format.sub_block
        once = cache(lambda *starts: compute(*(FieldsAt(self.layout, word, at) for at in starts)))
        return lambda first: once(*(at - at % size for at in (first, first + self.distance)))


class UniformDecoder(Decoder):
    """For evenly spaced levels: a mask and a multiply-add decode a pair.

    Read as a bfloat16, a byte `c` is the subnormal `c * 2^-133`, so codes need no conversion. The
    scales make up for 69 of those powers of two, and `factor` for the rest.
    """

    factor = 2.0**64
    _UP = 2.0**69

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        self.codes = layout.planes["codes"].fields["codes"]
        self.bits, self.centre = self.format.code_bits, self.format.centre
        self.distance = 16 // math.gcd(16, self.bits)  # codes that lie alike in their half words
        self.zero = self.centre if self.format.signed else self.format.zero

    def pairs(self, word: Word, table: Any) -> Iterator[Array]:
        is_centred = self.format.offset is None and self.zero == self.centre

        def scales(*fields: FieldsAt) -> Callable[[int], tuple[Array, Array]]:
            """The scale for codes that lie some bits too high, and the term to add."""
            steps = [self.format.scale_of(each) for each in fields]
            scale = registers.pair(*(step * self._UP for step in steps))
            if is_centred:  # the product is exact, so the rounded scale is the only error
                term = registers.multiply((0x8000 | self.centre) * BOTH, scale)
            else:
                term = registers.pair(*map(self._middle, fields, steps))
            return cache(lambda bits: (_halved(scale, bits), term))

        scales_at, codes_at = self.shared(word, scales), self._code_reader(word)
        for first in self.firsts:
            codes, excess = codes_at(first)
            if not is_centred:  # or rounding the large offset would show in every weight
                codes = registers.subtract(codes, (self.centre << excess) * BOTH)
            yield registers.multiply_add(codes, *scales_at(first)(excess))

    def _middle(self, fields: FieldsAt, scale: Array) -> Array:
        """The value of the central code."""
        value = scale * (self.centre - self.zero)
        if self.format.offset is not None:
            value -= self.format.offset(fields)
        return value * (1 / self.factor)

    def _code_reader(self, word: Word) -> Callable[[int], tuple[Array, int]]:
        """Gives a pair's unsigned codes, each in the low byte of its half, and how far up."""
        apart = self.distance * self.bits // 16

        @cache
        def halves(low: int) -> Array:
            if apart == 1:
                return word("codes", low // 2)
            (a, a_half), (b, b_half) = divmod(low, 2), divmod(low + apart, 2)
            return registers.halves(word("codes", a), a_half, word("codes", b), b_half)

        def part(half: int, shift: int, length: int, place: int) -> Array:
            bits = halves(half)
            if shift != place:
                bits = bits >> shift - place if shift > place else bits << place - shift
            return bits & np.uint32((2**length - 1 << place) * BOTH)

        def read(first: int) -> tuple[Array, int]:
            pieces = runs(self.codes[first], 16)
            excess = pieces[0].shift % 8 if 8 % self.bits == 0 else 0  # saves most shifts
            codes = reduce(or_, (part(*run._replace(place=run.place + excess)) for run in pieces))
            if self.format.signed:
                codes ^= np.uint32((self.centre << excess) * BOTH)
            return codes, excess

        return read


class TableDecoder(Decoder):
    """For levels that follow from a few bits: one look-up gives a pair of them."""

    def __init__(self, layout: Layout, names: list[str]) -> None:
        super().__init__(layout)
        self.names, self.is_shared = names, _is_shared(layout, names)
        levels = _levels(layout, names).view(np.uint16).astype(np.uint32)
        low, high = levels[::2], levels[1::2] << 16
        both = low | high if self.is_shared else low[:, None] | high[:, :, None]
        by_pair = both.reshape(len(both), -1)
        self.table, self.row_of = np.unique(by_pair, axis=0, return_inverse=True)

    def pairs(self, word: Word, table: Any) -> Iterator[Array]:
        scale_at = self.shared(word, lambda *two: registers.pair(*map(self.format.scale_of, two)))
        for first, row in zip(self.firsts, self.row_of.tolist(), strict=True):
            low, high = self.fields(word, first)
            levels = registers.gather(table.at[row], self._index(low, high))
            if "signs" in self.format.fields:
                signs = low.signs
                if self.format.has_parity:
                    signs |= (registers.count_ones(signs) & 1) << 7
                # Two copies of the byte, which bring this pair's bits to the tops of the halves.
                levels ^= signs * np.uint32(0x40008000 >> first % 8) & np.uint32(0x8000 * BOTH)
            yield registers.multiply(levels, scale_at(first))

    def _index(self, low: FieldsAt, high: FieldsAt) -> Array:
        """The fields' bits, one above the other."""
        owners = [low] if self.is_shared else [low, high]
        places = [each.place(name) for each in owners for name in self.names]
        (key,) = {key for key, _ in places}
        bits = np.concatenate([bits for _, bits in places])
        return element(lambda i: low.word(key, i), self.layout.planes[key].word_bits, bits)


@cache
def decoder_for(layout: Layout) -> Decoder:
    format = layout.format
    if not format.scales or format.sub_block % 2:
        return Decoder(layout)
    if format.level is None:
        return UniformDecoder(layout)
    names = _level_fields(layout)
    bits = sum(format.fields[name].shape[1] for name in names) * (2 - _is_shared(layout, names))
    is_together = any(plane.fields.keys() >= {*names} for plane in layout.planes.values())
    if format.offset is None and is_together and bits <= MOST_INDEX_BITS:
        return TableDecoder(layout, names)
    return Decoder(layout)


def _halved(pairs: Array, times: int) -> Array:
    return registers.multiply(pairs, (127 - times << 7) * BOTH) if times else pairs


def _is_shared(layout: Layout, names: list[str]) -> bool:
    """Whether the two weights of a pair have the same elements of these fields."""
    return all(layout.format.span(name) % 2 == 0 for name in names)


def _level_fields(layout: Layout) -> list[str]:
    """The fields that the level's formula reads."""
    read = set()

    class Recorder:
        position = 0

        def __getattr__(self, name: str) -> Array:
            read.add(name)
            return jnp.zeros(1, jnp.uint32)

    level = layout.format.level
    assert level is not None
    jax.eval_shape(lambda: level(Recorder()))
    return [name for name in layout.format.fields if name in read]


def _levels(layout: Layout, names: list[str]) -> np.ndarray:
    """The level at each position for each value of the fields, as bfloat16 `[32, values]`."""
    level, widths = layout.format.level, [layout.format.fields[name].shape[1] for name in names]
    assert level is not None
    values = np.indices([2**width for width in widths[::-1]], np.uint32).reshape(len(names), 1, -1)

    @jax.jit
    def evaluate(fields: dict[str, Array]) -> Array:
        levels = level(SimpleNamespace(**fields, position=np.arange(GROUP)[:, None]))
        return jnp.broadcast_to(levels, (GROUP, values.shape[-1])).astype(jnp.bfloat16)

    with jax.core.eval_context():
        return np.asarray(evaluate(dict(zip(names, values[::-1], strict=True))))


class Tiling(NamedTuple):
    """A thread block's share of the work, and how many steps it keeps in shared memory."""

    rows: int
    tokens: int
    steps: int
    stages: int

    def grid(self, batches: int, tokens: int, rows: int, columns: int) -> dict[str, int]:
        return {
            "batch": batches,
            "split": pl.cdiv(columns, STEP * self.steps),
            "row": pl.cdiv(rows, self.rows),
            "token": pl.cdiv(tokens, self.tokens),
        }


def tiling_for(layout: Layout, batches: int, tokens: int, rows: int, columns: int) -> Tiling:
    """Tiles that fit shared memory, and as many splits as let all blocks run at once."""
    tiles, steps = pl.cdiv(tokens, MOST_TOKENS), pl.cdiv(columns, STEP)
    tokens, table = pl.cdiv(tokens, 8 * tiles) * 8, decoder_for(layout).table
    table_bytes = 0 if table is None else table.nbytes

    def stage_bytes(height: int) -> int:
        return 2 * tokens * STEP + sum(
            math.prod(_window(layout, key, height)) * plane.dtype.itemsize
            for key, plane in layout.planes.items()
        )

    free = SHARED_BYTES - table_bytes
    height = 128 if 2 * stage_bytes(128) <= free else 64
    stages = min(3 if tokens <= 32 else 2, free // stage_bytes(height))
    resident = min(MOST_RESIDENT, SHARED_BYTES // (stages * stage_bytes(height) + table_bytes))
    most = min(resident * MULTIPROCESSORS // (batches * tiles * pl.cdiv(rows, height)), steps // 2)
    splits = max(n for n in range(1, max(most, 1) + 1) if -steps % n <= steps // 16)  # little waste
    return Tiling(height, tokens, pl.cdiv(steps, splits), stages)


def multiply(x: Array, planes: Planes, which: Array, layout: Layout) -> Array:
    """`x[b] @ matrices[which[b]].T`: bfloat16 `[B, M, K]` -> float32 `[B, M, N]`.

    `planes` are those of a stack, `[S, words, N]`. A batch whose `which` is negative is skipped.
    """
    (batches, tokens, columns), rows = x.shape, next(iter(planes.values())).shape[-1]
    decoder = decoder_for(layout)
    tiling = tiling_for(layout, batches, tokens, rows, columns)
    grid = tiling.grid(batches, tokens, rows, columns)
    x = xla.padded(x, 1, tiling.tokens, STEP)
    if rows % ROW_MULTIPLE:
        planes, which = _aligned(planes, which)
    by_word = {
        key: plane.reshape(len(plane), layout.record_words(key), -1, plane.shape[-1])
        for key, plane in planes.items()
    }
    tables = [] if decoder.table is None else [jnp.asarray(decoder.table)]
    shape = grid["split"], batches, x.shape[1], grid["row"] * tiling.rows
    kernel = plgpu.kernel(
        partial(_body, decoder, tiling),
        out_type=jax.ShapeDtypeStruct(shape, jnp.float32),
        scratch_types=[
            plgpu.SMEM((tiling.stages, tiling.tokens, STEP), x.dtype, transforms=SWIZZLED),
            {
                key: plgpu.SMEM((tiling.stages, *_window(layout, key, tiling.rows)), plane.dtype)
                for key, plane in planes.items()
            },
            [plgpu.SMEM(table.shape, table.dtype) for table in tables],
            plgpu.Barrier(num_arrivals=1 + len(planes), num_barriers=tiling.stages),
        ],
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        kernel_name="packed_product",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )
    with xla.traced_for("cuda"):
        parts = kernel(_permuted(x, decoder.distance), by_word, tables, which)
    # As additions, which XLA fuses into whatever reads the result.
    return sum(parts[1:, :, :tokens, :rows], parts[0, :, :tokens, :rows])


def _body(
    decoder: Decoder,
    tiling: Tiling,
    x: Any,
    planes: dict[str, Any],
    tables: list[Any],
    which: Any,
    result: Any,
    x_slots: Any,
    slots: dict[str, Any],
    own_tables: list[Any],
    arrived: Any,
) -> None:
    batch, split, row, token = map(lax.axis_index, ("batch", "split", "row", "token"))
    matrix, layout = which[batch], decoder.layout
    tokens = pl.ds(token * tiling.tokens, tiling.tokens)

    def fetch(turn: Array | int, slot: Array | int) -> None:
        step = split * tiling.steps + turn
        copy = partial(plgpu.copy_gmem_to_smem, barrier=arrived.at[slot])
        for key, plane in planes.items():  # what lies past the end of a plane arrives as zeros
            _, records, width = slots[key].shape[1:]
            first = lax.div(step * STEP_GROUPS, _record_groups(layout, key))
            window = plane.at[matrix, :, pl.ds(first, records), pl.ds(row * tiling.rows, width)]
            copy(window, slots[key].at[slot])
        copy(x.at[batch, tokens, pl.ds(step * STEP, STEP)], x_slots.at[slot])

    def accumulate(total: Any) -> Array:
        iota = partial(plgpu.broadcasted_iota, jnp.uint32, layout=registers.LAYOUT)
        rows, groups = (iota((tiling.rows, STEP_GROUPS), axis) for axis in range(2))
        places = {
            key: (groups >> _record_groups(layout, key).bit_length() - 1) * slot.shape[-1] + rows
            for key, slot in slots.items()
        }

        @pl.loop(0, tiling.steps)
        def _(turn: Array) -> None:
            slot = lax.rem(turn, tiling.stages)
            plgpu.barrier_wait(arrived.at[slot])
            word = cache(lambda key, i: registers.gather(slots[key].at[slot, i], places[key]))
            pairs = decoder.pairs(word, *own_tables or [None])
            for start in range(0, STEP, CHUNK):
                weights = registers.operand([next(pairs) for _ in range(CHUNK // 16)])
                inputs = x_slots.at[slot, :, pl.ds(start, CHUNK)]
                plgpu.wgmma(total, weights, inputs.transpose((1, 0)))
                plgpu.wgmma_wait(1)  # the next chunk is decoded while this one is multiplied
            plgpu.wgmma_wait(0)
            pl.when(turn + tiling.stages < tiling.steps)(partial(fetch, turn + tiling.stages, slot))

        return total[...] * decoder.factor

    @pl.when(matrix >= 0)
    def _() -> None:
        for turn in range(min(tiling.stages, tiling.steps)):
            fetch(turn, turn)
        for table, own in zip(tables, own_tables, strict=True):
            own[...] = table[...]
        total = pl.run_scoped(accumulate, plgpu.ACC((tiling.rows, tiling.tokens), jnp.float32))
        tile = result.at[split, batch, tokens, pl.ds(row * tiling.rows, tiling.rows)]
        tile.transpose((1, 0))[...] = plgpu.layout_cast(total, plgpu.Layout.WGMMA_TRANSPOSED)


def _record_groups(layout: Layout, key: str) -> int:
    """How many groups share a record of a plane."""
    return layout.format.block_size // GROUP // layout.planes[key].records


def _window(layout: Layout, key: str, rows: int) -> tuple[int, int, int]:
    """The words, records and rows of a plane that a step copies."""
    plane, records = layout.planes[key], pl.cdiv(STEP_GROUPS, _record_groups(layout, key))
    if records == STEP_GROUPS and plane.word_bits == 32:
        # With a few spare rows, the groups that a warp reads at once lie in different banks.
        return layout.record_words(key), records, rows + 4
    least = 128 // (rows * plane.dtype.itemsize)  # each word must start on 128 bytes
    return layout.record_words(key), max(records, least), rows


def _permuted(x: Array, distance: int) -> Array:
    """The columns in the order of `registers.operand`: by pair, odd group, group and half."""
    by_position = x.reshape(-1, STEP_GROUPS // 2, 2, GROUP // (2 * distance), 2, distance)
    return by_position.transpose(0, 3, 5, 2, 1, 4).reshape(x.shape)


def _aligned(planes: Planes, which: Array) -> tuple[Planes, Array]:
    """Copies with rows of padding, of no more matrices than are used. A model's need none."""
    if len(which) < len(next(iter(planes.values()))):
        planes = {key: plane[which] for key, plane in planes.items()}
        which = jnp.where(which < 0, -1, jnp.arange(len(which)))
    return {key: xla.padded(plane, 1, 1, ROW_MULTIPLE) for key, plane in planes.items()}, which
