"""Modules that are imported when first used.

Importing JAX takes about a second, and reading a file's header or describing a model needs none of
it. A module that does both kinds of work takes `jax`, `jnp` and `lax` from here, and puts
`from __future__ import annotations` first, so that its annotations load nothing either.

`lazy_loader.load` would do the same, but it cannot defer a submodule such as `jax.numpy`.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["deferred", "jax", "jnp", "lax"]


def deferred(name: str) -> Any:
    """A stand-in for the module `name`, which is imported when an attribute is first read."""
    stand_in: Any = ModuleType(name)
    stand_in.__getattr__ = lambda attribute: getattr(importlib.import_module(name), attribute)
    return stand_in


if TYPE_CHECKING:
    import jax
    import jax.numpy as jnp
    from jax import lax
else:
    jax, jnp, lax = deferred("jax"), deferred("jax.numpy"), deferred("jax.lax")
