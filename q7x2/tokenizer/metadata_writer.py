"""A Hugging Face folder's tokenizer as GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import models

from q7x2.errors import SourceError, UnsupportedError, warn
from q7x2.tokenizer import splitters
from q7x2.tokenizer import vocabulary as keys
from q7x2.tokenizer.encoders import writing as encoders
from q7x2.tokenizer.encoders.stages import STAGES_KEY
from q7x2.tokenizer.encoding import NEWLINES
from q7x2.tokenizer.files.backend import steps
from q7x2.tokenizer.files.settings import read_templates
from q7x2.tokenizer.folder import (
    FolderCodec,
    stop_tokens_from_folder,
    suppressed_tokens_from_folder,
)
from q7x2.tokenizer.spelling import BYTE_TOKEN, GEMMA4_TURN_END, SPACE
from q7x2.tokenizer.stops import EXTRA_STOPS_KEY, SUPPRESSED_KEY, stop_tokens_from_gguf
from q7x2.tokenizer.vocabulary import GGML, NFC_KEY, TEMPLATE_KEY, template_name

MAX_VOCAB_SIZE = 1 << 24

# A token spelled like `<|end|>` is a control token, even if tokenizer.json does not say so.
_CONTROL_SHAPE = re.compile(r"<[|｜].*[|｜]>")
# llama.cpp's server hides control tokens, and its parser of Gemma 4's replies has to see these.
_GEMMA4_VISIBLE = re.compile(r'<\|?(channel|tool_call|tool_response|")\|?>')


def to_gguf(folder: Path, vocab_size: int, notes=None) -> dict[str, Any]:
    """The tokenizer's metadata for a model with `vocab_size` embedding rows."""
    codec = FolderCodec(folder)
    spec = json.loads(codec.backend.to_str())  # the library's own spelling, with defaults filled in
    if spec["model"]["type"] in encoders.MODELS:
        metadata = _encoder_keys(codec, spec, vocab_size)
    else:
        metadata = _bpe_keys(folder, codec, spec, vocab_size)
    return metadata | _pair_keys(codec) | _templates(read_templates(folder))


def _encoder_keys(codec: FolderCodec, spec: dict[str, Any], rows: int) -> dict[str, Any]:
    """The keys of a WordPiece or Unigram tokenizer."""
    metadata = encoders.pipeline_keys(spec)
    kind, model = metadata[GGML + "model"], spec["model"] | {"merges": []}
    if kind == "t5":
        model["unk_token"] = model["vocab"][model["unk_id"]][0]
    elif not (codec.prefix and codec.suffix):
        raise UnsupportedError(
            "WordPiece in a GGUF always puts tokens such as [CLS] and [SEP] around a text, "
            "but this tokenizer does not."
        )
    tokens, types = _tokens(codec, model, kind, rows)
    settings = {"tokens": tokens, "token_type": np.array(types, np.int32)}
    settings |= _roles(codec, model, rows)
    if kind == "t5":
        settings["scores"] = encoders.unigram_scores(model, types)
    else:
        settings["seperator_token_id"] = codec.suffix[0]
    metadata |= {GGML + key: value for key, value in settings.items()}
    metadata |= encoders.normalized_keys({i: t for i, t in codec.added.items() if i < rows})
    # The usual steps drop all white space, so it does not matter which tokens swallow it.
    keeps_spaces = STAGES_KEY in metadata or not metadata.get(
        GGML + "remove_extra_whitespaces", True
    )
    _warn_of_whole_words(codec)
    return metadata | _stripping(codec, rows) if keeps_spaces else metadata


def _bpe_keys(
    folder: Path, codec: FolderCodec, spec: dict[str, Any], vocab_size: int
) -> dict[str, Any]:
    """The keys of a BPE tokenizer."""
    model = spec["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise UnsupportedError(
            f"The {model['type']} tokenizer in {folder} cannot be converted. "
            "Only byte-level BPE, SentencePiece BPE, WordPiece and Unigram can."
        )
    normalizers, splitting = steps(spec["normalizer"]), steps(spec["pre_tokenizer"])
    normalizing = [step for step in normalizers if step["type"] != "NFC"]
    if any(step["type"] == "ByteLevel" for step in splitting):
        settings = _byte_level(model, normalizing, splitting)
    else:
        settings = _sentencepiece(model, normalizing + splitting, codec.ids)

    tokens, types = _tokens(codec, model, settings["model"], vocab_size)
    settings |= {"tokens": tokens, "token_type": np.array(types, np.int32)}
    if settings["model"] == "llama":
        settings["scores"] = _scores(model, codec.scores, vocab_size)
    else:
        settings["merges"] = [f"{left} {right}" for left, right in model["merges"]]
    settings |= _roles(codec, model, vocab_size)

    metadata = {GGML + key: value for key, value in settings.items()}
    _add_stops(metadata, [i for i in stop_tokens_from_folder(folder) if i < vocab_size])
    if suppressed := [i for i in suppressed_tokens_from_folder(folder) if i < vocab_size]:
        metadata[SUPPRESSED_KEY] = np.array(suppressed, np.int32)
    _warn_of_whole_words(codec)
    metadata |= _stripping(codec, vocab_size)
    if normalizing != normalizers:
        metadata[NFC_KEY] = True
        _warn(f"llama.cpp will not normalize text to NFC as tokenizer.json does; see {NFC_KEY}.")
    return metadata


def _byte_level(
    model: dict[str, Any], normalizing: list[dict[str, Any]], splitting: list[dict[str, Any]]
) -> dict[str, Any]:
    """GGUF's settings for byte-level BPE, given its normalizer's and pre-tokenizer's steps."""
    if normalizing:
        raise UnsupportedError(
            f"GGUF cannot express tokenizer.json's normalizer: {normalizing!r:.300}."
        )
    name = splitters.recognise(splitting, model["ignore_merges"])
    if splitters.SPLITTERS[name].ignore_merges != model["ignore_merges"]:
        # The setting matters only for a token that its own text does not merge into.
        merges = [(left, right) for left, right in model["merges"]]
        bpe = models.BPE(model["vocab"], merges)
        if odd := sum(len(bpe.tokenize(token)) > 1 for token in set(map("".join, merges))):
            _warn(f"GGUF cannot keep tokenizer.json's ignore_merges, so {odd} words may differ.")
    return {"model": "gpt2", "pre": name}


def _sentencepiece(
    model: dict[str, Any], pipeline: list[dict[str, Any]], ids: dict[str, int]
) -> dict[str, Any]:
    """GGUF's settings for SentencePiece. Raises if a step has no counterpart in GGUF."""
    merged = ["".join(pair) for pair in model["merges"]]
    marks_spaces = space_prefix = cuts_lines = False
    for step in pipeline:
        match step:
            case {"type": "Prepend", "prepend": "▁"}:
                space_prefix = True
            case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                marks_spaces = True
            case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme} if not (
                step["split"] and any(SPACE in token[1:] for token in merged)
            ):
                marks_spaces, space_prefix = True, space_prefix or scheme != "never"
            case {"type": "Split", "pattern": {"String": " "}, "invert": False} if marks_spaces:
                pass  # Gemma's: no space is left to split at
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} if (
                pattern == NEWLINES and not space_prefix
            ):
                cuts_lines = True
            case _:
                raise UnsupportedError(f"GGUF cannot express tokenizer.json's step {step!r:.300}.")
    if not (marks_spaces and model["byte_fallback"]):
        raise UnsupportedError(
            "The tokenizer is neither byte-level BPE nor SentencePiece with byte fallback, "
            "so GGUF cannot express it."
        )
    # Gemma 3 and 4 have the same pipeline. Only the turn markers tell their tokenizers apart.
    spans_lines = any("\n" in token and token.strip("\n") for token in merged)
    if cuts_lines or (GEMMA4_TURN_END in ids and not space_prefix and not spans_lines):
        return {"model": "gemma4", "add_space_prefix": False}
    return {"model": "llama", "pre": "default", "add_space_prefix": space_prefix}


def _tokens(
    codec: FolderCodec, model: dict[str, Any], kind: str, rows: int
) -> tuple[list[str], list[int]]:
    """The text and the GGUF type of each of `rows` ids. Unused ids get placeholders."""
    _check_rows(codec, model, rows)
    if rows > MAX_VOCAB_SIZE:
        raise UnsupportedError(f"{rows} tokens are more than the limit of {MAX_VOCAB_SIZE}.")

    tokens, types = [f"[PAD{i}]" for i in range(rows)], [keys.UNUSED] * rows
    for token, i in codec.ids.items():
        if i >= rows or (token == tokens[i] and i not in codec.added):
            continue
        if types[i] != keys.UNUSED:
            raise SourceError(f"The tokens {tokens[i]!r:.60} and {token!r:.60} share the id {i}.")
        is_byte = kind in ("llama", "gemma4") and BYTE_TOKEN.fullmatch(token)
        tokens[i], types[i] = token, keys.BYTE if is_byte else keys.NORMAL

    merged = set(map("".join, model["merges"]))
    for i, added in codec.added.items():
        token = added.content
        if i >= rows or types[i] == keys.BYTE:
            continue
        if kind == "gemma4" and _GEMMA4_VISIBLE.fullmatch(token):
            types[i] = keys.USER_DEFINED
        elif added.special or (_CONTROL_SHAPE.fullmatch(token) and kind not in keys.ENCODER_MODELS):
            types[i] = keys.CONTROL
        elif kind in ("gpt2", *keys.ENCODER_MODELS) or SPACE not in token:
            types[i] = keys.USER_DEFINED
        elif added.normalized or token not in merged:
            # GGUF matches added tokens against the raw text, in which "▁" is still a space.
            tokens[i], types[i] = token.replace(SPACE, " "), keys.USER_DEFINED
    if kind != "gpt2" and codec.ids.get(model["unk_token"], rows) < rows:
        types[codec.ids[model["unk_token"]]] = keys.UNKNOWN
    if kind == "bert":
        tokens = encoders.respelled(tokens, types)

    seen: set[str] = set()
    for token in filter(None, tokens):
        if token in seen:
            raise SourceError(f"The token {token!r:.60} would be a duplicate, which GGUF forbids.")
        seen.add(token)
    return tokens, types


def _check_rows(codec: FolderCodec, model: dict[str, Any], rows: int) -> None:
    """Only added tokens may lie past the embedding, as Gemma 3 1B's token for images does."""
    past = sorted((i, token) for token, i in codec.ids.items() if i >= rows)
    if not past:
        return
    needed = {*codec.prefix, *codec.suffix}
    merged = {token for pair in model["merges"] for token in (*pair, "".join(pair))}
    if any(i not in codec.added or i in needed or token in merged for i, token in past):
        raise SourceError(
            f"The tokenizer has {past[-1][0] + 1} tokens, but the model has only {rows} embedding "
            "rows. Resize the embeddings, or use the tokenizer that the model was trained with."
        )
    names = ", ".join(repr(token) for _, token in past)
    _warn(f"Added tokens that lie past the embedding's {rows} rows are left out: {names:.200}.")


def _scores(model: dict[str, Any], own: list[float] | None, rows: int) -> np.ndarray:
    """The file's `own` scores, or else by the first merge that makes each token, best first."""
    merges = model["merges"]
    scores = np.full(rows, -len(merges), np.float32)
    if own is not None:
        scores[: len(own)] = own[:rows]
        return scores
    for rank in reversed(range(len(merges))):
        scores[model["vocab"]["".join(merges[rank])]] = -rank
    return scores


def _warn_of_whole_words(codec: FolderCodec) -> None:
    if whole := [token.content for token in codec.added.values() if token.single_word]:
        _warn(f"GGUF cannot say that the token {whole[0]!r:.60} matches only as a whole word.")


def _stripping(codec: FolderCodec, rows: int) -> dict[str, np.ndarray]:
    """Keys of q7x2's own for the added tokens that swallow the white space beside them."""
    added = {i: token for i, token in sorted(codec.added.items()) if i < rows}
    found = {
        keys.STRIP_LEFT_KEY: [i for i, token in added.items() if token.lstrip],
        keys.STRIP_RIGHT_KEY: [i for i, token in added.items() if token.rstrip],
    }
    if not (stripping := {key: np.array(ids, np.int32) for key, ids in found.items() if ids}):
        return {}
    _warn(
        "Some added tokens swallow the white space beside them. llama.cpp does that only after "
        f"them, and only in a model named Phi-3; see {' and '.join(stripping)}."
    )
    return stripping


def _roles(codec: FolderCodec, model: dict[str, Any], rows: int) -> dict[str, Any]:
    """The keys that name special tokens, and that say whether BOS and EOS are added."""
    if len(codec.prefix) > 1 or len(codec.suffix) > 1:
        raise UnsupportedError(
            "tokenizer.json puts several special tokens at one end of a text; GGUF allows one."
        )
    ids = {role: codec.role_id(role) for role in ("bos", "eos", "unk", "pad", "mask")}
    ids["bos"] = codec.bos_id
    if codec.suffix:
        ids["eos"] = codec.suffix[0]
    if ids["unk"] is None:
        ids["unk"] = codec.ids.get(model["unk_token"])
    roles = {
        f"{keys.ROLES[role]}_token_id": i for role, i in ids.items() if i is not None and i < rows
    }
    return roles | {"add_bos_token": bool(codec.prefix), "add_eos_token": bool(codec.suffix)}


def _pair_keys(codec: FolderCodec) -> dict[str, Any]:
    """The keys that say how two texts are joined, and which end of a long text is cut."""
    metadata: dict[str, Any] = {keys.TRUNCATE_LEFT_KEY: True} if codec.truncates_left else {}
    if not codec.separators:
        return metadata
    # llama.cpp ends the first text as it ends any, and then adds SEP if it is told to.
    add_sep = codec.separators != codec.suffix
    if add_sep and codec.separators != codec.suffix + codec.separators[:1]:
        _warn(f"GGUF cannot keep the separators {codec.separators} between the texts of a pair.")
        return metadata
    return metadata | {
        GGML + "seperator_token_id": codec.separators[0],
        GGML + "add_sep_token": add_sep,
        keys.SECOND_TYPE_KEY: codec.second_type,
    }


def _add_stops(metadata: dict[str, Any], stops: list[int]) -> None:
    """Record the stop tokens besides EOS.

    GGUF has two keys for them, `eot` and `eom`. These go first to tokens that llama.cpp would not
    recognise by name. Any that are left over go into a key of q7x2's own.
    """
    found = stop_tokens_from_gguf(metadata)
    others = [i for i in stops if i != metadata.get(GGML + "eos_token_id")]
    others.sort(key=lambda i: i in found)
    for role, i in zip(("eot", "eom"), others, strict=False):
        metadata[f"{GGML}{role}_token_id"] = i
    if missed := [i for i in others[2:] if i not in found]:
        metadata[EXTRA_STOPS_KEY] = np.array(missed, np.int32)
        _warn(f"llama.cpp will not stop at the tokens {missed}; see {EXTRA_STOPS_KEY}.")


def _templates(templates: dict[str, str]) -> dict[str, Any]:
    named = {template_name(name): text for name, text in templates.items() if name}
    metadata: dict[str, Any] = {TEMPLATE_KEY: named.pop("default")} if "default" in named else {}
    if named:
        metadata |= {f"{TEMPLATE_KEY}.{name}": text for name, text in named.items()}
        metadata["tokenizer.chat_templates"] = list(named)
    return metadata


def _warn(message: str) -> None:
    warn(message)
