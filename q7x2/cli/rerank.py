"""Score how well documents answer a query."""

import argparse

import q7x2
from q7x2.cli import common

EXAMPLE = 'q7x2 rerank cross-encoder/ms-marco-MiniLM-L6-v2 --query "Who?" -p "Ann did." -p "Rain."'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    add = parser.add_argument
    add("--query", metavar="TEXT", required=True)
    add("-p", "--prompt", metavar="DOCUMENT", action="append", required=True, help="repeatable")
    add("--json", action="store_true", help="print a list of scores, in the documents' order")


def run(options: argparse.Namespace) -> None:
    source = common.open_model(options)
    model, tokenizer = common.load_model(source, options), source.tokenizer
    scores = q7x2.rerank(model, tokenizer, options.query, options.prompt, progress=True)
    if options.json:
        common.show_json(scores.tolist())
        return
    for own, document in zip(scores.reshape(len(scores), -1), options.prompt, strict=True):
        common.show(" ".join([*(f"{score:9.4f}" for score in own), "", *document.split()]))
