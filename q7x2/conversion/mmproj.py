"""The mmproj that is written beside a converted model: its formats and its keys."""

from collections.abc import Mapping
from typing import Any

import gguf

from q7x2.conversion.inputs import Inputs
from q7x2.conversion.plan import Plan, encoded_tensors
from q7x2.conversion.write import plan_files
from q7x2.io.gguf import rebalanced
from q7x2.io.gguf.writer import Shard
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.recipes import RECIPES, Recipe
from q7x2.models.vision.spec import TowerSpec, stored_tensors
from q7x2.quants.formats.table import BLOCKS

# A tower is small beside its decoder and suffers more from rounding, so it never gets fewer bits.
_QUANTIZED, _UNEVEN = "Q8_0", "F16"  # the second, for rows that are no multiple of the block
# The starts of the keys that the model gives it.
_INHERITED = ("general.name", "general.license", rebalanced.KEY)


def plan_mmproj(inputs: Inputs, model: Plan) -> tuple[list[Shard], dict[str, Tensor]]:
    """Any tower's file, which is never split, and its tensors in their new formats."""
    tower, options, recipe = inputs.tower, inputs.options, inputs.options.recipe
    if tower is None or options.mmproj is None:
        return [], {}
    floats = inputs.rebalancing.tower_tensors(tower) if inputs.rebalancing else tower.tensors
    tensors = encoded_tensors(floats, _formats(tower, recipe), [])
    return plan_files(options.mmproj, mmproj_keys(tower, model.metadata, recipe), tensors), tensors


def _formats(tower: Bindings[TowerSpec], recipe: Recipe | None) -> dict[str, str]:
    """Each tensor's format, beside a model that has `recipe`, or None for a size or a plan."""
    base, expected = _base(recipe), stored_tensors(tower.spec)

    def choose(name: str, tensor: Tensor) -> str:
        if not expected[name].is_matrix:
            return "F32"
        if base in FLOAT_FORMATS:
            return base
        if tensor.is_quantized:  # it keeps its values, in floats if no GGUF format holds them
            return tensor.format if tensor.has_blocks else "F32"
        if base is None:
            return tensor.format
        return _UNEVEN if tensor.shape[-1] % BLOCKS[base][0] else base

    return {name: choose(name, tensor) for name, tensor in tower.tensors.items()}


def mmproj_keys(
    tower: Bindings[TowerSpec], model_keys: Mapping[str, Any], recipe: Recipe | None
) -> dict[str, Any]:
    inherited = {key: value for key, value in model_keys.items() if key.startswith(_INHERITED)}
    keys = {"general.type": "mmproj", "general.quantization_version": gguf.GGML_QUANT_VERSION}
    if (base := _base(recipe)) is not None:
        keys["general.file_type"] = RECIPES[base].file_type
    return tower.metadata | inherited | keys


def _base(recipe: Recipe | None) -> str | None:
    """The format of the tower's matrices, or None to keep the source's."""
    return recipe.base if recipe and recipe.base in (None, *FLOAT_FORMATS) else _QUANTIZED
