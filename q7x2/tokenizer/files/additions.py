"""The tokens that a folder's settings add to its vocabulary, or describe anew."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from q7x2.errors import warn
from q7x2.tokenizer.files.settings import (
    blaming_the_added_tokens,
    optional_json,
    role_names,
    token_text,
)

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # new ones get their ids in this order
_SPECIAL_LISTS = ("extra_special_tokens", "additional_special_tokens")


def listed_tokens(folder: Path, settings: dict[str, Any]) -> dict[int, AddedToken]:
    """The added tokens by id, from tokenizer_config.json or else the older added_tokens.json."""
    with blaming_the_added_tokens(folder):
        if "added_tokens_decoder" in settings:
            listed = {int(i): _token(each) for i, each in settings["added_tokens_decoder"].items()}
        else:
            special = _special_names(settings)
            listed = {
                int(i): _token({"content": text, "special": text in special})
                for text, i in optional_json(folder / "added_tokens.json").items()
            }
    return dict(sorted(listed.items()))


def add_tokens(backend: Tokenizer, folder: Path, settings: dict[str, Any]) -> None:
    """Add to `backend` as transformers does: the listed tokens, then other named special ones.

    A new token gets the next free id, whichever id the list states.
    """
    known = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    listed = listed_tokens(folder, settings)
    if "added_tokens_decoder" not in settings:  # added_tokens.json has no flags to describe one
        listed = {i: token for i, token in listed.items() if token.content not in known}
    changed = [token for token in listed.values() if repr(token) != repr(known.get(token.content))]
    roles = set(role_names(settings).values())
    for token in changed:
        token.special = token.special or token.content in roles

    present = known.keys() | {token.content for token in changed}
    with blaming_the_added_tokens(folder):
        named = [text for text in _special_names(settings) if text and text not in present]
        backend.add_tokens([*changed, *(AddedToken(text, special=True) for text in named)])

    found = {i: backend.token_to_id(token.content) for i, token in listed.items()}
    if moved := [i for i in listed if found[i] not in (i, None)]:
        warn(
            f"{folder} lists the token {listed[moved[0]].content!r:.60} with the id {moved[0]}, "
            f"which does not fit its vocabulary. As in transformers, it is {found[moved[0]]}. "
            f"Tokens that moved so: {len(moved)}."
        )


def _token(entry: dict[str, Any]) -> AddedToken:
    if not isinstance(entry["content"], str):
        raise TypeError("a token's content is no string")
    return AddedToken(entry["content"], **{key: entry[key] for key in _FLAGS if key in entry})


def _special_names(settings: dict[str, Any]) -> list[str]:
    """The tokens that have a standard role, and then those that are only called special.

    Other keys that end in `_token` add nothing, since an access token may be among them.
    """
    roles, extra = role_names(settings), settings.get("extra_special_tokens")
    keys = [*(f"{role}_token" for role in _ROLES), *(extra if isinstance(extra, dict) else ())]
    lists = [settings[key] for key in _SPECIAL_LISTS if isinstance(settings.get(key), list)]
    others = [token_text(token) for tokens in lists for token in tokens]
    return list(dict.fromkeys([*(roles[key] for key in keys if key in roles), *others]))
