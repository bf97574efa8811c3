"""A Hugging Face folder's tokenizer as GGUF metadata."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import models

from q7x2.errors import Notes, SourceError, UnsupportedError
from q7x2.io.names import GGML
from q7x2.tokenizer import encoders, splitters
from q7x2.tokenizer import vocabulary as keys
from q7x2.tokenizer.bpe import NEWLINES
from q7x2.tokenizer.escaping import CONTROL_SHAPE
from q7x2.tokenizer.folder import (
    FolderCodec,
    stop_tokens_from_folder,
    suppressed_tokens_from_folder,
)
from q7x2.tokenizer.pipeline import Step, steps
from q7x2.tokenizer.settings import Settings, read_templates
from q7x2.tokenizer.spelling import BYTE_TOKEN, GEMMA4_TURN_END, SPACE
from q7x2.tokenizer.vocabulary import ENCODER_MODELS, EXTRA_STOPS_KEY, NFC_KEY

MAX_VOCAB_SIZE = 1 << 24

# llama.cpp's server hides control tokens, and its parser of Gemma 4's replies has to see these.
_GEMMA4_VISIBLE = re.compile(r'<\|?(channel|tool_call|tool_response|")\|?>')
# The published tokenizers of these names all have `ignore_merges`, which llama.cpp leaves off.
_FROM_TIKTOKEN = ("gpt-4o", "kimi-k2")


def to_gguf(
    folder: Path, vocab_size: int, notes: Notes, misread: Notes | None = None
) -> dict[str, Any]:
    """The tokenizer's metadata for a model with `vocab_size` embedding rows.

    What llama.cpp would get wrong goes into `misread`, or without that, into `notes` too.
    """
    codec = FolderCodec(Settings(folder, notes))
    writer = _Writer(codec, vocab_size, notes, notes if misread is None else misread)
    if writer.model["type"] in encoders.MODELS:
        writer.add_encoder()
    else:
        writer.add_bpe(folder)
    writer.add_pairs()
    if writer.codec.splits_special:
        writer.metadata[keys.SPLIT_SPECIAL_KEY] = True
        notes.append("For split_special_tokens, call llama.cpp's tokenizer without parse_special.")
    return keys.with_templates(writer.metadata, read_templates(folder))


class _Writer:
    """Gathers the `metadata` of a tokenizer for an embedding of `rows` rows."""

    def __init__(self, codec: FolderCodec, rows: int, notes: Notes, misread: Notes) -> None:
        self.codec, self.framing, self.rows, self.notes = codec, codec.framing, rows, notes
        self.misread = misread
        self.spec = json.loads(codec.backend.to_str())  # with the library's defaults filled in
        self.model = {"merges": []} | self.spec["model"]
        self.added = {i: token for i, token in sorted(codec.added.items()) if i < rows}
        self.metadata: dict[str, Any] = {}

    def add(self, **values: Any) -> None:
        """Add llama.cpp's keys of these names."""
        self.metadata |= {GGML + key: value for key, value in values.items()}

    def add_encoder(self) -> None:
        self.metadata |= encoders.pipeline_keys(self.spec, self.notes, self.misread)
        is_unigram = self.model["type"] == "Unigram"
        if is_unigram:
            self.model["unk_token"] = self.model["vocab"][self.model["unk_id"]][0]
        elif not (self.framing.prefix and self.framing.suffix):
            raise UnsupportedError(
                "WordPiece in a GGUF always puts tokens such as [CLS] and [SEP] around a text, "
                "but this tokenizer does not."
            )
        types = self._add_tokens()
        self._add_roles()
        if is_unigram:
            self.add(scores=encoders.unigram_scores(self.model, types))
        else:
            self.add(seperator_token_id=self.framing.suffix[0])
        self.metadata |= encoders.normalized_keys(self.added, self.misread)
        # The usual steps drop all white space, so it does not matter which tokens swallow it.
        joins_spaces = self.metadata.get(GGML + "remove_extra_whitespaces", True)
        self._add_matching(keeps_spaces=encoders.STAGES_KEY in self.metadata or not joins_spaces)

    def add_bpe(self, folder: Path) -> None:
        model = self.model
        is_marked = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if model["type"] != "BPE" or is_marked:
            raise UnsupportedError(
                f"The {model['type']} tokenizer in {folder} cannot be converted. "
                "Only byte-level BPE, SentencePiece BPE, WordPiece and Unigram can."
            )
        normalizers, splitting = steps(self.spec["normalizer"]), steps(self.spec["pre_tokenizer"])
        normalizing = [step for step in normalizers if step["type"] != "NFC"]
        if any(step["type"] == "ByteLevel" for step in splitting):
            self._add_byte_level(normalizing, splitting)
        else:
            self._add_sentencepiece(normalizing + splitting)
        self._add_tokens()
        if self.metadata[GGML + "model"] == "llama":
            self.add(scores=self._scores())
        else:
            self.add(merges=[f"{left} {right}" for left, right in model["merges"]])
        self._add_roles()
        self._add_stops([i for i in stop_tokens_from_folder(folder, self.notes) if i < self.rows])
        if suppressed := [i for i in suppressed_tokens_from_folder(folder) if i < self.rows]:
            self.metadata[keys.SUPPRESSED_KEY] = np.array(suppressed, np.int32)
        self._add_matching(keeps_spaces=True)
        if normalizing != normalizers:
            self.metadata[NFC_KEY] = True
            self.notes.append(
                f"llama.cpp will not normalize text to NFC as tokenizer.json does; see {NFC_KEY}."
            )

    def add_pairs(self) -> None:
        """Say how two texts are joined, and which side of a long text is truncated."""
        separators, suffix = self.framing.separators, self.framing.suffix
        if self.framing.truncates_left:
            self.metadata[keys.TRUNCATE_LEFT_KEY] = True
        # llama.cpp ends the first text as it ends any, and then adds SEP if it is told to.
        if separators and separators in (suffix, suffix + separators[:1]):
            self.add(seperator_token_id=separators[0], add_sep_token=separators != suffix)
            self.metadata[keys.SECOND_TYPE_KEY] = self.framing.second_type
        elif separators:
            self.misread.append(
                f"GGUF cannot keep the separators {separators} between the texts of a pair."
            )

    def _add_byte_level(self, normalizing: list[Step], splitting: list[Step]) -> None:
        if normalizing:
            raise UnsupportedError(
                f"GGUF cannot express tokenizer.json's normalizer: {normalizing!r:.300}."
            )
        name = splitters.recognise(splitting, self.model["ignore_merges"])
        if splitters.SPLITTERS[name].ignore_merges != self.model["ignore_merges"]:
            # The setting matters only for a token that its own text does not merge into.
            merges = [(left, right) for left, right in self.model["merges"]]
            bpe = models.BPE(self.model["vocab"], merges)
            if odd := sum(len(bpe.tokenize(token)) > 1 for token in set(map("".join, merges))):
                (self.notes if name in _FROM_TIKTOKEN else self.misread).append(
                    f"GGUF cannot keep tokenizer.json's ignore_merges, so {odd} words may differ."
                )
        self.add(model="gpt2", pre=name)

    def _add_sentencepiece(self, pipeline: list[Step]) -> None:
        merged = ["".join(pair) for pair in self.model["merges"]]
        marks_spaces = has_prefix = cuts_lines = False
        for step in pipeline:
            match step:
                case {"type": "Prepend", "prepend": "▁"}:
                    has_prefix = True
                case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                    marks_spaces = True
                case {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme} if not (
                    step["split"] and any(SPACE in token[1:] for token in merged)
                ):
                    marks_spaces, has_prefix = True, has_prefix or scheme != "never"
                case {"type": "Split", "pattern": {"String": " "}, "invert": False} if marks_spaces:
                    pass  # Gemma's: no space is left to split at
                case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"} if (
                    pattern == NEWLINES and not has_prefix
                ):
                    cuts_lines = True
                case _:
                    message = f"GGUF cannot express tokenizer.json's step {step!r:.300}."
                    raise UnsupportedError(message)
        if not (marks_spaces and self.model["byte_fallback"]):
            raise UnsupportedError(
                "The tokenizer is neither byte-level BPE nor SentencePiece with byte fallback, "
                "so GGUF cannot express it."
            )
        # Gemma 3 and 4 have the same pipeline. Only the turn markers tell their tokenizers apart.
        spans_lines = any("\n" in token and token.strip("\n") for token in merged)
        if cuts_lines or (GEMMA4_TURN_END in self.codec.ids and not (has_prefix or spans_lines)):
            self.add(model="gemma4", add_space_prefix=False)
        else:
            self.add(model="llama", pre="default", add_space_prefix=has_prefix)

    def _add_tokens(self) -> list[int]:
        """Add each id's text, or a placeholder, and its type. Returns the types."""
        ids, rows, kind = self.codec.ids, self.rows, self.metadata[GGML + "model"]
        self._check_rows()
        tokens, types = [f"[PAD{i}]" for i in range(rows)], [keys.UNUSED] * rows
        for token, i in ids.items():
            if i >= rows or (token == tokens[i] and i not in self.added):
                continue
            if types[i] != keys.UNUSED:
                both = f"{tokens[i]!r:.60} and {token!r:.60}"
                raise SourceError(f"The tokens {both} share the id {i}.")
            is_byte = kind in ("llama", "gemma4") and BYTE_TOKEN.fullmatch(token)
            tokens[i], types[i] = token, keys.BYTE if is_byte else keys.NORMAL

        merged = set(map("".join, self.model["merges"]))
        for i, added in self.added.items():
            token = added.content
            if types[i] == keys.BYTE:
                continue
            if kind == "gemma4" and _GEMMA4_VISIBLE.fullmatch(token):
                types[i] = keys.USER_DEFINED
            elif added.special or (CONTROL_SHAPE.fullmatch(token) and kind not in ENCODER_MODELS):
                types[i] = keys.CONTROL
            elif kind in ("gpt2", *ENCODER_MODELS) or SPACE not in token:
                types[i] = keys.USER_DEFINED
            elif added.normalized or token not in merged:
                # GGUF matches added tokens against the raw text, in which "▁" is still a space.
                tokens[i], types[i] = token.replace(SPACE, " "), keys.USER_DEFINED
        if kind != "gpt2" and (unknown := ids.get(self.model["unk_token"], rows)) < rows:
            types[unknown] = keys.UNKNOWN
        if kind == "bert":
            tokens = encoders.respelled(tokens, types)

        if twice := [token for token, count in Counter(tokens).items() if token and count > 1]:
            name = f"{twice[0]!r:.60}"
            raise SourceError(f"The token {name} would be a duplicate, which GGUF forbids.")
        self.add(tokens=tokens, token_type=np.array(types, np.int32))
        return types

    def _check_rows(self) -> None:
        """Only added tokens may lie past the embedding, as Gemma 3 1B's token for images does."""
        rows, needed = self.rows, self.framing.prefix + self.framing.suffix
        if past := sorted((i, token) for token, i in self.codec.ids.items() if i >= rows):
            merged = {token for pair in self.model["merges"] for token in (*pair, "".join(pair))}
            if any(i not in self.codec.added or i in needed or text in merged for i, text in past):
                raise SourceError(
                    f"The tokenizer has {past[-1][0] + 1} tokens, but the model has only {rows} "
                    "embedding rows. Resize the embeddings, or use the tokenizer that the model "
                    "was trained with."
                )
            names = ", ".join(repr(token) for _, token in past)
            self.notes.append(
                f"Added tokens that lie past the embedding's {rows} rows are left out: "
                f"{names:.200}."
            )
        if rows > MAX_VOCAB_SIZE:
            raise UnsupportedError(f"{rows} tokens are more than the limit of {MAX_VOCAB_SIZE}.")

    def _scores(self) -> np.ndarray:
        """The file's own scores, or else by the first merge that makes each token, best first."""
        merges = self.model["merges"]
        scores = np.full(self.rows, -len(merges), np.float32)
        if (own := self.codec.scores) is not None:
            scores[: len(own)] = own[: self.rows]
            return scores
        for rank in reversed(range(len(merges))):
            scores[self.model["vocab"]["".join(merges[rank])]] = -rank
        return scores

    def _add_roles(self) -> None:
        """Name the special tokens, and say whether BOS and EOS are added."""
        prefix, suffix = self.framing.prefix, self.framing.suffix
        if len(prefix) > 1 or len(suffix) > 1:
            raise UnsupportedError(
                "tokenizer.json puts several special tokens at one end of a text; GGUF allows one."
            )
        ids = {role: self.codec.role_id(role) for role in ("bos", "eos", "unk", "pad", "mask")}
        ids |= {"bos": self.framing.bos_id, "eos": suffix[0] if suffix else ids["eos"]}
        if ids["unk"] is None:
            ids["unk"] = self.codec.ids.get(self.model["unk_token"])
        for role, i in ids.items():
            if i is not None and i < self.rows:
                self.metadata[f"{GGML}{keys.ROLES[role]}_token_id"] = i
        self.add(add_bos_token=bool(prefix), add_eos_token=bool(suffix))

    def _add_stops(self, stops: list[int]) -> None:
        """Add the stop tokens besides EOS.

        GGUF has two keys for them, `eot` and `eom`. These go first to tokens that llama.cpp would
        not recognise by name. Any that are left over go into a key of q7x2's own.
        """
        found = keys.stop_tokens_from_gguf(self.metadata)
        others = [i for i in stops if i != self.metadata.get(GGML + "eos_token_id")]
        others.sort(key=lambda i: i in found)
        self.add(**dict(zip(("eot_token_id", "eom_token_id"), others, strict=False)))
        if missed := [i for i in others[2:] if i not in found]:
            self.metadata[EXTRA_STOPS_KEY] = np.array(missed, np.int32)
            self.misread.append(
                f"llama.cpp will not stop at the tokens {missed}; see {EXTRA_STOPS_KEY}."
            )

    def _add_matching(self, keeps_spaces: bool) -> None:
        """Say which added tokens swallow the white space beside them, in keys of q7x2's own."""
        if whole := [token.content for token in self.codec.added.values() if token.single_word]:
            self.misread.append(
                f"GGUF cannot say that the token {whole[0]!r:.60} matches only as a whole word."
            )
        found = {
            keys.STRIP_LEFT_KEY: [i for i, token in self.added.items() if token.lstrip],
            keys.STRIP_RIGHT_KEY: [i for i, token in self.added.items() if token.rstrip],
        }
        stripping = {key: np.array(ids, np.int32) for key, ids in found.items() if ids}
        if stripping and keeps_spaces:
            self.metadata |= stripping
            self.notes.append(
                "Some added tokens swallow the white space beside them. llama.cpp does that only "
                f"after them, and only in a model named Phi-3; see {' and '.join(stripping)}."
            )
