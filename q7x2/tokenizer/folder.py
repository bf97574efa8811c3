"""Tokenizing with the files of a Hugging Face folder."""

from pathlib import Path
from typing import Any

import tokenizers

from q7x2.errors import Error, SourceError, warn
from q7x2.tokenizer import spelling
from q7x2.tokenizer.chat.templates import ChatTemplates
from q7x2.tokenizer.core import Tokenizer
from q7x2.tokenizer.files.backend import blaming, read_backend, vocabulary_file
from q7x2.tokenizer.files.encoders import gives_token_types
from q7x2.tokenizer.files.settings import (
    blaming_the_added_tokens,
    configured_ids,
    flag,
    model_configs,
    optional_json,
    read_templates,
    role_names,
    tokenizer_settings,
)
from q7x2.tokenizer.pipeline import PipelineCodec

_NO_ID = 2**32 - 1  # the largest id that `tokenizers` can hold, which no real token has


def from_folder(folder: Path, notes=None) -> Tokenizer:
    """The tokenizer that a folder's files describe."""
    codec = FolderCodec(folder)
    return Tokenizer(codec, ChatTemplates(read_templates(folder), codec.role_names))


def stop_tokens_from_folder(folder: Path) -> tuple[int, ...]:
    """The ids that any of the folder's settings name as EOS, in ascending order."""
    path = vocabulary_file(folder)
    if path is None and not any(folder.glob("tokenizer*")):
        return ()
    stops = set(configured_ids(folder, "eos_token_id"))
    settings = tokenizer_settings(folder)
    name = role_names(settings).get("eos_token")
    if name and (ids := _ids_named(folder, settings, name)):
        stops.update(ids)
    elif path and (name or (not stops and path.name != "tokenizer.json")):
        stops.update(_eos_of_built(folder))
    return tuple(sorted(stops))


def suppressed_tokens_from_folder(folder: Path) -> tuple[int, ...]:
    """The ids that generation must never choose, in ascending order."""
    return tuple(sorted(set(configured_ids(folder, "suppress_tokens"))))


class FolderCodec(PipelineCodec):
    """Encodes with a folder's pipeline, and the special tokens that its settings ask for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        settings = tokenizer_settings(folder)
        source = read_backend(folder, settings)
        super().__init__(source.pipeline, source.path)
        self.scores = source.scores
        with blaming(source.path):
            before, after = self._surroundings()

        self.ids: dict[str, int] = self.backend.get_vocab(with_added_tokens=True)
        rows = [config.get("vocab_size") for config in model_configs(folder)]
        tokens = max(self.ids.values(), default=-1) + 1
        self.size = max([tokens, *(count for count in rows if isinstance(count, int))])

        self.role_names = source.roles | role_names(settings)
        self.bos_id = before[0] if before else self.role_id("bos")
        self.eos_id = self.role_id("eos")
        adds_bos = True if self._is_gemma4() else flag(settings, "add_bos_token")
        if adds_bos is None and source.adds_bos:
            adds_bos = True
        self.prefix = self._end("bos", before, adds_bos, self.bos_id)
        self.suffix = self._end("eos", after, flag(settings, "add_eos_token"), self.eos_id)

        self.separators, second_type = self._pairing(before, after)
        self.second_type = second_type if gives_token_types(folder, settings) else 0
        self.truncates_left = settings.get("truncation_side") == "left"
        if self.separators and self.suffix:  # BERT names no EOS, and [SEP] serves as one
            self.eos_id = self.suffix[-1]

    def role_id(self, role: str) -> int | None:
        """The id of the token with a role such as `eos`, as the folder's configs give it."""
        if (name := self.role_names.get(f"{role}_token")) in self.ids:
            return self.ids[name]
        stated = configured_ids(self._folder, f"{role}_token_id")
        return next((i for i in stated if i < self.size), None)

    def _surroundings(self) -> tuple[list[int], list[int]]:
        """The special ids that go before and after a text, found by post-processing a dummy."""
        ids = self.backend.post_process(_dummy_text()).ids
        middle = ids.index(_NO_ID)
        return ids[:middle], ids[middle + 1 :]

    def _pairing(self, before: list[int], after: list[int]) -> tuple[list[int], int]:
        """The separators between the texts of a pair, and the second text's token type.

        A decoder's template for pairs only joins two texts, as in `<s> A <s> B`. It has none.
        """
        try:
            with blaming(self._origin):
                pair = self.backend.post_process(_dummy_text(), _dummy_text())
        except SourceError:  # a broken template for pairs does not stop single texts
            return [], 0
        texts = [place for place, i in enumerate(pair.ids) if i == _NO_ID]
        if len(texts) != 2:
            return [], 0
        first, second = texts
        between = pair.ids[first + 1 : second]
        separator = after[-1] if before and after else self.role_id("sep")
        has_same_ends = (pair.ids[:first], pair.ids[second + 1 :]) == (before, after)
        if set(between) != {separator} or not has_same_ends:
            return [], 0
        return between, pair.type_ids[second]

    def _end(
        self, role: str, found: list[int], is_added: bool | None, own: int | None
    ) -> list[int]:
        """The ids at one end of a text. As in llama.cpp's converter, a setting has the last word.

        Args:
            found: Those that the pipeline puts there.
            is_added: The setting, such as `add_bos_token`.
            own: The id that it adds.
        """
        if is_added is False and found:
            warn(
                f"{self._origin} adds {role.upper()} to a text, but add_{role}_token beside it is "
                "false. As in llama.cpp, it is not added; transformers 5 would add it."
            )
            return []
        return [own] if is_added and not found and own is not None else found

    def _is_gemma4(self) -> bool:
        """Gemma 4 needs BOS, and llama.cpp always adds it, but its first tokenizers do not."""
        model_types = [str(config.get("model_type")) for config in model_configs(self._folder)]
        has_turns = spelling.GEMMA4_TURN_END in self.ids and not self._byte_level
        return has_turns or any(name.startswith("gemma4") for name in model_types)


def _dummy_text() -> tokenizers.Encoding:
    """A text of one token, which can be told from every special token."""
    text = tokenizers.Encoding()
    text.pad(1, pad_id=_NO_ID)
    return text


def _eos_of_built(folder: Path) -> list[int]:
    """EOS, by building the tokenizer. A model whose tokenizer is unreadable still runs on ids."""
    try:
        eos = FolderCodec(folder).eos_id
    except Error as error:
        warn(f"The tokenizer's EOS will not stop generation. {error}")
        return []
    return [] if eos is None else [eos]


def _ids_named(folder: Path, settings: dict[str, Any], name: str) -> list[int]:
    """The ids of the token `name`, found without building the tokenizer.

    tokenizer_config.json is tried first, because tokenizer.json is slow to parse.
    """
    with blaming_the_added_tokens(folder):
        listed = settings.get("added_tokens_decoder", {})
        if ids := [int(i) for i, token in listed.items() if token["content"] == name]:
            return ids
        spec = optional_json(folder / "tokenizer.json")
        added = {token["content"]: token["id"] for token in spec.get("added_tokens") or []}
        vocab = spec.get("model", {}).get("vocab")
        ids_by_name = (vocab if isinstance(vocab, dict) else {}) | added
        return [int(ids_by_name[name])] if name in ids_by_name else []
