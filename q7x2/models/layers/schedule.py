"""Running layers of several kinds in nested scans, so that few copies of a layer are compiled."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from q7x2.io.names import in_layer
from q7x2.models.taps import Request, Taps
from q7x2.quants.products.matrix import Index


class Kind(NamedTuple):
    """Layers of one kind can share a trace."""

    stack: int
    variants: tuple[int, ...] | None = None  # see `Stack.narrowed`; None for layers in any formats


Results = dict[int, Any]  # for each stack, a pytree with a leading axis over its layers
Body = Callable[[Kind, Index, Any, Results], tuple[Any, Any]]


def scan_layers(
    kinds: Sequence[Kind], body: Body, x: Any, first: Index = 0, earlier: Results | None = None
) -> tuple[Any, Results]:
    """Pass a pytree `x` through `body(kind, layer number, x, results so far)` for each of `kinds`.

    Layers of one kind can share a trace of `body`, so a repeating pattern becomes a `lax.scan`,
    and a repeat within it a nested scan. Five local layers and a global one, eight times over,
    compile two bodies. `first` is the first layer's number, and `earlier` has the results of the
    layers before it.
    """
    results: Results = {}
    done = 0
    while done < len(kinds):
        period, repeats = _longest_repeat(kinds[done:])
        visible = {**(earlier or {}), **results}
        if repeats == 1:
            x, result = body(kinds[done], first + done, x, visible)
            new = {kinds[done].stack: jax.tree.map(lambda leaf: leaf[None], result)}
        else:
            once = partial(scan_layers, kinds[done : done + period], body, earlier=visible)
            x, new = lax.scan(once, x, first + done + period * jnp.arange(repeats, dtype=jnp.int32))
            new = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), new)
        for stack in results.keys() & new.keys():
            new[stack] = jax.tree.map(lambda *runs: jnp.concat(runs), results[stack], new[stack])
        results |= new
        done += period * repeats
    return x, results


def layer_taps(
    request: Request, places: Sequence[tuple[int, int]], stacked: Mapping[int, Taps]
) -> Taps:
    """The requested taps of each layer, under `blk.N.name`.

    `places[layer]` is `(stack, index)`, and `stacked[stack]` has a leading axis over its layers.
    """
    return OrderedDict(
        (in_layer(layer, name), jax.tree.map(itemgetter(index), value))
        for layer, (stack, index) in enumerate(places)
        for name, value in stacked[stack].items()
        if request.wants(in_layer(layer, name))
    )


def _longest_repeat(kinds: Sequence[Kind]) -> tuple[int, int]:
    """The period and count of the repeat that covers most of the start of `kinds`."""
    best = (1, 1)
    for period in range(1, len(kinds) // 2 + 1):
        repeats = 1
        while kinds[repeats * period : (repeats + 1) * period] == kinds[:period]:
            repeats += 1
        if repeats > 1 and period * repeats > best[0] * best[1]:
            best = (period, repeats)
    return best
