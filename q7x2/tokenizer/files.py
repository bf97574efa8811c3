"""A `tokenizers` pipeline from whichever vocabulary file a Hugging Face folder has.

An encoder's files often state little: `bert-base-cased` names neither its class nor its special
tokens, and `vocab.txt` is only a list of words. The rest comes from transformers' class for it.
"""

import json
import re
from base64 import b64decode
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as pre

from q7x2.deferred import deferred
from q7x2.errors import SourceError, UnsupportedError
from q7x2.io.container import MappedFile
from q7x2.io.text import read_json, read_text
from q7x2.tokenizer.bpe import merges_from_scores, possible_merges
from q7x2.tokenizer.pipeline import (
    RUN_OF_SPACES,
    blaming,
    byte_level_pipeline,
    space_marks,
    steps_of,
)
from q7x2.tokenizer.settings import BERT, ROBERTA, XLM_ROBERTA, Settings
from q7x2.tokenizer.spelling import BYTE_OF_LETTER, FAIRSEQ_TOKENS, SPACE
from q7x2.tokenizer.splitters import SPLITTERS
from q7x2.tokenizer.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED

schema = deferred("sentencepiece.sentencepiece_model_pb2")  # its piece types are GGUF's

_SPLITTER_OF_CLASS = {"GPT2Tokenizer": "gpt-2", "Qwen2Tokenizer": "qwen2", ROBERTA: "gpt-2"}
_LIKE_BERT = (BERT, "DistilBertTokenizer", "ElectraTokenizer")
_BERT_ROLES = {
    f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")
}
_TEKKEN_ROLES = {
    "bos_token": "<s>",
    "eos_token": "</s>",
    "unk_token": "<unk>",
    "pad_token": "<pad>",
}
_ROBERTA_ROLES = _TEKKEN_ROLES | {"cls_token": "<s>", "sep_token": "</s>", "mask_token": "<mask>"}

_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/]+=* 0\r?\n")
_MAX_GAP = 1 << 16  # of unused ids between SentencePiece's pieces and an added token
_MAX_SPECIAL = 1 << 16  # in tekken.json; published files have 1000
_KIMI_SPECIAL = 256
# The special tokens of the earlier tekken.json files, which do not list them.
_EARLY_SPECIAL = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
)


class Backend(NamedTuple):
    """A folder's pipeline, and what its vocabulary file says besides."""

    pipeline: Tokenizer
    path: Path
    roles: dict[str, str]  # such as `"bos_token": "<s>"`, for where the settings have none
    adds_bos: bool = False  # if neither the pipeline nor the settings say
    scores: list[float] | None = None  # SentencePiece's own by id, which the merges only imitate


def vocabulary_file(folder: Path) -> Path | None:
    """The file that the folder's tokenizer is read from, if it has one."""
    return next((folder / name for name in _READERS if (folder / name).is_file()), None)


def read_backend(settings: Settings) -> Backend:
    """The folder's pipeline, with the tokens that its settings add."""
    folder = settings.folder
    if (path := vocabulary_file(folder)) is None:
        raise SourceError(
            f"{folder} has no tokenizer.json, nor any of {', '.join(VOCABULARY_FILES[1:])}. "
            "Copy the tokenizer's files from the base model."
        )
    with blaming(path):
        backend = _READERS[path.name](path, settings)
        settings.add_tokens(backend.pipeline)
    return backend


def _tokenizer_json(path: Path, settings: Settings) -> Backend:
    # Any padding, truncation or dropout in the file is left over from training. Turn it off.
    spec = read_json(path) | {"padding": None, "truncation": None}
    if isinstance(model := spec.get("model"), dict):
        model.pop("dropout", None)
    pipeline = Tokenizer.from_str(json.dumps(spec))
    _apply_prefix_setting(pipeline, settings)
    _split_as_tekken(pipeline, settings)

    # An encoder's class overrules the file.
    kind, defaults = settings.tokenizer_class(), _ROBERTA_ROLES
    if kind in _LIKE_BERT and isinstance(pipeline.normalizer, normalizers.BertNormalizer):
        pipeline.normalizer, defaults = _bert_normalizer(settings), _BERT_ROLES
    elif kind == XLM_ROBERTA and isinstance(pipeline.model, models.Unigram):
        pipeline.pre_tokenizer = _marked_words(settings)
        _drop_space_steps(pipeline)
    elif kind == ROBERTA and isinstance(pipeline.pre_tokenizer, pre.ByteLevel):
        if (wanted := settings.flag("add_prefix_space")) is not None:
            pipeline.pre_tokenizer = pre.ByteLevel(add_prefix_space=wanted)
    else:
        return Backend(pipeline, path, {})
    return _with_roles(pipeline, path, settings, defaults)


def _apply_prefix_setting(pipeline: Tokenizer, settings: Settings) -> None:
    """Let `add_prefix_space` overrule tokenizer.json, in the classes where transformers does."""
    wanted, kind = settings.flag("add_prefix_space"), str(settings.values.get("tokenizer_class"))
    steps = steps_of(pipeline.normalizer) + steps_of(pipeline.pre_tokenizer)
    types = {step["type"] for step in steps}
    has_prefix = "Prepend" in types or any(
        s.get("prepend_scheme", "never") != "never" or s.get("add_prefix_space") for s in steps
    )
    if wanted is None or wanted == has_prefix:
        return
    if kind.startswith("Llama") and types <= {"Prepend", "Replace", "Metaspace"}:
        pipeline.normalizer = normalizers.Sequence(space_marks(wanted))
        pipeline.pre_tokenizer = None
    elif kind.startswith(("GPT2", "Qwen")):
        _set_byte_level_prefix(pipeline, wanted)


def _set_byte_level_prefix(pipeline: Tokenizer, wanted: bool) -> None:
    stage = pipeline.pre_tokenizer
    last = stage[len(steps_of(stage)) - 1] if isinstance(stage, pre.Sequence) else stage
    if isinstance(last, pre.ByteLevel):
        last.add_prefix_space = wanted


def _split_as_tekken(pipeline: Tokenizer, settings: Settings) -> None:
    """Mistral Small 3.1's tokenizer.json has another pattern than the model was trained with."""
    if not any(step["type"] == "ByteLevel" for step in steps_of(pipeline.pre_tokenizer)):
        return
    if (path := settings.folder / "tekken.json").is_file():
        with blaming(path):
            pattern = read_json(path)["config"]["pattern"]
    elif settings.flag("fix_mistral_regex"):
        (pattern,) = SPLITTERS["tekken"].patterns
    else:
        return
    pipeline.pre_tokenizer = byte_level_pipeline(models.BPE(), pattern).pre_tokenizer


def _ranked_pipeline(
    ranks: Mapping[str, int], special: Mapping[int, AddedToken], pattern: str
) -> Tokenizer:
    """tiktoken's BPE, for byte strings in base64. The lower a string's id, the sooner it merges."""
    letters = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}
    ids = {b64decode(token).decode("latin-1").translate(letters): i for token, i in ranks.items()}
    merges = sorted(possible_merges(ids), key=lambda pair: (ids["".join(pair)], ids[pair[0]]))
    ids |= {token.content: i for i, token in special.items()}
    pipeline = byte_level_pipeline(models.BPE(ids, merges, ignore_merges=True), pattern)
    pipeline.add_tokens(list(special.values()))
    return pipeline


def _kimi(path: Path, settings: Settings) -> Backend:
    """A tiktoken file, with a byte string and its rank on each line. Special tokens follow them."""
    _check_class(path, settings, ("TikTokenTokenizer",))
    lines = map(str.split, read_text(path).splitlines())
    ranks, listed = {token: int(i) for token, i in filter(None, lines)}, settings.listed_tokens()
    special = {
        i: listed.get(i) or AddedToken(f"<|reserved_token_{i}|>", special=True)
        for i in range(len(ranks), len(ranks) + _KIMI_SPECIAL)
    }
    return Backend(_ranked_pipeline(ranks, special, *SPLITTERS["kimi-k2"].patterns), path, {})


def _tekken(path: Path, settings: Settings) -> Backend:
    """Mistral's file: byte strings by rank, after a block of special tokens."""
    content = read_json(path)
    config = content["config"]
    listed = {entry["rank"]: entry["token_str"] for entry in content.get("special_tokens") or []}
    names = listed or dict(enumerate(_EARLY_SPECIAL))
    count = config.get("default_num_special_tokens", len(names))
    if not 0 <= count <= _MAX_SPECIAL:
        raise SourceError(f"{path} has {count} special tokens, and the limit is {_MAX_SPECIAL}.")
    special = {i: AddedToken(names.get(i, f"<SPECIAL_{i}>"), special=True) for i in range(count)}

    # The file may hold more tokens than the model was trained with.
    ranked = sorted(content["vocab"], key=lambda entry: entry["rank"])
    ranked = ranked[: config.get("default_vocab_size", count + len(ranked)) - count]
    ranks = {entry["token_bytes"]: i for i, entry in enumerate(ranked, count)}
    pipeline = _ranked_pipeline(ranks, special, config["pattern"])
    roles = {r: name for r, name in _TEKKEN_ROLES.items() if pipeline.token_to_id(name) is not None}
    return Backend(pipeline, path, roles, adds_bos=True)


def _sentencepiece(path: Path, settings: Settings) -> Backend:
    listed, space_prefix = settings.listed_tokens(), settings.flag("add_prefix_space")
    model = _parse_sentencepiece(path)
    normalizer, trainer = model.normalizer_spec, model.trainer_spec
    differences = {
        "it is no BPE model": trainer.model_type != trainer.BPE,
        f"it normalizes text by {normalizer.name!r:.40}": bool(normalizer.precompiled_charsmap),
        "it removes repeated spaces": normalizer.remove_extra_whitespaces,
        "it puts spaces at the ends of tokens": trainer.treat_whitespace_as_suffix,
    }
    if found := [difference for difference, holds in differences.items() if holds]:
        settings.notes.append(
            f"{path} is run as llama.cpp runs it, so some ids will differ from SentencePiece's: "
            f"{', and '.join(found)}."
        )
    if space_prefix is None:
        space_prefix = normalizer.add_dummy_prefix
    pieces, scores = list(model.pieces), [piece.score for piece in model.pieces]
    tokens = _renamed([piece.piece for piece in pieces], listed, path)
    kinds = {p.piece: p.type for p, token in zip(pieces, tokens, strict=False) if p.piece == token}
    ids = {token: i for i, token in enumerate(tokens)}

    role_ids = {role: getattr(trainer, f"{role}_id") for role in ("unk", "bos", "eos", "pad")}
    roles = {f"{role}_token": tokens[i] for role, i in role_ids.items() if 0 <= i < len(pieces)}
    merging = {token: ids[token] for token in kinds if kinds[token] in (NORMAL, USER_DEFINED)}
    merges, has_bytes = merges_from_scores(merging, scores), BYTE in kinds.values()
    unknown = roles.get("unk_token")
    bpe = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=has_bytes)
    pipeline = Tokenizer(bpe)
    if space_prefix and settings.flag("legacy") is False:  # no space after an added token
        pipeline.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    else:
        pipeline.normalizer = normalizers.Sequence(space_marks(space_prefix))
    pipeline.decoder = decoders.Sequence([decoders.Replace(SPACE, " "), decoders.ByteFallback()])
    # A token with spaces in it can be found only once they are marked.
    added = [
        AddedToken(
            text, special=kind != USER_DEFINED, normalized=SPACE in text and not space_prefix
        )
        for text, kind in kinds.items()
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    pipeline.add_tokens(added)
    return Backend(pipeline, path, roles, adds_bos=True, scores=scores)


def _parse_sentencepiece(path: Path) -> Any:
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


def _renamed(pieces: list[str], listed: Mapping[int, AddedToken], path: Path) -> list[str]:
    """Each id's text, or a placeholder. As in llama.cpp, a listed token replaces its id's piece."""
    own = set(pieces)
    new = {i: token.content for i, token in listed.items() if token.content not in own and i >= 0}
    size = max(len(pieces), max(new, default=0) + 1)
    if size > len(pieces) + len(new) + _MAX_GAP:
        raise SourceError(f"{path} has {len(pieces)} pieces, but a token is added at {size - 1}.")
    padded = [*pieces, *(f"[PAD{i}]" for i in range(len(pieces), size))]
    return [new.get(i, piece) for i, piece in enumerate(padded)]


def _vocab_and_merges(path: Path, settings: Settings) -> Backend:
    """These files do not say how text is split, so that goes by the tokenizer's class."""
    kind = settings.tokenizer_class()
    if kind is None or (splitter := _SPLITTER_OF_CLASS.get(kind)) is None:
        raise UnsupportedError(
            f"{path.parent} has only vocab.json, and q7x2 does not know how its tokenizer_class "
            f"{kind!r:.60} splits text. Make tokenizer.json with AutoTokenizer.save_pretrained."
        )
    lines = read_text(path.with_name("merges.txt")).split("\n")
    pairs = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    merges = [(left, right) for left, right in pairs]
    model = models.BPE(read_json(path), merges)
    pipeline = byte_level_pipeline(model, *SPLITTERS[splitter].patterns)
    if splitter == "qwen2":
        pipeline.normalizer = normalizers.NFC()
    if kind != ROBERTA:
        _apply_prefix_setting(pipeline, settings)
        return Backend(pipeline, path, {})
    pipeline.pre_tokenizer = pre.ByteLevel(add_prefix_space=bool(settings.flag("add_prefix_space")))
    return _as_roberta(pipeline, path, settings)


def _xlm_roberta(path: Path, settings: Settings) -> Backend:
    """`sentencepiece.bpe.model` is a Unigram despite its name.

    XLM-R was trained with fairseq, which puts four special tokens in place of SentencePiece's
    three. So each piece's id is one more than in the file, and `<mask>` comes last.
    """
    _check_class(path, settings, (XLM_ROBERTA,))
    model = _parse_sentencepiece(path)
    first = [piece.piece for piece in model.pieces[:3]]
    is_unigram = model.trainer_spec.model_type == model.trainer_spec.UNIGRAM
    if not is_unigram or first != ["<unk>", "<s>", "</s>"]:
        raise UnsupportedError(
            f"{path} is not a Unigram model that starts with <unk>, <s> and </s>, as XLM-R's is. "
            "Make tokenizer.json with AutoTokenizer.save_pretrained."
        )
    own = [(piece.piece, piece.score) for piece in model.pieces[3:]]
    pieces = [*((token, 0.0) for token in FAIRSEQ_TOKENS), *own, ("<mask>", 0.0)]
    pipeline = Tokenizer(models.Unigram(pieces, unk_id=FAIRSEQ_TOKENS.index("<unk>")))
    if charsmap := model.normalizer_spec.precompiled_charsmap:
        pipeline.normalizer = normalizers.Precompiled(charsmap)
    pipeline.pre_tokenizer = _marked_words(settings)
    pipeline.decoder = decoders.Metaspace()
    return _as_roberta(pipeline, path, settings)


def _bert(path: Path, settings: Settings) -> Backend:
    _check_class(path, settings, _LIKE_BERT)
    lines = read_text(path).removesuffix("\n").split("\n")
    ids, names = {token: i for i, token in enumerate(lines)}, _BERT_ROLES | settings.roles
    pipeline = Tokenizer(models.WordPiece(ids, unk_token=names["unk_token"]))
    pipeline.normalizer = _bert_normalizer(settings)
    pipeline.pre_tokenizer = pre.BertPreTokenizer()
    pipeline.decoder = decoders.WordPiece()
    _, sep, cls = (_needed(pipeline, path, names[f"{key}_token"]) for key in ("unk", "sep", "cls"))
    pipeline.post_processor = processors.BertProcessing(sep, cls)
    return _with_roles(pipeline, path, settings, _BERT_ROLES)


def _as_roberta(pipeline: Tokenizer, path: Path, settings: Settings) -> Backend:
    """Make `pipeline` write `<s> A </s></s> B </s>`."""
    names = _ROBERTA_ROLES | settings.roles
    sep, cls = (_needed(pipeline, path, names[key]) for key in ("sep_token", "cls_token"))
    pipeline.post_processor = processors.RobertaProcessing(sep, cls)
    return _with_roles(pipeline, path, settings, _ROBERTA_ROLES)


def _with_roles(
    pipeline: Tokenizer, path: Path, settings: Settings, defaults: dict[str, str]
) -> Backend:
    """Add a class's default special tokens that the vocabulary has and no setting replaces."""
    unstated = {role: name for role, name in defaults.items() if role not in settings.roles}
    roles = {
        role: name for role, name in unstated.items() if pipeline.token_to_id(name) is not None
    }
    added = {token.content for token in pipeline.get_added_tokens_decoder().values()}
    pipeline.add_special_tokens(sorted(set(roles.values()) - added))
    return Backend(pipeline, path, roles)


def _needed(pipeline: Tokenizer, path: Path, token: str) -> tuple[str, int]:
    if (i := pipeline.token_to_id(token)) is None:
        raise SourceError(f"{path} is not a valid tokenizer: it lacks {token!r:.60}.")
    return token, i


def _check_class(path: Path, settings: Settings, known: tuple[str, ...]) -> None:
    if (kind := settings.tokenizer_class()) not in (None, *known):
        raise UnsupportedError(
            f"{path.parent} has only {path.name}, and q7x2 does not know how its tokenizer_class "
            f"{kind!r:.60} reads that. Make tokenizer.json with AutoTokenizer.save_pretrained."
        )


def _bert_normalizer(settings: Settings) -> normalizers.BertNormalizer:
    return normalizers.BertNormalizer(
        handle_chinese_chars=settings.flag("tokenize_chinese_chars") is not False,
        strip_accents=settings.flag("strip_accents"),  # None follows `lowercase`
        lowercase=settings.flag("do_lower_case") is not False,
    )


def _marked_words(settings: Settings) -> pre.Sequence:
    """Splits at runs of white space, and starts each word with SentencePiece's mark."""
    scheme = "never" if settings.flag("add_prefix_space") is False else "always"
    return pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace(prepend_scheme=scheme)])


def _drop_space_steps(pipeline: Tokenizer) -> None:
    """Remove the normalizers that trim and join spaces, which `_marked_words` does instead."""
    if not isinstance(sequence := pipeline.normalizer, normalizers.Sequence):
        return
    kept = [
        step
        for step in (sequence[i] for i in range(len(sequence)))
        if not isinstance(step, normalizers.Strip)
        and json.loads(step.__getstate__()).get("pattern") != RUN_OF_SPACES
    ]
    pipeline.normalizer = normalizers.Sequence(kept)


# The first of these files that a folder has is read.
_READERS: dict[str, Callable[[Path, Settings], Backend]] = {
    "tokenizer.json": _tokenizer_json,
    "tekken.json": _tekken,
    "tokenizer.model": _sentencepiece,
    "tiktoken.model": _kimi,
    "vocab.json": _vocab_and_merges,
    "sentencepiece.bpe.model": _xlm_roberta,
    "vocab.txt": _bert,
}
VOCABULARY_FILES = tuple(_READERS)
