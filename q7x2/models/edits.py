"""Replacing values inside a forward pass.

The layers of a stack share one trace, so an edit is traced into all of them, and an array says in
which it applies. Moving an edit to another layer therefore compiles nothing.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax

from q7x2.closures import Closure, traced
from q7x2.io.names import layer_of, split_layer

EditFunctions = Mapping[str, Callable[..., Any]]  # by a pattern of taps


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Edit:
    """A function that replaces one kind of tapped value.

    Attributes:
        layers: Bool `[layers]`: those that it applies in. None for a tap outside the layers.
        name: The tap's name without the layer's prefix.
        shape: That of the values. A tap may have another shape in other layers.
    """

    function: Closure
    layers: Array | np.ndarray | None
    name: str = field(metadata={"static": True})
    shape: tuple[int, ...] = field(metadata={"static": True})

    def applied(self, value: Array, layer: Array, starts: Array | None) -> Array:
        """The edited `value` of a layer, whose rows begin at the positions `starts` `[B]`."""
        positions = lax.broadcasted_iota(jnp.int32, value.shape[:2], 1)
        if starts is not None:
            positions += starts[:, None]

        def edited(function: Closure, value: Array) -> Array:
            return function(value, layer=layer, positions=positions)

        if self.layers is None:
            return edited(self.function, value)
        is_here = jnp.asarray(self.layers)[layer]

        def branching() -> Array:
            return lax.cond(is_here, edited, lambda _, value: value, self.function, value)

        def selecting() -> Array:
            """An accelerator would wait for the host at a branch, so it edits in every layer."""
            # A result that is thrown away must not put NaN into a gradient.
            inputs = jax.tree.map(lambda x: _frozen_unless(is_here, x), (self.function, value))
            return jnp.where(is_here, edited(*inputs), value)

        return lax.platform_dependent(cpu=branching, default=selecting)


def traced_edits(
    function: Callable[..., Any], pattern: str, names: list[str], sites: Mapping[str, Any]
) -> list[Edit]:
    """The edits that apply `function` at the taps `names`, which `pattern` matched.

    `sites` has the shape and dtype of every tap of the pass.
    """
    layer_count = 1 + max(layer_of(name) or 0 for name in sites)
    alike: dict[tuple[str, tuple[int, ...], bool], list[str]] = {}
    for name in names:
        layer, own_name = split_layer(name)
        alike.setdefault((own_name, sites[name].shape, layer is None), []).append(name)

    edits = []
    for (own_name, shape, is_outside), members in alike.items():
        value = ShapeDtypeStruct(shape, sites[members[0]].dtype)
        extras = {"positions": ShapeDtypeStruct(shape[:2], jnp.int32)}
        place = repr(pattern) if pattern == members[0] else f"{pattern!r} at {members[0]}"
        if not is_outside:
            extras["layer"] = ShapeDtypeStruct((), jnp.int32)
        edit = Edit(traced(function, value, extras, f"The edit of {place}"), None, own_name, shape)
        if not is_outside:
            numbers = [layer_of(name) or 0 for name in members]
            edit = replace(edit, layers=np.isin(np.arange(layer_count), numbers))
        edits.append(edit)
    return edits


def _frozen_unless(is_used: Array, x: Any) -> Any:
    if not jnp.issubdtype(jax.typeof(x).dtype, jnp.floating):
        return x
    return jnp.where(is_used, x, lax.stop_gradient(x))
