"""Compiler options, and workarounds for XLA. None changes a result beyond its rounding.

Each says which versions of JAX need it; "all" means 0.10 and 0.12. `tests/test_xla.py` compiles
small programs with and without them, and fails when one stops working or stops being needed.

Options apply only to a whole program, so a function that has them cannot be called inside a `jit`.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from itertools import zip_longest
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import layout as memory
from jax.typing import DTypeLike
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

T = TypeVar("T")

# For prefill and decode steps, in all versions. Left alone, XLA uses half of AVX-512's width.
ENGINE_OPTIONS = {"xla_cpu_prefer_vector_width": 512}

# On a CPU, JAX 0.10 fuses loops across an optimization barrier, and 0.12 does not.
CAN_STORE = jax.__version_info__ >= (0, 12)

# All versions: a CPU splits some sums among its threads, so that their rounding depends on how many
# there are. YNNPACK does so in reductions, and Eigen in dots. This gives YNNPACK the dots alone.
_ANY_THREADS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"}

# For the quantizers' programs, in all versions.
_QUANTIZER_OPTIONS = {
    **_ANY_THREADS,  # which is also faster: see `sum_by_dot`
    "xla_cpu_enable_fast_min_max": True,  # the values are known to be finite
    "xla_backend_optimization_level": 1,  # compiles sooner, to loops that are as fast
    # Each thread has its own tile, and `base.materialize` needs its barriers to outlast fusion.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner,cse_barrier_expander",
}


@cache
def quantizer_options() -> dict[str, Any]:
    """Compiler options for the quantizers. Any that this version does not know is left out."""
    return _known(_QUANTIZER_OPTIONS)


def quantizer_jit(function: Callable[..., T]) -> Callable[..., T]:
    """Like `jax.jit` with a static first argument, but with `quantizer_options`."""
    lock = threading.Lock()  # or every thread would compile the same program

    @cache
    def program(_device: Any, static: Any, tree: Any, *leaves: Any) -> Callable[..., T]:
        lowered = jax.jit(function, static_argnums=0).lower(static, *tree.unflatten(leaves))
        return lowered.compile(quantizer_options())

    @wraps(function)
    def call(static: Any, *arguments: Any) -> T:
        leaves, tree = jax.tree.flatten(arguments)
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves)
        with lock:
            found = program(jax.default_device.value, static, tree, *shapes)
        return found(*arguments)

    return call


def repeatable_jit(
    *static: int, donated: int | tuple[()] = ()
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Like `jax.jit`, for a program whose result must not depend on the number of threads."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @cache  # not at import, which must not start a backend
        def jitted() -> Callable[..., T]:
            numbers: dict[str, Any] = {"static_argnums": static, "donate_argnums": donated}
            return jax.jit(function, compiler_options=_repeatable_options(), **numbers)

        return wraps(function)(lambda *arguments: jitted()(*arguments))

    return decorate


@cache
def _repeatable_options() -> dict[str, Any]:
    return _known(ENGINE_OPTIONS | _ANY_THREADS)


def _known(wanted: dict[str, Any]) -> dict[str, Any]:
    def accepts(options: dict[str, Any]) -> bool:
        probe = jax.jit(lambda x: lax.optimization_barrier(x + 1) * x).lower(np.float32(0))
        try:
            probe.compile(options)
        except (jax.errors.JaxRuntimeError, ValueError):
            return False
        return True

    if jax.default_backend() != "cpu":
        return {}
    if accepts(wanted):
        return wanted
    return {key: value for key, value in wanted.items() if accepts({key: value})}


_TRACED_FOR: ContextVar[str | None] = ContextVar("platform", default=None)


def by_platform(x: Array, **branches: Callable[[Array], Array]) -> Array:
    """`lax.platform_dependent`, which Mosaic GPU cannot lower, also for use in a kernel."""
    if (platform := _TRACED_FOR.get()) is None:
        return lax.platform_dependent(x, **branches)
    return branches.get(platform, branches["default"])(x)


@contextmanager
def traced_for(platform: str) -> Iterator[None]:
    """Within this, `by_platform` traces one platform's branch alone."""
    token = _TRACED_FOR.set(platform)
    try:
        yield
    finally:
        _TRACED_FOR.reset(token)


def has_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 matrices. Elsewhere XLA does so slower than float32."""
    return bool(__cpu_features__.get("AVX512BF16"))


def int8_matmul(a: Array, b: Array) -> Array:
    """`a @ b` in int32, for a CPU. All versions.

    XLA would fold a transpose into the dot, and only row-major operands get its fast kernel.
    """
    a, b = (lax.optimization_barrier(x.ravel()).reshape(x.shape) for x in (a, b))
    return jnp.matmul(a, b, preferred_element_type=jnp.int32)


def largest_magnitude(x: Array, axis: int) -> Array:
    """Along an axis, which is kept. A CPU's library skips NaN in `max`, but not in `sum`."""
    sizes = jnp.abs(x)
    has_nan = jnp.isnan(sizes.sum(axis, keepdims=True))
    return jnp.where(has_nan, jnp.nan, sizes.max(axis, keepdims=True))


def opaque_zero(x: Array) -> Array:
    """An int32 zero that XLA believes to depend on `x`. All versions.

    XLA hoists loop-invariant code, so it would decode a weight once and store
    the floats. Adding this to the weight's index keeps the decoding inside. An optimization barrier
    does not, because it is removed earlier.
    """
    first = lax.stop_gradient(x[(0,) * x.ndim])
    return (first < first).astype(jnp.int32)


def stored(x: T) -> T:
    """`x`, materialized by a fusion of its own, if CAN_STORE."""
    return lax.optimization_barrier(x)


def sum_by_dot(terms: Array) -> Array:
    """`terms.sum(-2)`, for a CPU. All versions.

    XLA hands a `sum`, with the arithmetic that leads to it, to a library that stores every operand.
    A dot with ones leaves that arithmetic in one loop.
    """
    *leading, count, width = terms.shape
    if count == 1:
        return terms[..., 0, :]
    flat = terms.reshape(-1, count, width)
    sums = jnp.einsum("mg,mgn->mn", jnp.ones(flat.shape[:2], terms.dtype), flat)
    return sums.reshape(*leading, width)


@jax.jit
def disguised(index: Array, mask: Array) -> Array:
    """`index`, in a form that LLVM sees through and XLA does not. JAX 0.10, on a CPU.

    XLA stores a look-up that has several readers, in a slow loop of its own. With a different
    `mask` for each reader, the look-ups stay in their readers' loop, where LLVM merges them again.
    """
    return lax.platform_dependent(cpu=lambda: index | index & mask, default=lambda: index)


def row_major(array: Array) -> Array:
    """`array`, with its layout pinned. All versions, on accelerators.

    XLA picks the layout that suits a consumer, and copies a whole stack of weights to get it.
    """
    return memory.with_layout_constraint(array, memory.Layout(tuple(range(array.ndim))))


def scattered(array: Array, axis: int, indices: Array, values: Array) -> Array:
    """`array`, with `values[i]` at `indices[i]` of an axis, skipping any -1. All versions.

    Every axis gets a start index, in order. XLA would otherwise transpose `array` for that.
    """
    axes = tuple(range(array.ndim))
    starts = indices[:, None] * (np.array(axes) == axis).astype(np.int32)[None]
    numbers = lax.ScatterDimensionNumbers(tuple(each + 1 for each in axes), (), axes)
    return lax.scatter(array, starts, jnp.expand_dims(values, axis + 1), numbers, mode="drop")


def carrier(dtype: DTypeLike) -> np.dtype:
    """The type to keep a large buffer of `dtype` in: uint16 for 16-bit floats. JAX 0.10.

    To update a bfloat16 buffer, a CPU first widens all of it to float32.
    """
    found = jnp.dtype(dtype)
    return np.dtype(np.uint16) if found.itemsize == 2 else found


def padded(array: Any, *multiples: int) -> Any:
    """A NumPy or JAX array, with zeros added so that its leading axes are multiples of these."""
    missing = [-size % unit for size, unit in zip_longest(array.shape, multiples, fillvalue=1)]
    widths = [(0, count) for count in missing]
    return array.__array_namespace__().pad(array, widths) if any(missing) else array
