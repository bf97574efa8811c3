"""Draft layers, which guess several tokens ahead ("multi-token prediction", "NextN").

A conversion keeps them for llama.cpp, and `inference/drafts.py` runs the first. In GGUF they are
numbered after the model's own layers. Each is a layer with attention, and has a few more tensors
under `nextn.`. DeepSeek and GLM number them so in a folder too, but Qwen puts them under `mtp.`.

config.json is no guide to whether there are any: transformers saves a model without them and keeps
the key, and Qwen3-Next has them without a key.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from q7x2.errors import Error, Notes, SourceError
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.names import in_draft_layers, in_layer, layer_of
from q7x2.io.settings import Settings
from q7x2.io.spellings import Standard, has_shifted_norms
from q7x2.io.tensor import Tensor
from q7x2.models.expected import expected_in_layer
from q7x2.models.mapping.common import EXPERT_STACKS
from q7x2.models.mapping.family import Family
from q7x2.models.mapping.translation import Translator
from q7x2.models.spec import Attention, LayerSpec, ModelSpec
from q7x2.models.weights.tensor_spec import TensorSpec, TensorSpecs

# A draft layer's own embedding, head and final norm. Without one, it uses the model's.
OWN_EMBEDDING, OWN_HEAD = "nextn.embed_tokens", "nextn.shared_head_head"
OWN_NORM = "nextn.shared_head_norm"

# The architectures whose draft layers are known to be wired as `block` runs them.
_RUNNABLE = ("glm4moe", "qwen3next", "qwen35", "qwen35moe")
_NUMBERED = re.compile(r"model\.layers\.([0-9]{1,9})\.")
_QWEN_LAYER = re.compile(r"(?:\w+\.)*?mtp\.layers\.([0-9]{1,9})\.(.*)")
_QWEN_SHARED = re.compile(r"(?:\w+\.)*?mtp\.(\w+)\.weight")
# The modules that Qwen's draft layers share, and their names where each layer has its own.
_QWEN_MODULES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}


@dataclass(frozen=True)
class Drafts:
    """A source's draft layers, as GGUF holds them. Most models have none.

    Attributes:
        tensors: By GGUF name: all of a folder's, or those of a GGUF's first draft layer.
        layer: The spec of the first, if it can run. llama.cpp too runs no other.
        metadata: The GGUF keys that a folder's add or change.
        taken: A folder's names for the tensors that these are made from.
        notes: Why the source's draft layers are not here, if they are at fault.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    layer: LayerSpec | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)
    notes: Notes = field(default_factory=list)


def bind_drafts(
    family: Family, gguf: Settings, spec: ModelSpec, stored: Standard, checkpoint: Checkpoint
) -> Drafts:
    """The draft layers beside a bound model, if GGUF has them in its architecture."""
    if not family.draft_rules:
        return Drafts()
    is_runnable = family.architecture in _RUNNABLE and spec.pooling is None
    try:
        if checkpoint.container.folder is not None:
            found = _of_folder(family, gguf, spec, stored, checkpoint)
        else:
            found = _of_gguf(spec, stored.tensors) if is_runnable else Drafts()
    except Error as error:
        return Drafts(notes=[f"The draft layers cannot be used. {error}"])
    return found if is_runnable else replace(found, layer=None)


def trailing(names: Collection[str], first: int) -> list[str]:
    """Those of a folder's standard names that are in draft layers numbered from `first`."""
    end = next(n for n in count(first) if f"model.layers.{n}.eh_proj.weight" not in names)
    return [name for name in names if first <= _layer_number(name) < end]


def _standard_names(own_names: Mapping[str, str], beside: list[str], first: int) -> dict[str, str]:
    """The folder's name for each draft tensor, by the name that DeepSeek would give it.

    Args:
        own_names: The folder's name for each tensor of the text model, by its standard name.
        beside: Its names for the tensors outside the text model.
        first: The number of the first draft layer.
    """
    found = {name: own_names[name] for name in trailing(own_names, first)}
    layers = set()
    for match in filter(None, map(_QWEN_LAYER.fullmatch, beside)):
        layers.add(layer := f"model.layers.{first + int(match[1])}")
        found[f"{layer}.{match[2]}"] = match[0]
    for match in filter(None, map(_QWEN_SHARED.fullmatch, beside)):
        module = _QWEN_MODULES.get(match[1], match[1])
        found |= {f"{layer}.{module}.weight": match[0] for layer in sorted(layers)}
    return found


def _of_folder(
    family: Family, gguf: Settings, spec: ModelSpec, stored: Standard, checkpoint: Checkpoint
) -> Drafts:
    """Raises unless its draft tensors form whole layers of this model."""
    first = len(spec.layers)
    names = _standard_names(stored.own_names, stored.beside, first)
    # MLX has no draft layers, so there is no telling whether a script has shifted their norms too.
    if not names or has_shifted_norms(stored.tensors, checkpoint.container):
        return Drafts()
    layer, added = _layer(spec), len(set(map(_layer_number, names)))
    spec = replace(spec, layers=(*spec.layers, *[layer] * added))
    rules = (*family.rules, *family.draft_rules, *EXPERT_STACKS)
    tensors = {name: checkpoint.tensors[own] for name, own in names.items()}
    translator = Translator(rules, tensors, {})
    found = {}
    for number in range(first, first + added):
        for short_name, expected in _expected(layer, spec.vocab_size).items():
            name = in_layer(number, short_name)
            tensor, missing = translator.translate(name, expected, spec)
            if tensor is not None:
                found[name] = tensor
            elif expected.required:
                raise SourceError(f"There is nothing for {name!r}, such as {missing[0]!r}.")
    if unused := translator.unused():
        raise SourceError(f"Tensor {names[unused[0]]!r} has no place in them.")
    return Drafts(found, layer, _keys(gguf, first, added), set(names.values()))


def _of_gguf(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> Drafts:
    """Raises unless the first is whole. `tensors` are `standardized`, so any rotation is undone."""
    number = len(spec.layers)
    if not (left := {name for name in in_draft_layers(tensors) if layer_of(name) == number}):
        return Drafts()
    layer, found = _layer(spec), {}
    if layer.routed is not None:  # converters fuse gate and up rows a layer at a time
        is_fused = in_layer(number, "ffn_gate_up_exps.weight") in left
        layer = replace(layer, routed=replace(layer.routed, fused=is_fused))
    for short_name, expected in _expected(layer, spec.vocab_size).items():
        if (name := in_layer(number, short_name)) in left:
            found[name] = tensors[name].reshaped(expected.shape)
        elif expected.required:
            raise SourceError(f"Tensor {name!r} is missing.")
    if unused := [name for name in left - found.keys() if not name.endswith(".input_scale")]:
        raise SourceError(f"Tensor {min(unused)!r} has no place in them.")
    return Drafts(found, layer)


def _layer_number(name: str) -> int:
    match = _NUMBERED.match(name)
    return int(match[1]) if match else -1


def _layer(spec: ModelSpec) -> LayerSpec:
    """A draft layer is like the model's last layer with attention."""
    attending = [layer for layer in spec.layers if isinstance(layer.mixer, Attention)]
    if not attending:
        raise SourceError("The model has no attention layer to compare them with.")
    return replace(attending[-1], is_draft=True)


def _expected(layer: LayerSpec, vocab_size: int) -> TensorSpecs:
    table = TensorSpec((vocab_size, layer.width), is_matrix=True, required=False)
    return expected_in_layer(layer) | {
        f"{OWN_EMBEDDING}.weight": table,
        f"{OWN_HEAD}.weight": table,
        f"{OWN_HEAD}.scale": TensorSpec((1,), required=False),
        f"{OWN_NORM}.weight": TensorSpec((layer.width,), required=False),
    }


def _keys(gguf: Settings, first: int, added: int) -> dict[str, Any]:
    keys: dict[str, Any] = {"block_count": first + added, "nextn_predict_layers": added}
    if (recurrent := "attention.recurrent_layers") in gguf:  # it needs an entry for every layer
        keys[recurrent] = np.array(gguf.items(recurrent) + [False] * added)
    return {gguf.full_name(key): value for key, value in keys.items()}
