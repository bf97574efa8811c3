"""Translating a PEFT adapter by its model's family table, as the model's own tensors are.

A rule that reorders a matrix's rows reorders those of `b`, and one for its columns those of `a`.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from q7x2.errors import Error, UnsupportedError, naming_place
from q7x2.io.checkpoint import Checkpoint
from q7x2.io.container import Container
from q7x2.io.names import EMBEDDING, HEAD, layer_of, split_layer
from q7x2.io.paths import StrPath, expand_home
from q7x2.io.settings import Settings
from q7x2.io.sources import open_container, open_headers
from q7x2.io.spellings import is_beside, split_encoder_names, text_model_names
from q7x2.io.tensor import MisshapenError, Tensor
from q7x2.io.text import read_json
from q7x2.lora.adapter import Adapter, LowRank, for_another_model, only_factors
from q7x2.lora.peft import Pair, Peft, base_of, read_peft
from q7x2.models.expected import expected_tensors, spare_names
from q7x2.models.families import family_of_config
from q7x2.models.mapping.bindings import Bindings, bind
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

_ENCODER_PREFIX = re.compile(r"(.*?)(embeddings|encoder|pooler)\.")
_ROWS_AT_ONCE = 1024
# A copy of the base's embedding may have passed through bfloat16 or float16 in training.
_RELATIVE, _ABSOLUTE = 2**-7, 2**-24
_CLASSIFIER = Settings({"architectures": ["ForSequenceClassification"]}, "")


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


def peft_factors(
    container: Container, base: StrPath | None, *, download: bool = True
) -> tuple[Adapter, Bindings[ModelSpec], Container]:
    """A PEFT adapter as factors alone, and its `base`, which by default is the one that it names.

    The base's weights are fetched only to compare whole tensors with.
    """
    peft = read_peft(container)
    opener = open_container if peft.whole and download else partial(open_headers, tokenizer=False)
    if base is None:
        named = base_of(peft)
        with naming_place(f"The base model of {peft.folder} (name another with --base, or base=)"):
            stored = opener(named)
    else:
        stored = opener(base)
    bindings = bind(Checkpoint(stored)).complete()
    adapter = peft_adapter(peft, bindings, bool(stored.remote_bytes))
    return only_factors(adapter, bindings), bindings, stored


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
