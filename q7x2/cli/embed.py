"""Turn texts into vectors."""

import argparse

import q7x2
from q7x2.cli import common
from q7x2.io.text import read_text

EXAMPLE = 'q7x2 embed sentence-transformers/all-MiniLM-L6-v2 -p "A cat sleeps." --json'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    add = parser.add_argument
    add("-p", "--prompt", metavar="TEXT", action="append", default=[], help="a text; repeatable")
    add("-f", "--file", metavar="FILE", help="further texts, one on each line, even if blank")
    add("--json", action="store_true", help="print a list of vectors, not a line for each")


def run(options: argparse.Namespace) -> None:
    lines = [] if options.file is None else read_text(options.file).split("\n")
    texts = [*options.prompt, *lines[:-1], *filter(None, lines[-1:])]  # a last LF opens no line
    if not texts:
        raise q7x2.ArgumentError("There is no text to embed. Give -p TEXT, or -f FILE with text.")
    source = common.open_model(options)
    model, tokenizer = common.load_model(source, options), source.tokenizer
    vectors = q7x2.embed_texts(model, tokenizer, texts, progress=True)
    if options.json:
        common.show_json(vectors.tolist())
        return
    for vector in vectors:
        common.show(" ".join(map(str, vector)))
