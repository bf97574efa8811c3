"""What tokenizer_config.json, config.json and their companions say about tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from q7x2.errors import Notes, SourceError
from q7x2.io.settings import Settings as TypedSettings
from q7x2.io.text import optional_json, read_text

BERT, ROBERTA, XLM_ROBERTA = "BertTokenizer", "RobertaTokenizer", "XLMRobertaTokenizer"
_CLASS_OF_MODEL = {"bert": BERT, "roberta": ROBERTA, "xlm-roberta": XLM_ROBERTA}
# The classes that give a model no token types, whatever tokenizer.json's template says.
_UNTYPED = ("PreTrainedTokenizer", "TokenizersBackend", "DistilBertTokenizer", ROBERTA, XLM_ROBERTA)

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # new ones get their ids in this order
_SPECIAL_LISTS = ("extra_special_tokens", "additional_special_tokens")


class Settings:
    """A folder's tokenizer_config.json and special_tokens_map.json, and the notes on reading it.

    Attributes:
        values: The two files together, without their nulls.
        roles: Every setting like `"eos_token": "</s>"`.
    """

    def __init__(self, folder: Path, notes: Notes) -> None:
        self.folder, self.notes = folder, notes
        stated, mapped = (
            {key: each for key, each in optional_json(folder / name).items() if each is not None}
            for name in ("tokenizer_config.json", "special_tokens_map.json")
        )
        # As in transformers, the map wins only in older folders, which list no added tokens.
        self.values = mapped | stated if "added_tokens_decoder" in stated else stated | mapped
        self.typed = TypedSettings(self.values, str(folder / "tokenizer_config.json"))
        extra = self.values.get("extra_special_tokens")
        self._extra = extra if isinstance(extra, dict) else {}
        texts = {key: _text(value) for key, value in (self.values | self._extra).items()}
        self.roles = {k: v for k, v in texts.items() if k.endswith("_token") and isinstance(v, str)}

    def flag(self, key: str) -> bool | None:
        """A setting that is true or false, or None if it is absent."""
        if not isinstance(value := self.values.get(key), bool | None):
            raise SourceError(
                f"{key} in tokenizer_config.json must be true or false, not {value!r:.40}."
            )
        return value

    def tokenizer_class(self) -> str | None:
        """The name of the class that the folder states, or that its model's type implies."""
        if "tokenizer_class" in self.values:
            return str(self.values["tokenizer_class"]).removesuffix("Fast")
        config = optional_json(self.folder / "config.json")
        if stated := config.get("tokenizer_class"):
            return str(stated).removesuffix("Fast")
        return _CLASS_OF_MODEL.get(str(config.get("model_type")))

    def gives_token_types(self) -> bool:
        """Whether transformers passes token types to the model, which otherwise takes them as 0."""
        if isinstance(inputs := self.values.get("model_input_names"), list):
            return "token_type_ids" in inputs
        return self.tokenizer_class() not in _UNTYPED

    def listed_tokens(self) -> dict[int, AddedToken]:
        """The added tokens by id, from tokenizer_config.json or the older added_tokens.json."""
        with self._reporting_malformed():
            if (entries := self.values.get("added_tokens_decoder")) is None:
                special = self._special_names()
                ids = optional_json(self.folder / "added_tokens.json")
                entries = {int(ids[t]): {"content": t, "special": t in special} for t in ids}
            listed = {int(i): _added_token(entry) for i, entry in entries.items()}
        return dict(sorted(listed.items()))

    def add_tokens(self, pipeline: Tokenizer) -> None:
        """Add to `pipeline` as transformers does: the listed tokens, then other special ones.

        A new token gets the next free id, whichever id the list states.
        """
        known = {token.content: token for token in pipeline.get_added_tokens_decoder().values()}
        listed = self.listed_tokens()
        if "added_tokens_decoder" not in self.values:  # added_tokens.json has no flags to change
            listed = {i: token for i, token in listed.items() if token.content not in known}
        changed = [each for each in listed.values() if repr(each) != repr(known.get(each.content))]
        for token in changed:
            token.special = token.special or token.content in self.roles.values()

        present = known.keys() | {token.content for token in changed}
        with self._reporting_malformed():
            named = [text for text in self._special_names() if text and text not in present]
            pipeline.add_tokens([*changed, *(AddedToken(text, special=True) for text in named)])

        found = {i: pipeline.token_to_id(token.content) for i, token in listed.items()}
        if moved := [i for i in listed if found[i] not in (i, None)]:
            self.notes.append(
                f"{self.folder} lists the token {listed[moved[0]].content!r:.60} with the id "
                f"{moved[0]}, which does not fit its vocabulary. As in transformers, it is "
                f"{found[moved[0]]}. Tokens that moved so: {len(moved)}."
            )

    def ids_named(self, name: str) -> list[int]:
        """The ids of the token `name`, found without building the tokenizer."""
        with self._reporting_malformed():
            listed = self.values.get("added_tokens_decoder", {})
            if ids := [int(i) for i, token in listed.items() if token["content"] == name]:
                return ids
            spec = optional_json(self.folder / "tokenizer.json")  # last, as it is slow to parse
            added = {token["content"]: token["id"] for token in spec.get("added_tokens") or []}
            vocab = spec.get("model", {}).get("vocab")
            ids_by_name = (vocab if isinstance(vocab, dict) else {}) | added
            return [int(ids_by_name[name])] if name in ids_by_name else []

    def _special_names(self) -> list[str]:
        """The tokens that have a standard role, and then those that are only called special.

        Other keys that end in `_token` add nothing, since an access token may be among them.
        """
        keys = [*(f"{role}_token" for role in _ROLES), *self._extra]
        lists = [self.values.get(key) for key in _SPECIAL_LISTS]
        others = [_text(token) for tokens in lists if isinstance(tokens, list) for token in tokens]
        return list(dict.fromkeys([self.roles[key] for key in keys if key in self.roles] + others))

    @contextmanager
    def _reporting_malformed(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            message = f"The added tokens in {self.folder} are malformed: {error!r:.100}."
            raise SourceError(message) from None


def model_configs(folder: Path) -> list[dict[str, Any]]:
    """The model's configs that may name special tokens or the size of the vocabulary."""
    config = optional_json(folder / "config.json")
    configs = [optional_json(folder / "generation_config.json"), config, config.get("text_config")]
    return [config for config in configs if isinstance(config, dict)]


def configured_ids(folder: Path, key: str) -> list[int]:
    """The ids under `key` in all of the model's configs. Each may hold one id or a list."""
    ids: list[Any] = []
    for config in model_configs(folder):
        value = config.get(key)
        ids += value if isinstance(value, list) else [value]
    if wrong := [i for i in ids if i is not None and type(i) is not int]:
        raise SourceError(f"{key} in {folder} must be an integer, not {wrong[0]!r:.40}.")
    return [i for i in ids if i is not None and i >= 0]


def read_templates(folder: Path) -> dict[str, str]:
    """The folder's chat templates by name. Jinja files override those in JSON."""
    listed = optional_json(folder / "tokenizer_config.json").get("chat_template")
    listed = listed or optional_json(folder / "chat_template.json").get("chat_template") or {}
    if isinstance(listed, str):
        listed = {"default": listed}
    elif isinstance(listed, list) and all(isinstance(entry, dict) for entry in listed):
        listed = {str(entry.get("name", "default")): entry.get("template") for entry in listed}
    if not isinstance(listed, dict) or not all(isinstance(text, str) for text in listed.values()):
        raise SourceError(f"chat_template in {folder} must be a string or a list of named ones.")

    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").is_file():
        files["default"] = folder / "chat_template.jinja"
    return listed | {name: read_text(path) for name, path in files.items()}


def _text(token: Any) -> Any:
    """Older files wrap a token's text in an object."""
    return token.get("content") if isinstance(token, dict) else token


def _added_token(entry: dict[str, Any]) -> AddedToken:
    if not isinstance(entry["content"], str):
        raise TypeError("a token's content is no string")
    return AddedToken(entry["content"], **{key: entry[key] for key in _FLAGS if key in entry})
