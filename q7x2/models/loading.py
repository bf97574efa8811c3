"""From a source to a model."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from q7x2.arguments import as_list
from q7x2.errors import ArgumentError
from q7x2.io.checkpoint import open_checkpoint, read_stop_tokens
from q7x2.io.names import in_layer, split_layer
from q7x2.io.paths import StrPath
from q7x2.io.progress import progress_bar
from q7x2.io.tensor import Tensor
from q7x2.models.expected import expected_in_layer, expected_outside_layers, expected_tensors
from q7x2.models.mapping.bindings import Bindings, bind
from q7x2.models.mapping.previewing import check_before_download
from q7x2.models.mixers.flash_attention import attention_verdict
from q7x2.models.model import Model, matching, mesh_of, stacks_of
from q7x2.models.recipes import choose_formats
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.models.weights.assembly import (
    LayerTensors,
    Prepare,
    Progress,
    build_stack,
    preparation,
    unchanged,
)
from q7x2.models.weights.banks import Stack
from q7x2.models.weights.origin import Origin
from q7x2.models.weights.sharding import checked_mesh, platform_of
from q7x2.quants.codec import checked_dtype
from q7x2.quants.kernels.choice import PLATFORMS
from q7x2.quants.kernels.verdicts import Verdict
from q7x2.quants.products.kernels import product_verdict


def load(
    source: StrPath,
    quant: str | None = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    *,
    precision: str = "exact",
    allow_requantize: bool = False,
    progress: bool = False,
    dense: str | Iterable[str] = (),
) -> Model:
    """Load a model. Its weights stay in the source's formats, packed.

    Args:
        source: A GGUF file or any of its shards, a safetensors folder, or a Hub id.
        quant: One of llama-quantize's recipes, such as `Q4_K_M`, to apply on the way.
        dtype: The activations' type: float32 on a CPU and bfloat16 elsewhere by default.
        mesh: Devices to spread the weights over. Its axis `data` splits tokens, `expert` splits
            experts, and any other splits each matrix's rows, and attention's KV heads.
        precision: `"exact"` multiplies the stored weights by unrounded activations. `"fast"` keeps
            a 16-bit cache, and on a CPU rounds activations to 16 bits or fewer.
        allow_requantize: Let `quant` change tensors that are quantized already.
        progress: Show a progress bar on standard error.
        dense: Patterns, as for `Model.tensors`, of matrices to hold as float32 arrays, which
            gradients reach. `quant` leaves them out.

    Returns:
        The model, for `forward`, `step`, `generate` and the other jobs.

    Example:
        ```python
        model = q7x2.load("model-Q4_K_M.gguf")
        model = q7x2.load("HuggingFaceTB/SmolLM2-135M-Instruct", quant="Q8_0")
        ```
    """
    activations, mesh = activation_dtype(dtype), checked_mesh(mesh)
    preparation(precision, mesh)  # a wrong one is refused before any download
    check_before_download(source)
    with open_checkpoint(source) as checkpoint:
        bindings = bind(checkpoint)
        bindings.check_complete()
        spec, tensors = bindings.spec, bindings.tensors
        floats = {name: tensors[name] for name in matching(as_list(dense), tensors)}
        if quant is not None:
            tensors = with_recipe(bindings, quant, allow_requantize, floats)
        stop_tokens = read_stop_tokens(checkpoint)
        model = assemble(spec, tensors, activations, stop_tokens, progress, mesh, precision)
        model = replace(model, _origin=Origin.of(checkpoint.container, spec, quant))
        # One projection of all layers at a time, so that few are in memory twice.
        for own_name in dict.fromkeys(split_layer(name)[1] for name in floats):
            names = [name for name in floats if split_layer(name)[1] == own_name]
            model = model.replace({name: floats[name].floats() for name in names})
        return model


def assemble(
    spec: ModelSpec,
    tensors: Mapping[str, Tensor],
    dtype: str,
    stop_tokens: tuple[int, ...] = (),
    progress: bool = False,
    mesh: Mesh | None = None,
    precision: str = "exact",
) -> Model:
    """A model from tensors under their GGUF names. Layers that are alike form one stack."""
    alike: dict[tuple[LayerSpec, tuple[str, ...]], dict[int, LayerTensors]] = {}
    for number, layer in enumerate(spec.layers):
        own = layer_tensors(tensors, layer, number)
        alike.setdefault((layer, tuple(own)), {})[number] = own
    total = sum(math.prod(each.shape) for each in expected_tensors(spec).values() if each.is_matrix)
    prepare = preparation(precision, mesh)
    with progress_bar("Loading", total, "weights", progress) as bar:
        outer, stacks = outer_stack(spec, tensors, bar.update, mesh, prepare), []
        for (layer, _), by_number in alike.items():
            members, numbers = list(by_number.values()), tuple(by_number)
            stacks.append(
                build_stack(members, expected_in_layer(layer), numbers, bar.update, mesh, prepare)
            )
    model = Model(outer, tuple(stacks), spec, dtype, stop_tokens, precision)
    kernel_verdicts(model)  # any trials run now, while the device is idle
    return model


def kernel_verdicts(model: Model) -> dict[str, Verdict]:
    """Whether attention, and the product of each format, run as kernels. A CPU has none."""
    if (platform := platform_of(mesh_of(model))) not in PLATFORMS:
        return {}
    weights = (w for stack in stacks_of(model) for bank in stack.banks for w in bank.variants)
    verdicts = {w.format: product_verdict(platform, w, model.dtype) for w in weights}
    if model.spec.attentions:
        verdicts["attention"] = attention_verdict(platform, model.dtype)
    return verdicts


def outer_stack(
    spec: ModelSpec,
    tensors: Mapping[str, Tensor],
    progress: Progress = lambda done: None,
    mesh: Mesh | None = None,
    prepare: Prepare = unchanged,
) -> Stack:
    """Read the tensors that lie outside the layers, such as the embedding and the head."""
    expected = expected_outside_layers(spec)
    present = {name: tensors[name] for name in sorted(expected) if name in tensors}
    return build_stack([present], expected, (), progress, mesh, prepare)


def layer_tensors(tensors: Mapping[str, Tensor], spec: LayerSpec, number: int) -> LayerTensors:
    """One layer's part of a model's tensors, without the layer's prefix."""
    names = {name: in_layer(number, name) for name in expected_in_layer(spec)}
    return {name: tensors[full] for name, full in names.items() if full in tensors}


def activation_dtype(dtype: DTypeLike | None) -> str:
    if dtype is None:
        return "float32" if jax.default_backend() == "cpu" else "bfloat16"
    found = checked_dtype(dtype)
    if found not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise ArgumentError(f"Activations are float32, bfloat16 or float16, not {found}.")
    return found.name


def with_recipe(
    bindings: Bindings, recipe: str, allow_requantize: bool, spared: Container[str] = ()
) -> dict[str, Tensor]:
    """The tensors in the recipe's formats, but for the `spared`. Each is quantized when read."""
    tensors = dict(bindings.tensors)
    for name, choice in choose_formats(bindings.tensors, bindings.metadata, recipe).items():
        if choice.quantizable and name not in spared:
            tensors[name].check_requantizing(choice.format, name, allow_requantize)
            tensors[name] = tensors[name].encoded(choice.format, name)
    return tensors
