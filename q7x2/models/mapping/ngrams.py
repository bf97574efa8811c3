"""Hashed n-gram embeddings: from a folder to GGUF's keys and table, to a spec, and back.

A folder holds the table in shards, and the hash's constants in tensors. GGUF has those in keys.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache, partial
from itertools import accumulate, count, islice, takewhile
from typing import Any

import numpy as np

from q7x2.errors import SourceError, UnsupportedError
from q7x2.io.names import NGRAM_TABLE
from q7x2.io.settings import MAX_COUNT, Settings
from q7x2.io.tensor import FLOAT_FORMATS, Tensor, joined_shards, slice_reader
from q7x2.models.mapping import common, transforms
from q7x2.models.mapping.common import layer_rule
from q7x2.models.mapping.family import Config, Rule
from q7x2.models.spec import ModelSpec, Ngrams
from q7x2.models.stream_specs import TABLE_ROW_MULTIPLE

LAYERS, MULTIPLIERS = "ple.layers", "ple.layer_multipliers"
_SIZES, _OFFSETS = "ple.head_vocab_sizes", "ple.head_offsets"
_HEAD_DIM = "embedding_length_per_layer_input"
_CONSTANTS = {
    MULTIPLIERS: "layer_multipliers",
    _SIZES: "ngram_heads_vocab_sizes",
    _OFFSETS: "ngram_heads_offsets",
}
_JOINED = "model.ngram_embedding.weight"  # stands for the shards
_MOST_HEADS, _SHARDS = 1024, 128

DEFAULTS = {
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 20_000_000,
    "seed": 1234,
}
RULES = (
    Rule(NGRAM_TABLE, _JOINED),
    layer_rule("ple_key.*", "ple.key_proj.*"),
    layer_rule("ple_value.*", "ple.value_proj.*"),
    layer_rule("ple_conv1d.*", "ple.conv1d.*", unit_axis=1),
    *transforms.plus_one(
        tuple(layer_rule(f"ple_norm_{x}.*", f"ple.norm_{x}.*") for x in ("key", "query", "conv"))
    ),
)


def keys(config: Settings) -> dict[str, Any]:
    """GGUF's keys, with the constants that transformers starts from. A folder has its own."""
    width, longest = config.count("hidden_size"), config.count("ngram_size", least=2)
    heads = (longest - 1) * (each := config.count("heads_per_ngram"))
    base, seed = config.count("ngram_vocab_size_base"), config.count("seed", least=0)
    kernel = config.count("ple_conv_kernel_size")
    common.require(
        config, ple_embed_dim=width, make_ngram_vocab_size_divisible_by=TABLE_ROW_MULTIPLE
    )
    if not (layers := config.items("ple_layer_ids", [])):
        return {}
    if width % heads or heads > _MOST_HEADS:
        raise config.error(f"has {heads} n-gram heads for a width of {width}")
    sizes = list(islice(_primes(base), heads))
    constants = {
        MULTIPLIERS: _multipliers(seed, longest, config.count("vocab_size")),
        _SIZES: sizes,
        _OFFSETS: [0, *accumulate(sizes[:-1])],
    }
    return {key: np.array(values, np.uint64) for key, values in constants.items()} | {
        LAYERS: [config.at(at).count("ple_layer_ids") - 1 for at in range(len(layers))],
        "ple.ngram_size": longest,
        "ple.heads_per_ngram": each,
        "ple.conv_kernel": kernel,
        "ple.eos_token_id": config.at(0).count("eos_token_id", least=0),
        _HEAD_DIM: width // heads,
    }


def _primes(least: int) -> Iterator[int]:
    return (n for n in count(max(least, 2)) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _multipliers(seed: int, length: int, vocab_size: int) -> list[int]:
    """Odd numbers from SplitMix64, so small that an id times any of them fits 63 bits."""
    z = seed + np.arange(2, length + 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = (z ^ z >> shift) * np.uint64(factor)
    return [each % ((2**63 - 1) // vocab_size // 2) * 2 + 1 for each in z.tolist()]


def spec(gguf: Settings) -> Ngrams | None:
    """The n-gram embeddings of the layer that `gguf` is at, if it has any."""
    if not (layers := gguf.items(LAYERS, [])):
        return None
    if len(layers) > 1:
        raise UnsupportedError(f"{gguf.origin} has n-gram embeddings in more than one layer.")
    if (layer := gguf.at(0).count(LAYERS, least=0)) >= gguf.count("block_count"):
        raise gguf.error(f"has n-gram embeddings in layer {layer}, which it lacks")
    if gguf.layer != layer:
        return None
    longest, multipliers = gguf.count("ple.ngram_size", least=2), gguf.items(MULTIPLIERS)
    heads = range((longest - 1) * gguf.count("ple.heads_per_ngram"))
    if len(multipliers) != longest or not all(
        type(n) is int and 0 < n < 2**63 for n in multipliers
    ):
        raise gguf.error(f"has no {longest} positive 64-bit integers in {MULTIPLIERS}")
    found = Ngrams(
        multipliers=tuple(multipliers),
        sizes=tuple(gguf.at(head).count(_SIZES) for head in heads),
        offsets=tuple(gguf.at(head).count(_OFFSETS, least=0) for head in heads),
        head_dim=gguf.count(_HEAD_DIM),
        boundary=gguf.count("ple.eos_token_id", least=0),
        conv_kernel=gguf.count("ple.conv_kernel"),
    )
    if found.table_shape[0] >= MAX_COUNT:
        raise gguf.error(f"has an n-gram table of {found.table_shape[0]:,} rows")
    return found


def from_folder(
    gguf: Settings, tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys that a folder holds in tensors, and its other tensors with the shards joined."""
    rest, stored = dict(tensors), {}
    if LAYERS not in gguf:
        return {}, rest
    module = _module(gguf.at(0).count(LAYERS, least=0))
    for key, name in _CONSTANTS.items():
        if (tensor := rest.pop(module + name, None)) is None:
            continue
        if (tensor.format, tensor.shape) != ("I64", shape := (len(gguf.items(key)),)):
            raise SourceError(
                f"Tensor {tensor.sources[0]!r} is {tensor.format} {tensor.shape}, but the hash of "
                f"the n-grams needs I64 {shape}. A cast to floats loses it."
            )
        stored[gguf.full_name(key)] = tensor.floats().astype(np.uint64)
    names = list(takewhile(rest.__contains__, (_shard(module, number) for number in count())))
    names = names or [name for name in [f"{module}ngram_embedding.weight"] if name in rest]
    shards = [rest.pop(name) for name in names]
    for shard in shards:
        is_alike = (shard.format, shard.shape[1:]) == (shards[0].format, shards[0].shape[1:])
        if not (is_alike and shard.format in FLOAT_FORMATS and len(shard.shape) == 2):
            raise UnsupportedError(
                f"Tensor {shard.sources[0]!r} is {shard.format} {shard.shape}. q7x2 reads a "
                "folder's n-gram table only as float matrices of one type and width."
            )
    return stored, rest | ({_JOINED: joined_shards(shards)} if shards else {})


def config(model: ModelSpec) -> Config:
    """The keys for config.json. `to_folder` holds the multipliers, so they need no seed."""
    if (ngrams := model.ngrams) is None:
        return {}
    return {
        "ple_layer_ids": [_layer_number(model) + 1],
        "ple_embed_dim": len(ngrams.sizes) * ngrams.head_dim,
        "ple_conv_kernel_size": ngrams.conv_kernel,
        "ngram_size": ngrams.longest,
        "heads_per_ngram": len(ngrams.sizes) // (ngrams.longest - 1),
        "ngram_vocab_size_base": ngrams.sizes[0],
        "split_ngram_parts": _SHARDS,
        "eos_token_id": ngrams.boundary,
    }


def to_folder(model: ModelSpec, table: Tensor) -> dict[str, Tensor]:
    """A folder's shards and constants, by name."""
    assert model.ngrams is not None
    module, rows, tensors = _module(_layer_number(model)), table.shape[0] // _SHARDS, {}
    constants = model.ngrams.multipliers, model.ngrams.sizes, model.ngrams.offsets
    for name, values in zip(_CONSTANTS.values(), constants, strict=True):
        tensors[module + name] = Tensor("I64", (len(values),), partial(np.array, values, np.int64))
    reader = cache(partial(slice_reader, table))

    def read(number: int) -> np.ndarray:
        return reader()(slice(number * rows, (number + 1) * rows)).astype(np.float32)

    for number in range(_SHARDS):
        tensors[_shard(module, number)] = Tensor(
            "F32", (rows, table.shape[1]), partial(read, number)
        )
    return tensors


def _layer_number(model: ModelSpec) -> int:
    return next(number for number, layer in enumerate(model.layers) if layer.ngrams)


def _module(layer: int) -> str:
    return f"model.layers.{layer}.ple.ple_embedding."


def _shard(module: str, number: int) -> str:
    return f"{module}ngram_embedding.shard_{number}.weight"
