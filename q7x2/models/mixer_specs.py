"""The specs of the mixers and of their rotary positions. Importing this needs no JAX.

A spec knows its tensors and the size of its cache. Its computation is in `mixers/`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace

import numpy as np

from q7x2.errors import ArgumentError
from q7x2.io.display import counted, phrases
from q7x2.models.weights.tensor_spec import (
    Link,
    TensorSpec,
    TensorSpecs,
    Wiring,
    norm,
    projection,
    projections,
)
from q7x2.quants.formats.table import BLOCKS, byte_count

_FLOAT_FORMATS = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}

Pool = tuple[str, str, tuple[int, int]]  # a name, a format, and one token's [kv_heads, head_dim]
# What sparse attention caches: pools of entries, and states with the inputs of unfinished blocks.
TOKENS, INDEX, SUMMARY = "kv", "index", "summary"
WINDOW, INDEX_TAIL, SUMMARY_TAIL = "window", "index_tail", "summary_tail"
EntryShapes = dict[str, tuple[int, int]]  # for each pool, the tokens of an entry, and its width
StateShapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Yarn:
    """YaRN scaling: a `Rope`'s `factor` divides its slow frequencies and spares its fast ones.

    Attributes:
        original_context: The context length that the model was first trained on.
        beta_fast: A pair of values that turns more often than this in that context is not scaled.
        beta_slow: One that turns less often than this is fully scaled. Those between are blended.
        round_range: Round the ends of the blended range outward, to whole pairs.

    Example:
        ```python
        q7x2.Rope(128, factor=4.0, yarn=q7x2.Yarn(original_context=32768))
        ```
    """

    original_context: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    round_range: bool = True


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings, which rotate pairs of values in each head.

    Attributes:
        dims: How many of a head's values are rotated, counting from the first.
        base: Pair `i` turns by `base ** (-2 * i / dims)` radians for each position.
        adjacent: Pair each value with its neighbour; otherwise the first half with the second.
        factor: Divides the frequencies.
        magnitude: Multiplies cosines and sines.
        yarn: Apply `factor` only to the slow frequencies.
        divisors: The name of a tensor `[dims / 2]` that divides each frequency, if there is one.
        long_divisors: The name of the tensor used instead for long sequences.
        long_after: A sequence is long if it has, or its cache reserves, more tokens than this.
        axes: For positions with several axes, such as an image's rows and columns: the axis that
            each pair follows. Text has the same position on all axes.
        restarts: The pairs of each axis, which lie together, run through the frequencies anew.
        parts: The rotated values are cut into this many parts, and halves are paired within each.
        trailing: The rotated values are a head's last, not its first.

    Example:
        ```python
        q7x2.Rope(dims=64, base=500_000.0, adjacent=True)
        ```
    """

    dims: int
    base: float = 10000.0
    adjacent: bool = False
    factor: float = 1.0
    magnitude: float = 1.0
    yarn: Yarn | None = None
    divisors: str | None = None
    long_divisors: str | None = None
    long_after: int = 0
    axes: tuple[int, ...] = ()
    restarts: bool = False
    parts: int = 1
    trailing: bool = False

    def _describe(self, head_dim: int) -> str:
        details = phrases(
            f"base {self.base:,.7g}",
            self.dims < head_dim and f"on {self.dims} of {head_dim}",
            self.factor != 1 and f"{'YaRN' if self.yarn else 'linear'} x{self.factor:g}",
            "LongRoPE" if self.long_divisors else self.divisors and "scaled by frequency",
            len(set(self.axes)) > 1 and f"over {len(set(self.axes))} axes",
        )
        return f"RoPE ({details})"


def rope_frequencies(rope: Rope) -> np.ndarray:
    """The radians that each pair of values turns for each position, before any divisors."""
    pairs = np.arange(rope.dims // 2)
    dims = rope.dims // len(set(rope.axes)) if rope.restarts else rope.dims
    plain = rope.base ** (-2 * (pairs % (dims // 2)) / dims)
    if (yarn := rope.yarn) is None:
        return plain / rope.factor

    def pair_that_turns(times: float) -> float:
        return rope.dims / 2 * math.log(yarn.original_context / (math.tau * times), rope.base)

    low, high = pair_that_turns(yarn.beta_fast), pair_that_turns(yarn.beta_slow)
    if yarn.round_range:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.dims - 1)
    slowness = np.clip((pairs - low) / ((high - low) or 1e-3), 0, 1)
    return plain * (1 - slowness + slowness / rope.factor)


@dataclass(frozen=True)
class Sharpening:
    """Attention temperature, as in Llama 4, which keeps attention sharp over a long context.

    It multiplies the query at position `p` by `1 + strength * log(1 + p // period)`.

    Attributes:
        strength: How fast the multiplier grows.
        period: It rises in steps, each time that this many tokens have passed.

    Example:
        ```python
        q7x2.Attention(heads=8, kv_heads=2, head_dim=64, sharpening=q7x2.Sharpening(0.1, 16384))
        ```
    """

    strength: float
    period: int

    def describe(self) -> str:
        return f"queries scaled up every {self.period:,} positions"


@dataclass(frozen=True)
class Compressor:
    """Pools each block of tokens into one entry of a cache, once the block is whole.

    Attributes:
        block: The tokens in a block.
        gated: Each channel is weighted by a softmax over the tokens' gates, which have a learned
            bias for each place in the block. Otherwise the entry is the tokens' mean.
        overlap: An entry pools the block before its own too. Tokens then have values and gates of
            twice its width, a half for each of their two entries.

    Example:
        ```python
        q7x2.Compressor(block=4, overlap=True)
        ```
    """

    block: int
    gated: bool = True
    overlap: bool = False

    @property
    def reach(self) -> int:
        """How many tokens before its last an entry depends on."""
        return (1 + self.overlap) * self.block - 1

    def _projections(self, values: str, name: str, dim: int) -> dict[str, int]:
        names = (values, f"{name}_gate") if self.gated else (values,)
        return dict.fromkeys(names, (1 + self.overlap) * dim)

    def _tensors(self, name: str, dim: int) -> TensorSpecs:
        bias = TensorSpec((self.block, (1 + self.overlap) * dim))
        return {f"{name}_ape.weight": bias} if self.gated else {}

    def _tail_shape(self, dim: int, rope: Rope | None) -> tuple[int, int]:
        """The latest tokens' values, gates, cosines and sines."""
        projected = (1 + self.gated) * (1 + self.overlap) * dim
        return self.reach, projected + (2 * rope.dims if rope else 0)


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """Picks the tokens, or the blocks of tokens, that each query of an attention layer sees.

    It is a small attention with one key head and no values. A key's score is a sum over the heads
    of `relu(query @ key)`. A query also sees its own block's tokens, while that is not whole.

    Attributes:
        heads: The number of query heads.
        head_dim: The width of each query and key.
        chosen: How many keys are picked.
        rope: Rotary positions for queries and keys. A block has that of its first token.
        compressor: Makes one key of each block. Without it, each token has a key.
        query_rank: If not 0, queries come from the attention's bottleneck of this width, and each
            token weights the heads. Otherwise they come from the layer's input, and are normed.
        lends: Later layers use its picks.
        borrows: The layer has no indexer of its own, and uses the picks of the last that `lends`.

    Example:
        ```python
        indexer = q7x2.Indexer(heads=4, head_dim=128, chosen=2048)
        q7x2.Attention(heads=8, kv_heads=2, head_dim=64, indexer=indexer)
        ```
    """

    heads: int
    head_dim: int
    chosen: int
    rope: Rope | None = None
    compressor: Compressor | None = None
    query_rank: int = 0
    lends: bool = False
    borrows: bool = False

    @property
    def block(self) -> int:
        """The tokens that each key stands for."""
        return self.compressor.block if self.compressor else 1

    @property
    def has_layer_norm(self) -> bool:
        """Whether each token's key gets a LayerNorm. Otherwise each block's gets an RMS norm."""
        return bool(self.query_rank) and not (self.compressor and self.compressor.overlap)

    def describe(self) -> str:
        picked = f"blocks of {self.block}" if self.compressor else "tokens"
        picker = "an earlier layer" if self.borrows else "an indexer"
        return f"the {self.chosen:,} {picked} that {picker} picks"

    def tensors(self, width: int) -> TensorSpecs:
        """Its tensors in a layer of this width."""
        if self.borrows:
            return {}
        tensors = projections(self._input_projections(), width, "indexer")
        tensors |= norm(self._key_names()[1], self.head_dim, "layer" * self.has_layer_norm)
        if self.compressor:
            tensors |= self.compressor._tensors("indexer_compressor", self.head_dim)
        if not self.query_rank:
            return tensors | norm("indexer.q_norm", self.head_dim)
        return tensors | projection("indexer.attn_q_b", self.heads * self.head_dim, self.query_rank)

    def _key_names(self) -> tuple[str, str]:
        """The keys' projection, and their norm."""
        if self.compressor and self.compressor.overlap:
            return "indexer_compressor_kv", "indexer_compressor_norm"
        return "indexer.attn_k" if self.query_rank else "indexer.k_proj", "indexer.k_norm"

    def _input_projections(self) -> dict[str, int]:
        if self.borrows:
            return {}
        rows = {(keys := self._key_names()[0]): self.head_dim}
        if self.compressor:
            rows = self.compressor._projections(keys, "indexer_compressor", self.head_dim)
        if self.query_rank:
            return rows | {"indexer.proj": self.heads}
        return rows | {"indexer.q_proj": self.heads * self.head_dim}

    def _bottleneck_readers(self) -> tuple[str, ...]:
        return ("indexer.attn_q_b",) if self.query_rank and not self.borrows else ()

    def _entry_shapes(self) -> EntryShapes:
        return {} if self.borrows else {INDEX: (self.block, self.head_dim)}

    def _state_shapes(self) -> StateShapes:
        if self.borrows or self.compressor is None:
            return {}
        return {INDEX_TAIL: self.compressor._tail_shape(self.head_dim, self.rope)}


class MixerSpec(ABC):
    """The base of the mixers' specs, which are frozen dataclasses."""

    rope: Rope | None = None  # layers with equal ones share their tables
    lends: int | None = None  # this layer's number, if later layers share its KV cache
    borrows: int | None = None  # the layer whose KV cache it shares, having none of its own
    indexer: Indexer | None = None

    @property
    @abstractmethod
    def layer_type(self) -> str:
        """Its name in the `layer_types` of a config.json."""

    @property
    def head_counts(self) -> tuple[int, int]:
        """The query heads and KV heads that a model's report gives, if any."""
        return 0, 0

    @abstractmethod
    def describe(self) -> str:
        """One line of words for a model's report."""

    @abstractmethod
    def tensors(self, width: int) -> TensorSpecs:
        """Its tensors in a layer of this width, by GGUF name without the layer's prefix."""

    def spare_tensors(self, width: int) -> list[str]:
        """Tensors that checkpoints hold for this layer although it does not use them."""
        if self.indexer is None or not self.indexer.borrows:
            return []
        return list(replace(self.indexer, borrows=False).tensors(width))

    def wiring(self) -> Wiring | None:
        """How its tensors feed one another. With None, rebalancing leaves them as they are."""
        return None

    @abstractmethod
    def cache_bytes(self, tokens: int, storage: str) -> int:
        """What one layer keeps for a sequence of `tokens`, in a cache of dtype `storage`.

        Raises ArgumentError if it cannot use that storage.
        """

    def entry_shapes(self) -> EntryShapes:
        """The pools of a mixer that attends sparsely."""
        return {}

    def state_shapes(self) -> StateShapes:
        """The float32 arrays of fixed size that one layer keeps for one row."""
        return self.indexer._state_shapes() if self.indexer else {}

    def _sparse_bytes(self, tokens: int, storage: str) -> int:
        per_token = sum(
            byte_count(*_pool(name, storage, 1, width)) // block
            for name, (block, width) in self.entry_shapes().items()
        )
        return tokens * per_token + 4 * sum(map(math.prod, self.state_shapes().values()))


class RecurrentSpec(MixerSpec):
    """A mixer whose cache is a float32 state of fixed size for each sequence."""

    @abstractmethod
    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        """The arrays that one layer keeps for one row. `conv` is a convolution's latest inputs."""

    def cache_bytes(self, tokens: int, storage: str) -> int:
        return 4 * sum(map(math.prod, self.state_shapes().values()))


@dataclass(frozen=True)
class Attention(MixerSpec):
    """Softmax attention with grouped queries, as the `mixer` of a `LayerSpec`.

    Attributes:
        heads: The number of query heads.
        kv_heads: The number of key and value heads. It divides `heads`.
        head_dim: The width of each head.
        rope: Rotary positions for queries and keys, if any.
        scale: Multiplies the scores; `head_dim ** -0.5` if None.
        window: How many positions a query sees, its own included; all earlier ones if None.
        softcap: Scores become `softcap * tanh(scores / softcap)`.
        qk_norm: Each head's queries and keys get an RMS norm with a weight, before the rotation.
        value_norm: Each head's values get an RMS norm without a weight.
        sinks: Each head has a learned score that takes part in the softmax and adds no value.
        gated: `attn_q` gives each head a query and then a sigmoid gate for its output.
        fused: One `attn_qkv` tensor holds the three projections.
        value_is_key: There is no `attn_v`; values come from the key projection.
        lends: This layer's number, if later layers share its KV cache.
        borrows: The number of the layer whose KV cache this one shares.
        causal: A token sees only itself and earlier ones. If false, it sees as many later ones as
            earlier ones, and the layer has no cache.
        sharpening: The attention temperature, which scales queries up with their position.
        separate_gate: The matrix `attn_gate` gives a sigmoid gate for each head's output.
        indexer: Picks the tokens that each query sees, in plain causal attention.

    Example:
        ```python
        q7x2.Attention(heads=8, kv_heads=2, head_dim=64, rope=q7x2.Rope(64), window=512)
        ```
    """

    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None = None
    scale: float | None = None
    window: int | None = None
    softcap: float | None = None
    qk_norm: bool = False
    value_norm: bool = False
    sinks: bool = False
    gated: bool = False
    fused: bool = False
    value_is_key: bool = False
    lends: int | None = None
    borrows: int | None = None
    causal: bool = True
    sharpening: Sharpening | None = None
    separate_gate: bool = False
    indexer: Indexer | None = None

    def __post_init__(self) -> None:
        is_shared = self.lends is not None or self.borrows is not None
        is_plain = self.causal and not (self.window or self.softcap or self.sinks or is_shared)
        if self.indexer and (self.indexer.query_rank or not is_plain):
            raise ArgumentError(
                "An indexer in Attention has no query_rank, and needs causal attention without a "
                "window, a softcap, sinks or a shared cache."
            )

    @property
    def layer_type(self) -> str:
        return "sliding_attention" if self.window else "full_attention"

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.heads, self.kv_heads

    def describe(self) -> str:
        heads = f"{counted(self.heads, 'head')} of {self.head_dim}"
        return phrases(
            f"multi-head, {heads}"
            if self.heads == self.kv_heads
            else f"grouped-query, {heads} over {counted(self.kv_heads, 'KV head')}",
            not self.causal and "bidirectional",
            self.window and self.causal and f"sliding window of {self.window:,}",
            self.window and not self.causal and f"window of {self.window - 1:,} to each side",
            self.rope._describe(self.head_dim) if self.rope else "no rotary positions",
            self.qk_norm and "Q/K RMS norm",
            self.value_norm and "V RMS norm",
            self.softcap and f"scores capped at {self.softcap:g}",
            self.sharpening and self.sharpening.describe(),
            self.sinks and "learned sinks",
            (self.gated or self.separate_gate) and "gated output",
            self.fused and "fused QKV projection",
            self.value_is_key and "one projection for K and V",
            self.borrows is not None and f"keys and values of layer {self.borrows}",
            self.indexer and f"over {self.indexer.describe()}",
        )

    def tensors(self, width: int) -> TensorSpecs:
        tensors = projections(self._input_projections(), width)
        if self.qk_norm:
            tensors |= norm("attn_q_norm", self.head_dim)
        if self.qk_norm and self.borrows is None:
            tensors |= norm("attn_k_norm", self.head_dim)
        if self.sinks:
            tensors["attn_sinks.weight"] = TensorSpec((self.heads,))
        if self.indexer:
            tensors |= self.indexer.tensors(width)
        return tensors | projection("attn_output", width, self.heads * self.head_dim)

    def spare_tensors(self, width: int) -> list[str]:
        """Checkpoints keep the key and value projections of layers that share another's cache."""
        used, own = self.tensors(width), replace(self, borrows=None).tensors(width)
        return [name for name in own if name not in used] + super().spare_tensors(width)

    def wiring(self) -> Wiring:
        inputs, outputs = tuple(self._input_projections()), ("attn_output",)
        indexing = tuple(self.indexer._input_projections()) if self.indexer else ()
        is_shared = self.value_is_key or self.lends is not None or self.borrows is not None
        if is_shared or self.value_norm:
            return Wiring(inputs + indexing, outputs)
        shape = self.kv_heads, self.heads // self.kv_heads, self.head_dim
        first_row = (self.heads + self.kv_heads) * self.head_dim if self.fused else 0
        can_rotate = not (self.gated or self.separate_gate)
        values = Link(inputs[-1], outputs, shape, first_row, can_rotate)
        return Wiring(inputs + indexing, outputs, (values,))

    def entry_shapes(self) -> EntryShapes:
        if self.indexer is None:
            return {}
        return {TOKENS: (1, 2 * self.kv_heads * self.head_dim)} | self.indexer._entry_shapes()

    def cache_bytes(self, tokens: int, storage: str) -> int:
        if self.indexer:
            return self._sparse_bytes(tokens, storage)
        kept = min(tokens, self.window or tokens) if self.causal else 0
        return kept * sum(byte_count(*pool) for pool in self._pools(storage))

    def _input_projections(self) -> dict[str, int]:
        """The matrices that multiply the layer's input, and the rows of each."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        rows = {"attn_gate": queries} if self.separate_gate else {}
        if self.fused:
            return rows | {"attn_qkv": queries + 2 * keys}
        rows["attn_q"] = 2 * queries if self.gated else queries
        if self.borrows is None:
            rows["attn_k"] = keys
            if not self.value_is_key:
                rows["attn_v"] = keys
        return rows

    def _pools(self, storage: str) -> list[Pool]:
        if self.borrows is not None:
            return []
        return [_pool(name, storage, self.kv_heads, self.head_dim) for name in "kv"]


@dataclass(frozen=True, kw_only=True)
class LatentAttention(MixerSpec):
    """Causal attention that caches one latent vector a token, as the `mixer` of a `LayerSpec`.

    Attributes:
        heads: The number of heads.
        rank: The width of the latent.
        key_dim: The width of each head's query and key. The last `rope.dims` values are rotated.
        value_dim: The width of each head's value.
        rope: The rotary positions. Only a layer with an indexer may have none.
        query_rank: The width of a bottleneck on the way to the queries, or 0 if there is none.
        scale: Multiplies the scores; `key_dim ** -0.5` if None.
        sharpening: As for `Attention`.
        norm_eps: The epsilon of the norms on the latent and on the queries' bottleneck.
        indexer: Picks the tokens that each query sees.

    Example:
        ```python
        rope = q7x2.Rope(64, adjacent=True)
        q7x2.LatentAttention(heads=16, rank=512, key_dim=192, value_dim=128, rope=rope)
        ```
    """

    heads: int
    rank: int
    key_dim: int
    value_dim: int
    rope: Rope | None = field()  # required, whereas the base class has a default
    query_rank: int = 0
    scale: float | None = None
    sharpening: Sharpening | None = None
    norm_eps: float = 1e-6
    indexer: Indexer | None = None

    layer_type = "full_attention"

    def __post_init__(self) -> None:
        if self.rope is None and self.indexer is None:
            raise ArgumentError("LatentAttention needs a rope, unless it has an indexer.")

    @property
    def rotated_dim(self) -> int:
        """The width of the part of each key that all heads share."""
        return self.rope.dims if self.rope else 0

    @property
    def unrotated_dim(self) -> int:
        """The width of the part of each key that comes from the latent."""
        return self.key_dim - self.rotated_dim

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.heads, 1

    def describe(self) -> str:
        return phrases(
            f"latent, {counted(self.heads, 'head')} of {self.key_dim} over a latent of {self.rank}",
            self.value_dim != self.key_dim and f"values of {self.value_dim}",
            self.query_rank and f"queries of rank {self.query_rank:,}",
            self.rope._describe(self.key_dim) if self.rope else "no rotary positions",
            self.sharpening and self.sharpening.describe(),
            self.indexer and f"over {self.indexer.describe()}",
        )

    def tensors(self, width: int) -> TensorSpecs:
        tensors = projections(self._input_projections(), width)
        if self.query_rank:
            tensors |= norm("attn_q_a_norm", self.query_rank)
            tensors |= projection("attn_q_b", self.heads * self.key_dim, self.query_rank)
        tensors |= norm("attn_kv_a_norm", self.rank)
        # A matrix for each head: `K` transposed, and `V`.
        tensors["attn_k_b.weight"] = TensorSpec((self.heads, self.rank, self.unrotated_dim), True)
        tensors["attn_v_b.weight"] = TensorSpec((self.heads, self.value_dim, self.rank), True)
        if self.indexer:
            tensors |= self.indexer.tensors(width)
        return tensors | projection("attn_output", width, self.heads * self.value_dim)

    def wiring(self) -> Wiring:
        inputs, outputs = tuple(self._input_projections()), ("attn_output",)
        values = Link("attn_v_b", outputs, (self.heads, 1, self.value_dim), can_rotate=True)
        return _with_bottleneck(Wiring(inputs, outputs, (values,)), self.query_rank, self.indexer)

    def entry_shapes(self) -> EntryShapes:
        if self.indexer is None:
            return {}
        return {TOKENS: (1, self.rank + self.rotated_dim)} | self.indexer._entry_shapes()

    def cache_bytes(self, tokens: int, storage: str) -> int:
        if self.indexer:
            return self._sparse_bytes(tokens, storage)
        return tokens * sum(byte_count(*pool) for pool in self._pools(storage))

    def _input_projections(self) -> dict[str, int]:
        queries = "attn_q_a" if self.query_rank else "attn_q"
        rows = self.query_rank or self.heads * self.key_dim
        return {"attn_kv_a_mqa": self.rank + self.rotated_dim, queries: rows}

    def _pools(self, storage: str) -> list[Pool]:
        return [_pool("k", storage, 1, self.rotated_dim), _pool("v", storage, 1, self.rank)]


@dataclass(frozen=True, kw_only=True)
class CompressedAttention(MixerSpec):
    """DeepSeek V4's attention: over a short window of tokens, and over summaries of all blocks.

    One vector is each token's or block's key and value, for all heads. Each head has a sink.

    Attributes:
        heads: The number of query heads.
        head_dim: The width of each head.
        rope: The rotary positions. They are undone on each head's output.
        query_rank: The width of the bottleneck on the way to the queries.
        window: How many tokens a query sees, its own included.
        groups: The heads form this many groups, each with an output projection of its own.
        output_rank: The width that each group is projected to, before all are to the layer's.
        compressor: Makes the blocks' summaries. Without it, the layer has only its window.
        indexer: Picks among the summaries. Without it, a query sees them all.

    Example:
        ```python
        rope, blocks = q7x2.Rope(64, adjacent=True, trailing=True), q7x2.Compressor(128)
        sizes = {"query_rank": 1024, "window": 128, "groups": 8, "output_rank": 1024}
        q7x2.CompressedAttention(heads=64, head_dim=512, rope=rope, compressor=blocks, **sizes)
        ```
    """

    heads: int
    head_dim: int
    rope: Rope = field()
    query_rank: int
    window: int
    groups: int
    output_rank: int
    compressor: Compressor | None = None
    indexer: Indexer | None = None

    def __post_init__(self) -> None:
        if self.compressor and not self.compressor.gated:
            raise ArgumentError("The compressor of CompressedAttention must be gated.")
        if self.indexer and not (self.compressor and self.compressor.block == self.indexer.block):
            raise ArgumentError("An indexer picks among summaries, so it needs the same blocks.")

    @property
    def layer_type(self) -> str:
        if self.compressor is None:
            return "sliding_attention"
        return "compressed_sparse_attention" if self.indexer else "heavily_compressed_attention"

    @property
    def head_counts(self) -> tuple[int, int]:
        return self.heads, 1

    def describe(self) -> str:
        blocks = self.compressor and f"all blocks of {self.compressor.block}"
        return phrases(
            f"{counted(self.heads, 'head')} of {self.head_dim} over one vector a token",
            f"sliding window of {self.window:,}",
            blocks and f"summaries of {self.indexer.describe() if self.indexer else blocks}",
            self.rope._describe(self.head_dim),
            "learned sinks",
        )

    def tensors(self, width: int) -> TensorSpecs:
        inner = self.heads * self.head_dim
        tensors = projections(self._input_projections(), width)
        tensors |= norm("attn_q_a_norm", self.query_rank) | norm("attn_kv_a_norm", self.head_dim)
        tensors |= projection("attn_q_b", inner, self.query_rank)
        tensors["attn_sinks.weight"] = TensorSpec((self.heads,))
        if self.compressor:
            tensors |= self.compressor._tensors("attn_compressor", self.head_dim)
            tensors |= norm("attn_compressor_norm", self.head_dim)
        if self.indexer:
            tensors |= self.indexer.tensors(width)
        by_group = self.groups, self.output_rank, inner // self.groups
        tensors["attn_output_a.weight"] = TensorSpec(by_group, True)
        return tensors | projection("attn_output_b", width, self.groups * self.output_rank)

    def wiring(self) -> Wiring:
        inputs, outputs = tuple(self._input_projections()), ("attn_output_b",)
        low = Link("attn_output_a", outputs, (self.groups, 1, self.output_rank), can_rotate=True)
        return _with_bottleneck(Wiring(inputs, outputs, (low,)), self.query_rank, self.indexer)

    def entry_shapes(self) -> EntryShapes:
        shapes = {SUMMARY: (self.compressor.block, self.head_dim)} if self.compressor else {}
        return shapes | (self.indexer._entry_shapes() if self.indexer else {})

    def state_shapes(self) -> StateShapes:
        shapes = super().state_shapes() | {WINDOW: (self.window - 1, self.head_dim)}
        if self.compressor:
            shapes[SUMMARY_TAIL] = self.compressor._tail_shape(self.head_dim, self.rope)
        return shapes

    def cache_bytes(self, tokens: int, storage: str) -> int:
        return self._sparse_bytes(tokens, storage)

    def _input_projections(self) -> dict[str, int]:
        rows, name = {"attn_q_a": self.query_rank, "attn_kv": self.head_dim}, "attn_compressor"
        if self.compressor:
            rows |= self.compressor._projections(f"{name}_kv", name, self.head_dim)
        return rows


def _with_bottleneck(wiring: Wiring, query_rank: int, indexer: Indexer | None) -> Wiring:
    """An attention's wiring, with its queries' bottleneck and its indexer, if it has them."""
    inputs, outputs, links = wiring
    readers: tuple[str, ...] = ("attn_q_b",)
    if indexer:
        inputs += tuple(indexer._input_projections())
        readers += indexer._bottleneck_readers()
    queries = Link("attn_q_a_norm", readers, (1, 1, query_rank))
    return Wiring(inputs, outputs, (*links, queries) if query_rank else links)


def _pool(name: str, storage: str, heads: int, width: int) -> Pool:
    format = _FLOAT_FORMATS.get(storage, storage)
    if format in BLOCKS and width % (block := BLOCKS[format][0]):
        raise ArgumentError(
            f"A {storage} cache needs heads that are a multiple of {block} wide, not {width}. "
            "Use bfloat16."
        )
    return name, format, (heads, width)


@dataclass(frozen=True)
class DeltaRule(RecurrentSpec):
    """Gated delta-rule linear attention after a short causal convolution, as a layer's `mixer`.

    It keeps a state of fixed size for each sequence, however many tokens that has.

    Attributes:
        key_heads: The number of query and key heads.
        value_heads: The number of value heads, a multiple of `key_heads`.
        head_dim: The width of each head.
        conv_kernel: How many tokens the convolution sees.
        tiled_heads: Value head `h` uses key head `h % key_heads`; otherwise neighbours share one.
        fused_gates: One `ssm_ba` tensor holds each key head's betas and then its alphas.
        sigmoid_gate: The output's gate is a sigmoid, not a SiLU.

    Example:
        ```python
        q7x2.DeltaRule(key_heads=16, value_heads=32, head_dim=128)
        ```
    """

    key_heads: int
    value_heads: int
    head_dim: int
    conv_kernel: int = 4
    tiled_heads: bool = False
    fused_gates: bool = False
    sigmoid_gate: bool = False

    layer_type = "linear_attention"

    @property
    def channels(self) -> int:
        """The width of the queries, keys and values together, which the convolution runs over."""
        return (2 * self.key_heads + self.value_heads) * self.head_dim

    def describe(self) -> str:
        return (
            f"gated delta-rule linear attention, {counted(self.value_heads, 'value head')} of "
            f"{self.head_dim} over {counted(self.key_heads, 'key head')}, "
            f"convolution over {self.conv_kernel} tokens"
        )

    def tensors(self, width: int) -> TensorSpecs:
        tensors = projections(self._input_projections(), width)
        tensors["ssm_conv1d.weight"] = TensorSpec((self.channels, self.conv_kernel))
        tensors["ssm_a"] = tensors["ssm_dt.bias"] = TensorSpec((self.value_heads,))
        tensors |= norm("ssm_norm", self.head_dim)
        return tensors | projection("ssm_out", width, self.value_heads * self.head_dim)

    def wiring(self) -> Wiring:
        normed = Link("ssm_norm", ("ssm_out",), (1, self.value_heads, self.head_dim))
        return Wiring(tuple(self._input_projections()), ("ssm_out",), (normed,))

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        state = self.value_heads, self.head_dim, self.head_dim
        return {"conv": (self.conv_kernel - 1, self.channels), "state": state}

    def _input_projections(self) -> dict[str, int]:
        heads = self.value_heads
        rows = {"attn_qkv": self.channels, "attn_gate": heads * self.head_dim}
        if self.fused_gates:
            return rows | {"ssm_ba": 2 * heads}
        return rows | {"ssm_beta": heads, "ssm_alpha": heads}


@dataclass(frozen=True, kw_only=True)
class KimiDeltaRule(RecurrentSpec):
    """Kimi's delta attention: a `DeltaRule` in which each channel of a key has its own decay.

    The decays and the output's sigmoid gate each come through a bottleneck of `head_dim`.

    Attributes:
        heads: The number of heads.
        head_dim: The width of each head.
        conv_kernel: How many tokens the convolution sees.
        least_log_decay: The logarithm of a decay is this times a sigmoid.

    Example:
        ```python
        q7x2.KimiDeltaRule(heads=64, head_dim=128)
        ```
    """

    heads: int
    head_dim: int
    conv_kernel: int = 4
    least_log_decay: float = -5.0

    layer_type = "linear_attention"

    def describe(self) -> str:
        return (
            f"delta-rule linear attention with a decay for each channel, "
            f"{counted(self.heads, 'head')} of {self.head_dim}, "
            f"convolution over {self.conv_kernel} tokens"
        )

    def tensors(self, width: int) -> TensorSpecs:
        inner = self.heads * self.head_dim
        tensors = projections(self._input_projections(), width)
        for part in "qkv":
            tensors[f"ssm_conv1d_{part}.weight"] = TensorSpec((inner, 1, self.conv_kernel))
        for name in ("ssm_f_b", "ssm_g_b"):
            tensors |= projection(name, inner, self.head_dim)
        tensors |= {"ssm_a": TensorSpec((self.heads,)), "ssm_dt.bias": TensorSpec((inner,))}
        return tensors | norm("ssm_norm", self.head_dim) | projection("attn_output", width, inner)

    def wiring(self) -> Wiring:
        normed = Link("ssm_norm", ("attn_output",), (1, self.heads, self.head_dim))
        return Wiring(tuple(self._input_projections()), ("attn_output",), (normed,))

    def state_shapes(self) -> StateShapes:
        conv = self.conv_kernel - 1, self.heads * self.head_dim
        state = self.heads, self.head_dim, self.head_dim
        return {f"conv_{part}": conv for part in "qkv"} | {"state": state}

    def _input_projections(self) -> dict[str, int]:
        rows = {f"attn_{part}": self.heads * self.head_dim for part in "qkv"}
        return rows | {"ssm_f_a": self.head_dim, "ssm_g_a": self.head_dim, "ssm_beta": self.heads}


@dataclass(frozen=True, kw_only=True)
class Mamba2(RecurrentSpec):
    """A Mamba-2 state-space layer after a short causal convolution, as a layer's `mixer`.

    It keeps a state of fixed size for each sequence, however many tokens that has.

    Attributes:
        heads: The number of heads.
        head_dim: The width of each head's values.
        state_size: The width of the keys and queries, which Mamba calls B and C.
        groups: The number of keys and of queries. It divides `heads`, and neighbours share one.
            The output of each such group of heads has an RMS norm of its own.
        conv_kernel: How many tokens the convolution sees.

    Example:
        ```python
        q7x2.Mamba2(heads=48, head_dim=64, state_size=128)
        ```
    """

    heads: int
    head_dim: int
    state_size: int
    groups: int = 1
    conv_kernel: int = 4

    layer_type = "mamba"

    @property
    def inner_width(self) -> int:
        """The width of all heads' values together."""
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        """The width of the values, keys and queries together, which the convolution runs over."""
        return self.inner_width + 2 * self.groups * self.state_size

    def describe(self) -> str:
        return phrases(
            f"Mamba-2 state space, {counted(self.heads, 'head')} of {self.head_dim}",
            f"state size {self.state_size}",
            self.groups > 1 and f"{self.groups} groups",
            f"convolution over {self.conv_kernel} tokens",
        )

    def tensors(self, width: int) -> TensorSpecs:
        inner = self.inner_width
        # The rows of `ssm_in` are the output's gate, the convolution's input and the time steps.
        tensors = projection("ssm_in", inner + self.channels + self.heads, width)
        tensors["ssm_conv1d.weight"] = TensorSpec((self.channels, self.conv_kernel))
        tensors["ssm_conv1d.bias"] = TensorSpec((self.channels,))
        tensors["ssm_dt.bias"] = TensorSpec((self.heads,))
        tensors["ssm_a"] = tensors["ssm_d"] = TensorSpec((self.heads, 1))
        tensors["ssm_norm.weight"] = TensorSpec((self.groups, inner // self.groups))
        return tensors | projection("ssm_out", width, inner)

    def wiring(self) -> Wiring:
        normed = Link("ssm_norm", ("ssm_out",), (1, 1, self.inner_width))
        return Wiring(("ssm_in",), ("ssm_out",), (normed,))

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        state = self.heads, self.head_dim, self.state_size
        return {"conv": (self.conv_kernel - 1, self.channels), "state": state}


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(RecurrentSpec):
    """A causal convolution over a few tokens, between two gates, as a layer's `mixer`.

    For each sequence it keeps only the inputs of the last `conv_kernel - 1` tokens.

    Attributes:
        channels: The width that is convolved. In LFM2 it is the layer's.
        conv_kernel: How many tokens the convolution sees.

    Example:
        ```python
        q7x2.ShortConvolution(channels=2048)
        ```
    """

    channels: int
    conv_kernel: int = 3

    layer_type = "conv"

    def describe(self) -> str:
        return f"gated short convolution over {self.conv_kernel} tokens"

    def tensors(self, width: int) -> TensorSpecs:
        tensors = projection("shortconv.in_proj", 3 * self.channels, width)
        tensors["shortconv.conv.weight"] = TensorSpec((self.channels, self.conv_kernel))
        tensors["shortconv.conv.bias"] = TensorSpec((self.channels,), required=False)
        return tensors | projection("shortconv.out_proj", width, self.channels)

    def wiring(self) -> Wiring:
        source, outputs = "shortconv.in_proj", ("shortconv.out_proj",)
        output_gate = Link(source, outputs, (1, 1, self.channels), first_row=self.channels)
        return Wiring((source,), outputs, (output_gate,))

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"conv": (self.conv_kernel - 1, self.channels)}


@dataclass(frozen=True)
class NoMixer(RecurrentSpec):
    """The `mixer` of a layer that is only a feed-forward. It has no tensors and keeps no state.

    Example:
        ```python
        q7x2.LayerSpec(width=512, mixer=q7x2.NoMixer(), dense=q7x2.Dense(2048))
        ```
    """

    layer_type = "mlp"

    def describe(self) -> str:
        return "none"

    def tensors(self, width: int) -> TensorSpecs:
        return {}

    def wiring(self) -> Wiring:
        return Wiring((), ())

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return {}


@dataclass(frozen=True)
class States(NoMixer):
    """For a cache: the states of a layer in which more than the mixer keeps some."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]

    def state_shapes(self) -> StateShapes:
        return dict(self.shapes)
