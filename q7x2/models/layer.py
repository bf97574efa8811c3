"""One decoder layer on its own."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.exporting import exportable
from q7x2.io.names import in_layer
from q7x2.io.tensor import MisshapenError, Tensor
from q7x2.meshes import on_auto_axes
from q7x2.models.cache import Cache
from q7x2.models.checks import check_cache, checked_lengths
from q7x2.models.expected import expected_in_layer
from q7x2.models.layers.block import block
from q7x2.models.layers.inputs import positions_of
from q7x2.models.layers.rope import rope_tensors
from q7x2.models.mixers import mixer_for
from q7x2.models.spec import LayerSpec
from q7x2.models.taps import Request, Taps, tappable
from q7x2.models.weights.banks import Stack, static
from q7x2.models.weights.stacking import build_stack
from q7x2.quants.array import QuantizedArray


@exportable
@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Layer:
    """One decoder layer and its packed weights, as a pytree for `run_layer` and `init_cache`.

    Make one with `Layer.from_arrays`.

    Attributes:
        spec: What the layer computes.
    """

    _stack: Stack
    spec: LayerSpec = static()

    @classmethod
    def from_arrays(cls, spec: LayerSpec, arrays: Mapping[str, QuantizedArray | ArrayLike]) -> Self:
        """Build a layer from its spec and its tensors.

        Args:
            spec: What the layer computes. It may not borrow from another layer or take a side
                input, as both need a whole model.
            arrays: Its tensors under GGUF's names without the `blk.N.`, such as `attn_q.weight`,
                with rows in GGUF's order. A matrix is `[N, K]`, quantized or float.

        Returns:
            The layer. Quantized matrices stay packed.

        Example:
            ```python
            names = ["attn_norm", "attn_q", "attn_k", "attn_v", "attn_output"]
            names += ["ffn_norm", "ffn_gate", "ffn_up", "ffn_down"]
            arrays = {f"{name}.weight": model.tensor(f"blk.0.{name}.weight") for name in names}
            layer = q7x2.Layer.from_arrays(model.spec.layers[0], arrays)
            ```
        """
        mixer = mixer_for(spec.mixer)
        if mixer.borrows is not None or spec.side_width:
            raise UnsupportedError("This layer takes inputs from its model, and cannot run alone.")
        if spec.dense is None and spec.routed is None:
            raise ArgumentError("A layer's spec needs a dense or a routed feed-forward.")
        expected = expected_in_layer(spec) | (rope_tensors(mixer.rope) if mixer.rope else {})
        if missing := [name for name in expected if expected[name].required and name not in arrays]:
            raise ArgumentError(f"This layer needs {missing}.")
        if unexpected := sorted(arrays.keys() - expected.keys()):
            raise ArgumentError(f"This layer has no place for {unexpected}.")
        try:
            tensors = {
                name: Tensor.held(arrays[name], name).reshaped(expected[name].shape)
                for name in expected
                if name in arrays
            }
        except MisshapenError as error:
            raise ArgumentError(str(error)) from None
        return cls(build_stack([tensors], expected, (0,)), spec)

    @property
    def dtype(self) -> str:
        """The default type of its cache. Activations have the type of the input."""
        return "float32"

    def _cache_dtype(self) -> str:
        return self.dtype

    def _kinds(self) -> tuple[tuple[LayerSpec, int], ...]:
        return ((self.spec, 1),)

    def _context_length(self) -> int | None:
        return None

    def _mesh(self) -> None:
        return None

    def __repr__(self) -> str:
        return f"Layer({type(self.spec.mixer).__name__}, width {self.spec.width})"


def _tapped_run_layer(
    request: Request,
    layer: Layer,
    x: ArrayLike,
    cache: Cache | None = None,
    *,
    lengths: ArrayLike | None = None,
) -> tuple[tuple[Array, Cache | None], Taps]:
    x = jnp.asarray(x)
    if x.ndim != 3 or x.shape[-1] != layer.spec.width or not jnp.issubdtype(x.dtype, np.floating):
        raise ArgumentError(
            f"The input must be float [batch, length, {layer.spec.width}], not {x.dtype}{x.shape}."
        )
    counts = checked_lengths(lengths, *x.shape[:2])
    if cache is not None:
        check_cache(layer, cache, counts)
    return _run(layer, x, counts, cache, request)


@tappable(_tapped_run_layer)
def run_layer(
    layer: Layer, x: ArrayLike, cache: Cache | None = None, *, lengths: ArrayLike | None = None
) -> tuple[Array, Cache | None]:
    """Run one layer on its own, as `forward` and `step` run each layer of a model.

    Args:
        layer: From `Layer.from_arrays`. Its taps are named as those of layer 0.
        x: The residual stream, float `[B, T, width]`. Activations have its dtype.
        cache: From `init_cache(layer)` or the previous call, if `x` continues earlier tokens.
        lengths: `[B]`: how many of each row's tokens are real. The rest is padding.

    Returns:
        The new stream `[B, T, width]`, and the cache with these tokens, or None without one.

    Example:
        ```python
        y, _ = q7x2.run_layer(layer, x)
        y, cache = q7x2.run_layer(layer, x, q7x2.init_cache(layer, batch=len(x)))
        ```
    """
    return _tapped_run_layer(Request(), layer, x, cache, lengths=lengths)[0]


@jax.jit
@on_auto_axes
def _run(layer: Layer, x: Array, counts: Array, cache: Any, request: Request) -> Any:
    spec, stack = layer.spec, layer._stack
    positions = positions_of([spec], stack.arrays, x.shape[1], counts, cache)
    past = None
    if cache is not None:
        past, request = cache._view(0, 0), request.starting_at(lambda: cache.lengths)
    x, entries, own_taps = block(spec, stack, 0, x, positions, request, past=past)
    taps = OrderedDict((in_layer(0, name), value) for name, value in own_taps.items())
    request.check_found(list(taps))
    if cache is not None:
        cache = cache._advanced([jax.tree.map(lambda leaf: leaf[None], entries)], counts)
    return (x, cache), taps
