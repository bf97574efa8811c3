"""Taps and edits: returning values from inside a forward pass, and replacing them."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, wraps
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct, lax
from jax.tree import static

from q7x2.closures import Closure, traced
from q7x2.errors import ArgumentError
from q7x2.io.names import in_layer, layer_of, split_layer

EditFunctions = Mapping[str, Callable[..., Any]]  # by a pattern of taps
Taps = OrderedDict[str, Any]  # jit keeps the order of this type, whereas it sorts a dict's keys


class Site(NamedTuple):
    """A tapped value with what is needed to summarize it. `tap` passes one to its `reduce`.

    Attributes:
        value: `[B, T, ...]`. At an expert's projection it is `[B, T, k, K]` for the `k` chosen
            experts, or `[B, T, 1, K]` for an input that they share.
        mask: `[B, T]`, true at real tokens and false at padding.
        experts: At an expert's projection, each token's choices `[B, T, k]`; otherwise None.
        expert_count: How many experts there are to choose from, or 0.

    Example:
        ```python
        def total(site: q7x2.Site):
            return jnp.where(site.mask[..., None], site.value, 0).sum((0, 1))

        logits, totals = q7x2.tap(q7x2.forward, "blk.*.output", reduce=total)(model, tokens)
        ```
    """

    value: Array
    mask: Array
    experts: Array | None = None
    expert_count: int = 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Edit:
    """A function that replaces one kind of tapped value.

    The layers of a stack share one trace, so an edit is traced into all of them, and `layers` says
    in which it applies. Moving an edit to another layer therefore compiles nothing.
    """

    function: Closure
    layers: Array | np.ndarray | None  # bool [layers], or None for a tap outside the layers
    name: str = static()  # the tap's, without the layer's prefix
    shape: tuple[int, ...] = static()  # a tap may have another shape in other layers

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
            """A `cond` would sync an accelerator with the host, so it edits in every layer."""
            # A result that is thrown away must not put NaN into a gradient.
            inputs = jax.tree.map(lambda x: _frozen_unless(is_here, x), (self.function, value))
            return jnp.where(is_here, edited(*inputs), value)

        return lax.platform_dependent(cpu=branching, default=selecting)


def _frozen_unless(is_used: Array, x: Any) -> Any:
    if not jnp.issubdtype(jax.typeof(x).dtype, jnp.floating):
        return x
    return jnp.where(is_used, x, lax.stop_gradient(x))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Request:
    """Which values to keep from a pass, and which to replace.

    It is a pytree. Without edits it has no leaves and is hashable, so it can be static too.
    """

    patterns: tuple[str, ...] = static(default=())  # the names to keep, as for `tap`
    reduce: Callable[[Site], Any] | None = static(default=None)  # gives what to keep of each site
    # `intercept(scope, name, input, output, experts)` replaces the output of every projection, and
    # of every embedding, whose input is token ids.
    intercept: Callable[..., Array] | None = static(default=None)
    edits: tuple[Edit, ...] = ()  # applied in order, before a value is kept
    starts: Array | None = None  # for the edits, [B]: each row's first position, if it is not 0
    is_survey: bool = static(default=False)  # patterns that match nothing are no error

    def wants(self, name: str) -> bool:
        return any(_matches(pattern, name) for pattern in self.patterns)

    def keep(self, site: Site) -> Any:
        return site.value if self.reduce is None else self.reduce(site)

    def starting_at(self, starts: Callable[[], Array]) -> "Request":
        """The request for tokens from the positions `starts()` on, which only edits ask for."""
        return replace(self, starts=starts()) if self.edits else self

    def check_found(self, names: list[str]) -> None:
        for pattern in () if self.is_survey else self.patterns:
            _matching(pattern, names)


# Some projections have a dot in their GGUF names, such as `shortconv.in_proj`. That counts as one
# field, so that `blk.*.*.input` finds every projection.
_FIELD = r"(?:(?:shortconv|indexer|nextn)\.)?[^.]*"
# Its size is quadratic in the length, so no `*` stands for this last field.
_ON_REQUEST = ".probabilities"


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """`*` stands for part of one dotted field, or at the end for all that follows."""
    body = re.escape(pattern.removesuffix("*")).replace(r"\*", _FIELD)
    return re.compile(body + ".*" * pattern.endswith("*"))


def _matches(pattern: str, name: str) -> bool:
    if name.endswith(_ON_REQUEST) and not pattern.endswith(_ON_REQUEST):
        return False
    return bool(_compiled(pattern).fullmatch(name))


def _matching(pattern: str, names: Iterable[str]) -> list[str]:
    if found := [name for name in names if _matches(pattern, name)]:
        return found
    raise ArgumentError(
        f"No tap matches {pattern!r}. Names look like 'blk.3.ffn_down.input' and "
        "'blk.3.output'; the pattern '*' lists them."
    )


def _whole(site: Site) -> Array:
    return site.value


def checked_edit(edit: Any) -> dict[str, Callable[..., Any]]:
    """The argument `edit` of `tap` or `generate`, which may be None."""
    if edit is None:
        return {}
    if not isinstance(edit, Mapping) or not all(isinstance(pattern, str) for pattern in edit):
        raise ArgumentError("edit must map name patterns to functions: {'blk.3.output': function}.")
    return dict(edit)


def with_edits(
    request: Request, functions: EditFunctions, taps_of: Callable[[Request], Taps]
) -> Request:
    """The request with these edits. `taps_of` runs the pass, and is only traced, for its shapes."""
    if not functions:
        return request
    # One survey serves any edits, so that JAX traces it once.
    has_large = any(pattern.endswith(_ON_REQUEST) for pattern in functions)
    patterns = ("*", in_layer("*", f"*{_ON_REQUEST}")) if has_large else ("*",)
    sites = jax.eval_shape(lambda: taps_of(Request(patterns, _whole, is_survey=True)))
    edits = (_traced_edits(function, pattern, sites) for pattern, function in functions.items())
    return replace(request, edits=tuple(chain.from_iterable(edits)))


def _traced_edits(function: Callable[..., Any], pattern: str, sites: Taps) -> Iterator[Edit]:
    """The edits that apply `function` where `pattern` matches. `sites` has every tap's shape."""
    layer_count = 1 + max(layer_of(name) or 0 for name in sites)
    alike: dict[tuple[str, tuple[int, ...], bool], list[str]] = {}
    for name in _matching(pattern, sites):
        layer, own_name = split_layer(name)
        alike.setdefault((own_name, sites[name].shape, layer is None), []).append(name)

    for (own_name, shape, is_outside), members in alike.items():
        extras, layers = {"positions": ShapeDtypeStruct(shape[:2], jnp.int32)}, None
        if not is_outside:
            extras["layer"] = ShapeDtypeStruct((), jnp.int32)
            layers = np.isin(np.arange(layer_count), [layer_of(name) or 0 for name in members])
        value = ShapeDtypeStruct(shape, sites[members[0]].dtype)
        place = repr(pattern) if pattern == members[0] else f"{pattern!r} at {members[0]}"
        yield Edit(traced(function, value, extras, f"The edit of {place}"), layers, own_name, shape)


Function = TypeVar("Function", bound=Callable[..., Any])
_TAPPED: dict[Callable[..., Any], Callable[..., Any]] = {}
_EDITABLE: set[Callable[..., Any]] = set()


def tappable(function: Callable[..., tuple[Any, dict[str, Any]]]) -> Callable[[Any], Any]:
    """A decorator that lets `tap` take the decorated function.

    `function` is its counterpart that takes a `Request` first, and returns `(result, taps)`.
    """

    def register(plain: Any) -> Any:
        _TAPPED[plain] = function
        return plain

    return register


def editable(function: Function) -> Function:
    """A decorator that lets `tap` pass edits to a function which has `edit=` and gives no taps."""
    _EDITABLE.add(function)
    return function


def tap(
    function: Callable[..., Any],
    *patterns: str,
    reduce: Callable[[Site], Any] | None = None,
    edit: EditFunctions | None = None,
) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """Make a forward pass return values from inside it, or replace them.

    Projections offer `NAME.input` and `NAME.output` under their GGUF names, such as
    `blk.3.ffn_down.input`, and layers offer `blk.N.output`. The pattern `*` gives them all, other
    than `blk.N.attention.probabilities`, which must be spelled out.

    Args:
        function: `forward`, `step`, `run_layer` or `embed_image` itself. Apply `jax.jit` to the
            result of `tap`. `generate`, `stream` and `score` take edits, but give no taps.
        *patterns: The names to return. A `*` stands for any text within one dotted part or, at
            the end, for all that follows.
        reduce: Applied to each matching `Site` inside the graph, to return less than its value.
        edit: For each pattern, a JAX function from the value to one of the same shape, which the
            pass goes on with. Gradients reach what it closes over. If it has a parameter `layer`
            or `positions`, it gets the layer's number, or each token's position `[B, T]`.

    Returns:
        A function with the same arguments that returns `(result, taps)`. `taps` maps each matching
        name to its value `[B, T, ...]` after any edit, in the order of computation.

    Example:
        ```python
        logits, taps = q7x2.tap(q7x2.forward, "blk.*.output")(model, tokens)
        direction = taps["blk.3.output"][0, -1]  # [width]

        steered = q7x2.tap(q7x2.forward, edit={"blk.3.output": lambda x: x + direction})
        logits, _ = steered(model, tokens)
        ```
    """
    functions = checked_edit(edit)
    if function in _EDITABLE:
        if patterns or reduce:
            raise ArgumentError(
                f"{function.__name__} takes edits, but gives no taps. Tap forward or step instead."
            )
        return wraps(function)(lambda *a, **named: (function(*a, edit=functions, **named), {}))
    if function not in _TAPPED:
        raise ArgumentError(
            "tap takes q7x2.forward, step, run_layer or embed_image itself; jit the result."
        )
    if (not patterns and edit is None) or not all(isinstance(each, str) for each in patterns):
        raise ArgumentError("tap needs one or more name patterns, such as 'blk.*.output', or edit.")
    tapped, request = _TAPPED[function], Request(patterns, reduce)

    @wraps(function)
    def with_taps(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        edited = with_edits(request, functions, lambda survey: tapped(survey, *args, **kwargs)[1])
        return tapped(edited, *args, **kwargs)

    return with_taps
