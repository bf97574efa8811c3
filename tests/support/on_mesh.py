"""One process of a test on several devices: SOURCE MESH OUTPUT [COORDINATOR COUNT RANK]."""

import json
import sys

import jax
import numpy as np

import q7x2
from q7x2.models.cache import read_cached
from tests.support.generation import open_ended
from tests.support.numeric import random_tokens

CHUNKS = random_tokens(3, 24)  # not a multiple of the data axis


def shares(cache):
    """The fractions of a pool that this process's devices hold."""
    pools = jax.tree.leaves(cache._stores)
    return {shard.data.nbytes / pool.nbytes for pool in pools for shard in pool.addressable_shards}


def results(model):
    slots, tokens = open_ended(model, CHUNKS[0], max_new_tokens=4, stop_tokens=())
    imatrix = q7x2.collect_imatrix(model, CHUNKS)
    names = [name for name in imatrix if name.startswith("blk.1.")]
    return {
        "logits": np.asarray(jax.jit(q7x2.forward)(model, CHUNKS[:2])),
        "perplexity": q7x2.evaluate(model, CHUNKS).perplexity,
        "reply": list(tokens),
        "replies": q7x2.generate(model, CHUNKS[:, :20], 4, stop_tokens=(), slots=2),
        "keys": read_cached(model, slots.cache.reserve(0, 16), 1, "k", np.arange(16)),
        "cache_shares": list(shares(slots.cache)),
        "chunks": imatrix.chunk_count,
        **{name: imatrix.importance(name, model.tensor(name).shape) for name in names},
    }


def main(source, axes, output, *cluster):
    if cluster:
        address, count, rank = cluster
        jax.distributed.initialize(address, int(count), int(rank), coordinator_bind_address=address)
    sizes = json.loads(axes)
    model = q7x2.load(source, mesh=jax.make_mesh(tuple(sizes.values()), tuple(sizes)))
    packed = [leaf for leaf in jax.tree.leaves(model) if leaf.dtype.kind == "u"]
    held = np.sum([[shard.data.nbytes for shard in leaf.addressable_shards] for leaf in packed], 0)
    np.savez(output, held=held, **results(model))


if __name__ == "__main__":
    main(*sys.argv[1:])
