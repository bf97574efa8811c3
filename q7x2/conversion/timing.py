"""Estimating how long each stage of a conversion takes on this machine.

Work is counted in the floating-point operations of matrix products, whose rate is measured here in
a moment. Other work counts as the operations that take as long. Those figures come from profiles on
a CPU, and `benchmarks/needs.py` compares the estimates with runs.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from q7x2 import xla
from q7x2.calibration.correction import CORRECTING, corrected_matrices, layers_run
from q7x2.calibration.rounding import QUANTIZING
from q7x2.calibration.sensitivity import FACTORING, TRIAL_MATRICES, TRYING
from q7x2.calibration.sinks import FINDING, PROBED_TOKENS
from q7x2.calibration.survey import BACKWARD, FORWARD, has_row_feedback
from q7x2.conversion.calibrate import REBALANCING, may_lose_sinks
from q7x2.conversion.formats import candidates
from q7x2.conversion.inputs import Inputs
from q7x2.conversion.sample import SampleText, gradient_chunks, held_out_chunks
from q7x2.conversion.write import Conversion
from q7x2.inference.streaming import product_dtype
from q7x2.io.names import EXPERTS_SUFFIX, in_layer
from q7x2.io.sources import is_mmproj
from q7x2.models.expected import matrices_by_input
from q7x2.models.spec import ModelSpec
from q7x2.quants.products.floats import matmul
from q7x2.quants.products.int8 import int8_product, to_int8
from q7x2.quants.quantizers.catalog import QUANTIZERS
from q7x2.quants.quantizers.feedback import PANEL_ROWS, TILE_ROWS
from q7x2.quants.quantizers.lattice import Lattice

# The stages that jobs with the same model and text share.
SHARED = ("Loading", "Sampling", FORWARD, BACKWARD, FACTORING, REBALANCING, TRYING)
_ON_ONE_DEVICE = ("Loading", "Sampling", FINDING, "Converting")

# Operations for each weight: to read it, to round it by a rule or a search, and for feedback.
_READ, _RULE, _SEARCH, _LATTICE, _FEEDBACK, _SCALES = 500, 1300, 5000, 20_000, 7000, 2500
# For each token and each channel of the stream: what a layer does besides its products.
_FORWARD, _BACKWARD = 14_000, 43_000
_ROUTED = 2.0  # experts take this many times as long as one matrix, as their tokens are gathered
_DECODING = 2.0  # a sampled token, over one in a chunk
_PER_LOGIT = 5000  # to draw a target, and to differentiate the softmax
_TRIAL = 1.2e9  # one format on one tensor
_COMPILING = 2.5  # seconds for one program
# Guesses for an accelerator: the seconds for a column of feedback, and its host's rate.
_STEP, _HOST_RATE = 30e-6, 2e11


class Work(NamedTuple):
    """Operations in float32, at two lower precisions and on the host, and seconds of waiting."""

    exact: float = 0.0
    fast: float = 0.0
    host: float = 0.0
    waiting: float = 0.0
    rough: float = 0.0

    def seconds(self, devices: int) -> float:
        exact, fast = _rate("float32"), _rate(product_dtype("float32", "fast"))
        computing = self.exact / exact + self.fast / fast
        if jax.default_backend() == "cpu":  # whose devices share the same cores
            computing += self.rough / (_rate("int8") if devices == 1 else fast)
            return self.waiting + computing + self.host / exact
        return self.waiting + (computing + self.rough / fast) / devices + self.host / _HOST_RATE


class _Input(NamedTuple):
    """The matrices of a layer that share an input, and so a Hessian."""

    names: list[str]
    matrices: int  # of experts or heads
    rows: int
    columns: int
    visits: float  # the matrices that a token passes, times what that costs over a dense one


def stage_seconds(inputs: Inputs, planned: Conversion, mesh: Mesh | None) -> dict[str, float]:
    """By the labels of the stages' progress bars, in their order."""
    return {
        label: work.seconds(1 if mesh is None or label in _ON_ONE_DEVICE else mesh.size)
        for label, work in _stages(inputs, planned)
    }


def _stages(inputs: Inputs, planned: Conversion) -> Iterator[tuple[str, Work]]:
    options, source, formats = inputs.options, inputs.source, planned.formats
    weights = {name: math.prod(shape) for name, shape in planned.shapes.items()}
    reading = _READ * sum(weights.values())
    runs = (options.is_calibrated or options.size) and not is_mmproj(source.container)
    groups = list(_inputs(source.spec)) if runs else []
    if runs:
        text = SampleText(source, options)
        yield from _measuring(inputs, text, groups, sum(weights.values()))
    if (runs or inputs.imatrix is not None) and may_lose_sinks(source):
        layers = _forward(source.spec, list(_inputs(source.spec))) / 2
        yield FINDING, Work(0, PROBED_TOKENS * layers, reading / 2, _COMPILING)
    with_feedback = {name for each in groups for name in each.names if options.is_calibrated}
    if with_feedback:
        yield QUANTIZING, _rounding(groups, formats, is_guess=options.size is not None)
        if corrected := corrected_matrices(source.spec, formats):
            yield CORRECTING, _correcting(source.spec, groups, corrected, text.count * text.ctx)
    sources, is_informed = inputs.contents.tensors, inputs.imatrix is not None
    plain: Counter[str] = Counter()
    for name, format in formats.items():
        is_kept = name in with_feedback or (name in sources and sources[name].format == format)
        plain["" if is_kept else format] += weights[name]
    costs = {format: _plain_cost(format, is_informed) for format in plain}
    searches = sum(cost >= _SEARCH for cost in costs.values())
    yield (
        "Converting",
        Work(sum(costs[x] * plain[x] for x in plain), 0, reading, _COMPILING * searches + 1),
    )
    if with_feedback:
        tokens, spec = held_out_chunks(text.count) * text.ctx, source.spec
        passes = 2 * tokens * (_forward(spec, groups) + 2 * spec.vocab_size * spec.width)
        yield "Scoring", Work(passes, 0, 4 * reading, 3 * _COMPILING)


def _measuring(
    inputs: Inputs, text: SampleText, groups: list[_Input], weights: int
) -> Iterator[tuple[str, Work]]:
    options, spec = inputs.options, inputs.source.spec
    forward, head = _forward(spec, groups), 2 * spec.vocab_size * spec.width
    dense = sum(2 * each.rows * each.columns for each in groups if each.matrices == 1)
    if own := text.least_own * text.ctx:
        yield "Loading", Work(_RULE * weights, 0, 3 * _READ * weights, _COMPILING)
        others = _DECODING * own * (forward - dense)
        yield "Sampling", Work(0, others, 0, 3 * _COMPILING, _DECODING * own * (dense + head))
    tokens, back = text.count * text.ctx, gradient_chunks(text.count) * text.ctx
    hessians = groups if options.is_calibrated else []
    summing = sum(each.visits * each.columns * (each.columns + 1000) for each in hessians)
    programs = 2 + len({each.columns for each in hessians})
    yield (
        FORWARD,
        Work(
            0,
            tokens * (forward - dense),
            2 * _READ * weights,
            programs * _COMPILING,
            tokens * (summing + dense),
        ),
    )

    products = sum(2 * each.visits * each.rows * each.columns for each in groups)
    layers = 2 * products + _BACKWARD * spec.width * len(spec.layers)
    layers += forward * any(layer.routed for layer in spec.layers)  # the experts' sums come first
    sums = sum(each.visits * (3 * PANEL_ROWS * each.rows + 700 * each.columns) for each in groups)
    summing = back * (sums + _PER_LOGIT * spec.vocab_size)
    yield BACKWARD, Work(summing, back * (layers + 3 * head), 2 * _READ * weights, 6 * _COMPILING)
    if hessians and (options.size or options.rebalance):
        factors = (min(each.matrices, TRIAL_MATRICES) * _factoring(each.columns) for each in groups)
        yield FACTORING, Work(0.7 * sum(factors), 0, _READ * weights, programs * _COMPILING)
    if options.rebalance:
        yield REBALANCING, Work(host=_SCALES * weights)
    if options.size:
        tried = [candidates(each.columns) for each in groups for _ in each.names]
        compiling = _COMPILING * len({format for each in tried for format in each})
        yield TRYING, Work(_TRIAL * sum(map(len, tried)), 0, 2 * _READ * weights, compiling)


def _rounding(groups: list[_Input], formats: Mapping[str, str], is_guess: bool) -> Work:
    operations, steps, programs = 0.0, 0.0, set()
    for each in groups:
        operations += each.matrices * _factoring(each.columns)
        for name in (name for name in each.names if formats[name] in QUANTIZERS):
            cost = min(_plain_cost(formats[name], True), 0.7 * _LATTICE) + _FEEDBACK
            cost += 2.5 * (each.columns + PANEL_ROWS * (each.matrices == 1))
            operations += cost * each.matrices * each.rows * each.columns / len(each.names)
            by_rows = each.matrices == 1 and has_row_feedback(name, (each.rows, each.columns))
            steps += each.columns * (PANEL_ROWS // TILE_ROWS if by_rows else each.matrices)
            programs.add((formats[name], each.columns, by_rows))
    count = 4 * len({key[1:] for key in programs}) if is_guess else len(programs)
    stepping = 0 if jax.default_backend() == "cpu" else _STEP * steps
    weights = sum(each.matrices * each.rows * each.columns for each in groups)
    return Work(operations, 0, 4 * _READ * weights, _COMPILING * (count + 2) + stepping)


def _correcting(spec: ModelSpec, groups: list[_Input], names: list[str], tokens: int) -> Work:
    """Besides the rounding. Two models pass through the layers that have those matrices."""
    share = layers_run(names) / len(spec.layers)
    own = [each for each in groups if each.names[0] in names]
    weights = share * sum(each.rows * each.columns for each in groups)
    others = 2 * tokens * share * _forward(spec, groups) - 4 * tokens * weights
    summing = sum((x.rows + x.columns) * (x.rows + x.columns + 3000) for x in own)
    solving = sum(_factoring(x.columns) + 4 * x.rows * x.columns**2 for x in own)
    rough = tokens * (5 * weights + summing)
    return Work(solving, others, 8 * _READ * weights, 6 * _COMPILING, rough)


def _inputs(spec: ModelSpec) -> Iterator[_Input]:
    for number, layer in enumerate(spec.layers):
        for shapes in matrices_by_input(layer):
            first, (*leading, _, columns) = next(iter(shapes.items()))
            visits: float = (count := math.prod(leading))
            if layer.routed and EXPERTS_SUFFIX in first:
                visits = _ROUTED * layer.routed.chosen
            names, rows = (
                [in_layer(number, name) for name in shapes],
                sum(x[-2] for x in shapes.values()),
            )
            yield _Input(names, count, rows, columns, visits)


def _forward(spec: ModelSpec, groups: list[_Input]) -> float:
    """For a token, through the layers."""
    products = sum(2 * each.visits * each.rows * each.columns for each in groups)
    return products + _FORWARD * spec.width * len(spec.layers)


def _factoring(columns: int) -> float:
    return columns**2 * (columns + 3000)


def _plain_cost(format: str, is_informed: bool) -> float:
    if (quantizer := QUANTIZERS.get(format)) is None:
        return 0
    if (quantizer.informed if is_informed else quantizer.plain) is None:
        return _RULE
    return _LATTICE if isinstance(quantizer.search, Lattice) else _SEARCH


@cache
def _rate(dtype: str) -> float:
    """Operations a second in products on the default device, with all its cores."""
    size = 1024 if jax.default_backend() == "cpu" else 8192
    x = jnp.ones((size, size), "float32" if dtype == "int8" else dtype)
    product, matrix = (int8_product, to_int8(x)) if dtype == "int8" else (matmul, x)
    multiply = partial(xla.repeatable_jit()(product), x, matrix)
    multiply().block_until_ready()
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < 0.3:
        multiply().block_until_ready()
        count += 1
    return 2 * size**3 * count / seconds
