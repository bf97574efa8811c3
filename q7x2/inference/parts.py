"""Each matrix's inputs and output gradients, as the runner gives them to calibration.

A pass is an iterator of `Part`s, and each of those has an iterator of `Rows`. The work is done as
they are read, so statistics of any size can be summed on the device:

    for part in runner.advancing(weights):
        for rows in part.batches:
            for names, x in rows.inputs.items():
                totals[part.expert, names] += x.T @ x
"""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from q7x2.models.taps import Request, Site, Taps

Names = tuple[str, ...]  # projections that read the same input, such as `attn_q` and `attn_k`
Activations = OrderedDict[Names, Any]  # in the order of computation

# In a forward pass, a layer's first part has one more input under this name: that of its experts,
# weighted so that its `x.T @ x` is the sum of theirs, each weighted by its `shares`, over the
# number that a token chooses.
ALL_EXPERTS = ("experts",)


class Rows(NamedTuple):
    """One batch of tokens at some matrices. Rows of padding are zeros.

    Attributes:
        inputs: `[rows, K]`. Where each head has a matrix, the heads lie side by side. An
            embedding's input is token ids, `[rows]`, and that of resident experts is a `Site`.
        tokens: How many of the rows are real.
        shares: At an expert, the weight with which each row's output is mixed in, `[rows]`.
        gradients: In a backward pass, those at each matrix's output, `[rows, N]`.
    """

    inputs: Activations
    tokens: int
    shares: ArrayLike | None = None
    gradients: Mapping[str, Array] = {}


class Part(NamedTuple):
    """Matrices that are in memory together: a layer without its experts, an expert, or a tile.

    Attributes:
        prefix: A projection's tensor is `f"{prefix}{name}.weight"`, unless it is a tied `output`.
        tokens: How many tokens reach it. An expert may get none.
        batches: Can be read once.
        expert: The expert's number, if this is one.
        tile: The rows of the head, if this is a tile of it.
    """

    prefix: str
    tokens: int
    batches: Iterator[Rows]
    expert: int | None = None
    tile: slice | None = None


def finish(iterator: Iterable[object]) -> None:
    """Do whatever work is left in an iterator."""
    deque(iterator, maxlen=0)


def _whole_site(site: Site) -> Site:
    return site


WATCHING = Request(("*.input", "experts.*", "mixer.residual"), _whole_site)


def inputs_of(taps: Taps) -> Activations:
    """The projections' inputs among taps that are `Site`s. Call it in the trace that made them."""
    sharing: dict[int, tuple[Site, Names]] = {}
    for name, site in taps.items():
        if name.endswith(".input"):
            _, names = sharing.get(id(site.value), (site, ()))
            sharing[id(site.value)] = site, (*names, name.removesuffix(".input"))
    return OrderedDict(
        (names, real_rows(site) if site.experts is None else site)
        for site, names in sharing.values()
    )


def real_rows(site: Site) -> Array:
    """A site's values as float32 `[B * T, ...]`, with zeros for padding."""
    rows = site.value.reshape(site.mask.size, -1).astype(jnp.float32)
    return jnp.where(site.mask.reshape(-1, 1), rows, 0)


def pulled_back(
    run: Callable[..., tuple[Any, Taps]], primals: tuple, gradient_of: Callable[[Any], Any]
) -> tuple[Activations, dict[str, Array], list[Any]]:
    """Differentiate `run(request, *primals)`, which gives a result and taps. For use in `jit`.

    `gradient_of(result)` is the gradient at the result. Returns the projections' inputs, the
    gradients at their outputs, and those at the `primals`. A gradient is found at an output by
    adding zeros to it, and differentiating with respect to them.
    """

    def probed(zeros: Mapping[str, Array], *primals: Any) -> tuple[Any, Any]:
        outputs = {}

        def add_zeros(scope: Any, name: str, x: Array, y: Array, experts: Any) -> Array:
            outputs[name] = y
            return y + zeros[name] if zeros else y

        result, taps = run(replace(WATCHING, intercept=add_zeros), *primals)
        return result, (inputs_of(taps), outputs)

    _, (_, outputs) = jax.eval_shape(probed, {}, *primals)
    zeros = {name: jnp.zeros(y.shape, y.dtype) for name, y in outputs.items()}
    result, pull_back, (inputs, _) = jax.vjp(probed, zeros, *primals, has_aux=True)
    at_outputs, *at_primals = pull_back(gradient_of(result))
    by_row = {name: g.reshape(g.shape[0] * g.shape[1], -1) for name, g in at_outputs.items()}
    return inputs, by_row, at_primals
