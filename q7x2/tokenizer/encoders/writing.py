"""The keys that describe a folder's WordPiece or Unigram pipeline in a GGUF."""

import json
from base64 import b64decode
from typing import Any

import numpy as np
from tokenizers import AddedToken

from q7x2.errors import UnsupportedError, warn
from q7x2.tokenizer import spelling
from q7x2.tokenizer.encoders import stages
from q7x2.tokenizer.files.backend import steps
from q7x2.tokenizer.files.encoders import RUN_OF_SPACES
from q7x2.tokenizer.vocabulary import GGML, NORMAL, UNUSED, USER_DEFINED

MODELS = {"WordPiece": "bert", "Unigram": "t5"}  # their names in tokenizer.json and in GGUF
_UNUSED_SCORE = -10000.0  # llama.cpp can match a placeholder's name, so it must score badly


def pipeline_keys(spec: dict[str, Any]) -> dict[str, Any]:
    """llama.cpp's keys for a `tokenizer.json`, and one of q7x2's own for what they cannot say."""
    model = spec["model"]
    normalizing, splitting = steps(spec["normalizer"]), steps(spec["pre_tokenizer"])
    keys: dict[str, Any] = {GGML + "model": MODELS[model["type"]], GGML + "pre": "default"}
    if model["type"] == "WordPiece":
        keys |= _wordpiece(model, normalizing)
    else:
        keys |= _unigram(model, normalizing, splitting)

    standard = stages.standard(keys)
    found = {
        "normalizer": [_comparable(step, keys) for step in normalizing],
        "pre_tokenizer": splitting,
        "model": {option: model[option] for option in standard["model"]},
    }
    if own := {stage: found[stage] for stage in found if found[stage] != standard[stage]}:
        keys[stages.STAGES_KEY] = json.dumps(own, ensure_ascii=False)
        _warn(
            "llama.cpp has no key for some of the tokenizer's steps, so its ids can differ: "
            f"{keys[stages.STAGES_KEY]:.300}. q7x2 reads them from {stages.STAGES_KEY}."
        )
    return keys


def respelled(tokens: list[str], types: list[int]) -> list[str]:
    """WordPiece's tokens as GGUF spells them."""
    spelled = [
        spelling.wordpiece_to_gguf(token) if kind == NORMAL else token
        for token, kind in zip(tokens, types, strict=True)
    ]
    # An added token such as "ing" must not take the spelling of the piece "##ing".
    pieces = {token for token, kind in zip(spelled, types, strict=True) if kind == NORMAL}
    return [
        spelling.SPACE + token if kind == USER_DEFINED and token in pieces else token
        for token, kind in zip(spelled, types, strict=True)
    ]


def unigram_scores(model: dict[str, Any], types: list[int]) -> np.ndarray:
    """Each id's log-probability. Added tokens past the model's own have 0."""
    scores = np.zeros(len(types), np.float32)
    own = [score for _, score in model["vocab"][: len(types)]]
    scores[: len(own)] = own
    scores[np.array(types) == UNUSED] = _UNUSED_SCORE
    return scores


def normalized_keys(added: dict[int, AddedToken]) -> dict[str, Any]:
    """The key for the added tokens that are matched after normalizing, unless it is the default."""
    normalized = sorted(i for i, token in added.items() if token.normalized)
    user_defined = sorted(i for i, token in added.items() if not token.special)
    if words := [added[i].content for i in normalized if not added[i].special]:
        _warn(
            f"llama.cpp looks for added tokens such as {words[0]!r:.60} before it normalizes "
            "text, so it can miss them in another case or spelling."
        )
    if normalized == user_defined:
        return {}
    return {stages.NORMALIZED_KEY: np.array(normalized, np.int32)}


def _wordpiece(model: dict[str, Any], normalizing: list[stages.Step]) -> dict[str, Any]:
    if (prefix := model["continuing_subword_prefix"]) != spelling.CONTINUATION:
        raise UnsupportedError(
            f"GGUF cannot express WordPiece with the prefix {prefix!r:.40}, only with '##'."
        )
    lowercase = strips = False
    for step in normalizing:
        lowercase |= step["type"] == "Lowercase" or step.get("lowercase", False)
        strips |= step["type"] == "StripAccents" or _strips_accents(step)
    if not (lowercase and strips):
        _warn(
            "The tokenizer keeps capitals or accents. Builds of llama.cpp that do not read "
            f"{stages.LOWERCASE_KEY}, such as 9222, drop both and give other ids."
        )
    return {stages.LOWERCASE_KEY: lowercase, stages.STRIP_ACCENTS_KEY: strips}


def _unigram(
    model: dict[str, Any], normalizing: list[stages.Step], splitting: list[stages.Step]
) -> dict[str, Any]:
    marks = [step for step in splitting if step["type"] == "Metaspace"]
    if not marks or marks[0]["replacement"] != spelling.SPACE or model["unk_id"] is None:
        raise UnsupportedError(
            "GGUF can express a Unigram tokenizer only if it has an unknown token, and a Metaspace "
            f"step that marks spaces with {spelling.SPACE!r}."
        )
    joins_spaces = any(
        step["type"] == "WhitespaceSplit" or step.get("pattern") == RUN_OF_SPACES
        for step in normalizing + splitting
    )
    keys: dict[str, Any] = {
        GGML + "add_space_prefix": marks[0]["prepend_scheme"] != "never",
        GGML + "remove_extra_whitespaces": joins_spaces,
    }
    if not joins_spaces:
        _warn("llama.cpp marks the spaces at the start of a text unlike tokenizer.json.")
    if table := next((s["precompiled_charsmap"] for s in normalizing if _has_table(s)), None):
        keys[stages.CHARSMAP_KEY] = np.frombuffer(b64decode(table), np.uint8)
    return keys


def _has_table(step: stages.Step) -> bool:
    return step["type"] == "Precompiled"


def _strips_accents(step: stages.Step) -> bool:
    """BERT's normalizer strips accents when it lowers case, unless it is told."""
    stated = step.get("strip_accents")
    return step.get("lowercase", False) if stated is None else stated


def _comparable(step: stages.Step, keys: dict[str, Any]) -> stages.Step:
    """A normalizer's step in the form that `stages.standard` gives."""
    if step["type"] == "BertNormalizer":
        return step | {"strip_accents": _strips_accents(step)}
    bare = {"type": "Precompiled"}
    return bare if _has_table(step) and step == stages.with_charsmap(bare, keys) else step


def _warn(message: str) -> None:
    warn(message)
