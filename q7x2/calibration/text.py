"""From text files to chunks of token ids, cut as llama.cpp cuts them."""

import os
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np

from q7x2.arguments import as_list, checked_count
from q7x2.calibration.records import holds_records, read_records
from q7x2.errors import ArgumentError, SourceError, naming_place, warn
from q7x2.io.paths import StrPath
from q7x2.io.text import BLOCK_BYTES, text_blocks
from q7x2.tokenizer import Tokenizer
from q7x2.tokenizer.interface import check_tokenizer

_SMALL_TEXT_BYTES = 2 << 20  # `spread_chunks` tokenizes up to this much whole, in a few seconds
_LEAST_KEPT_BYTES = 256 << 10  # of a larger text
_KEPT_BYTES_PER_TOKEN = 32  # several times what a token takes, in any language
_OVERLAP = 512  # characters
MAX_UNBROKEN = 16 << 20  # the most characters that are tokenized at once
_PASSAGE_BLOCKS = 4  # of plain text, kept or skipped together: several chunks' worth


def text_chunks(
    tokenizer: Tokenizer,
    paths: StrPath | Iterable[StrPath],
    ctx: int = 512,
    count: int | None = None,
    *,
    parse_special: bool = False,
) -> np.ndarray:
    """Cut text into the chunks that llama-imatrix and llama-perplexity use.

    The files' tokens are joined in order, and what is left after the last whole chunk is dropped.
    If the model starts texts with a BOS token, that replaces each chunk's first token.

    Args:
        tokenizer: The model's tokenizer.
        paths: Files of plain text, or JSON Lines of chats, which the chat template renders.
        ctx: The tokens in a chunk.
        count: The most chunks to return. Only as much text as they need is read.
        parse_special: Read names such as `<|im_end|>` in plain text as control tokens.

    Returns:
        Token ids, int32 `[n, ctx]`.

    Example:
        ```python
        tokenizer = q7x2.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
        chunks = q7x2.text_chunks(tokenizer, "wiki.test.txt", ctx=512, count=8)  # [8, 512]
        ```
    """
    check_tokenizer(tokenizer)
    files = as_list(paths)
    if not files or not all(isinstance(path, str | os.PathLike) for path in files):
        raise ArgumentError("Give the paths of one or more text files.")
    ctx = checked_count("ctx", ctx)
    wanted = None if count is None else checked_count("count", count) * ctx

    ids = array("i")
    for path in files:
        if wanted is not None and len(ids) >= wanted:
            next(text_blocks(path), None)  # a wrong path or encoding is still an error
            warn(f"{path} is not used: earlier text fills every chunk.")
            continue
        for run in _file_ids(tokenizer, path, parse_special):
            ids.extend(run)
            if wanted is not None and len(ids) >= wanted:
                break
    chunks = _cut(tokenizer, ids[:wanted], ctx, files)
    if count is not None and len(chunks) < count:
        message = f"The text of {_names(files)} fills {len(chunks)} of {count} chunks."
        warn(message)
    return chunks


def spread_chunks(tokenizer: Tokenizer, paths: Sequence[Path], ctx: int, wanted: int) -> np.ndarray:
    """From 0 to `wanted` chunks `[n, ctx]`, from the start of the files' text to its end.

    Of a large text, only passages or records at even distances are tokenized.
    """
    size = 0
    with suppress(OSError, ValueError):  # reading will say why
        if all(path.is_file() for path in paths):  # a pipe has no size, and is read only once
            size = sum(path.stat().st_size for path in paths)
    kept = max(_LEAST_KEPT_BYTES, _KEPT_BYTES_PER_TOKEN * wanted * ctx)
    stride = size // kept if size > _SMALL_TEXT_BYTES else 1
    while True:
        runs = (run for path in paths for run in _file_ids(tokenizer, path, False, max(stride, 1)))
        ids = array("i", chain.from_iterable(runs))
        if stride <= 1 or len(ids) >= wanted * ctx:
            is_short = len(ids) < ctx
            chunks = np.zeros((0, ctx), np.int32) if is_short else _cut(tokenizer, ids, ctx, paths)
            return evenly_spaced(chunks, wanted)
        stride //= 4  # the files hold much besides text, such as records' other fields


def as_whole_texts(tokenizer: Tokenizer, chunks: np.ndarray, length: int) -> np.ndarray:
    """Chunks `[n, T]` cut into texts `[n, B, length]`, as an embedder would be given them.

    The tokens that the tokenizer puts around every text replace the ones at each text's ends.
    """
    count = chunks.shape[1] // length
    texts = chunks[:, : count * length].reshape(len(chunks), count, length).copy()
    opening = _bos(tokenizer)
    closing = tokenizer.encode("")[len(opening) :]
    texts[..., : len(opening)], texts[..., length - len(closing) :] = opening, closing
    return texts


def evenly_spaced(chunks: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the chunks, from the first to the last."""
    return chunks[np.linspace(0, len(chunks) - 1, min(count, len(chunks))).round().astype(int)]


def _cut(
    tokenizer: Tokenizer, ids: Sequence[int], ctx: int, files: Iterable[StrPath]
) -> np.ndarray:
    if not (whole := len(ids) // ctx):
        raise SourceError(
            f"Found {len(ids)} tokens in {_names(files)}, but one chunk needs {ctx}. "
            "Give more text, or a smaller --ctx (ctx= in Python)."
        )
    chunks = np.array(ids, np.int32)[: whole * ctx].reshape(whole, ctx)
    if bos := _bos(tokenizer):
        chunks[:, 0] = bos[0]
    return chunks


def _names(files: Iterable[StrPath]) -> str:
    return ", ".join(map(str, files))


def _bos(tokenizer: Tokenizer) -> list[int]:
    """The id that starts every text, as a list, which is empty if the model has none."""
    return tokenizer.encode("")[:1] if tokenizer.add_bos else []


def _file_ids(
    tokenizer: Tokenizer, path: StrPath, parse_special: bool, stride: int = 1
) -> Iterator[list[int]]:
    """A file's ids, a few at a time, from one in every `stride` of its records or passages."""
    encode = partial(tokenizer.encode, add_special=False, parse_special=parse_special)
    blocks = text_blocks(path)
    start = next(blocks, "")
    blocks = chain([start], blocks)
    if not holds_records(path, start):
        yield _bos(tokenizer)
        numbered = enumerate(_without_last_newline(blocks))
        kept = (block for number, block in numbered if number // _PASSAGE_BLOCKS % stride == 0)
        yield from token_runs(encode, kept)
        return
    for place, record in islice(read_records(path, blocks), 0, None, stride):
        with naming_place(place):
            if isinstance(record, str):
                yield _bos(tokenizer)
                starts = range(0, len(record), BLOCK_BYTES)
                yield from token_runs(encode, (record[i : i + BLOCK_BYTES] for i in starts))
            else:
                yield tokenizer.encode_chat(**record, add_generation_prompt=False)


def _without_last_newline(blocks: Iterable[str]) -> Iterator[str]:
    for block, following in pairwise(chain(blocks, [""])):
        yield block if following else block.removesuffix("\n")


def token_runs(encode: Callable[[str], list[int]], blocks: Iterable[str]) -> Iterator[list[int]]:
    """Consecutive parts of `encode("".join(blocks))`. Blocks are read only as they are needed.

    A tokenizer takes about 200 bytes for each character that it is given at once, and languages
    have no common place to cut a text without changing its tokens. So windows of text overlap, and
    are joined at a token in the middle of the overlap, far from either cut.
    """
    blocks = iter(blocks)
    window = next(blocks, "")
    ids = encode(window)  # of the window
    start, step = 0, 1  # how many of `ids` were given already, and how many blocks to read next
    while more := "".join(islice(blocks, step)):
        overlap = window[-_OVERLAP:]
        shared, following = encode(overlap), encode(overlap + more)
        # The overlap alone starts as the next window does, and ends as this one does. If their
        # tokens agree that far, both windows have a boundary after the overlap's first half.
        half = len(shared) // 2
        end = len(ids) - len(shared[half:])
        if half and end >= start and ids[end:] + following[:half] == shared[half:] + shared[:half]:
            yield ids[start:end]
            window, ids, start, step = overlap + more, following, half, 1
        else:  # such as within a very long run of one character
            if len(window := window + more) > MAX_UNBROKEN:
                raise SourceError(
                    f"A text runs on for over {MAX_UNBROKEN:,} characters with no place to split "
                    f"it for the tokenizer, near {window[-20:]!r}. Remove that passage."
                )
            ids, step = encode(window), 2 * step
    yield ids[start:]
