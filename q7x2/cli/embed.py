"""Turn texts into vectors."""

import argparse
import io
from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import BinaryIO

import q7x2
from q7x2.cli import common
from q7x2.io.display import counted
from q7x2.io.text import text_lines

EXAMPLE = """q7x2 embed sentence-transformers/all-MiniLM-L6-v2 -p "A cat sleeps." --json
  q7x2 embed sentence-transformers/all-MiniLM-L6-v2 -f texts.txt -o vectors.npy"""
MOST_CHARACTERS = 256 << 20  # in a line
_NO_TEXT = "There is no text to embed. Give -p TEXT, or -f FILE with text."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    add = parser.add_argument
    add("-p", "--prompt", metavar="TEXT", action="append", default=[], help="a text; repeatable")
    add("-f", "--file", metavar="FILE", help="further texts, one on each line, even if blank")
    add("--json", action="store_true", help="print a list of vectors, not a line for each")
    what = "a .npy file with a row for each text; a stopped run is continued"
    common.add_output(parser, what, required=False)


def run(options: argparse.Namespace) -> None:
    if options.output is None and options.overwrite:
        options.refuse("--overwrite needs -o")
    if options.output is not None and options.json:
        options.refuse("-o writes a .npy file, so it takes no --json")
    (_printed if options.output is None else _saved)(options)


def _texts(options: argparse.Namespace) -> Iterator[str]:
    yield from options.prompt
    for line in () if options.file is None else text_lines(options.file, MOST_CHARACTERS):
        if len(line) > MOST_CHARACTERS:
            raise q7x2.SourceError(
                f"{options.file} has a line over the limit of {MOST_CHARACTERS:,} characters."
            )
        yield line


def _printed(options: argparse.Namespace) -> None:
    if not (texts := list(_texts(options))):
        raise q7x2.ArgumentError(_NO_TEXT)
    source = common.open_model(options)
    model, tokenizer = common.load_model(source, options), source.tokenizer
    vectors = q7x2.embed_texts(model, tokenizer, texts, progress=True)
    if options.json:
        common.show_json(vectors.tolist())
        return
    for vector in vectors:
        common.show(" ".join(map(str, vector)))


def _saved(options: argparse.Namespace) -> None:
    from q7x2.inference.embed import BLOCK_TEXTS, as_embedder, embedded_blocks, vector_width
    from q7x2.io.appending import checked_input

    read = [] if options.file is None else [checked_input(options.file)]
    if not (count := sum(1 for _ in _texts(options))):
        raise q7x2.ArgumentError(_NO_TEXT)
    source = common.open_model(options)
    shape = count, vector_width(source.spec)
    loaded = cache(lambda: as_embedder(common.load_model(source, options)))
    if options.overwrite:  # so that a wrong flag does not cost the old output
        loaded()
    with common.appending_output(options, source, read, ".npy", {"-p": options.prompt}) as output:
        if (done := _rows_written(output, options.output, shape, BLOCK_TEXTS)) < count:
            if done:
                common.note(f"Resuming after {counted(done, 'text')} of {count}.")
            texts = islice(_texts(options), done, None)
            for block in embedded_blocks(loaded(), source.tokenizer, texts, range(done, count)):
                output.write(block.astype("<f4").tobytes())
                output.flush()
    verb = "has" if done < count else "already has"
    common.show(f"{options.output} {verb} {counted(count, 'vector')} of {shape[1]}.")


def _rows_written(output: BinaryIO, path: str, shape: tuple[int, int], block: int) -> int:
    """Leave the output at the end of its last whole block, after a header for all the rows.

    So NumPy refuses a file that is not finished.
    """
    from numpy.lib.format import write_array_header_1_0

    from q7x2.io.appending import foreign

    header, row_bytes = io.BytesIO(), 4 * shape[1]
    write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    is_ours = header.getvalue().startswith(output.read(header.tell()))
    rows = max(output.seek(0, io.SEEK_END) - header.tell(), 0) // row_bytes
    if not is_ours or rows > shape[0]:
        raise foreign(path, "its shape")
    if rows < shape[0]:
        rows -= rows % block
        output.seek(0)
        output.write(header.getvalue())
        output.truncate(output.seek(header.tell() + rows * row_bytes))
    return rows
