"""From a source to a model or a tower that runs."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from jax.sharding import Mesh
from jax.typing import DTypeLike

from q7x2.arguments import as_list
from q7x2.inference.drafts import with_draft
from q7x2.inference.streaming import StreamedModel
from q7x2.io.names import NGRAM_TABLE, in_layer, split_layer
from q7x2.io.paths import StrPath
from q7x2.io.tensor import Tensor
from q7x2.lora.adapter import Adapter, with_adapter
from q7x2.lora.factors import Lora, fields_of
from q7x2.models.assemble import assemble, checked_settings
from q7x2.models.model import Model, matching
from q7x2.models.recipes import choose_formats
from q7x2.models.spec import ModelSpec
from q7x2.models.vision.spec import in_blocks_names, tensors_in_layer
from q7x2.models.vision.tower import Tower, tower_outer
from q7x2.models.weights.assembly import build_stack, check_format, preparation
from q7x2.models.weights.origin import Origin
from q7x2.source import Source, open_source


def load(
    source: StrPath | Source,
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
    activations, mesh = checked_settings(dtype, precision, mesh)
    opened, patterns = open_source(source), as_list(dense)
    spec, tensors, factors = weights_of(opened, quant, allow_requantize, patterns)
    model = assemble(spec, tensors, activations, opened.stop_tokens, progress, mesh, precision)
    model = replace(model, _origin=Origin.of(opened.fetched.container, spec, quant))
    model = replace(model, _sampling=json.dumps(opened.sampling))
    # One projection of all layers at a time, so that few are in memory twice.
    floats = matching(patterns, tensors)
    for own_name in dict.fromkeys(split_layer(name)[1] for name in floats):
        names = [name for name in floats if split_layer(name)[1] == own_name]
        model = model.replace({name: tensors[name].floats() for name in names})
    return model if factors is None else Lora(*fields_of(factors)).apply(model)


def load_tower(
    source: StrPath | Source,
    *,
    dtype: DTypeLike | None = None,
    precision: str = "exact",
    mesh: Mesh | None = None,
) -> Tower:
    """Load a model's vision tower. Its weights stay in the source's formats, packed.

    Args:
        source: An mmproj file, or the safetensors folder or Hub id of the whole model.
        dtype: The activations' type, as for `load`.
        precision: `"exact"` or `"fast"`, as for `load`.
        mesh: Devices to spread the weights over, as for `load`.

    Returns:
        The tower, for `image_prompt` and `embed_image`.

    Example:
        ```python
        tower = q7x2.load_tower("HuggingFaceTB/SmolVLM-256M-Instruct")
        tower = q7x2.load_tower("mmproj-model-Q8_0.gguf")
        ```
    """
    activations, mesh = checked_settings(dtype, precision, mesh)
    opened, prepare = open_source(source), preparation(precision, mesh)
    spec = opened.tower.complete().spec
    tensors, numbers = in_blocks_names(spec, opened.fetched.tower.tensors), range(spec.layer_count)
    members = [
        {name: tensors[in_layer(n, name)] for name in tensors_in_layer(spec)} for n in numbers
    ]
    layers = build_stack(
        members, tensors_in_layer(spec), tuple(numbers), mesh=mesh, prepare=prepare
    )
    return Tower(tower_outer(spec, tensors, prepare, mesh), layers, spec, activations)


def weights_of(
    source: Source, recipe: str | None, allow_requantize: bool, spared: Iterable[str] = ()
) -> tuple[ModelSpec, Mapping[str, Tensor], Adapter | None]:
    """The spec, unread tensors in a `recipe`'s formats, and any factors to run beside them.

    The tensors that match the `spared` patterns keep their formats.
    """
    _ = source.model  # raises, before any download, if the model or its adapter is at fault
    base, adapter = source.fetched.bindings, source.fetched.adapter
    whole, factors = adapter.split(base.tensors) if adapter else (None, None)
    spec, stored = with_adapter(base.spec, base.tensors, whole)
    tensors, kept = dict(stored), matching(spared, stored)
    if spec.ngrams:  # it stays in its file
        kept.append(NGRAM_TABLE)
    if whole is not None:  # rounding a sum to its old codes would undo a DoRA's small change
        kept += [
            name for name in whole.whole if name in base.tensors and base.tensors[name].is_quantized
        ]
    if recipe is not None:
        for name, choice in choose_formats(stored, base.metadata, recipe).items():
            if choice.quantizable and name not in kept:
                stored[name].check_requantizing(choice.format, name, allow_requantize)
                tensors[name] = stored[name].encoded(choice.format, name)
    return spec, tensors, factors


def open_streamed(
    source: StrPath | Source,
    quant: str | None = None,
    dtype: DTypeLike | None = None,
    mesh: Mesh | None = None,
    *,
    precision: str = "exact",
    allow_requantize: bool = False,
    scratch: Path | None = None,
) -> StreamedModel:
    """The model that `load` would give, with its weights left on disk, and any draft layer."""
    activations, mesh = checked_settings(dtype, precision, mesh)
    opened = open_source(source)
    spec, tensors = with_adapter(*weights_of(opened, quant, allow_requantize))
    model = StreamedModel(spec, activations, tensors, precision, scratch, mesh)
    for name in model.matrices:  # now, and not hours later when its layer is reached
        check_format(tensors[name])
    model = with_draft(model, opened.fetched)
    if quant is None or model.draft is None:
        return model
    rounded = _rounded_drafts(opened.fetched, quant, allow_requantize)
    return replace(model, tensors={**model.tensors, **rounded})


def _rounded_drafts(source: Source, recipe: str, allow_requantize: bool) -> dict[str, Tensor]:
    """Files often hold a quantized draft beside float weights, so that is kept, and not refused."""
    base, drafts = source.bindings, source.drafts
    choices = choose_formats(base.tensors | drafts.tensors, base.metadata | drafts.metadata, recipe)
    return {
        name: tensor.encoded(choices[name].format, name)
        for name, tensor in drafts.tensors.items()
        if choices[name].quantizable and (allow_requantize or not tensor.is_quantized)
    }
