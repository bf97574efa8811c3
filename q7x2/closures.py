"""A user's function as a pytree, so that it can be an argument of a compiled program.

As a static argument, a function would be compiled again for every new lambda, and would keep the
old values of variables that it reads. So it is traced each time that it is given. The arrays and
numbers that it reads become leaves, which gradients reach, and what it does with them becomes the
static part. Two functions that do the same with different values share one compiled program.

`jax.closure_convert` does not serve: it takes out only the values that are being differentiated.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import Jaxpr, Literal, Var

from q7x2.errors import ArgumentError
from q7x2.meshes import explicit_mesh


@dataclass(frozen=True)
class _Program:
    jaxpr: Jaxpr = field(compare=False)  # takes the closure's values, the array, and the extras
    extras: tuple[str, ...]
    is_explicit: bool  # it was traced under a mesh with explicit axes
    structure: Hashable  # equal for jaxprs that compute the same


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Closure:
    """A function from an array to another of the same shape and dtype. `traced` makes one."""

    values: tuple[Any, ...]
    program: _Program = field(metadata={"static": True})

    def __call__(self, array: Array, **extras: Any) -> Array:
        jaxpr, wanted = self.program.jaxpr, (extras[name] for name in self.program.extras)
        run: Callable[..., Any] = partial(jax.core.eval_jaxpr, jaxpr, [])
        if self.program.is_explicit:  # it runs on the kind of axes that it was traced on
            specs = tuple(cast(Any, each.aval).sharding.spec for each in jaxpr.invars)
            run = jax.sharding.explicit_axes(run, in_sharding=specs)
        (result,) = run(*self.values, array, *wanted)
        return result


def traced(
    function: Callable[..., Any],
    array: ShapeDtypeStruct,
    extras: Mapping[str, ShapeDtypeStruct],
    label: str,
) -> Closure:
    """Trace `function` for arrays like `array`. Error messages call it `label`.

    The function is also given those of `extras` that it has a parameter without a default for.
    """
    leading, by_name = _parameters(function, extras, label)
    wanted = tuple(name for name in (*leading, *by_name) if name is not None)

    def call(value: Array, *given: Array) -> Array:
        named = dict(zip(wanted, given, strict=True))
        arguments = [value if name is None else named[name] for name in leading]
        return _like(value, function(*arguments, **{name: named[name] for name in by_name}), label)

    closed = jax.make_jaxpr(call)(array, *(extras[name] for name in wanted))
    jaxpr, values = _with_values_as_inputs(closed.jaxpr, closed.consts)
    return Closure(values, _Program(jaxpr, wanted, explicit_mesh() is not None, _structure(jaxpr)))


def _parameters(
    function: Callable[..., Any], extras: Mapping[str, Any], label: str
) -> tuple[list[str | None], list[str]]:
    """What to pass by position, with None for the array, and what to pass by name."""
    if not callable(function):
        raise ArgumentError(f"{label} must be a function, not {type(function).__name__}.")
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # some built-in functions have no signature
        return [None], []
    required = [
        each.name
        for each in parameters
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    others = [name for name in required if name not in extras]
    if len(others) > 1:
        raise ArgumentError(
            f"{label} has the parameter {others[1]!r}. Beside the array, it can be given only "
            f"{' and '.join(extras)}."
        )
    if not others:
        return [None], required
    place = required.index(others[0])
    return [*required[:place], None], required[place + 1 :]


def _like(value: Array, result: Any, label: str) -> Array:
    """The function's `result`, checked against the `value` that it replaces."""
    if not isinstance(result, Array | np.ndarray):
        raise ArgumentError(f"{label} must return an array, not {type(result).__name__}.")
    if result.shape != value.shape:
        raise ArgumentError(
            f"{label} must return the shape that it is given, {value.shape}, not {result.shape}."
        )
    if jnp.issubdtype(value.dtype, jnp.integer) and not jnp.issubdtype(result.dtype, jnp.integer):
        raise ArgumentError(f"{label} must return integers, not {result.dtype}.")
    return jnp.asarray(result).astype(value.dtype)


def _with_values_as_inputs(jaxpr: Jaxpr, constants: Any) -> tuple[Jaxpr, tuple[Any, ...]]:
    """The jaxpr with its constants and literals as its first inputs, and their values."""
    values = dict(zip(jaxpr.constvars, constants, strict=True))

    def variable(atom: Any) -> Var:
        if not isinstance(atom, Literal):
            return atom
        values[new := Var(atom.aval)] = atom.val
        return new

    equations = [each.replace(invars=list(map(variable, each.invars))) for each in jaxpr.eqns]
    results = list(map(variable, jaxpr.outvars))
    inputs = [*values, *jaxpr.invars]
    opened = jaxpr.replace(constvars=[], invars=inputs, eqns=equations, outvars=results)
    return opened, tuple(values.values())


def _structure(jaxpr: Jaxpr) -> Hashable:
    """All that a jaxpr without constants does. Nested jaxprs and callbacks count by identity."""
    made = (variable for each in jaxpr.eqns for variable in each.outvars)
    numbers: dict[Any, int] = {each: i for i, each in enumerate((*jaxpr.invars, *made))}
    equations = tuple(
        (each.primitive, tuple(each.params.items()), tuple(map(numbers.get, each.invars)))
        for each in jaxpr.eqns
    )
    return tuple(each.aval for each in jaxpr.invars), equations, numbers[jaxpr.outvars[0]]
