"""A LoRA adapter as PEFT saves it: adapter_config.json and adapter_model.safetensors.

Names here are those of the Hugging Face model. `peft_mapping` translates them to GGUF's.
"""

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from q7x2.errors import ArgumentError, SourceError, UnsupportedError
from q7x2.io.container import Container
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.settings import Settings
from q7x2.io.sources import PEFT_CONFIG, PEFT_WEIGHTS, hub_id_of, is_peft
from q7x2.io.tensor import FLOAT_FORMATS, Tensor
from q7x2.io.text import read_json

_DEFAULT_RANK = _DEFAULT_ALPHA = 8  # as in PEFT
# What wrappers add to a tensor's name: PEFT's own, torch.compile's and activation checkpointing's.
_WRAPPERS = re.compile(
    r"base_model\.model\.|_orig_mod\.|_checkpoint_wrapped_module\.|base_layer\."
    r"|modules_to_save\.(default\.)?"
)
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])(?:\.default)?\.weight|embedding_([AB])(?:\.default)?)")
# Settings under which an adapter is more than a product of two factors on unchanged weights.
_VARIANTS = re.compile(
    r"lora_bias|layer_replication|trainable_token_indices|target_parameters|"
    r"alora_invocation_tokens|use_(?!rslora$)\w+|(?!eva_|loftq_|corda_|megatron_|runtime_)\w+_config"
)
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


class Pair(NamedTuple):
    """A module's factors. PEFT adds `scale * b @ a` to a projection `[N, K]`.

    For an embedding `[V, K]` it adds the transpose, so `a` is `[rank, V]` and `b` is `[K, rank]`.
    """

    a: Tensor
    b: Tensor
    scale: float
    is_embedding: bool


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
    whole: dict[str, Tensor]

    @property
    def alpha(self) -> float:
        return _alpha(self.config)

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
    """Refuses, by name, any setting or tensor that would make a plain merge wrong."""
    assert container.folder is not None
    path = container.folder / PEFT_CONFIG
    config = Settings(read_json(path), str(path))
    _check_plain(config)

    halves: dict[tuple[str, bool], dict[str, Tensor]] = {}
    whole = {}
    for own_name, stored in container.tensors.items():
        name, tensor = _WRAPPERS.sub("", own_name), Tensor.stored(stored)
        if ".original_module." in name:  # the untrained twin of a module in `modules_to_save`
            continue
        if stored.format not in FLOAT_FORMATS:
            raise UnsupportedError(
                f"Tensor {own_name!r:.200} in {container.origin} is {stored.format}, not floats."
            )
        if match := _FACTOR.fullmatch(name):
            halves.setdefault((match[1], bool(match[3])), {})[match[2] or match[3]] = tensor
        elif ".lora_" in name:
            raise UnsupportedError(
                f"{container.origin} has the tensor {own_name!r:.200}, which is no part of a plain "
                "LoRA adapter. Merge it with PEFT's merge_and_unload(), and convert the result."
            )
        else:
            whole[name] = tensor
    pairs = {
        f"{module}.weight": _pair(module, found, is_embedding, config)
        for (module, is_embedding), found in halves.items()
    }
    if not (pairs or whole):
        raise SourceError(f"{container.origin} holds an adapter with no tensors. Save it again.")
    return Peft(container.folder, bool(container.remote_bytes), config, pairs, whole)


def _check_plain(config: Settings) -> None:
    remedy = "Merge it with PEFT's merge_and_unload(), and convert the result."
    if (kind := config.text("peft_type")) != "lora":
        raise UnsupportedError(
            f"{config.origin} has peft_type {kind.upper()!r:.40}, and not LORA. {remedy}"
        )
    for key, value in config.values.items():
        if _VARIANTS.fullmatch(key) and value:
            if key.startswith("use_") and isinstance(value, str):
                config.flag(key)  # raises: "false" in quotes would count as true
            raise UnsupportedError(f"{config.origin} sets {key:.60}, which q7x2 lacks. {remedy}")
    if (start := config.values.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise UnsupportedError(
            f"{config.origin} has init_lora_weights {start!r:.40}, with which PEFT also changes "
            f"the base model's weights. {remedy}"
        )


def _pair(module: str, found: dict[str, Tensor], is_embedding: bool, config: Settings) -> Pair:
    ranks, alphas = config.section("rank_pattern"), config.section("alpha_pattern")
    key = _pattern_for(module, ranks)
    rank = config.count("r", _DEFAULT_RANK) if key is None else ranks.count(key)
    key = _pattern_for(module, alphas)
    alpha = _alpha(config) if key is None else alphas.number(key, signed=True)

    a, b = found.get("A"), found.get("B")
    if a is None or b is None or (len(a.shape), len(b.shape)) != (2, 2):
        raise SourceError(
            f"The adapter in {Path(config.origin).parent} has no two matrices lora_A and lora_B "
            f"for {module!r:.200}. Save it again, with all its shards gathered."
        )
    if not a.shape[0] == b.shape[1] == rank:
        raise config.error(
            f"gives {module!r:.200} rank {rank}, but its factors are {a.shape} and {b.shape}"
        )
    divisor = math.sqrt(rank) if config.flag("use_rslora", False) else rank
    return Pair(a, b, alpha / divisor, is_embedding)


def _alpha(config: Settings) -> float:
    return config.number("lora_alpha", float(_DEFAULT_ALPHA), signed=True)


def _pattern_for(module: str, patterns: Settings) -> str | None:
    """The first key that, as a regex, matches the end of the module's name from a dot on."""
    for key in patterns.values:
        try:
            if re.fullmatch(rf"(.*\.)?({key})", module):
                return key
        except re.error as error:
            raise patterns.error(f"has the key {key!r:.80}, which is no regex: {error}") from None
    return None


def base_of(peft: Peft) -> StrPath:
    """The source that the adapter names as its base model."""
    remedy = "Give the model that it was trained on with --base (base= in Python)."
    if peft.base is None:
        raise ArgumentError(f"{peft.config.origin} does not name its base model. {remedy}")
    if hub_id_of(peft.base) is not None:
        revision = peft.config.values.get("revision")
        return f"{peft.base}@{revision}" if revision else peft.base
    if not os.path.exists(expand_home(peft.base)):  # noqa: PTH110 (Path.exists can raise)
        raise SourceError(
            f"{peft.config.origin} names the base model {peft.base!r:.200}, which is not on this "
            f"machine. {remedy}"
        )
    return peft.base


def open_adapter(source: StrPath, opener: Callable[[StrPath], Container]) -> Container:
    """Open a GGUF adapter, a PEFT folder or either of its two files, or a Hub id of one."""
    if isinstance(source, str | os.PathLike) and hub_id_of(source) is None:
        path = expand_home(source)
        folder = path.parent if path.name == PEFT_CONFIG else path
        if os.path.lexists(folder / PEFT_WEIGHTS):  # the folder may hold a model too
            source = folder / PEFT_WEIGHTS
    container = opener(source)
    if container.kind == "safetensors" and not is_peft(container):
        raise SourceError(
            f"{container.origin} is not a LoRA adapter. Give a GGUF adapter, or a folder with "
            f"PEFT's {PEFT_CONFIG} and {PEFT_WEIGHTS}."
        )
    return container
