"""A computation with two implementations: XLA's, and a kernel for some accelerators.

The choice waits until the program is lowered, when its platform and devices are known. So a CPU
never traces a kernel, nor imports Pallas. Derivatives and `vmap` take XLA's implementation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from q7x2.errors import warn

PLATFORMS = "cuda", "tpu"

Function = Callable[..., Array]
Chooser = Callable[[str], Function | None]  # a platform -> the kernel to run there, if any

_either_p = Primitive("kernel_or_xla")


def either(plain: Function, choose: Chooser, *arguments: Any) -> Array:
    """`plain(*arguments)`, or the same from the kernel that `choose` gives for the platform."""
    leaves, tree = jax.tree.flatten(arguments)
    flat = _flattened(plain, tree)
    (result,) = jax.make_jaxpr(flat)(*leaves).out_avals
    return _either_p.bind(*leaves, plain=flat, choose=choose, tree=tree, result=result)


def _flattened(function: Function, tree: Any) -> Function:
    """Jitted, so that it is traced only once."""
    return jax.jit(lambda *leaves: function(*jax.tree.unflatten(tree, leaves)))


def _plain(*leaves: Any, plain: Function, **_: Any) -> Array:
    return plain(*leaves)


def _impl(*leaves: Any, **parameters: Any) -> Array:
    with jax.disable_jit(False):
        return jax.jit(partial(_either_p.bind, **parameters))(*leaves)


def _lower(platform: str, context: Any, *operands: Any, **parameters: Any) -> Any:
    def lowered(function: Function) -> Any:
        return mlir.lower_fun(function, multiple_results=False)(context, *operands)

    if _is_on_one_device(context) and (kernel := parameters["choose"](platform)) is not None:
        flat = _flattened(kernel, parameters["tree"])
        with jax.enable_x64(False):  # a kernel's indices have 32 bits
            try:
                jax.make_jaxpr(flat)(*context.avals_in)
            except Exception as error:  # Pallas refuses some contexts that no trial has
                warn(f"XLA's code runs in place of a kernel: {error}")
            else:
                return lowered(flat)
    return lowered(parameters["plain"])


def _is_on_one_device(context: Any) -> bool:
    """Or inside a `shard_map` over a whole mesh. XLA cannot partition a kernel."""
    axes = context.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return all(name in axes.manual_axes or size == 1 for name, size in axes.mesh.shape.items())
    return axes.num_devices == 1


def _jvp(primals: tuple, tangents: tuple, **parameters: Any) -> tuple[Array, Array]:
    varying = [at for at, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def plain(*values: Array) -> Array:
        given = dict(zip(varying, values, strict=True))
        return _plain(*(given.get(*pair) for pair in enumerate(primals)), **parameters)

    _, tangent = jax.jvp(plain, [primals[at] for at in varying], [tangents[at] for at in varying])
    return _either_p.bind(*primals, **parameters), tangent


def _batched(leaves: tuple, axes: tuple, **parameters: Any) -> tuple[Array, int]:
    return jax.vmap(partial(_plain, **parameters), axes)(*leaves), 0


_either_p.def_impl(_impl)
_either_p.def_abstract_eval(lambda *_, result, **__: result)
mlir.register_lowering(_either_p, mlir.lower_fun(_plain, multiple_results=False))
for _platform in PLATFORMS:
    mlir.register_lowering(_either_p, partial(_lower, _platform), platform=_platform)
ad.primitive_jvps[_either_p] = _jvp
batching.primitive_batchers[_either_p] = _batched
