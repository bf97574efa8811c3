"""Making a folder's model mean the same to llama.cpp, and naming what it would still misread."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from q7x2.errors import Notes
from q7x2.io.tensor import Tensor
from q7x2.models.mapping import encoder, rope
from q7x2.models.mapping.bindings import Bindings
from q7x2.models.rope_specs import rope_frequencies
from q7x2.models.spec import ModelSpec, Yarn

_FREQUENCIES, _LONG_FACTORS = "rope_freqs.weight", "rope_factors_long.weight"
_LIKE_LLAMA = ("llama", "mistral3", "granite", "granitemoe")
# The architectures in which llama.cpp reads each of RoPE's tensors.
_READERS = {_FREQUENCIES: (*_LIKE_LLAMA, "gemma4"), _LONG_FACTORS: (*_LIKE_LLAMA, "phi3")}
# YaRN's range in gpt-oss and in Kimi K2, which llama.cpp changes in every file of theirs.
_PUBLISHED_RANGES = {"gpt-oss": (32, 1, False), "deepseek2": (1, 1, True)}
# Whether the head is tied, in the architectures in which llama.cpp has only one kind.
_IS_TIED = {"gemma2": True, "muse-glimmer": False}
# The starts of q7x2's keys that are judged elsewhere.
_JUDGED = ("q7x2.embedding.", rope.ROUND_RANGE, encoder.ACTIVATION)


def for_llama_cpp(
    bindings: Bindings[ModelSpec], notes: Notes, misread: Notes
) -> Bindings[ModelSpec]:
    """The keys and tensors to write. What llama.cpp would still compute otherwise is appended."""
    family, origin = bindings.family, bindings.origin
    if not family.is_in_llama_cpp:
        misread.append(f"llama.cpp has no {family.architecture} architecture.")
        return bindings
    notes += deviations(bindings, family.noted)
    misread += deviations(bindings, family.misread)
    misread += [
        f"{origin} has a setting that llama.cpp has no key for: {key} = {value!r:.100}."
        for key, value in bindings.metadata.items()
        if key.startswith("q7x2.")
        and not key.startswith((*_JUDGED, *family.misread, *family.noted))
    ]
    if "gelu" not in (activation := bindings.settings.text(encoder.ACTIVATION, "gelu")):
        misread.append(f"{origin} has the activation {activation!r}, and llama.cpp uses a GELU.")
    misread += head_faults(family.architecture, bindings.spec.tied)
    misread += [
        f"{origin} scales RoPE by {name}, which llama.cpp refuses in a {family.architecture} model."
        for name, architectures in _READERS.items()
        if name in bindings.tensors and family.architecture not in architectures
    ]
    if _LONG_FACTORS in bindings.tensors and family.architecture in _LIKE_LLAMA:
        keys = bindings.settings.changed({"rope.scaling.type": "longrope"}).values
        bindings = replace(bindings, metadata=dict(keys))
    return _with_yarn_folded(_without_foreign_biases(bindings, misread), notes, misread)


def head_faults(architecture: str, is_tied: bool) -> Notes:
    """A sentence if llama.cpp cannot load this architecture with this kind of head."""
    if is_tied == _IS_TIED.get(architecture, is_tied):
        return []
    head = "a tied head" if is_tied else "a head of its own"
    return [f"llama.cpp refuses a {architecture} model that has {head}."]


def deviations(bindings: Bindings, phrases: Mapping[str, str]) -> Notes:
    """A sentence for each key of a family's `misread` or `noted` that this model has."""
    keys = {bindings.settings.full_name(key): phrase for key, phrase in phrases.items()}
    return [
        f"{bindings.origin} {phrase} ({key} = {bindings.metadata[key]!r:.100})."
        for key, phrase in keys.items()
        if key in bindings.metadata
    ]


def _without_foreign_biases(bindings: Bindings, misread: Notes) -> Bindings:
    """Drop the biases that llama.cpp refuses, if they are all zero, as AutoGPTQ's are."""
    tensors = dict(bindings.tensors)
    for bias in map(tensors.pop, bindings.foreign_biases):
        if bias.floats().any():
            misread.append(
                f"{bindings.origin} has the bias {bias.sources[0]!r}, and llama.cpp refuses "
                f"a {bindings.family.architecture} model that has it."
            )
            return bindings
    return replace(bindings, tensors=tensors)


def _with_yarn_folded(bindings: Bindings[ModelSpec], notes: Notes, misread: Notes) -> Bindings:
    """llama.cpp always rounds YaRN's range, and reads its ends only in `mistral3`.

    Where it reads `rope_freqs`, that tensor turns its frequencies into the model's.
    """
    architecture = bindings.family.architecture
    if (ours := next((each for each in bindings.spec.ropes if each.yarn), None)) is None:
        return bindings
    assert ours.yarn is not None
    yarn, ignored = Yarn(ours.yarn.original_context), [rope.BETA_FAST, rope.BETA_SLOW]
    if architecture == "mistral3":
        yarn, ignored = replace(ours.yarn, round_range=True), []
    divisors = rope_frequencies(replace(ours, yarn=yarn)) / rope_frequencies(ours)
    if np.allclose(divisors, 1):
        return bindings
    if architecture in _LIKE_LLAMA:
        dropped = set(map(bindings.settings.full_name, [*ignored, rope.ROUND_RANGE]))
        keys = {key: value for key, value in bindings.metadata.items() if key not in dropped}
        tensors = {_FREQUENCIES: Tensor.held(divisors, _FREQUENCIES)} | bindings.tensors
        return replace(bindings, metadata=keys, tensors=tensors)
    given = ours.yarn.beta_fast, ours.yarn.beta_slow, ours.yarn.round_range
    names = rope.BETA_FAST, rope.BETA_SLOW, rope.ROUND_RANGE
    problem = f"has a YaRN range that llama.cpp ignores in a {architecture} model"
    found = deviations(bindings, dict.fromkeys(names, problem))
    (notes if given == _PUBLISHED_RANGES.get(architecture) else misread).extend(found)
    return bindings
