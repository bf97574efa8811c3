"""Which format each tensor of a model gets, as llama-quantize (release b9222) chooses.

There is one difference. Here, a tensor whose rows are no multiple of its format's block always
falls back to a format that fits. llama-quantize fails instead if the block is under 256 weights, or
if the format comes from `--pure` or from the option for the head or the embeddings.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gguf

from q7x2.arguments import suggestion
from q7x2.errors import ArgumentError, SourceError, UnsupportedError, warn
from q7x2.io.names import layer_of
from q7x2.io.tensor import Tensor
from q7x2.models.mixes import ModelTraits, Role, TensorTraits, mixed_format
from q7x2.quants.formats.table import BLOCKS, GGUF_TYPES


@dataclass(frozen=True)
class Recipe:
    """A named way to choose formats, such as Q4_K_M.

    Attributes:
        base: The format of most matrices. None for COPY, which keeps every format.
        file_type: The recipe's number in `general.file_type`. None for COPY.
    """

    name: str
    base: str | None
    file_type: int | None


@dataclass(frozen=True)
class Choice:
    """The format that one tensor gets."""

    format: str
    wanted: str  # the same, unless the rows are no multiple of this format's block
    needs_imatrix: bool  # llama-quantize refuses to encode this tensor without an entry
    quantizable: bool  # if not, the tensor keeps its source's format


def _recipe(name: str) -> Recipe:
    base = _ODD_BASES.get(name) or re.sub(r"(?<=_K)_[SML]$", "", name)
    label = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(name, f"MOSTLY_{name}")
    file_type = 41 if name == "Q2_0" else gguf.LlamaFileType[label].value  # the package lacks it
    return Recipe(name, base, file_type)


_NAMES = """Q1_0 IQ1_S IQ1_M TQ1_0 TQ2_0 Q2_0 IQ2_XXS IQ2_XS IQ2_S IQ2_M Q2_K_S Q2_K IQ3_XXS IQ3_XS
IQ3_S IQ3_M Q3_K_S Q3_K_M Q3_K_L IQ4_XS IQ4_NL MXFP4 MXFP4_MOE NVFP4 Q4_0 Q4_1 Q4_K_S Q4_K_M Q5_0
Q5_1 Q5_K_S Q5_K_M Q6_K Q8_0 F16 BF16 F32"""
# Other recipes' base format is their name, without any ending _S, _M or _L after _K.
_ODD_BASES = {
    "IQ2_S": "IQ2_XS",
    "IQ2_M": "IQ2_S",
    "IQ3_XS": "IQ3_S",
    "IQ3_M": "IQ3_S",
    "MXFP4_MOE": "MXFP4",
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
RECIPES = {name: _recipe(name) for name in _NAMES.split()} | {"COPY": Recipe("COPY", None, None)}

_BLOCK_SIZES = {name: BLOCKS[name][0] if name in BLOCKS else 1 for name in GGUF_TYPES}
_RECIPE_FORMATS = list(dict.fromkeys(recipe.base for recipe in RECIPES.values() if recipe.base))
_INTEGERS = {"I8", "I16", "I32", "I64"}
_NEED_IMATRIX = {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"}
# Each format's fallback, with blocks of 32 and at least as many bits. Others fall back to IQ4_NL.
_FALLBACKS = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_FALLBACKS |= dict.fromkeys(["Q1_0", "Q2_0", "TQ1_0", "TQ2_0", "Q2_K", "Q3_K"], "Q4_0")

_NEVER_QUANTIZED = re.compile(
    r"""^(position_embd|token_types)\.weight$
    | (_norm|ffn_gate_inp|shortconv\.conv|attn_rel_b)\.weight
    | ssm_conv1d | altup | laurel | per_layer_model_proj
    | time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight  # RWKV
    | \.(position_embd|rel_pos|patch_embd|patch_merger) | sam\.(pos_embd|neck\.|net_)  # vision
    """,
    re.VERBOSE,
)
# The first pattern that is found in a name gives its role.
_ROLES = {
    Role.HEAD: r"^output\.weight$",
    Role.EMBEDDING: r"^(per_layer_)?token_embd\.weight$",
    Role.VALUE: r"attn_(v|qkv|kv_b)\.weight",
    Role.KEY: r"attn_k\.weight",
    Role.QUERY: r"attn_q\.weight",
    Role.ATTENTION_OUT: r"attn_output\.weight",
    Role.UP: "ffn_up",
    Role.GATE: "ffn_gate",
    Role.DOWN: "ffn_down",
}
# llama.cpp takes a model to have 70B weights if its architecture has this many layers.
_DEPTH_AT_70B = {"llama": 80, "llama-embed": 80, "deci": 80, "olmo": 80, "qwen2": 80, "jais2": 68}


def get_recipe(name: str) -> Recipe:
    """The recipe called `name`, in any letter case."""
    key = _checked_name("recipe", name, [*RECIPES, *_ALIASES])
    return RECIPES[_ALIASES.get(key, key)]


def format_name(name: str) -> str:
    """The name of a format that recipes can give a tensor, from any letter case."""
    return _checked_name("format", name, _RECIPE_FORMATS)


def choose_formats(
    tensors: Mapping[str, Tensor],
    metadata: Mapping[str, Any],
    recipe: Recipe | str,
    *,
    has_imatrix: bool = False,
    pure: bool = False,
    tensor_types: Iterable[tuple[str, str]] = (),
    notes=None,
    output_type: str | None = None,
    embedding_type: str | None = None,
) -> dict[str, Choice]:
    """The choice for every tensor, in writing order. Names and `metadata` are GGUF's.

    The first of these that applies to a tensor decides:

    1. `embedding_type` for the embeddings, and `output_type` for the head.
    2. The first pair of `tensor_types` whose regex is found in its name.
    3. `output_type`, for embeddings that also serve as the head.
    4. The recipe's mix.

    With `pure` or a float recipe, steps 2 to 4 give the base format, as in llama-quantize.
    """
    recipe = recipe if isinstance(recipe, Recipe) else get_recipe(recipe)
    overrides = [(name_pattern(pattern), format_name(to)) for pattern, to in tensor_types]
    given = {Role.HEAD: output_type, Role.EMBEDDING: embedding_type}
    forced = {role: format_name(to) for role, to in given.items() if to is not None}
    base = recipe.base
    has_mix = base is not None and _BLOCK_SIZES[base] > 1 and not pure
    if overrides and not has_mix:
        cause = "a pure recipe" if pure else recipe.name
        warn(f"Tensor types by name have no effect with {cause}.")

    roles = {name: _role(name) for name in writing_order(tensors)}
    model = _model_traits(metadata, list(roles.values()), has_imatrix)
    is_tied = "output.weight" not in tensors
    mixed_so_far: Counter[Role] = Counter()
    choices = {}
    for name, role in roles.items():
        shape, source = tensors[name].shape, tensors[name].format
        if base is None or source in _INTEGERS or not is_quantizable(name, shape):
            choices[name] = Choice(source, source, needs_imatrix=False, quantizable=False)
            continue
        if role in forced or not has_mix:
            wanted = forced.get(role, base)
        elif matches := [to for pattern, to in overrides if pattern.search(name)]:
            wanted = matches[0]
        else:
            role = Role.HEAD if role is Role.EMBEDDING and is_tied else role
            traits = _tensor_traits(model, role, mixed_so_far[role], name, shape, base)
            wanted = forced.get(role) or mixed_format(recipe.name, base, traits)
            mixed_so_far[role] += 1
        format = fallback(wanted, shape[-1])
        is_needed = format != source and needs_imatrix(name, format, recipe.name)
        choices[name] = Choice(format, wanted, needs_imatrix=is_needed, quantizable=True)
    return choices


def is_quantizable(name: str, shape: Sequence[int]) -> bool:
    """Whether recipes apply to a tensor. Vectors, routers and small special weights are kept."""
    is_matrix = any(size > 1 for size in shape[:-1])
    return is_matrix and name.endswith("weight") and not _NEVER_QUANTIZED.search(name)


def writing_order(names: Iterable[str]) -> list[str]:
    """Tensors outside the layers first, then by layer, then by name."""
    return sorted(names, key=lambda name: (layer_number(name), name))


def fallback(format: str, columns: int) -> str:
    """`format`, or its fallback if rows of `columns` weights are no multiple of its block."""
    format = format_name(format)
    candidates = (format, _FALLBACKS.get(format, "IQ4_NL"), "F16")
    return next(name for name in candidates if columns % _BLOCK_SIZES[name] == 0)


def needs_imatrix(name: str, format: str, recipe: str | None = None) -> bool:
    """Whether a format is useless for this tensor without importance weights."""
    if _role(name) in (Role.HEAD, Role.EMBEDDING):
        return False
    return format in _NEED_IMATRIX or (recipe, format) == ("Q2_K_S", "Q2_K")


def _role(name: str) -> Role:
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name)), Role.OTHER)


def layer_number(name: str) -> int:
    """The layer of a tensor, or -1 outside the layers, which sorts those first."""
    layer = layer_of(name)
    return -1 if layer is None else layer


def _tensor_traits(
    model: ModelTraits, role: Role, ordinal: int, name: str, shape: Sequence[int], base: str
) -> TensorTraits:
    # llama-quantize reads the layer from the name only if the model has experts. Otherwise it
    # assumes that each layer has one tensor of each role, and counts them.
    layer = layer_number(name) if model.experts > 1 else ordinal
    is_stacked = len(shape) > 2 and shape[-3] > 1
    return TensorTraits(
        model, role, layer, ordinal, is_stacked, shape[-1] % _BLOCK_SIZES[base] == 0
    )


def _model_traits(
    metadata: Mapping[str, Any], roles: Sequence[Role], has_imatrix: bool
) -> ModelTraits:
    architecture = str(metadata.get("general.architecture"))

    def count(key: str, default: int = 0) -> int:
        value = metadata.get(f"{architecture}.{key}", default)
        try:
            return int(value[0] if isinstance(value, list | tuple) else value)
        except (TypeError, ValueError, IndexError, OverflowError):
            message = f"Metadata key {architecture}.{key} is {value!r:.40}, but must be a count."
            raise SourceError(message) from None

    layers, heads = count("block_count"), count("attention.head_count")
    key_heads = count("attention.head_count_kv", heads)
    # LLaMA 65B has 80 layers too, but no grouped queries.
    is_llama_65b = architecture.startswith("llama") and heads == key_heads
    return ModelTraits(
        layers=layers,
        experts=count("expert_count"),
        queries_per_key=heads // key_heads if key_heads else 0,
        value_tensors=roles.count(Role.VALUE),
        is_falcon=architecture == "falcon",
        is_70b=layers == _DEPTH_AT_70B.get(architecture) and not is_llama_65b,
        has_imatrix=has_imatrix,
    )


def _checked_name(kind: str, name: str, names: Sequence[str]) -> str:
    """`name` in capitals, if it is one of `names`. `kind` says in the error what they are."""
    key = str(name).upper()
    if key not in names:
        raise UnsupportedError(
            f"Cannot quantize to {kind} {name!r}.{suggestion(key, names, str)} "
            f"Choose from {', '.join(names)}."
        )
    return key


def name_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a regex that a user gave for tensors' names."""
    try:
        return re.compile(pattern, re.IGNORECASE)  # llama-quantize lowers the pattern's case
    except (re.error, OverflowError) as error:
        raise ArgumentError(f"Tensor pattern {pattern!r} is not a valid regex: {error}.") from None
