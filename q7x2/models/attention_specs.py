"""The specs of softmax attention: plain, latent and compressed. Importing this needs no JAX."""

from dataclasses import dataclass, field, replace

from q7x2.errors import ArgumentError
from q7x2.io.display import counted, phrases
from q7x2.models.mixer_specs import (
    SUMMARY,
    SUMMARY_TAIL,
    TOKENS,
    WINDOW,
    Compressor,
    EntryShapes,
    Indexer,
    MixerSpec,
    Pool,
    StateShapes,
    pool_of,
)
from q7x2.models.rope_specs import Rope
from q7x2.models.weights.tensor_spec import (
    Link,
    TensorSpec,
    TensorSpecs,
    Wiring,
    norm,
    projection,
    projections,
)
from q7x2.quants.formats.table import byte_count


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
        return [pool_of(name, storage, self.kv_heads, self.head_dim) for name in "kv"]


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
        return [pool_of("k", storage, 1, self.rotated_dim), pool_of("v", storage, 1, self.rank)]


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
