"""Which format each tensor of a model gets, as llama-quantize (release b9222) chooses.

There are two differences. Here, the `steering` matrices get Q8_0 in every mix.

And a tensor whose rows are no multiple of its format's block always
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
from q7x2.errors import ArgumentError, Notes, SourceError, UnsupportedError
from q7x2.io.names import layer_of
from q7x2.io.tensor import Tensor
from q7x2.quants.formats.table import BLOCKS, GGUF_TYPES


@dataclass(frozen=True)
class Recipe:
    """A named way to choose formats, such as Q4_K_M."""

    name: str
    base: str | None  # the format of most matrices; None for COPY, which keeps every format
    file_type: int | None  # its number in `general.file_type`; None for COPY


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
    | hc_(attn|ffn)_fn | output_hc_ | tid2eid | compressor_ape | ple_conv1d | indexer\.[qk]_proj
    | ssm_conv1d | altup | laurel | per_layer_model_proj
    | time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight  # RWKV
    | \.(position_embd|rel_pos|patch_embd|patch_merger) | sam\.(pos_embd|neck\.|net_)  # vision
    """,
    re.VERBOSE,
)
# What a matrix does in the model. The first pattern that is found in its name decides.
_ROLES = {
    "head": r"^output\.weight$",
    "embedding": r"^(per_layer_)?token_embd\.weight$",
    # Small matrices that steer much else: indexers, and the streams' and Kimi's gates.
    "steering": r"\.(indexer|hc_|ssm_[fg]_[ab])",
    "value": r"attn_(v|qkv|kv_b)\.weight",  # also any fused matrix that holds the values
    "key": r"attn_k\.weight",
    "query": r"attn_q\.weight",
    "attention_out": r"attn_output\.weight",
    "up": "ffn_up",
    "gate": "ffn_gate",
    "down": "ffn_down",
    "other": "",
}
# llama.cpp takes a model to have 70B weights if its architecture has this many layers.
_DEPTH_AT_70B = {"llama": 80, "llama-embed": 80, "deci": 80, "olmo": 80, "qwen2": 80, "jais2": 68}


ANY = "*"  # every recipe
BASE = "base"  # the recipe's base format
_IQ1 = "IQ1_S IQ1_M"
_IQ2_LOW = "IQ2_XXS IQ2_XS"
_IQ2_HIGH = "IQ2_S IQ2_M"
_TINY = f"{_IQ1} {_IQ2_LOW} {_IQ2_HIGH}"
_IQ3 = "IQ3_XXS IQ3_XS IQ3_S IQ3_M"
_IQ4 = "IQ4_NL IQ4_XS"

# The mixes. A row is (recipes, conditions of `_Mix`, format). The first row that names the recipe
# and whose conditions all hold decides. With no such row, the tensor takes the base format.
_Row = tuple[str, str, str]

# fmt: off
_ALL_ROLES: list[_Row] = [
    ("MXFP4_MOE",                    "stacked",             BASE),
    ("MXFP4_MOE",                    "",                    "Q8_0"),
]
_QUERY_OR_KEY: list[_Row] = [
    ("IQ3_XS",                       "",                    "IQ3_XXS"),
    ("IQ3_XXS",                      "",                    "IQ2_S"),
]
# With eight experts, keys and values are so small a share of the file that bits are cheap there.
_KEY_OR_VALUE: list[_Row] = [
    (_TINY,                          "8-experts",           "Q4_K"),
    (ANY,                            "8-experts",           "Q8_0"),
]
_GATE_OR_UP: list[_Row] = [
    ("IQ3_XS",                       "middle",              "IQ3_XXS"),
]
_BY_ROLE: dict[str, list[_Row]] = {
    "head": [
        ("Q8_0",                     "",                    BASE),
        (ANY,                        "unfit-rows",          "Q8_0"),
        (ANY,                        "falcon",              "Q8_0"),
        (f"{_TINY} IQ3_XXS",         "",                    "Q5_K"),
        (ANY,                        "",                    "Q6_K"),
    ],
    "embedding": [
        (f"{_IQ1} {_IQ2_LOW}",       "",                    "Q2_K"),
        (f"{_IQ2_HIGH} IQ3_XXS",     "",                    "IQ3_S"),
        ("TQ1_0 TQ2_0 Q2_0",         "",                    "Q4_K"),
    ],
    "steering": [(ANY, "", "Q8_0")],
    "query": _QUERY_OR_KEY,
    "key": _KEY_OR_VALUE + _QUERY_OR_KEY,
    "value": [
        *_KEY_OR_VALUE,
        (_TINY,                      "grouped",             "Q4_K"),
        (_TINY,                      "4+experts",           "Q4_K"),
        (f"{_IQ1} {_IQ2_LOW}",       "",                    "Q2_K"),
        (_IQ2_HIGH,                  "",                    "IQ3_S"),
        ("Q4_K_M Q5_K_M",            "favoured-value",      "Q6_K"),
        # At 70B, whatever the rows below would make Q3_K or Q4_K is raised.
        ("Q2_K Q3_K_S Q3_K_M",       "70b",                 "Q5_K"),
        ("Q4_K_S Q4_K_M IQ3_M",      "70b",                 "Q5_K"),
        (f"Q2_K_S {_IQ3}",           "70b grouped",         "Q5_K"),
        (f"Q2_K Q2_K_S {_IQ3}",      "grouped",             "Q4_K"),
        ("Q2_K",                     "",                    "Q3_K"),
        ("IQ3_XXS",                  "no-imatrix",          "IQ3_S"),
        ("Q3_K_M",                   "first-2",             "Q5_K"),
        ("Q3_K_M IQ3_M",             "",                    "Q4_K"),
        ("Q3_K_L",                   "",                    "Q5_K"),
        (_IQ4,                       "grouped",             "Q5_K"),
        ("Q4_K_S",                   "first-4",             "Q5_K"),
    ],
    "attention_out": [
        (_TINY,                      "8-experts",           "Q5_K"),
        (_IQ1,                       "",                    "IQ2_XXS"),
        (_IQ2_HIGH,                  "",                    "IQ3_S"),
        ("Q3_K_L",                   "falcon",              "Q4_K"),
        (ANY,                        "falcon",              BASE),
        (f"{_IQ3} {_IQ4} Q2_K",      "8-experts",           "Q5_K"),
        ("Q3_K_S Q3_K_M",            "8-experts",           "Q5_K"),
        ("Q4_K_S Q4_K_M",            "8-experts",           "Q5_K"),
        (ANY,                        "8-experts",           BASE),
        ("Q2_K",                     "",                    "Q3_K"),
        ("IQ3_XXS",                  "",                    "IQ3_S"),
        ("Q3_K_M IQ3_M",             "",                    "Q4_K"),
        ("Q3_K_L",                   "",                    "Q5_K"),
    ],
    "gate": _GATE_OR_UP,
    "up": _GATE_OR_UP,
    "down": [
        (f"{_IQ1} {_IQ2_LOW}",       "first-eighth",        "Q2_K"),
        (_IQ2_HIGH,                  "first-eighth",        "IQ3_S"),
        ("Q3_K_M",                   "earliest",            "Q5_K"),
        ("Q3_K_M",                   "falcon favoured",     "Q4_K"),
        ("Q3_K_L",                   "falcon",              "Q4_K"),
        ("Q4_K_M",                   "falcon earliest",     "Q6_K"),
        ("Q4_K_M",                   "falcon favoured",     "Q5_K"),
        ("Q3_K_M Q4_K_S Q4_K_M",     "falcon",              BASE),
        ("Q2_K",                     "",                    "Q3_K"),
        ("Q2_K_S IQ3_M",             "early",               "Q4_K"),
        ("IQ3_XXS",                  "no-imatrix early",    "Q4_K"),
        ("IQ3_XXS",                  "no-imatrix",          "Q3_K"),
        ("IQ3_M",                    "8-experts favoured",  "Q4_K"),
        ("Q3_K_M",                   "",                    "Q4_K"),
        ("Q3_K_L",                   "",                    "Q5_K"),
        (_IQ4,                       "no-imatrix early",    "Q5_K"),
        ("Q4_K_S",                   "early",               "Q5_K"),
        ("Q4_K_M Q5_K_M",            "favoured",            "Q6_K"),
        ("Q4_0",                     "imatrix early",       "Q4_1"),
        ("Q5_0",                     "imatrix early",       "Q5_1"),
    ],
    "other": [],
}
# fmt: on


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
    output_type: str | None = None,
    embedding_type: str | None = None,
    notes: Notes | None = None,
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
    given = {"head": output_type, "embedding": embedding_type}
    forced = {role: format_name(to) for role, to in given.items() if to is not None}
    base = recipe.base
    has_mix = base is not None and _BLOCK_SIZES[base] > 1 and not pure
    if overrides and not has_mix and notes is not None:
        cause = "a pure recipe" if pure else recipe.name
        notes.append(f"Tensor types by name have no effect with {cause}.")

    roles = {name: _role(name) for name in writing_order(tensors)}
    mix = _Mix(metadata, list(roles.values()).count("value"), has_imatrix)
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
            role = "head" if role == "embedding" and "output.weight" not in tensors else role
            wanted = forced.get(role) or mix.next_format(recipe.name, base, role, name, shape)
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
    return sorted(names, key=lambda name: (_layer_number(name), name))


def fallback(format: str, columns: int) -> str:
    """`format`, or its fallback if rows of `columns` weights are no multiple of its block."""
    format = format_name(format)
    candidates = (format, _FALLBACKS.get(format, "IQ4_NL"), "F16")
    return next(name for name in candidates if columns % _BLOCK_SIZES[name] == 0)


def needs_imatrix(name: str, format: str, recipe: str | None = None) -> bool:
    """Whether a format is useless for this tensor without importance weights."""
    if _role(name) in ("head", "embedding"):
        return False
    return format in _NEED_IMATRIX or (recipe, format) == ("Q2_K_S", "Q2_K")


def _role(name: str) -> str:
    return next(role for role, pattern in _ROLES.items() if re.search(pattern, name))


def _layer_number(name: str) -> int:
    """The layer of a tensor, or -1 outside the layers, which sorts those first."""
    layer = layer_of(name)
    return -1 if layer is None else layer


class _Mix:
    """Applies the mixes' rows to the tensors of one model, which must come in writing order."""

    def __init__(self, metadata: Mapping[str, Any], value_tensors: int, has_imatrix: bool) -> None:
        architecture = str(metadata.get("general.architecture"))

        def count(key: str, default: int = 0) -> int:
            value = metadata.get(name := f"{architecture}.{key}", default)
            try:
                return int(value[0] if isinstance(value, list | tuple) else value)
            except (TypeError, ValueError, IndexError, OverflowError):
                message = f"Metadata key {name} is {value!r:.40}, but must be a count."
                raise SourceError(message) from None

        self._layers, heads = count("block_count"), count("attention.head_count")
        key_heads, self._experts = count("attention.head_count_kv", heads), count("expert_count")
        self._value_tensors, self._seen = value_tensors, Counter[str]()
        # LLaMA 65B has 80 layers too, but no grouped queries.
        is_llama_65b = architecture.startswith("llama") and heads == key_heads
        self._conditions = {
            "imatrix": has_imatrix,
            "no-imatrix": not has_imatrix,
            "grouped": key_heads != 0 and heads // key_heads >= 4,  # in layer 0
            "4+experts": self._experts >= 4,
            "8-experts": self._experts == 8,
            "falcon": architecture == "falcon",
            "70b": self._layers == _DEPTH_AT_70B.get(architecture) and not is_llama_65b,
        }

    def next_format(self, recipe: str, base: str, role: str, name: str, shape: tuple) -> str:
        """The format of the next tensor, before any fallback."""
        layers, ordinal = self._layers, self._seen[role]
        self._seen[role] += 1
        # llama-quantize reads the layer from the name only if the model has experts. Otherwise it
        # assumes that each layer has one tensor of each role, and counts them.
        layer = _layer_number(name) if self._experts > 1 else ordinal
        holds = self._conditions | {
            "stacked": len(shape) > 2 and shape[-3] > 1,
            "unfit-rows": shape[-1] % _BLOCK_SIZES[base] != 0,
            "earliest": layer < layers // 16,
            "early": layer < layers // 8,
            "middle": layers // 8 <= layer < 7 * layers // 8,
            "favoured": _favoured(layer, layers),
            # The ordinal differs from the layer where a layer has no such tensor, or several.
            "first-2": ordinal < 2,
            "first-4": ordinal < 4,
            "first-eighth": ordinal < layers // 8,
            "favoured-value": _favoured(ordinal, self._value_tensors),
        }
        for recipes, conditions, format in _ALL_ROLES + _BY_ROLE[role]:
            is_named = recipes == ANY or recipe in recipes.split()
            if is_named and all(holds[condition] for condition in conditions.split()):
                return base if format == BASE else format
        return base


def _favoured(index: int, count: int) -> bool:
    """Whether this one of `count` gets more bits: the first and last eighths, and every third."""
    is_in_middle = count // 8 <= index < 7 * count // 8
    return not is_in_middle or (index - count // 8) % 3 == 2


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
