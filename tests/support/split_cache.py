"""Checks of the cache on four devices, for a model with four KV heads: CHECK SOURCE"""

import math
import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType

import q7x2
from q7x2.models.slots import Room, Slots
from tests.support.hlo import executed
from tests.support.numeric import random_tokens, relative_error
from tests.support.on_mesh import shares

TOKENS = random_tokens(2, 20)
step = jax.jit(q7x2.step, donate_argnames="cache")


@jax.jit
def scan(model, chunks, cache):
    return jax.lax.scan(lambda cache, chunk: q7x2.step(model, chunk, cache)[::-1], cache, chunks)


def most_sent(compiled):
    """The size of the largest array that passes between devices."""
    results = (
        instruction.result
        for instruction, _ in executed(compiled.as_text())
        if re.match("all-|collective-|reduce-scatter", instruction.operation)
    )
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(results))
    return max(math.prod(map(int, shape.split(","))) for shape in shapes)


def one_sequence(source):
    """Two steps, the second of which wraps a windowed layer's ring around."""
    model = q7x2.load(source, mesh=jax.make_mesh((4,), ("model",)))
    cache, tokens, found = q7x2.init_cache(model, max_tokens=1024), TOKENS.reshape(1, -1), []
    compiled = step.lower(model, tokens[:, :20], cache).compile()
    assert most_sent(compiled) <= 20 * 512  # a product's output; a layer's keys are 13 times that
    for chunk in np.split(tokens, 2, axis=1):
        pools = jax.tree.leaves(cache._stores)
        assert shares(cache) == {1 / 4}
        logits, cache = compiled(model, chunk, cache)
        assert all(pool.is_deleted() for pool in pools)
        found.append(logits)
    assert relative_error(np.hstack(found), q7x2.forward(q7x2.load(source), tokens)) < 1e-4
    slots = Slots(model, Room(slots=1, reach=1024, row_pages=4, pages=4), None)
    assert slots.reserve(0, 1000)
    assert (slots.room.pages, shares(slots.cache)) == (8, {1 / 4})


def packed_rows(source):
    """Rows of a packed cache that are split over an explicit axis, and then forked."""

    def run(model):
        _, cache = step(model, TOKENS, q7x2.init_cache(model, 2, 64, dtype="Q8_0"))
        logits, cache = step(model, TOKENS[::-1], cache)
        return logits, cache.fork(0, 1).truncate(1, 9)

    expected, _ = run(q7x2.load(source))
    mesh = jax.make_mesh((2, 2), ("data", "model"), (AxisType.Explicit,) * 2)
    model = q7x2.load(source, mesh=mesh)
    made_outside = q7x2.init_cache(model, 2, 64)
    with jax.set_mesh(mesh):
        found, cache = run(model)
        scan.trace(model, TOKENS[None], made_outside)  # the carry keeps its type
    assert relative_error(found, expected) < 1e-4
    assert shares(cache) == {1 / 2}


if __name__ == "__main__":
    check, source = sys.argv[1:]
    {"one_sequence": one_sequence, "packed_rows": packed_rows}[check](source)
