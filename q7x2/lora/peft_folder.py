"""Reading a PEFT adapter's folder: its settings, and its tensors under transformers' names."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from q7x2.errors import SourceError, UnsupportedError
from q7x2.io.container import Container
from q7x2.io.known_keys import ADAPTER_CONFIG
from q7x2.io.settings import Settings
from q7x2.io.sources import PEFT_CONFIG
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.io.text import read_json

MERGE_WITH_PEFT = "Merge it with PEFT's merge_and_unload(), and convert the result."
# The parameters of a module of stacked experts, in the order in which PEFT wraps them.
EXPERT_PARAMETERS = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")

_DEFAULT_RANK = _DEFAULT_ALPHA = 8  # as in PEFT
# What wrappers add to a tensor's name: PEFT's own, torch.compile's, FSDP's and checkpointing's.
_WRAPPERS = re.compile(
    r"base_model\.model\.|_orig_mod\.|_(checkpoint|fsdp)_wrapped_module\.|base_layer\."
    r"|modules_to_save\.(default\.)?|token_adapter\."
)
_PART = re.compile(
    r"(.+)\.(?:lora_(A|B|embedding_A|embedding_B|magnitude_vector)|trainable_tokens_(delta))"
    r"(?:\.default)?(?:\.weight)?"
)
_UNSET: tuple[object, ...] = (False, "", [], {})
_OLDER = re.compile(r"0\.1?\d\.")  # than 0.20
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# `re` has no time limit, so a pattern is judged by the ways in which it could backtrack.
_WAYS = {r"\\d[*+]": 3, r"(?<!\\d)[*+]|\{": 30, r"\?": 2}
_MOST_WAYS = 10**7


class Pair(NamedTuple):
    """A module's factors. PEFT adds `scale * b @ a` to a projection `[N, K]`.

    For an embedding `[V, K]` it adds the transpose, so `a` is `[rank, V]` and `b` is `[K, rank]`.
    For E stacked experts, `a` is `[E * rank, K]` and `b` is `[N, rank * E]`.

    Attributes:
        magnitude: DoRA's norm for each output of the sum.
        may_be_swapped: Older versions of PEFT took stacked experts' outputs for their inputs.
    """

    a: Tensor
    b: Tensor
    rank: int
    scale: float
    is_embedding: bool
    magnitude: Tensor | None
    may_be_swapped: bool


class Rows(NamedTuple):
    """The rows of an embedding or a head that were trained, and their new values."""

    tokens: list[int]
    values: Tensor


@dataclass(frozen=True)
class Peft:
    """An adapter's tensors, unread, by the name of the model's tensor that each changes.

    Attributes:
        whole: Tensors that replace the model's: those of `modules_to_save`, trained biases, and
            the copy of the embeddings that PEFT saves when they are adapted or resized.
    """

    folder: Path
    is_remote: bool
    config: Settings
    pairs: dict[str, Pair]
    rows: dict[str, Rows]
    whole: dict[str, Tensor]

    @property
    def alpha(self) -> float:
        return _alpha(self.config)

    @property
    def names(self) -> list[str]:
        return [*self.pairs, *self.rows, *self.whole]

    @property
    def needs_weights(self) -> bool:
        """Whether its change to the base depends on the base's weights."""
        return bool(self.whole or self.rows) or any(x.magnitude for x in self.pairs.values())

    @property
    def base(self) -> str | None:
        """The path or Hub id of the model that it was trained on, if it says."""
        name = self.config.values.get("base_model_name_or_path")
        return name.strip() or None if isinstance(name, str) else None

    def was_trained(self, name: str) -> bool:
        """Whether a whole tensor is in `modules_to_save`, and is not just a copy."""
        listed = self.config.items("modules_to_save", [])
        return any(str(module) in name for module in listed)


def read_peft(container: Container) -> Peft:
    """Refuses, by name, any setting or tensor that would make a merge wrong."""
    assert container.folder is not None
    path = container.folder / PEFT_CONFIG
    config = Settings(read_json(path), str(path))
    _check_settings(config)

    parts: dict[tuple[str, str], dict[str, Tensor]] = {}
    rows, whole = {}, {}
    for own_name, stored in container.tensors.items():
        name, tensor = _WRAPPERS.sub("", own_name), Tensor.stored(stored)
        if ".original_module." in name:  # the untrained twin of a module in `modules_to_save`
            continue
        if stored.format not in FLOAT_FORMATS:
            raise UnsupportedError(
                f"Tensor {own_name!r:.200} in {container.origin} is {stored.format}, not floats."
            )
        if 0 in stored.shape:
            raise SourceError(
                f"Tensor {own_name!r:.200} in {container.origin} is empty, as DeepSpeed's ZeRO-3 "
                "leaves it. Save the adapter again, with all its shards gathered."
            )
        if (match := _PART.fullmatch(name)) and match[3]:
            rows[f"{match[1]}.weight"] = _rows(match[1], tensor, config)
        elif match:
            parts.setdefault(_target(match[1], own_name, config), {})[match[2]] = tensor
        elif ".lora_" in name:
            raise UnsupportedError(
                f"{container.origin} has the tensor {own_name!r:.200}, which is no part of a plain "
                f"LoRA adapter. {MERGE_WITH_PEFT}"
            )
        else:
            whole[name] = tensor
    pairs = {name: _pair(target, found, config) for (name, target), found in parts.items()}
    if not (pairs or rows or whole):
        raise SourceError(f"{container.origin} holds an adapter with no tensors. Save it again.")
    return Peft(container.folder, bool(container.remote_bytes), config, pairs, rows, whole)


def _check_settings(config: Settings) -> None:
    if "lora_parameters" in config:
        raise UnsupportedError(
            f"{config.origin} is an MLX adapter's, not PEFT's. Merge it with mlx_lm.fuse, and "
            "convert the result."
        )
    if (kind := config.text("peft_type")) != "lora":
        raise UnsupportedError(
            f"{config.origin} has peft_type {kind.upper()!r:.40}, and not LORA. {MERGE_WITH_PEFT}"
        )
    # Any key of a newer PEFT may be another variant.
    unknown = {key: _UNSET for key in config.values if key not in ADAPTER_CONFIG}
    keys = ADAPTER_CONFIG._replace(refused={**ADAPTER_CONFIG.refused, **unknown})
    keys.check(config, MERGE_WITH_PEFT)
    if (start := config.values.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise UnsupportedError(
            f"{config.origin} has init_lora_weights {start!r:.40}, with which PEFT also changes "
            f"the base model's weights. {MERGE_WITH_PEFT}"
        )
    for patterns in map(config.section, ("rank_pattern", "alpha_pattern")):
        for key in patterns.values:
            _check_pattern(key, patterns)


def _check_pattern(key: str, patterns: Settings) -> None:
    ways = math.prod(each ** len(re.findall(syntax, key)) for syntax, each in _WAYS.items())
    ways *= math.prod(group.count("|") + 1 for group in key.split("("))
    if ways > _MOST_WAYS or re.search(r"\)[*+{]", key):
        raise UnsupportedError(
            f"{patterns.origin} has the key {key!r:.80}, which repeats a group or has so many "
            "repeats that matching it may never end. Simplify it, or name the modules."
        )
    try:
        re.compile(rf"(.*\.)?({key})")
    except (re.error, OverflowError, RecursionError) as error:
        raise patterns.error(f"has the key {key!r:.80}, which is no regex: {error}") from None


def _target(module: str, own_name: str, config: Settings) -> tuple[str, str]:
    """The tensor that a module's factors change, and what PEFT's patterns call it.

    With `target_parameters`, PEFT wraps a module once for each parameter, and saves none's name.
    """
    targets = tuple(f".{target}" for target in config.items("target_parameters", []))
    leaves = EXPERT_PARAMETERS if module.endswith(".experts") else ("weight",)
    wrapped = [name for leaf in leaves if f".{(name := f'{module}.{leaf}')}".endswith(targets)]
    depth = own_name.rpartition(module.rpartition(".")[2])[2].count(".base_layer")
    return (wrapped[-1 - depth],) * 2 if depth < len(wrapped) else (f"{module}.weight", module)


def _pair(target: str, found: dict[str, Tensor], config: Settings) -> Pair:
    ranks, alphas = config.section("rank_pattern"), config.section("alpha_pattern")
    key = _pattern_for(target, ranks)
    rank = config.count("r", _DEFAULT_RANK) if key is None else ranks.count(key)
    key = _pattern_for(target, alphas)
    alpha = _alpha(config) if key is None else alphas.number(key, signed=True)

    is_embedding, magnitude = "embedding_A" in found, found.get("magnitude_vector")
    a, b = (found.get("embedding_" * is_embedding + factor) for factor in "AB")
    if a is not None and len(a.shape) > 2:
        raise UnsupportedError(
            f"The adapter changes the convolution {target!r:.200}. {MERGE_WITH_PEFT}"
        )
    if a is None or b is None or (len(a.shape), len(b.shape)) != (2, 2):
        raise SourceError(
            f"The adapter in {Path(config.origin).parent} has no two matrices lora_A and lora_B "
            f"for {target!r:.200}. Save it again, with all its shards gathered."
        )
    is_parameter = target.endswith((".weight", *(f".experts.{x}" for x in EXPERT_PARAMETERS)))
    if a.shape[0] != b.shape[1] or (a.shape[0] % rank if is_parameter else a.shape[0] != rank):
        raise config.error(
            f"gives {target!r:.200} rank {rank}, but its factors are {a.shape} and {b.shape}"
        )
    if (is_dora := config.flag("use_dora", False)) != (magnitude is not None):
        has = "no" if is_dora else "a"
        raise config.error(
            f"has use_dora {is_dora}, but {target!r:.200} has {has} lora_magnitude_vector"
        )
    divisor = math.sqrt(rank) if config.flag("use_rslora", False) else rank
    is_older = bool(_OLDER.match(config.text("peft_version", "0.0.0")))
    return Pair(a, b, rank, alpha / divisor, is_embedding, magnitude, is_older)


def _rows(module: str, values: Tensor, config: Settings) -> Rows:
    tokens = config.values.get("trainable_token_indices")
    if isinstance(tokens, dict):
        tokens = next((own for name, own in tokens.items() if module.endswith(name)), None)
    is_list = isinstance(tokens, list) and all(type(i) is int and i >= 0 for i in tokens)
    if tokens is None or not is_list or (len(set(tokens)), len(tokens)) != values.shape[:1] * 2:
        raise config.error(
            f"has no trainable_token_indices for the rows {values.shape} of {module!r:.200}"
        )
    return Rows(tokens, values)


def _alpha(config: Settings) -> float:
    return config.number("lora_alpha", float(_DEFAULT_ALPHA), signed=True)


def _pattern_for(module: str, patterns: Settings) -> str | None:
    """The first key that, as a regex, matches the end of the module's name from a dot on."""
    return next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
