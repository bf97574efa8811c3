"""SentencePiece's `tokenizer.model` as a `tokenizers` pipeline."""

import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from q7x2.deferred import deferred
from q7x2.errors import SourceError, UnsupportedError, warn
from q7x2.io.container import MappedFile
from q7x2.tokenizer.sentencepiece import merges_from_scores
from q7x2.tokenizer.spelling import SPACE
from q7x2.tokenizer.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED

schema = deferred("sentencepiece.sentencepiece_model_pb2")  # its piece types are GGUF's

_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* 0\r?\n")
_MAX_GAP = 1 << 16  # of unused ids between the pieces and an added token


def read(
    path: Path, names: dict[int, str], space_prefix: bool | None
) -> tuple[Tokenizer, dict[str, str], list[float]]:
    """The pipeline, the names of the special tokens by role, and each id's score.

    Args:
        names: Added tokens by id. As in llama.cpp's converter, each replaces the piece of its id.
        space_prefix: Whether a space goes before the text, or None for the model's own setting.
    """
    model = parse(path)
    _warn_of_differences(path, model)
    if space_prefix is None:
        space_prefix = model.normalizer_spec.add_dummy_prefix
    pieces, scores = list(model.pieces), [piece.score for piece in model.pieces]
    tokens = _renamed([piece.piece for piece in pieces], names, path)
    kinds = {p.piece: p.type for p, token in zip(pieces, tokens, strict=False) if p.piece == token}
    ids = {token: i for i, token in enumerate(tokens)}

    trainer = model.trainer_spec
    role_ids = {role: getattr(trainer, f"{role}_id") for role in ("unk", "bos", "eos", "pad")}
    roles = {f"{role}_token": tokens[i] for role, i in role_ids.items() if 0 <= i < len(pieces)}
    merging = {token: ids[token] for token in kinds if kinds[token] in (NORMAL, USER_DEFINED)}
    pipeline = Tokenizer(
        models.BPE(
            ids,
            merges_from_scores(merging, scores),
            unk_token=roles.get("unk_token"),
            fuse_unk=True,
            byte_fallback=BYTE in kinds.values(),
        )
    )
    marks = [normalizers.Prepend(SPACE)] if space_prefix else []
    pipeline.normalizer = normalizers.Sequence([*marks, normalizers.Replace(" ", SPACE)])
    pipeline.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback()])
    pipeline.add_tokens(
        [
            # A token with spaces in it can be found only once they are marked.
            AddedToken(
                token, special=kind != USER_DEFINED, normalized=SPACE in token and not space_prefix
            )
            for token, kind in kinds.items()
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    return pipeline, roles, scores


def parse(path: Path) -> Any:
    """The file's `ModelProto`."""
    file = MappedFile(path)
    if _TIKTOKEN_LINE.match(file.head):
        raise UnsupportedError(
            f"{path} is a tiktoken file, which lacks the special tokens and the way to split text. "
            "Copy tokenizer.json from the model's Hugging Face repository."
        )
    model = schema.ModelProto.FromString(file.buffer()[:])
    if not model.pieces:
        raise SourceError(f"{path} is not a valid tokenizer: it has no pieces.")
    return model


def _renamed(pieces: list[str], names: dict[int, str], path: Path) -> list[str]:
    """The text of each id. Ids that neither `pieces` nor `names` has get placeholders."""
    own = set(pieces)
    new = {i: name for i, name in names.items() if name not in own and i >= 0}
    size = max(len(pieces), max(new, default=0) + 1)
    if size > len(pieces) + len(new) + _MAX_GAP:
        raise SourceError(f"{path} has {len(pieces)} pieces, but a token is added at {size - 1}.")
    padded = [*pieces, *(f"[PAD{i}]" for i in range(len(pieces), size))]
    return [new.get(i, piece) for i, piece in enumerate(padded)]


def _warn_of_differences(path: Path, model: Any) -> None:
    normalizer, trainer = model.normalizer_spec, model.trainer_spec
    differences = {
        "it is no BPE model": trainer.model_type != trainer.BPE,
        f"it normalizes text by {normalizer.name!r:.40}": bool(normalizer.precompiled_charsmap),
        "it removes repeated spaces": normalizer.remove_extra_whitespaces,
        "it puts spaces at the ends of tokens": trainer.treat_whitespace_as_suffix,
    }
    if found := [difference for difference, holds in differences.items() if holds]:
        warn(
            f"{path} is run as llama.cpp runs it, so some ids will differ from SentencePiece's: "
            f"{', and '.join(found)}."
        )
