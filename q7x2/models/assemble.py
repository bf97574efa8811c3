"""Assembling a `Model` from tensors under their GGUF names."""

import math
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from q7x2.errors import ArgumentError
from q7x2.io.names import NGRAM_TABLE, in_layer
from q7x2.io.progress import progress_bar
from q7x2.io.tensor import Tensor
from q7x2.models.expected import device_tensors, expected_in_layer, expected_outside_layers
from q7x2.models.mixers.flash_attention import attention_verdict
from q7x2.models.model import Model, mesh_of, stacks_of
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.models.weights.assembly import LayerTensors, build_stack, preparation
from q7x2.models.weights.banks import Stack
from q7x2.models.weights.host_table import HostTable
from q7x2.models.weights.sharding import checked_mesh, platform_of
from q7x2.quants.codec import checked_dtype
from q7x2.quants.kernels.choice import PLATFORMS
from q7x2.quants.kernels.verdicts import Verdict
from q7x2.quants.products.dense import product_verdict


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
    prepare, expected, stacks = preparation(precision, mesh), expected_outside_layers(spec), []
    with progress_bar("Loading", weight_count(spec), "weights", progress) as bar:
        outer = build_stack([outer_tensors(spec, tensors)], expected, (), bar.update, mesh, prepare)
        for layer, by_number in alike_layers(spec, tensors):
            members, numbers = list(by_number.values()), tuple(by_number)
            stacks.append(
                build_stack(members, expected_in_layer(layer), numbers, bar.update, mesh, prepare)
            )
    outer = with_host_table(outer, spec, tensors)
    model = Model(outer, tuple(stacks), spec, dtype, stop_tokens, precision)
    kernel_verdicts(model)  # any trials run now, while the device is idle
    return model


def kernel_verdicts(model: Model) -> dict[str, Verdict]:
    """Whether attention, and the product of each format, run as kernels. A CPU has none."""
    if (platform := platform_of(mesh_of(model))) not in PLATFORMS:
        return {}
    weights = (w for stack in stacks_of(model) for bank in stack.banks for w in bank.variants)
    verdicts = {w.format: product_verdict(platform, w, model.dtype) for w in weights}
    if any(mixer.indexer is None for mixer in model.spec.attentions):
        verdicts["attention"] = attention_verdict(platform, model.dtype)
    return verdicts


def weight_count(spec: ModelSpec) -> int:
    return sum(math.prod(each.shape) for each in device_tensors(spec).values() if each.is_matrix)


def alike_layers(
    spec: ModelSpec, tensors: Mapping[str, Tensor]
) -> list[tuple[LayerSpec, dict[int, LayerTensors]]]:
    """The layers in groups with the same spec and the same tensors, each by its number."""
    alike: dict[tuple[LayerSpec, tuple[str, ...]], dict[int, LayerTensors]] = {}
    for number, layer in enumerate(spec.layers):
        own = layer_tensors(tensors, layer, number)
        alike.setdefault((layer, tuple(own)), {})[number] = own
    return [(layer, members) for (layer, _), members in alike.items()]


def outer_tensors(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> LayerTensors:
    """Those outside the layers, such as the embedding and the head, but no n-gram table."""
    names = sorted(tensors.keys() & expected_outside_layers(spec))
    return {name: tensors[name] for name in names if not (spec.ngrams and name == NGRAM_TABLE)}


def with_host_table(outer: Stack, spec: ModelSpec, tensors: Mapping[str, Tensor]) -> Stack:
    """The tensors outside the layers, with the model's n-gram table if it has one."""
    return replace(outer, table=HostTable(tensors[NGRAM_TABLE])) if spec.ngrams else outer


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


def checked_settings(
    dtype: DTypeLike | None, precision: str, mesh: Mesh | None
) -> tuple[str, Mesh | None]:
    """The activations' type and the mesh. Call it before any download."""
    activations, mesh = activation_dtype(dtype), checked_mesh(mesh)
    preparation(precision, mesh)  # raises for a wrong one
    return activations, mesh
