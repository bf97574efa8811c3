"""Working under a mesh whose axes are explicit, as those from `jax.make_mesh` are by default.

With explicit axes, every operation must say how its result is sharded. The package's code leaves
that to the compiler, so its entry points make the axes `Auto` while they are traced.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, Protocol, TypeVar, cast, runtime_checkable

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

Function = TypeVar("Function", bound=Callable[..., Any])


@runtime_checkable
class Partitioned(Protocol):
    """A pytree node that stays sharded among results that are replicated, as a cache does."""

    def _partition_specs(self) -> Any:
        """The node with partition specs in place of its arrays, or of whole subtrees."""


def shardings_of(tree: Any, default: NamedSharding) -> Any:
    """A prefix of `tree` that gives `Partitioned` nodes their own specs, and the rest `default`."""

    def of_node(node: Any) -> Any:
        if not isinstance(node, Partitioned):
            return default
        specs = node._partition_specs()  # noqa: SLF001
        return jax.tree.map(lambda spec: default.update(spec=spec), specs)

    return jax.tree.map(of_node, tree, is_leaf=lambda node: isinstance(node, Partitioned))


def constrained(tree: Any, mesh: Mesh | AbstractMesh | None) -> Any:
    """Constrain traced values to be replicated, so that every host can read them.

    `Partitioned` nodes are constrained to their own specs.
    """
    if mesh is None:
        return tree
    return jax.lax.with_sharding_constraint(tree, shardings_of(tree, NamedSharding(mesh, P())))


def on_auto_axes(function: Function) -> Function:
    """A decorator, to go under `jax.jit`. Without an explicit mesh it changes nothing.

    With one, the function's results are replicated, unless they are `Partitioned`.
    """

    @wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return with_auto_axes(function, lambda mesh: NamedSharding(mesh, P()), *args, **kwargs)

    return cast(Function, wrapped)


def with_auto_axes(
    function: Callable[..., Any],
    shardings: Callable[[AbstractMesh], Any] | None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `function`. Under an explicit mesh, its results get the `shardings(mesh)`.

    `Partitioned` nodes keep their own. Without `shardings`, all results stay on `Auto` axes, as a
    model's weights are.
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Array)}
    if (mesh := explicit_mesh(arrays)) is None:
        return function(*args, **kwargs)

    def call(arrays: dict[int, Array]) -> Any:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(*pair) for pair in enumerate(leaves)])
        return function(*args, **kwargs)

    auto = mesh.update_axis_types(dict.fromkeys(mesh.explicit_axes, AxisType.Auto))
    with jax.sharding.use_abstract_mesh(auto):
        results = call(jax.sharding.reshard(arrays, P()))
    if shardings is None:
        return results
    return jax.tree.map(
        lambda default, part: jax.sharding.reshard(part, shardings_of(part, default)),
        shardings(mesh),
        results,
    )


def typed_like(new: Any, old: Any) -> Any:
    """`new`, with its arrays back on `Auto` axes where explicit ones have changed their types.

    The carry of a `lax.scan` must keep its type.
    """

    def typed(new: Array, old: Array) -> Array:
        is_same = jax.typeof(new).sharding.spec == jax.typeof(old).sharding.spec
        return new if is_same else with_auto_axes(lambda array: array, None, new)

    return jax.tree.map(typed, new, old)


def explicit_mesh(arrays: Any = ()) -> AbstractMesh | None:
    """The mesh of `jax.set_mesh`, or else of a pytree's arrays, if it has explicit axes."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def put(tree: Any) -> Any:
    """`jax.device_put`, onto every device of the current explicit mesh if there is one.

    XLA may split an input that has no place yet, and then fails to reuse it for a whole result.
    """
    return jax.device_put(tree, None if explicit_mesh() is None else P())


def leading_axes(array: Any, count: int) -> P:
    """How the first `count` axes of an array are split over explicit axes."""
    return P(*tuple(jax.typeof(array).sharding.spec)[:count])
