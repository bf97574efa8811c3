"""The encoders' vocabularies in GGUF: WordPiece, which it calls `bert`, and Unigram, or `t5`.

GGUF's keys stand for certain steps of a `tokenizers` pipeline. `encoder_pipeline` builds those, and
`pipeline_keys` finds the keys for a folder's.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, decoders

from q7x2.errors import Notes, SourceError, UnsupportedError
from q7x2.io.names import GGML
from q7x2.io.text import parse_json
from q7x2.tokenizer.pipeline import RUN_OF_SPACES, Step, blaming, steps
from q7x2.tokenizer.spelling import FAIRSEQ_TOKENS, SPACE
from q7x2.tokenizer.vocabulary import (
    CONTROL,
    NORMAL,
    SECOND_TYPE_KEY,
    UNUSED,
    USER_DEFINED,
    Vocabulary,
    array,
    scalar,
)

MODELS = {"WordPiece": "bert", "Unigram": "t5"}  # their names in tokenizer.json and in GGUF
ORIGIN = "The GGUF's vocabulary"  # what errors blame
LOWERCASE_KEY, STRIP_ACCENTS_KEY = GGML + "normalizer.lowercase", GGML + "normalizer.strip_accents"
CHARSMAP_KEY = GGML + "precompiled_charsmap"  # SentencePiece's table of normalizations
# JSON with the stages that llama.cpp's keys cannot describe, in the form of `_standard_stages`.
STAGES_KEY = "q7x2.tokenizer.stages"
# The added tokens that are looked for in the normalized text. By default, the user-defined ones.
NORMALIZED_KEY = "q7x2.tokenizer.normalized_ids"

_CONTINUATION = "##"  # WordPiece's mark for a token that goes on with a word
_PRECOMPILED = {"type": "Precompiled"}  # the normalizer of the charsmap, without that large table
_UNUSED_SCORE = -10000.0  # llama.cpp can match a placeholder's name, so it must score badly
# The share of a cased vocabulary's tokens that are capitalized words is far above this, and an
# uncased one has next to none.
_CASED_SHARE = 0.02


def _standard_stages(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The steps of the normalizer and the pre-tokenizer, and the model's options."""
    if metadata[GGML + "model"] == "bert":
        lowercase = scalar(metadata, LOWERCASE_KEY, bool, True)
        normalizer = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": scalar(metadata, STRIP_ACCENTS_KEY, bool, lowercase),
            "lowercase": lowercase,
        }
        return {
            "normalizer": [normalizer],
            "pre_tokenizer": [{"type": "BertPreTokenizer"}],
            "model": {"max_input_chars_per_word": 100},
        }

    joins_spaces = scalar(metadata, GGML + "remove_extra_whitespaces", bool, False)
    # When llama.cpp joins spaces, it marks the first word whatever add_space_prefix says.
    has_prefix = scalar(metadata, GGML + "add_space_prefix", bool, False) or joins_spaces
    scheme = "always" if has_prefix else "never"
    mark = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": True}
    return {
        "normalizer": [_PRECOMPILED] if array(metadata, CHARSMAP_KEY, int) else [],
        "pre_tokenizer": [{"type": "WhitespaceSplit"}, mark] if joins_spaces else [mark],
        "model": {"byte_fallback": False},
    }


def _with_charsmap(step: Step, metadata: Mapping[str, Any]) -> Step:
    """`step`, with the table from `CHARSMAP_KEY` if it needs one."""
    if step != _PRECOMPILED:
        return step
    table = bytes(byte & 0xFF for byte in array(metadata, CHARSMAP_KEY, int))  # it may be signed
    return step | {"precompiled_charsmap": b64encode(table).decode()}


def repaired(metadata: Mapping[str, Any], notes: Notes) -> Mapping[str, Any]:
    """`metadata`, with the keys that llama.cpp's converter leaves out or gets wrong.

    It reads special tokens only from tokenizer_config.json, where many encoders do not list them,
    and older versions do not record whether a model is cased.
    """
    model = scalar(metadata, GGML + "model", str)
    if model == "bert":
        return metadata if LOWERCASE_KEY in metadata else _with_case(metadata, notes)
    is_encoder = "bert" in str(metadata.get("general.architecture"))
    is_ours = SECOND_TYPE_KEY in metadata
    if model in ("t5", "gpt2") and is_encoder and not is_ours:
        return _as_fairseq(metadata, notes)
    return metadata


def _with_case(metadata: Mapping[str, Any], notes: Notes) -> Mapping[str, Any]:
    tokens = array(metadata, GGML + "tokens", str)
    capitalized = sum(token.startswith(SPACE) and token[1:2].isupper() for token in tokens)
    if capitalized <= _CASED_SHARE * len(tokens):
        return metadata
    notes.append(
        f"The GGUF has no {LOWERCASE_KEY}, but {capitalized} of its tokens are capitalized, so "
        "capitals and accents are kept. llama.cpp drops them."
    )
    return {**metadata, LOWERCASE_KEY: False}


def _as_fairseq(metadata: Mapping[str, Any], notes: Notes) -> Mapping[str, Any]:
    """RoBERTa and XLM-R always read `<s> A </s></s> B </s>`."""
    if tuple(array(metadata, GGML + "tokens", str)[:4]) != FAIRSEQ_TOKENS:
        return metadata
    ids = {"bos": 0, "padding": 1, "eos": 2, "seperator": 2, "unknown": 3}
    right: dict[str, Any] = {f"{GGML}{role}_token_id": i for role, i in ids.items()}
    right |= {f"{GGML}add_{role}_token": True for role in ("bos", "eos", "sep")}
    if metadata[GGML + "model"] == "t5":
        right[GGML + "remove_extra_whitespaces"] = True
    stated = {key: scalar(metadata, key, type(value), value) for key, value in right.items()}
    if wrong := [key for key in right if stated[key] != right[key]]:
        notes.append(
            f"The GGUF has RoBERTa's or XLM-R's vocabulary, but other values than theirs in "
            f"{', '.join(wrong)}. Theirs are used, so the ids differ from llama.cpp's."
        )
    return {**metadata, **right, **_mask_keys(metadata)}


def _mask_keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """XLM-R's `<mask>` follows SentencePiece's pieces, where the converter leaves a placeholder."""
    tokens, types = array(metadata, GGML + "tokens", str), array(metadata, GGML + "token_type", int)
    if metadata[GGML + "model"] != "t5" or "<mask>" in tokens or UNUSED not in types[: len(tokens)]:
        return {}
    mask = types.index(UNUSED)
    if not tokens[mask].startswith("[PAD"):
        return {}
    tokens[mask], types[mask] = "<mask>", CONTROL
    return {GGML + "tokens": tokens, GGML + "token_type": types, GGML + "mask_token_id": mask}


def encoder_pipeline(vocabulary: Vocabulary, metadata: Mapping[str, Any]) -> Tokenizer:
    """The whole pipeline, but for its post-processor."""
    added = {vocabulary.ids[token]: token for token in vocabulary.added}
    names = _names(vocabulary)
    own = parse_json(scalar(metadata, STAGES_KEY, str, "{}"), STAGES_KEY)
    chosen = _standard_stages(metadata) | own
    normalized = {i for i in added if vocabulary.types[i] == USER_DEFINED}
    if NORMALIZED_KEY in metadata:
        normalized = set(array(metadata, NORMALIZED_KEY, int))

    with blaming(ORIGIN):
        normalizing = [_with_charsmap(step, metadata) for step in chosen["normalizer"]]
        spec = {
            "normalizer": _stage(normalizing, "normalizers"),
            "pre_tokenizer": _stage(chosen["pre_tokenizer"], "pretokenizers"),
            "model": chosen["model"] | _model(vocabulary, names),
        }
        backend = Tokenizer.from_str(json.dumps(spec))
        backend.add_tokens(
            [vocabulary.added_token(token, names[i], i in normalized) for i, token in added.items()]
        )
    backend.decoder = decoders.WordPiece() if vocabulary.model == "bert" else decoders.Metaspace()
    return backend


def _names(vocabulary: Vocabulary) -> list[str]:
    """Each id's token as `tokenizer.json` spells it, without the embedding's padding rows."""
    last = max((i for i, kind in enumerate(vocabulary.types) if kind != UNUSED), default=0)
    names = []
    for i, token in enumerate(vocabulary.tokens[: last + 1]):
        if vocabulary.types[i] == UNUSED or token not in vocabulary.ids:
            names.append(f"[PAD{i}]")
        elif vocabulary.model != "bert":
            names.append(token)
        elif token in vocabulary.added or (token.startswith(SPACE) and token != SPACE):
            names.append(token.removeprefix(SPACE) or token)
        else:
            names.append(_CONTINUATION + token)
    return names


def _model(vocabulary: Vocabulary, names: list[str]) -> dict[str, Any]:
    unknown = vocabulary.roles.get("unk", len(names))
    if unknown >= len(names):
        raise SourceError(f"{ORIGIN} needs an unknown token, but {GGML}unknown_token_id is none.")
    if vocabulary.model == "bert":
        return {
            "type": "WordPiece",
            "vocab": {name: i for i, name in enumerate(names)},
            "unk_token": names[unknown],
            "continuing_subword_prefix": _CONTINUATION,
        }
    pieces = list(zip(names, vocabulary.scores, strict=False))
    return {"type": "Unigram", "vocab": pieces, "unk_id": unknown}


def _stage(steps: list[Step], key: str) -> Step | None:
    """Steps as one stage of a `tokenizer.json`, which lists several under `key`."""
    if len(steps) > 1:
        return {"type": "Sequence", key: steps}
    return steps[0] if steps else None


def pipeline_keys(spec: dict[str, Any], notes: Notes, misread: Notes) -> dict[str, Any]:
    """llama.cpp's keys for a `tokenizer.json`, and one of q7x2's own for what they cannot say."""
    model = spec["model"]
    normalizing, splitting = steps(spec["normalizer"]), steps(spec["pre_tokenizer"])
    keys: dict[str, Any] = {GGML + "model": MODELS[model["type"]], GGML + "pre": "default"}
    if model["type"] == "WordPiece":
        keys |= _wordpiece_keys(model, normalizing, notes)
    else:
        keys |= _unigram_keys(model, normalizing, splitting, misread)

    standard = _standard_stages(keys)
    found = {
        "normalizer": [_comparable(step, keys) for step in normalizing],
        "pre_tokenizer": splitting,
        "model": {option: model[option] for option in standard["model"]},
    }
    if own := {stage: found[stage] for stage in found if found[stage] != standard[stage]}:
        keys[STAGES_KEY] = json.dumps(own, ensure_ascii=False)
        misread.append(
            "llama.cpp has no key for some of the tokenizer's steps, so its ids can differ: "
            f"{keys[STAGES_KEY]:.300}. q7x2 reads them from {STAGES_KEY}."
        )
    return keys


def respelled(tokens: list[str], types: list[int]) -> list[str]:
    """GGUF marks the tokens that start a word, not the others: "un", "##do" are "▁un", "do"."""
    spelled = []
    for token, kind in zip(tokens, types, strict=True):
        if kind == NORMAL and token.startswith(_CONTINUATION) and token != _CONTINUATION:
            spelled.append(token.removeprefix(_CONTINUATION))
        else:
            spelled.append(SPACE + token if kind == NORMAL and token else token)
    # An added token such as "ing" must not take the spelling of the piece "##ing".
    pieces = {token for token, kind in zip(spelled, types, strict=True) if kind == NORMAL}
    return [
        SPACE + token if kind == USER_DEFINED and token in pieces else token
        for token, kind in zip(spelled, types, strict=True)
    ]


def unigram_scores(model: dict[str, Any], types: list[int]) -> np.ndarray:
    """Each id's log-probability. Added tokens past the model's own have 0."""
    scores = np.zeros(len(types), np.float32)
    own = [score for _, score in model["vocab"][: len(types)]]
    scores[: len(own)] = own
    scores[np.array(types) == UNUSED] = _UNUSED_SCORE
    return scores


def normalized_keys(added: dict[int, AddedToken], misread: Notes) -> dict[str, Any]:
    """The key for the added tokens that are matched after normalizing, unless it is the default."""
    normalized = sorted(i for i, token in added.items() if token.normalized)
    user_defined = sorted(i for i, token in added.items() if not token.special)
    if words := [added[i].content for i in normalized if not added[i].special]:
        misread.append(
            f"llama.cpp looks for added tokens such as {words[0]!r:.60} before it normalizes "
            "text, so it can miss them in another case or spelling."
        )
    return {} if normalized == user_defined else {NORMALIZED_KEY: np.array(normalized, np.int32)}


def _wordpiece_keys(model: dict[str, Any], normalizing: list[Step], notes: Notes) -> dict[str, Any]:
    if (prefix := model["continuing_subword_prefix"]) != _CONTINUATION:
        raise UnsupportedError(
            f"GGUF cannot express WordPiece with the prefix {prefix!r:.40}, only with '##'."
        )
    lowercase = strips = False
    for step in normalizing:
        lowercase |= step["type"] == "Lowercase" or step.get("lowercase", False)
        strips |= step["type"] == "StripAccents" or _strips_accents(step)
    if not (lowercase and strips):
        notes.append(
            "The tokenizer keeps capitals or accents. Builds of llama.cpp that do not read "
            f"{LOWERCASE_KEY}, such as 9222, drop both and give other ids."
        )
    return {LOWERCASE_KEY: lowercase, STRIP_ACCENTS_KEY: strips}


def _unigram_keys(
    model: dict[str, Any], normalizing: list[Step], splitting: list[Step], misread: Notes
) -> dict[str, Any]:
    marks = [step for step in splitting if step["type"] == "Metaspace"]
    if not marks or marks[0]["replacement"] != SPACE or model["unk_id"] is None:
        raise UnsupportedError(
            "GGUF can express a Unigram tokenizer only if it has an unknown token, and a Metaspace "
            f"step that marks spaces with {SPACE!r}."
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
        misread.append("llama.cpp marks the spaces at the start of a text unlike tokenizer.json.")
    tables = (s["precompiled_charsmap"] for s in normalizing if s["type"] == "Precompiled")
    if table := next(tables, None):
        keys[CHARSMAP_KEY] = np.frombuffer(b64decode(table), np.uint8)
    return keys


def _strips_accents(step: Step) -> bool:
    """BERT's normalizer strips accents when it lowers case, unless it is told."""
    stated = step.get("strip_accents")
    return step.get("lowercase", False) if stated is None else stated


def _comparable(step: Step, keys: dict[str, Any]) -> Step:
    """A normalizer's step in the form that `_standard_stages` gives."""
    if step["type"] == "BertNormalizer":
        return step | {"strip_accents": _strips_accents(step)}
    is_stored = step["type"] == "Precompiled" and step == _with_charsmap(_PRECOMPILED, keys)
    return _PRECOMPILED if is_stored else step
