"""The mixer of a layer that is only a feed-forward."""

import math

import jax.numpy as jnp
from jax import Array

from q7x2.models.layers.scope import Scope
from q7x2.models.mixers.base import MixerInputs
from q7x2.models.mixers.recurrent import RecurrentMixer
from q7x2.models.pages import Paging, Store


class ZeroMixer(RecurrentMixer):
    """It adds nothing to the stream, and has no state of its own."""

    def mix(self, scope: Scope, x: Array, inputs: MixerInputs) -> tuple[Array, Store]:
        return jnp.zeros_like(x), {}

    def truncation_limit(self, cache: Paging) -> float:
        return 0 if self.spec.state_shapes() else math.inf
