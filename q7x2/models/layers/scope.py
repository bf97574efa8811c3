"""What layer code sees: its own tensors by name, and a place to offer values to taps."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from q7x2.models.taps import Request, Site, Taps
from q7x2.models.weights.banks import Stack
from q7x2.quants.products.experts import head_product
from q7x2.quants.products.matrix import Index


@dataclass
class Scope:
    """The weights of one layer while it is traced, and the taps collected from it so far."""

    stack: Stack
    layer_index: Index  # which of the stack's layers this is; traced inside a scan
    mask: Array  # [B, T], true at real tokens
    norm_eps: float
    request: Request
    is_centred: bool = False  # its norms are LayerNorms, not RMS norms
    taps: Taps = field(default_factory=OrderedDict)  # by name without the layer's prefix

    def array(self, name: str) -> Array:
        """One of the layer's float32 tensors, such as a bias."""
        stacked, index = self.stack.arrays[name], self.layer_index
        return lax.dynamic_index_in_dim(stacked, index, 0, False, allow_negative_indices=False)

    def offer(self, name: str, value: Array, experts: Array | None = None, count: int = 0) -> Array:
        """The value to go on with: `value` after any edit. It is kept if it is requested.

        `experts` and `count` are those of a `Site`.
        """
        return self._keep(name, self._edited(name, value), experts, count)

    def is_tapped(self, name: str) -> bool:
        """The layers of a stack share one trace, so this is true if any of them is asked for it."""
        return any(self.request.wants(prefix + name) for prefix in self.stack.prefixes)

    def is_edited(self, name: str) -> bool:
        return any(edit.name == name for edit in self.request.edits)

    def norm(self, x: Array, name: str | None) -> Array:
        """The layer's kind of norm over the last axis, with the named weight and bias if any."""
        values = x.astype(jnp.float32)
        if self.is_centred:
            values -= values.mean(-1, keepdims=True)
        values *= lax.rsqrt(jnp.mean(values * values, -1, keepdims=True) + self.norm_eps)
        if name is not None:
            values *= lax.broadcast_to_rank(self.array(f"{name}.weight"), x.ndim)
        if f"{name}.bias" in self.stack.arrays:
            values += lax.broadcast_to_rank(self.array(f"{name}.bias"), x.ndim)
        return values.astype(x.dtype)

    def embed(self, name: str, ids: Array) -> Array:
        """The rows of an embedding table for token ids: `[B, T] -> [B, T, K]`."""
        rows = self.stack.bank_of(name).look_up(ids)
        if f"{name}.lora_a" in self.stack.arrays:
            a, b = self.array(f"{name}.lora_a"), self.array(f"{name}.lora_b")
            rows += jnp.einsum("r...,rk->...k", b[:, ids], a, precision="highest")
        return self.looked_up(name, ids, rows)

    def looked_up(self, name: str, ids: Array, rows: Array) -> Array:
        """Offer the `rows` that a table has given for token `ids`."""
        if self.request.intercept is not None:
            rows = self.request.intercept(self, name, ids, rows, None)
        return self.offer(f"{name}.output", rows)

    def project(
        self, x: Array, *names: str, dtype: Any = None, weight: str | None = None
    ) -> list[Array]:
        """Apply each named projection: `[B, T, K] -> [B, T, N]`, in `dtype` or that of `x`.

        Name all projections of one input in one call, as their matrices may be fused. `weight`
        names the matrix to use for a projection that has none of its own, such as a tied head.
        """
        if f"{names[0]}.input_min" in self.stack.arrays:
            return [self._project_clamped(x, name) for name in names]
        inputs = {name: self._edited(f"{name}.input", x) for name in names}
        outputs: dict[str, Array] = {}
        for own, sharing in _by_input(inputs):
            outputs |= self._products([weight] if weight else sharing, own.reshape(-1, x.shape[-1]))
        shape, dtype = (*x.shape[:-1], -1), dtype or x.dtype
        return [
            self._finish(name, inputs[name], outputs[weight or name].reshape(shape), dtype)
            for name in names
        ]

    def project_experts(self, x: Array, chosen: Array, count: int, *names: str) -> list[Array]:
        """Apply the `k` experts `chosen` among `count`: `[B, T, 1 or k, K] -> [B, T, k, N]`."""
        inputs = {name: self._edited(f"{name}.input", x) for name in names}
        outputs, shape = dict[str, Array](), (*chosen.shape, -1)
        for own, sharing in _by_input(inputs):
            rows = own.reshape(-1, *x.shape[2:])
            # Padding is sent to an expert that does not exist, which gives zeros.
            flat = jnp.where(self.mask[..., None], chosen, count).reshape(len(rows), -1)
            outputs |= self._products(sharing, rows, flat)
        return [
            self._finish(name, inputs[name], outputs[name].reshape(shape), x.dtype, chosen, count)
            for name in names
        ]

    def project_heads(self, x: Array, name: str) -> Array:
        """Apply to each head a matrix of its own: `[B, T, H, K] -> [B, T, H, N]`.

        The taps have the heads side by side, `[B, T, H * K]`, which is how llama-imatrix sums them.
        """
        bank = self.stack.bank_of(name)
        if self.is_edited(f"{name}.input"):
            x = self._edited(f"{name}.input", lax.collapse(x, 2)).reshape(x.shape)
        heads = lax.broadcasted_iota(jnp.int32, x.shape[:-1], 2)
        rows = lax.collapse(x, 0, 2), lax.collapse(heads, 0, 2)
        ((_, span),) = bank.spans()
        y = bank.multiply(self.layer_index, *rows, stacked=head_product)[..., span]
        y = self._adjusted(name, x, y.reshape(*heads.shape, -1), heads, x.shape[2]).astype(x.dtype)
        self._keep(f"{name}.input", lax.collapse(x, 2))
        return self.offer(f"{name}.output", lax.collapse(y, 2)).reshape(y.shape)

    def _keep(self, name: str, value: Array, experts: Array | None = None, count: int = 0) -> Array:
        if self.is_tapped(name):
            self.taps[name] = self.request.keep(Site(value, self.mask, experts, count))
        return value

    def _edited(self, name: str, value: Array) -> Array:
        for edit in self.request.edits:
            is_outside = edit.layers is None
            if (edit.name, edit.shape, is_outside) == (name, value.shape, not self.stack.layers):
                layer = jnp.array(self.stack.layers or [0], jnp.int32)[self.layer_index]
                value = edit.applied(value, layer, self.request.starts)
        return value

    def _project_clamped(self, x: Array, name: str) -> Array:
        """A projection whose input and output are clamped to learned limits."""

        def clamped(values: Array, side: str) -> Array:
            least, most = (self.array(f"{name}.{side}_{end}")[0] for end in ("min", "max"))
            return values.astype(jnp.float32).clip(least, most).astype(values.dtype)

        x = self._edited(f"{name}.input", clamped(x, "input"))
        y = self._products((name,), x.reshape(-1, x.shape[-1]))[name].reshape(*x.shape[:-1], -1)
        return self._finish(name, x, clamped(y, "output"), x.dtype)

    def _products(self, names: Sequence[str], *inputs: Array) -> dict[str, Array]:
        outputs: dict[str, Array] = {}
        for bank in self.stack.banks:
            if any(name in names for name, _ in bank.parts):
                joined = bank.multiply(self.layer_index, *inputs)
                outputs |= {name: joined[..., rows] for name, rows in bank.spans() if name in names}
        return outputs

    def _finish(
        self, name: str, x: Array, y: Array, dtype: Any, chosen: Array | None = None, count: int = 0
    ) -> Array:
        """Complete the product `y` of `x`, and offer the taps."""
        y = self._adjusted(name, x, y, chosen, count)
        self._keep(f"{name}.input", x, chosen, count)
        return self.offer(f"{name}.output", y.astype(dtype), chosen, count)

    def _adjusted(self, name: str, x: Array, y: Array, chosen: Array | None, count: int) -> Array:
        """Add the adapter, multiplier and bias to the product `y` of `x`."""

        def extra(suffix: str) -> Array:
            array = self.array(f"{name}.{suffix}")
            if chosen is None:
                return lax.broadcast_to_rank(array, y.ndim)
            return array.reshape(count, -1)[chosen]

        if f"{name}.lora_a" in self.stack.arrays:
            y += _low_rank(x, self.array(f"{name}.lora_a"), self.array(f"{name}.lora_b"), chosen)
        if self.request.intercept is not None:
            y = self.request.intercept(self, name, x, y, chosen)
        # A router's `scale` tensor multiplies its input instead, which `block` has done.
        if f"{name}.scale" in self.stack.arrays and name != "ffn_gate_inp":
            y *= extra("scale")
        if f"{name}.bias" in self.stack.arrays:
            y += extra("bias")
        return y


def _by_input(inputs: dict[str, Array]) -> list[tuple[Array, list[str]]]:
    """Each distinct input, with the projections that read it. They differ only by edits."""
    groups: dict[int, tuple[Array, list[str]]] = {}
    for name, x in inputs.items():
        groups.setdefault(id(x), (x, []))[1].append(name)
    return list(groups.values())


def _low_rank(x: Array, a: Array, b: Array, chosen: Array | None) -> Array:
    """`x @ a.T @ b`. Factors are so small that a mask over all experts is cheaper than a gather."""
    einsum = partial(jnp.einsum, precision="highest")
    if chosen is None:
        return einsum("...r,rn->...n", einsum("...k,rk->...r", x.astype(a.dtype), a), b)
    mask = jax.nn.one_hot(chosen, len(a), dtype=a.dtype)[..., None]
    return einsum("...er,ern->...n", mask * einsum("...k,erk->...er", x.astype(a.dtype), a), b)
