"""Translating a PEFT adapter by the table of its model's family, or of its tower's.

A rule that reorders a matrix's rows reorders those of `b`, and one for its columns those of `a`.
"""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from q7x2.errors import Error, SourceError, UnsupportedError
from q7x2.io.names import EMBEDDING, HEAD, layer_of, split_layer
from q7x2.io.paths import expand_home
from q7x2.io.settings import Settings
from q7x2.io.spellings import is_beside, split_encoder_names, text_model_names
from q7x2.io.tensor import MisshapenError, Tensor, slice_reader
from q7x2.io.text import read_json
from q7x2.lora.adapter import Adapter, LowRank, for_another_model, merged
from q7x2.lora.peft_folder import MERGE_WITH_PEFT, Pair, Peft, Rows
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
from q7x2.models.vision.bindings import TOWER_FAMILIES, tower_names
from q7x2.models.vision.spec import TowerSpec, stored_tensors
from q7x2.models.weights.tensor_spec import TensorSpec

# Parts that a loaded model never has: an audio tower, and draft layers.
_NEVER_RUN = re.compile(r"(\w+\.)*?(audio|embed_audio|mtp)")
_ENCODER_PREFIX = re.compile(r"(.*?)(embeddings|encoder|layers|pooler)\.")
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
    in_tower = {own for x in TOWER_FAMILIES for own in tower_names(peft.names, x).values()}
    beside = [name for name in peft.names if name in in_tower or is_beside(name)]
    names = [name for name in peft.names if name not in beside]
    own_names = _standard_names(names, base)
    pairs, rows, saved = (_renamed(x, own_names) for x in (peft.pairs, peft.rows, peft.whole))
    rules, spec = (*base.family.rules, *EXPERT_STACKS), _adapted_spec(base, saved)
    expected = {n: x for n, x in expected_tensors(spec).items() if n in base.tensors or n == HEAD}
    gates = _merged_gates(base, pairs)
    whole, factors, unused = _changes(peft, rules, spec, expected, pairs, saved)
    whole |= gates
    trained = {
        name: rows.pop(source)
        for name in (EMBEDDING, HEAD)
        for _, source in candidates(rules, name)
        if source in rows
    }

    # A model may store tensors that it never uses, such as an embedder's pooler.
    idle = {source for name in spare_names(spec) for _, source in candidates(rules, name)}
    _check_placed(peft, names, own_names, {*unused, *rows} - idle)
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
    if base.spec.tied and EMBEDDING in trained and whole.get(HEAD) is whole.get(EMBEDDING):
        trained.setdefault(HEAD, trained[EMBEDDING])
    changes: dict[int, LowRank] = {}  # a head that stays tied must get the very same object
    for name, new in trained.items():
        if name in factors:
            raise UnsupportedError(
                f"{peft.folder} has both factors and trained rows for {name!r}. {MERGE_WITH_PEFT}"
            )
        old = whole.get(name) or base.tensors.get(name) or base.tensors[EMBEDDING]
        factors[name] = changes.setdefault(id(new), _replacing(peft, new, old))

    # A name such as `q_proj` matches a tower's modules too, which text alone leaves untrained.
    beside = [name for name in beside if not _is_untrained(peft, name)]
    notes = [
        f"The adapter's changes to parts that q7x2 never runs are left out, such as {name!r:.200}."
        for name in list(filter(_NEVER_RUN.match, beside))[:1]
    ]
    tower = [name for name in beside if not _NEVER_RUN.match(name)]
    adapter = Adapter(
        peft.folder, spec.architecture, peft.alpha, factors, whole, tower, notes=notes
    )
    return _with_dora_merged(adapter, {HEAD: base.tensors[EMBEDDING], **base.tensors})


def adapted_tower(peft: Peft, tower: Bindings[TowerSpec]) -> Bindings[TowerSpec]:
    """A tower, from a folder or an mmproj, with the adapter's changes to it merged in."""
    own_names = tower_names(peft.names, tower.family)
    pairs, saved = _renamed(peft.pairs, own_names), _renamed(peft.whole, own_names)
    pairs = {new: x for new, x in pairs.items() if not _is_untrained(peft, own_names[new])}
    expected = {n: x for n, x in stored_tensors(tower.spec).items() if n in tower.tensors}
    whole, factors, unused = _changes(peft, tower.family.rules, tower.spec, expected, pairs, saved)
    beside = [name for name in peft.names if is_beside(name) and not _NEVER_RUN.match(name)]
    _check_placed(peft, [*own_names.values(), *beside], own_names, unused)
    adapter = Adapter(peft.folder, tower.family.architecture, peft.alpha, factors, whole)
    sums = merged(tower.tensors, _with_dora_merged(adapter, tower.tensors), is_tied=False)
    return replace(tower, tensors=tower.tensors | sums)


def _renamed(by_own_name: Mapping[str, Any], own_names: Mapping[str, str]) -> dict[str, Any]:
    return {new: by_own_name[old] for new, old in own_names.items() if old in by_own_name}


def _changes(
    peft: Peft,
    rules: tuple[Rule, ...],
    spec: Any,
    tensor_specs: Mapping[str, TensorSpec],
    pairs: dict[str, Pair],
    saved: Mapping[str, Tensor],
) -> tuple[dict[str, Tensor], dict[str, LowRank], set[str]]:
    """Whole tensors and factors by GGUF name, and the adapter's names that are left."""
    whole, factors, used = {}, {}, set[str]()
    translator = Translator(rules, saved, {})
    for name, expected in tensor_specs.items():
        try:
            if translator.has(name):
                whole[name] = _whole(name, expected, spec, translator)
            if found := _low_rank(name, expected, spec, rules, pairs):
                factors[name], sources = found
                used.update(sources)
        except MisshapenError as error:
            raise for_another_model(peft.folder, str(error).removesuffix(".")) from None
    return whole, factors, {*translator.unused(), *(pairs.keys() - used)}


def _merged_gates(base: Bindings[ModelSpec], pairs: dict[str, Pair]) -> dict[str, Tensor]:
    """Take the factors of shared experts' gates out of `pairs`. GGUF holds a gate as a vector."""

    def total(gate: Tensor, pair: Pair) -> np.ndarray:
        values = gate.floats() + pair.scale * (_finite(pair.b) @ _finite(pair.a))[0]
        return values * (_finite(pair.magnitude) / np.linalg.norm(values) if pair.magnitude else 1)

    return {
        name: Tensor("F32", gate.shape, partial(total, gate, pairs.pop(source)), gate.sources)
        for name, gate in base.tensors.items()
        if name.endswith("ffn_gate_inp_shexp.weight")
        for _, source in candidates(base.family.rules, name)
        if source in pairs
        and (pairs[source].b.shape[0], pairs[source].a.shape[1]) == (1, *gate.shape)
    }


def _check_placed(
    peft: Peft, names: list[str], own_names: Mapping[str, str], unused: Collection[str]
) -> None:
    placed = {old for new, old in own_names.items() if new not in unused}
    if strays := [name for name in names if name not in placed]:
        evidence = f"it changes {strays[0]!r:.200}, which has no place in this model"
        raise for_another_model(peft.folder, evidence)


def _is_untrained(peft: Peft, name: str) -> bool:
    pair = peft.pairs.get(name)
    return not (pair is None or peft.is_remote or pair.magnitude or pair.b.floats().any())


def _replacing(peft: Peft, rows: Rows, old: Tensor) -> LowRank:
    """New rows as factors: their difference from the old ones, and a one-hot column for each."""
    tokens, (count, width) = np.array(rows.tokens), old.shape
    if rows.values.shape[1:] != (width,):
        raise for_another_model(peft.folder, f"its trained rows are not {width} wide")
    if max(rows.tokens) >= count:
        raise SourceError(
            f"{peft.folder} trains the token {max(rows.tokens)}, but the model has {count}. Save "
            "it with save_embedding_layers=True, and with its tokenizer."
        )

    def read() -> tuple[np.ndarray, np.ndarray]:
        difference = _finite(rows.values) - slice_reader(old)(tokens).astype(np.float32)
        return difference, (np.arange(count)[:, None] == tokens).astype(np.float32)

    return LowRank(old.shape, len(tokens), 1.0, read)


def _with_dora_merged(adapter: Adapter, tensors: Mapping[str, Tensor]) -> Adapter:
    """DoRA rescales the base's matrix too, so its results are whole tensors."""
    dora = {name: change for name, change in adapter.factors.items() if change.magnitude}
    whole = merged(tensors, replace(adapter, factors=dora), is_tied=False)

    def rescaled(total: Tensor, change: LowRank) -> Tensor:
        def read() -> np.ndarray:
            assert change.magnitude is not None
            values, magnitude = total.floats(), change.magnitude()
            norm = np.linalg.norm(
                values, axis=-1 if magnitude.shape[-1] == 1 else -2, keepdims=True
            )
            values *= magnitude / np.where(norm, norm, 1)
            return values

        return Tensor("F32", total.shape, read, total.sources)

    whole |= {name: rescaled(whole[name], change) for name, change in dora.items()}
    factors = {name: change for name, change in adapter.factors.items() if name not in dora}
    return replace(adapter, factors=factors, whole=whole)


def _finite(tensor: Tensor) -> np.ndarray:
    if not np.isfinite(values := tensor.floats().astype(np.float32)).all():
        raise SourceError(
            f"The adapter's {tensor.sources[0]!r:.200} has NaN or infinite values: its training "
            "diverged. Use an earlier checkpoint."
        )
    return values


def _standard_names(names: Collection[str], base: Bindings) -> dict[str, str]:
    """The adapter's name for each tensor, by the name that the family's table knows."""
    if any(rule.source.startswith("model.") for rule in base.family.rules):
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
    wanted, rank = source_shape(rule, expected, layer, name), pair.rank
    is_stack = len(wanted) == 3 and expected.is_matrix
    is_matrix = len(wanted) == 2 and expected.is_matrix and (rule.by_head or not rule.transposed)
    if not (is_matrix or is_stack) or rule.values or rule.kernel:
        raise UnsupportedError(
            f"The adapter changes {pair.a.sources[0]!r:.200}, which is not a plain matrix. "
            f"{MERGE_WITH_PEFT}"
        )
    (inner, columns), (rows, _) = pair.a.shape, pair.b.shape
    shape: tuple[int, ...] = (columns, rows) if pair.is_embedding else (rows, columns)
    if is_stack or inner != rank:
        shape = (inner // rank, *(shape[::-1] if rule.transposed else shape))
    is_swapped = is_stack and pair.may_be_swapped and not rule.transposed
    is_swapped = is_swapped and wanted == (shape[0], shape[2], shape[1])
    if is_swapped and shape == wanted:
        raise UnsupportedError(
            f"The adapter's {pair.a.sources[0]!r:.200} is for square experts, so nothing shows "
            "which of PEFT's two layouts before 0.20 it has. Merge it with its own version."
        )
    if shape != wanted and not is_swapped:
        raise MisshapenError(f"its {name!r} has shape {shape}, and the model's {wanted}")
    if pair.magnitude is not None and pair.magnitude.shape != (rows,):
        raise MisshapenError(f"its {name!r} has {rows} outputs, but {pair.magnitude.shape} norms")
    picked = slice(None) if rule.rows is None else rule.rows(layer).index

    def read() -> tuple[np.ndarray, np.ndarray]:
        a, b = _finite(pair.a), _finite(pair.b)
        a, b = (b.T, a.T) if pair.is_embedding else (a, b)
        if is_stack:
            a, b = a.reshape(-1, rank, columns), np.moveaxis(b.reshape(rows, rank, -1), -1, 0)
            a, b = (b.mT, a.mT) if is_swapped else (a, b)
        a, b = a if rule.columns is None else a[..., rule.columns(layer).index], b[..., picked, :]
        if not rule.by_head:
            return a, b
        heads = expected.shape[0]
        a, b = np.broadcast_to(a, (heads, *a.shape)), b.reshape(heads, -1, rank)
        return (b.mT, a.mT) if rule.transposed else (a, b)

    def magnitude() -> np.ndarray:
        assert pair.magnitude is not None
        column = _finite(pair.magnitude)[picked].reshape(*expected.shape[:-2], -1, 1)
        return column.mT if pair.is_embedding or rule.transposed else column

    return LowRank(expected.shape, rank, pair.scale, read, magnitude if pair.magnitude else None)


def _stacked(experts: list[LowRank | None], shape: tuple[int, ...]) -> LowRank:
    """Single experts' changes as one. Zeros stand in for an expert without, and pad a low rank."""
    if any(change and change.magnitude for change in experts):
        raise UnsupportedError(f"The adapter uses DoRA on routed experts. {MERGE_WITH_PEFT}")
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
    if (
        keeps_tie
        and (change := factors.get(EMBEDDING) or factors.get(HEAD))
        and not change.magnitude
    ):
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
