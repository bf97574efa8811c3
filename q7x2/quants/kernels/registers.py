"""The few operations on a GPU's registers that Pallas lacks, in PTX.

Each works on uint32 arrays `[rows, 8]` in the layout of `wgmma`. A *pair* is such a word with a
bfloat16 in each half, which one instruction multiplies. An argument may also be a Python integer.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

LAYOUT = plgpu.Layout.WGMMA

Words = Array | int


def pair(low: Array, high: Array) -> Array:
    """Two float32 arrays, rounded to bfloat16."""
    return _instruction("cvt.rn.bf16x2.f32 $0, $1, $2;", high, low)


def multiply(a: Words, b: Words) -> Array:
    return _instruction("mul.rn.bf16x2 $0, $1, $2;", a, b)


def subtract(a: Words, b: Words) -> Array:
    return _instruction("sub.rn.bf16x2 $0, $1, $2;", a, b)


def multiply_add(a: Words, b: Words, c: Words) -> Array:
    """`a * b + c`, rounded once. Like the others, it keeps subnormals."""
    return _instruction("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, c)


def halves(a: Array, a_half: int, b: Array, b_half: int) -> Array:
    """A half of `a` (0 is the low one), below a half of `b`."""
    selector = 0x5410 + 0x22 * a_half + 0x2200 * b_half
    return _instruction("prmt.b32 $0, $1, $2, $3;", a, b, selector)


def count_ones(a: Array) -> Array:
    return _instruction("popc.b32 $0, $1;", a)


def gather(ref: Any, index: Array) -> Array:
    """`ref.ravel()[index]` as uint32, for contiguous shared memory of an unsigned type."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), LAYOUT), return_type=_like(index.shape))
    def run(_: Any, memory: ir.Value, index: Any) -> Any:
        start, stored = utils.memref_ptr(memory), ir.MemRefType(memory.type).element_type

        def load(at: ir.Value) -> ir.Value:
            word = llvm.load(stored, utils.getelementptr(start, [at], stored))
            return word if stored == _word() else arith.extui(_word(), word)

        return _each_word(load, [index])

    return run(ref, index)


def operand(pairs: Sequence[Array]) -> Array:
    """The pairs as the bfloat16 operand `[rows, 16 * len(pairs)]` of `wgmma`. Nothing moves.

    Each array gives 16 columns: the pairs of its even columns, and then those of its odd ones.
    """
    shape = len(pairs[0]), 16 * len(pairs)

    @plgpu.inline_mgpu(arg_types=(LAYOUT,) * len(pairs), return_type=_like(shape, jnp.bfloat16))
    def run(_: Any, *pairs: Any) -> Any:
        two = ir.VectorType.get((2,), ir.BF16Type.get())

        def part(registers: np.ndarray, column: int) -> np.ndarray:
            word = np.frompyfunc(lambda own: llvm.bitcast(two, _element(own, column)), 1, 1)
            return word(registers)

        parts = [part(words.registers, column) for words in pairs for column in range(2)]
        return _array(np.concatenate(parts, axis=1), is_signed=None)

    return run(*pairs)


def _instruction(ptx: str, *arguments: Words) -> Array:
    arrays = [each for each in arguments if not isinstance(each, int)]

    def one(*words: ir.Value) -> Any:
        given = iter(words)
        operands = [
            mgpu.c(each, _word()) if isinstance(each, int) else next(given) for each in arguments
        ]
        kinds = ",".join(["=r", *("r" if each.type == _word() else "f" for each in operands)])
        return llvm.inline_asm(_word(), operands, ptx, kinds)

    inline = plgpu.inline_mgpu(
        arg_types=(LAYOUT,) * len(arrays), return_type=_like(arrays[0].shape)
    )
    return inline(lambda _, *arrays: _each_word(one, arrays))(*arrays)


def _each_word(function: Callable[..., ir.Value], arrays: Sequence[Any]) -> Any:
    """Map over Mosaic's arrays, in whose registers two columns lie side by side."""

    def both(*registers: ir.Value) -> ir.Value:
        words = [function(*(_element(own, column) for own in registers)) for column in range(2)]
        return vector.from_elements(ir.VectorType.get((2,), _word()), words)

    mapped = np.frompyfunc(both, len(arrays), 1)
    return _array(mapped(*(array.registers for array in arrays)), is_signed=False)


def _element(register: ir.Value, column: int) -> ir.Value:
    return vector.extract(register, [], [column])


def _array(registers: np.ndarray, is_signed: bool | None) -> Any:
    return mgpu.FragmentedArray(
        _registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=is_signed
    )


def _like(shape: tuple[int, ...], dtype: Any = jnp.uint32) -> Any:
    return plgpu.ShapeDtypeStruct(shape, np.dtype(dtype), layout=LAYOUT)


def _word() -> ir.Type:
    return ir.IntegerType.get_signless(32)
