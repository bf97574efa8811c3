"""LFM2's gated short convolution.

One projection of each token gives a value and two gates, all as wide as the layer:

    output = output_gate * convolve(input_gate * value)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from q7x2.deferred import jnp
from q7x2.models.mixers.base import MixerInputs, RecurrentMixer
from q7x2.models.mixers.convolution import convolve
from q7x2.models.weights.tensor_spec import TensorSpec, TensorSpecs, projection
from q7x2.models.weights.wiring import Link, Wiring

if TYPE_CHECKING:
    from jax import Array

    from q7x2.models.layers.scope import Scope
    from q7x2.models.pages import Store

_INPUT, _KERNEL, _OUTPUT = "shortconv.in_proj", "shortconv.conv", "shortconv.out_proj"


@dataclass(frozen=True, kw_only=True)
class ShortConvolution:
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


class ShortConvolutionMixer(RecurrentMixer):
    spec: ShortConvolution
    layer_type = "conv"

    def describe(self) -> str:
        return f"gated short convolution over {self.spec.conv_kernel} tokens"

    def tensors(self, width: int) -> TensorSpecs:
        channels = self.spec.channels
        tensors = projection(_INPUT, 3 * channels, width)
        tensors[f"{_KERNEL}.weight"] = TensorSpec((channels, self.spec.conv_kernel))
        tensors[f"{_KERNEL}.bias"] = TensorSpec((channels,), required=False)
        return tensors | projection(_OUTPUT, width, channels)

    def wiring(self) -> Wiring:
        channels = self.spec.channels
        output_gate = Link(_INPUT, (_OUTPUT,), (1, 1, channels), first_row=channels)
        return Wiring((_INPUT,), (_OUTPUT,), (output_gate,))

    def state_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"conv": (self.spec.conv_kernel - 1, self.spec.channels)}

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        past = inputs.past or self.zero_state(len(x))
        (joined,) = scope.project(x, _INPUT, dtype=jnp.float32)
        input_gate, output_gate, values = jnp.split(joined, 3, axis=-1)
        mixed, conv = convolve(scope, _KERNEL, input_gate * values, past["conv"])
        (output,) = scope.project((output_gate * mixed).astype(x.dtype), _OUTPUT)
        return output, {"conv": conv}
