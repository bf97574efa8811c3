"""A GGUF's `tokenizer.*` metadata, checked and with llama.cpp's defaults filled in."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from tokenizers import AddedToken

from q7x2.errors import Notes, SourceError, UnsupportedError
from q7x2.io.names import GGML
from q7x2.tokenizer.interface import Framing
from q7x2.tokenizer.splitters import SPLITTERS, Splitter

TEMPLATE_KEY = "tokenizer.chat_template"
NFC_KEY = "q7x2.tokenizer.nfc"
# The added tokens that swallow the white space before them, and after them.
STRIP_LEFT_KEY, STRIP_RIGHT_KEY = "q7x2.tokenizer.lstrip_ids", "q7x2.tokenizer.rstrip_ids"
SECOND_TYPE_KEY = "q7x2.tokenizer.second_type"  # the token type of a pair's second text
TRUNCATE_LEFT_KEY = "q7x2.tokenizer.truncate_left"
SPLIT_SPECIAL_KEY = "q7x2.tokenizer.split_special"
EXTRA_STOPS_KEY = "q7x2.tokenizer.stop_token_ids"
SUPPRESSED_KEY = GGML + "suppress_tokens"
_OLLAMA_STOPS_KEY = GGML + "eos_token_ids"
ENCODER_MODELS = ("bert", "t5")  # GGUF's names for WordPiece and Unigram
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF's token types

# The name of each special token in Hugging Face's files, and in GGUF's.
ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "mask": "mask",
    "sep": "seperator",  # so spelled in every file
}
# By algorithm, the ids where the GGUF names none.
_DEFAULT_IDS = {
    "llama": {"unknown": 0, "bos": 1, "eos": 2},
    "bert": {"unknown": 100, "bos": 101, "seperator": 102},
    "t5": {"eos": 1, "unknown": 2},
}
_ASCII_BLANKS = " \t\n\r\v\f"
_SURROGATE = re.compile("[\ud800-\udfff]")


def scalar(metadata: Mapping[str, Any], key: str, kind: type, default: Any = None) -> Any:
    """The value of `key`, which must be a `kind` if it is there."""
    value = metadata.get(key, default)
    if value is not default and type(value) is not kind:
        raise SourceError(f"{key!r} must be of type {kind.__name__}, but is {value!r:.60}.")
    return value


def array(metadata: Mapping[str, Any], key: str, *kinds: type) -> list[Any]:
    """The items of `key`, which must be of these types. An absent array is empty."""
    value = metadata.get(key, [])
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple) or not set(map(type, value)) <= set(kinds):
        raise SourceError(f"{key!r} must be an array of {kinds[0].__name__}.")
    return list(value)


def token_id(metadata: Mapping[str, Any], role: str, size: int) -> int | None:
    """The id of the token with a role such as `eos`. Like llama.cpp, ignore one out of range."""
    default = _DEFAULT_IDS.get(scalar(metadata, GGML + "model", str), {}).get(role)
    stated = scalar(metadata, f"{GGML}{role}_token_id", int)
    return next((i for i in (stated, default) if i is not None and 0 <= i < size), None)


def template_name(name: str) -> str:
    """A chat template's name as part of a key or of a file's name."""
    return re.sub("[^A-Za-z0-9]", "_", name)


class Vocabulary:
    """The tokens of a GGUF, and the settings that say how text is turned into them.

    Attributes:
        model: The algorithm: `gpt2` (byte-level BPE), `llama` (SentencePiece), `gemma4`, `bert`
            (WordPiece) or `t5` (Unigram).
        roles: The ids of the special tokens, by names such as `bos`.
        added: The tokens that are matched as whole strings, and whether each is a control token.
        space_prefix: Whether a space is put before the text.
        nfc: Whether text is normalized to Unicode's NFC first.
        blanks: The characters that an added token may swallow, or None for all white space.
    """

    def __init__(self, metadata: Mapping[str, Any], notes: Notes) -> None:
        self.model: str = _model(metadata)
        self.tokens: list[str] = array(metadata, GGML + "tokens", str)
        if not self.tokens:
            raise SourceError(f"The GGUF has no tokenizer: {GGML}tokens is missing or empty.")
        self.ids = _index(self.tokens)
        self.types: list[int] = self._per_token(metadata, "token_type", NORMAL, int)
        self.scores: list[float] = self._per_token(metadata, "scores", 0.0, float, int)
        if any(map(math.isnan, self.scores)):
            raise SourceError(f"{GGML}scores holds NaN.")
        self.merges = self._merges(metadata) if self.model in ("gpt2", "gemma4") else []
        self.splitter = _splitter(metadata, notes) if self.model == "gpt2" else Splitter(())

        found = {role: token_id(metadata, name, len(self.tokens)) for role, name in ROLES.items()}
        self.roles = {role: token for role, token in found.items() if token is not None}
        self.templates = templates_from_gguf(metadata)
        self.framing = self._framing(metadata)
        self.added = self._added(metadata)

        is_spm = self.model == "llama"
        self.space_prefix: bool = is_spm and scalar(metadata, GGML + "add_space_prefix", bool, True)
        self.nfc: bool = scalar(metadata, NFC_KEY, bool, False)
        self.splits_special: bool = scalar(metadata, SPLIT_SPECIAL_KEY, bool, False)
        self._strip_left = set(array(metadata, STRIP_LEFT_KEY, int))
        self._strip_right = set(array(metadata, STRIP_RIGHT_KEY, int))
        # Phi-3 drops the spaces after its added tokens. GGUF has no standard key that says so, and
        # llama.cpp goes by the model's name.
        is_named_phi3 = re.search("phi-?3", str(metadata.get("general.name")).lower())
        self._is_phi3 = bool(is_named_phi3 and not (self._strip_left or self._strip_right))
        self.blanks = _ASCII_BLANKS if self._is_phi3 else None

    def role_names(self) -> dict[str, str]:
        """The special tokens as templates and `tokenizer_config.json` know them."""
        return {f"{role}_token": self.tokens[token] for role, token in self.roles.items()}

    def strips_left(self, token: str) -> bool:
        """Whether the white space before this added token is dropped."""
        return self.ids[token] in self._strip_left

    def strips_right(self, token: str) -> bool:
        """Whether the white space after this added token is dropped."""
        if self._is_phi3:
            return token not in ("<unk>", "<s>", "<|endoftext|>")
        return self.ids[token] in self._strip_right

    def added_token(self, token: str, name: str, normalized: bool = False) -> AddedToken:
        """One of `added` for the `tokenizers` library, which knows it as `name`."""
        strips = {"lstrip": self.strips_left(token), "rstrip": self.strips_right(token)}
        return AddedToken(name, special=self.added[token], normalized=normalized, **strips)

    def _added(self, metadata: Mapping[str, Any]) -> dict[str, bool]:
        added = {
            token: kind != USER_DEFINED
            for token, kind in zip(self.tokens, self.types, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED) and token in self.ids
        }
        # Some files label stop tokens as normal, which llama.cpp corrects as it loads them.
        for stop in () if self.model in ENCODER_MODELS else stop_tokens_from_gguf(metadata):
            token = self.tokens[stop]
            if self.types[stop] == NORMAL and re.fullmatch(r"<[!-~｜▁]+>|\[[A-Z]+\]", token):
                added[token] = True
        return added

    def _framing(self, metadata: Mapping[str, Any]) -> Framing:
        is_wordpiece = self.model == "bert"
        prefix, suffix = self._bert_ends(metadata) if is_wordpiece else self._ends(metadata)
        separators = []
        if "sep" in self.roles:
            # As in llama.cpp, the first text ends as any text does, and then SEP may follow.
            add_sep = scalar(metadata, GGML + "add_sep_token", bool, False)
            if is_wordpiece:  # without add_eos_token, SEP is what ends the first text
                add_sep &= scalar(metadata, GGML + "add_eos_token", bool, False)
            separators = [*suffix, self.roles["sep"]] if add_sep else suffix
        has_types = is_wordpiece and scalar(metadata, GGML + "token_type_count", int, 2) > 1
        if (second_type := scalar(metadata, SECOND_TYPE_KEY, int, int(has_types))) < 0:
            raise SourceError(f"{SECOND_TYPE_KEY} is negative: {second_type}.")
        bos_id, eos_id = self.roles.get("bos"), self.roles.get("eos")
        truncates_left = scalar(metadata, TRUNCATE_LEFT_KEY, bool, False)
        return Framing(bos_id, eos_id, prefix, suffix, separators, second_type, truncates_left)

    def _ends(self, metadata: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        add_bos = self.model == "llama" or self.splitter.add_bos
        add_bos = scalar(metadata, GGML + "add_bos_token", bool, add_bos) or self.model == "gemma4"
        add_eos = scalar(metadata, GGML + "add_eos_token", bool, self.model == "t5")
        prefix = [self.roles["bos"]] if add_bos and "bos" in self.roles else []
        suffix = [self.roles["eos"]] if add_eos and "eos" in self.roles else []
        return prefix, suffix

    def _bert_ends(self, metadata: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        """[CLS] and [SEP], which WordPiece always adds. They become its BOS and EOS."""
        first = token_id(metadata, "cls", len(self.tokens))  # only older files have this key
        first = self.roles.get("bos") if first is None else first
        if first is None or "sep" not in self.roles:
            raise SourceError(
                f"The GGUF's tokenizer is WordPiece, but {GGML}bos_token_id or "
                f"{GGML}seperator_token_id is missing."
            )
        self.roles |= {"bos": first, "eos": self.roles["sep"]}
        return [first], [self.roles["sep"]]

    def _per_token(
        self, metadata: Mapping[str, Any], name: str, default: float, *kinds: type
    ) -> list[Any]:
        values = array(metadata, GGML + name, *kinds) or [default] * len(self.tokens)
        if len(values) < len(self.tokens):
            raise SourceError(
                f"{GGML}{name} has {len(values)} entries for {len(self.tokens)} tokens."
            )
        return values[: len(self.tokens)]

    def _merges(self, metadata: Mapping[str, Any]) -> list[tuple[str, str]]:
        if GGML + "merges" not in metadata:
            raise SourceError(f"The GGUF's tokenizer is BPE, but {GGML}merges is missing.")
        ids, pairs = self.ids, []
        for merge in dict.fromkeys(array(metadata, GGML + "merges", str)):
            cut = merge.find(" ", 1)
            left, right = merge[:cut], merge[cut + 1 :]
            if cut < 0 or left not in ids or right not in ids or left + right not in ids:
                raise SourceError(
                    f"The merge {merge!r:.60} does not join two of the tokens into a third."
                )
            pairs.append((left, right))
        return pairs


def _model(metadata: Mapping[str, Any]) -> str:
    model = scalar(metadata, GGML + "model", str, "none")
    if model in ("none", "no_vocab"):
        raise SourceError("The GGUF has no tokenizer. Load one from the model's original folder.")
    if model not in ("gpt2", "llama", "gemma4", *ENCODER_MODELS):
        raise UnsupportedError(
            f"The tokenizer model {model!r:.60} is not supported; "
            "gpt2, llama, gemma4, bert and t5 are."
        )
    return model


def _splitter(metadata: Mapping[str, Any], notes: Notes) -> Splitter:
    name = scalar(metadata, GGML + "pre", str)
    if not name:
        notes.append(
            f"The GGUF has no {GGML}pre, so a generic pre-tokenizer is used and quality may "
            "suffer. Convert the model again."
        )
        name = "default"
    if name not in SPLITTERS:
        raise UnsupportedError(
            f"The pre-tokenizer {name!r:.60} is not supported. "
            "Load the tokenizer from the model's original folder."
        )
    return SPLITTERS[name]


def _index(tokens: list[str]) -> dict[str, int]:
    """The id of each token. Empty and non-UTF-8 tokens are left out, as no text can match them."""
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    ids.pop("", None)
    if len(ids) + tokens.count("") < len(tokens):
        ((repeated, count),) = Counter(filter(None, tokens)).most_common(1)
        raise SourceError(f"{GGML}tokens has a duplicate: {repeated!r:.60} occurs {count} times.")
    if _SURROGATE.search("".join(tokens)):
        return {token: i for token, i in ids.items() if not _SURROGATE.search(token)}
    return ids


# Tokens that end generation in any vocabulary that has them.
_ENDINGS = {
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "</s>", "<eos>", "[EOS]"),
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<end_of_turn>", "<turn|>"),
    *("<EOT>", "_<EOT>", "[EOT]", "<end_of_utterance>", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
}
# The token with any of these roles ends generation. If the GGUF has no key for a role, the first
# of its names that is in the vocabulary is taken.
_STOP_ROLES = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_STOP_NAMES = _ENDINGS.union(*_STOP_ROLES.values())


def templates_from_gguf(metadata: Mapping[str, Any]) -> dict[str, str]:
    """The chat templates by name."""
    return {
        key[len(TEMPLATE_KEY) + 1 :] or "default": scalar(metadata, key, str, "")
        for key in metadata
        if key == TEMPLATE_KEY or key.startswith(TEMPLATE_KEY + ".")
    }


def with_templates(metadata: Mapping[str, Any], templates: Mapping[str, str]) -> dict[str, Any]:
    """The keys with these chat templates, if there are any, in place of all their own."""
    keys = {k: x for k, x in metadata.items() if not (templates and k.startswith(TEMPLATE_KEY))}
    named = {template_name(name): text for name, text in templates.items() if name}
    if "default" in named:
        keys[TEMPLATE_KEY] = named.pop("default")
    if named:
        keys |= {f"{TEMPLATE_KEY}.{name}": text for name, text in named.items()}
        keys["tokenizer.chat_templates"] = list(named)
    return keys


def stop_tokens_from_gguf(metadata: Mapping[str, Any]) -> tuple[int, ...]:
    """The ids that end generation, as llama.cpp finds them, in ascending order."""
    tokens = array(metadata, GGML + "tokens", str)
    named = {token: i for i, token in enumerate(tokens) if token in _STOP_NAMES}
    stops = {i for token, i in named.items() if token in _ENDINGS}
    for role, names in _STOP_ROLES.items():
        if (stated := token_id(metadata, role, len(tokens))) is not None:
            stops.add(stated)
        else:
            stops.update([named[name] for name in names if name in named][:1])

    # In gpt-oss's and Solar's formats, <|end|> closes one message of a reply that goes on.
    if named.keys() & {"<|call|>", "<|calls|>"} and named.keys() & {"<|return|>", "<|flush|>"}:
        stops.discard(named.get("<|end|>", -1))
    # In Gemma 4's vocabulary, </s> is an HTML tag.
    if "<|tool_response>" in named:
        stops.discard(named.get("</s>", -1))

    for key in (EXTRA_STOPS_KEY, _OLLAMA_STOPS_KEY):
        stops.update(i for i in array(metadata, key, int) if 0 <= i < len(tokens))
    return tuple(sorted(stops))


def suppressed_tokens_from_gguf(metadata: Mapping[str, Any]) -> tuple[int, ...]:
    """The ids that generation must never choose, in ascending order."""
    return tuple(sorted({i for i in array(metadata, SUPPRESSED_KEY, int) if i >= 0}))
