"""Save a prompt's activations as raw float32 files."""

import argparse

import q7x2
from q7x2.cli import common

EXAMPLE = "q7x2 dump model.gguf -p 'The capital of France is' -o dump --tap 'blk.*.output' -n 2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    add = parser.add_argument
    add("-p", "--prompt", metavar="TEXT", required=True, help="taken without a chat template")
    add("-o", "--output", metavar="DIR", help="the folder; by default $Q7X2_DUMP_DIR")
    add("--overwrite", action="store_true", help="replace a dump that DIR holds")
    add("--tap", metavar="PATTERN", action="append", help="may be repeated; by default all taps")
    steps = parser.add_mutually_exclusive_group().add_argument
    steps("-n", "--steps", metavar="N", type=int, help="greedy decode steps, default 1")
    steps("--then", metavar="TEXT", help="decode this text instead, one token a step")
    add("--cache-dtype", metavar="TYPE", help="float32, bfloat16, float16, Q8_0 or Q4_0")
    add("-q", "--quiet", action="store_true", help="do not name each file")


def run(options: argparse.Namespace) -> None:
    from q7x2.reports.dumps import checked_folder

    folder = checked_folder(options.output, options.overwrite)
    tokenizer = (source := common.open_model(options)).tokenizer
    steps: int | list[int] | None = options.steps
    if options.then is not None:
        steps = tokenizer.encode(options.then, add_special=False)
    q7x2.dump(
        common.load_model(source, options),
        tokenizer.encode(options.prompt),
        folder,
        taps=options.tap or "*",
        steps=steps,
        cache_dtype=options.cache_dtype,
        overwrite=options.overwrite,
        quiet=options.quiet,
    )
