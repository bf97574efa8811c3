"""Collect an importance matrix from sample text, or merge or show existing ones."""

import argparse
from pathlib import Path

import q7x2
from q7x2.cli import common
from q7x2.errors import warn
from q7x2.io.atomic import check_target
from q7x2.io.display import counted

EXAMPLE = """q7x2 imatrix HuggingFaceTB/SmolLM2-135M-Instruct -f wiki.train.txt -o imatrix.gguf
  q7x2 imatrix mmproj-F16.gguf --image cat.jpg --image receipt.png -o tower.imatrix.gguf
  q7x2 imatrix prose.gguf --merge code.gguf -o both.gguf
  q7x2 imatrix both.gguf --show"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_model(parser)
    common.add_text(parser, required=False)
    common.add_output(parser, "the GGUF file to write", required=False)
    add = parser.add_argument
    add("--seed", type=int, default=0, help="for -f self, with which the model writes the text")
    add("--image", metavar="FILE", action="append", help="measure the vision tower; repeatable")
    add("--image-max-tokens", metavar="N", type=common.count, help="for each image")
    add("--process-output", action="store_true", help="collect output.weight too")
    add("--resume", action="store_true", help="continue a stopped run, or extend OUT")
    add(
        "--save-every",
        metavar="SECONDS",
        type=float,
        default=60,
        help="how often to save progress to OUT.resume; default 60",
    )
    add(
        "--merge", metavar="FILE", action="append", help="add FILE to the matrix SOURCE; repeatable"
    )
    add(
        "--show",
        action="store_true",
        help="print statistics of the result, or of the matrix SOURCE",
    )
    add("--json", action="store_true", help="print those statistics as JSON")


def run(options: argparse.Namespace) -> None:
    from q7x2.reports.imatrix_report import report_of_imatrix

    shows, writes = options.show or options.json, options.texts or options.merge or options.image
    if options.image and (options.texts or options.merge or options.resume):
        options.refuse("--image measures a tower alone, without -f, --merge or --resume")
    if options.image and (options.quant or options.lora or options.process_output):
        options.refuse("--quant, --lora and --process-output do not apply to a tower")
    if options.texts and options.merge:
        options.refuse("-f collects from a model and --merge joins matrices; do one at a time")
    if writes and not options.output:
        options.refuse("-o OUT is required")
    if not writes and (options.output or not shows):
        options.refuse("give -f TEXT or --merge FILE to write a matrix, or --show to print one")

    if writes and Path(options.output).suffix.lower() == ".dat":
        warn(
            f"{options.output} will hold GGUF, despite its name. Programs that read only the "
            "older .dat format will refuse it. Prefer a name that ends in .gguf."
        )
    if options.texts:
        imatrix = _collect(options)
    elif options.image:
        imatrix = _collect_from_images(options)
    else:
        paths = [options.source, *(options.merge or ())]
        if writes:
            check_target(options.output, overwrite=options.overwrite, inputs=paths, suffix=".gguf")
        imatrix = q7x2.Imatrix().merge(*map(q7x2.Imatrix.load, paths))
        if writes:
            imatrix.save(options.output, overwrite=options.overwrite)
    report = report_of_imatrix(imatrix, options.output or options.source, check=False)
    if writes:
        chunks = counted(imatrix.chunk_count, "chunk")
        common.note(
            f"Wrote {options.output}: {len(imatrix)} tensors, {chunks} of "
            f"{imatrix.chunk_size} tokens from {', '.join(imatrix.datasets) or 'unnamed text'}"
        )
        if report.coverage:
            common.note(report.coverage)
    if options.json:
        header = {key: getattr(imatrix, key) for key in ("datasets", "chunk_count", "chunk_size")}
        common.show_json(header | {"tensors": [row._asdict() for row in imatrix.statistics()]})
    elif options.show:
        common.show(str(report))


def _collect_from_images(options: argparse.Namespace) -> "q7x2.Imatrix":
    from q7x2.source import open_source

    inputs = [*(source := open_source(options.source)).files, *options.image]
    check_target(options.output, overwrite=options.overwrite, inputs=inputs, suffix=".gguf")
    imatrix = q7x2.collect_image_imatrix(
        common.load_tower(source, options),
        options.image,
        max_tokens=options.image_max_tokens,
        datasets=[Path(image).name for image in options.image],
        progress=True,
    )
    source.fetched.check_unchanged()
    imatrix.save(options.output, overwrite=options.overwrite)
    return imatrix


def _collect(options: argparse.Namespace) -> "q7x2.Imatrix":
    from q7x2.calibration.imatrix_job import write_imatrix_of

    names = "parse_special", "process_output", "seed", "overwrite", "save_every"
    return write_imatrix_of(
        common.open_model(options),
        options.output,
        options.texts,
        options.ctx,
        options.chunks,
        "yes" if options.resume else "no",
        **{name: getattr(options, name) for name in names} | common.model_settings(options),
    )
