"""Writing a loaded model, with any edits, as GGUF."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import numpy as np

from q7x2.conversion import repack
from q7x2.conversion.contents import in_newer_layout, read_contents
from q7x2.conversion.plan import encoded_tensors, storable_formats
from q7x2.conversion.write import Conversion, summarize, write_files
from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.io.atomic import check_target
from q7x2.io.checkpoint import Checkpoint, open_checkpoint
from q7x2.io.container import TensorInfo
from q7x2.io.gguf.writer import plan_shards
from q7x2.io.interrupts import keeping_interrupts
from q7x2.io.names import HEAD
from q7x2.io.paths import StrPath
from q7x2.io.tensor import Tensor, Values
from q7x2.models.checks import check_model
from q7x2.models.mapping.bindings import bind
from q7x2.models.model import Model, origin_of, with_own_head_if_adapted
from q7x2.models.recipes import RECIPES, choose_formats, get_recipe
from q7x2.quants.array import QuantizedArray
from q7x2.quants.formats.expanded import EXPANSIONS
from q7x2.quants.products import is_traced

_FILE_TYPE = "general.file_type"
_EXPANDED = {expansion.format.name: name for name, expansion in EXPANSIONS.items()}


def save(
    model: Model,
    path: StrPath,
    *,
    source: StrPath | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> Conversion:
    """Write a model as GGUF, with its source's tokenizer and keys. No value is rounded.

    A tensor that is as in the source keeps its bytes, and so does one that the model does not run,
    such as a draft layer's. A changed one has the format that the model holds it in: F32 if it is
    dense or has an adapter. The file appears whole or not at all.

    Args:
        model: A model from `load`, after any `replace`, or an adapter's `apply` or `merge`.
        path: The file to write. It cannot be the source.
        source: Where the model came from. It is needed only if that has moved or changed.
        overwrite: Replace the file if it exists.
        progress: Show a progress bar on standard error.

    Returns:
        The file that was written, its size, and the format of each tensor.

    Example:
        ```python
        name = "blk.3.ffn_down.weight"
        halved = q7x2.quantize(q7x2.dequantize(model.tensor(name)) / 2, "Q8_0")
        q7x2.save(model.replace({name: halved}), "edited.gguf")
        ```
    """
    check_model(model)
    if is_traced(model):
        raise ArgumentError("A model cannot be saved inside jax.jit or jax.grad.")
    check_target(path, overwrite=overwrite)
    origin = origin_of(model)
    found = origin.checked_path(model.spec) if source is None else source
    with keeping_interrupts(), open_checkpoint(found) as checkpoint:
        if source is None:
            origin.check_unchanged(checkpoint.container)
        contents = read_contents(checkpoint)
        check_target(path, overwrite=overwrite, inputs=contents.inputs)

        changed = _changed_tensors(with_own_head_if_adapted(model), checkpoint)
        contents = in_newer_layout(contents, checkpoint, changed.keys() - {HEAD})
        tensors = _storable(_updated(contents.tensors, changed), contents.settings)
        metadata = contents.metadata
        if contents.is_folder or origin.recipe is not None:
            metadata = metadata | _format_keys(tensors, origin.recipe)

        infos = [TensorInfo(name, each.format, each.shape) for name, each in tensors.items()]
        shards = plan_shards(path, metadata, infos)
        write_files(shards, tensors, overwrite=overwrite, inputs=contents.inputs, progress=progress)
        return summarize(shards, {})


def _changed_tensors(model: Model, checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Those of the model's tensors that are not as in its source. Each is read again to write."""
    bindings = bind(checkpoint)
    bindings.check_complete()
    names = model.tensors()
    has_same_tensors = names.keys() - {HEAD} == bindings.tensors.keys() - {HEAD}
    if replace(bindings.spec, tied=model.spec.tied) != model.spec or not has_same_tensors:
        raise ArgumentError(
            f"{checkpoint.origin} is not this model's source: its settings or tensors are others."
        )
    if model.spec.tied and not bindings.spec.tied:
        raise ArgumentError(f"{checkpoint.origin} has a head of its own, which this model lacks.")

    def read(name: str) -> Values:
        return Tensor.held(model.tensor(name), name).read()

    changed = {}
    for name in names:
        held = Tensor.held(model.tensor(name), name)
        if name in bindings.tensors and _is_same(held, bindings.tensors[name]):
            continue
        if held.format in _EXPANDED:
            raise UnsupportedError(
                f"Tensor {name!r} is not as in the source, and precision='fast' holds its "
                f"{_EXPANDED[held.format]} in a form that cannot be written. "
                "Load the model with precision='exact' to save it."
            )
        changed[name] = replace(held, read=partial(read, name))
    return changed


def _is_same(held: Tensor, stored: Tensor) -> bool:
    """Floats are the same if their values are. A packed tensor must have its format too."""
    if held.kind == stored.kind and held.has_blocks:
        return np.array_equal(held.blocks(), stored.blocks())
    if held.is_quantized and _EXPANDED.get(held.format, held.format) != stored.format:
        return False
    if isinstance(values := held.read(), QuantizedArray) and not held.is_quantized:
        return False  # in another float format, as after load(quant="F16")
    return np.array_equal(np.asarray(values), stored.floats())


def _updated(tensors: Mapping[str, Tensor], changed: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The file's tensors in their order and shapes, with the changed ones in their places."""
    if homeless := sorted(changed.keys() - tensors.keys() - {HEAD}):
        raise UnsupportedError(
            f"A GGUF of this model has no place for the changed {homeless[0]!r}."
        )
    return dict(tensors) | {
        name: new.reshaped(tensors.get(name, new).shape) for name, new in changed.items()
    }


def _storable(tensors: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors in GGUF's formats, with every value kept, as the recipe COPY writes them."""
    tensors = repack.gguf_equivalents(tensors)
    formats = storable_formats(tensors, choose_formats(tensors, settings, "COPY"))
    repack.warn_of_changes(tensors, formats)
    return encoded_tensors(tensors, {name: formats[name] for name in tensors})


def _format_keys(tensors: Mapping[str, Tensor], recipe: str | None) -> dict[str, Any]:
    """The keys that label a file's formats: by its recipe, or else by the commonest one."""
    weights: Counter[str] = Counter()
    for tensor in tensors.values():
        weights[tensor.format] += math.prod(tensor.shape)
    ((commonest, _),) = weights.most_common(1)
    labels = [get_recipe(recipe)] if recipe else []
    labels += [each for each in RECIPES.values() if each.base == commonest]
    file_type = next((each.file_type for each in labels if each.file_type is not None), 0)
    return {"general.quantization_version": gguf.GGML_QUANT_VERSION, _FILE_TYPE: file_type}
