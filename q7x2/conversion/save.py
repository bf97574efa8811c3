"""Writing a loaded model, with any edits, as GGUF."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import gguf
import numpy as np

from q7x2.conversion import repack
from q7x2.conversion.contents import Contents, in_newer_layout, read_contents
from q7x2.conversion.formats import storable_formats
from q7x2.conversion.metadata import without_local_paths
from q7x2.conversion.plan import encoded_tensors, file_type
from q7x2.conversion.write import Conversion, summarize, write_files
from q7x2.errors import ArgumentError, UnsupportedError
from q7x2.io.atomic import check_target
from q7x2.io.container import TensorInfo
from q7x2.io.gguf import rotations
from q7x2.io.gguf.writer import plan_shards
from q7x2.io.interrupts import keeping_interrupts
from q7x2.io.names import HEAD, NGRAM_TABLE
from q7x2.io.paths import StrPath
from q7x2.io.tensor import Tensor, Values
from q7x2.models.checks import check_model
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.model import Model, origin_of, with_own_head_if_adapted
from q7x2.models.recipes import choose_formats, get_recipe
from q7x2.models.spec import ModelSpec
from q7x2.quants.array import QuantizedArray, is_traced
from q7x2.quants.formats.expanded import EXPANSIONS
from q7x2.quants.hadamard import Hadamard
from q7x2.source import open_source

_EXPANDED = {expansion.format.name: name for name, expansion in EXPANSIONS.items()}


def save(
    model: Model,
    path: StrPath,
    *,
    source: StrPath | None = None,
    overwrite: bool = False,
    progress: bool = False,
    q7x2_only: bool = False,
) -> Conversion:
    """Write a model as GGUF, with its source's tokenizer and keys. No value is rounded.

    A tensor that is as in the source keeps its bytes, and so does one that the model does not run,
    such as a draft layer's. A changed one has the format that the model holds it in: F32 if it is
    dense or has an adapter, or must be rotated to fit a source that is. The file appears whole or
    not at all.

    Args:
        model: A model from `load`, after any `replace`, or an adapter's `apply` or `merge`.
        path: The file to write. It cannot be the source.
        source: Where the model came from. It is needed only if that has moved or changed.
        overwrite: Replace the file if it exists.
        progress: Show a progress bar on standard error.
        q7x2_only: Write the file even if llama.cpp would compute something else from it.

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
    check_target(path, overwrite=overwrite, suffix=".gguf")
    origin = origin_of(model)
    opened = open_source(origin.checked_path(model.spec) if source is None else source).fetched
    with keeping_interrupts():
        if source is None:
            origin.check_unchanged(opened.container)
        contents = read_contents(opened)
        contents.check_for_llama_cpp(q7x2_only)
        check_target(path, overwrite=overwrite, inputs=opened.files)
        changed = _changed_tensors(with_own_head_if_adapted(model), opened.bindings.complete())
        changed = rotations.as_stored(opened.container, changed)
        contents = in_newer_layout(contents, opened, changed.keys() - {HEAD})
        tensors, metadata = (
            _storable(_updated(contents.tensors, changed), contents),
            contents.metadata,
        )
        if contents.is_folder or origin.recipe is not None:
            label = file_type(tensors, get_recipe(origin.recipe) if origin.recipe else None)
            version = {"general.quantization_version": gguf.GGML_QUANT_VERSION}
            metadata = metadata | version | {"general.file_type": label}
        opened.note(*contents.notes)
        infos = [TensorInfo(name, each.format, each.shape) for name, each in tensors.items()]
        shards = plan_shards(path, without_local_paths(metadata), infos)
        write_files(shards, tensors, overwrite, opened.files, progress, opened)
        return summarize(shards, {})


def _changed_tensors(model: Model, bindings: Bindings[ModelSpec]) -> dict[str, Tensor]:
    """Those of the model's tensors that are not as in its source. Each is read again to write."""
    names = model.tensors()
    apart = {HEAD, NGRAM_TABLE} if model.spec.ngrams else {HEAD}
    has_same_tensors = names.keys() - apart == bindings.tensors.keys() - apart
    if replace(bindings.spec, tied=model.spec.tied) != model.spec or not has_same_tensors:
        raise ArgumentError(
            f"{bindings.origin} is not this model's source: its settings or tensors are others."
        )
    if model.spec.tied and not bindings.spec.tied:
        raise ArgumentError(f"{bindings.origin} has a head of its own, which this model lacks.")

    def read(name: str, rotation: Hadamard | None) -> Values:
        return Tensor.held(model.tensor(name), name).in_basis(rotation).read()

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
        rows = replace(held.in_basis(held.rotation), read=partial(read, name, held.rotation))
        changed[name] = rows.rotated(held.rotation)
    return changed


def _is_same(held: Tensor, stored: Tensor) -> bool:
    """Floats are the same if their values are. A packed tensor must have its format too."""
    if held.rotation == stored.rotation:
        held, stored = held.in_basis(held.rotation), stored.in_basis(held.rotation)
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


def _storable(tensors: Mapping[str, Tensor], contents: Contents) -> dict[str, Tensor]:
    """The tensors in GGUF's formats, with every value kept, as the recipe COPY writes them."""
    tensors = repack.gguf_equivalents(tensors)
    formats = storable_formats(tensors, choose_formats(tensors, contents.settings, "COPY"))
    contents.notes.extend(repack.other_changes(tensors, formats))
    return encoded_tensors(tensors, {name: formats[name] for name in tensors}, contents.notes)
