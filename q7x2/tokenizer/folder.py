"""A Hugging Face folder's tokenizer and stop tokens."""

from pathlib import Path

import tokenizers

from q7x2.errors import Error, Notes, SourceError
from q7x2.io.known_keys import TOKENIZER_CONFIG
from q7x2.io.names import GGML
from q7x2.tokenizer.files import read_backend, vocabulary_file
from q7x2.tokenizer.interface import Framing, Tokenizer
from q7x2.tokenizer.pipeline import PipelineCodec, blaming
from q7x2.tokenizer.settings import Settings, configured_ids, model_configs, read_templates
from q7x2.tokenizer.spelling import GEMMA4_TURN_END
from q7x2.tokenizer.templates import ChatTemplates
from q7x2.tokenizer.vocabulary import stop_tokens_from_gguf

_NO_ID = 2**32 - 1  # the largest id that `tokenizers` can hold, which no real token has


def from_folder(
    folder: Path, notes: Notes, templates: dict[str, str] | None = None, rows: int = 0
) -> Tokenizer:
    """The tokenizer that a folder's files describe.

    An adapter's folder may take its `templates` from elsewhere, and does not state the `rows` that
    its model's embedding is padded to.
    """
    codec = FolderCodec(settings := Settings(folder, notes))
    listed = tuple(map(str, settings.typed.items("chat_control_tokens", [])))
    chat = ChatTemplates(templates or read_templates(folder), codec.role_names, listed)
    return Tokenizer(codec, max(codec.size, rows), codec.framing, chat)


def stop_tokens_from_folder(folder: Path, notes: Notes) -> tuple[int, ...]:
    """The ids that any of the folder's settings name as EOS, in ascending order."""
    path = vocabulary_file(folder)
    if path is None and not any(folder.glob("tokenizer*")):
        return ()
    stops, settings = set(configured_ids(folder, "eos_token_id")), Settings(folder, notes)
    name = settings.roles.get("eos_token")
    if name and (ids := settings.ids_named(name)):
        stops.update(ids)
    elif path and (name or (not stops and path.name != "tokenizer.json")):
        try:
            if (eos := FolderCodec(settings).framing.eos_id) is not None:
                stops.add(eos)
        except Error as error:  # a model whose tokenizer is unreadable still runs on ids
            notes.append(f"The tokenizer's EOS will not stop generation. {error}")
    return tuple(sorted(stops))


def named_stop_tokens(folder: Path) -> tuple[int, ...]:
    """The ids that would end generation in a GGUF of the folder's vocabulary, by name alone."""
    names = {i: name for name, i in FolderCodec(Settings(folder, [])).ids.items()}
    ids = sorted(names)
    return tuple(ids[n] for n in stop_tokens_from_gguf({GGML + "tokens": [names[i] for i in ids]}))


def suppressed_tokens_from_folder(folder: Path) -> tuple[int, ...]:
    """The ids that generation must never choose, in ascending order."""
    return tuple(sorted(set(configured_ids(folder, "suppress_tokens"))))


class FolderCodec(PipelineCodec):
    """A folder's pipeline, and the special tokens that its settings ask for."""

    def __init__(self, settings: Settings) -> None:
        TOKENIZER_CONFIG.check(settings.typed, "Save it again with transformers' save_pretrained.")
        source = read_backend(settings)
        super().__init__(source.pipeline, source.path, bool(settings.flag("split_special_tokens")))
        self._folder, self.scores = settings.folder, source.scores
        self.role_names = source.roles | settings.roles
        self.ids: dict[str, int] = self.backend.get_vocab(with_added_tokens=True)
        rows = [config.get("vocab_size") for config in model_configs(self._folder)]
        tokens = max(self.ids.values(), default=-1) + 1
        self.size = max([tokens, *(count for count in rows if isinstance(count, int))])
        self.framing = self._framing(settings, source.adds_bos)

    def role_id(self, role: str) -> int | None:
        """The id of the token with a role such as `eos`, as the folder's configs give it."""
        if (name := self.role_names.get(f"{role}_token")) in self.ids:
            return self.ids[name]
        stated = configured_ids(self._folder, f"{role}_token_id")
        return next((i for i in stated if i < self.size), None)

    def _framing(self, settings: Settings, file_adds_bos: bool) -> Framing:
        with blaming(self._origin):
            ids = self.backend.post_process(_dummy_text()).ids
            middle = ids.index(_NO_ID)
        before, after = ids[:middle], ids[middle + 1 :]

        def end(role: str, found: list[int], is_added: bool | None, own: int | None) -> list[int]:
            """As in llama.cpp's converter, the setting overrules what the pipeline puts there."""
            if is_added is False and found:
                settings.notes.append(
                    f"{self._origin} adds {role.upper()} to a text, but add_{role}_token beside it "
                    "is false. As in llama.cpp, it is not added; transformers 5 would add it."
                )
                return []
            return [own] if is_added and not found and own is not None else found

        bos_id, eos_id = before[0] if before else self.role_id("bos"), self.role_id("eos")
        adds_bos = self._is_gemma4() or settings.flag("add_bos_token")
        if adds_bos is None and file_adds_bos:
            adds_bos = True
        prefix = end("bos", before, adds_bos, bos_id)
        suffix = end("eos", after, settings.flag("add_eos_token"), eos_id)
        separators, second_type = self._pairing(before, after)
        second_type = second_type if settings.gives_token_types() else 0
        if separators and suffix:  # BERT names no EOS, and [SEP] serves as one
            eos_id = suffix[-1]
        truncates_left = settings.values.get("truncation_side") == "left"
        return Framing(bos_id, eos_id, prefix, suffix, separators, second_type, truncates_left)

    def _pairing(self, before: list[int], after: list[int]) -> tuple[list[int], int]:
        """The separators between the texts of a pair, and the second text's token type.

        A decoder's template for pairs only joins two texts, as in `<s> A <s> B`. It has none.
        """
        try:
            with blaming(self._origin):
                pair = self.backend.post_process(_dummy_text(), _dummy_text())
                first, second = (place for place, i in enumerate(pair.ids) if i == _NO_ID)
        except SourceError:  # a broken template for pairs does not stop single texts
            return [], 0
        between = pair.ids[first + 1 : second]
        separator = after[-1] if before and after else self.role_id("sep")
        has_same_ends = (pair.ids[:first], pair.ids[second + 1 :]) == (before, after)
        if set(between) != {separator} or not has_same_ends:
            return [], 0
        return between, pair.type_ids[second]

    def between_texts(self) -> list[int]:
        """Whatever the pipeline puts between the texts of a pair, as a decoder's may too."""
        with blaming(self._origin):
            ids = self.backend.post_process(_dummy_text(), _dummy_text()).ids
            first, second = (place for place, i in enumerate(ids) if i == _NO_ID)
        return ids[first + 1 : second]

    def _is_gemma4(self) -> bool:
        """Gemma 4 needs BOS, and llama.cpp always adds it, but its first tokenizers do not."""
        model_types = [str(config.get("model_type")) for config in model_configs(self._folder)]
        has_turns = GEMMA4_TURN_END in self.ids and not self._byte_level
        return has_turns or any(name.startswith("gemma4") for name in model_types)


def _dummy_text() -> tokenizers.Encoding:
    """A text of one token, which can be told from every special token around it."""
    text = tokenizers.Encoding()
    text.pad(1, pad_id=_NO_ID)
    return text
