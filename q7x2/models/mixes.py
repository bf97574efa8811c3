"""The rules by which a recipe gives some tensors a format other than its base.

They are llama-quantize's (release b9222), written as tables.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto


class Role(Enum):
    """What a matrix does in the model."""

    HEAD = auto()  # the output matrix, or the embeddings where they serve as one
    EMBEDDING = auto()
    QUERY = auto()
    KEY = auto()
    VALUE = auto()  # also any fused matrix that holds the values
    ATTENTION_OUT = auto()
    GATE = auto()
    UP = auto()
    DOWN = auto()
    OTHER = auto()


@dataclass(frozen=True)
class ModelTraits:
    """What the rules know about the whole model."""

    layers: int
    experts: int
    queries_per_key: int  # in layer 0
    value_tensors: int  # how many tensors have the role VALUE
    is_falcon: bool
    is_70b: bool
    has_imatrix: bool


@dataclass(frozen=True)
class TensorTraits:
    """What the rules know about one tensor."""

    model: ModelTraits
    role: Role
    layer: int
    ordinal: int  # how many earlier tensors of this role the mix has given a format
    is_stacked: bool  # it holds several experts
    fits_base: bool  # its rows are a multiple of the base format's block


Condition = Callable[[TensorTraits], bool]


def _favoured(index: int, count: int) -> bool:
    """Whether this one of `count` gets more bits: the first and last eighths, and every third."""
    is_in_middle = count // 8 <= index < 7 * count // 8
    return not is_in_middle or (index - count // 8) % 3 == 2


# The words that the rows below use in their middle column.
CONDITIONS: dict[str, Condition] = {
    "imatrix": lambda t: t.model.has_imatrix,
    "no-imatrix": lambda t: not t.model.has_imatrix,
    "grouped": lambda t: t.model.queries_per_key >= 4,
    "4+experts": lambda t: t.model.experts >= 4,
    "8-experts": lambda t: t.model.experts == 8,
    "falcon": lambda t: t.model.is_falcon,
    "70b": lambda t: t.model.is_70b,
    "stacked": lambda t: t.is_stacked,
    "unfit-rows": lambda t: not t.fits_base,
    # By layer.
    "earliest": lambda t: t.layer < t.model.layers // 16,
    "early": lambda t: t.layer < t.model.layers // 8,
    "middle": lambda t: t.model.layers // 8 <= t.layer < 7 * t.model.layers // 8,
    "favoured": lambda t: _favoured(t.layer, t.model.layers),
    # By ordinal. These differ from the layer where a layer has no such tensor, or several.
    "first-2": lambda t: t.ordinal < 2,
    "first-4": lambda t: t.ordinal < 4,
    "first-eighth": lambda t: t.ordinal < t.model.layers // 8,
    "favoured-value": lambda t: _favoured(t.ordinal, t.model.value_tensors),
}

ANY = "*"  # every recipe
BASE = "base"  # the recipe's base format
_IQ1 = "IQ1_S IQ1_M"
_IQ2_LOW = "IQ2_XXS IQ2_XS"
_IQ2_HIGH = "IQ2_S IQ2_M"
_TINY = f"{_IQ1} {_IQ2_LOW} {_IQ2_HIGH}"
_IQ3 = "IQ3_XXS IQ3_XS IQ3_S IQ3_M"
_IQ4 = "IQ4_NL IQ4_XS"

# A row is (recipes, conditions, format). The first row that names the recipe and whose conditions
# all hold decides. With no such row, the tensor takes the recipe's base format.
Row = tuple[str, str, str]

# fmt: off
_ALL_ROLES: list[Row] = [
    ("MXFP4_MOE",                    "stacked",             BASE),
    ("MXFP4_MOE",                    "",                    "Q8_0"),
]
_QUERY_OR_KEY: list[Row] = [
    ("IQ3_XS",                       "",                    "IQ3_XXS"),
    ("IQ3_XXS",                      "",                    "IQ2_S"),
]
# With eight experts, keys and values are so small a share of the file that bits are cheap there.
_KEY_OR_VALUE: list[Row] = [
    (_TINY,                          "8-experts",           "Q4_K"),
    (ANY,                            "8-experts",           "Q8_0"),
]
_GATE_OR_UP: list[Row] = [
    ("IQ3_XS",                       "middle",              "IQ3_XXS"),
]
_BY_ROLE: dict[Role, list[Row]] = {
    Role.HEAD: [
        ("Q8_0",                     "",                    BASE),
        (ANY,                        "unfit-rows",          "Q8_0"),
        (ANY,                        "falcon",              "Q8_0"),
        (f"{_TINY} IQ3_XXS",         "",                    "Q5_K"),
        (ANY,                        "",                    "Q6_K"),
    ],
    Role.EMBEDDING: [
        (f"{_IQ1} {_IQ2_LOW}",       "",                    "Q2_K"),
        (f"{_IQ2_HIGH} IQ3_XXS",     "",                    "IQ3_S"),
        ("TQ1_0 TQ2_0 Q2_0",         "",                    "Q4_K"),
    ],
    Role.QUERY: _QUERY_OR_KEY,
    Role.KEY: _KEY_OR_VALUE + _QUERY_OR_KEY,
    Role.VALUE: [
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
    Role.ATTENTION_OUT: [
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
    Role.GATE: _GATE_OR_UP,
    Role.UP: _GATE_OR_UP,
    Role.DOWN: [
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
    Role.OTHER: [],
}
# fmt: on


def mixed_format(recipe: str, base: str, tensor: TensorTraits) -> str:
    """The format that a recipe's mix gives a tensor, before any fallback."""
    for recipes, conditions, format in _ALL_ROLES + _BY_ROLE[tensor.role]:
        is_named = recipes == ANY or recipe in recipes.split()
        if is_named and all(CONDITIONS[name](tensor) for name in conditions.split()):
            return base if format == BASE else format
    return base
