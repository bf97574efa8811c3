"""Weights as `precision="fast"` holds them on a CPU. Their values stay exactly the same."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax

from q7x2 import xla
from q7x2.quants.array import QuantizedArray
from q7x2.quants.formats import get_format
from q7x2.quants.formats.expanded import EXPANSIONS, Expansion
from q7x2.quants.layout import Layout, Planes, stretch_of


def marked(w: QuantizedArray) -> QuantizedArray:
    """`w`, whose products on a CPU may round their operands. Nothing is copied."""
    return replace(w, _is_fast=True)


def prepared(w: QuantizedArray) -> QuantizedArray:
    """`marked(w)`, laid out to suit the products for a few rows."""
    format = EXPANSIONS[w.format].format if w.format in EXPANSIONS else get_format(w.format)
    is_narrow = xla.CAN_STORE and stretch_of(format) > 0
    if (format.name, is_narrow) == (w.format, w._is_narrow):
        return marked(w)
    return _laid_out_as(w, replace(marked(w), _planes={}, format=format.name, _is_narrow=is_narrow))


def unprepared(w: QuantizedArray) -> QuantizedArray:
    """`w` as the exact path holds it. An expanded format stays expanded."""
    exact = replace(w, _is_fast=False)
    return _laid_out_as(w, replace(exact, _planes={}, _is_narrow=False)) if w._is_narrow else exact


def cpu_arithmetic() -> str:
    """What the fast path multiplies in here, for a report."""
    few = "int16" if xla.CAN_STORE else "float32"
    return f"{few} for a few rows, {'bfloat16' if xla.has_bfloat16() else 'float32'} for many"


@jax.jit
def _laid_out_as(w: QuantizedArray, target: QuantizedArray) -> QuantizedArray:
    old, new = w._layout, target._layout
    planes = old.by_block({key: w._planes[key] for key in old.planes}, w._columns)
    if w.format in EXPANSIONS:
        planes = _expanded(planes, old, new, EXPANSIONS[w.format])
    else:
        planes = old.repack(planes, new)
    others = {key: plane for key, plane in w._planes.items() if key not in old.planes}
    return replace(target, _planes=new.by_word(planes) | others)


def _expanded(planes: Planes, old: Layout, new: Layout, expansion: Expansion) -> Planes:
    """One block of every row at a time, so that the levels are never all in memory."""
    unscaled = replace(old, format=replace(old.format, scales=()))

    def one_block(block: Planes) -> Planes:
        block = {key: words[..., None, :, :] for key, words in block.items()}
        levels = unscaled.values(block)[..., None, :, :]
        packed = new.pack(old.unpack(block) | expansion.encode(levels))
        return {key: words[..., 0, :, :] for key, words in packed.items()}

    blocks = lax.map(one_block, {key: jnp.moveaxis(plane, -3, 0) for key, plane in planes.items()})
    return {key: jnp.moveaxis(plane, 0, -3) for key, plane in blocks.items()}
