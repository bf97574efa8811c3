"""Latent attention, as in DeepSeek-V3: all heads' keys and values come from one small vector.

That vector, the *latent*, is what the cache holds. A head's key is `K @ latent` and its value is
`V @ latent`, but neither is ever computed. The query is multiplied by `K` instead, and the mix of
latents that attention gives is multiplied by `V`. Rotary positions cannot be moved across `K`, so
each key also has a short rotated part, which all heads share.

What remains is attention with one key-value head, and its cache is that of `AttentionMixer`: the
pool "v" holds the latents, and "k" the rotated parts.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from q7x2.deferred import jnp
from q7x2.io.display import counted, phrases
from q7x2.models.layers.rope import Rope, describe_rope, rotate
from q7x2.models.mixers.attention import (
    KEYS,
    QUERIES,
    Attention,
    AttentionMixer,
    Sharpening,
    sharpened,
)
from q7x2.models.weights.tensor_spec import TensorSpec, TensorSpecs, norm, projection
from q7x2.models.weights.wiring import Link, Wiring

if TYPE_CHECKING:
    from jax import Array

    from q7x2.models.layers.scope import Scope
    from q7x2.models.mixers.base import MixerInputs
    from q7x2.models.pages import Store


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    """Causal attention that caches one latent vector a token, as the `mixer` of a `LayerSpec`.

    Attributes:
        heads: The number of heads.
        rank: The width of the latent.
        key_dim: The width of each head's query and key. The last `rope.dims` values are rotated.
        value_dim: The width of each head's value.
        rope: The rotary positions.
        query_rank: The width of a bottleneck on the way to the queries, or 0 if there is none.
        scale: Multiplies the scores; `key_dim ** -0.5` if None.
        sharpening: As for `Attention`.
        norm_eps: The epsilon of the norms on the latent and on the queries' bottleneck.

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
    rope: Rope
    query_rank: int = 0
    scale: float | None = None
    sharpening: Sharpening | None = None
    norm_eps: float = 1e-6

    @property
    def unrotated_dim(self) -> int:
        """The width of the part of each key that comes from the latent."""
        return self.key_dim - self.rope.dims


class LatentAttentionMixer(AttentionMixer):
    """`spec` is the attention with one key-value head that computes `latent_spec`."""

    def __init__(self, spec: LatentAttention) -> None:
        scale = spec.scale or spec.key_dim**-0.5
        super().__init__(Attention(spec.heads, 1, spec.rank, spec.rope, scale))
        self.latent_spec = spec

    def describe(self) -> str:
        spec = self.latent_spec
        return phrases(
            f"latent, {counted(spec.heads, 'head')} of {spec.key_dim} over a latent of {spec.rank}",
            spec.value_dim != spec.key_dim and f"values of {spec.value_dim}",
            spec.query_rank and f"queries of rank {spec.query_rank:,}",
            describe_rope(spec.rope, spec.key_dim),
            spec.sharpening and spec.sharpening.describe(),
        )

    def tensors(self, width: int) -> TensorSpecs:
        spec = self.latent_spec
        queries, cached = spec.heads * spec.key_dim, spec.rank + spec.rope.dims
        tensors = projection("attn_kv_a_mqa", cached, width, shared_input="mixer")
        if spec.query_rank:
            tensors |= projection("attn_q_a", spec.query_rank, width, shared_input="mixer")
            tensors |= norm("attn_q_a_norm", spec.query_rank)
            tensors |= projection("attn_q_b", queries, spec.query_rank)
        else:
            tensors |= projection("attn_q", queries, width, shared_input="mixer")
        tensors |= norm("attn_kv_a_norm", spec.rank)
        # A matrix for each head: `K` transposed, and `V`.
        tensors["attn_k_b.weight"] = TensorSpec((spec.heads, spec.rank, spec.unrotated_dim), True)
        tensors["attn_v_b.weight"] = TensorSpec((spec.heads, spec.value_dim, spec.rank), True)
        return tensors | projection("attn_output", width, spec.heads * spec.value_dim)

    def wiring(self) -> Wiring:
        spec, outputs = self.latent_spec, ("attn_output",)
        values = Link("attn_v_b", outputs, (spec.heads, 1, spec.value_dim), can_rotate=True)
        if not spec.query_rank:
            return Wiring(("attn_kv_a_mqa", "attn_q"), outputs, (values,))
        queries = Link("attn_q_a_norm", ("attn_q_b",), (1, 1, spec.query_rank))
        return Wiring(("attn_kv_a_mqa", "attn_q_a"), outputs, (values, queries))

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        spec, history, tables = self.latent_spec, inputs.past, inputs.rotation
        assert tables is not None
        normed = replace(scope, norm_eps=spec.norm_eps).norm

        kv, q = scope.project(x, "attn_kv_a_mqa", "attn_q_a" if spec.query_rank else "attn_q")
        latent, position_key = jnp.split(kv[:, :, None], [spec.rank], axis=-1)
        position_key = scope.offer(KEYS, rotate(position_key, spec.rope, tables))
        new = {"k": position_key, "v": normed(latent, "attn_kv_a_norm")}

        if spec.query_rank:
            (q,) = scope.project(normed(q, "attn_q_a_norm"), "attn_q_b")
        q = q.reshape(*x.shape[:2], spec.heads, spec.key_dim)
        content_query, position_query = jnp.split(q, [spec.unrotated_dim], axis=-1)
        latent_query = scope.project_heads(content_query, "attn_k_b")
        position_query = scope.offer(QUERIES, rotate(position_query, spec.rope, tables))
        q = jnp.concatenate([latent_query, position_query], axis=-1)
        q = sharpened(q, spec.sharpening, history)

        # New entries are rounded as the cache will round them, as in `AttentionMixer`.
        k, v = (new[name] if history is None else history.rounded(new[name]) for name in "kv")
        mixed_latents = self._attended(scope, q, k, v, history)
        mixed = scope.project_heads(mixed_latents, "attn_v_b")
        (output,) = scope.project(mixed.reshape(*x.shape[:2], -1), "attn_output")
        return output, new

    def _cached_widths(self) -> dict[str, int]:
        return {"k": self.latent_spec.rope.dims, "v": self.latent_spec.rank}
