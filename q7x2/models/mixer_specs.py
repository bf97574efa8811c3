"""The base of the mixers' specs, and the recurrent ones. Importing this needs no JAX.

A spec knows its tensors and the size of its cache. Its computation is in `mixers/`.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from q7x2.errors import ArgumentError
from q7x2.io.display import counted, phrases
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
from q7x2.quants.formats.table import BLOCKS, byte_count

_FLOAT_FORMATS = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}

Pool = tuple[str, str, tuple[int, int]]  # a name, a format, and one token's [kv_heads, head_dim]
# What sparse attention caches: pools of entries, and states with the inputs of unfinished blocks.
TOKENS, INDEX, SUMMARY = "kv", "index", "summary"
WINDOW, INDEX_TAIL, SUMMARY_TAIL = "window", "index_tail", "summary_tail"
EntryShapes = dict[str, tuple[int, int]]  # for each pool, the tokens of an entry, and its width
StateShapes = dict[str, tuple[int, ...]]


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
            byte_count(*pool_of(name, storage, 1, width)) // block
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


def pool_of(name: str, storage: str, heads: int, width: int) -> Pool:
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
