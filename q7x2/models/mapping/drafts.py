"""Draft layers, which guess several tokens ahead ("multi-token prediction", "NextN").

q7x2 does not run them, but a conversion keeps them for llama.cpp. In GGUF they are numbered after
the model's own layers. Each is a layer with attention, and has a few more tensors under `nextn.`.
DeepSeek and GLM number them in the same way in a folder, whereas Qwen puts them under `mtp.`.

config.json is no guide to whether there are any: transformers saves a model without them and keeps
the key, and Qwen3-Next has them without a key.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from q7x2.errors import SourceError
from q7x2.io.names import in_layer
from q7x2.io.settings import Settings
from q7x2.io.tensor import Tensor
from q7x2.models.expected import expected_in_layer
from q7x2.models.mapping.common import EXPERT_STACKS
from q7x2.models.mapping.family import Family
from q7x2.models.mapping.translation import Translator
from q7x2.models.spec import Attention, ModelSpec
from q7x2.models.weights.tensor_spec import TensorSpec, TensorSpecs, norm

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
    """A folder's draft layers, as GGUF holds them.

    Attributes:
        metadata: The GGUF keys that they add or change.
        tensors: By GGUF name.
        taken: The folder's names for the tensors that these are made from.
    """

    metadata: dict[str, Any]
    tensors: dict[str, Tensor]
    taken: set[str]


def trailing(names: Collection[str], first: int) -> list[str]:
    """Those of a folder's standard names that are in draft layers numbered from `first`."""
    end = next(n for n in count(first) if f"model.layers.{n}.eh_proj.weight" not in names)
    return [name for name in names if first <= _layer_number(name) < end]


def standard_names(own_names: Mapping[str, str], beside: list[str], first: int) -> dict[str, str]:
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


def translated(
    family: Family,
    gguf: Settings,
    spec: ModelSpec,
    names: Mapping[str, str],
    tensors: Mapping[str, Tensor],
) -> Drafts:
    """Translate the `tensors` that `names` lists, as `standard_names` gives them.

    Raises:
        SourceError: If they are not whole draft layers of this model.
    """
    first, added = len(spec.layers), len(set(map(_layer_number, names)))
    attending = [layer for layer in spec.layers if isinstance(layer.mixer, Attention)]
    if not attending:
        raise SourceError("The model has no attention layer to compare them with.")
    spec = replace(spec, layers=(*spec.layers, *attending[-1:] * added))
    rules = (*family.rules, *family.draft_rules, *EXPERT_STACKS)
    translator = Translator(rules, {name: tensors[own] for name, own in names.items()}, {})
    found = {}
    for number in range(first, first + added):
        for short_name, expected in _expected(spec).items():
            name = in_layer(number, short_name)
            tensor, missing = translator.translate(name, expected, spec)
            if tensor is not None:
                found[name] = tensor
            elif expected.required:
                raise SourceError(f"There is nothing for {name!r}, such as {missing[0]!r}.")
    if unused := translator.unused():
        raise SourceError(f"Tensor {names[unused[0]]!r} has no place in them.")
    return Drafts(_keys(gguf, first, added), found, set(names.values()))


def _layer_number(name: str) -> int:
    match = _NUMBERED.match(name)
    return int(match[1]) if match else -1


def _expected(spec: ModelSpec) -> TensorSpecs:
    """The tensors of a draft layer that is otherwise like the last of `spec`."""
    width = spec.width
    table = TensorSpec((spec.vocab_size, width), is_matrix=True, required=False)
    tensors = expected_in_layer(spec.layers[-1])
    tensors |= norm("nextn.enorm", width) | norm("nextn.hnorm", width)
    return tensors | {
        "nextn.eh_proj.weight": TensorSpec((width, 2 * width), is_matrix=True),
        # Without these, it uses the model's own.
        "nextn.embed_tokens.weight": table,
        "nextn.shared_head_head.weight": table,
        "nextn.shared_head_norm.weight": TensorSpec((width,), required=False),
    }


def _keys(gguf: Settings, first: int, added: int) -> dict[str, Any]:
    keys: dict[str, Any] = {"block_count": first + added, "nextn_predict_layers": added}
    if (recurrent := "attention.recurrent_layers") in gguf:  # it needs an entry for every layer
        keys[recurrent] = np.array(gguf.items(recurrent) + [False] * added)
    return {gguf.full_name(key): value for key, value in keys.items()}
