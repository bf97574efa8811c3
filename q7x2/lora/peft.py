"""Reading a PEFT adapter, and translating it by its model's family table.

A rule that reorders a matrix's rows reorders those of `b`, and one for its columns those of `a`.
"""

import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from q7x2.errors import Error, SourceError, UnsupportedError
from q7x2.io.container import Container
from q7x2.io.names import EMBEDDING, HEAD, layer_of, split_layer
from q7x2.io.paths import expand_home
from q7x2.io.settings import Settings
from q7x2.io.sources import (
    PEFT_CONFIG,
)
from q7x2.io.spellings import is_beside, split_encoder_names, text_model_names
from q7x2.io.tensor import FLOAT_FORMATS, MisshapenError, Tensor
from q7x2.io.text import read_json
from q7x2.lora.adapter import Adapter, LowRank, for_another_model
from q7x2.models.expected import expected_tensors, spare_names
from q7x2.models.families import family_of_config
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.mapping.common import EXPERT_STACKS
from q7x2.models.mapping.family import Rule
from q7x2.models.mapping.translation import (
    Translator,
    by_expert,
    candidates,
    layer_spec_of,
    source_shape,
)
from q7x2.models.spec import LayerSpec, ModelSpec
from q7x2.models.weights.tensor_spec import TensorSpec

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

_ENCODER_PREFIX = re.compile(r"(.*?)(embeddings|encoder|pooler)\.")
_ROWS_AT_ONCE = 1024
# A copy of the base's embedding may have passed through bfloat16 or float16 in training.
_RELATIVE, _ABSOLUTE = 2**-7, 2**-24
_CLASSIFIER = Settings({"architectures": ["ForSequenceClassification"]}, "")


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


def peft_adapter(peft: Peft, base: Bindings[ModelSpec], is_base_remote: bool) -> Adapter:
    """The adapter's changes to the model `base`. Raises if it does not fit.

    Saved copies of the base's own tensors are dropped, which means reading both. While either is
    on the Hub, whatever was not trained and has the base's shape is taken for a copy.
    """
    _check_family(peft, base)
    names = [*peft.pairs, *peft.whole]
    own_names = _standard_names(names, base.spec)
    pairs = {new: peft.pairs[old] for new, old in own_names.items() if old in peft.pairs}
    saved = {new: peft.whole[old] for new, old in own_names.items() if old in peft.whole}
    rules, spec = (*base.family.rules, *EXPERT_STACKS), _adapted_spec(base, saved)

    whole, factors, used = {}, {}, set[str]()
    translator = Translator(rules, saved, {})
    for name, expected in expected_tensors(spec).items():
        if name not in base.tensors and name != HEAD:
            continue
        try:
            if translator.has(name):
                whole[name] = _whole(name, expected, spec, translator)
            if expected.is_matrix and (found := _low_rank(name, expected, spec, rules, pairs)):
                factors[name], sources = found
                used.update(sources)
        except MisshapenError as error:
            raise for_another_model(peft.folder, str(error).removesuffix(".")) from None

    # A model may store tensors that it never uses, such as an embedder's pooler.
    idle = {source for name in spare_names(spec) for _, source in candidates(rules, name)}
    unused = {*translator.unused(), *(pairs.keys() - used)} - idle
    placed = {old for new, old in own_names.items() if new not in unused}
    beside = [name for name in names if is_beside(name)]
    if strays := [name for name in names if name not in placed and name not in beside]:
        evidence = f"it changes {strays[0]!r:.200}, which has no place in this model"
        raise for_another_model(peft.folder, evidence)
    _check_depth(peft, base, factors, rules)
    if base.spec.tied:
        _share_with_head(peft, whole, factors)

    def is_copy(name: str, tensor: Tensor) -> bool:
        original = base.tensors.get(name) or base.tensors[EMBEDDING]  # a tied head is that
        if tensor.shape != original.shape or peft.was_trained(tensor.sources[0]):
            return False
        is_remote = peft.is_remote or is_base_remote
        return len(tensor.shape) == 2 and (is_remote or _are_close(tensor, original))

    whole = {name: tensor for name, tensor in whole.items() if not is_copy(name, tensor)}
    notes = [
        f"Only the adapter's changes to the text model are applied. Left out: "
        f"{len(beside)} tensors, such as {first!r:.200}."
        for first in beside[:1]
    ]
    return Adapter(peft.folder, spec.architecture, peft.alpha, factors, whole, beside, notes=notes)


def _standard_names(names: Collection[str], spec: ModelSpec) -> dict[str, str]:
    """The adapter's name for each tensor, by the name that the family's table knows."""
    if spec.encoder is None:
        return text_model_names(names)
    prefix = next((match[1] for match in map(_ENCODER_PREFIX.match, names) if match), "")
    return split_encoder_names(set(names), prefix, _CLASSIFIER)[0]


def _adapted_spec(base: Bindings, saved: Mapping[str, Tensor]) -> ModelSpec:
    """The spec with a head of its own, and with the vocabulary of any saved embedding."""
    sources = (source for _, source in candidates(base.family.rules, EMBEDDING))
    embedding = next((saved[source] for source in sources if source in saved), None)
    rows = embedding.shape[0] if embedding and embedding.shape else base.spec.vocab_size
    return replace(base.spec, tied=False, vocab_size=rows)


def _whole(name: str, expected: TensorSpec, spec: ModelSpec, translator: Translator) -> Tensor:
    tensor, missing = translator.translate(name, expected, spec)
    if tensor is None:
        raise UnsupportedError(
            f"The adapter saves some experts of {name!r} whole, but not {missing[0]!r}."
        )
    return tensor


def _low_rank(
    name: str,
    expected: TensorSpec,
    spec: ModelSpec,
    rules: tuple[Rule, ...],
    pairs: dict[str, Pair],
) -> tuple[LowRank, list[str]] | None:
    """The change to a GGUF matrix and the names that it comes from, or None if there is none."""
    layer = layer_spec_of(spec, name)
    for rule, pattern in candidates(rules, name):
        sources, part = by_expert(pattern, expected)
        if not (present := [source for source in sources if source in pairs]):
            continue
        found = {source: _reordered(pairs[source], rule, part, layer, name) for source in present}
        if "{e}" in pattern:
            return _stacked([found.get(source) for source in sources], expected.shape), present
        return found[pattern], present
    return None


def _reordered(
    pair: Pair, rule: Rule, expected: TensorSpec, layer: LayerSpec, name: str
) -> LowRank:
    (rank, columns), (rows, _) = pair.a.shape, pair.b.shape
    shape = (columns, rows) if pair.is_embedding else (rows, columns)
    wanted = source_shape(rule, expected, layer, name)
    if len(wanted) != 2 or rule.values or (rule.transposed and not rule.by_head):
        raise UnsupportedError(
            f"The adapter changes {pair.a.sources[0]!r:.200}, which is not a plain matrix. "
            "Merge it with PEFT's merge_and_unload(), and convert the result."
        )
    if shape != wanted:
        raise MisshapenError(f"its {name!r} has shape {shape}, and the model's {wanted}")

    def read() -> tuple[np.ndarray, np.ndarray]:
        a, b = (factor.floats().astype(np.float32) for factor in (pair.a, pair.b))
        a, b = (b.T, a.T) if pair.is_embedding else (a, b)
        a = a if rule.columns is None else a[:, rule.columns(layer).index]
        b = b if rule.rows is None else b[rule.rows(layer).index]
        if not rule.by_head:
            return a, b
        heads = expected.shape[0]
        a, b = np.broadcast_to(a, (heads, *a.shape)), b.reshape(heads, -1, rank)
        return (b.mT, a.mT) if rule.transposed else (a, b)

    return LowRank(expected.shape, rank, pair.scale, read)


def _stacked(experts: list[LowRank | None], shape: tuple[int, ...]) -> LowRank:
    """Single experts' changes as one. Zeros stand in for an expert without, and pad a low rank."""
    widest = max(filter(None, experts), key=lambda change: change.rank)
    scale = widest.scale or 1.0

    def read() -> tuple[np.ndarray, np.ndarray]:
        count, rows, columns = shape
        all_a = np.zeros((count, widest.rank, columns), np.float32)
        all_b = np.zeros((count, rows, widest.rank), np.float32)
        for number, change in enumerate(experts):
            if change is not None:
                a, b = change.read()
                all_a[number, : change.rank] = a
                all_b[number, :, : change.rank] = b * (change.scale / scale)
        return all_a, all_b

    return LowRank(shape, widest.rank, scale, read)


def _check_depth(
    peft: Peft, base: Bindings, factors: Collection[str], rules: tuple[Rule, ...]
) -> None:
    """Refuse the adapter of a shallower model, whose every factor would fit.

    That shows only if its settings say that it adapts some module in all layers.
    """
    values = peft.config.values
    targets = values.get("target_modules")
    is_limited = values.get("layers_to_transform") is not None or values.get("exclude_modules")
    if is_limited or not isinstance(targets, list):
        return
    ends = tuple(f".{target}.weight" for target in targets if not re.search(r"\d\.", str(target)))
    last = max((layer_of(name) or 0 for name in factors), default=0)
    adapted = {split_layer(name)[1] for name in factors}
    for name in base.tensors:
        layer, short_name = split_layer(name)
        sources = (source for _, source in candidates(rules, name))
        if (layer or 0) > last and short_name in adapted and any(s.endswith(ends) for s in sources):
            evidence = f"it is for {last + 1} layers, and the model has {len(base.spec.layers)}"
            raise for_another_model(peft.folder, evidence)


def _share_with_head(peft: Peft, whole: dict[str, Tensor], factors: dict[str, LowRank]) -> None:
    """Give a tied head and the embedding the same changes, where they share them in PEFT."""
    keeps_tie = peft.config.flag("ensure_weight_tying", False)
    # A mere copy is loaded into the one matrix that both use. A trained module has its own.
    saved = [whole[name] for name in (EMBEDDING, HEAD) if name in whole]
    shared = [tensor for tensor in saved if keeps_tie or not peft.was_trained(tensor.sources[0])]
    if shared:
        own = [name for name in (EMBEDDING, HEAD) if name in whole and whole[name] not in shared]
        whole |= {name: shared[0] for name in (EMBEDDING, HEAD) if name not in own}
    if keeps_tie and (change := factors.get(EMBEDDING) or factors.get(HEAD)):
        factors |= {EMBEDDING: change, HEAD: change}


def _check_family(peft: Peft, base: Bindings) -> None:
    """Two families can have the same names and shapes. A base that is at hand tells them apart."""
    named = base.spec.architecture
    with suppress(Error):  # the base is usually on the Hub, or on another machine
        config = expand_home(peft.base or peft.folder) / "config.json"
        named = family_of_config(read_json(config), str(config))[0].architecture
    if named != base.spec.architecture:
        evidence = f"it was trained on a {named} model, not on a {base.spec.architecture} one"
        raise for_another_model(Path(peft.folder), evidence)


def _are_close(first: Tensor, second: Tensor) -> bool:
    left, right = first.floats(), second.floats()
    pieces = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(left), _ROWS_AT_ONCE))
    return all(
        np.allclose(left[rows].astype("f4"), right[rows].astype("f4"), _RELATIVE, _ABSOLUTE)
        for rows in pieces
    )
