"""Correcting a rounded model toward the float one, a layer at a time.

At 2 and 3 bits, the residual stream drifts far from the float model's. Some of that drift can be
predicted from what a feed-forward's last matrix reads, so the matrix is changed to cancel it, by
least squares, before it is rounded. Both models run for this, so each file needs its own pass.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice

import jax.numpy as jnp
import numpy as np
from jax import Array

from q7x2 import xla
from q7x2.calibration.hessians import SHRINKAGE, HessianSum
from q7x2.calibration.sinks import SinkInputs, guarded
from q7x2.calibration.survey import INPUT_CAP, INPUT_RIDGE, ridge_for
from q7x2.inference.batches import Batch, TokenValues
from q7x2.inference.parts import Rows, finish
from q7x2.inference.runner import Runner
from q7x2.inference.streaming import LayerWeights, StreamedModel
from q7x2.io.names import in_layer, layer_of, scale_name
from q7x2.io.progress import progress_bar
from q7x2.io.tensor import Tensor
from q7x2.models.expected import device_tensors
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.models.weights.banks import Bank
from q7x2.quants.formats.table import BLOCKS, byte_count
from q7x2.quants.quantizers.hessian import PANEL, solved

CORRECTING = "Correcting"  # the progress bar's label
MOST_BITS = 4.0  # for each weight in the layers; with more, there is too little drift to repay it
DEPTH = 0.25  # the share of the layers that are corrected; later drift is hard to predict
SHARE = 0.75  # of the least-squares change is made, as the rest is mostly the sample's noise
_LAST = "ffn_down"

# Rounds the named matrix from these floats, for a Hessian, and gives the result.
Round = Callable[[str, np.ndarray, Array], Tensor]


def corrected_matrices(spec: ModelSpec, formats: Mapping[str, str]) -> list[str]:
    """Those that are corrected in a file whose tensors have these `formats`."""
    shapes = {
        name: tensor.shape
        for name, tensor in device_tensors(spec).items()
        if tensor.is_matrix and layer_of(name) is not None and name in formats
    }
    bits = 8 * sum(byte_count(name, formats[name], shape) for name, shape in shapes.items())
    is_routed = any(layer.routed for layer in spec.layers)
    if is_routed or bits >= MOST_BITS * sum(map(math.prod, shapes.values())):
        return []
    first = spec.layers[: math.ceil(DEPTH * len(spec.layers))]
    names = (_name(number) for number, layer in enumerate(first) if _adds_last(layer))
    packed = (name for name in names if formats.get(name) in BLOCKS)
    return [name for name in packed if scale_name(name) not in formats]


def layers_run(names: Collection[str]) -> int:
    """How many layers both models must pass, to correct these matrices."""
    return 1 + max(layer_of(name) or 0 for name in names)


def _adds_last(layer: LayerSpec) -> bool:
    """Whether the layer ends by adding a dense feed-forward's output to the stream."""
    follows = layer.post_norms or layer.norms_after or layer.side_width or layer.output_scale
    return layer.dense is not None and not (follows or layer.streams or layer.dense.width % PANEL)


def _name(number: int) -> str:
    return in_layer(number, f"{_LAST}.weight")


def correct(
    model: StreamedModel,
    rounded: Mapping[str, Tensor],
    names: Collection[str],
    batches: Sequence[Batch],
    guards: SinkInputs,
    round_matrix: Round,
    *,
    progress: bool = False,
) -> None:
    """Correct and round the matrices `names`, but for any that are among the file's `rounded` ones.

    A layer runs with that matrix in floats. The effect of its change and rounding is added after.
    """
    others = {name: tensor for name, tensor in rounded.items() if name not in names}
    drifting = replace(model, tensors={**model.tensors, **others})
    exact, own = Runner(model, batches), Runner(drifting, batches)

    def advance_correcting(weights: LayerWeights, name: str) -> None:
        inputs, scale = own.new_values(), weights.spec.residual_scale
        given = _kept(next(own.advancing(weights)).batches, batches, inputs)
        if (done := rounded.get(name)) is None:
            hessian, cross = _statistics(given, exact, own)
            hessian = guarded(hessian, guards.get(name, {}).get(0))
            matrix = np.asarray(solved(hessian, cross, np.float32(SHRINKAGE))).T * (SHARE / scale)
            matrix += model.tensors[name].floats()
            del cross
            done = round_matrix(name, matrix, hessian)
        finish(given)
        change = done.floats() - model.tensors[name].floats().astype(np.float32)
        bank = model.bank(_LAST, change * np.float32(scale))
        for number in range(len(batches)):
            own.states.add(number, _product(bank, inputs[number]))

    with progress_bar(CORRECTING, count := layers_run(names), "layers", progress) as bar:
        for weights in islice(drifting.layers(), count):
            exact.advance(model.layer(weights.number))
            if (name := _name(weights.number)) in names:
                advance_correcting(weights, name)
            else:
                own.advance(weights)
            bar.update()


def _kept(rows: Iterator[Rows], batches: Sequence[Batch], inputs: TokenValues) -> Iterator[Array]:
    """Each batch's inputs to the matrix, which are also stored in `inputs`."""
    for number, (each, batch) in enumerate(zip(rows, batches, strict=True)):
        x = each.inputs[_LAST,]
        inputs[number] = np.asarray(x).astype(jnp.bfloat16).reshape(*batch.ids.shape, -1)
        yield x


def _statistics(inputs: Iterator[Array], exact: Runner, own: Runner) -> tuple[Array, Array]:
    """The Hessian of the `inputs` `x`, and `x.T @ drift`.

    Both are parts of one sum, over inputs and drifts side by side. These are made alike in size,
    so that its cap limits a token whose input or whose drift is huge.
    """

    def pairs() -> Iterator[tuple[Array, np.ndarray, Batch]]:
        for number, (x, batch) in enumerate(zip(inputs, own.batches, strict=True)):
            drift = exact.states.view(number) - own.states.view(number)
            yield x, np.where(batch.mask[..., None], drift, 0).reshape(len(x), -1), batch

    x, drift, batch = first = next(rest := pairs())
    size, drifted = (np.median(np.linalg.norm(v, axis=1)[batch.mask.ravel()]) for v in (x, drift))
    gain, columns = np.float32(size / drifted if size and drifted else 1), x.shape[1]
    total = HessianSum(1, columns + drift.shape[1], INPUT_CAP)
    for x, drift, batch in chain([first], rest):
        total.add(_side_by_side(x, drift, gain), batch.tokens)
    ridge = np.float32(ridge_for(INPUT_RIDGE, columns, total.tokens))
    return _apart(columns, total.packed(0).whole(0), ridge, gain)


@xla.repeatable_jit()
def _side_by_side(x: Array, drift: Array, gain: Array) -> Array:
    return jnp.hstack([x, gain * drift])


@xla.repeatable_jit(0)
def _apart(columns: int, joint: Array, ridge: Array, gain: Array) -> tuple[Array, Array]:
    hessian = joint[:columns, :columns]
    power = jnp.diagonal(hessian) + ridge * jnp.median(jnp.diagonal(hessian))
    return jnp.fill_diagonal(hessian, power, inplace=False), joint[:columns, columns:] / gain


@xla.repeatable_jit()
def _product(bank: Bank, x: Array) -> Array:
    ((_, span),) = bank.spans()
    y = bank.multiply(0, x.reshape(-1, x.shape[-1]).astype(jnp.float32))[:, span]
    return y.reshape(*x.shape[:-1], -1)
