"""What llama.cpp's converter leaves out of an encoder's vocabulary, or gets wrong.

It reads special tokens only from tokenizer_config.json, where many encoders do not list them, and
older versions do not record whether a model is cased.
"""

from collections.abc import Mapping
from typing import Any

from q7x2.errors import warn
from q7x2.tokenizer.encoders.stages import LOWERCASE_KEY
from q7x2.tokenizer.spelling import FAIRSEQ_TOKENS, SPACE
from q7x2.tokenizer.vocabulary import CONTROL, GGML, SECOND_TYPE_KEY, UNUSED, array, scalar

# The share of a cased vocabulary's tokens that are capitalized words is far above this, and an
# uncased one has next to none.
_CASED_SHARE = 0.02


def repaired(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """`metadata`, with the keys that make it tokenize as the model was trained."""
    model = scalar(metadata, GGML + "model", str)
    if model == "bert":
        return _with_case(metadata)
    is_encoder = "bert" in str(metadata.get("general.architecture"))
    is_ours = SECOND_TYPE_KEY in metadata
    if model in ("t5", "gpt2") and is_encoder and not is_ours:
        return _as_fairseq(metadata)
    return metadata


def _with_case(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    if LOWERCASE_KEY in metadata:
        return metadata
    tokens = array(metadata, GGML + "tokens", str)
    capitalized = sum(token.startswith(SPACE) and token[1:2].isupper() for token in tokens)
    if capitalized <= _CASED_SHARE * len(tokens):
        return metadata
    warn(
        f"The GGUF has no {LOWERCASE_KEY}, but {capitalized} of its tokens are capitalized, so "
        "capitals and accents are kept. llama.cpp drops them."
    )
    return {**metadata, LOWERCASE_KEY: False}


def _as_fairseq(metadata: Mapping[str, Any]) -> Mapping[str, Any]:
    """RoBERTa and XLM-R always read `<s> A </s></s> B </s>`."""
    if tuple(array(metadata, GGML + "tokens", str)[:4]) != FAIRSEQ_TOKENS:
        return metadata
    ids = {"bos": 0, "padding": 1, "eos": 2, "seperator": 2, "unknown": 3}
    right: dict[str, Any] = {f"{GGML}{role}_token_id": i for role, i in ids.items()}
    right |= {f"{GGML}add_{role}_token": True for role in ("bos", "eos", "sep")}
    if metadata[GGML + "model"] == "t5":
        right[GGML + "remove_extra_whitespaces"] = True
    wrong = [
        key for key, value in right.items() if scalar(metadata, key, type(value), value) != value
    ]
    if wrong:
        warn(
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
